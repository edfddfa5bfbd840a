//! The device memory that is attached to a dynamic window. Each rank lists its own in a second, small window of host
//! memory, so that an origin can look an address up without the target's help.

use super::Window;
use super::memory::{self, Region};
use crate::ompi::osc::{self, Access, Comm, Data, ERR_RMA_ATTACH, Outcome, Stock};
use crate::transport::{SegmentKey, SharedAddress};
use crate::warn;
use memoffset::offset_of;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

const MOST_ATTACHMENTS: usize = 4096;

#[derive(Clone, Copy)]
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
struct Edition {
    version: usize,
    entries: Vec<Entry>,
}

pub struct Directory {
    listings: Stock,
    /// The address of this rank's `Listing`.
    listing: usize,
    own: Mutex<Edition>,
    seen: Mutex<FxHashMap<c_int, Edition>>,
    has_met_device: AtomicBool,
}

impl Directory {
    /// Collective.
    pub fn new(comm: Comm) -> Outcome<Directory> {
        let (win, listing) = comm.allocate_window(size_of::<Listing>())?;
        // SAFETY: ferry is selected for every window, as it was for the one that this serves.
        let listings = unsafe { Window::of(win) }.stock;
        let (own, seen, has_met_device) = Default::default();
        let directory = Directory { listings, listing, own, seen, has_met_device };
        directory.publish(&mut directory.own.lock(), 0);
        listings.open_all().and(comm.barrier()).and(Ok(directory))
    }

    /// Collective.
    pub fn free(self) -> Outcome {
        // SAFETY: the directory was its only user.
        unsafe { self.listings.close() }
    }

    #[inline]
    pub fn has_met_device(&self) -> bool {
        self.has_met_device.load(Relaxed)
    }

    /// Shows the entries from `first_changed` on.
    fn publish(&self, own: &mut Edition, first_changed: usize) {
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
        self.has_met_device.store(true, Relaxed);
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

    /// A copy is current if the version is the same, and even, before and after it was read.
    fn refresh(&self, rank: c_int, seen: &mut Edition) -> Outcome {
        loop {
            let version = self.read_word(rank, offset_of!(Listing, version))?;
            if version == seen.version {
                return Ok(());
            } else if version % 2 == 1 {
                osc::progress();
                continue;
            }
            let length = self.read_word(rank, offset_of!(Listing, length))?.min(MOST_ATTACHMENTS);
            let blank = Entry { region: Region { base: 0, bytes: 0 }, shared: SharedAddress::nowhere(SegmentKey(0)) };
            let mut entries = vec![blank; length];
            self.listings.read(rank, offset_of!(Listing, entries), &mut entries)?;
            fence(SeqCst);
            *seen = Edition { version, entries };
        }
    }

    /// The attached device memory that holds all of a target buffer.
    pub fn find(&self, rank: c_int, target: &Data) -> Outcome<Option<SharedAddress>> {
        let mut seen = self.seen.lock();
        let seen = seen.entry(rank).or_default();
        self.refresh(rank, seen)?;
        let (address, span) = (target.address() as i128, target.span());
        let after = seen.entries.partition_point(|entry| entry.region.base as i128 <= address + span.start);
        let found = seen.entries[..after].iter().rfind(|entry| entry.region.bytes > 0);
        let found = found.filter(|entry| entry.region.holds(address, &span));
        Ok(found.inspect(|_| self.has_met_device.store(true, Relaxed)).map(|entry| entry.shared))
    }

    pub fn lists(&self, access: &Access) -> bool {
        matches!(self.find(access.rank, &access.target), Ok(Some(_)))
    }
}
