//! This rank's allocations that peers may map, and the notice to them when one is freed.

use super::buffer::DeviceAddress;
use super::segment::{EXPORT_SLOTS, Segment, SegmentKey};
use crate::device::{self, IpcHandle};
use crate::{explain, settings};
use rustc_hash::FxHashMap;
use std::sync::atomic::Ordering::Release;

/// A device address as another process can use it. It is plain data, to be sent by any means.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SharedAddress {
    pub owner: SegmentKey,
    /// The owner's address; zero if the data is not in one piece of device memory.
    pub address: usize,
    /// `DeviceInfo::identity`.
    pub gpu: u64,
    pub base: usize,
    /// Zero if the allocation cannot be mapped.
    pub size: usize,
    pub id: u64,
    /// In the owner's table of exports.
    pub slot: usize,
    pub handle: IpcHandle,
    /// Zero for plain bytes. Otherwise the data has a layout, which spreads it over this many.
    pub span_bytes: usize,
}

impl SharedAddress {
    pub fn nowhere(owner: SegmentKey) -> SharedAddress {
        SharedAddress {
            owner,
            address: 0,
            gpu: 0,
            base: 0,
            size: 0,
            id: 0,
            slot: 0,
            handle: IpcHandle([0; 64]),
            span_bytes: 0,
        }
    }

    pub fn can_be_mapped(&self, bytes: usize) -> bool {
        let bytes = if self.span_bytes > 0 { self.span_bytes } else { bytes };
        let end = self.address.checked_sub(self.base).and_then(|offset| offset.checked_add(bytes));
        self.size > 0 && end.is_some_and(|end| end <= self.size)
    }
}

struct Export {
    id: u64,
    base: usize,
    /// A failure is remembered too.
    handle: Option<IpcHandle>,
}

/// A pointer query each, so a sweep takes some microseconds however many allocations live.
const CHECKS_PER_SWEEP: usize = 64;

#[derive(Default)]
pub struct Exports {
    slots: Vec<Option<Export>>,
    vacant: Vec<usize>,
    slot_of_id: FxHashMap<u64, usize>,
    next_to_check: usize,
}

impl Exports {
    pub fn share(&mut self, segment: &Segment, at: &DeviceAddress) -> SharedAddress {
        let device::Allocation { base, size, id, .. } = at.allocation;
        let private =
            SharedAddress { address: at.address, gpu: at.gpu.info.identity, ..SharedAddress::nowhere(segment.key()) };
        let slot = self.slot_of_id.get(&id).copied().or_else(|| self.export(segment, at));
        match slot.and_then(|slot| Some((slot, self.slots[slot].as_ref()?.handle?))) {
            Some((slot, handle)) => SharedAddress { base, size, id, slot, handle, ..private },
            None => private,
        }
    }

    #[cold]
    fn export(&mut self, segment: &Segment, at: &DeviceAddress) -> Option<usize> {
        let device::Allocation { base, size, id, is_managed, .. } = at.allocation;
        if !settings::IPC.is_on() || size == 0 {
            return None;
        }
        self.sweep(segment);
        let slot = self.vacant.pop().or_else(|| {
            self.slots.resize_with(EXPORT_SLOTS.min(self.slots.len() + 1), || None);
            self.slots.last()?.is_none().then(|| self.slots.len() - 1)
        })?;
        let handle = if is_managed {
            explain!("staging {size} bytes at {base:#x}: managed memory has no IPC handle");
            None
        } else {
            let explain = |error: &_| {
                explain!(
                    "staging {size} bytes at {base:#x}: {error}. Pool and VMM memory have no IPC handle; \
                     if this is ordinary memory on ROCm, try the other value of HSA_ENABLE_IPC_MODE_LEGACY."
                )
            };
            at.gpu.enter().and_then(|_entered| at.gpu.runtime.export(base)).inspect_err(explain).ok()
        };
        self.slots[slot] = Some(Export { id, base, handle });
        self.slot_of_id.insert(id, slot);
        segment.exports[slot].store(id, Release);
        Some(slot)
    }

    /// Looks for allocations that the application has freed, and takes them off the table that peers watch.
    pub fn sweep(&mut self, segment: &Segment) {
        for _ in 0..self.slots.len().min(CHECKS_PER_SWEEP) {
            self.next_to_check = (self.next_to_check + 1) % self.slots.len();
            let slot = self.next_to_check;
            let is_freed = |export: &mut Export| device::locate(export.base).is_none_or(|found| found.id != export.id);
            if let Some(export) = self.slots[slot].take_if(is_freed) {
                segment.exports[slot].store(0, Release);
                self.slot_of_id.remove(&export.id);
                self.vacant.push(slot);
            }
        }
    }
}
