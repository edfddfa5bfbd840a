//! The runtime's copies of plain bytes, which return when the data has arrived.

use super::{DeviceAddress, Engine, bar, relay};
use crate::device::{Allocation, Result, Rows, Stream, cpu_can_read};
use crate::settings;

/// A plain upload of these sizes waits for this process's turn on a time-sliced GPU, and need not.
const IN_TURN_UPLOADS: std::ops::Range<usize> = 2..32 << 10;
/// Up to this size a pass through pinned memory pays, on a runtime whose only fast host memory is its own. So it does on a
/// time-sliced GPU, where an upload from other memory waits for a turn.
const MOST_BOUNCED_BYTES: usize = 64 << 10;

impl Engine {
    /// Waits for whatever `work` puts on a stream.
    pub(super) fn run(&self, work: impl FnOnce(Stream) -> Result<()>) -> Result<()> {
        self.call(|runtime| work(self.stream).and_then(|()| runtime.synchronize(self.stream)))
    }

    /// # Safety
    /// An end in host memory is valid for `bytes`.
    unsafe fn copy_on_stream(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise lasts until the stream is done.
        self.run(|stream| unsafe { self.runtime.copy_async(to, from, bytes, stream) })
    }

    /// Copies in any direction.
    ///
    /// # Safety
    /// An end in host memory is valid for `bytes`.
    pub unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller's promise.
        let block = || unsafe { self.runtime.copy(to, from, bytes) };
        if !settings::MEMCPY_ASYNC.is_on() && block().is_ok() {
            return Ok(());
        }
        // SAFETY: the caller's promise lasts until the stream is done.
        if unsafe { self.runtime.copy_async(to, from, bytes, self.stream) }.is_ok() {
            return self.runtime.synchronize(self.stream);
        }
        // The blocking copy comes last, since it waits for the default stream and invalidates captures.
        // SAFETY: the caller's promise.
        unsafe { self.relay_refused(to, from, bytes) }.map_or_else(block, Ok)
    }

    /// The runtimes refuse host memory of which only a part is registered, and OpenCL a copy between two contexts.
    /// `None` if a pass through ferry's own memory does not help.
    ///
    /// # Safety
    /// As for `copy`.
    #[cold]
    unsafe fn relay_refused(&self, to: usize, from: usize, bytes: usize) -> Option<()> {
        let engine_at = |address| match DeviceAddress::locate(address) {
            Some(at) => at.ok().map(|at| Some(at.engine)),
            None => (cpu_can_read(address) && cpu_can_read(address + bytes - 1)).then_some(None),
        };
        let [target, source] = [engine_at(to)?, engine_at(from)?];
        (target.is_none() || target != source).then_some(())?;
        // SAFETY: each chunk is within the caller's bytes.
        let pass = |engine: Option<&Engine>, to: usize, from: usize, bytes| unsafe {
            let Some(engine) = engine else {
                (to as *mut u8).copy_from(from as _, bytes);
                return Ok(());
            };
            engine.copy_on_stream(to, from, bytes)
        };
        let fetch = |offset, chunk: &mut [u8]| pass(source, chunk.as_mut_ptr() as usize, from + offset, chunk.len());
        relay(source.or(target), bytes, fetch, |offset, chunk| {
            pass(target, to + offset, chunk.as_ptr() as usize, chunk.len())
        })
        .ok()
    }

    /// # Safety
    /// An end in host memory is valid for its rows.
    pub(super) unsafe fn copy_rows(&self, rows: &Rows) -> Result<()> {
        // SAFETY: the caller's promise lasts until the stream is done.
        self.run(|stream| unsafe { self.runtime.row_copies()?.copy_rows(rows, stream) })
    }

    fn bounce_for(&'static self, data: &[u8], is_upload: bool) -> Option<super::Block> {
        let saves_turn = is_upload && self.is_time_sliced() && data.len() >= IN_TURN_UPLOADS.end;
        let pays = (!self.pins_in_place() || saves_turn)
            && data.len() <= MOST_BOUNCED_BYTES
            && !self.pinned.holds(data.as_ptr() as usize);
        pays.then(|| self.pinned(data.len()))?
    }

    /// # Safety
    /// The bytes at `to` are the caller's to write, and lie in the allocation if that has a size.
    pub(super) unsafe fn write(&'static self, allocation: &Allocation, to: usize, data: &[u8]) -> Result<()> {
        let (bounce, bytes) = (self.bounce_for(data, true), data.len());
        let from = bounce.as_ref().map_or(data.as_ptr() as usize, super::Block::address);
        // SAFETY: the caller's promise. The host end is `data` or as long a block, which outlives the wait.
        unsafe {
            if bytes <= settings::H2D_LIMIT.bytes() && bar::is_mapped(self, allocation, to, bytes) {
                bar::write(self, to, data);
                return Ok(());
            }
            bounce.iter().for_each(|_| data.as_ptr().copy_to(from as *mut u8, bytes));
            if settings::MEMCPY_ASYNC.is_on() && self.uploads_in_turn(allocation, bytes) {
                let _entered = self.enter()?;
                if self.start_upload(allocation, to, from, bytes, self.stream).is_ok() {
                    return self.runtime.synchronize(self.stream);
                }
            }
            self.copy(to, from, bytes)
        }
    }

    /// # Safety
    /// As for `write`.
    pub(super) unsafe fn read(&'static self, allocation: &Allocation, from: usize, data: &mut [u8]) -> Result<()> {
        let (bounce, bytes) = (self.bounce_for(data, false), data.len());
        let to = bounce.as_ref().map_or(data.as_mut_ptr() as usize, super::Block::address);
        // SAFETY: as in `write`.
        unsafe {
            if bytes <= settings::D2H_LIMIT.bytes() && bar::is_mapped(self, allocation, from, bytes) {
                bar::read(from, data);
                return Ok(());
            }
            self.copy(to, from, bytes).map(|()| bounce.iter().for_each(|_| data.as_mut_ptr().copy_from(to as _, bytes)))
        }
    }

    fn uploads_in_turn(&self, allocation: &Allocation, bytes: usize) -> bool {
        self.info.time_sliced && IN_TURN_UPLOADS.contains(&bytes) && !allocation.is_managed
    }

    /// Queues an upload that does not wait for this process's turn on the GPU, which must be entered.
    ///
    /// # Safety
    /// As for `Memory::copy_async`.
    pub(super) unsafe fn start_upload(
        &self,
        allocation: &Allocation,
        to: usize,
        from: usize,
        bytes: usize,
        stream: Stream,
    ) -> Result<()> {
        if self.uploads_in_turn(allocation, bytes) {
            // SAFETY: the caller's promise. The rows below lie within its bytes.
            let rows =
                |at: usize, row_bytes| unsafe { self.runtime.upload_rows(to + at, from + at, row_bytes, stream) };
            if rows(0, bytes / 2).is_ok() {
                if bytes.is_multiple_of(2) || rows(bytes - 2, 1).is_ok() {
                    return Ok(());
                }
                // The caller takes an error to mean that nothing is under way.
                self.runtime.synchronize(stream)?;
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.runtime.copy_async(to, from, bytes, stream) }
    }
}
