//! What is particular to CUDA's driver API.

use super::driver::{Lookup, NOT_MINE, Vendor, call, functions};
use super::kernels::Source;
use super::runtime::*;
use super::unanswered::require_host_memory;
use parking_lot::Mutex;
use std::ffi::{CStr, c_char, c_int, c_uint};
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

const POINTER_CONTEXT: c_int = 1;
const POINTER_MEMORY_TYPE: c_int = 2;
const POINTER_SYNC_MEMOPS: c_int = 6;
const POINTER_BUFFER_ID: c_int = 7;
const POINTER_IS_MANAGED: c_int = 8;
const POINTER_ORDINAL: c_int = 9;
const POINTER_RANGE_START: c_int = 11;
const POINTER_RANGE_SIZE: c_int = 12;
const MEMORY_HOST: u64 = 1;
const MEMORY_DEVICE: u64 = 2;
const DEVICE_MPS_ENABLED: c_int = 133;
const IPC_LAZY_PEER_ACCESS: c_uint = 1;

pub struct Cuda {
    api: Api,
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
        Ok(Cuda { api: Api::load(lookup, 0)?, version, retained: Mutex::default() })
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

    fn describe(&self, _ordinal: i32, info: &mut DeviceInfo, attribute: &dyn Fn(c_int) -> Option<usize>) {
        info.time_sliced = attribute(DEVICE_MPS_ENABLED).is_none_or(|enabled| enabled == 0);
    }

    fn kernel_image(&self, source: &Source) -> Result<Vec<u8>> {
        Ok([source.ptx.as_bytes(), b"\0"].concat())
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
        let attributes = [
            POINTER_MEMORY_TYPE,
            POINTER_IS_MANAGED,
            POINTER_CONTEXT,
            POINTER_ORDINAL,
            POINTER_BUFFER_ID,
            POINTER_RANGE_START,
            POINTER_RANGE_SIZE,
        ];
        let [memory_type, managed, context, ordinal, id, base, size] = self.ask(attributes, address)?;
        if memory_type != MEMORY_DEVICE && managed == 0 {
            return None;
        }
        let mut device = Device { ordinal: ordinal as i32, context: context as usize };
        if context == 0 {
            // Pool and VMM memory belong to a device and to no context.
            device = self.open_device(device.ordinal).unwrap_or(device);
        }
        Some(Allocation { base: base as usize, size: size as usize, id, device, is_managed: managed != 0 })
    }

    fn classify(&self, address: usize) -> Option<(i32, bool)> {
        let [memory_type, managed, ordinal] =
            self.ask([POINTER_MEMORY_TYPE, POINTER_IS_MANAGED, POINTER_ORDINAL], address)?;
        // A load wider than the driver's store would wait for all earlier stores, those of the last message among them.
        let (memory_type, is_managed) = (u64::from(memory_type as u8), managed as u8 != 0);
        (memory_type == MEMORY_DEVICE || is_managed).then_some((ordinal as i32, is_managed))
    }

    fn make_copies_synchronous(&self, allocation: &Allocation) {
        // Open MPI and UCX set this too, and programs that send right after a cudaMemcpy rely on it.
        if self.query([POINTER_SYNC_MEMOPS], allocation.base) == Ok([0]) {
            // VMM memory has no such attribute.
            let _ = call!(self, self.api.set_pointer_attribute, &1, POINTER_SYNC_MEMOPS, allocation.base);
        }
    }

    unsafe fn copy(&self, to: usize, from: usize, bytes: usize, stream: Option<Stream>) -> Result<()> {
        match stream {
            Some(stream) => call!(self, self.api.copy_async, to, from, bytes, stream),
            None => call!(self, self.api.copy, to, from, bytes),
        }
    }

    unsafe fn upload_rows(&self, to: usize, from: usize, row_bytes: usize, stream: Stream) -> Result<()> {
        let end =
            |memory_type| RowCopyEnd { memory_type: memory_type as c_uint, pitch: row_bytes, ..Default::default() };
        let (from, to) =
            (RowCopyEnd { host: from, ..end(MEMORY_HOST) }, RowCopyEnd { device: to, ..end(MEMORY_DEVICE) });
        call!(self, self.api.copy_rows, &RowCopy { from, to, row_bytes, rows: 2 }, stream)
    }
}
