//! The ten communication calls as one struct.

use super::{Data, mpi};
use std::ffi::c_int;

/// A live `MPI_Op`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Operator(pub(super) usize);

impl Operator {
    /// The numbers of MPI_REPLACE and MPI_NO_OP, the last of the predefined operators.
    pub const REPLACE: c_int = 13;
    pub const NO_OP: c_int = 14;

    /// Its Fortran handle, which for a predefined operator is the same in every process.
    pub fn number(self) -> c_int {
        // SAFETY: an `Operator` comes from MPI.
        unsafe { (mpi().op_c2f)(self.0) }
    }

    pub fn predefined(number: c_int) -> Option<Operator> {
        (1..=Operator::NO_OP).contains(&number).then(|| Operator((mpi().op_f2c)(number)))
    }

    pub fn handle(self) -> usize {
        self.0
    }
}

#[derive(Clone, Copy)]
pub enum Kind {
    Put,
    Get,
    Accumulate(Operator),
    GetAccumulate(Operator),
    FetchAndOp(Operator),
    CompareAndSwap,
}

/// Buffers that a call does not have, or ignores, are empty.
#[derive(Clone, Copy)]
pub struct Access {
    pub kind: Kind,
    /// What goes to the target.
    pub origin: Data,
    pub compare: Data,
    /// What comes from the target: also the buffer of a Get.
    pub result: Data,
    pub rank: c_int,
    /// Its address is the displacement.
    pub target: Data,
    /// Where the request goes, or null.
    pub(super) request: *mut usize,
}

impl Access {
    #[inline]
    pub fn new(kind: Kind, rank: c_int, target: Data) -> Access {
        let none = target.emptied();
        Access { kind, origin: none, compare: none, result: none, rank, target, request: std::ptr::null_mut() }
    }

    /// Put, Get and Accumulate, which have one buffer.
    #[inline]
    pub fn transfer(kind: Kind, buffer: Data, rank: c_int, target: Data) -> Access {
        let access = Access::new(kind, rank, target);
        if let Kind::Get = kind { Access { result: buffer, ..access } } else { Access { origin: buffer, ..access } }
    }

    /// MPI_NO_OP ignores the origin's arguments, which may be anything.
    pub fn fetch(kind: Kind, origin: Data, result: Data, rank: c_int, target: Data) -> Access {
        let access = Access { result, ..Access::new(kind, rank, target) };
        if access.operator().map(Operator::number) == Some(Operator::NO_OP) {
            access
        } else {
            Access { origin, ..access }
        }
    }

    /// # Safety
    /// `request` can be written for as long as the access is used.
    #[inline]
    pub unsafe fn with_request(self, request: *mut usize) -> Access {
        Access { request, ..self }
    }

    pub fn buffers(&self) -> [&Data; 3] {
        [&self.origin, &self.compare, &self.result]
    }

    pub fn operator(&self) -> Option<Operator> {
        match self.kind {
            Kind::Accumulate(operator) | Kind::GetAccumulate(operator) | Kind::FetchAndOp(operator) => Some(operator),
            Kind::Put | Kind::Get | Kind::CompareAndSwap => None,
        }
    }
}
