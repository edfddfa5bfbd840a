//! The functions that pack: with kernels where Open MPI would copy block by block, or use the CPU.
//!
//! Each is unsafe as the MPI function that it serves is. A call that must fail is passed on, for Open MPI's own error.

use super::copies::{download, follow_default_stream, report_failure};
use super::next::Abi;
use super::next::{COUNT, Call, DATATYPE, call_by_name};
use crate::datatype::Elements;
use crate::mca::keys;
use crate::mca::ordered::can_buffer;
use crate::mca::{component, stand_in::StandIn};
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::abi::SUCCESS;
use crate::ompi::coll::{Outcome, PROC_NULL, comm::Group};
use crate::ompi::coll::{checked, mpi};
use crate::ompi::pieces::SEND_BUFFERED;
use crate::ordered;
use crate::ordered::OrderedStream;
use std::ffi::c_int;

/// The communicator of MPI_Pack, the format of MPI_Pack_external and those of MPI_Sendrecv_replace, as arguments.
const COMM: usize = 6;
const FORMAT: usize = 0;
const REPLACED: usize = 0;
const TARGET: usize = 3;
const TAG: usize = 4;
const SOURCE: usize = 5;
const REPLACING_COMM: usize = 7;
/// Counted from the packed buffer, whose size lies between.
const POSITION: usize = 2;

/// Where a function has its arguments.
pub struct Places {
    pub data: usize,
    pub packed: usize,
}

impl Places {
    /// The source comes first.
    fn is_packing(&self) -> bool {
        self.data < self.packed
    }
}

/// The next `bytes` of the packed buffer, and the position after them, if they fit and either buffer is on a device.
///
/// # Safety
/// The position is null, or points to an integer of that width.
unsafe fn next_bytes(
    call: &Call,
    places: &Places,
    data: &Elements,
    bytes: usize,
    is_wide: bool,
) -> Option<(Elements, usize)> {
    let [packed, size, position] = *call.arguments[places.packed..].first_chunk()?;
    (packed != 0 && position != 0).then_some(())?;
    // SAFETY: the caller's promise.
    let position = unsafe { if is_wide { *(position as *const isize) } else { *(position as *const c_int) as isize } };
    let start = usize::try_from(position).ok()?;
    let (next, end) = (Elements::of_bytes(packed.wrapping_add(start), bytes), start + bytes);
    (end <= usize::try_from(size as isize).ok()? && (data.allocation().is_some() || next.allocation().is_some()))
        .then_some((next, end))
}

pub fn raise(comm: usize, code: c_int) -> c_int {
    // SAFETY: Open MPI has accepted the communicator.
    unsafe { call_by_name("PMPI_Comm_call_errhandler", comm, code as usize) };
    code
}

/// # Safety
/// The call is one of MPI_Pack or MPI_Unpack, with these places.
pub unsafe fn native(call: Call, places: Places) -> Option<c_int> {
    let (position, comm) = (call.arguments[places.packed + POSITION], call.arguments[COMM]);
    // SAFETY: the caller's promise. Open MPI checks the other arguments in a call that moves nothing.
    unsafe {
        let data = call.elements(places.data)?;
        let (packed, end) = next_bytes(&call, &places, &data, data.bytes(), call.has_large_counts)?;
        if let Err(code) = checked(call.with(places.data + COUNT, 0).forward()) {
            return Some(code);
        }
        let (to, from) = if places.is_packing() { (packed, data) } else { (data, packed) };
        let copied = follow_default_stream(&[to, from]).and_then(|()| to.copy_from(&from).map_err(report_failure));
        match copied {
            Ok(()) if call.has_large_counts => *(position as *mut usize) = end,
            Ok(()) => *(position as *mut c_int) = end as c_int,
            Err(code) => return Some(raise(comm, code)),
        }
        Some(SUCCESS)
    }
}

/// Open MPI converts, between host copies.
///
/// # Safety
/// The call is one of MPI_Pack_external or MPI_Unpack_external, with these places.
pub unsafe fn external(call: Call, places: Places) -> Option<c_int> {
    // SAFETY: the caller's promise. A copy stands for its buffer, until the call has returned.
    unsafe {
        let (data, mut bytes) = (call.elements(places.data)?, 0);
        checked((mpi().external_size)(call.arguments[FORMAT], data.count, data.datatype.address(), &mut bytes)).ok()?;
        let (packed, _) = next_bytes(&call, &places, &data, bytes, true)?;
        let convert = || {
            let (data_copy, packed_copy) = (download(&data)?, download(&packed)?);
            let call = call.with(places.data, data_copy.address_for(data.address));
            let status = call.with(places.packed, packed_copy.address_for(call.arguments[places.packed])).forward();
            let uploaded = if places.is_packing() { packed_copy.upload(&packed) } else { data_copy.upload(&data) };
            uploaded.map(|()| status).map_err(report_failure)
        };
        Some(convert().unwrap_or_else(|code| raise(mpi().handle("ompi_mpi_comm_self").unwrap_or(0), code)))
    }
}

/// Open MPI would pack the buffer before any of ferry's sends sees it. So this makes the send, as a buffered one, and
/// returns true, or else waits for the stream.
///
/// # Safety
/// The call is one of MPI_Sendrecv_replace, on a live communicator.
unsafe fn send_ahead(call: &Call, stream: &OrderedStream) -> Outcome<bool> {
    let ([target, tag, source], comm) =
        ([TARGET, TAG, SOURCE].map(|at| call.arguments[at] as c_int), call.arguments[REPLACING_COMM]);
    let is_native = call.abi == Abi::Native;
    // SAFETY: the caller's promise, and the target and the tag are checked first.
    unsafe {
        let Some(data) = call.elements(REPLACED).filter(|_| !(is_native && [target, source].contains(&PROC_NULL)))
        else {
            return Ok(false);
        };
        let is_valid = is_native && tag >= 0 && (target as usize) < Group::of(comm).remote_size;
        if is_valid && can_buffer(stream, &data, comm, target) {
            let Elements { address, count, datatype } = data;
            return checked(((*mpi().pml).send)(address, count, datatype, target, tag, SEND_BUFFERED, comm))
                .map(|()| true);
        }
    }
    stream.wait().inspect_err(ordered::report).map(|()| false).map_err(|_| MPI_ERR_OTHER)
}

/// MPI_Sendrecv_replace and its non-blocking form, whose receive keeps the stand-in alive.
pub unsafe fn replace(call: Call) -> Option<c_int> {
    // SAFETY: both start with their buffer.
    unsafe {
        if let Some(stream) = keys::of(call.arguments[REPLACING_COMM]).and_then(|keys| keys.stream) {
            match send_ahead(&call, &stream) {
                Ok(true) => return Some(call.with(TARGET, PROC_NULL as usize).forward()),
                Ok(false) => {}
                Err(code) => return Some(raise(call.arguments[REPLACING_COMM], code)),
            }
        }
        let data = call.elements(REPLACED).filter(|data| !data.is_contiguous() && component::is_ob1())?;
        let stand_in = StandIn::new(data.address, data.count, data.datatype)?;
        let (address, datatype) = stand_in.buffer();
        Some(call.with(REPLACED, address).with(REPLACED + DATATYPE, datatype.address()).forward())
    }
}
