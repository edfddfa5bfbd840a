//! An issuer's part of a direct collective: it maps the buffers, and queues the kernels or the copies.

use super::plan::{Offer, Plan};
use super::shape::Shape;
use crate::device::reduce::{Fold, ReduceArgs, Reducer, Reduction};
use crate::device::{Error, Gpu, Reach, Result};
use crate::ompi::coll::Kind;
use crate::transport::{Completion, Lease, Node, SharedAddress};
use parking_lot::Mutex;

/// Kept from one collective to the next, so that none allocates.
#[derive(Default)]
struct Lists {
    /// For each rank, an address on the issuer's GPU, or zero.
    inputs: Vec<usize>,
    outputs: Vec<usize>,
    leases: Vec<Lease>,
    completions: Vec<Completion>,
}

static SPARE_LISTS: Mutex<Vec<Lists>> = Mutex::new(Vec::new());

pub struct Issue<'a> {
    gpu: &'static Gpu,
    shape: &'a Shape,
    plan: &'a Plan,
    reduction: Option<Reduction>,
    lists: Lists,
    /// The launches go behind waits for other ranks' work.
    is_waiting: bool,
}

impl<'a> Issue<'a> {
    /// Without a reduction it copies. It must end with `release`.
    pub fn new(gpu: &'static Gpu, shape: &'a Shape, plan: &'a Plan, reduction: Option<Reduction>) -> Self {
        Issue { gpu, shape, plan, reduction, lists: SPARE_LISTS.lock().pop().unwrap_or_default(), is_waiting: false }
    }

    /// Has the GPU wait for earlier work before it starts a reduction. `false` leaves that to the caller.
    pub fn follow(&mut self, node: &mut Node, earlier: impl Iterator<Item = Completion>) -> bool {
        self.is_waiting =
            Reducer::loaded_on(self.gpu).is_some() && node.enqueue_after(self.gpu, earlier, |_| Ok(())).is_ok();
        self.is_waiting
    }

    /// Does what may fail without touching any data.
    pub fn prepare(&mut self, node: &mut Node, offers: impl Iterator<Item = Offer>) -> Result<()> {
        self.reduction
            .map(|_| Reducer::on(self.gpu))
            .filter(|reducer| !matches!(reducer, Err(Error::Busy)))
            .transpose()?;
        for (rank, Offer { input, output, .. }) in offers.enumerate() {
            let (input_bytes, output_bytes) = self.lengths(rank);
            let input = self.map(node, &input, input_bytes)?;
            let writes = self.plan.writes(self.shape.group.rank, rank);
            let output = if writes { self.map(node, &output, output_bytes)? } else { 0 };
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

    fn map(&mut self, node: &mut Node, shared: &SharedAddress, bytes: usize) -> Result<usize> {
        // An own buffer is on this GPU, or the rank would not have posted.
        if shared.address == 0 || shared.owner == node.key() {
            return Ok(shared.address);
        }
        let lease = node.map(self.gpu, shared, bytes);
        let address = lease.as_ref().filter(|lease| lease.suits_kernels).map(|lease| lease.address);
        self.lists.leases.extend(lease);
        address.ok_or_else(|| Error::Unavailable("a rank's buffer cannot be mapped".into()))
    }

    /// After `prepare`. Work may have been queued even if this fails.
    pub fn start(&mut self, node: &mut Node) -> Result<()> {
        match self.reduction {
            Some(reduction) if self.shape.call.kind.scatters() => self.reduce_blocks(node, reduction),
            Some(reduction) => self.reduce_share(node, reduction),
            None => self.copy(node),
        }
    }

    fn reduce_share(&mut self, node: &mut Node, reduction: Reduction) -> Result<()> {
        let share = self.plan.share(self.shape.group.rank, self.shape.count);
        let fold = match self.shape.call.kind {
            Kind::Scan => Fold::Inclusive,
            Kind::Exscan => Fold::Exclusive,
            _ => Fold::Total,
        };
        let skip =
            |address: &usize| if *address == 0 { 0 } else { address + share.start * reduction.element().extent() };
        let (inputs, outputs) = (self.lists.inputs.iter().map(skip), self.lists.outputs.iter().map(skip));
        let args = ReduceArgs::new(reduction, fold, share.len(), inputs, outputs);
        if share.is_empty() { Ok(()) } else { self.launch(node, &args) }
    }

    fn reduce_blocks(&mut self, node: &mut Node, reduction: Reduction) -> Result<()> {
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
                    self.launch(node, &ReduceArgs::new(reduction, Fold::Total, count, inputs, [output]))?;
                }
            }
        }
        Ok(())
    }

    fn launch(&mut self, node: &mut Node, args: &ReduceArgs) -> Result<()> {
        let Some(reducer) = Reducer::loaded_on(self.gpu) else {
            // The CPU gives the same bits as the kernel would. The completion tells that data may have changed.
            self.lists.completions.push(node.enqueue(self.gpu, |_| Ok(()))?);
            // SAFETY: the operands are leased.
            return unsafe { args.run_on_host(self.gpu) };
        };
        // SAFETY: the operands are leased, and no rank leaves the collective before the kernel has ended.
        let launch = |stream| unsafe { reducer.launch(args, stream) };
        let completion =
            if self.is_waiting { node.enqueue_after(self.gpu, [], launch) } else { node.enqueue(self.gpu, launch) }?;
        // Launches end in order.
        self.lists.completions.clear();
        self.lists.completions.push(completion);
        Ok(())
    }

    fn copy(&mut self, node: &mut Node) -> Result<()> {
        let Lists { inputs, outputs, completions, .. } = &mut self.lists;
        let (kind, bytes) = (self.shape.call.kind, self.shape.bytes());
        for (receiver, output) in outputs.iter().enumerate().filter(|(_, output)| **output != 0) {
            // Each receiver starts with another sender, which spreads the load over the links between GPUs.
            for sender in (receiver..inputs.len()).chain(0..receiver).filter(|sender| inputs[*sender] != 0) {
                let to = output + if kind == Kind::Bcast { 0 } else { sender * bytes };
                let from = inputs[sender] + if kind == Kind::Alltoall { receiver * bytes } else { 0 };
                if to != from {
                    // SAFETY: as for a launch. An issuer writes only for ranks on its own GPU.
                    completions.push(unsafe { node.copy(self.gpu, to, from, bytes, Reach::IntoOwnMemory) }?);
                }
            }
        }
        Ok(())
    }

    /// Of all that was queued.
    pub fn completions(&self) -> &[Completion] {
        &self.lists.completions
    }

    /// Once the work has ended.
    pub fn release(mut self, node: &mut Node) {
        let Lists { inputs, outputs, leases, completions } = &mut self.lists;
        leases.drain(..).for_each(|lease| node.release(lease));
        inputs.clear();
        outputs.clear();
        completions.clear();
        SPARE_LISTS.lock().push(self.lists);
    }
}
