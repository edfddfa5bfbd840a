//! One end of a copy: a sequence of bytes, in any memory and any layout.

use super::Engine;
use super::layout::{Array, Layout, Side};
use super::{Completion, Reach};
use crate::device::{self, Allocation, Error, Result};

/// An address in device memory, as this process sees it.
#[derive(Clone, Copy)]
pub struct DeviceAddress {
    pub engine: &'static Engine,
    pub allocation: Allocation,
    pub address: usize,
}

impl DeviceAddress {
    /// `None` for host memory.
    #[inline]
    pub fn locate(address: usize) -> Option<Result<DeviceAddress>> {
        let allocation = device::locate(address)?;
        Some(Engine::of(&allocation).map(|engine| DeviceAddress { engine, allocation, address }))
    }

    /// In a mapping. Its range counts as empty, so only the runtime's copies use it.
    pub fn mapped(engine: &'static Engine, address: usize) -> DeviceAddress {
        let allocation = Allocation {
            base: address,
            size: 0,
            id: 0,
            device: engine.device,
            is_managed: false,
            lives_on_host: false,
        };
        DeviceAddress { engine, allocation, address }
    }

    /// A kernel that strays from an allocation takes the application's context down; the runtime's copy only fails.
    #[inline]
    pub fn holds(&self, bytes: usize) -> bool {
        self.allocation.contains(self.address, bytes) || self.runs_on_for(bytes)
    }

    /// VMM memory has an allocation for each chunk. OpenCL must be told each that a kernel touches.
    #[inline(never)]
    fn runs_on_for(&self, bytes: usize) -> bool {
        let next =
            |chunk: &Allocation| device::locate(chunk.base + chunk.size).filter(|next| next.device == chunk.device);
        let mut chunks = std::iter::successors(Some(self.allocation), next).take_while(|chunk| chunk.size > 0);
        self.engine.pins_in_place()
            && chunks.any(|chunk| (chunk.base + chunk.size).saturating_sub(self.address) >= bytes)
    }

    /// Whether the copy kernel may use so many bytes here.
    #[inline]
    pub fn suits_kernels(&self, bytes: usize) -> bool {
        self.holds(bytes) && !self.allocation.lives_on_host
    }
}

/// Data that only its owner can lay out. It is visited once, from the first byte to the last.
#[derive(Clone, Copy)]
pub struct Convertor {
    pub state: usize,
    /// Packs into, or unpacks from, the bytes at a pointer, and returns how many it did.
    pub step: unsafe fn(state: usize, data: *mut u8, bytes: usize) -> Option<usize>,
}

/// An offset counts packed bytes.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    Host(usize),
    /// A layout at a base address, all in host memory, and an offset.
    HostArray(&'a Layout, usize, usize),
    Device(DeviceAddress),
    /// With an offset, and the lowest byte of the array.
    Array(&'a Array, usize, DeviceAddress),
    /// A peer's array, which only this engine's datatype kernel can address.
    MappedArray(&'static Engine, &'a Side),
    Convertor(Convertor),
}

#[derive(Clone, Copy)]
pub struct Buffer<'a> {
    place: Place<'a>,
    bytes: usize,
}

impl<'a> Buffer<'a> {
    /// # Safety
    /// The place holds `bytes` bytes, and nothing else uses them, while the buffer or a copy with it is in use.
    #[inline]
    pub unsafe fn new(place: Place<'a>, bytes: usize) -> Self {
        Buffer { place, bytes }
    }

    /// Plain bytes, wherever they are.
    ///
    /// # Safety
    /// As for `new`.
    #[inline]
    pub unsafe fn at(address: usize, bytes: usize) -> Result<Self> {
        let place = DeviceAddress::locate(address).transpose()?.map_or(Place::Host(address), Place::Device);
        Ok(Buffer { place, bytes })
    }

    /// The packed bytes of an array from `offset` on.
    ///
    /// # Safety
    /// As for `new`, as far as the array has that many.
    pub unsafe fn of_array(array: &'a Array, offset: usize, bytes: usize) -> Result<Self> {
        if offset + bytes > array.bytes() {
            return Err(Error::Unavailable("the copy runs past the last element of its datatype".into()));
        }
        let (address, span_bytes) = array.span();
        // A persistent request may find a new allocation at its address.
        let found = DeviceAddress::locate(address).and_then(Result::ok).filter(|found| found.engine == array.engine);
        let lowest = found.unwrap_or(DeviceAddress { engine: array.engine, allocation: array.allocation, address });
        let is_plain = array.layout.is_contiguous(array.count) && lowest.holds(span_bytes);
        let plain = Place::Device(DeviceAddress { address: address + offset, ..lowest });
        Ok(Buffer { place: if is_plain { plain } else { Place::Array(array, offset, lowest) }, bytes })
    }

    /// The buffer without its first bytes. A convertor cannot skip, and has none left.
    pub fn skip(self, skipped: usize) -> Self {
        let place = match self.place {
            Place::Host(address) => Place::Host(address + skipped),
            Place::HostArray(layout, base, offset) => Place::HostArray(layout, base, offset + skipped),
            Place::Device(at) => Place::Device(DeviceAddress { address: at.address + skipped, ..at }),
            Place::Array(array, offset, lowest) => Place::Array(array, offset + skipped, lowest),
            Place::MappedArray(..) | Place::Convertor(_) => return Buffer { bytes: 0, ..self },
        };
        Buffer { place, bytes: self.bytes.saturating_sub(skipped) }
    }

    #[inline]
    pub fn place(&self) -> &Place<'a> {
        &self.place
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The lowest byte of a buffer in this process's device memory.
    #[inline]
    pub fn device(&self) -> Option<&DeviceAddress> {
        match &self.place {
            Place::Device(at) | Place::Array(.., at) => Some(at),
            _ => None,
        }
    }

    #[inline]
    pub fn engine(&self) -> Option<&'static Engine> {
        if let Place::MappedArray(engine, _) = self.place { Some(engine) } else { self.device().map(|at| at.engine) }
    }

    pub fn is_managed(&self) -> bool {
        self.device().is_some_and(|at| at.allocation.is_managed)
    }

    /// The buffer for the datatype kernel of its engine, if that can address it.
    pub fn side(&self) -> Option<Side> {
        match self.place {
            Place::Device(at) => at.suits_kernels(self.bytes).then(|| Side::contiguous(at.address)),
            Place::Array(array, offset, _) => Some(array.side()?.skip(offset)),
            Place::MappedArray(_, side) => Some(*side),
            _ => None,
        }
    }

    /// As `side`, for a buffer that is not plain bytes.
    pub fn packed_side(&self) -> Option<(&'static Engine, Side)> {
        (!matches!(self.place, Place::Device(_))).then(|| self.engine().zip(self.side()))?
    }

    /// Queues a copy between the bytes from `offset` on and plain device memory that this engine's kernels can address.
    ///
    /// # Safety
    /// Both stay valid for `bytes` until the completion.
    pub unsafe fn queue_exchange(
        &self,
        is_read: bool,
        offset: usize,
        other: usize,
        bytes: usize,
        reach: Reach,
    ) -> Result<Completion> {
        let (engine, side) =
            self.engine().zip(self.side()).ok_or(Error::Unsupported("reach the buffer with a kernel"))?;
        let (own, other) = (side.skip(offset), Side::contiguous(other));
        let (to, from) = if is_read { (other, own) } else { (own, other) };
        // SAFETY: the caller's promise.
        unsafe {
            match to.start().zip(from.start()) {
                Some((to, from)) => engine.queue_copy(to, from, bytes, reach),
                None => engine.queue_pack(to, from, bytes),
            }
        }
    }

    /// Copies between the bytes from `offset` on and host memory, with no kernel, as far as the buffer goes. Returns how
    /// many it did, which for a convertor may be fewer.
    ///
    /// # Safety
    /// The host memory is valid for `bytes`.
    pub(super) unsafe fn exchange(&self, is_read: bool, offset: usize, host: usize, bytes: usize) -> Result<usize> {
        let bytes = bytes.min(self.bytes.saturating_sub(offset));
        // SAFETY: the promises of the caller, and of whoever made the buffer.
        unsafe {
            match self.place {
                _ if bytes == 0 => {}
                Place::Host(address) => exchange_block(is_read, None, address + offset, host, bytes)?,
                Place::Device(at) => {
                    exchange_block(is_read, Some((at.engine, &at.allocation)), at.address + offset, host, bytes)?
                }
                Place::HostArray(layout, base, start) => {
                    layout.blocks(start + offset..start + offset + bytes).try_fold(host, |host, (at, bytes)| {
                        exchange_block(is_read, None, base.wrapping_add_signed(at), host, bytes).map(|()| host + bytes)
                    })?;
                }
                Place::Array(array, start, _) => array.exchange(is_read, start + offset, host, bytes)?,
                Place::MappedArray(..) => return Err(Error::Unavailable("a peer's datatype needs the kernel".into())),
                Place::Convertor(Convertor { state, step }) => {
                    let failed = || Error::Unavailable("its datatype could not be converted".into());
                    return step(state, host as *mut u8, bytes).ok_or_else(failed);
                }
            }
        }
        Ok(bytes)
    }
}

/// Reads a block of a buffer into host memory, or writes it from there.
///
/// # Safety
/// Both are valid for `bytes`, and the block is in host memory unless it has an allocation.
pub(super) unsafe fn exchange_block(
    is_read: bool,
    device: Option<(&'static Engine, &Allocation)>,
    block: usize,
    host: usize,
    bytes: usize,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match (device.filter(|(_, allocation)| !allocation.lives_on_host), is_read) {
            (Some((engine, allocation)), true) => {
                return engine.read(allocation, block, std::slice::from_raw_parts_mut(host as _, bytes));
            }
            (Some((engine, allocation)), false) => {
                return engine.write(allocation, block, std::slice::from_raw_parts(host as _, bytes));
            }
            (None, _) if block == host => {}
            (None, true) => (host as *mut u8).copy_from(block as _, bytes),
            (None, false) => (block as *mut u8).copy_from(host as _, bytes),
        }
    }
    Ok(())
}
