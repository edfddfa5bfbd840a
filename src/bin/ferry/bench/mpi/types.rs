//! Derived datatypes of doubles, and messages of them.

use std::ffi::c_int;
use std::ptr::null_mut;

use anyhow::Result;

use super::{Handle, Mpi, check};
use crate::bench::gpu::Span;

const ORDER_C: c_int = 0;

/// A committed type, which reaches over `bytes` from the start of a buffer.
pub struct Datatype<'a> {
    mpi: &'a Mpi,
    handle: Handle,
    bytes: usize,
}

impl Mpi {
    fn datatype(&self, doubles: usize, create: impl FnOnce(*mut Handle) -> c_int) -> Result<Datatype<'_>> {
        let mut handle = null_mut();
        check(create(&mut handle))?;
        // SAFETY: the type has just been made.
        check(unsafe { (self.calls.type_commit)(&mut handle) })?;
        Ok(Datatype { mpi: self, handle, bytes: doubles * 8 })
    }

    /// The corner of a grid in C order.
    pub fn subarray(&self, grid: [usize; 3], corner: [usize; 3]) -> Result<Datatype<'_>> {
        let [sizes, parts, starts] = [grid, corner, [0; 3]].map(|sizes| sizes.map(|size| size as c_int));
        // SAFETY: each array has three entries.
        self.datatype(grid.iter().product(), |handle| unsafe {
            (self.calls.type_subarray)(3, sizes.as_ptr(), parts.as_ptr(), starts.as_ptr(), ORDER_C, self.double, handle)
        })
    }

    pub fn indexed(&self, places: &[c_int]) -> Result<Datatype<'_>> {
        // SAFETY: the count is that of the places.
        self.datatype(places.iter().max().map_or(0, |last| *last as usize + 1), |handle| unsafe {
            (self.calls.type_indexed_block)(places.len() as c_int, 1, places.as_ptr(), self.double, handle)
        })
    }
}

impl Datatype<'_> {
    pub fn send(&self, grid: Span, peer: usize) -> Result<()> {
        let (Mpi { calls, world, .. }, address) = (self.mpi, grid.part(0, self.bytes).address);
        // SAFETY: the type lies within the span.
        check(unsafe { (calls.send)(address, 1, self.handle, peer as c_int, 0, *world) })
    }

    pub fn receive(&self, grid: Span, peer: usize) -> Result<()> {
        let (Mpi { calls, world, .. }, address) = (self.mpi, grid.part(0, self.bytes).address);
        // SAFETY: the type lies within the span, and MPI_STATUS_IGNORE is null.
        check(unsafe { (calls.recv)(address, 1, self.handle, peer as c_int, 0, *world, null_mut()) })
    }
}

impl Drop for Datatype<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        unsafe { (self.mpi.calls.type_free)(&mut self.handle) };
    }
}
