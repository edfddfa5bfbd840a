//! The bandwidth from each device to each other one.

use super::rank::Rank;
use crate::bench::gpu::Pattern;
use anyhow::Result;
use std::time::Instant;

/// Starts the line with a pair's figure.
pub const PREFIX: &str = "bandwidth: ";
const BYTES: usize = 16 << 20;
const MESSAGES: usize = 8;

/// One pair at a time. The first message opens the mapping, and is not timed.
pub fn measure(Rank { gpu, mpi }: &Rank) -> Result<()> {
    let buffer = gpu.allocate(BYTES)?;
    for (from, to) in
        (0..mpi.size * mpi.size).map(|pair| (pair / mpi.size, pair % mpi.size)).filter(|(from, to)| from != to)
    {
        let (data, pattern) = (buffer.all(), Pattern { first_word: 0, offset: from as u32 });
        mpi.maximum(0.0)?;
        if mpi.rank == from {
            gpu.fill(data, pattern)?;
            (0..=MESSAGES).try_for_each(|_| mpi.send(data, to))?;
        } else if mpi.rank == to {
            mpi.receive(data, from)?;
            gpu.fill(data, Pattern { first_word: 1, ..pattern })?;
            let start = Instant::now();
            (0..MESSAGES).try_for_each(|_| mpi.receive(data, from))?;
            let speed = (MESSAGES * BYTES) as f64 / start.elapsed().as_secs_f64() / 1e9;
            gpu.verify(data, pattern)?;
            println!("{PREFIX}device {from} to device {to}, {speed:.1} GB/s");
        }
    }
    Ok(())
}
