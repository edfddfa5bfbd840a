//! One end of a range of bytes that crosses the network in pieces.

use super::lanes::{DEPTH, Lane};
use crate::device::{Error, Reach, Result, Status};
use crate::ompi::Ompi;
use crate::ompi::pieces::{Channel, FIRST_PIECE_TAG, Piece};
use crate::transport::with_node;
use crate::transport::{Buffer, Completion, Place};
use crate::{settings, stats, warn};
use std::ffi::c_int;

/// Shorter pieces cost more in handshakes than they gain in overlap.
const LEAST_PIECE_BYTES: usize = 256 << 10;
const PIECE_ALIGNMENT: usize = 4096;
/// Pieces have tags of their own, since a communicator may let messages overtake each other.
const TAGS_PER_TRANSFER: usize = 256;

/// What both ends must agree on. The sender chooses it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Plan {
    pub offset: usize,
    pub bytes: usize,
    pub piece_bytes: usize,
    /// Tells apart the transfers that a sender has under way.
    pub serial: u16,
}

impl Plan {
    /// The pieces are even, so that the last is no sliver.
    pub fn new(offset: usize, bytes: usize) -> Plan {
        let most = (bytes / DEPTH).max(LEAST_PIECE_BYTES).min(settings::NETWORK_PIECE_BYTES.bytes());
        let even = bytes.div_ceil(bytes.div_ceil(most));
        Plan { offset, bytes, piece_bytes: even.next_multiple_of(PIECE_ALIGNMENT), serial: 0 }
    }

    fn pieces(&self) -> usize {
        self.bytes.div_ceil(self.piece_bytes)
    }

    /// The offset and length of a piece.
    fn piece(&self, index: usize) -> (usize, usize) {
        let start = index * self.piece_bytes;
        (self.offset + start, self.piece_bytes.min(self.bytes - start))
    }

    fn tag(&self, index: usize) -> c_int {
        FIRST_PIECE_TAG + (usize::from(self.serial) * TAGS_PER_TRANSFER + index % TAGS_PER_TRANSFER) as c_int
    }
}

/// Where a piece is. A sender's is copied and then on the wire, and a receiver's the other way round.
#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    Copying(Completion),
    OnWire(Piece),
}

pub struct Transfer {
    pub plan: Plan,
    pub buffer: Buffer,
    pub is_send: bool,
    channel: Channel,
    /// A host buffer has none, as its pieces go in place.
    pub lane: Option<Lane>,
    /// For each slot, its piece and how far that is.
    slots: [(usize, Stage); DEPTH],
    started: usize,
    pub has_failed: bool,
}

// SAFETY: a buffer may be used from any thread.
unsafe impl Send for Transfer {}

impl Transfer {
    /// # Safety
    /// The channel stays valid until the transfer is done, and the plan lies within the buffer.
    pub unsafe fn new(plan: Plan, buffer: Buffer, channel: Channel, is_send: bool) -> Transfer {
        Transfer {
            plan,
            buffer,
            is_send,
            channel,
            lane: None,
            slots: Default::default(),
            started: 0,
            has_failed: false,
        }
    }

    pub fn is_done(&self) -> bool {
        self.started == self.plan.pieces() && self.slots.iter().all(|(_, stage)| matches!(stage, Stage::Idle))
    }

    /// Returns whether anything has moved.
    pub fn advance(&mut self, ompi: &Ompi) -> bool {
        let slots = self.lane.as_ref().map_or(DEPTH, |lane| lane.slots);
        (0..slots).filter(|slot| self.advance_slot(ompi, *slot)).count() > 0
    }

    fn advance_slot(&mut self, ompi: &Ompi, slot: usize) -> bool {
        let (index, stage) = &mut self.slots[slot];
        let (index, pieces) = (*index, self.plan.pieces());
        let next = match stage {
            Stage::Idle if self.started == pieces => return false,
            Stage::Idle => {
                self.slots[slot].0 = self.started;
                self.started += 1;
                let copy = self.is_send.then(|| self.copy(slot)).flatten();
                copy.map_or_else(|| self.post(ompi, slot), Stage::Copying)
            }
            Stage::Copying(copy) => {
                match with_node(|node| node.status(copy)) {
                    Some(Status::Pending) => return false,
                    Some(Status::Done) => {}
                    _ => self.has_failed = true,
                }
                if self.is_send { self.post(ompi, slot) } else { Stage::Idle }
            }
            Stage::OnWire(piece) => {
                // SAFETY: the stage is replaced once it has an answer.
                let Some(bytes) = (unsafe { piece.test(ompi) }) else { return false };
                self.has_failed |= !self.is_send && bytes != self.plan.piece(index).1;
                (!self.is_send).then(|| self.copy(slot)).flatten().map_or(Stage::Idle, Stage::Copying)
            }
        };
        self.slots[slot].1 = next;
        true
    }

    /// Puts a slot's piece on the wire, or waits for it. An empty piece tells the receiver that the sender has failed.
    fn post(&mut self, ompi: &Ompi, slot: usize) -> Stage {
        let index = self.slots[slot].0;
        let ((offset, bytes), tag) = (self.plan.piece(index), self.plan.tag(index));
        let address = match (&self.lane, self.buffer.place()) {
            (Some(lane), _) => lane.slot(slot),
            (None, Place::Host(start)) => start + offset,
            (None, _) => unreachable!("a device buffer starts only with a lane"),
        };
        // SAFETY: the slot or the buffer holds the piece, and outlives the transfer.
        let piece = unsafe {
            match self.is_send {
                true => self.channel.send(ompi, address, if self.has_failed { 0 } else { bytes }, tag),
                false => self.channel.receive(ompi, address, bytes, tag),
            }
        };
        self.has_failed |= piece.is_none();
        piece.map_or(Stage::Idle, Stage::OnWire)
    }

    /// Copies between a slot and the device. `None` if there is nothing to wait for.
    fn copy(&mut self, slot: usize) -> Option<Completion> {
        let host = self.lane.as_ref().filter(|_| !self.has_failed)?.slot(slot);
        let (offset, bytes) = self.plan.piece(self.slots[slot].0);
        stats::STAGED_BYTES.add(bytes);
        let complain = |error: &Error| {
            warn!("a message between nodes failed: {error}. Check that its buffer is allocated and that long.")
        };
        let copy = self.start_copy(host, offset, bytes).inspect_err(complain);
        self.has_failed |= copy.is_err();
        copy.ok()?
    }

    fn start_copy(&self, host: usize, offset: usize, bytes: usize) -> Result<Option<Completion>> {
        if let (Some(device), None) = (self.buffer.device(), self.buffer.array()) {
            let ends = [host, device.address + offset];
            let [to, from] = if self.is_send { ends } else { [ends[1], ends[0]] };
            // SAFETY: the slot and the buffer stay as they are until the copy has ended.
            let queued = with_node(|node| unsafe { node.copy(device.gpu, to, from, bytes, Reach::RuntimeOnly) });
            if let Some(Ok(completion)) = queued {
                return Ok(Some(completion));
            }
        }
        // SAFETY: the slot is this long, and nothing else uses it now.
        let data = unsafe { std::slice::from_raw_parts_mut(host as *mut u8, bytes) };
        if self.is_send { self.buffer.read(offset, data).map(drop) } else { self.buffer.write(offset, data) }
            .map(|()| None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn pieces_cover_the_range_and_fit_a_slot(offset in 0..1usize << 40, power in 0..33, odd in 1..1usize << 20) {
            let plan = Plan::new(offset, (1usize << power) + odd);
            let mut end = offset;
            for (start, bytes) in (0..plan.pieces()).map(|index| plan.piece(index)) {
                prop_assert!(start == end && (1..=settings::NETWORK_PIECE_BYTES.bytes()).contains(&bytes));
                end += bytes;
            }
            prop_assert_eq!(end, offset + plan.bytes);
        }
    }
}
