//! What the jobs run: built on first use, unless the environment names something already built.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs, process};

use parking_lot::Mutex;

pub const C_FLAGS: [&str; 6] = ["-std=gnu11", "-O2", "-g", "-Wall", "-Wextra", "-Werror"];

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// `target/debug` or `target/release`.
pub fn profile_folder() -> PathBuf {
    env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
}

/// A path for something that a test makes.
pub fn scratch(name: &str) -> PathBuf {
    let folder = profile_folder().join("jobs");
    fs::create_dir_all(&folder).unwrap();
    folder.join(name)
}

/// Runs a tool that must succeed, and returns its standard output.
#[track_caller]
pub fn run_tool(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?} failed:\n{stdout}{stderr}");
    stdout.into_owned()
}

/// Builds a C program that needs no MPI library, and returns what it prints.
#[track_caller]
pub fn compile_and_run(name: &str, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    let executable = scratch(name);
    run_tool(Command::new("cc").current_dir(repository()).args(C_FLAGS).args(arguments).arg("-o").arg(&executable));
    run_tool(&mut Command::new(executable))
}

/// Has the C compiler confirm each constant expression.
#[track_caller]
pub fn assert_in_c(name: &str, headers: &[&str], flags: Vec<String>, facts: &[String]) {
    assert_with(Path::new("cc"), name, headers, flags, facts);
}

#[track_caller]
pub fn assert_with(compiler: &Path, name: &str, headers: &[&str], flags: Vec<String>, facts: &[String]) {
    let includes = headers.iter().map(|header| format!("#include <{header}>\n"));
    let asserts = facts.iter().map(|fact| format!("_Static_assert({fact}, {fact:?});\n"));
    let source = scratch(&format!("{name}.c"));
    fs::write(&source, includes.chain(asserts).collect::<String>()).unwrap();
    run_tool(Command::new(compiler).arg("-fsyntax-only").args(C_FLAGS).args(flags).arg(source));
}

/// The command, with current libraries beside it. `cargo test` alone neither builds the emulator nor puts them there.
pub fn ferry() -> &'static Path {
    static FERRY: LazyLock<PathBuf> = LazyLock::new(|| {
        if let Some(given) = env::var_os("FERRY_TEST_BINARY") {
            return given.into();
        }
        let folder = profile_folder();
        let profile = folder.file_name().unwrap();
        run_tool(
            Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
                .current_dir(repository())
                // Naming this test gives the dependencies the features that they have now, so nothing is built twice.
                .args(["build", "--workspace", "--lib", "--bins", "--test", "jobs", "--profile"])
                .arg(if profile == "debug" { "test".as_ref() } else { profile })
                .arg("--target-dir")
                .arg(folder.parent().unwrap()),
        );
        folder.join("ferry")
    });
    &FERRY
}

/// The Python that was installed together with the Open MPI on PATH, if it has mpi4py.
pub fn python() -> Option<PathBuf> {
    let python = which::which("mpirun").unwrap().with_file_name("python");
    let import = Command::new(&python).args(["-c", "import mpi4py"]).output();
    import.is_ok_and(|output| output.status.success()).then_some(python)
}

/// The words that start a program. A name that ends in `.py` is in tests/python, and a path is already built.
pub fn launch(name: &str) -> Vec<PathBuf> {
    match name.ends_with(".py") {
        true => vec![python().unwrap(), repository().join("tests/python").join(name)],
        false if Path::new(name).is_absolute() => vec![name.into()],
        false => vec![program(name)],
    }
}

/// The executable of tests/mpi/`name`.c, or of a path from the repository that ends in `.c`.
pub fn program(name: &str) -> PathBuf {
    static COMPILED: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());
    match env::var_os("FERRY_TEST_PROGRAMS") {
        Some(folder) => Path::new(&folder).join(name),
        None => COMPILED.lock().entry(name.into()).or_insert_with(|| compile(name)).clone(),
    }
}

fn compile(name: &str) -> PathBuf {
    let source = if name.ends_with(".c") { name.into() } else { format!("tests/mpi/{name}.c") };
    let name = Path::new(name).file_stem().unwrap().to_str().unwrap();
    // Renamed into place, as another run of the tests may be executing the old file.
    let (unfinished, executable) = (scratch(&format!("{name}.{}", process::id())), scratch(name));
    run_tool(
        Command::new("mpicc")
            // conda's wrapper asks for conda's compiler, which is a separate package.
            .env("OMPI_CC", env::var_os("OMPI_CC").unwrap_or("cc".into()))
            .current_dir(repository())
            .args(C_FLAGS)
            .args(["-Iopal_headers", &source, "-ldl", "-pthread", "-o"])
            .arg(&unfinished),
    );
    fs::rename(unfinished, &executable).unwrap();
    executable
}
