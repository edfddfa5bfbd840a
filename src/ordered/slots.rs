//! Slots: device memory that peers map once, with a flag for each reader and room for data.
//!
//! The owner waits until the flags are zero, fills the slot and sets them. Each reader waits for its flag, reads, and
//! clears it. No value changes from one use to the next, so the same steps can be replayed.

use super::OrderedStream;
use crate::engine::reduce::MOST_OPERANDS;
use crate::engine::{Block, DeviceAddress, Engine};
use crate::node::{self, SharedAddress};
use crate::settings;
use arrayvec::ArrayVec;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

const FLAG_BYTES: usize = MOST_OPERANDS * size_of::<u64>();
/// The last fills an arena, and is for a time-sliced GPU, where each piece costs a turn.
const CAPACITIES: [usize; 6] = [0, 4 << 10, 64 << 10, MIDDLE_BYTES, LONG_BYTES, 2 * LONG_BYTES];
pub const MIDDLE_BYTES: usize = 1 << 20;
const LONG_BYTES: usize = 15 << 19;
/// So many short messages may be ahead of their readers before a stream waits for one.
const SHORT_SLOTS: usize = 8;

static TAKEN_BYTES: AtomicUsize = AtomicUsize::new(0);
static HAS_UNREACHABLE_PEER: AtomicBool = AtomicBool::new(false);

/// Messages to some rank of the node do not pass through ferry, so it cannot promise to buffer one.
pub fn note_unreachable_peer() {
    HAS_UNREACHABLE_PEER.store(true, Relaxed);
}

pub fn has_unreachable_peer() -> bool {
    HAS_UNREACHABLE_PEER.load(Relaxed)
}

pub fn flag_of(slot: usize, reader: usize) -> usize {
    slot + reader * size_of::<u64>()
}

pub fn data_of(slot: usize) -> usize {
    slot + FLAG_BYTES
}

#[derive(Clone, Copy, PartialEq)]
struct Kind {
    capacity: usize,
    readers: usize,
    /// A replay comes at any time, so it cannot share a slot with a send that may never be matched.
    is_captured: bool,
}

pub struct Slot {
    block: Block,
    pub shared: SharedAddress,
    kind: Kind,
    /// Readers have been given steps that clear its flags.
    has_readers: bool,
}

impl Slot {
    fn new(engine: &'static Engine, kind: Kind) -> Option<Slot> {
        // The longest must leave room for shorter ones, and those for other uses of the pool.
        let eighths = if kind.capacity >= LONG_BYTES { 5 } else { 7 };
        (TAKEN_BYTES.load(Relaxed) + kind.capacity <= settings::SCRATCH_BYTES.bytes() / 8 * eighths).then_some(())?;
        let block = engine.zeroed_scratch(FLAG_BYTES + kind.capacity, kind.readers * size_of::<u64>())?;
        let shared = Some(node::share(&DeviceAddress::locate(block.address())?.ok()?))
            .filter(|it| it.can_be_mapped(FLAG_BYTES))?;
        TAKEN_BYTES.fetch_add(kind.capacity, Relaxed);
        Some(Slot { block, shared, kind, has_readers: false })
    }

    pub fn address(&self) -> usize {
        self.block.address()
    }

    pub fn capacity(&self) -> usize {
        self.kind.capacity
    }

    pub fn flags(&self) -> ArrayVec<usize, MOST_OPERANDS> {
        (0..self.kind.readers).map(|reader| flag_of(self.address(), reader)).collect()
    }

    /// Returns whether the use must wait for earlier readers. A slot without data has been waited for already.
    pub(super) fn begin_use(&mut self) -> bool {
        (std::mem::replace(&mut self.has_readers, true) || self.kind.is_captured) && self.kind.capacity > 0
    }

    fn is_being_read(&self, engine: &Engine) -> bool {
        let mut flags = [0_u64; MOST_OPERANDS];
        // SAFETY: both have a word for each reader.
        let mut read = || unsafe {
            engine.copy(flags.as_mut_ptr() as usize, self.address(), self.kind.readers * size_of::<u64>())
        };
        self.has_readers && read().is_ok() && flags.iter().any(|flag| *flag != 0)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        TAKEN_BYTES.fetch_sub(self.kind.capacity, Relaxed);
    }
}

#[derive(Default)]
pub(super) struct FreeSlots {
    /// Of each kind, the one that was used longest ago first.
    lists: Vec<(Kind, VecDeque<Slot>)>,
    /// A graph sets their flags, and no reader clears them.
    lost: Vec<Slot>,
}

impl FreeSlots {
    fn of(&mut self, kind: Kind) -> &mut VecDeque<Slot> {
        let index = self.lists.iter().position(|(known, _)| *known == kind).unwrap_or_else(|| {
            self.lists.push((kind, VecDeque::new()));
            self.lists.len() - 1
        });
        &mut self.lists[index].1
    }

    pub fn put(&mut self, slot: Slot) {
        self.of(slot.kind).push_back(slot);
    }

    /// For a stream whose work has ended: frees the slots that no peer is still to read, and returns whether all are.
    pub fn release(&mut self, engine: &Engine) -> bool {
        self.lists.iter_mut().for_each(|(_, slots)| slots.retain(|slot| slot.is_being_read(engine)));
        self.lists.iter().all(|(_, slots)| slots.is_empty())
    }
}

impl OrderedStream {
    /// A slot with room for `bytes`, or else the longest to be had with room for `least_bytes`.
    pub fn take_slot(&self, bytes: usize, least_bytes: usize, readers: usize, is_captured: bool) -> Option<Slot> {
        let bytes = if self.shares_gpu() { bytes } else { bytes.min(LONG_BYTES) };
        let (engine, fitting) = (self.prepare()?, CAPACITIES.partition_point(|capacity| *capacity < bytes));
        let capacities = CAPACITIES.iter().take(fitting + 1).rev().take_while(|capacity| **capacity >= least_bytes);
        capacities.map(|&capacity| Kind { capacity, readers, is_captured }).find_map(|kind| {
            let reuse = |spare| Some(self.state.lock().free.of(kind)).filter(|free| free.len() > spare)?.pop_front();
            // With a second slot a rank gets a step further in each of its turns on the GPU.
            let spare = if kind.capacity == CAPACITIES[1] {
                SHORT_SLOTS - 1
            } else {
                usize::from(self.shares_gpu() && kind.capacity > 0)
            };
            reuse(spare).or_else(|| Slot::new(engine, kind)).or_else(|| reuse(0))
        })
    }

    /// Takes back a slot. If it was filled, its readers have all added their steps, unless it `is_abandoned` by all.
    pub fn return_slot(&self, mut slot: Slot, is_abandoned: bool) {
        let state = &mut *self.state.lock();
        slot.has_readers &= !is_abandoned;
        match slot {
            _ if is_abandoned && slot.kind.is_captured => state.free.lost.push(slot),
            _ if state.has_steps() => state.returned.push(slot),
            _ => state.free.put(slot),
        }
    }

    /// Whether a send of so many bytes within the node, if it starts next, can be copied to a slot.
    pub fn can_buffer(&self, bytes: usize) -> bool {
        let reaches_all = !HAS_UNREACHABLE_PEER.load(Relaxed) || crate::ompi::ranks_on_node() == 1;
        let Some(is_captured) = self.is_capturing().ok().filter(|_| reaches_all) else {
            return false;
        };
        self.take_slot(bytes, bytes, 1, is_captured).map(|slot| self.state.lock().free.put(slot)).is_some()
    }
}
