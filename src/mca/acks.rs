//! The ACKs that reach this rank, which ferry sees before ob1 does.
//!
//! One that answers a request-to-send means that the receiver cannot attach this rank's segment, or has no ferry. The message then
//! goes as ob1's own fragments, and later ones to that rank do too. One without a receive means only that its
//! communicator was revoked.

use super::messages::backlog::{Link, Outgoing};
use super::messages::{self};
use super::{guard_or_abort, messages::SENDS, network};
use crate::ompi::btl::*;
use crate::ompi::interposed::LOCAL_PATHS;
use crate::ompi::interposed::{BML_SUBSCRIBE, ON_ACK};
use crate::ompi::ob1::*;
use crate::ompi::ob1::{FragmentHeader, TAG_FRAGMENT};
use crate::ompi::{self, Ompi};
use crate::ordered;
use crate::p2p::DescriptorId;
use std::ffi::c_int;

/// ob1 registers its callback again whenever it meets new processes, so it is swapped on its way into the table.
///
/// # Safety
/// Called inside MPI_Init, after the BML is chosen and before ob1 meets any process.
pub unsafe fn watch(ompi: &Ompi) {
    // SAFETY: the caller's promise means that nothing else uses the module.
    unsafe { &mut (*ompi.bml).subscribe }.iter_mut().for_each(|entry| BML_SUBSCRIBE.replace(entry, subscribe));
}

unsafe extern "C" fn subscribe(tag: u8, mut callback: Option<ReceiveCallback>, callback_data: usize) -> c_int {
    callback.iter_mut().for_each(|entry| super::site::watch(tag, entry));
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
    let (has_declined, mut is_copy_lost) = (!ack.receive_request.is_null(), false);
    if has_declined {
        ordered::note_unreachable_peer();
        match SENDS.copied_data(id) {
            // SAFETY: the caller's promise.
            Some((send, Some(data))) => unsafe { send_fragments(&send, ack, &data) },
            lost => is_copy_lost = lost.is_some(),
        }
    }
    let (send, is_lost) = SENDS.withdraw(id, has_declined)?;
    if (is_lost || is_copy_lost) && has_declined {
        // The cause has been printed, and the receiver has no way to hear of an error.
        std::process::abort();
    }
    let send = send.inspect(messages::end_span)?;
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

/// Does what ob1 would, had its request not completed.
///
/// # Safety
/// The ACK answers the send, and the data is the message's.
unsafe fn send_fragments(&HeldSend { module, endpoint, .. }: &HeldSend, ack: &AckHeader, data: &[u8]) {
    // SAFETY: the module is `sm`, whose entries are saved, since a rank never declines its own message.
    unsafe {
        let (link, room) = (
            Link { stock: LOCAL_PATHS[0].stock(), module, endpoint },
            (*module).eager_bytes - size_of::<FragmentHeader>(),
        );
        for (offset, piece) in (0..).step_by(room).zip(data.chunks(room)) {
            let header = FragmentHeader {
                tag: [TAG_FRAGMENT, 0, 0, 0, 0, 0, 0, 0],
                offset,
                send_request: 0,
                receive_request: ack.receive_request,
            };
            let header = std::slice::from_raw_parts((&raw const header).cast::<u8>(), size_of_val(&header));
            link.send(Outgoing::Fragment([header, piece].concat()), drop);
        }
    }
}
