//! What an engine knows of the node's other GPUs, and of the other ranks on its own.

use super::{DeviceAddress, Engine, MARKER_BYTES};
use crate::device::links::Links;
use crate::device::{Result, Runtime};
use crate::{Lock, settings};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// The reset marker also serves to try the way to its GPU: it holds a pattern, a word for each of a few peers to
/// write, and room for this GPU's own trials.
const PATTERN: [u64; 8] = [0x0123_4567_89ab_cdef, !0x0123_4567_89ab_cdef, 1, 2, 3, 5, 8, 13];
const PATTERN_BYTES: usize = size_of::<[u64; 8]>();
const WRITTEN_WORDS: usize = (MARKER_BYTES - 2 * PATTERN_BYTES) / size_of::<u64>();

static RANKS_ON_NODE: AtomicUsize = AtomicUsize::new(1);

pub fn note_ranks_on_node(ranks: usize) {
    RANKS_ON_NODE.store(ranks, Relaxed);
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    /// The runtime does not list the GPU, but may open its memory all the same.
    Hidden,
    Untried,
    Works,
    Refused,
}

pub(super) struct Peers {
    /// By identity.
    gpus: Lock<Vec<(u64, Verdict)>>,
    visible_gpus: usize,
    has_met_hidden_gpu: AtomicBool,
    has_sharer: AtomicBool,
    links: OnceLock<Links>,
    pattern: OnceLock<Option<DeviceAddress>>,
}

impl Peers {
    pub fn new(runtime: &dyn Runtime, ordinal: i32) -> Peers {
        let verdict = |peer| {
            if runtime.can_access_peer(ordinal, peer).unwrap_or(false) { Verdict::Untried } else { Verdict::Refused }
        };
        let others = (0..runtime.device_count().unwrap_or(0)).filter(|peer| *peer != ordinal);
        let gpus: Vec<_> =
            others.filter_map(|peer| Some((runtime.describe(peer).ok()?.identity, verdict(peer)))).collect();
        let (has_met_hidden_gpu, has_sharer, links, pattern) = Default::default();
        Peers { visible_gpus: 1 + gpus.len(), gpus: Lock::new(gpus), has_met_hidden_gpu, has_sharer, links, pattern }
    }
}

impl Engine {
    /// On the way to the GPU with this identity.
    #[inline]
    pub fn verdict(&self, identity: u64) -> Verdict {
        match identity {
            _ if identity == self.info.identity => Verdict::Works,
            0 => Verdict::Refused,
            _ => self
                .peers
                .gpus
                .lock()
                .iter()
                .find(|(known, _)| *known == identity)
                .map_or(Verdict::Hidden, |(_, verdict)| *verdict),
        }
    }

    pub fn set_verdict(&self, identity: u64, verdict: Verdict) {
        let mut gpus = self.peers.gpus.lock();
        self.peers.has_met_hidden_gpu.fetch_or(gpus.iter().all(|(known, _)| *known != identity), Relaxed);
        gpus.retain(|(known, _)| *known != identity);
        gpus.push((identity, verdict));
    }

    /// As far as is known.
    #[inline]
    pub fn reaches(&self, identity: u64) -> bool {
        self.verdict(identity) != Verdict::Refused
    }

    /// Whether kernels here may use the memory of the GPU with this identity, if it is within reach.
    pub fn runs_kernels_on(&self, identity: u64) -> bool {
        identity == self.info.identity || !self.info.caches_peer_memory
    }

    pub(super) fn knows_other_gpus(&self) -> bool {
        self.peers.visible_gpus > 1 || self.peers.has_met_hidden_gpu.load(Relaxed)
    }

    pub fn links(&self) -> Links {
        *self.peers.links.get_or_init(|| Links::new(self.runtime.link(self.device.ordinal), self.info.pci))
    }

    /// The memory that peers may try, and whether this call has prepared it.
    pub fn pattern(&'static self) -> Option<(DeviceAddress, bool)> {
        let mut is_new = false;
        let write = || {
            let at = self.reset_marker.map(|allocation| DeviceAddress {
                engine: self,
                allocation,
                address: allocation.base,
            })?;
            is_new = true;
            // SAFETY: the marker has room.
            unsafe { self.write(&at.allocation, at.address, bytemuck::bytes_of(&PATTERN)) }.ok().map(|()| at)
        };
        self.peers.pattern.get_or_init(write).map(|at| (at, is_new))
    }

    /// Whether a mapping of a peer's pattern can be read and written from this GPU.
    ///
    /// # Safety
    /// It is one.
    pub unsafe fn try_pattern(&self, mapped: usize) -> Result<bool> {
        static ONE_AT_A_TIME: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let Some(own) = self.reset_marker.map(|marker| marker.base + MARKER_BYTES - PATTERN_BYTES) else {
            return Ok(true);
        };
        let written = mapped + PATTERN_BYTES + self.info.identity as usize % 251 % WRITTEN_WORDS * size_of::<u64>();
        let (_only_trial, mut read) = (ONE_AT_A_TIME.lock(), PATTERN.map(|_| 0));
        // SAFETY: the caller's promise, and the host's end is `read`. The first word goes there and back, in the second's place.
        unsafe {
            self.copy(own, mapped, PATTERN_BYTES)?;
            self.copy(written, own, size_of::<u64>())?;
            self.copy(own + size_of::<u64>(), written, size_of::<u64>())?;
            self.copy(read.as_mut_ptr() as usize, own, PATTERN_BYTES)?;
        }
        Ok(read[..2] == [PATTERN[0]; 2] && read[2..] == PATTERN[2..])
    }

    /// Another rank has been seen on this GPU.
    #[inline]
    pub fn note_sharer(&self) {
        if !self.peers.has_sharer.load(Relaxed) {
            self.peers.has_sharer.store(true, Relaxed);
        }
    }

    /// An estimate, for ranks that are spread evenly over the GPUs.
    pub fn ranks_on_gpu(&self) -> usize {
        let least = 1 + usize::from(self.peers.has_sharer.load(Relaxed));
        let gpus = 1 + self.peers.gpus.lock().len();
        if least == 1 && self.peers.has_met_hidden_gpu.load(Relaxed) {
            1
        } else {
            RANKS_ON_NODE.load(Relaxed).div_ceil(gpus).max(least)
        }
    }

    /// Whether the work of a rank on that GPU can run only while this process's does not.
    pub fn alternates_with(&self, identity: u64) -> bool {
        identity == self.info.identity && (self.info.time_sliced || self.would_take_turns())
    }

    /// Whether another rank takes turns with this one on the GPU.
    pub fn is_time_sliced(&self) -> bool {
        self.info.time_sliced && self.peers.has_sharer.load(Relaxed)
    }

    /// Whether any ranks that share this GPU should leave their work to the one that used it last.
    pub fn would_take_turns(&self) -> bool {
        settings::HAND_OVER.or_auto(self.info.time_sliced)
    }

    /// The same, if some do.
    pub fn takes_turns(&self) -> bool {
        settings::HAND_OVER.or_auto(self.is_time_sliced())
    }
}
