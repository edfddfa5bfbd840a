//! Applies an accumulate or a compare-and-swap at its target. One runs at a time, to its end, which makes it atomic.

use super::message::{Header, Opcode};
use super::staging::{self, Staging};
use crate::device::reduce::{Fold, ReduceArgs, Reducer, Reduction};
use crate::device::{Gpu, Status};
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::osc::{self, Data, ERR_OP, Operator, Outcome};
use crate::transport::DeviceAddress;
use crate::transport::with_node;
use crate::{ompi, settings, stats};
use parking_lot::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

/// The most that the kernel takes at a time.
pub const SCRATCH_BYTES: usize = 4 << 20;

/// Device memory for one operand, made at a GPU's first long accumulate.
struct Scratch {
    gpu: &'static Gpu,
    address: usize,
    is_taken: AtomicBool,
}

impl Scratch {
    fn on(gpu: &'static Gpu) -> Option<&'static Scratch> {
        static ALL: Mutex<Vec<&Scratch>> = Mutex::new(Vec::new());
        let mut all = ALL.lock();
        if !all.iter().any(|scratch| std::ptr::eq(scratch.gpu, gpu)) {
            let address = gpu.allocate(SCRATCH_BYTES).ok()?;
            all.push(Box::leak(Box::new(Scratch { gpu, address, is_taken: AtomicBool::new(false) })));
        }
        all.iter().copied().find(|scratch| std::ptr::eq(scratch.gpu, gpu))
    }
}

/// An accumulate that the kernel can do.
pub struct OnDevice {
    scratch: &'static Scratch,
    reducer: Reducer,
    reduction: Reduction,
    operand: Data,
    target: usize,
}

impl OnDevice {
    fn plan(header: &Header, target: &Data) -> Option<OnDevice> {
        let (operator, bytes) = (Operator::predefined(header.opcode.0)?, header.operand_bytes);
        let target = target
            .piece(0..bytes)
            .filter(|_| (settings::WINDOW_KERNEL_BYTES.bytes()..=SCRATCH_BYTES).contains(&bytes))?;
        let reduction = ompi::get()?.reduction(operator.handle(), target.datatype().handle().0)?;
        let DeviceAddress { gpu, allocation, address } = DeviceAddress::locate(target.contiguous_start()?)?.ok()?;
        // A kernel that strays from an allocation takes the application's context down.
        if allocation.is_managed || !allocation.contains(address, bytes) {
            return None;
        }
        let (reducer, scratch) = (Reducer::on(gpu).ok()?, Scratch::on(gpu)?);
        // SAFETY: the scratch has room, and is taken before it is used.
        Some(OnDevice { scratch, reducer, reduction, operand: unsafe { target.at(scratch.address) }, target: address })
    }

    /// `None` if the kernel did not start.
    fn run(&self) -> Option<Outcome> {
        let (inputs, count) = ([self.target, self.scratch.address], self.operand.count());
        let args = ReduceArgs::new(self.reduction, Fold::Total, count, inputs, [self.target]);
        // SAFETY: both are in this GPU's memory, and the wait below outlasts the kernel.
        let launch = |stream| unsafe { self.reducer.launch(&args, stream) };
        let completion = with_node(|node| node.enqueue(self.scratch.gpu, launch))?.ok()?;
        stats::WINDOW_REDUCED_BYTES.add(self.operand.bytes());
        loop {
            match with_node(|node| node.status(&completion))? {
                Status::Pending => osc::progress(),
                Status::Done => return Some(Ok(())),
                Status::Failed => return Some(Err(MPI_ERR_OTHER)),
            }
        }
    }
}

/// Where the origin's data arrives.
pub enum Operand {
    Host(Staging),
    Device(OnDevice),
}

impl Drop for Operand {
    fn drop(&mut self) {
        if let Operand::Device(device) = self {
            device.scratch.is_taken.store(false, Release);
        }
    }
}

fn reduce_on_host(operand: &Data, operator: i32, target: &Data, old: Option<&Staging>) -> Outcome {
    if operator == Operator::REPLACE {
        return staging::copy(operand, target);
    }
    let new = Staging::copy_of(&old.map_or(*target, Staging::data))?;
    operand.reduce_into(&new.data(), Operator::predefined(operator).ok_or(ERR_OP)?)?;
    staging::copy(&new.data(), target)
}

impl Operand {
    /// `None` while another accumulate has the scratch.
    pub fn reserve(header: &Header, target: &Data) -> Option<Outcome<Operand>> {
        if let Some(device) = OnDevice::plan(header, target) {
            return (!device.scratch.is_taken.swap(true, Acquire)).then(|| Ok(Operand::Device(device)));
        }
        let element = target.datatype().element();
        Some(Staging::new(element, header.operand_bytes.div_ceil(element.size())).map(Operand::Host))
    }

    pub fn data(&self) -> Data {
        match self {
            Operand::Host(staging) => staging.data(),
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
            (Operand::Host(operand), Opcode(operator)) => {
                reduce_on_host(&operand.data(), operator, target, old.as_ref())?
            }
            (Operand::Device(device), Opcode(operator)) => device.run().unwrap_or_else(|| {
                reduce_on_host(&Staging::copy_of(&device.operand)?.data(), operator, target, old.as_ref())
            })?,
        }
        Ok(old)
    }
}
