//! Launches that write their own completion (kernels/signal.h). That saves a call, and the stream's wait for their end.

use super::Engine;
use crate::device::Backend;
use crate::settings;

/// All zero is none.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Signal {
    pub state: usize,
    pub done: usize,
    pub number: u64,
    pub fence: usize,
}

/// As in the kernels.
#[derive(Clone, Copy)]
pub(super) enum Fence {
    Device = 1,
    System,
}

impl Engine {
    /// Whether hosts may rely on what a kernel has written before it has ended. AMD does not promise that.
    pub(super) fn trusts_running_kernels(&self) -> bool {
        settings::RESIDENT.or_auto(self.runtime.backend() == Backend::Cuda)
    }

    /// After which all of the node's GPUs see a kernel's writes.
    pub(super) fn fence(&self) -> Fence {
        if self.knows_other_gpus() { Fence::System } else { Fence::Device }
    }

    /// Device memory in which so many streams count the blocks that have ended.
    #[cold]
    pub(super) fn new_counters<const COUNT: usize>(&self) -> Option<[usize; COUNT]> {
        let (zeros, start) = ([0_u32; COUNT], self.allocate(COUNT * size_of::<u32>()).ok()?);
        // SAFETY: both are that long.
        unsafe { self.copy(start, zeros.as_ptr() as usize, size_of_val(&zeros)) }.ok()?;
        Some(std::array::from_fn(|index| start + index * size_of::<u32>()))
    }
}
