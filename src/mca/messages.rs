//! The passage of ob1's requests through ferry's point-to-point protocol.

use super::stand_in;
use crate::device::Error;
use crate::engine::{Buffer, Convertor, Engine, Place};
use crate::ompi::btl::Module;
use crate::ompi::ob1::{AckHeader, HeldSend, MatchedReceive, Request};
use crate::ordered;
use crate::p2p::StreamOrder;
use crate::p2p::{DescriptorId, Receives, RequestToSend, Sends};
use crate::trace::{self, Route, Span};
use crate::{node, ompi, settings, stats, warn};
use parking_lot::Mutex;
use std::collections::BTreeMap;

pub mod backlog;

pub static SENDS: Sends<HeldSend> = Sends::new(eager_limit);
pub static RECEIVES: Receives<MatchedReceive> = Receives::new();

/// By request, since a held send is copied about.
static SEND_SPANS: Mutex<BTreeMap<usize, Span>> = Mutex::new(BTreeMap::new());

/// Call when ferry has finished with a send.
#[inline]
pub fn end_span(send: &HeldSend) {
    trace::is_on().then(|| SEND_SPANS.lock().remove(&(send.request as usize)));
}

fn eager_limit() -> usize {
    // SAFETY: the BTLs are open while messages are sent.
    ompi::get().and_then(|ompi| ompi.btl_module(c"sm")).map_or(0, |module| unsafe { (*module).eager_bytes })
}

/// Returns whether anything moved.
#[inline]
pub fn progress() -> bool {
    let Some((own, ompi)) = node::joined().zip(ompi::get()) else { return false };
    let has_sent = !backlog::is_empty() && backlog::send_queued(|id| SENDS.hold(id, false));
    // SAFETY: each request is reported once.
    let has_moved = unsafe {
        RECEIVES.progress(|receive, succeeded| ompi.complete_receive(&receive, succeeded))
            | SENDS.progress(own, |send, succeeded| {
                end_span(&send);
                ompi.complete_send(&send, succeeded)
            })
    };
    if has_moved {
        node::flush();
    }
    has_moved || has_sent
}

pub fn shut_down() {
    backlog::discard();
    if let Some(own) = node::joined() {
        RECEIVES.shut_down(own);
        SENDS.shut_down(own);
    }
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
/// The request is live, and does not complete before ferry has finished with the buffer.
pub(super) unsafe fn buffer_of(
    request: *mut Request,
    step: unsafe fn(usize, *mut u8, usize) -> Option<usize>,
) -> Buffer<'static> {
    let convertor = Place::Convertor(Convertor { state: request as usize, step });
    // SAFETY: the caller's promise.
    let request = unsafe { &*request };
    let bytes = request.bytes();
    // SAFETY: MPI lends the buffer to the request.
    unsafe {
        match request.contiguous_start() {
            Some(start) if bytes == 0 || !request.convertor.is_on_device() => Buffer::new(Place::Host(start), bytes),
            Some(start) => device_buffer(start, bytes).unwrap_or(Buffer::new(convertor, bytes)),
            None => Buffer::new(convertor, bytes),
        }
    }
}

/// What ob1 takes for contiguous device memory.
///
/// # Safety
/// As for `Buffer::new`. A request holds the stand-in, if the address is of one.
#[inline]
unsafe fn device_buffer(start: usize, bytes: usize) -> Option<Buffer<'static>> {
    // SAFETY: the caller's promise.
    let buffer = unsafe { stand_in::buffer_at(start, bytes) }.ok().filter(|buffer| buffer.device().is_some())?;
    Some(match buffer.place() {
        // SAFETY: the CPU can use managed memory.
        Place::Device(at) if at.allocation.lives_on_host => unsafe { Buffer::new(Place::Host(at.address), bytes) },
        _ => buffer,
    })
}

/// The buffer of a request that is ordered on a stream.
///
/// # Safety
/// As for `buffer_of`.
#[inline]
unsafe fn ordered_buffer_of(request: *mut Request) -> Option<(Buffer<'static>, StreamOrder)> {
    // SAFETY: the caller's promise.
    unsafe {
        let (start, bytes) = ((*request).address(), (*request).bytes());
        stand_in::ordering_at(start)
            .and_then(|ordering| Some((stand_in::buffer_without_wait(start, bytes).ok()?, ordering)))
    }
}

/// smcuda often hides a missing synchronise before a send.
#[cold]
fn check_default_stream(engine: &Engine) {
    if engine.is_default_stream_busy() == Some(true) {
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
#[inline]
pub unsafe fn start_send(send: HeldSend) -> Option<RequestToSend> {
    if trace::is_on() {
        // SAFETY: the caller's promise.
        let span = Span::begin(c"ferry send", Route::Send, || unsafe { (*send.request).bytes() });
        SEND_SPANS.lock().insert(send.request as usize, span);
    }
    // SAFETY: the caller's promise.
    let started = unsafe { describe_send(send) };
    started.is_none().then(|| end_span(&send));
    started
}

/// # Safety
/// As for `start_send`.
unsafe fn describe_send(send: HeldSend) -> Option<RequestToSend> {
    // SAFETY: the caller's promise.
    if send.is_eager && unsafe { &*send.request }.may_be_overtaken() {
        return None;
    }
    // SAFETY: the caller's promise.
    if let Some((buffer, ordering)) = unsafe { ordered_buffer_of(send.request) } {
        return SENDS.start_ordered(send, &buffer, send.endpoint.0, send.is_eager, ordering);
    }
    // SAFETY: the caller's promise.
    let buffer = unsafe { buffer_of(send.request, pack_next) };
    if settings::VERBOSE.is_on() {
        buffer.engine().inspect(|engine| check_default_stream(engine));
    }
    SENDS.start(send, &buffer, send.endpoint.0, send.is_eager)
}

/// Takes over the receive in an ACK that ob1 is about to send, if it answers a request-to-send. `false` lets the ACK go.
///
/// # Safety
/// The ACK is ob1's.
#[inline]
pub unsafe fn accept(module: *mut Module, ack: &AckHeader) -> bool {
    let request = ack.receive_request;
    let Some(id) = DescriptorId::recognize(ack.send_request).filter(|_| !request.is_null()) else { return false };
    if ack.offset > 0 {
        // ob1 has the data from that message itself, and may have completed the request already.
        return RECEIVES.acknowledge(id);
    }
    // SAFETY: ob1 has matched the request, and waits for its data.
    let target = || match unsafe { ordered_buffer_of(request) } {
        Some((buffer, ordering)) => {
            ordered::note_match();
            (buffer, Some(ordering.stream))
        }
        // SAFETY: as above.
        None => (unsafe { buffer_of(request, unpack_next) }, None),
    };
    RECEIVES.accept(id, target, |message_bytes| MatchedReceive { module, request, message_bytes })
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
    let filled = target.fill_with(|offset, chunk| fetch(offset, chunk).then_some(()).ok_or_else(unreadable));
    filled.inspect(|()| stats::STAGED_BYTES.add(bytes)).is_ok()
}
