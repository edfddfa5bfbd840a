//! `ferry doctor --self-test`: that it passes on a sound device, and tells each kind of fault on an unsound one.

use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::build;

/// The exit status, the output and the error output. `emulator` has settings without their prefix.
fn doctor(arguments: &[&str], emulator: &[(&str, &str)]) -> (i32, String, String) {
    let cache = TempDir::new().unwrap();
    let mut command = Command::new(build::ferry());
    command.arg("doctor").args(arguments).stdin(Stdio::null()).env("XDG_CACHE_HOME", cache.path());
    command.envs(emulator.iter().map(|(name, value)| (format!("FERRY_EMULATOR_{name}"), value)));
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), stdout, stderr)
}

/// Each check's status and detail, with a time limit that no load reaches.
#[track_caller]
fn verdicts(checks: Option<&str>, emulator: &[(&str, &str)], passes: bool) -> Vec<String> {
    let mut arguments = vec!["--self-test", "--emulate", "--json", "--timeout=120"];
    arguments.extend(checks.iter().flat_map(|checks| ["--checks", checks]));
    let (status, stdout, stderr) = doctor(&arguments, emulator);
    let report: Value = serde_json::from_str(&stdout).expect(&stderr);
    assert_eq!((status, &report["passed"]), (i32::from(!passes), &Value::from(passes)), "{stdout}");
    assert_eq!(report["emulated"], true);
    assert!(report["devices"][0]["name"].as_str().unwrap().contains("gfx90a"));
    let verdict = |check: &Value| format!("{}: {}", check["status"], check["detail"]).replace('"', "");
    report["checks"].as_array().unwrap().iter().map(verdict).collect()
}

#[track_caller]
fn assert_all(verdicts: &[String], count: usize, status: &str, words: &str) {
    let matching = verdicts.iter().filter(|verdict| verdict.starts_with(status) && verdict.contains(words));
    assert_eq!((verdicts.len(), matching.count()), (count, count), "{verdicts:#?}");
}

#[test]
fn every_check_passes_on_three_sound_devices() {
    emulator_only!();
    assert_all(&verdicts(None, &[("DEVICES", "3"), ("LARGE_BAR", "1")], true), 30, "ok", "");
}

#[test]
fn what_the_machine_lacks_is_no_failure() {
    emulator_only!();
    assert_all(&verdicts(Some("Peer-Messages, large-bar"), &[("DEVICES", "1")], true), 2, "skipped", "");
    assert_all(&verdicts(Some("peer-messages"), &[("PEERS", "none")], true), 1, "ok", "no peer access");
}

#[test]
fn work_that_the_driver_drops_shows_as_wrong_data() {
    emulator_only!();
    let copies = verdicts(Some("runtime-copies,managed-memory"), &[("FAIL", "hipMemcpyAsync=0")], false);
    assert_all(&copies, 2, "failed", "wrong data");
    let checks = "datatypes,reductions,collective-copies,one-sided";
    assert_all(&verdicts(Some(checks), &[("FAIL", "hipModuleLaunchKernel=0")], false), 4, "failed", "wrong data");
}

#[test]
fn a_fallback_shows_as_a_detour() {
    emulator_only!();
    let staged = verdicts(Some("messages"), &[("FAIL", "hipIpcOpenMemHandle")], false);
    assert_all(&staged, 1, "detour", "ipc_bytes=0");
}

#[test]
fn a_hang_is_ended_and_reported() {
    emulator_only!();
    let arguments = ["--self-test", "--emulate", "--checks=copy-kernel", "--timeout=5"];
    let (status, stdout, stderr) = doctor(&arguments, &[("FAIL", "hipStreamWriteValue64=0")]);
    let line = stdout.lines().find(|line| line.starts_with("FAILED   copy-kernel")).expect(&stdout);
    assert!(status == 1 && line.ends_with("timed out after 5 s"), "{stdout}{stderr}");
    assert!(stdout.contains("FERRY_EMULATOR_FAIL=") && stdout.ends_with("0 by a detour, 1 failed\n"), "{stdout}");
}

#[test]
fn mistakes_get_a_message() {
    emulator_only!();
    for (arguments, emulator, words) in [
        (&["--self-test", "--checks=mesages"][..], &[][..], "choose from messages, copy-kernel"),
        (&["--checks=messages"], &[], "--self-test"),
        (&["--self-test", "--emulate"], &[("DEVICES", "0")], "cannot list the devices"),
    ] {
        let (status, _, stderr) = doctor(arguments, emulator);
        assert!(status != 0 && stderr.contains(words), "{arguments:?}: {stderr}");
    }
}
