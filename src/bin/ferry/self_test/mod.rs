//! `ferry doctor --self-test`: runs a job for every path, and reports on them in a form that can be sent in.
//!
//! A new check is a function that moves and compares data, and a row in [`checks::CHECKS`].

mod checks;
mod collectives;
mod machine;
mod memory;
mod messages;
mod pairs;
pub mod rank;
mod report;
mod windows;

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use ferry::device::Backend;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::checks::{CHECKS, Check};
use self::machine::Machine;
use self::report::{Finding, Report};
use crate::bench::job::Setup;
use crate::contender::Contender;
use crate::open_mpi::{Inventory, OpenMpi};

#[derive(Args)]
#[group(id = "self-test options")]
pub struct Options {
    /// Test the emulated GPU
    #[arg(long, requires = "self_test")]
    emulate: bool,
    /// Run only these checks
    #[arg(long, requires = "self_test", value_delimiter = ',', value_name = "NAMES", value_parser = checks::named)]
    checks: Vec<&'static Check>,
    /// Seconds after which a check counts as hung
    #[arg(long, requires = "self_test", default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..))]
    timeout: u16,
}

pub fn run(options: &Options, as_json: bool) -> Result<()> {
    let mpi = OpenMpi::find()?;
    let inventory = mpi.inventory()?;
    ensure!(inventory.has_component("accelerator/ferry"), "Open MPI does not load ferry. `ferry doctor` says why");
    let setup = Setup::on(None, &mpi, &inventory, options.emulate, 0, options.timeout.into())?;
    ensure!(setup.backend != Backend::OpenCl, "found no AMD or NVIDIA runtime with a GPU. `ferry doctor` says why");
    let machine = Machine::ask(&setup)?;

    let checks = if options.checks.is_empty() { CHECKS.iter().collect() } else { options.checks.clone() };
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?;
    let bar = ProgressBar::new(checks.len() as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    let findings = bar.wrap_iter(checks.into_iter()).map(|check| {
        bar.set_message(check.name);
        perform(check, &setup, &inventory, &machine)
    });
    let report = Report::new(&mpi, findings.collect::<Result<_>>()?, machine, options.emulate);
    if as_json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    } else {
        report.print();
    }
    ensure!(report.passed, "the self-test failed. The report says where");
    Ok(())
}

fn perform(check: &'static Check, setup: &Setup, inventory: &Inventory, machine: &Machine) -> Result<Finding> {
    let ranks = match check.ranks_on(machine) {
        Ok(ranks) => ranks,
        Err(missing) => return Ok(Finding::skipped(check, missing)),
    };
    // The route is judged too, so a kernel's first use waits for the other ranks' work to leave the GPU.
    let ferry =
        Contender::ferry(setup.emulated, &format!("verbose=1 idle_wait_us=1000000 {}", check.settings), inventory)?;
    let start = Instant::now();
    let outcome = setup.start(&ferry, ranks, &["self-test-rank", check.name, setup.backend.name()], || ())?;
    Ok(Finding::of(check, machine, ranks, outcome, start.elapsed()))
}
