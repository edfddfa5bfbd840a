//! Offers for which `sm` has no room yet, because their receiver is behind, and whatever follows them to that receiver.
//!
//! Given to `sm`, they would use up its few hundred descriptors. ob1 would then keep further sends on a list that it
//! retries in full at every progress call, leaking a little each time: gigabytes for a hundred thousand sends. Nothing
//! may overtake them, since ob1's sequence numbers have only 16 bits.

use crate::ompi::abi::SUCCESS;
use crate::ompi::btl::{DataPath, Descriptor, Endpoint, FLAG_BTL_OWNS, Module, NO_ORDER};
use crate::ompi::ob1::{RendezvousHeader, TAG_RENDEZVOUS};
use parking_lot::Mutex;
use std::collections::{BTreeMap, VecDeque};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The way to one receiver.
#[derive(Clone, Copy)]
pub struct Link {
    pub stock: &'static DataPath,
    pub module: *mut Module,
    pub endpoint: Endpoint,
}

pub enum Outgoing {
    Offer(RendezvousHeader),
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
    #[inline]
    fn try_send(self, outgoing: &Outgoing) -> bool {
        let Link { stock, module, endpoint } = self;
        // SAFETY: the promise made to `send`. An offer is a whole message.
        let status = unsafe {
            match *outgoing {
                Outgoing::Descriptor(descriptor, tag) => (stock.send)(module, endpoint, descriptor, tag),
                Outgoing::Offer(ref header) => {
                    let (header, bytes) = (std::ptr::from_ref(header).cast(), size_of_val(header));
                    let (flags, tag) = (FLAG_BTL_OWNS, TAG_RENDEZVOUS);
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
        queues.entry(self.endpoint.0).or_insert(Queue(self, VecDeque::new())).1.push_back(outgoing);
        HAS_QUEUES.store(true, Relaxed);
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
        while waiting.pop_front_if(|outgoing| link.try_send(outgoing)).is_some() {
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
