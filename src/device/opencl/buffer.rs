//! The application's `cl_mem` buffers, for the peer copy.

use super::OpenCl;
use super::hardware::PEER_COPY;
use super::library::{CopyBuffer, call, check, info};
use super::site::Site;
use crate::device::{Result, Route, relay};
use opencl_sys::*;

/// A counted reference to a buffer, which is taken to live on the first device of its context.
pub struct MemoryObject {
    site: &'static Site,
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
        let Some(site) = opencl.site_of(ask(CL_MEM_CONTEXT)?, 0) else { return Ok(None) };
        let (size, parent, start) = (ask(CL_MEM_SIZE)?, ask(CL_MEM_ASSOCIATED_MEMOBJECT)?, ask(CL_MEM_OFFSET)?);
        call!(site.api, clRetainMemObject(handle))?;
        Ok(Some(MemoryObject { site, handle, size, root: (if parent == 0 { handle } else { parent }, start) }))
    }

    /// Returns when the data has arrived.
    pub fn copy_from(&self, to_offset: usize, from: &MemoryObject, from_offset: usize, bytes: usize) -> Result<Route> {
        let (api, source, queue) = (self.site.api, from.site.hardware, self.site.plain_queue()?);
        let direct: Option<(_, CopyBuffer, _)> = if self.site.context == from.site.context {
            Some(("clEnqueueCopyBuffer", api.clEnqueueCopyBuffer, Route::Local))
        } else if self.site.hardware.has_peer(source) {
            // SAFETY: it takes the arguments of clEnqueueCopyBuffer.
            let copy = unsafe { self.site.hardware.function(PEER_COPY, c"clEnqueueCopyBufferP2PAMD") };
            copy.map(|copy| ("clEnqueueCopyBufferP2PAMD", copy, Route::Peer))
        } else {
            None
        };
        if let Some((name, copy, route)) = direct {
            queue.enqueue(|queue, event| {
                // SAFETY: both buffers are retained, and the runtime checks the ranges.
                check(name, unsafe {
                    copy(queue, from.handle, self.handle, from_offset, to_offset, bytes, 0, 0, event)
                })
            })?;
            return queue.finish().map(|()| route);
        }
        let from_queue = from.site.plain_queue()?;
        relay(bytes, |done, chunk| {
            let (length, host) = (chunk.len(), chunk.as_mut_ptr());
            let (read_at, write_at) = (from_offset + done, to_offset + done);
            call!(api, clEnqueueReadBuffer(from_queue.handle, from.handle, CL_TRUE, read_at, length, host, 0, 0, 0))?;
            queue.enqueue(|queue, event| {
                call!(api, clEnqueueWriteBuffer(queue, self.handle, CL_TRUE, write_at, length, host, 0, 0, event))
            })
        })?;
        queue.finish().map(|()| Route::Staged)
    }
}

impl Drop for MemoryObject {
    fn drop(&mut self) {
        // At worst it leaks.
        let _ = call!(self.site.api, clReleaseMemObject(self.handle));
    }
}
