//! Long device messages between nodes. They travel as a few host messages at a time, from and to pinned memory, so the
//! network uses whatever protocol is fastest for host data while the GPU copies the pieces before and after.
//!
//! The pieces use the message's own communicator, under negative tags that no wildcard matches.
//! Two messages to a peer run at a time. The older one always has memory, and a receiver hears of a message only once its
//! sender has, so none waits for a third rank. If a copy fails, the remaining pieces go empty and both calls return an error.

mod transfer;

pub use transfer::{Plan, Transfer};

use crate::ompi::Ompi;
use crate::worklist::{PeerQueues, Worklist};

/// The second message in one direction hides the start and the end of the first.
const MOST_PER_PEER: usize = 2;

/// Whoever waits for a transfer.
pub trait Owner {
    /// The same for all transfers with one process.
    fn peer(&self) -> usize;
    /// A transfer is about to start. False puts that off.
    fn announce(&self, plan: &Plan) -> bool;
}

/// Each peer's oldest transfers in either direction always run, and a receiver hears of one only once the sender runs it.
/// So no transfer waits for a third rank.
pub struct Transfers<Request> {
    queued: PeerQueues<(usize, bool), (Request, Transfer), MOST_PER_PEER>,
    running: Worklist<(Request, Transfer)>,
}

impl<Request: Owner> Transfers<Request> {
    pub const fn new() -> Self {
        Transfers { queued: PeerQueues::new(), running: Worklist::new() }
    }

    pub fn add(&self, request: Request, transfer: Transfer) {
        let admitted = self.queued.admit((request.peer(), transfer.is_send), (request, transfer));
        self.running.extend(admitted);
    }

    /// Returns whether anything has moved. `end` gets each transfer that is done.
    #[inline]
    pub fn progress(&self, ompi: &Ompi, end: impl Fn(Request, &Transfer)) -> bool {
        self.running.poll(|item| {
            let has_moved =
                item.as_mut().is_some_and(|(request, transfer)| transfer.advance(ompi, |plan| request.announce(plan)));
            if let Some((request, transfer)) = item.take_if(|(_, transfer)| transfer.is_done()) {
                let next = self.queued.finish((request.peer(), transfer.is_send));
                self.running.extend(next);
                end(request, &transfer);
            }
            has_moved
        })
    }

    pub fn clear(&self) {
        self.queued.clear();
        self.running.take_all();
    }
}
