//! ferry's kernels, built from their one source as OpenCL C.

use super::context::DeviceContext;
use super::hardware::{SUGGESTED_SIZE, USM};
use super::library::{Api, call, create, list, text};
use super::queue::CommandQueue;
use super::ranges::Range;

use crate::device::{Error, Grid, Result};
use opencl_sys::*;
use parking_lot::Mutex;
use std::ffi::CStr;

type SuggestSize = unsafe extern "C" fn(usize, usize, u32, usize, &usize, &mut usize) -> i32;

pub fn build(owner: &DeviceContext, code: &[u8]) -> Result<usize> {
    let (api, device) = (owner.api, owner.hardware.id);
    let program = create!(api, clCreateProgramWithSource(owner.context, 1, &code.as_ptr(), &code.len()))?;
    owner.programs.lock().push(program);
    // For all devices of the context, or PoCL refuses `clSetKernelExecInfo`.
    call!(api, clBuildProgram(program, 0, 0, c"-cl-std=CL1.2 -w".as_ptr(), 0, 0)).map_err(|error| {
        // SAFETY: `list` gives as much room as it says.
        let log = list(|room, place, size| unsafe {
            (api.clGetProgramBuildInfo)(program, device, CL_PROGRAM_BUILD_LOG, room, place, size)
        });
        Error::Unavailable(format!(
            "a kernel does not build: {error}. {}",
            text(&log.unwrap_or_default()).replace('\n', " ")
        ))
    })?;
    Ok(program)
}

pub struct Kernel {
    api: &'static Api,
    handle: usize,
    most_threads: usize,
    suggest_size: Option<SuggestSize>,
    /// Room for the allocations of a launch. Its lock also guards the kernel's arguments, as OpenCL does not.
    named: Mutex<Vec<usize>>,
}

impl Kernel {
    pub fn new(owner: &DeviceContext, program: usize, name: &CStr) -> Result<Kernel> {
        let (api, device) = (owner.api, owner.hardware.id);
        let handle = create!(api, clCreateKernel(program, name.as_ptr()))?;
        // SAFETY: that is the function's signature.
        let suggest_size = unsafe { owner.hardware.function(SUGGESTED_SIZE, c"clGetKernelSuggestedLocalWorkSizeKHR") };
        let mut kernel = Kernel { api, handle, most_threads: 0, suggest_size, named: Mutex::default() };
        let most = &mut kernel.most_threads;
        call!(api, clGetKernelWorkGroupInfo(handle, device, CL_KERNEL_WORK_GROUP_SIZE, size_of::<usize>(), most, 0))?;
        if owner.hardware.offers(USM) {
            let yes = std::ptr::from_ref(&CL_TRUE).cast();
            for kind in
                [CL_KERNEL_EXEC_INFO_INDIRECT_DEVICE_ACCESS_INTEL, CL_KERNEL_EXEC_INFO_INDIRECT_SHARED_ACCESS_INTEL]
            {
                call!(api, clSetKernelExecInfo(handle, kind, size_of_val(&CL_TRUE), yes))?;
            }
        }
        Ok(kernel)
    }

    /// `ranges` are the allocations that the kernel may touch: OpenCL keeps no other SVM resident for it.
    ///
    /// # Safety
    /// As for `Runtime::launch`.
    pub unsafe fn launch(
        &self,
        queue: &CommandQueue,
        grid: Grid,
        args: *const [u8],
        ranges: impl Iterator<Item = Range>,
    ) -> Result<()> {
        let mut named = self.named.lock();
        named.clear();
        named.extend(ranges.filter(|range| !range.is_usm()).map(|range| range.base));
        named.dedup();
        let (name, bytes) = (CL_KERNEL_EXEC_INFO_SVM_PTRS, size_of_val(&**named));
        // An empty list replaces the last launch's, where the runtime takes one.
        call!(self.api, clSetKernelExecInfo(self.handle, name, bytes, named.as_ptr()))
            .or_else(|error| if bytes == 0 { Ok(()) } else { Err(error) })?;
        call!(self.api, clSetKernelArg(self.handle, 0, args.len(), args.cast()))?;

        let wanted = grid.blocks as usize * grid.threads as usize;
        let local = self.suggested_threads(queue, wanted).unwrap_or(self.most_threads.min(grid.threads as usize));
        let global = wanted.next_multiple_of(local);
        queue.enqueue(|queue, event| {
            call!(self.api, clEnqueueNDRangeKernel(queue, self.handle, 1, 0, &global, &local, 0, 0, event))
        })
    }

    /// The arguments must have been set.
    fn suggested_threads(&self, queue: &CommandQueue, global: usize) -> Option<usize> {
        let mut local = 0;
        // SAFETY: it reads one size and writes one.
        let status = unsafe { (self.suggest_size?)(queue.handle, self.handle, 1, 0, &global, &mut local) };
        (status == CL_SUCCESS && local > 0).then_some(local)
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // At worst it leaks.
        let _ = call!(self.api, clReleaseKernel(self.handle));
    }
}
