//! The operations that this rank has started on a window, until they complete.

use super::copies::Copies;
use super::is_on_device;
use super::order::{Message, ORDER_TAG, Order, SLOTS, Task};
use super::reduce::SCRATCH_BYTES;
use super::staging::{self, Delivery, Staging};
use crate::ompi::osc::{self, Access, Comm, Data, HeldType, Kind, Outcome, Promise, Requests, Stock, checked};
use crate::transport::SharedAddress;
use crate::warn;
use arrayvec::ArrayVec;
use parking_lot::{Mutex, MutexGuard};
use std::ffi::c_int;
use std::slice;

/// An order to a target, or a stock operation on staged buffers. It is boxed, since MPI holds addresses in it.
struct Operation {
    /// Counts the window's operations.
    number: u64,
    rank: c_int,
    /// `None` for a stock operation that only the stock component's synchronisation completes.
    requests: Option<Requests>,
    order: Option<Order>,
    answer: c_int,
    promise: Option<Promise>,
    delivery: Option<Delivery>,
    operands: ArrayVec<Staging, 2>,
    described: Option<HeldType>,
}

impl Operation {
    fn new(rank: c_int) -> Box<Operation> {
        let (number, requests, order, answer, promise, delivery, operands, described) = Default::default();
        Box::new(Operation { number, rank, requests, order, answer, promise, delivery, operands, described })
    }

    fn is_within(&self, rank: Option<c_int>, horizon: u64) -> bool {
        self.number < horizon && rank.is_none_or(|rank| rank == self.rank)
    }

    /// The buffer for the stock component to read in place of the application's.
    fn stage(&mut self, data: &Data) -> Outcome<Data> {
        if !is_on_device(data) {
            return Ok(*data);
        }
        let staging = Staging::copy_of(data)?;
        let staged = staging.data();
        self.operands.push(staging);
        Ok(staged)
    }

    /// Returns an error that no request reports.
    fn end(&mut self, outcome: Outcome) -> Option<c_int> {
        let outcome = outcome.and(checked(self.answer));
        let outcome = outcome.and_then(|()| self.delivery.as_ref().map_or(Ok(()), Delivery::deliver));
        Promise::settle(self.promise.take(), outcome)
    }
}

#[derive(Default)]
#[expect(clippy::vec_box, reason = "MPI holds addresses in an operation")]
pub struct Origin {
    copies: Copies,
    polled: Vec<Box<Operation>>,
    /// Those without requests, of which an epoch may have any number.
    parked: Vec<Box<Operation>>,
    started: u64,
    /// For the next synchronisation to report.
    error: Option<c_int>,
}

impl Origin {
    fn add(&mut self, mut operation: Box<Operation>) {
        operation.number = self.started;
        self.started += 1;
        if operation.requests.is_some() { &mut self.polled } else { &mut self.parked }.push(operation);
    }

    /// Returns whether anything has completed.
    pub fn poll(&mut self) -> bool {
        let before = self.polled.len();
        self.polled.retain_mut(|operation| {
            let outcome = operation.requests.as_mut().and_then(Requests::poll);
            outcome.inspect(|outcome| self.error = operation.end(*outcome).or(self.error)).is_none()
        });
        self.copies.poll(&mut self.error) || self.polled.len() < before
    }

    /// Ends what a stock synchronisation has completed: the operations before `horizon`.
    pub fn finish(&mut self, rank: Option<c_int>, horizon: u64) -> Outcome {
        for mut operation in self.parked.extract_if(.., |operation| operation.is_within(rank, horizon)) {
            self.error = operation.end(Ok(())).or(self.error);
        }
        self.error.take().map_or(Ok(()), Err)
    }

    fn free_slot(&self) -> Option<u16> {
        let mut is_taken = [false; SLOTS];
        self.polled
            .iter()
            .filter_map(|operation| operation.order)
            .for_each(|order| is_taken[order.slot as usize] = true);
        is_taken.iter().position(|is_taken| !is_taken).map(|slot| slot as u16)
    }
}

/// Makes progress until `ready` has a value. Other threads may use the window meanwhile.
#[inline]
fn wait_until<Value>(
    origin: &Mutex<Origin>,
    ready: impl Fn(&Origin) -> Option<Value>,
) -> (MutexGuard<'_, Origin>, Value) {
    let mut origin = origin.lock();
    loop {
        if let Some(value) = ready(&origin) {
            return (origin, value);
        }
        if !origin.poll() {
            MutexGuard::unlocked(&mut origin, osc::progress);
        }
    }
}

/// Waits for what has been started so far on one rank or on all, apart from parked operations. Returns the horizon for
/// `Origin::finish`.
pub fn wait_for(origin: &Mutex<Origin>, rank: Option<c_int>) -> u64 {
    let (horizon, copies, was_idle) = {
        let origin = origin.lock();
        (origin.started, origin.copies.added(), origin.copies.ended() == origin.copies.added())
    };
    if was_idle {
        // A rank that polls its own window must serve the orders that would change it.
        osc::progress();
    }
    let is_pending = |origin: &Origin| {
        origin.copies.ended() < copies || origin.polled.iter().any(|operation| operation.is_within(rank, horizon))
    };
    wait_until(origin, |origin| (!is_pending(origin)).then_some(horizon)).1
}

/// Starts a Put or Get as a copy to or from the target's mapped memory, if it can be one.
#[inline]
pub fn copy(origin: &Mutex<Origin>, access: &Access, shared: &SharedAddress) -> bool {
    matches!(access.kind, Kind::Put | Kind::Get)
        && wait_until(origin, |origin| origin.copies.has_room().then_some(())).0.copies.add(access, shared)
}

/// Gives the stock component an access to host memory, with host copies in place of device buffers.
pub fn stage(origin: &Mutex<Origin>, stock: &Stock, access: &Access) -> Outcome {
    let mut operation = Operation::new(access.rank);
    let mut staged =
        Access { origin: operation.stage(&access.origin)?, compare: operation.stage(&access.compare)?, ..*access };
    if is_on_device(&access.result) {
        let delivery = Delivery::new(&access.result, access.target.bytes())?;
        staged.result = operation.delivery.insert(delivery).staging.data();
    }
    if access.request.is_null() {
        stock.issue(&staged)?;
    } else {
        let mut request = 0;
        stock.issue(&Access { request: &raw mut request, ..staged })?;
        operation.requests.insert(Requests::default()).add(request);
        operation.promise = Promise::new(access);
    }
    origin.lock().add(operation);
    Ok(())
}

/// Has the target carry out an access, whose target data has the target's own address.
pub fn send_order(origin: &Mutex<Origin>, comm: Comm, access: &Access) -> Outcome {
    let Access { origin: operand, target, .. } = *access;
    let is_flat = operand.piece(0..0).and(target.piece(0..0)).is_some();
    if !(matches!(access.kind, Kind::Accumulate(_)) && is_flat && operand.bytes() > SCRATCH_BYTES) {
        return send_one_order(origin, comm, access);
    }
    // The target applies the pieces in turn, so the last one stands for all.
    (0..operand.bytes()).step_by(SCRATCH_BYTES).try_for_each(|start| {
        let end = operand.bytes().min(start + SCRATCH_BYTES);
        let [piece, target] = [operand, target].map(|data| data.piece(start..end).expect("it is flat"));
        let request = if end == operand.bytes() { access.request } else { std::ptr::null_mut() };
        send_one_order(origin, comm, &Access { origin: piece, target, request, ..*access })
    })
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

fn send_one_order(origin: &Mutex<Origin>, comm: Comm, access: &Access) -> Outcome {
    let Access { rank, target, result, origin: mut operand, .. } = *access;
    let mut operation = Operation::new(rank);
    let task = match access.kind {
        Kind::Put => Task::Put,
        Kind::Get => Task::Get,
        Kind::Accumulate(op) | Kind::GetAccumulate(op) | Kind::FetchAndOp(op) => Task::Accumulate(op.number()),
        Kind::CompareAndSwap => {
            operation.operands.push(side_by_side(access)?);
            operand = operation.operands[0].data();
            Task::CompareAndSwap
        }
    };
    if matches!(task, Task::Accumulate(_)) && target.bytes() / target.datatype().element().size() > c_int::MAX as usize
    {
        warn!(
            "an accumulate with a result or a derived type has more than 2^31 elements. Split it into several calls."
        );
        return Err(osc::ERR_COUNT);
    }
    let description = operation.described.insert(target.datatype().hold()).get().description()?;
    let (mut origin, slot) = wait_until(origin, Origin::free_slot);
    let order = operation.order.insert(Order {
        task,
        origin: comm.rank(),
        slot,
        wants_result: result.bytes() > 0,
        address: target.address(),
        count: target.count(),
        description_bytes: description.bytes(),
        operand_bytes: operand.bytes(),
    });
    // SAFETY: both stay in the box until the requests have completed.
    let (header, answer) =
        unsafe { (Data::of_slice(slice::from_mut(order)), Data::of_slice(slice::from_mut(&mut operation.answer))) };
    let requests = operation.requests.insert(Requests::default());
    requests.send(header, rank, ORDER_TAG, comm);
    requests.send(description, rank, order.tag(Message::Description), comm);
    if task != Task::Get {
        requests.send(operand, rank, order.tag(Message::Operand), comm);
    }
    if order.wants_result {
        requests.receive(result, Some(rank), order.tag(Message::Result), comm);
    }
    requests.receive(answer, Some(rank), order.tag(Message::Answer), comm);
    operation.promise = Promise::new(access);
    origin.add(operation);
    Ok(())
}
