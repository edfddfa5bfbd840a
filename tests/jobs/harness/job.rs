//! One MPI job.

use std::env;
use std::fmt::Display;
use std::process::{Command, Stdio};

use super::outcome::Outcome;
use super::{OPEN_MPI_SETTINGS, announce_skip, build, real_runtime};

/// Only there to end a hang: a job takes a few seconds.
const TIME_LIMIT: &str = "120s";
/// Debian 13's mpirun crashes when it is given a command for each rank, and that of 5.0.0 drops a final quote.
const WITH_OWN_SETTINGS: &str = r#"exec env $(printenv FERRY_TEST_RANK_$PMIX_RANK) "$@";"#;

/// Some cases of one program of tests/mpi or tests/python, which run in turn on two ranks unless told otherwise.
#[derive(Clone)]
#[must_use]
pub struct Job {
    program: &'static str,
    cases: Vec<&'static str>,
    /// For each rank, the `NAME=value` settings that it alone has.
    ranks: Vec<Vec<String>>,
    /// The words that come before `ferry run`, and before each rank's program.
    wrappers: [Vec<String>; 2],
    options: Vec<String>,
    arguments: Vec<String>,
    environment: Vec<(String, String)>,
    emulate: bool,
    has_two_hosts: bool,
}

impl Job {
    pub fn new(program: &'static str, cases: &[&'static str]) -> Self {
        let job = Self {
            program,
            cases: cases.to_vec(),
            ranks: vec![Vec::new(); 2],
            wrappers: Default::default(),
            options: Vec::new(),
            arguments: Vec::new(),
            environment: OPEN_MPI_SETTINGS.map(|(name, value)| (name.into(), value.into())).into(),
            emulate: real_runtime().is_none(),
            has_two_hosts: false,
        };
        job.env("FERRY_TEST_RUNTIME", real_runtime().unwrap_or("hip".into()))
            .env("OMPI_MCA_accelerator_ferry_stats", 1)
            // Many tests stage on purpose.
            .env("OMPI_MCA_accelerator_ferry_slow_notice_bytes", 0)
            // So that a slow machine does not change the route of a kernel's first use.
            .env("OMPI_MCA_accelerator_ferry_idle_wait_us", 1_000_000)
    }

    pub fn ranks(mut self, count: usize) -> Self {
        self.ranks.resize(count, Vec::new());
        self
    }

    /// The second half of the ranks runs on another host. A real GPU's is the same one, under another name.
    pub fn on_two_hosts(mut self) -> Self {
        self.has_two_hosts = true;
        self.env("OMPI_MCA_btl_tcp_if_include", if real_runtime().is_some() { "lo" } else { "192.0.2.0/24" })
            .env("PMIX_MCA_pmdl_ompi_include_envars", "OMPI_*,FERRY_TEST_*")
    }

    /// An option of `ferry run`.
    pub fn option(mut self, option: &str) -> Self {
        self.options.push(option.into());
        self
    }

    pub fn mca(mut self, name: &str, value: impl Display) -> Self {
        self.arguments.extend(["--mca".into(), name.into(), value.to_string()]);
        self
    }

    /// Sets `accelerator_ferry_<name>`.
    pub fn param(self, name: &str, value: impl Display) -> Self {
        self.mca(&format!("accelerator_ferry_{name}"), value)
    }

    pub fn env(mut self, name: &str, value: impl Display) -> Self {
        self.environment.push((name.into(), value.to_string()));
        self
    }

    pub fn rank_env(mut self, rank: usize, name: &str, value: impl Display) -> Self {
        self.ranks[rank].push(format!("{name}={value}"));
        self
    }

    /// Runs the whole job under a command, such as `unshare`.
    pub fn under(mut self, words: &[&str]) -> Self {
        self.wrappers[0].extend(words.iter().map(|word| word.to_string()));
        self
    }

    /// Runs each rank under a command, such as `valgrind`.
    pub fn ranks_under(mut self, words: &[&str]) -> Self {
        self.wrappers[1].extend(words.iter().map(|word| word.to_string()));
        self
    }

    /// Sets `FERRY_EMULATOR_<name>`.
    pub fn emulator(self, name: &str, value: impl Display) -> Self {
        assert!(self.emulate, "start this test with emulator_only!()");
        self.env(&format!("FERRY_EMULATOR_{name}"), value)
    }

    /// No emulator is offered, and the program takes malloc's memory for the device's.
    pub fn without_gpu(mut self) -> Self {
        self.emulate = false;
        self.env("FERRY_TEST_RUNTIME", "host")
    }

    /// Runs the job, in which every case must pass.
    #[track_caller]
    pub fn run(self) -> Outcome {
        let outcome = self.try_run();
        outcome.stdout.lines().filter_map(|line| line.strip_prefix("skipped ")).for_each(announce_skip);
        let passed = outcome.stdout.lines().filter_map(|line| line.strip_prefix("ok "));
        assert!(outcome.status.success() && passed.eq(self.cases), "the job failed\n{outcome}");
        outcome
    }

    /// Runs a job that may fail, though not hang.
    #[track_caller]
    pub fn try_run(&self) -> Outcome {
        let mut command = Command::new("timeout");
        command.args(["--kill-after=5", TIME_LIMIT]).args(&self.wrappers[0]);
        command.args(self.has_two_hosts.then(|| build::repository().join("tests/two-hosts")));
        command.args((self.has_two_hosts && real_runtime().is_some()).then_some("--pretend"));
        command.arg(build::ferry()).arg("run");
        command.args(self.emulate.then_some("--emulate")).args(&self.options);
        command.args(["--oversubscribe", "--bind-to", "none"]).args(&self.arguments);
        let count = self.ranks.len();
        if self.has_two_hosts {
            command.arg("--host").arg(format!("first:{},second:{}", count / 2, count - count / 2));
        }
        for (rank, settings) in self.ranks.iter().enumerate().filter(|(_, settings)| !settings.is_empty()) {
            command.env(format!("FERRY_TEST_RANK_{rank}"), settings.join(" "));
        }
        command.args(["-n", &count.to_string(), "sh", "-c", WITH_OWN_SETTINGS, "sh"]).args(&self.wrappers[1]);
        command.args(build::launch(self.program)).args(&self.cases);
        hide_build_folder(&mut command);
        command.envs(self.environment.iter().cloned()).stdin(Stdio::null());
        let outcome = Outcome::of(&mut command, self.ranks.len());
        assert!(!matches!(outcome.status.code(), Some(124) | None), "the job hung\n{outcome}");
        outcome
    }
}

/// cargo puts the build folder on the loader's path, where a job would find the emulator without asking for it.
fn hide_build_folder(command: &mut Command) {
    if let (Some(path), None) = (env::var_os("LD_LIBRARY_PATH"), real_runtime()) {
        let kept = env::split_paths(&path).filter(|folder| !folder.starts_with(build::profile_folder()));
        command.env("LD_LIBRARY_PATH", env::join_paths(kept).unwrap());
    }
}
