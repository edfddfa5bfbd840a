//! The route through host memory, for data that no rank can copy directly. The sender fills chunks of a lane in its
//! segment while the receiver empties them.

use super::belt::{Belt, Belts};
use super::buffer::Buffer;
use super::door::Door;
use super::segment::SharedBytes;
use crate::device::{Error, Result};
use crate::{settings, stats};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

pub const CHUNK_BYTES: usize = 512 << 10;
/// So many messages can be staged at a time.
pub const LANES: usize = 3;
pub const CHUNKS_PER_LANE: usize = 3;

#[repr(C)]
pub struct StagingArea {
    lanes: [[SharedBytes<CHUNK_BYTES>; CHUNKS_PER_LANE]; LANES],
    /// For this rank alone, within one call.
    pub bounce: SharedBytes<CHUNK_BYTES>,
    pub door: Door,
}

/// The progress of one staged message.
#[repr(C)]
pub struct Lane {
    index: AtomicUsize,
    filled: AtomicUsize,
    emptied: AtomicUsize,
    lengths: [AtomicUsize; CHUNKS_PER_LANE],
    /// The edition of the sender's door that has admitted the receiver, or zero.
    admitted_by: AtomicU64,
    /// The first of the sender's twins, if the data stays in those. Else zero.
    twins: AtomicUsize,
}

impl Lane {
    /// The receiver calls this before it asks for staging.
    pub fn clear(&self, admitted_by: u64) {
        self.admitted_by.store(admitted_by, Relaxed);
        self.filled.store(0, Relaxed);
        self.emptied.store(0, Relaxed);
    }
}

/// One end of a staged message. With a belt the GPU's copies run beside each other and the CPU; without one each
/// copy has ended as soon as it has started.
#[derive(Default)]
pub struct Flow {
    belt: Option<Box<Belt>>,
    /// Chunks whose copy has started, and is known to have ended.
    started: usize,
    ended: usize,
    /// The bytes in the chunks that have started.
    bytes: usize,
    /// The receiver reads this sender's twins, and not the lane.
    is_pulled: bool,
}

/// Short messages are cut up too, so that the two ranks work at the same time. The pieces come out alike, since a
/// short upload would wait for its turn on a time-sliced GPU.
fn piece_bytes(buffer: &Buffer) -> usize {
    if buffer.array().is_some() {
        // Each piece would cost a launch.
        return CHUNK_BYTES;
    }
    // With twins the CPU's copies set the pace, and each piece's calls into the runtime add to them.
    let has_twins = buffer.device().is_some_and(|device| !device.gpu.runtime.shares_memory());
    let (bytes, least) = (buffer.bytes(), settings::STAGING_PIECE.bytes() * if has_twins { 4 } else { 1 });
    let pieces = (bytes / least).clamp(1, 2 * CHUNKS_PER_LANE).max(bytes.div_ceil(CHUNK_BYTES));
    bytes.div_ceil(pieces).next_multiple_of(256)
}

impl Flow {
    fn twin(&self, chunk: usize) -> Option<usize> {
        self.belt.as_ref()?.twin(chunk % CHUNKS_PER_LANE)
    }

    fn has_next_ended(&self) -> Result<bool> {
        let belt = self.belt.as_ref().filter(|_| self.ended < self.started);
        belt.map_or(Ok(self.ended < self.started), |belt| belt.has_ended(self.ended % CHUNKS_PER_LANE))
    }

    /// Starts the first download before the message is matched, if it can go to a twin and so needs no lane.
    pub fn fetch_ahead(&mut self, belts: &mut Belts, from: &Buffer) {
        self.belt = belts.take(from, 0);
        let (Some(belt), Some(twin), Some(device)) = (&self.belt, self.twin(0), from.device()) else { return };
        let length = piece_bytes(from).min(from.bytes());
        // SAFETY: the twin holds a piece, and is not used until the copy has ended.
        match unsafe { belt.start(0, twin, device.address, length, None) } {
            Ok(()) => (self.started, self.bytes) = (1, length),
            // `fill` tries again, and reports it.
            Err(_) => self.end(belts, false),
        }
    }

    /// The sender's step, which returns whether anything moved.
    pub fn fill(
        &mut self,
        belts: &mut Belts,
        lane: &Lane,
        chunks: (&StagingArea, usize),
        from: &Buffer,
    ) -> Result<bool> {
        let ((area, index), before, piece) = (chunks, (self.started, self.ended), piece_bytes(from));
        let emptied = lane.emptied.load(Acquire);
        if self.started == 0 {
            self.belt = belts.take(from, from.bytes());
        }
        if self.ended == 0 {
            let gpu = from.device().map_or(0, |device| std::ptr::from_ref(device.gpu) as usize);
            let pulled = self.twin(0).filter(|twin| area.door.open(gpu, *twin) == lane.admitted_by.load(Relaxed));
            self.is_pulled = pulled.is_some();
            lane.twins.store(pulled.unwrap_or(0), Relaxed);
            lane.index.store(index, Relaxed);
        }
        let is_copied = self.twin(0).is_some() && !self.is_pulled;
        let chunk = |number: usize| &area.lanes[index][number % CHUNKS_PER_LANE];

        // A twin is free as soon as its data is in the lane.
        let freed = if is_copied { self.ended } else { emptied };
        let mut length = 0;
        while self.bytes < from.bytes() && self.started.wrapping_sub(freed) < CHUNKS_PER_LANE {
            length = piece.min(from.bytes() - self.bytes);
            if let Some((belt, device)) = self.belt.as_ref().zip(from.device()) {
                let to = self.twin(self.started).unwrap_or(std::ptr::from_ref(chunk(self.started)) as usize);
                // SAFETY: the place is free, holds a piece, and is not used until the copy has ended.
                unsafe { belt.start(self.started % CHUNKS_PER_LANE, to, device.address + self.bytes, length, None) }?;
            } else {
                // SAFETY: the receiver has emptied this chunk, and waits for `filled`.
                length = from.read(self.bytes, unsafe { chunk(self.started).borrow() }.split_at_mut(length).0)?;
            }
            (self.started, self.bytes) = (self.started + 1, self.bytes + length);
            if self.belt.is_none() {
                break;
            }
        }

        if self.ended.wrapping_sub(emptied) < CHUNKS_PER_LANE && self.has_next_ended()? {
            if self.belt.is_some() {
                length = piece.min(from.bytes() - self.ended * piece);
            }
            if let Some(twin) = self.twin(self.ended).filter(|_| is_copied) {
                // SAFETY: the twin holds the piece. The receiver has emptied the chunk, and waits for `filled`.
                unsafe { chunk(self.ended).borrow().as_mut_ptr().copy_from_nonoverlapping(twin as *const u8, length) };
            }
            lane.lengths[self.ended % CHUNKS_PER_LANE].store(length, Relaxed);
            self.ended += 1;
            lane.filled.store(self.ended, Release);
        }
        Ok(before != (self.started, self.ended))
    }

    /// The receiver's step, which returns whether anything moved. It drops what does not fit. The areas are the sender's
    /// and its own.
    pub fn empty(
        &mut self,
        belts: &mut Belts,
        lane: &Lane,
        areas: (&StagingArea, &StagingArea),
        to: &Buffer,
    ) -> Result<bool> {
        let ((area, own), before) = (areas, (self.started, self.ended));
        let has_room =
            if self.started == 0 { !belts.has_lent_in_this_poll } else { self.started - self.ended < CHUNKS_PER_LANE };
        if has_room && self.started < lane.filled.load(Acquire) {
            let (slot, twins) = (self.started % CHUNKS_PER_LANE, lane.twins.load(Relaxed));
            let (chunks, length) = (area.lanes.get(lane.index.load(Relaxed)), lane.lengths[slot].load(Relaxed));
            // SAFETY: the sender has filled this chunk, and waits for `emptied`.
            let data = chunks.and_then(|chunks| unsafe { chunks[slot].borrow() }.get(..length));
            let mut data = data.ok_or_else(|| Error::Unavailable("the sender's shared memory is corrupt".into()))?;
            if self.started == 0 {
                // What is pulled can wait for its upload only in a twin.
                self.belt = belts.take(to, if twins == 0 { length } else { 0 });
            }
            if twins != 0 {
                let place = self.twin(slot).unwrap_or(std::ptr::from_ref(&own.bounce) as usize);
                // SAFETY: either holds a chunk. The twin's last copy has ended, and the other serves only this call.
                let place = unsafe { std::slice::from_raw_parts_mut(place as *mut u8, length) };
                area.door.read(twins.wrapping_add(slot * CHUNK_BYTES), place)?;
                stats::PULLED_BYTES.add(length);
                data = place;
            }
            self.upload(slot, &data[..length.min(to.bytes().saturating_sub(self.bytes))], to)?;
            (self.started, self.bytes) = (self.started + 1, self.bytes + length);
        }
        while self.has_next_ended()? {
            self.ended += 1;
        }
        let has_moved = before != (self.started, self.ended);
        if has_moved {
            lane.emptied.store(if self.twin(0).is_some() { self.started } else { self.ended }, Release);
        }
        Ok(has_moved)
    }

    /// The receiver's step for a parked message, which returns whether it has arrived. Where every small message is
    /// parked, the uploads of several overlap.
    pub fn unpark(&mut self, belts: &mut Belts, data: &[u8], to: &Buffer) -> Result<bool> {
        if self.started == 0 && !belts.has_lent_in_this_poll {
            self.belt = belts.take(to, 0);
            self.upload(0, &data[..data.len().min(to.bytes())], to)?;
            self.started = 1;
        }
        self.ended = self.has_next_ended()?.into();
        Ok(self.ended == 1)
    }

    fn upload(&self, slot: usize, data: &[u8], to: &Buffer) -> Result<()> {
        let Some((belt, device)) = self.belt.as_ref().zip(to.device()).filter(|_| !data.is_empty()) else {
            return to.write(self.bytes, data);
        };
        let from = belt.twin(slot).unwrap_or(data.as_ptr() as usize);
        if from != data.as_ptr() as usize {
            // SAFETY: the twin holds a chunk, and its last copy has ended.
            unsafe { data.as_ptr().copy_to(from as *mut u8, data.len()) };
        }
        // SAFETY: neither the twin nor the chunk is used again until the copy has ended.
        unsafe { belt.start(slot, device.address + self.bytes, from, data.len(), Some(&device.allocation)) }
    }

    /// Whether the receiver has taken all that the sender has put into the lane, or into its twins.
    pub fn has_drained(&self, lane: &Lane) -> bool {
        lane.emptied.load(Acquire) == self.ended
    }

    /// What the sender has staged, once the message has ended. A download ahead may have gone unused.
    pub fn bytes_sent(&self) -> usize {
        if self.ended == 0 { 0 } else { self.bytes }
    }

    pub fn has_carried(&self, bytes: usize) -> bool {
        self.bytes >= bytes && self.ended == self.started
    }

    /// Must come before the buffer goes back to its owner.
    #[inline]
    pub fn end(&mut self, belts: &mut Belts, has_succeeded: bool) {
        if let Some(belt) = self.belt.take() {
            belts.give_back(belt, has_succeeded && self.ended == self.started);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::Place;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn pieces_fit_a_chunk_and_the_last_is_not_short(bytes in prop_oneof![1..1usize << 20, 1..1usize << 25]) {
            // SAFETY: it is never read.
            let piece = piece_bytes(&unsafe { Buffer::new(Place::Host(0), bytes) });
            prop_assert!((1..=CHUNK_BYTES).contains(&piece));
            prop_assert!((bytes - 1) % piece >= piece.min(bytes) / 2);
        }
    }
}
