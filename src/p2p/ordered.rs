//! A message as steps on the streams of its two ranks.
//!
//! The sender lends a buffer that can be mapped, and waits until it has been read. Any other, and one whose send must not
//! wait for a receive, it copies to slots, chunk by chunk. The hosts count the chunks whose steps they have added.

use super::descriptor::{Access, Descriptor, Follows, SharedSteps};
use crate::engine::layout::Side;
use crate::engine::steps::{Step, Work};
use crate::engine::{Buffer, DeviceAddress, Place};
use crate::node::{self, Lease, SharedAddress};
use crate::ordered::{self, Expected, Held, OrderedStream, Slot, data_of, flag_of};
use crate::shm::prefetch_to_write;
use crate::stats;
use crate::worklist::Worklist;
use arrayvec::ArrayVec;
use bytemuck::Zeroable;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Shorter chunks are slower than a wait for the stream.
const LEAST_CHUNK_BYTES: usize = 64 << 10;

/// How one end of a message is ordered.
pub struct StreamOrder {
    pub stream: Arc<OrderedStream>,
    /// The send completes without a receive, however long it is.
    pub is_buffered: bool,
}

/// What both ends keep.
struct End {
    stream: Arc<OrderedStream>,
    is_captured: bool,
    own: Side,
    signal: u64,
    chunk_bytes: usize,
    /// How many chunks have their steps, and the batch of the last.
    chunks: usize,
    batch: u64,
    layout: Option<Held>,
}

impl End {
    fn new(stream: &Arc<OrderedStream>, is_captured: bool, buffer: &Buffer) -> Option<End> {
        let own = stream.prepare().filter(|engine| buffer.engine() == Some(engine)).and_then(|_| buffer.side())?;
        let layout =
            if let Place::Array(array, ..) = buffer.place() { Some(Held::Layout(array.layout.clone())) } else { None };
        Some(End { stream: stream.clone(), is_captured, own, signal: 0, chunk_bytes: 0, chunks: 0, batch: 0, layout })
    }

    /// The first one's flag must be cleared even if the receive has no room.
    fn chunks_in(&self, bytes: usize) -> usize {
        if self.chunk_bytes == 0 { 1 } else { bytes.div_ceil(self.chunk_bytes).max(1) }
    }

    /// The place of the next chunk in the own buffer, and its length.
    fn next_chunk(&self, bytes: usize) -> (Side, usize) {
        let offset = self.chunks * self.chunk_bytes;
        (self.own.skip(offset), self.chunk_bytes.min(bytes - offset))
    }

    fn finish(self, leases: impl IntoIterator<Item = Lease>) -> Launch {
        self.stream.hold(self.batch, self.is_captured, leases.into_iter().map(Held::Lease).chain(self.layout));
        Launch(self.stream, self.batch)
    }
}

/// A batch of a stream, after whose launch a request may complete.
pub struct Launch(Arc<OrderedStream>, u64);

pub fn complete_launched<Request: Copy>(
    waiting: &Worklist<(Request, Launch)>,
    complete: impl Fn(Request, bool),
) -> bool {
    waiting.poll(|item| {
        item.take_if(|(_, Launch(stream, batch))| stream.has_launched(*batch))
            .map(|(request, _)| complete(request, true))
            .is_some()
    })
}

pub struct Outgoing {
    end: End,
    slots: ArrayVec<Slot, 2>,
    bytes: usize,
    /// `None` if all of the data is in a slot, so that the send needs nothing of its receiver.
    expected: Option<Expected>,
}

impl Outgoing {
    /// Adds the first step.
    pub fn begin(
        stream: &Arc<OrderedStream>,
        is_captured: bool,
        buffer: &Buffer,
        is_lent: bool,
        is_copied: bool,
    ) -> Option<Outgoing> {
        let (mut end, bytes) = (End::new(stream, is_captured, buffer)?, buffer.bytes());
        let take = |bytes, least_bytes| stream.take_slot(bytes, least_bytes, 1, is_captured);
        let first = if is_lent {
            take(0, 0)
        } else {
            take(bytes, if is_copied { bytes } else { bytes.min(LEAST_CHUNK_BYTES) })
        }?;
        end.chunk_bytes = first.capacity();
        end.signal = ordered::new_signals(end.chunks_in(bytes));
        let second = (end.chunks_in(bytes) > 1).then(|| take(end.chunk_bytes, end.chunk_bytes)).flatten();
        let (slots, expected) = ([first].into_iter().chain(second).collect(), (!is_copied).then(ordered::expect));
        let mut outgoing = Outgoing { end, slots, bytes, expected };
        outgoing.add_chunk();
        Some(outgoing)
    }

    fn add_chunk(&mut self) {
        let (end, slot_count) = (&mut self.end, self.slots.len());
        let (slot, (from, bytes)) = (&mut self.slots[end.chunks % slot_count], end.next_chunk(self.bytes));
        let (mut batch, to) = (end.stream.batch(end.is_captured), Side::contiguous(data_of(slot.address())));
        if end.chunks >= slot_count {
            batch.barrier();
        }
        // SAFETY: the buffer is the application's until the stream has passed the send, and the slot holds a chunk.
        unsafe { batch.fill(slot, Work::Copy { to, from, bytes }, end.signal + end.chunks as u64) };
        (end.chunks, end.batch) = (end.chunks + 1, batch.number);
        stats::BOUNCED_BYTES.add(bytes);
    }

    pub fn is_copied(&self) -> bool {
        self.expected.is_none()
    }

    /// The data in its slot, and the launch that puts it there, if the send needs nothing else.
    pub fn copy(&self) -> Option<(Buffer<'static>, Launch)> {
        let at = self.is_copied().then(|| DeviceAddress::locate(data_of(self.slots[0].address())))??.ok()?;
        // SAFETY: the send keeps the slot for as long as the buffer.
        Some((unsafe { Buffer::new(Place::Device(at), self.bytes) }, Launch(self.end.stream.clone(), self.end.batch)))
    }

    pub fn stream(&self) -> &OrderedStream {
        &self.end.stream
    }

    pub fn describe(&self, descriptor: &Descriptor) {
        let End { ref stream, is_captured, signal, chunk_bytes, batch, .. } = self.end;
        let slots =
            std::array::from_fn(|index| self.slots.get(index).map_or_else(SharedAddress::zeroed, |slot| slot.shared));
        descriptor.steps.update(SharedSteps { signal, chunk_bytes, slot_count: self.slots.len(), slots });
        descriptor.fifo.filled.store(1, Relaxed);
        descriptor.fifo.emptied.store(0, Relaxed);
        let completion = stream.completion(batch).map(|completion| completion.share());
        descriptor.set_follows(if is_captured { Follows::CapturedSteps } else { Follows::Steps }, completion);
    }

    /// Adds the chunks that have a slot. Returns whether the receiver has added the steps of all that it takes.
    pub fn advance(&mut self, descriptor: &Descriptor) -> bool {
        if descriptor.access() == Access::InTurns {
            self.end.stream.note_shared_gpu();
        }
        let (chunks, emptied) = (
            self.end.chunks_in(descriptor.accepted_bytes.get().min(self.bytes)),
            descriptor.fifo.emptied.load(Acquire),
        );
        while self.end.chunks < chunks.min(emptied.saturating_add(self.slots.len())) {
            self.add_chunk();
            descriptor.fifo.filled.store(self.end.chunks, Release);
        }
        emptied >= chunks
    }

    /// The same send through slots, for a receiver that cannot map the buffer which was lent.
    pub fn in_chunks(self, buffer: &Buffer) -> Option<Outgoing> {
        let is_captured = self.end.is_captured;
        Outgoing::begin(&self.finish(true).0, is_captured, buffer, false, false)
    }

    /// `is_abandoned` if the receiver has added no step.
    pub fn finish(self, is_abandoned: bool) -> Launch {
        let Outgoing { mut end, slots, bytes, .. } = self;
        for slot in slots {
            if end.chunk_bytes == 0 && !is_abandoned {
                let mut batch = end.stream.batch(end.is_captured);
                batch.await_readers(slot);
                end.batch = batch.number;
            } else {
                end.stream.return_slot(slot, is_abandoned);
            }
        }
        stats::ORDERED.add((!is_abandoned).into());
        stats::IPC_BYTES.add(if is_abandoned { 0 } else { bytes });
        end.finish([])
    }
}

pub struct Incoming {
    end: End,
    /// The mappings of the sender's slots.
    slots: ArrayVec<Lease, 2>,
    /// The sender's buffer, if it is lent.
    lent: Option<(Side, [Option<Lease>; 2])>,
    bytes: usize,
    _expected: Expected,
}

impl Incoming {
    /// Maps what the steps will use, for `bytes` of the message. It adds none.
    pub fn begin(
        stream: &Arc<OrderedStream>,
        descriptor: &Descriptor,
        source: &SharedAddress,
        buffer: &Buffer,
        bytes: usize,
    ) -> Option<Incoming> {
        prefetch_to_write(&descriptor.fifo);
        let SharedSteps { signal, chunk_bytes, slot_count, slots } = descriptor.steps.get();
        let (end, engine) =
            (End::new(stream, descriptor.follows() == Follows::CapturedSteps, buffer)?, buffer.engine()?);
        let map = |slot: &SharedAddress| {
            node::map(engine, slot, data_of(0).checked_add(chunk_bytes)?)
                .filter(|lease| lease.suits_kernels && slot.owner == source.owner)
        };
        let slots =
            slots.get(..slot_count).filter(|slots| !slots.is_empty())?.iter().map(map).collect::<Option<_>>()?;
        let lend = || node::map_side(engine, source, || descriptor.source_layout.get(), bytes);
        let lent = if chunk_bytes == 0 { Some(lend()?) } else { None };
        Some(Incoming { end: End { signal, chunk_bytes, ..end }, slots, lent, bytes, _expected: ordered::expect() })
    }

    /// Adds the steps of the chunks that the sender has. Returns whether that was the last, after which the descriptor is
    /// the sender's again.
    pub fn advance(&mut self, descriptor: &Descriptor) -> bool {
        let (end, fifo) = (&mut self.end, &descriptor.fifo);
        let chunks = end.chunks_in(self.bytes);
        while end.chunks < chunks && end.chunks < fifo.filled.load(Acquire) {
            let (slot, (to, bytes)) = (self.slots[end.chunks % self.slots.len()].address, end.next_chunk(self.bytes));
            let (from, bytes) =
                self.lent.as_ref().map_or((Side::contiguous(data_of(slot)), bytes), |(side, _)| (*side, self.bytes));
            let (mut batch, awaited) =
                (end.stream.batch(end.is_captured), Some(end.signal.wrapping_add(end.chunks as u64)));
            // SAFETY: the buffer is the application's until the stream has passed the receive, and `finish` keeps the rest.
            unsafe {
                batch.push(Step {
                    flags: &[flag_of(slot, 0)],
                    awaited,
                    work: Work::Copy { to, from, bytes },
                    publishes: false,
                    signalled: Some(0),
                })
            };
            (end.chunks, end.batch) = (end.chunks + 1, batch.number);
            fifo.emptied.store(end.chunks, Release);
        }
        end.chunks == chunks
    }

    pub fn finish(self) -> Launch {
        stats::ORDERED.add(1);
        stats::IPC_BYTES.add(self.bytes);
        self.end.finish(self.slots.into_iter().chain(self.lent.into_iter().flat_map(|(_, leases)| leases).flatten()))
    }
}
