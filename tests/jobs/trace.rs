//! The notice of slow routes, the table by route, and ranges for profilers.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::build::{C_FLAGS, repository, run_tool, scratch};
use crate::harness::{Job, MIB};

fn messages() -> Job {
    Job::new("routes", &["large_messages"])
}

fn noticed(job: Job) -> Vec<String> {
    let outcome = job.param("slow_notice_bytes", "1m").run();
    outcome.messages().into_iter().filter(|said| said.contains("went through the host")).map(String::from).collect()
}

#[track_caller]
fn expect_notice(job: Job, words: [&str; 2]) {
    let said = noticed(job);
    assert!(matches!(&said[..], [only] if words.iter().all(|word| only.contains(word))), "{said:?}");
}

#[test]
fn a_slow_route_is_named_once_with_its_cure() {
    emulator_only!();
    expect_notice(messages().param("ipc", 0), ["ipc is 0", "Set it to 1"]);
    expect_notice(
        messages().emulator("FAIL", "hipIpcOpenMemHandle"),
        ["could not be mapped", "HSA_ENABLE_IPC_MODE_LEGACY"],
    );
    expect_notice(
        messages().env("FERRY_TEST_MEMORY", "pool").param("scratch_bytes", 0),
        ["no IPC handle", "hipMalloc"],
    );
    expect_notice(messages().mca("btl", "self,tcp").param("network_fragments", "1m"), ["no shared memory", "BTLs"]);
    expect_notice(Job::new("reductions", &["long_vectors"]).param("kernels", 0), ["ran on the CPU", "predefined"]);
}

#[test]
fn staging_between_nodes_is_named() {
    needs_two_hosts!();
    expect_notice(Job::new("network", &["every_size_and_kind"]).on_two_hosts(), ["ob1's network", "built for ROCm"]);
}

#[test]
fn fast_routes_and_little_data_get_no_notice() {
    assert_eq!(noticed(messages()), [""; 0]);
    assert_eq!(noticed(Job::new("network", &["every_size_and_kind"])), [""; 0]);
    messages().param("ipc", 0).param("slow_notice_bytes", "1g").run().said_nothing();
}

#[test]
fn the_table_agrees_with_the_counters() {
    for (ipc, route, key) in [(1, "receives by IPC", "ipc_bytes"), (0, "receives through the host", "staged_bytes")] {
        let outcome = messages().param("stats", 2).param("ipc", ipc).run();
        let rows = |label: &str| -> Vec<Vec<f64>> {
            let found = outcome.stderr.lines().filter_map(|line| line.trim().strip_prefix(label));
            found.map(|row| row.split_whitespace().map(|cell| cell.parse().unwrap()).collect()).collect()
        };
        let all = [rows(route), rows("sends within the node")].concat();
        assert!(all.len() == 4 && all.iter().all(|row| row[0] >= 1.0 && row[2] > 0.0), "{outcome}");
        let bytes = all.iter().map(|row| row[1] as u64).sum::<u64>();
        outcome.total_is(key, bytes.max(MIB)..=bytes);
    }
}

fn profiler(name: &str, flags: &[String]) -> PathBuf {
    let library = scratch(name);
    fs::create_dir_all(library.with_file_name("")).unwrap();
    let mut compile = Command::new("cc");
    compile.current_dir(repository()).args(C_FLAGS).args(flags).args([
        "-shared",
        "-fPIC",
        "tests/abi/profiler.c",
        "-o",
    ]);
    run_tool(compile.arg(&library));
    library
}

fn expect_ranges(variables: &[(&str, &Path)]) {
    let job = Job::new("components", &["every_route"]);
    let outcome = variables.iter().fold(job, |job, (name, value)| job.env(name, value.display())).run();
    for name in ["send", "receive", "collective", "put or get"] {
        assert!(outcome.stderr.contains(&format!("range: ferry {name}\n")), "{outcome}");
    }
    assert!(!outcome.stderr.contains("open range"), "{outcome}");
}

#[test]
fn transfers_are_nvtx_ranges() {
    let flags = ["-DWITH_NVTX".into(), format!("-isystem{}", reference!("nvtx/nvidia/nvtx/include").display())];
    expect_ranges(&[("NVTX_INJECTION64_PATH", &profiler("nvtx/libinjection.so", &flags))]);
}

#[test]
fn transfers_are_roctx_ranges_only_under_a_profiler() {
    emulator_only!();
    let library = profiler("roctx/librocprofiler-sdk-roctx.so", &[]);
    expect_ranges(&[("LD_PRELOAD", &library), ("ROCP_TOOL_LIBRARIES", Path::new("tool"))]);
    assert!(!messages().env("LD_PRELOAD", library.display()).run().stderr.contains("range:"));
}
