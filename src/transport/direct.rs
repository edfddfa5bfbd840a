//! The route from device to device: one copy, issued by whichever end claims the ticket.

use super::buffer::DeviceAddress;
use super::exports::SharedAddress;
use super::node::{Completion, Lease, Node};
use super::ticket::{Phase, Use};
use crate::device::{Reach, Status};
use crate::explain;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Sender,
    Receiver,
}

/// One end's view of a direct copy.
#[derive(Default)]
pub struct DirectCopy {
    lease: Option<Lease>,
    completion: Option<Completion>,
}

impl DirectCopy {
    /// Issues the copy for a ticket that this rank has claimed. `false` leaves the ticket claimed.
    pub fn start(
        &mut self,
        node: &mut Node,
        ticket: Use,
        end: End,
        own: &DeviceAddress,
        other: &SharedAddress,
        bytes: usize,
    ) -> bool {
        let Some(lease) = node.map(own.gpu, other, bytes) else { return false };
        let (to, from) = if end == End::Receiver { (own.address, lease.address) } else { (lease.address, own.address) };
        // A kernel that strays from an allocation takes the application's context down; the runtime's copy only fails.
        let reach = if !lease.suits_kernels || own.allocation.is_managed || !own.allocation.contains(own.address, bytes)
        {
            Reach::RuntimeOnly
        } else if end == End::Receiver || other.gpu == own.gpu.info.identity {
            Reach::IntoOwnMemory
        } else {
            Reach::OutOfDevice
        };
        // SAFETY: neither request completes before the copy has ended, and the lease is kept as long.
        match unsafe { node.copy(own.gpu, to, from, bytes, reach) } {
            Ok(completion) => {
                ticket.ticket.completion.set(completion);
                ticket.set(Phase::Running);
                *self = DirectCopy { lease: Some(lease), completion: Some(completion) };
                true
            }
            Err(error) => {
                explain!("staging {bytes} bytes: {error}");
                node.release(lease);
                false
            }
        }
    }

    /// Once true, `poll` no longer reads the ticket, whose cache line the other rank is using.
    pub fn is_running(&self) -> bool {
        self.completion.is_some()
    }

    /// For a ticket that has been seen `Running`.
    pub fn poll(&mut self, node: &mut Node, ticket: Use) -> Status {
        self.completion = self.completion.or_else(|| ticket.completion());
        let status = self.completion.as_ref().map_or(Status::Pending, |completion| node.status(completion));
        if let Some(lease) = self.lease.take_if(|_| status != Status::Pending) {
            node.release(lease);
        }
        status
    }
}
