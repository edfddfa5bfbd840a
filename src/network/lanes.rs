//! The host memory through which long messages pass. A lane serves one message, with a slot for each piece in flight.

use crate::device::Gpu;
use crate::{explain, settings};
use std::alloc::{self, Layout};

const PAGE_BYTES: usize = 4096;
/// One slot is being copied and one is on the wire, while the handshakes of the others overlap those.
pub const DEPTH: usize = 4;

pub struct Lane {
    start: usize,
    slot_bytes: usize,
    pub slots: usize,
    is_pooled: bool,
    pinned_by: Option<&'static Gpu>,
}

impl Lane {
    fn layout(&self) -> Layout {
        Layout::from_size_align(self.slots * self.slot_bytes, PAGE_BYTES).expect("the parameter bounds a slot")
    }

    fn new(slots: usize, slot_bytes: usize, is_pooled: bool) -> Option<Lane> {
        let mut lane = Lane { start: 0, slot_bytes, slots, is_pooled, pinned_by: None };
        // SAFETY: a piece is never empty.
        lane.start = unsafe { alloc::alloc(lane.layout()) } as usize;
        (lane.start != 0).then_some(lane)
    }

    pub fn slot(&self, index: usize) -> usize {
        self.start + index * self.slot_bytes
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if let Some(gpu) = self.pinned_by.filter(|gpu| gpu.is_alive()) {
            // Nothing is left to do about a failure here.
            let _ = gpu.enter().and_then(|_entered| gpu.runtime.unpin(self.start));
        }
        if self.start != 0 {
            // SAFETY: it was allocated with this layout, and no piece uses it any more.
            unsafe { alloc::dealloc(self.start as *mut u8, self.layout()) };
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
            let pinned = gpu.pin(lane.start, DEPTH * slot_bytes);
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
