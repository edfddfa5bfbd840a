//! Jobs on two hosts, which tests/two-hosts makes out of namespaces, and jobs under other networks and PMLs.

use crate::harness::{Job, MIB, announce_skip};

const LONG_MESSAGES: [&str; 5] = ["every_size_and_kind", "may_be_overtaken", "many_at_once", "strided", "too_long"];
/// ob1 sends the first 256 bytes of a pipelined message itself.
const FAR: u64 = 2 * (8 * MIB - 256);

fn two_by_two(program: &'static str, cases: &[&'static str]) -> Job {
    Job::new(program, cases).ranks(4).on_two_hosts()
}

fn one_on_each(program: &'static str, cases: &[&'static str]) -> Job {
    Job::new(program, cases).on_two_hosts()
}

#[test]
fn ipc_stays_on_within_a_host_and_the_link_is_pipelined() {
    needs_two_hosts!();
    // The second host's ranks count their BAR copies only if the emulator's settings have reached them.
    let outcome = two_by_two("network", &["near_and_far"]).emulator("LARGE_BAR", 1).run();
    outcome.each_has("ipc_bytes", 8 * MIB..=8 * MIB).each_has("staged_bytes", 16 * MIB..=16 * MIB);
    outcome.each_has("network_bytes", FAR..=FAR).each_has("bar_bytes", 256..).said_nothing();
}

#[test]
fn long_messages_cross_in_bounded_memory() {
    needs_two_hosts!();
    let outcome = two_by_two("network", &LONG_MESSAGES).run();
    outcome.each_has("network_bytes", 80 * MIB..).each_has("pinned_bytes", 4 * MIB..=64 * MIB).said_nothing();
}

#[test]
fn host_messages_are_left_alone() {
    needs_two_hosts!();
    let outcome = one_on_each("network", &["host_only"]).run();
    outcome.each_has("network_bytes", ..=0).each_has("pinned_bytes", ..=0).said_nothing();
}

#[test]
fn the_rules_of_point_to_point_hold() {
    needs_two_hosts!();
    let modes = ["blocking_sends", "bsend_needs_no_receive", "persistent_requests", "freed_requests"];
    one_on_each("modes", &modes).run().each_has("network_bytes", 40 * MIB..).said_nothing();
    // With these, the random test's messages of more than a fragment go in many pieces.
    let random = two_by_two("random", &["one_thread", "several_threads"]).env("OMPI_MCA_btl_tcp_max_send_size", 65536);
    let outcome = random.param("network_fragments", 1).param("network_piece_bytes", "32k").run();
    outcome.each_has("network_bytes", MIB..).each_has("ipc_bytes", 1..).said_nothing();
}

#[test]
fn the_pipeline_works_without_pinned_memory_or_a_peer_with_ferry() {
    needs_two_hosts!();
    let job = one_on_each("network", &["many_at_once", "strided"]);
    for job in [job.clone().param("network_lanes", 0), job.emulator("FAIL", "hipHostRegister")] {
        job.run().each_has("network_bytes", 10 * MIB..);
    }
    let lone = one_on_each("routes", &["large_messages"]).rank_env(1, "FERRY_TEST_RUNTIME", "host");
    lone.rank_env(1, "OMPI_MCA_accelerator", "null").run().rank_has(0, "network_bytes", ..=0);
}

#[test]
fn a_failed_copy_is_an_error_at_both_ends() {
    needs_two_hosts!();
    one_on_each("network", &["send_fails"]).run();
}

#[test]
fn windows_span_the_hosts() {
    needs_two_hosts!();
    let outcome = two_by_two("one_sided", &["device_windows", "mixed_windows", "long_accumulate"]).run();
    outcome.each_has("window_orders", 1..).total_is("ipc_bytes", 1..).total_is("network_bytes", MIB..).said_nothing();
}

#[test]
fn a_rank_may_end_its_session_before_its_peer() {
    needs_two_hosts!();
    for case in ["late_get", "slow_sender", "slow_receiver"] {
        one_on_each("session_windows", &[case]).run().each_has("network_bytes", 4 * MIB - 256..).said_nothing();
    }
}

#[test]
fn threads_share_a_dynamic_window_of_device_memory_alone() {
    needs_two_hosts!();
    one_on_each("one_sided", &["first_access_by_a_thread"]).run().rank_has(1, "window_orders", 1..=1).said_nothing();
}

#[test]
fn collectives_span_the_hosts() {
    needs_two_hosts!();
    let outcome = two_by_two("reductions", &["all_forms", "long_vectors"]).run();
    outcome.each_has("staged_bytes", 1..).said_nothing();
    two_by_two("movement", &["all_forms", "neighbours"]).run().each_has("ipc_bytes", 1..).said_nothing();
}

#[test]
fn another_pml_may_keep_its_messages_and_reductions_stay_right() {
    emulator_only!();
    needs_component!("pml:ucx");
    let ucx = |job: Job| {
        job.param("beside_pml", 0)
            .mca("pml", "ucx")
            .mca("pml_ucx_tls", "any")
            .mca("pml_ucx_devices", "any")
            .env("UCX_TLS", "self,sm")
    };
    let cases = ["all_forms", "long_doubles", "user_operator", "mixed_memory"];
    let outcome = ucx(Job::new("reductions", &cases)).ranks(3).run();
    outcome.each_has("direct_collectives", 96..).each_has("staged_reductions", 48..);
    outcome.said_only("left to pml/ucx");
    // This UCX knows no HIP, so the answer is no.
    ucx(Job::new("aware", &["told_nothing_for_host_messages"])).run().each_has("ipc_bytes", ..=0);
}

/// As on a cluster with InfiniBand, where osc/ucx has the highest priority.
fn with_osc_ucx(cases: &[&'static str]) -> Job {
    let job = Job::new("one_sided", cases).mca("osc", "ferry,rdma,ucx").mca("osc_rdma_priority", 1);
    job.mca("opal_common_ucx_tls", "any").mca("opal_common_ucx_devices", "any").env("UCX_TLS", "self,sm")
}

#[test]
fn a_target_that_waits_serves_orders_beside_osc_ucx() {
    emulator_only!();
    needs_component!("osc:ucx");
    let outcome = with_osc_ucx(&["target_waits_for_the_epoch", "target_waits_for_the_lock"]).run();
    outcome.rank_has(0, "window_orders", 3..=3).said_nothing();
}

#[test]
fn an_access_without_data_succeeds_beside_osc_ucx() {
    emulator_only!();
    needs_component!("osc:ucx");
    with_osc_ucx(&["nothing_to_move"]).run().each_has("window_orders", ..=0).said_nothing();
}

#[test]
fn ofi_never_meets_a_device_address() {
    needs_two_hosts!();
    needs_component!("btl:ofi");
    // On 6.0 a job over this provider hangs, also with host buffers and no ferry.
    needs_open_mpi!(5);
    let job = one_on_each("network", &LONG_MESSAGES).mca("pml", "ob1").mca("btl", "self,ofi").mca("btl_ofi_mode", 2);
    // With this provider an injected first message often fails, in stock jobs too.
    let outcome = job.mca("opal_common_ofi_provider_include", "sockets").mca("btl_ofi_disable_inject", 1).run();
    outcome.each_has("network_bytes", 80 * MIB..).said_nothing();
}

#[test]
fn uct_never_meets_a_device_address() {
    emulator_only!();
    needs_component!("btl:uct");
    // It cannot use TCP, so shared memory stands in for a network. That has no registration, so all its sends must be short.
    let job = Job::new("network", &LONG_MESSAGES).mca("btl", "self,uct").mca("btl_uct_memory_domains", "posix");
    let job = job.mca("btl_uct_transports", "any").env("UCX_POSIX_FIFO_ELEM_SIZE", 16384);
    if job.clone().without_gpu().mca("accelerator", "null").try_run().stderr.contains("unable to reach each other") {
        return announce_skip("this btl/uct cannot use shared memory");
    }
    job.run().each_has("network_bytes", 80 * MIB..).said_nothing();
}
