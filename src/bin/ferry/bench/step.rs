//! Time steps of one small kernel and one MPI call, and the forms in which a program can write a step.

use super::Benchmark;
use super::gpu::{Pattern, Span};
use super::mpi::Mpi;
use super::mpi::collectives::Collective::Allreduce;
use super::rank::Rank;
use super::report::Unit;
use anyhow::Result;
use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Form {
    /// A device synchronise comes before MPI. Only this form runs on the stock transports too
    Synchronised,
    /// The program copies to and from the host, and gives MPI no device memory
    ByHand,
    /// The communicator is ordered on the stream
    Ordered,
    /// The same, captured once and replayed
    Graph,
}

impl Form {
    pub fn is_ordered(self) -> bool {
        matches!(self, Form::Ordered | Form::Graph)
    }
}

pub const SENDRECV: Benchmark = Benchmark {
    name: "step-sendrecv",
    about: "a small kernel, then MPI_Sendrecv round a ring",
    unit: Unit::Microseconds,
    default_sizes: "8,1K,64K,1M",
    default_ranks: Some(&[2, 4]),
    collective: false,
    forms: &[Form::Synchronised, Form::Ordered, Form::Graph],
    measure: sendrecv,
    floor: None,
};

pub const ALLREDUCE: Benchmark = Benchmark {
    name: "step-allreduce",
    about: "a small kernel, then a sum of 32-bit integers",
    collective: true,
    measure: allreduce,
    ..SENDRECV
};

/// It is even, so that a step may swap two buffers.
const STEPS_IN_GRAPH: usize = 20;

/// It changes every byte of a word.
const INCREMENT: usize = 0x9e37_79b1;

/// `AdvanceArgs` of bench.cu.
#[repr(C)]
struct Advance {
    to: u64,
    from: u64,
    words: u64,
    factor: u64,
    increment: u64,
}

impl Rank {
    /// The microseconds that a step takes, and how many were taken in all. `step` is given its number.
    pub fn time_steps(&self, mut step: impl FnMut(usize) -> Result<()>) -> Result<(f64, usize)> {
        let (gpu, mut taken) = (&self.gpu, 0);
        let graph = (self.form == Form::Graph)
            .then(|| gpu.capture(|| (0..STEPS_IN_GRAPH).try_for_each(&mut step)))
            .transpose()?;
        let steps_at_once = if graph.is_some() { STEPS_IN_GRAPH } else { 1 };
        let advance = || {
            taken += steps_at_once;
            // SAFETY: what the steps name outlives this call, which ends with a synchronise.
            graph.as_ref().map_or_else(|| step(taken - 1), |graph| unsafe { graph.replay() })
        };
        Ok((1e6 * self.time_until(advance, || gpu.synchronize_stream())? / steps_at_once as f64, taken))
    }

    /// MPI for the buffers of the kernels that have been launched.
    pub fn after_kernels(&self) -> Result<&Mpi> {
        match &self.ordered {
            Some(ordered) => Ok(ordered),
            None => Ok(self.gpu.runtime.synchronize_device().map(|()| &self.mpi)?),
        }
    }
}

/// What a rank sends is `factor` times what it last received, plus `INCREMENT`. So an error in any step lasts to the end.
fn measure(
    rank: &Rank,
    bytes: usize,
    factor: u32,
    call: impl Fn(&Mpi, Span, Span) -> Result<()>,
    offset_after: impl Fn(usize) -> usize,
) -> Result<f64> {
    let (gpu, words) = (&rank.gpu, bytes.div_ceil(4));
    let buffers = [gpu.allocate(words * 4)?, gpu.allocate(words * 4)?];
    let [sent, received] = buffers.each_ref().map(|buffer| buffer.all());
    let pattern_after = |steps| Pattern { first_word: 0, offset: offset_after(steps) as u32 };
    let args = Advance {
        to: sent.address,
        from: received.address,
        words: words as u64,
        factor: factor.into(),
        increment: INCREMENT as u64,
    };
    gpu.fill(received, pattern_after(0))?;
    let (microseconds, steps) = rank.time_steps(|_| {
        // SAFETY: the struct is the kernel's, and the buffers outlive the steps.
        unsafe { gpu.launch(c"bench_advance", words, &args) }?;
        call(rank.after_kernels()?, received, sent)
    })?;
    gpu.verify(received, pattern_after(steps)).map(|()| microseconds)
}

fn sendrecv(rank: &Rank, bytes: usize) -> Result<f64> {
    let Mpi { rank: own, size, .. } = rank.mpi;
    measure(rank, bytes, 1, Mpi::shift, |steps| (((own + steps * (size - 1)) % size) << 24) + steps * INCREMENT)
}

/// The factors add up to one.
fn allreduce(rank: &Rank, bytes: usize) -> Result<f64> {
    let Mpi { rank: own, size, .. } = rank.mpi;
    let factor = if own == 0 { 3_u32.wrapping_sub(2 * size as u32) } else { 2 };
    measure(rank, bytes, factor, |mpi, to, from| mpi.collective(Allreduce, to, from), |steps| steps * size * INCREMENT)
}
