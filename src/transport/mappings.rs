//! The peers' allocations that this rank has mapped: a bounded cache that is never stale and never evicts one in use.

use super::exports::SharedAddress;
use super::frees::Frees;
use super::segment::SegmentKey;
use crate::device::IpcHandle;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// Opens and closes mappings on one GPU.
pub trait Mapper: Copy {
    /// Tells GPUs apart.
    fn key(self) -> usize;
    fn open(self, shared: &SharedAddress) -> Result<usize, Refusal>;
    fn close(self, base: usize, handle: IpcHandle);
}

#[derive(PartialEq)]
pub enum Refusal {
    ForNow,
    ForGood,
}

/// A buffer id is never used twice, so an entry cannot stand for a later allocation at the same address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MappingKey {
    owner: SegmentKey,
    id: u64,
    mapper: usize,
}

struct Mapping<M> {
    mapper: M,
    /// `None` remembers a failed open.
    local_base: Option<usize>,
    handle: IpcHandle,
    remote: std::ops::Range<usize>,
    users: u32,
    used_at: u64,
}

struct Owner {
    frees: &'static Frees,
    frees_seen: u64,
    /// The remote base, buffer id and mapper of each of its entries.
    by_address: BTreeSet<(usize, u64, usize)>,
}

/// Nothing here walks all entries, except once for as many evictions, or after missing thousands of frees.
pub struct Mappings<M: Mapper> {
    entries: FxHashMap<MappingKey, Mapping<M>>,
    owners: FxHashMap<SegmentKey, Owner>,
    /// Every mapper that has had an entry.
    mappers: BTreeSet<usize>,
    /// Freed by their owners, and not yet closed.
    freed: Vec<MappingKey>,
    /// Entries with the time of their last use as it once was, the oldest last.
    next_to_evict: Vec<(u64, MappingKey)>,
    limit: usize,
    clock: u64,
}

impl<M: Mapper> Mappings<M> {
    /// The limit gives way only while more than that many are in use.
    pub fn new(limit: usize) -> Self {
        let (entries, owners, mappers, freed, next_to_evict) = Default::default();
        Mappings { entries, owners, mappers, freed, next_to_evict, limit, clock: 0 }
    }

    /// The local address for a shared one, valid until `release`. `frees` are those of its owner.
    pub fn acquire(&mut self, mapper: M, shared: &SharedAddress, frees: &'static Frees) -> Option<(usize, MappingKey)> {
        let key = MappingKey { owner: shared.owner, id: shared.id, mapper: mapper.key() };
        if !self.entries.contains_key(&key) {
            self.open(key, mapper, shared, frees);
        }
        // The caller has checked its bytes against the range that it was told, which must be the one that was mapped.
        let remote = shared.base..shared.base.saturating_add(shared.size);
        let mapping = self.entries.get_mut(&key).filter(|mapping| mapping.remote == remote)?;
        self.clock += 1;
        mapping.used_at = self.clock;
        let address = mapping.local_base? + (shared.address - shared.base);
        mapping.users += 1;
        Some((address, key))
    }

    pub fn release(&mut self, key: MappingKey) {
        if let Some(mapping) = self.entries.get_mut(&key) {
            mapping.users -= 1;
        }
    }

    #[cold]
    fn open(&mut self, key: MappingKey, mapper: M, shared: &SharedAddress, frees: &'static Frees) {
        self.close_freed();
        while self.entries.len() >= self.limit
            && let Some(oldest) = self.least_recently_used()
        {
            self.close(oldest);
        }
        let remote = shared.base..shared.base.saturating_add(shared.size);
        let new_owner = || Owner { frees, frees_seen: frees.count(), by_address: BTreeSet::new() };
        let by_address = &mut self.owners.entry(key.owner).or_insert_with(new_owner).by_address;
        // What lay at these addresses before has been freed, so its copies have ended even if nobody here has looked.
        // It must go first: a runtime may answer the new handle with the old mapping.
        let below =
            by_address.range(..(remote.end, 0, 0)).rev().map(|&(_, id, mapper)| MappingKey { id, mapper, ..key });
        let overlapping = below.take_while(|old| self.entries[old].remote.end > remote.start);
        let stale: Vec<_> = overlapping.filter(|old| old.id < key.id).collect();

        stale.into_iter().for_each(|old| self.close(old));
        let opened = mapper.open(shared);
        if let Some(owner) = self.owners.get_mut(&key.owner).filter(|_| opened != Err(Refusal::ForNow)) {
            owner.by_address.insert((remote.start, key.id, key.mapper));
            self.mappers.insert(key.mapper);
            let (local_base, handle) = (opened.ok(), shared.handle);
            self.entries.insert(key, Mapping { mapper, local_base, handle, remote, users: 0, used_at: 0 });
        }
    }

    /// Of those that are not in use.
    fn least_recently_used(&mut self) -> Option<MappingKey> {
        while let Some((used_at, key)) = self.next_to_evict.pop() {
            if self.entries.get(&key).is_some_and(|mapping| mapping.used_at == used_at) {
                return Some(key);
            }
        }
        let unused = self.entries.iter().filter(|(_, mapping)| mapping.users == 0);
        self.next_to_evict.extend(unused.map(|(key, mapping)| (mapping.used_at, *key)));
        self.next_to_evict.sort_unstable_by_key(|(used_at, _)| std::cmp::Reverse(*used_at));
        self.next_to_evict.pop().map(|(_, key)| key)
    }

    /// Reads what the owners have announced, and returns whether `close_freed` has anything to do.
    pub fn has_freed(&mut self) -> bool {
        for (&owner, Owner { frees, frees_seen, by_address }) in &mut self.owners {
            let has_read_all = frees.read(frees_seen, |id| {
                let keys = self.mappers.iter().map(|&mapper| MappingKey { owner, id, mapper });
                self.freed.extend(keys.filter(|key| self.entries.contains_key(key)));
            });
            if !has_read_all {
                // Those that still live will be opened again.
                self.freed.extend(by_address.iter().map(|&(_, id, mapper)| MappingKey { owner, id, mapper }));
            }
        }
        !self.freed.is_empty()
    }

    /// Lets go of what owners have freed, as far as it is not in use.
    pub fn close_freed(&mut self) {
        self.has_freed();
        for key in std::mem::take(&mut self.freed) {
            if self.entries.get(&key).is_some_and(|mapping| mapping.users > 0) {
                self.freed.push(key);
            } else {
                self.close(key);
            }
        }
    }

    fn close(&mut self, key: MappingKey) {
        if let Some((mapping, owner)) = self.entries.remove(&key).zip(self.owners.get_mut(&key.owner)) {
            owner.by_address.remove(&(mapping.remote.start, key.id, key.mapper));
            mapping.local_base.into_iter().for_each(|base| mapping.mapper.close(base, mapping.handle));
        }
    }

    /// Lets go of all that an owner has shared, and returns whether that was possible.
    pub fn forget(&mut self, owner: SegmentKey) -> bool {
        let entries = self.owners.get(&owner).into_iter().flat_map(|known| &known.by_address);
        let keys: Vec<_> = entries.map(|&(_, id, mapper)| MappingKey { owner, id, mapper }).collect();
        let is_unused = keys.iter().all(|key| self.entries[key].users == 0);
        if is_unused {
            keys.into_iter().for_each(|key| self.close(key));
            self.owners.remove(&owner);
        }
        is_unused
    }

    pub fn close_all(&mut self) {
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

        fn close(self, base: usize, _: IpcHandle) {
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
            let mut cache = Mappings::new(limit);
            let mut ids: Vec<u64> = (1..=6).collect();
            let mut held: Vec<(usize, MappingKey)> = Vec::new();
            let (mut most_held, mut unannounced, frees) = (0, Vec::new(), Frees::leaked());
            for (action, slot, offset) in steps {
                match action {
                    0 | 1 => {
                        let (base, id) = (slot * SIZE, ids[slot]);
                        let shared = SharedAddress { address: base + offset, base, size: SIZE, id, ..SharedAddress::nowhere(SegmentKey(1)) };
                        let mapped = cache.acquire(&open, &shared, frees);
                        prop_assert_eq!(mapped.map(|(address, _)| address), (id % 7 != 0).then_some(id as usize * 1000 + offset));
                        held.extend(mapped);
                    }
                    2 if !held.is_empty() => cache.release(held.swap_remove(offset % held.len()).1),
                    3 if held.iter().all(|(_, key)| key.id != ids[slot]) => {
                        unannounced.push(ids[slot]);
                        ids[slot] = ids.iter().max().unwrap() + 1;
                    }
                    _ => {
                        unannounced.drain(..).for_each(|id| frees.announce(id));
                        cache.close_freed();
                        prop_assert!(open.borrow().values().all(|shared| ids.contains(&shared.id)));
                    }
                }
                most_held = most_held.max(held.len());
                prop_assert!(open.borrow().len() <= limit.max(most_held));
                prop_assert!(held.iter().all(|(address, _)| open.borrow().contains_key(&(address / 1000 * 1000))));
            }
            cache.close_all();
            prop_assert!(open.borrow().is_empty());
        }
    }
}
