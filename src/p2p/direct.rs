//! The route from device to device: one copy, issued by whichever end claims the descriptor.

use super::descriptor::{Descriptor, Generation, Phase};
use crate::engine::{Buffer, Completion, Engine, Kernel, Place, Reach};
use crate::explain;
use crate::node::{self, Lease, SharedAddress, now};
use crate::shm::Process;
use crate::shm::SegmentKey;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Sender,
    Receiver,
}

/// One end's view of a direct copy.
#[derive(Default)]
pub struct DirectCopy {
    completion: Option<Completion>,
    /// Of the peer's data, and of the table of its layout.
    _leases: [Option<Lease>; 2],
}

impl DirectCopy {
    /// Issues the copy for a descriptor that this rank has claimed. `None` leaves it claimed.
    #[inline]
    pub fn start(
        (descriptor, generation): (&Descriptor, Generation),
        role: Role,
        buffer: &Buffer,
        other: &SharedAddress,
        bytes: usize,
    ) -> Option<DirectCopy> {
        let (own, is_receiver) = (buffer.device()?, role == Role::Receiver);
        let engine = own.engine;
        let (queued, _leases) = if matches!(buffer.place(), Place::Device(_)) && other.span_bytes == 0 {
            let lease = node::map(engine, other, bytes)?;
            let (to, from) = if is_receiver { (own.address, lease.address) } else { (lease.address, own.address) };
            let leaves_device = !is_receiver && other.gpu != engine.info.identity;
            let reach = Reach::of(lease.suits_kernels && own.suits_kernels(bytes), leaves_device);
            // SAFETY: neither request completes before the copy has ended, and the lease is kept as long.
            (unsafe { engine.queue_copy(to, from, bytes, reach) }, [Some(lease), None])
        } else {
            let own = engine.kernel(Kernel::Pack).ok().and(buffer.side())?;
            let layout = if is_receiver { &descriptor.source_layout } else { &descriptor.target_layout };
            let (other, leases) = node::map_side(engine, other, || layout.get(), bytes)?;
            let (to, from) = if is_receiver { (own, other) } else { (other, own) };
            // SAFETY: as above, and each request holds its layout.
            (unsafe { engine.queue_pack(to, from, bytes) }, leases)
        };
        let completion = queued.inspect_err(|error| explain!("staging {bytes} bytes: {error}")).ok()?;
        descriptor.state.run(generation, || descriptor.completion.set(completion.share()));
        Some(DirectCopy { completion: Some(completion), _leases })
    }

    /// Once the copy is known to run, this no longer reads the descriptor, whose cache line the other rank is using.
    #[inline]
    pub fn phase(&self, (descriptor, generation): (&Descriptor, Generation)) -> Phase {
        if self.completion.is_some() { Phase::Running } else { descriptor.state.phase(generation) }
    }

    /// For a descriptor that has been seen `Running`: whether the copy succeeded, once it has ended.
    #[inline]
    pub fn outcome(&mut self, (descriptor, generation): (&Descriptor, Generation)) -> Option<bool> {
        if self.completion.is_none() {
            let shared = descriptor.state.read_running(generation, || descriptor.completion.get())?;
            self.completion = node::find(&shared);
            // A rank that has left has ended the descriptor first.
            if self.completion.is_none() && descriptor.state.phase(generation) == Phase::Running {
                return node::watch(&shared).map_or(Some(false), |completion| completion.outcome());
            }
        }
        self.completion.as_ref()?.outcome()
    }
}

/// Who issues the copies of two ranks that take turns on a GPU. A count lost between threads does no harm.
pub mod hand_over {
    use super::*;

    /// A one-way stream flows faster when its receiver issues the copies, which after this many is worth a switch of the GPU.
    const MOST_HANDED_OVER: i32 = 96;
    /// A rank that has been away from its messages for this many microseconds has probably run a kernel.
    const ABSENCE_US: u64 = 50;

    /// By how many the copies that this rank has left to their senders outnumber its own sends.
    static HANDED_OVER: AtomicI32 = AtomicI32::new(0);
    /// Zero until the rank has sent from such a GPU.
    static ACTIVE_AT: AtomicU64 = AtomicU64::new(0);

    /// For so many more receives the GPU counts as contended.
    static CONTENDED_FOR: AtomicI32 = AtomicI32::new(0);
    const CONTENDED_RECEIVES: i32 = 8;

    #[inline]
    pub fn note_activity() {
        if ACTIVE_AT.load(Relaxed) != 0 {
            ACTIVE_AT.store(now(), Relaxed);
        }
    }

    #[inline]
    pub fn note_send(own: &Process) {
        HANDED_OVER.store((HANDED_OVER.load(Relaxed) - 1).max(-MOST_HANDED_OVER), Relaxed);
        let (left_at, time) = (ACTIVE_AT.load(Relaxed), now());
        ACTIVE_AT.store(time, Relaxed);
        if time.saturating_sub(left_at) > ABSENCE_US {
            own.gpu_used_at.0.store(time, Relaxed);
            CONTENDED_FOR.store(CONTENDED_RECEIVES, Relaxed);
        }
    }

    /// Whether a third rank probably wants the GPU too, so that a copy by either end would wait for its turn: the ranks run
    /// kernels, or this one hears from several.
    pub fn is_contended(engine: &Engine, sender: SegmentKey) -> bool {
        static LAST_SENDER: AtomicU64 = AtomicU64::new(0);
        let is_another = ![0, sender.0].contains(&LAST_SENDER.load(Relaxed));
        LAST_SENDER.store(sender.0, Relaxed);
        let left = if is_another { CONTENDED_RECEIVES } else { CONTENDED_FOR.load(Relaxed) };
        CONTENDED_FOR.store((left - 1).max(0), Relaxed);
        left > 0 && engine.ranks_on_gpu() > 2
    }

    /// Whether leaving a copy to its sender saves a switch of the GPU.
    #[inline]
    pub fn pays(engine: &Engine, source: &SharedAddress, own: &Process, sender: &Process) -> bool {
        let is_shared = engine.takes_turns() && source.gpu == engine.info.identity;
        is_shared && sender.gpu_used_at.0.load(Relaxed) > own.gpu_used_at.0.load(Relaxed) && {
            let count = HANDED_OVER.load(Relaxed);
            HANDED_OVER.store(if count < MOST_HANDED_OVER { count + 1 } else { 0 }, Relaxed);
            count < MOST_HANDED_OVER
        }
    }
}
