//! Device addresses that a program has reserved, to map chunks into.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use crate::error::{Error, Result, require};
use crate::ledger::Block;
use crate::memory::{self, DEVICE_ADDRESSES};

pub const GRANULARITY: usize = 64 << 10;

static RESERVATIONS: Mutex<BTreeMap<usize, Arc<Reservation>>> = Mutex::new(BTreeMap::new());

pub struct Reservation {
    pub addresses: Range<usize>,
    /// Chunks lie here as they do at their device addresses, so that one copy or one span can cross several.
    backing: MmapRaw,
}

impl Reservation {
    /// Returns the first address.
    pub fn create(bytes: usize) -> Result<usize> {
        let backing = MmapOptions::new().len(bytes).no_reserve_swap().map_anon().map_err(|_| Error::OUT_OF_MEMORY)?;
        let addresses = DEVICE_ADDRESSES.lock().allocate_range(bytes).map_err(|_| Error::OUT_OF_MEMORY)?;
        let start = addresses.start;
        RESERVATIONS.lock().insert(start, Arc::new(Reservation { addresses, backing: backing.into() }));
        Ok(start)
    }

    pub fn free(start: usize, bytes: usize) -> Result {
        let addresses = Reservation::around(start, bytes)?.addresses.clone();
        require(addresses.len() == bytes && memory::is_vacant(&addresses), Error::INVALID_VALUE)?;
        RESERVATIONS.lock().remove(&start);
        DEVICE_ADDRESSES.lock().free_range(addresses);
        Ok(())
    }

    pub fn around(start: usize, bytes: usize) -> Result<Arc<Reservation>> {
        let found = RESERVATIONS.lock().range(..=start).next_back().map(|(_, reservation)| reservation.clone());
        found.filter(|found| start.saturating_add(bytes) <= found.addresses.end).ok_or(Error::INVALID_VALUE)
    }

    pub fn backing_of(&self, address: usize) -> usize {
        self.backing.as_mut_ptr() as usize + (address - self.addresses.start)
    }

    /// The block must fit from `start` on.
    pub fn back_with(&self, start: usize, block: &Block) -> Result {
        assert!(self.addresses.contains(&start) && block.bytes <= self.addresses.end - start);
        let ((file, offset), place) = (block.location(), self.backing_of(start) as _);
        let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: the place lies within the backing, which nothing refers to but by address.
        let mapped = unsafe { libc::mmap(place, block.bytes, protection, flags, file, offset) };
        require(mapped != libc::MAP_FAILED, Error::INVALID_VALUE)
    }
}
