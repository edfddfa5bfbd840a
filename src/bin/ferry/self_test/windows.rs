//! The one-sided exercise.

use anyhow::{Context, Result};

use super::memory::{Kind, Memory, noise, sum};
use super::rank::Rank;
use crate::bench::mpi::window::Access;

const MARGIN: usize = 64;

/// Each rank accesses the middle of the next one's window.
pub fn accesses(rank: &Rank) -> Result<()> {
    // The host applies the shorter accumulate, and a kernel the longer.
    for bytes in [400, 300_000] {
        let memory = Memory::holding(&rank.gpu, Kind::Device, &vec![0; bytes + 2 * MARGIN])?;
        let origin = Memory::holding(&rank.gpu, Kind::Device, &vec![0; bytes])?;
        rank.mpi.with_window(memory.all(), |window| {
            for (round, access) in [Access::Put, Access::Get, Access::Accumulate].repeat(2).into_iter().enumerate() {
                let window_of = |owner| noise(100 * round + owner, bytes + 2 * MARGIN);
                let origin_of = |owner| noise(100 * round + 50 + owner, bytes);
                let (mut in_window, mut in_origin) = (window_of(rank.mpi.rank), origin_of(rank.mpi.rank));
                memory.write(&in_window)?;
                origin.write(&in_origin)?;
                window.epoch(access, origin.all(), rank.next(), MARGIN)?;

                let (middle, arriving) = (&mut in_window[MARGIN..][..bytes], origin_of(rank.previous()));
                match access {
                    Access::Put => middle.copy_from_slice(&arriving),
                    Access::Get => in_origin.copy_from_slice(&window_of(rank.next())[MARGIN..][..bytes]),
                    Access::Accumulate => middle.copy_from_slice(&sum([&*middle, &arriving].into_iter())),
                }
                memory
                    .must_hold(&in_window)
                    .and(origin.must_hold(&in_origin))
                    .with_context(|| format!("{access:?}"))?;
            }
            Ok(())
        })?;
    }
    Ok(())
}
