//! Which way a message goes on each kind of machine, and what ferry leaves of the runtime's state.

use crate::harness::{Job, MIB, Outcome};

/// What a rank sends and receives in `large_messages`.
const LARGE: u64 = 8 * MIB;

fn large_messages() -> Job {
    Job::new("routes", &["large_messages"])
}

/// Rank r uses device r.
fn a_device_each(job: Job) -> Job {
    job.emulator("DEVICES", 3).rank_env(0, "FERRY_TEST_DEVICE", 0).rank_env(1, "FERRY_TEST_DEVICE", 1)
}

#[track_caller]
fn expect_route(job: Job, ipc: u64, staged: u64) -> Outcome {
    let outcome = job.run();
    outcome.each_has("ipc_bytes", ipc..=ipc).each_has("staged_bytes", staged..=staged);
    outcome
}

#[test]
fn every_pair_of_memory_kinds() {
    Job::new("routes", &["every_pair_of_kinds"]).run().each_has("ipc_bytes", 6 * MIB..).said_nothing();
}

#[test]
fn a_self_message_is_one_device_copy() {
    expect_route(Job::new("routes", &["large_self_message"]).ranks(1), 8 * MIB, 0).each_has("ipc_opens", ..=0);
}

#[test]
fn a_host_receiver_reads_the_senders_device_buffer() {
    expect_route(Job::new("routes", &["large_message_to_host"]), 8 * MIB, 0);
}

#[test]
fn the_default_stream_is_awaited_on_request() {
    let job = Job::new("routes", &["unsynchronised_buffers"]).param("await_default_stream", 1);
    job.run().each_has("ipc_bytes", 8 * MIB..=8 * MIB).said_nothing();
}

#[test]
fn the_users_own_component_lists_keep_the_fast_path() {
    expect_route(large_messages().mca("btl", "self,sm"), LARGE, 0);
    expect_route(large_messages().mca("pml", "ob1"), LARGE, 0);
}

#[test]
fn cma_is_not_needed() {
    let job = Job::new("routes", &["large_messages", "every_pair_of_kinds"]).mca("smsc", "^cma,knem,xpmem");
    job.run().each_has("ipc_bytes", LARGE + 6 * MIB..).said_nothing();
}

#[test]
fn the_network_stages_through_the_table() {
    let job = Job::new("routes", &["large_messages", "small_messages"]).mca("btl", "self,tcp");
    job.run().each_has("ipc_bytes", ..=0);
}

#[test]
fn without_ipc_everything_is_staged() {
    expect_route(large_messages().param("ipc", 0), 0, LARGE).each_has("ipc_opens", ..=0);
}

#[test]
fn each_rocm_has_its_conventions_followed() {
    emulator_only!();
    for version in [5, 6, 7] {
        let mut cases = vec!["no_error_is_left_behind", "every_pair_of_kinds"];
        cases.extend((version == 7).then_some("unread_error_survives"));
        Job::new("routes", &cases).emulator("ROCM", version).run().each_has("ipc_bytes", 8 * MIB..).said_nothing();
        expect_route(Job::new("reported", &["freed_address_reused"]).emulator("ROCM", version), 118 * MIB, 0);
    }
}

#[test]
fn rocm_5_closes_a_mapping_only_after_waiting_for_its_copies() {
    emulator_only!();
    let job = Job::new("routes", &["many_buffers"]).emulator("ROCM", 5).param("kernels", 0).param("mapping_limit", 4);
    job.run().total_is("ipc_closes", 24..).total_is("driver_copies", 24..).said_nothing();
}

#[test]
fn the_last_error_is_left_as_found() {
    not_on_amd!("up to ROCm 6, any call erases an unread error");
    let job = Job::new("routes", &["unread_error_survives", "no_error_is_left_behind"]);
    // A slow device makes ferry poll unfinished work.
    job.env("FERRY_EMULATOR_ROCM", 7).env("FERRY_EMULATOR_DELAY_US", 20_000).run().each_has("ipc_bytes", 4 * MIB..);
}

#[test]
fn devices_with_peer_access_use_ipc_and_no_other_device() {
    emulator_only!();
    let cases = ["large_messages", "messages_from_a_new_thread", "other_devices_are_untouched"];
    for hand_over in [0, 1] {
        expect_route(a_device_each(Job::new("routes", &cases)).param("hand_over", hand_over), LARGE + 2 * MIB, 0);
    }
}

#[test]
fn a_job_on_the_second_device_leaves_the_first_alone() {
    emulator_only!();
    let cases = ["messages_from_a_new_thread", "every_pair_of_kinds", "other_devices_are_untouched"];
    Job::new("routes", &cases).emulator("DEVICES", 2).env("FERRY_TEST_DEVICE", 1).run().each_has("ipc_bytes", MIB..);
}

#[test]
fn devices_without_peer_access_stage() {
    emulator_only!();
    let job = Job::new("routes", &["large_messages", "other_devices_are_untouched"]);
    expect_route(a_device_each(job).emulator("PEERS", "none"), 0, LARGE);
}

#[test]
fn one_rank_may_use_two_devices() {
    emulator_only!();
    let job = Job::new("routes", &["buffers_on_two_devices"]).emulator("DEVICES", 2);
    job.clone().run().each_has("ipc_bytes", 32 * MIB..).each_has("staged_bytes", ..MIB);
    job.clone().param("hand_over", 1).param("resident", 1).run().each_has("ipc_bytes", 32 * MIB..);
    job.emulator("PEERS", "none").run().each_has("ipc_bytes", 16 * MIB..).each_has("staged_bytes", 8 * MIB..);
}

#[test]
fn on_a_time_sliced_gpu_each_copy_kernel_waits_for_further_jobs() {
    let job = Job::new("routes", &["one_buffer_many_times"]).param("resident", 1).param("linger_us", 0);
    let brief_launches = |hand_over| {
        let outcome = job.clone().param("hand_over", hand_over).run();
        (0..2).map(|rank| outcome.stat(rank, "launches") - outcome.stat(rank, "resident_launches")).sum::<u64>()
    };
    assert!(brief_launches(0) > 0);
    assert_eq!(brief_launches(1), 0);
}

#[test]
fn a_hidden_peer_device_is_staged() {
    emulator_only!();
    let job = large_messages().emulator("DEVICES", 2);
    expect_route(job.rank_env(0, "HIP_VISIBLE_DEVICES", 0).rank_env(1, "HIP_VISIBLE_DEVICES", 1), 0, LARGE);
}

#[test]
fn ranks_may_number_the_devices_differently() {
    emulator_only!();
    let job = large_messages().emulator("DEVICES", 2).emulator("PEERS", "none");
    expect_route(job.rank_env(1, "HIP_VISIBLE_DEVICES", "1,0").rank_env(1, "FERRY_TEST_DEVICE", 1), LARGE, 0);
}

#[test]
fn a_failed_export_or_open_is_staged() {
    emulator_only!();
    for function in ["hipIpcGetMemHandle", "hipIpcOpenMemHandle"] {
        let cases = ["large_messages", "small_messages", "no_error_is_left_behind"];
        for hand_over in [0, 1] {
            let job = Job::new("routes", &cases).emulator("FAIL", function).emulator("ROCM", 7);
            job.param("hand_over", hand_over).run().each_has("ipc_bytes", ..=0).each_has("staged_bytes", LARGE..);
        }
    }
}

#[test]
fn one_failed_open_does_not_end_ipc() {
    emulator_only!();
    let job = Job::new("routes", &["many_buffers"]).emulator("FAIL", "hipIpcOpenMemHandle:2").param("hand_over", 0);
    job.run().total_is("staged_bytes", 1..=12 * MIB).each_has("ipc_bytes", 138 * MIB..);
}

#[test]
fn copies_work_when_kernels_cannot_load() {
    emulator_only!();
    for function in ["hiprtcCompileProgram", "hipModuleLoadData"] {
        expect_route(large_messages().emulator("FAIL", function), LARGE, 0).each_has("launches", ..=0);
    }
}

#[test]
fn ipc_goes_on_after_a_device_reset() {
    expect_route(Job::new("routes", &["reset_between_messages"]), 2 * LARGE, 0).said_nothing();
}

#[test]
fn a_mapping_is_opened_once() {
    let job = Job::new("routes", &["one_buffer_many_times"]);
    expect_route(job, 48 * MIB, 0).each_has("ipc_opens", ..=1).total_is("ipc_opens", 1..);
}

#[test]
fn the_mapping_cache_is_bounded() {
    const BUFFERS: u64 = 24;
    const LIMIT: u64 = 4;
    let job = Job::new("routes", &["many_buffers"]).param("hand_over", 0);
    expect_route(job.clone(), 144 * MIB, 0).each_has("ipc_opens", ..=BUFFERS).each_has("ipc_closes", ..=0);
    let outcome = job.param("mapping_limit", LIMIT).run();
    outcome.each_has("ipc_bytes", 96 * MIB..).total_is("ipc_opens", 3 * BUFFERS..);
    for rank in 0..2 {
        // All the buffers may be in use at the end, and then none is evicted.
        outcome.rank_has(rank, "ipc_closes", outcome.stat(rank, "ipc_opens").saturating_sub(BUFFERS + LIMIT)..);
    }
}

#[track_caller]
fn expect_ferry_idle(job: Job) {
    let outcome = expect_route(job, 0, 0);
    outcome.each_has("launches", ..=0).each_has("pinned_bytes", ..=0).each_has("device_bytes", ..=0).said_nothing();
}

#[test]
fn nothing_is_allocated_before_the_first_device_buffer() {
    expect_ferry_idle(Job::new("routes", &["host_messages"]));
}

#[test]
fn a_host_job_loads_no_runtime() {
    emulator_only!();
    expect_ferry_idle(Job::new("routes", &["host_messages_load_no_runtime"]));
}

#[test]
fn a_runtime_without_devices_is_harmless() {
    emulator_only!();
    expect_ferry_idle(Job::new("routes", &["host_messages_beside_an_empty_runtime"]).emulator("DEVICES", 0));
}

#[test]
fn without_a_gpu_ferry_is_as_if_absent() {
    let job = Job::new("random", &["one_thread"]).ranks(3).without_gpu();
    expect_ferry_idle(job.clone());
    assert_eq!(job.param("stats", 0).run().stderr, "");
}
