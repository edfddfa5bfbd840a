//! One-sided communication, from tests/mpi/one_sided.c and one_sided_types.c.

use crate::harness::{Job, MIB, announce_skip};

const OPERATIONS: [&str; 3] = ["device_windows", "mixed_windows", "unshareable_windows"];
const TYPES: [&str; 5] = ["typed_put_and_get", "typed_accumulate", "typed_host_windows", "bottom", "unusual_elements"];

#[test]
fn the_reported_case_passes() {
    Job::new("reported", &["one_sided"]).ranks(3).run().said_nothing();
}

#[test]
fn put_and_get_go_by_ipc_without_the_target() {
    let outcome = Job::new("one_sided", &["put_and_get", "absent_target"]).run();
    outcome.rank_has(0, "ipc_bytes", 6 * MIB..=6 * MIB).rank_has(1, "ipc_bytes", 4 * MIB..=4 * MIB);
    outcome.each_has("staged_bytes", ..=0).each_has("window_orders", ..=0).said_nothing();
}

#[test]
fn every_operation_in_every_epoch() {
    for ranks in [1, 3] {
        Job::new("one_sided", &OPERATIONS).ranks(ranks).run().each_has("window_orders", 1..).said_nothing();
    }
}

#[test]
fn a_long_accumulate_is_reduced_on_the_gpu() {
    let outcome = Job::new("one_sided", &["long_accumulate"]).ranks(3).run();
    // Three origins send three pieces each.
    outcome.rank_has(0, "window_orders", 9..=9).rank_has(0, "window_reduced_bytes", 30_000_012..=30_000_012);
    outcome.each_has("staged_bytes", ..=0).said_nothing();
}

#[test]
fn device_buffers_are_staged_for_host_windows() {
    let outcome = Job::new("one_sided", &["host_windows_with_device_buffers"]).run();
    outcome.each_has("staged_bytes", MIB..).each_has("window_orders", ..=0).said_nothing();
}

#[test]
fn host_windows_leave_the_gpu_alone() {
    let job = Job::new("one_sided", &["host_only"]);
    for job in [job.clone(), job.without_gpu()] {
        let outcome = job.run();
        for key in ["ipc_bytes", "staged_bytes", "device_bytes", "window_orders"] {
            outcome.each_has(key, ..=0).said_nothing();
        }
    }
}

#[test]
fn atomics_and_locks_exclude_each_other() {
    Job::new("one_sided", &["contended_counter", "exclusive_lock", "never_freed"]).ranks(3).run().said_nothing();
}

#[test]
fn a_bad_access_is_an_error_and_changes_nothing() {
    let outcome = Job::new("one_sided", &["mistakes", "attachments_come_and_go"]).run();
    for cause in ["outside rank 1's window of 65536", "they overlap attached memory"] {
        assert!(outcome.messages().iter().any(|message| message.contains(cause)), "{outcome}");
    }
}

#[test]
fn derived_puts_and_gets_go_by_kernel() {
    let outcome = Job::new("one_sided_types", &["typed_put_and_get", "bottom"]).run();
    let bytes = 4 * 9 * 2 * 4800 + 1024;
    outcome.each_has("ipc_bytes", bytes..=bytes).each_has("packed_bytes", bytes / 2..);
    outcome.each_has("window_orders", ..=0).said_nothing();
}

#[test]
fn derived_types_arrive_by_every_route() {
    let job = Job::new("one_sided_types", &TYPES);
    job.clone().run().said_nothing();
    job.clone().param("ipc", 0).run().each_has("ipc_bytes", ..=0);
    job.param("kernels", 0).run().each_has("launches", ..=0);
}

#[test]
fn a_window_is_freed_only_once_its_fragments_are_back() {
    let job = Job::new("one_sided_types", &["freed_after_many_pieces"]).mca("osc", "ferry,rdma");
    // Freed memory is overwritten, so that a later use of it crashes.
    job.env("MALLOC_PERTURB_", 165).run().each_has("window_orders", ..=0).said_nothing();
}

#[test]
fn the_target_serves_what_cannot_be_mapped() {
    let job = Job::new("one_sided", &["put_and_get", "device_windows"]);
    for job in [job.clone().param("ipc", 0), job.param("ipc", 0).mca("btl", "self,tcp")] {
        job.run().each_has("ipc_bytes", ..=0).each_has("window_orders", 4096..).said_nothing();
    }
}

#[test]
fn a_gpu_each() {
    emulator_only!();
    let job = Job::new("one_sided", &["put_and_get"]).emulator("DEVICES", 2);
    let outcome = job.clone().rank_env(1, "FERRY_TEST_DEVICE", 1).run();
    outcome.each_has("ipc_bytes", 4 * MIB..=4 * MIB).each_has("window_orders", ..=0);
    let hidden = job.rank_env(0, "HIP_VISIBLE_DEVICES", 0).rank_env(1, "HIP_VISIBLE_DEVICES", 1);
    hidden.run().each_has("ipc_bytes", ..=0).each_has("window_orders", 4096..=4096);
}

#[test]
fn a_list_without_a_stock_component_is_explained() {
    let outcome = Job::new("one_sided", &["put_and_get"]).mca("osc", "ferry").try_run();
    assert!(!outcome.status.success() && outcome.stderr.contains("Use --mca osc ferry,sm,rdma"), "{outcome}");
}

#[test]
fn windows_work_without_mpi_init() {
    let outcome = Job::new("session_windows", &["accumulate", "late_get"]).run();
    outcome.each_has("window_orders", 2..=2).each_has("window_reduced_bytes", ..=0);
    outcome.rank_has(0, "ipc_bytes", 4 * MIB..).said_nothing();
}

#[test]
fn a_mixed_window_may_have_the_same_size_everywhere() {
    let outcome = Job::new("one_sided", &["same_size"]).run();
    outcome.rank_has(0, "ipc_bytes", 1024..=1024).rank_has(1, "staged_bytes", 1024..=1024).said_nothing();
}

#[test]
fn a_rank_that_polls_a_host_window_serves_active_messages() {
    Job::new("one_sided", &["polls_another_window"]).run().rank_has(0, "window_orders", 1..=1).said_nothing();
}

#[test]
fn an_access_without_data_succeeds() {
    let outcome = Job::new("one_sided", &["nothing_to_move"]).run();
    outcome.each_has("ipc_bytes", ..=0).each_has("window_orders", ..=0).said_nothing();
}

#[test]
fn idle_windows_cost_progress_nothing() {
    emulator_only!();
    if which::which("valgrind").is_err() {
        return announce_skip("needs valgrind");
    }
    let folder = tempfile::tempdir().unwrap();
    let file = format!("--callgrind-out-file={}/counts", folder.path().display());
    let callgrind = [
        "valgrind",
        "--tool=callgrind",
        "--toggle-collect=poll_for_nothing",
        // The clock starts this sweep of freed allocations, so a busy machine runs it more often.
        "--toggle-collect=*keep_house_if_due*",
        "--zero-before=poll_for_nothing",
        "--dump-after=poll_for_nothing",
        &file,
    ];
    Job::new("one_sided", &["idle_windows"]).ranks(1).ranks_under(&callgrind).run().each_has("window_orders", 50..=50);
    let [one, fifty] = ["counts.1", "counts.2"].map(|name| {
        let counts = std::fs::read_to_string(folder.path().join(name)).unwrap();
        counts.lines().find_map(|line| line.strip_prefix("totals: ")?.parse::<u64>().ok()).unwrap()
    });
    assert!(fifty < one * 11 / 10, "{one} instructions beside one window, {fifty} beside fifty");
}

#[test]
fn a_target_without_memory_is_an_error_at_the_origin() {
    emulator_only!();
    let outcome = Job::new("one_sided", &["target_without_memory"]).run();
    assert!(outcome.messages().iter().any(|message| message.contains("no host memory to stage")), "{outcome}");
}
