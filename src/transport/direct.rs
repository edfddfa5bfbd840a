//! The route from device to device: one copy, issued by whichever end claims the ticket.

use super::buffer::Buffer;
use super::exports::SharedAddress;
use super::node::{Completion, Lease, Node, Watch};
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
    table_lease: Option<Lease>,
    watched: Option<Watch>,
}

impl DirectCopy {
    /// Issues the copy for a ticket that this rank has claimed. `false` leaves the ticket claimed.
    pub fn start(
        &mut self,
        node: &mut Node,
        ticket: Use,
        end: End,
        buffer: &Buffer,
        other: &SharedAddress,
        bytes: usize,
    ) -> bool {
        let Some(own) = buffer.device() else { return false };
        if buffer.array().is_some() || other.span_bytes > 0 {
            return self.start_by_layout(node, ticket, end, buffer, other, bytes).is_some();
        }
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
                self.run(node, ticket, completion, lease);
                true
            }
            Err(error) => {
                explain!("staging {bytes} bytes: {error}");
                node.release(lease);
                false
            }
        }
    }

    /// One launch reads the sender's layout and writes the receiver's.
    #[inline(never)]
    fn start_by_layout(
        &mut self,
        node: &mut Node,
        ticket: Use,
        end: End,
        buffer: &Buffer,
        other: &SharedAddress,
        bytes: usize,
    ) -> Option<()> {
        let (gpu, own) = (buffer.device()?.gpu, buffer.side()?);
        let layout = if end == End::Receiver { &ticket.ticket.source_layout } else { &ticket.ticket.target_layout };
        let leased = node.map_side(gpu, other, layout, bytes)?;
        let (to, from) = if end == End::Receiver { (own, leased.side) } else { (leased.side, own) };
        // SAFETY: as in `start`, and each request holds its layout.
        let queued = unsafe { node.copy_sides(gpu, to, from, bytes) };
        let Ok(completion) = queued.inspect_err(|error| explain!("staging {bytes} bytes: {error}")) else {
            node.release_side(leased);
            return None;
        };
        self.run(node, ticket, completion, leased.data);
        self.table_lease = leased.table;
        Some(())
    }

    #[inline]
    fn run(&mut self, node: &mut Node, ticket: Use, completion: Completion, lease: Lease) {
        ticket.ticket.completion.set(completion);
        ticket.set(Phase::Running);
        *self = DirectCopy { lease: Some(lease), table_lease: None, watched: node.watch(&completion) };
    }

    /// Once true, `poll` no longer reads the ticket, whose cache line the other rank is using.
    pub fn is_running(&self) -> bool {
        self.watched.is_some()
    }

    /// For a ticket that has been seen `Running`.
    pub fn poll(&mut self, node: &mut Node, ticket: Use) -> Status {
        if self.watched.is_none() {
            let Some(completion) = ticket.completion() else { return Status::Pending };
            // A rank that has left has ended the ticket first.
            if node.find(&completion).is_none() && ticket.phase() != Phase::Running {
                return Status::Pending;
            }
            self.watched = node.watch(&completion);
        }
        let status = self.watched.as_ref().map_or(Status::Failed, Watch::status);
        if let Some(lease) = self.lease.take_if(|_| status != Status::Pending) {
            node.release(lease);
            self.table_lease.take().into_iter().for_each(|lease| node.release(lease));
        }
        status
    }
}
