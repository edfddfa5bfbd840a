//! One end of a message, as a sequence of bytes.

use crate::datatype::{Array, Side};
use crate::device::{self, Allocation, Error, Gpu, Result};

/// An address in device memory of this process.
#[derive(Clone, Copy)]
pub struct DeviceAddress {
    pub gpu: &'static Gpu,
    pub allocation: Allocation,
    pub address: usize,
}

impl DeviceAddress {
    /// `None` for host memory.
    pub fn locate(address: usize) -> Option<Result<DeviceAddress>> {
        let allocation = device::locate(address)?;
        Some(Gpu::of(&allocation).map(|gpu| DeviceAddress { gpu, allocation, address }))
    }
}

/// Data that only its owner can lay out. It is visited once, from the first byte to the last.
#[derive(Clone, Copy)]
pub struct Packer {
    pub state: usize,
    /// Packs into, or unpacks from, the bytes at a pointer, and returns how many it did.
    pub step: unsafe fn(state: usize, data: *mut u8, bytes: usize) -> Option<usize>,
}

#[derive(Clone, Copy)]
pub enum Place {
    Device(DeviceAddress),
    Host(usize),
    Packer(Packer),
}

#[derive(Clone, Copy)]
pub struct Buffer {
    place: Place,
    bytes: usize,
    /// Where the bytes are, and from which packed offset on, if not in one piece. The place is then the lowest of them.
    array: Option<(&'static Array, usize)>,
}

impl Buffer {
    /// # Safety
    /// The place holds `bytes` bytes, and nothing else uses them, until the transport reports the end of the transfer.
    pub unsafe fn new(place: Place, bytes: usize) -> Buffer {
        Buffer { place, bytes, array: None }
    }

    /// The packed bytes of an array from `offset` on. `None` if it does not have that many.
    ///
    /// # Safety
    /// As for `new`, and the array lives as long.
    pub unsafe fn of_array(array: &'static Array, offset: usize, bytes: usize) -> Option<Buffer> {
        let (lowest, span_bytes) = array.span();
        // A persistent request may find a new allocation at its address.
        let found =
            DeviceAddress::locate(lowest).and_then(Result::ok).filter(|found| std::ptr::eq(found.gpu, array.gpu));
        let lowest = found.unwrap_or(DeviceAddress { gpu: array.gpu, allocation: array.allocation, address: lowest });
        let is_plain =
            array.layout.is_contiguous(array.count) && lowest.allocation.contains(lowest.address, span_bytes);
        let place =
            Place::Device(DeviceAddress { address: lowest.address + if is_plain { offset } else { 0 }, ..lowest });
        (offset + bytes <= array.bytes()).then_some(Buffer {
            place,
            bytes,
            array: (!is_plain).then_some((array, offset)),
        })
    }

    pub fn array(&self) -> Option<&Array> {
        self.array.map(|(array, _)| array)
    }

    /// The buffer for the datatype kernel of its own GPU, if that can address it.
    pub fn side(&self) -> Option<Side> {
        let Some((array, offset)) = self.array else {
            let own = self.device().filter(|own| own.allocation.contains(own.address, self.bytes))?;
            return Some(Side::contiguous(own.address));
        };
        array.kernel().map(|(_, side)| side.skip(offset))
    }

    pub fn place(&self) -> &Place {
        &self.place
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn device(&self) -> Option<&DeviceAddress> {
        match &self.place {
            Place::Device(device) => Some(device),
            _ => None,
        }
    }

    /// Reads from `offset` into the front of `data`, and returns how much. A packer may stop short of the room.
    pub fn read(&self, offset: usize, data: &mut [u8]) -> Result<usize> {
        let bytes = data.len().min(self.bytes - offset);
        if let Some((array, start)) = self.array {
            return array.read(start + offset, &mut data[..bytes]).map(|()| bytes);
        }
        match self.place {
            Place::Device(DeviceAddress { gpu, allocation, address }) => {
                gpu.read(&allocation, address + offset, &mut data[..bytes])?
            }
            // SAFETY: within the buffer.
            Place::Host(address) => unsafe { data.as_mut_ptr().copy_from((address + offset) as *const u8, bytes) },
            // SAFETY: `data` has the room.
            Place::Packer(packer) => return unsafe { packer.advance(data.as_mut_ptr(), bytes) },
        }
        Ok(bytes)
    }

    /// Writes at `offset`, and drops what does not fit.
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let data = &data[..data.len().min(self.bytes.saturating_sub(offset))];
        if let Some((array, start)) = self.array.filter(|_| !data.is_empty()) {
            return array.write(start + offset, data);
        }
        match self.place {
            _ if data.is_empty() => {}
            Place::Device(DeviceAddress { gpu, allocation, address }) => {
                gpu.write(&allocation, address + offset, data)?
            }
            // SAFETY: within the buffer.
            Place::Host(address) => unsafe { data.as_ptr().copy_to((address + offset) as *mut u8, data.len()) },
            // SAFETY: unpacking only reads `data`.
            Place::Packer(packer) => _ = unsafe { packer.advance(data.as_ptr().cast_mut(), data.len()) }?,
        }
        Ok(())
    }
}

impl Packer {
    /// # Safety
    /// `data` is valid for `bytes`.
    unsafe fn advance(&self, data: *mut u8, bytes: usize) -> Result<usize> {
        // SAFETY: the caller's promise, and that of whoever made the buffer.
        unsafe { (self.step)(self.state, data, bytes) }
            .ok_or_else(|| Error::Unavailable("its datatype could not be converted".into()))
    }
}
