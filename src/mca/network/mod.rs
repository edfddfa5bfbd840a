//! Takes long device messages between nodes out of ob1's hands after the match, and gives them to the pipeline.
//!
//! The receiver marks its ACK. A sender that knows the mark shortens the range in the ACK, so that ob1 sends only a
//! head, and then tells the receiver in a notice how the rest will come. Without ferry at either end nothing changes.

pub mod btls;

use super::{guard_or_abort, messages};
use crate::engine::{Buffer, Place};
use crate::network::{Owner, Plan, Transfer, Transfers};
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::btl::{Arrival, Descriptor, Endpoint, Module};
use crate::ompi::ob1::{AckHeader, FragmentHeader, MatchedReceive, Request};
use crate::ompi::pieces::*;
use crate::ompi::{self, Ompi};
use crate::{explain, settings, stats};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

const HEAD_BYTES: usize = 256;

#[derive(Clone, Copy)]
#[repr(C)]
struct Notice {
    receive_request: usize,
    plan: Plan,
}

/// One of ob1's requests, which waits for a transfer.
struct Waiter {
    request: usize,
    module: usize,
    /// For a send: its head, and the receive's address in the peer.
    head: Option<(SeenFragment, usize)>,
}

static IS_USABLE: AtomicBool = AtomicBool::new(false);
/// Sends whose head ob1 has not sent yet.
static HEADLESS: Mutex<Vec<(usize, Transfer)>> = Mutex::new(Vec::new());
/// Tells its length without the lock.
static HEADLESS_COUNT: AtomicUsize = AtomicUsize::new(0);
static TRANSFERS: Transfers<Waiter> = Transfers::new();

/// # Safety
/// Called inside MPI_Init, after the BTLs are chosen and before they meet any peer.
unsafe fn start(ompi: &Ompi, is_every_btl_hooked: bool) {
    IS_USABLE.store(is_every_btl_hooked, Relaxed);
    // SAFETY: the caller's promise, and the table has an entry for every tag.
    unsafe { (*ompi.triggers.add(TAG_NOTICE.into())).callback = Some(on_notice) };
    if !is_every_btl_hooked {
        explain!("device messages between nodes go as Open MPI's own fragments, since ferry does not know every BTL");
    }
}

pub fn shut_down() {
    TRANSFERS.clear();
}

/// `None` unless the request's bytes can be reached in any order.
///
/// # Safety
/// The request is live, and does not complete while the buffer is in use.
unsafe fn buffer_of(request: *mut Request) -> Option<Buffer<'static>> {
    // SAFETY: the caller's promise.
    Some(unsafe { messages::buffer_of(request, messages::pack_next) })
        .filter(|buffer| !matches!(buffer.place(), Place::Convertor(_)))
}

/// # Safety
/// The ACK is ob1's, and about to be sent.
unsafe fn ask_for_pieces(header: *mut AckHeader) {
    // SAFETY: the caller's promise. ob1 has matched the request, and waits for its data.
    unsafe {
        let mut ack = header.read_unaligned();
        if let Some(request) = ack.receive_request.as_ref().filter(|_| ack.flags & FLAG_FOREIGN == 0)
            && IS_USABLE.load(Relaxed)
            && !request.may_be_overtaken()
            && matched_bytes(request) <= request.bytes()
            && let Some(buffer) = buffer_of(ack.receive_request)
        {
            ack.flags |= ACK_TAKES_PIECES | if buffer.device().is_some() { ACK_TO_DEVICE } else { 0 };
            header.write_unaligned(ack);
        }
    }
}

/// Shortens the range that an ACK asks for, if the pipeline is to send the rest.
///
/// # Safety
/// The ACK has arrived on this module, and ob1 has not seen it yet.
#[inline]
pub unsafe fn take_over(module: *mut Module, ack: &mut AckHeader) -> Option<()> {
    let (flags, request) = (ack.flags, ack.send_request as *mut Request);
    (flags & ACK_TAKES_PIECES != 0 && IS_USABLE.load(Relaxed)).then_some(())?;
    // SAFETY: the request waits for this ACK.
    let (send, fragment_bytes) = unsafe { (&*request, (*module).fragment_bytes) };
    let offset = ack.offset as usize;
    let bytes = if ack.bytes == 0 { send.bytes().saturating_sub(offset) } else { ack.bytes as usize };
    let is_long = bytes > settings::NETWORK_FRAGMENTS.bytes().saturating_mul(fragment_bytes).max(HEAD_BYTES);
    let meets_device = flags & ACK_TO_DEVICE != 0 || send.convertor.is_on_device();
    // A buffered send's data has left the user's buffer.
    // SAFETY: it is a live send.
    if !is_long || !meets_device || unsafe { is_buffered(request) } {
        return None;
    }
    let plan = Plan::new(offset + HEAD_BYTES, bytes - HEAD_BYTES);
    // SAFETY: the request holds its communicator, and cannot complete before these bytes are counted.
    let transfer = unsafe { Transfer::new(plan, buffer_of(request)?, Channel::of_send(send), true) };
    ompi::progress::start();
    HEADLESS_COUNT.fetch_add(1, Relaxed);
    HEADLESS.lock().push((request as usize, transfer));
    ack.bytes = HEAD_BYTES as u64;
    Some(())
}

/// # Safety
/// The descriptor is one of ob1's fragments, about to be sent.
#[inline]
unsafe fn see_fragment(module: *mut Module, endpoint: Endpoint, descriptor: &Descriptor) -> Option<()> {
    let mut headless = (HEADLESS_COUNT.load(Relaxed) > 0).then(|| HEADLESS.lock())?;
    // SAFETY: the caller's promise.
    let (header, fragment) = unsafe {
        let header = (*descriptor.segments).address.cast::<FragmentHeader>().read_unaligned();
        (header, SeenFragment::new(module, endpoint, descriptor)?)
    };
    let request = descriptor.callback_data as usize;
    let is_its_head = |(waiting, transfer): &(usize, Transfer)| {
        *waiting == request && transfer.plan.offset == header.offset as usize + HEAD_BYTES
    };
    let index = headless.iter().position(is_its_head)?;
    let waiter = Waiter { request, module: module as usize, head: Some((fragment, header.receive_request as usize)) };
    HEADLESS_COUNT.fetch_sub(1, Relaxed);
    TRANSFERS.add(waiter, headless.remove(index).1);
    Some(())
}

unsafe extern "C" fn on_notice(module: *mut Module, arrival: &Arrival) {
    // SAFETY: under this tag the first segment is a notice. Its request asked for pieces, and waits for them.
    guard_or_abort(|| unsafe {
        let Notice { receive_request, plan } = (*arrival.segments).address.cast::<Notice>().read_unaligned();
        let request = receive_request as *mut Request;
        let Some(buffer) = buffer_of(request) else {
            crate::warn!("ending the job, since the buffer of a receive was freed while its message was under way.");
            std::process::abort()
        };
        let transfer = Transfer::new(plan, buffer, Channel::of_receive(&*request), false);
        ompi::progress::start();
        TRANSFERS.add(Waiter { request: receive_request, module: module as usize, head: None }, transfer);
    });
}

// SAFETY: ob1's requests may be completed from any thread.
unsafe impl Send for Waiter {}

impl Owner for Waiter {
    fn peer(&self) -> usize {
        // SAFETY: the request waits for its transfer.
        unsafe { (*(self.request as *const Request)).process() }
    }

    fn announce(&self, plan: &Plan) -> bool {
        // SAFETY: as above.
        self.head
            .is_none_or(|(head, receive_request)| unsafe { head.follow_with(Notice { receive_request, plan: *plan }) })
    }
}

impl Waiter {
    fn finish(self, ompi: &Ompi, transfer: &Transfer) {
        let (request, bytes) = (self.request as *mut Request, transfer.plan.bytes);
        stats::NETWORK_BYTES.add(bytes);

        // SAFETY: the request has waited for these bytes, which are counted once.
        unsafe {
            if transfer.has_failed.get() {
                (*request).error = MPI_ERR_OTHER;
            }
            let receive = MatchedReceive { module: self.module as *mut Module, request, message_bytes: bytes };
            match self.head {
                Some((head, _)) => head.count_as_sent(bytes),
                None => ompi.complete_receive(&receive, true),
            }
        }
    }
}

#[inline]
pub fn progress() -> bool {
    ompi::get().is_some_and(|ompi| TRANSFERS.progress(ompi, |waiter, transfer| waiter.finish(ompi, transfer)))
}
