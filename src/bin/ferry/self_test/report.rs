//! The verdict on each check, and the report.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{env, fs};

use serde::Serialize;

use super::checks::{Check, Sign};
use super::machine::Machine;
use super::rank::FAILURE_PREFIX;
use crate::bench::job::Outcome;
use crate::open_mpi::OpenMpi;

/// The starts of the names of variables that change what ferry, Open MPI or a runtime does.
const RELEVANT_VARIABLES: [&str; 10] = [
    "HSA_",
    "HIP_",
    "ROCR_",
    "ROC_",
    "AMD_DIRECT_DISPATCH",
    "GPU_MAX_HW_QUEUES",
    "CUDA_VISIBLE_DEVICES",
    "CUDA_MPS_",
    "OMPI_MCA_",
    "FERRY_EMULATOR_",
];
const MOST_LINES: usize = 12;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Skipped,
    /// The data is right, but took another path.
    Detour,
    Failed,
}

#[derive(Serialize)]
pub struct Finding {
    name: &'static str,
    settings: &'static str,
    status: Status,
    detail: String,
    seconds: f64,
    /// Summed over the ranks.
    counters: BTreeMap<String, u64>,
    /// What the job printed. If all was well, only its figures.
    output: Vec<String>,
}

impl Sign {
    /// What is amiss, if anything.
    fn objection(self, counters: &BTreeMap<String, u64>) -> Option<String> {
        let (key, wanted) = match self {
            Sign::Some(key) => (key, 1..=u64::MAX),
            Sign::None(key) => (key, 0..=0),
            Sign::AtMost(key, most) => (key, 0..=most),
        };
        match counters.get(key) {
            Some(count) => (!wanted.contains(count)).then(|| format!("{key}={count}")),
            None => Some(format!("no {key}")),
        }
    }
}

impl Finding {
    pub fn skipped(check: &'static Check, reason: &str) -> Finding {
        let (counters, output) = Default::default();
        let Check { name, settings, .. } = *check;
        Finding { name, settings, status: Status::Skipped, detail: reason.into(), seconds: 0.0, counters, output }
    }

    pub fn of(check: &'static Check, machine: &Machine, ranks: usize, outcome: Outcome, time: Duration) -> Finding {
        let mut counters = BTreeMap::new();
        let pairs =
            outcome.stats.iter().flat_map(|line| line.split_whitespace().filter_map(|pair| pair.split_once('=')));
        for (key, count) in pairs.filter(|(key, _)| *key != "rank") {
            *counters.entry(key.to_owned()).or_default() += count.parse().unwrap_or(0);
        }
        let objections = Vec::from_iter(check.route.iter().filter_map(|sign| sign.objection(&counters)));
        let (status, detail) = if let Some(end) = outcome.bad_end {
            let complaint = outcome.said.iter().find_map(|line| line.get(line.find(FAILURE_PREFIX)?..));
            (Status::Failed, complaint.map_or(end, str::to_owned))
        } else if outcome.stats.len() != ranks {
            (Status::Failed, format!("{} of {ranks} ranks printed ferry's statistics", outcome.stats.len()))
        } else if check.spans_devices() && !machine.links(ranks) {
            (Status::Ok, "staged, as these devices have no peer access".into())
        } else if objections.is_empty() {
            (Status::Ok, check.about.into())
        } else {
            (Status::Detour, format!("right data by another path: {}", objections.join(", ")))
        };
        let mut output = outcome.said;
        output.retain(|line| status != Status::Ok || line.starts_with(super::pairs::PREFIX));
        let seconds = (time.as_secs_f64() * 10.0).round() / 10.0;
        Finding { name: check.name, settings: check.settings, status, detail, seconds, counters, output }
    }

    fn print(&self) {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Skipped => "skipped",
            Status::Detour => "DETOUR",
            Status::Failed => "FAILED",
        };
        println!("{status:<8} {:<23} {:>4.1} s  {}", self.name, self.seconds, self.detail);
        self.output
            .iter()
            .take(if self.status == Status::Ok { usize::MAX } else { MOST_LINES })
            .for_each(|line| println!("{:9}| {line}", ""));
    }
}

#[derive(Serialize)]
pub struct Report {
    pub passed: bool,
    emulated: bool,
    ferry: &'static str,
    open_mpi: String,
    linux: Option<String>,
    /// Only a separately installed driver has a version.
    amdgpu: Option<String>,
    #[serde(flatten)]
    machine: Machine,
    variables: BTreeMap<String, String>,
    checks: Vec<Finding>,
}

impl Report {
    pub fn new(mpi: &OpenMpi, checks: Vec<Finding>, machine: Machine, emulated: bool) -> Report {
        let read = |path| fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
        let variables =
            env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Report {
            passed: checks.iter().all(|check| matches!(check.status, Status::Ok | Status::Skipped)),
            emulated,
            ferry: env!("CARGO_PKG_VERSION"),
            open_mpi: mpi.version.to_string(),
            linux: read("/proc/sys/kernel/osrelease"),
            amdgpu: read("/sys/module/amdgpu/version"),
            machine,
            variables: variables
                .filter(|(name, _)| RELEVANT_VARIABLES.iter().any(|start| name.starts_with(start)))
                .collect(),
            checks,
        }
    }

    pub fn print(&self) {
        let place = if self.emulated { " (emulated)" } else { "" };
        let system = [("Linux", &self.linux), ("amdgpu", &self.amdgpu)];
        let system = system.iter().filter_map(|(name, version)| Some(format!(", {name} {}", version.as_ref()?)));
        println!(
            "ferry {}, Open MPI {}, {}{place}{}",
            self.ferry,
            self.open_mpi,
            self.machine.runtime,
            String::from_iter(system)
        );
        for (ordinal, device) in self.machine.devices.iter().enumerate() {
            let bar = if device.large_bar { ", large BAR" } else { "" };
            println!("device {ordinal}: {} at {}{bar}, peers {:?}", device.name, device.pci, device.peers);
        }
        self.variables.iter().for_each(|(name, value)| println!("{name}={value}"));
        println!();
        self.checks.iter().for_each(Finding::print);
        let count = |status| self.checks.iter().filter(|check| check.status == status).count();
        let [ok, skipped, detours, failed] = [Status::Ok, Status::Skipped, Status::Detour, Status::Failed].map(count);
        println!("\n{ok} ok, {skipped} skipped, {detours} by a detour, {failed} failed");
    }
}
