//! Latency and bandwidth between two ranks.

use super::step::Form;
use anyhow::Result;

use super::Benchmark;
use super::gpu::Pattern;
use super::mpi::{MOST_MESSAGES, Message};
use super::rank::{Alone, Rank};
use super::report::Unit;

pub const LATENCY: Benchmark = Benchmark {
    name: "latency",
    about: "half of a round trip",
    unit: Unit::Microseconds,
    default_sizes: "8:64M",
    default_ranks: None,
    collective: false,
    forms: &[Form::Synchronised],
    measure: |rank, bytes| latency_with(rank, bytes, |reset, round_trip| rank.time(reset, round_trip)),
    floor: Some(|alone, bytes| Ok(time_copies(alone, bytes, 1)? * 1e6)),
};

pub const BANDWIDTH: Benchmark = Benchmark {
    name: "bandwidth",
    about: "a window of messages in flight one way",
    unit: Unit::MegabytesPerSecond,
    measure: bandwidth,
    floor: Some(|alone, bytes| Ok(megabytes_per_second(bytes, time_copies(alone, bytes, window(bytes))?))),
    ..LATENCY
};

pub const EXCHANGE: Benchmark = Benchmark {
    name: "exchange",
    about: "MPI_Sendrecv, back to back",
    default_sizes: "8,1K,64K,1M,4M,64M",
    measure: exchange,
    floor: None,
    ..LATENCY
};

const DATA: Pattern = Pattern { first_word: 0, offset: 1 };
const SPOILED: Pattern = Pattern { first_word: 0, offset: 0x5555_5555 };

/// Each message of a window has memory of its own, so that all can be checked. Hence large windows are shorter.
fn window(bytes: usize) -> usize {
    ((256 << 20) / bytes).clamp(1, MOST_MESSAGES)
}

fn megabytes_per_second(bytes: usize, seconds_a_window: f64) -> f64 {
    (bytes * window(bytes)) as f64 / seconds_a_window / 1e6
}

type Action<'a> = &'a dyn Fn() -> Result<()>;

/// Rank 1 returns what it received, so the check on rank 0 covers both ways. `time` is as `Rank::time`.
pub fn latency_with(rank: &Rank, bytes: usize, time: impl FnOnce(Action, Action) -> Result<f64>) -> Result<f64> {
    let Rank { gpu, mpi, .. } = rank;
    let buffers = [gpu.allocate(bytes)?, gpu.allocate(bytes)?];
    let [sent, received] = buffers.each_ref().map(|buffer| buffer.all());
    gpu.fill(sent, DATA)?;
    let round_trip = || match mpi.rank {
        0 => mpi.send(sent, 1).and_then(|()| mpi.receive(received, 1)),
        _ => mpi.receive(received, 0).and_then(|()| mpi.send(received, 0)),
    };
    let seconds = time(&|| gpu.fill(received, SPOILED), &round_trip)?;
    gpu.verify(received, DATA)?;
    Ok(seconds / 2.0 * 1e6)
}

fn exchange(rank: &Rank, bytes: usize) -> Result<f64> {
    let Rank { gpu, mpi, .. } = rank;
    let buffers = [gpu.allocate(bytes)?, gpu.allocate(bytes)?];
    let [sent, received] = buffers.each_ref().map(|buffer| buffer.all());
    gpu.fill(sent, Pattern { offset: mpi.rank as u32, ..DATA })?;
    let seconds = rank.time(|| gpu.fill(received, SPOILED), || mpi.shift(received, sent))?;
    gpu.verify(received, Pattern { offset: 1 - mpi.rank as u32, ..DATA })?;
    Ok(seconds * 1e6)
}

fn bandwidth(rank: &Rank, bytes: usize) -> Result<f64> {
    let Rank { gpu, mpi, .. } = rank;
    let buffer = gpu.allocate(bytes * window(bytes))?;
    let (all, peer) = (buffer.all(), 1 - mpi.rank);
    let messages: Vec<_> = all.chunks(bytes).map(|data| Message { data, peer, tag: 1 }).collect();
    // As in OSU, the receiver's answer is one byte of device memory.
    let answer = gpu.allocate(1)?;
    let one_window = || match mpi.rank {
        0 => mpi.exchange(&[], &messages).and_then(|()| mpi.receive(answer.all(), peer)),
        _ => mpi.exchange(&messages, &[]).and_then(|()| mpi.send(answer.all(), peer)),
    };
    let seconds = rank.time(|| gpu.fill(all, if mpi.rank == 0 { DATA } else { SPOILED }), one_window)?;
    gpu.verify(all, DATA)?;
    Ok(megabytes_per_second(bytes, seconds))
}

/// The seconds for `count` device-to-device copies and one synchronisation.
fn time_copies(alone: &Alone, bytes: usize, count: usize) -> Result<f64> {
    let gpu = &alone.gpu;
    let buffers = [gpu.allocate(bytes * count)?, gpu.allocate(bytes * count)?];
    let [from, to] = buffers.each_ref().map(|buffer| buffer.all());
    gpu.fill(from, DATA)?;
    let seconds = alone.time(|| gpu.fill(to, SPOILED), || gpu.copy_all(to.chunks(bytes).zip(from.chunks(bytes))))?;
    gpu.verify(to, DATA)?;
    Ok(seconds)
}
