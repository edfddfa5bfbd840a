//! Streams on which operations are ordered: hosts meet when they enqueue an operation, and GPUs when they run it.
//!
//! An operation is a few steps on each rank's stream, which wait for each other through flags in device memory.
//! **A step may wait only for one that its host has already seen added.** Every stream takes its steps in the order in
//! which they were added, so all waits point back in time, and none can be part of a circle.
//!
//! A step waits in a kernel, or with the stream's wait-value where processes take turns on a GPU. A waiting kernel watches
//! a robust mutex in pinned memory, since under MPS it would outlive its process.

mod flush;
mod slots;

pub use flush::{Expected, expect, flush, keep_house, note_match, note_receive, progress, shut_down};
pub use slots::{MIDDLE_BYTES, Slot, data_of, flag_of, has_unreachable_peer, note_unreachable_peer};

use crate::device::{self, Error, Result, Stream};
use crate::engine::layout::Layout;
use crate::engine::steps::{Step, StepStream, Steps, Waiting, Work};
use crate::engine::{Completion, Engine, Kernel};
use crate::node::{self, Lease};
use crate::shm::ORDERED_STREAMS;
use crate::{explain, stats, warn};
use parking_lot::{Mutex, MutexGuard, RwLock};
use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, LazyLock, OnceLock};

/// By index. A stream stays until nothing else refers to it, and no GPU uses its memory.
static STREAMS: RwLock<Vec<Option<Arc<OrderedStream>>>> = RwLock::new(Vec::new());

pub struct OrderedStream {
    handle: Stream,
    /// CUDA and ROCm 7 crash on a destroyed stream, and have no call that tells. But its handle points to heap memory, whose
    /// first word stays the same until that is freed.
    first_word: Option<u64>,
    pub index: usize,
    /// A program may name the default stream before it has a GPU.
    engine: OnceLock<&'static Engine>,
    on_gpu: OnceLock<Option<StepStream>>,
    /// The number of the last batch that has been put on the stream, or captured.
    launched: AtomicU64,
    /// A peer shares the GPU, and cannot run while a kernel waits for it.
    must_yield: AtomicBool,
    /// It is held across a launch, which keeps batches in their order. Only this stream's users wait for it.
    state: Mutex<State>,
}

/// What steps use, and so must outlive them.
pub enum Held {
    Lease(Lease),
    Layout(Arc<Layout>),
}

#[derive(Default)]
struct State {
    steps: Steps,
    /// Slots whose readers the batch waits for, after all else.
    awaited: Vec<Slot>,
    /// Slots that a later batch may use.
    returned: Vec<Slot>,
    is_captured: bool,
    /// The number of the last batch that was not captured.
    last_run: u64,
    /// With the number of the batch, oldest first.
    held: VecDeque<(u64, Held)>,
    /// A graph may be replayed for as long as the stream is in use.
    held_for_graphs: Vec<Held>,
    free: slots::FreeSlots,
}

impl State {
    fn has_steps(&self) -> bool {
        !self.steps.is_empty() || !self.awaited.is_empty()
    }
}

/// Values for flags, none of which is zero or has been used on this node. Returns the first.
pub fn new_signals(count: usize) -> u64 {
    static NEXT: LazyLock<AtomicU64> =
        LazyLock::new(|| (std::hash::RandomState::new().hash_one(0) >> 2 | 1 << 62).into());
    NEXT.fetch_add(count as u64, Relaxed)
}

/// # Safety
/// The handle is an aligned address that can be read.
unsafe fn first_word_of(handle: Stream) -> u64 {
    // SAFETY: the caller's promise.
    unsafe { (handle.0 as *const u64).read_volatile() }
}

/// Says why a call on an ordered communicator has failed.
pub fn report(error: &Error) {
    match error {
        Error::Busy => warn!(
            "a call cannot be captured, since it needs the host: a buffer is host memory or from the capture itself, a peer is on \
             another node, out of the GPU's reach or not capturing, the operator is the user's, or the device is full. Make it outside the graph."
        ),
        _ => warn!(
            "the stream of a communicator cannot be used: {error}. Keep ferry_stream's stream until the communicator is freed."
        ),
    }
}

impl OrderedStream {
    /// For a stream of the current GPU. Communicators that name the same stream share it.
    pub fn open(handle: Stream, engine: Option<&'static Engine>) -> Result<Arc<OrderedStream>> {
        let is_default = handle == Stream::default();
        // CUDA and ROCm 7 would follow any pointer.
        if !(is_default || (handle.0.is_multiple_of(8) && device::cpu_can_read(handle.0))) {
            return Err(Error::Unavailable("that is no stream".into()));
        }
        // SAFETY: it can be read.
        let first_word = (!is_default).then(|| unsafe { first_word_of(handle) });
        OrderedStream::find_or_add(handle, first_word, engine)
    }

    fn find_or_add(
        handle: Stream,
        first_word: Option<u64>,
        engine: Option<&'static Engine>,
    ) -> Result<Arc<OrderedStream>> {
        let is_same = |known: &&Arc<OrderedStream>| {
            (known.handle, known.first_word) == (handle, first_word)
                && known.engine.get().copied() == engine
                && Arc::strong_count(known) > 1
        };
        let mut streams = STREAMS.write();
        if let Some(known) = streams.iter().flatten().find(is_same) {
            return Ok(known.clone());
        }
        let index = streams.iter().position(Option::is_none).unwrap_or(streams.len());
        if index == ORDERED_STREAMS {
            return Err(Error::Unavailable(format!("{ORDERED_STREAMS} streams are in use already")));
        }
        let (engine, (on_gpu, launched, must_yield, state)) =
            (engine.map_or_else(OnceLock::new, OnceLock::from), Default::default());
        let length = streams.len().max(index + 1);
        streams.resize(length, None);
        Ok(streams[index]
            .insert(Arc::new(OrderedStream { handle, first_word, index, engine, on_gpu, launched, must_yield, state }))
            .clone())
    }

    /// One of ferry's own, for a collective that the application has not ordered.
    pub fn own(engine: &'static Engine) -> Option<Arc<OrderedStream>> {
        static OWN: Mutex<Vec<Arc<OrderedStream>>> = Mutex::new(Vec::new());
        let mut own = OWN.lock();
        own.retain(|stream| stream.engine().is_some_and(|engine| !engine.was_reset()));
        own.iter().find(|stream| stream.engine() == Some(engine)).cloned().or_else(|| {
            let handle = engine.call(|runtime| runtime.create_stream()).ok()?;
            own.push(OrderedStream::find_or_add(handle, None, Some(engine)).ok()?);
            own.last().cloned()
        })
    }

    pub fn at(index: usize) -> Option<Arc<OrderedStream>> {
        STREAMS.read().get(index)?.clone()
    }

    pub fn engine(&self) -> Option<&'static Engine> {
        self.engine.get().copied().or_else(|| Engine::current().map(|current| *self.engine.get_or_init(|| current)))
    }

    /// The engine, if steps can be added. The first calls load its kernels, as soon as the GPU is idle.
    pub fn prepare(&self) -> Option<&'static Engine> {
        if self.on_gpu.get().is_none() {
            let engine = node::own().and(self.engine())?;
            let made = StepStream::new(engine, self.handle, self.index);
            (!matches!(made, Err(Error::Busy))).then_some(())?;
            let made = made.inspect_err(|error| explain!("calls wait for their stream: {error}")).ok();
            made.as_ref().inspect(|made| _ = self.launched.fetch_max(made.ended(), Release));
            self.on_gpu.get_or_init(|| made);
        }
        self.on_gpu().map(|on_gpu| on_gpu.engine).filter(|engine| !engine.was_reset())
    }

    /// For an application's stream, whose GPU may never be idle again.
    pub fn load_kernels(&self) {
        let _ = self.prepare().map(|engine| engine.kernel(Kernel::Pack));
    }

    fn on_gpu(&self) -> Option<&StepStream> {
        self.on_gpu.get()?.as_ref()
    }

    /// Fails for a stream that has been destroyed.
    pub fn is_capturing(&self) -> Result<bool> {
        // SAFETY: it could be read, and the runtime is about to read it anyway.
        if self.first_word.is_some_and(|word| word != unsafe { first_word_of(self.handle) }) {
            return Err(Error::Unavailable("it has been destroyed".into()));
        }
        // The default stream cannot be captured, and OpenCL has no graphs.
        let streams = self
            .engine()
            .filter(|_| self.handle != Stream::default())
            .and_then(|engine| engine.runtime.default_stream().ok());
        streams.map_or(Ok(false), |streams| streams.is_capturing(self.handle))
    }

    /// Blocks until the stream's work so far has ended. `Error::Busy` means that it is being captured.
    pub fn wait(&self) -> Result<()> {
        let Some(engine) = self.engine() else { return Ok(()) };
        if self.is_capturing()? {
            return Err(Error::Busy);
        }
        flush();
        stats::STREAM_WAITS.add(1);
        engine.call(|runtime| runtime.synchronize(self.handle)).map(|()| self.load_kernels())
    }

    /// Makes the end of the stream's capture fail.
    pub fn invalidate_capture(&self) {
        let _ = self.engine().map(|engine| engine.call(|runtime| runtime.synchronize(self.handle)));
    }

    /// Call before adding a step that waits for a peer which `Engine::alternates_with` this rank.
    pub fn note_shared_gpu(&self) {
        self.must_yield.store(true, Relaxed);
    }

    pub fn shares_gpu(&self) -> bool {
        self.must_yield.load(Relaxed)
    }

    /// The batch that is being filled. `prepare` has succeeded.
    pub fn batch(&self, is_captured: bool) -> Batch<'_> {
        let mut state = self.state.lock();
        if state.has_steps() && state.is_captured != is_captured {
            end_job_at_capture();
        }
        state.is_captured = is_captured;
        flush::note_steps(is_captured);
        Batch { number: self.launched.load(Relaxed) + 1, state }
    }

    /// Keeps what the steps of the batch with this number use.
    pub fn hold(&self, number: u64, is_captured: bool, held: impl IntoIterator<Item = Held>) {
        let state = &mut *self.state.lock();
        match is_captured {
            true => state.held_for_graphs.extend(held),
            false => state.held.extend(held.into_iter().map(|held| (number, held))),
        }
    }

    pub fn has_launched(&self, number: u64) -> bool {
        self.launched.load(Acquire) >= number
    }

    /// The end of a batch that is not captured.
    pub fn completion(&self, number: u64) -> Option<Completion> {
        Some(self.on_gpu()?.completion(number))
    }

    /// Whether a batch has succeeded, once it has ended. A GPU that has faulted never writes its flag.
    pub fn outcome(&self, completion: &Completion) -> Option<bool> {
        static POLLS: AtomicU64 = AtomicU64::new(0);
        let ask = |engine: &'static Engine| {
            engine.call(|runtime| runtime.is_stream_idle(self.handle)).map_err(|error| engine.fail(&error))
        };
        let _ = self.engine().filter(|_| POLLS.fetch_add(1, Relaxed) % (1 << 16) == 1 << 15).map(ask);
        completion.outcome()
    }

    fn launch(&self) {
        let (state, Some(on_gpu)) = (&mut *self.state.lock(), self.on_gpu()) else { return };
        if state.has_steps() {
            for slot in state.awaited.drain(..) {
                // SAFETY: the flags are the slot's, which stays until they are zero.
                unsafe {
                    state.steps.push(Step {
                        flags: &slot.flags(),
                        awaited: Some(0),
                        work: Work::Nothing,
                        publishes: false,
                        signalled: None,
                    })
                };
                state.returned.push(slot);
            }
            let number = self.launched.load(Relaxed) + 1;
            let launched = self.is_capturing().and_then(|is_capturing| {
                if is_capturing != state.is_captured {
                    end_job_at_capture();
                }
                on_gpu.launch(&mut state.steps, self.waiting(on_gpu.engine), (!is_capturing).then_some(number))
            });
            // A capture that has been invalidated fails at its end, and leaves no graph to replay.
            if let Err(error) = launched
                && !state.is_captured
            {
                warn!(
                    "ending the job, since peers wait for work that its stream has refused: {error}. Keep the stream until its requests are complete."
                );
                std::process::abort();
            }
            state.last_run = if state.is_captured { state.last_run } else { number };
            self.launched.store(number, Release);
            state.returned.drain(..).for_each(|slot| state.free.put(slot));
        }
        let ended = on_gpu.ended();
        while state.held.pop_front_if(|(number, _)| *number <= ended).is_some() {}
    }

    /// The kernels that wait, of all ranks and streams, leave half of a GPU to the work that they wait for.
    fn waiting(&self, engine: &Engine) -> Waiting {
        if self.must_yield.load(Relaxed) {
            return Waiting::Yielding;
        }
        let ranks = engine.ranks_on_gpu();
        let waiters = (ranks * STREAMS.read_recursive().iter().flatten().count()).saturating_sub(1).max(1);
        Waiting::Spinning((engine.info.multiprocessors as usize / 2 / waiters).max(1))
    }
}

fn end_job_at_capture() -> ! {
    warn!(
        "ending the job, since a capture began or ended while a request on its stream was under way. Complete the request first."
    );
    std::process::abort()
}

/// Steps that the next flush puts on the stream.
pub struct Batch<'a> {
    pub number: u64,
    state: MutexGuard<'a, State>,
}

impl Batch<'_> {
    /// # Safety
    /// All that the step names is the application's until the stream has passed it, or held, or in a slot.
    pub unsafe fn push(&mut self, step: Step) {
        // SAFETY: the caller's promise.
        unsafe { self.state.steps.push(step) };
    }

    /// Later steps start only when the earlier ones have ended.
    pub fn barrier(&mut self) {
        self.state.steps.barrier();
    }

    /// Waits for the slot's earlier readers, works, and signals its new ones.
    ///
    /// # Safety
    /// As for `push`.
    pub unsafe fn fill(&mut self, slot: &mut Slot, work: Work, signal: u64) {
        let awaited = slot.begin_use().then_some(0);
        // SAFETY: the caller's promise.
        unsafe { self.push(Step { flags: &slot.flags(), awaited, work, publishes: true, signalled: Some(signal) }) };
    }

    /// The batch ends only when all readers of the slot have. It waits last, so that it holds up no other step.
    pub fn await_readers(&mut self, slot: Slot) {
        self.state.awaited.push(slot);
    }
}
