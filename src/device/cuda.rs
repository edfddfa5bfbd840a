//! What is particular to CUDA's driver API.

use super::PciAddress;
use super::driver::{NOT_MINE, Vendor};
use super::kernels::Source;
use super::links::{self, Link};
use super::pages::cpu_has_page;
use super::symbols::{Lookup, call, functions};
use super::unanswered::require_host_memory;
use super::vmm::HANDLE_IS_FILE;
use super::{runtime::*, types::*};
use parking_lot::Mutex;
use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

functions!(Api {
    error_text: ["cuGetErrorString"](c_int, &mut *const c_char);
    pointer_attributes: ["cuPointerGetAttributes"](c_uint, *const c_int, *const *mut u64, usize);
    set_pointer_attribute: ["cuPointerSetAttribute"](&c_uint, c_int, usize);
    retain_primary: ["cuDevicePrimaryCtxRetain"](&mut usize, c_int);
    primary_state: ["cuDevicePrimaryCtxGetState"](c_int, &mut c_uint, &mut c_int);
    current_context: ["cuCtxGetCurrent"](&mut usize);
    current_ordinal: ["cuCtxGetDevice"](&mut c_int);
    push_context: ["cuCtxPushCurrent_v2"](usize);
    pop_context: ["cuCtxPopCurrent_v2"](&mut usize);
    copy: ["cuMemcpy"](usize, usize, usize);
    copy_async: ["cuMemcpyAsync"](usize, usize, usize, Stream);
    copy_rows: ["cuMemcpy2DAsync_v2"](&RowCopy, Stream);
    create_link: ["cuLinkCreate_v2"](c_uint, usize, usize, &mut usize);
    add_to_link: ["cuLinkAddData_v2"](usize, c_uint, *const u8, usize, *const c_char, c_uint, usize, usize);
    complete_link: ["cuLinkComplete"](usize, &mut *const u8, &mut usize);
    destroy_link: ["cuLinkDestroy"](usize);
    load_module: ["cuModuleLoadData"](&mut usize, *const c_char);
    unload_module: ["cuModuleUnload"](usize);
});

// From CUDA 12.5 on.
functions!(DeviceEvents {
    record: ["cuCtxRecordEvent"](usize, Event);
    create_graph: ["cuGraphCreate"](&mut usize, c_uint);
    print_graph: ["cuGraphDebugDotPrint"](usize, *const c_char, c_uint);
    destroy_graph: ["cuGraphDestroy"](usize);
});

#[derive(Default)]
#[repr(C)]
struct RowCopyEnd {
    column_and_row: [usize; 2],
    memory_type: c_uint,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct RowCopy {
    from: RowCopyEnd,
    to: RowCopyEnd,
    row_bytes: usize,
    rows: usize,
}

// Attributes of pointers.
const CONTEXT: c_int = 1;
const MEMORY_TYPE: c_int = 2;
const SYNC_MEMOPS: c_int = 6;
const BUFFER_ID: c_int = 7;
const IS_MANAGED: c_int = 8;
const ORDINAL: c_int = 9;
const RANGE_START: c_int = 11;
const RANGE_SIZE: c_int = 12;
const HANDLE_TYPES: c_int = 14;
const POOL: c_int = 17;
const MAPPING_SIZE: c_int = 18;
const MAPPING_START: c_int = 19;

const MEMORY_HOST: u64 = 1;
const MEMORY_DEVICE: u64 = 2;
const MEMORY_ANY: c_uint = 4;
const INPUT_IS_PTX: c_uint = 1;
const DEVICE_MPS_ENABLED: c_int = 133;
const IPC_LAZY_PEER_ACCESS: c_uint = 1;

const SENTINEL_PTX: &CStr = c".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry sentinel() { ret; }\n";

pub struct Cuda {
    api: Api,
    device_events: Option<DeviceEvents>,
    /// How many graphs ferry has made, until the application is seen to have made one.
    own_graphs: Mutex<Option<u64>>,
    version: c_int,
    /// Primary contexts that ferry holds a reference to.
    retained: Mutex<Vec<Device>>,
}

impl Cuda {
    /// The outputs are from one to eight bytes wide, so each gets a zeroed word.
    #[inline]
    fn query<const N: usize>(&self, attributes: [c_int; N], address: usize) -> std::result::Result<[u64; N], c_int> {
        let mut values = [0; N];
        let outputs = values.each_mut().map(std::ptr::from_mut);
        // SAFETY: there is one output for each attribute. It needs no context, and fails before cuInit.
        let status = unsafe {
            (self.api.pointer_attributes.function)(N as c_uint, attributes.as_ptr(), outputs.as_ptr(), address)
        };
        if status == 0 { Ok(values) } else { Err(status) }
    }

    /// As `query`, for a question that decides whether the CPU will touch the address.
    #[inline]
    fn ask<const N: usize>(&self, attributes: [c_int; N], address: usize) -> Option<[u64; N]> {
        self.query(attributes, address).map_err(|status| self.check_refusal(status, address)).ok()
    }

    #[inline(never)]
    fn check_refusal(&self, status: c_int, address: usize) {
        if !NOT_MINE.contains(&status) {
            require_host_memory(address, &self.failure(self.api.pointer_attributes.name, status));
        }
    }

    /// Makes a graph, and returns its number. The driver counts the graphs and captures of a process from one, and shows
    /// the number only in a drawing.
    fn next_graph_number(&self, api: &DeviceEvents) -> Option<u64> {
        let drawing = tempfile::NamedTempFile::new().ok()?;
        let (path, mut graph) = (CString::new(drawing.path().as_os_str().as_bytes()).ok()?, 0);
        call!(self, api.create_graph, &mut graph, 0).ok()?;
        call!(self, api.print_graph, graph, path.as_ptr(), 0).and(call!(self, api.destroy_graph, graph)).ok()?;
        let text = std::fs::read_to_string(drawing.path()).ok()?;
        text.split_once("graph_")?.1.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
    }

    fn is_primary_active(&self, ordinal: i32) -> bool {
        let mut active = 0;
        call!(self, self.api.primary_state, ordinal, &mut 0, &mut active).is_ok() && active != 0
    }
}

impl Vendor for Cuda {
    const BACKEND: Backend = Backend::Cuda;
    const MULTIPROCESSORS_ATTRIBUTE: c_int = 16;
    const MEMORY_KILOHERTZ_ATTRIBUTE: c_int = 36;
    const MEMORY_BUS_BITS_ATTRIBUTE: c_int = 37;

    fn load(lookup: Lookup, _library: &Path, version: c_int) -> Result<Self> {
        let (device_events, own_graphs) = (DeviceEvents::load(lookup, 0).ok(), Mutex::new(Some(0)));
        Ok(Cuda { api: Api::load(lookup, 0)?, device_events, own_graphs, version, retained: Mutex::default() })
    }

    fn version(&self) -> (u32, u32) {
        (self.version as u32 / 1000, self.version as u32 % 1000 / 10)
    }

    #[cold]
    fn failure(&self, call: &'static str, code: c_int) -> Error {
        let mut text = std::ptr::null();
        // SAFETY: on success it stores a static string.
        let text = unsafe { ((self.api.error_text.function)(code, &mut text) == 0).then(|| CStr::from_ptr(text)) };
        Error::Call { call, code, text: text.unwrap_or(c"unknown error").to_string_lossy().into() }
    }

    fn ipc_open_flags(&self) -> c_uint {
        IPC_LAZY_PEER_ACCESS
    }

    fn shares_vmm(&self) -> bool {
        crate::settings::VMM_IPC.or_auto(true)
    }

    /// The range of `locate` is the whole reservation.
    fn find_chunk(&self, address: usize) -> Option<Chunk> {
        let [base, size, id, ordinal] = self.query([MAPPING_START, MAPPING_SIZE, BUFFER_ID, ORDINAL], address).ok()?;
        (size > 0).then_some(Chunk { base: base as usize, size: size as usize, id, ordinal: ordinal as i32 })
    }

    fn may_export_chunk(&self, address: usize) -> bool {
        self.query([HANDLE_TYPES, POOL], address)
            .is_ok_and(|[types, pool]| types & HANDLE_IS_FILE as u64 != 0 && pool == 0)
    }

    fn describe(&self, _ordinal: i32, info: &mut DeviceInfo, attribute: &dyn Fn(c_int) -> Option<usize>) {
        info.time_sliced = attribute(DEVICE_MPS_ENABLED).is_none_or(|enabled| enabled == 0);
    }

    fn link(&self, _ordinal: i32, pci: PciAddress, _devices: i32) -> Link {
        links::ask_nvml(pci).unwrap_or(Link::Unknown)
    }

    fn compile(&self, source: &Source) -> Result<Vec<u8>> {
        let (text, mut link, mut image, mut bytes) = ([source.ptx.as_bytes(), b"\0"].concat(), 0, std::ptr::null(), 0);
        call!(self, self.api.create_link, 0, 0, 0, &mut link)?;
        let (add, name) = (&self.api.add_to_link, c"ferry".as_ptr());
        let linked = call!(self, add, link, INPUT_IS_PTX, text.as_ptr(), text.len(), name, 0, 0, 0)
            .and_then(|()| call!(self, self.api.complete_link, link, &mut image, &mut bytes));
        // SAFETY: the image has that many bytes until the link is destroyed.
        let image = linked.map(|()| unsafe { std::slice::from_raw_parts(image, bytes) }.to_vec());
        call!(self, self.api.destroy_link, link).and(image)
    }

    fn open_device(&self, ordinal: i32) -> Result<Device> {
        let mut retained = self.retained.lock();
        // A reset leaves the handle but ends the context, until it is retained again.
        if let Some(device) =
            retained.iter().find(|device| device.ordinal == ordinal && self.is_primary_active(ordinal))
        {
            return Ok(*device);
        }
        let mut device = Device { ordinal, context: 0 };
        call!(self, self.api.retain_primary, &mut device.context, ordinal)?;
        retained.retain(|old| old.ordinal != ordinal);
        retained.push(device);
        Ok(device)
    }

    fn current_device(&self) -> Option<Device> {
        let mut device = Device { ordinal: 0, context: 0 };
        // SAFETY: each writes one value. Both fail harmlessly before cuInit, the second also without a context.
        let status = unsafe {
            (self.api.current_context.function)(&mut device.context)
                | (self.api.current_ordinal.function)(&mut device.ordinal)
        };
        (status == 0).then_some(device)
    }

    fn select(&self, device: Device) -> Result<Option<Device>> {
        let mut current = 0;
        call!(self, self.api.current_context, &mut current)?;
        if current == device.context {
            return Ok(None);
        }
        call!(self, self.api.push_context, device.context).map(|()| Some(Device { context: current, ..device }))
    }

    fn restore(&self, _previous: Device) {
        // It can only fail if the stack is empty, and `select` has pushed.
        let _ = call!(self, self.api.pop_context, &mut 0);
    }

    fn locate(&self, address: usize) -> Option<Allocation> {
        let attributes = [MEMORY_TYPE, IS_MANAGED, CONTEXT, ORDINAL, BUFFER_ID, RANGE_START, RANGE_SIZE];
        let [memory_type, managed, context, ordinal, id, base, size] = self.ask(attributes, address)?;
        if memory_type != MEMORY_DEVICE && managed == 0 {
            return None;
        }
        let mut device = Device { ordinal: ordinal as i32, context: context as usize };
        if context == 0 {
            // Pool and VMM memory belong to a device and to no context.
            device = self.open_device(device.ordinal).unwrap_or(device);
        }
        // On Grace the CPU maps the pages that are on the GPU as well.
        let lives_on_host = managed != 0 && cfg!(target_arch = "x86_64") && cpu_has_page(address);
        Some(Allocation {
            base: base as usize,
            size: size as usize,
            id,
            device,
            is_managed: managed != 0,
            lives_on_host,
        })
    }

    fn classify(&self, address: usize) -> Option<(i32, bool)> {
        let [memory_type, managed, ordinal] = self.ask([MEMORY_TYPE, IS_MANAGED, ORDINAL], address)?;
        // A load wider than the driver's store would wait for all earlier stores, those of the last message among them.
        let (memory_type, is_managed) = (u64::from(memory_type as u8), managed as u8 != 0);
        (memory_type == MEMORY_DEVICE || is_managed).then_some((ordinal as i32, is_managed))
    }

    fn make_copies_synchronous(&self, allocation: &Allocation) {
        // Open MPI and UCX set this too, and programs that send right after a cudaMemcpy rely on it.
        if self.query([SYNC_MEMOPS], allocation.base) == Ok([0]) {
            // VMM memory has no such attribute.
            let _ = call!(self, self.api.set_pointer_attribute, &1, SYNC_MEMOPS, allocation.base);
        }
    }

    unsafe fn copy(&self, to: usize, from: usize, bytes: usize, stream: Option<Stream>) -> Result<()> {
        match stream {
            Some(stream) => call!(self, self.api.copy_async, to, from, bytes, stream),
            None => call!(self, self.api.copy, to, from, bytes),
        }
    }

    unsafe fn copy_rows(&self, rows: &Rows, stream: Stream) -> Result<()> {
        let end = |device, pitch| RowCopyEnd { memory_type: MEMORY_ANY, device, pitch, ..Default::default() };
        let (from, to) = (end(rows.from, rows.from_pitch), end(rows.to, rows.to_pitch));
        call!(self, self.api.copy_rows, &RowCopy { from, to, row_bytes: rows.row_bytes, rows: rows.count }, stream)
    }

    unsafe fn upload_rows(&self, to: usize, from: usize, row_bytes: usize, stream: Stream) -> Result<()> {
        let end =
            |memory_type| RowCopyEnd { memory_type: memory_type as c_uint, pitch: row_bytes, ..Default::default() };
        let (from, to) =
            (RowCopyEnd { host: from, ..end(MEMORY_HOST) }, RowCopyEnd { device: to, ..end(MEMORY_DEVICE) });
        call!(self, self.api.copy_rows, &RowCopy { from, to, row_bytes, rows: 2 }, stream)
    }
}

impl IdleProbes for Cuda {
    /// No call tells whether a capture is under way, so this is only for an application that has never made a graph.
    fn record_device_event(&self, event: Event) -> Result<()> {
        let mut own_graphs = self.own_graphs.lock();
        let (Some(api), Some(device)) = (&self.device_events, self.current_device()) else {
            return Err(Error::Unsupported("record an event on a whole device"));
        };
        *own_graphs = own_graphs.and_then(|made| self.next_graph_number(api).filter(|number| *number == made + 1));
        own_graphs.map_or_else(
            || Err(Error::Unsupported("record an event on a device with graphs")),
            |_| call!(self, api.record, device.context, event),
        )
    }

    /// Of the calls that wait for the device, only the unloading of a module lets other threads launch and copy meanwhile.
    fn create_sentinel(&self) -> Result<usize> {
        let mut module = 0;
        call!(self, self.api.load_module, &mut module, SENTINEL_PTX.as_ptr()).map(|()| module)
    }

    fn release_sentinel(&self, module: usize) -> Result<()> {
        call!(self, self.api.unload_module, module)
    }

    fn sentinels_need_idle_device(&self) -> bool {
        true
    }
}
