//! Collectives through the PML. Unlike a stock algorithm they make no copy that is not a message, so they can be ordered on a
//! stream, and keep any device memory on the device.

use super::messages::{Message, Messages, RECEIVED, SENT};
use super::{report_failure, wait_for};
use crate::datatype::Elements;
use crate::engine::Block;
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::{Outcome, StockRequest, checked, mpi};
use crate::ompi::pieces::{SEND_BUFFERED, SEND_STANDARD};
use crate::ordered::{self, OrderedStream};
use std::ffi::c_int;

/// The messages of one collective that are under way. It must be finished before it is dropped.
pub struct Exchange {
    comm: usize,
    /// The next one is the collective's too.
    tag: c_int,
    requests: Vec<Outcome<StockRequest>>,
}

impl Exchange {
    /// # Safety
    /// The communicator is live, and each buffer that the exchange is given is valid until it has finished.
    pub unsafe fn new(comm: usize, tag: c_int) -> Exchange {
        Exchange { comm, tag, requests: Vec::new() }
    }

    fn start(&mut self, Message { data, peer, direction }: Message, mode: Option<c_int>) {
        let (Elements { address, count, datatype }, tag, mut request) = (data, self.tag + direction, 0);
        // SAFETY: the promise to `new`.
        let start = || unsafe {
            checked(match mode {
                Some(mode) => ((*mpi().pml).isend)(address, count, datatype, peer, tag, mode, self.comm, &mut request),
                None => ((*mpi().pml).irecv)(address, count, datatype, peer, tag, self.comm, &mut request),
            })
            .map(|()| StockRequest::adopt(request))
        };
        let started = (count > 0).then(start);
        self.requests.extend(started);
    }

    pub fn send(&mut self, data: Elements, peer: c_int) {
        self.start(Message { data, peer, direction: 0 }, Some(SEND_STANDARD));
    }

    pub fn receive(&mut self, data: Elements, peer: c_int) {
        self.start(Message { data, peer, direction: 0 }, None);
    }

    /// More messages may be started afterwards.
    pub async fn finish(&mut self) -> Outcome {
        let mut outcome = Ok(());
        for request in self.requests.drain(..) {
            outcome = outcome.and(match request {
                Ok(request) => wait_for(|| request.outcome()).await,
                Err(error) => Err(error),
            });
        }
        outcome
    }

    /// Sends a copy: in a slot, which is made by the time that the request is complete, or else in memory that it returns.
    async fn send_copy(&mut self, message: Message, stream: Option<&OrderedStream>) -> Outcome<Option<Block>> {
        let (data, bytes) = (message.data, message.data.bytes());
        if data.allocation().is_some() && stream.is_some_and(|stream| stream.can_buffer(bytes)) {
            self.start(message, Some(SEND_BUFFERED));
            if let Some(Ok(request)) = self.requests.last() {
                wait_for(|| request.outcome()).await?;
            }
            return Ok(None);
        }
        wait_for_stream(stream)?;
        let on_device = data.engine().filter(|_| stream.is_none()).and_then(|engine| engine.scratch(bytes));
        let block = on_device.map_or_else(|| Block::pageable(bytes), Ok).map_err(report_failure)?;
        let copy = Elements::of_bytes(block.address(), bytes);
        // SAFETY: the block has room, and the rest is the promise to `new`.
        unsafe { copy.copy_from(&data) }.map_err(report_failure)?;
        self.start(Message { data: copy, ..message }, Some(SEND_STANDARD));
        Ok(Some(block))
    }

    /// Starts all messages together.
    pub async fn run(mut self, messages: &Messages, stream: Option<&OrderedStream>) -> Outcome {
        // What cannot be done fails here, before any peer waits for a part of it.
        if stream.is_some_and(|it| {
            it.is_capturing().is_err() || messages.all().any(|message| message.data.allocation().is_none())
        }) {
            wait_for_stream(stream)?;
        }
        let mut copies = Vec::new();
        for message in messages.with_data(SENT).filter(|_| messages.is_replacing) {
            copies.push(self.send_copy(*message, stream).await);
        }
        messages.with_data(RECEIVED).for_each(|message| self.start(*message, None));
        let sends = messages.with_data(SENT).filter(|_| !messages.is_replacing);
        sends.for_each(|message| self.start(*message, Some(SEND_STANDARD)));
        self.finish().await.and(copies.into_iter().try_for_each(|copy| copy.map(drop)))
    }
}

pub fn wait_for_stream(stream: Option<&OrderedStream>) -> Outcome {
    stream.map_or(Ok(()), |stream| stream.wait().inspect_err(ordered::report).map_err(|_| MPI_ERR_OTHER))
}
