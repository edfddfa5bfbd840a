//! The peer copy of ferry.h: tests/api/peer_copy.c on pointers, and tests/api/contexts.c on OpenCL's buffers.

use std::process::Command;

use crate::harness::{Outcome, api, real_runtime};
use crate::opencl::{contexts, layer_lines};

fn on_pointers(runtime: &str) -> Command {
    let mut command = api::command(api::built("tests/api/peer_copy.c", "peer_copy"), "");
    command.env("FERRY_TEST_RUNTIME", runtime);
    command
}

#[track_caller]
fn expect_route(outcome: &Outcome, route: &str) {
    // How many GPUs a real machine has, and whether they are peers, is not known here.
    let route = if real_runtime().is_none() { route } else { "" };
    assert!(outcome.stdout.contains(&format!("route {route}")), "{outcome}");
}

#[test]
fn peers_copy_directly() {
    needs_opencl!();
    let mut command = on_pointers(&real_runtime().unwrap_or("hip".into()));
    expect_route(&api::succeed(command.env("FERRY_EMULATOR_DELAY_US", "200"), 0), "direct");
}

#[test]
fn other_devices_stage_and_one_device_copies_locally() {
    emulator_only!();
    needs_opencl!();
    for (setting, value, route) in
        [("PEERS", "none", "staged"), ("FAIL", "hipDeviceEnablePeerAccess", "staged"), ("DEVICES", "1", "local")]
    {
        expect_route(&api::succeed(on_pointers("hip").env(format!("FERRY_EMULATOR_{setting}"), value), 0), route);
    }
}

#[test]
fn svm_of_two_contexts_is_staged() {
    needs_opencl!();
    expect_route(&api::succeed(&mut on_pointers("opencl"), 0), "staged");
}

#[test]
fn buffers_wait_for_events_and_refuse_what_is_wrong() {
    needs_opencl!();
    expect_route(&contexts(&["copy_between_buffers", "refused_buffers_and_events"], "").ranks(1).run(), "staged");
}

#[test]
fn buffers_take_amds_copy_between_the_peers_that_it_lists() {
    emulator_only!();
    needs_opencl!();
    let job = contexts(&["copy_between_buffers"], "cl_amd_copy_buffer_p2p").ranks(1);
    let outcome = job.clone().run();
    expect_route(&outcome, "direct");
    assert_eq!(layer_lines(&outcome), ["peer copy of 5242780 bytes", "peer copy of 5242880 bytes"]);

    let outcome = job.env("FERRY_LAYER_NO_PEERS", 1).run();
    expect_route(&outcome, "staged");
    assert!(layer_lines(&outcome).is_empty(), "{outcome}");
}
