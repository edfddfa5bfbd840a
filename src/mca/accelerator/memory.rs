//! The accelerator module's entries for device memory and for the devices themselves.

use super::entry::*;
use crate::device::{self, Pinning};
use crate::engine::{self, Buffer, Engine};
use crate::mca::ordered;
use crate::mca::{guard, stand_in};
use crate::ompi;
use crate::ompi::abi::*;
use crate::trace::slow::Cause;
use crate::{stats, warn};
use std::ffi::c_int;

/// A null address is host memory and no error: Open MPI asks about MPI_BOTTOM and empty windows, and takes any answer
/// but zero to mean a device.
pub extern "C" fn check_addr(address: usize, ordinal: Option<&mut c_int>, flags: Option<&mut u64>) -> c_int {
    let (Some(ordinal), Some(flags)) = (ordinal, flags) else { return ERR_BAD_PARAM };
    if device::is_plainly_host(address) {
        (*ordinal, *flags) = (NO_DEVICE_ID, 0);
        return 0;
    }
    describe_address(address, ordinal, flags)
}

/// Out of line, so that the quick answer saves no registers.
#[inline(never)]
fn describe_address(address: usize, ordinal: &mut c_int, flags: &mut u64) -> c_int {
    guard(ERROR, || {
        // SAFETY: Open MPI has such an address only while it holds the stand-in.
        if let Some((array, _)) = unsafe { stand_in::resolve(address) } {
            (*ordinal, *flags) = (array.engine.device.ordinal, 0);
            return 1;
        }
        let found = device::classify(stand_in::real_address(address));
        *ordinal = found.map_or(NO_DEVICE_ID, |(ordinal, _)| ordinal);
        *flags = if found.is_some_and(|(_, is_managed)| is_managed) { ADDRESS_IS_UNIFIED } else { 0 };
        found.is_some().into()
    })
}

/// The target and the source of a copy. The direction that the caller gives is only checked: the addresses decide.
///
/// # Safety
/// Both are valid for `bytes` while the buffers are used.
pub unsafe fn ends<'a>(
    ordinals: [c_int; 2],
    to: usize,
    from: usize,
    bytes: usize,
    direction: c_int,
) -> Outcome<[Buffer<'a>; 2]> {
    require(to != 0 && from != 0 && TRANSFER_TYPES.contains(&direction))?;
    ordinals.into_iter().try_for_each(check_device)?;
    // SAFETY: the caller's promise.
    let end = |address| unsafe { stand_in::buffer_at(address, bytes) }.inspect_err(|error| report_copy(error, bytes));
    Ok([end(to)?, end(from)?])
}

/// Open MPI aborts on a failed copy without saying why.
fn report_copy(error: &device::Error, bytes: usize) {
    warn!("copying {bytes} bytes: {error}. Check that both buffers are allocated and that long.");
}

pub fn copy([to, from]: &[Buffer; 2]) -> Outcome {
    count_staged(engine::copy(to, from).inspect_err(|error| report_copy(error, to.bytes()))?);
    Ok(())
}

/// For a copy that Open MPI asks for, as ob1 does for each fragment that it sends itself.
pub fn count_staged(bytes: usize) {
    stats::STAGED_BYTES.add(bytes);
    if crate::ordered::has_unreachable_peer() && ompi::ranks_on_node() > 1 {
        Cause::NoSharedMemory.add(bytes);
    }
}

/// The ends may overlap, so it serves as `mem_copy` too.
pub unsafe extern "C" fn mem_move(
    to_ordinal: c_int,
    from_ordinal: c_int,
    to: usize,
    from: usize,
    bytes: usize,
    direction: c_int,
) -> c_int {
    if guard(false, || ordered::refuse_write(to)) {
        return SUCCESS;
    }
    // SAFETY: the caller gives valid buffers.
    entry(|| copy(&unsafe { ends([to_ordinal, from_ordinal], to, from, bytes, direction) }?))
}

pub extern "C" fn mem_alloc(ordinal: c_int, address: Option<&mut usize>, bytes: usize) -> c_int {
    entry(|| {
        let address = address.filter(|_| bytes > 0).ok_or(BAD_PARAM)?;
        let engine = required_engine(ordinal)?;
        let _entered = engine.enter()?;
        *address = engine.runtime.allocate(bytes).map_err(Failure::from).map_err(|_| Failure(ERR_OUT_OF_RESOURCE))?;
        Ok(())
    })
}

pub extern "C" fn mem_release(ordinal: c_int, address: usize) -> c_int {
    entry(|| {
        // The framework promises that this is no error.
        if address == 0 {
            return check_device(ordinal);
        }
        let engine = Engine::of(&allocation_at(ordinal, address)?)?;
        Ok(engine.call(|runtime| runtime.free(address))?)
    })
}

pub extern "C" fn get_address_range(
    ordinal: c_int,
    address: usize,
    base: Option<&mut usize>,
    size: Option<&mut usize>,
) -> c_int {
    entry(|| {
        let ((base, size), allocation) = (base.zip(size).ok_or(BAD_PARAM)?, allocation_at(ordinal, address)?);
        (*base, *size) = (allocation.base, allocation.size);
        Ok(())
    })
}

/// Pinning only makes copies faster, so with no GPU in use there is nothing to do, and no context is made for it.
fn change_pinning(ordinal: c_int, change: impl FnOnce(&dyn Pinning) -> device::Result<()>) -> Outcome {
    let engine = if ordinal == NO_DEVICE_ID { Engine::any_in_use() } else { chosen_engine(ordinal)? };
    let engine = engine.filter(|engine| engine.pins_in_place());
    Ok(engine.map_or(Ok(()), |engine| engine.call(|runtime| change(runtime.pinning()?)))?)
}

pub extern "C" fn host_register(ordinal: c_int, address: usize, bytes: usize) -> c_int {
    entry(|| {
        require(address != 0 && bytes > 0)
            .and_then(|()| change_pinning(ordinal, |runtime| runtime.pin(address, bytes).map(drop)))
    })
}

pub extern "C" fn host_unregister(ordinal: c_int, address: usize) -> c_int {
    entry(|| require(address != 0).and_then(|()| change_pinning(ordinal, |runtime| runtime.unpin(address))))
}

pub extern "C" fn get_device(ordinal: Option<&mut c_int>) -> c_int {
    entry(|| {
        let ordinal = ordinal.ok_or(BAD_PARAM)?;
        *ordinal =
            device::runtime().and_then(|runtime| runtime.current_device()).ok_or(Failure(ERR_NOT_AVAILABLE))?.ordinal;
        Ok(())
    })
}

pub extern "C" fn get_device_pci_attr(ordinal: c_int, attributes: Option<&mut PciAttributes>) -> c_int {
    entry(|| {
        let (attributes, pci) = (attributes.ok_or(BAD_PARAM)?, runtime_of(ordinal)?.describe(ordinal)?.pci);
        pci.is_known().then_some(()).ok_or(Failure(ERR_NOT_AVAILABLE))?;
        *attributes =
            PciAttributes { domain: pci.domain as u16, bus: pci.bus, device: pci.device, function: pci.function };
        Ok(())
    })
}

pub extern "C" fn device_can_access_peer(can_access: Option<&mut c_int>, ordinal: c_int, peer: c_int) -> c_int {
    entry(|| {
        let can_access = can_access.ok_or(BAD_PARAM)?;
        *can_access = runtime_of(peer).and(runtime_of(ordinal))?.can_access_peer(ordinal, peer)?.into();
        Ok(())
    })
}

pub extern "C" fn get_buffer_id(ordinal: c_int, address: usize, id: Option<&mut u64>) -> c_int {
    entry(|| {
        *id.ok_or(BAD_PARAM)? = allocation_at(ordinal, address)?.id;
        Ok(())
    })
}

pub extern "C" fn num_devices(count: Option<&mut c_int>) -> c_int {
    entry(|| {
        *count.ok_or(BAD_PARAM)? = device::any_runtime().map_or(Ok(0), |runtime| runtime.device_count())?;
        Ok(())
    })
}

pub extern "C" fn get_mem_bw(ordinal: c_int, gigabytes_per_second: Option<&mut f32>) -> c_int {
    entry(|| {
        *gigabytes_per_second.ok_or(BAD_PARAM)? = runtime_of(ordinal)?.memory_bandwidth(ordinal)? as f32 / 1e9;
        Ok(())
    })
}
