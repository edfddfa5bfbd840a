//! Allocating, freeing and registering memory.

use crate::call::{Out, api};
use crate::device::Device;
use crate::error::{Error, Result, fault, require};
use crate::handles::Handle;
use crate::ledger;
use crate::memory::{self, Kind, Region, Span};
use crate::settings::SETTINGS;
use crate::stream::{Stream, synchronize_device};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

fn allocate(out: &Out<usize>, kind: Kind, bytes: usize, flags: u32) -> Result {
    out.set(0)?;
    out.set(memory::allocate(kind, bytes, flags)?)
}

/// Removes a region once the streams that could be using it have drained.
fn remove_when_idle(region: &Region) -> Result {
    Device::all().filter(|&device| region.block.is_none() || device == region.device).for_each(synchronize_device);
    region.remove()
}

fn free(address: usize, kinds: &[Kind]) -> Result {
    if address == 0 {
        return Ok(());
    }
    remove_when_idle(&*memory::find_start(address, kinds).ok_or(Error::INVALID_VALUE)?)
}

fn find_managed(address: usize, bytes: usize) -> Result<Arc<Region>> {
    Span::new(address, bytes)?.region.filter(|region| region.kind == Kind::Managed).ok_or(Error::INVALID_VALUE)
}

api! { Runtime:
    fn hipMalloc(out: Out<usize>, bytes: usize) {
        allocate(&out, Kind::Device, bytes, 0)
    }

    fn hipExtMallocWithFlags(out: Out<usize>, bytes: usize, flags: u32) {
        require(flags <= 4, Error::INVALID_VALUE)?;
        allocate(&out, Kind::Device, bytes, flags)
    }

    fn hipMallocPitch(out: Out<usize>, pitch: Out<usize>, width: usize, height: usize) {
        let row = width.checked_next_multiple_of(256).ok_or(Error::OUT_OF_MEMORY)?;
        pitch.set(row)?;
        allocate(&out, Kind::Device, row.saturating_mul(height), 0)
    }

    fn hipMallocManaged(out: Out<usize>, bytes: usize, flags: u32) {
        const ATTACH_GLOBAL: u32 = 1;
        const ATTACH_HOST: u32 = 2;
        require(bytes > 0 && [ATTACH_GLOBAL, ATTACH_HOST].contains(&flags), Error::INVALID_VALUE)?;
        allocate(&out, Kind::Managed, bytes, flags)
    }

    fn hipMallocAsync(out: Out<usize>, bytes: usize, stream: Handle) {
        let (owner, current) = (Stream::get(stream)?.device(), Device::current());
        owner.make_current();
        let result = allocate(&out, Kind::Pool, bytes, 0);
        current.make_current();
        result
    }

    fn hipFree(address: usize) {
        free(address, &[Kind::Device, Kind::Pool, Kind::Managed, Kind::Pinned])
    }

    fn hipFreeAsync(address: usize, stream: Handle) {
        let region = memory::find_start(address, &[Kind::Pool, Kind::Device]).ok_or(Error::INVALID_VALUE)?;
        let free = move || region.remove().unwrap_or_else(|_| fault(format_args!("{address:#x} was freed twice")));
        Stream::get(stream)?.enqueue(free).map(drop)
    }

    fn hipMemGetInfo(free: Out<usize>, total: Out<usize>) {
        free.set_if_wanted(ledger::free_bytes(Device::current().physical()));
        total.set_if_wanted(SETTINGS.memory);
        Ok(())
    }

    /// Managed memory has one home here, so there is nothing to move.
    fn hipMemPrefetchAsync(address: usize, bytes: usize, _device: i32, stream: Handle) {
        Stream::get(stream)?;
        find_managed(address, bytes).map(drop)
    }

    fn hipMemAdvise(address: usize, bytes: usize, advice: i32, device: i32) {
        const SET_PREFERRED_LOCATION: i32 = 3;
        const UNSET_PREFERRED_LOCATION: i32 = 4;
        let preferred = &find_managed(address, bytes)?.preferred_location;
        match advice {
            SET_PREFERRED_LOCATION => preferred.store(device, Relaxed),
            UNSET_PREFERRED_LOCATION => preferred.store(memory::NO_LOCATION, Relaxed),
            _ => {}
        }
        Ok(())
    }

    fn hipMemRangeGetAttribute(out: Out<i32>, out_bytes: usize, attribute: i32, address: usize, bytes: usize) {
        const PREFERRED_LOCATION: i32 = 2;
        require(attribute == PREFERRED_LOCATION && out_bytes == size_of::<i32>(), Error::INVALID_VALUE)?;
        out.set(find_managed(address, bytes)?.preferred_location.load(Relaxed))
    }

    fn hipHostMalloc(out: Out<usize>, bytes: usize, flags: u32) {
        allocate(&out, Kind::Pinned, bytes, flags)
    }

    fn hipHostAlloc(out: Out<usize>, bytes: usize, flags: u32) {
        allocate(&out, Kind::Pinned, bytes, flags)
    }

    fn hipMallocHost(out: Out<usize>, bytes: usize) {
        allocate(&out, Kind::Pinned, bytes, 0)
    }

    fn hipHostFree(address: usize) {
        free(address, &[Kind::Pinned])
    }

    fn hipFreeHost(address: usize) {
        free(address, &[Kind::Pinned])
    }

    fn hipHostRegister(address: usize, bytes: usize, flags: u32) {
        require(flags < 0x10, Error::INVALID_VALUE)?;
        memory::register(address, bytes, flags)
    }

    fn hipHostUnregister(address: usize) {
        remove_when_idle(&*memory::find_start(address, &[Kind::Registered]).ok_or(Error::NOT_REGISTERED)?)
    }

    fn hipHostGetDevicePointer(out: Out<usize>, address: usize, flags: u32) {
        let region = memory::find(address).filter(|region| region.block.is_none() && flags == 0);
        out.set(region.ok_or(Error::INVALID_VALUE)?.on_device(address))
    }
}
