//! What is particular to HIP, from ROCm 5.7 to 7.
//!
//! # What ferry assumes
//!
//! | Checked in | Means |
//! |---|---|
//! | Source | Read in ROCm/clr 5.7.1, 6.2, 6.3 or 6.4.3, or in ROCr of October 2024. Of ROCm 7, only parts of a development branch were read |
//! | Headers | A test holds it against 5.7's headers and the bindings of 6.2, 6.4, 7.0 and 7.14 |
//! | Library | A test runs ROCm 6.3's libamdhip64 or hiprtc, with no device |
//! | Code | A test finds the instructions in what hiprtc 6.3 makes for gfx90a and gfx942. Their meaning is from LLVM's AMDGPU memory model |
//!
//! The emulator follows the same reading, so it shows that ferry agrees with these tables, and no more.
//!
//! # Memory
//!
//! | Assumption | Checked in |
//! |---|---|
//! | Function names, constants and layouts. The memory types and the IPC flag changed with ROCm 6 | Headers, library |
//! | With no device, every call fails and none crashes | Library |
//! | A query on plain host memory fails in ROCm 5 and gives type 0 later, with or without XNACK | Source |
//! | Managed memory has `isManaged` set. Memory that only ROCr knows has an absurd range, and is staged | Source |
//! | HSA can be asked about an address without starting anything, and knows the memory of OpenMP offload. HIP's copies take that memory | Source, headers |
//! | Each allocation has a new buffer id, of 4 bytes | Source |
//! | Registered memory is fine-grained, so the CPU sees a kernel's flag at once. Kernels need its device address, which may differ from the host's | Source |
//! | `hipDeviceReset` ends a device's streams and allocations, so a small allocation shows that it happened | Source |
//! | With a large BAR the CPU can address `hipMalloc` memory. A write has landed after a fence, the HDP flush and a read back | Source: HIP writes kernel arguments with these steps |
//!
//! # IPC
//!
//! | Assumption | Checked in |
//! |---|---|
//! | An open gives the base of the allocation, also of a small one that shares a 2 MiB block | Source |
//! | A new allocation may get an old handle, so mappings are keyed by buffer id | Source |
//! | An open fails in the exporting process, and a second open is counted | Source |
//! | An open maps the memory for the current device and its peers, with no call to enable peer access | Source |
//! | A queued copy holds a mapping until the host has waited for it, so ferry synchronises the device before a close | Source |
//! | A mapping keeps freed memory valid until it is closed | Emulator only: that is the kernel driver's part |
//! | Pool memory fails to export or behaves as ordinary memory | Emulator only |
//! | VMM memory gets a handle that does harm, so it is never asked for. Only it answers `hipMemGetAccess`, from ROCm 6.1 on | Source |
//! | `hipMemMap` waits for the null stream, so a peer's VMM chunks are mapped only on an idle GPU | Source |
//! | From ROCm 7.14 on, a retained handle holds a reference, and an import takes the file descriptor by value | Emulator only. A merged pull request adds the reference |
//!
//! # Streams and kernels
//!
//! | Assumption | Checked in |
//! |---|---|
//! | Work starts when it is queued, with no flush | Source |
//! | `hipStreamWriteValue64` takes registered memory, and writes after a barrier that releases to the whole system | Source |
//! | `hipMemcpy` within a device may return early, so ferry waits for the stream | Source |
//! | hiprtc is told the architecture. Before ROCm 7 it finds that itself only through the link `libamdhip64.so` | Source, library |
//! | The kernels compile for gfx90a, gfx942 and gfx1100. None uses the width of a wavefront | Library |
//! | A launch acquires only at the device's scope, so each kernel drops cached lines of its peers' memory | Source, code |
//! | A volatile load waits for the one before it, so payload is read with non-temporal loads | Code |
//! | A Radeon cannot drop cached lines of a peer's memory, so the runtime copies between two of them | Source |
//! | Up to ROCm 6.0 no stream may be queried beside a capture, even in relaxed mode. An event may | Source |
//! | An MI300 has an L2 cache for each die, so what other blocks poll is stored through it | Code |
//! | The clock ticks at 25 MHz up to MI250, and at 100 MHz after. It times only `linger_us` | RCCL's source, for the Instinct GPUs |
//! | A kernel sees what a peer or the CPU wrote to its device before the launch | Nowhere. `peer-one-sided`, `peer-reductions` and `large-bar` test it |

use super::PciAddress;
use super::driver::{NOT_MINE, NOT_READY, Vendor};
use super::kernels::Source;
use super::links::{self, Link};
use super::symbols::{Entry, Lookup, call, functions};
use super::unanswered::require_host_memory;
use super::vmm::LOCATION_IS_DEVICE;
use super::{runtime::*, types::*};
use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};

functions!(Api {
    take_last_error: ["hipGetLastError"]();
    last_error: ["hipPeekAtLastError"]();
    pointer_attributes: ["hipPointerGetAttributes"](&mut PointerAttributes, usize);
    pointer_attribute: ["hipPointerGetAttribute"](&mut u64, c_int, usize);
    address_range: ["hipMemGetAddressRange"](&mut usize, &mut usize, usize);
    current_ordinal: ["hipGetDevice"](&mut c_int);
    set_ordinal: ["hipSetDevice"](c_int);
    create_masked_stream: ["hipExtStreamCreateWithCUMask"](&mut Stream, c_uint, *const u32);
    copy: ["hipMemcpy"](usize, usize, usize, c_int);
    copy_async: ["hipMemcpyAsync"](usize, usize, usize, c_int, Stream);
    copy_rows: ["hipMemcpy2DAsync"](usize, usize, usize, usize, usize, usize, c_int, Stream);
    mapped_access: ["hipMemGetAccess"](&mut u64, &[c_int; 2], usize);
    link_type: ["hipExtGetLinkTypeAndHopCount"](c_int, c_int, &mut u32, &mut u32);
    allocate: ["hipMalloc"](&mut usize, usize);
    free: ["hipFree"](usize);
});

#[derive(Default)]
#[repr(C)]
pub struct PointerAttributes {
    pub memory_type: c_int,
    pub ordinal: c_int,
    pub device_pointer: usize,
    pub host_pointer: usize,
    pub is_managed: c_int,
    pub allocation_flags: c_uint,
}

/// The values that changed with ROCm 6.
pub struct Conventions {
    pub memory_device: c_int,
    pub ipc_lazy_peer_access: c_uint,
}
pub const ROCM_5: Conventions = Conventions { memory_device: 1, ipc_lazy_peer_access: 0 };
pub const ROCM_6_AND_LATER: Conventions = Conventions { memory_device: 2, ipc_lazy_peer_access: 1 };

pub const POINTER_BUFFER_ID: c_int = 7;
pub const DEVICE_MEMORY_BUS_BITS: c_int = 59;
pub const DEVICE_MEMORY_KILOHERTZ: c_int = 60;
pub const DEVICE_MULTIPROCESSORS: c_int = 63;
pub const DEVICE_HDP_FLUSH_REGISTER: c_int = 10005;
pub const DEVICE_IS_LARGE_BAR: c_int = 10011;
pub const COPY_ANY_DIRECTION: c_int = 4;
pub const LINK_XGMI: u32 = 4;

/// The call that fills `hipDeviceProp_t`, the size of that, and the offset of its `gcnArchName`.
pub struct PropertiesLayout {
    pub function: &'static str,
    pub bytes: usize,
    pub architecture: usize,
}
pub const OLD_PROPERTIES: PropertiesLayout =
    PropertiesLayout { function: "hipGetDeviceProperties", bytes: 792, architecture: 396 };
pub const NEW_PROPERTIES: PropertiesLayout =
    PropertiesLayout { function: "hipGetDevicePropertiesR0600", bytes: 1472, architecture: 1160 };

#[repr(C, align(8))]
struct Properties([u8; NEW_PROPERTIES.bytes]);

type GetProperties = unsafe extern "C" fn(&mut Properties, c_int) -> c_int;
type ErrorText = unsafe extern "C" fn(c_int) -> *const c_char;

pub struct Hip {
    api: Api,
    error_text: Option<ErrorText>,
    /// With the offset of the architecture.
    properties: Option<(Entry<GetProperties>, usize)>,
    version: (u32, u32),
    conventions: Conventions,
    library: PathBuf,
}

impl Hip {
    fn clear_error(&self) {
        // SAFETY: it takes nothing.
        unsafe { (self.api.take_last_error.function)() };
    }

    /// Such as `gfx90a:sramecc+:xnack-`.
    fn architecture(&self, ordinal: c_int) -> Option<String> {
        let ((entry, offset), mut properties) = (self.properties.as_ref()?, Properties([0; _]));
        // SAFETY: it fills at most the longer of the two layouts.
        self.probe(entry, |get| unsafe { get(&mut properties, ordinal) })?;
        let name = CStr::from_bytes_until_nul(&properties.0[*offset..]).ok()?.to_str().ok()?;
        name.starts_with("gfx").then(|| name.into())
    }

    /// Only such memory has an access setting. Up to ROCm 6.0 the query succeeds for any address, and writes nothing.
    fn is_vmm(&self, address: usize) -> bool {
        const UNWRITTEN: u64 = u64::MAX;
        let location = [LOCATION_IS_DEVICE, self.current_device().map_or(0, |device| device.ordinal)];
        let ask = || {
            let mut access = UNWRITTEN;
            // SAFETY: it writes one word, and does not touch the address.
            self.probe(&self.api.mapped_access, |query| unsafe { query(&mut access, &location, address) });
            access != UNWRITTEN
        };
        // The query fails for other memory, which would replace an error that this thread has yet to read.
        // SAFETY: it takes nothing.
        match unsafe { (self.api.last_error.function)() } {
            0 => ask(),
            _ => std::thread::scope(|scope| scope.spawn(ask).join().unwrap_or(true)),
        }
    }

    /// For calls that fail in the normal course of things, and so must not build an `Error`.
    #[inline]
    fn probe<Signature>(&self, entry: &Entry<Signature>, call: impl FnOnce(&Signature) -> c_int) -> Option<()> {
        if call(&entry.function) == 0 {
            return Some(());
        }
        self.clear_error();
        None
    }
}

impl Vendor for Hip {
    const BACKEND: Backend = Backend::Hip;
    const MULTIPROCESSORS_ATTRIBUTE: c_int = DEVICE_MULTIPROCESSORS;
    const MEMORY_KILOHERTZ_ATTRIBUTE: c_int = DEVICE_MEMORY_KILOHERTZ;
    const MEMORY_BUS_BITS_ATTRIBUTE: c_int = DEVICE_MEMORY_BUS_BITS;

    fn load(lookup: Lookup, library: &Path, version: c_int) -> Result<Self> {
        let version = (version as u32 / 10_000_000, version as u32 / 100_000 % 100);
        // SAFETY: that is the function's signature.
        let error_text =
            lookup("hipGetErrorString").map(|text| unsafe { std::mem::transmute::<*mut c_void, ErrorText>(text) });
        let conventions = if version.0 < 6 { ROCM_5 } else { ROCM_6_AND_LATER };
        let properties = [NEW_PROPERTIES, OLD_PROPERTIES].iter().find_map(|layout| {
            // SAFETY: that is the signature of both.
            let function = unsafe { std::mem::transmute::<*mut c_void, GetProperties>(lookup(layout.function)?) };
            Some((Entry { name: layout.function, function }, layout.architecture))
        });
        Ok(Hip { api: Api::load(lookup, 0)?, error_text, properties, version, conventions, library: library.into() })
    }

    fn version(&self) -> (u32, u32) {
        self.version
    }

    #[cold]
    fn failure(&self, call: &'static str, code: c_int) -> Error {
        self.clear_error();
        // SAFETY: it returns a static string for every code.
        let text = self.error_text.map(|error_text| unsafe { CStr::from_ptr(error_text(code)) });
        Error::Call { call, code, text: text.unwrap_or(c"unknown error").to_string_lossy().into() }
    }

    /// ROCm 7 may not have recorded it, and the error on record is then the application's.
    fn hide_not_ready(&self) {
        // SAFETY: it takes nothing.
        if unsafe { (self.api.last_error.function)() } == NOT_READY {
            self.clear_error();
        }
    }

    fn ipc_open_flags(&self) -> c_uint {
        self.conventions.ipc_lazy_peer_access
    }

    /// HIP counts a queued copy as a user of a mapping until the host has waited for it, and ferry only polls flags. A
    /// close before that leaves a dangling entry in HIP's table of addresses. From ROCm 6 on the close itself waits.
    fn waits_to_close(&self) -> bool {
        self.version.0 < 6
    }

    /// HIP gives a handle for VMM memory too, which on ROCm 7.0 leaks or upsets the kernel driver.
    fn check_exportable(&self, base: usize) -> Result<()> {
        (!self.is_vmm(base)).then_some(()).ok_or_else(|| Error::Unavailable("it is VMM memory".into()))
    }

    /// Earlier versions count no reference for a retained handle. It is not the default, since faults in imported chunks
    /// are reported for later versions too.
    fn shares_vmm(&self) -> bool {
        self.version >= (7, 14) && crate::settings::VMM_IPC.or_auto(false)
    }

    fn find_chunk(&self, address: usize) -> Option<Chunk> {
        let Allocation { base, size, id, device, .. } = self.locate(address)?;
        (size > 0).then_some(Chunk { base, size, id, ordinal: device.ordinal })
    }

    fn may_export_chunk(&self, address: usize) -> bool {
        self.is_vmm(address)
    }

    fn describe(&self, ordinal: i32, info: &mut DeviceInfo, attribute: &dyn Fn(c_int) -> Option<usize>) {
        if let Some(architecture) = self.architecture(ordinal) {
            info.name += &format!(" ({architecture})");
            // The Radeons, from gfx10 on.
            info.caches_peer_memory = architecture.starts_with("gfx1");
        }
        info.large_bar = attribute(DEVICE_IS_LARGE_BAR).is_some_and(|is_large| is_large != 0);
        if info.large_bar {
            info.flush_register = attribute(DEVICE_HDP_FLUSH_REGISTER).filter(|register| *register != 0);
        }
    }

    fn link(&self, ordinal: i32, pci: PciAddress, devices: i32) -> Link {
        let ask = |peer| {
            let (mut kind, mut hops) = (0, 0);
            call!(self, self.api.link_type, ordinal, peer, &mut kind, &mut hops)
                .ok()
                .map(|()| (kind != LINK_XGMI, hops))
        };
        match (0..devices).filter(|peer| *peer != ordinal).filter_map(ask).min() {
            Some((true, _)) => Link::Pcie,
            Some((false, ..=1)) => Link::Mesh,
            Some((false, _)) => Link::Switch,
            None => links::ask_linux(pci),
        }
    }

    fn compile(&self, source: &Source) -> Result<Vec<u8>> {
        // Left to itself, the hiprtc of ROCm 5 and 6 asks whichever `libamdhip64.so` the loader finds. That link comes
        // only with the development package, and may lead to another ROCm than the application's.
        let architecture = self.current_device().and_then(|device| self.architecture(device.ordinal));
        let target = architecture.and_then(|name| CString::new(format!("--offload-arch={name}")).ok());
        super::hiprtc::Compiler::beside(&self.library, self.version.0)?.compile(source, target.as_deref().as_slice())
    }

    fn create_masked_stream(&self, mask: &[u32]) -> Result<Stream> {
        let mut stream = Stream::default();
        call!(self, self.api.create_masked_stream, &mut stream, mask.len() as c_uint, mask.as_ptr()).map(|()| stream)
    }

    fn open_device(&self, ordinal: i32) -> Result<Device> {
        Ok(Device { ordinal, context: 0 })
    }

    fn current_device(&self) -> Option<Device> {
        let mut ordinal = 0;
        // SAFETY: it writes one int.
        self.probe(&self.api.current_ordinal, |get| unsafe { get(&mut ordinal) })?;
        Some(Device { ordinal, context: 0 })
    }

    fn select(&self, device: Device) -> Result<Option<Device>> {
        let mut ordinal = 0;
        call!(self, self.api.current_ordinal, &mut ordinal)?;
        if ordinal == device.ordinal {
            return Ok(None);
        }
        call!(self, self.api.set_ordinal, device.ordinal).map(|()| Some(Device { ordinal, context: 0 }))
    }

    fn restore(&self, previous: Device) {
        if let Err(error) = call!(self, self.api.set_ordinal, previous.ordinal) {
            crate::warn!("could not make device {} current again: {error}. Check the GPU's health.", previous.ordinal);
        }
    }

    fn classify(&self, address: usize) -> Option<(i32, bool)> {
        let mut attributes = PointerAttributes::default();
        // SAFETY: it fills the struct and does not touch the address. ROCm 5 fails for plain host memory.
        let status = unsafe { (self.api.pointer_attributes.function)(&mut attributes, address) };
        if status != 0 {
            self.clear_error();
            if !NOT_MINE.contains(&status) {
                require_host_memory(address, &self.failure(self.api.pointer_attributes.name, status));
            }
            return None;
        }
        let is_managed = attributes.is_managed != 0;
        (attributes.memory_type == self.conventions.memory_device || is_managed)
            .then_some((attributes.ordinal.max(0), is_managed))
    }

    fn locate(&self, address: usize) -> Option<Allocation> {
        let (ordinal, is_managed) = self.classify(address)?;
        let device = Device { ordinal, context: 0 };
        let (mut base, mut size, mut id) = (0, 0, 0);
        // SAFETY: they write two words, and the low half of a zeroed one.
        let is_known =
            self.probe(&self.api.address_range, |query| unsafe { query(&mut base, &mut size, address) }).is_some()
                && self
                    .probe(&self.api.pointer_attribute, |query| unsafe { query(&mut id, POINTER_BUFFER_ID, address) })
                    .is_some();
        // Memory that only the layer below HIP knows comes with an absurd range. An empty range is never shared.
        if !is_known || size > 1 << 46 {
            (base, size, id) = (address, 0, 0);
        }
        Some(Allocation { base, size, id, device, is_managed, lives_on_host: false })
    }

    unsafe fn copy_rows(&self, rows: &Rows, stream: Stream) -> Result<()> {
        let Rows { to, to_pitch, from, from_pitch, row_bytes, count } = *rows;
        call!(self, self.api.copy_rows, to, to_pitch, from, from_pitch, row_bytes, count, COPY_ANY_DIRECTION, stream)
    }

    unsafe fn copy(&self, to: usize, from: usize, bytes: usize, stream: Option<Stream>) -> Result<()> {
        match stream {
            Some(stream) => call!(self, self.api.copy_async, to, from, bytes, COPY_ANY_DIRECTION, stream),
            None => call!(self, self.api.copy, to, from, bytes, COPY_ANY_DIRECTION),
        }
    }
}

impl IdleProbes for Hip {
    fn create_sentinel(&self) -> Result<usize> {
        let mut address = 0;
        call!(self, self.api.allocate, &mut address, 1).map(|()| address)
    }

    fn release_sentinel(&self, address: usize) -> Result<()> {
        call!(self, self.api.free, address)
    }

    fn sentinels_need_idle_device(&self) -> bool {
        false
    }
}
