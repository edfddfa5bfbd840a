//! An engine's asynchronous work. It is added, then flushed together, and its end shows in the engine's flags.
//!
//! Short copies are jobs of the copy kernel, which writes a flag for each. All else goes on a stream, in numbered batches.
//! A batch's number is written by its last launch or its stream, or else by the host once it has seen an event.

use super::ring::Ring;
use super::signal::Signal;
use super::{Completion, Engine, Kernel};
use crate::device::{Error, Event, Result, Stream};
use crate::shm::{Flags, Process, RING_JOBS, STREAMS, Sequence};
use crate::{Lock, explain, settings, stats, warn};
use std::collections::VecDeque;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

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

impl Reach {
    #[inline]
    pub fn of(suits_kernels: bool, leaves_device: bool) -> Reach {
        match (suits_kernels, leaves_device) {
            (false, _) => Reach::RuntimeOnly,
            (_, false) => Reach::IntoOwnMemory,
            _ => Reach::OutOfDevice,
        }
    }
}

/// An engine has one stream of each kind, made at its first use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StreamKind {
    Main,
    /// Long copies take turns on this and the main one, so that one runs in the gap between two of the other.
    Second,
    /// For work that begins with waits which nothing else should share.
    Waiting,
    /// Its work follows the default stream's.
    Blocking,
    /// The same, with empty batches.
    AfterDefaultStream,
    /// For chunks. They end with events, which need no turn on a time-sliced GPU.
    Upload,
    Download,
}

pub(super) struct Queue {
    pub flags: &'static Flags,
    /// `None` if they could not be pinned.
    pub flags_for_gpu: Option<usize>,
    /// The number of the first job and batch. Numbers only grow, so that work from before a reset reads as done.
    first: u64,
    streams: [OnceLock<Option<Stream>>; STREAMS],
    /// The number of each stream's latest batch that has been flushed. It changes under the lock.
    flushed: [AtomicU64; STREAMS],
    /// For launches that signal.
    counters: OnceLock<Option<[usize; STREAMS]>>,
    /// The GPU has been too busy so far to load the copy kernel.
    awaits_ring: AtomicBool,
    hints: Hints,
    state: Lock<State>,
}

/// These tell without the lock what the state was when it was last held.
#[derive(Default)]
struct Hints {
    is_resident: AtomicBool,
    is_ring_full: AtomicBool,
    expects_company: AtomicBool,
    needs_flush: AtomicBool,
    needs_progress: AtomicBool,
}

#[derive(Default)]
struct State {
    ring: Option<Ring>,
    /// A thread is making the copies of a ring whose kernel has failed, and will flush afterwards.
    is_recovering: bool,
    /// A bit for each stream with work in its current batch.
    open_batches: u32,
    long_copies: usize,
    /// For each stream, the ends of batches that the host has yet to see.
    events: [VecDeque<(Event, u64)>; STREAMS],
    spare_events: Vec<Event>,
}

/// What a flush must wait for, without the lock.
enum Wait {
    ResidentKernel(Stream),
    /// A stream whose batch could not be given an end.
    Batch(usize, u64),
    FailedRing(Box<Ring>),
}

impl Queue {
    #[cold]
    fn new(engine: &Engine) -> Queue {
        static QUEUES_MADE: AtomicU64 = AtomicU64::new(0);
        let first = QUEUES_MADE.fetch_add(1, Relaxed) << 44;
        // SAFETY: all zero is a valid start.
        let private = |_| &*Box::leak(unsafe { Box::<Flags>::new_zeroed().assume_init() });
        let flags = Process::own().map_or_else(private, |own| &own.flags[engine.index]);
        let numbers = flags.jobs_done.iter().chain(flags.batches_done.iter().map(|line| &line.0));
        numbers.chain(&flags.steps_done).for_each(|number| number.store(first, Release));
        flags.has_failed.0.store(0, Release);
        let explain = |error: &_| explain!("the runtime makes every copy, since no memory can be pinned: {error}");
        let pin = || engine.pin_own(std::ptr::from_ref(flags) as usize, size_of::<Flags>()).inspect_err(explain).ok();
        let flags_for_gpu = engine.pins_in_place().then(pin).flatten();
        let (streams, counters, hints, state) = Default::default();
        let (flushed, awaits_ring) = ([first; _].map(AtomicU64::new), flags_for_gpu.is_some().into());
        Queue { flags, flags_for_gpu, first, streams, flushed, counters, awaits_ring, hints, state }
    }

    /// After a failure all work reads as failed until it is done, so new work would be reported while it still runs.
    #[inline]
    fn require_health(&self) -> Result<()> {
        let failed = || Error::Unavailable("an earlier copy on this device failed".into());
        (!self.flags.has_failed()).then_some(()).ok_or_else(failed)
    }

    /// Counts work that is on a stream, or will be before the flush, into that stream's current batch.
    #[inline]
    fn add_to_batch(&self, state: &mut State, kind: StreamKind) -> Sequence {
        state.open_batches |= 1 << kind as usize;
        self.hints.needs_flush.store(true, Relaxed);
        Sequence { flag: RING_JOBS + kind as usize, number: self.flushed[kind as usize].load(Relaxed) + 1 }
    }

    fn is_idle(&self, stream: usize) -> bool {
        self.flags.batches_done[stream].0.load(Acquire) >= self.flushed[stream].load(Relaxed)
    }

    fn stream(&self, index: usize) -> Stream {
        self.streams[index].get().copied().flatten().unwrap_or_default()
    }

    /// The GPU's address of a stream's flag, if it writes that itself.
    fn flag_for_gpu(&self, stream: usize) -> Option<usize> {
        let offset = self.flags.batches_done[stream].0.as_ptr() as usize - std::ptr::from_ref(self.flags) as usize;
        Some(self.flags_for_gpu.filter(|_| stream < StreamKind::Upload as usize)? + offset)
    }
}

impl Engine {
    #[inline]
    pub(super) fn queue(&self) -> &Queue {
        self.queue.get_or_init(|| Queue::new(self))
    }

    /// The null stream serves for the first two, though it waits for the application's work.
    pub(super) fn stream(&self, kind: StreamKind) -> Result<Stream> {
        let create = || match kind {
            StreamKind::Blocking | StreamKind::AfterDefaultStream => {
                self.runtime.default_stream()?.create_blocking_stream()
            }
            _ => self.runtime.create_stream(),
        };
        let make = || self.can_keep_handles().then(|| self.call(|_| create()).ok()).flatten();
        let null = matches!(kind, StreamKind::Main | StreamKind::Second).then(Stream::default);
        let stream = self.queue().streams[kind as usize].get_or_init(make).or(null);
        stream.ok_or_else(|| Error::Unavailable("no stream can be made".into()))
    }

    /// Loads the copy kernel if the GPU is idle. Calling it early keeps that delay from a copy.
    #[inline]
    pub fn prepare_copies(&'static self) {
        let queue = self.queue();
        if queue.awaits_ring.load(Relaxed) && queue.awaits_ring.swap(false, Acquire) {
            queue.awaits_ring.store(matches!(self.start_ring(queue), Err(Error::Busy)), Release);
        }
    }

    #[cold]
    fn start_ring(&'static self, queue: &Queue) -> Result<()> {
        self.kernel(Kernel::Copy)?;
        // The resident kernel has a stream to itself, so that other work does not wait for it to leave.
        let resident =
            self.trusts_running_kernels().then(|| self.call(|runtime| runtime.create_stream()).ok()).flatten();
        let stream = resident.map_or_else(|| self.stream(StreamKind::Main), Ok)?;
        let ring =
            Ring::new(self, queue.flags, queue.flags_for_gpu.unwrap_or(0), stream, resident.is_some(), queue.first);
        queue.state.lock().ring = Some(ring.inspect_err(|error| explain!("the runtime makes every copy: {error}"))?);
        queue.hints.is_resident.store(resident.is_some(), Relaxed);
        Ok(())
    }

    /// Whether a copy added and flushed now would start without a launch, or with one that it need not share or queue for.
    #[inline]
    pub fn is_cheap_to_start(&self) -> bool {
        let queue = self.queue();
        !queue.hints.expects_company.load(Relaxed)
            && (queue.hints.is_resident.load(Relaxed) || queue.is_idle(StreamKind::Main as usize))
    }

    /// Whether the copy kernel takes another job. True after a failure too, since the ring will never empty.
    #[inline]
    pub fn has_room(&self) -> bool {
        !self.queue().hints.is_ring_full.load(Relaxed) || self.queue().flags.has_failed()
    }

    /// Adds a copy, in no order with other work. After an error nothing is under way.
    ///
    /// # Safety
    /// Both ends stay valid until the completion, and `reach` is true of them.
    #[inline]
    pub unsafe fn queue_copy(&'static self, to: usize, from: usize, bytes: usize, reach: Reach) -> Result<Completion> {
        // SAFETY: the caller's promise.
        unsafe { self.queue_shared_copy(to, from, bytes, reach, 1) }
    }

    /// The same, for one of so many copies that should run side by side, which the runtime's would not.
    ///
    /// # Safety
    /// As for `queue_copy`.
    #[inline]
    pub unsafe fn queue_shared_copy(
        &'static self,
        to: usize,
        from: usize,
        bytes: usize,
        reach: Reach,
        sharers: usize,
    ) -> Result<Completion> {
        let queue = self.queue();
        queue.require_health()?;
        let limit = if (to ^ from).is_multiple_of(4) { usize::MAX } else { MOST_MISALIGNED_BYTES };
        let suits_kernel = reach != Reach::RuntimeOnly
            && bytes <= limit.min(settings::KERNEL_LIMIT.bytes().saturating_mul(sharers * sharers)).min(1 << 30);
        if suits_kernel {
            self.prepare_copies();
        }
        let mut state = queue.state.lock();
        if let Some(ring) = state.ring.as_mut().filter(|_| suits_kernel)
            && ring.has_room()
        {
            // SAFETY: the caller's promise.
            let job = unsafe { ring.push(to, from, bytes as u32, reach == Reach::OutOfDevice, sharers) };
            queue.hints.is_ring_full.store(!ring.has_room(), Relaxed);
            queue.hints.needs_flush.store(true, Relaxed);
            // An AMD GPU promises that ordinary memory is coherent only once the kernel has ended.
            let sequence = if ring.is_resident { job } else { queue.add_to_batch(&mut state, StreamKind::Main) };
            return Ok(Completion::new(self, sequence));
        }
        let is_long = bytes >= LONG_COPY_BYTES;
        state.long_copies += usize::from(is_long);
        let kind = if is_long && state.long_copies % 2 == 1 { StreamKind::Second } else { StreamKind::Main };
        drop(state);
        stats::DRIVER_COPIES.add(1);
        // SAFETY: the caller's promise.
        self.submit(kind, |stream| unsafe {
            self.runtime.copy_async(to, from, bytes, stream).or_else(|_| self.copy(to, from, bytes))
        })
    }

    /// Adds whatever `work` puts on a stream, with the GPU selected. If it fails, it must leave nothing under way.
    pub fn submit(&'static self, kind: StreamKind, work: impl FnOnce(Stream) -> Result<()>) -> Result<Completion> {
        let queue = self.queue();
        queue.require_health().and_then(|()| self.call(|_| work(self.stream(kind)?)))?;
        Ok(Completion::new(self, queue.add_to_batch(&mut queue.state.lock(), kind)))
    }

    /// The same for launches, of which the last must give the signal.
    pub(super) fn submit_launches(
        &'static self,
        kind: StreamKind,
        launch: impl FnOnce(Stream, Signal) -> Result<()>,
    ) -> Result<Completion> {
        let (queue, index) = (self.queue(), kind as usize);
        let flag = queue.flag_for_gpu(index).filter(|_| self.trusts_running_kernels());
        let Some((done, counters)) =
            flag.and_then(|flag| Some(flag).zip(*queue.counters.get_or_init(|| self.new_counters())))
        else {
            return self.submit(kind, |stream| launch(stream, Signal::default()));
        };
        let stream = queue.require_health().and_then(|()| self.stream(kind))?;
        let mut state = queue.state.lock();
        // An open batch may have jobs that only the flush will launch.
        if state.open_batches & 1 << index != 0 {
            return self
                .call(|_| launch(stream, Signal::default()))
                .map(|()| Completion::new(self, queue.add_to_batch(&mut state, kind)));
        }
        let number = queue.flushed[index].load(Relaxed) + 1;
        let signal = Signal { state: counters[index], done, number, fence: self.fence() as usize };
        self.call(|_| launch(stream, signal))?;
        queue.flushed[index].store(number, Relaxed);
        queue.hints.needs_progress.store(true, Relaxed);
        Ok(Completion::new(self, Sequence { flag: RING_JOBS + index, number }))
    }

    /// The end of the default stream's work so far. After a failure it reads as done, so that no stream waits for ever.
    pub fn default_stream_completion(&'static self) -> Result<Completion> {
        let (queue, index) = (self.queue(), StreamKind::AfterDefaultStream as usize);
        let stream = queue.require_health().and_then(|()| self.stream(StreamKind::AfterDefaultStream))?;
        let flag = queue.flag_for_gpu(index).ok_or(Error::Unsupported("pin the completion flags"))?;
        let _in_order = queue.state.lock();
        let number = queue.flushed[index].load(Relaxed) + 1;
        // SAFETY: the flags are atomic, and stay pinned.
        self.call(|runtime| unsafe { runtime.pinning()?.write_after(stream, flag, number) })?;
        queue.flushed[index].store(number, Relaxed);
        queue.hints.needs_progress.store(true, Relaxed);
        Ok(Completion::new(self, Sequence { flag: RING_JOBS + index, number }))
    }

    /// The address at which GPUs see the page of flags that starts at `page`, if those are an own engine's.
    pub fn own_flags_for_gpu(page: usize) -> Option<usize> {
        let find =
            |queue: &Queue| (queue.flags.batches_done.as_ptr() as usize == page).then(|| queue.flag_for_gpu(0))?;
        queues().find_map(|(_, queue)| find(queue))
    }

    /// Starts all that was added. Where the flags are pinned, it then ends whatever this process does next.
    #[inline]
    pub fn flush(&self) {
        if let Some(queue) = self.queue.get().filter(|queue| queue.hints.needs_flush.load(Relaxed)) {
            while let Some(wait) = self.start_work(queue) {
                self.wait_for(queue, wait).unwrap_or_else(|error| self.fail(&error));
            }
        }
    }

    fn start_work(&self, queue: &Queue) -> Option<Wait> {
        let state = &mut *queue.state.lock();
        queue.hints.needs_progress.store(true, Relaxed);
        match state.ring.as_mut().map(Ring::serve) {
            _ if state.is_recovering => return None,
            None | Some(Ok(None)) => {}
            Some(Ok(Some(stream))) => return Some(Wait::ResidentKernel(stream)),
            Some(Err(error)) => {
                explain!("the runtime makes every copy from now on: {error}");
                state.is_recovering = true;
                return state.ring.take().map(Box::new).map(Wait::FailedRing);
            }
        }
        while state.open_batches != 0 {
            let stream = state.open_batches.trailing_zeros() as usize;
            let number = queue.flushed[stream].load(Relaxed) + 1;
            state.open_batches &= !(1 << stream);
            queue.flushed[stream].store(number, Relaxed);
            if self.end_batch(queue, state, stream, number).is_err() {
                return Some(Wait::Batch(stream, number));
            }
        }
        queue.hints.needs_flush.store(false, Relaxed);
        None
    }

    fn end_batch(&self, queue: &Queue, state: &mut State, index: usize, number: u64) -> Result<()> {
        let (runtime, stream, _entered) = (self.runtime, queue.stream(index), self.enter()?);
        if let Some(flag) = queue.flag_for_gpu(index) {
            // SAFETY: the flags are atomic, and stay pinned.
            return unsafe { runtime.pinning()?.write_after(stream, flag, number) };
        }
        self.can_keep_handles().then_some(()).ok_or(Error::Unsupported("keep an event"))?;
        let event = state.spare_events.pop().map_or_else(|| runtime.create_event(), Ok)?;
        runtime.record_event(event, stream).map(|()| state.events[index].push_back((event, number)))
    }

    #[cold]
    fn wait_for(&self, queue: &Queue, wait: Wait) -> Result<()> {
        let synchronize = |stream| self.call(|runtime| runtime.synchronize(stream));
        match wait {
            Wait::ResidentKernel(stream) => {
                let waited = synchronize(stream);
                queue.state.lock().ring.iter_mut().for_each(Ring::note_empty_stream);
                waited
            }
            Wait::Batch(index, number) => synchronize(queue.stream(index))
                .map(|()| _ = queue.flags.batches_done[index].0.fetch_max(number, Release)),
            Wait::FailedRing(mut ring) => {
                // Before batches end again, which would report the ring's copies as done.
                ring.finish_without_kernel().unwrap_or_else(|error| self.fail(&error));
                [&queue.hints.is_resident, &queue.hints.is_ring_full]
                    .iter()
                    .for_each(|hint| hint.store(false, Relaxed));
                queue.state.lock().is_recovering = false;
                Ok(())
            }
        }
    }

    /// Brings a flag up to date, if it is one that the host writes.
    #[inline]
    pub(super) fn retire_events(&self, flag: usize) {
        let (queue, Some(index)) = (self.queue(), flag.checked_sub(RING_JOBS).filter(|index| *index < STREAMS)) else {
            return;
        };
        if queue.flag_for_gpu(index).is_some() || queue.is_idle(index) || queue.flags.has_failed() || self.was_reset() {
            return;
        }
        let retired = self.call(|runtime| {
            let State { events, spare_events, .. } = &mut *queue.state.lock();
            while let Some(&(event, number)) = events[index].front()
                && runtime.has_happened(event)?
            {
                queue.flags.batches_done[index].0.fetch_max(number, Release);
                spare_events.extend(events[index].pop_front().map(|(event, _)| event));
            }
            Ok(())
        });
        retired.unwrap_or_else(|error| self.fail(&error));
    }

    #[cold]
    pub fn fail(&self, error: &Error) {
        let (queue, after_default, ordinal) =
            (self.queue(), StreamKind::AfterDefaultStream as usize, self.device.ordinal);
        warn!(
            "a copy on device {ordinal} failed: {error}. Look for a fault in an earlier kernel, or a buffer freed while in use."
        );
        queue.flags.has_failed.0.store(1, Release);
        queue.flags.batches_done[after_default].0.store(queue.flushed[after_default].load(Relaxed), Release);
    }

    fn streams(&self, queue: &Queue) -> impl Iterator<Item = Stream> {
        let ring = queue.state.lock().ring.as_ref().map(|ring| ring.stream);
        queue.streams.iter().filter_map(|stream| *stream.get()?).chain(ring)
    }
}

#[inline]
fn queues() -> impl Iterator<Item = (&'static Engine, &'static Queue)> {
    Engine::all().filter_map(|engine| Some((engine, engine.queue.get()?)))
}

#[inline]
pub fn flush() {
    Engine::all().for_each(Engine::flush);
}

/// Belongs in MPI's progress loop. It lets an idle copy kernel leave, and tells peers of batches that ended with events.
#[inline]
pub fn progress() {
    for (engine, queue) in queues().filter(|(_, queue)| queue.hints.needs_progress.load(Relaxed)) {
        if queue.flags_for_gpu.is_none() {
            (0..STREAMS).for_each(|stream| engine.retire_events(RING_JOBS + stream));
        }
        let mut state = queue.state.lock();
        let is_idle = state.ring.as_mut().is_none_or(Ring::settle) && (0..STREAMS).all(|stream| queue.is_idle(stream));
        queue.hints.is_ring_full.store(state.ring.as_mut().is_some_and(|ring| !ring.has_room()), Relaxed);
        queue.hints.expects_company.store(state.ring.as_ref().is_some_and(Ring::expects_company), Relaxed);
        queue.hints.needs_progress.store(!is_idle && !queue.flags.has_failed(), Relaxed);
    }
}

/// Call now and then: a GPU that has faulted never writes a flag again.
pub fn check_health() {
    for (engine, queue) in queues().filter(|(_, queue)| queue.hints.needs_progress.load(Relaxed)) {
        (0..STREAMS).for_each(|stream| engine.retire_events(RING_JOBS + stream));
        let ask = |stream| engine.call(|runtime| runtime.is_stream_idle(stream)).map(drop);
        let was_reset = || Err(Error::Unavailable("the device was reset".into()));
        let has_work = || {
            !(0..STREAMS).all(|stream| queue.is_idle(stream))
                || queue.state.lock().ring.as_mut().is_some_and(|ring| ring.unfinished() > 0)
        };
        if has_work()
            && let Err(error) = if engine.is_alive() { engine.streams(queue).try_for_each(ask) } else { was_reset() }
        {
            engine.fail(&error);
        }
    }
}

/// Waits for all work, at the end of MPI.
pub fn drain() {
    for (engine, queue) in queues().filter(|(engine, _)| engine.is_alive()) {
        // Nothing is left to do about a failure here.
        let _ = engine.streams(queue).try_for_each(|stream| engine.call(|runtime| runtime.synchronize(stream)));
    }
    progress();
}
