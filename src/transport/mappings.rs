//! The peers' allocations that this rank has mapped: a bounded cache that is never stale and never evicts one in use.

use super::exports::SharedAddress;
use super::segment::SegmentKey;
use rustc_hash::FxHashMap;

/// Opens and closes mappings on one GPU.
pub trait Mapper: Copy {
    /// Tells GPUs apart.
    fn key(self) -> usize;
    fn open(self, shared: &SharedAddress) -> Option<usize>;
    fn close(self, base: usize);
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
    remote: std::ops::Range<usize>,
    slot: usize,
    users: u32,
    used_at: u64,
}

impl<M: Mapper> Mapping<M> {
    fn close(&mut self) {
        if let Some(base) = self.local_base.take() {
            self.mapper.close(base);
        }
    }
}

pub struct Mappings<M: Mapper> {
    entries: FxHashMap<MappingKey, Mapping<M>>,
    limit: usize,
    clock: u64,
}

impl<M: Mapper> Mappings<M> {
    /// The limit gives way only while more than that many are in use.
    pub fn new(limit: usize) -> Self {
        Mappings { entries: FxHashMap::default(), limit, clock: 0 }
    }

    /// The local address for a shared one, valid until `release`. `is_freed` is as for `close_freed`.
    pub fn acquire(
        &mut self,
        mapper: M,
        shared: &SharedAddress,
        is_freed: impl Fn(SegmentKey, usize, u64) -> bool,
    ) -> Option<(usize, MappingKey)> {
        let key = MappingKey { owner: shared.owner, id: shared.id, mapper: mapper.key() };
        if !self.entries.contains_key(&key) {
            self.close_freed(is_freed);
            self.open(key, mapper, shared);
        }
        let mapping = self.entries.get_mut(&key)?;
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
    fn open(&mut self, key: MappingKey, mapper: M, shared: &SharedAddress) {
        let remote = shared.base..shared.base.saturating_add(shared.size);
        // What lay at these addresses before has been freed, so its copies have ended even if nobody here has looked.
        // It must go first: a runtime may answer the new handle with the old mapping.
        self.close_where(|old_key, old| {
            old_key.owner == key.owner
                && old_key.id < key.id
                && old.remote.start < remote.end
                && remote.start < old.remote.end
        });
        while self.entries.len() >= self.limit {
            let unused = self.entries.iter().filter(|(_, mapping)| mapping.users == 0);
            let Some((&oldest, _)) = unused.min_by_key(|(_, mapping)| mapping.used_at) else { break };
            self.entries.remove(&oldest).iter_mut().for_each(Mapping::close);
        }
        let local_base = mapper.open(shared);
        self.entries.insert(key, Mapping { mapper, local_base, remote, slot: shared.slot, users: 0, used_at: 0 });
    }

    /// Lets go of what owners have freed. `is_freed` gets an owner, a slot of its exports and a buffer id.
    pub fn close_freed(&mut self, is_freed: impl Fn(SegmentKey, usize, u64) -> bool) {
        self.close_where(|key, mapping| mapping.users == 0 && is_freed(key.owner, mapping.slot, key.id));
    }

    fn close_where(&mut self, is_unwanted: impl Fn(&MappingKey, &Mapping<M>) -> bool) {
        self.entries.extract_if(|key, mapping| is_unwanted(key, mapping)).for_each(|(_, mut mapping)| mapping.close());
    }

    pub fn close_all(&mut self) {
        self.close_where(|_, _| true);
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

        fn open(self, shared: &SharedAddress) -> Option<usize> {
            assert!(self.borrow().values().all(|old| old.base != shared.base), "opened over a stale mapping, or twice");
            let base = shared.id as usize * 1000;
            (!shared.id.is_multiple_of(7)).then(|| self.borrow_mut().insert(base, *shared)).map(|_| base)
        }

        fn close(self, base: usize) {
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
            let mut most_held = 0;
            for (action, slot, offset) in steps {
                match action {
                    0 | 1 => {
                        let (base, id) = (slot * SIZE, ids[slot]);
                        let shared = SharedAddress { address: base + offset, base, size: SIZE, id, slot, ..SharedAddress::nowhere(SegmentKey(1)) };
                        // The owner has not noticed its frees yet.
                        let mapped = cache.acquire(&open, &shared, |_, _, _| false);
                        prop_assert_eq!(mapped.map(|(address, _)| address), (id % 7 != 0).then_some(id as usize * 1000 + offset));
                        held.extend(mapped);
                    }
                    2 if !held.is_empty() => cache.release(held.swap_remove(offset % held.len()).1),
                    3 if held.iter().all(|(_, key)| key.id != ids[slot]) => ids[slot] = ids.iter().max().unwrap() + 1,
                    _ => {
                        cache.close_freed(|_, slot, id| ids[slot] != id);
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
