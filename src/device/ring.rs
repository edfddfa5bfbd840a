//! The host's side of the copy kernel (kernels/copy.cu): fills its ring, and starts and stops it.

use super::board::{Board, Mark, RING_JOBS, Status};
use super::gpu::Gpu;
use super::kernels;
use super::linger::{LaunchDelay, Linger};
use super::runtime::{Function, Grid, Result, Stream};
use crate::{settings, stats};
use memoffset::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

/// Small blocks find room beside an application's kernels, and are no slower.
const THREADS: u32 = 256;
const MOST_COPYING_BLOCKS: u32 = 128;
/// Even on a full GPU a kernel that is fed without a pause ends now and then.
const JOBS_PER_LAUNCH: u64 = 1024;
/// More than a kernel takes for its last job and its exit.
const EXIT_TIME: Duration = Duration::from_micros(50);
const ADDRESS_BITS: u64 = (1 << 56) - 1;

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
}

#[derive(Clone, Copy, PartialEq)]
enum Kernel {
    Absent,
    Busy,
    /// Out of work, and left to wait for more.
    Lingering,
}

pub struct Ring {
    gpu: &'static Gpu,
    board: &'static Board,
    function: Function,
    args: CopyArgs,
    stream: Stream,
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
    /// When the stream was last known to be empty, and when it was last given a job.
    busy_since: Instant,
    served_at: Instant,
    kernel: Kernel,
    linger: Linger,
    delay: LaunchDelay,
}

impl Ring {
    /// `board_address` is the GPU's address for the board. `first` is a multiple of 256 laps, above all earlier jobs.
    pub fn new(
        gpu: &'static Gpu,
        board: &'static Board,
        board_address: usize,
        stream: Stream,
        is_resident: bool,
        first: u64,
    ) -> Result<Ring> {
        let function = gpu.kernel(&kernels::COPY, c"copy_ring")?;
        board.jobs.iter().flatten().for_each(|word| word.store(0, Relaxed));
        let start =
            Box::new(RingState { relayed: [[0; 4]; _], finished_parts: [0; _], cursors: [first; _], end: [0; _] });
        let state = gpu.allocate(size_of::<RingState>())?;
        // SAFETY: the host end is `start`.
        unsafe { gpu.copy(state, (&raw const *start) as usize, size_of::<RingState>()) }?;
        let args = CopyArgs {
            jobs: board_address + offset_of!(Board, jobs),
            done: board_address + offset_of!(Board, jobs_done),
            leaving: board_address + offset_of!(Board, leaving),
            state,
            linger_ns: settings::LINGER_US.get() * 1000,
            launch: first,
        };
        let copying_blocks = gpu.info.multiprocessors.clamp(1, MOST_COPYING_BLOCKS);
        let (next, retired, served, launched_at) = (first, first, first, first);
        let (kernel, linger) = (Kernel::Absent, Linger::default());
        Ok(Ring {
            gpu,
            board,
            function,
            args,
            stream,
            is_resident,
            copying_blocks,
            next_block: 0,
            next,
            retired,
            served,
            launched_at,
            kernel,
            linger,
            delay: LaunchDelay::default(),
            busy_since: Instant::now(),
            served_at: Instant::now(),
        })
    }

    pub fn state_address(&self) -> usize {
        self.args.state
    }

    fn mark(number: u64) -> Mark {
        Mark { word: number % RING_JOBS as u64, value: number + 1 }
    }

    /// Jobs that are not known to be done.
    pub fn unfinished(&mut self) -> u64 {
        while self.retired < self.next && self.board.status(Ring::mark(self.retired)) == Status::Done {
            self.retired += 1;
        }
        self.next - self.retired
    }

    /// Leaves a few slots for the jobs that stop a launch.
    pub fn has_room(&mut self) -> bool {
        let most = RING_JOBS as u64 - 8;
        self.next - self.retired < most || self.unfinished() < most
    }

    fn write(&mut self, to: usize, from: usize, shape: u64) -> Mark {
        let lap = (self.next / RING_JOBS as u64 + 1) << 56;
        let mark = Ring::mark(self.next);
        for (word, value) in self.board.jobs[mark.word as usize].iter().zip([to as u64, from as u64, shape]) {
            word.store(value | lap, Release);
        }
        self.next += 1;
        mark
    }

    /// Needs room, and a `serve` afterwards.
    pub fn push(&mut self, to: usize, from: usize, bytes: u32, leaves_device: bool) -> Mark {
        let parts = bytes.div_ceil(settings::BLOCK_BYTES.get() as u32).clamp(1, self.copying_blocks);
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
        let mark = self.write(0, 0, u64::from(self.args.launch as u32));
        self.board.jobs_done[mark.word as usize].store(mark.value, Release);
        (self.served, self.kernel) = (self.next, Kernel::Absent);
    }

    /// Makes sure that a kernel will see every job, whatever this process does next.
    pub fn serve(&mut self) -> Result<()> {
        if self.served == self.next {
            return Ok(());
        }
        // The kernel says that it is leaving and then looks again, so one of the two sides sees the other's write.
        fence(SeqCst);
        let is_running = self.kernel != Kernel::Absent && self.board.leaving.0.load(Acquire) != self.args.launch;
        if self.kernel == Kernel::Lingering {
            self.linger.record(is_running);
        }
        let now = Instant::now();
        if !is_running {
            self.let_stream_empty(now)?;
            self.launch()?;
        }
        (self.served, self.served_at, self.kernel) = (self.next, now, Kernel::Busy);
        if !self.is_resident
            || (is_running && (self.next - self.launched_at >= JOBS_PER_LAUNCH || self.is_overdue(now)))
        {
            self.stop();
        }
        Ok(())
    }

    /// A device synchronise in another thread waits for the kernel, however many messages keep coming.
    fn is_overdue(&self, now: Instant) -> bool {
        now - self.busy_since >= Duration::from_micros(settings::RESIDENT_US.get()) && !self.delay.is_gpu_full()
    }

    /// A new kernel is not enough for that thread. If CUDA has not seen the last one end, the thread may wait a thousand
    /// launches more.
    fn let_stream_empty(&mut self, now: Instant) -> Result<()> {
        if now - self.served_at > Duration::from_nanos(self.args.linger_ns) + EXIT_TIME {
            self.busy_since = now;
        } else if self.is_resident && self.is_overdue(now) {
            self.unfinished();
            // A kernel that has yet to start may be behind the application's.
            if self.retired > self.launched_at {
                self.gpu.enter().and_then(|_entered| self.gpu.runtime.synchronize(self.stream))?;
                self.busy_since = now;
            }
        }
        Ok(())
    }

    fn launch(&mut self) -> Result<()> {
        self.args.launch += 1;
        (self.launched_at, self.args.linger_ns) = (self.served, self.delay.linger_ns());
        let grid = Grid { blocks: 1 + self.copying_blocks, threads: THREADS };
        // SAFETY: those are the kernel's arguments. The board and the state outlive it.
        unsafe { self.gpu.launch(self.function, grid, &self.args, self.stream) }?;
        stats::RESIDENT_LAUNCHES.add(self.is_resident.into());

        self.delay.note_launch();
        Ok(())
    }

    /// Once every job is done, tells the kernel to leave unless waiting has paid lately. Returns whether they are.
    pub fn settle(&mut self) -> bool {
        let is_idle = self.unfinished() == 0;
        // On a time-sliced GPU the wait is for the other process, which a longer stay would only hold up.
        if !is_idle && self.retired == self.launched_at && self.is_resident && !self.gpu.info.time_sliced {
            self.delay.note_still_waiting();
        }
        if is_idle && self.kernel == Kernel::Busy {
            self.kernel = Kernel::Lingering;
            if !self.linger.should_wait() {
                self.stop();
            }
        }
        is_idle
    }

    /// After a failed launch: lets earlier kernels end, and has the runtime copy what they left.
    pub fn finish_without_kernel(&mut self) -> Result<()> {
        let _entered = self.gpu.enter()?;
        self.gpu.runtime.synchronize(self.stream)?;
        for mark in (self.retired..self.next).map(Ring::mark).filter(|mark| self.board.status(*mark) != Status::Done) {
            let [to, from, shape, _] =
                self.board.jobs[mark.word as usize].each_ref().map(|word| word.load(Relaxed) & ADDRESS_BITS);
            // SAFETY: whoever pushed the job keeps both ends valid until it is done.
            unsafe { self.gpu.copy(to as usize, from as usize, shape as u32 as usize) }?;
            self.board.jobs_done[mark.word as usize].store(mark.value, Release);
        }
        Ok(())
    }
}
