//! `ferry bench`: runs each benchmark as a job of each contender, in turns.
//!
//! A new benchmark is a file with a [`Benchmark`], and an entry in [`BENCHMARKS`].

mod allreduce;
pub mod application;
mod attachment;
mod busy;
mod datatypes;
pub mod gpu;
mod halo;
mod jacobi;
pub mod job;
pub mod mpi;
pub mod point_to_point;
pub mod rank;
mod report;
mod sizes;
pub mod step;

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
use application::Allocator;
use step::Form;

const BENCHMARKS: &[&Benchmark] = &[
    &point_to_point::LATENCY,
    &point_to_point::BANDWIDTH,
    &point_to_point::EXCHANGE,
    &allreduce::ALLREDUCE,
    &step::SENDRECV,
    &step::ALLREDUCE,
    &jacobi::JACOBI,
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
    /// ferry has a column for each.
    forms: &'static [Form],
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
    /// Where the buffers come from. Each has a table
    #[arg(long, value_delimiter = ',', default_value = "device", ignore_case = true, value_name = "KINDS")]
    memory: Vec<Allocator>,
    /// For the benchmarks of time steps [default: all that each has]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    forms: Vec<Form>,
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

    let plan = plan(options, &contenders, setup.backend)?;
    let steps: usize = plan.iter().map(|(table, entrants)| table.sizes.len() * entrants.len() * options.runs).sum();
    let style = ProgressStyle::with_template("{msg:32} {wide_bar} {percent:>3}% {elapsed}")?;
    let progress = ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear);

    let mut tables = Vec::new();
    for (mut table, entrants) in plan {
        for _ in 0..options.runs {
            for (contender, column) in entrants.iter().zip(&mut table.columns) {
                progress.set_message(format!("{} on {}", table.benchmark.name, column.name));
                let end = progress.position() + table.sizes.len() as u64;
                // A contender that failed would most likely lose the same time in the same way.
                if column.notes.is_empty() {
                    let variant = (column.form, table.memory);
                    column.add(
                        setup
                            .run(contender, table.benchmark, variant, table.ranks, &table.sizes, || progress.inc(1))?,
                    );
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
fn plan<'a>(
    options: &Options,
    contenders: &'a [Contender],
    backend: Backend,
) -> Result<Vec<(Table, Vec<&'a Contender>)>> {
    let mut plan = Vec::new();
    for &benchmark in if options.benchmarks.is_empty() { BENCHMARKS } else { &options.benchmarks } {
        let takes_part = |contender: &&Contender| match contender.role {
            Role::Floor => benchmark.floor.is_some(),
            _ => benchmark.collective || !contender.collectives_only,
        };
        let suits = |contender: &Contender, form: Form| match contender.role {
            Role::Ferry if benchmark.forms.len() > 1 => {
                (options.forms.is_empty() || options.forms.contains(&form))
                    && !(form.is_ordered() && backend == Backend::OpenCl)
            }
            _ => form == Form::Synchronised,
        };
        let all = contenders
            .iter()
            .filter(takes_part)
            .flat_map(|contender| benchmark.forms.iter().map(move |form| (contender, *form)));
        let (entrants, forms): (Vec<_>, Vec<_>) = all.filter(|(contender, form)| suits(contender, *form)).unzip();
        if entrants.is_empty() {
            continue;
        }
        let Sizes(sizes) = options.sizes.clone().map_or_else(|| benchmark.default_sizes.parse(), Ok)?;
        let rank_counts = match benchmark.default_ranks {
            None => &[2],
            Some(default) if options.ranks.is_empty() => default,
            Some(_) => &options.ranks,
        };
        for (&ranks, &memory) in
            rank_counts.iter().flat_map(|ranks| options.memory.iter().map(move |memory| (ranks, memory)))
        {
            let columns = entrants.iter().zip(&forms).map(|(contender, form)| Column::new(contender, *form)).collect();
            plan.push((Table { benchmark, ranks, memory, sizes: sizes.clone(), columns }, entrants.clone()));
        }
    }
    ensure!(!plan.is_empty(), "none of these contenders takes part in these benchmarks");
    Ok(plan)
}

/// As it is typed.
fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().map_or_else(String::new, |value| value.get_name().into())
}
