//! Runs the C scenarios of cases/ against the built library, each in a process of its own.

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Output};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{env, fs};

/// Holds the library under ROCm's name, and the scenarios.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("emulator");
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    let library = env::current_exe().unwrap().with_file_name("libamdhip64.so");
    std::os::unix::fs::symlink(&library, folder.join("libamdhip64.so.6")).unwrap();
    let sources = fs::read_dir("tests/cases").unwrap().map(|entry| entry.unwrap().path());
    let sources = sources.filter(|path| path.extension().is_some_and(|extension| extension == "c"));
    succeed(compiler(&folder.join("cases")).args(sources).arg(library).args(["-Iinclude", "-pthread"]));
    folder
});

fn compiler(output: &Path) -> Command {
    let mut command = Command::new("cc");
    command.args(["-std=gnu11", "-O1", "-Wall", "-Wextra", "-Werror", "-o"]).arg(output);
    command
}

fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, text(&output.stderr));
    output
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// `settings` are `NAME=value`; the emulator's own names go without their prefix.
fn case(name: &str, settings: &[&str]) -> Command {
    static JOBS: AtomicU32 = AtomicU32::new(0);
    let mut command = Command::new(FOLDER.join("cases"));
    command.arg(name).current_dir(&*FOLDER).env_clear();
    command.env("PMIX_NAMESPACE", format!("{}-{}@1", process::id(), JOBS.fetch_add(1, Relaxed)));
    for (name, value) in settings.iter().map(|setting| setting.split_once('=').unwrap()) {
        let foreign = name.ends_with("_VISIBLE_DEVICES") || name.ends_with("_RANK");
        command.env(if foreign { name.to_owned() } else { format!("FERRY_EMULATOR_{name}") }, value);
    }
    command
}

fn printed(name: &str, settings: &[&str]) -> String {
    text(&succeed(&mut case(name, settings)).stdout)
}

fn assert_dies(name: &str, settings: &[&str], signal: i32, message: &str) {
    let output = case(name, settings).output().unwrap();
    assert_eq!(output.status.signal(), Some(signal), "{name}: {output:?}");
    assert!(text(&output.stderr).contains(message), "{name}: {output:?}");
}

macro_rules! passes {
    ($($name:ident),* $(,)?) => {$(
        #[test]
        fn $name() {
            succeed(&mut case(stringify!($name), &[]));
        }
    )*};
}

passes!(
    addresses_return_and_ids_do_not,
    huge_buffers_are_lazy_and_counted,
    copies_check_their_ranges,
    shared_segments_can_be_registered,
    reset_ends_everything_on_one_device,
    threads_do_not_disturb_each_other,
    properties_have_two_layouts,
    nothing_happens_at_enqueue_time,
    only_some_copies_block,
    the_null_stream_orders_only_blocking_streams,
    events_order_streams,
    free_waits_even_for_a_destroyed_stream,
    a_mapping_keeps_freed_memory,
    a_killed_process_gives_its_memory_back,
    events_cross_processes,
    processes_that_start_together_meet,
    barriers_and_shared_memory_work,
    kernels_reach_every_kind_of_memory,
    resident_blocks_take_turns_and_follow_a_reused_address,
    bad_launches_are_refused,
    captured_work_runs_only_when_replayed,
    some_calls_invalidate_a_capture,
    loading_a_module_waits_for_the_device,
    a_copy_crosses_chunks_that_are_mapped_and_open,
    hsa_answers_without_starting_hip,
);

#[test]
fn the_cpu_reaches_only_live_plain_memory_and_only_through_a_large_bar() {
    assert_dies("cpu_reads_device_memory", &[], libc::SIGSEGV, "");
    succeed(&mut case("cpu_reads_device_memory", &["LARGE_BAR= Yes"]));
    assert_dies("cpu_reads_freed_memory", &["LARGE_BAR=1"], libc::SIGSEGV, "");
    assert_dies("cpu_reads_pool_memory", &["LARGE_BAR=1"], libc::SIGSEGV, "");
}

#[test]
fn illegal_device_work_is_a_loud_fault() {
    for (name, message) in [
        ("kernel_overruns", "past the end of the 100 bytes"),
        ("kernel_touches_pageable_memory", "neither device nor pinned"),
        ("kernel_uses_a_host_address", "ask hipHostGetDevicePointer"),
        ("kernel_is_misaligned", "not aligned to 4"),
        ("kernel_lacks_peer_access", "without peer access"),
        ("kernel_diverges", "different barriers"),
        ("mapped_memory_is_exported", "is VMM memory"),
        ("copy_after_free_async", "was freed"),
    ] {
        assert_dies(name, &[], libc::SIGABRT, message);
    }
}

#[test]
fn each_rocm_has_its_conventions() {
    for version in ["ROCM=5", "ROCM=6", "ROCM=7"] {
        for name in ["pointer_queries", "last_error", "ipc_rules"] {
            succeed(&mut case(name, &[version]));
        }
    }
}

#[test]
fn an_import_needs_the_same_job_a_visible_owner_and_a_link() {
    assert_eq!(printed("open_on_a_peer", &[]), "0 1");
    assert_eq!(printed("open_without_a_link", &[]), "17 1");
    assert_eq!(printed("open_hidden_memory", &[]), "17");
    assert_eq!(printed("open_in_another_job", &[]), "17 0");
}

#[test]
fn devices_can_be_linked_hidden_and_reordered() {
    let list = |settings: &[&str]| printed("list_devices", settings);
    assert_eq!(list(&[]), "0000:10:00.0 01\n0000:18:00.0 10\n");
    assert_eq!(list(&["DEVICES=0"]), "");
    assert_eq!(list(&["HIP_VISIBLE_DEVICES=1,7,0"]), "0000:18:00.0 0\n");
    let masked = ["DEVICES=3", "PEERS=111, 110, 001", "ROCR_VISIBLE_DEVICES=1,2,0", "HIP_VISIBLE_DEVICES=1, 2"];
    assert_eq!(list(&masked), "0000:20:00.0 00\n0000:10:00.0 10\n");
}

#[test]
fn calls_fail_on_request() {
    let results = |settings: &[&str]| printed("allocate_four_times", settings);
    assert_eq!(results(&["FAIL=hipMalloc"]), "2222");
    assert_eq!(results(&["FAIL=hipMalloc:3"]), "0020");
    assert_eq!(results(&["FAIL=hipmalloc:3+, hipMalloc:1=1"]), "1022");
    assert_eq!(results(&["FAIL=hipMalloc@1", "OMPI_COMM_WORLD_RANK=0"]), "0000");
    assert_eq!(results(&["FAIL=hipMalloc@1", "OMPI_COMM_WORLD_RANK=1"]), "2222");
    assert_eq!(results(&["MEMORY=2 MiB"]), "0022");
}

#[test]
fn the_trace_names_calls_and_devices() {
    let trace = |setting| text(&succeed(&mut case("allocate_four_times", &[setting])).stderr);
    assert_eq!(trace("TRACE=calls").matches("ferry-emulator: rank=0 device=1 call=hipMalloc result=0\n").count(), 4);
    assert_eq!(
        trace("TRACE=counts"),
        "ferry-emulator: rank=0 active_devices=1 hipDevicePrimaryCtxGetState=1 hipMalloc=4 hipSetDevice=1\n"
    );
}

#[test]
fn a_bad_setting_gets_one_message() {
    for setting in [
        "DEVICES=17",
        "ROCM=4",
        "LARGE_BAR=2",
        "MEMORY=lots",
        "PEERS=11,1",
        "FAIL=hipMaloc",
        "FAIL=hipFree:0",
        "TRACE=x",
    ] {
        let output = case("list_devices", &[setting]).output().unwrap();
        let (name, value) = setting.split_once('=').unwrap();
        let message = text(&output.stderr);
        assert!(message.contains(&format!("FERRY_EMULATOR_{name} is {value:?}; set it to")), "{message}");
        assert_eq!((output.status.code(), message.lines().count()), (Some(2), 1));
    }
}

#[test]
#[cfg_attr(not(symbol_versions), ignore = "this linker cannot define symbol versions beside rustc's")]
fn a_program_linked_against_versioned_symbols_runs_without_a_warning() {
    let path = |name| FOLDER.join(name);
    fs::write(path("rocm.c"), "int hipInit(int flags) { return flags + 1; }").unwrap();
    fs::write(path("rocm.map"), "hip_4.2 { global: hipInit; };").unwrap();
    fs::write(path("program.c"), "int hipInit(int); int main(void) { return hipInit(0); }").unwrap();
    let like_rocm = ["-shared", "-fPIC", "rocm.c", "-Wl,-soname,libamdhip64.so.6,--version-script=rocm.map"];
    succeed(compiler(&path("rocm.so")).current_dir(&*FOLDER).args(like_rocm));
    succeed(compiler(&path("program")).args([path("program.c"), path("rocm.so")]));
    let output = succeed(Command::new(path("program")).env_clear().env("LD_LIBRARY_PATH", &*FOLDER));
    assert_eq!(text(&output.stderr), "");
}
