//! Where small sends wait in their sender's segment, once they have completed without a receive.

use super::ticket::TICKETS;
use std::cell::UnsafeCell;

/// These lie side by side, so that a hundred thousand of them do not touch a page each.
const SHORT_BYTES: usize = 256;
/// `sm`'s usual eager limit.
const USUAL_BYTES: usize = 4 << 10;
/// For sites that raise that limit. Only the first tickets have such a place, which saves address space.
const LONG_BYTES: usize = 64 << 10;
const LONG_PLACES: usize = 1024;

#[repr(C, align(4096))]
pub struct Parking {
    long: [UnsafeCell<[u8; LONG_BYTES]>; LONG_PLACES],
    usual: [UnsafeCell<[u8; USUAL_BYTES]>; TICKETS],
    short: [UnsafeCell<[u8; SHORT_BYTES]>; TICKETS],
}

impl Parking {
    /// The longest message that a ticket can park.
    pub fn room(ticket: usize) -> usize {
        if ticket < LONG_PLACES { LONG_BYTES } else { USUAL_BYTES }
    }

    /// The place for a ticket's message, or for as much of it as can be parked.
    ///
    /// # Safety
    /// The ticket's phase makes it this rank's turn for as long as the slice lives.
    #[expect(clippy::mut_from_ref, reason = "the protocol gives the exclusion")]
    pub unsafe fn place(&self, ticket: usize, bytes: usize) -> &mut [u8] {
        let bytes = bytes.min(Self::room(ticket));
        let place: *mut [u8] = match bytes {
            _ if bytes <= SHORT_BYTES => self.short[ticket].get(),
            _ if bytes <= USUAL_BYTES => self.usual[ticket].get(),
            _ => self.long[ticket].get(),
        };
        // SAFETY: the caller's promise.
        unsafe { &mut (&mut *place)[..bytes] }
    }
}
