//! Jobs in which ob1 and ferry serve each host, and pml/ucx or pml/cm the link between two.

use std::process::Command;

use crate::harness::build::run_tool;
use crate::harness::{Job, MIB, Outcome, announce_skip, real_runtime};
use crate::streams::MESSAGES;

fn with_ucx(job: Job) -> Job {
    let transports = if real_runtime().is_some() { "self,tcp,cuda_copy" } else { "self,tcp" };
    let job = job.env("OMPI_MCA_pml_ucx_tls", "any").env("OMPI_MCA_pml_ucx_devices", "any").env("UCX_TLS", transports);
    let job = if real_runtime().is_some() { job.env("UCX_NET_DEVICES", "lo") } else { job };
    // Debian's settings exclude pml/ucx and mtl/ofi.
    job.env("OMPI_MCA_pml", "").env("PMIX_MCA_pmdl_ompi_include_envars", "OMPI_*,FERRY_TEST_*,UCX_*")
}

fn with_ofi(job: Job) -> Job {
    // On this provider MPI_Mrecv fails, without ferry too.
    job.mca("pml", "cm")
        .mca("mtl", "ofi")
        .env("OMPI_MCA_opal_common_ofi_provider_include", "tcp")
        .env("FERRY_TEST_NO_MRECV", 1)
        // It stops reading once so many messages are unexpected.
        .env("FI_TCP_MAX_SAVED", 1024)
        .env("PMIX_MCA_pmdl_ompi_include_envars", "OMPI_*,FERRY_TEST_*,FI_*")
}

fn four_ranks(program: &'static str, cases: &[&'static str]) -> Job {
    Job::new(program, cases).ranks(4).on_two_hosts().env("FERRY_TEST_SITE_PML", 1)
}

/// Some releases of mpirun often crash when jobs on two hosts connect, without ferry too.
fn spawn(job: Job, check: impl Fn(&Outcome)) {
    // The second is the shell's report that a signal ended mpirun itself.
    let has_crashed =
        |outcome: &Outcome| ["pmix_server_dyn.c", "two-hosts: line"].iter().any(|text| outcome.stderr.contains(text));
    match (0..4).map(|_| job.try_run()).find(|outcome| !has_crashed(outcome)) {
        Some(outcome) => {
            assert!(outcome.status.success() && outcome.stdout.contains("ok spawned"), "{outcome}");
            check(&outcome);
        }
        None => announce_skip("this mpirun crashes when jobs connect"),
    }
}

/// Defines each test for both PMLs. With no btl/tcp, a message that strays into ob1 cannot cross the link.
macro_rules! beside_each {
    ($job:ident; $(fn $name:ident() $body:block)*) => {
        beside_each!(@one ucx "pml:ucx" with_ucx $job $($name $body)*);
        beside_each!(@one ofi "mtl:ofi" with_ofi $job $($name $body)*);
    };
    (@one $module:ident $component:literal $choose:ident $job:ident $($name:ident $body:block)*) => {
        mod $module {
            use super::*;
            $(#[test]
            fn $name() {
                needs_two_hosts!();
                needs_component!($component);
                let $job = |program, cases: &[_]| $choose(four_ranks(program, cases)).env("OMPI_MCA_btl", "self,sm");
                $body
            })*
        }
    };
}

beside_each! {
    job;
    fn ipc_serves_a_host_and_the_site_s_pml_the_link() {
        let outcome = job("network", &["near_and_far"]).run();
        outcome.each_has("ipc_bytes", 8 * MIB..=8 * MIB).each_has("staged_bytes", 16 * MIB..=16 * MIB);
        outcome.each_has("site_pml_messages", 2..).each_has("network_bytes", ..=0).said_nothing();
    }

    fn the_ends_need_not_agree_on_memory() {
        let outcome = job("network", &["every_size_and_kind", "may_be_overtaken", "many_at_once", "strided"]).run();
        outcome.each_has("packed_bytes", 1..).each_has("pinned_bytes", 4 * MIB..=64 * MIB).said_nothing();
        job("network", &["host_only"]).run().each_has("pinned_bytes", ..=0).each_has("staged_bytes", ..=0);
    }

    fn matching_follows_the_model() {
        for seed in 1..=2 {
            let outcome = job("random", &["one_thread", "several_threads"]).env("FERRY_TEST_SEED", seed).run();
            outcome.each_has("site_pml_messages", 500..).each_has("ipc_bytes", 1..).said_nothing();
        }
        job("random", &["one_thread"]).run().said_nothing();
    }

    fn any_source_spans_both_pmls() {
        let cases = ["each_sender_keeps_its_order", "a_wildcard_goes_first", "wildcards_are_cancelled", "too_long"];
        job("two_pmls", &cases).run().each_has("site_pml_messages", 800..).said_nothing();
        job("two_pmls", &["threads_share_a_communicator", "intercommunicators"]).run().each_has("ipc_bytes", 1..).said_nothing();
    }

    fn every_mode_and_probe_works() {
        let modes = [
            "ssend_waits_for_its_match", "blocking_sends", "bsend_needs_no_receive", "sendrecv_replace", "persistent_requests",
            "partitioned_requests", "cancelled_receives", "freed_requests",
        ];
        job("modes", &modes).ranks(2).run().each_has("site_pml_messages", 100..).said_nothing();
        let matching = ["order_across_sizes_and_kinds", "wildcards", "probes", "status_counts", "displaced_datatypes"];
        job("matching", &matching).ranks(3).run().each_has("site_pml_messages", 1..).said_nothing();
    }

    fn matched_probes_work() {
        // Under this layer they do, though it gives a receive that names its source the message of an earlier wildcard.
        let job = job("matching", &["matched_probes"]).env("OMPI_MCA_opal_common_ofi_provider_include", "tcp;ofi_rxm");
        job.ranks(3).run().each_has("site_pml_messages", 1..).said_nothing();
    }

    fn collectives_span_the_hosts() {
        let outcome = job("reductions", &["all_forms", "long_vectors"]).run();
        outcome.each_has("by_node_collectives", 1..).each_has("site_pml_messages", 1..).said_nothing();
        job("movement", &["all_forms", "neighbours"]).run().each_has("ipc_bytes", 1..).said_nothing();
    }

    fn windows_span_the_hosts() {
        // osc/rdma has no way to use a PML.
        let job = job("one_sided", &["device_windows", "mixed_windows", "long_accumulate"]).mca("btl", "self,sm,tcp");
        let outcome = job.mca("osc", "^ucx").run();
        outcome.each_has("window_orders", 1..).total_is("ipc_bytes", 1..).each_has("site_pml_messages", 1..);
        outcome.each_has("network_bytes", ..=0).said_nothing();
    }

    fn ordered_communicators_span_the_hosts() {
        let outcome = job("random_streams", &["several_threads"]).env("FERRY_TEST_COUNT", 200).run();
        outcome.each_has("ordered", 1..).each_has("stream_waits", 1..).each_has("site_pml_messages", 1..).said_nothing();
        let cases: Vec<_> = MESSAGES[..7].iter().copied().filter(|case| *case != "matched_probes").collect();
        let messages = job("streams", &cases).env("FERRY_TEST_ORDER", "delayed");
        messages.run().each_has("ordered", 1..).each_has("stream_waits", 50..).said_nothing();
    }

    fn spawned_jobs_share_the_site_s_pml() {
        spawn(job("two_pmls", &["spawned"]).param("start_site_pml", 1), |outcome| _ = outcome.said_nothing());
    }
}

macro_rules! needs_ucx {
    () => {
        needs_two_hosts!();
        needs_component!("pml:ucx");
    };
}

#[test]
fn device_buffers_go_as_they_are_to_a_pml_that_takes_them() {
    needs_ucx!();
    // With a large BAR the network can use the emulator's memory, as the CPU can.
    let job = with_ucx(four_ranks("network", &["near_and_far", "strided"])).emulator("LARGE_BAR", 1);
    job.param("site_pml_device", 1)
        .run()
        .each_has("staged_bytes", ..=0)
        .each_has("packed_bytes", 3000 << 10..)
        .said_nothing();
}

#[test]
fn open_mpi_s_choice_decides() {
    needs_ucx!();
    let job = with_ucx(four_ranks("network", &["near_and_far"]));
    let by_name = job.clone().env("OMPI_MCA_pml", "ucx").env("OMPI_MCA_btl", "^vader,tcp,uct");
    for beside in [by_name, job.clone().mca("pml", "^ob1")] {
        beside.run().each_has("ipc_bytes", 8 * MIB..).each_has("site_pml_messages", 2..).said_nothing();
    }
    for alone in [job.clone().mca("pml", "ob1"), job.clone().mca("pml_ucx_priority", 5), job.mca("pml", "^ucx")] {
        alone.run().each_has("network_bytes", MIB..).each_has("site_pml_messages", ..=0).said_nothing();
    }
}

#[test]
fn the_benchmark_of_host_messages_crosses_the_site_s_pml() {
    needs_ucx!();
    let outcome = with_ucx(Job::new("benches/host_messages.c", &["100"]).on_two_hosts()).try_run();
    assert!(outcome.status.success() && outcome.stdout.lines().count() == 8, "{outcome}");
    outcome.each_has("site_pml_messages", 400..).said_nothing();
}

#[test]
fn the_monitoring_pml_wraps_both() {
    needs_ucx!();
    // 6.0's crashes without ferry too.
    needs_open_mpi!(5);
    let outcome = with_ucx(four_ranks("network", &["near_and_far"])).mca("pml_monitoring_enable", 1).run();
    outcome.each_has("ipc_bytes", 8 * MIB..).each_has("site_pml_messages", 2..).said_nothing();
}

#[test]
fn a_pml_that_was_asked_for_and_cannot_run_is_an_error() {
    needs_ucx!();
    let outcome = four_ranks("network", &["host_only"]).mca("pml", "ucx").mca("pml_ucx_tls", "absent").try_run();
    assert!(!outcome.status.success() && !outcome.stdout.contains("ok host_only"), "{outcome}");
}

#[test]
fn without_btl_sm_the_site_s_pml_keeps_every_message_and_ferry_says_so() {
    needs_ucx!();
    let outcome = with_ucx(four_ranks("network", &["host_only"])).mca("btl", "self").run();
    outcome.said_only("left to pml/ucx");
}

#[test]
fn a_job_on_one_node_does_not_start_ucx() {
    needs_component!("pml:ucx");
    let job =
        with_ucx(Job::new("two_pmls", &["ucx_is_idle"])).mca("osc", "^ucx").mca("btl", "self,sm").mca("coll", "^ucc");
    for job in [job.clone(), job.clone().mca("pml", "ucx")] {
        job.run().each_has("ipc_bytes", MIB..).each_has("site_pml_messages", ..=0).said_nothing();
    }
}

#[test]
fn jobs_that_cannot_share_the_site_s_pml_say_so() {
    needs_ucx!();
    spawn(with_ucx(four_ranks("two_pmls", &["spawned"])), |outcome| {
        assert!(outcome.messages().iter().any(|said| said.contains("start_site_pml")), "{outcome}");
    });
}

#[test]
fn a_communicator_made_from_a_group_works() {
    needs_ucx!();
    let outcome = with_ucx(four_ranks("two_pmls", &["made_from_a_group"])).run();
    outcome.each_has("site_pml_messages", 4..).each_has("ipc_bytes", 1..);
    // 5.0's pml/ucx cannot serve it, and then the user must hear of that.
    let is_told = outcome.messages().iter().any(|said| said.contains("made from a group"));
    assert_eq!(is_told, run_tool(Command::new("mpirun").arg("--version")).contains("(Open MPI) 5."), "{outcome}");
}

#[test]
fn verbose_names_what_carries_messages_between_nodes() {
    needs_ucx!();
    let job = with_ucx(four_ranks("network", &["near_and_far"])).param("verbose", 1);
    for (job, words) in [
        (job.clone(), "pml/ucx; hip buffers are staged"),
        (job.mca("pml", "ob1").mca("btl", "self,sm,tcp"), "pml/ob1 with btl/tcp; device buffers are staged"),
    ] {
        let outcome = job.run();
        assert_eq!(outcome.messages().iter().filter(|said| said.contains(words)).count(), 1, "{outcome}");
    }
}

#[test]
fn a_cuda_aware_ucx_gets_real_device_buffers() {
    if real_runtime().as_deref() != Some("cuda") {
        return announce_skip("needs an NVIDIA GPU");
    }
    needs_component!("pml:ucx");
    let job = |program, cases: &[_]| with_ucx(four_ranks(program, cases)).mca("btl", "self,sm");
    let outcome = job("network", &["near_and_far", "strided"]).param("sliced_stage_bytes", 0).run();
    outcome.each_has("ipc_bytes", 8 * MIB..).each_has("staged_bytes", ..=0).each_has("packed_bytes", 3000 << 10..);
    outcome.each_has("site_pml_messages", 6..).said_nothing();
    job("network", &["every_size_and_kind", "many_at_once"])
        .param("site_pml_device", 0)
        .run()
        .each_has("staged_bytes", MIB..);
    job("random", &["one_thread"])
        .env("FERRY_TEST_ROUNDS", 10)
        .run()
        .each_has("site_pml_messages", 50..)
        .said_nothing();
}
