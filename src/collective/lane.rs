//! How the ranks of a node agree on a route without messages.
//!
//! A lane numbers a series of collectives that all its ranks start in the same order. Each rank has a desk in its own
//! shared memory. For every number it either posts its device buffers there or passes, and then counts the number as
//! reached. Passing is one store and never waits, so host buffers pay next to nothing. Only a rank that has posted reads
//! other desks. A desk's count never goes back, even when another lane takes the desk over, so a late reader still learns
//! that the rank passed.

use super::plan::Offer;
use crate::device::Line;
use crate::transport::{Attached, Completion, Posted, SegmentKey, Shared};
use crate::{explain, settings, warn};
use parking_lot::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock, Weak};

/// The most lanes that a process can post to. A further one always passes.
const DESKS: usize = 4096;
/// The collectives of a lane that can be under way at once. Further ones wait for their turn.
const POSTS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
pub enum Stage {
    Offered,
    /// An issuer has all that it needs to start.
    Ready,
    /// An issuer has written its report.
    Reported,
    /// The rank reads no other rank's post for this number any more.
    Left,
    /// The rank has left with an error.
    Failed,
}
const STAGES: u64 = 8;

/// What became of an issuer's share.
#[derive(Clone, Copy, Default)]
pub struct Report {
    /// All of it was started.
    pub is_whole: bool,
    /// Some of it has failed on the GPU.
    pub has_failed: bool,
    /// The only work that may still be running; `None` if nothing was started.
    pub last: Option<Completion>,
}

/// What changes from one collective to the next is in the first cache line. An offer is written only when it differs, so
/// in a loop over the same buffers it stays in the readers' caches.
#[repr(C, align(128))]
pub struct Post {
    /// The desk's count once the number is reached, then the stage.
    state: AtomicU64,
    /// When the rank last used its GPU.
    pub used_at: Posted<u64>,
    pub report: Posted<Report>,
    pub offer: Posted<Offer>,
}

const _: () = assert!(std::mem::offset_of!(Post, report) + size_of::<Report>() <= 64);

impl Post {
    pub fn has_reached(&self, stage: Stage) -> bool {
        self.state.load(Acquire) % STAGES >= stage as u64
    }

    /// For the owner.
    pub fn advance(&self, stage: Stage) {
        self.state.store(self.state.load(Relaxed) / STAGES * STAGES + stage as u64, Release);
    }
}

#[repr(C)]
struct Desk {
    reached: Line,
    posts: [Post; POSTS],
}

#[repr(C)]
struct Office {
    key: AtomicU64,
    desks: [Desk; DESKS],
}

// SAFETY: what is not atomic is written before, and read after, a change of a post's state.
unsafe impl Sync for Office {}

// SAFETY: all zero is a valid start, and a post is read only after its owner has written it.
unsafe impl Shared for Office {
    fn key_word(&self) -> &AtomicU64 {
        &self.key
    }
}

/// Tells other ranks where a rank's desk is. All zero: it has none.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Card {
    office: u64,
    desk: usize,
    first: u64,
    /// The parameters on which ranks must agree.
    thresholds: [usize; 2],
}

fn thresholds() -> [usize; 2] {
    [settings::REDUCE_PIECE.bytes(), settings::REDUCE_SPLIT.bytes()]
}

/// A desk as one lane uses it.
#[derive(Clone)]
pub struct Seat {
    office: Arc<Attached<Office>>,
    desk: usize,
    /// The desk's count when the lane began.
    first: u64,
}

impl Seat {
    fn desk(&self) -> &Desk {
        &self.office.desks[self.desk]
    }

    fn reached(&self) -> u64 {
        self.desk().reached.0.load(Acquire) - self.first
    }

    fn reach(&self, number: u64) {
        self.desk().reached.0.store(self.first + number + 1, Release);
    }

    /// Where the rank posts for a number, if it does.
    pub fn post(&self, number: u64) -> &Post {
        &self.desk().posts[number as usize % POSTS]
    }

    /// `None` until the rank has reached the number. To a reader that has not posted, or has left, an old post may look
    /// like a pass.
    pub fn has_posted(&self, number: u64) -> Option<bool> {
        let is_posted = || self.post(number).state.load(Acquire) / STAGES == self.first + number + 1;
        if is_posted() { Some(true) } else { (self.reached() > number).then(is_posted) }
    }

    /// Whether no rank will read what this desk last posted in the place of `number`.
    fn is_vacant(&self, number: u64, all: &[Seat]) -> bool {
        let count = self.post(number).state.load(Relaxed) / STAGES;
        let has_left = |old, seat: &Seat| {
            seat.has_posted(old).is_some_and(|has_posted| {
                // The place may be filled again between the two looks, which only delays the answer.
                !has_posted || seat.post(old).has_reached(Stage::Left)
            })
        };
        count.checked_sub(self.first + 1).is_none_or(|old| all.iter().all(|seat| has_left(old, seat)))
    }
}

struct Registry {
    /// `Some(None)` remembers a failure.
    own: Option<Option<Arc<Attached<Office>>>>,
    desks_used: usize,
    /// Desks whose lanes have ended, each with the ranks that may still read it.
    abandoned: Vec<(Seat, Vec<Seat>)>,
    /// Other ranks' are detached with the last lane that uses them, since those ranks may have ended.
    attached: Vec<Weak<Attached<Office>>>,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { own: None, desks_used: 0, abandoned: Vec::new(), attached: Vec::new() });

fn explain_staging(error: &std::io::Error) {
    explain!("collectives are staged, for want of shared memory: {error}");
}

impl Registry {
    fn take_desk(&mut self) -> Option<Seat> {
        let office = self
            .own
            .get_or_insert_with(|| {
                Office::create()
                    .inspect_err(explain_staging)
                    .inspect(|office| self.attached.push(Arc::downgrade(office)))
                    .ok()
            })
            .clone()?;
        self.forget_readers();
        let desk = match self.abandoned.iter().position(|(_, readers)| readers.is_empty()) {
            Some(index) => self.abandoned.swap_remove(index).0.desk,
            None if self.desks_used < DESKS => {
                self.desks_used += 1;
                self.desks_used - 1
            }
            None => return None,
        };
        Some(Seat { desk, first: office.desks[desk].reached.0.load(Relaxed), office })
    }

    fn forget_readers(&mut self) {
        for (own, readers) in self.abandoned.iter_mut().filter(|(_, readers)| !readers.is_empty()) {
            if (0..POSTS as u64).all(|number| own.is_vacant(number, readers)) {
                readers.clear();
            }
        }
        self.attached.retain(|office| office.strong_count() > 0);
    }

    fn find(&mut self, card: &Card) -> Option<Seat> {
        let key = Some(SegmentKey(card.office)).filter(|_| card.office != 0)?;
        let office =
            self.attached.iter().filter_map(Weak::upgrade).find(|office| office.key() == key).or_else(|| {
                Office::open(key)
                    .inspect_err(explain_staging)
                    .inspect(|office| self.attached.push(Arc::downgrade(office)))
                    .ok()
            })?;
        Some(Seat { office, desk: card.desk, first: card.first })
    }
}

pub struct Lane {
    own: Option<Seat>,
    next: AtomicU64,
    /// A number whose place is known to be vacant.
    cleared: AtomicU64,
    cards: OnceLock<Vec<Card>>,
    /// Attached when this rank first has something to post.
    seats: OnceLock<Option<Vec<Seat>>>,
}

impl Lane {
    /// The ranks must then exchange their cards.
    pub fn open() -> Lane {
        let own = REGISTRY.lock().take_desk();
        Lane {
            own,
            next: AtomicU64::new(0),
            cleared: AtomicU64::new(0),
            cards: OnceLock::new(),
            seats: OnceLock::new(),
        }
    }

    pub fn card(&self) -> Card {
        self.own.as_ref().map_or_else(Card::default, |own| Card {
            office: own.office.key().0,
            desk: own.desk,
            first: own.first,
            thresholds: thresholds(),
        })
    }

    pub fn introduce(&self, cards: Vec<Card>) {
        if cards.iter().any(|card| card.office != 0 && card.thresholds != thresholds()) {
            // The ranks would take different routes, and wait for each other for ever.
            warn!(
                "ending the job, since its ranks differ in accelerator_ferry_reduce_piece, _reduce_split or _coll_priority, \
                 or some run without ferry. Set them alike."
            );
            std::process::abort();
        }
        self.cards.get_or_init(|| cards);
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
        self.own.as_ref().inspect(|own| own.reach(number));
    }

    /// Every rank's seat. The outer `None` is until the introduction, the inner one if a desk is out of reach.
    pub(super) fn seats(&self) -> Option<Option<&[Seat]>> {
        let cards = self.cards.get()?;
        let attach = || self.own.as_ref().and_then(|_| cards.iter().map(|card| REGISTRY.lock().find(card)).collect());
        Some(self.seats.get_or_init(attach).as_deref())
    }

    /// Does the slow part of the next post while there is time.
    pub(super) fn clear_place_after(&self, number: u64, seats: &[Seat]) {
        if self.own.as_ref().is_some_and(|own| own.is_vacant(number + 1, seats)) {
            self.cleared.store(number + 1, Release);
        }
    }

    /// In the number's turn. `None` while ranks may still read the post that it replaces.
    pub(super) fn try_post(&self, number: u64, offer: &Offer, used_at: u64, seats: &[Seat]) -> Option<&Post> {
        let own =
            self.own.as_ref().filter(|own| self.cleared.load(Acquire) == number || own.is_vacant(number, seats))?;
        let post = own.post(number);
        if post.offer.get() != *offer {
            post.offer.set(*offer);
        }
        post.used_at.set(used_at);
        post.state.store((own.first + number + 1) * STAGES + Stage::Offered as u64, Release);
        own.reach(number);
        Some(post)
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let readers = self.seats.take().flatten().unwrap_or_default();
        let mut registry = REGISTRY.lock();
        registry.abandoned.extend(self.own.take().map(|own| (own, readers)));
        registry.forget_readers();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::SharedAddress;
    use proptest::prelude::*;

    const RANKS: usize = 3;

    fn offer(number: u64) -> Offer {
        let nowhere = SharedAddress::nowhere(SegmentKey(1));
        Offer {
            input: nowhere,
            output: nowhere,
            bytes: number as usize,
            gpu: 0,
            takes_turns: false,
            folds: false,
            after: None,
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        /// Ranks run far apart, and desks go from one case's lanes to the next's.
        #[test]
        fn a_rank_that_posts_sees_what_each_other_rank_did(
            steps in prop::collection::vec((0..RANKS, 0..4u8, 0..8usize), 0..600),
        ) {
            let lanes = [(); RANKS].map(|()| Lane::open());
            lanes.iter().for_each(|lane| lane.introduce(lanes.iter().map(Lane::card).collect()));
            let mut did_post = [(); RANKS].map(|()| Vec::new());
            let mut reading = [(); RANKS].map(|()| Vec::new());
            for (rank, action, pick) in steps {
                let (lane, number) = (&lanes[rank], did_post[rank].len() as u64);
                let seats = lane.seats().unwrap().unwrap();
                if action == 0 && lane.try_pass() {
                    did_post[rank].push(false);
                } else if action < 3 && let Some(post) = lane.try_post(number, &offer(number), 0, seats) {
                    prop_assert_eq!(lane.take_number(), number);
                    did_post[rank].push(true);
                    lane.clear_place_after(number, seats);
                    reading[rank].push((number, post));
                } else if pick < reading[rank].len() {
                    reading[rank].remove(pick).1.advance(Stage::Left);
                }
                for (number, _) in reading.iter().flatten() {
                    for (seat, did_post) in seats.iter().zip(&did_post) {
                        let expected = did_post.get(*number as usize).copied();
                        prop_assert_eq!(seat.has_posted(*number), expected);
                        prop_assert!(expected != Some(true) || seat.post(*number).offer.get().bytes == *number as usize);
                    }
                }
            }
            reading.iter().flatten().for_each(|(_, post)| post.advance(Stage::Left));
        }
    }
}
