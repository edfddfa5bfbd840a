//! The device memory that is attached to a dynamic window. Each rank lists its own in a second, small window of host
//! memory, so that an origin can look an address up without the target's help.

use super::Window;
use super::memory::{self, Region};
use crate::node::SharedAddress;
use crate::ompi::osc::{self, Access, Comm, Data, ERR_RMA_ATTACH, Outcome, Stock};
use crate::warn;
use bytemuck::{Pod, Zeroable};
use memoffset::offset_of;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

const MOST_ATTACHMENTS: usize = 4096;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    region: Region,
    shared: SharedAddress,
}

/// What other ranks read.
#[repr(C)]
struct Listing {
    /// Odd while the rest changes.
    version: usize,
    length: usize,
    entries: [Entry; MOST_ATTACHMENTS],
}

/// One version of a listing, sorted by address.
#[derive(Default)]
struct Snapshot {
    version: usize,
    entries: Vec<Entry>,
}

impl Snapshot {
    fn find(&self, target: &Data) -> Option<SharedAddress> {
        let (address, span) = (target.address() as i128, target.span());
        let after = self.entries.partition_point(|entry| entry.region.base as i128 <= address + span.start);
        let found = self.entries[..after].iter().rfind(|entry| entry.region.bytes > 0)?;
        found.region.holds(address, &span).then_some(found.shared)
    }
}

pub struct Directory {
    listings: Stock,
    /// The address of this rank's `Listing`.
    listing: usize,
    own: Mutex<Snapshot>,
    /// By target rank.
    cached: Mutex<FxHashMap<c_int, Snapshot>>,
    has_device: AtomicBool,
}

impl Directory {
    /// Collective.
    pub fn new(comm: Comm) -> Outcome<Directory> {
        let (win, listing) = comm.allocate_window(size_of::<Listing>())?;
        // SAFETY: ferry is selected for every window, as it was for the one that this serves.
        let listings = unsafe { Window::of(win) }.stock;
        let (own, cached, has_device) = Default::default();
        let directory = Directory { listings, listing, own, cached, has_device };
        directory.publish(&mut directory.own.lock(), 0);
        listings.open_all().and(comm.barrier()).and(Ok(directory))
    }

    /// Collective.
    pub fn free(self) -> Outcome {
        // SAFETY: the directory was its only user.
        unsafe { self.listings.close() }
    }

    #[inline]
    pub fn has_device(&self) -> bool {
        self.has_device.load(Relaxed)
    }

    /// Writes the entries from `first_changed` on.
    fn publish(&self, own: &mut Snapshot, first_changed: usize) {
        let (listing, changed) = (self.listing as *mut Listing, &own.entries[first_changed..]);
        // SAFETY: only this rank writes its listing, under the lock on `own`, and the entries fit.
        unsafe {
            (&raw mut (*listing).version).write_volatile(own.version + 1);
            fence(SeqCst);
            (*listing).length = own.entries.len();
            (&raw mut (*listing).entries).cast::<Entry>().add(first_changed).copy_from(changed.as_ptr(), changed.len());
            fence(SeqCst);
            (&raw mut (*listing).version).write_volatile(own.version + 2);
        }
        own.version += 2;
    }

    pub fn attach(&self, base: usize, bytes: usize) -> Outcome {
        let entry = Entry { region: Region { base, bytes }, shared: memory::share(base) };
        let mut own = self.own.lock();
        let overlaps = |Entry { region, .. }: &Entry| {
            region.base < base.saturating_add(bytes) && base < region.base.saturating_add(region.bytes)
        };
        if own.entries.len() == MOST_ATTACHMENTS || own.entries.iter().any(overlaps) {
            warn!(
                "cannot attach {bytes} bytes at {base:#x}: they overlap attached memory, or the window has \
                 {MOST_ATTACHMENTS} device regions already. Detach some first."
            );
            return Err(ERR_RMA_ATTACH);
        }
        let index = own.entries.partition_point(|other| other.region.base <= base);
        own.entries.insert(index, entry);
        self.publish(&mut own, index);
        self.has_device.store(true, Relaxed);
        Ok(())
    }

    pub fn detach(&self, base: usize) -> bool {
        let mut own = self.own.lock();
        let Some(index) = own.entries.iter().position(|entry| entry.region.base == base) else { return false };
        own.entries.remove(index);
        self.publish(&mut own, index);
        true
    }

    fn read_word(&self, rank: c_int, offset: usize) -> Outcome<usize> {
        let mut word = [0];
        self.listings.read(rank, offset, &mut word)?;
        fence(SeqCst);
        Ok(word[0])
    }

    /// The attached device memory that holds all of a target buffer.
    pub fn find(&self, rank: c_int, target: &Data) -> Outcome<Option<SharedAddress>> {
        let mut read = None;
        loop {
            let version = self.read_word(rank, offset_of!(Listing, version))?;
            let mut all = self.cached.lock();
            let cached = all.entry(rank).or_default();
            // What was read is whole if the version is the same before and after.
            if let Some(snapshot) = read.take_if(|read: &mut Snapshot| read.version == version) {
                *cached = snapshot;
            }
            if cached.version == version {
                return Ok(cached.find(target).inspect(|_| self.has_device.store(true, Relaxed)));
            }
            drop(all);
            if version % 2 == 1 {
                osc::progress();
                continue;
            }
            let length = self.read_word(rank, offset_of!(Listing, length))?.min(MOST_ATTACHMENTS);
            let snapshot = read.insert(Snapshot { version, entries: vec![Entry::zeroed(); length] });
            self.listings.read(rank, offset_of!(Listing, entries), &mut snapshot.entries)?;
            fence(SeqCst);
        }
    }

    pub fn lists(&self, access: &Access) -> bool {
        matches!(self.find(access.rank, &access.target), Ok(Some(_)))
    }
}
