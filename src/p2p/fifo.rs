//! The staged route. The two ranks each run a pipeline, joined by a FIFO of chunks: in the sender's host memory, or in a
//! ring of the receiver's device memory if only the owner's GPU can reach each of the two buffers.

use crate::device::{Error, Result};
use crate::engine::{Block, DeviceAddress, Engine, Reach};
use crate::engine::{Buffer, Chunk, DEPTH, End, Memory, Pipeline, Place, Supply};
use crate::node::{Lease, SharedAddress};
use crate::shm::{Attached, Posted, Process};
use crate::{node, settings, stats};
use bytemuck::{Pod, Zeroable};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const CHUNK_BYTES: usize = 512 << 10;
const MOST_SHORT_PIECES: usize = 6;
const NOT_SHARED: usize = usize::MAX;
const IN_RING: usize = usize::MAX - 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Slot {
    bytes: usize,
    /// In the tail of the sender's segment.
    offset: usize,
    /// Where an engine cannot pin the segment: its id, and its own pinned memory that the data was downloaded to.
    engine: usize,
    private_address: usize,
}

#[repr(C)]
pub struct Fifo {
    pub filled: AtomicUsize,
    pub emptied: AtomicUsize,
    /// The engine whose private memory the receiver can read, which saves the sender a copy into its segment.
    pulls_from: AtomicUsize,
    slots: [Posted<Slot>; DEPTH],
    /// Zero if there is no ring.
    ring_chunk_bytes: AtomicUsize,
    ring: Posted<SharedAddress>,
}

/// Device memory for the chunks of one message.
pub struct DeviceRing {
    block: Block,
    shared: SharedAddress,
    chunk_bytes: usize,
    counted_bytes: usize,
}

/// Of the rings that share one half of the pool.
static RING_BYTES: AtomicUsize = AtomicUsize::new(0);

impl DeviceRing {
    /// A message this short is one chunk.
    pub const SHORT_BYTES: usize = 1 << 20;
    /// They fill an arena.
    const MOST_BYTES: usize = 15 << 20;
    const LEAST_BYTES: usize = 256 << 10;

    /// How much a further ring should take: each leaves as much again for those to come.
    pub fn share_of_pool() -> usize {
        (settings::SCRATCH_BYTES.bytes() / 2).saturating_sub(RING_BYTES.load(Relaxed)) / 2
    }

    /// Where the two ranks take turns on the GPU, each lap of the ring costs two. So one ring may have half of the pool.
    pub fn new(engine: &'static Engine, message_bytes: usize, takes_turns: bool) -> Option<DeviceRing> {
        let half = settings::SCRATCH_BYTES.bytes() / 2 / (DEPTH * 256) * (DEPTH * 256);
        let long = (takes_turns && message_bytes.min(half) > Self::MOST_BYTES).then(|| engine.scratch(half)).flatten();
        let room = if long.is_some() { half } else { Self::share_of_pool().clamp(Self::LEAST_BYTES, Self::MOST_BYTES) };
        let is_one_chunk = message_bytes <= room.min(Self::SHORT_BYTES);
        let chunk_bytes = if is_one_chunk {
            message_bytes
        } else {
            message_bytes.div_ceil(DEPTH).max(Self::SHORT_BYTES / 2).min(room / DEPTH).next_multiple_of(256)
        };
        let bytes = message_bytes.min(DEPTH * chunk_bytes);
        let counted_bytes = if long.is_some() { 0 } else { bytes };
        let block = long.or_else(|| engine.scratch(bytes))?;
        let shared =
            Some(node::share(&DeviceAddress::locate(block.address())?.ok()?)).filter(|it| it.can_be_mapped(bytes))?;
        RING_BYTES.fetch_add(counted_bytes, Relaxed);
        Some(DeviceRing { block, shared, chunk_bytes, counted_bytes })
    }
}

impl Drop for DeviceRing {
    fn drop(&mut self) {
        RING_BYTES.fetch_sub(self.counted_bytes, Relaxed);
    }
}

/// What a receiver has learnt of a sender's private memory: the ids of engines.
#[derive(Default)]
pub struct PullTrial {
    tried: AtomicUsize,
    passed: AtomicUsize,
}

impl Fifo {
    /// The receiver calls this before it asks for staging, and gets its pipeline.
    pub fn open(
        &self,
        trial: &PullTrial,
        target: &Buffer,
        message_bytes: usize,
        ring: Option<&DeviceRing>,
    ) -> Pipeline {
        self.ring_chunk_bytes.store(ring.map_or(0, |ring| ring.chunk_bytes), Relaxed);
        ring.inspect(|ring| self.ring.set(ring.shared));
        self.pulls_from.store(trial.passed.load(Relaxed), Relaxed);
        self.filled.store(0, Relaxed);
        self.emptied.store(0, Relaxed);
        let in_ring = |ring: &DeviceRing| (ring.chunk_bytes, Supply::Ring(ring.block.address(), Reach::IntoOwnMemory));
        let (chunk_bytes, supply) = ring.map_or((CHUNK_BYTES, Supply::suiting(target)), in_ring);
        // SAFETY: the caller keeps the ring.
        unsafe { Pipeline::new(message_bytes, chunk_bytes, supply) }
    }

    /// The sender's pipeline, if the receiver has made a ring. It uses that for as long as the lease is kept, if it can.
    pub fn join_ring(&self, source: &Buffer) -> Option<(Pipeline, Option<Lease>)> {
        let (chunk_bytes @ 1.., ring) = (self.ring_chunk_bytes.load(Relaxed), self.ring.get()) else { return None };
        let engine = source.engine().filter(|_| source.side().is_some());
        let lease =
            engine.and_then(|engine| node::map(engine, &ring, source.bytes().min(chunk_bytes.saturating_mul(DEPTH))));
        let (chunk_bytes, supply) = match engine.zip(lease.as_ref().filter(|lease| lease.suits_kernels)) {
            Some((engine, lease)) => {
                (chunk_bytes, Supply::Ring(lease.address, Reach::of(true, ring.gpu != engine.info.identity)))
            }
            None => (chunk_bytes.min(piece_bytes(source)), Supply::suiting(source)),
        };
        // SAFETY: the mapping holds the chunks.
        Some((unsafe { Pipeline::new(source.bytes(), chunk_bytes, supply) }, lease))
    }
}

/// Short messages are cut up too, so that the two ranks work at the same time. The pieces come out alike, since a short
/// upload would wait for its turn on a time-sliced GPU.
fn piece_bytes(buffer: &Buffer) -> usize {
    if let Place::Array(..) = buffer.place() {
        // Each piece would cost a launch.
        return CHUNK_BYTES;
    }
    // There the CPU's copies set the pace, and each piece's calls into the runtime add to them.
    let is_private = buffer.engine().is_some_and(|engine| !engine.pins_in_place());
    let (bytes, least) = (buffer.bytes(), settings::STAGING_PIECE.bytes() * if is_private { 4 } else { 1 });
    let pieces = (bytes / least).clamp(1, MOST_SHORT_PIECES).max(bytes.div_ceil(CHUNK_BYTES));
    bytes.div_ceil(pieces).next_multiple_of(256)
}

pub fn sending_pipeline(source: &Buffer) -> Pipeline {
    // SAFETY: the supply is not in place.
    unsafe { Pipeline::new(source.bytes(), piece_bytes(source), Supply::suiting(source)) }
}

/// The sink of the sender's pipeline.
pub struct Producer<'a> {
    pub fifo: &'a Fifo,
    pub own: &'a Attached<Process>,
    pub source: &'a Buffer<'a>,
}

impl End for Producer<'_> {
    fn start(&mut self, chunk: &mut Chunk) -> Result<bool> {
        let (tail, private_address) = (self.own.tail(), chunk.address());
        let engine = self.source.engine().filter(|engine| !engine.pins_in_place()).map_or(0, |engine| engine.id());
        let is_pulled = engine != 0 && engine == self.fifo.pulls_from.load(Relaxed);
        if !(is_pulled || chunk.is_in_ring() || tail.contains(&private_address) || chunk.move_to_shared_memory()) {
            return Ok(false);
        }
        let offset = if chunk.is_in_ring() {
            IN_RING
        } else if is_pulled {
            NOT_SHARED
        } else {
            chunk.address() - tail.start
        };
        self.fifo.slots[chunk.number % DEPTH].set(Slot { bytes: chunk.bytes, offset, engine, private_address });
        self.fifo.filled.store(chunk.number + 1, Release);
        Ok(true)
    }

    fn has_ended(&mut self, chunk: &mut Chunk) -> Result<bool> {
        Ok(self.fifo.emptied.load(Acquire) > chunk.number)
    }
}

/// The source of the receiver's pipeline.
pub struct Consumer<'a> {
    pub fifo: &'a Fifo,
    pub sender: &'a Attached<Process>,
    pub trial: &'a PullTrial,
    pub target: &'a Buffer<'a>,
}

impl Consumer<'_> {
    /// It takes system calls, so it is done once for each engine of a sender.
    fn try_pulling(&self, Slot { engine, private_address, .. }: Slot) {
        let is_new = engine != 0 && settings::STAGING_PULL.is_on() && self.trial.tried.swap(engine, Relaxed) != engine;
        if is_new && self.sender.can_read(private_address) {
            [&self.trial.passed, &self.fifo.pulls_from].iter().for_each(|word| word.store(engine, Relaxed));
        }
    }

    /// The sender's chunk, if the target can be written from there at full speed.
    fn usable(&self, address: usize) -> Option<Memory> {
        let Some(engine) = self.target.engine() else { return Some(Memory::at(address)) };
        let memory = engine.pins_in_place().then(|| node::pin_staged(engine, self.sender, address))?;
        (memory.for_kernels.is_some() || matches!(self.target.place(), Place::Device(_))).then_some(memory)
    }
}

impl End for Consumer<'_> {
    fn start(&mut self, chunk: &mut Chunk) -> Result<bool> {
        if self.fifo.filled.load(Acquire) <= chunk.number {
            return Ok(false);
        }
        let slot = self.fifo.slots[chunk.number % DEPTH].get();
        if slot.offset == IN_RING && slot.bytes == chunk.bytes && chunk.is_in_ring() {
            return Ok(true);
        }
        chunk.leave_ring(Supply::suiting(self.target));
        let shared = self.sender.in_tail(slot.offset, slot.bytes);
        if !(1..=chunk.bytes).contains(&slot.bytes) || shared.is_none() != (slot.offset == NOT_SHARED) {
            return Err(Error::Unavailable("the sender's shared memory is corrupt".into()));
        }
        self.try_pulling(slot);
        if let Some(memory) = shared.and_then(|address| self.usable(address)) {
            // SAFETY: the sender leaves the chunk alone until `emptied` has passed it.
            unsafe { chunk.lend(memory, slot.bytes) };
            return Ok(true);
        }
        chunk.bytes = slot.bytes;
        if !chunk.allocate()? {
            return Ok(false);
        }
        // SAFETY: the sender has filled its chunk, and this one is new and as long.
        unsafe {
            match shared {
                Some(address) => chunk.data().as_mut_ptr().copy_from(address as _, slot.bytes),
                None => self
                    .sender
                    .read(slot.private_address, chunk.data())
                    .map(|()| stats::PULLED_BYTES.add(slot.bytes))?,
            }
        }
        // The sender need not wait for the upload, unless it waits for an earlier one.
        let _ = self.fifo.emptied.compare_exchange(chunk.number, chunk.number + 1, Release, Relaxed);
        Ok(true)
    }

    fn release(&mut self, chunk: &Chunk) {
        self.fifo.emptied.fetch_max(chunk.number + 1, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::{Reader, Writer};
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 48, ..crate::seeded() })]

        #[test]
        fn pieces_fit_a_chunk_and_the_last_is_not_short(bytes in prop_oneof![1..1usize << 20, 1..1usize << 25]) {
            // SAFETY: it is never read.
            let piece = piece_bytes(&unsafe { Buffer::new(Place::Host(0), bytes) });
            prop_assert!((1..=CHUNK_BYTES).contains(&piece));
            prop_assert!((bytes - 1) % piece >= piece.min(bytes) / 2);
        }

        #[test]
        fn what_fits_arrives_at_any_pace(bytes in 1..1usize << 21, room in 0..1usize << 21, mut pace: u64) {
            let (sent, mut received) = ((0..bytes).map(|at| (at % 251) as u8).collect::<Vec<_>>(), vec![255; room + 1]);
            // SAFETY: the vectors are that long, and a FIFO starts as all zero.
            let (source, target, fifo) = unsafe {
                let host = |data: *const u8, bytes| Buffer::new(Place::Host(data as usize), bytes);
                (&host(sent.as_ptr(), bytes), &host(received.as_mut_ptr(), room), &std::mem::zeroed::<Fifo>())
            };
            let (own, trial) = (Process::own().unwrap(), &PullTrial::default());
            let (mut sending, mut receiving) = (sending_pipeline(source), fifo.open(trial, target, bytes, None));
            pace = pace & !3 | 1;
            while !(sending.is_done() && receiving.is_done()) {
                pace = pace.rotate_left(1);
                match pace & 1 {
                    0 => sending.advance(&mut Reader(source), &mut Producer { fifo, own, source }),
                    _ => receiving.advance(&mut Consumer { fifo, sender: own, trial, target }, &mut Writer(target)),
                }.unwrap();
            }
            let (fitted, rest) = received.split_at(bytes.min(room));
            prop_assert!(fitted == &sent[..fitted.len()] && rest.iter().all(|byte| *byte == 255));
        }
    }
}
