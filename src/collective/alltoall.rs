//! A blocking reduction by kernel where no rank can map another's memory, as on OpenCL. The stock alltoall brings each
//! rank its share of every input, the kernel reduces those, and a second stock collective hands the results round.

use super::plan::{Contribution, MOST_RANKS};
use super::series::Series;
use super::shape::Shape;
use super::slots::{Slots, Stage};
use super::{until, wait_for};
use crate::datatype::Elements;
use crate::device;
use crate::engine::reduce::{ReduceArgs, Reduction, Scan};
use crate::engine::{Block, DeviceAddress, Engine, Kernel};
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::{Call, Form, Kind, Outcome, Stock, checked};
use crate::{settings, stats, warn};
use arrayvec::ArrayVec;
use bytemuck::Zeroable;
use std::ops::Range;

/// Shares are a multiple of this, which keeps them aligned for the kernel's widest word.
const SHARE_GRAIN: usize = 16;

/// A rank that is ready to take this route.
pub struct ByAlltoall<'a> {
    shape: &'a Shape,
    reduction: Reduction,
    engine: &'static Engine,
    /// Device memory that holds a piece, twice.
    piece: Block,
    shares: Block,
}

impl<'a> ByAlltoall<'a> {
    pub fn new(shape: &'a Shape, is_host: bool) -> Option<Self> {
        (!is_host && shape.call.kind.reduces() && shape.bytes() >= settings::REDUCE_BY_ALLTOALL.bytes())
            .then_some(())?;
        let engine_of = |buffer: &Elements| {
            let at = DeviceAddress::locate(buffer.address)?.ok()?;
            (buffer.is_contiguous() && at.holds(buffer.bytes())).then_some(at.engine)
        };
        let engine = engine_of(&shape.input?).filter(|engine| engine.runtime.ipc().is_err())?;
        shape.output.is_none_or(|output| engine_of(&output) == Some(engine)).then_some(())?;
        let reduction = shape.reduction().filter(|_| engine.kernel(Kernel::Reduce).is_ok())?;
        let room = settings::REDUCE_PIECE.bytes().next_multiple_of(SHARE_GRAIN) + MOST_RANKS * SHARE_GRAIN;
        Some(ByAlltoall { shape, reduction, engine, piece: engine.scratch(room)?, shares: engine.scratch(room)? })
    }

    /// Takes the series' next number, in place of the direct route. `None` unless all ranks come this way.
    pub async fn run(&self, series: &Series, stock: &Stock) -> Option<Outcome> {
        let (number, bytes) = (series.take_number(), self.shape.bytes());
        until(|| series.is_turn_of(number)).await;
        let Some(ranks) = wait_for(|| series.ranks()).await else {
            series.pass(number);
            return None;
        };
        let (gpu, takes_turns) = (self.engine.info.identity, self.engine.takes_turns().into());
        let own = Contribution { bytes, gpu, takes_turns, is_by_alltoall: 1, ..Contribution::zeroed() };
        let control = wait_for(|| series.try_post(number, &own, None, 0, ranks)).await;
        // Where ranks take turns on a GPU, each kernel and each copy within it would cost a switch.
        let (mut all_agree, mut sliced_gpus) = (true, ArrayVec::<u64, MOST_RANKS>::new());
        for rank in ranks {
            let mut agrees = |theirs: Contribution| {
                let is_shared = sliced_gpus.contains(&theirs.gpu);
                sliced_gpus.extend((theirs.takes_turns != 0).then_some(theirs.gpu));
                theirs.is_by_alltoall != 0 && theirs.bytes == bytes && !is_shared
            };
            all_agree =
                all_agree && wait_for(|| rank.has_posted(number)).await && agrees(rank.slot(number).contribution.get());
        }
        control.advance(number, Stage::Left);
        all_agree.then(|| self.reduce(stock))
    }

    /// A rank whose GPU fails goes on with the collectives, and tells the others at the end.
    fn reduce(&self, stock: &Stock) -> Outcome {
        let (Shape { call, group, .. }, piece, shares) = (self.shape, self.piece.address(), self.shares.address());
        let exchange = |kind, from, to, bytes| {
            // SAFETY: the callers below give buffers that hold `bytes` for each rank, or in all for the allreduce.
            checked(unsafe { stock.call(&Call::on_bytes(kind, call.comm, from, to, bytes), Form::Blocking) })
        };
        let way_back = if self.shape.scan() == Scan::None { Kind::Allgather } else { Kind::Alltoall };
        let (total, step) = (self.shape.bytes(), settings::REDUCE_PIECE.bytes().next_multiple_of(SHARE_GRAIN));
        let (mut on_gpu, mut in_mpi) = (Ok(()), Ok(()));
        for bytes in (0..total).step_by(step).map(|start| start..total.min(start + step)) {
            let share = bytes.len().div_ceil(group.size).next_multiple_of(SHARE_GRAIN);
            on_gpu = on_gpu.and_then(|()| self.fetch(&bytes));
            in_mpi = in_mpi.and(exchange(Kind::Alltoall, piece, shares, share));
            on_gpu = on_gpu.and_then(|()| self.reduce_shares(share));
            in_mpi = in_mpi.and(exchange(way_back, shares, piece, share));
            on_gpu = on_gpu.and_then(|()| self.deliver(&bytes));
        }
        if let Err(error) = &on_gpu {
            warn!(
                "a reduction failed: {error}. Look for a fault in an earlier kernel, or a buffer freed while in use."
            );
        }
        let (has_failed, mut any_has_failed) = (u8::from(on_gpu.is_err() || in_mpi.is_err()), 0u8);
        exchange(Kind::Allreduce, &raw const has_failed as usize, &raw mut any_has_failed as usize, 1)?;
        stats::ALLTOALL_REDUCTIONS.add(1);
        if any_has_failed == 0 { Ok(()) } else { Err(MPI_ERR_OTHER) }
    }

    fn fetch(&self, bytes: &Range<usize>) -> device::Result<()> {
        let (engine, piece) = (self.engine, self.piece.address());
        // SAFETY: both ends are device memory.
        self.shape.input.map_or(Ok(()), |input| unsafe { engine.copy(piece, input.address + bytes.start, bytes.len()) })
    }

    /// A total goes to the first share, and the results of a scan replace their inputs.
    fn reduce_shares(&self, share: usize) -> device::Result<()> {
        let (shares, scan) = (self.shares.address(), self.shape.scan());
        let inputs = (0..self.shape.group.size).map(|rank| shares + rank * share);
        let outputs = inputs.clone().map(|at| if scan == Scan::Exclusive && at == shares { 0 } else { at });
        let outputs = outputs.take(if scan == Scan::None { 1 } else { MOST_RANKS });
        let args = ReduceArgs::new(self.reduction, scan, share / self.reduction.element().extent(), inputs, outputs);
        // SAFETY: the operands lie in the scratch.
        unsafe { self.engine.reduce(&args) }
    }

    /// In place this overwrites only bytes that have been fetched.
    fn deliver(&self, bytes: &Range<usize>) -> device::Result<()> {
        let (block, extent) = (self.shape.block(self.shape.group.rank), self.reduction.element().extent());
        let (start, end) = (bytes.start.max(block.start * extent), bytes.end.min(block.end * extent));
        let Some(output) = self.shape.output.filter(|_| start < end) else { return Ok(()) };
        let (to, from) = (output.address + start - block.start * extent, self.piece.address() + start - bytes.start);
        // SAFETY: both ends are device memory.
        unsafe { self.engine.copy(to, from, end - start) }
    }
}
