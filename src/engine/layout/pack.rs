//! The host's side of the datatype kernel (kernels/pack.cu), and the tables that it reads.

use super::Side;
use crate::device::{Error, Grid, Result, Stream};
use crate::engine::{Block, Completion, Engine, Kernel, StreamKind};
use crate::{settings, stats};
use bytemuck::{Pod, Zeroable};
use std::sync::atomic::Ordering::Relaxed;

const THREADS: usize = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::engine) struct PackArgs {
    to: Side,
    from: Side,
    bytes: usize,
    word_bytes: usize,
}

impl PackArgs {
    pub fn new(to: Side, from: Side, bytes: usize) -> PackArgs {
        let (to, from) = (to.trimmed(bytes), from.trimmed(bytes));
        PackArgs { to, from, bytes, word_bytes: to.word_bytes(bytes).min(from.word_bytes(bytes)) }
    }

    /// A thread takes one at a time.
    pub fn words(&self) -> usize {
        self.bytes / self.word_bytes
    }
}

/// A copy of a layout's table in an engine's scratch.
pub struct DeviceTable {
    pub engine: &'static Engine,
    pub block: Block,
    bytes: usize,
}

impl DeviceTable {
    pub fn new(engine: &'static Engine, table: &[u8]) -> Result<DeviceTable> {
        let bytes = table.len();
        let fits = engine.table_bytes.load(Relaxed) + bytes <= settings::TABLE_BYTES.bytes();
        let block = fits.then(|| engine.scratch(bytes)).flatten().ok_or_else(|| {
            Error::Unavailable(format!("its table of {bytes} bytes finds no room; raise accelerator_ferry_table_bytes"))
        })?;
        engine.table_bytes.fetch_add(bytes, Relaxed);
        let placed = DeviceTable { engine, block, bytes };
        stats::TABLES.add(1);
        // SAFETY: the host end is a slice.
        unsafe { engine.copy(placed.block.address(), table.as_ptr() as usize, bytes) }.and(Ok(placed))
    }
}

impl Drop for DeviceTable {
    fn drop(&mut self) {
        self.engine.table_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

impl Engine {
    /// Puts a copy of `bytes` of the packed stream on a stream.
    ///
    /// # Safety
    /// This GPU's kernels can address the bytes and the table of each side, until the copy has ended.
    pub(in crate::engine) unsafe fn launch_pack(
        &self,
        to: Side,
        from: Side,
        bytes: usize,
        stream: Stream,
    ) -> Result<()> {
        let args = PackArgs::new(to, from, bytes);
        let most_blocks = self.info.multiprocessors.max(1) as usize * settings::PACK_BLOCKS.bytes();
        let blocks = args.words().div_ceil(THREADS).clamp(1, most_blocks);
        let grid = Grid { blocks: blocks as u32, threads: THREADS as u32 };
        // SAFETY: those are the kernel's arguments, and the caller's promise covers the memory.
        unsafe { self.launch(Kernel::Pack, grid, &args, stream) }.inspect(|()| stats::PACKED_BYTES.add(bytes))
    }

    /// Adds one launch that reads one layout and writes another. After an error nothing is under way.
    ///
    /// # Safety
    /// As for `launch_pack`.
    pub unsafe fn queue_pack(&'static self, to: Side, from: Side, bytes: usize) -> Result<Completion> {
        // SAFETY: the caller's promise.
        self.submit(StreamKind::Main, |stream| unsafe { self.launch_pack(to, from, bytes, stream) })
    }
}
