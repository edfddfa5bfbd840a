//! How ferry's kernels start and end.

use crate::harness::Job;
use crate::harness::build::compile_and_run;

/// The host may give the jobs after an end to a launch of their own, which would copy them again.
#[test]
fn no_copy_kernel_passes_the_end_of_a_later_launch() {
    emulator_only!();
    let arguments = ["-fno-strict-aliasing", "-Iemulator/include", "-Isrc/device/kernels", "tests/kernels/copy_ring.c"];
    assert_eq!(compile_and_run("copy_ring", arguments), "x.. x.. xx. xxx ");
}

#[test]
fn messages_arrive_while_the_copy_kernel_comes_and_goes() {
    let job = Job::new("routes", &["messages_at_any_pace"]).param("resident", 1).param("hand_over", 0);
    job.run().each_has("resident_launches", 2..).each_has("staged_bytes", ..=0).said_nothing();
}

#[test]
fn reductions_signal_their_own_end_where_running_kernels_are_trusted() {
    emulator_only!();
    let job = Job::new("reductions", &["all_forms", "long_vectors"]).ranks(3).param("await_default_stream", 0);
    let outcome = job.param("resident", 1).emulator("DELAY_US", 200).emulator("TRACE", "counts").run();
    outcome
        .each_has("direct_collectives", 100..)
        .total_is("launches", 100..)
        .each_called("hipStreamWriteValue64", ..10);
}
