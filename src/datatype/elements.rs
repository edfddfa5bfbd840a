//! A buffer as an MPI call names it, in any memory.

use super::layout_of;
use crate::device::{self, Allocation, Error, KnownHost, Result};
use crate::engine::layout::{Array, Layout};
use crate::engine::{self, Buffer, Engine, Place};
use crate::ompi::coll::mpi;
use crate::ompi::datatype::Type;
use crate::ompi::osc::Data;
use crate::stats;
use std::ops::Range;
use std::sync::Arc;

/// The blocks of a type that spreads further may be unrelated variables, some on the host and some on a device.
const SCATTERED_BYTES: usize = 1 << 30;
/// A pointer query each, which a host message with such a type pays.
const MOST_SAMPLES: usize = 64;

/// Elements in one of the caller's buffers.
#[derive(Clone, Copy)]
pub struct Elements {
    pub address: usize,
    pub count: usize,
    pub datatype: Type,
}

impl Elements {
    #[inline]
    pub fn bytes(&self) -> usize {
        self.count * self.datatype.size()
    }

    /// A negative one wraps around.
    #[inline]
    pub fn extent(&self) -> usize {
        self.datatype.extent() as usize
    }

    #[inline]
    pub fn address_of(&self, index: usize) -> usize {
        self.address.wrapping_add(index.wrapping_mul(self.extent()))
    }

    /// The lowest address of the first element.
    #[inline]
    pub fn start(&self) -> usize {
        self.address.wrapping_add_signed(self.datatype.true_bounds().start)
    }

    /// Whether the packed bytes are those from `start` on.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.datatype.is_plain()
    }

    pub fn of_bytes(address: usize, count: usize) -> Elements {
        Elements { address, count, datatype: Type::byte() }
    }

    /// From the lowest byte to the one past the highest. There must be some.
    pub fn span(&self) -> Range<usize> {
        let (first, to_last) = (self.datatype.true_bounds(), (self.extent() as isize) * (self.count as isize - 1));
        self.address.wrapping_add_signed(first.start + to_last.min(0))
            ..self.address.wrapping_add_signed(first.end + to_last.max(0))
    }

    /// An allocation that holds some of the data. The buffer's own address may be far from any, as MPI_BOTTOM is.
    #[inline]
    pub fn allocation(&self) -> Option<Allocation> {
        (self.bytes() > 0).then_some(())?;
        device::locate(self.start()).or_else(|| self.allocation_far_away())
    }

    #[inline]
    fn allocation_far_away(&self) -> Option<Allocation> {
        let is_scattered = || self.datatype.true_bounds().len() > SCATTERED_BYTES;
        (!self.is_contiguous() && (self.address == 0 || is_scattered())).then_some(())?;
        let samples = self.datatype.sample_displacements(mpi());
        samples
            .take(MOST_SAMPLES)
            .find_map(|displacement| device::locate(self.address.wrapping_add_signed(displacement)))
    }

    pub fn engine(&self) -> Option<&'static Engine> {
        Engine::of(&self.allocation()?).ok()
    }

    /// `known` must be dropped within the call.
    #[inline(always)]
    pub fn is_on_host(&self, known: &mut KnownHost) -> bool {
        let is_host = device::classify(self.start()).is_none() && self.allocation_far_away().is_none();
        if is_host && self.is_contiguous() {
            // SAFETY: the buffer is the call's, and `known` does not outlive that.
            unsafe { known.add(self.start(), self.bytes()) };
        }
        is_host
    }

    /// `None` if the type is nested too deeply.
    ///
    /// # Safety
    /// The buffer holds its elements while the result is used.
    pub unsafe fn packed(&self) -> Option<Result<Packed>> {
        if self.is_contiguous() {
            return Some(Ok(Packed::Plain(self.address)));
        }
        // SAFETY: the caller's promise, and MPI takes only committed types.
        unsafe {
            let layout = layout_of(self.datatype)?;
            Some(match self.allocation() {
                Some(allocation) => Array::new(layout, self.address, self.count, allocation).map(Packed::Device),
                None => Ok(Packed::Host(layout, self.address)),
            })
        }
    }

    /// Copies between any two types and kinds of memory, as much as both hold, and returns when it has arrived.
    ///
    /// # Safety
    /// Both buffers hold their elements, and do not overlap.
    pub unsafe fn copy_from(&self, from: &Elements) -> Result<()> {
        let bytes = self.bytes().min(from.bytes());
        // SAFETY: the caller's promise.
        unsafe {
            if bytes == 0 {
                return Ok(());
            }
            if let Some((to, from)) = self.packed().zip(from.packed()) {
                return engine::copy(&to?.buffer(bytes)?, &from?.buffer(bytes)?)
                    .map(|staged| stats::STAGED_BYTES.add(staged));
            }
            Data::new(from.address, from.count, from.datatype)
                .copy_to(&Data::new(self.address, self.count, self.datatype))
                .map_err(|_| Error::Unavailable("its datatype could not be converted".into()))
        }
    }
}

/// Elements as a sequence of bytes.
#[expect(clippy::large_enum_variant, reason = "it lives on the stack of one call")]
pub enum Packed {
    Plain(usize),
    Device(Array),
    Host(Arc<Layout>, usize),
}

impl Packed {
    /// # Safety
    /// The elements have so many bytes, and are valid while the buffer is used.
    pub unsafe fn buffer(&self, bytes: usize) -> Result<Buffer<'_>> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Packed::Plain(address) => Buffer::at(*address, bytes),
                Packed::Device(array) => Buffer::of_array(array, 0, bytes),
                Packed::Host(layout, base) => Ok(Buffer::new(Place::HostArray(layout, *base, 0), bytes)),
            }
        }
    }
}
