//! What applications ask of HIP and CUDA, and ferry itself never does: other allocators, and graphs.

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use ferry::device::{Backend, Runtime, Stream, vmm::HANDLE_IS_FILE};
use libloading::Library;
use serde::Serialize;

/// As PyTorch's expandable segments have it.
const CHUNK_BYTES: usize = 20 << 20;
const GRANULE_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Allocator {
    /// hipMalloc or cudaMalloc
    Device,
    /// The stream-ordered pool
    Pool,
    /// Virtual memory management, in chunks of 20 MiB
    Vmm,
    /// The same with file descriptors for handles, as JAX and PyTorch ask for
    VmmFd,
    Managed,
}

pub struct Application {
    runtime: &'static dyn Runtime,
    library: Library,
}

pub struct Graph<'a> {
    application: &'a Application,
    executable: usize,
    stream: Stream,
}

fn place(word: &mut usize) -> usize {
    std::ptr::from_mut(word) as usize
}

/// The address and length of each.
fn chunks(start: usize, bytes: usize) -> impl Iterator<Item = (usize, usize)> {
    let bytes = bytes.next_multiple_of(GRANULE_BYTES);
    (0..bytes).step_by(CHUNK_BYTES).map(move |at| (start + at, CHUNK_BYTES.min(bytes - at)))
}

impl Application {
    pub fn new(runtime: &'static dyn Runtime) -> Result<Self> {
        // SAFETY: the library is loaded already.
        Ok(Self { runtime, library: unsafe { Library::new(runtime.library_path()) }? })
    }

    /// Calls a function by its name in HIP, less the prefix.
    ///
    /// # Safety
    /// These are its arguments, followed by zeros.
    unsafe fn call(&self, name: &str, [a, b, c, d, e]: [usize; 5]) -> Result<()> {
        let name = match (self.runtime.backend(), name) {
            (Backend::OpenCl, _) => bail!("OpenCL has neither graphs nor other allocators"),
            (Backend::Hip, _) => format!("hip{name}"),
            (_, "MallocManaged") => "cuMemAllocManaged".into(),
            (_, "StreamBeginCapture") => "cuStreamBeginCapture_v2".into(),
            _ => format!("cu{name}"),
        };
        type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> i32;
        // SAFETY: the caller's promise. Every argument is passed in a register, so further ones do no harm.
        let status = unsafe { self.library.get::<Function>(name.as_bytes())?(a, b, c, d, e) };
        ensure!(status == 0, "{name} failed with error {status}");
        Ok(())
    }

    pub fn allocate(&self, allocator: Allocator, bytes: usize, ordinal: i32, stream: Stream) -> Result<usize> {
        const ATTACH_GLOBAL: usize = 1;
        // Pinned memory on that device, which may read and write it.
        let handle_type = if allocator == Allocator::VmmFd { HANDLE_IS_FILE } else { 0 };
        let (properties, access, mut start) = ([1, handle_type, 1, ordinal, 0, 0, 0, 0], [1, ordinal, 3], 0);
        // SAFETY: the arguments are as the runtimes document them, and the places outlive the calls.
        unsafe {
            match allocator {
                Allocator::Device => start = self.runtime.allocate(bytes)?,
                Allocator::Pool => {
                    start = self.runtime.allocate_on(stream, bytes)?;
                    self.runtime.synchronize(stream)?;
                }
                Allocator::Managed => self.call("MallocManaged", [place(&mut start), bytes, ATTACH_GLOBAL, 0, 0])?,
                Allocator::Vmm | Allocator::VmmFd => {
                    self.call(
                        "MemAddressReserve",
                        [place(&mut start), bytes.next_multiple_of(GRANULE_BYTES), 0, 0, 0],
                    )?;
                    for (address, bytes) in chunks(start, bytes) {
                        let mut chunk = 0;
                        self.call("MemCreate", [place(&mut chunk), bytes, properties.as_ptr() as usize, 0, 0])?;
                        self.call("MemMap", [address, bytes, 0, chunk, 0])?;
                        self.call("MemRelease", [chunk, 0, 0, 0, 0])?;
                        self.call("MemSetAccess", [address, bytes, access.as_ptr() as usize, 1, 0])?;
                    }
                }
            }
        }
        Ok(start)
    }

    pub fn free(&self, allocator: Allocator, start: usize, bytes: usize) -> Result<()> {
        if !matches!(allocator, Allocator::Vmm | Allocator::VmmFd) {
            return Ok(self.runtime.free(start)?);
        }
        self.runtime.synchronize_device()?;
        // SAFETY: the runtime checks the addresses.
        unsafe {
            chunks(start, bytes).try_for_each(|(address, bytes)| self.call("MemUnmap", [address, bytes, 0, 0, 0]))?;
            self.call("MemAddressFree", [start, bytes.next_multiple_of(GRANULE_BYTES), 0, 0, 0])
        }
    }

    /// The graph of what `work` puts on the stream.
    pub fn capture(&self, stream: Stream, work: impl FnOnce() -> Result<()>) -> Result<Graph<'_>> {
        let (mut graph, mut executable) = (0, 0);
        // SAFETY: the arguments are as the runtimes document them, and the places outlive the calls.
        unsafe {
            self.call("StreamBeginCapture", [stream.0, 0, 0, 0, 0])?;
            work()?;
            self.call("StreamEndCapture", [stream.0, place(&mut graph), 0, 0, 0])?;
            self.call("GraphInstantiateWithFlags", [place(&mut executable), graph, 0, 0, 0])?;
            self.call("GraphDestroy", [graph, 0, 0, 0, 0])?;
        }
        Ok(Graph { application: self, executable, stream })
    }
}

impl Graph<'_> {
    /// # Safety
    /// The memory that the captured work names is live until the replay has ended.
    pub unsafe fn replay(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.application.call("GraphLaunch", [self.executable, self.stream.0, 0, 0, 0]) }
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle. A failure means a broken context, which the next call reports.
        let _ = unsafe { self.application.call("GraphExecDestroy", [self.executable, 0, 0, 0, 0]) };
    }
}
