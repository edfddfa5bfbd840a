//! The ACKs that reach this rank, which ferry sees before ob1 does.
//!
//! One that answers a request-to-send means that the receiver cannot attach this rank's segment, or has no ferry. The message then
//! goes as ob1's own fragments, and later ones to that rank do too. One without a receive means only that its
//! communicator was revoked.

use super::{guard_or_abort, messages::SENDS, network};
use crate::ompi::btl::*;
use crate::ompi::interposed::{BML_SUBSCRIBE, ON_ACK};
use crate::ompi::ob1::*;
use crate::ompi::{self, Ompi};
use crate::p2p::DescriptorId;
use std::ffi::c_int;

/// ob1 registers its callback again whenever it meets new processes, so it is swapped on its way into the table.
///
/// # Safety
/// Called inside MPI_Init, after the BML is chosen and before ob1 meets any process.
pub unsafe fn watch(ompi: &Ompi) {
    // SAFETY: the caller's promise means that nothing else uses the module.
    BML_SUBSCRIBE.replace(unsafe { &mut (*ompi.bml).subscribe }, subscribe);
}

unsafe extern "C" fn subscribe(tag: u8, mut callback: Option<ReceiveCallback>, callback_data: usize) -> c_int {
    if let Some(entry) = callback.as_mut().filter(|_| tag == TAG_ACK) {
        ON_ACK.replace(entry, on_ack);
    }
    // SAFETY: the entry's own arguments, or a callback that stands in for the given one.
    unsafe { BML_SUBSCRIBE.stock()(tag, callback, callback_data) }
}

unsafe extern "C" fn on_ack(module: *mut Module, arrival: &Arrival) {
    // SAFETY: under this tag the first segment is an ACK header, and the stock callback takes these arguments.
    guard_or_abort(|| unsafe {
        let mut ack = (*arrival.segments).address.cast::<AckHeader>().read_unaligned();
        if let Some(id) = DescriptorId::recognize(ack.send_request) {
            let Some(send) = fall_back(id, &ack) else { return };
            ack.send_request = send.request as u64;
            (*arrival.segments).address.cast::<AckHeader>().write_unaligned(ack);
        } else if network::take_over(module, &mut ack).is_some() {
            (*arrival.segments).address.cast::<AckHeader>().write_unaligned(ack);
        }
        ON_ACK.stock()(module, arrival);
    });
}

/// Returns the send if ob1 is to go on with it.
///
/// # Safety
/// The ACK answers the request-to-send of this descriptor.
unsafe fn fall_back(id: DescriptorId, ack: &AckHeader) -> Option<HeldSend> {
    let (send, is_lost) = SENDS.withdraw(id, !ack.receive_request.is_null())?;
    if is_lost && !ack.receive_request.is_null() {
        // The cause has been printed, and the receiver has no way to hear of an error.
        std::process::abort();
    }
    let send = send?;
    // SAFETY: the request has been given back. An eager send's data went with its header, unless the
    // communicator was revoked and nobody wants it.
    unsafe {
        if send.is_eager {
            ompi::get()?.complete_send(&send, !is_lost);
            return None;
        }
        send.report_sent(0);
    }
    Some(send)
}
