//! Memory without an IPC handle: tests/mpi/allocators.c, and the other programs with FERRY_TEST_MEMORY.

use crate::harness::{Job, KIB, MIB, real_runtime};

const KINDS: [&str; 3] = ["pool", "vmm", "managed"];

/// Ranks that take turns on a GPU stage short messages, which is faster there. vmm.rs has the chunks that peers map.
fn side_by_side(program: &'static str, cases: &[&'static str]) -> Job {
    Job::new(program, cases)
        .param("vmm_ipc", 0)
        .param("hand_over", 0)
        .param("sliced_stage_bytes", 0)
        .param("park_us", 1_000_000)
}

#[test]
fn no_pair_of_allocators_passes_through_the_host() {
    for ranks in [2, 3] {
        let outcome = side_by_side("allocators", &["every_pair", "short_messages", "remapped"]).ranks(ranks).run();
        outcome.each_has("staged_bytes", ..=64).each_has("bounced_bytes", 100 * MIB..).said_nothing();
    }
}

#[test]
fn one_plain_end_takes_one_copy() {
    let outcome = side_by_side("allocators", &["one_plain_end"]).run();
    outcome.each_has("ipc_bytes", 36 * MIB..=36 * MIB).each_has("bounced_bytes", ..=0).each_has("staged_bytes", ..=0);
}

#[test]
fn ranks_that_take_turns_stage_only_short_messages() {
    let outcome = Job::new("allocators", &["every_pair"]).param("hand_over", 1).run();
    outcome.each_has("staged_bytes", MIB..6 * MIB).each_has("bounced_bytes", 90 * MIB..).said_nothing();
}

#[test]
fn ranks_that_take_turns_use_long_rings_and_slots_within_the_bound() {
    let run = |cases: &[&'static str], least_mib: u64| {
        let outcome = Job::new("allocators", cases).param("hand_over", 1).run();
        outcome.each_has("device_bytes", least_mib * MIB..=64 * MIB).each_has("staged_bytes", ..=0).said_nothing();
    };
    run(&["longer_than_any_ring"], 32);
    run(&["longer_than_any_ring", "longer_than_any_slot"], 62);
}

#[test]
fn managed_memory_on_the_host_is_left_there() {
    let outcome = side_by_side("allocators", &["managed_on_host"]).run();
    outcome.each_has("launches", ..=0).each_has("driver_copies", ..=0).each_has("device_bytes", ..KIB).said_nothing();
}

#[test]
fn the_scratch_grows_with_neither_peers_nor_messages() {
    let job = side_by_side("allocators", &["all_at_once"]).ranks(4);
    job.clone().run().each_has("device_bytes", MIB..=64 * MIB).each_has("staged_bytes", ..=0).said_nothing();
    job.param("scratch_bytes", "16m").run().each_has("device_bytes", MIB..=16 * MIB).said_nothing();
}

#[test]
fn a_full_device_stages() {
    emulator_only!();
    let outcome = side_by_side("allocators", &["full_device"]).emulator("MEMORY", "256M").run();
    outcome.each_has("staged_bytes", 10 * MIB..).each_has("staged_reductions", 1..=1).said_nothing();
}

#[test]
fn hip_is_never_asked_to_export_virtual_memory() {
    emulator_only!();
    // The emulator would abort, as ROCm does.
    for rocm in [6, 7] {
        side_by_side("allocators", &["remapped"])
            .emulator("ROCM", rocm)
            .run()
            .each_has("staged_bytes", ..=0)
            .said_nothing();
    }
}

#[test]
fn collectives_stay_on_the_device() {
    for kind in KINDS {
        let job = |program, cases| side_by_side(program, cases).ranks(3).env("FERRY_TEST_MEMORY", kind);
        let outcome = job("reductions", &["all_forms", "long_vectors", "rank_order"]).run();
        outcome.each_has("direct_collectives", 100..).each_has("staged_reductions", ..=0).said_nothing();
        let outcome = job("movement", &["direct_copies", "neighbours"]).run();
        outcome.each_has("bounced_bytes", MIB..).each_has("staged_bytes", ..KIB).said_nothing();
        job("movement", &["all_forms", "derived"]).run().each_has("bounced_bytes", 10 * MIB..).said_nothing();
    }
}

#[test]
fn datatypes_and_windows_stay_on_the_device() {
    for kind in KINDS {
        let job = |program, cases| side_by_side(program, cases).env("FERRY_TEST_MEMORY", kind);
        let outcome = job("datatypes", &["device_pairs"]).run();
        outcome.each_has("packed_bytes", MIB..).each_has("staged_bytes", ..8 * KIB).said_nothing();
        let outcome = job("one_sided", &["put_and_get", "long_accumulate"]).run();
        outcome.total_is("bounced_bytes", MIB..).total_is("window_reduced_bytes", MIB..);
        // The first short Puts are buffered, until the target has answered one. On a real GPU it may be loading a kernel.
        outcome.each_has("staged_bytes", ..if real_runtime().is_some() { 4 * MIB } else { MIB });
        job("one_sided", &["device_windows"]).run().said_nothing();
        job("one_sided_types", &["typed_put_and_get"]).run().said_nothing();
    }
}
