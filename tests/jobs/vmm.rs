//! VMM memory that peers map by file descriptor: tests/mpi/vmm.c.

use crate::harness::{Job, MIB, real_runtime};

/// The length of most buffers there.
const BYTES: u64 = 6 * MIB;

/// The parameters are in the environment, so that a test can give others.
fn job(cases: &[&'static str]) -> Job {
    let job = Job::new("vmm", cases)
        .env("FERRY_TEST_HANDLE_TYPES", 1)
        .env("OMPI_MCA_accelerator_ferry_hand_over", 0)
        .param("park_us", 1_000_000)
        .param("sliced_stage_bytes", 0);
    if real_runtime().is_some() {
        job
    } else {
        job.emulator("ROCM", "7.14").env("OMPI_MCA_accelerator_ferry_vmm_ipc", 1)
    }
}

#[test]
fn a_buffer_takes_one_copy_from_its_third_use_on() {
    let outcome = job(&["repeated"]).run();
    outcome.each_has("bounced_bytes", ..=4 * BYTES).each_has("ipc_opens", ..=4);
    outcome.each_has("staged_bytes", ..=0).said_nothing();
}

#[test]
fn the_ring_serves_where_chunks_are_not_shared() {
    emulator_only!();
    let job = job(&["repeated"]);
    for job in [job.clone().param("vmm_ipc", "auto"), job.emulator("ROCM", 7)] {
        job.run().each_has("bounced_bytes", 20 * BYTES..).each_has("staged_bytes", ..=0).said_nothing();
    }
}

#[test]
fn after_a_failure_at_most_one_message_is_staged() {
    emulator_only!();
    for (call, staged) in [
        ("hipMemExportToShareableHandle", 0),
        ("hipMemExportToShareableHandle:7+", 2 * BYTES),
        ("hipMemImportFromShareableHandle:2", 2 * BYTES),
        ("hipMemSetAccess:7", 2 * BYTES),
    ] {
        let outcome = job(&["repeated"]).emulator("FAIL", call).run();
        outcome.each_has("staged_bytes", ..=staged).each_has("bounced_bytes", 6 * BYTES..).said_nothing();
    }
}

#[test]
fn a_remapped_chunk_is_never_read_stale() {
    let outcome = job(&["remapped_messages"]).run();
    outcome
        .each_has("bounced_bytes", ..40 * MIB)
        .each_has("ipc_closes", 4..)
        .each_has("staged_bytes", ..=0)
        .said_nothing();
    for (ranks, takes_turns) in [(2, 1), (3, 0)] {
        let outcome = job(&["remapped_collectives"]).ranks(ranks).param("hand_over", takes_turns).run();
        outcome.each_has("direct_collectives", 24..).each_has("staged_reductions", ..=0).said_nothing();
        outcome.each_has("bounced_bytes", ..16 * BYTES).total_is("ipc_closes", 2..);
    }
}

#[test]
fn a_reduction_is_scattered_in_place() {
    for issuer in 0..2 {
        // On a time-sliced GPU the rank that seems to have been away issues.
        let job = job(&["scatter_in_place"]).param("hand_over", 1).rank_env(
            1 - issuer,
            "OMPI_MCA_accelerator_ferry_absence_us",
            "1g",
        );
        let outcome = job.run();
        outcome.each_has("direct_collectives", 8..).each_has("bounced_bytes", ..2 * BYTES).said_nothing();
    }
}

#[test]
fn graphs_and_windows_outlast_a_remap() {
    job(&["graph_and_window_outlast_a_remap"])
        .run()
        .each_has("ordered", 10..)
        .each_has("staged_bytes", ..=0)
        .said_nothing();
}

#[test]
fn a_datatype_is_mapped_over_at_most_64_chunks() {
    // Six of the eight messages of 200,000 bytes pass through a ring, which both ends count.
    job(&["wide_datatypes"])
        .run()
        .each_has("bounced_bytes", 2_400_000..=2_400_000)
        .each_has("staged_bytes", ..=0)
        .said_nothing();
}

#[test]
fn the_first_mapping_needs_neither_the_owner_in_mpi_nor_an_idle_gpu() {
    job(&["owner_is_outside_mpi"])
        .run()
        .rank_has(1, "ipc_bytes", BYTES..)
        .each_has("staged_bytes", ..=64)
        .said_nothing();
    job(&["receiver_has_a_waiting_kernel"]).param("idle_wait_us", 60_000).run().said_nothing();
}

#[test]
fn freed_chunks_return_to_the_device() {
    job(&["persistent_request_lets_chunks_go"]).run().total_is("ipc_closes", 1..).printed("vmm_device", ..BYTES as i64);
    let outcome = job(&["freed_chunks_return"]).run();
    outcome
        .each_has("ipc_closes", 4..)
        .printed("vmm_device", ..BYTES as i64)
        .printed("vmm_descriptors", ..=0)
        .said_nothing();
}
