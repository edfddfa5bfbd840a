//! The one way for data to pass through memory of ferry's: a source fills chunks, and a sink empties them, in order.
//!
//! Staging to a peer, the network, and blocking copies between any two buffers differ only in their ends.

use super::Reach;
use super::layout::Side;
use super::{Block, Buffer, Completion, Engine, Memory, Place, StreamKind};
use crate::device::{Error, Result, Stream};
use crate::settings;

/// The most chunks under way: one at each end, while the handshakes of the others overlap those.
pub const DEPTH: usize = 4;

/// Where the memory of chunks comes from.
#[derive(Clone, Copy, Default)]
pub enum Supply {
    /// One end is this host memory, and the other works on it directly.
    InPlace(usize),
    /// The engine's pinned pool. While that is used up, one pageable chunk at a time, so that no transfer stands still.
    Pinned(&'static Engine),
    /// Device memory at this address, with room for `DEPTH` chunks, which take its places in turn.
    Ring(usize, Reach),
    /// One chunk at a time.
    #[default]
    Pageable,
}

impl Supply {
    /// For a pipeline with this buffer at one end.
    pub fn suiting(buffer: &Buffer) -> Supply {
        buffer.engine().map_or(Supply::Pageable, Supply::Pinned)
    }
}

/// A copy on a GPU, which is waited for if it is dropped unfinished.
struct Queued {
    engine: &'static Engine,
    /// `None` if the queue has chosen it.
    stream: Option<Stream>,
    completion: Completion,
    has_ended: bool,
    _scratch: Option<Block>,
}

impl Queued {
    fn wait(&mut self) -> Result<()> {
        self.has_ended = true;
        self.stream
            .map_or_else(|| self.completion.wait(), |stream| self.engine.call(|runtime| runtime.synchronize(stream)))
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        if !self.has_ended && self.engine.is_alive() {
            // A failure has been reported, or is of data that nobody wants.
            let _ = self.wait();
        }
    }
}

pub struct Chunk {
    /// They count from zero.
    pub number: usize,
    pub offset: usize,
    /// A source may shorten it.
    pub bytes: usize,
    memory: Option<Memory>,
    /// Before the block, which it uses.
    queued: Option<Queued>,
    block: Option<Block>,
    supply: Supply,
    /// Its memory is a ring's.
    reach: Option<Reach>,
    is_alone: bool,
    /// Its copies are waited for at once, which saves them a flag.
    is_blocking: bool,
}

impl Chunk {
    /// Gets memory from the pipeline's supply, unless it has some. False: not yet.
    pub fn allocate(&mut self) -> Result<bool> {
        let pinned = match self.supply {
            _ if self.memory.is_some() => return Ok(true),
            Supply::InPlace(start) => {
                self.memory = Some(Memory::at(start + self.offset));
                return Ok(true);
            }
            Supply::Ring(..) => unreachable!("a ring's chunk starts with its memory"),
            Supply::Pinned(engine) => engine.pinned(self.bytes),
            Supply::Pageable => None,
        };
        self.block = pinned.map(Ok).or_else(|| self.is_alone.then(|| Block::pageable(self.bytes))).transpose()?;
        self.memory = self.block.as_ref().map(|block| block.memory);
        Ok(self.memory.is_some())
    }

    /// For a source that has the data in memory of its own.
    ///
    /// # Safety
    /// The memory holds `bytes` until the source is told to `release` the chunk, or the pipeline is dropped.
    pub unsafe fn lend(&mut self, memory: Memory, bytes: usize) {
        (self.memory, self.bytes, self.reach) = (Some(memory), bytes.min(self.bytes), None);
    }

    pub fn is_in_ring(&self) -> bool {
        self.reach.is_some()
    }

    /// For a source whose data is not in the ring after all.
    pub fn leave_ring(&mut self, supply: Supply) {
        (self.memory, self.reach, self.supply) = (None, None, supply);
    }

    /// Moves a filled chunk to shared memory. False: not yet.
    pub fn move_to_shared_memory(&mut self) -> bool {
        let Some(block) = Block::shared(self.bytes) else { return false };
        // SAFETY: both are that long.
        unsafe { (block.address() as *mut u8).copy_from(self.address() as _, self.bytes) };
        (self.memory, self.block) = (Some(block.memory), Some(block));
        true
    }

    /// Panics unless the chunk has memory.
    pub fn address(&self) -> usize {
        self.memory.expect("a source gives its chunk memory").address
    }

    /// # Safety
    /// Nothing else uses the chunk's memory now.
    pub unsafe fn data(&mut self) -> &mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.address() as *mut u8, self.bytes) }
    }

    fn queued_bytes(&self) -> usize {
        if self.queued.is_some() && !self.is_in_ring() { self.bytes } else { 0 }
    }

    fn has_copy_ended(&mut self) -> Result<bool> {
        let Some(queued) = &mut self.queued else { return Ok(true) };
        if self.is_blocking {
            queued.wait()?;
        } else if let Some(succeeded) = queued.completion.outcome() {
            succeeded.then_some(()).ok_or_else(|| Error::Unavailable("a copy on its device failed".into()))?;
            queued.has_ended = true;
        }
        Ok(self.queued.take_if(|queued| queued.has_ended).is_some())
    }
}

/// A source or a sink. Each call gets the oldest chunk that it has not said yes to.
pub trait End {
    /// Begins to fill or to empty a chunk. False: not yet. A source must first `allocate` or `lend` the memory.
    fn start(&mut self, chunk: &mut Chunk) -> Result<bool>;

    /// It may be asked again after it has said yes.
    fn has_ended(&mut self, chunk: &mut Chunk) -> Result<bool> {
        chunk.has_copy_ended()
    }

    /// Tells a source that the sink has emptied a chunk.
    fn release(&mut self, _chunk: &Chunk) {}
}

#[derive(Default)]
pub struct Pipeline {
    /// The chunk with number `n` is at `n % DEPTH`.
    chunks: [Option<Chunk>; DEPTH],
    /// How many chunks the source has started, the sink has started, and the sink has ended.
    filling: usize,
    emptying: usize,
    emptied: usize,
    /// Of the chunks that have started.
    started_bytes: usize,
    bytes: usize,
    chunk_bytes: usize,
    supply: Supply,
    is_backward: bool,
    is_blocking: bool,
    /// The bytes that a GPU has copied to or from the host while the caller went on.
    pub queued_bytes: usize,
    /// The bytes that have passed through a ring.
    pub ring_bytes: usize,
}

impl Pipeline {
    /// # Safety
    /// A supply in place holds `bytes`, and a ring its chunks, for as long as the pipeline lives.
    pub unsafe fn new(bytes: usize, chunk_bytes: usize, supply: Supply) -> Pipeline {
        Pipeline { bytes, chunk_bytes, supply, ..Pipeline::default() }
    }

    pub fn is_done(&self) -> bool {
        self.started_bytes == self.bytes && self.emptied == self.filling
    }

    /// Has the source start one more chunk, and returns whether it did.
    pub fn fill(&mut self, source: &mut impl End) -> Result<bool> {
        let bytes = self.chunk_bytes.min(self.bytes - self.started_bytes);
        if bytes == 0 || self.filling - self.emptied == DEPTH {
            return Ok(false);
        }
        let offset = if self.is_backward { self.bytes - self.started_bytes - bytes } else { self.started_bytes };
        let (number, supply, is_alone, is_blocking) =
            (self.filling, self.supply, self.filling == self.emptied, self.is_blocking);
        let (memory, reach) = match supply {
            Supply::Ring(start, reach) => (Some(Memory::at(start + number % DEPTH * self.chunk_bytes)), Some(reach)),
            _ => (None, None),
        };
        let mut chunk =
            Chunk { number, offset, bytes, memory, queued: None, block: None, supply, reach, is_alone, is_blocking };
        let has_started = source.start(&mut chunk)?;
        if has_started {
            (self.filling, self.started_bytes) = (number + 1, self.started_bytes + chunk.bytes);
            self.queued_bytes += chunk.queued_bytes();
            self.ring_bytes += chunk.reach.map_or(0, |_| chunk.bytes);
            self.chunks[number % DEPTH] = Some(chunk);
        }
        Ok(has_started)
    }

    /// Does what can be done now, for a few chunks at most, and returns whether that was anything.
    pub fn advance(&mut self, source: &mut impl End, sink: &mut impl End) -> Result<bool> {
        let before = (self.filling, self.emptying, self.emptied);
        for _ in 0..DEPTH {
            let has_filled = self.fill(source)?;
            while let Some(chunk) = self.chunks[self.emptying % DEPTH].as_mut().filter(|_| self.emptying < self.filling)
                && source.has_ended(chunk)?
                && sink.start(chunk)?
            {
                self.queued_bytes += chunk.queued_bytes();
                self.emptying += 1;
            }
            while let Some(chunk) = self.chunks[self.emptied % DEPTH].as_mut().filter(|_| self.emptied < self.emptying)
                && sink.has_ended(chunk)?
            {
                source.release(chunk);
                self.chunks[self.emptied % DEPTH] = None;
                self.emptied += 1;
            }
            if !has_filled {
                break;
            }
        }
        Ok(before != (self.filling, self.emptying, self.emptied))
    }

    /// Blocks until all has arrived, for ends that need no other process. It may start with the last chunk.
    pub(super) fn run(mut self, source: &mut impl End, sink: &mut impl End, is_backward: bool) -> Result<()> {
        (self.is_backward, self.is_blocking) = (is_backward, self.bytes <= self.chunk_bytes);
        while !self.is_done() {
            if !self.advance(source, sink)?
                && let Some(oldest) = &mut self.chunks[self.emptied % DEPTH]
            {
                oldest.queued.take().map_or(Ok(()), |mut queued| queued.wait())?;
            }
        }
        Ok(())
    }
}

/// A buffer as a source.
pub struct Reader<'a>(pub &'a Buffer<'a>);

/// A buffer as a sink. It drops what does not fit.
pub struct Writer<'a>(pub &'a Buffer<'a>);

/// A function of an offset and a chunk's data as an end. As a source it fills all of each chunk.
pub struct Callback<Function>(pub Function);

impl End for Reader<'_> {
    fn start(&mut self, chunk: &mut Chunk) -> Result<bool> {
        if chunk.is_in_ring() {
            return chunk.queue_in_ring(self.0, true);
        }
        let has_memory = chunk.allocate()?;
        if has_memory && chunk.queue(self.0, true).is_none() {
            // SAFETY: the chunk has that room.
            chunk.bytes = unsafe { self.0.exchange(true, chunk.offset, chunk.address(), chunk.bytes) }?;
        }
        if chunk.bytes == 0 { Err(Error::Unavailable("its buffer is too short".into())) } else { Ok(has_memory) }
    }
}

impl End for Writer<'_> {
    fn start(&mut self, chunk: &mut Chunk) -> Result<bool> {
        if chunk.is_in_ring() {
            return chunk.queue_in_ring(self.0, false);
        }
        if chunk.queue(self.0, false).is_none() {
            // SAFETY: the chunk holds that much.
            unsafe { self.0.exchange(false, chunk.offset, chunk.address(), chunk.bytes) }?;
        }
        Ok(true)
    }
}

impl<Function: FnMut(usize, &mut [u8]) -> Result<()>> End for Callback<Function> {
    fn start(&mut self, chunk: &mut Chunk) -> Result<bool> {
        if !chunk.allocate()? {
            return Ok(false);
        }
        // SAFETY: it is this end's turn.
        (self.0)(chunk.offset, unsafe { chunk.data() }).map(|()| true)
    }
}

impl Chunk {
    /// The caller flushes, so that the copies of many short messages start together.
    fn queue_in_ring(&mut self, buffer: &Buffer, is_read: bool) -> Result<bool> {
        let bytes = self.bytes.min(buffer.bytes().saturating_sub(self.offset));
        if let Some((engine, reach)) = buffer.engine().zip(self.reach).filter(|_| bytes > 0) {
            // SAFETY: the ring outlives its pipeline, which waits for the copy.
            let completion = unsafe { buffer.queue_exchange(is_read, self.offset, self.address(), bytes, reach) }?;
            self.queued = Some(Queued { engine, stream: None, completion, has_ended: false, _scratch: None });
        }
        Ok(true)
    }

    /// Queues the copy between the chunk and its part of a buffer, if that pays and the GPU takes it.
    fn queue(&mut self, buffer: &Buffer, is_read: bool) -> Option<()> {
        let (engine, memory) = (buffer.engine()?, self.memory?);
        let bytes = Some(self.bytes.min(buffer.bytes().saturating_sub(self.offset))).filter(|bytes| *bytes > 0)?;
        let (mut scratch, mut used) = (None, Stream::default());
        let completion = if let Place::Device(at) = buffer.place() {
            // Without IPC every message comes this way, so that even short ones gain from overlapping each other.
            let pays = buffer.bytes() >= settings::STAGING_PIECE.bytes() || !engine.pins_in_place();
            (pays && settings::MEMCPY_ASYNC.is_on() && !self.is_blocking && !at.allocation.lives_on_host)
                .then_some(())?;
            let address = at.address + self.offset;
            // SAFETY: the chunk keeps its memory until the copy has ended, and the buffer outlives the pipeline.
            engine.submit(if is_read { StreamKind::Download } else { StreamKind::Upload }, |stream| unsafe {
                used = stream;
                if is_read {
                    engine.runtime.copy_async(memory.address, address, bytes, stream)
                } else {
                    engine.start_upload(&at.allocation, address, memory.address, bytes, stream)
                }
            })
        } else {
            let side = buffer.side()?.skip(self.offset);
            // A kernel that cannot address the chunk works on device memory in its place.
            let packed = memory.for_kernels.or_else(|| Some(scratch.insert(engine.scratch(bytes)?).address()))?;
            // SAFETY: as above.
            engine.submit(StreamKind::Main, |stream| unsafe {
                used = stream;
                let copy =
                    |to, from| scratch.as_ref().map_or(Ok(()), |_| engine.runtime.copy_async(to, from, bytes, stream));
                let queued = if is_read {
                    engine
                        .launch_pack(Side::contiguous(packed), side, bytes, stream)
                        .and_then(|()| copy(memory.address, packed))
                } else {
                    copy(packed, memory.address)
                        .and_then(|()| engine.launch_pack(side, Side::contiguous(packed), bytes, stream))
                };
                queued.inspect_err(|_| drop(engine.runtime.synchronize(stream)))
            })
        };
        self.queued = Some(Queued {
            engine,
            stream: Some(used),
            completion: completion.ok()?,
            has_ended: false,
            _scratch: scratch,
        });
        if !self.is_blocking {
            engine.flush();
        }
        Some(())
    }
}
