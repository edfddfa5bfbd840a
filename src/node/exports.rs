//! This rank's allocations that peers may map, and the notice to them when one is freed.

use super::vmm::{self, Extent};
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
    /// Of the allocation, or of an extent of VMM chunks.
    pub id: u64,
    pub handle: IpcHandle,
    /// Zero for plain bytes. Otherwise the data has a layout, which spreads it over this many.
    pub span_bytes: usize,
}

impl SharedAddress {
    pub fn nowhere(owner: SegmentKey) -> SharedAddress {
        SharedAddress { owner, ..SharedAddress::zeroed() }
    }

    pub(super) fn is_vmm(&self) -> bool {
        self.id >= vmm::FIRST_ID
    }

    pub fn can_be_mapped(&self, bytes: usize) -> bool {
        let bytes = if self.span_bytes > 0 { self.span_bytes } else { bytes };
        let end = self.address.checked_sub(self.base).and_then(|offset| offset.checked_add(bytes));
        self.size > 0 && end.is_some_and(|end| end <= self.size)
    }
}

/// For how long peers will use a shared address.
#[derive(Clone, Copy, PartialEq)]
pub enum Lifetime {
    /// Until one operation has ended.
    Call,
    /// While the application may remap VMM memory, as between the replays of a graph.
    Lasting,
}

impl Lifetime {
    pub fn of_call(is_captured: bool) -> Lifetime {
        if is_captured { Lifetime::Lasting } else { Lifetime::Call }
    }
}

#[derive(Clone, Copy)]
enum Export {
    Handle(IpcHandle),
    /// It is a chunk that may have a file descriptor.
    Vmm,
    Private,
}

/// What a sweep checks.
pub(super) enum Exported {
    Allocation { id: u64, address: usize },
    Extent(Extent),
}

impl Exported {
    fn is_live(&self) -> bool {
        match self {
            Exported::Allocation { id, address } => device::locate(*address).is_some_and(|found| found.id == *id),
            Exported::Extent(extent) => extent.is_live(),
        }
    }

    /// Returns its id if peers may have mapped it.
    fn forget(&self) -> Option<u64> {
        match self {
            Exported::Allocation { id, .. } => matches!(HANDLES.lock().remove(id)?, Export::Handle(_)).then_some(*id),
            Exported::Extent(extent) => extent.forget(),
        }
    }
}

/// As a rule a sweep ends, for each size class, when it has found so many allocations still there.
const LIVE_CHECKS_PER_CLASS: usize = 16;
/// Smaller classes get a share of any further checks that is in proportion to their size.
const FULL_SHARE_CLASS: u32 = 21;

/// An application that frees so much may need it back at once.
pub(super) const LARGE_BYTES: usize = 128 << 20;

/// By buffer id. A failure is remembered too.
static HANDLES: Lock<FxHashMap<u64, Export>> = Lock::new(FxHashMap::with_hasher(FxBuildHasher));
/// In the order in which they will be checked. Each power of two in size has its own turns, so
/// that many small allocations do not hide a large one that was freed.
static CLASSES: parking_lot::Mutex<BTreeMap<u32, VecDeque<Exported>>> = parking_lot::Mutex::new(BTreeMap::new());
static HAS_SHARED_LARGE: AtomicBool = AtomicBool::new(false);

pub(super) fn note_shared(bytes: usize) {
    HAS_SHARED_LARGE.fetch_or(bytes >= LARGE_BYTES, Relaxed);
}

/// Whether this rank has ever exported or mapped a large allocation.
#[inline]
pub fn has_shared_large() -> bool {
    HAS_SHARED_LARGE.load(Relaxed)
}

/// For any time. Without a segment the owner is zero, and nothing can be mapped.
#[inline]
pub fn share(at: &DeviceAddress) -> SharedAddress {
    share_for(at, 0, Lifetime::Lasting)
}

/// The same, where peers use only so many bytes, and perhaps not for long.
#[inline]
pub fn share_for(at: &DeviceAddress, bytes: usize, lifetime: Lifetime) -> SharedAddress {
    let Some(own) = super::own() else { return SharedAddress::zeroed() };
    let device::Allocation { base, size, id, .. } = at.allocation;
    let private =
        SharedAddress { address: at.address, gpu: at.engine.info.identity, ..SharedAddress::nowhere(own.key()) };
    let known = HANDLES.lock().get(&id).copied();
    match known.unwrap_or_else(|| export(at)) {
        Export::Handle(handle) => SharedAddress { base, size, id, handle, ..private },
        Export::Vmm if lifetime == Lifetime::Call => vmm::share(at, bytes, private).unwrap_or(private),
        _ => private,
    }
}

#[cold]
fn export(at: &DeviceAddress) -> Export {
    let (device::Allocation { base, size, id, is_managed, .. }, runtime) = (at.allocation, at.engine.runtime);
    let Some(ipc) = runtime.ipc().ok().filter(|_| settings::IPC.is_on() && size > 0) else { return Export::Private };
    sweep(0, 0);
    super::trial::publish(at.engine, share);
    let is_vmm = || at.engine.call(|_| Ok(runtime.vmm()?.may_export_chunk(at.address))).unwrap_or(false);
    let export = if is_managed {
        explain!("{size} bytes at {base:#x} cannot be mapped: managed memory has no IPC handle");
        Export::Private
    } else {
        match at.engine.call(|_| ipc.export(base)) {
            Ok(handle) => Export::Handle(handle),
            Err(_) if is_vmm() => Export::Vmm,
            Err(error) => {
                explain!(
                    "{size} bytes at {base:#x} cannot be mapped: {error}. Pool and VMM memory have no IPC handle; \
                     if this is ordinary memory on ROCm, try the other value of HSA_ENABLE_IPC_MODE_LEGACY."
                );
                Export::Private
            }
        }
    };
    // Without a handle no memory stays taken, and the base may be in another VMM chunk.
    let (taken_bytes, address) = if let Export::Handle(_) = export { (size, base) } else { (1, at.address) };
    note_shared(taken_bytes);
    add_to_sweep(taken_bytes, Exported::Allocation { id, address });
    // Another thread may have exported it meanwhile, and peers must see one handle.
    *HANDLES.lock().entry(id).or_insert(export)
}

/// It is first in line, since the newest allocation is the likeliest to be a temporary one.
pub(super) fn add_to_sweep(bytes: usize, exported: Exported) {
    CLASSES.lock().entry(bytes.ilog2()).or_default().push_front(exported);
}

/// Looks for allocations from a size on that the application has freed, and tells the peers.
pub(super) fn sweep(least_bytes: usize, further_checks: usize) {
    for (bits, class) in CLASSES.lock().range_mut(least_bytes.checked_ilog2().unwrap_or(0)..) {
        let (mut live, live_checks) =
            (0, LIVE_CHECKS_PER_CLASS + (further_checks >> FULL_SHARE_CLASS.saturating_sub(*bits)));
        while live < class.len().min(live_checks)
            && let Some(exported) = class.pop_front()
        {
            if exported.is_live() {
                class.push_back(exported);
                live += 1;
            } else if let (Some(id), Ok(own)) = (exported.forget(), Process::own()) {
                own.frees.announce(id);
            }
        }
    }
}
