//! How a rank tells its peers which of its shared allocations have been freed: a ring of buffer ids in its segment.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

const KEPT: u64 = 1 << 14;

/// All zero is a valid start.
#[repr(C, align(128))]
pub struct Frees {
    count: AtomicU64,
    ids: [AtomicU64; KEPT as usize],
}

impl Frees {
    pub fn count(&self) -> u64 {
        self.count.load(Acquire)
    }

    /// For the owner alone.
    pub fn announce(&self, id: u64) {
        let count = self.count.load(Relaxed);
        self.ids[(count % KEPT) as usize].store(id, Release);
        self.count.store(count.wrapping_add(1), Release);
    }

    /// Visits the ids after the first `seen`, which it advances. `false` if some have been overwritten unread.
    pub fn read(&self, seen: &mut u64, mut visit: impl FnMut(u64)) -> bool {
        let first = std::mem::replace(seen, self.count());
        (first..*seen).take(KEPT as usize).for_each(|number| visit(self.ids[(number % KEPT) as usize].load(Relaxed)));
        fence(Acquire);
        self.count().wrapping_sub(first) < KEPT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_gets_each_id_once_or_learns_that_it_missed_some() {
        let (frees, mut seen) = (Frees { count: AtomicU64::new(0), ids: [const { AtomicU64::new(0) }; _] }, 0);
        for burst in [0, 3, KEPT - 1, KEPT + 1, 5] {
            (0..burst).for_each(|id| frees.announce(id));
            let mut ids = Vec::new();
            let is_whole = frees.read(&mut seen, |id| ids.push(id));
            assert_eq!(is_whole, burst < KEPT);
            assert_eq!(is_whole, ids.into_iter().eq(0..burst));
        }
    }
}
