//! Reads and writes of files. The I/O component, ompio or ROMIO, gets a host copy with the buffer's own datatype, and so
//! does just what it does for a host buffer.
//!
//! A read's copy starts with the buffer's data too, since not every read says how much of it the file has filled.

use super::copies::{download, report_failure};
use super::next::*;
use crate::collective::wait_for;
use crate::datatype::{Elements, HostCopy};
use crate::mca::coll::tasks::spawn;
use crate::ompi::abi::SUCCESS;
use crate::ompi::coll::{Outcome, OwnRequest, Retained, Status, StockRequest, checked, mpi};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::ffi::c_int;

/// Bounds the host memory of an access that can be cut up.
const PIECE_BYTES: usize = 32 << 20;

/// Places among the arguments. A function without an offset has its buffer there.
const FILE: usize = 0;
const OFFSET: usize = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Read,
    Write,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Timing {
    /// Blocking, and no other rank can tell it from several shorter ones.
    InPieces,
    Blocking,
    Nonblocking,
    Split,
}

#[derive(Clone, Copy)]
pub struct Access {
    pub timing: Timing,
    /// The place of the buffer among the arguments.
    pub data: usize,
}

struct Staged {
    copy: HostCopy,
    elements: Elements,
    direction: Direction,
    _datatype: Retained,
}

/// The split collective of each file that has one under way.
static BEGUN: Mutex<BTreeMap<usize, Staged>> = Mutex::new(BTreeMap::new());

impl Staged {
    /// Makes the call with a host copy. An error has been raised.
    ///
    /// # Safety
    /// The call is valid with these elements, which outlive the result.
    unsafe fn begin(call: Call, access: Access, elements: Elements, direction: Direction) -> Outcome<Staged> {
        let (data, count) = (access.data, access.data + COUNT);
        // SAFETY: the caller's promise.
        unsafe {
            let copy = download(&elements).or_else(|code| {
                // The other ranks of a collective wait for this one.
                checked(call.with(count, 0).forward())?;
                Err(raise(call.arguments[FILE], code))
            })?;
            checked(call.with(data, copy.address_for(elements.address)).with(count, elements.count).forward())?;
            Ok(Staged { copy, elements, direction, _datatype: Retained::new(elements.datatype.address()) })
        }
    }

    fn finish(self) -> Outcome {
        // SAFETY: promised to `begin`.
        let upload = || unsafe { self.copy.upload(&self.elements) }.map_err(report_failure);
        if self.direction == Direction::Read { upload() } else { Ok(()) }
    }
}

fn raise(file: usize, code: c_int) -> c_int {
    // SAFETY: Open MPI has accepted the file.
    unsafe { (mpi().raise_on_file)(file, code) };
    code
}

/// # Safety
/// The call is a valid one of that kind.
pub unsafe fn serve(call: Call, direction: Direction, access: Access) -> Option<c_int> {
    let (file, result) = (call.arguments[FILE], call.arguments[access.data + AFTER_BUFFER]);
    // SAFETY: the caller's promise. After a non-blocking call that succeeded, `result` points to its request.
    unsafe {
        let elements = call.elements(access.data).filter(|elements| elements.allocation().is_some())?;
        let can_cut = access.timing == Timing::InPieces && elements.bytes() > PIECE_BYTES && call.abi == Abi::Native;
        let outcome = match can_cut.then(|| mpi().native_etype_bytes(file)).flatten() {
            Some(etype_bytes) => in_pieces(call, access, elements, direction, etype_bytes),
            None => Staged::begin(call, access, elements, direction).and_then(|staged| match access.timing {
                Timing::InPieces | Timing::Blocking => staged.finish().map_err(|code| raise(file, code)),
                Timing::Split => {
                    BEGUN.lock().insert(file, staged);
                    Ok(())
                }
                Timing::Nonblocking => {
                    let stock = StockRequest::adopt(*(result as *const usize));
                    let own = OwnRequest::for_file(file, result as *mut usize).map_err(|code| raise(file, code))?;
                    spawn(async move {
                        let status = wait_for(|| stock.status()).await;
                        own.complete_as(&status, checked(status.error).and_then(|()| staged.finish()));
                    });
                    Ok(())
                }
            }),
        };
        Some(outcome.err().unwrap_or(SUCCESS))
    }
}

/// # Safety
/// As for `serve`, with the call's elements.
unsafe fn in_pieces(call: Call, access: Access, all: Elements, direction: Direction, etype_bytes: usize) -> Outcome {
    // A piece must be whole etypes.
    let step = (PIECE_BYTES / (all.bytes() / all.count)).max(1).next_multiple_of(etype_bytes);
    let (status_place, mut moved) = (access.data + AFTER_BUFFER, 0);
    for first in (0..all.count).step_by(step) {
        let piece = Elements { address: all.address_of(first), count: step.min(all.count - first), ..all };
        let mut status = Status::default();
        let mut next = call.with(status_place, &raw mut status as usize);
        next.arguments[OFFSET] += if access.data > OFFSET { moved / etype_bytes } else { 0 };
        // SAFETY: the piece is part of the caller's buffer.
        let staged = unsafe { Staged::begin(next, access, piece, direction) }?;
        staged.finish().map_err(|code| raise(call.arguments[FILE], code))?;
        moved += status.bytes;
        if status.bytes < piece.bytes() {
            break;
        }
    }
    // SAFETY: it is the caller's status, or MPI_STATUS_IGNORE.
    unsafe { (call.arguments[status_place] as *mut Status).as_mut() }
        .into_iter()
        .for_each(|status| status.bytes = moved);
    Ok(())
}

/// # Safety
/// The call is a valid one that ends a split collective.
pub unsafe fn end(call: Call) -> Option<c_int> {
    let file = call.arguments[FILE];
    let staged = BEGUN.lock().remove(&file)?;
    // SAFETY: the caller's promise, and the copy is what the first half was given.
    let ended = checked(unsafe { call.with(OFFSET, staged.copy.address_for(staged.elements.address)).forward() });
    Some(ended.and_then(|()| staged.finish().map_err(|code| raise(file, code))).err().unwrap_or(SUCCESS))
}
