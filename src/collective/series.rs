//! A series of collectives that its ranks start in the same order, and their control blocks in shared memory.

use super::issue::Lists;
use super::plan::{Contribution, Operands};
use super::slots::Slots;
use super::table::Table;
use crate::Lock;
use crate::engine::SharedCompletion;
use crate::node::SharedAddress;
use crate::shm::{Attached, Line, Posted, SegmentKey, Shared};
use crate::{explain, settings, warn};
use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

/// The most series that a process can post to. A further one always passes.
const BLOCKS: usize = 4096;
/// The collectives of a series that can be under way at once. Further ones wait for their turn.
const SLOTS: usize = 16;

/// What became of an issuer's share. A flag is true unless it is zero.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Report {
    /// All of it was started.
    pub is_whole: u32,
    /// Some of it has failed on the GPU.
    pub has_failed: u32,
    /// The only work that may still be running; none if nothing was started.
    pub last: SharedCompletion,
}

/// What a rank brings to a collective in steps.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SharedSlots {
    pub signal: u64,
    pub capacity: usize,
    pub is_captured: usize,
    /// The two may be the same.
    pub slots: [SharedAddress; 2],
}

/// What changes from one collective to the next is in the first cache line. A contribution is written only when it differs,
/// so in a loop over the same buffers it stays in the readers' caches.
#[repr(C, align(128))]
pub struct Slot {
    state: AtomicU64,
    /// When the rank last used its GPU.
    pub used_at: Posted<u64>,
    pub report: Posted<Report>,
    /// No other collective that the rank has posted lately has the same.
    pub serial: Posted<u64>,
    _next_lines: [Line; 0],
    pub contribution: Posted<Contribution>,
    pub operands: [Posted<SharedAddress>; 3],
    _steps_lines: [Line; 0],
    /// For a collective in steps: how many of its meetings the rank has reached, and below that its last two answers.
    pub meetings: AtomicU64,
    pub slots: Posted<SharedSlots>,
}

const _: () = assert!(std::mem::offset_of!(Slot, serial) < 64);

#[repr(C)]
struct ControlBlock {
    count: Line,
    slots: [Slot; SLOTS],
}

// SAFETY: it is made of atomic words.
unsafe impl Shared for [ControlBlock; BLOCKS] {}

/// A control block as other processes can find it. All zero: the rank has none.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SharedControl {
    segment: SegmentKey,
    index: usize,
    first: u64,
    /// The parameters on which ranks must agree.
    thresholds: [usize; 3],
}

fn thresholds() -> [usize; 3] {
    [settings::REDUCE_PIECE.bytes(), settings::REDUCE_SPLIT.bytes(), settings::SLICED_STAGE_BYTES.bytes()]
}

/// A rank's control block, as one series uses it.
pub struct Control {
    blocks: Attached<[ControlBlock; BLOCKS]>,
    index: usize,
    first: u64,
}

impl Slots for Control {
    type Word = AtomicU64;

    #[inline]
    fn first(&self) -> u64 {
        self.first
    }

    #[inline]
    fn count(&self) -> &AtomicU64 {
        &self.blocks[self.index % BLOCKS].count.0
    }

    #[inline]
    fn state(&self, number: u64) -> &AtomicU64 {
        &self.slot(number).state
    }
}

/// A block whose series has ended, and the ranks that may still read it.
type Retired = (Control, Vec<Control>);

/// With how many blocks have ever been taken.
static RETIRED: Mutex<(Vec<Retired>, usize)> = Mutex::new((Vec::new(), 0));

fn explain_staging(error: &std::io::Error) {
    explain!("collectives are staged, for want of shared memory: {error}");
}

/// Also detaches the segments of ranks that may have ended.
fn forget_readers(retired: &mut [Retired]) {
    for (own, readers) in retired.iter_mut().filter(|(_, readers)| !readers.is_empty()) {
        if (0..SLOTS as u64).all(|number| own.is_vacant(number, readers)) {
            readers.clear();
        }
    }
}

impl Control {
    #[inline]
    pub fn slot(&self, number: u64) -> &Slot {
        &self.blocks[self.index % BLOCKS].slots[number as usize % SLOTS]
    }

    fn take() -> Option<Control> {
        static OWN: OnceLock<Option<Attached<[ControlBlock; BLOCKS]>>> = OnceLock::new();
        let blocks = OWN.get_or_init(|| Attached::create(0).inspect_err(explain_staging).ok()).clone()?;
        let (retired, taken) = &mut *RETIRED.lock();
        forget_readers(retired);
        let index = match retired.iter().position(|(_, readers)| readers.is_empty()) {
            Some(unread) => retired.swap_remove(unread).0.index,
            None => (*taken < BLOCKS).then(|| std::mem::replace(taken, *taken + 1))?,
        };
        Some(Control { index, first: blocks[index].count.0.load(Relaxed), blocks })
    }

    fn attach(&SharedControl { segment, index, first, .. }: &SharedControl) -> Option<Control> {
        let blocks = (segment.0 != 0).then(|| Attached::open(segment).inspect_err(explain_staging).ok())??;
        Some(Control { blocks, index, first })
    }
}

static SERIAL: AtomicU64 = AtomicU64::new(0);

/// What a persistent collective keeps from one start to the next.
#[derive(Default)]
pub(super) struct Kept {
    pub table: Lock<Option<Table>>,
    pub lists: Lock<Lists>,
}

pub struct Series {
    own: Option<Control>,
    next: AtomicU64,
    /// A number whose slot is known to be vacant.
    cleared: AtomicU64,
    shared: OnceLock<Vec<SharedControl>>,
    /// Attached when this rank first has something to post.
    ranks: OnceLock<Option<Vec<Control>>>,
    /// This rank issued all of the latest direct reduction.
    pub(super) was_sole_issuer: AtomicBool,
    pub(super) kept: Option<Box<Kept>>,
}

impl Series {
    /// The ranks must then exchange what `share` gives, and `connect`.
    pub fn open(is_persistent: bool) -> Series {
        let (next, cleared, shared, ranks, was_sole_issuer) = Default::default();
        Series {
            own: Control::take(),
            next,
            cleared,
            shared,
            ranks,
            was_sole_issuer,
            kept: is_persistent.then(Box::default),
        }
    }

    pub fn share(&self) -> SharedControl {
        let share = |&Control { ref blocks, index, first }| SharedControl {
            segment: blocks.key(),
            index,
            first,
            thresholds: thresholds(),
        };
        self.own.as_ref().map_or_else(SharedControl::zeroed, share)
    }

    pub fn connect(&self, all: Vec<SharedControl>) {
        if all.iter().any(|rank| rank.segment.0 != 0 && rank.thresholds != thresholds()) {
            // The ranks would take different routes, and wait for each other for ever.
            warn!(
                "ending the job, since its ranks differ in accelerator_ferry_reduce_piece, _reduce_split, _sliced_stage_bytes \
                 or _coll_priority, or some run without ferry. Set them alike."
            );
            std::process::abort();
        }
        self.shared.get_or_init(|| all);
    }

    /// Numbers the next collective and passes it, unless an earlier one is still waiting for its turn.
    #[inline]
    pub fn try_pass(&self) -> bool {
        let can_pass = self.is_turn_of(self.next.load(Relaxed));
        if can_pass {
            self.pass(self.take_number());
        }
        can_pass
    }

    /// Numbers the next collective now, and passes it in its turn.
    pub fn pass_later(self: Arc<Self>) -> impl Future<Output = ()> {
        let number = self.take_number();
        async move {
            super::until(|| self.is_turn_of(number)).await;
            self.pass(number);
        }
    }

    /// MPI lets only one thread at a time start a collective on a communicator.
    #[inline]
    pub(super) fn take_number(&self) -> u64 {
        let number = self.next.load(Relaxed);
        self.next.store(number + 1, Relaxed);
        number
    }

    #[inline]
    pub(super) fn is_turn_of(&self, number: u64) -> bool {
        self.own.as_ref().is_none_or(|own| own.reached() == number)
    }

    #[inline]
    pub(super) fn pass(&self, number: u64) {
        self.own.as_ref().inspect(|own| own.pass(number));
    }

    /// The outer `None` is until `connect`, the inner one if a block is out of reach.
    pub(super) fn ranks(&self) -> Option<Option<&[Control]>> {
        let shared = self.shared.get()?;
        Some(
            self.ranks
                .get_or_init(|| self.own.as_ref().and_then(|_| shared.iter().map(Control::attach).collect()))
                .as_deref(),
        )
    }

    /// Does the slow part of the next post while there is time.
    pub(super) fn clear_slot_after(&self, number: u64, ranks: &[Control]) {
        if self.own.as_ref().is_some_and(|own| own.is_vacant(number + 1, ranks)) {
            self.cleared.store(number + 1, Release);
        }
    }

    /// In the number's turn. `None` while ranks may still read what it replaces.
    pub(super) fn try_post(
        &self,
        number: u64,
        contribution: &Contribution,
        operands: Option<&Operands>,
        used_at: u64,
        ranks: &[Control],
    ) -> Option<&Control> {
        let own =
            self.own.as_ref().filter(|own| self.cleared.load(Acquire) == number || own.is_vacant(number, ranks))?;
        own.slot(number).contribution.update(*contribution);
        for (place, operand) in own.slot(number).operands.iter().zip(operands.into_iter().flatten()) {
            place.update(*operand);
        }
        own.slot(number).used_at.set(used_at);
        own.slot(number).serial.set(SERIAL.fetch_add(1, Relaxed));
        own.slot(number).meetings.store(0, Relaxed);
        own.post(number);
        Some(own)
    }
}

impl Drop for Series {
    fn drop(&mut self) {
        let (readers, retired) = (self.ranks.take().flatten().unwrap_or_default(), &mut RETIRED.lock().0);
        retired.extend(self.own.take().map(|own| (own, readers)));
        forget_readers(retired);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collective::slots::Stage;
    use proptest::prelude::*;

    const RANKS: usize = 3;

    proptest! {
        #![proptest_config(crate::seeded())]
        /// Ranks run far apart, and blocks go from one case's series to the next's.
        #[test]
        fn a_rank_that_posts_sees_what_each_other_rank_did(
            steps in prop::collection::vec((0..RANKS, 0..4u8, 0..8usize), 0..600),
        ) {
            let all = [(); RANKS].map(|()| Series::open(false));
            all.iter().for_each(|series| series.connect(all.iter().map(Series::share).collect()));
            let mut did_post = [(); RANKS].map(|()| Vec::new());
            let mut reading = [(); RANKS].map(|()| Vec::new());
            for (rank, action, pick) in steps {
                let (series, number) = (&all[rank], did_post[rank].len() as u64);
                let ranks = series.ranks().unwrap().unwrap();
                if action == 0 && series.try_pass() {
                    did_post[rank].push(false);
                } else if action < 3 && let Some(own) = series.try_post(number, &Contribution { bytes: number as usize, ..Zeroable::zeroed() }, None, 0, ranks) {
                    prop_assert_eq!(series.take_number(), number);
                    did_post[rank].push(true);
                    series.clear_slot_after(number, ranks);
                    reading[rank].push((number, own));
                } else if pick < reading[rank].len() {
                    let (number, own) = reading[rank].remove(pick);
                    own.advance(number, Stage::Left);
                }
                for (number, _) in reading.iter().flatten() {
                    for (control, did_post) in ranks.iter().zip(&did_post) {
                        let expected = did_post.get(*number as usize).copied();
                        prop_assert_eq!(control.has_posted(*number), expected);
                        prop_assert!(expected != Some(true) || control.slot(*number).contribution.get().bytes == *number as usize);
                    }
                }
            }
            reading.iter().flatten().for_each(|(number, own)| own.advance(*number, Stage::Left));
        }
    }
}
