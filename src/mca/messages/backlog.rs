//! Offers for which `sm` has no room yet, because their receiver is behind, and whatever follows them to that receiver.
//!
//! Given to `sm`, they would use up its few hundred descriptors. ob1 would then keep further sends on a list that it
//! retries in full at every progress call, leaking a little each time: gigabytes for a hundred thousand sends. Nothing
//! may overtake them, since ob1's sequence numbers have only 16 bits.

use crate::ompi::abi::SUCCESS;
use crate::ompi::btl::{DataPath, Descriptor, Endpoint, FLAG_BTL_OWNS, Module, NO_ORDER};
use crate::ompi::ob1::{RendezvousHeader, TAG_RENDEZVOUS};
use crate::transport::Token;
use parking_lot::Mutex;
use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

/// The way to one receiver.
#[derive(Clone, Copy)]
pub struct Link {
    pub stock: &'static DataPath,
    pub module: *mut Module,
    pub endpoint: Endpoint,
    /// Is told when an offer starts and stops waiting here.
    pub hold: fn(Token, bool),
}

pub enum Outgoing {
    /// With the data that it encloses, which is usually none.
    Offer(RendezvousHeader, Vec<u8>),
    /// With its tag.
    Descriptor(*mut Descriptor, u8),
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
    fn report(self, outgoing: &Outgoing, is_held: bool) {
        if let Outgoing::Offer(header, _) = outgoing {
            (self.hold)(Token(header.send_request), is_held);
        }
    }

    #[inline]
    fn try_send(self, outgoing: &Outgoing) -> bool {
        let Link { stock, module, endpoint, .. } = self;
        // SAFETY: the promise made to `send`. An offer is a whole message.
        let status = unsafe {
            match *outgoing {
                Outgoing::Descriptor(descriptor, tag) => (stock.send)(module, endpoint, descriptor, tag),
                Outgoing::Offer(ref header, ref enclosed) => {
                    let header = std::slice::from_raw_parts(std::ptr::from_ref(header).cast(), size_of_val(header));
                    let whole =
                        if enclosed.is_empty() { Cow::from(header) } else { [header, enclosed].concat().into() };
                    let (header, bytes, flags, tag) = (whole.as_ptr(), whole.len(), FLAG_BTL_OWNS, TAG_RENDEZVOUS);
                    (stock.send_inline)(
                        module,
                        endpoint,
                        null_mut(),
                        header,
                        bytes,
                        0,
                        NO_ORDER,
                        flags,
                        tag,
                        null_mut(),
                    )
                }
            }
        };
        status >= SUCCESS
    }

    /// Sends now or later.
    ///
    /// # Safety
    /// The module and its endpoint stay open while the message is pending, and a descriptor is theirs.
    #[inline]
    pub unsafe fn send(self, outgoing: Outgoing) {
        if holds_up(self.endpoint) || !self.try_send(&outgoing) {
            self.queue(outgoing);
        }
    }

    #[cold]
    fn queue(self, outgoing: Outgoing) {
        let mut queues = QUEUES.lock();
        self.report(&outgoing, true);
        queues.entry(self.endpoint.0).or_insert(Queue(self, VecDeque::new())).1.push_back(outgoing);
        HAS_QUEUES.store(true, Relaxed);
    }
}

/// Whether a further device send may start.
///
/// While `sm` is out of descriptors, ob1 may have host sends on its own list. Offers need none and pass those, which the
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

/// Returns whether any has left. `sm` calls nothing back while it sends.
#[cold]
pub fn send_queued() -> bool {
    let Some(mut queues) = QUEUES.try_lock() else { return false };
    let mut has_moved = false;
    queues.retain(|_, Queue(link, waiting)| {
        while let Some(sent) = waiting.pop_front_if(|outgoing| link.try_send(outgoing)) {
            link.report(&sent, false);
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
