//! A blocking copy within this process, with an array at either end or both.

use super::{Array, Layout, Packer, Side};
use crate::device::{self, Allocation, Error, Gpu, Result};
use crate::stats;

/// The piece in which data goes through the host when no one kernel reaches both ends.
const CHUNK_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub enum End<'a> {
    Host(usize),
    Device(usize, Allocation),
    /// With an offset into its packed bytes.
    Array(&'a Array, usize),
    /// The same for a buffer with this address, all of which is in host memory.
    HostArray(&'a Layout, usize, usize),
}

impl End<'_> {
    /// Plain bytes, wherever they are.
    pub fn at(address: usize) -> Self {
        device::locate(address).map_or(End::Host(address), |allocation| End::Device(address, allocation))
    }

    /// The GPU whose kernels can address `bytes` here, if any.
    fn side(self, bytes: usize) -> Option<(&'static Gpu, Side)> {
        match self {
            End::Device(address, allocation) if allocation.contains(address, bytes) => {
                Some((Gpu::of(&allocation).ok()?, Side::contiguous(address)))
            }
            End::Array(array, offset) => Some((array.gpu, array.kernel()?.1.skip(offset))),
            _ => None,
        }
    }

    /// # Safety
    /// Host memory is valid for the range.
    unsafe fn read(self, start: usize, data: &mut [u8]) -> Result<()> {
        match self {
            // SAFETY: the caller's promise.
            End::Host(address) => unsafe { data.as_mut_ptr().copy_from((address + start) as *const u8, data.len()) },
            End::Device(address, allocation) => Gpu::of(&allocation)?.read(&allocation, address + start, data)?,
            End::Array(array, offset) => array.read(offset + start, data)?,
            End::HostArray(layout, base, offset) => {
                let (blocks, mut rest) = (layout.blocks(offset + start..offset + start + data.len()), data);
                for (at, bytes) in blocks {
                    let block = rest.split_off_mut(..bytes).unwrap_or_default();
                    // SAFETY: the caller's promise.
                    unsafe { block.as_mut_ptr().copy_from(base.wrapping_add_signed(at) as *const u8, block.len()) };
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// Host memory is valid for the range.
    unsafe fn write(self, start: usize, data: &[u8]) -> Result<()> {
        match self {
            // SAFETY: the caller's promise.
            End::Host(address) => unsafe { data.as_ptr().copy_to((address + start) as *mut u8, data.len()) },
            End::Device(address, allocation) => Gpu::of(&allocation)?.write(&allocation, address + start, data)?,
            End::Array(array, offset) => array.write(offset + start, data)?,
            End::HostArray(layout, base, offset) => {
                let mut rest = data;
                for (at, bytes) in layout.blocks(offset + start..offset + start + data.len()) {
                    let block = rest.split_off(..bytes).unwrap_or_default();
                    // SAFETY: the caller's promise.
                    unsafe { block.as_ptr().copy_to(base.wrapping_add_signed(at) as *mut u8, block.len()) };
                }
            }
        }
        Ok(())
    }
}

/// The ends may be overlapping parts of one array, and must not overlap otherwise.
///
/// # Safety
/// An end in host memory is valid for `bytes`.
pub unsafe fn copy(to: End, from: End, bytes: usize) -> Result<()> {
    if [to, from].iter().any(|end| matches!(end, End::Array(array, offset) if offset + bytes > array.bytes())) {
        return Err(Error::Unavailable("the copy runs past the last element of its datatype".into()));
    }
    let distance = match (to, from) {
        (End::Array(one, to), End::Array(other, from)) if std::ptr::eq(one, other) => Some(to as isize - from as isize),
        _ => None,
    };
    if let (End::Device(to, allocation), End::Device(from, _)) = (to, from) {
        // SAFETY: neither end is in host memory.
        return unsafe { Gpu::of(&allocation)?.copy(to, from, bytes) };
    }
    if distance.is_none_or(|distance| distance.unsigned_abs() >= bytes)
        && let Some(((gpu, to), (other_gpu, from))) = to.side(bytes).zip(from.side(bytes))
        && std::ptr::eq(gpu, other_gpu)
        && let Ok(packer) = Packer::of(gpu)
    {
        // SAFETY: `side` has checked both ends.
        return unsafe { packer.copy(to, from, bytes) };
    }
    let is_on_device = |end| matches!(end, End::Device(..) | End::Array(..));
    stats::STAGED_BYTES.add(if is_on_device(to) || is_on_device(from) { bytes } else { 0 });
    // SAFETY: the caller's promise covers every part of the range.
    unsafe {
        match (to, from) {
            _ if bytes == 0 => Ok(()),
            (End::Host(address), _) => from.read(0, std::slice::from_raw_parts_mut(address as *mut u8, bytes)),
            (_, End::Host(address)) => to.write(0, std::slice::from_raw_parts(address as *const u8, bytes)),
            _ => {
                let (mut buffer, mut starts) = (vec![0; bytes.min(CHUNK_BYTES)], (0..bytes).step_by(CHUNK_BYTES));
                while let Some(start) = if distance > Some(0) { starts.next_back() } else { starts.next() } {
                    let chunk = &mut buffer[..CHUNK_BYTES.min(bytes - start)];
                    from.read(start, chunk).and_then(|()| to.write(start, chunk))?;
                }
                Ok(())
            }
        }
    }
}
