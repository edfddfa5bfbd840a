//! The priority of ferry's streams, and compute units for them.

use crate::harness::build::ferry;
use crate::harness::{Job, MIB, Outcome, api, real_runtime};
use crate::opencl::{AMD_QUERIES, layer_lines};

fn job() -> Job {
    Job::new("routes", &["large_messages"])
}

#[track_caller]
fn expect_said(outcome: &Outcome, words: &str) {
    assert!(outcome.messages().iter().any(|line| line.contains(words)), "{words}\n{outcome}");
}

#[test]
fn a_priority_in_range_is_taken() {
    let outcome = job().param("stream_priority", 0).param("verbose", 1).run();
    expect_said(outcome.each_has("ipc_bytes", MIB..), "streams have priority 0 and 0 compute units");
}

#[test]
fn a_request_out_of_range_is_told_the_range() {
    // The mpirun of 5.0.0 doubles the sign of an argument.
    let outcome = job().env("OMPI_MCA_accelerator_ferry_stream_priority", -99).param("compute_units", 9999).run();
    let (priorities, units) = match real_runtime().as_deref() {
        None => ("-1 (most urgent) to 1. Using -1.", "0 to 4. Using 0."),
        Some("cuda") => ("-", "only 0. Using 0."),
        Some(_) => ("", "0 to "),
    };
    expect_said(&outcome, &format!("stream_priority is -99, but device 0 takes {priorities}"));
    expect_said(&outcome, &format!("compute_units is 9999, but device 0 takes {units}"));
    assert_eq!(outcome.each_has("ipc_bytes", MIB..).messages().len(), 4, "{outcome}");
}

#[test]
fn compute_units_make_masked_streams_on_hip() {
    emulator_only!();
    let job = job().param("compute_units", 2).emulator("TRACE", "counts");
    let outcome = job.clone().run();
    outcome.each_has("ipc_bytes", MIB..).said_nothing();
    outcome.each_called("hipExtStreamCreateWithCUMask", 1..).each_called("hipStreamCreateWithPriority", ..=0);
    job.emulator("FAIL", "hipExtStreamCreateWithCUMask").run().each_has("ipc_bytes", MIB..);
}

#[track_caller]
fn count_queues(outcome: &Outcome, kind: &str) -> usize {
    layer_lines(outcome).into_iter().filter(|line| *line == kind).count()
}

#[test]
fn real_time_queues_keep_to_their_number_and_granularity() {
    emulator_only!();
    needs_opencl!();
    let outcome = job().on_opencl(AMD_QUERIES).param("compute_units", 4).run();
    // Each rank may have two, and its further streams have medium priority.
    assert_eq!(count_queues(outcome.said_nothing(), "real-time queue with 4 units"), 4, "{outcome}");
    assert!(count_queues(&outcome, "medium queue with 0 units") >= 2, "{outcome}");

    let outcome = job().on_opencl(AMD_QUERIES).param("compute_units", 6).run();
    expect_said(&outcome, "compute_units is 6, but device 0 takes 0 to 8 in steps of 4. Using 0.");
    assert!(layer_lines(&outcome).iter().all(|line| line.starts_with("medium")), "{outcome}");
}

#[test]
fn opencl_takes_priority_hints() {
    emulator_only!();
    needs_opencl!();
    let job = job().on_opencl("cl_khr_priority_hints").rank_env(1, "OMPI_MCA_accelerator_ferry_stream_priority", 1);
    let outcome = job.run();
    assert!(count_queues(&outcome, "high queue") > 0 && count_queues(&outcome, "low queue") > 0, "{outcome}");
}

#[test]
fn bench_measures_latency_on_a_busy_gpu() {
    emulator_only!();
    needs_opencl!();
    let mut command = api::command(ferry(), "");
    command.args("bench --emulate --json -b busy,busy-long-blocks -s 8 -r 1 --milliseconds 2".split(' '));
    let report: serde_json::Value = serde_json::from_str(&api::succeed(&mut command, 0).stdout).unwrap();
    let latency = |table: usize| report["tables"][table]["columns"][0]["medians"]["8"].as_f64();
    assert!(latency(0) > Some(0.0) && latency(1) > Some(0.0), "{report}");
}
