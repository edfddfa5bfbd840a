//! A collective that only moves data, as one message for each pair of ranks, all started together. Unlike a stock
//! algorithm it has no buffer of its own, and makes no copy that is not a message, so it can be ordered on a stream.

use super::{report_failure, wait_for};
use crate::datatype::Elements;
use crate::engine::Block;
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::{
    Call, Group, IN_PLACE, Kind, Outcome, PROC_NULL, Retained, StockRequest, checked, mpi, neighbors,
};
use crate::ompi::pieces::{PAIRWISE_TAGS, SEND_BUFFERED, SEND_STANDARD};
use crate::ordered::{self, OrderedStream};
use std::ffi::c_int;
use std::sync::Arc;

struct Message {
    data: Elements,
    peer: c_int,
    tag: c_int,
    _datatype: Retained,
}

pub struct Pairwise {
    comm: usize,
    stream: Option<Arc<OrderedStream>>,
    sends: Vec<Message>,
    receives: Vec<Message>,
    /// What is received replaces what is sent.
    is_replacing: bool,
}

// SAFETY: its addresses are those of an MPI call, which any thread may advance.
unsafe impl Send for Pairwise {}
// SAFETY: it never changes.
unsafe impl Sync for Pairwise {}

impl Pairwise {
    /// All ranks give the same `number`, and another to each collective that is under way.
    ///
    /// # Safety
    /// The call is valid, on an intracommunicator with that group, and its buffers are valid whenever this runs.
    pub unsafe fn new(call: &Call, group: Group, number: u64, stream: Option<Arc<OrderedStream>>) -> Pairwise {
        use Kind::*;
        // SAFETY: the caller's promise.
        let ([mut sent, received], neighbors) =
            unsafe { (call.buffers(group), call.kind.is_among_neighbors().then(|| neighbors(call.comm, group.rank))) };
        let is_in_place = call.send == IN_PLACE || call.receive == IN_PLACE || call.kind == Bcast;
        let (is_replacing, gathers_own) = (
            is_in_place && matches!(call.kind, Alltoall | Alltoallv | Alltoallw),
            is_in_place && matches!(call.kind, Allgather | Allgatherv),
        );
        sent = if is_replacing || gathers_own { received } else { sent };
        // Each side has the root as its only peer, or else all, beginning with a different one on every rank.
        let has_one_peer = [matches!(call.kind, Gather | Gatherv), matches!(call.kind, Bcast | Scatter | Scatterv)];
        let first_tag = PAIRWISE_TAGS.start + 2 * (number % (PAIRWISE_TAGS.len() as u64 / 2)) as c_int;
        let [sends, receives] = [(0, sent), (1, received)].map(|(side, blocks)| {
            let peers: Vec<(usize, c_int)> = match &neighbors {
                Some((lists, _)) => lists[side].iter().copied().enumerate().collect(),
                None if has_one_peer[side] => vec![(0, call.root)],
                None => (0..group.size)
                    .map(|step| (group.rank + step) % group.size)
                    .map(|rank| (rank, rank as c_int))
                    .collect(),
            };
            let peers = peers
                .into_iter()
                .filter(|(_, peer)| *peer != PROC_NULL && !(is_in_place && *peer == group.rank as c_int));
            let message = |(index, peer): (usize, c_int)| {
                let data = blocks?
                    .get(if gathers_own && side == 0 { group.rank } else { index })
                    .filter(|data| data.count > 0 && data.bytes() > 0)?;
                // In a grid both neighbours along an axis may be one rank. What goes down arrives from above.
                let direction = neighbors.as_ref().filter(|(_, is_grid)| *is_grid).map_or(0, |_| (index + side) % 2);
                // SAFETY: the caller's promise.
                let _datatype = unsafe { Retained::new(data.datatype.address()) };
                Some(Message { data, peer, tag: first_tag + direction as c_int, _datatype })
            };
            peers.filter_map(message).collect()
        });
        Pairwise { comm: call.comm, stream, sends, receives, is_replacing }
    }

    fn start(
        &self,
        &Message { peer, tag, .. }: &Message,
        data: Elements,
        mode: Option<c_int>,
    ) -> Outcome<StockRequest> {
        let (Elements { address, count, datatype }, mut request) = (data, 0);
        // SAFETY: promised to `new`, and `run` waits for the request.
        unsafe {
            checked(match mode {
                Some(mode) => ((*mpi().pml).isend)(address, count, datatype, peer, tag, mode, self.comm, &mut request),
                None => ((*mpi().pml).irecv)(address, count, datatype, peer, tag, self.comm, &mut request),
            })
            .map(|()| StockRequest::adopt(request))
        }
    }

    fn wait_for_stream(&self) -> Outcome {
        self.stream
            .as_ref()
            .map_or(Ok(()), |stream| stream.wait().inspect_err(ordered::report).map_err(|_| MPI_ERR_OTHER))
    }

    /// Sends a copy: one in a slot, which is made by the time that the request is complete, or else one on the host.
    fn send_copy(&self, message: &Message, on_host: &mut Vec<Block>) -> Outcome<(StockRequest, bool)> {
        let (data, stream) = (message.data, self.stream.as_ref());
        if data.allocation().is_some() && stream.is_some_and(|stream| stream.can_buffer(data.bytes())) {
            return self.start(message, data, Some(SEND_BUFFERED)).map(|request| (request, true));
        }
        self.wait_for_stream()?;
        on_host.push(Block::pageable(data.bytes()).map_err(report_failure)?);
        let copy = Elements::of_bytes(on_host[on_host.len() - 1].address(), data.bytes());
        // SAFETY: promised to `new`, and the block is that long.
        unsafe { copy.copy_from(&data) }.map_err(report_failure)?;
        self.start(message, copy, Some(SEND_STANDARD)).map(|request| (request, false))
    }

    pub async fn run(&self) -> Outcome {
        // What cannot be done fails here, before any peer waits for a part of it.
        let has_host_data =
            || self.sends.iter().chain(&self.receives).any(|message| message.data.allocation().is_none());
        if self.stream.as_ref().is_some_and(|stream| stream.is_capturing().is_err() || has_host_data()) {
            self.wait_for_stream()?;
        }
        let (mut requests, mut on_host) = (Vec::with_capacity(self.sends.len() + self.receives.len()), Vec::new());
        if self.is_replacing {
            let copies: Vec<_> = self.sends.iter().map(|message| self.send_copy(message, &mut on_host)).collect();
            for (request, _) in copies.iter().flatten().filter(|(_, is_in_slot)| *is_in_slot) {
                let _ = wait_for(|| request.outcome()).await;
            }
            requests.extend(copies.into_iter().map(|copy| copy.map(|(request, _)| request)));
        }
        requests.extend(self.receives.iter().map(|message| self.start(message, message.data, None)));
        let sends = self.sends.iter().filter(|_| !self.is_replacing);
        requests.extend(sends.map(|message| self.start(message, message.data, Some(SEND_STANDARD))));
        let mut outcome = Ok(());
        for request in &requests {
            outcome = outcome.and(match request {
                Ok(request) => wait_for(|| request.outcome()).await,
                Err(error) => Err(*error),
            });
        }
        outcome
    }
}
