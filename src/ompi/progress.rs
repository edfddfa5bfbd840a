//! ferry's one callback in Open MPI's progress loop. It joins at the first work for it, so a host program pays nothing.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static CALLBACK: OnceLock<extern "C" fn() -> c_int> = OnceLock::new();
/// MPI runs, and the callback has not joined yet.
static MAY_START: AtomicBool = AtomicBool::new(false);

pub fn prepare(callback: extern "C" fn() -> c_int) {
    CALLBACK.get_or_init(|| callback);
    MAY_START.store(true, Relaxed);
}

#[inline]
pub fn start() {
    if MAY_START.load(Relaxed) && MAY_START.swap(false, Relaxed) {
        super::get().zip(CALLBACK.get()).map(|(ompi, callback)| (ompi.register_progress)(*callback));
    }
}

/// At the end of MPI.
pub fn stop() {
    if !MAY_START.swap(false, Relaxed) {
        super::get().zip(CALLBACK.get()).map(|(ompi, callback)| (ompi.unregister_progress)(*callback));
    }
}
