//! The address ranges that the runtime knows.
//!
//! A device address lies in a reservation that the CPU may not touch. The bytes are mapped a second time at an
//! address that only copies and kernels learn.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::{Mutex, RwLock};
use range_alloc::RangeAllocator;

use crate::device::Device;
use crate::error::{Error, Result, fault, require};
use crate::ledger::{Block, GRANULE};
use crate::reservation::Reservation;
use crate::settings::SETTINGS;
use crate::stream::Marker;

/// What uninitialised memory starts with, since hardware does not promise zeros.
pub const GARBAGE: u8 = 0xA5;
pub const NO_LOCATION: i32 = -2;
/// Valgrind has room only for the second.
const RESERVED_BYTES: [usize; 2] = [1 << 40, 1 << 34];

static REGIONS: RwLock<BTreeMap<usize, Arc<Region>>> = RwLock::new(BTreeMap::new());
/// Counts removed regions, so that a cached translation can tell when it may be stale.
pub static REMOVALS: AtomicU64 = AtomicU64::new(0);

pub static DEVICE_ADDRESSES: LazyLock<Mutex<RangeAllocator<usize>>> = LazyLock::new(|| {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let reserved = RESERVED_BYTES.into_iter().find_map(|bytes| {
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), bytes, libc::PROT_NONE, flags, -1, 0) };
        (start != libc::MAP_FAILED).then(|| start as usize..start as usize + bytes)
    });
    let complain = || fault("cannot reserve 16 GiB of addresses for device memory; lift `ulimit -v`");
    Mutex::new(RangeAllocator::new(reserved.unwrap_or_else(complain)))
});

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Device,
    Pool,
    Imported,
    /// A chunk in a reservation.
    Mapped,
    /// Allocated beneath HIP.
    Hsa,
    Managed,
    Pinned,
    Registered,
    /// Registered memory, at its address for kernels.
    Aliased,
}

pub struct Region {
    pub start: usize,
    pub bytes: usize,
    pub kind: Kind,
    /// The device that was current when the region was made. For imported memory it need not be the owner.
    pub device: Device,
    pub flags: u32,
    pub id: u32,
    pub sync_memops: AtomicBool,
    /// How often imported memory is open.
    pub opens: AtomicU32,
    /// The end of the last queued copy from or to imported memory.
    pub last_copy: Mutex<Option<Marker>>,
    /// Registered memory is known by two addresses, and kernels may use only the second. Each region names the other.
    other_start: Option<usize>,
    removed: AtomicBool,
    mapping: Option<MmapRaw>,
    pub block: Option<Arc<Block>>,
    reservation: Option<Arc<Reservation>>,
    /// A bit for each device that may use a mapped chunk.
    pub access: AtomicU32,
    /// Of managed memory, as `hipMemAdvise` has set it for the whole allocation.
    pub preferred_location: AtomicI32,
}

impl Region {
    fn new(kind: Kind, start: usize, bytes: usize, flags: u32) -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(1);
        Self {
            start,
            bytes,
            kind,
            device: Device::current(),
            flags,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            sync_memops: AtomicBool::new(false),
            opens: AtomicU32::new(1),
            last_copy: Mutex::default(),
            other_start: None,
            removed: AtomicBool::new(false),
            mapping: None,
            block: None,
            reservation: None,
            access: AtomicU32::new(0),
            preferred_location: AtomicI32::new(NO_LOCATION),
        }
    }

    /// Where the bytes at `start` really are. They stay mapped for as long as the region is referred to.
    pub fn backing(&self) -> usize {
        if let Some(reservation) = &self.reservation {
            return reservation.backing_of(self.start);
        }
        self.mapping.as_ref().map_or(self.on_host(self.start), |mapping| mapping.as_mut_ptr() as usize)
    }

    /// What the CPU calls an address in the region.
    pub fn on_host(&self, address: usize) -> usize {
        self.other_start
            .filter(|_| self.kind == Kind::Aliased)
            .map_or(address, |other_start| other_start + (address - self.start))
    }

    /// What kernels call it.
    pub fn on_device(&self, address: usize) -> usize {
        self.other_start
            .filter(|_| self.kind == Kind::Registered)
            .map_or(address, |other_start| other_start + (address - self.start))
    }

    /// A range may run on into the next chunks of a reservation.
    pub fn holds(&self, address: usize, bytes: usize) -> bool {
        let end = self.start + self.bytes;
        let goes_on = || self.reservation.as_ref().is_some_and(|reservation| end < reservation.addresses.end);
        bytes <= end - address || (goes_on() && find(end).is_some_and(|next| next.holds(end, bytes - (end - address))))
    }

    /// Whether a kernel on `device` may touch the region.
    pub fn is_mapped_on(&self, device: Device) -> bool {
        if self.kind == Kind::Mapped {
            return self.access.load(Ordering::Relaxed) & device.bit() != 0;
        }
        self.block.is_none() || self.device == device || device.has_enabled(self.device)
    }

    fn is_behind_bar(&self) -> bool {
        // Nothing promises that pool or imported memory is mapped for the CPU.
        SETTINGS.large_bar && self.kind == Kind::Device
    }

    /// Maps a block at the device addresses for the CPU, or with `None` takes it away again.
    fn set_bar(&self, block: Option<&Block>) -> Result {
        let (protection, flags, (file, offset)) = match block {
            Some(block) => (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, block.location()),
            None => (libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, (-1, 0)),
        };
        // SAFETY: the range is this region's part of the reservation, where nothing else lives.
        let mapped =
            unsafe { libc::mmap(self.start as _, self.bytes, protection, flags | libc::MAP_FIXED, file, offset) };
        require(mapped != libc::MAP_FAILED, Error::OUT_OF_MEMORY)
    }

    fn release_addresses(&self) {
        if let Some(block) = self.block.as_ref().filter(|_| self.kind != Kind::Mapped) {
            DEVICE_ADDRESSES.lock().free_range(self.start..self.start + block.bytes);
        } else if self.kind == Kind::Aliased {
            let first_page = self.start - self.start % GRANULE;
            DEVICE_ADDRESSES.lock().free_range(first_page..(self.start + self.bytes).next_multiple_of(GRANULE));
        }
    }

    fn publish(self) -> usize {
        let start = self.start;
        self.device.activate();
        REGIONS.write().insert(start, Arc::new(self));
        start
    }

    /// Makes the addresses invalid and free for reuse. Fails if another thread was first.
    pub fn remove(&self) -> Result {
        require(!self.removed.swap(true, Ordering::SeqCst), Error::INVALID_VALUE)?;
        REGIONS.write().remove(&self.start);
        REMOVALS.fetch_add(1, Ordering::SeqCst);
        if self.is_behind_bar() {
            self.set_bar(None)?;
        }
        self.release_addresses();
        let alias = self.other_start.filter(|_| self.kind == Kind::Registered).and_then(find);
        alias.map_or(Ok(()), |alias| alias.remove())
    }
}

pub fn find(address: usize) -> Option<Arc<Region>> {
    let regions = REGIONS.read();
    let (start, region) = regions.range(..=address).next_back()?;
    (address - start < region.bytes).then(|| region.clone())
}

/// The region of one of these kinds that starts exactly at `address`.
pub fn find_start(address: usize, kinds: &[Kind]) -> Option<Arc<Region>> {
    find(address).filter(|region| region.start == address && kinds.contains(&region.kind))
}

/// The mapping of another process's block on a device.
pub fn find_import(block: &Block, device: Device) -> Option<Arc<Region>> {
    let maps_block = |region: &Region| region.block.as_ref().is_some_and(|own| own.is_same(block));
    REGIONS.read().values().find(|region| region.device == device && maps_block(region)).cloned()
}

pub fn regions_of(device: Device) -> Vec<Arc<Region>> {
    REGIONS.read().values().filter(|region| region.device == device && region.kind != Kind::Aliased).cloned().collect()
}

/// Allocates on the current device. Zero bytes give a null address.
pub fn allocate(kind: Kind, bytes: usize, flags: u32) -> Result<usize> {
    if bytes == 0 {
        return Ok(0);
    }
    if matches!(kind, Kind::Device | Kind::Pool) {
        return map_block(kind, Block::allocate(Device::current().physical(), bytes)?, bytes, flags);
    }
    let mapping: MmapRaw = MmapOptions::new().len(bytes).map_anon().map_err(|_| Error::OUT_OF_MEMORY)?.into();
    let start = mapping.as_mut_ptr() as usize;
    Ok(Region { mapping: Some(mapping), ..Region::new(kind, start, bytes, flags) }.publish())
}

/// Gives a block device addresses on the current device.
pub fn map_block(kind: Kind, block: Block, bytes: usize, flags: u32) -> Result<usize> {
    let mapping = block.map()?;
    if kind != Kind::Imported {
        // SAFETY: a block has at least one granule, and nobody else knows this one yet.
        unsafe { mapping.as_mut_ptr().write_bytes(GARBAGE, GRANULE) };
    }
    let start = DEVICE_ADDRESSES.lock().allocate_range(block.bytes).map_err(|_| Error::OUT_OF_MEMORY)?.start;
    let region =
        Region { mapping: Some(mapping), block: Some(Arc::new(block)), ..Region::new(kind, start, bytes, flags) };
    if region.is_behind_bar() {
        region.set_bar(region.block.as_deref()).inspect_err(|_| region.release_addresses())?;
    }
    Ok(region.publish())
}

/// Maps a chunk into a reservation, where no device may use it yet.
pub fn map_chunk(start: usize, block: Arc<Block>) -> Result {
    let reservation = Reservation::around(start, block.bytes)?;
    require(is_vacant(&(start..start + block.bytes)), Error::INVALID_VALUE)?;
    reservation.back_with(start, &block)?;
    let device = Device::all().find(|device| device.physical() == block.physical).ok_or(Error::INVALID_DEVICE)?;
    let region = Region::new(Kind::Mapped, start, block.bytes, 0);
    Region { device, block: Some(block), reservation: Some(reservation), ..region }.publish();
    Ok(())
}

fn overlaps(regions: &BTreeMap<usize, Arc<Region>>, addresses: &Range<usize>) -> bool {
    regions.range(..addresses.end).next_back().is_some_and(|(_, other)| other.start + other.bytes > addresses.start)
}

pub fn is_vacant(addresses: &Range<usize>) -> bool {
    !overlaps(&REGIONS.read(), addresses)
}

pub fn register(start: usize, bytes: usize, flags: u32) -> Result {
    let end = start.checked_add(bytes).filter(|_| start != 0 && bytes != 0).ok_or(Error::INVALID_VALUE)?;
    let first_page = start - start % GRANULE;
    // SAFETY: an asynchronous msync changes nothing; it only fails where part of the range is unmapped.
    let mapped = unsafe {
        let host_page = start - start % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        libc::msync(host_page as _, end - host_page, libc::MS_ASYNC) == 0
    };
    require(mapped && !is_device_address(start), Error::INVALID_VALUE)?;
    let mut regions = REGIONS.write();
    require(!overlaps(&regions, &(start..end)), Error::ALREADY_REGISTERED)?;
    Device::current().activate();
    let pages = DEVICE_ADDRESSES.lock().allocate_range((end - first_page).next_multiple_of(GRANULE));
    let alias = pages.map_err(|_| Error::OUT_OF_MEMORY)?.start + (start - first_page);
    for (kind, start, other_start) in [(Kind::Registered, start, alias), (Kind::Aliased, alias, start)] {
        regions.insert(
            start,
            Arc::new(Region { other_start: Some(other_start), ..Region::new(kind, start, bytes, flags) }),
        );
    }
    Ok(())
}

fn is_device_address(address: usize) -> bool {
    DEVICE_ADDRESSES.lock().initial_range().contains(&address)
}

/// One side of a copy, checked when the copy is enqueued.
pub struct Span {
    address: usize,
    /// `None` for pageable host memory.
    pub region: Option<Arc<Region>>,
}

impl Span {
    pub fn new(address: usize, bytes: usize) -> Result<Self> {
        let region = find(address);
        let valid = match &region {
            Some(region) => region.holds(address, bytes) && region.is_mapped_on(region.device),
            None => address != 0 && !is_device_address(address),
        };
        require(valid, Error::INVALID_VALUE).map(|()| Self { address, region })
    }

    /// Like `new`, for operations that the device cannot do on pageable memory.
    pub fn known(address: usize, bytes: usize) -> Result<Self> {
        Self::new(address, bytes).ok().filter(|span| span.region.is_some()).ok_or(Error::INVALID_VALUE)
    }

    /// The device, if this is device memory.
    pub fn device(&self) -> Option<Device> {
        self.region.as_ref().filter(|region| region.block.is_some()).map(|region| region.device)
    }

    /// For use when the operation runs.
    pub fn pointer(&self) -> *mut u8 {
        let Some(region) = &self.region else { return self.address as *mut u8 };
        if region.removed.load(Ordering::SeqCst) {
            fault(format_args!("a stream uses {:#x}, which was freed after the work was enqueued", self.address));
        }
        (region.backing() + (self.address - region.start)) as *mut u8
    }
}
