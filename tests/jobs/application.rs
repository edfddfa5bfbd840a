//! The application's GPU work and memory are its own: tests/mpi/application.c, default_stream.c and memory.c.

use crate::harness::{Job, KIB, MIB};

const CAPTURES: [&str; 3] = ["capture_on_this_thread", "capture_on_another_thread", "capture_of_a_blocking_stream"];

/// osc/ucx starts UCX for any window, which on CUDA waits for the device and ends a capture.
fn without_ucx(program: &'static str, cases: &[&'static str]) -> Job {
    Job::new(program, cases).mca("osc", "^ucx")
}

/// With the wait that users have, in place of the harness's.
fn beside_a_kernel(program: &'static str, cases: &[&'static str]) -> Job {
    without_ucx(program, cases).param("idle_wait_us", 5000)
}

#[test]
fn a_capture_survives_first_use_and_every_route() {
    for case in CAPTURES {
        let outcome = without_ucx("application", &[case]).run();
        outcome
            .each_has("ipc_bytes", 20 * MIB..)
            .each_has("bounced_bytes", 5 * MIB..)
            .each_has("staged_bytes", MIB..)
            .each_has("launches", 1..);
        outcome.total_is("ipc_closes", 1..).said_nothing();
    }
}

#[test]
fn a_capture_survives_the_other_machines_and_settings() {
    let job = without_ucx("application", &CAPTURES[..2]);
    job.clone().param("resident", 1).param("hand_over", 1).run().total_is("resident_launches", 1..).said_nothing();
    job.clone().mca("btl", "self,tcp").run().each_has("network_bytes", 10 * MIB..).said_nothing();
    emulator_only!();
    for rocm in [5, 7] {
        job.clone().emulator("ROCM", rocm).run().said_nothing();
    }
}

#[test]
fn first_use_waits_for_no_kernel_and_loads_its_own_later() {
    let outcome = beside_a_kernel("application", &["kernel_awaits_first_use"]).run();
    outcome.each_has("ipc_bytes", 10 * MIB..).each_has("launches", ..=0).said_nothing();
    let outcome =
        without_ucx("application", &["kernel_awaits_first_use", "idle_gpu"]).param("idle_wait_us", 200_000).run();
    outcome.total_is("launches", 5..).each_has("packed_bytes", 1..).said_nothing();
}

#[test]
fn a_mapping_is_closed_only_once_the_gpu_is_idle() {
    let job = beside_a_kernel("application", &["kernel_awaits_messages_after_a_free"]);
    job.clone().run().rank_has(1, "ipc_closes", 1..).said_nothing();
    emulator_only!();
    for rocm in [5, 7] {
        job.clone().emulator("ROCM", rocm).run().rank_has(1, "ipc_closes", 1..).said_nothing();
    }
}

#[test]
fn the_resident_kernel_lets_another_thread_synchronise() {
    let job = Job::new("application", &["synchronise_beside_messages"]).param("resident", 1).param("linger_us", 10_000);
    job.run().total_is("resident_launches", 2..).said_nothing();
}

#[test]
fn hip_is_started_by_the_application() {
    emulator_only!();
    Job::new("application", &["visible_devices_set_after_init"]).run().each_has("ipc_bytes", MIB..).said_nothing();
}

#[test]
fn all_but_messages_follow_the_default_stream() {
    let job = Job::new("default_stream", &["collectives", "packing_and_files", "windows"]).ranks(3);
    job.clone().run().each_has("direct_collectives", 30..=30).said_nothing();
    job.clone().param("ipc", 0).run().each_has("staged_reductions", 9..=9).said_nothing();
    job.param("await_default_stream", 1).run().said_nothing();
}

#[test]
fn the_default_stream_holds_up_no_message_and_no_start() {
    let cases = ["messages_overlap_the_default_stream", "nonblocking_collectives_return_at_once"];
    beside_a_kernel("default_stream", &cases).run().each_has("ipc_bytes", MIB..).said_nothing();
}

#[test]
fn a_send_beside_a_busy_default_stream_is_mentioned_once() {
    let outcome = beside_a_kernel("default_stream", &["messages_overlap_the_default_stream"]).param("verbose", 1).run();
    let mentions = outcome.messages().into_iter().filter(|line| line.contains("await_default_stream"));
    assert_eq!(mentions.count(), 2, "{outcome}");
}

#[test]
fn freed_memory_can_be_allocated_again_after_two_barriers() {
    let job = Job::new("memory", &["free_then_allocate_again"]).env("FERRY_EMULATOR_MEMORY", "512M");
    job.run().total_is("ipc_closes", 3..).said_nothing();
}

#[test]
fn spawned_workers_leave_nothing_behind() {
    let outcome = Job::new("memory", &["spawned_workers"]).ranks(1).mca("accelerator_ferry_stats", 0).run();
    outcome
        .printed("workers_device", ..128 * MIB as i64)
        .printed("workers_segments", ..100 * KIB as i64)
        .said_nothing();
}

#[test]
fn a_partly_registered_buffer_takes_every_route() {
    let job = Job::new("memory", &["partly_registered"]);
    job.clone().run().each_has("ipc_bytes", 4 * MIB..).said_nothing();
    job.mca("btl", "self,tcp").run().said_nothing();
}

#[test]
fn memory_known_only_to_hsa_is_moved() {
    emulator_only!();
    Job::new("memory", &["known_only_to_hsa"]).run().each_has("staged_bytes", MIB..).said_nothing();
}

#[test]
fn radeon_peers_use_the_runtimes_copies() {
    emulator_only!();
    let job = Job::new("application", &["idle_gpu"]).emulator("ARCHITECTURE", "gfx1100");
    job.rank_env(1, "FERRY_TEST_DEVICE", 1)
        .run()
        .each_has("ipc_bytes", 5 * MIB..)
        .total_is("driver_copies", 4..)
        .said_nothing();
}
