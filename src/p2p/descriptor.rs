//! A rendezvous descriptor: the state of one message, in a segment of its sender's, where both ends read and advance it.

use super::fifo::Fifo;
use crate::engine::SharedCompletion;
use crate::node::{SharedAddress, SharedLayout};
use crate::shm::{Attached, Posted, Process, SegmentKey, Shared, Word, prefetch_to_write};
use crate::trace::slow::Cause;
use bytemuck::Contiguous;
use bytemuck::{Pod, Zeroable};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

/// In one table. A sender makes as many tables as it needs.
pub(super) const DESCRIPTORS: usize = 1 << SegmentKey::INDEX_BITS;
/// Eager messages this short lie side by side, so that a hundred thousand of them do not touch a page each.
const SHORT_BYTES: usize = 256;
/// From `sm`'s usual eager limit to the most that is worth the address space.
const EAGER_BYTES: [usize; 2] = [4 << 10, 64 << 10];

/// Names a descriptor on this node, in the 64 bits that ob1 carries for a sender.
#[derive(Clone, Copy)]
pub struct DescriptorId(pub u64);

impl DescriptorId {
    /// `None` for one of ob1's own pointers.
    #[inline]
    pub fn recognize(word: u64) -> Option<DescriptorId> {
        (word >> 63 == 1).then_some(DescriptorId(word))
    }

    pub(super) fn table(self) -> SegmentKey {
        SegmentKey(self.0 - self.index() as u64)
    }

    pub(super) fn index(self) -> usize {
        self.0 as usize % DESCRIPTORS
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Contiguous)]
#[repr(u8)]
pub enum Phase {
    Unmatched,
    /// The sender is copying the data to the eager buffer.
    Buffering,
    /// The send is complete, and the data waits in the eager buffer.
    Buffered,
    /// Matched, with both buffers described: either rank may claim the copy.
    Open,
    /// Matched, and the sender has found that it cannot make the copy.
    Returned,
    /// The receiver cannot map what an ordered send has lent, and waits for other steps.
    Refused,
    /// One rank is issuing the copy.
    Claimed,
    /// To be staged after earlier messages between the two ranks.
    Queued,
    /// The data goes through the FIFO.
    Staging,
    /// The copy is on a GPU, and `completion` tells when it ends.
    Running,
    /// Each rank adds steps to its stream, and they count their chunks in the FIFO.
    Ordered,
    Done,
    /// Final: such a descriptor is never used again.
    Failed,
}

/// What the data of a send must follow.
#[derive(Clone, Copy, PartialEq, Contiguous)]
#[repr(u8)]
pub enum Follows {
    Nothing,
    /// The descriptor's `completion`.
    Completion,
    /// The same, or else the descriptor's `steps`.
    Steps,
    /// Only `steps`, which are in a graph.
    CapturedSteps,
}

/// How a receiver stands to its sender's GPU.
#[derive(Clone, Copy, Default, PartialEq, Contiguous)]
#[repr(u8)]
pub enum Access {
    #[default]
    None,
    /// It could fetch from there, whether or not it does this time.
    Direct,
    /// The same, and the two ranks take turns on that GPU.
    InTurns,
}

/// How the steps of an ordered send offer its data.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SharedSteps {
    /// For the first chunk, and zero if the send has no steps.
    pub signal: u64,
    /// Zero if the receiver reads the sender's buffer itself.
    pub chunk_bytes: usize,
    pub slot_count: usize,
    pub slots: [SharedAddress; 2],
}

/// Counts the uses of a descriptor. The sender reuses it once the copy is done, without waiting for the receiver to notice.
#[derive(Clone, Copy, PartialEq)]
pub struct Generation(u64);

/// The generation, then the phase in the low byte.
#[repr(transparent)]
pub struct State<W>(pub W);

impl<W: Word> State<W> {
    pub fn generation(&self) -> Generation {
        Generation(self.0.load(Acquire) >> 8)
    }

    /// The sender starts a generation, after filling in the descriptor.
    pub fn begin(&self) -> Generation {
        let next = Generation(self.generation().0 + 1);
        self.set(next, Phase::Unmatched);
        next
    }

    #[inline]
    pub fn phase(&self, Generation(generation): Generation) -> Phase {
        let state = self.0.load(Acquire);
        if state >> 8 == generation { Phase::from_integer(state as u8).unwrap_or(Phase::Failed) } else { Phase::Done }
    }

    /// For the rank whose turn it is.
    #[inline]
    pub fn set(&self, Generation(generation): Generation, phase: Phase) {
        self.0.store(generation << 8 | phase as u64, Release);
    }

    /// For a step that the other rank may take first.
    #[inline]
    pub fn advance(&self, Generation(generation): Generation, from: Phase, to: Phase) -> bool {
        self.0.replace_if(generation << 8 | from as u64, generation << 8 | to as u64)
    }

    /// For the rank that has claimed the copy: `post` writes its completion.
    #[inline]
    pub fn run(&self, generation: Generation, post: impl FnOnce()) {
        // Whoever reads this completion in place of an earlier one must also see that the generation has changed.
        W::fence(Release);
        post();
        self.set(generation, Phase::Running);
    }

    /// For a generation that was seen `Running`. `None` if it has ended since, and `read` may be of another message.
    #[inline]
    pub fn read_running<Value>(&self, generation: Generation, read: impl FnOnce() -> Value) -> Option<Value> {
        let value = read();
        W::fence(Acquire);
        (self.phase(generation) == Phase::Running).then_some(value)
    }
}

/// What a receiver writes for a copy of its own is in the first cache line.
#[repr(C, align(128))]
pub(super) struct Descriptor {
    pub state: State<AtomicU64>,
    next_in_inbox: AtomicU32,
    is_in_inbox: AtomicU8,
    access: AtomicU8,
    follows: AtomicU8,
    /// From `Staging` on.
    cause: AtomicU8,
    pub bytes: Posted<usize>,
    /// From `Open` or `Claimed` on: less than `bytes` if the receive is too short.
    pub accepted_bytes: Posted<usize>,
    pub completion: Posted<SharedCompletion>,
    pub source: Posted<SharedAddress>,
    /// From `Open` on.
    pub target: Posted<SharedAddress>,
    /// Touched only for an end that has `span_bytes`.
    pub source_layout: Posted<SharedLayout>,
    pub target_layout: Posted<SharedLayout>,
    pub steps: Posted<SharedSteps>,
    pub fifo: Fifo,
}

impl Descriptor {
    #[inline]
    pub fn access(&self) -> Access {
        Access::from_integer(self.access.load(Relaxed)).unwrap_or_default()
    }

    #[inline]
    pub fn set_access(&self, access: Access) {
        self.access.store(access as u8, Relaxed);
    }

    pub fn cause(&self) -> Cause {
        Cause::from_integer(self.cause.load(Relaxed)).unwrap_or(Cause::None)
    }

    pub fn set_cause(&self, cause: Cause) {
        self.cause.store(cause as u8, Relaxed);
    }

    #[inline]
    pub fn follows(&self) -> Follows {
        Follows::from_integer(self.follows.load(Relaxed)).unwrap_or(Follows::CapturedSteps)
    }

    /// After the generation has begun, which a late reader of the last one's completion must see first.
    #[inline]
    pub fn set_follows(&self, follows: Follows, completion: Option<SharedCompletion>) {
        self.follows.store(follows as u8, Relaxed);
        if let Some(completion) = completion {
            std::sync::atomic::fence(Release);
            self.completion.set(completion);
        }
    }
    /// For a rank that leaves, and whose flags may be gone before the other end looks.
    pub fn end_if_issued_by(&self, own: &Attached<Process>) {
        let generation = self.state.generation();
        let completion =
            self.state.read_running(generation, || self.completion.get()).filter(|it| it.owner == own.key());
        if let Some(completion) = completion.and_then(|completion| completion.attach(own.clone())) {
            let end = if completion.outcome() == Some(true) { Phase::Done } else { Phase::Failed };
            self.state.advance(generation, Phase::Running, end);
        }
    }
}

/// Its tail holds an eager buffer for each descriptor.
#[repr(C)]
pub(super) struct Table {
    pub owner: Posted<SegmentKey>,
    /// How many descriptors the owner's earlier tables have.
    first: Posted<usize>,
    pub descriptors: [Descriptor; DESCRIPTORS],
}

// SAFETY: it is made of atomics.
unsafe impl Shared for Table {}

impl Table {
    pub fn create(owner: SegmentKey, first: usize, eager_limit: usize) -> std::io::Result<Attached<Table>> {
        let tail_bytes =
            DESCRIPTORS * (SHORT_BYTES + eager_limit.next_power_of_two().clamp(EAGER_BYTES[0], EAGER_BYTES[1]));
        Attached::<Table>::create(tail_bytes).inspect(|table| {
            table.owner.set(owner);
            table.first.set(first);
        })
    }

    /// The address of a descriptor's eager buffer, if that holds so many bytes.
    pub fn eager_buffer(table: &Attached<Table>, index: usize, bytes: usize) -> Option<usize> {
        let room = (table.tail().len() / DESCRIPTORS).checked_sub(SHORT_BYTES).filter(|room| bytes <= *room)?;
        table.in_tail(
            if bytes <= SHORT_BYTES { index * SHORT_BYTES } else { DESCRIPTORS * SHORT_BYTES + index * room },
            bytes,
        )
    }

    /// Leaves out the descriptors that have never been used, which are the last ones.
    pub fn used(&self) -> impl Iterator<Item = &Descriptor> {
        self.descriptors.iter().take_while(|descriptor| descriptor.state.generation().0 > 0)
    }

    /// Of a rank that has left: whether a message that has completed there may still wait for its receiver.
    pub fn has_unreceived(&self) -> bool {
        self.used().any(|Descriptor { state, .. }| (state.phase(state.generation()) as u8) < Phase::Running as u8)
    }

    /// Has the owner look at a descriptor. Its inbox is a stack of descriptors' numbers, plus one.
    #[inline]
    pub fn notify(&self, owner: &Process, index: usize) {
        let (descriptor, link) = (&self.descriptors[index], self.first.get().wrapping_add(index + 1));
        prefetch_to_write(&owner.inbox);
        if descriptor.is_in_inbox.swap(1, AcqRel) == 0 {
            let _ = owner.inbox.0.fetch_update(Release, Relaxed, |top| {
                descriptor.next_in_inbox.store(top as u32, Relaxed);
                Some(link as u64)
            });
        }
    }
}

/// Empties this process's inbox into `numbers`, newest first. Each link costs a cache miss, so it fetches the descriptors
/// that are likely to follow meanwhile: `previous` has for each the one that was sent before it.
pub(super) fn take_inbox(own: &Process, tables: &[&Attached<Table>], previous: &[usize], numbers: &mut Vec<usize>) {
    const FETCHED_AHEAD: usize = 6;
    let find = |number: usize| tables.get(number / DESCRIPTORS).map(|table| &table.descriptors[number % DESCRIPTORS]);
    let fetch = |number| {
        let likely = std::iter::successors(Some(number), |number| previous.get(*number).copied());
        likely.take(FETCHED_AHEAD).filter_map(find).for_each(prefetch_to_write);
    };
    let mut link = own.inbox.0.swap(0, Acquire) as usize;
    // The flag ends a stack that a stray store has made a circle.
    while let Some(number) = link.checked_sub(1)
        && let Some(descriptor) = find(number)
        && let () = fetch(number)
        && let next = descriptor.next_in_inbox.load(Relaxed)
        && descriptor.is_in_inbox.swap(0, AcqRel) != 0
    {
        numbers.push(number);
        link = next as usize;
    }
}
