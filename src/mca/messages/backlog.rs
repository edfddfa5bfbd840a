//! Requests-to-send for which `sm` has no room yet, because their receiver is behind, and whatever follows them to that receiver.
//!
//! Given to `sm`, they would use up its few hundred descriptors. ob1 would then keep further sends on a list that it
//! retries in full at every progress call, leaking a little each time: gigabytes for a hundred thousand sends. Nothing
//! may overtake them, since ob1's sequence numbers have only 16 bits.

use crate::ompi::abi::SUCCESS;
use crate::ompi::btl::{DataPath, Descriptor, Endpoint, FLAG_BTL_OWNS, Module, NO_ORDER};
use crate::ompi::ob1::TAG_FRAGMENT;
use crate::ompi::ob1::{RendezvousHeader, TAG_RENDEZVOUS};
use crate::p2p::DescriptorId;
use parking_lot::Mutex;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

/// The way to one receiver.
#[derive(Clone, Copy)]
pub struct Link {
    pub stock: &'static DataPath,
    pub module: *mut Module,
    pub endpoint: Endpoint,
}

pub enum Outgoing {
    /// With the data that it encloses, which is usually none.
    RequestToSend(RendezvousHeader, Vec<u8>),
    /// A header of ob1's, and data.
    Fragment(Vec<u8>),
    /// With its tag.
    Descriptor(*mut Descriptor, u8),
}

impl Outgoing {
    fn id(&self) -> Option<DescriptorId> {
        if let Outgoing::RequestToSend(header, _) = self { Some(DescriptorId(header.send_request)) } else { None }
    }
}

struct Queue(Link, VecDeque<Outgoing>);

// SAFETY: any thread may send on a BTL.
unsafe impl Send for Queue {}

/// By endpoint. None is empty.
static QUEUES: Mutex<BTreeMap<usize, Queue>> = Mutex::new(BTreeMap::new());
static HAS_QUEUES: AtomicBool = AtomicBool::new(false);

/// Whether a message to this endpoint would have to wait.
#[inline(always)]
pub fn holds_up(endpoint: Endpoint) -> bool {
    #[cold]
    fn has_queue(endpoint: Endpoint) -> bool {
        QUEUES.lock().contains_key(&endpoint.0)
    }
    HAS_QUEUES.load(Relaxed) && has_queue(endpoint)
}

impl Link {
    #[inline]
    fn try_send(self, outgoing: &Outgoing) -> bool {
        let Link { stock, module, endpoint } = self;
        // SAFETY: the promise made to `send`. A request-to-send is a whole message.
        let status = unsafe {
            let send = |whole: &[u8], tag| {
                let (send, none) = (stock.send_inline, null_mut());
                send(module, endpoint, null_mut(), whole.as_ptr(), whole.len(), 0, NO_ORDER, FLAG_BTL_OWNS, tag, none)
            };
            match *outgoing {
                Outgoing::Fragment(ref whole) => send(whole, TAG_FRAGMENT),
                Outgoing::Descriptor(descriptor, tag) => (stock.send)(module, endpoint, descriptor, tag),
                Outgoing::RequestToSend(ref header, ref enclosed) => {
                    let header = std::slice::from_raw_parts(std::ptr::from_ref(header).cast(), size_of_val(header));
                    if enclosed.is_empty() {
                        send(header, TAG_RENDEZVOUS)
                    } else {
                        send(&[header, enclosed].concat(), TAG_RENDEZVOUS)
                    }
                }
            }
        };
        status >= SUCCESS
    }

    /// Sends now or later. `hold` is told first of a request-to-send that has to wait.
    ///
    /// # Safety
    /// The module and its endpoint stay open while the message is pending, and a descriptor is theirs.
    #[inline]
    pub unsafe fn send(self, outgoing: Outgoing, hold: impl FnOnce(DescriptorId)) {
        if holds_up(self.endpoint) || !self.try_send(&outgoing) {
            if let Some(id) = outgoing.id() {
                hold(id);
            }
            self.queue(outgoing);
        }
    }

    /// # Safety
    /// As for the BTL's own `send`.
    #[inline(always)]
    pub unsafe fn send_descriptor(self, descriptor: *mut Descriptor, tag: u8) -> c_int {
        if holds_up(self.endpoint) {
            self.queue(Outgoing::Descriptor(descriptor, tag));
            return SUCCESS;
        }
        // SAFETY: the caller's promise.
        unsafe { (self.stock.send)(self.module, self.endpoint, descriptor, tag) }
    }

    #[cold]
    fn queue(self, outgoing: Outgoing) {
        let mut queues = QUEUES.lock();

        queues.entry(self.endpoint.0).or_insert(Queue(self, VecDeque::new())).1.push_back(outgoing);
        HAS_QUEUES.store(true, Relaxed);
    }
}

/// Whether a further device send may start.
///
/// While `sm` is out of descriptors, ob1 may have host sends on its own list. Device sends need none and pass those, which the
/// receiver puts right only while the sequence numbers do not wrap. So past a limit, device sends join that list too.
///
/// # Safety
/// The endpoint is the module's.
#[inline]
pub unsafe fn has_room(module: *mut Module, endpoint: Endpoint) -> bool {
    const SENDS_PER_TRIAL: u32 = 1 << 10;
    const MOST_PASSING: u32 = 1 << 14;
    /// Since `sm` was last seen to have descriptors. A count lost between threads does no harm.
    static SENDS: AtomicU32 = AtomicU32::new(0);
    let sends = (SENDS.load(Relaxed) + 1).min(MOST_PASSING);
    // SAFETY: the caller's promise.
    let has_spares = sends.is_multiple_of(SENDS_PER_TRIAL) && unsafe { has_descriptors(module, endpoint) };
    SENDS.store(if has_spares { 0 } else { sends }, Relaxed);
    has_spares || sends < MOST_PASSING
}

/// `sm` has a pool for each of two sizes that can start a message.
///
/// # Safety
/// The endpoint is the module's.
#[cold]
unsafe fn has_descriptors(module: *mut Module, endpoint: Endpoint) -> bool {
    // SAFETY: the caller's promise, and a descriptor that was never sent may be freed.
    unsafe {
        [size_of::<RendezvousHeader>(), (*module).eager_bytes].into_iter().all(|bytes| {
            let descriptor = ((*module).allocate)(module, endpoint, NO_ORDER, bytes, FLAG_BTL_OWNS);
            !descriptor.is_null() && ((*module).free)(module, descriptor) == SUCCESS
        })
    }
}

pub fn is_empty() -> bool {
    !HAS_QUEUES.load(Relaxed)
}

/// Returns whether any has left, and tells `release` of each request-to-send. `sm` calls nothing back while it sends.
#[cold]
pub fn send_queued(release: impl Fn(DescriptorId)) -> bool {
    let Some(mut queues) = QUEUES.try_lock() else { return false };
    let mut has_moved = false;
    queues.retain(|_, Queue(link, waiting)| {
        while let Some(sent) = waiting.pop_front_if(|outgoing| link.try_send(outgoing)) {
            sent.id().into_iter().for_each(&release);
            has_moved = true;
        }
        !waiting.is_empty()
    });
    HAS_QUEUES.store(!queues.is_empty(), Relaxed);
    has_moved
}

/// The endpoints are about to close.
pub fn discard() {
    QUEUES.lock().clear();
}
