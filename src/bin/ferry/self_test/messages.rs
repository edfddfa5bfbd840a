//! The point-to-point exercises.
//!
//! Most use their buffers again, with kernels that write and read them in between, as an application does. That leaves
//! old data in the GPU's caches for a faulty path to find.

use std::ffi::c_int;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};

use super::memory::{Kind, Memory, noise};
use super::rank::Rank;
use crate::bench::gpu::{Pattern, Span};
use crate::bench::mpi::Message;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn pattern(sender: usize, round: usize) -> Pattern {
    Pattern { first_word: 0, offset: (1 + sender + 1000 * round) as u32 }
}

/// Sends each of `from` to the next rank, and receives each of `to` from the previous one.
fn shift<'a>(rank: &Rank, to: impl Iterator<Item = Span<'a>>, from: impl Iterator<Item = Span<'a>>) -> Result<()> {
    let message = |peer| move |data| Message { data, peer, tag: 0 };
    let receives = Vec::from_iter(to.map(message(rank.previous())));
    rank.mpi.exchange(&receives, &Vec::from_iter(from.map(message(rank.next()))))
}

/// Shifts a buffer that a kernel has filled, in so many messages, and has a kernel compare what arrives.
fn shift_pattern(rank: &Rank, to: Span, from: Span, messages: usize, round: usize) -> Result<()> {
    let bytes = from.bytes / messages;
    rank.gpu.fill(from, pattern(rank.mpi.rank, round))?;
    shift(rank, to.chunks(bytes), from.chunks(bytes))?;
    let verdict = rank.gpu.verify(to, pattern(rank.previous(), round));
    verdict.with_context(|| format!("{messages} x {bytes} bytes in round {round}"))
}

/// Each shape is a number of messages and their length.
fn shift_shapes(rank: &Rank, shapes: &[(usize, usize)], rounds: usize) -> Result<()> {
    let most = shapes.iter().map(|(messages, bytes)| messages * bytes).max().unwrap_or(0);
    let (to, from) = (rank.gpu.allocate(most)?, rank.gpu.allocate(most)?);
    let repeated = shapes.iter().flat_map(|shape| std::iter::repeat_n(shape, rounds));
    repeated.enumerate().try_for_each(|(round, &(messages, bytes))| {
        shift_pattern(rank, to.all().part(0, messages * bytes), from.all().part(0, messages * bytes), messages, round)
    })
}

/// One message from and to any offset, with bytes around the target that must stay as they are.
fn shift_between(
    rank: &Rank,
    (to_kind, to_start): (Kind, usize),
    (from_kind, from_start): (Kind, usize),
    bytes: usize,
) -> Result<()> {
    let source_of = |sender| noise(bytes + sender, from_start + bytes);
    let mut expected = noise(0, to_start + bytes + 64);
    let to = Memory::holding(&rank.gpu, to_kind, &expected)?;
    let from = Memory::holding(&rank.gpu, from_kind, &source_of(rank.mpi.rank))?;
    shift(rank, [to.all().part(to_start, bytes)].into_iter(), [from.all().part(from_start, bytes)].into_iter())?;
    expected[to_start..][..bytes].copy_from_slice(&source_of(rank.previous())[from_start..]);
    let what = || format!("{bytes} bytes from {from_kind:?} + {from_start} to {to_kind:?} + {to_start}");
    to.must_hold(&expected).with_context(what)
}

pub fn all_sizes(rank: &Rank) -> Result<()> {
    shift_shapes(rank, &[(1, 4), (1, 1000), (1, 70_000), (1, 2 * MIB + 4), (32, 8), (32, 20 * KIB)], 3)?;
    // Each width of word that the copy kernel has.
    for (to_start, from_start, bytes) in [(1, 2, 33_333), (4, 0, 70_001), (11, 3, 70_002), (5, 5, 70_003)] {
        shift_between(rank, (Kind::Device, to_start), (Kind::Device, from_start), bytes)?;
    }
    Ok(())
}

pub fn long(rank: &Rank) -> Result<()> {
    shift_shapes(rank, &[(2, 17 * MIB)], 2)
}

/// Rank 0 rewrites one buffer between its sends, while rank 1 only receives: a resident kernel there is never made to
/// leave, and rank 0 is always the GPU's last user.
pub fn stream(rank: &Rank) -> Result<()> {
    const MESSAGES: usize = 24;
    for bytes in [8 * KIB, 200 * KIB] {
        let buffer = rank.gpu.allocate(MESSAGES * bytes)?;
        let (source, slots) = (buffer.all().part(0, bytes), || buffer.all().chunks(bytes));
        if rank.mpi.rank == 0 {
            for round in 0..MESSAGES {
                rank.gpu.fill(source, pattern(0, round))?;
                sleep(Duration::from_micros(100));
                rank.mpi.send(source, 1)?;
            }
            continue;
        }
        slots().try_for_each(|slot| rank.mpi.receive(slot, 0))?;
        for (round, slot) in slots().enumerate() {
            rank.gpu.verify(slot, pattern(0, round)).with_context(|| format!("message {round} of {bytes} bytes"))?;
        }
    }
    Ok(())
}

pub fn before_their_receives(rank: &Rank) -> Result<()> {
    let (to, from) = (rank.gpu.allocate(2 * KIB)?, rank.gpu.allocate(2 * KIB)?);
    for round in 0..3 {
        rank.gpu.fill(from.all(), pattern(rank.mpi.rank, round))?;
        from.all().chunks(256).try_for_each(|data| rank.mpi.send(data, rank.next()))?;
        // A send that has completed no longer needs its buffer.
        rank.gpu.fill(from.all(), pattern(rank.mpi.rank, 99))?;
        rank.mpi.maximum(0.0)?;
        to.all().chunks(256).try_for_each(|data| rank.mpi.receive(data, rank.previous()))?;
        rank.gpu.verify(to.all(), pattern(rank.previous(), round)).with_context(|| format!("round {round}"))?;
    }
    Ok(())
}

fn with_device_memory(rank: &Rank, pairs: &[(Kind, Kind)]) -> Result<()> {
    let cases = pairs.iter().flat_map(|pair| [100, 3000, MIB + 12].map(|bytes| (pair, bytes)));
    cases.into_iter().try_for_each(|(&(to, from), bytes)| shift_between(rank, (to, 8), (from, 0), bytes))
}

pub fn with_host_memory(rank: &Rank) -> Result<()> {
    for host in [Kind::Pageable, Kind::Pinned] {
        with_device_memory(rank, &[(Kind::Device, host), (host, Kind::Device)])?;
    }
    // What the CPU has written must reach a kernel that has read the buffer before.
    let (to, filled) = (rank.gpu.allocate(2 * KIB)?, rank.gpu.allocate(2 * KIB)?);
    let between = Memory::holding(&rank.gpu, Kind::Pageable, &[0; 2 * KIB])?;
    for round in 0..4 {
        rank.gpu.fill(filled.all(), pattern(rank.mpi.rank, round))?;
        shift(rank, between.all().chunks(512), filled.all().chunks(512))?;
        shift(rank, to.all().chunks(512), between.all().chunks(512))?;
        let origin = (rank.previous() + rank.mpi.size - 1) % rank.mpi.size;
        rank.gpu.verify(to.all(), pattern(origin, round)).with_context(|| format!("by the host in round {round}"))?;
    }
    Ok(())
}

pub fn with_managed_memory(rank: &Rank) -> Result<()> {
    with_device_memory(rank, &[(Kind::Device, Kind::Managed), (Kind::Managed, Kind::Device)])
}

pub fn with_pool_memory(rank: &Rank) -> Result<()> {
    with_device_memory(rank, &[(Kind::Device, Kind::Pool), (Kind::Pool, Kind::Device)])
}

/// One of them is replaced in each round, while its neighbours stay mapped.
pub fn from_small_allocations(rank: &Rank) -> Result<()> {
    const BUFFERS: usize = 8;
    let allocate = || rank.gpu.allocate(12 * KIB);
    let (to, mut sources) = (allocate()?, (0..BUFFERS).map(|_| allocate()).collect::<Result<Vec<_>>>()?);
    for round in 0..3 * BUFFERS {
        shift_pattern(rank, to.all(), sources[round % BUFFERS].all(), 1, round)?;
        if round % 3 == 2 {
            drop(sources.remove(round % BUFFERS));
            sources.push(allocate()?);
        }
    }
    Ok(())
}

pub fn from_new_allocations(rank: &Rank) -> Result<()> {
    (0..6).try_for_each(|round| {
        let (to, from) = (rank.gpu.allocate(4 * MIB)?, rank.gpu.allocate(4 * MIB)?);
        shift_pattern(rank, to.all(), from.all(), 1, round)
    })
}

/// A corner of a grid goes to scattered places, and in the next round the other way.
pub fn of_datatypes(rank: &Rank) -> Result<()> {
    const EDGE: usize = 32;
    const CORNER: [usize; 3] = [30, 20, 3];
    const GRID_BYTES: usize = 8 * EDGE.pow(3);
    let cells = 0..CORNER.iter().product();
    let in_corner =
        |cell: usize| (cell / CORNER[2] / CORNER[1] * EDGE + cell / CORNER[2] % CORNER[1]) * EDGE + cell % CORNER[2];
    let scattered = |cell: usize| cell * 16 + cell * cell % 13;
    let list = Vec::from_iter(cells.clone().map(|cell| scattered(cell) as c_int));
    let types = [rank.mpi.subarray([EDGE; 3], CORNER)?, rank.mpi.indexed(&list)?];
    let places: [&dyn Fn(usize) -> usize; 2] = [&in_corner, &scattered];

    let mut expected = noise(0, GRID_BYTES);
    let grid = Memory::holding(&rank.gpu, Kind::Device, &expected)?;
    for round in 0..4 {
        let (source, from, to) = (noise(1 + round, GRID_BYTES), round % 2, 1 - round % 2);
        if rank.mpi.rank == 0 {
            grid.write(&source)?;
            types[from].send(grid.all(), 1)?;
            continue;
        }
        types[to].receive(grid.all(), 0)?;
        for cell in cells.clone() {
            expected[8 * places[to](cell)..][..8].copy_from_slice(&source[8 * places[from](cell)..][..8]);
        }
        grid.must_hold(&expected).with_context(|| format!("round {round}"))?;
    }
    Ok(())
}
