//! Moves device data between the ranks of a node, once MPI has matched the two ends.

mod belt;
mod buffer;
mod default_stream;
mod direct;
mod door;
mod exports;
mod frees;
mod layouts;
mod lending;
mod mappings;
mod node;
mod parking;
mod receives;
mod segment;
mod sends;
mod staging;
mod ticket;
mod worklist;

pub use buffer::{Buffer, DeviceAddress, Packer, Place};
pub use default_stream::EarlierWork;
pub use exports::SharedAddress;
pub use lending::{set_lender, with_node};
pub use node::{Completion, Lease, Node, Watch, has_shared_large, now, takes_turns};
pub use segment::{Attached, SegmentKey, Shared};
pub use sends::Offer;
pub use ticket::{Posted, Token};

use crate::device::Error;
use receives::Receive;
use sends::Sends;
use slab::Slab;
use worklist::{Step, Worklist};

/// Requests that have ended, each with whether it succeeded.
pub type Outcomes<Request> = arrayvec::ArrayVec<(Request, bool), 64>;

fn report_failure(error: &Error) {
    crate::warn!(
        "a device message failed: {error}. Check that its buffer is still allocated and as long as the message."
    );
}

/// The caller's requests are opaque here. It completes them after unlocking, since that may start further messages.
pub struct Transport<SendRequest, ReceiveRequest> {
    sends: Sends<SendRequest>,
    /// They are too large to move whenever an earlier one ends, so the worklist holds their keys.
    receives: Slab<Receive<ReceiveRequest>>,
    receiving: Worklist<usize>,
    /// Last, since the others refer to its segments.
    pub node: Node,
}

impl<SendRequest: Copy, ReceiveRequest: Copy> Transport<SendRequest, ReceiveRequest> {
    pub fn new() -> std::io::Result<Self> {
        Ok(Transport {
            sends: Sends::default(),
            receives: Slab::new(),
            receiving: Worklist::default(),
            node: Node::new()?,
        })
    }

    /// Starts a send, whose offer must reach the `receiver` (any number that names it). An eager send completes
    /// even if no receive is posted. `None` leaves the send to the caller.
    pub fn offer(&mut self, request: SendRequest, buffer: Buffer, receiver: usize, is_eager: bool) -> Option<Offer> {
        self.sends.offer(&mut self.node, request, buffer, receiver, is_eager)
    }

    /// While a send is held, only its receiver completes it.
    pub fn hold(&mut self, token: Token, is_held: bool) {
        self.sends.hold(token, is_held);
    }

    /// Takes back a send that was not accepted, by a receiver that `has_declined` or else on a revoked communicator.
    /// Returns its request unless that is complete, and whether its data is lost.
    pub fn withdraw(&mut self, token: Token, has_declined: bool) -> Option<(Option<SendRequest>, bool)> {
        self.sends.withdraw(&mut self.node, token, has_declined)
    }

    /// Answers an offer that has brought its data along. `false` declines it.
    pub fn acknowledge(&mut self, token: Token) -> bool {
        receives::acknowledge(&mut self.node, token).is_some()
    }

    /// Starts the receive that matches a token; `request` is given the length of the message. `false` declines it.
    pub fn accept(&mut self, token: Token, buffer: Buffer, request: impl FnOnce(usize) -> ReceiveRequest) -> bool {
        let Some(mut receive) = Receive::new(&mut self.node, token, buffer, request) else { return false };
        receive.begin(&mut self.node);
        self.receiving.push(self.receives.insert(receive));
        true
    }

    /// Returns whether anything moved.
    pub fn progress(&mut self, sent: &mut Outcomes<SendRequest>, received: &mut Outcomes<ReceiveRequest>) -> bool {
        self.node.belts.has_lent_in_this_poll = false;
        let has_received = self.receiving.poll(|&mut key| {
            if received.is_full() {
                return Step::Waiting;
            }
            self.receives[key].step(&mut self.node).map_or_else(
                |step| step,
                |succeeded| {
                    received.push((self.receives.remove(key).request, succeeded));
                    Step::Ended
                },
            )
        });
        let has_moved = self.sends.progress(&mut self.node, sent) || has_received;
        if has_moved {
            self.sends.note_activity();
        }
        has_moved
    }

    /// Starts what has been queued. Must come before the caller returns to the application.
    pub fn flush(&mut self) {
        self.node.flush();
    }

    /// Lets idle kernels leave, and returns whether `progress` has anything left to do.
    pub fn settle(&mut self) -> bool {
        !self.node.settle() || !self.receives.is_empty() || !self.sends.is_empty()
    }

    /// Call every few milliseconds, even when there is nothing to progress.
    pub fn keep_house(&mut self) {
        self.node.keep_house(self.is_quiet());
    }

    /// Call on entering a collective that synchronises its ranks.
    pub fn release_freed(&mut self, is_barrier: bool) {
        self.node.release_freed(is_barrier, self.is_quiet());
    }

    fn is_quiet(&self) -> bool {
        self.receives.is_empty() && !self.sends.has_matched()
    }
}
