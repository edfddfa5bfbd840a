//! Stand-ins: what Open MPI gets in place of a device buffer that is not plain bytes.
//!
//! A stand-in is a contiguous datatype of the same size, at an address that no process can have. `check_addr` calls that
//! device memory, so Open MPI leaves every access to ferry, which reads the address as an array and a packed offset.
//! No memory stands behind it.
//!
//! On an ordered communicator plain bytes have such an address too. It names the stream, which every access follows.

use crate::datatype::{self, Elements};
use crate::device;
use crate::engine::{Buffer, layout::Array};
use crate::ompi;
use crate::ompi::datatype::Type;
use crate::ompi::{interposed, object::Subclass};
use crate::ordered::{self, OrderedStream};
use crate::p2p::StreamOrder;
use crate::shm::ORDERED_STREAMS;
use parking_lot::Mutex;
use slab::Slab;
use std::sync::Arc;

/// The address of a plain buffer on an ordered communicator is these bits, an `OrderTag` and the real address.
const ORDERED: usize = TAG | TAG >> 1;
const ADDRESS_BITS: u32 = 52;
/// An address is this bit, a slot, and an offset.
const TAG: usize = 1 << 62;
const OFFSET_BITS: u32 = 42;
const SLOTS: usize = TAG >> 1 >> OFFSET_BITS;

static ARRAYS: Mutex<Slab<(Arc<Array>, Option<OrderTag>)>> = Mutex::new(Slab::new());
static TYPES: Subclass<Slot> = Subclass::new(interposed::STAND_IN_CLASS);

/// The index of a stream, and above it a bit for a buffered send.
#[derive(Clone, Copy)]
pub struct OrderTag(usize);

impl OrderTag {
    pub fn new(stream: &OrderedStream, is_buffered: bool) -> OrderTag {
        OrderTag(stream.index + usize::from(is_buffered) * ORDERED_STREAMS)
    }

    /// The address that Open MPI gets for plain bytes.
    pub fn on(self, address: usize) -> Option<usize> {
        (address >> ADDRESS_BITS == 0).then_some(ORDERED | self.0 << ADDRESS_BITS | address)
    }
}

/// It lives in the stand-in's datatype, and so until the last request has let go of that.
struct Slot(usize);

impl Drop for Slot {
    fn drop(&mut self) {
        ARRAYS.lock().remove(self.0);
    }
}

pub struct StandIn {
    address: usize,
    datatype: Type,
}

impl StandIn {
    /// `None` leaves the buffer to Open MPI: it is on the host, empty, or past a limit.
    ///
    /// # Safety
    /// The arguments are a valid buffer of an MPI call, and stay so while Open MPI uses the stand-in.
    pub unsafe fn new(buffer: usize, count: usize, datatype: Type) -> Option<StandIn> {
        let ompi = ompi::get()?;
        let size = datatype.size();
        count.checked_mul(size).filter(|bytes| (1..1 << OFFSET_BITS).contains(bytes))?;
        // SAFETY: the caller's promise.
        let array = unsafe {
            let allocation = Elements { address: buffer, count, datatype }.allocation()?;
            Array::new(datatype::layout_of(datatype)?, buffer, count, allocation).ok()?
        };
        let slot = Some(Slot(ARRAYS.lock().insert((Arc::new(array), None)))).filter(|slot| slot.0 < SLOTS)?;
        let address = TAG | slot.0 << OFFSET_BITS;
        // SAFETY: the parent is always the datatype class, and the new type is this function's alone.
        unsafe {
            let stand_in =
                StandIn { address, datatype: Type::new(TYPES.create(ompi, ompi.datatype_class, slot)? as usize) };
            stand_in.datatype.define_as_bytes(ompi, size).then_some(stand_in)
        }
    }

    pub fn order(&self, tag: OrderTag) {
        ARRAYS.lock()[(self.address - TAG) >> OFFSET_BITS].1 = Some(tag);
    }

    /// The address and datatype to pass on. The count stays as it was.
    pub fn buffer(&self) -> (usize, Type) {
        (self.address, self.datatype)
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        // SAFETY: this is the reference that `new` made.
        unsafe { self.datatype.release() };
    }
}

#[inline]
pub fn is_stand_in(address: usize) -> bool {
    address / TAG == 1
}

/// The address of the bytes themselves, unless they are an array's.
#[inline]
pub fn real_address(address: usize) -> usize {
    if address & ORDERED == ORDERED { address % (1 << ADDRESS_BITS) } else { address }
}

/// How the buffer at an address is ordered, if it is.
#[inline]
pub fn ordering_at(address: usize) -> Option<StreamOrder> {
    let OrderTag(tag) = match is_stand_in(address).then_some(address & ORDERED)? {
        ORDERED => OrderTag((address - ORDERED) >> ADDRESS_BITS),
        _ => ARRAYS.lock().get((address - TAG) >> OFFSET_BITS)?.1?,
    };
    Some(StreamOrder { stream: OrderedStream::at(tag % ORDERED_STREAMS)?, is_buffered: tag >= ORDERED_STREAMS })
}

/// The array that an address of a stand-in is part of, and the offset into its packed bytes.
///
/// # Safety
/// The stand-in outlives the reference.
#[inline]
pub unsafe fn resolve<'a>(address: usize) -> Option<(&'a Array, usize)> {
    let slot = (is_stand_in(address) && address & ORDERED != ORDERED).then(|| (address - TAG) >> OFFSET_BITS)?;
    let array = Arc::as_ptr(&ARRAYS.lock().get(slot)?.0);
    // SAFETY: the caller's promise.
    Some((unsafe { &*array }, address % (1 << OFFSET_BITS)))
}

/// Returns when the stream that an address names, if any, has done all that it was given.
#[inline]
pub fn await_stream(address: usize) -> device::Result<()> {
    ordering_at(address).map_or(Ok(()), |ordering| ordering.stream.wait().inspect_err(ordered::report))
}

/// The bytes at an address, which may be a stand-in's, for a use that is not ordered on their stream.
///
/// # Safety
/// It is valid for `bytes` while the buffer is used.
#[inline]
pub unsafe fn buffer_at<'a>(address: usize, bytes: usize) -> device::Result<Buffer<'a>> {
    await_stream(address)?;
    // SAFETY: the caller's promise.
    unsafe { buffer_without_wait(address, bytes) }
}

/// The same, where the caller follows the stream.
///
/// # Safety
/// As for `buffer_at`.
#[inline]
pub unsafe fn buffer_without_wait<'a>(address: usize, bytes: usize) -> device::Result<Buffer<'a>> {
    // SAFETY: the caller's promise.
    unsafe {
        resolve(address).map_or_else(
            || Buffer::at(real_address(address), bytes),
            |(array, offset)| Buffer::of_array(array, offset, bytes),
        )
    }
}
