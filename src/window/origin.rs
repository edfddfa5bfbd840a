//! The operations that this rank has started on a window, until they complete.

use super::Window;
use super::copies::{Copies, Transfer};
use super::message::{HEADER_TAG, Header, Opcode, Payload, SLOTS};
use super::reduce::SCRATCH_BYTES;
use super::staging::{self, Staging, is_on_device};
use crate::node::{self, SharedAddress};
use crate::ompi::coll::Retained;
use crate::ompi::osc::{self, Access, Comm, Data, ERR_COUNT, Kind, Outcome, Requests, RmaRequest, checked};
use crate::warn;
use arrayvec::ArrayVec;
use parking_lot::MutexGuard;
use slab::Slab;
use std::ffi::c_int;
use std::mem::take;

/// An active message, or a stock operation on staged buffers. It is boxed, since MPI holds addresses in it.
#[derive(Default)]
struct Operation {
    sequence: u64,
    rank: c_int,
    requests: Requests,
    header: Option<Header>,
    reply: c_int,
    request: RmaRequest,
    /// The host copy of a result, and the device buffer that gets it.
    result: Option<(Staging, Data)>,
    operands: ArrayVec<Staging, 2>,
    /// Of the target data or of `result`. The application may free it as soon as the call returns.
    datatype: Option<Retained>,
}

impl Operation {
    /// The buffer for the stock component to read in place of the application's.
    fn stage(&mut self, data: &Data) -> Outcome<Data> {
        if !is_on_device(data) {
            return Ok(*data);
        }
        let staging = Staging::copy_of(data)?;
        // SAFETY: the operation keeps it until the stock component has read it.
        let staged = unsafe { staging.data() };
        self.operands.push(staging);
        Ok(staged)
    }

    /// Returns an error that no request reports.
    fn complete(&mut self) -> Outcome {
        let outcome = checked(self.requests.error.unwrap_or(self.reply));
        let upload = |()| self.result.as_ref().map_or(Ok(()), |(staging, to)| staging.copy_to(to));
        self.request.complete(outcome.and_then(upload))
    }
}

#[derive(Default)]
#[expect(clippy::vec_box, reason = "MPI holds addresses in an operation")]
pub struct Origin {
    copies: Copies,
    polled: Vec<Box<Operation>>,
    /// Stock operations without a request. Only a synchronisation completes them, so progress leaves them alone.
    unflushed: Vec<Box<Operation>>,
    /// How many calls of `poll` are completing operations outside the lock.
    completing: usize,
    /// Each active message has one, which gives it its tags.
    slots: Slab<()>,
    next_sequence: u64,
    /// For the next synchronisation to report.
    error: Option<c_int>,
}

impl Origin {
    /// Whether progress has nothing to do here. If it has, the window is active.
    pub fn is_idle(&self) -> bool {
        self.polled.is_empty() && self.copies.ended() == self.copies.added()
    }

    /// Returns whether anything has completed. The lock is released while results are uploaded.
    pub fn poll(origin: &mut MutexGuard<Origin>) -> bool {
        if origin.copies.take_batch() {
            MutexGuard::unlocked(origin, node::flush);
        }
        let Origin { copies, polled, slots, completing, error, .. } = &mut **origin;
        let has_copied = copies.poll(error);
        let ended: Vec<_> = polled.extract_if(.., |operation| operation.requests.test()).collect();
        if ended.is_empty() {
            return has_copied;
        }
        ended.iter().filter_map(|operation| operation.header).for_each(|header| slots.remove(header.slot as usize));
        *completing += 1;
        let complete_all = || ended.into_iter().fold(None, |error, mut operation| operation.complete().err().or(error));
        origin.error = MutexGuard::unlocked(origin, complete_all).or(origin.error);
        origin.completing -= 1;
        true
    }
}

/// Makes progress until the origin is ready. Other threads may use the window meanwhile.
#[inline]
fn wait_until(mut origin: MutexGuard<Origin>, is_ready: impl Fn(&Origin) -> bool) -> MutexGuard<Origin> {
    while !is_ready(&origin) {
        if !Origin::poll(&mut origin) {
            MutexGuard::unlocked(&mut origin, osc::progress);
        }
    }
    origin
}

impl Window {
    fn add(&'static self, mut operation: Box<Operation>, is_polled: bool) {
        let mut origin = self.origin.lock();
        operation.sequence = origin.next_sequence;
        origin.next_sequence += 1;
        if is_polled {
            self.activate();
        }
        if is_polled { &mut origin.polled } else { &mut origin.unflushed }.push(operation);
    }

    /// Completes what has been started so far on one rank or on all, around the stock call that does the same.
    pub(super) fn flush(&self, rank: Option<c_int>, stock_call: impl FnOnce() -> Outcome) -> Outcome {
        let origin = self.origin.lock();
        let (sequence, copies, ended) = (origin.next_sequence, origin.copies.added(), origin.copies.ended());
        drop(origin);
        if ended == copies {
            // A rank that polls its own window must serve the active messages that would change it.
            osc::progress();
        }
        let is_due = |it: &Operation| it.sequence < sequence && rank.is_none_or(|rank| rank == it.rank);
        let is_done = |origin: &Origin| {
            origin.copies.ended() >= copies && origin.completing == 0 && !origin.polled.iter().any(|it| is_due(it))
        };
        drop(wait_until(self.origin.lock(), is_done));
        stock_call()?;
        let mut origin = self.origin.lock();
        let Origin { polled, unflushed, .. } = &mut *origin;
        // They have no requests, so the next poll completes them. That comes before the lock is released.
        polled.extend(unflushed.extract_if(.., |it| is_due(it)));
        wait_until(origin, is_done).error.take().map_or(Ok(()), Err)
    }

    /// Starts a Put or Get as a copy to or from the target's mapped memory, if it can be one.
    #[inline]
    pub(super) fn copy(&'static self, access: &Access, shared: &SharedAddress, request: &mut RmaRequest) -> Option<()> {
        let transfer = Transfer::new(access, shared)?;
        drop(wait_until(self.origin.lock(), |origin| origin.copies.has_room()));
        let Some(copy) = transfer.start(request)? else { return Some(()) };
        let mut origin = self.origin.lock();
        // `progress` cannot find the origin idle before the copy is added, since that takes the lock.
        if origin.is_idle() {
            self.activate();
        }
        let is_due = origin.copies.add(copy);
        drop(origin);
        if is_due {
            node::flush();
        }
        Some(())
    }

    /// Gives the stock component an access to host memory, with host copies in place of device buffers.
    pub(super) fn stage(&'static self, mut access: Access, request: RmaRequest) -> Outcome {
        let (is_polled, mut handle) = (!request.is_empty(), 0);
        let mut operation = Box::new(Operation { rank: access.rank, request, ..Operation::default() });
        (access.origin, access.compare) = (operation.stage(&access.origin)?, operation.stage(&access.compare)?);
        if is_on_device(&access.result) {
            // The rest of a longer buffer keeps its contents.
            let to = access.result;
            let staging =
                if access.target.bytes() < to.bytes() { Staging::copy_of(&to) } else { Staging::for_data(&to) }?;
            // SAFETY: the operation keeps it until the stock component has written it.
            access.result = unsafe { staging.data() };
            (operation.result, operation.datatype) = (Some((staging, to)), Some(to.datatype().retain()));
        }
        if is_polled {
            // SAFETY: the stock component writes the handle of a new request.
            unsafe {
                self.stock.issue(&access.with_request(&raw mut handle))?;
                operation.requests.adopt(handle);
            }
        } else {
            self.stock.issue(&access)?;
        }
        self.add(operation, is_polled);
        Ok(())
    }

    /// Has the target carry out an access, whose target data has the target's own address.
    pub(super) fn send(&'static self, comm: Comm, access: &Access, mut request: RmaRequest) -> Outcome {
        let (bytes, mut piece) = (access.origin.bytes(), *access);
        let is_flat = access.origin.piece(0..0).and(access.target.piece(0..0)).is_some();
        if !(matches!(access.kind, Kind::Accumulate(_)) && is_flat && bytes > SCRATCH_BYTES) {
            return self.send_one(comm, access, request);
        }
        // The target applies the pieces in turn, so the last one stands for all.
        (0..bytes).step_by(SCRATCH_BYTES).try_for_each(|start| {
            let end = bytes.min(start + SCRATCH_BYTES);
            let pieces = access.origin.piece(start..end).zip(access.target.piece(start..end));
            (piece.origin, piece.target) = pieces.ok_or(ERR_COUNT)?;
            self.send_one(comm, &piece, if end == bytes { take(&mut request) } else { RmaRequest::default() })
        })
    }

    fn send_one(&'static self, comm: Comm, access: &Access, request: RmaRequest) -> Outcome {
        let Access { rank, target, result, origin: mut operand, .. } = *access;
        let mut operation = Box::new(Operation { rank, request, ..Operation::default() });
        let opcode = match access.kind {
            Kind::Put => Opcode::PUT,
            Kind::Get => Opcode::GET,
            Kind::Accumulate(op) | Kind::GetAccumulate(op) | Kind::FetchAndOp(op) => Opcode(op.number()),
            Kind::CompareAndSwap => {
                operation.operands.push(side_by_side(access)?);
                // SAFETY: the operation keeps it until it has been sent.
                operand = unsafe { operation.operands[0].data() };
                Opcode::COMPARE_AND_SWAP
            }
        };
        if access.operator().is_some() && target.bytes() / target.datatype().element().size() > c_int::MAX as usize {
            warn!(
                "an accumulate with a result or a derived type has more than 2^31 elements. Split it into several calls."
            );
            return Err(ERR_COUNT);
        }
        operation.datatype = Some(target.datatype().retain());
        let description = target.datatype().description()?;
        let slot = wait_until(self.origin.lock(), |origin| origin.slots.len() < SLOTS).slots.insert(());
        let header = operation.header.insert(Header {
            opcode,
            origin: comm.rank(),
            slot: slot as c_int,
            wants_result: (result.bytes() > 0).into(),
            address: target.address(),
            count: target.count(),
            description_bytes: description.bytes(),
            operand_bytes: operand.bytes(),
        });
        // SAFETY: both stay in the box until the requests have completed.
        let (header_data, reply) = unsafe { (Data::of_value(header), Data::of_value(&mut operation.reply)) };
        let requests = &mut operation.requests;
        requests.send(header_data, rank, HEADER_TAG, comm);
        requests.send(description, rank, header.tag(Payload::Description), comm);
        if opcode != Opcode::GET {
            requests.send(operand, rank, header.tag(Payload::Operand), comm);
        }
        if result.bytes() > 0 {
            requests.receive(result, rank, header.tag(Payload::Result), comm);
        }
        requests.receive(reply, rank, header.tag(Payload::Reply), comm);
        self.add(operation, true);
        Ok(())
    }
}

/// The two values of a compare-and-swap as one buffer.
fn side_by_side(access: &Access) -> Outcome<Staging> {
    let both = Staging::new(access.origin.datatype(), 2)?;
    for (index, value) in [access.origin, access.compare].iter().enumerate() {
        // SAFETY: there is room for two.
        staging::copy(value, &unsafe { value.at(both.data().address() + index * value.bytes()) })?;
    }
    Ok(both)
}
