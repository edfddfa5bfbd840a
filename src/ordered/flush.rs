//! When batches of steps are launched, and when a stream's memory is let go.
//!
//! A batch waits a moment for the operations that have been started and not yet matched, so that all of an MPI_Sendrecv or
//! an MPI_Waitall is one launch. All streams are flushed together, since the application may have one wait for another.

use super::{OrderedStream, STREAMS};
use crate::node::now;
use crate::{ompi, settings};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

/// The launches of a graph are paid for at every replay.
const CAPTURED_FUSE_US: u64 = 50_000;

static HAS_STEPS: AtomicBool = AtomicBool::new(false);
static HAS_CAPTURED_STEPS: AtomicBool = AtomicBool::new(false);
/// How many operations will soon add steps. A wrong count costs only time.
static EXPECTED: AtomicUsize = AtomicUsize::new(0);
/// Zero until a batch has been seen to wait.
static WAITING_SINCE: AtomicU64 = AtomicU64::new(0);

/// An operation that will soon add steps, until this is dropped.
pub struct Expected;

pub fn expect() -> Expected {
    EXPECTED.fetch_add(1, Relaxed);
    Expected
}

impl Drop for Expected {
    fn drop(&mut self) {
        note_match();
    }
}

/// For a receive that has been posted, and that nothing of ferry's holds until `note_match`.
pub fn note_receive() {
    std::mem::forget(expect());
}

pub fn note_match() {
    let _ = EXPECTED.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
}

pub(super) fn note_steps(is_captured: bool) {
    HAS_CAPTURED_STEPS.store(is_captured, Relaxed);
    HAS_STEPS.store(true, Release);
    ompi::progress::start();
}

/// No lock is held between two of them.
fn streams() -> impl Iterator<Item = Arc<OrderedStream>> {
    (0..).map_while(|index| STREAMS.read().get(index).cloned()).flatten()
}

pub fn flush() {
    HAS_STEPS.swap(false, Acquire);
    WAITING_SINCE.store(0, Relaxed);
    streams().for_each(|stream| stream.launch());
}

/// Belongs in MPI's progress loop. Returns whether it has flushed.
#[inline]
pub fn progress() -> bool {
    HAS_STEPS.load(Relaxed) && flush_if_due()
}

#[inline(never)]
fn flush_if_due() -> bool {
    if EXPECTED.load(Relaxed) > 0 {
        let (time, patience) =
            (now(), if HAS_CAPTURED_STEPS.load(Relaxed) { CAPTURED_FUSE_US } else { settings::FUSE_US.get() });
        if time.saturating_sub(WAITING_SINCE.compare_exchange(0, time, Relaxed, Relaxed).err().unwrap_or(time))
            < patience
        {
            return false;
        }
        // What has taken this long should not hold up the next batch as well.
        EXPECTED.store(0, Relaxed);
    }
    flush();
    true
}

/// Lets go of what ended steps have held, and of the streams that are no longer in use.
pub fn keep_house() {
    for stream in streams() {
        let Some(mut state) = stream.state.try_lock() else { continue };
        let on_gpu = stream.on_gpu().filter(|on_gpu| !on_gpu.engine.was_reset());
        let ended = on_gpu.map_or(u64::MAX, |on_gpu| on_gpu.ended());
        while state.held.pop_front_if(|(number, _)| *number <= ended).is_some() {}
        // The table and this loop have one each, and nothing finds a stream that only they have.
        let is_unused = Arc::strong_count(&stream) == 2 && !state.has_steps() && state.last_run <= ended;
        if is_unused && on_gpu.is_none_or(|on_gpu| !on_gpu.engine.is_alive() || state.free.release(on_gpu.engine)) {
            STREAMS.write()[stream.index].take_if(|known| Arc::ptr_eq(known, &stream) && Arc::strong_count(known) == 2);
        }
    }
}

/// At the end of MPI, before the mappings that steps use are closed.
pub fn shut_down() {
    flush();
    for stream in streams() {
        let state = &mut *stream.state.lock();
        if let Some(on_gpu) = stream.on_gpu().filter(|on_gpu| on_gpu.engine.is_alive()) {
            // The stream itself may have been destroyed. Nothing is left to do about a failure here.
            let _ =
                (on_gpu.ended() < state.last_run).then(|| on_gpu.engine.call(|runtime| runtime.synchronize_device()));
        }
        state.held.clear();
        state.held_for_graphs.clear();
    }
}
