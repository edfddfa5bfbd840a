//! `ferry doctor`'s drawing and `ferry run --bind-gpu`, on a made-up machine with two sockets.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::build::{ferry, program};
use crate::harness::{MIB, api};
use crate::opencl::AMD_QUERIES;

/// The emulator's devices 0 and 1 are on node 0, and 2 and 3 on node 1. The layer's are on node 1 and then 0.
fn two_sockets(cores: [&str; 2]) -> TempDir {
    let root = TempDir::new().unwrap();
    let write = |folder: &Path, name: &str, text: &str| {
        fs::create_dir_all(folder).unwrap();
        fs::write(folder.join(name), format!("{text}\n")).unwrap();
    };
    for (node, distances) in ["10 21", "21 10"].into_iter().enumerate() {
        let folder = root.path().join(format!("devices/system/node/node{node}"));
        write(&folder, "cpulist", cores[node]);
        write(&folder, "distance", distances);
    }
    for (node, chain, interfaces) in [
        ("0", "pci0000:00/0000:00:01.0/0000:10:00.0", &[][..]),
        ("0", "pci0000:00/0000:00:01.0/0000:11:00.0", &["infiniband/mlx5_0", "net/ib0"]),
        ("0", "pci0000:00/0000:00:02.0/0000:18:00.0", &[]),
        ("0", "pci0000:00/0000:00:02.0/0000:19:00.0", &["infiniband/mlx5_1"]),
        ("1", "pci0000:1f/0000:20:00.0", &[]),
        ("1", "pci0000:27/0000:28:00.0", &[]),
        ("1", "pci0000:27/0000:29:00.0", &["net/eth0"]),
        ("1", "pci0000:3f/0000:40:03.1", &[]),
        ("0", "pci0000:3e/0000:41:03.1", &[]),
    ] {
        let device = root.path().join("devices").join(chain);
        write(&device, "numa_node", node);
        let by_address = format!("bus/pci/devices/{}", chain.rsplit('/').next().unwrap());
        for link in interfaces.iter().map(|name| format!("class/{name}/device")).chain([by_address]) {
            fs::create_dir_all(root.path().join(&link).parent().unwrap()).unwrap();
            symlink(&device, root.path().join(link)).unwrap();
        }
    }
    fs::create_dir_all(root.path().join("class/net/lo")).unwrap();
    root
}

/// It finds the emulator beside ferry's library.
fn on_machine(program: &Path, sysfs: &TempDir, extensions: &str) -> Command {
    let mut command = api::command(program, extensions);
    command.env("FERRY_SYSFS", sysfs.path()).env("FERRY_EMULATOR_DEVICES", "4").env("CUDA_VISIBLE_DEVICES", "-1");
    command.env("HIP_VISIBLE_DEVICES", "0,1,2,3");
    command
}

#[test]
fn doctor_draws_the_node_and_reports_each_devices_limits() {
    emulator_only!();
    needs_opencl!();
    let (sysfs, extensions) =
        (two_sockets(["0-3,8", "4-7"]), format!("{AMD_QUERIES} cl_amd_copy_buffer_p2p cl_amd_semaphore"));
    let mut command = on_machine(ferry(), &sysfs, &extensions);
    let outcome = api::succeed(command.arg("doctor").env("FERRY_EMULATOR_PEERS", "1100,1100,0011,0011"), 0);
    let lines: Vec<_> = outcome.stdout.lines().collect();
    let drawing = &lines[lines.iter().position(|line| line.is_empty()).unwrap() + 1..];
    let expected = [
        ("NUMA node 0, cores 0-3,8", ""),
        ("├── 0000:10:00.0  hip 0", "reaches 1 over an xGMI mesh; nearest card mlx5_0 (same PCIe switch)"),
        ("├── 0000:11:00.0  network", "mlx5_0, ib0"),
        ("├── 0000:18:00.0  hip 1", "reaches 0 over an xGMI mesh; nearest card mlx5_1 (same PCIe switch)"),
        ("├── 0000:19:00.0  network", "mlx5_1"),
        ("└── 0000:41:03.1  opencl 1", "reaches 0; nearest card mlx5_0, mlx5_1 (same NUMA node)"),
        ("NUMA node 1, cores 4-7", ""),
        ("├── 0000:20:00.0  hip 2", "reaches 3 over an xGMI mesh; nearest card eth0 (same NUMA node)"),
        ("├── 0000:28:00.0  hip 3", "reaches 2 over an xGMI mesh; nearest card eth0 (same host bridge)"),
        ("├── 0000:29:00.0  network", "eth0"),
        ("└── 0000:40:03.1  opencl 0", "reaches 1; nearest card eth0 (same NUMA node)"),
    ];
    let matches = |(line, (start, end)): (&&str, (&str, &str))| line.starts_with(start) && line.ends_with(end);
    assert!(drawing.len() == expected.len() && drawing.iter().zip(expected).all(matches), "{outcome}");
    for said in [
        "stream_priority takes -1 (most urgent) to 1, compute_units 0 to 4",
        "stream_priority takes -1 (most urgent) to 0, compute_units 0 to 8 in steps of 4",
        "2 real-time queues",
        "cl_amd_semaphore: at most 16 of 8 bytes each",
        "two ranks moved 1 MiB of SVM through the host, data checked",
    ] {
        assert!(outcome.stdout.contains(said), "{said}\n{outcome}");
    }
}

#[test]
fn doctor_claims_nothing_that_is_not_advertised_and_takes_no_cpu_for_a_gpu() {
    emulator_only!();
    needs_opencl!();
    let sysfs = two_sockets(["0", "1"]);
    let mut command = on_machine(ferry(), &sysfs, "");
    let outcome = api::succeed(command.args(["doctor", "--json"]).env("HIP_VISIBLE_DEVICES", "-1"), 0);
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert!(report["gpu_ready"] == false && !outcome.stdout.contains("cl_amd"), "{outcome}");
    let gpu = &report["node"]["gpus"][1];
    assert_eq!(
        json!([gpu["backend"], gpu["pci"], gpu["numa_node"], gpu["reaches"]]),
        json!(["opencl", null, null, []])
    );
}

/// What `echo` prints on each rank, sorted.
fn bound(command: &mut Command, ranks: usize, echoed: &str) -> Vec<String> {
    command.args(["run", "--bind-gpu", "--oversubscribe", "--bind-to", "none", "-n", &ranks.to_string(), "sh", "-c"]);
    let outcome = api::succeed(command.arg(format!("echo $OMPI_COMM_WORLD_LOCAL_RANK {echoed}")), 0);
    let mut lines: Vec<_> = outcome.said_nothing().stdout.lines().map(String::from).collect();
    lines.sort();
    lines
}

#[test]
fn ranks_take_the_near_gpus_first_and_see_them_all() {
    emulator_only!();
    needs_opencl!();
    let sysfs = two_sockets(["", "0-1023"]);
    let lists = bound(&mut on_machine(ferry(), &sysfs, ""), 5, "$HIP_VISIBLE_DEVICES");
    assert_eq!(lists, ["0 2,3,0,1", "1 3,0,1,2", "2 0,1,2,3", "3 1,2,3,0", "4 2,3,0,1"]);

    let lists = bound(on_machine(ferry(), &sysfs, "").env("HIP_VISIBLE_DEVICES", "1,3"), 2, "$HIP_VISIBLE_DEVICES");
    assert_eq!(lists, ["0 3,1", "1 1,3"]);

    let sysfs = two_sockets(["0-1023", ""]);
    let mut command = on_machine(ferry(), &sysfs, AMD_QUERIES);
    let addresses = bound(command.env("OMPI_MCA_accelerator_ferry_backend", "OpenCL"), 2, "$FERRY_GPU");
    assert_eq!(addresses, ["0 0000:41:03.1", "1 0000:40:03.1"]);
}

#[test]
fn bound_ranks_still_use_ipc() {
    needs_opencl!();
    let mut command = api::command(ferry(), "");
    command.args(["run", "--bind-gpu", "--oversubscribe", "--bind-to", "none", "-n", "2"]);
    command.env("OMPI_MCA_accelerator_ferry_stats", "1").env("OMPI_MCA_accelerator_ferry_verbose", "1");
    let outcome = api::succeed(command.arg(program("routes")).arg("large_messages"), 2);
    outcome.each_has("ipc_bytes", 4 * MIB..).each_has("staged_bytes", ..=0);
    let addresses = |words: &str| {
        let lines = outcome.messages().into_iter().filter(|line| line.contains(words));
        let mut found: Vec<_> =
            lines.map(|line| line.rsplit(" at ").next().unwrap().split(',').next().unwrap()).collect();
        found.sort();
        found
    };
    assert!(addresses("is bound to").len() == 2 && addresses("is bound to") == addresses("device 0 is"), "{outcome}");
}

#[test]
fn without_a_gpu_the_program_runs_unbound_and_keeps_its_status() {
    emulator_only!();
    needs_opencl!();
    let sysfs = two_sockets(["0", "1"]);
    let mut command = on_machine(ferry(), &sysfs, "");
    command.env("HIP_VISIBLE_DEVICES", "-1").env("OMPI_MCA_accelerator_ferry_backend", "hip");
    let output = command.args(["run", "--bind-gpu", "-n", "1", "sh", "-c", "exit 7"]).output().unwrap();
    assert!(output.status.code() == Some(7) && String::from_utf8_lossy(&output.stderr).contains("it sees no GPU"));
}
