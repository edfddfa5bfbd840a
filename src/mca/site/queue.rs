//! The receives of a communicator that cannot be given to ob1 yet: those from any source, and later ones that could take
//! the same message. ob1 cannot cancel a receive that it has matched, so each waits here until a probe has seen its message.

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
    /// With what it is to be posted for. It holds up later ones until it has been.
    chosen: Option<(Receive, Envelope)>,
    /// Counts the changes to `waiting`. What a probe saw before one may have been taken since.
    changes: u64,
    /// That count and ob1's of arrivals, and how many receives must yet be probed for since either changed.
    seen: (u64, u32),
    turns_left: usize,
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
        let receives = Receives {
            waiting: VecDeque::new(),
            chosen: None,
            changes: 0,
            seen: (0, 0),
            turns_left: 0,
            turn: 0,
            is_polled: false,
        };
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
        self.change(|receives| receives.chosen_for(receive).is_none() && receives.remove(receive))
    }

    pub fn chosen_for(&self, receive: Receive) -> Option<Envelope> {
        self.receives.lock().chosen_for(receive)
    }

    /// For one that has been posted, or has got a message elsewhere.
    pub fn remove(&self, receive: Receive) {
        self.change(|receives| receives.remove(receive));
    }

    pub fn clear(&self) {
        self.change(|receives| receives.waiting.clear());
    }

    /// Returns whether the queue is empty, and need not be polled until `push` says so.
    pub fn stop_polling(&self) -> bool {
        let mut receives = self.receives.lock();
        receives.is_polled = !receives.waiting.is_empty();
        !receives.is_polled
    }

    /// Chooses the receive to be posted next, and gives it to `claim` with its own envelope while it cannot be removed. `probe`
    /// finds the earliest message from some source that fits an envelope. Only one thread at a time may call this.
    pub fn choose<Claimed>(
        &self,
        arrivals: u32,
        probe: impl Fn(Envelope) -> Option<Envelope>,
        claim: impl Fn(Receive, Envelope) -> Claimed,
    ) -> Option<Claimed> {
        let mut receives = self.receives.lock();
        let (head, receive) = receives.waiting.front().copied().filter(|_| receives.chosen.is_none())?;
        if head.source != ANY_SOURCE {
            receives.chosen = Some((receive, head));
            return Some(claim(receive, head));
        }
        let (before, length) = (receives.changes, receives.waiting.len());
        if std::mem::replace(&mut receives.seen, (before, arrivals)) != (before, arrivals) {
            receives.turns_left = length;
        }
        receives.turns_left = receives.turns_left.checked_sub(1).filter(|_| self.passing.load(Acquire) == 0)?;
        receives.turn = (receives.turn + 1) % length;
        let in_turn = receives.waiting[receives.turn].0;
        drop(receives);

        let take = |mut wanted: Envelope, mut message: Envelope| loop {
            let mut receives = self.receives.lock();
            let (envelope, receive) = receives.first_for(message).filter(|_| receives.changes == before)?;
            if envelope.tag != ANY_TAG || wanted.tag == ANY_TAG {
                receives.chosen = Some((receive, message));
                return Some(claim(receive, envelope));
            }
            drop(receives);
            // That receive would take an earlier message with another tag.
            wanted = Envelope { tag: ANY_TAG, ..message };
            message = probe(wanted)?;
        };
        let find = |wanted| take(wanted, probe(wanted)?);
        if length == 1 {
            return find(head);
        }
        let Some(earliest) = probe(Envelope::ANY) else {
            let mut receives = self.receives.lock();
            if receives.waiting.iter().all(|(envelope, _)| envelope.tag >= ANY_TAG) {
                receives.turns_left = 0;
            }
            drop(receives);
            return (in_turn.tag < ANY_TAG).then(|| find(in_turn))?;
        };
        take(Envelope::ANY, earliest).or_else(|| find(head)).or_else(|| find(in_turn))
    }
}

impl<Receive: Copy + PartialEq> Receives<Receive> {
    fn first_for(&self, envelope: Envelope) -> Option<(Envelope, Receive)> {
        self.waiting.iter().copied().find(|(waiting, _)| waiting.overlaps(envelope))
    }

    fn chosen_for(&self, receive: Receive) -> Option<Envelope> {
        self.chosen.filter(|(chosen, _)| *chosen == receive).map(|(_, envelope)| envelope)
    }

    fn remove(&mut self, receive: Receive) -> bool {
        self.chosen.take_if(|(chosen, _)| *chosen == receive);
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
                    let arrivals = std::cell::Cell::new(0);
                let advance = || {
                    let receive = queue.choose(arrivals.get(), probe, |receive, _| receive)?;
                    behind.borrow_mut().post(queue.chosen_for(receive)?, receive);
                    queue.remove(receive);
                    Some(())
                };
                for (number, (kind, source, tag)) in events.iter().copied().enumerate() {
                        let (wanted, sent) = (Envelope { source, tag }, Envelope { source: 0, tag: if tag == ANY_TAG { 0 } else { tag } });
                        match kind {
                            0 => _ = advance(),
                            1 => {
                                alone.arrive(sent, number);
    arrivals.update(|count| count + 1);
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
