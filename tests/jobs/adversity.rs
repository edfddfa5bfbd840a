//! Shortages, ranks that differ, kills and overwritten shared memory, from tests/mpi/adversity.c.

use crate::harness::{Job, KIB, MIB, Outcome, announce_skip};
use std::collections::BTreeSet;
use std::process::Command;
use std::{fs, thread};

fn traffic() -> Job {
    Job::new("adversity", &["traffic"])
}

#[test]
fn freed_memory_comes_back() {
    if crate::harness::real_runtime().is_some() && std::env::var("RUST_TEST_THREADS").as_deref() != Ok("1") {
        return announce_skip("needs the GPU to itself: RUST_TEST_THREADS=1");
    }
    Job::new("adversity", &["freed_memory_is_soon_free"]).run().total_is("ipc_closes", 2..).said_nothing();
    Job::new("reported", &["freed_memory_comes_back"]).run().total_is("ipc_closes", 40..).said_nothing();
}

#[test]
fn a_buffer_is_placed_without_a_system_call() {
    emulator_only!();
    Job::new("adversity", &["buffers_are_placed_without_a_system_call"]).run().said_nothing();
}

#[test]
fn a_full_device_still_sends_by_ipc() {
    emulator_only!();
    let outcome = Job::new("adversity", &["device_is_full"]).emulator("MEMORY", "8M").run();
    outcome.each_has("ipc_bytes", 200 * KIB..).each_has("packed_bytes", ..=0).said_nothing();
}

#[test]
fn pinning_may_be_refused() {
    emulator_only!();
    let outcome = traffic().emulator("FAIL", "hipHostRegister").run();
    outcome.each_has("ipc_bytes", 200 * KIB..).each_has("pinned_bytes", ..=0).said_nothing();
}

#[test]
fn no_cma_and_no_descriptor_is_needed() {
    emulator_only!();
    let job = Job::new("adversity", &["no_descriptor_is_left"]).mca("smsc", "^cma,knem,xpmem");
    job.run().each_has("ipc_bytes", 200 * KIB..).said_nothing();
}

#[test]
fn a_rank_without_room_for_its_segment_says_so_and_stages() {
    emulator_only!();
    // Each thread would otherwise reserve addresses for a heap of its own.
    let outcome = Job::new("adversity", &["address_space_is_short"]).ranks(3).env("MALLOC_ARENA_MAX", 1).run();
    outcome.rank_has(1, "ipc_bytes", 100 * KIB..).rank_has(2, "ipc_bytes", ..=0);
    outcome.said_only("ulimit -v");
}

#[test]
fn requests_to_send_may_be_declined_while_their_sender_makes_intercommunicators() {
    emulator_only!();
    let job = Job::new("adversity", &["declined_while_meeting_peers"]).ranks(3).env("MALLOC_ARENA_MAX", 1);
    job.run().each_has("ipc_bytes", ..=0);
}

macro_rules! needs_namespaces {
    () => {
        emulator_only!();
        let probe = Command::new("unshare").args(["-rmi", "mount", "-t", "tmpfs", "none", "/dev/shm"]).output();
        if !probe.is_ok_and(|probe| probe.status.success()) {
            return announce_skip("needs user namespaces");
        }
    };
}

#[test]
fn a_full_dev_shm_takes_nothing_from_ferry() {
    needs_namespaces!();
    let fill = r#"mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero >/dev/shm/full && exec "$@""#;
    let deprive = |job: Job| job.under(&["unshare", "-rm", "sh", "-c", fill, "sh"]);
    // Open MPI then goes over TCP and makes no window, unless its own files are moved.
    deprive(Job::new("routes", &["large_messages"])).run().each_has("staged_bytes", 200 * KIB..).said_nothing();
    let folder = tempfile::tempdir().unwrap();
    keep_files_in(deprive(traffic()), &folder).run().each_has("ipc_bytes", 200 * KIB..).said_nothing();
}

#[test]
fn ranks_in_separate_ipc_namespaces_stage() {
    needs_namespaces!();
    let outcome = traffic().under(&["unshare", "-r"]).ranks_under(&["unshare", "-i"]).run();
    outcome.each_has("ipc_opens", ..=0).each_has("staged_bytes", 200 * KIB..).said_nothing();
}

#[test]
fn opencl_copies_through_the_segment_where_it_may_not_pull() {
    needs_opencl!();
    let job = Job::new("adversity", &["others_memory_cannot_be_read"]).mca("smsc", "^cma").on_opencl("");
    job.run().each_has("pulled_bytes", ..=0).each_has("pipelined_bytes", 6 * MIB..).said_nothing();
}

#[test]
fn ranks_may_differ_in_their_parameters() {
    let differences: [&[_]; 4] = [
        &[("ipc", "0")],
        &[("kernels", "0"), ("memcpy_async", "0"), ("mapping_limit", "1"), ("park_us", "0"), ("window_batch", "1")],
        &[("resident", "1"), ("hand_over", "1"), ("kernel_limit", "1k"), ("table_bytes", "1k")],
        &[("direct_copies", "0"), ("window_kernel_bytes", "1g")],
    ];
    for settings in differences {
        let set = |job: Job, (name, value): &_| job.rank_env(1, &format!("OMPI_MCA_accelerator_ferry_{name}"), value);
        settings.iter().fold(traffic().ranks(3), set).run().rank_has(0, "ipc_bytes", 100 * KIB..).said_nothing();
    }
}

#[test]
fn ranks_that_differ_in_how_they_reduce_are_told() {
    let outcome = traffic().rank_env(1, "OMPI_MCA_accelerator_ferry_reduce_piece", "4k").try_run();
    let is_named = outcome.messages().iter().any(|message| message.contains("reduce_piece"));
    assert!(is_named && !outcome.status.success(), "{outcome}");
}

#[test]
fn ranks_may_see_other_devices_or_none() {
    emulator_only!();
    let job = traffic().ranks(4).rank_env(0, "HIP_VISIBLE_DEVICES", "1,0").rank_env(2, "HIP_VISIBLE_DEVICES", 1);
    let outcome = job.rank_env(3, "HIP_VISIBLE_DEVICES", "").rank_env(3, "FERRY_TEST_RUNTIME", "host").run();
    outcome.rank_has(1, "ipc_bytes", 100 * KIB..).rank_has(2, "staged_bytes", 100 * KIB..);
    outcome.rank_has(3, "device_bytes", ..=0);
    outcome.said_only("allow-task-sharing");
}

#[test]
fn an_overwritten_description_never_leads_out_of_bounds() {
    emulator_only!();
    let outcome = Job::new("adversity", &["descriptions_are_overwritten"]).run();
    outcome.rank_has(1, "staged_bytes", 30 * 256..).rank_has(1, "ipc_bytes", 30 * 256..);
}

fn keep_files_in(job: Job, folder: &tempfile::TempDir) -> Job {
    let path = folder.path().display();
    let stock = ["btl_sm", "osc_sm", "osc_rdma"];
    stock.iter().fold(job.env("TMPDIR", &path), |job, name| job.mca(&format!("{name}_backing_directory"), &path))
}

/// Each rank's process id with each segment that it had attached, and the process that made that.
fn attachments(outcome: &Outcome) -> Vec<[u32; 3]> {
    let numbers = |line: &str| line.split(' ').filter_map(|word| word.parse().ok()).collect::<Vec<_>>().try_into().ok();
    outcome.stdout.lines().filter(|line| line.starts_with("process ")).filter_map(numbers).collect()
}

#[test]
fn a_killed_rank_ends_the_job_and_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let outcome =
        keep_files_in(Job::new("adversity", &["one_is_killed"]).ranks(3).param("resident", 1), &folder).try_run();
    assert_eq!(outcome.status.code(), Some(128 + libc::SIGKILL), "{outcome}");
    let attached = attachments(&outcome);
    assert!(attached.len() >= 6, "{outcome}");
    for [process, segment, _] in attached {
        // A process that has ended has no mappings, whether or not it has been waited for.
        let has_ended = || fs::read(format!("/proc/{process}/maps")).map_or(true, |maps| maps.is_empty());
        // SAFETY: the struct is plain numbers, which the call fills.
        let is_gone = || unsafe { libc::shmctl(segment as i32, libc::IPC_STAT, &mut std::mem::zeroed()) } != 0;
        let mut looks = (0..600).inspect(|look| thread::sleep(std::time::Duration::from_millis(100.min(*look))));
        assert!(looks.any(|_| has_ended() && is_gone()), "process {process} or segment {segment} is left\n{outcome}");
    }
    let left: Vec<_> = fs::read_dir(folder.path()).unwrap().collect();
    assert!(left.is_empty(), "{left:?} is left\n{outcome}");
}

#[test]
fn two_jobs_on_a_node_never_meet() {
    let meeting = tempfile::NamedTempFile::new().unwrap();
    let job = Job::new("adversity", &["beside_another_job"]).env("FERRY_TEST_MEETING", meeting.path().display());
    let outcomes =
        thread::scope(|scope| [(); 2].map(|()| scope.spawn(|| job.clone().run())).map(|job| job.join().unwrap()));
    for outcome in outcomes {
        let attached = attachments(outcome.each_has("ipc_bytes", 400 * KIB..));
        let [ranks, makers] = [0, 2].map(|column| attached.iter().map(|row| row[column]).collect::<BTreeSet<_>>());
        assert!(ranks.len() == 2 && ranks == makers, "{outcome}");
    }
}
