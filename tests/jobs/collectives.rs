//! Collectives, from tests/mpi/reductions.c and movement.c.

use crate::harness::{Job, MIB, Outcome};

/// The reductions that `all_forms` runs: two sizes of six collectives, in place and not, and the persistent form twice.
const ALL_FORMS: u64 = 2 * 6 * 2 * 4;
/// The collectives of `direct_copies`.
const COPIES: u64 = 13;

fn reductions(cases: &[&'static str]) -> Job {
    Job::new("reductions", cases)
}

fn movement(cases: &[&'static str]) -> Job {
    Job::new("movement", cases)
}

#[track_caller]
fn expect_routes(job: Job, direct: u64, staged: u64) -> Outcome {
    let outcome = job.run();
    outcome.each_has("direct_collectives", direct..=direct).each_has("staged_reductions", staged..=staged);
    outcome.said_nothing();
    outcome
}

/// Ranks 0 and 2 share a device.
fn on_two_devices(job: Job) -> Job {
    job.ranks(3).emulator("DEVICES", 2).rank_env(1, "FERRY_TEST_DEVICE", 1)
}

#[test]
fn the_reported_cases_pass() {
    expect_routes(Job::new("reported", &["nonblocking_reduction", "reduce_scatter_in_place"]).ranks(3), 2, 0);
}

#[test]
fn a_short_scatter_in_place_leaves_the_rest_of_the_buffer() {
    expect_routes(reductions(&["scatter_onto_own_block"]).ranks(3), 2, 0);
}

#[track_caller]
fn sweep_operators_and_types(ranks: usize) {
    // Open MPI's vector operators saturate sums of 8 and 16 bits, where its plain ones and ferry's wrap around.
    let outcome = reductions(&["operators_and_types", "fortran_types"]).mca("op", "^avx").ranks(ranks).run();
    outcome.each_has("direct_collectives", if ranks > 1 { 460..=u64::MAX } else { 0..=0 });
    // Alone, the stock module would copy pairs with padding one by one.
    let staged = if ranks > 1 { 0 } else { 12 };
    outcome.each_has("staged_reductions", staged..=staged).said_nothing();
}

#[test]
fn every_operator_and_type_on_three_ranks() {
    sweep_operators_and_types(3);
}

#[test]
fn every_operator_and_type_on_fewer_and_more_ranks() {
    [1, 2, 4, 5].into_iter().for_each(sweep_operators_and_types);
}

#[test]
fn every_form_is_reduced_on_the_device() {
    let job = reductions(&["all_forms", "long_vectors", "rank_order", "local_on_device"]).ranks(3);
    expect_routes(job, ALL_FORMS + 8 + 2, 0).each_has("staged_bytes", ..=0);
}

#[test]
fn gpus_share_a_reduction() {
    emulator_only!();
    let job = on_two_devices(reductions(&["all_forms", "rank_order"])).param("reduce_split", 1024);
    expect_routes(job, ALL_FORMS + 1, 0).rank_has(1, "launches", ALL_FORMS / 4..);
}

#[test]
fn one_rank_issues_for_a_time_sliced_gpu() {
    let alone = |job: Job| job.ranks(3).param("hand_over", 1).param("absence_us", "1g");
    let outcome = expect_routes(alone(reductions(&["all_forms"])), ALL_FORMS, 0);
    assert_eq!((0..3).filter(|rank| outcome.stat(*rank, "launches") > 0).count(), 1, "{outcome}");
    let outcome = expect_routes(alone(movement(&["direct_copies"])), COPIES, 0);
    assert_eq!((0..3).filter(|rank| outcome.stat(*rank, "launches") > 0).count(), 1, "{outcome}");
}

#[test]
fn ranks_on_one_gpu_scatter_a_reduction_in_one_launch() {
    expect_routes(reductions(&["scatter_ragged_blocks"]).ranks(5), 4, 0).total_is("launches", 4..=4);
}

#[test]
fn what_the_kernel_cannot_do_is_staged() {
    let job = reductions(&["long_doubles", "user_operator", "two_groups", "local_mixed"]).ranks(3);
    for job in [job.clone(), job.param("reduce_piece", 1000)] {
        job.run().each_has("direct_collectives", ..=0).each_has("staged_reductions", 48..).said_nothing();
    }
}

#[test]
fn some_buffers_may_be_on_the_host() {
    let job = reductions(&["mixed_memory"]).ranks(3);
    for job in [job.clone(), job.param("reduce_piece", 1000)] {
        job.run().rank_has(0, "staged_reductions", 100..).said_nothing();
    }
}

#[test]
fn reductions_fall_back_to_staging() {
    expect_routes(reductions(&["all_forms"]).param("ipc", 0), 0, ALL_FORMS);
    expect_routes(reductions(&["all_forms"]).param("kernels", 0), 0, ALL_FORMS);
}

#[test]
fn a_peer_that_cannot_be_mapped_is_staged() {
    emulator_only!();
    expect_routes(on_two_devices(reductions(&["all_forms"])).emulator("PEERS", "none"), 0, ALL_FORMS);
    expect_routes(on_two_devices(movement(&["direct_copies"])).emulator("PEERS", "none"), 0, 0);
}

#[test]
fn host_buffers_leave_the_gpu_alone() {
    let job = reductions(&["host_only"]).param("reduce_piece", 1000);
    for job in [job.clone(), job.without_gpu()] {
        expect_routes(job, 0, 0).each_has("device_bytes", ..=0).each_has("pinned_bytes", ..=0);
    }
}

#[test]
fn a_collective_asks_at_most_once_about_a_host_buffer() {
    emulator_only!();
    reductions(&["heap_and_stack_are_not_asked_about"]).run().said_nothing();
    reductions(&["host_buffer_is_asked_about_once"]).ranks(3).run().said_nothing();
}

#[test]
fn ranks_without_a_runtime_keep_in_step() {
    let outcome = reductions(&["runtime_comes_late"]).ranks(3).param("reduce_piece", 1000).run();
    outcome.each_has("direct_collectives", 3..=3).rank_has(0, "staged_reductions", 8..=8).said_nothing();
    let job = movement(&["all_forms"]).ranks(3).rank_env(1, "FERRY_TEST_RUNTIME", "host");
    job.run().each_has("direct_collectives", ..=0).said_nothing();
}

#[test]
fn reductions_overlap_on_any_communicator() {
    let cases = ["overlapping", "persistent_in_any_order", "split_communicators", "threads"];
    reductions(&cases).ranks(3).run().each_has("direct_collectives", 300..).said_nothing();
}

#[test]
fn the_issuer_may_end_its_session_before_its_peer() {
    let outcome = expect_routes(Job::new("sessions", &["issuer_leaves_first"]), 1, 0);
    outcome.rank_has(0, "launches", 1..).rank_has(1, "launches", ..=0);
}

#[test]
fn a_leaf_may_end_its_session_before_the_root_comes() {
    for case in ["leaf_leaves_first", "persistent_leaf_leaves_first"] {
        let outcome = Job::new("sessions", &[case]).ranks(6).run();
        outcome.rank_has(0, "staged_reductions", 1..=1).total_is("staged_reductions", 1..=1).said_nothing();
    }
}

#[test]
fn memory_grows_with_neither_the_message_nor_the_calls() {
    expect_routes(reductions(&["scratch_is_bounded", "requests_leave_nothing_behind"]), 110, 2)
        .each_has("device_bytes", ..MIB);
}

#[test]
fn copies_go_from_device_to_device() {
    let job = movement(&["direct_copies"]).ranks(3);
    expect_routes(job.clone().param("hand_over", 0), COPIES, 0).each_has("staged_bytes", ..=0);
    expect_routes(job.param("direct_copies", 0), 0, 0);
}

#[test]
fn every_collective_moves_device_data() {
    movement(&["all_forms", "mixed_in_all_forms", "two_groups", "neighbours"]).ranks(3).run().said_nothing();
    movement(&["all_forms"]).ranks(1).run().said_nothing();
}

#[test]
fn every_collective_is_direct_and_counts_once() {
    // Two sizes of ten collectives in three forms, nine of them in place too; five among neighbours, three times.
    const DIRECT: u64 = 2 * 19 * 3 + 3 * 5 * 3 + 27;
    for takes_turns in [0, 1] {
        let job = movement(&["all_forms", "neighbours", "repeated_neighbours", "uneven"])
            .ranks(4)
            .param("hand_over", takes_turns);
        expect_routes(job, DIRECT, 0);
    }
    expect_routes(movement(&["derived"]).ranks(3), 2 * 10 * 3 + 17 * 3, 0).each_has("staged_bytes", ..=0);
}

#[test]
fn packed_data_may_be_on_the_device() {
    for ranks in [1, 2] {
        movement(&["packed"]).ranks(ranks).run().said_nothing();
    }
}

#[test]
fn derived_types_are_copied_by_kernel() {
    emulator_only!();
    // A copy for each block would pass this count within the first collective that made them.
    let job = movement(&["derived"]).emulator("FAIL", "hipMemcpyAsync:4000+,hipMemcpy:4000+");
    for ranks in [1, 4] {
        job.clone().ranks(ranks).run().each_has("packed_bytes", MIB..).said_nothing();
    }
}

#[test]
fn the_runtime_is_asked_once_about_each_host_buffer_of_a_collective() {
    emulator_only!();
    let outcome = expect_routes(movement(&["host_blocks"]).ranks(4).emulator("TRACE", "counts"), 0, 0);
    outcome.each_called("hipPointerGetAttributes", 2000..2100);
}
