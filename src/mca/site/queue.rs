//! The receives of a communicator that cannot be given to a PML yet: those from any source, and later ones that could
//! take the same message. A matched receive cannot be cancelled, so posting one to both PMLs would not do.
//!
//! Each waits until a probe has seen its message. It is then posted with that message's source and tag.

use crate::Lock;
use crate::ompi::pml::{ANY_SOURCE, ANY_TAG};
use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::*};

/// That of a message has no wildcard.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Envelope {
    pub source: c_int,
    pub tag: c_int,
}

impl Envelope {
    const ANY: Envelope = Envelope { source: ANY_SOURCE, tag: ANY_TAG };

    /// Whether a message could match both. The tags of collectives are negative, and match no wildcard.
    fn overlaps(self, other: Envelope) -> bool {
        let (low, high) = (self.tag.min(other.tag), self.tag.max(other.tag));
        (self.source == other.source || self.source.min(other.source) == ANY_SOURCE) && (low == high || low == ANY_TAG)
    }
}

struct Receives<Receive> {
    waiting: VecDeque<(Envelope, Receive)>,
    /// It is being posted, and holds up later ones until it has been.
    chosen: Option<Receive>,
    /// Counts the changes to `waiting`. What a probe saw before one may have been taken since.
    changes: u64,
    /// Whose turn it is to be probed for.
    turn: usize,
    is_polled: bool,
}

pub struct Queue<Receive> {
    receives: Lock<Receives<Receive>>,
    length: AtomicUsize,
    /// Calls that have passed the queue, and may not have reached their PML yet.
    passing: AtomicUsize,
}

impl<Receive: Copy + PartialEq> Queue<Receive> {
    pub fn new() -> Self {
        let receives = Receives { waiting: VecDeque::new(), chosen: None, changes: 0, turn: 0, is_polled: false };
        Queue { receives: Lock::new(receives), length: AtomicUsize::new(0), passing: AtomicUsize::new(0) }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.length.load(Relaxed) == 0
    }

    fn change<Value>(&self, change: impl FnOnce(&mut Receives<Receive>) -> Value) -> Value {
        let mut receives = self.receives.lock();
        let value = change(&mut receives);
        receives.changes += 1;
        self.length.store(receives.waiting.len(), Relaxed);
        value
    }

    /// Returns whether the caller must have the queue polled from now on.
    pub fn push(&self, envelope: Envelope, receive: Receive) -> bool {
        self.change(|receives| {
            receives.waiting.push_back((envelope, receive));
            !std::mem::replace(&mut receives.is_polled, true)
        })
    }

    /// Runs a call that takes a message, unless a receive here could want that message.
    pub fn pass<Value>(&self, envelope: Envelope, call: impl FnOnce() -> Value) -> Option<Value> {
        let receives = self.receives.lock();
        receives.first_for(envelope).is_none().then(|| self.passing.fetch_add(1, Relaxed))?;
        drop(receives);
        Some(call()).inspect(|_| _ = self.passing.fetch_sub(1, Release))
    }

    /// Runs a probe, and keeps its answer only if no receive here takes that message.
    pub fn peek<Found>(&self, probe: impl FnOnce() -> Option<(Envelope, Found)>) -> Option<(Envelope, Found)> {
        let before = self.receives.lock().changes;
        probe().filter(|(message, _)| {
            let receives = self.receives.lock();
            receives.changes == before && receives.first_for(*message).is_none()
        })
    }

    /// Takes out a receive that has not been chosen, and returns whether it did.
    pub fn cancel(&self, receive: Receive) -> bool {
        self.change(|receives| receives.chosen != Some(receive) && receives.remove(receive))
    }

    pub fn clear(&self) {
        self.change(|receives| receives.waiting.clear());
    }

    /// Posts a receive if one can be, and returns it with what `post` gave. `probe` finds the earliest message from some
    /// source that fits an envelope. Only one thread at a time may call this.
    pub fn advance<Posted>(
        &self,
        probe: impl Fn(Envelope) -> Option<Envelope>,
        post: impl FnOnce(Receive, Envelope) -> Posted,
    ) -> Option<(Receive, Posted)> {
        let (receive, envelope) = self.choose(probe)?;
        let posted = post(receive, envelope);
        self.change(|receives| receives.chosen.take().map(|receive| receives.remove(receive)));
        Some((receive, posted))
    }

    /// Returns whether the queue is empty, and need not be polled until `push` says so.
    pub fn stop_polling(&self) -> bool {
        let mut receives = self.receives.lock();
        receives.is_polled = !receives.waiting.is_empty();
        !receives.is_polled
    }

    fn choose(&self, probe: impl Fn(Envelope) -> Option<Envelope>) -> Option<(Receive, Envelope)> {
        let mut receives = self.receives.lock();
        let (head, receive) = *receives.waiting.front()?;
        if head.source != ANY_SOURCE {
            receives.chosen = Some(receive);
            return Some((receive, head));
        }
        (self.passing.load(Acquire) == 0).then_some(())?;
        receives.turn = (receives.turn + 1) % receives.waiting.len();
        let (other, before) = (receives.waiting[receives.turn].0, receives.changes);
        drop(receives);

        let find = |mut wanted: Envelope| loop {
            let message = probe(wanted)?;
            let mut receives = self.receives.lock();
            let (envelope, receive) = receives.first_for(message).filter(|_| receives.changes == before)?;
            if envelope.tag != ANY_TAG || wanted.tag == ANY_TAG {
                receives.chosen = Some(receive);
                return Some((receive, message));
            }
            // That receive would take an earlier message with another tag.
            wanted = Envelope { tag: ANY_TAG, ..message };
        };
        find(head).or_else(|| (other != head).then(|| find(Envelope::ANY).or_else(|| find(other)))?)
    }
}

impl<Receive: Copy + PartialEq> Receives<Receive> {
    fn first_for(&self, envelope: Envelope) -> Option<(Envelope, Receive)> {
        self.waiting.iter().copied().find(|(waiting, _)| waiting.overlaps(envelope))
    }

    fn remove(&mut self, receive: Receive) -> bool {
        let index = self.waiting.iter().position(|(_, waiting)| *waiting == receive);
        index.and_then(|index| self.waiting.remove(index)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::cell::RefCell;

    /// One PML that matches as MPI says. Receives and messages are numbered.
    #[derive(Default)]
    struct Model {
        posted: Vec<(Envelope, usize)>,
        unexpected: Vec<(Envelope, usize)>,
        pairs: Vec<(usize, usize)>,
    }

    fn take(list: &mut Vec<(Envelope, usize)>, envelope: Envelope) -> Option<usize> {
        list.iter().position(|(other, _)| other.overlaps(envelope)).map(|index| list.remove(index).1)
    }

    impl Model {
        fn post(&mut self, envelope: Envelope, receive: usize) {
            match take(&mut self.unexpected, envelope) {
                Some(message) => self.pairs.push((receive, message)),
                None => self.posted.push((envelope, receive)),
            }
        }

        fn arrive(&mut self, envelope: Envelope, message: usize) {
            match take(&mut self.posted, envelope) {
                Some(receive) => self.pairs.push((receive, message)),
                None => self.unexpected.push((envelope, message)),
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// With one sender, MPI leaves no choice of which receive takes which message, whenever they arrive.
        #[test]
        fn receives_take_what_one_pml_would_give_them(
            events in prop::collection::vec((0..4u8, -1..1, prop::sample::select(vec![-7, ANY_TAG, 0, 1, 2])), 0..80),
        ) {
            let (queue, behind, mut alone) = (Queue::new(), RefCell::new(Model::default()), Model::default());
            let probe = |wanted| behind.borrow().unexpected.iter().map(|it| it.0).find(|it| it.overlaps(wanted));
            let advance = || queue.advance(probe, |receive, envelope| behind.borrow_mut().post(envelope, receive));
            for (number, (kind, source, tag)) in events.iter().copied().enumerate() {
                let (wanted, sent) = (Envelope { source, tag }, Envelope { source: 0, tag: if tag == ANY_TAG { 0 } else { tag } });
                match kind {
                    0 => _ = advance(),
                    1 => {
                        alone.arrive(sent, number);
                        behind.borrow_mut().arrive(sent, number);
                    }
                    _ => {
                        alone.post(wanted, number);
                        if source == ANY_SOURCE || queue.pass(wanted, || behind.borrow_mut().post(wanted, number)).is_none() {
                            queue.push(wanted, number);
                        }
                    }
                }
            }
            (0..events.len().pow(2)).for_each(|_| _ = advance());
            let mut pairs = behind.into_inner().pairs;
            pairs.sort_unstable();
            alone.pairs.sort_unstable();
            prop_assert_eq!(pairs, alone.pairs);
        }
    }
}
