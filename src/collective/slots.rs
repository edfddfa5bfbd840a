//! How the ranks of a node agree on a route without messages.
//!
//! All ranks number a series of collectives alike. For every number, a rank either posts to a slot of its control block
//! or passes, and then counts the number as reached. Passing is one store and never waits, so host buffers pay next to
//! nothing. Only a rank that has posted reads other blocks. A block's count never goes back, even when another series
//! takes the block over, so a late reader still learns that the rank passed.

use crate::shm::Word;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
pub enum Stage {
    Posted,
    /// A rank that posted without a look at its default stream has waited for that.
    Followed,

    /// An issuer has written its report.
    Reported,
    /// The rank reads no other rank's slot for this number any more.
    Left,
    /// The rank has left with an error.
    Failed,
}
const STAGES: u64 = 8;

/// One rank's control block, as one series uses it. Only that rank calls the methods that write.
pub trait Slots: Sized {
    type Word: Word;
    /// The block's count when the series began.
    fn first(&self) -> u64;
    fn count(&self) -> &Self::Word;
    /// Of the slot for a number: the block's count once the number is reached, then the stage.
    fn state(&self, number: u64) -> &Self::Word;

    /// How many numbers the rank has posted for or passed.
    #[inline]
    fn reached(&self) -> u64 {
        self.count().load(Acquire).wrapping_sub(self.first())
    }

    #[inline]
    fn pass(&self, number: u64) {
        self.count().store(self.first() + number + 1, Release);
    }

    /// Once the slot was vacant, and has been filled.
    fn post(&self, number: u64) {
        self.state(number).store((self.first() + number + 1) * STAGES + Stage::Posted as u64, Release);
        self.pass(number);
    }

    fn advance(&self, number: u64, stage: Stage) {
        self.state(number).store((self.first() + number + 1) * STAGES + stage as u64, Release);
    }

    fn has_reached(&self, number: u64, stage: Stage) -> bool {
        self.state(number).load(Acquire) % STAGES >= stage as u64
    }

    /// `None` until the rank has reached the number. To a reader that has not posted, or has left, an old post may look
    /// like a pass.
    fn has_posted(&self, number: u64) -> Option<bool> {
        let is_posted = || self.state(number).load(Acquire) / STAGES == self.first() + number + 1;
        if is_posted() { Some(true) } else { (self.reached() > number).then(is_posted) }
    }

    /// Whether no rank will read what this one last posted to the slot for `number`.
    fn is_vacant(&self, number: u64, all: &[Self]) -> bool {
        // A slot may be filled again between the two looks, which only delays the answer.
        let has_left =
            |old, rank: &Self| rank.has_posted(old).is_some_and(|posted| !posted || rank.has_reached(old, Stage::Left));
        let old = (self.state(number).load(Relaxed) / STAGES).checked_sub(self.first() + 1);
        old.is_none_or(|old| all.iter().all(|rank| has_left(old, rank)))
    }
}
