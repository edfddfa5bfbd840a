//! This rank's allocations that peers may map, and the notice to them when one is freed.

use super::buffer::DeviceAddress;
use super::segment::{Segment, SegmentKey, Shared};
use crate::device::{self, IpcHandle};
use crate::{explain, settings};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, VecDeque};

/// A device address as another process can use it. It is plain data, to be sent by any means.
#[derive(Clone, Copy, Debug, PartialEq)]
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
    pub handle: IpcHandle,
    /// Zero for plain bytes. Otherwise the data has a layout, which spreads it over this many.
    pub span_bytes: usize,
}

impl SharedAddress {
    pub fn nowhere(owner: SegmentKey) -> SharedAddress {
        SharedAddress { owner, address: 0, gpu: 0, base: 0, size: 0, id: 0, handle: IpcHandle([0; 64]), span_bytes: 0 }
    }

    pub fn can_be_mapped(&self, bytes: usize) -> bool {
        let bytes = if self.span_bytes > 0 { self.span_bytes } else { bytes };
        let end = self.address.checked_sub(self.base).and_then(|offset| offset.checked_add(bytes));
        self.size > 0 && end.is_some_and(|end| end <= self.size)
    }
}

/// As a rule a sweep ends, for each size class, when it has found so many allocations still there.
const LIVE_CHECKS_PER_CLASS: usize = 16;
/// Smaller classes get a share of any further checks that is in proportion to their size.
const FULL_SHARE_CLASS: u32 = 21;

#[derive(Default)]
pub struct Exports {
    /// By buffer id. A failure is remembered too.
    handles: FxHashMap<u64, Option<IpcHandle>>,
    /// The id and base of each, in the order in which they will be checked. Each power of two in size has its own turns,
    /// so that many small allocations do not hide a large one that was freed.
    classes: BTreeMap<u32, VecDeque<(u64, usize)>>,
}

impl Exports {
    pub fn share(&mut self, segment: &Segment, at: &DeviceAddress) -> SharedAddress {
        let device::Allocation { base, size, id, .. } = at.allocation;
        let private =
            SharedAddress { address: at.address, gpu: at.gpu.info.identity, ..SharedAddress::nowhere(segment.key()) };
        match self.handles.get(&id).copied().unwrap_or_else(|| self.export(segment, at)) {
            Some(handle) => SharedAddress { base, size, id, handle, ..private },
            None => private,
        }
    }

    #[cold]
    fn export(&mut self, segment: &Segment, at: &DeviceAddress) -> Option<IpcHandle> {
        let device::Allocation { base, size, id, is_managed, .. } = at.allocation;
        if !settings::IPC.is_on() || size == 0 || !at.gpu.runtime.shares_memory() {
            return None;
        }
        self.sweep(segment, 0, 0);
        super::node::note_shared(size);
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
        self.handles.insert(id, handle);
        // First in line, since the newest allocation is the likeliest to be a temporary one.
        self.classes.entry(size.ilog2()).or_default().push_front((id, base));
        handle
    }

    /// Looks for allocations from a size on that the application has freed, and tells the peers.
    pub fn sweep(&mut self, segment: &Segment, least_bytes: usize, further_checks: usize) {
        for (bits, class) in self.classes.range_mut(least_bytes.checked_ilog2().unwrap_or(0)..) {
            let (mut live, live_checks) =
                (0, LIVE_CHECKS_PER_CLASS + (further_checks >> FULL_SHARE_CLASS.saturating_sub(*bits)));
            while live < class.len().min(live_checks)
                && let Some((id, base)) = class.pop_front()
            {
                if device::locate(base).is_some_and(|found| found.id == id) {
                    class.push_back((id, base));
                    live += 1;
                } else if self.handles.remove(&id).flatten().is_some() {
                    segment.frees.announce(id);
                }
            }
        }
    }
}
