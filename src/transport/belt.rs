//! The GPU's copies for one end of a staged message: one for each chunk of the lane can be under way.

use super::buffer::Buffer;
use super::staging::{CHUNK_BYTES, CHUNKS_PER_LANE};
use crate::device::{Allocation, Event, Gpu, Result, Stream};
use crate::{explain, settings, stats};
use arrayvec::ArrayVec;

/// Further messages at a time are staged with blocking copies.
const MOST_BELTS: usize = 12;

pub struct Belt {
    gpu: &'static Gpu,
    stream: Stream,
    events: ArrayVec<Event, CHUNKS_PER_LANE>,
    /// Where a runtime cannot pin the segment: pinned memory of its own, with a twin for each chunk.
    twins: Option<usize>,
}

impl Belt {
    fn new(gpu: &'static Gpu) -> Result<Belt> {
        let _entered = gpu.enter()?;
        let mut belt = Belt { gpu, stream: gpu.runtime.create_stream()?, events: ArrayVec::new(), twins: None };
        while !belt.events.is_full() {
            belt.events.push(gpu.runtime.create_event()?);
        }
        if !gpu.runtime.shares_memory() {
            belt.twins = Some(gpu.allocate_pinned(CHUNKS_PER_LANE * CHUNK_BYTES)?);
        }
        Ok(belt)
    }

    /// The address that the GPU copies with in place of a chunk's.
    pub fn twin(&self, slot: usize) -> Option<usize> {
        self.twins.map(|twins| twins + slot * CHUNK_BYTES)
    }

    /// Starts the copy of a slot whose last one has ended. It blocks if the runtime refuses to queue it. An upload
    /// names the allocation that it goes `into`.
    ///
    /// # Safety
    /// The host end is valid for `bytes` until `has_ended` says so, or the belt is given back.
    pub unsafe fn start(
        &self,
        slot: usize,
        to: usize,
        from: usize,
        bytes: usize,
        into: Option<&Allocation>,
    ) -> Result<()> {
        let (runtime, _entered) = (self.gpu.runtime, self.gpu.enter()?);
        let queued = match into {
            // SAFETY: the caller's promise.
            Some(allocation) => unsafe { self.gpu.start_upload(allocation, to, from, bytes, self.stream) },
            // SAFETY: as above.
            None => unsafe { runtime.copy_async(to, from, bytes, self.stream) },
        };
        if queued.is_err() {
            // SAFETY: as above.
            return unsafe { self.gpu.copy(to, from, bytes) };
        }
        stats::PIPELINED_BYTES.add(bytes);
        runtime.record_event(self.events[slot], self.stream).or_else(|_| runtime.synchronize(self.stream))
    }

    pub fn has_ended(&self, slot: usize) -> Result<bool> {
        self.gpu.enter().and_then(|_entered| self.gpu.runtime.has_happened(self.events[slot]))
    }
}

impl Drop for Belt {
    fn drop(&mut self) {
        let runtime = self.gpu.runtime;
        let Some(Ok(_entered)) = self.gpu.is_alive().then(|| self.gpu.enter()) else { return };
        // Nothing is left to do about a failure here.
        let _ = runtime.synchronize(self.stream).and_then(|()| runtime.destroy_stream(self.stream));
        self.events.iter().for_each(|event| drop(runtime.destroy_event(*event)));
    }
}

/// Made as they are needed, and kept as long as their GPU.
#[derive(Default)]
pub struct Belts {
    #[expect(clippy::vec_box, reason = "every message has room for a belt, so that must be small")]
    idle: Vec<Box<Belt>>,
    lent: usize,
    has_failed: bool,
    /// Further receives then wait for the next poll, in which earlier ones give their belts back. A burst would otherwise
    /// use them all up, and go on with blocking copies.
    pub has_lent_in_this_poll: bool,
}

impl Belts {
    /// A belt for `bytes` of a buffer, if that is contiguous device memory, long enough, and there is one to be had.
    pub fn take(&mut self, buffer: &Buffer, bytes: usize) -> Option<Box<Belt>> {
        let gpu = buffer.device().filter(|_| settings::MEMCPY_ASYNC.is_on() && buffer.array().is_none())?.gpu;
        // Without IPC every message comes this way, so that even short ones gain from overlapping each other.
        (bytes >= settings::STAGING_PIECE.bytes() || !gpu.runtime.shares_memory()).then_some(())?;
        let belt = match self.idle.iter().rposition(|belt| std::ptr::eq(belt.gpu, gpu)) {
            Some(index) => self.idle.swap_remove(index),
            None => self.make(gpu)?,
        };
        self.lent += 1;
        self.has_lent_in_this_poll = true;
        Some(belt)
    }

    #[cold]
    fn make(&mut self, gpu: &'static Gpu) -> Option<Box<Belt>> {
        self.idle.retain(|belt| belt.gpu.is_alive());
        if self.has_failed || self.idle.len() + self.lent == MOST_BELTS || !gpu.can_keep_handles() {
            return None;
        }
        let belt = Belt::new(gpu).inspect_err(|error| explain!("staging uses blocking copies: {error}"));
        self.has_failed = belt.is_err();
        belt.ok().map(Box::new)
    }

    pub fn give_back(&mut self, belt: Box<Belt>, is_idle: bool) {
        if !is_idle && belt.gpu.is_alive() {
            // A copy may still be using the buffer. A failure has been reported, or is of data that nobody wants.
            let _ = belt.gpu.enter().and_then(|_entered| belt.gpu.runtime.synchronize(belt.stream));
        }
        self.lent -= 1;
        self.idle.push(belt);
    }
}
