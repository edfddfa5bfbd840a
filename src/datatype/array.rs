//! A buffer as MPI names it, by address, count and datatype, of which at least a part is in device memory.

use super::{Layout, Packer, Side};
use crate::device::{self, Allocation, Error, Gpu, Result, Rows};
use crate::explain;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

pub struct Array {
    pub layout: Arc<Layout>,
    pub base: usize,
    pub count: usize,
    pub gpu: &'static Gpu,
    /// That of some of the data.
    pub allocation: Allocation,
    kernel: OnceLock<Option<(&'static Packer, Side)>>,
}

impl Array {
    /// `allocation` holds some of the data.
    ///
    /// # Safety
    /// The blocks that are in host memory stay valid while the array is used.
    pub unsafe fn new(layout: Arc<Layout>, base: usize, count: usize, allocation: Allocation) -> Result<Array> {
        let gpu = Gpu::of(&allocation)?;
        let array = Array { layout, base, count, gpu, allocation, kernel: OnceLock::new() };
        // A kernel that strays from device memory takes the application's context down.
        // OpenCL must be told each allocation that a kernel touches.
        if !(array.is_in_one_allocation() || (gpu.runtime.shares_memory() && array.is_on_one_device())) {
            explain!("a datatype takes one copy a block: not all of it is in the memory of one device");
            array.kernel.get_or_init(|| None);
        }
        // Now, since the next to ask may hold a lock.
        array.kernel();
        Ok(array)
    }

    /// `None` if the data has to go block by block, for good or until the GPU has been idle.
    pub fn kernel(&self) -> Option<(&'static Packer, Side)> {
        if let Some(kernel) = self.kernel.get() {
            return *kernel;
        }
        let packer = Some(Packer::of(self.gpu)).filter(|packer| !matches!(packer, Err(Error::Busy)))?;
        let explain = |error: &_| explain!("a datatype takes one copy a block: {error}");
        *self
            .kernel
            .get_or_init(|| Some((packer.ok()?, self.layout.side(self.gpu, self.base).inspect_err(explain).ok()?)))
    }

    pub fn bytes(&self) -> usize {
        self.count * self.layout.size
    }

    /// The lowest address of the data, and the distance to the end of its highest block.
    pub fn span(&self) -> (usize, usize) {
        let bounds = self.layout.bounds(self.count);
        (self.base.wrapping_add_signed(bounds.start), bounds.len())
    }

    pub fn is_in_one_allocation(&self) -> bool {
        let (lowest, bytes) = self.span();
        self.allocation.contains(lowest, bytes)
    }

    fn is_on_one_device(&self) -> bool {
        self.blocks(0..self.bytes()).all(|(address, bytes, allocation)| {
            allocation.is_some_and(|found| found.device == self.gpu.device && found.contains(address, bytes))
        })
    }

    /// The address, length and allocation of each block. One that runs on into the next allocation is split.
    fn blocks(&self, packed: Range<usize>) -> impl Iterator<Item = (usize, usize, Option<Allocation>)> {
        let (mut whole_blocks, mut latest) = (self.layout.blocks(packed), Some(self.allocation));
        let (mut address, mut left) = (0, 0);
        std::iter::from_fn(move || {
            if left == 0 {
                (address, left) = whole_blocks.next().map(|(at, bytes)| (self.base.wrapping_add_signed(at), bytes))?;
            }
            latest = latest.filter(|allocation| allocation.contains(address, 1)).or_else(|| device::locate(address));
            let room = latest.filter(|found| found.contains(address, 1)).map(|found| found.base + found.size - address);
            let bytes = left.min(room.unwrap_or(left));
            (address, left) = (address + bytes, left - bytes);
            Some((address - bytes, bytes, latest))
        })
    }

    /// The blocks of a range, as few runs of equal and equally spaced ones. `to` is where they lie, and `from` the offset of
    /// their packed bytes in the range.
    fn runs(&self, packed: Range<usize>) -> impl Iterator<Item = (Rows, Option<Allocation>)> {
        let (mut blocks, mut offset) = (self.blocks(packed).peekable(), 0);
        std::iter::from_fn(move || {
            let (to, row_bytes, allocation) = blocks.next()?;
            let to_pitch = blocks.peek().map_or(0, |next| next.0.saturating_sub(to));
            let mut run = Rows { to, to_pitch, from: offset, from_pitch: row_bytes, row_bytes, count: 1 };
            let is_within =
                |address| to_pitch >= row_bytes && allocation.is_some_and(|found| found.contains(address, row_bytes));
            while blocks
                .next_if(|&(address, bytes, _)| {
                    (address, bytes) == (to + run.count * to_pitch, row_bytes) && is_within(address)
                })
                .is_some()
            {
                run.count += 1;
            }
            offset += run.count * row_bytes;
            Some((run, allocation))
        })
    }

    /// Packs the bytes from `offset` on, which must be within the array.
    pub fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        assert!(offset + data.len() <= self.bytes());
        // SAFETY: `new` has checked where the data lies. After a failure the blocks tell whether it was the buffer's.
        if self.kernel().is_some_and(|(packer, side)| unsafe { packer.read(side.skip(offset), data) }.is_ok()) {
            return Ok(());
        }
        self.runs(offset..offset + data.len()).try_for_each(|(run, allocation)| {
            let packed = &mut data[run.from..][..run.count * run.row_bytes];
            let Some(allocation) = allocation else {
                // SAFETY: promised to `new`.
                unsafe { packed.as_mut_ptr().copy_from(run.to as *const u8, packed.len()) };
                return Ok(());
            };
            let gpu = Gpu::of(&allocation)?;
            let rows = Rows {
                to: packed.as_mut_ptr() as usize,
                to_pitch: run.row_bytes,
                from: run.to,
                from_pitch: run.to_pitch,
                ..run
            };
            // SAFETY: the host end is `packed`.
            if run.count > 1 && unsafe { gpu.copy_rows(&rows) }.is_ok() {
                return Ok(());
            }
            packed
                .chunks_mut(run.row_bytes)
                .enumerate()
                .try_for_each(|(row, block)| gpu.read(&allocation, run.to + row * run.to_pitch, block))
        })
    }

    /// Unpacks to the bytes from `offset` on, which must be within the array.
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        assert!(offset + data.len() <= self.bytes());
        // SAFETY: as in `read`.
        if self.kernel().is_some_and(|(packer, side)| unsafe { packer.write(side.skip(offset), data) }.is_ok()) {
            return Ok(());
        }
        self.runs(offset..offset + data.len()).try_for_each(|(run, allocation)| {
            let packed = &data[run.from..][..run.count * run.row_bytes];
            let Some(allocation) = allocation else {
                // SAFETY: promised to `new`.
                unsafe { packed.as_ptr().copy_to(run.to as *mut u8, packed.len()) };
                return Ok(());
            };
            let gpu = Gpu::of(&allocation)?;
            // SAFETY: the host end is `packed`.
            if run.count > 1 && unsafe { gpu.copy_rows(&Rows { from: packed.as_ptr() as usize, ..run }) }.is_ok() {
                return Ok(());
            }
            packed
                .chunks(run.row_bytes)
                .enumerate()
                .try_for_each(|(row, block)| gpu.write(&allocation, run.to + row * run.to_pitch, block))
        })
    }
}
