//! The faults that users have reported, from tests/mpi/reported.c.

use crate::harness::{Job, MIB};

/// What a rank sends and receives in one sweep over all sizes.
pub const SWEEP_BYTES: u64 = 2 * (32 * MIB - 1);
/// The most of a sweep that may be parked in host memory: the messages that stock Open MPI sends eagerly, and a margin.
pub const SWEEP_SMALL_BYTES: u64 = MIB / 4;

#[test]
fn plain_device_buffers_go_by_ipc() {
    let cases = [
        "device_chosen_after_init",
        "every_size",
        "freed_address_reused",
        "views_of_one_allocation",
        "reset_before_finalize",
    ];
    let (all, small) = (3 * SWEEP_BYTES + 2 * (59 + 4) * MIB, 3 * SWEEP_SMALL_BYTES);
    for ranks in [2, 3] {
        let outcome = Job::new("reported", &cases).ranks(ranks).param("sliced_stage_bytes", 0).run();
        outcome.each_has("ipc_bytes", all - small..=all).each_has("staged_bytes", ..=small).said_nothing();
    }
}

#[test]
fn a_new_thread_sends_by_ipc() {
    for ranks in [2, 3] {
        let outcome = Job::new("reported", &["send_from_new_thread"]).ranks(ranks).run();
        outcome.total_is("ipc_bytes", 4 * MIB..=4 * MIB).each_has("staged_bytes", ..=0);
    }
}

#[test]
fn memory_without_a_handle_stays_on_the_device() {
    for ranks in [2, 3] {
        let outcome =
            Job::new("reported", &["pool_memory", "managed_memory"]).ranks(ranks).param("sliced_stage_bytes", 0).run();
        outcome.each_has("staged_bytes", ..=0).each_has("bounced_bytes", 8 * MIB..=8 * MIB);
    }
}

#[test]
fn host_ends_and_strides_arrive() {
    for ranks in [2, 3] {
        Job::new("reported", &["host_meets_device", "strided_halo"]).ranks(ranks).run().said_nothing();
    }
}
