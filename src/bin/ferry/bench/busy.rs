//! The latency of a message while the application's kernels fill the GPU.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use ferry::device::{self, Device, Event, Function, Grid, Runtime, Stream};
use parking_lot::Mutex;

use super::Benchmark;
use super::gpu::Pattern;
use super::point_to_point::{LATENCY, latency_with};
use super::rank::Rank;

pub const BUSY: Benchmark = Benchmark {
    name: "busy",
    about: "half of a round trip, while both ranks fill the GPU with kernels of many short blocks",
    default_sizes: "8,64K,4M",
    measure: |rank, bytes| measure(rank, bytes, 48),
    floor: None,
    ..LATENCY
};

pub const BUSY_LONG_BLOCKS: Benchmark = Benchmark {
    name: "busy-long-blocks",
    about: "the same, with blocks that last as long as their kernel",
    measure: |rank, bytes| measure(rank, bytes, 1),
    ..BUSY
};

/// The arithmetic of a kernel for each thread that the GPU can hold: about a millisecond on a current one.
const ROUNDS_PER_KERNEL: u32 = 24 << 10;
const QUEUED_KERNELS: usize = 3;
const NAP: Duration = Duration::from_micros(500);

/// `LoadArgs` of bench.cu.
#[repr(C)]
struct LoadArgs {
    counts: u64,
    rounds: u64,
}

/// Keeps kernels queued on a stream of the application's priority.
struct Load {
    runtime: &'static dyn Runtime,
    device: Device,
    kernel: Function,
    grid: Grid,
    args: LoadArgs,
    /// Held by whoever needs the device to fall idle.
    pause: Mutex<()>,
    should_stop: AtomicBool,
}

impl Load {
    /// Returns how many kernels it ran.
    fn feed(&self) -> device::Result<u32> {
        let (runtime, _entered) = (self.runtime, self.runtime.enter(self.device)?);
        let stream: Stream = runtime.create_stream()?;
        let ends = (0..QUEUED_KERNELS).map(|_| runtime.create_event()).collect::<device::Result<Vec<Event>>>()?;
        let mut launched = 0;
        while launched == 0 || !self.should_stop.load(Relaxed) {
            let end = ends[launched as usize % QUEUED_KERNELS];
            if !runtime.has_happened(end)? {
                thread::sleep(NAP);
                continue;
            }
            let _unpaused = self.pause.lock();
            // SAFETY: those are the kernel's arguments, and the counts outlive this function's wait.
            unsafe { runtime.launch(self.kernel, self.grid, device::bytes_of(&self.args), stream) }?;
            runtime.record_event(end, stream)?;
            launched += 1;
        }
        runtime.synchronize(stream).and_then(|()| runtime.destroy_stream(stream))?;
        ends.into_iter().try_for_each(|end| runtime.destroy_event(end)).map(|()| launched)
    }
}

/// A kernel has enough blocks to fill the GPU `waves` times.
fn measure(rank: &Rank, bytes: usize, waves: u32) -> Result<f64> {
    let gpu = &rank.gpu;
    let counts = gpu.allocate(8)?;
    gpu.upload(counts.all(), &[0, 0])?;
    let load = Load {
        runtime: gpu.runtime,
        device: gpu.device,
        kernel: gpu.kernel(c"bench_load")?,
        grid: Grid { blocks: gpu.full_grid().blocks * waves, ..gpu.full_grid() },
        args: LoadArgs { counts: counts.all().address, rounds: (ROUNDS_PER_KERNEL / waves).into() },
        pause: Mutex::default(),
        should_stop: AtomicBool::new(false),
    };
    let mut launched = Ok(0);
    let latency = latency_with(rank, bytes, |reset, round_trip| {
        thread::scope(|scope| {
            let feeder = scope.spawn(|| load.feed());
            let reset_and_refill = || {
                let paused = load.pause.lock();
                reset()?;
                drop(paused);
                thread::sleep(2 * NAP);
                Ok(())
            };
            let seconds = rank.time(reset_and_refill, round_trip);
            load.should_stop.store(true, Relaxed);
            launched = feeder.join().map_err(|_| anyhow!("the thread that fills the GPU failed"))?;
            seconds
        })
    })?;
    // The hash of word 0 is 0.
    let blocks = Pattern { first_word: 0, offset: launched?.wrapping_mul(load.grid.blocks) };
    ensure!(gpu.verify(counts.all().part(0, 4), blocks).is_ok(), "not all of the application's kernels ran");
    Ok(latency)
}
