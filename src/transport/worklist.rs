//! Transfers that need polling. A poll costs the same with a hundred thousand of them as with a few hundred.

use std::collections::VecDeque;

const POLLED: usize = 256;
/// After so many polls in which nothing moved, the transfers further back get a turn.
const PATIENCE: u32 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Waiting,
    Moved,
    /// The item leaves the list.
    Ended,
}

pub struct Worklist<Item> {
    front: Vec<Item>,
    back: VecDeque<Item>,
    idle_polls: u32,
}

impl<Item> Default for Worklist<Item> {
    fn default() -> Self {
        Worklist { front: Vec::with_capacity(POLLED), back: VecDeque::new(), idle_polls: 0 }
    }
}

impl<Item> Worklist<Item> {
    pub fn is_empty(&self) -> bool {
        self.front.is_empty() && self.back.is_empty()
    }

    pub fn push(&mut self, item: Item) {
        if self.back.is_empty() && self.front.len() < POLLED {
            self.front.push(item);
        } else {
            self.back.push_back(item);
        }
    }

    /// Steps the oldest items, in order, and returns whether any moved.
    pub fn poll(&mut self, mut step: impl FnMut(&mut Item) -> Step) -> bool {
        if !self.back.is_empty() {
            if self.idle_polls >= PATIENCE {
                self.back.extend(self.front.drain(..));
                self.idle_polls = 0;
            }
            let room = (POLLED - self.front.len()).min(self.back.len());
            self.front.extend(self.back.drain(..room));
        }
        let mut has_moved = false;
        self.front.retain_mut(|item| {
            let step = step(item);
            has_moved |= step != Step::Waiting;
            step != Step::Ended
        });
        self.idle_polls = if has_moved { 0 } else { self.idle_polls.saturating_add(1) };
        has_moved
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
            let mut list = Worklist::default();
            (0..stuck + ready).for_each(|item| list.push(item));
            let mut ended = Vec::new();
            // Stuck items may leave a single place, through which the others pass one a poll.
            for _ in 0..6 * PATIENCE + ready as u32 {
                let mut steps = 0;
                list.poll(|item| {
                    steps += 1;
                    ended.extend(Some(*item).filter(|item| *item >= stuck));
                    if *item >= stuck { Step::Ended } else { Step::Waiting }
                });
                prop_assert!(steps <= POLLED);
            }
            prop_assert_eq!(ended, (stuck..stuck + ready).collect::<Vec<_>>());
            prop_assert_eq!(list.is_empty(), stuck == 0);
        }
    }
}
