//! All that ferry does in MPI's progress loop, and at its end.

use super::coll::tasks;
use super::{guard_or_abort, messages, network, site};
use crate::collective::contribution;
use crate::ordered;
use crate::{engine, node, ompi, window};
use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

const HOUSEKEEPING_INTERVAL_US: u64 = 10_000;
/// Few, since a rank that is seldom in MPI must let go of its peers' freed memory too.
const CALLS_PER_LOOK_AT_CLOCK: u32 = 16;

pub extern "C" fn progress() -> c_int {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    // A count lost between threads does no harm.
    let calls = CALLS.load(Relaxed).wrapping_add(1);
    CALLS.store(calls, Relaxed);
    contribution::note_presence();
    guard_or_abort(|| {
        let has_moved = messages::progress()
            | network::progress()
            | site::progress()
            | window::progress()
            | tasks::progress()
            | ordered::progress();
        engine::progress();
        if calls.is_multiple_of(CALLS_PER_LOOK_AT_CLOCK) {
            keep_house_if_due();
        }
        has_moved.into()
    })
}

#[inline(never)]
fn keep_house_if_due() {
    static DUE_AT: AtomicU64 = AtomicU64::new(0);
    let time = node::now();
    if DUE_AT.fetch_update(Relaxed, Relaxed, |due| (time >= due).then_some(time + HOUSEKEEPING_INTERVAL_US)).is_ok() {
        messages::RECEIVES.keep_house();
        ordered::keep_house();
        node::keep_house(messages::RECEIVES.is_quiet() && messages::SENDS.is_quiet());
    }
}

pub fn shut_down() {
    ompi::progress::stop();
    ordered::shut_down();
    engine::drain();
    network::shut_down();
    messages::shut_down();
    node::leave();
}
