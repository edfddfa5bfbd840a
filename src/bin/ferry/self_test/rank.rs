//! The process that a check's job runs.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use ferry::device::Backend;

use super::checks;
use super::machine::{self, Machine};
use crate::bench::application::Allocator;
use crate::bench::gpu::Gpu;
use crate::bench::mpi::Mpi;
use crate::bench::rank::backend_named;

/// Starts the line in which a rank says what went wrong.
pub const FAILURE_PREFIX: &str = "self-test on rank";

#[derive(Args)]
pub struct Options {
    check: String,
    #[arg(value_parser = backend_named)]
    backend: Backend,
    libmpi: Option<PathBuf>,
}

pub struct Rank {
    pub gpu: Gpu,
    pub mpi: Mpi,
}

impl Rank {
    pub fn next(&self) -> usize {
        (self.mpi.rank + 1) % self.mpi.size
    }

    pub fn previous(&self) -> usize {
        (self.mpi.rank + self.mpi.size - 1) % self.mpi.size
    }
}

pub fn run(options: &Options) -> Result<()> {
    if options.check == machine::QUESTION {
        println!("{}", serde_json::to_string(&Machine::look(options.backend)?)?);
        return Ok(());
    }
    let local_rank = env::var("OMPI_COMM_WORLD_LOCAL_RANK").map_or(Ok(0), |text| text.parse())?;
    perform(options, local_rank).with_context(|| format!("{FAILURE_PREFIX} {local_rank}"))
}

fn perform(options: &Options, local_rank: i32) -> Result<()> {
    let check = checks::named(&options.check)?;
    let gpu = Gpu::open(options.backend, if check.spans_devices() { local_rank } else { 0 }, Allocator::Device)?;
    let mpi = Mpi::start(options.libmpi.as_deref().context("a check needs MPI")?)?;
    let rank = Rank { gpu, mpi };
    // A rank that fails leaves without MPI_Finalize, at which mpirun ends the others.
    (check.exercise)(&rank)?;
    rank.mpi.finish()
}
