//! Pinned memory for small blocking copies, on a runtime whose only fast host memory is its own.

use super::gpu::Gpu;
use super::runtime::{Result, Runtime};
use crate::stats;
use parking_lot::Mutex;

const BYTES: usize = 64 << 10;

pub struct Shuttle(Mutex<&'static mut [u8]>);

impl Shuttle {
    /// For the device that is entered.
    pub fn new(runtime: &dyn Runtime) -> Option<Shuttle> {
        let address = (!runtime.shares_memory()).then(|| runtime.allocate_pinned(BYTES))?.ok()?;
        stats::PINNED_BYTES.add(BYTES);
        // SAFETY: the memory is that long, and lasts as long as the GPU that holds the shuttle.
        Some(Shuttle(Mutex::new(unsafe { std::slice::from_raw_parts_mut(address as *mut u8, BYTES) })))
    }

    /// `None` if the data is too long, or another thread has the shuttle.
    pub fn write(&self, gpu: &Gpu, to: usize, data: &[u8]) -> Option<Result<()>> {
        let mut pinned = self.0.try_lock()?;
        pinned.get_mut(..data.len())?.copy_from_slice(data);
        // SAFETY: the host end is the shuttle.
        Some(unsafe { gpu.copy(to, pinned.as_ptr() as usize, data.len()) })
    }

    /// `None` as for `write`.
    pub fn read(&self, gpu: &Gpu, from: usize, data: &mut [u8]) -> Option<Result<()>> {
        let mut pinned = self.0.try_lock()?;
        let pinned = pinned.get_mut(..data.len())?;
        // SAFETY: the host end is the shuttle.
        Some(unsafe { gpu.copy(pinned.as_mut_ptr() as usize, from, data.len()) }.map(|()| data.copy_from_slice(pinned)))
    }
}
