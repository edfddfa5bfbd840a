//! What ferry needs from a GPU runtime: four traits that each has, and capabilities that only some have.
//!
//! Calls that name no device act on the one that `enter` selected. The runtime checks device addresses and handles; calls
//! that may touch host memory are unsafe.

use super::kernels::Source;
use super::links::Link;
use super::priority::StreamLimits;
use super::types::*;
use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::path::Path;

pub trait Runtime: Devices + Memory + Streams + Kernels + Sync + Send {
    fn backend(&self) -> Backend;
    /// Major and minor.
    fn version(&self) -> (u32, u32);
    fn library_path(&self) -> &Path;

    fn ipc(&self) -> Result<&dyn Ipc> {
        Err(Error::Unsupported("share memory or events between processes"))
    }
    fn vmm(&self) -> Result<&dyn Vmm> {
        Err(super::vmm::UNSUPPORTED)
    }
    fn pinning(&self) -> Result<&dyn Pinning> {
        Err(Error::Unsupported("pin memory that it did not allocate"))
    }
    fn pinned_allocator(&self) -> Result<&dyn PinnedAllocator> {
        Err(Error::Unsupported("allocate pinned memory"))
    }
    fn row_copies(&self) -> Result<&dyn RowCopies> {
        Err(Error::Unsupported("copy rows"))
    }
    fn default_stream(&self) -> Result<&dyn DefaultStream> {
        Err(Error::Unsupported("follow a default stream"))
    }
    fn idle_probes(&self) -> Result<&dyn IdleProbes> {
        Err(Error::Unsupported("tell whether a device is idle"))
    }
}

pub trait Devices {
    /// Starts the runtime, without making a context.
    fn device_count(&self) -> Result<i32>;
    fn describe(&self, ordinal: i32) -> Result<DeviceInfo>;
    /// The peak, in bytes a second.
    fn memory_bandwidth(&self, _ordinal: i32) -> Result<u64> {
        Err(Error::Unsupported("ask for the bandwidth of memory"))
    }
    fn link(&self, _ordinal: i32) -> Link {
        Link::Unknown
    }
    fn can_access_peer(&self, ordinal: i32, peer: i32) -> Result<bool>;
    /// Lets copies go directly to and from another device's memory, and returns whether they can.
    fn enable_peer_access(&self, peer: Device) -> Result<bool>;
    /// Makes a context on the device if there is none.
    fn open_device(&self, ordinal: i32) -> Result<Device>;
    /// The device that this thread has selected, if the application uses it.
    fn current_device(&self) -> Option<Device>;
    /// Selects a device for this thread, and returns the one to go back to if that was a change.
    fn select(&self, device: Device) -> Result<Option<Device>>;
    fn restore(&self, previous: Device);
    fn synchronize_device(&self) -> Result<()>;
}

pub trait Memory {
    /// The device or managed allocation around an address. Plain and pinned host memory have none.
    fn locate(&self, address: usize) -> Option<Allocation>;
    /// Whether `locate` would find an allocation: its device and whether it is managed. Every message asks this.
    fn classify(&self, address: usize) -> Option<(i32, bool)> {
        self.locate(address).map(|allocation| (allocation.device.ordinal, allocation.is_managed))
    }
    fn allocate(&self, bytes: usize) -> Result<usize>;
    fn free(&self, address: usize) -> Result<()>;
    /// Memory that exists for the work put on the stream from now on.
    fn allocate_on(&self, _stream: Stream, bytes: usize) -> Result<usize> {
        self.allocate(bytes)
    }
    fn free_on(&self, _stream: Stream, address: usize) -> Result<()> {
        self.free(address)
    }
    /// The runtime's blocking copy, in any direction.
    ///
    /// # Safety
    /// An end in host memory is valid for `bytes`.
    unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> Result<()>;
    /// # Safety
    /// An end in host memory is valid for `bytes` until the stream has done the copy.
    unsafe fn copy_async(&self, to: usize, from: usize, bytes: usize, stream: Stream) -> Result<()>;
    /// Uploads two rows that follow each other. NVIDIA's driver gives a small flat upload to the compute engine, which
    /// processes take turns on, and this to a copy engine.
    ///
    /// # Safety
    /// As for `copy_async`, of twice `row_bytes`.
    unsafe fn upload_rows(&self, to: usize, from: usize, row_bytes: usize, stream: Stream) -> Result<()>;
}

pub trait Streams {
    fn stream_limits(&self) -> Result<StreamLimits>;
    /// A stream with the priority and compute units of the parameters. Only HIP's with units waits for the null stream.
    fn create_stream(&self) -> Result<Stream>;
    fn destroy_stream(&self, stream: Stream) -> Result<()>;
    fn is_stream_idle(&self, stream: Stream) -> Result<bool>;
    fn synchronize(&self, stream: Stream) -> Result<()>;
    fn create_event(&self) -> Result<Event>;
    fn destroy_event(&self, event: Event) -> Result<()>;
    fn record_event(&self, event: Event, stream: Stream) -> Result<()>;
    fn has_happened(&self, event: Event) -> Result<bool>;
    /// Holds the stream's later work until the event's latest recording has happened.
    fn wait_for_event(&self, stream: Stream, event: Event) -> Result<()>;
}

pub trait Kernels {
    /// Does the part of loading a module that never waits for the device.
    fn compile(&self, source: &Source) -> Result<Vec<u8>>;
    fn load_module(&self, image: Vec<u8>) -> Result<Module>;
    fn find_kernel(&self, module: Module, name: &CStr) -> Result<Function>;
    /// # Safety
    /// `args` points to the struct that the kernel takes, and the memory that it names stays valid while it runs.
    unsafe fn launch(&self, kernel: Function, grid: Grid, args: *const [u8], stream: Stream) -> Result<()>;
}

pub trait Ipc {
    fn export(&self, base: usize) -> Result<IpcHandle>;
    /// Maps another process's allocation, and returns the address of its base.
    fn open_mapping(&self, handle: &IpcHandle) -> Result<usize>;
    fn close_mapping(&self, base: usize) -> Result<()>;
    /// An event that `export_event` takes.
    fn create_shared_event(&self) -> Result<Event>;
    fn export_event(&self, event: Event) -> Result<IpcHandle>;
    fn open_event(&self, handle: &IpcHandle) -> Result<Event>;
}

/// VMM memory has no IPC handle, but each of its chunks may have a file descriptor.
pub trait Vmm {
    /// For other device memory it may give any range around the address.
    fn find_chunk(&self, address: usize) -> Option<Chunk>;
    /// Whether `export_chunk` is worth a try.
    fn may_export_chunk(&self, address: usize) -> bool;
    fn export_chunk(&self, base: usize) -> Result<OwnedFd>;
    /// Maps another process's chunks, of these sizes, one after the other for a device. Returns the first address.
    fn map_chunks(&self, chunks: &[(OwnedFd, usize)], ordinal: i32) -> Result<usize>;
    fn unmap_chunks(&self, base: usize, bytes: usize) -> Result<()>;
    /// Whether `map_chunks` waits for the application's work.
    fn mapping_waits(&self) -> bool;
}

/// Any host memory can be pinned in place, and kernels and streams can then use it.
pub trait Pinning {
    /// Pins for all devices, and returns the address that kernels use.
    fn pin(&self, address: usize, bytes: usize) -> Result<usize>;
    fn unpin(&self, address: usize) -> Result<()>;
    /// Writes a word of pinned memory once the stream's earlier work is done and visible.
    ///
    /// # Safety
    /// The word stays pinned until then, and the host treats it as atomic.
    unsafe fn write_after(&self, stream: Stream, address: usize, value: u64) -> Result<()>;
    /// Holds the stream's later work until a word of pinned or device memory has a value, or unless `is_exact` a higher one.
    fn wait_for_value(&self, stream: Stream, address: usize, value: u64, is_exact: bool) -> Result<()>;
}

pub trait PinnedAllocator {
    /// Host memory for fast copies, which kernels cannot address. It lasts as long as the device.
    fn allocate_pinned(&self, bytes: usize) -> Result<usize>;
}

pub trait RowCopies {
    /// # Safety
    /// As for `Memory::copy_async`, of each row.
    unsafe fn copy_rows(&self, rows: &Rows, stream: Stream) -> Result<()>;
}

/// The application's work can be ordered by a default stream, and captured into graphs.
pub trait DefaultStream {
    /// Sets this thread's mode towards graph captures, and returns the one before.
    fn swap_capture_mode(&self, mode: u32) -> u32;
    /// A stream whose work follows the default stream's earlier work.
    fn create_blocking_stream(&self) -> Result<Stream>;
    /// Whether work on the stream becomes part of a graph. Fails for a stream that has been destroyed.
    fn is_capturing(&self, stream: Stream) -> Result<bool>;
    /// While a blocking stream is being captured, any use of the default stream invalidates that capture.
    fn is_usable(&self) -> bool;
    /// Makes the application's blocking copies to an allocation end before they return, where that is optional.
    fn make_copies_synchronous(&self, allocation: &Allocation);
}

/// Ways to learn that a device's work has ended, which hold up no other thread and invalidate no capture.
pub trait IdleProbes: Sync {
    /// Records an event after all work of the device.
    fn record_device_event(&self, _event: Event) -> Result<()> {
        Err(Error::Unsupported("record an event on a whole device"))
    }
    /// A resource whose release waits for the whole device.
    fn create_sentinel(&self) -> Result<usize>;
    fn release_sentinel(&self, sentinel: usize) -> Result<()>;
    /// Whether creating a sentinel waits for the device too.
    fn sentinels_need_idle_device(&self) -> bool;
}

/// In this mode a thread's calls do not invalidate a graph capture.
const RELAXED_CAPTURE: u32 = 2;

/// Puts the application's current device and capture mode back when dropped.
#[must_use]
pub struct Entered<'a> {
    runtime: &'a dyn Runtime,
    previous: Option<Device>,
    capture_mode: u32,
}

impl dyn Runtime {
    /// Comes before every call that may be illegal beside a graph capture.
    pub fn enter(&self, device: Device) -> Result<Entered<'_>> {
        let previous = self.select(device)?;
        let capture_mode = self.default_stream().map_or(RELAXED_CAPTURE, |it| it.swap_capture_mode(RELAXED_CAPTURE));
        Ok(Entered { runtime: self, previous, capture_mode })
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if self.capture_mode != RELAXED_CAPTURE {
            let _ = self.runtime.default_stream().map(|it| it.swap_capture_mode(self.capture_mode));
        }
        if let Some(previous) = self.previous {
            self.runtime.restore(previous);
        }
    }
}
