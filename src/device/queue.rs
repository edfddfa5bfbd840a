//! Asynchronous work on one GPU. Work is added, then flushed together; its end shows on a `Board` with no further call.

use super::batches::Batches;
use super::board::{Board, Mark};
use super::gpu::Gpu;
use super::release;
use super::ring::Ring;
use super::runtime::{Backend, Error, Result, Stream};
use crate::{explain, settings, stats, warn};

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// The kernel moves single bytes when the two ends are not even aligned alike to four, which is slow past this size.
const MOST_MISALIGNED_BYTES: usize = 64 << 10;
const LONG_COPY_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Both ends can be addressed by this GPU's kernels, and the target is its own memory.
    IntoOwnMemory,
    /// Both can be addressed, and the target is on a peer or in pinned host memory.
    OutOfDevice,
    /// An end is pageable, managed, or on a device to which peer access may be off.
    RuntimeOnly,
}

pub struct Queue {
    pub gpu: &'static Gpu,
    board: &'static Board,
    /// `None` if it could not be pinned: a flush then waits for the work.
    board_address: Option<usize>,
    /// Long copies take turns on the two, so that one runs in the gap between two of the other. All else uses the first.
    batches: [Batches; 2],
    long_copies: usize,
    /// The resident kernel has a stream to itself, so that other work does not wait for it to leave.
    resident_stream: Option<Stream>,
    ring: Option<Ring>,
    /// The GPU has been too busy so far to load the copy kernel.
    awaits_kernel: bool,
    /// Made at their first use: a blocking stream, whose batches are empty, and one for work that waits for others.
    after_default_stream: Option<Batches>,
    waiting: Option<Batches>,
    /// The number of the first job and batch.
    first: u64,
    /// Keeps the board mapped.
    board_owner: Option<Box<dyn Send>>,
}

impl Queue {
    /// `board` may have served an earlier queue on a device that was since reset.
    pub fn new(gpu: &'static Gpu, board: &'static Board, board_owner: Box<dyn Send>) -> Queue {
        // Numbers only grow, so that an old mark still reads as done.
        static QUEUES_MADE: AtomicU64 = AtomicU64::new(0);
        let first = QUEUES_MADE.fetch_add(1, Relaxed) << 44;
        board.has_failed.0.store(0, Release);

        let create_stream = || gpu.enter().and_then(|_entered| gpu.runtime.create_stream()).ok();
        let batches = [0, 1].map(|index| {
            Batches::new(gpu.can_keep_handles().then(create_stream).flatten().unwrap_or_default(), board, index, first)
        });
        let board_address = gpu.can_keep_handles().then(|| Queue::pin(gpu, board)).flatten();
        let wants_resident =
            settings::RESIDENT.or_auto(gpu.runtime.backend() == Backend::Cuda) && board_address.is_some();
        let resident_stream = wants_resident.then(create_stream).flatten();
        let awaits_kernel = settings::KERNELS.is_on();
        let mut queue = Queue {
            gpu,
            board,
            board_address,
            batches,
            long_copies: 0,
            resident_stream,
            ring: None,
            awaits_kernel,
            after_default_stream: None,
            waiting: None,
            first,
            board_owner: Some(board_owner),
        };
        queue.load_kernel();
        queue
    }

    #[cold]
    fn load_kernel(&mut self) {
        let Some(address) = self.board_address.filter(|_| self.awaits_kernel) else {
            return self.awaits_kernel = false;
        };
        let stream = self.resident_stream.unwrap_or(self.batches[0].stream);
        let ring = Ring::new(self.gpu, self.board, address, stream, self.resident_stream.is_some(), self.first);
        self.awaits_kernel = matches!(ring, Err(Error::Busy));
        let explain =
            |error: &_| explain!("the runtime makes every copy, since the copy kernel is not usable: {error}");
        if !self.awaits_kernel {
            self.ring = ring.inspect_err(explain).ok();
        }
    }

    fn pin(gpu: &Gpu, board: &Board) -> Option<usize> {
        let address = std::ptr::from_ref(board) as usize;
        let pin = || gpu.pin(address, size_of::<Board>());
        // Memory may stay pinned through a device reset.
        let pinned = pin().or_else(|error| gpu.runtime.unpin(address).map_err(|_| error).and_then(|()| pin()));
        pinned.inspect_err(|error| explain!("copies will block, since no memory can be pinned: {error}")).ok()
    }

    fn all_batches(&self) -> impl Iterator<Item = &Batches> {
        self.batches.iter().chain(&self.after_default_stream).chain(&self.waiting)
    }

    fn streams(&self) -> impl Iterator<Item = Stream> {
        self.all_batches().map(|batches| batches.stream).chain(self.resident_stream)
    }

    /// Whether a copy added and flushed now would start without a launch, or without one behind earlier work.
    pub fn is_cheap_to_start(&self) -> bool {
        self.ring.as_ref().is_some_and(|ring| ring.is_resident) || self.batches[0].is_idle()
    }

    /// True after a failure too, since the ring will never empty.
    pub fn has_room(&mut self) -> bool {
        self.ring.as_mut().is_none_or(Ring::has_room) || self.board.has_failed()
    }

    /// Adds a copy, in no order with other work.
    ///
    /// # Safety
    /// Both ends stay valid until the mark is done, and `reach` is true of them.
    pub unsafe fn copy(&mut self, to: usize, from: usize, bytes: usize, reach: Reach) -> Result<Mark> {
        self.require_health()?;
        let limit = if (to ^ from).is_multiple_of(4) { usize::MAX } else { MOST_MISALIGNED_BYTES };
        let suits_kernel = reach != Reach::RuntimeOnly && bytes <= limit.min(settings::KERNEL_LIMIT.bytes());
        if self.awaits_kernel && suits_kernel {
            self.load_kernel();
        }
        if let Some(ring) = self.ring.as_mut().filter(|_| suits_kernel)
            && ring.has_room()
        {
            // An AMD GPU promises that ordinary memory is coherent only once the kernel has ended. This may fail, and
            // so comes first: a job in the ring cannot be taken back.
            let batch = (!ring.is_resident).then(|| self.batches[0].add(self.gpu, |_| Ok(()))).transpose()?;
            let job = ring.push(to, from, bytes as u32, reach == Reach::OutOfDevice);
            return Ok(batch.unwrap_or(job));
        }
        stats::DRIVER_COPIES.add(1);
        let is_long = bytes >= LONG_COPY_BYTES;
        self.long_copies += usize::from(is_long);
        let (gpu, batches) = (self.gpu, &mut self.batches[if is_long { self.long_copies % 2 } else { 0 }]);
        // SAFETY: the caller's promise.
        batches.add(gpu, |stream| unsafe {
            gpu.runtime.copy_async(to, from, bytes, stream).or_else(|_| gpu.copy(to, from, bytes))
        })
    }

    /// Adds whatever `work` puts on the stream. Such work runs in the order in which it is added.
    pub fn enqueue(&mut self, work: impl FnOnce(Stream) -> Result<()>) -> Result<Mark> {
        self.require_health().and_then(|()| self.batches[0].add(self.gpu, work))
    }

    /// As `enqueue`, on a stream of its own, since the work begins with waits that nothing else should share.
    pub fn enqueue_waiting(&mut self, work: impl FnOnce(Stream) -> Result<()>) -> Result<Mark> {
        let (gpu, _entered) = (self.gpu, self.require_health().and(self.gpu.enter())?);
        let batches = match &mut self.waiting {
            Some(batches) => batches,
            none => none.insert(Batches::new(gpu.runtime.create_stream()?, self.board, 3, self.first)),
        };
        batches.add(gpu, work)
    }

    /// A mark for the end of the default stream's work so far.
    pub fn mark_default_stream(&mut self) -> Result<Mark> {
        let (gpu, _entered) = (self.gpu, self.require_health().and(self.gpu.enter())?);
        let address = self.board_address.ok_or_else(|| Error::Unavailable("no memory can be pinned".into()))?;
        let batches = match &mut self.after_default_stream {
            Some(batches) => batches,
            none => none.insert(Batches::new(gpu.runtime.create_blocking_stream()?, self.board, 2, self.first)),
        };
        batches.signal(gpu, address)
    }

    /// The GPU's address for its board's `counts_page`.
    pub fn counts_page(&self) -> Option<usize> {
        Some(self.board_address? + (self.board.counts_page() - std::ptr::from_ref(self.board) as usize))
    }

    /// After a failure every mark reads as failed until it is done, so new work would be reported while it still runs.
    fn require_health(&self) -> Result<()> {
        if self.board.has_failed() {
            Err(Error::Unavailable("an earlier copy on this device failed".into()))
        } else {
            Ok(())
        }
    }

    /// Starts all that was added. Marks then end, as done or failed, whatever this process does next.
    pub fn flush(&mut self) {
        if let Err(error) = self.serve_ring().and_then(|()| {
            self.batches
                .iter_mut()
                .chain(&mut self.waiting)
                .try_for_each(|batches| batches.end(self.gpu, self.board_address))
        }) {
            self.fail(&error);
        }
    }

    fn serve_ring(&mut self) -> Result<()> {
        let Some(Err(error)) = self.ring.as_mut().map(Ring::serve) else { return Ok(()) };
        explain!("the runtime makes every copy from now on: {error}");
        self.ring.take().map_or(Ok(()), |mut ring| ring.finish_without_kernel())
    }

    #[cold]
    fn fail(&mut self, error: &Error) {
        let ordinal = self.gpu.device.ordinal;
        warn!(
            "a copy on device {ordinal} failed: {error}. Look for a fault in an earlier kernel, or a buffer freed while in use."
        );
        self.board.has_failed.0.store(1, Release);
        self.after_default_stream.iter().for_each(Batches::release_waiters);
    }

    /// Call while waiting for work. Returns whether nothing is left to wait for.
    pub fn settle(&mut self) -> bool {
        self.board.has_failed()
            | (self.ring.as_mut().is_none_or(Ring::settle) & self.all_batches().all(Batches::is_idle))
    }

    /// Call now and then: a GPU that has faulted never writes to the board again.
    pub fn check_health(&mut self) {
        if self.settle() {
            return;
        }
        let gpu = self.gpu;
        let health = if gpu.is_alive() {
            gpu.enter()
                .and_then(|_entered| self.streams().try_for_each(|stream| gpu.runtime.is_stream_idle(stream).map(drop)))
        } else {
            Err(Error::Unavailable("the device was reset".into()))
        };
        if let Err(error) = health {
            self.fail(&error);
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let runtime = self.gpu.runtime;
        let Some(Ok(_entered)) = self.gpu.is_alive().then(|| self.gpu.enter()) else { return };
        // Nothing is left to do about a failure here.
        for stream in self.streams().filter(|stream| *stream != Stream::default()) {
            let _ = runtime.synchronize(stream).and_then(|()| runtime.destroy_stream(stream));
        }
        self.ring.iter().for_each(|ring| self.gpu.release_later(release::Release::Memory(ring.state_address())));
        if let Some(owner) = self.board_address.and(self.board_owner.take()) {
            self.gpu.release_later(release::Release::Pinned(std::ptr::from_ref(self.board) as usize, owner));
        }
    }
}
