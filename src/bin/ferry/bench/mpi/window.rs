//! One-sided access to 32-bit words.

use super::{Handle, Mpi, check, words};
use crate::bench::gpu::Span;
use anyhow::Result;
use std::{ffi::c_int, ptr::null_mut};

#[derive(Clone, Copy, Debug)]
pub enum Access {
    Put,
    Get,
    Accumulate,
}

impl Mpi {
    /// Makes a window for as long as `work` runs.
    pub fn with_window(&self, memory: Span, work: impl FnOnce(&Window) -> Result<()>) -> Result<()> {
        let mut handle = null_mut();
        // SAFETY: the span outlives the window, unless the process is about to end with an error.
        check(unsafe {
            (self.calls.win_create)(memory.address, memory.bytes, 1, self.no_info, self.world, &mut handle)
        })?;
        work(&Window { mpi: self, handle })?;
        // SAFETY: no epoch is open.
        check(unsafe { (self.calls.win_free)(&mut handle) })
    }
}

pub struct Window<'a> {
    mpi: &'a Mpi,
    handle: Handle,
}

impl Window<'_> {
    /// One access between two fences, at `start` bytes into the target's window.
    pub fn epoch(&self, access: Access, origin: Span, target: usize, start: usize) -> Result<()> {
        let (Mpi { calls, word, sum, .. }, window) = (self.mpi, self.handle);
        let (data, count, target) = (origin.address, words(origin), target as c_int);
        // SAFETY: the span outlives the second fence, and MPI checks the target's range.
        unsafe {
            check((calls.win_fence)(0, window))?;
            check(match access {
                Access::Put => (calls.put)(data, count, *word, target, start, count, *word, window),
                Access::Get => (calls.get)(data, count, *word, target, start, count, *word, window),
                Access::Accumulate => (calls.accumulate)(data, count, *word, target, start, count, *word, *sum, window),
            })?;
            check((calls.win_fence)(0, window))
        }
    }
}
