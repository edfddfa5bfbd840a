//! Ordered communicators: tests/mpi/streams.c, stream_life.c and random_streams.c, and the collectives in ordered.h's frame.

use crate::harness::{Job, KIB, MIB, Outcome};

pub const MESSAGES: [&str; 8] = [
    "ring",
    "send_modes",
    "matched_probes",
    "replace",
    "small_sends_need_no_receive",
    "many_requests",
    "datatypes",
    "truncation",
];

/// Each frame frees buffers, and a rank then looks in vain for an idle GPU on which to close their mappings.
fn framed(order: &str, program: &'static str, cases: &[&'static str]) -> Job {
    Job::new(program, cases)
        .env("FERRY_TEST_ORDER", order)
        .param("idle_wait_us", if order == "held" { 60_000 } else { 1_000_000 })
}

/// No call has waited for its stream, and nothing has passed through the host.
#[track_caller]
fn expect_ordered(job: Job, least_operations: u64) -> Outcome {
    let outcome = job.run();
    outcome.each_has("ordered", least_operations..).each_has("stream_waits", ..=0).each_has("staged_bytes", ..=0);
    outcome.each_has("staged_reductions", ..=0).said_nothing();
    outcome
}

#[track_caller]
fn expect_message(outcome: &Outcome, text: &str) {
    let messages = outcome.messages();
    assert!(!messages.is_empty() && messages.iter().all(|line| line.contains(text)), "{outcome}");
}

#[test]
fn messages_return_before_the_stream_runs() {
    for ranks in [1, 2, 3] {
        expect_ordered(framed("held", "streams", &MESSAGES).ranks(ranks), 900);
    }
}

#[test]
fn messages_are_replayed() {
    for ranks in [1, 2, 3] {
        expect_ordered(framed("captured", "streams", &MESSAGES).ranks(ranks), 900);
    }
}

#[test]
fn ranks_that_take_turns_on_a_gpu_wait_outside_kernels() {
    emulator_only!();
    for order in ["held", "captured"] {
        let job = framed(order, "streams", &MESSAGES).emulator("TRACE", "counts");
        expect_ordered(job.clone().param("hand_over", 1), 900).each_called("hipStreamWaitValue64", 400..);
        expect_ordered(job.rank_env(1, "FERRY_TEST_DEVICE", 1), 900).each_called("hipStreamWaitValue64", ..=0);
    }
}

#[test]
fn every_allocator_is_ordered() {
    for order in ["held", "captured"] {
        let job = framed(order, "streams", &["every_pair_of_allocators", "long_message", "datatypes"]);
        expect_ordered(job.clone(), 100).each_has("bounced_bytes", 24 * MIB..40 * MIB);
        expect_ordered(job.env("FERRY_TEST_MEMORY", "pool"), 100).each_has("device_bytes", ..=64 * MIB);
    }
}

#[test]
fn a_buffer_that_a_peer_cannot_map_is_ordered_through_slots() {
    emulator_only!();
    for order in ["held", "captured"] {
        // The first mapping is that of the slots.
        let job = |program, cases| framed(order, program, cases).emulator("FAIL", "hipIpcOpenMemHandle:2+");
        expect_ordered(job("streams", &["ring", "datatypes", "truncation"]), 60).each_has("bounced_bytes", MIB..);
        expect_ordered(job("reductions", &["all_forms"]).param("reduce_split", 1024), 96).each_has("ipc_opens", 1..=1);
    }
}

#[test]
fn reductions_are_ordered_in_every_form() {
    for (order, ranks, memory) in
        [("held", 3, "device"), ("captured", 2, "device"), ("captured", 3, "vmm"), ("held", 1, "pool")]
    {
        let job = framed(order, "reductions", &["all_forms"]).ranks(ranks).env("FERRY_TEST_MEMORY", memory);
        expect_ordered(job.param("reduce_split", 1024), 80);
    }
}

#[test]
fn every_operator_and_type_is_reduced_in_steps() {
    let job = Job::new("reductions", &["operators_and_types", "sums_of_reals"]).mca("op", "^avx").ranks(3);
    job.env("FERRY_TEST_MEMORY", "pool")
        .run()
        .each_has("staged_reductions", ..=0)
        .each_has("bounced_bytes", MIB..)
        .said_nothing();
}

#[test]
fn every_other_collective_is_ordered() {
    for (order, ranks, memory) in [("held", 3, "device"), ("captured", 2, "pool")] {
        let job = framed(order, "movement", &["all_forms", "neighbours", "derived"]).ranks(ranks);
        expect_ordered(job.env("FERRY_TEST_MEMORY", memory), 300);
    }
}

#[test]
fn short_floats_are_ordered() {
    expect_ordered(framed("captured", "short_floats", &["halves", "bfloats"]).ranks(3), 60);
}

#[test]
fn host_buffers_wait_for_the_stream() {
    framed("delayed", "streams", &["host_ends"]).run().each_has("stream_waits", 12..).said_nothing();
    let job = framed("delayed", "movement", &["mixed_in_all_forms", "two_groups"]);
    job.ranks(3).run().each_has("stream_waits", 50..).said_nothing();
    let job = framed("delayed", "reductions", &["mixed_memory", "user_operator"]);
    job.ranks(3).run().each_has("stream_waits", 50..).said_nothing();
}

#[test]
fn every_fallback_keeps_the_order() {
    let job = framed("delayed", "streams", &MESSAGES);
    let fallbacks =
        [job.clone().param("ipc", 0), job.clone().param("kernels", 0), job.clone().param("scratch_bytes", 0)];
    for job in fallbacks.into_iter().chain([job.mca("btl", "self,tcp")]) {
        job.run().each_has("stream_waits", 100..).said_nothing();
    }
    framed("delayed", "reductions", &["all_forms"]).param("ipc", 0).run().each_has("stream_waits", 90..).said_nothing();
}

#[test]
fn peers_on_another_node_wait_for_the_stream() {
    needs_two_hosts!();
    for (program, cases) in [("streams", &MESSAGES[..7]), ("reductions", &["all_forms"]), ("movement", &["all_forms"])]
    {
        framed("delayed", program, cases).ranks(4).on_two_hosts().run().each_has("stream_waits", 50..).said_nothing();
    }
}

#[test]
fn random_programs_match_a_sequential_model() {
    for (seed, ranks, takes_turns) in [(1, 2, 0), (2, 3, 0), (3, 4, 1)] {
        let job = Job::new("random_streams", &["several_streams"]).ranks(ranks).env("FERRY_TEST_SEED", seed);
        expect_ordered(job.param("hand_over", takes_turns).param("reduce_split", 64 * KIB), 300);
    }
}

#[test]
fn threads_order_their_own_streams() {
    expect_ordered(Job::new("random_streams", &["several_threads"]).ranks(3).env("FERRY_TEST_COUNT", 240), 300);
}

#[test]
fn hosts_may_run_far_ahead() {
    expect_ordered(Job::new("stream_life", &["hosts_run_far_ahead"]), 9000).each_has("device_bytes", ..=16 * MIB);
}

#[test]
fn a_graph_is_replayed_without_mpi() {
    expect_ordered(Job::new("stream_life", &["thousands_of_replays"]), 6).each_has("ordered", ..=6);
}

#[test]
fn streams_leave_nothing_behind() {
    let outcome = expect_ordered(Job::new("stream_life", &["communicators_come_and_go"]), 900);
    outcome.printed("streams_device", ..=0).printed("streams_heap", ..MIB as i64);
}

#[test]
fn the_key_is_read_as_people_write_it_and_not_inherited() {
    Job::new("stream_life", &["keys"]).run().each_has("ordered", 15..=15).said_nothing();
}

#[test]
fn the_names_of_mpich_work_or_fail_openly() {
    expect_ordered(Job::new("stream_life", &["names_of_mpich"]), 3);
    let outcome = Job::new("stream_life", &["names_of_mpich_without_ferry"]).param("coll_priority", 0).run();
    assert_eq!(outcome.messages().len(), 4, "{outcome}");
}

#[test]
fn a_bad_key_is_an_error() {
    expect_message(&Job::new("stream_life", &["bad_keys"]).run(), "ferry_stream is \"");
}

#[test]
fn a_destroyed_stream_is_an_error() {
    not_on_amd!("HIP may give the handle to a new stream");
    for rocm in [6, 7] {
        let outcome = Job::new("stream_life", &["destroyed_stream"]).env("FERRY_EMULATOR_ROCM", rocm).run();
        expect_message(&outcome, "Keep ferry_stream's stream until");
    }
}

#[test]
fn a_call_that_cannot_be_captured_is_an_error() {
    for case in ["calls_that_cannot_be_captured", "one_rank_captures"] {
        expect_message(&Job::new("stream_life", &[case]).run(), "Make it outside the graph");
    }
}

#[test]
fn the_job_ends_when_a_peer_dies() {
    let outcome = Job::new("stream_life", &["peer_dies"]).try_run();
    assert!(outcome.stderr.contains("signal 9") && !outcome.stderr.contains("FAIL"), "{outcome}");
}
