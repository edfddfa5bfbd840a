//! Buffers that stand for ranges of SVM, since only a buffer can be written in rows.

use super::library::{Api, call, create, info};
use super::queue::CommandQueue;
use super::ranges::Range;
use crate::device::{Error, Result};
use opencl_sys::*;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

struct Alias {
    api: &'static Api,
    buffer: usize,
}

impl Alias {
    /// `None` unless the buffer is the very same memory.
    fn new(range: &Range) -> Option<Alias> {
        let (api, flags) = (range.owner.api, CL_MEM_READ_WRITE | CL_MEM_USE_HOST_PTR);
        let buffer = create!(api, clCreateBuffer(range.owner.context, flags, range.size, range.base)).ok()?;
        let is_svm = info::<u32>(api.clGetMemObjectInfo, buffer, CL_MEM_USES_SVM_POINTER);
        Some(Alias { api, buffer }).filter(|_| is_svm.is_ok_and(|is_svm| is_svm != CL_FALSE))
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        // At worst it leaks.
        let _ = call!(self.api, clReleaseMemObject(self.buffer));
    }
}

/// By the range's id, and made when first needed. `None` remembers a failure.
#[derive(Default)]
pub struct Aliases(Mutex<FxHashMap<u64, Option<Alias>>>);

impl Aliases {
    /// # Safety
    /// Two rows at `to` lie in the range, and those at `from` are valid until the queue has done the copy.
    pub unsafe fn write_rows(
        &self,
        range: &Range,
        queue: &CommandQueue,
        to: usize,
        from: usize,
        row_bytes: usize,
    ) -> Result<()> {
        let mut aliases = self.0.lock();
        let Some(Alias { api, buffer }) = aliases.entry(range.id).or_insert_with(|| Alias::new(range)) else {
            return Err(Error::Unavailable("the runtime makes no buffer of this SVM".into()));
        };
        let (start, rows) = ([to - range.base, 0, 0], [row_bytes, 2, 1]);
        // Pitches of zero put the rows one after the other.
        queue.enqueue(|queue, event| {
            call!(
                api,
                clEnqueueWriteBufferRect(
                    queue, *buffer, CL_FALSE, &start, &[0; 3], &rows, 0, 0, 0, 0, from, 0, 0, event
                )
            )
        })
    }

    /// Must come before the range is freed.
    pub fn forget(&self, range: &Range) {
        self.0.lock().remove(&range.id);
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
