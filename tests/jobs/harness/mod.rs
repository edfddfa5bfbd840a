//! Builds ferry and the programs of tests/mpi, runs them as jobs, and reads what they print.

#[macro_use]
pub mod api;
pub mod build;
mod job;
mod outcome;
#[macro_use]
pub mod runner;

use std::env;

pub use job::Job;
pub use outcome::Outcome;
pub use runner::announce_skip;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// For every job.
const OPEN_MPI_SETTINGS: [(&str, &str); 5] = [
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
    // ofi's search for a network takes a second, and `ferry run` would leave smcuda out.
    ("OMPI_MCA_btl", "^ofi,smcuda"),
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
];

/// `hip` or `cuda` when the jobs run on a real GPU.
pub fn real_runtime() -> Option<String> {
    env::var("FERRY_TEST_RUNTIME").ok().filter(|name| name != "emulator")
}

/// Starts a test that needs the emulator, or the source tree and its tools.
macro_rules! emulator_only {
    () => {
        if $crate::harness::real_runtime().is_some() {
            return $crate::harness::announce_skip("runs only with the emulator");
        }
    };
}

macro_rules! needs_two_hosts {
    () => {
        emulator_only!();
        let script = $crate::harness::build::repository().join("tests/two-hosts");
        let trial = std::process::Command::new(script).arg("true").output().unwrap();
        if !trial.status.success() {
            let reason = String::from_utf8_lossy(&trial.stderr);
            return $crate::harness::announce_skip(&format!("needs namespaces: {}", reason.trim()));
        }
    };
}

macro_rules! needs_component {
    ($component:literal) => {
        if !$crate::harness::build::run_tool(std::process::Command::new("ompi_info").arg("--parsable"))
            .contains(concat!("mca:", $component, ":"))
        {
            return $crate::harness::announce_skip(concat!("this Open MPI has no ", $component));
        }
    };
}

/// Starts a test that holds on the emulator and on CUDA.
macro_rules! not_on_amd {
    ($reason:literal) => {
        if $crate::harness::real_runtime().as_deref() == Some("hip") {
            return $crate::harness::announce_skip($reason);
        }
    };
}

/// Starts a test that holds on one series of Open MPI.
macro_rules! needs_open_mpi {
    ($series:literal) => {
        let version = $crate::harness::build::run_tool(std::process::Command::new("mpirun").arg("--version"));
        if !version.contains(concat!("(Open MPI) ", $series, ".")) {
            return $crate::harness::announce_skip(concat!("needs Open MPI ", $series));
        }
    };
}

/// The path of something that tests/fetch-references unpacks. The test is skipped without it.
macro_rules! reference {
    ($name:expr) => {{
        emulator_only!();
        let path = $crate::harness::build::repository().join(".deps").join($name);
        if !path.exists() {
            return $crate::harness::announce_skip(&format!("needs .deps/{}, from tests/fetch-references", $name));
        }
        path
    }};
}
