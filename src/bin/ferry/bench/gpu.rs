//! The GPU as the benchmarks use it: buffers, their test pattern, and the kernels of bench.cu.

use super::application::{Allocator, Application, Graph};
use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::CStr;
use std::marker::PhantomData;

use anyhow::{Context, Result, ensure};
use ferry::device::{self, Backend, Device, Function, Grid, Module, Runtime, Stream, kernels};
use ferry::settings;

use super::attachment::Attachment;

const THREADS: usize = 256;
const BLOCKS_PER_MULTIPROCESSOR: usize = 8;

pub struct Gpu {
    pub runtime: &'static dyn Runtime,
    pub device: Device,
    attachment: Option<Attachment>,
    application: Application,
    allocator: Allocator,
    pub stream: Stream,
    module: Module,
    kernels: RefCell<HashMap<&'static CStr, Function>>,
    most_blocks: usize,
}

pub struct Buffer<'a> {
    gpu: &'a Gpu,
    address: usize,
    bytes: usize,
}

/// Part of a live [`Buffer`].
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub address: u64,
    pub bytes: usize,
    buffer: PhantomData<&'a ()>,
}

/// Word `i` of a span is a hash of `first_word + i`, plus `offset`.
#[derive(Clone, Copy)]
pub struct Pattern {
    pub first_word: u64,
    pub offset: u32,
}

/// `PatternArgs` of bench.cu.
#[repr(C)]
struct PatternArgs {
    address: u64,
    bytes: u64,
    first_word: u64,
    wrong_words: u64,
    offset: u64,
}

impl Buffer<'_> {
    pub fn all(&self) -> Span<'_> {
        Span { address: self.address as u64, bytes: self.bytes, buffer: PhantomData }
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        // A failure here means a broken context, which the next call reports.
        let _ = self.gpu.attachment.as_ref().map(|attachment| attachment.unregister(self.address));
        let _ = self.gpu.application.free(self.gpu.allocator, self.address, self.bytes);
    }
}

impl Span<'_> {
    /// # Safety
    /// The memory outlives the span.
    pub unsafe fn at(address: usize, bytes: usize) -> Self {
        Self { address: address as u64, bytes, buffer: PhantomData }
    }

    pub fn part(self, start: usize, bytes: usize) -> Self {
        assert!(start + bytes <= self.bytes);
        Self { address: self.address + start as u64, bytes, ..self }
    }

    pub fn chunks(self, bytes: usize) -> impl Iterator<Item = Self> {
        (0..self.bytes / bytes).map(move |index| self.part(index * bytes, bytes))
    }
}

impl Gpu {
    /// Selects a device for good, as an application does. The ranks of a node take the devices in turn.
    pub fn open(backend: Backend, local_rank: i32, allocator: Allocator) -> Result<Self> {
        let runtime = device::load(backend)?;
        let ordinal = local_rank.checked_rem(runtime.device_count()?).context("this rank sees no GPU")?;
        let device = runtime.open_device(ordinal)?;
        runtime.select(device)?;
        // The streams made here are the application's. MPI's own copy of ferry has settings of its own.
        settings::STREAM_PRIORITY.set("0").map_err(anyhow::Error::msg)?;
        Ok(Self {
            runtime,
            device,
            attachment: (backend == Backend::OpenCl).then(|| Attachment::new(device)).transpose()?,
            application: Application::new(runtime)?,
            allocator,
            stream: runtime.create_stream()?,
            module: runtime
                .compile(&kernels::BENCH)
                .and_then(|image| runtime.load_module(image))
                .context("cannot load the benchmark's kernels")?,
            kernels: RefCell::default(),
            most_blocks: runtime.describe(ordinal)?.multiprocessors.max(1) as usize * BLOCKS_PER_MULTIPROCESSOR,
        })
    }

    pub fn allocate(&self, bytes: usize) -> Result<Buffer<'_>> {
        let address = self.application.allocate(self.allocator, bytes, self.device.ordinal, self.stream)?;
        let buffer = Buffer { gpu: self, address, bytes };
        self.attachment.iter().try_for_each(|attachment| attachment.register(buffer.address, bytes))?;
        Ok(buffer)
    }

    /// Host memory that is never freed.
    pub fn pinned(&self, bytes: usize) -> Result<Span<'static>> {
        let address = Box::leak(Box::new(memmap2::MmapMut::map_anon(bytes)?)).as_mut_ptr() as usize;
        self.runtime.pinning().iter().try_for_each(|pinning| pinning.pin(address, bytes).map(drop))?;
        // SAFETY: it is leaked.
        Ok(unsafe { Span::at(address, bytes) })
    }

    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph<'_>> {
        self.application.capture(self.stream, work)
    }

    pub fn kernel(&self, name: &'static CStr) -> Result<Function> {
        Ok(match self.kernels.borrow_mut().entry(name) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(place) => *place.insert(self.runtime.find_kernel(self.module, name)?),
        })
    }

    /// As many threads as the GPU holds at a time.
    pub fn full_grid(&self) -> Grid {
        Grid { blocks: self.most_blocks as u32, threads: THREADS as u32 }
    }

    /// Launches a kernel that strides over `items`, and synchronises the device.
    ///
    /// # Safety
    /// `Args` is the kernel's struct, and the memory that it names is live.
    pub unsafe fn run_kernel<Args>(&self, name: &'static CStr, items: usize, args: &Args) -> Result<()> {
        // SAFETY: by this function's contract, and the kernel has ended when it returns.
        unsafe { self.launch(name, items, args) }?;
        Ok(self.runtime.synchronize_device()?)
    }

    pub fn synchronize_stream(&self) -> Result<()> {
        Ok(self.runtime.synchronize(self.stream)?)
    }

    /// # Safety
    /// `Args` is the kernel's struct, and the memory that it names is live until the kernel has ended.
    pub unsafe fn launch<Args>(&self, name: &'static CStr, items: usize, args: &Args) -> Result<()> {
        let grid = Grid { blocks: items.div_ceil(THREADS).min(self.most_blocks) as u32, threads: THREADS as u32 };
        // SAFETY: the caller's promise.
        Ok(unsafe { self.runtime.launch(self.kernel(name)?, grid, device::bytes_of(args), self.stream) }?)
    }

    pub fn upload(&self, to: Span, values: &[i32]) -> Result<()> {
        let to = to.part(0, size_of_val(values));
        // SAFETY: the host's end is the slice.
        unsafe { self.runtime.copy(to.address as usize, values.as_ptr() as usize, to.bytes) }?;
        Ok(self.runtime.synchronize_device()?)
    }

    pub fn download(&self, from: Span) -> Result<Vec<u8>> {
        let mut bytes = vec![0; from.bytes];
        self.synchronize_stream()?;
        // SAFETY: the vector has room.
        unsafe { self.runtime.copy(bytes.as_mut_ptr() as usize, from.address as usize, from.bytes) }?;
        Ok(bytes)
    }

    pub fn copy_all<'a>(&self, pairs: impl Iterator<Item = (Span<'a>, Span<'a>)>) -> Result<()> {
        self.queue_copies(pairs).and_then(|()| self.synchronize_stream())
    }

    /// Each pair is a destination and a source.
    pub fn queue_copies<'a>(&self, pairs: impl Iterator<Item = (Span<'a>, Span<'a>)>) -> Result<()> {
        for (to, from) in pairs {
            // SAFETY: both ends are device memory.
            unsafe { self.runtime.copy_async(to.address as usize, from.address as usize, to.bytes, self.stream) }?;
        }
        Ok(())
    }

    pub fn fill(&self, data: Span, pattern: Pattern) -> Result<()> {
        self.run_over(c"bench_fill", data, pattern, 0)
    }

    pub fn verify(&self, data: Span, pattern: Pattern) -> Result<()> {
        let (counter, mut wrong_words) = (self.allocate(4)?, 0_u32);
        // The hash of word 0 is 0.
        self.fill(counter.all(), Pattern { first_word: 0, offset: 0 })?;
        self.run_over(c"bench_verify", data, pattern, counter.all().address)?;
        // SAFETY: the host's end is four bytes long.
        unsafe { self.runtime.copy(&raw mut wrong_words as usize, counter.address, 4) }?;
        ensure!(wrong_words == 0, "wrong data in {wrong_words} of {} words", data.bytes.div_ceil(4));
        Ok(())
    }

    fn run_over(&self, kernel: &'static CStr, data: Span, pattern: Pattern, wrong_words: u64) -> Result<()> {
        let (Span { address, bytes, .. }, Pattern { first_word, offset }) = (data, pattern);
        let args = PatternArgs { address, bytes: bytes as u64, first_word, wrong_words, offset: offset.into() };
        // SAFETY: both pattern kernels take this struct, and the span is live.
        unsafe { self.run_kernel(kernel, bytes.div_ceil(4), &args) }
    }
}
