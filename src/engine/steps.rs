//! The host's side of the step kernel (kernels/steps.cu): work on any stream that waits for other GPUs, and signals them.
//!
//! The steps of one launch run side by side, except that those without work run in their order.

use super::StreamKind;
use super::layout::{PackArgs, Side};
use super::reduce::ReduceArgs;
use super::signal::Signal;
use super::{Block, Completion, Engine, Kernel};
use crate::device::{Error, Grid, Result, Stream};
use crate::shm::{Flags, RING_JOBS, STREAMS, Sequence};
use crate::stats;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;

const THREADS: usize = 512;
const STEP_WORDS: usize = 208;
const FEW_WORDS: usize = 56;
const HEADER_WORDS: usize = 4;
/// `StepsState`.
const STATE_BYTES: usize = 260;
/// Blocks that wait must be few. Work that would take them more passes than this is launched apart from its wait.
const MOST_PASSES_AFTER_WAIT: usize = 32;
const BLOCKS_PER_MULTIPROCESSOR: usize = 2;
const COPIED_BYTES_PER_THREAD: usize = 32;

#[expect(clippy::large_enum_variant, reason = "it is only passed")]
pub enum Work<'a> {
    Nothing,
    Copy { to: Side, from: Side, bytes: usize },
    Reduce(&'a ReduceArgs),
}

/// Waits until all flags have a value, works, and then gives all flags a value.
pub struct Step<'a> {
    pub flags: &'a [usize],
    pub awaited: Option<u64>,
    pub work: Work<'a>,
    /// Others read what it writes as soon as it signals. Otherwise its signal says only that it has read its inputs.
    pub publishes: bool,
    pub signalled: Option<u64>,
}

/// As in the kernel.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Nothing,
    Copy,
    Pack,
    Reduce,
}

#[derive(Clone)]
struct Encoded {
    flags: Range<usize>,
    arguments: Range<usize>,
    kind: Kind,
    /// How many it can keep busy.
    threads: usize,
    awaited: Option<u64>,
    signalled: Option<u64>,
    publishes: bool,
    starts_launch: bool,
}

/// A batch of steps. It keeps its memory from one to the next.
#[derive(Default)]
pub struct Steps {
    list: Vec<Encoded>,
    words: Vec<u64>,
    is_at_barrier: bool,
}

impl Steps {
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Later steps start only when the earlier ones have ended.
    pub fn barrier(&mut self) {
        self.is_at_barrier = true;
    }

    /// # Safety
    /// The GPU's kernels can address all that the step names, whenever it runs.
    pub unsafe fn push(&mut self, Step { flags, awaited, work, publishes, signalled }: Step) {
        let (start, words) = (self.words.len(), &mut self.words);
        words.extend(flags.iter().map(|flag| *flag as u64));
        let (kind, threads) = match work {
            Work::Nothing | Work::Copy { bytes: 0, .. } => (Kind::Nothing, 1),
            Work::Copy { to, from, bytes } => match to.start().zip(from.start()) {
                Some((to, from)) => {
                    // The last word is for the length of a block's part.
                    words.extend([to, from, bytes, 0].map(|word| word as u64));
                    (Kind::Copy, bytes.div_ceil(COPIED_BYTES_PER_THREAD))
                }
                None => {
                    let args = [PackArgs::new(to, from, bytes)];
                    stats::PACKED_BYTES.add(bytes);
                    words.extend_from_slice(bytemuck::cast_slice(&args));
                    (Kind::Pack, args[0].words())
                }
            },
            Work::Reduce(args) => {
                words.extend(args.words());
                (Kind::Reduce, args.bytes().div_ceil(16).max(1))
            }
        };
        let (arguments, starts_launch) = (start + flags.len()..words.len(), std::mem::take(&mut self.is_at_barrier));
        self.list.push(Encoded {
            flags: start..arguments.start,
            arguments,
            kind,
            threads,
            awaited,
            signalled,
            publishes,
            starts_launch,
        });
    }
}

#[repr(C)]
struct StepsArgs {
    signal: Signal,
    owner: usize,
    word_count: usize,
    words: [u64; STEP_WORDS],
}

/// How a stream waits.
#[derive(Clone, Copy)]
pub enum Waiting {
    /// In the kernel, with at most so many blocks.
    Spinning(usize),
    /// With the runtime's wait-value, which lets another process have the GPU.
    Yielding,
}

/// What the step kernel needs on one stream.
pub struct StepStream {
    pub engine: &'static Engine,
    stream: Stream,
    /// Of its flag among the engine's.
    index: usize,
    flags_for_gpu: usize,
    state: Block,
}

/// A launch that is being filled.
struct Launch {
    engine: &'static Engine,
    stream: Stream,
    args: StepsArgs,
    /// The sum of the steps' parts, and the most blocks that it may have.
    parts: usize,
    most_blocks: usize,
}

impl Launch {
    fn add(&mut self, step: &Encoded, words: &[u64], most_blocks: usize) -> Result<()> {
        let length = HEADER_WORDS + step.flags.len() + step.arguments.len();
        if self.args.word_count + length > STEP_WORDS || most_blocks != self.most_blocks {
            self.start()?;
        }
        let parts = step.threads.div_ceil(THREADS).min(most_blocks);
        let first_block = if step.kind == Kind::Nothing { 0 } else { self.parts % most_blocks };
        let sizes = [
            step.kind as usize,
            step.awaited.is_some().into(),
            step.signalled.is_some().into(),
            step.flags.len(),
            length,
            if step.publishes && step.kind != Kind::Nothing { self.engine.fence() as usize } else { 0 },
        ];
        let front = sizes.iter().rev().fold(first_block, |word, size| word << 8 | size) as u64;
        let header = [front, parts as u64, step.awaited.unwrap_or(0), step.signalled.unwrap_or(0)];
        let place = &mut self.args.words[self.args.word_count..][..length];
        let all = header.iter().chain(&words[step.flags.clone()]).chain(&words[step.arguments.clone()]);
        place.iter_mut().zip(all).for_each(|(to, from)| *to = *from);
        if step.kind == Kind::Copy {
            place[length - 1] = place[length - 2].div_ceil(parts as u64);
        }
        self.parts += if step.kind == Kind::Nothing { 0 } else { parts };
        self.args.word_count += length;
        self.most_blocks = most_blocks;
        Ok(())
    }

    fn start(&mut self) -> Result<()> {
        if self.args.word_count > 0 {
            let kernel = if self.args.word_count <= FEW_WORDS { Kernel::FewSteps } else { Kernel::Steps };
            let grid = Grid { blocks: self.parts.clamp(1, self.most_blocks) as u32, threads: THREADS as u32 };
            // SAFETY: promised to `Steps::push`.
            unsafe { self.engine.launch(kernel, grid, &self.args, self.stream) }?;
        }
        (self.args.word_count, self.parts) = (0, 0);
        Ok(())
    }
}

impl StepStream {
    /// No other stream of the process has this `index` now. After `Error::Busy` it is worth trying again.
    pub fn new(engine: &'static Engine, stream: Stream, index: usize) -> Result<StepStream> {
        engine.kernel(Kernel::Steps)?;
        let flags_for_gpu = engine.queue().flags_for_gpu.ok_or(Error::Unsupported("pin the completion flags"))?;
        let state = engine
            .zeroed_scratch(STATE_BYTES, STATE_BYTES)
            .ok_or_else(|| Error::Unavailable("the device is full".into()))?;
        hold_until_death(engine.queue().flags)?;
        Ok(StepStream { engine, stream, index, flags_for_gpu, state })
    }

    /// The number of the last batch that has ended.
    pub fn ended(&self) -> u64 {
        self.engine.queue().flags.steps_done[self.index].load(Acquire)
    }

    pub fn completion(&self, number: u64) -> Completion {
        Completion::new(self.engine, Sequence { flag: RING_JOBS + STREAMS + self.index, number })
    }

    /// Puts a batch on the stream, and empties it. One that is being captured has no number.
    pub fn launch(&self, steps: &mut Steps, waiting: Waiting, number: Option<u64>) -> Result<()> {
        let launched = self.engine.call(|_| self.launch_all(steps, waiting, number));
        steps.list.clear();
        steps.words.clear();
        launched
    }

    fn launch_all(&self, Steps { list, words, .. }: &Steps, waiting: Waiting, number: Option<u64>) -> Result<()> {
        let (state, owner) = (self.state.address(), self.flags_for_gpu + offset_of!(Flags, owner));
        let args = StepsArgs { signal: Signal { state, ..Signal::default() }, owner, word_count: 0, words: [0; _] };
        let (mut launch, pinning) = (
            Launch { engine: self.engine, stream: self.stream, args, parts: 0, most_blocks: 1 },
            self.engine.runtime.pinning()?,
        );
        let all_blocks = self.engine.info.multiprocessors.max(1) as usize * BLOCKS_PER_MULTIPROCESSOR;
        for step in list {
            if step.starts_launch {
                launch.start()?;
            }
            let without_wait = Encoded { awaited: None, ..step.clone() };
            match (waiting, step.awaited) {
                (Waiting::Spinning(blocks), _) if step.threads <= blocks * THREADS * MOST_PASSES_AFTER_WAIT => {
                    launch.add(step, words, blocks)?;
                    continue;
                }
                (Waiting::Spinning(blocks), Some(_)) => {
                    let wait =
                        Encoded { arguments: 0..0, kind: Kind::Nothing, threads: 1, signalled: None, ..step.clone() };
                    launch.add(&wait, words, blocks).and_then(|()| launch.start())?;
                }
                (Waiting::Yielding, Some(value)) => {
                    launch.start()?;
                    let wait = |flag: &u64| pinning.wait_for_value(self.stream, *flag as usize, value, true);
                    words[step.flags.clone()].iter().try_for_each(wait)?;
                }
                (_, None) => {}
            }
            if step.kind != Kind::Nothing || step.signalled.is_some() {
                launch.add(&without_wait, words, all_blocks)?;
            }
        }
        let Some(number) = number else { return launch.start() };
        let done = self.flags_for_gpu + offset_of!(Flags, steps_done) + self.index * size_of::<u64>();
        (launch.args.signal.done, launch.args.signal.number) = (done, number);
        if launch.args.word_count > 0 {
            return launch.start();
        }
        // SAFETY: the flags stay pinned, and are atomic.
        unsafe { pinning.write_after(self.stream, done, number) }
    }
}

impl Engine {
    /// Adds work, of which there is some, to run side by side in few launches. `steps` is only room.
    ///
    /// # Safety
    /// The kernel can address all that the work names, until the completion.
    pub unsafe fn queue_together<'a>(
        &'static self,
        kind: StreamKind,
        steps: &mut Steps,
        all: impl Iterator<Item = Work<'a>>,
    ) -> Result<Completion> {
        let args = StepsArgs { signal: Signal::default(), owner: 0, word_count: 0, words: [0; _] };
        steps.list.clear();
        steps.words.clear();
        // SAFETY: the caller's promise.
        all.for_each(|work| unsafe {
            steps.push(Step { flags: &[], awaited: None, work, publishes: false, signalled: None })
        });
        self.kernel(Kernel::Steps)?;
        let blocks = self.info.multiprocessors.max(1) as usize * BLOCKS_PER_MULTIPROCESSOR;
        let launched = self.submit_launches(kind, |stream, signal| {
            let mut launch = Launch { engine: self, stream, args, parts: 0, most_blocks: 1 };
            steps.list.iter().try_for_each(|step| launch.add(step, &steps.words, blocks))?;
            launch.args.signal = signal;
            launch.start()
        });
        // Nothing may be under way after a failure.
        launched
            .inspect_err(|_| _ = self.stream(kind).and_then(|stream| self.call(|runtime| runtime.synchronize(stream))))
    }

    /// Scratch whose first `zeroed` bytes, at most 512, are zero.
    pub fn zeroed_scratch(&'static self, bytes: usize, zeroed: usize) -> Option<Block> {
        let (block, zeros) = (self.scratch(bytes)?, &[0; 512][..zeroed]);
        let at = super::DeviceAddress::mapped(self, block.address());
        // SAFETY: the block is that long.
        unsafe { self.write(&at.allocation, at.address, zeros) }.ok().map(|()| block)
    }
}

/// Has a thread lock the flags' mutex for good. Under MPS a kernel would outlive a process that is killed, but it sees the
/// mark that the operating system then leaves there.
fn hold_until_death(flags: &'static Flags) -> Result<()> {
    static ONE_AT_A_TIME: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let (_only_caller, (locking, locked)) = (ONE_AT_A_TIME.lock(), crossbeam_channel::bounded(1));
    if flags.owner[0].load(Acquire) != 0 {
        return Ok(());
    }
    let hold = move || {
        // SAFETY: the words are longer than a mutex, are never unmapped, and have no other use.
        let status = unsafe {
            let (mutex, mut attributes) = (std::ptr::from_ref(&flags.owner).cast_mut().cast(), std::mem::zeroed());
            libc::pthread_mutexattr_init(&mut attributes);
            libc::pthread_mutexattr_setrobust(&mut attributes, libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(mutex, &attributes) | libc::pthread_mutex_lock(mutex)
        };
        let _ = locking.send(status);
        loop {
            std::thread::park();
        }
    };
    let is_held = std::thread::Builder::new().name("ferry-alive".into()).spawn(hold).is_ok() && locked.recv() == Ok(0);
    is_held.then_some(()).ok_or_else(|| Error::Unavailable("no thread can be started".into()))
}
