//! Collectives on device buffers. docs/collectives.md describes the routes.
//!
//! Every route is a future, so that one path serves the blocking, non-blocking and persistent forms. They are polled in
//! MPI's progress loop, and never woken.

mod blocks;
pub mod direct;
mod issue;
mod lane;
pub mod nodes;
mod plan;
mod scratch;
mod shape;
pub mod staged;

pub use lane::{Card, Lane};
pub use shape::{Elements, Shape};

use crate::transport::Node;
use std::task::Poll;

/// Lends the node's resources, and afterwards starts what was queued. `None` if there are none.
pub trait Lender {
    fn with_node<Value>(work: impl FnOnce(&mut Node) -> Value) -> Option<Value>;
}

pub fn wait_for<Value>(mut look: impl FnMut() -> Option<Value>) -> impl Future<Output = Value> {
    std::future::poll_fn(move |_| look().map_or(Poll::Pending, Poll::Ready))
}

fn until(mut holds: impl FnMut() -> bool) -> impl Future<Output = ()> {
    wait_for(move || holds().then_some(()))
}
