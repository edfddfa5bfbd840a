//! Applies an accumulate or a compare-and-swap at its target. One runs at a time, to its end, which makes it atomic.

use super::message::{Header, Opcode};
use super::staging::{self, Staging};
use crate::engine::reduce::{ReduceArgs, Reduction, Scan};
use crate::engine::{Block, DeviceAddress, Kernel, StreamKind};
use crate::ompi::osc::{Data, ERR_OP, Operator, Outcome};
use crate::{node, ompi, settings, stats};

/// The most that the kernel takes at a time.
pub const SCRATCH_BYTES: usize = 4 << 20;

/// An accumulate that the kernel can do.
pub struct OnDevice {
    scratch: Block,
    reduction: Reduction,
    operand: Data,
    target: DeviceAddress,
}

impl OnDevice {
    fn plan(header: &Header, target: &Data) -> Option<OnDevice> {
        let (operator, bytes) = (Operator::predefined(header.opcode.0)?, header.operand_bytes);
        let data = target
            .piece(0..bytes)
            .filter(|_| (settings::WINDOW_KERNEL_BYTES.bytes()..=SCRATCH_BYTES).contains(&bytes))?;
        let reduction = ompi::get()?.reduction(operator.handle(), data.datatype().address())?;
        let target = DeviceAddress::locate(data.contiguous_start()?)?.ok().filter(|at| at.suits_kernels(bytes))?;
        let scratch = target.engine.kernel(Kernel::Reduce).ok().and_then(|_| target.engine.scratch(bytes))?;
        // SAFETY: the scratch has room, and is kept with it.
        Some(OnDevice { operand: unsafe { data.at(scratch.address()) }, scratch, reduction, target })
    }

    /// `None` if the kernel did not start.
    fn run(&self) -> Option<Outcome> {
        let DeviceAddress { engine, address, .. } = self.target;
        let args = ReduceArgs::new(
            self.reduction,
            Scan::None,
            self.operand.count(),
            [address, self.scratch.address()],
            [address],
        );
        // SAFETY: both are in this GPU's memory, and the wait below outlasts the kernel.
        let completion = unsafe { engine.queue_reduce(StreamKind::Main, &args, false) }.ok()?;
        node::note_gpu_use(engine);
        node::flush();
        stats::WINDOW_REDUCED_BYTES.add(self.operand.bytes());
        Some(super::wait_for(|| completion.outcome()))
    }
}

/// Where the origin's data arrives.
pub enum Operand {
    Host(Staging),
    Device(OnDevice),
}

fn reduce_on_host(operand: &Staging, operator: i32, target: &Data, old: Option<&Staging>) -> Outcome {
    if operator == Operator::REPLACE {
        return operand.copy_to(target);
    }
    // SAFETY: each staging outlives the call that takes its data.
    unsafe {
        let new = Staging::copy_of(&old.map_or(*target, |old| old.data()))?;
        operand.data().reduce_into(&new.data(), Operator::predefined(operator).ok_or(ERR_OP)?)?;
        new.copy_to(target)
    }
}

impl Operand {
    pub fn reserve(header: &Header, target: &Data) -> Outcome<Operand> {
        let element = target.datatype().element();
        let on_host = || Staging::new(element, header.operand_bytes.div_ceil(element.size())).map(Operand::Host);
        OnDevice::plan(header, target).map_or_else(on_host, |device| Ok(Operand::Device(device)))
    }

    /// # Safety
    /// It is used only while `self` lives.
    pub unsafe fn data(&self) -> Data {
        match self {
            // SAFETY: the caller's promise.
            Operand::Host(staging) => unsafe { staging.data() },
            Operand::Device(device) => device.operand,
        }
    }

    /// Returns what the target held before, if the origin wants it.
    pub fn apply(&self, header: &Header, target: &Data) -> Outcome<Option<Staging>> {
        let old = (header.wants_result != 0).then(|| Staging::copy_of(target)).transpose()?;
        match (self, header.opcode) {
            (Operand::Host(operand), Opcode::COMPARE_AND_SWAP) => {
                // SAFETY: the operand has arrived, and `old` has been read.
                let (both, old) = unsafe { (operand.bytes(), old.as_ref().map(|old| old.bytes())) };
                let (new, expected) = both.split_at(both.len() / 2);
                if old == Some(expected) {
                    // SAFETY: it is one value of the target's type.
                    staging::copy(&unsafe { target.at(new.as_ptr() as usize) }, target)?;
                }
            }
            (_, Opcode(Operator::NO_OP)) => {}
            (Operand::Host(operand), Opcode(operator)) => reduce_on_host(operand, operator, target, old.as_ref())?,
            (Operand::Device(device), Opcode(operator)) => device.run().unwrap_or_else(|| {
                reduce_on_host(&Staging::copy_of(&device.operand)?, operator, target, old.as_ref())
            })?,
        }
        Ok(old)
    }
}
