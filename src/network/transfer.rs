//! One end of a range of bytes that crosses the network in pieces.

use crate::device::Result;
use crate::engine::{Buffer, Chunk, DEPTH, End, Pipeline, Place, Reader, Supply, Writer};
use crate::ompi::Ompi;
use crate::ompi::pieces::{Channel, FIRST_PIECE_TAG, Piece};
use crate::trace::{Route, Span, slow::Cause};
use crate::{settings, stats, warn};
use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::Relaxed};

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

    fn tag(&self, index: usize) -> c_int {
        FIRST_PIECE_TAG + (usize::from(self.serial) * TAGS_PER_TRANSFER + index % TAGS_PER_TRANSFER) as c_int
    }
}

/// How many transfers use pinned memory.
static PINNED: AtomicUsize = AtomicUsize::new(0);

pub struct Transfer {
    pub plan: Plan,
    buffer: Buffer<'static>,
    pub is_send: bool,
    channel: Channel,
    /// From its announcement on. Boxed, since a hundred thousand transfers may wait.
    running: Option<Box<Running>>,
    pub has_failed: Cell<bool>,
}

struct Running {
    pipeline: Pipeline,
    on_wire: [Option<Piece>; DEPTH],
    is_pinned: bool,
    _span: Span,
}

impl Drop for Running {
    fn drop(&mut self) {
        PINNED.fetch_sub(self.is_pinned.into(), Relaxed);
    }
}

// SAFETY: MPI's handles may be used from any thread.
unsafe impl Send for Transfer {}

impl Transfer {
    /// # Safety
    /// The channel stays valid until the transfer is done, and the plan lies within the buffer.
    pub unsafe fn new(plan: Plan, buffer: Buffer<'static>, channel: Channel, is_send: bool) -> Transfer {
        Transfer {
            plan,
            buffer: buffer.skip(plan.offset),
            is_send,
            channel,
            running: None,
            has_failed: Cell::new(false),
        }
    }

    pub fn is_done(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.pipeline.is_done())
    }

    fn start(&mut self, announce: impl FnOnce(&Plan) -> bool) -> Option<Box<Running>> {
        static SERIAL: AtomicU16 = AtomicU16::new(0);
        if self.is_send {
            self.plan.serial = SERIAL.fetch_add(1, Relaxed);
        }
        announce(&self.plan).then_some(())?;
        let may_pin = || {
            PINNED
                .fetch_update(Relaxed, Relaxed, |n| (n < settings::NETWORK_PIPELINES.bytes()).then_some(n + 1))
                .is_ok()
        };
        let supply = match (self.buffer.place(), self.buffer.engine()) {
            (Place::Host(start), _) => Supply::InPlace(*start),
            (_, Some(engine)) if may_pin() => Supply::Pinned(engine),
            _ => Supply::Pageable,
        };
        // SAFETY: the buffer holds the plan's bytes.
        let pipeline = unsafe { Pipeline::new(self.plan.bytes, self.plan.piece_bytes, supply) };
        Some(Box::new(Running {
            pipeline,
            on_wire: Default::default(),
            is_pinned: matches!(supply, Supply::Pinned(_)),
            _span: Span::begin(c"ferry network", Route::Network, || self.plan.bytes),
        }))
    }

    /// Returns whether anything has moved.
    pub fn advance(&mut self, ompi: &Ompi, announce: impl FnOnce(&Plan) -> bool) -> bool {
        if self.running.is_none() {
            self.running = self.start(announce);
        }
        let Transfer { plan, buffer, is_send, channel, running: Some(running), has_failed } = self else {
            return false;
        };
        let (Running { pipeline, on_wire, .. }, has_failed) = (&mut **running, &*has_failed);
        let mut wire = Wire { ompi, plan, channel: *channel, on_wire, is_send: *is_send, has_failed };
        let advanced = if *is_send {
            pipeline.advance(&mut Persisting(Reader(buffer), has_failed), &mut wire)
        } else {
            pipeline.advance(&mut wire, &mut Persisting(Writer(buffer), has_failed))
        };
        if pipeline.is_done() && buffer.engine().is_some() {
            stats::STAGED_BYTES.add(plan.bytes);
            Cause::Network.add(plan.bytes);
        }
        // Only the lack of memory comes this far, and may pass.
        advanced.inspect_err(|error| warn!("a message between nodes waits: {error}. Free some.")).unwrap_or(false)
    }
}

/// The network as an end. An empty piece tells the receiver that the sender has failed.
struct Wire<'a> {
    ompi: &'a Ompi,
    plan: &'a Plan,
    channel: Channel,
    on_wire: &'a mut [Option<Piece>; DEPTH],
    is_send: bool,
    has_failed: &'a Cell<bool>,
}

impl End for Wire<'_> {
    fn start(&mut self, chunk: &mut Chunk) -> Result<bool> {
        if !self.is_send && !chunk.allocate()? {
            return Ok(false);
        }
        let (address, tag) = (chunk.address(), self.plan.tag(chunk.number));
        // SAFETY: the chunk holds the piece, and keeps its memory until that has ended.
        let piece = unsafe {
            match self.is_send {
                true => self.channel.send(self.ompi, address, if self.has_failed.get() { 0 } else { chunk.bytes }, tag),
                false => self.channel.receive(self.ompi, address, chunk.bytes, tag),
            }
        };
        self.has_failed.update(|has_failed| has_failed || piece.is_none());
        self.on_wire[chunk.number % DEPTH] = piece;
        Ok(true)
    }

    fn has_ended(&mut self, chunk: &mut Chunk) -> Result<bool> {
        let piece = &mut self.on_wire[chunk.number % DEPTH];
        // SAFETY: the piece is forgotten once it has an answer.
        if let Some(bytes) = piece.as_mut().and_then(|piece| unsafe { piece.test(self.ompi) }) {
            self.has_failed.update(|has_failed| has_failed || (!self.is_send && bytes != chunk.bytes));
            *piece = None;
        }
        Ok(piece.is_none())
    }
}

/// A buffer's end that goes on without data after a failure, since the peer waits for every piece.
struct Persisting<'a, Inner>(Inner, &'a Cell<bool>);

impl<Inner> Persisting<'_, Inner> {
    fn note(&self, outcome: Result<bool>) -> bool {
        outcome.unwrap_or_else(|error| {
            warn!("a message between nodes failed: {error}. Check that its buffer is allocated and that long.");
            self.1.set(true);
            true
        })
    }
}

impl<Inner: End> End for Persisting<'_, Inner> {
    fn start(&mut self, chunk: &mut Chunk) -> Result<bool> {
        if !chunk.allocate()? {
            return Ok(false);
        }
        let started = if self.1.get() { Ok(true) } else { self.0.start(chunk) };
        Ok(self.note(started))
    }

    fn has_ended(&mut self, chunk: &mut Chunk) -> Result<bool> {
        let has_ended = self.0.has_ended(chunk);
        Ok(self.note(has_ended))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn pieces_are_even_and_within_the_limit(power in 0..33, odd in 1..1usize << 20) {
            let Plan { bytes, piece_bytes, .. } = Plan::new(0, (1usize << power) + odd);
            prop_assert!((1..=settings::NETWORK_PIECE_BYTES.bytes()).contains(&piece_bytes));
            prop_assert!(bytes.next_multiple_of(piece_bytes) - bytes < bytes.div_ceil(piece_bytes) * PIECE_ALIGNMENT);
        }
    }
}
