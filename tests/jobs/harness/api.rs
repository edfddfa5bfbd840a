//! Programs that call ferry.h, and OpenCL for any job: PoCL with two devices, or the real GPU's own.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, process};

use parking_lot::Mutex;

use super::build::{C_FLAGS, ferry, repository, run_tool, scratch};
use super::{Job, OPEN_MPI_SETTINGS, Outcome, real_runtime};

pub fn pocl() -> PathBuf {
    repository().join(".deps/opencl")
}

/// Where the programs and libraries of this module are, with OpenCL's loader.
fn folder() -> PathBuf {
    env::var_os("FERRY_TEST_API").map_or_else(|| scratch("api"), PathBuf::from)
}

pub fn is_present() -> bool {
    env::var_os("FERRY_TEST_API").is_some() || (real_runtime().is_none() && pocl().exists())
}

/// Builds a C file of the repository. A name that ends in `.so` is a library.
pub fn built(source: &str, name: &str) -> PathBuf {
    static BUILT: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let (mut done, output) = (BUILT.lock(), folder().join(name));
    if env::var_os("FERRY_TEST_API").is_some() || !done.insert(name.into()) {
        return output;
    }
    fs::create_dir_all(folder()).unwrap();
    // PoCL's whole folder would put its libraries before Open MPI's. Another run may have made the link.
    let _ = std::os::unix::fs::symlink(pocl().join("lib/libOpenCL.so.1"), folder().join("libOpenCL.so.1"));
    let unfinished = folder().join(format!("{name}.{}", process::id()));
    let mut command = Command::new("mpicc");
    command.env("OMPI_CC", env::var_os("OMPI_CC").unwrap_or("cc".into())).current_dir(repository()).args(C_FLAGS);
    command.args(["-Iffi", "-Itests/mpi", "-Iopal_headers", "-I.deps/opencl/include", source, "-o"]).arg(&unfinished);
    command.args(name.ends_with(".so").then_some(["-shared", "-fPIC"]).into_iter().flatten());
    command.arg("-L").arg(libraries()).arg("-L").arg(folder());
    run_tool(command.args(["-Wl,--as-needed", "-lferry", "-l:libOpenCL.so.1", "-ldl", "-pthread"]));
    fs::rename(unfinished, &output).unwrap();
    output
}

fn libraries() -> &'static Path {
    ferry().parent().unwrap()
}

/// What a process needs to find ferry's library and OpenCL. `extensions` are added by tests/api/layer.c.
pub fn environment(extensions: &str) -> Vec<(&'static str, String)> {
    let text = |path: PathBuf| path.into_os_string().into_string().unwrap();
    built("tests/api/opencl_runtime.c", "libtest_opencl.so");
    let inherited = env::var("LD_LIBRARY_PATH").unwrap_or_default();
    let mut variables = vec![("LD_LIBRARY_PATH", format!("{}:{}:{inherited}", text(folder()), libraries().display()))];
    if real_runtime().is_none() {
        variables.extend([
            ("OCL_ICD_VENDORS", text(pocl().join("etc/OpenCL/vendors"))),
            ("POCL_DEVICES", "cpu cpu".into()),
            ("POCL_CPU_MAX_CU_COUNT", "2".into()),
            ("POCL_CACHE_DIR", text(scratch("pocl"))),
            // Else it compiles a kernel again for each shape of launch.
            ("POCL_WORK_GROUP_SPECIALIZATION", "0".into()),
        ]);
    }
    if !extensions.is_empty() {
        variables.push(("OPENCL_LAYERS", text(built("tests/api/layer.c", "liblayer.so"))));
        variables.push(("FERRY_LAYER_EXTENSIONS", extensions.into()));
    }
    variables
}

impl Job {
    /// The program's device memory is OpenCL's.
    pub fn on_opencl(self, extensions: &str) -> Job {
        let job =
            environment(extensions).into_iter().fold(self.without_gpu(), |job, (name, value)| job.env(name, value));
        job.env("FERRY_TEST_RUNTIME", "opencl")
    }
}

/// A command that finds what `environment` names, may start jobs, and is ended if it hangs.
pub fn command(program: impl AsRef<Path>, extensions: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "120"]).arg(program.as_ref()).envs(environment(extensions));
    command.envs(OPEN_MPI_SETTINGS);
    command
}

#[track_caller]
pub fn succeed(command: &mut Command, ranks: usize) -> Outcome {
    let outcome = Outcome::of(command, ranks);
    assert!(outcome.status.success(), "{outcome}");
    outcome
}

/// Starts a test that uses this module.
macro_rules! needs_opencl {
    () => {
        if !$crate::harness::api::is_present() {
            return $crate::harness::announce_skip("needs tests/fetch-references, or FERRY_TEST_API");
        }
    };
}
