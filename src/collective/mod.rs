//! Collectives on device buffers. docs/routes.md describes the routes.
//!
//! Every route is a future, so that one path serves the blocking, non-blocking and persistent forms. They are polled in
//! MPI's progress loop, and never woken.

pub mod alltoall;
mod blocks;
pub mod contribution;
pub mod direct;
mod issue;
mod meetings;
pub mod messages;
pub mod nodes;
pub mod pairwise;
mod plan;
mod planner;
mod scratch;
mod series;
mod shape;
mod short_floats;
pub mod slots;
pub mod staged;
mod steps;
mod table;
pub mod vote;

pub use blocks::Blocks;
pub use series::{Series, SharedControl};
pub use shape::Shape;

use crate::node::EarlierWork;
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::Outcome;
use std::task::Poll;

pub fn wait_for<Value>(mut look: impl FnMut() -> Option<Value>) -> impl Future<Output = Value> {
    std::future::poll_fn(move |_| look().map_or(Poll::Pending, Poll::Ready))
}

fn until(mut holds: impl FnMut() -> bool) -> impl Future<Output = ()> {
    wait_for(move || holds().then_some(()))
}

pub async fn follow(earlier: &EarlierWork) -> Outcome {
    wait_for(|| earlier.outcome()).await.then_some(()).ok_or(MPI_ERR_OTHER)
}

pub fn report_failure(error: crate::device::Error) -> std::ffi::c_int {
    crate::warn!("copying a collective's data: {error}. Check that its buffers are allocated and that long.");
    MPI_ERR_OTHER
}
