//! Which PML serves each peer.

use super::pmls::{self, Pmls};
use super::proxy::Proxy;
use super::queue::Queue;
use crate::ompi::coll::mpi;
use crate::ompi::pml::{ANY_SOURCE, FLAG_EXTENDED_IDS};
use crate::ompi::process::Process;
use crate::warn;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::*};

/// Under this key each process says whether it runs the site's PML beside ob1.
pub const HAS_SITE_PML: &CStr = c"ferry.site_pml";

/// Those of a communicator, if the site's PML serves any.
pub struct Peers {
    is_remote: Vec<bool>,
    /// Each PML serves some.
    pub is_mixed: bool,
    pub queue: Queue<Proxy>,
    pub index: u16,
    /// ob1's count of arrivals when a new receive from any source last found nothing there.
    pub empty_at: AtomicU32,
}

/// By a communicator's index, which ob1 limits. Each is a reference of an `Arc`.
static COMMUNICATORS: [AtomicPtr<Peers>; 1 << 16] = [const { AtomicPtr::new(std::ptr::null_mut()) }; _];
static JOBS: Mutex<BTreeMap<u32, bool>> = Mutex::new(BTreeMap::new());

pub fn warn_of_slow_network(name: &str) {
    warn!(
        "messages between two jobs go through ob1's network, which may be TCP, since one has not started {name}. \
         Set accelerator_ferry_start_site_pml to 1 for a job on one node that spawns or connects."
    );
}

/// Whether the site's PML serves a process. Both ends must get the same answer. btl/sm does not join jobs, and a job that
/// says nothing has left everything to the site's PML.
pub fn is_remote(process: &Process) -> bool {
    // SAFETY: there are processes, so MPI has started.
    if process.job == unsafe { mpi().own_job() } {
        return !process.is_on_node();
    }
    let ask = || mpi().published(process, HAS_SITE_PML).unwrap_or(true);
    let has_site_pml = *JOBS.lock().entry(process.job).or_insert_with(ask);
    if !has_site_pml && !process.is_on_node() {
        warn_of_slow_network(&pmls::get().name);
    }
    has_site_pml
}

/// # Safety
/// The communicator is live.
#[inline(always)]
unsafe fn index_of(pmls: &Pmls, comm: usize) -> u16 {
    // SAFETY: the caller's promise.
    unsafe { *((comm + pmls.index_offset) as *const u32) as u16 }
}

/// # Safety
/// As for `index_of`.
#[inline(always)]
unsafe fn slot(pmls: &Pmls, comm: usize) -> &'static AtomicPtr<Peers> {
    // SAFETY: the caller's promise.
    &COMMUNICATORS[usize::from(unsafe { index_of(pmls, comm) })]
}

/// # Safety
/// The communicator is being set up, and ob1 has accepted its index.
pub unsafe fn add(pmls: &Pmls, comm: usize) {
    // SAFETY: the caller's promise.
    let (is_remote, has_global_index, index) = unsafe {
        (
            mpi().map_peers(comm, |process| process.is_none_or(is_remote)),
            mpi().has_global_index(comm),
            index_of(pmls, comm),
        )
    };
    if !is_remote.contains(&true) {
        return;
    }
    if !has_global_index && pmls.site.flags & FLAG_EXTENDED_IDS == 0 {
        let name = &pmls.name;
        return warn!(
            "this {name} cannot serve a communicator made from a group, so ob1's network does, which may be TCP. \
             Communicate on a duplicate of it."
        );
    }
    let peers =
        Peers { is_mixed: is_remote.contains(&false), is_remote, queue: Queue::new(), index, empty_at: 0.into() };
    // SAFETY: the caller's promise.
    unsafe { slot(pmls, comm) }.store(Arc::into_raw(Arc::new(peers)).cast_mut(), Release);
}

/// # Safety
/// The communicator is being destroyed.
pub unsafe fn remove(pmls: &Pmls, comm: usize) {
    // SAFETY: the caller's promise.
    let peers = unsafe { slot(pmls, comm) }.swap(std::ptr::null_mut(), AcqRel);
    // SAFETY: the slot held a reference. Receives are left only at the end of MPI, since they hold the communicator.
    (!peers.is_null()).then(|| unsafe { Arc::from_raw(peers) }.queue.clear());
}

/// `None` if ob1 serves all.
///
/// # Safety
/// The communicator outlives the reference.
#[inline(always)]
pub unsafe fn of<'a>(pmls: &Pmls, comm: usize) -> Option<&'a Peers> {
    // SAFETY: the caller's promise.
    unsafe { slot(pmls, comm).load(Acquire).as_ref() }
}

pub fn forget_all() {
    JOBS.lock().clear();
    // Only those of communicators that were never freed. Reading touches no page of the others.
    let used = COMMUNICATORS.iter().filter(|slot| !slot.load(Relaxed).is_null());
    used.for_each(|slot| slot.store(std::ptr::null_mut(), Relaxed));
}

impl Peers {
    /// For any source, whether all are.
    #[inline(always)]
    pub fn is_remote(&self, rank: c_int) -> bool {
        self.is_remote.get(rank as usize).copied().unwrap_or(rank == ANY_SOURCE && !self.is_mixed)
    }

    pub fn share(&self) -> Arc<Peers> {
        // SAFETY: `add` makes all of them, each in an `Arc`.
        unsafe {
            Arc::increment_strong_count(self);
            Arc::from_raw(self)
        }
    }
}
