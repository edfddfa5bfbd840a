//! The pinned memory through which a queue and its GPU talk. Other processes may map it, and so learn that a copy has
//! ended without the help of the process that issued it.

use std::sync::atomic::{AtomicU64, Ordering::Acquire};

/// As in copy.cu.
pub const RING_JOBS: usize = 1024;

/// A word on a cache line of its own.
#[repr(C, align(128))]
pub struct Line(pub AtomicU64);

/// All zero is a valid start.
#[repr(C, align(4096))]
pub struct Board {
    pub(super) jobs: [[AtomicU64; 4]; RING_JOBS],
    pub(super) jobs_done: [AtomicU64; RING_JOBS],
    pub(super) batches_done: [Line; 2],
    pub(super) leaving: Line,
    pub(super) has_failed: Line,
}

/// Names queued work: it is done when a word of the board has reached a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Mark {
    /// A slot of the ring, or past those a stream's count of batches.
    pub word: u64,
    pub value: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Pending,
    Done,
    Failed,
}

impl Board {
    #[inline]
    pub fn status(&self, mark: Mark) -> Status {
        let word = self.jobs_done.get(mark.word as usize).unwrap_or(&self.batches_done[mark.word as usize % 2].0);
        if word.load(Acquire) >= mark.value {
            Status::Done
        } else if self.has_failed.0.load(Acquire) != 0 {
            Status::Failed
        } else {
            Status::Pending
        }
    }
}
