//! `ferry bench`: runs each benchmark as a job of each contender, in turns.
//!
//! A new benchmark is a file with a [`Benchmark`], and an entry in [`BENCHMARKS`].

mod allreduce;
mod attachment;
mod busy;
mod datatypes;
pub mod gpu;
mod halo;
pub mod job;
pub mod mpi;
pub mod point_to_point;
pub mod rank;
mod report;
mod sizes;

use anyhow::{Result, bail, ensure};
use clap::builder::{PossibleValue, RangedU64ValueParser};
use clap::{Args, ValueEnum};
use ferry::device::Backend;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::job::Setup;
use self::rank::{Alone, Rank};
use self::report::{Column, Table, Unit};
use self::sizes::Sizes;
use crate::contender::{Choice, Contender, Role};
use crate::open_mpi::OpenMpi;

const BENCHMARKS: &[&Benchmark] = &[
    &point_to_point::LATENCY,
    &point_to_point::BANDWIDTH,
    &allreduce::ALLREDUCE,
    &halo::HALO,
    &busy::BUSY,
    &busy::BUSY_LONG_BLOCKS,
    &datatypes::FACE_X,
    &datatypes::FACE_X_BY_HAND,
    &datatypes::FACE_Y,
    &datatypes::FACE_Y_BY_HAND,
    &datatypes::FACE_Z,
    &datatypes::FACE_Z_BY_HAND,
    &datatypes::SCATTER,
    &datatypes::SCATTER_BY_HAND,
];

/// Measures one size and checks the data.
type Measure<Where> = fn(&Where, usize) -> Result<f64>;

pub struct Benchmark {
    name: &'static str,
    about: &'static str,
    unit: Unit,
    default_sizes: &'static str,
    /// The numbers of ranks to run on by default, or `None` where it takes exactly two.
    default_ranks: Option<&'static [usize]>,
    /// Whether the peers that only do collectives take part.
    collective: bool,
    /// Every rank calls it, and the figure of rank 0 counts.
    measure: Measure<Rank>,
    /// The same work done by the driver in one process.
    floor: Option<Measure<Alone>>,
}

impl ValueEnum for &'static Benchmark {
    fn value_variants<'a>() -> &'a [Self] {
        BENCHMARKS
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(self.name).help(self.about))
    }
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    choice: Choice,
    /// hip, cuda or opencl [default: the first that has a GPU]
    #[arg(long, value_parser = rank::backend_named, conflicts_with = "emulate")]
    backend: Option<Backend>,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    /// [default: all]
    #[arg(short, long, value_delimiter = ',', value_name = "NAMES", ignore_case = true)]
    benchmarks: Vec<&'static Benchmark>,
    /// Sizes and doubling ranges, as in 8,1K:64K,4M [default: each benchmark's own]
    #[arg(short, long)]
    sizes: Option<Sizes>,
    /// Numbers of ranks, for the benchmarks that can take more than two [default: each benchmark's own]
    #[arg(short = 'n', long, value_delimiter = ',', value_parser = at_least(2))]
    ranks: Vec<usize>,
    /// Runs to take the median of
    #[arg(short, long, default_value_t = 3, value_parser = at_least(1))]
    runs: usize,
    /// How long to time each size in each run
    #[arg(long, default_value_t = 50, value_parser = at_least(1))]
    milliseconds: usize,
    /// Seconds after which a job is ended
    #[arg(short, long, default_value_t = 120, value_parser = at_least(1))]
    timeout: usize,
}

fn at_least(least: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..)
}

pub fn run(options: &Options) -> Result<()> {
    let mpi = OpenMpi::find()?;
    let inventory = mpi.inventory()?;
    let setup =
        Setup::on(options.backend, &mpi, &inventory, options.choice.emulate, options.milliseconds, options.timeout)?;
    let mut contenders = options.choice.resolve(&inventory, setup.backend.into(), &["driver"])?;
    contenders.extend(options.choice.includes("driver").then(|| setup.driver()));

    let plan = plan(options, &contenders)?;
    let steps: usize = plan.iter().map(|(table, entrants)| table.sizes.len() * entrants.len() * options.runs).sum();
    let style = ProgressStyle::with_template("{msg:32} {wide_bar} {percent:>3}% {elapsed}")?;
    let progress = ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear);

    let mut tables = Vec::new();
    for (mut table, entrants) in plan {
        for _ in 0..options.runs {
            for (contender, column) in entrants.iter().zip(&mut table.columns) {
                progress.set_message(format!("{} on {}", table.benchmark.name, contender.name));
                let end = progress.position() + table.sizes.len() as u64;
                // A contender that failed would most likely lose the same time in the same way.
                if column.notes.is_empty() {
                    column.add(setup.run(contender, table.benchmark, table.ranks, &table.sizes, || progress.inc(1))?);
                }
                progress.set_position(end);
            }
        }
        if !options.json {
            progress.suspend(|| println!("{table}"));
        }
        tables.push(table);
    }
    drop(progress);
    if options.json {
        println!("{:#}", report::json(&tables, &setup));
    }

    let mut columns = tables.iter().flat_map(|table| &table.columns);
    if let Some(failed) = columns.find(|column| column.role != Role::Peer && !column.notes.is_empty()) {
        bail!("a job of {} failed: {}", failed.name, failed.notes[0]);
    }
    Ok(())
}

/// The tables to fill, each with its contenders.
fn plan<'a>(options: &Options, contenders: &'a [Contender]) -> Result<Vec<(Table, Vec<&'a Contender>)>> {
    let mut plan = Vec::new();
    for &benchmark in if options.benchmarks.is_empty() { BENCHMARKS } else { &options.benchmarks } {
        let takes_part = |contender: &&Contender| match contender.role {
            Role::Floor => benchmark.floor.is_some(),
            _ => benchmark.collective || !contender.collectives_only,
        };
        let entrants: Vec<_> = contenders.iter().filter(takes_part).collect();
        if entrants.is_empty() {
            continue;
        }
        let Sizes(sizes) = options.sizes.clone().map_or_else(|| benchmark.default_sizes.parse(), Ok)?;
        let rank_counts = match benchmark.default_ranks {
            None => &[2],
            Some(default) if options.ranks.is_empty() => default,
            Some(_) => &options.ranks,
        };
        for &ranks in rank_counts {
            let columns = entrants.iter().copied().map(Column::new).collect();
            plan.push((Table { benchmark, ranks, sizes: sizes.clone(), columns }, entrants.clone()));
        }
    }
    ensure!(!plan.is_empty(), "none of these contenders takes part in these benchmarks");
    Ok(plan)
}
