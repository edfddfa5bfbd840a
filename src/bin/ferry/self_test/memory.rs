//! Buffers of every kind, which the host fills and compares. The runtime copies for it, so ferry has no part in that.

use std::ffi::{c_int, c_uint};

use anyhow::{Result, bail, ensure};
use ferry::device::{Backend, Runtime, Stream};
use libloading::Library;

use crate::bench::gpu::{Gpu, Span};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Device,
    Managed,
    Pool,
    Pageable,
    Pinned,
}

pub struct Memory<'a> {
    gpu: &'a Gpu,
    kind: Kind,
    address: usize,
    bytes: usize,
    /// Owns the two kinds of host memory.
    _host: Vec<u8>,
}

/// Bytes in which a shift by any distance shows, as does another seed.
pub fn noise(seed: usize, bytes: usize) -> Vec<u8> {
    let word = |index: usize| (index as u64 + ((seed as u64 + 1) << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut data = Vec::with_capacity(bytes + 8);
    (0..bytes.div_ceil(8)).map(word).for_each(|word| data.extend((word ^ word >> 29).to_le_bytes()));
    data.truncate(bytes);
    data
}

/// Adds 32-bit words.
pub fn sum<'a>(terms: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let add = |mut total: Vec<u8>, term: Vec<u8>| {
        for (total, term) in total.as_chunks_mut().0.iter_mut().zip(term.as_chunks().0) {
            *total = u32::from_ne_bytes(*total).wrapping_add(u32::from_ne_bytes(*term)).to_ne_bytes();
        }
        total
    };
    terms.map(<[u8]>::to_vec).reduce(add).unwrap_or_default()
}

/// ferry itself never allocates managed memory, so its runtimes have no call for that.
fn allocate_managed(runtime: &dyn Runtime, bytes: usize) -> Result<usize> {
    const FOR_ALL_STREAMS: c_uint = 1;
    type Allocate = unsafe extern "C" fn(&mut usize, usize, c_uint) -> c_int;
    let name = if runtime.backend() == Backend::Cuda { "cuMemAllocManaged" } else { "hipMallocManaged" };
    let mut address = 0;
    // SAFETY: the library is loaded already, and both functions have this signature.
    let status = unsafe {
        Library::new(runtime.library_path())?.get::<Allocate>(name.as_bytes())?(&mut address, bytes, FOR_ALL_STREAMS)
    };
    ensure!(status == 0, "{name} failed with error {status}");
    Ok(address)
}

impl<'a> Memory<'a> {
    pub fn holding(gpu: &'a Gpu, kind: Kind, data: &[u8]) -> Result<Self> {
        let (runtime, bytes) = (gpu.runtime, data.len());
        let mut host = vec![0; if matches!(kind, Kind::Pageable | Kind::Pinned) { bytes } else { 0 }];
        let on_host = host.as_mut_ptr() as usize;
        let address = match kind {
            Kind::Device => runtime.allocate(bytes)?,
            Kind::Managed => allocate_managed(runtime, bytes)?,
            Kind::Pool => runtime.allocate_on(Stream::default(), bytes)?,
            Kind::Pageable => on_host,
            Kind::Pinned => runtime.pinning()?.pin(on_host, bytes).map(|_| on_host)?,
        };
        let memory = Memory { gpu, kind, address, bytes, _host: host };
        memory.write(data).map(|()| memory)
    }

    pub fn all(&self) -> Span<'_> {
        // SAFETY: the span borrows the memory.
        unsafe { Span::at(self.address, self.bytes) }
    }

    pub fn write(&self, data: &[u8]) -> Result<()> {
        assert_eq!(data.len(), self.bytes);
        // SAFETY: both ends are that long.
        unsafe { self.copy(self.address, data.as_ptr() as usize) }
    }

    /// # Safety
    /// One end is this memory, and the other is host memory of its length.
    unsafe fn copy(&self, to: usize, from: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.kind {
                Kind::Pageable | Kind::Pinned => (to as *mut u8).copy_from(from as *const u8, self.bytes),
                Kind::Device | Kind::Managed | Kind::Pool => self.gpu.runtime.copy(to, from, self.bytes)?,
            }
        }
        Ok(())
    }

    pub fn must_hold(&self, expected: &[u8]) -> Result<()> {
        let mut found = vec![0; self.bytes];
        // SAFETY: both ends are that long.
        unsafe { self.copy(found.as_mut_ptr() as usize, self.address) }?;
        if found != expected {
            let wrong = Vec::from_iter((0..self.bytes).filter(|&at| found.get(at) != expected.get(at)));
            bail!(
                "wrong data in {} of {} bytes, from byte {} on",
                wrong.len(),
                self.bytes,
                wrong.first().unwrap_or(&0)
            );
        }
        Ok(())
    }
}

impl Drop for Memory<'_> {
    fn drop(&mut self) {
        // A failure here means a broken context, which the next call reports.
        let _ = match self.kind {
            Kind::Pageable => Ok(()),
            Kind::Pinned => self.gpu.runtime.pinning().and_then(|it| it.unpin(self.address)),
            Kind::Device | Kind::Managed | Kind::Pool => self.gpu.runtime.free(self.address),
        };
    }
}
