//! This rank's allocations that peers may map, and the notice to them when one is freed.

use crate::device::{self, IpcHandle};
use crate::engine::DeviceAddress;
use crate::shm::{Process, SegmentKey};
use crate::{Lock, explain, settings};
use bytemuck::{Pod, Zeroable};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A device address as another process can use it. It can be sent by any means.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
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
        SharedAddress { owner, ..SharedAddress::zeroed() }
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

/// An application that frees so much may need it back at once.
pub(super) const LARGE_BYTES: usize = 128 << 20;

/// By buffer id. A failure is remembered too.
static HANDLES: Lock<FxHashMap<u64, Option<IpcHandle>>> = Lock::new(FxHashMap::with_hasher(FxBuildHasher));
/// The id and base of each, in the order in which they will be checked. Each power of two in size has its own turns, so
/// that many small allocations do not hide a large one that was freed.
static CLASSES: parking_lot::Mutex<BTreeMap<u32, VecDeque<(u64, usize)>>> = parking_lot::Mutex::new(BTreeMap::new());
static HAS_SHARED_LARGE: AtomicBool = AtomicBool::new(false);

pub(super) fn note_shared(bytes: usize) {
    HAS_SHARED_LARGE.fetch_or(bytes >= LARGE_BYTES, Relaxed);
}

/// Whether this rank has ever exported or mapped a large allocation.
#[inline]
pub fn has_shared_large() -> bool {
    HAS_SHARED_LARGE.load(Relaxed)
}

/// Without a segment the owner is zero, and nothing can be mapped.
#[inline]
pub fn share(at: &DeviceAddress) -> SharedAddress {
    let Some(own) = super::own() else { return SharedAddress::zeroed() };
    let device::Allocation { base, size, id, .. } = at.allocation;
    let private =
        SharedAddress { address: at.address, gpu: at.engine.info.identity, ..SharedAddress::nowhere(own.key()) };
    let known = HANDLES.lock().get(&id).copied();
    known.unwrap_or_else(|| export(at)).map_or(private, |handle| SharedAddress { base, size, id, handle, ..private })
}

#[cold]
fn export(at: &DeviceAddress) -> Option<IpcHandle> {
    let device::Allocation { base, size, id, is_managed, .. } = at.allocation;
    let ipc = at.engine.runtime.ipc().ok().filter(|_| settings::IPC.is_on() && size > 0)?;
    sweep(0, 0);
    note_shared(size);
    super::trial::publish(at.engine, share);
    let handle = if is_managed {
        explain!("{size} bytes at {base:#x} cannot be mapped: managed memory has no IPC handle");
        None
    } else {
        let explain = |error: &_| {
            explain!(
                "{size} bytes at {base:#x} cannot be mapped: {error}. Pool and VMM memory have no IPC handle; \
                 if this is ordinary memory on ROCm, try the other value of HSA_ENABLE_IPC_MODE_LEGACY."
            )
        };
        at.engine.call(|_| ipc.export(base)).inspect_err(explain).ok()
    };
    // First in line, since the newest allocation is the likeliest to be a temporary one.
    CLASSES.lock().entry(size.ilog2()).or_default().push_front((id, base));
    // Another thread may have exported it meanwhile, and peers must see one handle.
    *HANDLES.lock().entry(id).or_insert(handle)
}

/// Looks for allocations from a size on that the application has freed, and tells the peers.
pub(super) fn sweep(least_bytes: usize, further_checks: usize) {
    for (bits, class) in CLASSES.lock().range_mut(least_bytes.checked_ilog2().unwrap_or(0)..) {
        let (mut live, live_checks) =
            (0, LIVE_CHECKS_PER_CLASS + (further_checks >> FULL_SHARE_CLASS.saturating_sub(*bits)));
        while live < class.len().min(live_checks)
            && let Some((id, base)) = class.pop_front()
        {
            if device::locate(base).is_some_and(|found| found.id == id) {
                class.push_back((id, base));
                live += 1;
            } else if let (Some(Some(_)), Ok(own)) = (HANDLES.lock().remove(&id), Process::own()) {
                own.frees.announce(id);
            }
        }
    }
}
