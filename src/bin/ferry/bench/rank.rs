//! The process that a benchmark's job runs.

use super::application::Allocator;
use super::step::Form;
use std::env;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Args;
use ferry::device::Backend;

use super::gpu::Gpu;
use super::mpi::Mpi;
use super::sizes::Sizes;
use super::{Benchmark, Measure};

pub const RESULT_PREFIX: &str = "measured ";

#[derive(Args)]
pub struct Options {
    benchmark: &'static Benchmark,
    #[arg(value_parser = backend_named)]
    backend: Backend,
    sizes: Sizes,
    milliseconds: u32,
    /// Without it the process measures the driver's floor.
    libmpi: Option<PathBuf>,
    #[arg(long, default_value = "synchronised")]
    form: Form,
    #[arg(long, default_value = "device")]
    memory: Allocator,
}

pub fn backend_named(typed: &str) -> Result<Backend> {
    let is_named = |backend: &Backend| backend.name().eq_ignore_ascii_case(typed.trim());
    Backend::ALL.into_iter().find(is_named).context("choose from hip, cuda and opencl")
}

pub struct Rank {
    pub gpu: Gpu,
    pub mpi: Mpi,
    pub form: Form,
    /// For the forms that need it.
    pub ordered: Option<Mpi>,
    seconds: f64,
}

/// A process with no MPI.
pub struct Alone {
    pub gpu: Gpu,
    seconds: f64,
}

impl Rank {
    /// The seconds that a step takes on the slowest rank. `reset` spoils what the warm-up left in the buffers, so that a
    /// check afterwards sees the work of the timed steps.
    pub fn time(&self, reset: impl Fn() -> Result<()>, step: impl FnMut() -> Result<()>) -> Result<f64> {
        time(self.seconds, |seconds| self.mpi.maximum(seconds), reset, step, || Ok(()))
    }

    /// The same for steps that only `finish` waits for.
    pub fn time_until(&self, step: impl FnMut() -> Result<()>, finish: impl Fn() -> Result<()>) -> Result<f64> {
        time(self.seconds, |seconds| self.mpi.maximum(seconds), || Ok(()), step, finish)
    }
}

impl Alone {
    /// As [`Rank::time`].
    pub fn time(&self, reset: impl Fn() -> Result<()>, step: impl FnMut() -> Result<()>) -> Result<f64> {
        time(self.seconds, Ok, reset, step, || Ok(()))
    }
}

/// Contenders differ a thousandfold, so the warm-up finds how many steps fill the time.
fn time(
    seconds: f64,
    slowest: impl Fn(f64) -> Result<f64>,
    reset: impl Fn() -> Result<()>,
    mut step: impl FnMut() -> Result<()>,
    finish: impl Fn() -> Result<()>,
) -> Result<f64> {
    let mut round = |steps: u32| {
        // Lines the ranks up.
        slowest(0.0)?;
        let start = Instant::now();
        (0..steps).try_for_each(|_| step()).and_then(|()| finish())?;
        slowest(start.elapsed().as_secs_f64() / f64::from(steps))
    };
    reset()?;
    // The first step opens mappings and loads kernels.
    round(1)?;
    let mut steps = 2;
    let mut each = round(steps)?;
    while each * f64::from(steps) < seconds / 8.0 {
        steps *= 4;
        each = round(steps)?;
    }
    loop {
        reset()?;
        steps = ((seconds / each) as u32).max(3);
        each = round(steps)?;
        // A round that ends early began with a warm-up that was not over.
        if each * f64::from(steps) >= seconds / 2.0 {
            return Ok(each);
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    let local_rank = env::var("OMPI_COMM_WORLD_LOCAL_RANK").map_or(Ok(0), |text| text.parse())?;
    let gpu = Gpu::open(options.backend, local_rank, options.memory)?;
    let seconds = f64::from(options.milliseconds) / 1e3;
    let Some(libmpi) = &options.libmpi else {
        let floor = options.benchmark.floor.context("this benchmark needs MPI")?;
        return measure_all(&Alone { gpu, seconds }, floor, &options.sizes, true);
    };
    let (mpi, form) = (Mpi::start(libmpi)?, options.form);
    let ordered = form.is_ordered().then(|| mpi.ordered_on(gpu.stream)).transpose()?;
    let rank = Rank { gpu, mpi, form, ordered, seconds };
    // A rank that fails leaves without MPI_Finalize, at which mpirun ends the others.
    measure_all(&rank, options.benchmark.measure, &options.sizes, rank.mpi.rank == 0)?;
    rank.mpi.finish()
}

fn measure_all<Where>(place: &Where, measure: Measure<Where>, Sizes(sizes): &Sizes, prints: bool) -> Result<()> {
    for &size in sizes {
        let value = measure(place, size).with_context(|| format!("at {size} bytes"))?;
        if prints {
            println!("{RESULT_PREFIX}{size} {value}");
        }
    }
    Ok(())
}
