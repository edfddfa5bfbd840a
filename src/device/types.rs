//! The values that all runtimes share. Addresses are `usize`, since the CPU may not dereference most of them.

use bytemuck::{Pod, Zeroable};
use std::fmt;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{call} failed: {text} (error {code})")]
    Call { call: &'static str, code: i32, text: String },
    #[error("{0}")]
    Unavailable(String),
    #[error("this runtime cannot {0}")]
    Unsupported(&'static str),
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
    /// Managed memory that a kernel would have to fetch from the host, at the address that was asked about.
    pub lives_on_host: bool,
}

impl Allocation {
    pub fn contains(&self, address: usize, bytes: usize) -> bool {
        address.checked_sub(self.base).and_then(|offset| offset.checked_add(bytes)).is_some_and(|end| end <= self.size)
    }
}

/// One mapping within a range of VMM memory.
#[derive(Clone, Copy, Debug)]
pub struct Chunk {
    pub base: usize,
    pub size: usize,
    /// Higher than that of every earlier mapping.
    pub id: u64,
    pub ordinal: i32,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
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

/// A kernel's arguments, as `Kernels::launch` takes them.
pub fn bytes_of<Args>(args: &Args) -> *const [u8] {
    std::ptr::slice_from_raw_parts(std::ptr::from_ref(args).cast(), size_of::<Args>())
}
