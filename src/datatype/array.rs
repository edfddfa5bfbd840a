//! A buffer as MPI names it, by address, count and datatype, of which at least a part is in device memory.

use super::{Layout, Packer, Side};
use crate::device::{self, Allocation, Gpu, Result};
use crate::explain;
use std::ops::Range;
use std::sync::Arc;

pub struct Array {
    pub layout: Arc<Layout>,
    pub base: usize,
    pub count: usize,
    pub gpu: &'static Gpu,
    /// That of some of the data.
    pub allocation: Allocation,
    /// `None` if the data has to go block by block.
    pub kernel: Option<(&'static Packer, Side)>,
}

impl Array {
    /// `allocation` holds some of the data.
    ///
    /// # Safety
    /// The blocks that are in host memory stay valid while the array is used.
    pub unsafe fn new(layout: Arc<Layout>, base: usize, count: usize, allocation: Allocation) -> Result<Array> {
        let gpu = Gpu::of(&allocation)?;
        let mut array = Array { layout, base, count, gpu, allocation, kernel: None };
        // A kernel that strays from device memory takes the application's context down.
        // OpenCL must be told each allocation that a kernel touches.
        if array.is_in_one_allocation() || (gpu.runtime.shares_memory() && array.is_on_one_device()) {
            let side = |packer| {
                let side = array.layout.side(gpu, base);
                Some((packer, side.inspect_err(|error| explain!("a datatype takes one copy a block: {error}")).ok()?))
            };
            array.kernel = Packer::of(gpu).ok().and_then(side);
        } else {
            explain!("a datatype takes one copy a block: not all of it is in the memory of one device");
        }
        Ok(array)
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

    /// Packs the bytes from `offset` on, which must be within the array.
    pub fn read(&self, offset: usize, mut data: &mut [u8]) -> Result<()> {
        assert!(offset + data.len() <= self.bytes());
        // SAFETY: `new` has checked where the data lies. After a failure the blocks tell whether it was the buffer's.
        if self.kernel.is_some_and(|(packer, side)| unsafe { packer.read(side.skip(offset), data) }.is_ok()) {
            return Ok(());
        }
        self.blocks(offset..offset + data.len()).try_for_each(|(address, bytes, allocation)| {
            let block = data.split_off_mut(..bytes).unwrap_or_default();
            match allocation {
                Some(allocation) => Gpu::of(&allocation)?.read(&allocation, address, block)?,
                // SAFETY: promised to `new`.
                None => unsafe { block.as_mut_ptr().copy_from(address as *const u8, block.len()) },
            }
            Ok(())
        })
    }

    /// Unpacks to the bytes from `offset` on, which must be within the array.
    pub fn write(&self, offset: usize, mut data: &[u8]) -> Result<()> {
        assert!(offset + data.len() <= self.bytes());
        // SAFETY: as in `read`.
        if self.kernel.is_some_and(|(packer, side)| unsafe { packer.write(side.skip(offset), data) }.is_ok()) {
            return Ok(());
        }
        self.blocks(offset..offset + data.len()).try_for_each(|(address, bytes, allocation)| {
            let block = data.split_off(..bytes).unwrap_or_default();
            match allocation {
                Some(allocation) => Gpu::of(&allocation)?.write(&allocation, address, block)?,
                // SAFETY: promised to `new`.
                None => unsafe { block.as_ptr().copy_to(address as *mut u8, block.len()) },
            }
            Ok(())
        })
    }
}
