//! The components and the hooks on ob1: the only code that Open MPI calls.

mod accelerator;
mod acks;
mod coll;
pub mod component;
mod frameworks;
mod hooks;
mod keys;
pub mod messages;
mod network;
mod ordered;
pub mod osc;
mod partitions;
mod pml;
mod preload;
mod profiling;
mod progress;
mod site;
mod stand_in;
mod support;

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs a callback that can report a failure. A panic has printed its cause, and becomes `on_panic`.
#[inline]
fn guard<Value>(on_panic: Value, body: impl FnOnce() -> Value) -> Value {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(on_panic)
}

/// Runs a callback that holds messages which a peer waits for. After a panic, ending the job is all that avoids a hang.
#[inline]
fn guard_or_abort<Value>(body: impl FnOnce() -> Value) -> Value {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| {
        crate::warn!("ending the job after the internal error above. Please report it.");
        std::process::abort()
    })
}
