//! Starts one job of this program's own ranks, and reads what it prints.

use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, thread};

use anyhow::{Context, Result};
use ferry::device::opencl::OpenCl;
use ferry::device::{self, Backend};

use super::Benchmark;
use super::application::Allocator;
use super::name_of;
use super::rank::RESULT_PREFIX;
use super::step::Form;
use crate::contender::{Contender, Role};
use crate::launch;
use crate::open_mpi::{Inventory, OpenMpi};

pub const PLAIN: (Form, Allocator) = (Form::Synchronised, Allocator::Device);

/// What all jobs have in common.
pub struct Setup {
    pub backend: Backend,
    pub emulated: bool,
    libmpi: PathBuf,
    /// What a process needs to see the same device as the ranks.
    environment: launch::Environment,
    milliseconds: usize,
    timeout: usize,
}

#[derive(Default)]
pub struct Outcome {
    pub results: Vec<(usize, f64)>,
    /// ferry's line of statistics from each rank.
    pub stats: Vec<String>,
    /// The other lines, each once.
    pub said: Vec<String>,
    /// How the job ended, unless it succeeded.
    pub bad_end: Option<String>,
    /// Both in short, if a benchmark failed.
    pub failure: Option<String>,
}

/// An OpenCL device that is a CPU does not count.
pub fn has_gpu(backend: Backend) -> bool {
    match backend {
        Backend::OpenCl => OpenCl::get().and_then(|opencl| opencl.hardware(0)).is_ok_and(|first| first.is_gpu()),
        _ => device::load(backend).and_then(|runtime| runtime.device_count()).is_ok_and(|count| count > 0),
    }
}

impl Setup {
    /// With no back end named it takes the first that has a GPU.
    pub fn on(
        backend: Option<Backend>,
        mpi: &OpenMpi,
        inventory: &Inventory,
        emulated: bool,
        milliseconds: usize,
        timeout: usize,
    ) -> Result<Self> {
        let backend = match backend {
            _ if emulated => Some(Backend::Hip),
            Some(named) => (device::load(named)?.device_count()? > 0).then_some(named),
            None => Backend::ALL.into_iter().find(|backend| has_gpu(*backend)),
        };
        let backend = backend.context("found no GPU. `ferry doctor` says why, and --emulate needs none")?;
        let folder = Path::new(inventory.value("path:libdir").unwrap_or_default());
        // Some distributions keep the library in the system's folder instead, where the loader finds it by name.
        let libmpi = Some(folder.join("libmpi.so.40")).filter(|path| path.exists()).unwrap_or("libmpi.so.40".into());
        Ok(Self {
            backend,
            emulated,
            libmpi,
            environment: launch::environment(mpi, emulated, &[])?,
            milliseconds,
            timeout,
        })
    }

    pub fn driver(&self) -> Contender {
        let variables = self.environment.iter().map(|(name, value)| format!("{name}={value}"));
        let command = ["env".into()].into_iter().chain(variables).collect();
        Contender { name: "driver".into(), role: Role::Floor, collectives_only: false, command }
    }

    pub fn run(
        &self,
        contender: &Contender,
        benchmark: &Benchmark,
        (form, memory): (Form, Allocator),
        ranks: usize,
        sizes: &[usize],
        on_result: impl Fn(),
    ) -> Result<Outcome> {
        let sizes_text = sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let (form, memory) = (name_of(form), name_of(memory));
        let arguments = [
            "bench-rank",
            "--form",
            &form,
            "--memory",
            &memory,
            benchmark.name,
            self.backend.name(),
            &sizes_text,
            &self.milliseconds.to_string(),
        ];
        let mut outcome = self.start(contender, ranks, &arguments, on_result)?;
        if outcome.bad_end.is_some() || outcome.results.len() != sizes.len() {
            let (said, how) = (&outcome.said, outcome.bad_end.as_deref().unwrap_or("results are missing"));
            outcome.failure = Some(format!("{} ({how})", said[..said.len().min(4)].join(" | ")).trim().to_owned());
        }
        Ok(outcome)
    }

    /// Runs this program with the arguments, and after them Open MPI's library if the contender uses that.
    pub fn start(
        &self,
        contender: &Contender,
        ranks: usize,
        arguments: &[&str],
        on_result: impl Fn(),
    ) -> Result<Outcome> {
        let mut command = Command::new("timeout");
        command.args(["--foreground", "--kill-after=10", &self.timeout.to_string()]).args(&contender.command);
        if self.emulated {
            // These are meant for the real GPUs, but the emulator obeys them too.
            command.env_remove("ROCR_VISIBLE_DEVICES").env_remove("HIP_VISIBLE_DEVICES");
        }
        let uses_mpi = contender.role != Role::Floor;
        if uses_mpi {
            // Open MPI counts cores rather than their threads, and the emulator's threads need a core too.
            if self.emulated || 2 * ranks > thread::available_parallelism()?.get() {
                command.args(["--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]);
            }
            command.args(["-n", &ranks.to_string()]);
        }
        command.arg(env::current_exe()?).args(arguments).args(uses_mpi.then_some(&self.libmpi));

        let (reader, writer) = io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let mut job = command.spawn().context("cannot run `timeout`, which comes with coreutils")?;
        // It holds the pipe open.
        drop(command);

        let mut outcome = Outcome::default();
        for line in BufReader::new(reader).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).trim().to_owned();
            if let Some(result) = parse_result(&line) {
                outcome.results.push(result);
                on_result();
            } else if line.starts_with("ferry: rank=") {
                outcome.stats.push(line);
            } else if line.contains(char::is_alphanumeric) && !outcome.said.contains(&line) {
                outcome.said.push(line);
            }
        }
        let status = job.wait()?;
        outcome.bad_end = match status.code() {
            Some(0) => None,
            Some(124) => Some(format!("timed out after {} s", self.timeout)),
            _ => Some(status.to_string()),
        };
        Ok(outcome)
    }
}

/// Open MPI leaves some of its messages without an end of line.
fn parse_result(line: &str) -> Option<(usize, f64)> {
    let (size, value) = line.rsplit_once(RESULT_PREFIX)?.1.split_once(' ')?;
    Some((size.parse().ok()?, value.parse().ok()?))
}
