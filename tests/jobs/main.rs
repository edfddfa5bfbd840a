//! Real MPI jobs, run through `ferry run`. One binary with a module per topic, as linking is slow.
//! See docs/testing.md.

#[macro_use]
mod harness;

mod reported;
mod routes;
mod semantics;
mod vtable;
