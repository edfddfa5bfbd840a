//! Blocking copies between two devices of one process.

use super::gpu::Gpu;
use super::runtime::{Error, Result};

/// The runtimes pipeline a copy of this size through pinned memory of their own.
const RELAY_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Within one device, or one OpenCL context.
    Local,
    Peer,
    Staged,
}

/// Gives `pass` each offset in turn, with host memory for the part that starts there.
pub fn relay(bytes: usize, mut pass: impl FnMut(usize, &mut [u8]) -> Result<()>) -> Result<()> {
    // Pages of its own, since the application may have registered those around a part of the heap.
    let chunk = memmap2::MmapMut::map_anon(bytes.min(RELAY_BYTES));
    let mut chunk =
        chunk.map_err(|error| Error::Unavailable(format!("there is no host memory to copy through: {error}")))?;
    (0..bytes).step_by(RELAY_BYTES).try_for_each(|done| pass(done, &mut chunk[..RELAY_BYTES.min(bytes - done)]))
}

impl Gpu {
    /// # Safety
    /// `to` is in this GPU's memory and `from` in `source`'s.
    pub unsafe fn copy_from_peer(&self, to: usize, source: &Gpu, from: usize, bytes: usize) -> Result<Route> {
        let route = if self.device == source.device {
            Route::Local
        } else if !self.enter().and_then(|_entered| self.runtime.enable_peer_access(source.device))? {
            Route::Staged
        } else if self.runtime.shares_memory() {
            Route::Peer
        } else {
            Route::Local
        };
        // SAFETY: the only host memory is the chunk.
        let copied = unsafe {
            match route {
                Route::Staged => relay(bytes, |done, chunk| {
                    let host = chunk.as_mut_ptr() as usize;
                    source.copy(host, from + done, chunk.len()).and_then(|()| self.copy(to + done, host, chunk.len()))
                }),
                _ => self.copy(to, from, bytes),
            }
        };
        copied.map(|()| route)
    }
}
