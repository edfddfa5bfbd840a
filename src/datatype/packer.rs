//! What the datatypes need on a GPU, made at the first use: the kernel, room for tables, and a way to host memory.

use super::side::Side;
use crate::device::{Error, Function, Gpu, Grid, Result, Stream, kernels};
use crate::{explain, settings, stats};
use parking_lot::Mutex;
use range_alloc::RangeAllocator;
use std::ops::Range;
use std::sync::OnceLock;

const THREADS: usize = 256;
const BOUNCE_BYTES: usize = 1 << 20;

#[repr(C)]
struct PackArgs {
    to: Side,
    from: Side,
    bytes: usize,
    word_bytes: usize,
}

#[repr(C, align(4096))]
struct Page([u8; 4096]);

struct Bounce {
    host: &'static mut [u8],
    /// The host memory itself, or else a twin of it on the device.
    for_kernel: Side,
}

/// One allocation for all tables, so that a peer maps it once and freeing a type does not wait for the device.
struct Tables {
    base: usize,
    free: Mutex<RangeAllocator<usize>>,
}

pub struct Packer {
    gpu: &'static Gpu,
    function: Function,
    /// For blocking copies.
    stream: Stream,
    bounce: OnceLock<Result<Mutex<Bounce>>>,
    tables: OnceLock<Result<Tables>>,
}

/// A table's place in device memory, which is free again once this is dropped.
pub struct Placement {
    gpu: &'static Gpu,
    tables: &'static Tables,
    range: Range<usize>,
}

impl Placement {
    pub fn is_on(&self, gpu: &Gpu) -> bool {
        std::ptr::eq(self.gpu, gpu)
    }

    pub fn address(&self) -> usize {
        self.tables.base + self.range.start
    }
}

impl Drop for Placement {
    fn drop(&mut self) {
        self.tables.free.lock().free_range(self.range.clone());
    }
}

impl Packer {
    /// Fails where the kernel cannot be used. Copies then have to go block by block.
    pub fn of(gpu: &'static Gpu) -> Result<&'static Packer> {
        static PACKERS: Mutex<Vec<(&Gpu, Result<&Packer>)>> = Mutex::new(Vec::new());
        let mut packers = PACKERS.lock();
        if let Some((_, packer)) = packers.iter().find(|(owner, _)| std::ptr::eq(*owner, gpu)) {
            return packer.clone();
        }
        let packer = Packer::new(gpu);
        if !matches!(packer, Err(Error::Busy)) {
            packers
                .push((gpu, packer.clone().inspect_err(|error| explain!("datatypes take one copy a block: {error}"))));
        }
        packer
    }

    #[cold]
    fn new(gpu: &'static Gpu) -> Result<&'static Packer> {
        let function = gpu.kernel(&kernels::PACK, c"pack_copy")?;
        let stream = gpu.enter().and_then(|_entered| gpu.runtime.create_stream())?;
        Ok(Box::leak(Box::new(Packer { gpu, function, stream, bounce: OnceLock::new(), tables: OnceLock::new() })))
    }

    /// Copies a table to the device.
    ///
    /// # Safety
    /// `host` is valid for `bytes`.
    pub(super) unsafe fn place(&'static self, host: usize, bytes: usize) -> Result<Placement> {
        let room = settings::TABLE_BYTES.bytes();
        let allocate = || Ok(Tables { base: self.gpu.allocate(room)?, free: Mutex::new(RangeAllocator::new(0..room)) });
        let tables = self.tables.get_or_init(allocate).as_ref().map_err(Error::clone)?;
        let range = tables.free.lock().allocate_range(bytes).map_err(|_| {
            Error::Unavailable(format!("its table of {bytes} bytes finds no room; raise accelerator_ferry_table_bytes"))
        })?;
        let placement = Placement { gpu: self.gpu, tables, range };
        stats::TABLES.add(1);
        // SAFETY: the caller's promise.
        unsafe { self.gpu.copy(placement.address(), host, bytes) }.and(Ok(placement))
    }

    /// Puts a copy of `bytes` of the packed stream on a stream.
    ///
    /// # Safety
    /// This GPU's kernels can address the bytes and the table of each side, until the copy has ended.
    pub unsafe fn launch(&self, to: Side, from: Side, bytes: usize, stream: Stream) -> Result<()> {
        let (to, from) = (to.trimmed(bytes), from.trimmed(bytes));
        let word_bytes = to.word_bytes(bytes).min(from.word_bytes(bytes));
        let most_blocks = self.gpu.info.multiprocessors.max(1) as usize * settings::PACK_BLOCKS.bytes();
        let blocks = bytes.div_ceil(word_bytes * THREADS).clamp(1, most_blocks);
        let grid = Grid { blocks: blocks as u32, threads: THREADS as u32 };
        // SAFETY: those are the kernel's arguments, and the caller's promise covers the memory.
        unsafe { self.gpu.launch(self.function, grid, &PackArgs { to, from, bytes, word_bytes }, stream) }
            .inspect(|()| stats::PACKED_BYTES.add(bytes))
    }

    /// Returns when the data has arrived.
    ///
    /// # Safety
    /// As for `launch`.
    pub unsafe fn copy(&self, to: Side, from: Side, bytes: usize) -> Result<()> {
        let _entered = self.gpu.enter()?;
        // SAFETY: the caller's promise.
        unsafe { self.launch(to, from, bytes, self.stream) }?;
        self.gpu.runtime.synchronize(self.stream)
    }

    fn bounce(&self) -> Result<&Mutex<Bounce>> {
        let pin = || {
            let pages = Box::leak(Box::<[Page]>::new_zeroed_slice(BOUNCE_BYTES / size_of::<Page>()));
            // SAFETY: the pages are that long, zeroed, and never freed.
            let host = unsafe { std::slice::from_raw_parts_mut(pages.as_mut_ptr().cast::<u8>(), BOUNCE_BYTES) };
            let for_kernel = Side::contiguous(self.gpu.pin(host.as_ptr() as usize, BOUNCE_BYTES)?);
            Ok(Mutex::new(Bounce { host, for_kernel }))
        };
        let twin = || {
            let (host, device) = (self.gpu.allocate_pinned(BOUNCE_BYTES)?, self.gpu.allocate(BOUNCE_BYTES)?);
            // SAFETY: the memory is that long, and lasts as long as the GPU.
            let host = unsafe { std::slice::from_raw_parts_mut(host as *mut u8, BOUNCE_BYTES) };
            Ok(Mutex::new(Bounce { host, for_kernel: Side::contiguous(device) }))
        };
        let make = || if self.gpu.runtime.shares_memory() { pin() } else { twin() };
        self.bounce.get_or_init(make).as_ref().map_err(Error::clone)
    }

    /// Queues the copy between the bounce buffer and its twin, if it has one.
    ///
    /// # Safety
    /// Those are the two ends, and the bounce buffer is held until the stream is done.
    unsafe fn mirror(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        if self.gpu.runtime.shares_memory() {
            return Ok(());
        }
        let _entered = self.gpu.enter()?;
        // SAFETY: the caller's promise.
        unsafe { self.gpu.runtime.copy_async(to, from, bytes, self.stream) }
    }

    /// Whether `read` and `write` have the pinned memory that they need.
    pub fn reaches_host(&self) -> bool {
        self.bounce().is_ok()
    }

    /// Packs into host memory.
    ///
    /// # Safety
    /// As for `launch`.
    pub unsafe fn read(&self, from: Side, data: &mut [u8]) -> Result<()> {
        let bounce = self.bounce()?.lock();
        for (index, chunk) in data.chunks_mut(BOUNCE_BYTES).enumerate() {
            // SAFETY: the caller's promise, and the chunk fits the bounce buffer.
            unsafe {
                self.launch(bounce.for_kernel, from.skip(index * BOUNCE_BYTES), chunk.len(), self.stream)?;
                self.mirror(bounce.host.as_ptr() as usize, bounce.for_kernel.address, chunk.len())?;
            }
            self.gpu.enter().and_then(|_entered| self.gpu.runtime.synchronize(self.stream))?;
            chunk.copy_from_slice(&bounce.host[..chunk.len()]);
        }
        Ok(())
    }

    /// Unpacks from host memory.
    ///
    /// # Safety
    /// As for `launch`.
    pub unsafe fn write(&self, to: Side, data: &[u8]) -> Result<()> {
        let mut bounce = self.bounce()?.lock();
        data.chunks(BOUNCE_BYTES).enumerate().try_for_each(|(index, chunk)| {
            bounce.host[..chunk.len()].copy_from_slice(chunk);
            // SAFETY: the caller's promise, and the chunk fits the bounce buffer.
            unsafe {
                self.mirror(bounce.for_kernel.address, bounce.host.as_ptr() as usize, chunk.len())?;
                self.copy(to.skip(index * BOUNCE_BYTES), bounce.for_kernel, chunk.len())
            }
        })
    }
}
