//! Collectives on device buffers. docs/collectives.md describes the routes.
//!
//! Every route is a future, so that one path serves the blocking, non-blocking and persistent forms. They are polled in
//! MPI's progress loop, and never woken.

mod blocks;
pub mod direct;
pub mod folded;
mod issue;
mod lane;
pub mod nodes;
mod plan;
mod scratch;
mod shape;
pub mod staged;

pub use lane::{Card, Lane};
pub use shape::{Elements, Shape};

use std::task::Poll;

pub fn wait_for<Value>(mut look: impl FnMut() -> Option<Value>) -> impl Future<Output = Value> {
    std::future::poll_fn(move |_| look().map_or(Poll::Pending, Poll::Ready))
}

fn until(mut holds: impl FnMut() -> bool) -> impl Future<Output = ()> {
    wait_for(move || holds().then_some(()))
}
