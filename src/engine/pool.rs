//! The memory that ferry borrows for a while: pinned and device memory from an engine, and other host memory.
//!
//! A pool grows by arenas, and keeps them: a peer maps or pins each once, and freeing would wait for the device.

use super::{DEPTH, Engine};
use crate::device::{Error, Result};
use crate::shm::Process;
use crate::{Lock, explain, settings, stats};
use memmap2::{MmapOptions, MmapRaw};
use range_alloc::RangeAllocator;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Host arenas of this size lie in the shared segment, at multiples of it.
pub const ARENA_BYTES: usize = 4 << 20;
const SCRATCH_ARENA_BYTES: usize = 16 << 20;
/// More than an engine takes outside its pool.
const RESERVED_BYTES: usize = 64 << 10;
const HOST_LIMIT: usize = 32 << 20;
const ALIGNMENT: usize = 256;

pub(super) fn scratch_arena_bytes() -> usize {
    settings::SCRATCH_BYTES.bytes().min(SCRATCH_ARENA_BYTES).saturating_sub(RESERVED_BYTES)
}

#[derive(Clone, Copy, Default)]
pub struct Memory {
    pub address: usize,

    /// The address of pinned memory for kernels, if they can use it.
    pub for_kernels: Option<usize>,
}

impl Memory {
    pub fn at(address: usize) -> Memory {
        Memory { address, ..Memory::default() }
    }

    pub fn skip(self, bytes: usize) -> Memory {
        Memory { address: self.address + bytes, for_kernels: self.for_kernels.map(|start| start + bytes) }
    }
}

/// Whatever keeps an arena's pages mapped.
type Owner = Box<dyn Send + Sync>;

struct Arena {
    memory: Memory,
    free: RangeAllocator<usize>,
    _owner: Owner,
}

pub(super) struct Pool {
    arena_bytes: usize,
    arenas: Lock<Vec<Arena>>,
    /// Of the arenas that it has or is making.
    bytes: AtomicUsize,
}

/// Borrowed memory, which goes back when this is dropped. It starts with any contents.
pub struct Block {
    pub memory: Memory,
    origin: Origin,
}

enum Origin {
    Pool(&'static Pool, Range<usize>),
    /// Only its capacity is used. The type gives the alignment of any element.
    Heap {
        _memory: Vec<u128>,
    },
}

impl Pool {
    pub(super) const fn new(arena_bytes: usize) -> Pool {
        Pool { arena_bytes, arenas: Lock::new(Vec::new()), bytes: AtomicUsize::new(0) }
    }

    /// It grows while it is below `limit`. Until then, blocks longer than the usual arena have arenas to themselves.
    fn take(
        &'static self,
        bytes: usize,
        limit: usize,
        make: impl FnOnce(usize) -> Option<(Memory, Owner)>,
    ) -> Option<Block> {
        let bytes = bytes.max(1).checked_next_multiple_of(ALIGNMENT)?;
        let cut = |arena: &mut Arena| {
            let range = arena.free.allocate_range(bytes).ok()?;
            Some(Block {
                memory: arena.memory.skip(range.start - arena.memory.address),
                origin: Origin::Pool(self, range),
            })
        };
        let suits =
            |arena: &&mut Arena| (arena.free.initial_range().len() > self.arena_bytes) == (bytes > self.arena_bytes);
        if let Some(block) = self.arenas.lock().iter_mut().filter(suits).find_map(cut) {
            return Some(block);
        }
        let size = bytes.max(self.arena_bytes);
        if self.bytes.fetch_update(Relaxed, Relaxed, |taken| taken.checked_add(size).filter(|_| taken < limit)).is_err()
        {
            return self.arenas.lock().iter_mut().find_map(cut);
        }
        let Some((memory, _owner)) = make(size) else {
            self.bytes.fetch_sub(size, Relaxed);
            return None;
        };
        let mut arena = Arena { memory, free: RangeAllocator::new(memory.address..memory.address + size), _owner };
        let mut arenas = self.arenas.lock();
        let block = cut(&mut arena);
        arenas.push(arena);
        block
    }

    pub(super) fn holds(&self, address: usize) -> bool {
        self.arenas.lock().iter().any(|arena| arena.free.initial_range().contains(&address))
    }

    /// After a device reset.
    pub(super) fn drop_unused_arenas(&self) {
        let _dropped_unlocked: Vec<_> = self.arenas.lock().extract_if(.., |arena| arena.free.is_empty()).collect();
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Origin::Pool(pool, range) = &self.origin {
            let mut arenas = pool.arenas.lock();
            let home = arenas.iter_mut().find(|arena| arena.free.initial_range().contains(&range.start));
            home.into_iter().for_each(|arena| arena.free.free_range(range.clone()));
        }
    }
}

/// Pages of its own, since the application may have registered those around a part of the heap.
fn private_arena(bytes: usize) -> Option<(Memory, Owner)> {
    let pages: MmapRaw = MmapOptions::new().len(bytes).map_anon().ok()?.into();
    Some((Memory::at(pages.as_mut_ptr() as usize), Box::new(pages)))
}

fn shared_arena(bytes: usize) -> Option<(Memory, Owner)> {
    static TAIL: std::sync::OnceLock<Pool> = std::sync::OnceLock::new();
    let tail = Process::own().ok().filter(|_| bytes == ARENA_BYTES)?.tail();
    let pool = TAIL.get_or_init(|| Pool::new(tail.len()));
    pool.take(bytes, 1, |_| Some((Memory::at(tail.start), Box::new(()))))
        .map(|block| (block.memory, Box::new(block) as _))
}

impl Block {
    /// It takes memory only as far as it is used.
    pub fn pageable(bytes: usize) -> Result<Block> {
        static POOL: Pool = Pool::new(4 * ARENA_BYTES);
        if let Some(block) = (bytes <= POOL.arena_bytes).then(|| POOL.take(bytes, HOST_LIMIT, private_arena)).flatten()
        {
            return Ok(block);
        }
        let mut memory = Vec::<u128>::new();
        let no_room = |_| Error::Unavailable(format!("there is no host memory for {bytes} bytes"));
        memory.try_reserve_exact(bytes.div_ceil(size_of::<u128>())).map_err(no_room)?;
        Ok(Block { memory: Memory::at(memory.as_mut_ptr() as usize), origin: Origin::Heap { _memory: memory } })
    }

    /// Pageable memory that peers can read.
    pub fn shared(bytes: usize) -> Option<Block> {
        static POOL: Pool = Pool::new(ARENA_BYTES);
        POOL.take(bytes, usize::MAX, shared_arena)
    }

    pub fn address(&self) -> usize {
        self.memory.address
    }
}

impl Engine {
    /// `None` while the pool is used up. Where pinning is refused, the memory is pageable.
    pub fn pinned(&'static self, bytes: usize) -> Option<Block> {
        let for_network = settings::NETWORK_PIPELINES.bytes() * DEPTH * settings::NETWORK_PIECE_BYTES.bytes();
        self.pinned.take(bytes, HOST_LIMIT.max(for_network), |bytes| {
            if let Ok(address) = self.call(|runtime| runtime.pinned_allocator()?.allocate_pinned(bytes)) {
                stats::PINNED_BYTES.add(bytes);
                return Some((Memory::at(address), Box::new(())));
            }
            let (Memory { address, .. }, owner) = shared_arena(bytes).or_else(|| private_arena(bytes))?;
            let explain = |error: &_| explain!("staging through pageable memory: {error}");
            let for_kernels = self.pin_own(address, bytes).inspect_err(explain).ok();
            Some((Memory { address, for_kernels }, owner))
        })
    }

    /// Device memory. `None` if the device is full, or the pool is used up.
    pub fn scratch(&'static self, bytes: usize) -> Option<Block> {
        // Tables have a parameter of their own, which may ask for more than their usual share.
        let all = settings::SCRATCH_BYTES.bytes() + settings::TABLE_BYTES.bytes().saturating_sub(SCRATCH_ARENA_BYTES);
        let limit = all.checked_sub(bytes.max(self.scratch.arena_bytes)).filter(|_| self.can_keep_handles())?;
        self.scratch.take(bytes, limit, |bytes| Some((Memory::at(self.allocate(bytes).ok()?), Box::new(()))))
    }

    /// Device memory that is never freed.
    pub(super) fn allocate(&self, bytes: usize) -> Result<usize> {
        self.call(|runtime| runtime.allocate(bytes)).inspect(|_| stats::DEVICE_BYTES.add(bytes))
    }

    /// Returns the address that kernels use.
    pub fn pin(&self, address: usize, bytes: usize) -> Result<usize> {
        self.call(|runtime| runtime.pinning()?.pin(address, bytes)).inspect(|_| stats::PINNED_BYTES.add(bytes))
    }

    /// For memory that an earlier engine may have had, since that may stay pinned through a device reset.
    pub(super) fn pin_own(&self, address: usize, bytes: usize) -> Result<usize> {
        self.can_keep_handles().then_some(()).ok_or_else(|| Error::Unavailable("the device is full".into()))?;
        let unpin = || self.call(|runtime| runtime.pinning()?.unpin(address));
        self.pin(address, bytes).or_else(|error| unpin().map_err(|_| error).and_then(|()| self.pin(address, bytes)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn blocks_lie_apart_within_their_arenas_and_come_back(
            steps in prop::collection::vec((any::<bool>(), 0..6000usize), 1..100),
        ) {
            const ARENA: usize = 4096;
            let (pool, mut held, mut made) = (&*Box::leak(Box::new(Pool::new(ARENA))), Vec::new(), Vec::new());
            for (takes, bytes) in steps {
                if !takes && !held.is_empty() {
                    held.swap_remove(bytes % held.len());
                    continue;
                }
                let block = pool.take(bytes, 4 * ARENA, |size| {
                    made.push((made.len() + 1) << 20..((made.len() + 1) << 20) + size);
                    Some((Memory::at(made.len() << 20), Box::new(())))
                });
                prop_assert!(made.iter().rev().skip(1).map(Range::len).sum::<usize>() < 4 * ARENA);
                let Some(block) = block else {
                    let is_unused = |arena: &Range<usize>| held.iter().all(|(_, it): &(_, Range<usize>)| !arena.contains(&it.start));
                    prop_assert!(!made.iter().any(|arena| arena.len() >= bytes && is_unused(arena)));
                    continue;
                };
                let range = block.address()..block.address() + bytes;
                let home = made.iter().find(|arena| arena.start <= range.start && range.end <= arena.end);
                let is_full = made.iter().map(Range::len).sum::<usize>() >= 4 * ARENA;
                prop_assert!(home.is_some_and(|arena| bytes > ARENA || arena.len() == ARENA || is_full));
                prop_assert!(held.iter().all(|(_, other): &(_, Range<usize>)| other.end <= range.start || range.end <= other.start));
                held.push((block, range));
            }
            held.clear();
            pool.drop_unused_arenas();
            prop_assert!(made.iter().all(|arena| !pool.holds(arena.start)));
        }
    }
}
