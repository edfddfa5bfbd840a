//! The accelerator module's entries for device memory and for the devices themselves.

use super::entry::*;
use crate::device::{self, Allocation, Gpu, Runtime};
use crate::mca::{guard, stand_in};
use crate::ompi::abi::*;
use crate::{stats, warn};
use std::ffi::c_int;

/// Below this distance between its ends, an overlapping move goes through the host rather than in many small copies.
const MOVE_CHUNK_BYTES: usize = 1 << 20;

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
            (*ordinal, *flags) = (array.gpu.device.ordinal, 0);
            return 1;
        }
        let found = device::classify(address);
        *ordinal = found.map_or(NO_DEVICE_ID, |(ordinal, _)| ordinal);
        *flags = if found.is_some_and(|(_, is_managed)| is_managed) { ADDRESS_IS_UNIFIED } else { 0 };
        found.is_some().into()
    })
}

/// A copy whose arguments have been checked, with the allocation of each end that is on a device.
pub struct Transfer {
    pub to: Option<Allocation>,
    pub from: Option<Allocation>,
}

impl Transfer {
    /// The direction that the caller gives is only checked: the addresses decide.
    pub fn check(ordinals: [c_int; 2], to: usize, from: usize, direction: c_int) -> Outcome<Transfer> {
        require(to != 0 && from != 0 && TRANSFER_TYPES.contains(&direction))?;
        ordinals.into_iter().try_for_each(check_device)?;
        Ok(Transfer { to: device::locate(to), from: device::locate(from) })
    }

    pub fn gpu(&self) -> Outcome<Option<&'static Gpu>> {
        Ok(self.to.or(self.from).as_ref().map(Gpu::of).transpose()?)
    }

    pub fn count(&self, bytes: usize) {
        stats::STAGED_BYTES.add(if self.to.is_some() == self.from.is_some() { 0 } else { bytes });
    }

    /// # Safety
    /// An end in host memory is valid for `bytes`.
    unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> Outcome {
        self.count(bytes);
        // SAFETY: the caller's promise.
        let copied = unsafe {
            match (self.gpu()?, &self.to, &self.from) {
                _ if bytes == 0 => Ok(()),
                (Some(gpu), Some(target), None) => {
                    gpu.write(target, to, std::slice::from_raw_parts(from as *const u8, bytes))
                }
                (Some(gpu), None, Some(source)) => {
                    gpu.read(source, from, std::slice::from_raw_parts_mut(to as *mut u8, bytes))
                }
                (Some(gpu), ..) => gpu.copy(to, from, bytes),
                (None, ..) => {
                    std::ptr::copy(from as *const u8, to as *mut u8, bytes);
                    Ok(())
                }
            }
        };
        report_copy(copied, bytes)
    }
}

/// Open MPI aborts on a failed copy without saying why.
pub fn report_copy(copied: device::Result<()>, bytes: usize) -> Outcome {
    Ok(copied.inspect_err(|error| {
        warn!("copying {bytes} bytes: {error}. Check that both buffers are allocated and that long.")
    })?)
}

/// Makes a blocking copy, whose ends may overlap, if one of them is a stand-in.
///
/// # Safety
/// Both ends are valid for `bytes`.
pub unsafe fn copy_with_stand_in(to: usize, from: usize, bytes: usize) -> Option<Outcome> {
    let has_stand_in = stand_in::is_stand_in(to) || stand_in::is_stand_in(from);
    // SAFETY: the caller's promise.
    has_stand_in.then(|| report_copy(unsafe { stand_in::copy(to, from, bytes) }, bytes))
}

pub unsafe extern "C" fn mem_copy(
    to_ordinal: c_int,
    from_ordinal: c_int,
    to: usize,
    from: usize,
    bytes: usize,
    direction: c_int,
) -> c_int {
    // SAFETY: the caller gives valid buffers.
    entry(|| unsafe {
        copy_with_stand_in(to, from, bytes)
            .unwrap_or_else(|| Transfer::check([to_ordinal, from_ordinal], to, from, direction)?.copy(to, from, bytes))
    })
}

pub unsafe extern "C" fn mem_move(
    to_ordinal: c_int,
    from_ordinal: c_int,
    to: usize,
    from: usize,
    bytes: usize,
    direction: c_int,
) -> c_int {
    entry(|| {
        // SAFETY: the caller gives valid buffers.
        if let Some(copied) = unsafe { copy_with_stand_in(to, from, bytes) } {
            return copied;
        }
        let transfer = Transfer::check([to_ordinal, from_ordinal], to, from, direction)?;
        match transfer.gpu()? {
            Some(gpu) if to.abs_diff(from) < bytes => Ok(move_overlapping(gpu, to, from, bytes)?),
            // SAFETY: the caller gives valid buffers.
            _ => unsafe { transfer.copy(to, from, bytes) },
        }
    })
}

/// The offset and length of each piece of a move, starting at the end that is overwritten first.
pub fn pieces(to: usize, from: usize, bytes: usize, piece: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut offsets = (0..if to == from { 0 } else { bytes }).step_by(piece);
    std::iter::from_fn(move || if to < from { offsets.next() } else { offsets.next_back() })
        .map(move |offset| (offset, piece.min(bytes - offset)))
}

/// Copies in pieces that do not overlap their targets.
fn move_overlapping(gpu: &Gpu, to: usize, from: usize, bytes: usize) -> device::Result<()> {
    let distance = to.abs_diff(from);
    let piece = distance.max(MOVE_CHUNK_BYTES);
    let mut bounce = vec![0u8; if distance < piece { piece.min(bytes) } else { 0 }];
    for (offset, length) in pieces(to, from, bytes, piece) {
        let by_way_of = if bounce.is_empty() { from + offset } else { bounce.as_mut_ptr() as usize };
        // SAFETY: the only host memory is `bounce`, which holds a piece.
        unsafe {
            if !bounce.is_empty() {
                gpu.copy(by_way_of, from + offset, length)?;
            }
            gpu.copy(to + offset, by_way_of, length)?;
        }
    }
    Ok(())
}

pub extern "C" fn mem_alloc(ordinal: c_int, address: Option<&mut usize>, bytes: usize) -> c_int {
    entry(|| {
        let address = address.filter(|_| bytes > 0).ok_or(BAD_PARAM)?;
        let gpu = required_gpu(ordinal)?;
        let _entered = gpu.enter()?;
        *address = gpu.runtime.allocate(bytes).map_err(Failure::from).map_err(|_| Failure(ERR_OUT_OF_RESOURCE))?;
        Ok(())
    })
}

pub extern "C" fn mem_release(ordinal: c_int, address: usize) -> c_int {
    entry(|| {
        // The framework promises that this is no error.
        if address == 0 {
            return check_device(ordinal);
        }
        let gpu = Gpu::of(&allocation_at(ordinal, address)?)?;
        let _entered = gpu.enter()?;
        Ok(gpu.runtime.free(address)?)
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
fn change_pinning(ordinal: c_int, change: impl FnOnce(&dyn Runtime) -> device::Result<()>) -> Outcome {
    let gpu = if ordinal == NO_DEVICE_ID { Gpu::any_in_use() } else { chosen_gpu(ordinal)? };
    let gpu = gpu.filter(|gpu| gpu.runtime.shares_memory());
    Ok(gpu.map_or(Ok(()), |gpu| gpu.enter().and_then(|_entered| change(gpu.runtime)))?)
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
