//! The functions of OpenCL's loader. Handles are `usize`, like all of a runtime's handles in ferry.

use crate::device::symbols::Lookup;
use crate::device::{Error, Result};
use opencl_sys::*;
use std::ffi::{CStr, c_char, c_void};

macro_rules! entries {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[expect(non_snake_case, reason = "the fields have the functions' names")]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            pub fn load(lookup: Lookup) -> Result<Api> {
                Ok(Api { $($name: {
                    type Signature = unsafe extern "C" fn($($argument),*) -> $result;
                    let name = stringify!($name);
                    let address = lookup(name).ok_or_else(|| {
                        Error::Unavailable(format!("libOpenCL has no {name}; ferry needs a loader for OpenCL 2.0 or later"))
                    })?;
                    // SAFETY: the row gives the function's documented signature.
                    unsafe { std::mem::transmute::<*mut c_void, Signature>(address) }
                },)* })
            }
        }
    };
}

/// The signature that all `clGet...Info` functions of one handle share.
pub type GetInfo = unsafe extern "C" fn(usize, u32, usize, *mut c_void, *mut usize) -> i32;
/// `clEnqueueCopyBuffer`, and AMD's counterpart for two contexts.
pub type CopyBuffer = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, u32, usize, &mut usize) -> i32;
/// `clEnqueueSVMMemcpy`, and Intel's counterpart for USM.
pub type CopyMemory = unsafe extern "C" fn(usize, u32, usize, usize, usize, u32, usize, &mut usize) -> i32;

entries! {
    clGetPlatformIDs(u32, *mut usize, &mut u32) -> i32;
    clGetDeviceIDs(usize, u64, u32, *mut usize, &mut u32) -> i32;
    clGetDeviceInfo(usize, u32, usize, *mut c_void, *mut usize) -> i32;
    clGetExtensionFunctionAddressForPlatform(usize, *const c_char) -> usize;
    clCreateContext(usize, u32, &usize, usize, usize, &mut i32) -> usize;
    clGetContextInfo(usize, u32, usize, *mut c_void, *mut usize) -> i32;
    clRetainContext(usize) -> i32;
    clReleaseContext(usize) -> i32;
    clCreateCommandQueueWithProperties(usize, usize, *const u64, &mut i32) -> usize;
    clReleaseCommandQueue(usize) -> i32;
    clFlush(usize) -> i32;
    clGetEventInfo(usize, u32, usize, *mut c_void, *mut usize) -> i32;
    clWaitForEvents(u32, &usize) -> i32;
    clRetainEvent(usize) -> i32;
    clReleaseEvent(usize) -> i32;
    clSVMAlloc(usize, u64, usize, u32) -> usize;
    clSVMFree(usize, usize) -> ();
    clEnqueueSVMMemcpy(usize, u32, usize, usize, usize, u32, usize, &mut usize) -> i32;
    clCreateBuffer(usize, u64, usize, usize, &mut i32) -> usize;
    clGetMemObjectInfo(usize, u32, usize, *mut c_void, *mut usize) -> i32;
    clRetainMemObject(usize) -> i32;
    clReleaseMemObject(usize) -> i32;
    clEnqueueMapBuffer(usize, usize, u32, u64, usize, usize, u32, usize, usize, &mut i32) -> usize;
    clEnqueueUnmapMemObject(usize, usize, usize, u32, usize, &mut usize) -> i32;
    clEnqueueReadBuffer(usize, usize, u32, usize, usize, *mut u8, u32, usize, usize) -> i32;
    clEnqueueWriteBuffer(usize, usize, u32, usize, usize, *const u8, u32, usize, &mut usize) -> i32;
    clEnqueueWriteBufferRect(
        usize, usize, u32, &[usize; 3], &[usize; 3], &[usize; 3], usize, usize, usize, usize, usize, u32, usize, &mut usize
    ) -> i32;
    clEnqueueCopyBuffer(usize, usize, usize, usize, usize, usize, u32, usize, &mut usize) -> i32;
    clCreateProgramWithSource(usize, u32, &*const u8, &usize, &mut i32) -> usize;
    clBuildProgram(usize, u32, usize, *const c_char, usize, usize) -> i32;
    clGetProgramBuildInfo(usize, usize, u32, usize, *mut c_void, *mut usize) -> i32;
    clReleaseProgram(usize) -> i32;
    clCreateKernel(usize, *const c_char, &mut i32) -> usize;
    clGetKernelWorkGroupInfo(usize, usize, u32, usize, &mut usize, usize) -> i32;
    clSetKernelArg(usize, u32, usize, *const u8) -> i32;
    clSetKernelExecInfo(usize, u32, usize, *const usize) -> i32;
    clEnqueueNDRangeKernel(usize, usize, u32, usize, &usize, &usize, u32, usize, &mut usize) -> i32;
    clReleaseKernel(usize) -> i32;
}

/// Calls a function that returns a status.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),*)) => {{
        let function = $api.$name;
        // SAFETY: the signature is OpenCL's own. Callers pass live handles and references for outputs; the `unsafe fn`s
        // among them have the promise of their own callers for addresses.
        $crate::device::opencl::library::check(stringify!($name), unsafe { function($($argument),*) })
    }};
}

/// Calls a function that returns a handle, and whose last argument takes the status.
macro_rules! create {
    ($api:expr, $name:ident($($argument:expr),*)) => {{
        let (function, mut status) = ($api.$name, 0);
        // SAFETY: as in `call`.
        let handle = unsafe { function($($argument,)* &mut status) };
        $crate::device::opencl::library::check(stringify!($name), status).map(|()| handle)
    }};
}
pub(super) use {call, create};

#[inline]
pub fn check(call: &'static str, code: i32) -> Result<()> {
    if code == CL_SUCCESS { Ok(()) } else { Err(failure(call, code)) }
}

#[cold]
fn failure(call: &'static str, code: i32) -> Error {
    // OpenCL has no function for this. These are the codes that ferry's calls are likely to meet.
    let text = match code {
        CL_COMPILER_NOT_AVAILABLE => "the runtime has no compiler",
        CL_MEM_OBJECT_ALLOCATION_FAILURE => "out of device memory",
        CL_OUT_OF_RESOURCES => "the device is out of resources, or has faulted",
        CL_OUT_OF_HOST_MEMORY => "out of host memory",
        CL_MEM_COPY_OVERLAP => "the two ends overlap",
        CL_INVALID_VALUE => "invalid value",
        CL_INVALID_CONTEXT => "invalid context",
        CL_INVALID_MEM_OBJECT => "invalid buffer",
        CL_INVALID_EVENT => "invalid event",
        CL_INVALID_OPERATION => "not allowed on this device or buffer",
        _ => "see CL/cl.h",
    };
    Error::Call { call, code, text: text.into() }
}

/// Asks for a value of plain numbers.
pub fn info<Value: Default>(get: GetInfo, handle: usize, name: u32) -> Result<Value> {
    let mut value = Value::default();
    // SAFETY: it writes no more than the size given.
    let status = unsafe { get(handle, name, size_of::<Value>(), (&raw mut value).cast(), std::ptr::null_mut()) };
    check("an OpenCL query", status).map(|()| value)
}

/// Asks for the size of a list, and then for the list. `get` takes the room, the place, and a place for the size.
pub fn list<Item: Default + Clone>(get: impl Fn(usize, *mut c_void, *mut usize) -> i32) -> Result<Vec<Item>> {
    let mut bytes = 0;
    check("an OpenCL query", get(0, std::ptr::null_mut(), &mut bytes))?;
    let mut items = vec![Item::default(); bytes.div_ceil(size_of::<Item>())];
    check("an OpenCL query", get(bytes, items.as_mut_ptr().cast(), std::ptr::null_mut())).map(|()| items)
}

pub fn info_list<Item: Default + Clone>(get: GetInfo, handle: usize, name: u32) -> Result<Vec<Item>> {
    // SAFETY: `list` gives as much room as it says.
    list(|room, place, size| unsafe { get(handle, name, room, place, size) })
}

pub fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().trim().into()
}
