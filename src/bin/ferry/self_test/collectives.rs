//! The collective exercises, each against the same operation done on the host.

use anyhow::{Context, Result};

use super::memory::{Kind, Memory, noise, sum};
use super::rank::Rank;
use crate::bench::mpi::collectives::Collective::{self, *};

/// What a rank's target holds afterwards, from all ranks' sources and targets before.
fn outcome(which: Collective, rank: usize, sources: &[Vec<u8>], targets: &[Vec<u8>]) -> Vec<u8> {
    let block = sources[0].len() / sources.len();
    let block_of_each = |index: usize| sources.iter().map(move |source| &source[index * block..][..block]);
    let whole = sources.iter().map(Vec::as_slice);
    match which {
        Reduce | Gather if rank != 0 => targets[rank].clone(),
        Allreduce | Iallreduce | Reduce => sum(whole),
        ReduceScatter => [&sum(block_of_each(rank)), &targets[rank][block..]].concat(),
        Scan => sum(whole.take(rank + 1)),
        Bcast => targets[0].clone(),
        Allgather | Gather => Vec::from_iter(block_of_each(0)).concat(),
        Alltoall => Vec::from_iter(block_of_each(rank)).concat(),
    }
}

fn perform(rank: &Rank, collectives: &[Collective]) -> Result<()> {
    let (own, ranks) = (rank.mpi.rank, rank.mpi.size);
    // The longest is split between devices.
    for bytes in [4, 4004, 100_000].map(|block| block * ranks) {
        let [to, from] = [(); 2].map(|()| Memory::holding(&rank.gpu, Kind::Device, &vec![0; bytes]));
        let (to, from) = (to?, from?);
        for (round, &which) in collectives.iter().enumerate() {
            let of_all = |seed: usize| Vec::from_iter((0..ranks).map(|rank| noise(seed * ranks + rank, bytes)));
            let (sources, targets) = (of_all(2 * round), of_all(2 * round + 1));
            from.write(&sources[own])?;
            to.write(&targets[own])?;
            rank.mpi.collective(which, to.all(), from.all())?;
            to.must_hold(&outcome(which, own, &sources, &targets)).with_context(|| format!("{which:?}"))?;
        }
    }
    Ok(())
}

pub fn reductions(rank: &Rank) -> Result<()> {
    perform(rank, &[Allreduce, Iallreduce, Reduce, ReduceScatter, Scan])
}

pub fn copies(rank: &Rank) -> Result<()> {
    perform(rank, &[Bcast, Allgather, Alltoall])
}

pub fn reduction_and_gather(rank: &Rank) -> Result<()> {
    perform(rank, &[Allreduce, Gather])
}
