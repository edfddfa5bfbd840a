//! The route through host memory, for data that no rank can copy directly. The sender fills chunks of a lane in its
//! segment while the receiver empties them.

use super::buffer::Buffer;
use super::segment::SharedBytes;
use crate::device::{Error, Result};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

pub const CHUNK_BYTES: usize = 512 << 10;
/// So many messages can be staged at a time.
pub const LANES: usize = 3;
const CHUNKS_PER_LANE: usize = 3;

#[repr(C)]
pub struct StagingArea {
    lanes: [[SharedBytes<CHUNK_BYTES>; CHUNKS_PER_LANE]; LANES],
    /// For this rank alone, within one call.
    pub bounce: SharedBytes<CHUNK_BYTES>,
}

/// The progress of one staged message.
#[repr(C)]
pub struct Lane {
    index: AtomicUsize,
    filled: AtomicU64,
    emptied: AtomicU64,
    lengths: [AtomicUsize; CHUNKS_PER_LANE],
}

impl Lane {
    /// The receiver calls this before it asks for staging.
    pub fn clear(&self) {
        self.filled.store(0, Relaxed);
        self.emptied.store(0, Relaxed);
    }

    /// Fills the next chunk if one is free, from `offset` of the buffer, and returns how many bytes that was.
    pub fn fill(&self, area: &StagingArea, index: usize, buffer: &Buffer, offset: usize) -> Result<usize> {
        let filled = self.filled.load(Relaxed);
        if offset == buffer.bytes() || filled.wrapping_sub(self.emptied.load(Acquire)) >= CHUNKS_PER_LANE as u64 {
            return Ok(0);
        }
        let chunk = filled as usize % CHUNKS_PER_LANE;
        // SAFETY: the receiver has emptied this chunk, and waits for `filled`.
        let length = buffer.read(offset, unsafe { area.lanes[index][chunk].borrow() })?;
        self.index.store(index, Relaxed);
        self.lengths[chunk].store(length, Relaxed);
        self.filled.store(filled + 1, Release);
        Ok(length)
    }

    /// Empties the next chunk if one is full, to `offset` of the buffer, and returns how many bytes that was.
    pub fn empty(&self, area: &StagingArea, buffer: &Buffer, offset: usize) -> Result<usize> {
        let emptied = self.emptied.load(Relaxed);
        if emptied == self.filled.load(Acquire) {
            return Ok(0);
        }
        let chunk = emptied as usize % CHUNKS_PER_LANE;
        let (lane, length) = (area.lanes.get(self.index.load(Relaxed)), self.lengths[chunk].load(Relaxed));
        // SAFETY: the sender has filled this chunk, and waits for `emptied`.
        let data = lane.and_then(|lane| unsafe { lane[chunk].borrow() }.get(..length));
        buffer
            .write(offset, data.ok_or_else(|| Error::Unavailable("the sender's shared memory is corrupt".into()))?)?;
        self.emptied.store(emptied + 1, Release);
        Ok(length)
    }
}
