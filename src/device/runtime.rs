//! What ferry needs from a GPU runtime. Addresses are `usize`, since the CPU may not dereference most of them.

use super::kernels::Source;
use super::priority::StreamLimits;
use std::ffi::CStr;
use std::fmt;
use std::path::Path;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{call} failed: {text} (error {code})")]
    Call { call: &'static str, code: i32, text: String },
    #[error("{0}")]
    Unavailable(String),
    /// The same request may succeed later.
    #[error("it would wait for the application's work on the GPU")]
    Busy,
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Hip,
    Cuda,
    OpenCl,
}

impl Backend {
    pub const ALL: [Backend; 3] = [Backend::Hip, Backend::Cuda, Backend::OpenCl];

    pub fn name(self) -> &'static str {
        match self {
            Backend::Hip => "hip",
            Backend::Cuda => "cuda",
            Backend::OpenCl => "opencl",
        }
    }
}

/// A GPU as one process sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    pub ordinal: i32,
    /// CUDA's context, or ferry's record of an OpenCL context; zero on HIP, where the ordinal is enough.
    pub context: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    pub base: usize,
    pub size: usize,
    /// Never used twice in a process, unlike the address.
    pub id: u64,
    pub device: Device,
    pub is_managed: bool,
}

impl Allocation {
    pub fn contains(&self, address: usize, bytes: usize) -> bool {
        address.checked_sub(self.base).and_then(|offset| offset.checked_add(bytes)).is_some_and(|end| end <= self.size)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PciAddress {
    pub domain: u32,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl PciAddress {
    /// Some OpenCL devices have none. All zero is the host bridge's.
    pub fn is_known(self) -> bool {
        self != PciAddress::default()
    }

    pub fn parse(text: &str) -> Option<PciAddress> {
        let mut fields = text.split([':', '.']).map(|field| u32::from_str_radix(field, 16).ok());
        let domain = fields.next()??;
        let mut byte = || u8::try_from(fields.next()??).ok();
        Some(PciAddress { domain, bus: byte()?, device: byte()?, function: byte()? })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:04x}:{:02x}:{:02x}.{:x}", self.domain, self.bus, self.device, self.function)
    }
}

#[derive(Clone, Debug)]
pub struct DeviceInfo {
    pub name: String,
    pub pci: PciAddress,
    /// The same in every process of a node, whichever devices each can see.
    pub identity: u64,
    pub multiprocessors: u32,
    /// The CPU can address device memory.
    pub large_bar: bool,
    /// The register that makes CPU writes visible to the GPU, where there is one.
    pub flush_register: Option<usize>,
    /// Processes take turns on the GPU, and a turn is slow to start.
    pub time_sliced: bool,
    /// A kernel may see stale data in the memory of another such GPU.
    pub caches_peer_memory: bool,
}

macro_rules! handles {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub usize);
    )*};
}
handles!(Stream, Event, Module, Function);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub blocks: u32,
    pub threads: u32,
}

/// Rows of one length, with the address of the first and the distance between them at each end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    pub to: usize,
    pub to_pitch: usize,
    pub from: usize,
    pub from_pitch: usize,
    pub row_bytes: usize,
    pub count: usize,
}

/// In this mode a thread's calls do not invalidate a graph capture.
const RELAXED_CAPTURE: u32 = 2;

pub fn lacks<Value>(what: &str) -> Result<Value> {
    Err(Error::Unavailable(format!("this runtime cannot {what}")))
}

/// A kernel's arguments, as `Runtime::launch` takes them.
pub fn bytes_of<Args>(args: &Args) -> *const [u8] {
    std::ptr::slice_from_raw_parts(std::ptr::from_ref(args).cast(), size_of::<Args>())
}

/// Calls that name no device act on the one that `enter` selected. The runtime checks device addresses and handles;
/// calls that may touch host memory are unsafe.
pub trait Runtime: Sync + Send {
    fn backend(&self) -> Backend;
    /// Major and minor.
    fn version(&self) -> (u32, u32);
    fn library_path(&self) -> &Path;
    /// Whether it can pin any host memory and map another process's device memory. Else it has `allocate_pinned`.
    fn shares_memory(&self) -> bool {
        true
    }

    /// Starts the runtime, without making a context.
    fn device_count(&self) -> Result<i32>;
    fn describe(&self, ordinal: i32) -> Result<DeviceInfo>;
    /// The peak, in bytes a second.
    fn memory_bandwidth(&self, ordinal: i32) -> Result<u64>;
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
    /// Sets this thread's mode towards graph captures, and returns the one before.
    fn swap_capture_mode(&self, mode: u32) -> u32 {
        mode
    }

    /// Records an event after all work of the device, unless that could invalidate a capture.
    fn record_device_event(&self, _event: Event) -> Result<()> {
        lacks("record an event on a whole device")
    }
    /// A resource whose release waits for the whole device, yet holds up no other thread and invalidates no capture.
    fn create_sentinel(&self) -> Result<usize> {
        lacks("wait for a device in the background")
    }
    fn release_sentinel(&self, _sentinel: usize) -> Result<()> {
        lacks("wait for a device in the background")
    }
    /// Whether creating a sentinel waits for the device too.
    fn sentinels_need_idle_device(&self) -> bool {
        false
    }

    /// The device or managed allocation around an address. Plain and pinned host memory have none.
    fn locate(&self, address: usize) -> Option<Allocation>;
    /// Whether `locate` would find an allocation: its device and whether it is managed. Every message asks this.
    fn classify(&self, address: usize) -> Option<(i32, bool)> {
        self.locate(address).map(|allocation| (allocation.device.ordinal, allocation.is_managed))
    }
    /// Makes the application's blocking copies to an allocation end before they return, where that is optional.
    fn make_copies_synchronous(&self, allocation: &Allocation);
    fn allocate(&self, bytes: usize) -> Result<usize>;
    fn free(&self, address: usize) -> Result<()>;
    /// Memory that exists for the work put on the stream from now on.
    fn allocate_on(&self, stream: Stream, bytes: usize) -> Result<usize>;
    fn free_on(&self, stream: Stream, address: usize) -> Result<()>;
    /// Free and total bytes.
    fn memory_info(&self) -> Result<(usize, usize)>;
    /// Pins host memory for all devices, and returns the address that kernels use for it.
    fn pin(&self, address: usize, bytes: usize) -> Result<usize>;
    fn unpin(&self, address: usize) -> Result<()>;
    /// Host memory for fast copies, which kernels cannot address. It lasts as long as the device.
    fn allocate_pinned(&self, _bytes: usize) -> Result<usize> {
        Err(Error::Unavailable("this runtime pins memory in place".into()))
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
    /// # Safety
    /// As for `copy_async`, of each row.
    unsafe fn copy_rows(&self, _rows: &Rows, _stream: Stream) -> Result<()> {
        lacks("copy rows")
    }
    /// Writes a word of pinned or device memory once the stream's earlier work is done and visible.
    fn write_after(&self, stream: Stream, address: usize, value: u64) -> Result<()>;
    /// Holds the stream's later work until a word of pinned memory has reached a value.
    fn wait_for_value(&self, _stream: Stream, _address: usize, _value: u64) -> Result<()> {
        lacks("wait for a word")
    }

    fn stream_limits(&self) -> Result<StreamLimits>;
    /// A stream with the priority and compute units of the parameters. Only HIP's with units waits for the null stream.
    fn create_stream(&self) -> Result<Stream>;
    /// A stream whose work follows the default stream's earlier work.
    fn create_blocking_stream(&self) -> Result<Stream> {
        lacks("follow the default stream")
    }
    /// While a blocking stream is being captured, any use of the default stream invalidates that capture.
    fn is_default_stream_usable(&self) -> bool {
        true
    }
    fn destroy_stream(&self, stream: Stream) -> Result<()>;
    fn is_stream_idle(&self, stream: Stream) -> Result<bool>;
    fn synchronize(&self, stream: Stream) -> Result<()>;
    fn create_event(&self) -> Result<Event>;
    fn destroy_event(&self, event: Event) -> Result<()>;
    fn record_event(&self, event: Event, stream: Stream) -> Result<()>;
    fn has_happened(&self, event: Event) -> Result<bool>;
    /// Holds the stream's later work until the event's latest recording has happened.
    fn wait_for_event(&self, stream: Stream, event: Event) -> Result<()>;
    /// An event that `export_event` takes.
    fn create_shared_event(&self) -> Result<Event>;
    fn export_event(&self, event: Event) -> Result<IpcHandle>;
    fn open_event(&self, handle: &IpcHandle) -> Result<Event>;

    fn export(&self, base: usize) -> Result<IpcHandle>;
    /// Maps another process's allocation, and returns the address of its base.
    fn open_mapping(&self, handle: &IpcHandle) -> Result<usize>;
    fn close_mapping(&self, base: usize) -> Result<()>;

    /// Does the part of loading a module that never waits for the device.
    fn compile(&self, source: &Source) -> Result<Vec<u8>>;
    fn load_module(&self, image: Vec<u8>) -> Result<Module>;
    fn find_kernel(&self, module: Module, name: &CStr) -> Result<Function>;
    /// # Safety
    /// `args` points to the struct that the kernel takes, and the memory that it names stays valid while it runs.
    unsafe fn launch(&self, kernel: Function, grid: Grid, args: *const [u8], stream: Stream) -> Result<()>;
}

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
        Ok(Entered {
            runtime: self,
            previous: self.select(device)?,
            capture_mode: self.swap_capture_mode(RELAXED_CAPTURE),
        })
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if self.capture_mode != RELAXED_CAPTURE {
            self.runtime.swap_capture_mode(self.capture_mode);
        }
        if let Some(previous) = self.previous {
            self.runtime.restore(previous);
        }
    }
}
