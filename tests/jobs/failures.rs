//! Every runtime call fails in turn, from tests/mpi/failures.c.
//!
//! Wrong data, a crash, a hang, or an error that does not name the function fails it. A function is spared once its failure has ended
//! FERRY_TEST_ENDINGS jobs: 2, or 1000 for the full sweep. Calls count as different if their stacks differ within FERRY_TEST_DEPTH frames.

use crate::harness::{Job, Outcome};
use std::collections::BTreeMap;
use std::{env, fs};

/// No job may end for want of these.
const DISPENSABLE: [&str; 5] =
    ["hipIpcGetMemHandle", "hipIpcOpenMemHandle", "hipHostRegister", "hipMalloc", "hipModuleLoadData"];
/// These are asked in one place each, so one sweep shows all that their failure does.
const QUESTIONS: &str = "hipRuntimeGetVersion hipDeviceGetName hipDeviceGetPCIBusId hipDeviceGetAttribute";

#[derive(Debug, Default)]
struct Tally {
    failures: usize,
    ended_jobs: usize,
}

/// The cause is named, and neither the data nor the process came to harm before that.
fn has_ended_well(outcome: &Outcome, function: &str) -> bool {
    let harms = ["FAIL ", "Segmentation fault", "panicked", "ferry-emulator:"];
    outcome.messages().iter().any(|message| message.contains(function))
        && !harms.iter().any(|harm| outcome.stderr.contains(harm))
}

/// Runs jobs until one finds no new site to fail. To save time, a function is spared once it has ended a few.
#[track_caller]
fn sweep(job: Job, spared: &str) {
    let most_endings = env::var("FERRY_TEST_ENDINGS").map_or(2, |text| text.parse().unwrap());
    let sites = tempfile::NamedTempFile::new().unwrap();
    let job = job.env("FERRY_TEST_SITES", sites.path().display());
    let (mut tallies, mut complaints) = (BTreeMap::<String, Tally>::new(), Vec::new());
    loop {
        let exhausted = tallies.iter().filter(|(_, tally)| tally.ended_jobs >= most_endings);
        let spared = exhausted.fold(format!(" {spared} "), |list, (function, _)| list + function + " ");
        let outcome = job.clone().env("FERRY_TEST_SPARED", spared).try_run();
        let listed = fs::read_to_string(sites.path()).unwrap();
        let mut last = None;
        for line in listed.lines().skip(tallies.values().map(|tally| tally.failures).sum()) {
            let function = last.insert(line.rsplit(' ').next().unwrap());
            tallies.entry(function.to_string()).or_default().failures += 1;
        }
        match (last, outcome.status.success()) {
            (None, true) => break,
            (None, false) => panic!("the job failed though no call did\n{outcome}"),
            (Some(_), true) => {}
            (Some(function), false) => {
                tallies.entry(function.into()).or_default().ended_jobs += 1;
                if !has_ended_well(&outcome, function) || DISPENSABLE.contains(&function) {
                    complaints.push(format!("after {}\n{outcome}", listed.lines().next_back().unwrap()));
                }
            }
        }
    }
    tallies.iter().for_each(|(function, tally)| println!("{function}: {tally:?}"));
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
    assert!(DISPENSABLE.iter().all(|function| tallies.contains_key(*function)), "some calls were never made");
}

#[test]
fn in_a_transfer() {
    emulator_only!();
    sweep(Job::new("failures", &["transfers"]), "");
}

#[test]
fn in_a_transfer_as_on_a_shared_gpu() {
    emulator_only!();
    sweep(Job::new("failures", &["transfers"]).param("resident", 1).param("hand_over", 1), QUESTIONS);
}

#[test]
fn in_a_reduction() {
    emulator_only!();
    sweep(Job::new("failures", &["reductions"]), QUESTIONS);
}

#[test]
fn in_a_window() {
    emulator_only!();
    sweep(Job::new("failures", &["windows"]), QUESTIONS);
}
