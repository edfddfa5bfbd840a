//! An issuer's part of a direct collective: it maps the buffers, and queues the kernels or the copies.

use super::plan::{Contribution, Plan};
use super::shape::Shape;
use crate::Lock;
use crate::device::{Error, Result};
use crate::engine::reduce::{ReduceArgs, Reduction, Scan};
use crate::engine::{Completion, Engine, Kernel, Reach, SharedCompletion, StreamKind};
use crate::node::{self, Lease, SharedAddress};
use crate::ompi::coll::Kind;

/// Kept from one collective to the next, so that none allocates.
#[derive(Default)]
struct Lists {
    /// For each rank, an address on the issuer's GPU, or zero.
    inputs: Vec<usize>,
    outputs: Vec<usize>,
    leases: Vec<Lease>,
    completions: Vec<Completion>,
}

static SPARE_LISTS: Lock<Vec<Lists>> = Lock::new(Vec::new());

pub struct Issue<'a> {
    engine: &'static Engine,
    shape: &'a Shape,
    plan: &'a Plan,
    reduction: Option<Reduction>,
    lists: Lists,
    /// For the launches.
    stream: StreamKind,
}

impl<'a> Issue<'a> {
    /// Without a reduction it copies. It must be kept until the work has ended.
    pub fn new(engine: &'static Engine, shape: &'a Shape, plan: &'a Plan, reduction: Option<Reduction>) -> Self {
        Issue {
            engine,
            shape,
            plan,
            reduction,
            lists: SPARE_LISTS.lock().pop().unwrap_or_default(),
            stream: StreamKind::Main,
        }
    }

    /// Comes before any `follow`, and needs the kernel loaded.
    pub fn follow_default_stream(&mut self) {
        self.stream = StreamKind::Blocking;
    }

    /// Has the GPU wait for earlier work before it starts a reduction. `false` leaves that to the caller.
    pub fn follow(&mut self, earlier: &SharedCompletion) -> bool {
        let kind = if self.stream == StreamKind::Main { StreamKind::Waiting } else { self.stream };
        let is_waiting =
            self.engine.has_loaded(Kernel::Reduce) && node::wait_on_gpu(self.engine, kind, earlier).is_ok();
        self.stream = if is_waiting { kind } else { self.stream };
        is_waiting
    }

    /// Does what may fail without touching any data.
    pub fn prepare(&mut self, contributions: impl Iterator<Item = Contribution>) -> Result<()> {
        self.reduction
            .map(|_| self.engine.kernel(Kernel::Reduce))
            .filter(|kernel| !matches!(kernel, Err(Error::Busy)))
            .transpose()?;
        for (rank, Contribution { input, output, .. }) in contributions.enumerate() {
            let (input_bytes, output_bytes) = self.lengths(rank);
            let input = self.map(&input, input_bytes)?;
            let writes = self.plan.writes(self.shape.group.rank, rank);
            let output = if writes { self.map(&output, output_bytes)? } else { 0 };
            self.lists.inputs.push(input);
            self.lists.outputs.push(output);
        }
        Ok(())
    }

    /// How far the work may reach into a rank's input, and into its output.
    fn lengths(&self, rank: usize) -> (usize, usize) {
        let (kind, one, all) = (self.shape.call.kind, self.shape.bytes(), self.shape.bytes() * self.shape.group.size);
        match self.reduction.map(|reduction| reduction.element()) {
            Some(element) => {
                let received = if kind.scatters() { self.shape.block(rank).len() } else { self.shape.count };
                (element.span(self.shape.count), element.span(received))
            }
            None => (if kind == Kind::Alltoall { all } else { one }, if kind == Kind::Bcast { one } else { all }),
        }
    }

    fn map(&mut self, shared: &SharedAddress, bytes: usize) -> Result<usize> {
        // An own buffer is on this GPU, or the rank would not have posted.
        if shared.address == 0 || node::joined().is_some_and(|own| own.key() == shared.owner) {
            return Ok(shared.address);
        }
        let lease = node::map(self.engine, shared, bytes);
        let address = lease.as_ref().filter(|lease| lease.suits_kernels).map(|lease| lease.address);
        self.lists.leases.extend(lease);
        address.ok_or_else(|| Error::Unavailable("a rank's buffer cannot be mapped".into()))
    }

    /// After `prepare`. Work may have been queued even if this fails.
    pub fn start(&mut self) -> Result<()> {
        node::note_gpu_use(self.engine);
        match self.reduction {
            Some(reduction) if self.shape.call.kind.scatters() => self.reduce_blocks(reduction),
            Some(reduction) => self.reduce_share(reduction),
            None => self.copy(),
        }
    }

    fn reduce_share(&mut self, reduction: Reduction) -> Result<()> {
        let share = self.plan.share(self.shape.group.rank, self.shape.count);
        let skip =
            |address: &usize| if *address == 0 { 0 } else { address + share.start * reduction.element().extent() };
        let (inputs, outputs) = (self.lists.inputs.iter().map(skip), self.lists.outputs.iter().map(skip));
        let args = ReduceArgs::new(reduction, self.shape.scan(), share.len(), inputs, outputs);
        if share.is_empty() { Ok(()) } else { self.launch(&args) }
    }

    fn reduce_blocks(&mut self, reduction: Reduction) -> Result<()> {
        for rank in 0..self.shape.group.size {
            let (block, front) = (self.shape.block(rank), self.lists.outputs[rank]);
            if front != 0 {
                let extent = reduction.element().extent();
                let stays = self.plan.leaves_block_in_place(rank, &block);
                let overtakes_input = front == self.lists.inputs[rank] && block.start > 0 && !stays;
                let step = if overtakes_input { block.start } else { block.len().max(1) };
                for start in block.clone().step_by(step) {
                    let output = front + (if stays { start } else { start - block.start }) * extent;
                    let inputs = self.lists.inputs.iter().map(|input| input + start * extent);
                    let count = step.min(block.end - start);
                    self.launch(&ReduceArgs::new(reduction, Scan::None, count, inputs, [output]))?;
                }
            }
        }
        Ok(())
    }

    fn launch(&mut self, args: &ReduceArgs) -> Result<()> {
        if !self.engine.has_loaded(Kernel::Reduce) {
            // The CPU gives the same bits as the kernel would. The completion tells that data may have changed.
            self.lists.completions.push(self.engine.submit(StreamKind::Main, |_| Ok(()))?);
            // SAFETY: the operands are leased.
            return unsafe { args.run_on_host(self.engine) };
        }
        // SAFETY: the operands are leased, and no rank leaves the collective before the kernel has ended.
        let completion = unsafe { self.engine.queue_reduce(self.stream, args) }?;
        // Launches end in order.
        self.lists.completions.clear();
        self.lists.completions.push(completion);
        Ok(())
    }

    fn copy(&mut self) -> Result<()> {
        let Lists { inputs, outputs, completions, .. } = &mut self.lists;
        let (kind, bytes) = (self.shape.call.kind, self.shape.bytes());
        for (receiver, output) in outputs.iter().enumerate().filter(|(_, output)| **output != 0) {
            // Each receiver starts with another sender, which spreads the load over the links between GPUs.
            for sender in (receiver..inputs.len()).chain(0..receiver).filter(|sender| inputs[*sender] != 0) {
                let to = output + if kind == Kind::Bcast { 0 } else { sender * bytes };
                let from = inputs[sender] + if kind == Kind::Alltoall { receiver * bytes } else { 0 };
                if to != from {
                    // SAFETY: as for a launch. An issuer writes only for ranks on its own GPU.
                    completions.push(unsafe { self.engine.queue_copy(to, from, bytes, Reach::IntoOwnMemory) }?);
                }
            }
        }
        Ok(())
    }

    /// Of all that was queued.
    pub fn completions(&self) -> &[Completion] {
        &self.lists.completions
    }
}

impl Drop for Issue<'_> {
    fn drop(&mut self) {
        let Lists { inputs, outputs, leases, completions } = &mut self.lists;
        leases.clear();
        inputs.clear();
        outputs.clear();
        completions.clear();
        SPARE_LISTS.lock().push(std::mem::take(&mut self.lists));
    }
}
