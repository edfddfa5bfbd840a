//! When each PML is worth asking. On some networks the site's makes a system call each time, which would slow messages
//! within the node, and a probe of ob1's that finds nothing runs Open MPI's whole progress loop.

use crate::ompi::btl::{Arrival, Module, ReceiveCallback};
use crate::ompi::coll::mpi;
use crate::ompi::interposed::ON_HEADER;
use crate::ompi::ob1::{self, MATCHED_TAGS};
use crate::{loaded, node};
use std::ffi::c_int;
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, Ordering::*};

/// After so many calls in a row within the node, the site's PML is asked only at this interval.
const LOCAL_CALLS_TO_REST: u32 = 8;
pub const INTERVAL_US: u64 = 8;
const COUNTERS: usize = 1024;

static LOCAL_CALLS: AtomicU32 = AtomicU32::new(0);
/// By the low bits of a communicator's index, and last for messages that name none.
static ARRIVALS: [AtomicU32; COUNTERS + 1] = [const { AtomicU32::new(0) }; _];
static SITE_PROGRESS: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());

/// A count lost between threads does no harm.
#[inline(always)]
pub fn note_call(is_remote: bool) {
    LOCAL_CALLS.store(if is_remote { 0 } else { LOCAL_CALLS.load(Relaxed).saturating_add(1) }, Relaxed);
}

#[inline(always)]
pub fn is_site_resting() -> bool {
    LOCAL_CALLS.load(Relaxed) >= LOCAL_CALLS_TO_REST
}

fn is_site_due() -> bool {
    static ASKED_AT: AtomicU64 = AtomicU64::new(0);
    let is_late =
        |time| (time >= ASKED_AT.load(Relaxed) + INTERVAL_US).then(|| ASKED_AT.store(time, Relaxed)).is_some();
    !is_site_resting() || is_late(node::now())
}

/// Takes the place of the site's callback in the progress loop, if the build shows its name. Call once it is there.
pub fn pace_site(is_mtl: bool) {
    let (library, name) = if is_mtl {
        ("mca_mtl_ofi", "ompi_mtl_ofi_progress_no_inline")
    } else {
        ("mca_pml_ucx", "mca_pml_ucx_progress")
    };
    let found = mpi().symbol(name).or_else(|| loaded::symbol(&loaded::library(library)?.0, name));
    // SAFETY: both are such functions.
    let stock = found.map(|address| unsafe { std::mem::transmute::<*mut _, extern "C" fn() -> c_int>(address) });
    if let Some(stock) = stock.filter(|stock| (mpi().unregister_progress)(*stock) == 0) {
        SITE_PROGRESS.store(stock as *mut (), Relaxed);
        (mpi().register_progress)(site_progress);
    }
}

pub fn is_pacing() -> bool {
    !SITE_PROGRESS.load(Relaxed).is_null()
}

/// Call before the site's PML ends.
pub fn stop_pacing() {
    if is_pacing() {
        (mpi().unregister_progress)(site_progress);
        // SAFETY: `pace_site` has stored it.
        (mpi().register_progress)(unsafe { stock_progress() });
        SITE_PROGRESS.store(std::ptr::null_mut(), Relaxed);
    }
}

/// # Safety
/// `is_pacing`.
unsafe fn stock_progress() -> extern "C" fn() -> c_int {
    // SAFETY: the caller's promise.
    unsafe { std::mem::transmute(SITE_PROGRESS.load(Relaxed)) }
}

extern "C" fn site_progress() -> c_int {
    // SAFETY: this is registered only meanwhile.
    let events = if is_site_due() { (unsafe { stock_progress() })() } else { 0 };
    if events > 0 {
        note_call(true);
    }
    events
}

/// Changes whenever ob1 has got a message that a probe on the communicator with this index could find.
pub fn arrivals(index: u16) -> u32 {
    ARRIVALS[usize::from(index) % COUNTERS].load(Acquire).wrapping_add(ARRIVALS[COUNTERS].load(Acquire))
}

/// Puts a counter in the place of one of ob1's callbacks, if that gets such messages.
pub fn count_arrivals(tag: u8, callback: &mut ReceiveCallback) {
    const OWN: [ReceiveCallback; MATCHED_TAGS.len()] = [count::<0>, count::<1>, count::<2>, count::<3>];
    if let Some(place) = MATCHED_TAGS.iter().position(|matched| *matched == tag) {
        ON_HEADER[place].replace(callback, OWN[place]);
    }
}

unsafe extern "C" fn count<const PLACE: usize>(module: *mut Module, arrival: &Arrival) {
    // SAFETY: this has replaced the callback for such headers.
    unsafe {
        let index = ob1::communicator_index(MATCHED_TAGS[PLACE], (*arrival.segments).address);
        ON_HEADER[PLACE].stock()(module, arrival);
        ARRIVALS[index.map_or(COUNTERS, |index| usize::from(index) % COUNTERS)].fetch_add(1, Release);
    }
}
