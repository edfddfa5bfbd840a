//! The OpenCL back end: the programs of tests/mpi on SVM and USM, and tests/api/contexts.c.

use std::collections::BTreeSet;

use crate::harness::build::ferry;
use crate::harness::{Job, MIB, Outcome, api};

pub const AMD_QUERIES: &str = "cl_amd_device_attribute_query";
const NVIDIA_QUERIES: &str = "cl_nv_device_attribute_query";

pub fn contexts(cases: &[&'static str], extensions: &str) -> Job {
    let program = api::built("tests/api/contexts.c", "contexts");
    Job::new(program.into_os_string().into_string().unwrap().leak(), cases).on_opencl(extensions)
}

/// What tests/api/layer.c was asked to do.
pub fn layer_lines(outcome: &Outcome) -> Vec<&str> {
    outcome.stderr.lines().filter_map(|line| line.strip_prefix("layer: ")).collect()
}

#[test]
fn long_messages_are_staged_and_pipelined() {
    needs_opencl!();
    let outcome = Job::new("routes", &["large_messages"]).on_opencl("").rank_env(1, "FERRY_TEST_DEVICE", last()).run();
    let staged = outcome.stat(0, "staged_bytes");
    outcome.each_has("staged_bytes", 4 * MIB..).each_has("pipelined_bytes", staged..=staged);
    outcome.each_has("ipc_bytes", ..=0).said_nothing();
}

#[test]
fn later_messages_are_pulled_from_the_senders_pinned_memory() {
    needs_opencl!();
    let job = Job::new("routes", &["large_messages", "large_messages", "large_message_to_host"]).on_opencl("");
    job.clone().run().each_has("pulled_bytes", 8 * MIB..).said_nothing();
    job.param("staging_pull", 0).run().each_has("pulled_bytes", ..=0).each_has("pipelined_bytes", 16 * MIB..);
}

/// PoCL has two devices, and a real machine may have one.
fn last() -> u8 {
    crate::harness::real_runtime().is_none().into()
}

#[test]
fn random_traffic_between_svm_usm_and_host_memory_arrives() {
    needs_opencl!();
    let job = Job::new("random", &["one_thread", "several_threads"]).ranks(3).env("FERRY_TEST_ROUNDS", 12);
    let outcome = job.on_opencl("").run();
    outcome.each_has("pipelined_bytes", 1..).total_is("packed_bytes", 1..).each_has("pinned_bytes", ..=64 * MIB);
    outcome.said_nothing();
}

#[test]
fn usm_is_device_memory_without_being_registered() {
    needs_opencl!();
    let outcome = Job::new("reported", &["pool_memory", "managed_memory"]).on_opencl("").run();
    outcome.each_has("pipelined_bytes", MIB..).said_nothing();
}

#[test]
fn datatypes_are_packed_by_kernel() {
    needs_opencl!();
    let job = Job::new("datatypes", &["random_types", "device_pairs", "bottom", "truncated", "pack_and_unpack"]);
    let outcome = job.env("FERRY_TEST_ROUNDS", 20).on_opencl("").run();
    outcome.each_has("packed_bytes", 15 * MIB..).each_has("tables", 2..).said_nothing();
}

#[test]
fn the_network_stages_through_the_table() {
    needs_opencl!();
    let job = Job::new("routes", &["small_messages", "large_messages"]).mca("btl", "self,tcp");
    job.on_opencl("").run().each_has("staged_bytes", 4 * MIB..).each_has("pipelined_bytes", ..=0).said_nothing();
}

#[test]
fn contexts_and_ranges_come_and_go() {
    needs_opencl!();
    let cases = ["ranges", "detaching_releases_the_context", "one_context_for_all_devices"];
    contexts(&cases, "").run().each_has("packed_bytes", 3 * MIB..=3 * MIB).said_nothing();
}

#[test]
fn another_back_end_refuses_a_context() {
    needs_opencl!();
    contexts(&["refused_under_another_back_end"], "").ranks(1).param("backend", "hip").run();
}

#[test]
fn the_suggested_size_shapes_launches_only_where_it_is_offered() {
    emulator_only!();
    needs_opencl!();
    for (extensions, size) in [("cl_khr_suggested_local_work_size", 32), ("none", 256)] {
        let outcome = contexts(&["one_context_for_all_devices"], extensions).run();
        let launches: Vec<_> = layer_lines(&outcome).into_iter().filter(|line| line.starts_with("launch")).collect();
        assert_eq!(launches, vec![format!("launch in groups of {size}"); 4], "{outcome}");
    }
}

#[test]
fn the_table_has_the_pci_address_of_either_query() {
    emulator_only!();
    needs_opencl!();
    for (extensions, address) in
        [("cl_khr_pci_bus_info", "0002:41:03.1"), (AMD_QUERIES, "0000:41:03.1"), ("", "unknown")]
    {
        let outcome = contexts(&["pci_address"], extensions).ranks(1).run();
        assert!(outcome.stdout.contains(&format!("pci {address}\n")), "{outcome}");
    }
}

fn always_by_alltoall(job: Job) -> Job {
    job.param("reduce_fold", 0).param("hand_over", 0)
}

#[test]
fn ranks_that_take_turns_on_a_gpu_reduce_on_the_host() {
    needs_opencl!();
    let job =
        Job::new("reductions", &["all_forms"]).ranks(3).on_opencl("").param("reduce_fold", 0).param("hand_over", 1);
    job.clone().run().each_has("folded_reductions", ..=0).each_has("staged_reductions", 96..=96).said_nothing();
    if last() == 1 {
        job.ranks(2).rank_env(1, "FERRY_TEST_DEVICE", 1).run().each_has("folded_reductions", 24..=24);
    }
}

#[test]
fn small_uploads_go_in_rows_only_on_nvidias_runtime() {
    emulator_only!();
    needs_opencl!();
    for (extensions, expected) in [(NVIDIA_QUERIES, &[1, 3, 24, 171, 1200][..]), ("none", &[])] {
        let outcome = Job::new("routes", &["small_messages"]).on_opencl(extensions).run();
        let row_bytes = |line: &str| line.strip_prefix("2 rows of ")?.strip_suffix(" bytes")?.parse().ok();
        let seen: BTreeSet<u32> = layer_lines(&outcome).into_iter().filter_map(row_bytes).collect();
        assert!(seen.iter().eq(expected), "{outcome}");
    }
    contexts(&["ranges", "detaching_releases_the_context"], NVIDIA_QUERIES).run();
}

#[test]
fn a_download_ahead_that_goes_unused_is_not_counted() {
    needs_opencl!();
    let outcome = Job::new("routes", &["large_self_message"]).on_opencl("").run();
    outcome.each_has("staged_bytes", ..=0).each_has("pipelined_bytes", 1..).said_nothing();
}

#[test]
fn blocking_reductions_run_by_kernel_and_the_others_on_the_host() {
    needs_opencl!();
    let job = Job::new("reductions", &["all_forms", "rank_order", "local_on_device"]).ranks(3).on_opencl("");
    let outcome = always_by_alltoall(job).param("reduce_piece", 4000).run();
    // Two sizes of six collectives, in place and not. The persistent form runs twice.
    let each_form = 2 * 6 * 2;
    outcome.each_has("folded_reductions", each_form + 1..=each_form + 1).each_has("direct_collectives", 1..);
    outcome.each_has("staged_reductions", 3 * each_form..=3 * each_form).said_nothing();
}

#[test]
fn the_kernel_has_every_operator_and_type() {
    needs_opencl!();
    // Open MPI's vector operators saturate sums of 8 and 16 bits, where its plain ones and ferry's wrap around.
    let job = Job::new("reductions", &["operators_and_types"]).mca("op", "^avx");
    always_by_alltoall(job).on_opencl("").run().each_has("folded_reductions", 200..).said_nothing();
}

#[test]
fn one_rank_with_host_memory_takes_all_to_the_host() {
    needs_opencl!();
    let job = always_by_alltoall(Job::new("reductions", &["mixed_memory"]));
    job.on_opencl("").run().rank_has(0, "staged_reductions", 100..).said_nothing();
}

/// Two ranks of a program with a `main` of its own.
fn run_program(source: &str, name: &str, arguments: &[&str]) -> Outcome {
    let mut command = api::command(ferry(), "");
    command
        .args(["run", "--oversubscribe", "--bind-to", "none", "-n", "2"])
        .arg(api::built(source, name))
        .args(arguments);
    api::succeed(command.env("OMPI_MCA_accelerator_ferry_stats", "1"), 2)
}

#[test]
fn the_example_runs() {
    needs_opencl!();
    let outcome = run_program("examples/ring_opencl.c", "ring_opencl", &[]);
    outcome.each_has("pipelined_bytes", 2 * MIB..).each_has("staged_reductions", 1..=1).said_nothing();
    assert_eq!(outcome.stdout, "the sum over 2 ranks is 3\n");
}

#[test]
fn the_comparison_with_staging_by_hand_checks_its_data() {
    needs_opencl!();
    let outcome = run_program("benches/opencl_staging.c", "opencl_staging", &["0", "100000"]);
    assert_eq!(outcome.each_has("pipelined_bytes", MIB..).stdout.lines().count(), 4, "{outcome}");
}
