//! The host's side of the copy kernel (kernels/copy.cu): fills its ring, and starts and stops it.

use super::linger::{LaunchDelay, Linger};
use super::{Engine, Kernel};
use crate::device::{Grid, Result, Stream};
use crate::shm::{Flags, RING_JOBS, Sequence, Status, Word};
use crate::{settings, stats};
use memoffset::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

/// Small blocks find room beside an application's kernels, and are no slower.
const THREADS: u32 = 256;
const MOST_COPYING_BLOCKS: u32 = 128;
/// Even on a full GPU a kernel that is fed without a pause ends now and then.
const JOBS_PER_LAUNCH: u64 = 1024;
/// More than a kernel takes for its last job and its exit.
const EXIT_TIME: Duration = Duration::from_micros(50);
const ADDRESS_BITS: u64 = (1 << 56) - 1;
const SERVES_PER_LOOK_AT_CLOCK: u32 = 4;
const MOST_GIVEN: usize = 8;

/// The host's half of the handshake, once it has written its jobs. The kernel says that it is leaving and then looks at
/// the ring again, so one of the two sees the other's write.
#[inline]
pub fn will_see_jobs<W: Word>(leaving: &W, launch: u64) -> bool {
    W::fence(SeqCst);
    leaving.load(Acquire) != launch
}

#[repr(C)]
struct RingState {
    relayed: [[u64; 4]; RING_JOBS],
    finished_parts: [u32; RING_JOBS],
    cursors: [u64; 256],
    end: [u64; 2],
}

#[repr(C)]
struct CopyArgs {
    jobs: usize,
    done: usize,
    leaving: usize,
    state: usize,
    linger_ns: u64,
    launch: u64,
    first_given: u64,
    given_count: u64,
    given: [[u64; 3]; MOST_GIVEN],
}

#[derive(Clone, Copy, PartialEq)]
enum Activity {
    Absent,
    Busy,
    /// Out of work, and left to wait for more.
    Lingering,
}

pub(super) struct Ring {
    engine: &'static Engine,
    flags: &'static Flags,
    args: CopyArgs,
    pub stream: Stream,
    /// A kernel that is not resident ends after the jobs that were there at its launch.
    pub is_resident: bool,
    copying_blocks: u32,
    next_block: u32,
    /// Job numbers: the next to write, the first not known to be done, the first that no kernel is sure to see, and the
    /// first of the current launch.
    next: u64,
    retired: u64,
    served: u64,
    launched_at: u64,
    /// How many jobs have come since all were last seen done, and how many did before that.
    burst: usize,
    last_burst: usize,
    /// When the stream was last known to be empty, and when it was last given a job.
    busy_since: Instant,
    served_at: Instant,
    /// Counts the calls of `serve`.
    serves: u32,
    kernel: Activity,
    /// The last job that a kernel was given did not come alone.
    had_company: bool,
    linger: Linger,
    delay: LaunchDelay,
}

impl Ring {
    /// `flags_for_gpu` is the GPU's address for the flags. `first` is a multiple of 256 laps, above all earlier jobs.
    pub fn new(
        engine: &'static Engine,
        flags: &'static Flags,
        flags_for_gpu: usize,
        stream: Stream,
        is_resident: bool,
        first: u64,
    ) -> Result<Ring> {
        flags.jobs.iter().flatten().for_each(|word| word.store(0, Relaxed));
        let start =
            Box::new(RingState { relayed: [[0; 4]; _], finished_parts: [0; _], cursors: [first; _], end: [0; _] });
        let state = engine.allocate(size_of::<RingState>())?;
        // SAFETY: the host end is `start`.
        unsafe { engine.copy(state, (&raw const *start) as usize, size_of::<RingState>()) }?;
        let args = CopyArgs {
            jobs: flags_for_gpu + offset_of!(Flags, jobs),
            done: flags_for_gpu + offset_of!(Flags, jobs_done),
            leaving: flags_for_gpu + offset_of!(Flags, leaving),
            state,
            linger_ns: settings::LINGER_US.get() * 1000,
            launch: first,
            first_given: 0,
            given_count: 0,
            given: [[0; 3]; _],
        };
        // The resident kernels of all ranks must fit on the GPU together, or one would wait for another to leave.
        let sharers = if is_resident && !engine.info.time_sliced { engine.ranks_on_gpu() as u32 } else { 1 };
        let copying_blocks = (engine.info.multiprocessors * 3 / sharers.max(3)).clamp(1, MOST_COPYING_BLOCKS);
        let (next, retired, served, launched_at) = (first, first, first, first);
        let (kernel, linger) = (Activity::Absent, Linger::default());
        Ok(Ring {
            engine,
            flags,
            args,
            stream,
            is_resident,
            copying_blocks,
            next_block: 0,
            next,
            retired,
            served,
            launched_at,
            burst: 0,
            last_burst: 0,
            kernel,
            linger,
            delay: LaunchDelay::default(),
            busy_since: Instant::now(),
            served_at: Instant::now(),
            serves: 0,
            had_company: false,
        })
    }

    fn sequence(number: u64) -> Sequence {
        Sequence { flag: number as usize % RING_JOBS, number: number + 1 }
    }

    /// Jobs that are not known to be done.
    pub fn unfinished(&mut self) -> u64 {
        while self.retired < self.next && self.flags.status(Ring::sequence(self.retired)) == Status::Done {
            self.retired += 1;
        }
        self.next - self.retired
    }

    /// Leaves a few slots for the jobs that stop a launch.
    pub fn has_room(&mut self) -> bool {
        let most = RING_JOBS as u64 - 8;
        self.next - self.retired < most || self.unfinished() < most
    }

    fn write(&mut self, to: usize, from: usize, shape: u64) -> Sequence {
        let lap = (self.next / RING_JOBS as u64 + 1) << 56;
        let job = Ring::sequence(self.next);
        for (word, value) in self.flags.jobs[job.flag].iter().zip([to as u64, from as u64, shape]) {
            word.store(value | lap, Release);
        }
        self.next += 1;
        job
    }

    /// Needs room, and a `serve` afterwards. It takes its part of the blocks among so many `sharers`.
    ///
    /// # Safety
    /// The kernel can address both ends until the job is done.
    pub unsafe fn push(&mut self, to: usize, from: usize, bytes: u32, leaves_device: bool, sharers: usize) -> Sequence {
        let parts =
            bytes.div_ceil(settings::BLOCK_BYTES.get() as u32).clamp(1, (self.copying_blocks / sharers as u32).max(1));
        self.burst += 1;
        // Block 0 has a job first, so it copies a lone small one. In a stream it is busy enough with relaying.
        let mut first_block = 0;
        if parts > 1 || self.retired < self.next {
            first_block = 1 + self.next_block;
            self.next_block = (self.next_block + parts) % self.copying_blocks;
        }
        let shape =
            u64::from(bytes) | u64::from(first_block) << 32 | u64::from(parts) << 40 | u64::from(leaves_device) << 48;
        self.write(to, from, shape)
    }

    fn stop(&mut self) {
        let job = self.write(0, 0, u64::from(self.args.launch as u32));
        self.flags.jobs_done[job.flag].store(job.number, Release);
        (self.served, self.kernel) = (self.next, Activity::Absent);
    }

    /// Makes sure that a kernel will see every job, whatever this process does next. If it returns a stream instead, wait
    /// for that, call `note_empty_stream`, and call this again.
    #[inline]
    pub fn serve(&mut self) -> Result<Option<Stream>> {
        if self.served == self.next {
            return Ok(None);
        }
        if self.is_cold() && self.unfinished() <= MOST_GIVEN as u64 {
            return self.launch_with_jobs().map(|()| None);
        }
        let is_running = self.kernel != Activity::Absent && will_see_jobs(&self.flags.leaving.0, self.args.launch);
        self.serves = self.serves.wrapping_add(1);
        if !(is_running && self.kernel == Activity::Busy) || self.serves.is_multiple_of(SERVES_PER_LOOK_AT_CLOCK) {
            let now = Instant::now();
            if !is_running && self.must_let_stream_empty(now) {
                return Ok(Some(self.stream));
            }
            self.served_at = now;
        }
        if self.kernel == Activity::Lingering {
            self.linger.record(is_running);
        }
        if !is_running {
            self.launch()?;
        }
        (self.served, self.kernel) = (self.next, Activity::Busy);
        let has_run_long = || self.next - self.launched_at >= JOBS_PER_LAUNCH || self.is_overdue(self.served_at);
        if !self.is_resident || (is_running && has_run_long()) {
            self.stop();
        }
        Ok(None)
    }

    /// Whether no kernel will see a new job, and one launched for it would not wait for more. On a time-sliced GPU it
    /// waits for the host, so that a step's copies share one turn. So it does for the rest of a long burst.
    #[inline]
    fn is_cold(&self) -> bool {
        let would_wait = || self.linger.is_due() || self.engine.takes_turns() || self.last_burst > MOST_GIVEN;
        self.kernel == Activity::Absent && !(self.is_resident && would_wait())
    }

    /// Whether a new job would take a launch that further ones could probably share.
    #[inline]
    pub fn expects_company(&self) -> bool {
        self.had_company && self.is_cold()
    }

    /// With the jobs among its arguments a kernel need not read host memory, nor relay them to its other blocks.
    fn launch_with_jobs(&mut self) -> Result<()> {
        let mut args = CopyArgs { first_given: self.served, given_count: self.next - self.served, ..self.args };
        for (given, number) in args.given.iter_mut().zip(self.served..self.next) {
            *given = std::array::from_fn(|word| self.flags.jobs[Ring::sequence(number).flag][word].load(Relaxed));
        }
        let blocks = args.given.iter().map(|[.., shape]| u32::from((shape >> 40) as u8)).sum();
        // SAFETY: as in `launch`.
        unsafe { self.engine.launch(Kernel::Copy, Grid { blocks, threads: THREADS }, &args, self.stream) }?;
        (self.served, self.had_company) = (self.next, self.next - self.retired > 1);
        self.linger.should_wait();
        Ok(())
    }

    /// A device synchronise in another thread waits for the kernel, however many messages keep coming.
    fn is_overdue(&self, now: Instant) -> bool {
        now - self.busy_since >= Duration::from_micros(settings::RESIDENT_US.get()) && !self.delay.is_gpu_full()
    }

    /// A new kernel is not enough for that thread. If CUDA has not seen the last one end, the thread may wait a thousand
    /// launches more.
    fn must_let_stream_empty(&mut self, now: Instant) -> bool {
        if now - self.served_at > Duration::from_nanos(self.args.linger_ns) + EXIT_TIME {
            self.busy_since = now;
        }
        // A kernel that has yet to start may be behind the application's.
        self.is_resident && self.is_overdue(now) && self.next - self.unfinished() > self.launched_at
    }

    pub fn note_empty_stream(&mut self) {
        self.busy_since = Instant::now();
    }

    fn launch(&mut self) -> Result<()> {
        self.args.launch += 1;
        (self.launched_at, self.args.linger_ns) = (self.served, self.delay.linger_ns());
        let grid = Grid { blocks: 1 + self.copying_blocks, threads: THREADS };
        // SAFETY: those are the kernel's arguments. The flags and the state outlive it.
        unsafe { self.engine.launch(Kernel::Copy, grid, &self.args, self.stream) }?;
        stats::RESIDENT_LAUNCHES.add(self.is_resident.into());
        self.delay.note_launch();
        Ok(())
    }

    /// Once every job is done, tells the kernel to leave unless waiting has paid lately. Returns whether they are.
    pub fn settle(&mut self) -> bool {
        let is_idle = self.unfinished() == 0;
        // On a time-sliced GPU the wait is for the other process, which a longer stay would only hold up.
        if !is_idle && self.retired == self.launched_at && self.is_resident && !self.engine.is_time_sliced() {
            self.delay.note_still_waiting();
        }
        if is_idle && self.burst > 0 {
            self.last_burst = std::mem::take(&mut self.burst);
        }
        if is_idle && self.kernel == Activity::Busy {
            self.kernel = Activity::Lingering;
            if !self.linger.should_wait() {
                self.stop();
            }
        }
        is_idle
    }

    /// After a failed launch: lets earlier kernels end, and has the runtime copy what they left.
    pub fn finish_without_kernel(&mut self) -> Result<()> {
        self.engine.call(|runtime| runtime.synchronize(self.stream))?;
        for job in (self.retired..self.next).map(Ring::sequence).filter(|job| self.flags.status(*job) != Status::Done) {
            let [to, from, shape, _] =
                self.flags.jobs[job.flag].each_ref().map(|word| word.load(Relaxed) & ADDRESS_BITS);
            // SAFETY: whoever pushed the job keeps both ends valid until it is done.
            unsafe { self.engine.copy(to as usize, from as usize, shape as u32 as usize) }?;
            self.flags.jobs_done[job.flag].store(job.number, Release);
        }
        Ok(())
    }
}
