//! The peers' allocations that this rank has mapped: a bounded cache that is never stale and never evicts one in use.

use super::exports::{SharedAddress, note_shared};
use super::vmm;
use crate::device::{self, Error};
use crate::engine::DeviceAddress;
use crate::engine::{Engine, Release, Urgency};
use crate::shm::{Attached, Process, SegmentKey};
use crate::{Lock, explain, settings, stats};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

static MAPPINGS: Lock<Mappings<&'static Engine>> = Lock::new(Mappings::new());

/// A shared address, made usable on one of this rank's GPUs until this is dropped.
pub struct Lease {
    pub address: usize,
    /// Otherwise only the runtime's copies may use it.
    pub suits_kernels: bool,
    mapping: Option<Arc<Mapping>>,
}

impl Lease {
    /// Otherwise the owner may remap the memory after the call, which this would keep taken.
    pub fn is_lasting(&self) -> bool {
        self.mapping.as_ref().is_none_or(|mapping| !mapping.shared.is_vmm())
    }
}

/// Makes `bytes` at a shared address usable on an engine's GPU. `None` means that the data must be staged.
#[inline]
pub fn map(engine: &'static Engine, shared: &SharedAddress, bytes: usize) -> Option<Lease> {
    if shared.owner == super::own().filter(|_| settings::IPC.is_on())?.key() {
        let at = DeviceAddress::locate(shared.address)?.ok()?;
        let suits_kernels = at.engine == engine && at.suits_kernels(bytes);
        return Some(Lease { address: shared.address, suits_kernels, mapping: None });
    }
    shared.can_be_mapped(bytes).then_some(())?;
    super::trial::passes(engine, shared).then_some(())?;
    let (address, mapping) = acquire(&MAPPINGS, engine, shared, settings::MAPPING_LIMIT.bytes())?;
    Some(Lease { address, suits_kernels: engine.runs_kernels_on(shared.gpu), mapping: Some(mapping) })
}

/// The limit gives way only while more than that many are in use.
#[inline]
fn acquire<M: Mapper>(
    cache: &Lock<Mappings<M>>,
    mapper: M,
    shared: &SharedAddress,
    limit: usize,
) -> Option<(usize, Arc<Mapping>)> {
    let key = MappingKey { owner: shared.owner, id: shared.id, mapper: mapper.key() };
    let known = cache.lock().touch(key);
    let mapping = known
        .or_else(|| super::peer(shared.owner).and_then(|owner| cache.lock().add(key, mapper, shared, owner, limit)))?;
    // The caller has checked its bytes against the range that it was told, which must be the one that was mapped.
    ((mapping.shared.base, mapping.shared.size) == (shared.base, shared.size)).then_some(())?;
    let base = *mapping.local_base.get_or_init(|| mapper.open(shared));
    if base == Err(Refusal::ForNow) {
        let mut cache = cache.lock();
        // Another thread may have closed it, and added a new one.
        if cache.entries.get(&key).is_some_and(|entry| Arc::ptr_eq(&entry.mapping, &mapping)) {
            cache.close(key);
        }
    }
    Some((base.ok()? + (shared.address - shared.base), mapping))
}

/// Lets go of what owners have freed, as far as it is not in use.
pub(super) fn close_freed() {
    MAPPINGS.lock().close_freed();
}

/// Lets go of all that an owner has shared, and returns whether that was possible.
pub(super) fn forget(owner: SegmentKey) -> bool {
    MAPPINGS.lock().forget(owner)
}

pub(super) fn close_all() {
    MAPPINGS.lock().close_all();
}

/// Opens and closes mappings on one GPU.
trait Mapper: Copy {
    /// Tells GPUs apart.
    fn key(self) -> usize;
    fn open(self, shared: &SharedAddress) -> Result<usize, Refusal>;
    fn close(self, base: usize, shared: &SharedAddress);
}

#[derive(Clone, Copy, PartialEq)]
enum Refusal {
    ForNow,
    ForGood,
}

impl Mapper for &'static Engine {
    fn key(self) -> usize {
        self.id()
    }

    fn open(self, shared: &SharedAddress) -> Result<usize, Refusal> {
        self.release_if_idle(Urgency::Low);
        // A new allocation may have the handle of a freed one, and would be answered with its mapping.
        if self.is_closing(|handle| *handle == shared.handle) {
            return Err(Refusal::ForNow);
        }
        let opened = if shared.is_vmm() {
            vmm::open(self, shared)
        } else {
            self.call(|runtime| runtime.ipc()?.open_mapping(&shared.handle))
        };
        let base = opened.map_err(|error| {
            explain!("staging a peer's {} bytes at {:#x}: {error}", shared.size, shared.base);
            if matches!(error, Error::Busy) || self.is_closing(|_| true) { Refusal::ForNow } else { Refusal::ForGood }
        })?;
        stats::IPC_OPENS.add(1);
        note_shared(shared.size);
        // Every copy is checked against the size that the peer wrote, so that is checked against the runtime's.
        let found = device::locate(base).filter(|found| found.size > 0 && !shared.is_vmm());
        if found.is_some_and(|found| !found.contains(base, shared.size)) {
            explain!("staging a peer's {} bytes at {:#x}: the allocation is shorter", shared.size, shared.base);
            self.close(base, shared);
            return Err(Refusal::ForGood);
        }
        Ok(base)
    }

    fn close(self, base: usize, shared: &SharedAddress) {
        stats::IPC_CLOSES.add(1);
        self.release_later(if shared.is_vmm() {
            Release::Chunks { base, bytes: shared.size }
        } else {
            Release::Mapping { base, handle: shared.handle }
        });
    }
}

/// A buffer id is never used twice, so an entry cannot stand for a later allocation at the same address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct MappingKey {
    owner: SegmentKey,
    id: u64,
    mapper: usize,
}

/// It is in use while anything but the cache holds it.
struct Mapping {
    /// Opened by its first user, without the cache's lock.
    local_base: OnceLock<Result<usize, Refusal>>,
    shared: SharedAddress,
}

struct Entry<M> {
    mapper: M,
    mapping: Arc<Mapping>,
    used_at: u64,
}

impl<M> Entry<M> {
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.mapping) > 1
    }
}

struct Owner {
    process: Attached<Process>,
    frees_seen: u64,
    /// The remote base, buffer id and mapper of each of its entries.
    by_address: BTreeSet<(usize, u64, usize)>,
}

/// Nothing here walks all entries, except once for as many evictions, or after missing thousands of frees.
struct Mappings<M: Mapper> {
    entries: FxHashMap<MappingKey, Entry<M>>,
    owners: FxHashMap<SegmentKey, Owner>,
    /// Every mapper that has had an entry.
    mappers: BTreeSet<usize>,
    /// Freed by their owners, and not yet closed.
    freed: Vec<MappingKey>,
    /// Entries with the time of their last use as it once was, the oldest last.
    next_to_evict: Vec<(u64, MappingKey)>,
    clock: u64,
}

impl<M: Mapper> Mappings<M> {
    const fn new() -> Self {
        let entries = FxHashMap::with_hasher(FxBuildHasher);
        let owners = FxHashMap::with_hasher(FxBuildHasher);
        Mappings { entries, owners, mappers: BTreeSet::new(), freed: Vec::new(), next_to_evict: Vec::new(), clock: 0 }
    }

    #[inline]
    fn touch(&mut self, key: MappingKey) -> Option<Arc<Mapping>> {
        let entry = self.entries.get_mut(&key)?;
        self.clock += 1;
        entry.used_at = self.clock;
        Some(entry.mapping.clone())
    }

    #[cold]
    fn add(
        &mut self,
        key: MappingKey,
        mapper: M,
        shared: &SharedAddress,
        process: Attached<Process>,
        limit: usize,
    ) -> Option<Arc<Mapping>> {
        if self.entries.contains_key(&key) {
            return self.touch(key);
        }
        self.close_freed();
        while self.entries.len() >= limit
            && let Some(oldest) = self.least_recently_used()
        {
            self.close(oldest);
        }
        let new_owner = || Owner { frees_seen: process.frees.count(), process, by_address: BTreeSet::new() };
        self.owners.entry(key.owner).or_insert_with(new_owner);
        if !shared.is_vmm() {
            self.close_overlapped(key, shared);
        }
        self.owners.get_mut(&key.owner)?.by_address.insert((shared.base, key.id, key.mapper));
        self.mappers.insert(key.mapper);
        let mapping = Arc::new(Mapping { local_base: OnceLock::new(), shared: *shared });
        self.entries.insert(key, Entry { mapper, mapping, used_at: 0 });
        self.touch(key)
    }

    /// What lay at an allocation's addresses before has been freed, so its copies have ended even if nobody here has
    /// looked. It must go first: a runtime may answer the new handle with the old mapping. Extents of VMM chunks overlap
    /// while they live, and end by their owner's notice alone.
    fn close_overlapped(&mut self, key: MappingKey, shared: &SharedAddress) {
        let end_of = |shared: &SharedAddress| shared.base.saturating_add(shared.size);
        let below = self.owners[&key.owner].by_address.range(..(end_of(shared), 0, 0)).rev();
        let stale: Vec<_> = below
            .map(|&(_, id, mapper)| MappingKey { id, mapper, ..key })
            .filter(|old| !self.entries[old].mapping.shared.is_vmm())
            .take_while(|old| end_of(&self.entries[old].mapping.shared) > shared.base)
            .filter(|old| old.id < key.id)
            .collect();
        stale.into_iter().for_each(|old| self.close(old));
    }

    /// Of those that are not in use.
    fn least_recently_used(&mut self) -> Option<MappingKey> {
        while let Some((used_at, key)) = self.next_to_evict.pop() {
            if self.entries.get(&key).is_some_and(|entry| entry.used_at == used_at) {
                return Some(key);
            }
        }
        let unused = self.entries.iter().filter(|(_, entry)| !entry.is_in_use());
        self.next_to_evict.extend(unused.map(|(key, entry)| (entry.used_at, *key)));
        self.next_to_evict.sort_unstable_by_key(|(used_at, _)| std::cmp::Reverse(*used_at));
        self.next_to_evict.pop().map(|(_, key)| key)
    }

    fn close_freed(&mut self) {
        for (&owner, Owner { process, frees_seen, by_address }) in &mut self.owners {
            let has_read_all = process.frees.read(frees_seen, |id| {
                let keys = self.mappers.iter().map(|&mapper| MappingKey { owner, id, mapper });
                self.freed.extend(keys.filter(|key| self.entries.contains_key(key)));
            });
            if !has_read_all {
                // Those that still live will be opened again.
                self.freed.extend(by_address.iter().map(|&(_, id, mapper)| MappingKey { owner, id, mapper }));
            }
        }
        for key in std::mem::take(&mut self.freed) {
            if self.entries.get(&key).is_some_and(Entry::is_in_use) {
                self.freed.push(key);
            } else {
                self.close(key);
            }
        }
    }

    fn close(&mut self, key: MappingKey) {
        if let Some((Entry { mapper, mapping, .. }, owner)) =
            self.entries.remove(&key).zip(self.owners.get_mut(&key.owner))
        {
            owner.by_address.remove(&(mapping.shared.base, key.id, key.mapper));
            mapping.local_base.get().into_iter().flatten().for_each(|base| mapper.close(*base, &mapping.shared));
        }
    }

    fn forget(&mut self, owner: SegmentKey) -> bool {
        let entries = self.owners.get(&owner).into_iter().flat_map(|known| &known.by_address);
        let keys: Vec<_> = entries.map(|&(_, id, mapper)| MappingKey { owner, id, mapper }).collect();
        let is_unused = keys.iter().all(|key| !self.entries[key].is_in_use());
        if is_unused {
            keys.into_iter().for_each(|key| self.close(key));
            self.owners.remove(&owner);
        }
        is_unused
    }

    fn close_all(&mut self) {
        self.entries.keys().copied().collect::<Vec<_>>().into_iter().for_each(|key| self.close(key));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::cell::RefCell;
    use std::collections::BTreeMap;

    const SIZE: usize = 100;

    /// Open mappings by local base, which is made from the buffer id. Every seventh allocation cannot be opened.
    type Open = RefCell<BTreeMap<usize, SharedAddress>>;

    impl Mapper for &Open {
        fn key(self) -> usize {
            0
        }

        fn open(self, shared: &SharedAddress) -> Result<usize, Refusal> {
            assert!(self.borrow().values().all(|old| old.base != shared.base), "opened over a stale mapping, or twice");
            let base = shared.id as usize * 1000;
            (!shared.id.is_multiple_of(7))
                .then(|| self.borrow_mut().insert(base, *shared))
                .map(|_| base)
                .ok_or(Refusal::ForGood)
        }

        fn close(self, base: usize, _: &SharedAddress) {
            assert!(self.borrow_mut().remove(&base).is_some(), "closed what was not open");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn never_stale_never_over_the_limit_and_never_closed_in_use(
            limit in 1..5usize,
            steps in prop::collection::vec((0..5u8, 0..6usize, 0..SIZE), 1..200),
        ) {
            let open = Open::default();
            let (cache, owner) = (Lock::new(Mappings::new()), Process::own().unwrap());
            let mut ids: Vec<u64> = (1..=6).collect();
            let mut held: Vec<(usize, Arc<Mapping>)> = Vec::new();
            let (mut most_held, mut unannounced, frees) = (0, Vec::new(), &owner.frees);
            for (action, slot, offset) in steps {
                match action {
                    0 | 1 => {
                        let (base, id) = (slot * SIZE, ids[slot]);
                        let shared = SharedAddress { address: base + offset, base, size: SIZE, id, ..SharedAddress::nowhere(owner.key()) };
                        let mapped = acquire(&cache, &open, &shared, limit);
                        prop_assert_eq!(mapped.as_ref().map(|(address, _)| *address), (id % 7 != 0).then_some(id as usize * 1000 + offset));
                        held.extend(mapped);
                    }
                    2 if !held.is_empty() => drop(held.swap_remove(offset % held.len())),
                    3 if held.iter().all(|(address, _)| *address as u64 / 1000 != ids[slot]) => {
                        unannounced.push(ids[slot]);
                        ids[slot] = ids.iter().max().unwrap() + 1;
                    }
                    _ => {
                        unannounced.drain(..).for_each(|id| frees.announce(id));
                        cache.lock().close_freed();
                        prop_assert!(open.borrow().values().all(|shared| ids.contains(&shared.id)));
                    }
                }
                most_held = most_held.max(held.len());
                prop_assert!(open.borrow().len() <= limit.max(most_held));
                prop_assert!(held.iter().all(|(address, _)| open.borrow().contains_key(&(address / 1000 * 1000))));
            }
            cache.lock().close_all();
            prop_assert!(open.borrow().is_empty());
        }
    }
}
