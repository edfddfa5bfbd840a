//! The pinned memory through which an engine and its GPU talk. Other processes may map it, and so learn that work has
//! ended without the help of the process that issued it.

use super::{Line, PAGE_BYTES};
use bytemuck::{Pod, Zeroable};
use std::sync::atomic::{AtomicU64, Ordering::Acquire};

/// As in copy.cu.
pub const RING_JOBS: usize = 1024;
/// The streams of an engine that count their batches.
pub const STREAMS: usize = 7;
/// The streams on which a process can order operations at a time.
pub const ORDERED_STREAMS: usize = 256;

const RING_BYTES: usize = RING_JOBS * 5 * size_of::<u64>();

/// An engine's completion flags, and the ring of its copy kernel. All zero is a valid start.
#[repr(C, align(4096))]
pub struct Flags {
    pub jobs: [[AtomicU64; 4]; RING_JOBS],
    pub jobs_done: [AtomicU64; RING_JOBS],
    rest_of_page: [AtomicU64; (RING_BYTES.next_multiple_of(PAGE_BYTES) - RING_BYTES) / 8],
    /// They start a page, which is all that another GPU needs pinned to wait for one.
    pub batches_done: [Line; STREAMS],
    pub leaving: Line,
    pub has_failed: Line,
    /// For each ordered stream, its latest batch of steps that has ended.
    pub steps_done: [AtomicU64; ORDERED_STREAMS],
    /// A robust mutex, through which kernels learn that the process has died.
    pub owner: [AtomicU64; 8],
    rest_of_last_page: [AtomicU64; (PAGE_BYTES - 4096) / 8],
}

const _: () = assert!(std::mem::offset_of!(Flags, batches_done) % PAGE_BYTES == 0);
const _: () = assert!(size_of::<Flags>().is_multiple_of(PAGE_BYTES));

/// A sequence number on one of the flags: work is done when the flag has reached it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Sequence {
    /// A slot of the ring, or past those a stream's count of batches, or past those an ordered stream's.
    pub flag: usize,
    pub number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Pending,
    Done,
    Failed,
}

impl Flags {
    #[inline]
    pub fn flag(&self, Sequence { flag, .. }: Sequence) -> &AtomicU64 {
        let batches = || self.batches_done.get(flag - RING_JOBS).map(|line| &line.0);
        self.jobs_done
            .get(flag)
            .or_else(batches)
            .unwrap_or_else(|| &self.steps_done[(flag - RING_JOBS - STREAMS) % ORDERED_STREAMS])
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.has_failed.0.load(Acquire) != 0
    }

    #[inline]
    pub fn status(&self, sequence: Sequence) -> Status {
        if self.flag(sequence).load(Acquire) >= sequence.number {
            Status::Done
        } else if self.has_failed() {
            Status::Failed
        } else {
            Status::Pending
        }
    }
}
