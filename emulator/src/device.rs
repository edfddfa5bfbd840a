//! The visible devices and this process's state on each.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use crate::error::{Error, Result, require};
use crate::settings::{MAX_DEVICES, SETTINGS, visible_devices};

/// A valid ordinal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device(usize);

thread_local! {
    static CURRENT: Cell<Device> = const { Cell::new(Device(0)) };
}

static VISIBLE: OnceLock<Vec<usize>> = OnceLock::new();
static ACTIVE: [AtomicBool; MAX_DEVICES] = [const { AtomicBool::new(false) }; MAX_DEVICES];
/// For each device, a bit for every peer that it has enabled.
static ENABLED_PEERS: [AtomicU32; MAX_DEVICES] = [const { AtomicU32::new(0) }; MAX_DEVICES];

impl Device {
    pub fn new(ordinal: i32) -> Result<Self> {
        Self::all().find(|device| device.ordinal() == ordinal).ok_or(Error::INVALID_DEVICE)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..VISIBLE.get_or_init(visible_devices).len()).map(Self)
    }

    /// Whether HIP has started.
    pub fn are_listed() -> bool {
        VISIBLE.get().is_some()
    }

    pub fn current() -> Self {
        CURRENT.get()
    }

    pub fn make_current(self) {
        CURRENT.set(self);
    }

    pub fn ordinal(self) -> i32 {
        self.0 as i32
    }

    /// The device's number before any was hidden, on which all processes agree.
    pub fn physical(self) -> usize {
        VISIBLE.get_or_init(visible_devices)[self.0]
    }

    /// Notes that something was created on the device, which on hardware costs memory and queues there.
    pub fn activate(self) {
        ACTIVE[self.0].store(true, Relaxed);
    }

    pub fn is_active(self) -> bool {
        ACTIVE[self.0].load(Relaxed)
    }

    /// Whether the hardware connects this device to the other's memory.
    pub fn reaches(self, owner: Self) -> bool {
        self == owner || SETTINGS.peers[self.physical()][owner.physical()]
    }

    pub fn has_enabled(self, peer: Self) -> bool {
        ENABLED_PEERS[self.0].load(Relaxed) & peer.bit() != 0
    }

    pub fn enable_peer(self, peer: Self) -> Result {
        require(self != peer && self.reaches(peer), Error::INVALID_DEVICE)?;
        require(ENABLED_PEERS[self.0].fetch_or(peer.bit(), Relaxed) & peer.bit() == 0, Error::PEER_ALREADY_ENABLED)
    }

    pub fn disable_peer(self, peer: Self) -> Result {
        require(ENABLED_PEERS[self.0].fetch_and(!peer.bit(), Relaxed) & peer.bit() != 0, Error::PEER_NOT_ENABLED)
    }

    pub fn deactivate(self) {
        ENABLED_PEERS[self.0].store(0, Relaxed);
        ACTIVE[self.0].store(false, Relaxed);
    }

    /// Whether it can map another process's memory on a physical device.
    pub fn can_map(self, owner: usize) -> bool {
        let is_allowed = SETTINGS.opens_hidden || Device::all().any(|visible| visible.physical() == owner);
        is_allowed && (self.physical() == owner || SETTINGS.peers[self.physical()][owner])
    }

    pub fn bit(self) -> u32 {
        1 << self.0
    }
}
