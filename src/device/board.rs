//! The pinned memory through which a queue and its GPU talk. Other processes may map it, and so learn that a copy has
//! ended without the help of the process that issued it.

use std::sync::atomic::{AtomicU64, Ordering::Acquire};

/// As in copy.cu.
pub const RING_JOBS: usize = 1024;
/// The streams of a queue that count their batches.
pub const STREAMS: usize = 4;

pub const PAGE_BYTES: usize = 4096;

/// A word on a cache line of its own.
#[repr(C, align(128))]
pub struct Line(pub AtomicU64);

/// All zero is a valid start.
#[repr(C, align(4096))]
pub struct Board {
    pub(super) jobs: [[AtomicU64; 4]; RING_JOBS],
    pub(super) jobs_done: [AtomicU64; RING_JOBS],
    pub(super) batches_done: [Line; STREAMS],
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
    pub fn word(&self, mark: Mark) -> &AtomicU64 {
        self.jobs_done.get(mark.word as usize).unwrap_or(&self.batches_done[mark.word as usize % STREAMS].0)
    }

    /// The page that holds the streams' counts, which is all that another GPU needs pinned to wait for one.
    pub fn counts_page(&self) -> usize {
        const { assert!(std::mem::offset_of!(Board, batches_done) % PAGE_BYTES == 0) };
        std::ptr::from_ref(&self.batches_done) as usize
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.has_failed.0.load(Acquire) != 0
    }

    #[inline]
    pub fn status(&self, mark: Mark) -> Status {
        if self.word(mark).load(Acquire) >= mark.value {
            Status::Done
        } else if self.has_failed() {
            Status::Failed
        } else {
            Status::Pending
        }
    }
}
