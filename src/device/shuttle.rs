//! Pinned memory for small blocking copies, on a runtime whose only fast host memory is its own.

use super::gpu::Gpu;
use super::runtime::{Result, Runtime};
use crate::stats;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard, RwLock};
use std::ops::Range;

const BYTES: usize = 64 << 10;

pub struct Shuttle {
    memory: Mutex<&'static mut [u8]>,
    /// The runtime's other pinned memory, which needs no shuttle.
    fast_ranges: RwLock<Vec<Range<usize>>>,
}

impl Shuttle {
    /// For the device that is entered.
    pub fn new(runtime: &dyn Runtime) -> Option<Shuttle> {
        let address = (!runtime.shares_memory()).then(|| runtime.allocate_pinned(BYTES))?.ok()?;
        stats::PINNED_BYTES.add(BYTES);
        // SAFETY: the memory is that long, and lasts as long as the GPU that holds the shuttle.
        let memory = Mutex::new(unsafe { std::slice::from_raw_parts_mut(address as *mut u8, BYTES) });
        Some(Shuttle { memory, fast_ranges: RwLock::default() })
    }

    pub fn note_pinned(&self, range: Range<usize>) {
        self.fast_ranges.write().push(range);
    }

    /// As much of the shuttle as `data` is long. `None` if that is too long or already pinned, or another thread has it.
    fn take_for(&self, data: &[u8]) -> Option<MappedMutexGuard<'_, [u8]>> {
        let is_fast = self.fast_ranges.read().iter().any(|range| range.contains(&(data.as_ptr() as usize)));
        let memory = (!is_fast).then(|| self.memory.try_lock())??;
        MutexGuard::try_map(memory, |memory| memory.get_mut(..data.len())).ok()
    }

    /// A pinned copy of the data. `None` as for `take_for`.
    pub fn load(&self, data: &[u8]) -> Option<MappedMutexGuard<'_, [u8]>> {
        let mut pinned = self.take_for(data)?;
        pinned.copy_from_slice(data);
        Some(pinned)
    }

    /// `None` as for `take_for`.
    pub fn read(&self, gpu: &Gpu, from: usize, data: &mut [u8]) -> Option<Result<()>> {
        let mut pinned = self.take_for(data)?;
        // SAFETY: the host end is the shuttle.
        Some(
            unsafe { gpu.copy(pinned.as_mut_ptr() as usize, from, data.len()) }.map(|()| data.copy_from_slice(&pinned)),
        )
    }
}
