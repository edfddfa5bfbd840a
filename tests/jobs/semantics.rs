//! MPI's point-to-point semantics on device buffers, under each way that ferry has to issue a copy.

use crate::harness::{GIB, Job, MIB, Outcome};

const MEMORY_BOUND: u64 = 64 * MIB;

/// Parameters of the accelerator component.
type Engine = &'static [(&'static str, u8)];

fn job(engine: Engine, program: &'static str, cases: &[&'static str]) -> Job {
    engine.iter().fold(Job::new(program, cases), |job, (name, value)| job.param(name, value))
}

#[track_caller]
fn run_within_bounds(job: Job) -> Outcome {
    let outcome = job.run();
    outcome.each_has("pinned_bytes", ..=MEMORY_BOUND).each_has("device_bytes", ..=MEMORY_BOUND).said_nothing();
    outcome
}

const MATCHING_CASES: &[&str] = &[
    "order_across_sizes_and_kinds",
    "tags_in_reverse",
    "wildcards",
    "probes",
    "matched_probes",
    "status_counts",
    "displaced_datatypes",
    "other_communicators",
    "short_message_that_may_be_overtaken",
    "collectives_that_only_move_data",
];

fn matching(engine: Engine) {
    run_within_bounds(job(engine, "matching", MATCHING_CASES).ranks(3)).each_has("ipc_bytes", 10 * MIB..);
}

const MODE_CASES: &[&str] = &[
    "small_sends_need_no_receive",
    "ssend_waits_for_its_match",
    "blocking_sends",
    "bsend_needs_no_receive",
    "sendrecv_replace",
    "persistent_requests",
    "partitioned_requests",
    "cancelled_receives",
    "cancelled_sends",
    "freed_requests",
];

fn send_modes(engine: Engine) {
    // Of the 2 MiB messages that are neither buffered nor replaced, a rank sends 40 and receives 40.
    run_within_bounds(job(engine, "modes", MODE_CASES)).each_has("ipc_bytes", 160 * MIB..).each_has("parked", 15..);
    run_within_bounds(job(engine, "modes", &["partitions_that_come_late"]));
}

fn alignment_and_truncation(engine: Engine) {
    run_within_bounds(job(engine, "extremes", &["any_alignment", "truncation"])).each_has("ipc_bytes", 18 * MIB..);
}

fn progress(engine: Engine) {
    let cases = ["small_isend_needs_no_further_call", "sender_is_away", "receiver_is_away", "idle_job"];
    run_within_bounds(job(engine, "progress", &cases)).each_has("ipc_bytes", 32 * MIB..);
}

fn random_traffic(engine: Engine, seed: u32) {
    let job = job(engine, "random", &["one_thread", "several_threads"]).ranks(3).env("FERRY_TEST_SEED", seed);
    run_within_bounds(job).each_has("ipc_bytes", MIB..).each_has("staged_bytes", MIB..);
}

macro_rules! engines {
    ($($name:ident, seed $seed:literal: $engine:expr;)*) => {$(
        mod $name {
            #[test]
            fn matching() {
                super::matching($engine);
            }
            #[test]
            fn send_modes() {
                super::send_modes($engine);
            }
            #[test]
            fn alignment_and_truncation() {
                super::alignment_and_truncation($engine);
            }
            #[test]
            fn progress() {
                super::progress($engine);
            }
            #[test]
            fn random_traffic() {
                super::random_traffic($engine, $seed);
            }
        }
    )*};
}

engines! {
    defaults, seed 1: &[];
    resident, seed 2: &[("resident", 1), ("hand_over", 0)];
    hand_over, seed 3: &[("resident", 0), ("hand_over", 1)];
    resident_hand_over, seed 4: &[("resident", 1), ("hand_over", 1)];
    no_kernels, seed 5: &[("kernels", 0)];
}

#[test]
fn random_traffic_is_right_when_all_is_staged() {
    let job = Job::new("random", &["one_thread", "several_threads"]).ranks(3).env("FERRY_TEST_SEED", 6);
    run_within_bounds(job.param("ipc", 0)).each_has("ipc_bytes", ..=0).each_has("staged_bytes", MIB..);
}

#[test]
fn random_traffic_is_right_on_a_slow_device() {
    emulator_only!();
    let job = Job::new("random", &["one_thread"]).env("FERRY_TEST_SEED", 7).env("FERRY_TEST_ROUNDS", 30);
    run_within_bounds(job.emulator("DELAY_US", 500).param("hand_over", 1)).each_has("ipc_bytes", MIB..);
}

#[test]
fn thousands_of_unmatched_sends_are_buffered() {
    run_within_bounds(Job::new("modes", &["thousands_of_small_sends"])).each_has("parked", 5000..=5000);
}

#[test]
fn a_first_message_may_be_truncated() {
    run_within_bounds(Job::new("extremes", &["truncation_of_first_messages"])).each_has("parked", 2..=2);
}

#[test]
fn no_send_is_overtaken_while_its_receiver_is_away() {
    for case in ["empty_send_is_held_up", "buffered_send_is_held_up", "host_sends_are_held_up"] {
        // Each small send goes by IPC or is buffered, as the receiver's pace decides.
        let outcome = run_within_bounds(Job::new("backlog", &[case]));
        assert!(outcome.stat(0, "ipc_bytes") / 4 + outcome.stat(0, "parked") >= 70_000, "{outcome}");
    }
}

#[test]
fn a_rank_that_is_away_delays_no_staged_message_to_another() {
    let job = Job::new("progress", &["absent_rank_delays_no_other"]).ranks(3).param("ipc", 0);
    run_within_bounds(job).rank_has(2, "staged_bytes", 3 * MIB..=3 * MIB);
}

#[test]
fn a_completed_send_needs_no_further_call() {
    run_within_bounds(Job::new("backlog", &["completed_sends_arrive"])).rank_has(0, "parked", 1..);
}

#[test]
fn an_unreceived_message_sends_no_later_ones_through_the_host() {
    let job = Job::new("backlog", &["old_messages_stay_unreceived"]).param("park_us", 1_000_000);
    // The two old ones, and at most the next, which shows that the receiver is back.
    run_within_bounds(job).rank_has(0, "parked", 2..=3);
}

#[test]
fn a_rank_may_end_its_session_before_its_peer() {
    run_within_bounds(Job::new("sessions", &["sender_leaves_first"])).rank_has(0, "parked", 3..=3);
    let job = Job::new("sessions", &["receiver_leaves_first"]).param("hand_over", 0);
    run_within_bounds(job).each_has("ipc_bytes", 2 * MIB..=2 * MIB);
}

#[test]
fn memory_is_bounded_with_many_peers_and_pending_messages() {
    // Ranks that take turns on a GPU would stage them all, and the count includes the peers' memory that a rank pins.
    let job = Job::new("extremes", &["many_pending_messages"]).ranks(8).param("sliced_stage_bytes", 0);
    run_within_bounds(job).each_has("pinned_bytes", 1..);
}

#[test]
fn a_message_past_four_gib_goes_by_ipc() {
    let bytes = 4 * GIB + MIB;
    run_within_bounds(Job::new("extremes", &["past_four_gib"])).each_has("ipc_bytes", bytes..=bytes);
}

#[test]
fn an_idle_job_launches_nothing() {
    // Ten messages, and then 500 polls.
    Job::new("progress", &["idle_job"]).param("resident", 1).run().total_is("launches", 1..=30);
}

#[test]
fn one_rank_copies_for_the_other_when_handing_over() {
    let job = Job::new("routes", &["one_buffer_many_times"]).param("hand_over", 1).param("take_back_us", 1_000_000);
    job.run().total_is("served_for_peer", 12..);
}

#[test]
fn sends_outlive_the_start_of_finalize() {
    let outcome = Job::new("modes", &["finalize_with_sends_unreceived"]).run();
    outcome.rank_has(0, "parked", 1..=1).rank_has(1, "ipc_bytes", 2 * MIB..=2 * MIB);
}

/// Rank 1 uses host memory throughout.
fn jobs_with_a_host_rank() -> [Job; 2] {
    [Job::new("matching", MATCHING_CASES), Job::new("modes", MODE_CASES)]
        .map(|job| job.rank_env(1, "FERRY_TEST_RUNTIME", "host"))
}

#[test]
fn a_peer_may_have_no_gpu() {
    for job in jobs_with_a_host_rank() {
        run_within_bounds(job).rank_has(1, "staged_bytes", MIB..).rank_has(1, "pinned_bytes", ..=0);
    }
}

#[test]
fn a_peer_may_have_no_ferry() {
    for job in jobs_with_a_host_rank() {
        // All ranks must use the same collectives.
        let outcome = job.param("coll_priority", 0).rank_env(1, "OMPI_MCA_accelerator", "null").run();
        outcome.rank_has(0, "staged_bytes", MIB..).said_nothing();
        assert!(!outcome.stderr.contains("rank=1"), "{outcome}");
    }
}

#[test]
fn a_sites_eager_limits_change_nothing() {
    for limit in ["1k", "32k"] {
        let job = Job::new("random", &["one_thread"]).env("FERRY_TEST_SEED", 8);
        let job = job.mca("btl_sm_eager_limit", limit).mca("btl_self_eager_limit", limit);
        run_within_bounds(job).each_has("ipc_bytes", MIB..);
    }
}

#[test]
fn sends_within_a_raised_eager_limit_need_no_receive() {
    let job = Job::new("modes", &["sends_within_a_raised_eager_limit"]).mca("btl_sm_eager_limit", "32k");
    run_within_bounds(job).each_has("parked", 10..=10);
}
