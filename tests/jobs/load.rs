//! Long and large jobs, from tests/mpi/soak.c and scale.c.
//!
//! By hand, FERRY_TEST_OPERATIONS or FERRY_TEST_SECONDS sets a soak's length, and FERRY_TEST_COUNT the size of a scale case.
//! FERRY_TEST_PLAIN_MEMORY=1 leaves out pool and managed memory, which a real driver caches.

use crate::harness::{Job, MIB, real_runtime};

const KIB: i64 = 1 << 10;

fn soak() -> Job {
    // Two threads that make windows at once crash osc/ucx.
    Job::new("soak", &["soak"]).ranks(4).mca("osc", "^ucx")
}

#[test]
fn a_short_soak_is_right_and_flat() {
    let outcome = soak().run();
    outcome.said_nothing().printed("operations", 16_000..).printed("growth_descriptors", ..=0);
    for key in ["ipc_bytes", "staged_bytes", "packed_bytes"] {
        outcome.each_has(key, MIB..);
    }
    outcome.each_has("ipc_closes", 8..).each_has("window_orders", 100..).each_has("direct_collectives", 10..);
    // Other tests use a real GPU meanwhile.
    if real_runtime().is_none() {
        outcome.printed("growth_device", ..=0).printed("growth_heap", ..2048 * KIB);
    }
}

/// These take memory on a real GPU, which the emulator does not count.
#[test]
fn a_soak_makes_no_stream_event_or_module_for_each_thread_or_window() {
    emulator_only!();
    // That is 48 threads, and more windows.
    let outcome = soak().env("FERRY_TEST_OPERATIONS", 48_000).emulator("TRACE", "counts").run();
    outcome
        .each_called("hipStreamCreateWithPriority", 1..=8)
        .each_called("hipEventCreateWithFlags", ..=36)
        .each_called("hipModuleLoadData", 1..=4)
        .each_called("hipHostRegister", 1..=2 * 4);
    for rank in 0..4 {
        // Each peer keeps two allocations for good: its tables of layouts, and its scratch for accumulates.
        outcome.rank_has(rank, "ipc_closes", outcome.stat(rank, "ipc_opens") - 2 * 3..);
    }
}

#[test]
fn a_hundred_thousand_pending_messages_cost_no_more_each() {
    emulator_only!();
    const COUNT: i64 = 100_000;
    let outcome = Job::new("scale", &["pending_sends"]).env("FERRY_TEST_COUNT", COUNT).run();
    outcome
        .printed("pending_calls", ..=14)
        .printed("pending_resident", ..4 * KIB * COUNT)
        .printed("pending_device", ..1024 * KIB);
    outcome.each_has("ipc_bytes", 64 * COUNT as u64..).each_has("parked", ..=1);
}

#[test]
fn sends_that_are_pending_each_way_take_linear_memory_and_no_more_calls() {
    emulator_only!();
    // That is more than a table has descriptors.
    const COUNT: i64 = 133_000;
    for (ipc, route, most_calls) in [(1, "ipc_bytes", 14), (0, "staged_bytes", 40)] {
        let outcome = Job::new("scale", &["pending_each_way"]).env("FERRY_TEST_COUNT", COUNT).param("ipc", ipc).run();
        outcome.printed("each_way_calls", ..=most_calls).printed("each_way_resident", ..7 * KIB * COUNT);
        outcome.each_has(route, (16 * KIB * COUNT) as u64..);
    }
}

#[test]
fn short_buffered_messages_share_their_pages() {
    emulator_only!();
    const COUNT: i64 = 5000;
    let outcome = Job::new("scale", &["buffered_sends"]).env("FERRY_TEST_COUNT", COUNT).run();
    outcome.rank_has(0, "parked", COUNT as u64..).printed("buffered_segments", ..2 * KIB * COUNT);
}

#[test]
fn ten_thousand_live_allocations_are_mapped_once_and_let_go() {
    emulator_only!();
    const COUNT: u64 = 10_000;
    let outcome = Job::new("scale", &["live_allocations"]).env("FERRY_TEST_COUNT", COUNT).run();
    let opens = outcome.rank_has(1, "ipc_opens", COUNT..=COUNT + 1).stat(1, "ipc_opens");
    outcome.rank_has(1, "ipc_closes", opens..);
    outcome
        .printed("live_calls", ..=16)
        .printed("live_heap", ..KIB * COUNT as i64)
        .printed("freed_device", ..1024 * KIB);
}

#[test]
fn a_rank_of_thirty_two_pays_only_for_the_peers_it_talks_to() {
    emulator_only!();
    let outcome = Job::new("scale", &["many_ranks"]).ranks(32).run();
    outcome
        .printed("ring_segments", ..1024 * KIB)
        .printed("all_segments", ..32 * 256 * KIB)
        .printed("all_descriptors", ..=0);
    outcome
        .each_has("ipc_opens", 31..=64)
        .each_has("pinned_bytes", ..MIB)
        .each_has("device_bytes", ..MIB)
        .said_nothing();
}
