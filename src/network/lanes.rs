//! The host memory through which long messages pass. A lane serves one message, with a slot for each piece in flight.

use crate::device::{Gpu, PAGE_BYTES, Release};
use crate::{explain, settings};
use memmap2::{MmapMut, MmapRaw};

/// One slot is being copied and one is on the wire, while the handshakes of the others overlap those.
pub const DEPTH: usize = 4;

pub struct Lane {
    /// Present until the lane is dropped.
    memory: Option<MmapRaw>,
    slot_bytes: usize,
    pub slots: usize,
    is_pooled: bool,
    pinned_by: Option<&'static Gpu>,
}

impl Lane {
    fn new(slots: usize, slot_bytes: usize, is_pooled: bool) -> Option<Lane> {
        let memory = Some(MmapMut::map_anon(slots * slot_bytes).ok()?.into());
        Some(Lane { memory, slot_bytes, slots, is_pooled, pinned_by: None })
    }

    pub fn slot(&self, index: usize) -> usize {
        self.memory.as_ref().map_or(0, |memory| memory.as_mut_ptr() as usize) + index * self.slot_bytes
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if let Some(gpu) = self.pinned_by {
            gpu.release_later(Release::Pinned(self.slot(0), Box::new(self.memory.take())));
        }
    }
}

/// Pinned lanes, made as they are needed and then kept.
pub struct Lanes {
    idle: Vec<Lane>,
    lent: usize,
}

impl Lanes {
    pub const fn new() -> Lanes {
        Lanes { idle: Vec::new(), lent: 0 }
    }

    /// With all lanes lent, a message that `must_start` gets one unpinned slot of its own.
    pub fn take(&mut self, gpu: &'static Gpu, piece_bytes: usize, must_start: bool) -> Option<Lane> {
        if self.lent >= settings::NETWORK_LANES.bytes() {
            return must_start.then(|| Lane::new(1, piece_bytes, false))?;
        }
        let suits = |lane: &Lane| lane.slot_bytes >= piece_bytes && !lane.pinned_by.is_some_and(Gpu::was_reset);
        let lane = self.idle.pop().filter(suits).or_else(|| {
            let slot_bytes = piece_bytes.max(settings::NETWORK_PIECE_BYTES.bytes()).next_multiple_of(PAGE_BYTES);
            let mut lane = Lane::new(DEPTH, slot_bytes, true)?;
            let pinned = gpu.pin(lane.slot(0), DEPTH * slot_bytes);
            let pinned = pinned.inspect_err(|error| explain!("network messages pass unpinned memory: {error}"));
            lane.pinned_by = pinned.ok().map(|_| gpu);
            Some(lane)
        })?;
        self.lent += 1;
        Some(lane)
    }

    pub fn give_back(&mut self, lane: Lane) {
        if lane.is_pooled {
            self.lent -= 1;
            self.idle.push(lane);
        }
    }
}
