//! The manual's commands, links and tables. Paths start from the current folder, so that a checkout elsewhere can run them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ferry::{settings, stats};

use crate::harness::build::ferry;
use crate::harness::{Outcome, announce_skip, api, real_runtime};

/// A word that only a recipe's commands have, and the Python module that it needs.
const RECIPES: [(&str, &str); 3] = [("_cupy.py", "cupy"), ("_torch.py", "torch"), ("_jax.py", "jax")];
/// They build packages or run the tests, which no test here can afford.
const OTHER_RUNNERS: [&str; 3] = [".ci/run", "tests/install", "tests/packages"];

fn pages() -> BTreeMap<PathBuf, String> {
    let paths = fs::read_dir("docs").unwrap().map(|entry| entry.unwrap().path()).chain(["README.md".into()]);
    let markdown = paths.filter(|path| path.extension().is_some_and(|suffix| suffix == "md"));
    markdown.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

/// Whether one of `OTHER_RUNNERS` has this very line, or takes it from the manual.
fn is_run_elsewhere(line: &str) -> bool {
    let command = line.split(" #").next().unwrap().trim();
    let scripts = OTHER_RUNNERS.map(|path| fs::read_to_string(path).unwrap());
    scripts.iter().flat_map(|script| script.lines()).any(|other| {
        let start = other.split_once("from_manual '").and_then(|(_, rest)| rest.split('\'').next());
        other == command || start.is_some_and(|start| command.starts_with(start))
    })
}

/// The lines that are to run here, for each block of shell commands in the pages that `wanted` takes.
fn blocks(wanted: impl Fn(&str) -> bool) -> Vec<Vec<String>> {
    let pages = pages().into_iter().filter(|(path, _)| wanted(path.file_stem().unwrap().to_str().unwrap()));
    let of_page = |text: &str| -> Vec<_> {
        let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
        blocks.map(|block| block.lines().filter(|line| !is_run_elsewhere(line)).map(String::from).collect()).collect()
    };
    pages.flat_map(|(_, text)| of_page(&text)).collect()
}

/// Announces the skip if not.
fn can_run(commands: &str) -> bool {
    let lacks_compiler = commands.contains("mpifort") && which::which("mpifort").is_err();
    if lacks_compiler {
        announce_skip("this Open MPI has no mpifort");
    }
    !lacks_compiler
}

fn run(commands: &str) -> Outcome {
    api::succeed(api::command("tests/manual-shell", "").arg(ferry()).arg(commands), 2)
}

/// Runs every block but for the lines of `RECIPES`. The programs check their own data.
fn run_pages(wanted: impl Fn(&str) -> bool) {
    reference!("manual");
    needs_opencl!();
    let mut blocks = blocks(wanted);
    blocks.iter_mut().for_each(|lines| lines.retain(|line| RECIPES.iter().all(|(word, _)| !line.contains(word))));
    blocks.retain(|lines| !lines.is_empty());
    assert!(!blocks.is_empty(), "no commands were found");
    blocks.iter().map(|lines| lines.join("\n")).filter(|block| can_run(block)).for_each(|block| drop(run(&block)));
}

fn run_recipe((word, module): (&str, &str)) {
    let lines: Vec<_> = blocks(|_| true).into_iter().flatten().filter(|line| line.contains(word)).collect();
    assert!(!lines.is_empty(), "the manual has no recipe for {module}");
    let import = Command::new("python").args(["-c", &format!("import mpi4py, {module}")]).output();
    if real_runtime().is_none() || !import.is_ok_and(|output| output.status.success()) {
        return announce_skip(&format!("needs a real GPU, and a Python with mpi4py and {module}"));
    }
    for line in lines {
        run(&format!("OMPI_MCA_accelerator_ferry_stats=1 {line}")).each_has("ipc_bytes", 1..);
    }
}

#[test]
fn the_commands_that_measure_work() {
    run_pages(|page| page == "performance");
}

#[test]
fn the_other_commands_work() {
    run_pages(|page| page != "performance");
}

#[test]
fn the_cupy_recipe_works() {
    run_recipe(RECIPES[0]);
}

#[test]
fn the_pytorch_recipe_works() {
    run_recipe(RECIPES[1]);
}

#[test]
fn the_jax_recipe_works() {
    run_recipe(RECIPES[2]);
}

#[test]
fn the_examples_in_c_and_fortran_go_from_device_to_device() {
    reference!("manual");
    needs_opencl!();
    let examples = [("mpicc ring.c", "ipc_bytes"), ("mpifort ring.F90", "ipc_bytes"), ("mpicc steps.c", "ordered")];
    for (build, key) in examples.into_iter().filter(|(build, _)| can_run(build)) {
        let outcome = run(&format!("{build} -o it -lamdhip64; ferry run -n 2 --mca accelerator_ferry_stats 1 ./it"));
        outcome.each_has(key, 1..).each_has("staged_bytes", ..=0).said_nothing();
    }
}

#[test]
fn no_command_is_outside_a_block_that_runs() {
    for (path, text) in pages() {
        for (place, part) in text.split("```").enumerate() {
            let is_known = match place % 2 {
                0 => !part.contains("\n\n    "),
                _ => ["sh", "c", "rust", "text"].contains(&part.lines().next().unwrap()),
            };
            assert!(is_known, "{} has code that is indented, or of no known language:\n{part}", path.display());
        }
    }
}

#[test]
fn every_link_leads_somewhere() {
    let anchor_of = |heading: &str| -> String {
        let kept = heading.trim_start_matches(['#', ' ']).chars().filter(|c| c.is_alphanumeric() || " -_".contains(*c));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    for (path, text) in pages() {
        for link in text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_anchor = |target: &Path| {
                let page = fs::read_to_string(target).unwrap();
                page.lines().any(|line| line.starts_with('#') && anchor_of(line) == anchor)
            };
            assert!(target.exists() && (anchor.is_empty() || has_anchor(&target)), "{}: {link}", path.display());
        }
    }
}

#[test]
fn every_parameter_and_statistic_is_described() {
    let page = fs::read_to_string("docs/parameters.md").unwrap();
    let first_cells: String = page.lines().filter_map(|line| line.split('|').nth(1)).collect();
    let line = stats::line(0);
    let keys = line.split_whitespace().filter_map(|pair| Some(pair.split_once('=')?.0)).filter(|key| *key != "rank");
    let names = settings::ALL.iter().map(|setting| setting.name).chain(keys);
    let missing: Vec<_> = names.filter(|name| !first_cells.contains(&format!("`{name}`"))).collect();
    assert_eq!(missing, [""; 0]);
}
