//! The `ferry` command and the scripts, as users type them.

#[allow(dead_code, reason = "shared with the job tests")]
#[path = "jobs/harness/build.rs"]
mod build;

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

const HIDE_GPUS: &str = "CUDA_VISIBLE_DEVICES=-1 ROCR_VISIBLE_DEVICES=-1";

/// A user with an empty home folder, whose name has a space and a quote in it.
struct User(TempDir);

impl User {
    fn new() -> Self {
        Self(TempDir::with_prefix("o'hara's home ").unwrap())
    }

    fn write(&self, name: &str, contents: &str) -> PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    /// A line typed in the home folder. `$FERRY` is the command, and `$SCRIPTS` the repository's scripts.
    fn shell(&self, line: &str) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--foreground", "120", "bash", "-c", line]).current_dir(self.0.path()).stdin(Stdio::null());
        command.env("FERRY", build::ferry()).env("SCRIPTS", build::repository().join("scripts"));
        command.env("HOME", self.0.path()).env_remove("XDG_CACHE_HOME").env_remove("LD_LIBRARY_PATH");
        command.envs([
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("OMPI_MCA_btl_tcp_if_include", "lo"),
            ("OMPI_MCA_mpi_yield_when_idle", "1"),
        ]);
        command
    }

    /// The exit status, the output and the error output.
    fn types(&self, line: &str) -> (i32, String, String) {
        let output = self.shell(line).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        (output.status.code().unwrap(), stdout, stderr)
    }

    /// The output of a line that must succeed without a complaint.
    #[track_caller]
    fn gets(&self, line: &str) -> String {
        let (status, stdout, stderr) = self.types(line);
        assert_eq!((status, stderr.as_str()), (0, ""), "{line}\n{stdout}");
        stdout
    }

    #[track_caller]
    fn is_refused(&self, line: &str, words: &[&str]) {
        let (status, _, stderr) = self.types(line);
        assert!(matches!(status, 1 | 2), "{line} gave {status}\n{stderr}");
        assert!(words.iter().all(|word| stderr.contains(word)), "{line} did not say {words:?}\n{stderr}");
    }

    /// The value of a parameter, as Open MPI sees it in a rank.
    #[track_caller]
    fn parameter(&self, launcher: &str, name: &str) -> String {
        let listing = self.gets(&format!("{launcher} -n 1 ompi_info --all --parsable"));
        let rest = listing.split_once(&format!(":param:{name}:value:")).unwrap().1;
        rest.lines().next().unwrap().trim_matches('"').to_owned()
    }
}

fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// The `field` of each element.
fn each<'a>(list: &'a Value, field: &str) -> Vec<&'a Value> {
    list.as_array().unwrap().iter().map(|element| &element[field]).collect()
}

#[test]
fn run_passes_arguments_and_the_exit_status() {
    let typed = r#"$FERRY run -n 1 sh -c 'printf "[%s]" "$@"; exit 7' sh 'a b' --help -- --emulate"#;
    let (status, stdout, _) = User::new().types(typed);
    assert_eq!((status, stdout.as_str()), (7, "[a b][--help][--][--emulate]"));
}

#[test]
fn ferrys_options_work_anywhere_before_the_program() {
    let user = User::new();
    user.write("app", "#!/bin/sh\necho $OMPI_MCA_accelerator_ferry_backend $@");
    for line in
        ["-n 1 --emulate app", "-n 1 --map-by node -x A=1 --emulate --bind-gpu ./app", "--mca x sh --emulate -n 1 app"]
    {
        assert_eq!(user.gets(&format!("$FERRY run {line} --emulate")), "hip --emulate\n", "{line}");
    }
    assert_eq!(user.gets("$FERRY run -n 1 app --emulate"), "--emulate\n");
}

#[test]
fn a_mistyped_name_gets_the_nearest() {
    let user = User::new();
    user.write(".openmpi/mca-params.conf", "accelerator_ferry_lingerus = 5\n");
    let (_, _, said) = user.types("$FERRY run -n 2 --oversubscribe --mca accelerator_ferry_stat 1 ompi_info");
    for meant in ["stats", "linger_us"] {
        assert_eq!(said.matches(&format!("The nearest is accelerator_ferry_{meant}.")).count(), 1, "{said}");
    }
}

#[test]
fn builds_and_applications_learn_of_the_gpu_at_hand() {
    let (user, cache) = (User::new(), TempDir::new().unwrap());
    let asks = "MPIX_CUDA_AWARE_SUPPORT, MPIX_ROCM_AWARE_SUPPORT, MPIX_Query_cuda_support(), MPIX_Query_rocm_support()";
    user.write("ask.c", &format!("#include <mpi.h>\n#include <mpi-ext.h>\nint printf(const char *, ...);\nint main(void) {{ printf(\"%d%d%d%d\", {asks}); }}"));
    let under = |gpu: &str, line: &str| {
        let settings = format!(
            "export OMPI_CC=cc XDG_CACHE_HOME={} OMPI_MCA_accelerator_ferry_backend={gpu}",
            cache.path().display()
        );
        user.gets(&format!(r#"{settings}; eval "$($FERRY env)"; eval "$($FERRY env)"; {line}"#))
    };
    // The stock answer for the other GPU depends on the build.
    for (gpu, vendor, places) in [("hip", "rocm", [1, 3]), ("CUDA", "cuda", [0, 2])] {
        let answers = under(gpu, "mpicc -Wall -Werror ask.c -o ask && ./ask").into_bytes();
        assert!(
            places.iter().all(|place| answers[*place] == b'1') && answers[5 - places[1]] == b'0',
            "{gpu}: {answers:?}"
        );
        let told = format!("mpirun -n 1 printenv GMX_FORCE_GPU_AWARE_MPI JULIA_MPI_HAS_{}", vendor.to_uppercase());
        assert_eq!(under(gpu, &told), "1\ntrue\n");
    }
    assert_eq!(user.gets("JULIA_MPI_HAS_ROCM=false $FERRY run --emulate -n 1 printenv JULIA_MPI_HAS_ROCM"), "false\n");
    assert!(!user.gets("OMPI_MCA_accelerator_ferry_backend=opencl $FERRY env").contains("GMX"));
}

#[test]
fn run_becomes_mpirun_so_that_signals_reach_it() {
    let user = User::new();
    user.write("rank", "#!/bin/sh\ntrap 'echo signalled; exit' USR1\necho ready\nwhile :; do sleep 0.1; done");
    let mut job = user
        .shell("echo $$; exec $FERRY run -n 1 ./rank")
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(job.stdout.take().unwrap()).lines().map(Result::unwrap);
    let process = lines.next().unwrap();
    assert_eq!(lines.next().unwrap(), "ready");
    user.gets(&format!("kill -USR1 {process}"));
    assert!(lines.any(|line| line == "signalled"));
    job.wait().unwrap();
}

#[test]
fn ferry_joins_the_stock_components_quietly() {
    let user = User::new();
    let list = "ompi_info --parsable | grep -o '^mca:[a-z_]*:[a-z_0-9]*:version' | sort -u";
    let stock = user.gets(list);
    for loaded in [format!("$FERRY run -n 1 {list}"), format!(r#"eval "$($FERRY env)"; mpirun -n 1 {list}"#)] {
        let loaded = user.gets(&loaded);
        assert!(loaded.contains("mca:accelerator:ferry:"), "{loaded}");
        assert!(loaded.lines().filter(|line| !line.contains(":ferry:")).eq(stock.lines()), "{loaded}");
    }
}

#[test]
fn the_users_settings_win() {
    let user = User::new();
    user.write("tuning", "--mca pml tuned\n");
    assert_eq!(user.parameter("$FERRY run", "pml"), "");
    assert_eq!(user.parameter("$FERRY run --mca pml typed", "pml"), "typed");
    assert_eq!(user.parameter("OMPI_MCA_pml=exported $FERRY run", "pml"), "exported");
    assert_eq!(user.parameter("$FERRY run --tune tuning", "pml"), "tuned");
    user.write(".openmpi/mca-params.conf", "# pml = comment\n  btl = self,tcp\n");
    assert_eq!(user.parameter("$FERRY run", "btl"), "self,tcp");
    assert!(!user.gets("$FERRY env").contains("OMPI_MCA_pml="));
    assert_eq!(user.parameter("OMPI_MCA_pml=ucx $FERRY run", "btl"), "tcp,self,sm");
}

#[test]
fn smcudas_caches_are_left_out_only_with_smcuda() {
    let user = User::new();
    for options in ["", "--mca btl self,sm", "--mca btl ^smcuda,ofi"] {
        assert_eq!(user.parameter(&format!("$FERRY run {options}"), "rcache"), "^gpusm,rgpusm");
    }
    assert_eq!(user.parameter("$FERRY run --mca btl self,smcuda", "rcache"), "");
    assert_eq!(user.parameter("OMPI_MCA_btl=^ofi $FERRY run", "rcache"), "");
    assert_eq!(user.parameter("OMPI_MCA_rcache=grdma $FERRY run", "rcache"), "grdma");
    assert!(!user.gets("$FERRY env").contains("rcache"));
}

#[test]
fn the_users_component_path_is_kept_behind_ferrys() {
    let user = User::new();
    for launcher in
        ["$FERRY run --mca mca_base_component_path /mine", "OMPI_MCA_mca_base_component_path=/mine $FERRY run"]
    {
        let path = user.parameter(launcher, "mca_base_component_path");
        let (first, rest) = path.split_once(':').unwrap();
        assert!(PathBuf::from(first).join("mca_accelerator_ferry.so").is_file());
        assert_eq!(rest, "/mine");
    }
}

#[test]
fn env_is_the_same_when_repeated_or_raced() {
    let user = User::new();
    user.gets("for copy in 1 2 3 4 5 6 7 8; do $FERRY env --emulate >exports.$copy & done; wait");
    let again = user.gets("source exports.1; $FERRY env --emulate");
    assert!(again.contains("export OMPI_MCA_accelerator_ferry_backend=hip\n"));
    assert_eq!(user.gets("cat exports.*"), again.repeat(8));
    user.gets(r#"source exports.1; test -f "${LD_LIBRARY_PATH##*:}/libamdhip64.so.6""#);
}

#[test]
fn another_mpi_gets_one_message() {
    let user = User::new();
    user.is_refused("PATH=/nowhere $FERRY run -n 1 true", &["no mpirun on PATH", "Open MPI 5"]);
    for (banner, found) in [
        ("mpirun (Open MPI) 4.1.6", "is Open MPI 4.1.6"),
        ("HYDRA build details:\n    Version:     4.2.0", "is MPICH 4.2.0"),
        ("Some MPI 9", "Some MPI 9"),
    ] {
        user.write("bin/mpirun", &format!("#!/bin/sh\necho '{banner}'"));
        for subcommand in ["run -n 1 true", "env", "bench --emulate"] {
            user.is_refused(&format!(r#"PATH="$HOME/bin" $FERRY {subcommand}"#), &[found, "needs Open MPI 5"]);
        }
        let (status, report, _) = user.types(r#"PATH="$HOME/bin" $FERRY doctor"#);
        assert!(status == 1 && report.contains(found), "{report}");
    }
}

#[test]
fn a_broken_installation_is_named() {
    let user = User::new();
    user.is_refused(r#"touch file; XDG_CACHE_HOME="$HOME/file" $FERRY env"#, &["cannot write", "XDG_CACHE_HOME"]);
    user.is_refused(r#"XDG_CACHE_HOME="$HOME/a:b" $FERRY env"#, &["':'", "XDG_CACHE_HOME"]);
}

#[test]
fn doctor_tries_the_peer_to_peer_path() {
    let user = User::new();
    let examine = |settings: &str| {
        let report = json(&user.types(&format!("{settings} $FERRY doctor --json")).1);
        let trial = report["findings"].as_array().unwrap().iter().find(|finding| finding["subject"] == "peer to peer");
        (report["gpu_ready"] == true, trial.unwrap()["status"].as_str().unwrap().to_owned())
    };
    let emulated = r#"eval "$($FERRY env --emulate)";"#;
    assert_eq!(examine(HIDE_GPUS), (false, "ok".into()));
    assert_eq!(examine(emulated), (true, "ok".into()));
    assert_eq!(examine(&format!("{emulated} OMPI_MCA_accelerator_ferry_ipc=0")), (true, "warning".into()));
    assert_eq!(examine(&format!("{emulated} OMPI_MCA_pml=absent")), (false, "error".into()));
}

#[test]
fn doctor_names_what_carries_messages_between_nodes() {
    let user = User::new();
    let carrier = |settings: &str| {
        let report = json(&user.types(&format!("{HIDE_GPUS} {settings} $FERRY doctor --json")).1);
        let found = report["findings"].as_array().unwrap().iter().find(|finding| finding["subject"] == "between nodes");
        found.unwrap()["detail"].as_str().unwrap().to_owned()
    };
    assert!(carrier("OMPI_MCA_pml=ob1").starts_with("pml/ob1 with btl/"));
    if user.gets("ompi_info --parsable").contains("mca:pml:ucx:") {
        let ucx = "OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any UCX_TLS=self,sm";
        assert_eq!(carrier(ucx), "pml/ucx; hip buffers are staged through the host");
    }
}

#[test]
fn bench_measures_each_contender_on_its_own_path() {
    let typed = "$FERRY bench --emulate --json -b Latency,bandwidth,halo,allreduce -s '3, 64 KiB' -n 3 -r 1 --milliseconds 2 --variant ipc=0";
    let tables = &json(&User::new().gets(typed))["tables"];
    assert_eq!(each(tables, "benchmark"), ["latency", "bandwidth", "halo", "allreduce"]);
    assert_eq!(each(tables, "ranks"), [2, 2, 3, 3]);
    assert_eq!(each(&tables[0]["columns"], "name"), ["ferry", "ipc=0", "driver"]);
    for columns in each(tables, "columns") {
        for medians in each(columns, "medians") {
            assert!(medians["3"].as_f64() > Some(0.0) && medians["65536"].as_f64() > Some(0.0), "{medians}");
        }
        let all_staged = |column: usize| columns[column]["stats"][0].as_str().unwrap().contains(" ipc_bytes=0 ");
        assert!(!all_staged(0) && all_staged(1), "{columns}");
    }
}

#[test]
fn bench_sends_datatypes_by_ferrys_kernel_and_by_hand_without_it() {
    let typed = "$FERRY bench --emulate --json -b face-x,face-y-by-hand,scattered -s 8K -r 1 --milliseconds 2 --contenders ferry";
    let tables = &json(&User::new().gets(typed))["tables"];
    let has_no_layout = |columns: &_| each(columns, "stats")[0][0].as_str().unwrap().contains(" layouts=0 ");
    assert_eq!(each(tables, "columns").into_iter().map(has_no_layout).collect::<Vec<_>>(), [false, true, false]);
}

#[test]
fn bench_runs_each_form_of_a_step() {
    let typed =
        "$FERRY bench --emulate --json -b jacobi,step-sendrecv,step-allreduce -s 100 -n 3 -r 1 --milliseconds 2";
    let tables = &json(&User::new().gets(typed))["tables"];
    assert_eq!(each(&tables[0]["columns"], "name"), ["ferry", "ferry by-hand", "ferry ordered", "ferry graph"]);
    for column in each(tables, "columns").into_iter().flat_map(|columns| columns.as_array().unwrap()) {
        let (name, stats) = (column["name"].as_str().unwrap(), column["stats"][0].as_str().unwrap());
        assert_eq!(stats.contains(" ordered=0 "), name == "ferry" || name == "ferry by-hand", "{column}");
        assert_eq!(stats.contains(" ipc_bytes=0 "), name == "ferry by-hand", "{column}");
        assert!(stats.contains(" stream_waits=0") && column["medians"]["100"].as_f64() > Some(0.0), "{column}");
    }
}

#[test]
fn bench_takes_each_allocator() {
    let typed = "$FERRY bench --emulate --json -b exchange --memory device,Pool,vmm,vmm-fd,managed -s 21M -r 1 --milliseconds 2";
    let tables = &json(&User::new().gets(typed))["tables"];
    assert_eq!(each(tables, "memory"), ["device", "pool", "vmm", "vmm-fd", "managed"]);
    let is_mapped = |columns: &_| each(columns, "stats")[0][0].as_str().unwrap().contains(" bounced_bytes=0 ");
    assert_eq!(
        each(tables, "columns").into_iter().map(is_mapped).collect::<Vec<_>>(),
        [true, false, false, false, false]
    );
}

#[test]
fn many_lone_commands_unpack_one_whole_library() {
    let user = User::new();
    let settings = user.gets("cp $FERRY alone; for _ in {1..8}; do ./alone env | grep component_path & done; wait");
    assert_eq!(settings.lines().collect::<Vec<_>>(), [settings.lines().next().unwrap(); 8]);
    let is_whole = r#"cmp .cache/ferry/components-*/mca_accelerator_ferry.so "${FERRY%/*}/libferry.so""#;
    assert_eq!(user.gets(&format!("{is_whole} && ls -A .cache/ferry/library-*")), "libferry.so\n");
    user.gets(&format!("truncate -s 100 .cache/ferry/library-*/libferry.so; ./alone env && {is_whole}"));
}

#[test]
fn bench_notices_one_missing_byte() {
    let user = User::new();
    let short_sends = "#include <mpi.h>
        int MPI_Send(const void *b, int n, MPI_Datatype d, int to, int tag, MPI_Comm c) {
            return PMPI_Send(b, n - 1, d, to, tag, c);
        }
        int MPI_Isend(const void *b, int n, MPI_Datatype d, int to, int tag, MPI_Comm c, MPI_Request *r) {
            return PMPI_Isend(b, n - 1, d, to, tag, c, r);
        }
        int MPI_Sendrecv(const void *b, int n, MPI_Datatype d, int to, int tag, void *r, int m, MPI_Datatype e, int from,
                         int other, MPI_Comm c, MPI_Status *s) {
            return PMPI_Sendrecv(b, n - 1, d, to, tag, r, m, e, from, other, c, s);
        }
        int MPI_Allreduce(const void *in, void *out, int n, MPI_Datatype d, MPI_Op op, MPI_Comm c) {
            return PMPI_Allreduce(in, out, n - (op == MPI_SUM), d, op, c);
        }";
    user.write("short.c", short_sends);
    user.gets("OMPI_CC=cc mpicc -shared -fPIC short.c -o short.so");
    for benchmark in [
        "latency",
        "bandwidth",
        "halo",
        "allreduce",
        "face-x",
        "scattered",
        "exchange",
        "step-sendrecv",
        "step-allreduce",
        "jacobi",
    ] {
        let job =
            format!("$FERRY run --emulate --oversubscribe -n 2 $FERRY bench-rank {benchmark} hip 1000 1 ./short.so");
        user.is_refused(&job, &["at 1000 bytes", "wrong data"]);
    }
}

#[test]
fn bench_refuses_what_it_cannot_do() {
    let user = User::new();
    user.is_refused(&format!("{HIDE_GPUS} $FERRY bench"), &["no GPU", "--emulate"]);
    user.is_refused("$FERRY bench --emulate --sizes 4K:1K", &["ends before it starts"]);
    user.is_refused("$FERRY bench --emulate --contenders UCX", &["no contender \"ucx\"", "ferry, driver"]);
    user.is_refused("$FERRY bench --emulate --variant icp=0", &["\"icp\" is no MCA parameter"]);
}

#[test]
fn osu_compares_medians_and_outlasts_a_peer_that_hangs() {
    let user = User::new();
    // Stands in for OSU. The peer reports 12, 6 and 9 in its three runs, and hangs at the last size.
    let program = r#"#!/bin/sh
        [ "$OMPI_COMM_WORLD_RANK" = 0 ] || exit 0
        echo "$OMPI_MCA_accelerator $*" >>jobs
        [ "$OMPI_MCA_accelerator" = ferry ] && exec printf '8  3.00\n16  4.00\n32  5.00\n'
        echo "8  $(echo 12 6 9 | cut -d ' ' -f "$(grep -c null jobs)").00"
        [ "$2" = 8:8 ] || sleep 60"#;
    user.write("osu/mpi/osu_latency", program);
    let typed = "$SCRIPTS/osu osu --ferry $FERRY -d host -b latency -s 8,32 -t 4 --contenders ferry,sm --json out.json";
    let (status, table, errors) = user.types(typed);
    assert_eq!(status, 0, "{table}{errors}");
    let rows: Vec<Vec<_>> = table.lines().skip(3).map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows[..2], [vec!["8", "3.00", "9.00", "3.00x"], vec!["32", "5.00"]]);
    assert!(table.contains("# sm: timed out after 4 s from 32 bytes"), "{table}");
    let jobs = user.gets("cut -d ' ' -f 1,3 jobs | xargs");
    assert_eq!(jobs, "ferry 8:32 null 8:32 ferry 8:32 null 8:8 ferry 8:32 null 8:8\n");
    assert_eq!(json(&user.gets("cat out.json"))["tables"][0]["columns"][1]["medians"]["8"], 9.0);

    user.write("osu/mpi/osu_latency", "#!/bin/sh\necho '8  3.00  Fail'");
    let (status, table, _) =
        user.types("$SCRIPTS/osu osu --ferry $FERRY -d host -b latency -s 8 -c --contenders ferry");
    assert!(status == 1 && table.contains("WRONG DATA at 8 bytes") && !table.contains("3.00"), "{table}");
    user.is_refused("$SCRIPTS/osu osu -b bw", &["no program osu_bw"]);
}
