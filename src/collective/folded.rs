//! A blocking reduction by kernel where no rank can map another's memory, as on OpenCL. The stock alltoall brings each
//! rank its share of every input, the kernel folds those, and a second stock collective hands the results round.

use super::lane::{Lane, Stage};
use super::plan::{MOST_RANKS, Offer};
use super::shape::Shape;
use super::{direct, until, wait_for};
use crate::datatype::Elements;
use crate::device::reduce::{Fold, ReduceArgs, Reducer, Reduction};
use crate::device::{self, Gpu, Stream};
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::{Call, Form, Kind, Outcome, Stock, checked};
use crate::transport::{DeviceAddress, SharedAddress, takes_turns, with_node};
use crate::{settings, stats, warn};
use arrayvec::ArrayVec;
use parking_lot::Mutex;
use std::ops::Range;

/// Shares are a multiple of this, which keeps them aligned for the kernel's widest word.
const SHARE_GRAIN: usize = 16;

/// A stream, and two buffers on the device that each hold a piece.
#[derive(Clone, Copy)]
struct Workspace {
    gpu: &'static Gpu,
    stream: Stream,
    piece: usize,
    shares: usize,
}

/// There are as many as threads have reduced at a time.
static SPARE: Mutex<Vec<Workspace>> = Mutex::new(Vec::new());

impl Workspace {
    fn take(gpu: &'static Gpu) -> device::Result<Workspace> {
        let mut spare = SPARE.lock();
        if let Some(index) = spare.iter().position(|workspace| std::ptr::eq(workspace.gpu, gpu)) {
            return Ok(spare.swap_remove(index));
        }
        let room = settings::REDUCE_PIECE.bytes().next_multiple_of(SHARE_GRAIN) + MOST_RANKS * SHARE_GRAIN;
        let stream = gpu.enter().and_then(|_entered| gpu.runtime.create_stream())?;
        gpu.allocate(2 * room).map(|piece| Workspace { gpu, stream, piece, shares: piece + room })
    }
}

/// A rank that is ready to take this route.
pub struct Folder<'a> {
    shape: &'a Shape,
    reduction: Reduction,
    reducer: Reducer,
    workspace: Workspace,
}

impl<'a> Folder<'a> {
    pub fn new(shape: &'a Shape, is_host: bool) -> Option<Folder<'a>> {
        (!is_host && shape.call.kind.reduces() && shape.bytes() >= settings::REDUCE_FOLD.bytes()).then_some(())?;
        let gpu_of = |buffer: &Elements| {
            let at = DeviceAddress::locate(buffer.address)?.ok()?;
            (buffer.is_contiguous() && at.allocation.contains(at.address, buffer.bytes())).then_some(at.gpu)
        };
        let gpu = gpu_of(&shape.input?).filter(|gpu| !gpu.runtime.shares_memory())?;
        shape.output.is_none_or(|output| gpu_of(&output).is_some_and(|other| std::ptr::eq(gpu, other))).then_some(())?;
        let (reduction, reducer) = (direct::reduction_of(shape)?, Reducer::on(gpu).ok()?);
        Some(Folder { shape, reduction, reducer, workspace: Workspace::take(gpu).ok()? })
    }

    /// Takes the lane's next number, in place of the direct route. `None` unless all ranks come this way.
    pub async fn run(&self, lane: &Lane, stock: &Stock) -> Option<Outcome> {
        let (number, bytes) = (lane.take_number(), self.shape.bytes());
        let nowhere = with_node(|node| SharedAddress::nowhere(node.key()));
        until(|| lane.is_turn_of(number)).await;
        let (Some(input), Some(seats)) = (nowhere, wait_for(|| lane.seats()).await) else {
            lane.pass(number);
            return None;
        };
        let gpu = self.workspace.gpu;
        let own = Offer {
            bytes,
            gpu: gpu.info.identity,
            takes_turns: takes_turns(gpu),
            folds: true,
            after: None,
            input,
            output: input,
        };
        let post = wait_for(|| lane.try_post(number, &own, 0, seats)).await;
        // Where ranks take turns on a GPU, each kernel and each copy within it would cost a switch.
        let (mut all_fold, mut sliced_gpus) = (true, ArrayVec::<u64, MOST_RANKS>::new());
        for seat in seats {
            let mut agrees = |offer: Offer| {
                let is_shared = sliced_gpus.contains(&offer.gpu);
                sliced_gpus.extend(offer.takes_turns.then_some(offer.gpu));
                offer.folds && offer.bytes == bytes && !is_shared
            };
            all_fold = all_fold && wait_for(|| seat.has_posted(number)).await && agrees(seat.post(number).offer.get());
        }
        post.advance(Stage::Left);
        all_fold.then(|| self.reduce(stock))
    }

    /// A rank whose GPU fails goes on with the collectives, and tells the others at the end.
    fn reduce(&self, stock: &Stock) -> Outcome {
        let (Shape { call, group, .. }, Workspace { piece, shares, .. }) = (self.shape, self.workspace);
        let exchange = |kind, from, to, bytes| {
            // SAFETY: the callers below give buffers that hold `bytes` for each rank, or in all for the allreduce.
            checked(unsafe { stock.call(&Call::on_bytes(kind, call.comm, from, to, bytes), Form::Blocking) })
        };
        let (fold, way_back) = match call.kind {
            Kind::Scan => (Fold::Inclusive, Kind::Alltoall),
            Kind::Exscan => (Fold::Exclusive, Kind::Alltoall),
            _ => (Fold::Total, Kind::Allgather),
        };
        let (total, step) = (self.shape.bytes(), settings::REDUCE_PIECE.bytes().next_multiple_of(SHARE_GRAIN));
        let (mut on_gpu, mut in_mpi) = (Ok(()), Ok(()));
        for bytes in (0..total).step_by(step).map(|start| start..total.min(start + step)) {
            let share = bytes.len().div_ceil(group.size).next_multiple_of(SHARE_GRAIN);
            on_gpu = on_gpu.and_then(|()| self.fetch(&bytes));
            in_mpi = in_mpi.and(exchange(Kind::Alltoall, piece, shares, share));
            on_gpu = on_gpu.and_then(|()| self.fold(fold, share));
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
        stats::FOLDED_REDUCTIONS.add(1);
        if any_has_failed == 0 { Ok(()) } else { Err(MPI_ERR_OTHER) }
    }

    fn fetch(&self, bytes: &Range<usize>) -> device::Result<()> {
        let Workspace { gpu, piece, .. } = self.workspace;
        // SAFETY: both ends are device memory.
        self.shape.input.map_or(Ok(()), |input| unsafe { gpu.copy(piece, input.address + bytes.start, bytes.len()) })
    }

    /// A total goes to the first share, and the results of a scan replace their inputs.
    fn fold(&self, fold: Fold, share: usize) -> device::Result<()> {
        let Workspace { gpu, stream, shares, .. } = self.workspace;
        let inputs = (0..self.shape.group.size).map(|rank| shares + rank * share);
        let outputs = inputs.clone().map(|at| if fold == Fold::Exclusive && at == shares { 0 } else { at });
        let outputs = outputs.take(if fold == Fold::Total { 1 } else { MOST_RANKS });
        let args = ReduceArgs::new(self.reduction, fold, share / self.reduction.element().extent(), inputs, outputs);
        let _entered = gpu.enter()?;
        // SAFETY: the operands lie in the workspace, which is held until the stream is done.
        unsafe { self.reducer.launch(&args, stream) }.and_then(|()| gpu.runtime.synchronize(stream))
    }

    /// In place this overwrites only bytes that have been fetched.
    fn deliver(&self, bytes: &Range<usize>) -> device::Result<()> {
        let (block, extent) = (self.shape.block(self.shape.group.rank), self.reduction.element().extent());
        let (start, end) = (bytes.start.max(block.start * extent), bytes.end.min(block.end * extent));
        let Some(output) = self.shape.output.filter(|_| start < end) else { return Ok(()) };
        let (to, from) = (output.address + start - block.start * extent, self.workspace.piece + start - bytes.start);
        // SAFETY: both ends are device memory.
        unsafe { self.workspace.gpu.copy(to, from, end - start) }
    }
}

impl Drop for Folder<'_> {
    fn drop(&mut self) {
        SPARE.lock().push(self.workspace);
    }
}
