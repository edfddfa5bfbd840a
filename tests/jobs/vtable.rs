//! The accelerator's table, called from C as Open MPI calls it.

use crate::harness::{Job, KIB, MIB};

const GOOD_CALLS: [&str; 7] = [
    "streams_and_events",
    "classification",
    "blocking_copies",
    "overlapping_moves",
    "allocation",
    "registration",
    "devices",
];
const BAD_CALLS: [&str; 2] = ["null_arguments", "arguments_out_of_range"];

fn every_call() -> Job {
    Job::new("vtable", &[&GOOD_CALLS[..], &BAD_CALLS].concat())
}

#[test]
fn good_calls_work() {
    Job::new("vtable", &GOOD_CALLS).run().each_has("ipc_bytes", 2 * MIB..=2 * MIB).said_nothing();
}

#[test]
fn bad_calls_are_refused() {
    Job::new("vtable", &BAD_CALLS).run().each_has("ipc_bytes", 2 * MIB..=2 * MIB);
}

#[test]
fn the_runtimes_blocking_copy_serves_too() {
    let job = Job::new("vtable", &["blocking_copies", "overlapping_moves"]).ranks(1);
    job.param("memcpy_async", 0).run().said_nothing();
}

#[test]
fn other_machines_give_the_same_answers() {
    emulator_only!();
    let slow = every_call().emulator("ROCM", 5).emulator("DELAY_US", 500);
    slow.emulator("DEVICES", 3).emulator("PEERS", "110,011,001").run().each_has("bar_bytes", ..=0);
    every_call().emulator("ROCM", 7).emulator("LARGE_BAR", 1).run().each_has("bar_bytes", MIB..);
}

fn copies_with_large_bar() -> Job {
    Job::new("vtable", &["copies_around_the_limits"]).emulator("LARGE_BAR", 1)
}

/// Rank 0 writes, and rank 1 reads, every power of two. The limits are powers of two, or 0.
#[track_caller]
fn expect_limits(job: Job, to_device: u64, to_host: u64) {
    let outcome = job.run();
    for (rank, limit) in [to_device, to_host].into_iter().enumerate() {
        let sum = (2 * limit).saturating_sub(1);
        outcome.rank_has(rank, "bar_bytes", sum..=sum);
    }
}

#[test]
fn the_cpu_copies_up_to_the_limits() {
    emulator_only!();
    expect_limits(copies_with_large_bar(), MIB, KIB);
    expect_limits(copies_with_large_bar().param("memcpyH2D_limit", 0).param("memcpyD2H_limit", "64k"), 0, 64 * KIB);
}

#[test]
fn the_limits_answer_to_the_stock_names() {
    emulator_only!();
    let job = copies_with_large_bar()
        .mca("accelerator_rocm_memcpyH2D_limit", 256)
        .mca("mpi_accelerator_rocm_memcpyD2H_limit", 16);
    expect_limits(job, 256, 16);
}

#[test]
fn the_cpu_never_copies_without_a_large_bar() {
    not_on_amd!("the GPU may have a large BAR");
    expect_limits(Job::new("vtable", &["copies_around_the_limits"]).param("memcpyD2H_limit", MIB), 0, 0);
}
