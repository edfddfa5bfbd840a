//! Buffers that a call has found to be in host memory. A stock collective asks about its buffers again for each message
//! and each copy, and the runtime takes a good part of a short message's time to answer.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// An address above a length, in one word so that no thread sees half of each. Calls may overwrite each other's.
static SPANS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; _];
/// Past the first so many bytes, a question costs nothing beside the copy.
const LENGTH_BITS: u32 = 16;
const MOST_BYTES: u64 = (1 << LENGTH_BITS) - 1;

/// Zero, which contains nothing, for an address that is too high.
fn span_of(address: usize, bytes: usize) -> u64 {
    (address as u64).checked_mul(1 << LENGTH_BITS).map_or(0, |start| start | MOST_BYTES.min(bytes as u64))
}

#[inline]
fn is_within(span: u64, address: usize) -> bool {
    (address as u64).wrapping_sub(span >> LENGTH_BITS) < span & MOST_BYTES
}

#[inline]
pub fn contains(address: usize) -> bool {
    SPANS.iter().any(|span| is_within(span.load(Relaxed), address))
}

/// What it adds is known until it is dropped.
#[derive(Default)]
pub struct KnownHost {
    added: usize,
}

impl KnownHost {
    /// # Safety
    /// The bytes are host memory, and stay allocated as long as `self`.
    #[inline]
    pub unsafe fn add(&mut self, address: usize, bytes: usize) {
        if let Some(span) = SPANS.get(self.added) {
            span.store(span_of(address, bytes), Relaxed);
            self.added += 1;
        }
    }
}

impl Drop for KnownHost {
    #[inline]
    fn drop(&mut self) {
        SPANS.iter().take(self.added).for_each(|span| span.store(0, Relaxed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn a_span_holds_the_front_of_its_buffer_and_nothing_else(
            start in prop_oneof![1usize << 20..1 << 47, 1usize << 48..1 << 56],
            bytes in prop_oneof![0..4usize, 0..200_000usize],
            offset in prop_oneof![-2..6isize, -100_000..300_000isize],
        ) {
            let is_in_front = start < 1 << 48 && (0..bytes.min(65535) as isize).contains(&offset);
            prop_assert_eq!(is_within(span_of(start, bytes), start.wrapping_add_signed(offset)), is_in_front);
        }
    }
}
