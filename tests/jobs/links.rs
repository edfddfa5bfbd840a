//! Nodes with a GPU for each rank: what the plans put on each link, and peers that are hidden or broken.

use crate::harness::build::scratch;
use crate::harness::{Job, KIB, MIB};
use std::fs;
use std::os::unix::fs::symlink;

const ALL: [&str; 10] = [
    "allreduce",
    "allreduce_in_place",
    "reduce",
    "reduce_scatter",
    "scan",
    "bcast",
    "allgather",
    "alltoall",
    "gather",
    "scatter",
];
/// One rank's block. A reduction or a broadcast has eight.
const BLOCK: u64 = 448 * KIB;

/// The sysfs of the emulator's devices, with half of them under each of two PCIe switches.
fn sysfs(layout: &str, devices: usize) -> String {
    static ONE_AT_A_TIME: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let (root, _only_writer) = (scratch(&format!("sysfs-{layout}-{devices}")), ONE_AT_A_TIME.lock());
    fs::create_dir_all(root.join("bus/pci/devices")).unwrap();
    for device in 0..devices {
        let name = format!("0000:{:02x}:00.0", 0x10 + 8 * device);
        let folder =
            root.join(format!("devices/pci0000:00/0000:00:0{}.0/0000:01:00.0/{name}", 1 + 2 * device / devices));
        fs::create_dir_all(if layout == "tree" { folder.clone() } else { folder.join("xgmi_hive_info") }).unwrap();
        let _may_exist = symlink(folder, root.join("bus/pci/devices").join(name));
    }
    root.display().to_string()
}

fn node(job: Job, layout: &str, ranks: usize) -> Job {
    job.ranks(ranks).emulator("DEVICES", ranks).emulator("LINKS", layout).env("FERRY_SYSFS", sysfs(layout, ranks))
}

fn apart(job: Job, layout: &str, ranks: usize) -> Job {
    (0..ranks).fold(node(job, layout, ranks), |job, rank| job.rank_env(rank, "FERRY_TEST_DEVICE", rank))
}

/// Each sees only its own GPU.
fn bound(job: Job, layout: &str, ranks: usize) -> Job {
    let job = node(job, layout, ranks).emulator("OPENS_HIDDEN", 1);
    (0..ranks).fold(job, |job, rank| job.rank_env(rank, "HIP_VISIBLE_DEVICES", rank))
}

/// `least` is the least that the busiest link can carry, in blocks, and `most` how many times that it may.
#[track_caller]
fn expect_load(job: Job, least: f64, most: f64) {
    let outcome = job.env("FERRY_TEST_COUNT", BLOCK / 4).emulator("TRACE", "counts").run();
    outcome.each_has("direct_collectives", 1..=1).each_has("staged_bytes", ..=0).said_nothing();
    let ratio = outcome.busiest_link() as f64 / BLOCK as f64 / least;
    assert!((1.0..=most).contains(&ratio), "the busiest link has {ratio} times the least\n{outcome}");
}

fn expect_loads(layout: &str, loads: &[(&'static str, f64, f64)]) {
    loads
        .iter()
        .for_each(|&(case, least, most)| expect_load(apart(Job::new("links", &[case]), layout, 8), least, most));
}

/// A rank of an allreduce must get 7 blocks to reduce, and 7 results. A scan is held to the same: a chain would carry less,
/// but take seven times as long.
#[test]
fn a_switch_carries_little_more_than_it_must() {
    emulator_only!();
    expect_loads(
        "switch",
        &[("allreduce", 14.0, 1.25), ("scan", 14.0, 1.25), ("reduce", 8.0, 1.25), ("bcast", 8.0, 1.25)],
    );
    expect_loads(
        "switch",
        &["reduce_scatter", "allgather", "alltoall", "gather", "scatter"].map(|case| (case, 7.0, 1.25)),
    );
}

/// The same bytes, over seven links.
#[test]
fn a_mesh_carries_little_more_than_it_must() {
    emulator_only!();
    expect_loads(
        "mesh",
        &[("allreduce", 2.0, 1.25), ("scan", 2.0, 1.25), ("reduce", 8.0 / 7.0, 1.25), ("bcast", 8.0 / 7.0, 1.25)],
    );
    expect_loads(
        "mesh",
        &["reduce_scatter", "allgather", "alltoall", "gather", "scatter"].map(|case| (case, 1.0, 1.25)),
    );
}

/// An alltoall takes 16 blocks between the switches. The root of a reduction leaves its branch three helpers for four owners,
/// and a scan is not relayed.
#[test]
fn a_pcie_tree_carries_little_more_than_it_must() {
    emulator_only!();
    expect_loads(
        "tree",
        &[
            ("allreduce", 14.0, 1.25),
            ("allreduce_in_place", 14.0, 1.25),
            ("bcast", 8.0, 1.25),
            ("alltoall", 16.0, 1.25),
        ],
    );
    expect_loads("tree", &["reduce_scatter", "allgather", "gather", "scatter"].map(|case| (case, 7.0, 1.25)));
    expect_loads("tree", &[("reduce", 8.0, 1.45), ("scan", 14.0, 2.3)]);
}

#[test]
fn hidden_gpus_and_streams_have_the_same_plans() {
    emulator_only!();
    expect_load(bound(Job::new("links", &["allreduce"]), "tree", 8), 14.0, 1.25);
    for (case, layout, least) in [("bcast", "mesh", 8.0 / 7.0), ("allgather", "tree", 7.0), ("reduce", "switch", 8.0)] {
        expect_load(bound(Job::new("links", &[case]), layout, 8).env("FERRY_TEST_ORDER", "delayed"), least, 1.25);
    }
}

#[test]
fn relayed_data_is_right_on_any_number_of_ranks() {
    emulator_only!();
    for (ranks, layout, form) in [(3, "mesh", 0), (5, "tree", 1), (7, "tree", 2), (4, "tree", 0)] {
        let job = apart(Job::new("links", &ALL), layout, ranks)
            .env("FERRY_TEST_FORM", form)
            .env("FERRY_TEST_ROOT", ranks - 1);
        // Several pieces for each owner.
        let outcome = job.env("FERRY_TEST_COUNT", 150_001).param("reduce_piece", 512 * KIB).run();
        outcome.each_has("direct_collectives", 10..=10).each_has("staged_bytes", ..=0).said_nothing();
    }
    let job =
        apart(Job::new("links", &ALL), "tree", 5).env("FERRY_TEST_ORDER", "captured").env("FERRY_TEST_COUNT", 70_001);
    job.run().each_has("direct_collectives", 10..=10).each_has("stream_waits", ..=0).said_nothing();
}

#[test]
fn every_form_and_type_is_direct_on_whole_nodes() {
    emulator_only!();
    let (movement, reductions) =
        (Job::new("movement", &["all_forms", "derived", "neighbours"]), Job::new("reductions", &["all_forms"]));
    for (layout, ranks) in [("tree", 8), ("mesh", 3)] {
        let job = |job: &Job| apart(job.clone(), layout, ranks).param("reduce_split", 4096);
        job(&movement).run().each_has("direct_collectives", 200..).each_has("ipc_bytes", MIB..).said_nothing();
        job(&reductions).run().each_has("direct_collectives", 96..=96).said_nothing();
    }
}

#[test]
fn ranks_that_are_bound_to_gpus_use_ipc() {
    emulator_only!();
    let job =
        |program, cases| node(Job::new(program, cases), "mesh", 8).emulator("OPENS_HIDDEN", 1).option("--bind-gpu");
    job("links", &ALL).run().each_has("direct_collectives", 10..=10).each_has("staged_bytes", ..=0).said_nothing();
    job("reported", &["views_of_one_allocation", "strided_halo"]).run().each_has("ipc_bytes", MIB..).said_nothing();
}

#[test]
fn a_short_allreduce_runs_on_every_gpu() {
    emulator_only!();
    let outcome = apart(Job::new("links", &["allreduce"]), "mesh", 4).env("FERRY_TEST_COUNT", 2).run();
    outcome.each_has("launches", 1..=1);
}

#[test]
fn copies_are_pushed_over_pcie() {
    emulator_only!();
    for (layout, by_root) in [("tree", 1), ("mesh", 0)] {
        let outcome = apart(Job::new("links", &["scatter"]), layout, 4).run();
        outcome.rank_has(1, "plans", 1..=1).rank_has(0, "plans", 1 - by_root..=1 - by_root);
    }
}

#[test]
fn a_persistent_collective_plans_again_only_for_new_memory() {
    emulator_only!();
    let outcome = apart(Job::new("links", &["restarts"]), "mesh", 3).run();
    outcome.each_has("direct_collectives", 40..=40).each_has("plans", 4..=4).said_nothing();
}

#[test]
fn a_forbidden_or_garbling_peer_is_staged_with_one_message() {
    emulator_only!();
    let job = Job::new("links", &ALL);
    let forbidden = bound(job.clone(), "mesh", 3).emulator("OPENS_HIDDEN", 0);
    for (job, cure, ranks) in
        [(forbidden, "--gres-flags=allow-task-sharing", 3), (apart(job, "mesh", 3).emulator("GARBLED", 2), "ACS", 2)]
    {
        let outcome = job.run();
        outcome.rank_has(2, "staged_bytes", MIB..);
        assert!(
            outcome.messages().len() == ranks && outcome.messages().iter().all(|line| line.contains(cure)),
            "{outcome}"
        );
    }
}

#[test]
fn a_contended_gpu_stages_short_messages() {
    emulator_only!();
    let job = |ranks| {
        Job::new("links", &["alltoall"])
            .ranks(ranks)
            .emulator("DEVICES", 1)
            .param("hand_over", 1)
            .param("direct_copies", 0)
    };
    job(4).env("FERRY_TEST_COUNT", 10_000).run().each_has("staged_bytes", 40_000..);
    job(2).env("FERRY_TEST_COUNT", 10_000).run().each_has("staged_bytes", ..=0);
}

/// Three ranks on each of two hosts.
#[test]
fn data_crosses_the_network_once_for_each_node() {
    needs_two_hosts!();
    let cases = ["allreduce", "allreduce_in_place", "reduce", "reduce_scatter", "bcast", "allgather"];
    for form in 0..3 {
        let job = Job::new("links", &cases)
            .ranks(6)
            .on_two_hosts()
            .env("FERRY_TEST_FORM", form)
            .param("reduce_piece", 300 * KIB);
        let outcome = job.env("FERRY_TEST_COUNT", BLOCK / 4).run();
        outcome
            .each_has("by_node_collectives", 6..=6)
            .each_has("staged_reductions", ..=0)
            .each_has("launches", 8..)
            .said_nothing();
        for (name, blocks) in
            [("allreduce", 12), ("reduce", 12), ("reduce_scatter_block", 12), ("bcast", 6), ("allgather", 6)]
        {
            // A busy machine makes TCP send some again. One rank's share twice would add a third.
            outcome.printed(&format!("{name}_network_bytes"), blocks * BLOCK as i64..blocks * BLOCK as i64 * 4 / 3);
        }
    }
}

#[test]
fn every_size_and_memory_may_go_by_node() {
    needs_two_hosts!();
    let job = |program, cases, ranks| Job::new(program, cases).ranks(ranks).on_two_hosts().param("reduce_by_node", 0);
    job("reductions", &["all_forms", "mixed_memory", "overlapping", "persistent_in_any_order"], 5)
        .run()
        .each_has("by_node_collectives", 100..)
        .said_nothing();
    job("movement", &["all_forms", "derived", "mixed_in_all_forms"], 3)
        .run()
        .each_has("by_node_collectives", 50..)
        .said_nothing();
}

/// Each rank has a host name of its own, but for the last two.
#[test]
fn any_number_of_nodes_may_take_part() {
    needs_two_hosts!();
    let rename = r#"hostname "node$((PMIX_RANK < $0 ? PMIX_RANK : $0))" && exec "$@""#;
    for (ranks, last) in [(4, "2"), (7, "5")] {
        let job = Job::new("links", &ALL)
            .ranks(ranks)
            .on_two_hosts()
            .ranks_under(&["unshare", "--uts", "sh", "-c", rename, last]);
        job.param("reduce_by_node", 0)
            .env("FERRY_TEST_COUNT", 1001)
            .run()
            .each_has("by_node_collectives", 6..=6)
            .said_nothing();
    }
}
