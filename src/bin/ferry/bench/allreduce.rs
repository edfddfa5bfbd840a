//! A sum over all ranks.

use super::step::Form;
use anyhow::Result;

use super::Benchmark;
use super::gpu::Pattern;
use super::mpi::collectives::Collective::Allreduce;
use super::rank::Rank;
use super::report::Unit;

pub const ALLREDUCE: Benchmark = Benchmark {
    name: "allreduce",
    about: "a sum of 32-bit integers over all ranks",
    unit: Unit::Microseconds,
    default_sizes: "8,1K,64K,1M,4M,64M",
    default_ranks: Some(&[2, 4]),
    collective: true,
    forms: &[Form::Synchronised],
    measure,
    floor: None,
};

/// Rank 0 gives the pattern and each other rank its own number, so the sum is the pattern with a known offset.
fn measure(rank: &Rank, bytes: usize) -> Result<f64> {
    let Rank { gpu, mpi, .. } = rank;
    let words = bytes.div_ceil(4);
    let buffers = [gpu.allocate(words * 4)?, gpu.allocate(words * 4)?];
    let [input, output] = buffers.each_ref().map(|buffer| buffer.all());
    let plain = Pattern { first_word: 0, offset: 0 };
    match mpi.rank {
        0 => gpu.fill(input, plain)?,
        own => gpu.upload(input, &vec![own as i32; words])?,
    }
    let seconds = rank.time(|| gpu.fill(output, plain), || mpi.collective(Allreduce, output, input))?;
    gpu.verify(output, Pattern { offset: (1..mpi.size as u32).sum(), ..plain })?;
    Ok(seconds * 1e6)
}
