//! How ranks that share no memory agree on a route: by a stock allreduce of one byte.

use super::wait_for;
use crate::ompi::coll::{Call, Form, Kind, Outcome, Stock, StockRequest, checked};
use std::cell::Cell;

/// A stock call that can be made any number of times.
pub enum StockCall {
    Blocking(Call),
    /// It would be too late to start a non-blocking call when it is reached: other collectives may have been started
    /// meanwhile, on some ranks and not on others.
    Prepared(StockRequest),
}

impl StockCall {
    /// # Safety
    /// The call is valid, and its buffers are whenever it runs.
    pub unsafe fn new(stock: &Stock, call: Call, is_blocking: bool) -> Outcome<StockCall> {
        match is_blocking {
            true => Ok(StockCall::Blocking(call)),
            // SAFETY: the caller's promise.
            false => unsafe { StockRequest::prepare(stock, &call) }.map(StockCall::Prepared),
        }
    }

    pub async fn run(&self, stock: &Stock) -> Outcome {
        match self {
            // SAFETY: the promise to `new`.
            StockCall::Blocking(call) => checked(unsafe { stock.call(call, Form::Blocking) }),
            StockCall::Prepared(request) => {
                request.start()?;
                wait_for(|| request.outcome()).await
            }
        }
    }
}

pub struct Vote {
    poll: StockCall,
    /// The call as it came, on a rank with host buffers.
    whole: StockCall,
    /// Whether a rank has device buffers: as sent, and as received.
    votes: Box<[Cell<u8>; 2]>,
}

impl Vote {
    /// # Safety
    /// As for `StockCall::new`, if all ranks have host buffers.
    pub unsafe fn new(stock: &Stock, whole: Call, is_blocking: bool) -> Outcome<Vote> {
        let votes = Box::new([Cell::new(0), Cell::new(0)]);
        let [sent, received] = votes.each_ref().map(|vote| vote.as_ptr() as usize);
        let poll = Call::on_bytes(Kind::Allreduce, whole.comm, sent, received, 1);
        // SAFETY: the caller's promise, and the votes live as long as the poll.
        unsafe {
            Ok(Vote {
                poll: StockCall::new(stock, poll, is_blocking)?,
                whole: StockCall::new(stock, whole, is_blocking)?,
                votes,
            })
        }
    }

    /// Makes the stock call and returns true, if all ranks have host buffers.
    pub async fn run(&self, stock: &Stock, is_host: bool, is_inter: bool) -> Outcome<bool> {
        let [sent, received] = &*self.votes;
        sent.set((!is_host).into());
        // Between two groups a round tells each only of the other.
        for _ in 0..if is_inter { 2 } else { 1 } {
            self.poll.run(stock).await?;
            sent.set(sent.get() | received.get());
        }
        if sent.get() == 0 { self.whole.run(stock).await.map(|()| true) } else { Ok(false) }
    }
}
