//! This process's transport, and the passage of ob1's requests through it.

use super::{guard_or_abort, stand_in};
use crate::device::{Error, Gpu};
use crate::ompi::btl::Module;
use crate::ompi::ob1::*;
use crate::transport::{self, Buffer, DeviceAddress, Node, Offer, Outcomes, Packer, Place, Token};
use crate::{ompi, settings, stats, warn};
use parking_lot::Mutex;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

pub mod backlog;

type Transport = transport::Transport<HeldSend, MatchedReceive>;

/// Made at the first device message.
static TRANSPORT: Mutex<Option<Transport>> = Mutex::new(None);
static IS_UNAVAILABLE: AtomicBool = AtomicBool::new(false);
/// Lets an idle progress call return without the lock.
static HAS_WORK: AtomicBool = AtomicBool::new(false);
const HOUSEKEEPING_INTERVAL_US: u64 = 10_000;
/// Few, since a rank that is seldom in MPI must let go of its peers' freed memory too.
const CALLS_PER_LOOK_AT_CLOCK: u32 = 16;

#[cold]
fn start() -> Option<Transport> {
    let complain = |error: &_| {
        IS_UNAVAILABLE.store(true, Relaxed);
        warn!(
            "device messages will be slow, since there is no System V shared memory: {error}. Check kernel.shmmax and ulimit -v."
        );
    };
    let transport = Transport::new().inspect_err(complain).ok()?;
    (ompi::get()?.register_progress)(progress);
    Some(transport)
}

/// `None` if there can be no transport. `work` must not call into MPI.
#[inline]
pub(super) fn with_transport<Value>(work: impl FnOnce(&mut Transport) -> Value) -> Option<Value> {
    let mut transport = TRANSPORT.lock();
    if transport.is_none() && !IS_UNAVAILABLE.load(Relaxed) {
        *transport = start();
    }
    let transport = transport.as_mut()?;
    let value = work(transport);
    transport.flush();
    HAS_WORK.store(true, Relaxed);
    Some(value)
}

pub fn lend_node(work: &mut dyn FnMut(&mut Node)) {
    with_transport(|transport| work(&mut transport.node));
}

/// A send that completed while its offer waits in the backlog would need its rank to call MPI again.
pub fn hold(token: Token, is_held: bool) {
    with_transport(|transport| transport.hold(token, is_held));
}

/// Starts no transport, since without one nothing is shared.
pub fn release_freed(is_barrier: bool) {
    if let Some(transport) = TRANSPORT.lock().as_mut() {
        transport.release_freed(is_barrier);
    }
}

pub fn shut_down() {
    backlog::discard();
    if let Some((_transport, ompi)) = TRANSPORT.lock().take().zip(ompi::get()) {
        (ompi.unregister_progress)(progress);
    }
}

extern "C" fn progress() -> c_int {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    // A count lost between threads does no harm.
    let calls = CALLS.load(Relaxed).wrapping_add(1);
    CALLS.store(calls, Relaxed);
    let looks_at_clock = calls.is_multiple_of(CALLS_PER_LOOK_AT_CLOCK);
    if looks_at_clock || HAS_WORK.load(Relaxed) || !backlog::is_empty() { attend(looks_at_clock) } else { 0 }
}

/// Out of line, so that an idle call saves no registers.
#[inline(never)]
fn attend(looks_at_clock: bool) -> c_int {
    let is_housekeeping_turn = looks_at_clock && is_housekeeping_due();
    let has_sent = !backlog::is_empty() && guard_or_abort(backlog::send_queued);
    let has_work = HAS_WORK.load(Relaxed) || is_housekeeping_turn;
    ((has_work && guard_or_abort(|| advance(is_housekeeping_turn))) || has_sent).into()
}

fn is_housekeeping_due() -> bool {
    static DUE_AT: AtomicU64 = AtomicU64::new(0);
    let time = transport::now();
    DUE_AT.fetch_update(Relaxed, Relaxed, |due_at| (time >= due_at).then_some(time + HOUSEKEEPING_INTERVAL_US)).is_ok()
}

fn advance(is_housekeeping_turn: bool) -> bool {
    let Some(ompi) = ompi::get() else { return false };
    let (mut sent, mut received) = (Outcomes::new(), Outcomes::new());
    let has_moved = {
        // The thread that holds the lock makes progress for all.
        let Some(mut transport) = TRANSPORT.try_lock() else { return false };
        let Some(transport) = transport.as_mut() else { return false };
        let has_moved = transport.progress(&mut sent, &mut received);
        transport.flush();
        HAS_WORK.store(transport.settle(), Relaxed);
        if is_housekeeping_turn {
            transport.keep_house();
        }
        has_moved
    };
    // SAFETY: the transport reports each request once.
    unsafe {
        received.iter().for_each(|(receive, succeeded)| ompi.complete_receive(receive, *succeeded));
        sent.iter().for_each(|(send, succeeded)| ompi.complete_send(send, *succeeded));
    }
    has_moved || !sent.is_empty()
}

/// # Safety
/// `request` is the address of a live send request, and `data` has room for `bytes`.
pub unsafe fn pack_next(request: usize, data: *mut u8, bytes: usize) -> Option<usize> {
    // SAFETY: the caller's promise.
    unsafe { ompi::get()?.convert(&raw mut (*(request as *mut Request)).convertor, true, data, bytes) }
}

/// # Safety
/// `request` is the address of a matched receive request, and `data` holds `bytes`.
unsafe fn unpack_next(request: usize, data: *mut u8, bytes: usize) -> Option<usize> {
    // SAFETY: the caller's promise.
    unsafe { ompi::get()?.convert(&raw mut (*(request as *mut Request)).convertor, false, data, bytes) }
}

/// # Safety
/// The request is live, and does not complete before the transport has finished with the buffer.
pub(super) unsafe fn buffer_of(
    request: *mut Request,
    step: unsafe fn(usize, *mut u8, usize) -> Option<usize>,
) -> Buffer {
    let packer = Place::Packer(Packer { state: request as usize, step });
    // SAFETY: the caller's promise.
    let request = unsafe { &*request };
    let bytes = request.bytes();
    // SAFETY: MPI lends the buffer to the request.
    unsafe {
        match request.contiguous_start() {
            Some(start) if bytes == 0 || !request.convertor.is_on_device() => Buffer::new(Place::Host(start), bytes),
            Some(start) => device_buffer(start, bytes).unwrap_or(Buffer::new(packer, bytes)),
            None => Buffer::new(packer, bytes),
        }
    }
}

/// What ob1 takes for contiguous device memory.
///
/// # Safety
/// As for `Buffer::new`. A request holds the stand-in, if the address is of one.
#[inline]
unsafe fn device_buffer(start: usize, bytes: usize) -> Option<Buffer> {
    // SAFETY: the caller's promise.
    unsafe {
        match stand_in::resolve(start) {
            Some((array, offset)) => Buffer::of_array(array, offset, bytes),
            None => Some(Buffer::new(Place::Device(DeviceAddress::locate(start)?.ok()?), bytes)),
        }
    }
}

/// smcuda often hides a missing synchronise before a send.
#[cold]
fn check_default_stream(gpu: &Gpu) {
    if gpu.runtime.shares_memory() && gpu.is_default_stream_busy() == Some(true) {
        warn!(
            "a send starts while the default stream is busy. If that work writes the buffer, synchronise first, \
             or set accelerator_ferry_await_default_stream to 1."
        );
    }
}

/// `None` leaves the send to ob1.
///
/// # Safety
/// The request is live, and nothing else will complete it.
pub unsafe fn offer(send: HeldSend) -> Option<Offer> {
    // SAFETY: the caller's promise.
    if send.is_eager && unsafe { &*send.request }.may_be_overtaken() {
        return None;
    }
    // SAFETY: the caller's promise.
    let buffer = unsafe { buffer_of(send.request, pack_next) };
    if settings::VERBOSE.is_on() {
        buffer.device().inspect(|device| check_default_stream(device.gpu));
    }
    with_transport(|transport| transport.offer(send, buffer, send.endpoint.0, send.is_eager))?
}

/// Takes over the receive in an ACK that ob1 is about to send, if it answers an offer. `false` lets the ACK go.
///
/// # Safety
/// The ACK is ob1's.
#[inline]
pub unsafe fn accept(module: *mut Module, ack: &AckHeader) -> bool {
    let request = ack.receive_request;
    let Some(token) = Token::recognize(ack.send_request).filter(|_| !request.is_null()) else { return false };
    if ack.offset > 0 {
        // ob1 has the data from the offer itself, and may have completed the request already.
        return with_transport(|transport| transport.acknowledge(token)).unwrap_or(false);
    }
    // SAFETY: ob1 has matched the request, and waits for its data.
    let buffer = unsafe { buffer_of(request, unpack_next) };
    let receive = |message_bytes| MatchedReceive { module, request, message_bytes };
    with_transport(|transport| transport.accept(token, buffer, receive)).unwrap_or(false)
}

/// Fills the part of a contiguous device receive from `start` on, and no more than it has room for. `fetch` reads the
/// sender's host memory.
///
/// # Safety
/// The request is a matched receive, and `start` is in or just past its buffer.
pub unsafe fn receive_from_host(
    request: *mut Request,
    start: usize,
    bytes: usize,
    mut fetch: impl FnMut(usize, &mut [u8]) -> bool,
) -> bool {
    // SAFETY: the caller's promise.
    let request = unsafe { &*request };
    let bytes =
        bytes.min(request.contiguous_start().map_or(0, |first| (first + request.bytes()).saturating_sub(start)));
    // SAFETY: those bytes are within the receive.
    let Some(target) = (unsafe { device_buffer(start, bytes) }) else { return bytes == 0 };
    let unreadable = || Error::Unavailable("the sender's memory cannot be read".into());
    let relayed = transport::with_node(|node| {
        node.relay(&target, bytes, |offset, chunk| fetch(offset, chunk).then_some(()).ok_or_else(unreadable))
    });
    relayed.is_some_and(|relayed| relayed.inspect(|()| stats::STAGED_BYTES.add(bytes)).is_ok())
}
