//! What a rank needs to work on the device memory of the others on its node: their segments, mappings of their
//! allocations, and the completions of their work.

mod default_stream;
mod exports;
mod layouts;
mod mappings;
mod peers;
mod trial;
mod vmm;
mod vmm_socket;

pub use default_stream::EarlierWork;
pub use exports::{Lifetime, SharedAddress, has_shared_large, share, share_for};
pub use layouts::{SharedLayout, map_side, share_buffer};
pub use mappings::{Lease, map};
pub use peers::{explain_no_peer, find, peer, pin_staged, wait_on_gpu, watch};

use crate::engine::{self, Engine, Urgency};
use crate::shm::{Attached, Process};
use crate::{ompi, warn};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

/// For so many turns of housekeeping, freed memory may stay mapped because messages are under way.
const MOST_POSTPONED_CLOSINGS: u32 = 5;

static HAS_JOINED: AtomicBool = AtomicBool::new(false);
/// Work has been queued on a GPU where it matters who used it last.
static HAS_USED_GPU: AtomicBool = AtomicBool::new(false);
/// When the exports were last swept for a barrier.
static SWEPT_AT: AtomicU64 = AtomicU64::new(0);

/// Microseconds on a clock that the processes of a node share.
#[inline]
pub fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it fills the struct.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

#[cold]
pub fn report_no_segment(error: &std::io::Error) {
    warn!(
        "device messages will be slow, since there is no System V shared memory: {error}. Check kernel.shmmax and ulimit -v."
    );
}

/// This process's segment. From the first call on, the node needs `keep_house`.
#[inline]
pub fn own() -> Option<&'static Attached<Process>> {
    let own = Process::own().map_err(report_no_segment).ok()?;
    if !HAS_JOINED.load(Relaxed) {
        own.has_left.0.store(0, Release);
        engine::note_ranks_on_node(ompi::ranks_on_node());
        SWEPT_AT.store(now(), Relaxed);
        HAS_JOINED.store(true, Relaxed);
        ompi::progress::start();
    }
    Some(own)
}

/// The same, but it makes none.
#[inline]
pub fn joined() -> Option<&'static Attached<Process>> {
    HAS_JOINED.load(Relaxed).then(|| Process::own().ok())?
}

/// Call after queueing work for this rank's own sake. On a time-sliced GPU the latest user can issue without a switch.
#[inline]
pub fn note_gpu_use(engine: &Engine) {
    if engine.takes_turns() {
        HAS_USED_GPU.store(true, Relaxed);
    }
}

/// Starts what the engines have queued. Must come before the caller waits for that, or returns to the application.
#[inline]
pub fn flush() {
    engine::flush();
    ompi::progress::start();
    if HAS_USED_GPU.load(Relaxed) {
        HAS_USED_GPU.store(false, Relaxed);
        joined().inspect(|own| own.gpu_used_at.0.store(now(), Relaxed));
    }
}

/// The work that is due every few milliseconds. Closing a mapping needs an idle GPU, so it is left for a moment when no
/// message is under way, unless none comes.
pub fn keep_house(is_quiet: bool) {
    static POSTPONED: AtomicU32 = AtomicU32::new(0);
    engine::check_health();
    exports::sweep(0, 0);
    if is_quiet || POSTPONED.fetch_add(1, Relaxed) >= MOST_POSTPONED_CLOSINGS {
        POSTPONED.store(0, Relaxed);
        close_unneeded(Urgency::Low);
    }
}

/// For a call that synchronises ranks: after two of them, what was freed before can be allocated again. A barrier looks
/// at allocations of any size, for a small share of the time since the last one.
pub fn release_freed(is_barrier: bool) {
    const MICROSECONDS_PER_CHECK: u64 = 4;
    if joined().is_none() {
        return;
    } else if is_barrier {
        let time = now();
        exports::sweep(0, (time.saturating_sub(SWEPT_AT.swap(time, Relaxed)) / MICROSECONDS_PER_CHECK) as usize);
    } else {
        exports::sweep(exports::LARGE_BYTES, 0);
    }
    close_unneeded(Urgency::High);
}

fn close_unneeded(urgency: Urgency) {
    mappings::close_freed();
    peers::forget(Process::has_left);
    engine::release_on_idle_gpus(urgency);
}

/// At the end of MPI. The exports stay, since MPI may start again while peers still have them mapped.
pub fn leave() {
    joined().inspect(|own| own.has_left.0.store(1, Release));
    HAS_JOINED.store(false, Relaxed);
    mappings::close_all();
    peers::forget(|_| true);
    engine::release_on_idle_gpus(Urgency::High);
}
