//! A ticket: the state of one message, in its sender's segment, where both ends read and advance it.

use super::exports::SharedAddress;
use super::layouts::SharedLayout;
use super::node::Completion;
use super::segment::SegmentKey;
use super::staging::Lane;
use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};

/// The most sends that a rank can have pending on the fast path.
pub const TICKETS: usize = 1 << 17;

/// Names a ticket on this node, in the 64 bits that ob1 carries for a sender.
#[derive(Clone, Copy)]
pub struct Token(pub u64);

impl Token {
    pub fn new(segment: SegmentKey, index: usize) -> Token {
        Token(segment.0 | index as u64)
    }

    /// `None` for one of ob1's own pointers.
    #[inline]
    pub fn recognize(word: u64) -> Option<Token> {
        (word >> 63 == 1).then_some(Token(word))
    }

    pub fn segment(self) -> SegmentKey {
        SegmentKey(self.0 & !(TICKETS as u64 - 1))
    }

    pub fn index(self) -> usize {
        self.0 as usize % TICKETS
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Waits for its receive.
    Offered,
    /// The sender is copying the data to its segment.
    Parking,
    /// The send is complete, and the data waits in the segment.
    Parked,
    /// Matched, with both buffers described: either rank may claim the copy.
    Open,
    /// Matched, and the sender has found that it cannot make the copy.
    Returned,
    /// One rank is issuing the copy.
    Claimed,
    /// The copy is on a GPU, and `completion` tells when it ends.
    Running,
    /// The data goes through a lane of the sender's staging area.
    Staging,
    Done,
    /// Final: such a ticket is never used again.
    Failed,
}

const PHASES: [Phase; 10] = {
    use Phase::*;
    [Offered, Parking, Parked, Open, Returned, Claimed, Running, Staging, Done, Failed]
};

/// A value that one rank writes before a change of phase, and the other reads after it.
#[repr(transparent)]
pub struct Posted<Value>(UnsafeCell<Value>);

impl<Value: Copy> Posted<Value> {
    pub fn set(&self, value: Value) {
        // SAFETY: the phase keeps the other rank from acting on the value meanwhile.
        unsafe { self.0.get().write(value) }
    }

    pub fn get(&self) -> Value {
        // SAFETY: the values are plain numbers, valid whatever their bits.
        unsafe { self.0.get().read_volatile() }
    }
}

/// What a receiver writes for a copy of its own is in the first cache line.
#[repr(C, align(128))]
pub struct Ticket {
    /// The number of uses, then the phase in the low byte.
    state: AtomicU64,
    next_in_inbox: AtomicU32,
    /// The receiver could fetch from the sender's GPU, whether or not it does this time.
    pub receiver_has_gpu: AtomicBool,
    pub bytes: Posted<usize>,
    /// From `Open` or `Claimed` on: less than `bytes` if the receive is too short.
    pub accepted_bytes: Posted<usize>,
    pub completion: Posted<Completion>,
    pub source: Posted<SharedAddress>,
    /// From `Open` on.
    pub target: Posted<SharedAddress>,
    pub lane: Lane,
    /// Touched only for an end that has `span_bytes`.
    pub source_layout: Posted<SharedLayout>,
    pub target_layout: Posted<SharedLayout>,
}

/// For a word that is about to be read and then written. Asking for both at once saves a trip to the other rank's cache.
#[inline]
pub fn prefetch_to_write<Shared>(shared: &Shared) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a hint, which older processors take as no operation.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) shared, options(nostack, preserves_flags, readonly))
    };
}

/// One use of a ticket. The sender reuses a ticket once its copy is done, without waiting for the receiver to notice.
#[derive(Clone, Copy)]
pub struct Use {
    pub ticket: &'static Ticket,
    number: u64,
}

// SAFETY: tickets are made to be shared.
unsafe impl Send for Use {}

impl Use {
    /// The sender starts a use, after filling in the ticket.
    pub fn begin(ticket: &'static Ticket) -> Use {
        let next = Use { ticket, number: Use::current(ticket).number + 1 };
        next.set(Phase::Offered);
        next
    }

    pub fn current(ticket: &'static Ticket) -> Use {
        Use { ticket, number: ticket.state.load(Acquire) >> 8 }
    }

    /// Leaves out the tickets that have never been used, which are the last ones.
    pub fn latest_of_each(tickets: &'static [Ticket]) -> impl Iterator<Item = Use> {
        tickets.iter().map(Use::current).take_while(|latest| latest.number > 0)
    }

    /// Of a rank that has left: whether no receiver has anything left to do with its tickets.
    pub fn all_have_ended(tickets: &[Ticket]) -> bool {
        let states = tickets.iter().map(|ticket| ticket.state.load(Acquire)).take_while(|state| state >> 8 > 0);
        states.map(|state| state as u8).all(|phase| phase >= Phase::Done as u8 || phase == Phase::Running as u8)
    }

    fn state(self, phase: Phase) -> u64 {
        self.number << 8 | phase as u64
    }

    pub fn phase(self) -> Phase {
        let state = self.ticket.state.load(Acquire);
        if state >> 8 != self.number {
            return Phase::Done;
        }
        PHASES.get(state as u8 as usize).copied().unwrap_or(Phase::Failed)
    }

    /// For the rank whose turn it is.
    pub fn set(self, phase: Phase) {
        self.ticket.state.store(self.state(phase), Release);
    }

    /// For a step that the other rank may take first.
    pub fn advance(self, from: Phase, to: Phase) -> bool {
        self.ticket.state.compare_exchange(self.state(from), self.state(to), AcqRel, Acquire).is_ok()
    }

    /// Of a ticket seen `Running`. `None` if it has moved on since, and may describe another message.
    pub fn completion(self) -> Option<Completion> {
        let completion = self.ticket.completion.get();
        fence(Acquire);
        (self.phase() == Phase::Running).then_some(completion)
    }
}

/// The tickets that receivers have matched and their sender has not yet looked at: a stack of indices plus one.
#[repr(C, align(128))]
pub struct Inbox(AtomicU32);

impl Inbox {
    /// Once for each use of a ticket.
    pub fn push(&self, index: usize, ticket: &Ticket) {
        prefetch_to_write(self);
        let _ = self.0.fetch_update(Release, Relaxed, |top| {
            ticket.next_in_inbox.store(top, Relaxed);
            Some(index as u32 + 1)
        });
    }

    /// Appends the indices to `taken`, newest first.
    pub fn take(&self, tickets: &[Ticket], taken: &mut Vec<usize>) {
        if self.0.load(Relaxed) == 0 {
            return;
        }
        let index_of = |link: u32| (link as usize).checked_sub(1).filter(|index| *index < tickets.len());
        let top = index_of(self.0.swap(0, Acquire));
        taken.extend(
            std::iter::successors(top, |index| index_of(tickets[*index].next_in_inbox.load(Relaxed)))
                .take(tickets.len()),
        );
    }
}
