//! Work that needs polling. A poll costs the same with a hundred thousand items as with a few hundred, and nothing with none.

use crate::Lock;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::collections::VecDeque;
use std::hash::Hash;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const POLLED: usize = 256;
/// After so many polls in which nothing moved, the items further back get a turn.
const IDLE_POLLS_PER_TURN: u32 = 64;

struct Lists<Item> {
    /// With a gap where an item has ended out of order, since items are too large to move each time.
    front: VecDeque<Option<Item>>,
    back: VecDeque<Option<Item>>,
    idle_polls: u32,
}

pub struct Worklist<Item> {
    lists: Lock<Lists<Item>>,
    /// Counts the items that are being stepped too. It changes under the lock.
    length: AtomicUsize,
}

impl<Item> Worklist<Item> {
    pub const fn new() -> Self {
        let lists = Lists { front: VecDeque::new(), back: VecDeque::new(), idle_polls: 0 };
        Worklist { lists: Lock::new(lists), length: AtomicUsize::new(0) }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.length.load(Relaxed) == 0
    }

    #[inline]
    pub fn push(&self, item: Item) {
        let mut lists = self.lists.lock();
        lists.back.push_back(Some(item));
        self.length.store(self.length.load(Relaxed) + 1, Relaxed);
    }

    #[inline]
    pub fn extend(&self, items: impl IntoIterator<Item = Item>) {
        let mut lists = self.lists.lock();
        let before = lists.back.len();
        items.into_iter().for_each(|item| lists.back.push_back(Some(item)));
        self.length.store(self.length.load(Relaxed) + lists.back.len() - before, Relaxed);
    }

    /// Steps the oldest items, in order, and returns whether any moved. `step` returns that too, and takes an item that
    /// has ended. No lock is held meanwhile, so it may block, add items, or poll again.
    #[inline]
    pub fn poll(&self, step: impl FnMut(&mut Option<Item>) -> bool) -> bool {
        !self.is_empty() && self.poll_some(step)
    }

    #[inline(never)]
    fn poll_some(&self, mut step: impl FnMut(&mut Option<Item>) -> bool) -> bool {
        let mut batch = self.lists.lock().take_front();
        let (mut has_moved, mut ended, mut left) = (false, 0, 0);
        for item in batch.iter_mut().filter(|item| item.is_some()) {
            has_moved |= step(item) | item.is_none();
            *(if item.is_none() { &mut ended } else { &mut left }) += 1;
        }
        while batch.pop_front_if(|item| item.is_none()).is_some() {}
        if batch.len() > 2 * left {
            batch.retain(Option::is_some);
        }
        let mut lists = self.lists.lock();
        batch.append(&mut lists.front);
        lists.front = batch;
        lists.idle_polls = if has_moved { 0 } else { lists.idle_polls.saturating_add(1) };
        self.length.store(self.length.load(Relaxed) - ended, Relaxed);
        has_moved
    }

    /// For the end of MPI, when nothing polls.
    pub fn take_all(&self) -> Vec<Item> {
        let Lists { front, back, .. } = &mut *self.lists.lock();
        self.length.store(0, Relaxed);
        front.drain(..).chain(back.drain(..)).flatten().collect()
    }
}

impl<Item> Lists<Item> {
    fn take_front(&mut self) -> VecDeque<Option<Item>> {
        if self.idle_polls >= IDLE_POLLS_PER_TURN && self.front.len() + self.back.len() > POLLED {
            self.back.extend(self.front.drain(..).filter(Option::is_some));
            self.idle_polls = 0;
        }
        if self.front.is_empty() && self.back.len() <= POLLED {
            std::mem::swap(&mut self.front, &mut self.back);
        } else if !self.back.is_empty() {
            let room = POLLED.saturating_sub(self.front.len()).min(self.back.len());
            self.front.extend(self.back.drain(..room));
        }
        std::mem::take(&mut self.front)
    }
}

/// Lets `LIMIT` transfers with each peer run, and keeps the others in order, unpolled. No peer waits for another.
pub struct PeerQueues<Peer, Item, const LIMIT: usize>(Lock<FxHashMap<Peer, (usize, VecDeque<Item>)>>);

impl<Peer: Hash + Eq, Item, const LIMIT: usize> PeerQueues<Peer, Item, LIMIT> {
    pub const fn new() -> Self {
        PeerQueues(Lock::new(FxHashMap::with_hasher(FxBuildHasher)))
    }

    /// Returns the item if it may run now.
    pub fn admit(&self, peer: Peer, item: Item) -> Option<Item> {
        let mut peers = self.0.lock();
        let (running, waiting) = peers.entry(peer).or_default();
        if *running == LIMIT {
            waiting.push_back(item);
            return None;
        }
        *running += 1;
        Some(item)
    }

    /// Notes the end of a transfer, and returns the one to run in its place.
    pub fn finish(&self, peer: Peer) -> Option<Item> {
        let mut peers = self.0.lock();
        let (running, waiting) = peers.get_mut(&peer)?;
        let next = waiting.pop_front();
        *running -= usize::from(next.is_none());
        if *running == 0 {
            peers.remove(&peer);
        }
        next
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 16, ..crate::seeded() })]

        #[test]
        fn items_that_wait_for_ever_starve_no_other(stuck in 0..4 * POLLED, ready in 1..4 * POLLED) {
            let (list, mut ended) = (Worklist::new(), Vec::new());
            list.extend(0..stuck + ready);
            for _ in 0..10 * IDLE_POLLS_PER_TURN + ready as u32 {
                let mut steps = 0;
                list.poll(|item| {
                    steps += 1;
                    ended.extend(item.take_if(|item| *item >= stuck));
                    false
                });
                prop_assert!(steps <= POLLED);
            }
            prop_assert_eq!(ended, (stuck..stuck + ready).collect::<Vec<_>>());
            prop_assert_eq!((list.is_empty(), list.take_all().len()), (stuck == 0, stuck));
        }
    }
}
