//! Opaque handles. None is ever issued twice, so the use of a dead one is always noticed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::RwLock;

use crate::device::Device;
use crate::error::{Error, Result};

pub type Handle = usize;

pub struct Handles<T> {
    live: RwLock<BTreeMap<Handle, (Device, Arc<T>)>>,
    when_dead: Error,
}

impl<T> Handles<T> {
    pub const fn new(when_dead: Error) -> Self {
        Self { live: RwLock::new(BTreeMap::new()), when_dead }
    }

    /// Adds an object to the current device.
    pub fn insert(&self, object: Arc<T>) -> Handle {
        // Like pointers, handles are aligned and do not fit 32 bits.
        static NEXT: AtomicUsize = AtomicUsize::new(1 << 40);
        self.insert_as(NEXT.fetch_add(16, Relaxed), object)
    }

    /// The same, with a handle that has never been issued.
    pub fn insert_as(&self, handle: Handle, object: Arc<T>) -> Handle {
        Device::current().activate();
        self.live.write().insert(handle, (Device::current(), object));
        handle
    }

    pub fn get(&self, handle: Handle) -> Result<Arc<T>> {
        self.live.read().get(&handle).map(|(_, object)| object.clone()).ok_or(self.when_dead)
    }

    pub fn remove(&self, handle: Handle) -> Result<Arc<T>> {
        self.live.write().remove(&handle).map(|(_, object)| object).ok_or(self.when_dead)
    }

    pub fn remove_all_on(&self, device: Device) {
        self.live.write().retain(|_, (owner, _)| *owner != device);
    }
}
