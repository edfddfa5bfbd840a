//! Typed buffers.

use super::{ERR_COUNT, ERR_TYPE, Operator, Outcome, checked, mpi};
use crate::ompi::abi::Object;
use crate::ompi::coll::Retained;
use crate::ompi::datatype::Type;
use crate::ompi::{Release, object};
use bytemuck::Pod;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

/// For a call that takes an `int` in 5.0.
pub(super) fn fitting(count: usize) -> Outcome<usize> {
    Some(count).filter(|count| *count <= Release::current().pick(c_int::MAX as usize, usize::MAX)).ok_or(ERR_COUNT)
}

impl Type {
    /// The one predefined type that this is made of, or a byte if there are several.
    pub fn element(self) -> Type {
        // SAFETY: the type is live.
        Some(unsafe { (mpi().single_element)(self.0) }).filter(|element| *element != 0).map_or_else(Type::byte, Type)
    }

    /// # Safety
    /// The type is new, and the caller gives up its reference.
    unsafe fn adopt(self) -> (Type, Retained) {
        let retained = self.retain();
        // SAFETY: the caller's promise.
        unsafe { object::release(self.0 as *mut Object) };
        (self, retained)
    }

    pub fn repeated(self, count: usize) -> Outcome<(Type, Retained)> {
        let mut repeated = 0;
        // SAFETY: the type is live.
        unsafe {
            checked((mpi().type_contiguous)(fitting(count)?, self.0, &mut repeated))?;
            checked((mpi().type_commit)(&mut repeated)).and(Ok(Type(repeated).adopt()))
        }
    }

    /// Bytes from which another process can build the type. They live as long as it does.
    pub fn description(self) -> Outcome<Data> {
        let mut address = 0;
        // SAFETY: the type is live, and owns what this returns.
        unsafe {
            checked((mpi().describe_type)(self.0, &mut address))?;
            Ok(Data::new(address, (mpi().description_length)(self.0), Type::byte()))
        }
    }

    /// # Safety
    /// These are the bytes of a `Type::description`.
    pub unsafe fn from_description(description: &Data) -> Outcome<(Type, Retained)> {
        // SAFETY: the caller's promise. The process is only looked at for its byte order, which is taken to be ours.
        let built = unsafe { (mpi().build_type)(&mut { description.address }, *mpi().own_process) };
        let built = Some(Type(built)).filter(|built| built.0 != 0).ok_or(ERR_TYPE).inspect_err(|_| {
            crate::warn!("the target of a one-sided operation cannot build its datatype. Use a simpler one.")
        })?;
        // SAFETY: a derived type is new. A predefined one comes without a reference.
        Ok(if built.element() == built { (built, built.retain()) } else { unsafe { built.adopt() } })
    }
}

/// The address, count and datatype of an MPI call.
#[derive(Clone, Copy)]
pub struct Data {
    address: usize,
    count: usize,
    datatype: Type,
}

impl Data {
    /// # Safety
    /// For as long as the data, or what is derived from it, is read or written, its memory and its type are valid.
    #[inline]
    pub unsafe fn new(address: usize, count: usize, datatype: Type) -> Data {
        Data { address, count, datatype }
    }

    /// # Safety
    /// As for `new`.
    pub unsafe fn of_slice(values: &mut [impl Pod]) -> Data {
        Data { address: values.as_mut_ptr() as usize, count: size_of_val(values), datatype: Type::byte() }
    }

    /// # Safety
    /// As for `new`.
    pub unsafe fn of_value(value: &mut impl Pod) -> Data {
        // SAFETY: the caller's promise, and any bytes are a value.
        unsafe { Data::of_slice(bytemuck::bytes_of_mut(value)) }
    }

    /// Discards a message of any length, by truncation. Its type has gaps, since ob1's single copy would overrun a
    /// contiguous buffer.
    pub fn sink() -> Data {
        static UNREAD: [AtomicU64; 4] = [const { AtomicU64::new(0) }; 4];
        let datatype = mpi().handle("ompi_mpi_double_int").map_or_else(Type::byte, Type);
        Data { address: UNREAD.as_ptr() as usize, count: 2, datatype }
    }

    /// The same shape at another address.
    ///
    /// # Safety
    /// As for `new`.
    #[inline]
    pub unsafe fn at(self, address: usize) -> Data {
        Data { address, ..self }
    }

    #[inline]
    pub fn emptied(self) -> Data {
        Data { count: 0, ..self }
    }

    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.count
    }

    #[inline]
    pub fn datatype(&self) -> Type {
        self.datatype
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        if self.count == 0 { 0 } else { self.count.saturating_mul(self.datatype.size()) }
    }

    /// A byte of the first element, unless there is no data.
    #[inline]
    pub fn first_byte(&self) -> Option<usize> {
        (self.bytes() > 0).then(|| self.address.wrapping_add_signed(self.datatype.head().front.true_lower_bound))
    }

    #[inline]
    pub fn contiguous_start(&self) -> Option<usize> {
        self.first_byte().filter(|_| self.datatype.head().front.is_contiguous(self.count))
    }

    /// From the lowest byte to the highest, relative to the address. It is wide, so that nonsense cannot wrap around.
    #[inline]
    pub fn span(&self) -> Range<i128> {
        let Range { start, end } = self.datatype.true_bounds();
        let to_last = (self.count as i128 - 1) * self.datatype.extent() as i128;
        start as i128 + to_last.min(0)..end as i128 + to_last.max(0)
    }

    /// Some of the bytes of contiguous data, as whole elements. `None` also where a derived type has taken the padding
    /// out of them, as from MPI_DOUBLE_INT.
    pub fn piece(&self, bytes: Range<usize>) -> Option<Data> {
        let datatype = Some(self.datatype.element()).filter(|element| element.extent() as usize == element.size())?;
        let count = bytes.end.min(self.bytes()).checked_sub(bytes.start)? / datatype.size();
        Some(Data { address: self.contiguous_start()? + bytes.start, count, datatype })
    }

    /// Copies between any types and kinds of memory, as a message would, one block at a time.
    pub fn copy_to(&self, to: &Data) -> Outcome {
        fitting(self.count.max(to.count))?;
        let copy = mpi().copy_typed;
        // SAFETY: both are valid.
        checked(unsafe { copy(self.address, self.count, self.datatype.0, to.address, to.count, to.datatype.0) })
    }

    /// Applies an operator to host data of one predefined type.
    pub fn reduce_into(&self, to: &Data, operator: Operator) -> Outcome {
        let count = fitting(self.count.min(to.count))?;
        let (from, to, datatype) = (self.address, to.address, self.datatype.0);
        // MPI_Reduce_local goes through MPI_COMM_SELF, which only MPI_Init makes. With no elements it just checks.
        static BENEATH: OnceLock<Option<usize>> = OnceLock::new();
        let beneath = *BENEATH.get_or_init(|| mpi().symbol("mca_coll_base_reduce_local").map(|entry| entry as usize));
        // SAFETY: both are valid.
        checked(unsafe { (mpi().reduce_local)(from, to, beneath.map_or(count, |_| 0), datatype, operator.0) })?;
        type Entry = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> c_int;
        beneath.map_or(Ok(()), |entry| {
            // SAFETY: that is the entry's type, and it ignores its last argument, the module.
            checked(unsafe { std::mem::transmute::<usize, Entry>(entry)(from, to, count, datatype, operator.0, 0) })
        })
    }
}
