//! Chunks of virtual memory management (VMM), which processes share by file descriptor.
//!
//! Both runtimes map a chunk only from its start, so the range of a mapping says which of its bytes are meant.

use super::driver::{Driver, Vendor};
use super::symbols::{call, functions};
use super::{runtime::*, types::*};
use std::ffi::c_int;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

functions!(Api {
    retain: ["hipMemRetainAllocationHandle", "cuMemRetainAllocationHandle"](&mut usize, usize);
    release: ["hipMemRelease", "cuMemRelease"](usize);
    export: ["hipMemExportToShareableHandle", "cuMemExportToShareableHandle"](&mut c_int, usize, c_int, u64);
    import: ["hipMemImportFromShareableHandle", "cuMemImportFromShareableHandle"](&mut usize, usize, c_int);
    reserve: ["hipMemAddressReserve", "cuMemAddressReserve"](&mut usize, usize, usize, usize, u64);
    unreserve: ["hipMemAddressFree", "cuMemAddressFree"](usize, usize);
    map: ["hipMemMap", "cuMemMap"](usize, usize, usize, usize, u64);
    unmap: ["hipMemUnmap", "cuMemUnmap"](usize, usize);
    set_access: ["hipMemSetAccess", "cuMemSetAccess"](usize, usize, &[c_int; 3], usize);
});

// These values are the same for both vendors.
pub const HANDLE_IS_FILE: c_int = 1;
pub const LOCATION_IS_DEVICE: c_int = 1;
pub const READ_AND_WRITE: c_int = 3;

pub(super) const UNSUPPORTED: Error = Error::Unsupported("share VMM memory");

impl<V: Vendor> Driver<V> {
    fn vmm_api(&self) -> Result<&Api> {
        self.vmm.as_ref().ok_or(UNSUPPORTED)
    }

    fn map_chunk(&self, address: usize, (file, bytes): &(OwnedFd, usize)) -> Result<()> {
        let (api, mut handle) = (self.vmm_api()?, 0);
        call!(self.vendor, api.import, &mut handle, file.as_raw_fd() as usize, HANDLE_IS_FILE)?;
        let mapped = call!(self.vendor, api.map, address, *bytes, 0, handle, 0);
        // The mapping has a reference of its own, and a failure here only leaks.
        let _ = call!(self.vendor, api.release, handle);
        mapped
    }
}

impl<V: Vendor> Vmm for Driver<V> {
    fn find_chunk(&self, address: usize) -> Option<Chunk> {
        self.vendor.find_chunk(address)
    }

    fn may_export_chunk(&self, address: usize) -> bool {
        self.vendor.may_export_chunk(address)
    }

    fn export_chunk(&self, base: usize) -> Result<OwnedFd> {
        let (api, mut handle, mut file) = (self.vmm_api()?, 0, -1);
        self.may_export_chunk(base).then_some(()).ok_or(Error::Unavailable("a chunk has no handle type".into()))?;
        call!(self.vendor, api.retain, &mut handle, base)?;
        let exported = call!(self.vendor, api.export, &mut file, handle, HANDLE_IS_FILE, 0);
        // SAFETY: the runtime has opened it for the caller.
        let file = exported.map(|()| unsafe { OwnedFd::from_raw_fd(file) });
        call!(self.vendor, api.release, handle).and(file)
    }

    fn map_chunks(&self, chunks: &[(OwnedFd, usize)], ordinal: i32) -> Result<usize> {
        let (api, bytes, mut base) = (self.vmm_api()?, chunks.iter().map(|(_, bytes)| bytes).sum(), 0);
        call!(self.vendor, api.reserve, &mut base, bytes, 0, 0, 0)?;
        let access = [LOCATION_IS_DEVICE, ordinal, READ_AND_WRITE];
        chunks
            .iter()
            .try_fold(base, |address, chunk| self.map_chunk(address, chunk).map(|()| address + chunk.1))
            .and_then(|_| call!(self.vendor, api.set_access, base, bytes, &access, 1))
            .map(|()| base)
            .inspect_err(|_| drop(self.unmap_chunks(base, bytes)))
    }

    fn unmap_chunks(&self, base: usize, bytes: usize) -> Result<()> {
        let (api, mut address) = (self.vmm_api()?, base);
        while address - base < bytes
            && let Some(chunk) = self.find_chunk(address)
        {
            call!(self.vendor, api.unmap, address, chunk.size)?;
            address += chunk.size;
        }
        call!(self.vendor, api.unreserve, base, bytes)
    }

    fn mapping_waits(&self) -> bool {
        V::BACKEND == Backend::Hip
    }
}
