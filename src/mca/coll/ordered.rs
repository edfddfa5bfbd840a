//! A persistent collective on an ordered communicator, whose route is not ordered.

use super::tasks::{Operation, give_request};
use crate::collective::pairwise::wait_for_stream;
use crate::collective::wait_for;
use crate::ompi::coll::{Form, Outcome, StockRequest};
use crate::ordered::OrderedStream;
use std::sync::Arc;

/// A persistent request that takes a route which is not ordered.
struct AfterWait(Arc<OrderedStream>, StockRequest);

// SAFETY: MPI lets only one thread at a time use a request.
unsafe impl Send for AfterWait {}
// SAFETY: as above.
unsafe impl Sync for AfterWait {}

impl Operation for AfterWait {
    async fn run(&self) -> Outcome {
        wait_for_stream(Some(&self.0)).and_then(|()| self.1.start())?;
        wait_for(|| self.1.outcome()).await
    }
}

/// # Safety
/// The form is that of the current call, on `comm`, and `make` leaves a persistent request in the place that it is given.
pub unsafe fn wait_at_each_start(
    comm: usize,
    form: Form,
    stream: Arc<OrderedStream>,
    make: impl FnOnce(*mut usize) -> Outcome,
) -> Outcome {
    let mut request = 0;
    make(&raw mut request)?;
    // SAFETY: the caller's promise.
    unsafe { give_request(comm, form, Arc::new(AfterWait(stream, StockRequest::adopt(request)))) }
}
