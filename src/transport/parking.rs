//! Where small sends wait in their sender's segment, once they have completed without a receive.

use super::ticket::TICKETS;
use std::cell::UnsafeCell;

/// The longest send that completes without a receive: `sm`'s usual eager limit.
pub const PARKED_BYTES: usize = 4096;
/// Shorter ones lie side by side, so that a hundred thousand of them do not touch a page each.
const SHORT_BYTES: usize = 256;

/// Each ticket has a place of each length.
#[repr(C, align(4096))]
pub struct Parking {
    long: [UnsafeCell<[u8; PARKED_BYTES]>; TICKETS],
    short: [UnsafeCell<[u8; SHORT_BYTES]>; TICKETS],
}

impl Parking {
    /// The place for a ticket's message, or for as much of it as can be parked.
    ///
    /// # Safety
    /// The ticket's phase makes it this rank's turn for as long as the slice lives.
    #[expect(clippy::mut_from_ref, reason = "the protocol gives the exclusion")]
    pub unsafe fn place(&self, ticket: usize, bytes: usize) -> &mut [u8] {
        let place: *mut [u8] = if bytes <= SHORT_BYTES { self.short[ticket].get() } else { self.long[ticket].get() };
        // SAFETY: the caller's promise.
        unsafe { &mut (&mut *place)[..bytes.min(PARKED_BYTES)] }
    }
}
