//! The requests of collectives on an ordered communicator, other than those of reductions on the GPU.

use super::tasks::{Operation, block_on, give_request};
use crate::collective::{Pairwise, wait_for};
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::{Form, Outcome, Retained, StockRequest};
use crate::ordered::{self, OrderedStream};
use std::sync::Arc;

pub fn wait(stream: &OrderedStream) -> Outcome {
    stream.wait().inspect_err(ordered::report).map_err(|_| MPI_ERR_OTHER)
}

/// With its communicator, which the application may free meanwhile.
impl Operation for (Pairwise, Retained) {
    async fn run(&self) -> Outcome {
        self.0.run().await
    }
}

/// # Safety
/// The form is that of the current call, on `comm`.
pub unsafe fn run(comm: usize, form: Form, pairwise: Pairwise) -> Outcome {
    match form {
        Form::Blocking => block_on(pairwise.run()),
        // SAFETY: the caller's promise.
        _ => unsafe { give_request(comm, form, Arc::new((pairwise, Retained::new(comm)))) },
    }
}

/// A persistent request that takes a route which is not ordered.
struct AfterWait(Arc<OrderedStream>, StockRequest);

// SAFETY: MPI lets only one thread at a time use a request.
unsafe impl Send for AfterWait {}
// SAFETY: as above.
unsafe impl Sync for AfterWait {}

impl Operation for AfterWait {
    async fn run(&self) -> Outcome {
        wait(&self.0).and_then(|()| self.1.start())?;
        wait_for(|| self.1.outcome()).await
    }
}

/// # Safety
/// As for `run`, and `make` leaves a persistent request in the place that it is given.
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
