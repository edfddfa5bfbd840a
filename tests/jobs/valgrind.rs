//! Memcheck on each rank of real jobs.

use crate::harness::build::program;
use crate::harness::{Job, announce_skip};
use std::fs;
use std::process::Command;

/// Open MPI and the loader have reports of their own, so only those count whose stack passes through ferry's library.
fn reports_on_ferry(job: Job) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let log = format!("--log-file={}/%p", folder.path().display());
    let memcheck = ["valgrind", "--quiet", "--fair-sched=yes", "--num-callers=40", "--fullpath-after=", &log];
    job.ranks_under(&memcheck).run().each_has("ipc_bytes", 1..);
    let logs = fs::read_dir(&folder).unwrap().map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src/");
    // glibc's loader compares run paths a word at a time, whoever opens a library.
    let is_ferry_s = |report: &&str| report.contains(source) && !report.contains(": is_dst ");
    logs.collect::<String>().split("== \n").filter(is_ferry_s).map(String::from).collect()
}

macro_rules! needs_valgrind {
    () => {
        emulator_only!();
        if which::which("valgrind").is_err() {
            return announce_skip("needs valgrind");
        }
        // The loader of an unpacked Debian suite has no symbols.
        if Command::new("valgrind").arg(program("adversity")).output().is_ok_and(|trial| {
            String::from_utf8_lossy(&trial.stderr).contains("Fatal error at startup: a function redirection")
        }) {
            return announce_skip("valgrind needs the symbols of the loader");
        }
    };
}

#[test]
fn messages_reductions_and_windows_are_clean() {
    needs_valgrind!();
    let reports = reports_on_ferry(Job::new("adversity", &["traffic"]));
    assert!(reports.is_empty(), "{}", reports.join("\n"));
}

#[test]
fn a_read_of_freed_memory_would_be_seen() {
    needs_valgrind!();
    assert!(reports_on_ferry(Job::new("adversity", &["freed_buffer_is_reduced"])).concat().contains("Invalid read"));
}
