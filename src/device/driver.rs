//! HIP and CUDA's driver API as one `Runtime`: the calls that differ only in name, over a `Vendor` for the rest.

use super::kernels::Source;
use super::links::Link;
use super::priority::{StreamChoice, StreamLimits};
use super::symbols::{Entry, Lookup, call, functions};
use super::{runtime::*, types::*, vmm};
use delegate::delegate;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::hash::BuildHasher;
use std::path::{Path, PathBuf};
use std::ptr;

functions!(Common {
    init: ["hipInit", "cuInit"](c_uint);
    version: ["hipRuntimeGetVersion", "cuDriverGetVersion"](&mut c_int);
    device_count: ["hipGetDeviceCount", "cuDeviceGetCount"](&mut c_int);
    device_name: ["hipDeviceGetName", "cuDeviceGetName"](*mut c_char, c_int, c_int);
    pci_address: ["hipDeviceGetPCIBusId", "cuDeviceGetPCIBusId"](*mut c_char, c_int, c_int);
    uuid: ["hipDeviceGetUuid", "cuDeviceGetUuid_v2"](&mut [u8; 16], c_int);
    attribute: ["hipDeviceGetAttribute", "cuDeviceGetAttribute"](&mut usize, c_int, c_int);
    can_access_peer: ["hipDeviceCanAccessPeer", "cuDeviceCanAccessPeer"](&mut c_int, c_int, c_int);
    enable_peer_access: ["hipDeviceEnablePeerAccess", "cuCtxEnablePeerAccess"](usize, c_uint);
    synchronize_device: ["hipDeviceSynchronize", "cuCtxSynchronize"]();
    swap_capture_mode: ["hipThreadExchangeStreamCaptureMode", "cuThreadExchangeStreamCaptureMode"](&mut c_uint);
    capture_status: ["hipStreamIsCapturing", "cuStreamIsCapturing"](Stream, &mut c_uint);
    wait_value: ["hipStreamWaitValue64", "cuStreamWaitValue64_v2"](Stream, usize, u64, c_uint, u64);
    allocate: ["hipMalloc", "cuMemAlloc_v2"](&mut usize, usize);
    free: ["hipFree", "cuMemFree_v2"](usize);
    range_attribute: ["hipMemRangeGetAttribute", "cuMemRangeGetAttribute"](&mut c_int, usize, c_int, usize, usize);
    allocate_on: ["hipMallocAsync", "cuMemAllocAsync"](&mut usize, usize, Stream);
    free_on: ["hipFreeAsync", "cuMemFreeAsync"](usize, Stream);
    pin: ["hipHostRegister", "cuMemHostRegister_v2"](usize, usize, c_uint);
    unpin: ["hipHostUnregister", "cuMemHostUnregister"](usize);
    pinned_address: ["hipHostGetDevicePointer", "cuMemHostGetDevicePointer_v2"](&mut usize, usize, c_uint);
    write_value: ["hipStreamWriteValue64", "cuStreamWriteValue64_v2"](Stream, usize, u64, c_uint);
    priorities: ["hipDeviceGetStreamPriorityRange", "cuCtxGetStreamPriorityRange"](&mut c_int, &mut c_int);
    create_stream: ["hipStreamCreateWithPriority", "cuStreamCreateWithPriority"](&mut Stream, c_uint, c_int);
    destroy_stream: ["hipStreamDestroy", "cuStreamDestroy_v2"](Stream);
    query_stream: ["hipStreamQuery", "cuStreamQuery"](Stream);
    synchronize: ["hipStreamSynchronize", "cuStreamSynchronize"](Stream);
    create_event: ["hipEventCreateWithFlags", "cuEventCreate"](&mut Event, c_uint);
    destroy_event: ["hipEventDestroy", "cuEventDestroy_v2"](Event);
    record_event: ["hipEventRecord", "cuEventRecord"](Event, Stream);
    query_event: ["hipEventQuery", "cuEventQuery"](Event);
    wait_for_event: ["hipStreamWaitEvent", "cuStreamWaitEvent"](Stream, Event, c_uint);
    export_event: ["hipIpcGetEventHandle", "cuIpcGetEventHandle"](&mut IpcHandle, Event);
    open_event: ["hipIpcOpenEventHandle", "cuIpcOpenEventHandle"](&mut Event, IpcHandle);
    export: ["hipIpcGetMemHandle", "cuIpcGetMemHandle"](&mut IpcHandle, usize);
    open_mapping: ["hipIpcOpenMemHandle", "cuIpcOpenMemHandle_v2"](&mut usize, IpcHandle, c_uint);
    close_mapping: ["hipIpcCloseMemHandle", "cuIpcCloseMemHandle"](usize);
    load_module: ["hipModuleLoadData", "cuModuleLoadData"](&mut Module, *const u8);
    find_kernel: ["hipModuleGetFunction", "cuModuleGetFunction"](&mut Function, Module, *const c_char);
    launch: ["hipModuleLaunchKernel", "cuLaunchKernel"](
        Function, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Stream, &mut *const u8, *mut c_void
    );
});

// These values are the same for both vendors.
pub const ALREADY_MAPPED: c_int = 208;
pub const NOT_READY: c_int = 600;
pub const CAPTURE_UNSUPPORTED: c_int = 900;
pub const CAPTURE_IMPLICIT: c_int = 906;
pub const WAIT_AT_LEAST: c_uint = 0;
pub const WAIT_EXACTLY: c_uint = 1;
pub const PREFERRED_LOCATION: c_int = 2;
pub const LOCATION_OF_CPU: c_int = -1;
/// The answers of a runtime that does not know an address, or that has no part in this process: an invalid value, not
/// started, shut down, a stub or old driver, no device.
pub const NOT_MINE: [c_int; 7] = [1, 3, 4, 34, 35, 100, 101];
pub const PEER_ACCESS_ALREADY_ENABLED: c_int = 704;
pub const PIN_PORTABLE_AND_MAPPED: c_uint = 1 | 2;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const EVENT_WITHOUT_TIMING: c_uint = 2;
pub const EVENT_BETWEEN_PROCESSES: c_uint = 4;

/// What HIP and CUDA do differently. Methods that `Runtime` also has mean the same here.
pub trait Vendor: IdleProbes + Sized + Send {
    const BACKEND: Backend;

    const MULTIPROCESSORS_ATTRIBUTE: c_int;
    const MEMORY_KILOHERTZ_ATTRIBUTE: c_int;
    const MEMORY_BUS_BITS_ATTRIBUTE: c_int;

    fn load(lookup: Lookup, library: &Path, version: c_int) -> Result<Self>;
    fn version(&self) -> (u32, u32);
    /// The error for a status, after hiding it from the application.
    fn failure(&self, call: &'static str, code: c_int) -> Error;
    /// Hides from the application that a query found unfinished work.
    fn hide_not_ready(&self) {}
    fn ipc_open_flags(&self) -> c_uint;
    /// Whether the device must be waited for before a mapping is closed.
    fn waits_to_close(&self) -> bool {
        false
    }
    /// Fails for memory of which even asking for a handle does harm.
    fn check_exportable(&self, _base: usize) -> Result<()> {
        Ok(())
    }
    /// Whether VMM chunks are to be shared, by the version and the parameter.
    fn shares_vmm(&self) -> bool;
    fn find_chunk(&self, address: usize) -> Option<Chunk>;
    fn may_export_chunk(&self, address: usize) -> bool;
    /// Fills in what only this vendor reports.
    fn describe(&self, ordinal: i32, info: &mut DeviceInfo, attribute: &dyn Fn(c_int) -> Option<usize>);
    fn link(&self, ordinal: i32, pci: PciAddress, devices: i32) -> Link;
    fn compile(&self, source: &Source) -> Result<Vec<u8>>;
    /// A stream that runs on the compute units in a mask.
    fn create_masked_stream(&self, _mask: &[u32]) -> Result<Stream> {
        Err(Error::Unavailable("this runtime has no masks of compute units".into()))
    }

    fn open_device(&self, ordinal: i32) -> Result<Device>;
    fn current_device(&self) -> Option<Device>;
    fn select(&self, device: Device) -> Result<Option<Device>>;
    fn restore(&self, previous: Device);
    fn locate(&self, address: usize) -> Option<Allocation>;
    fn classify(&self, address: usize) -> Option<(i32, bool)>;
    fn make_copies_synchronous(&self, _allocation: &Allocation) {}
    /// Blocking when there is no stream.
    ///
    /// # Safety
    /// As for `Memory::copy_async`.
    unsafe fn copy(&self, to: usize, from: usize, bytes: usize, stream: Option<Stream>) -> Result<()>;
    /// # Safety
    /// As for `RowCopies::copy_rows`.
    unsafe fn copy_rows(&self, rows: &Rows, stream: Stream) -> Result<()>;
    /// # Safety
    /// As for `Memory::upload_rows`.
    unsafe fn upload_rows(&self, to: usize, from: usize, row_bytes: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(to, from, 2 * row_bytes, Some(stream)) }
    }
}

pub struct Driver<V> {
    api: Common,
    pub(super) vmm: Option<vmm::Api>,
    pub(super) vendor: V,
    library: PathBuf,
}

impl<V: Vendor> Driver<V> {
    pub fn load(lookup: Lookup, library: PathBuf) -> Result<Self> {
        let api = Common::load(lookup, V::BACKEND as usize)?;
        let mut version = 0;
        // SAFETY: it writes one int, and works without a device.
        let code = unsafe { (api.version.function)(&mut version) };
        if code != 0 && !NOT_MINE.contains(&code) {
            return Err(Error::Call { call: api.version.name, code, text: "the runtime's version is unknown".into() });
        }
        let vmm = vmm::Api::load(lookup, V::BACKEND as usize).ok();
        Ok(Driver { vendor: V::load(lookup, &library, version)?, api, vmm, library })
    }

    fn text(
        &self,
        entry: &Entry<unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int>,
        ordinal: i32,
    ) -> Result<String> {
        let mut text = [0u8; 256];
        call!(self.vendor, entry, text.as_mut_ptr().cast(), 255, ordinal)?;
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into())
    }

    /// The output is a whole word, since HIP stores a pointer through the `int *` for some attributes.
    fn attribute(&self, attribute: c_int, ordinal: i32) -> Result<usize> {
        let mut value = 0;
        call!(self.vendor, self.api.attribute, &mut value, attribute, ordinal).map(|()| value)
    }

    fn current_ordinal(&self) -> i32 {
        self.vendor.current_device().map_or(0, |device| device.ordinal)
    }

    /// Up to ROCm 6.0 no stream may be queried or waited for beside a capture, in any mode. An event may.
    fn poll_to_end(&self, stream: Stream) -> Result<()> {
        let event = self.create_event()?;
        let mut has_happened = self.record_event(event, stream).map(|()| false);
        while let Ok(false) = has_happened {
            has_happened = self.has_happened(event);
        }
        has_happened.and(self.destroy_event(event))
    }

    fn is_ready(&self, call: &'static str, status: c_int) -> Result<bool> {
        match status {
            0 => Ok(true),
            NOT_READY => {
                self.vendor.hide_not_ready();
                Ok(false)
            }
            _ => Err(self.vendor.failure(call, status)),
        }
    }
}

/// Calls a function whose first argument is its output.
macro_rules! output {
    ($self:ident.$entry:ident($($argument:expr),*)) => {{
        let mut output = Default::default();
        call!($self.vendor, $self.api.$entry, &mut output $(, $argument)*).map(|()| output)
    }};
}

impl<V: Vendor> Runtime for Driver<V> {
    fn backend(&self) -> Backend {
        V::BACKEND
    }

    delegate! { to self.vendor {
        fn version(&self) -> (u32, u32);
    } }

    fn library_path(&self) -> &Path {
        &self.library
    }

    fn ipc(&self) -> Result<&dyn Ipc> {
        Ok(self)
    }

    fn vmm(&self) -> Result<&dyn Vmm> {
        if self.vmm.is_some() && self.vendor.shares_vmm() { Ok(self) } else { Err(vmm::UNSUPPORTED) }
    }

    fn pinning(&self) -> Result<&dyn Pinning> {
        Ok(self)
    }

    fn row_copies(&self) -> Result<&dyn RowCopies> {
        Ok(self)
    }

    fn default_stream(&self) -> Result<&dyn DefaultStream> {
        Ok(self)
    }

    fn idle_probes(&self) -> Result<&dyn IdleProbes> {
        Ok(&self.vendor)
    }
}

impl<V: Vendor> Devices for Driver<V> {
    fn device_count(&self) -> Result<i32> {
        call!(self.vendor, self.api.init, 0)?;
        output!(self.device_count())
    }

    fn describe(&self, ordinal: i32) -> Result<DeviceInfo> {
        let pci = self.text(&self.api.pci_address, ordinal)?;
        // Partitions of one card share a PCI address, and some cards have no UUID.
        let uuid: [u8; 16] = output!(self.uuid(ordinal)).unwrap_or_default();
        let mut info = DeviceInfo {
            name: self.text(&self.api.device_name, ordinal)?,
            pci: PciAddress::parse(&pci).ok_or_else(|| Error::Unavailable(format!("\"{pci}\" is no PCI address")))?,
            identity: rustc_hash::FxBuildHasher.hash_one((&pci, uuid)),
            multiprocessors: self.attribute(V::MULTIPROCESSORS_ATTRIBUTE, ordinal)? as u32,
            large_bar: false,
            flush_register: None,
            time_sliced: false,
            caches_peer_memory: false,
        };
        self.vendor.describe(ordinal, &mut info, &|attribute| self.attribute(attribute, ordinal).ok());
        Ok(info)
    }

    fn link(&self, ordinal: i32) -> Link {
        self.describe(ordinal)
            .map_or(Link::Unknown, |info| self.vendor.link(ordinal, info.pci, self.device_count().unwrap_or(0)))
    }

    fn memory_bandwidth(&self, ordinal: i32) -> Result<u64> {
        let kilohertz = self.attribute(V::MEMORY_KILOHERTZ_ATTRIBUTE, ordinal)?;
        let bits = self.attribute(V::MEMORY_BUS_BITS_ATTRIBUTE, ordinal)?;
        // Data moves on both edges of the clock.
        Ok((2 * 1000 * kilohertz * bits / 8) as u64)
    }

    fn can_access_peer(&self, ordinal: i32, peer: i32) -> Result<bool> {
        output!(self.can_access_peer(ordinal, peer)).map(|can: c_int| can != 0)
    }

    fn enable_peer_access(&self, peer: Device) -> Result<bool> {
        if !self.can_access_peer(self.current_ordinal(), peer.ordinal)? {
            return Ok(false);
        }
        let name = if V::BACKEND == Backend::Hip { peer.ordinal as usize } else { peer.context };
        let enabled = call!(self.vendor, self.api.enable_peer_access, name, 0);
        Ok(matches!(enabled, Ok(()) | Err(Error::Call { code: PEER_ACCESS_ALREADY_ENABLED, .. })))
    }

    delegate! { to self.vendor {
        fn open_device(&self, ordinal: i32) -> Result<Device>;
        fn current_device(&self) -> Option<Device>;
        fn select(&self, device: Device) -> Result<Option<Device>>;
        fn restore(&self, previous: Device);
    } }

    fn synchronize_device(&self) -> Result<()> {
        call!(self.vendor, self.api.synchronize_device)
    }
}

impl<V: Vendor> Memory for Driver<V> {
    delegate! { to self.vendor {
        fn classify(&self, address: usize) -> Option<(i32, bool)>;
    } }

    fn locate(&self, address: usize) -> Option<Allocation> {
        let mut found = self.vendor.locate(address)?;
        if found.is_managed && !found.lives_on_host {
            let mut preferred = 0;
            let asked = call!(
                self.vendor,
                self.api.range_attribute,
                &mut preferred,
                size_of::<c_int>(),
                PREFERRED_LOCATION,
                address,
                1
            );
            found.lives_on_host = asked.is_ok() && preferred == LOCATION_OF_CPU;
        }
        Some(found)
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        output!(self.allocate(bytes))
    }

    fn free(&self, address: usize) -> Result<()> {
        call!(self.vendor, self.api.free, address)
    }

    fn allocate_on(&self, stream: Stream, bytes: usize) -> Result<usize> {
        output!(self.allocate_on(bytes, stream))
    }

    fn free_on(&self, stream: Stream, address: usize) -> Result<()> {
        call!(self.vendor, self.api.free_on, address, stream)
    }

    unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.vendor.copy(to, from, bytes, None) }?;
        // Both runtimes return early from some blocking copies, which then finish on the null stream.
        self.synchronize(Stream::default())
    }

    unsafe fn copy_async(&self, to: usize, from: usize, bytes: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.vendor.copy(to, from, bytes, Some(stream)) }
    }

    delegate! { to self.vendor {
        unsafe fn upload_rows(&self, to: usize, from: usize, row_bytes: usize, stream: Stream) -> Result<()>;
    } }
}

impl<V: Vendor> Streams for Driver<V> {
    fn stream_limits(&self) -> Result<StreamLimits> {
        let (mut lowest, mut highest) = (0, 0);
        call!(self.vendor, self.api.priorities, &mut lowest, &mut highest)?;
        let units = || self.attribute(V::MULTIPROCESSORS_ATTRIBUTE, self.current_ordinal());
        let most_units = if V::BACKEND == Backend::Hip { units()? as u32 } else { 0 };
        Ok(StreamLimits { priorities: highest..=lowest, most_units, unit_step: 1 })
    }

    fn create_stream(&self) -> Result<Stream> {
        let limits = self.stream_limits()?;
        let choice = StreamChoice::within(&limits, self.current_ordinal());
        if choice.units > 0 {
            match self.vendor.create_masked_stream(&choice.mask(limits.most_units)) {
                Ok(stream) => return Ok(stream),
                Err(error) => crate::explain!("a stream has no compute units of its own: {error}"),
            }
        }
        output!(self.create_stream(STREAM_NON_BLOCKING, choice.priority))
    }

    fn destroy_stream(&self, stream: Stream) -> Result<()> {
        call!(self.vendor, self.api.destroy_stream, stream)
    }

    fn is_stream_idle(&self, stream: Stream) -> Result<bool> {
        // SAFETY: it takes only a handle.
        match self.is_ready(self.api.query_stream.name, unsafe { (self.api.query_stream.function)(stream) }) {
            // See `poll_to_end`.
            Err(Error::Call { code: CAPTURE_UNSUPPORTED, .. }) => Ok(false),
            answer => answer,
        }
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        match call!(self.vendor, self.api.synchronize, stream) {
            Err(Error::Call { code: CAPTURE_UNSUPPORTED, .. }) => self.poll_to_end(stream),
            waited => waited,
        }
    }

    fn create_event(&self) -> Result<Event> {
        output!(self.create_event(EVENT_WITHOUT_TIMING))
    }

    fn destroy_event(&self, event: Event) -> Result<()> {
        call!(self.vendor, self.api.destroy_event, event)
    }

    fn record_event(&self, event: Event, stream: Stream) -> Result<()> {
        call!(self.vendor, self.api.record_event, event, stream)
    }

    fn has_happened(&self, event: Event) -> Result<bool> {
        // SAFETY: it takes only a handle.
        self.is_ready(self.api.query_event.name, unsafe { (self.api.query_event.function)(event) })
    }

    fn wait_for_event(&self, stream: Stream, event: Event) -> Result<()> {
        call!(self.vendor, self.api.wait_for_event, stream, event, 0)
    }
}

impl<V: Vendor> Kernels for Driver<V> {
    delegate! { to self.vendor {
        fn compile(&self, source: &Source) -> Result<Vec<u8>>;
    } }

    fn load_module(&self, image: Vec<u8>) -> Result<Module> {
        // HIP reads the image again when it loads the kernels lazily.
        output!(self.load_module(image.leak().as_ptr()))
    }

    fn find_kernel(&self, module: Module, name: &CStr) -> Result<Function> {
        output!(self.find_kernel(module, name.as_ptr()))
    }

    unsafe fn launch(&self, kernel: Function, grid: Grid, args: *const [u8], stream: Stream) -> Result<()> {
        let (Grid { blocks, threads }, mut args) = (grid, args.cast());
        call!(self.vendor, self.api.launch, kernel, blocks, 1, 1, threads, 1, 1, 0, stream, &mut args, ptr::null_mut())
    }
}

impl<V: Vendor> Ipc for Driver<V> {
    fn export(&self, base: usize) -> Result<IpcHandle> {
        self.vendor.check_exportable(base)?;
        // HIP leaves the end of the handle unwritten.
        let mut handle = IpcHandle([0; 64]);
        call!(self.vendor, self.api.export, &mut handle, base).map(|()| handle)
    }

    fn open_mapping(&self, handle: &IpcHandle) -> Result<usize> {
        output!(self.open_mapping(*handle, self.vendor.ipc_open_flags()))
    }

    fn close_mapping(&self, base: usize) -> Result<()> {
        let release = |sentinel| self.vendor.release_sentinel(sentinel);
        let wait = || self.vendor.create_sentinel().map_or_else(|_| self.synchronize_device(), release);
        let synchronized = if self.vendor.waits_to_close() { wait() } else { Ok(()) };
        call!(self.vendor, self.api.close_mapping, base).and(synchronized)
    }

    fn create_shared_event(&self) -> Result<Event> {
        output!(self.create_event(EVENT_WITHOUT_TIMING | EVENT_BETWEEN_PROCESSES))
    }

    fn export_event(&self, event: Event) -> Result<IpcHandle> {
        let mut handle = IpcHandle([0; 64]);
        call!(self.vendor, self.api.export_event, &mut handle, event).map(|()| handle)
    }

    fn open_event(&self, handle: &IpcHandle) -> Result<Event> {
        output!(self.open_event(*handle))
    }
}

impl<V: Vendor> Pinning for Driver<V> {
    fn pin(&self, address: usize, bytes: usize) -> Result<usize> {
        call!(self.vendor, self.api.pin, address, bytes, PIN_PORTABLE_AND_MAPPED)?;
        output!(self.pinned_address(address, 0)).inspect_err(|_| drop(self.unpin(address)))
    }

    fn unpin(&self, address: usize) -> Result<()> {
        call!(self.vendor, self.api.unpin, address)
    }

    unsafe fn write_after(&self, stream: Stream, address: usize, value: u64) -> Result<()> {
        call!(self.vendor, self.api.write_value, stream, address, value, 0)
    }

    /// The last argument is HIP's mask, which CUDA does not look at.
    fn wait_for_value(&self, stream: Stream, address: usize, value: u64, is_exact: bool) -> Result<()> {
        let comparison = if is_exact { WAIT_EXACTLY } else { WAIT_AT_LEAST };
        call!(self.vendor, self.api.wait_value, stream, address, value, comparison, u64::MAX)
    }
}

impl<V: Vendor> RowCopies for Driver<V> {
    delegate! { to self.vendor {
        unsafe fn copy_rows(&self, rows: &Rows, stream: Stream) -> Result<()>;
    } }
}

impl<V: Vendor> DefaultStream for Driver<V> {
    #[inline]
    fn swap_capture_mode(&self, mut mode: u32) -> u32 {
        // After a failure the mode is as it was, and at worst a capture is invalidated.
        let _ = call!(self.vendor, self.api.swap_capture_mode, &mut mode);
        mode
    }

    fn create_blocking_stream(&self) -> Result<Stream> {
        output!(self.create_stream(0, StreamChoice::within(&self.stream_limits()?, self.current_ordinal()).priority))
    }

    fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let mut status = 0;
        call!(self.vendor, self.api.capture_status, stream, &mut status).map(|()| status != 0)
    }

    fn is_usable(&self) -> bool {
        !matches!(
            call!(self.vendor, self.api.capture_status, Stream::default(), &mut 0),
            Err(Error::Call { code: CAPTURE_IMPLICIT, .. })
        )
    }

    delegate! { to self.vendor {
        fn make_copies_synchronous(&self, allocation: &Allocation);
    } }
}
