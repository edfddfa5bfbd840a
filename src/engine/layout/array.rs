//! A buffer as MPI names it, by address, count and datatype, of which at least a part is in device memory.

use super::{Layout, Side};
use crate::device::{self, Allocation, Error, Result, Rows};
use crate::engine::DeviceAddress;
use crate::engine::buffer::exchange_block;
use crate::engine::{Engine, Kernel};
use crate::explain;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

pub struct Array {
    pub layout: Arc<Layout>,
    pub base: usize,
    pub count: usize,
    pub engine: &'static Engine,
    /// That of some of the data.
    pub allocation: Allocation,
    side: OnceLock<Option<Side>>,
}

impl Array {
    /// `allocation` holds some of the data.
    ///
    /// # Safety
    /// The blocks that are in host memory stay valid while the array is used.
    pub unsafe fn new(layout: Arc<Layout>, base: usize, count: usize, allocation: Allocation) -> Result<Array> {
        let engine = Engine::of(&allocation)?;
        let array = Array { layout, base, count, engine, allocation, side: OnceLock::new() };
        // A kernel that strays from device memory takes the application's context down.
        // OpenCL must be told each allocation that a kernel touches.
        if allocation.lives_on_host
            || !(array.is_in_one_range() || (engine.pins_in_place() && array.is_on_one_device()))
        {
            explain!("a datatype takes one copy a block: not all of it is in the memory of one device");
            array.side.get_or_init(|| None);
        }

        Ok(array)
    }

    /// The array for the datatype kernel. `None` if it has to go block by block, for good or until the GPU has been idle.
    pub fn side(&self) -> Option<Side> {
        if let Some(side) = self.side.get() {
            return *side;
        }
        let kernel = Some(self.engine.kernel(Kernel::Pack)).filter(|kernel| !matches!(kernel, Err(Error::Busy)))?;
        let explain = |error: &_| explain!("a datatype takes one copy a block: {error}");
        let side = kernel.ok().and_then(|_| self.layout.side(self.engine, self.base).inspect_err(explain).ok());
        *self.side.get_or_init(|| side)
    }

    pub fn bytes(&self) -> usize {
        self.count * self.layout.size
    }

    /// The lowest address of the data, and the distance to the end of its highest block.
    pub fn span(&self) -> (usize, usize) {
        let bounds = self.layout.bounds(self.count);
        (self.base.wrapping_add_signed(bounds.start), bounds.len())
    }

    fn is_in_one_range(&self) -> bool {
        let (address, bytes) = self.span();
        let holds = |allocation| DeviceAddress { engine: self.engine, allocation, address }.holds(bytes);
        self.allocation.contains(address, bytes)
            || device::locate(address).is_some_and(|first| first.device == self.engine.device && holds(first))
    }

    fn is_on_one_device(&self) -> bool {
        self.blocks(0..self.bytes()).all(|(address, bytes, allocation)| {
            allocation.is_some_and(|found| found.device == self.engine.device && found.contains(address, bytes))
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

    /// As `Buffer::exchange`.
    ///
    /// # Safety
    /// The host memory is valid for `bytes`, which lie within the array.
    pub(in crate::engine) unsafe fn exchange(
        &self,
        is_read: bool,
        offset: usize,
        host: usize,
        bytes: usize,
    ) -> Result<()> {
        self.runs(offset..offset + bytes).try_for_each(|(run, allocation)| {
            let engine = allocation.as_ref().filter(|found| !found.lives_on_host).map(Engine::of).transpose()?;
            let upload = Rows { from: host + run.from, ..run };
            let download =
                Rows { to: upload.from, to_pitch: run.row_bytes, from: run.to, from_pitch: run.to_pitch, ..run };
            // SAFETY: the promises of the caller, and to `new`.
            unsafe {
                if run.count > 1
                    && engine.is_some_and(|engine| engine.copy_rows(if is_read { &download } else { &upload }).is_ok())
                {
                    return Ok(());
                }
                (0..run.count).try_for_each(|row| {
                    let (block, host) = (run.to + row * run.to_pitch, upload.from + row * run.row_bytes);
                    exchange_block(is_read, engine.zip(allocation.as_ref()), block, host, run.row_bytes)
                })
            }
        })
    }
}
