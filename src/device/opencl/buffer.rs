//! The application's `cl_mem` buffers, for the peer copy.

use super::OpenCl;
use super::context::DeviceContext;
use super::hardware::PEER_COPY;
use super::library::{CopyBuffer, call, check, info};
use crate::device::{Device, Result};
use opencl_sys::*;

/// A counted reference to a buffer, which is taken to live on the first device of its context.
pub struct MemoryObject {
    owner: &'static DeviceContext,
    handle: usize,
    pub size: usize,
    /// The buffer that this one is, or is a part of, and where in it this one starts.
    pub root: (usize, usize),
}

impl MemoryObject {
    /// `None` if its context is not attached.
    ///
    /// # Safety
    /// `handle` is a live `cl_mem`.
    pub unsafe fn retain(opencl: &OpenCl, handle: usize) -> Result<Option<MemoryObject>> {
        let ask = |name| info::<usize>(opencl.api.clGetMemObjectInfo, handle, name);
        let Some(owner) = opencl.device_in(ask(CL_MEM_CONTEXT)?, 0) else { return Ok(None) };
        let (size, parent, start) = (ask(CL_MEM_SIZE)?, ask(CL_MEM_ASSOCIATED_MEMOBJECT)?, ask(CL_MEM_OFFSET)?);
        call!(owner.api, clRetainMemObject(handle))?;
        Ok(Some(MemoryObject { owner, handle, size, root: (if parent == 0 { handle } else { parent }, start) }))
    }

    pub fn device(&self) -> Device {
        self.owner.device()
    }

    pub fn shares_context_with(&self, other: &MemoryObject) -> bool {
        self.owner.context == other.owner.context
    }

    /// Returns when the data has arrived, or `false` if it must go through host memory.
    pub fn copy_from(&self, to_offset: usize, from: &MemoryObject, from_offset: usize, bytes: usize) -> Result<bool> {
        let (api, source, queue) = (self.owner.api, from.owner.hardware, self.owner.plain_queue()?);
        let direct: Option<(_, CopyBuffer)> = if self.shares_context_with(from) {
            Some(("clEnqueueCopyBuffer", api.clEnqueueCopyBuffer))
        } else if self.owner.hardware.has_peer(source) {
            // SAFETY: it takes the arguments of clEnqueueCopyBuffer.
            let copy = unsafe { self.owner.hardware.function(PEER_COPY, c"clEnqueueCopyBufferP2PAMD") };
            copy.map(|copy| ("clEnqueueCopyBufferP2PAMD", copy))
        } else {
            None
        };
        let Some((name, copy)) = direct else { return Ok(false) };
        queue.enqueue(|queue, event| {
            // SAFETY: both buffers are retained, and the runtime checks the ranges.
            check(name, unsafe { copy(queue, from.handle, self.handle, from_offset, to_offset, bytes, 0, 0, event) })
        })?;
        queue.finish().map(|()| true)
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        let (queue, bytes, host) = (self.owner.plain_queue()?, data.len(), data.as_mut_ptr());
        call!(self.owner.api, clEnqueueReadBuffer(queue.handle, self.handle, CL_TRUE, offset, bytes, host, 0, 0, 0))
    }

    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let (queue, bytes, host) = (self.owner.plain_queue()?, data.len(), data.as_ptr().cast_mut());
        queue.enqueue(|queue, event| {
            call!(self.owner.api, clEnqueueWriteBuffer(queue, self.handle, CL_TRUE, offset, bytes, host, 0, 0, event))
        })?;
        queue.finish()
    }
}

impl Drop for MemoryObject {
    fn drop(&mut self) {
        // At worst it leaks.
        let _ = call!(self.owner.api, clReleaseMemObject(self.handle));
    }
}
