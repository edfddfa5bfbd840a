//! An offer whose ACK reaches the sender: the receiver cannot attach this rank's segment, or has no ferry. The message
//! then goes as ob1's own fragments, and later ones to that rank are not offered.

use super::with_transport;
use crate::mca::{guard_or_abort, network};
use crate::ompi::btl::*;
use crate::ompi::ob1::*;
use crate::ompi::{self, Ompi};
use crate::transport::Token;
use parking_lot::Mutex;
use std::sync::OnceLock;

static STOCK_ON_ACK: OnceLock<ReceiveCallback> = OnceLock::new();

/// The data of an eager send, for which ob1 has no request left.
struct Fragment {
    module: usize,
    endpoint: Endpoint,
    receive_request: usize,
    data: Vec<u8>,
}

/// Those for which the BTL had no room.
static WAITING: Mutex<Vec<Fragment>> = Mutex::new(Vec::new());

/// ob1 registers its own callback again whenever it meets new processes, so this is repeated.
#[inline]
pub fn watch(ompi: &Ompi) {
    // SAFETY: the table has an entry for every tag. BTLs read the word afresh for each message.
    let callback = unsafe { &mut (*ompi.triggers.add(TAG_ACK.into())).callback };
    if callback.is_some_and(|current| std::ptr::fn_addr_eq(current, *STOCK_ON_ACK.get_or_init(|| current))) {
        *callback = Some(on_ack);
    }
}

unsafe extern "C" fn on_ack(module: *mut Module, arrival: &Arrival) {
    // SAFETY: under this tag the first segment is an ACK header, and the stock callback takes these arguments.
    guard_or_abort(|| unsafe {
        let mut ack = (*arrival.segments).address.cast::<AckHeader>().read_unaligned();
        if let Some(token) = Token::recognize(ack.send_request) {
            let Some(send) = fall_back(module, arrival.endpoint, token, &ack) else { return };
            ack.send_request = send.request as u64;
            (*arrival.segments).address.cast::<AckHeader>().write_unaligned(ack);
        } else if network::take_over(module, &mut ack).is_some() {
            (*arrival.segments).address.cast::<AckHeader>().write_unaligned(ack);
        }
        STOCK_ON_ACK.get().inspect(|stock| stock(module, arrival));
    });
}

/// Returns the send if ob1 is to go on with it.
///
/// # Safety
/// The ACK answers the offer with this token.
unsafe fn fall_back(module: *mut Module, endpoint: Endpoint, token: Token, ack: &AckHeader) -> Option<HeldSend> {
    let (send, data) = with_transport(|transport| transport.withdraw(token, |send| send.is_eager))??;
    if let Some(send) = send.filter(|send| !send.is_eager) {
        // SAFETY: the transport has given the request back.
        unsafe { send.report_sent(0) };
        return Some(send);
    }
    if let Some(send) = send {
        // SAFETY: as above.
        unsafe { ompi::get()?.complete_send(&send, data.is_ok()) };
    }
    if !ack.receive_request.is_null() {
        // The cause has been printed, and the receiver has no way to hear of an error.
        let data = data.unwrap_or_else(|_| std::process::abort());
        WAITING.lock().push(Fragment {
            module: module as usize,
            endpoint,
            receive_request: ack.receive_request as usize,
            data,
        });
        send_waiting();
    }
    None
}

pub fn send_waiting() {
    let mut fragments = std::mem::take(&mut *WAITING.lock());
    fragments.retain(|fragment| !fragment.try_send());
    WAITING.lock().append(&mut fragments);
}

impl Fragment {
    fn try_send(&self) -> bool {
        let (module, header_bytes) = (self.module as *mut Module, size_of::<FragmentHeader>());
        // SAFETY: the module is open while messages are pending, and the descriptor has the room that was asked for.
        unsafe {
            let descriptor =
                ((*module).allocate)(module, self.endpoint, NO_ORDER, header_bytes + self.data.len(), FLAG_BTL_OWNS);
            let Some(first) = descriptor.as_mut() else { return false };
            let start = (*first.segments).address;
            start
                .cast::<FragmentHeader>()
                .write_unaligned(FragmentHeader::new(self.receive_request as *mut Request, 0));
            start.add(header_bytes).copy_from(self.data.as_ptr(), self.data.len());
            first.callback = None;
            ((*module).data_path.send)(module, self.endpoint, descriptor, TAG_FRAGMENT) >= 0
        }
    }
}
