//! Sends and receives on an ordered communicator, on their way into ob1.
//!
//! A device buffer gets an address that names the stream. Any other waits for the stream here.

use super::stand_in::{self, OrderTag, StandIn};
use super::{guard, keys};
use crate::datatype::Elements;
use crate::device::KnownHost;
use crate::device::{Error, Result};
use crate::ompi::abi::{MPI_ERR_OTHER, SUCCESS};
use crate::ompi::coll::{comm, request};
use crate::ompi::datatype::Type;
use crate::ompi::interposed::PERSISTENT_START;
use crate::ompi::ob1::Request;
use crate::ompi::pieces;
use crate::ompi::pieces::{SEND_BUFFERED, SEND_STANDARD};
use crate::ompi::pml::ANY_TAG;
use crate::ordered::{self, OrderedStream};
use parking_lot::Mutex;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

/// The arguments of a call into the PML, beyond its buffer.
#[derive(Clone, Copy)]
pub struct Operation {
    pub comm: usize,
    pub tag: c_int,
    /// A send's target and mode.
    pub send: Option<(c_int, c_int)>,
    pub form: Form,
}

/// With the place for the request.
#[derive(Clone, Copy)]
pub enum Form {
    Blocking,
    Nonblocking(*mut usize),
    Persistent(*mut usize),
}

/// A receive that was posted during a capture, and that a message from host memory would fail.
struct Captured {
    addresses: Range<usize>,
    /// Zero while the call that posts it runs.
    request: usize,
    has_failed: bool,
}

/// The last for an address is the one that is under way, since receives do not overlap.
static CAPTURED: Mutex<Vec<Captured>> = Mutex::new(Vec::new());

/// A kernel would wait for ever for a peer that has died.
fn can_order(elements: &Elements) -> bool {
    static TOLERATES_FAULTS: LazyLock<bool> = LazyLock::new(comm::tolerates_faults);
    !*TOLERATES_FAULTS && elements.bytes() > 0 && !elements.is_on_host(&mut KnownHost::default())
}

/// Whether a buffered send, if it starts next, is ordered and needs no attached buffer.
///
/// # Safety
/// The communicator is live, and can send to the target.
pub unsafe fn can_buffer(stream: &OrderedStream, elements: &Elements, comm: usize, target: c_int) -> bool {
    // SAFETY: the caller's promise.
    can_order(elements) && unsafe { comm::is_on_node(comm, target) } && stream.can_buffer(elements.bytes())
}

impl Operation {
    /// The messages of stock collectives are not ordered: their calls have waited for the stream.
    pub fn stream(&self) -> Option<Arc<OrderedStream>> {
        keys::of(self.comm)?.stream.filter(|_| self.tag >= ANY_TAG || pieces::is_ordered_tag(self.tag))
    }

    /// `stock` takes the buffer, the datatype and the mode.
    ///
    /// # Safety
    /// The call is valid, with these elements.
    pub unsafe fn pass(
        self,
        stream: &OrderedStream,
        elements: Elements,
        stock: impl FnOnce(usize, Type, c_int) -> c_int,
    ) -> c_int {
        let (Elements { address, count, datatype }, (target, mode)) = (elements, self.send.unwrap_or_default());
        let wants_buffer = self.send.is_some() && mode == SEND_BUFFERED;
        // SAFETY: the caller's promise. A call that has succeeded has written its request.
        unsafe {
            let is_persistent = matches!(self.form, Form::Persistent(_));
            let can_order = match wants_buffer && !is_persistent {
                true => can_buffer(stream, &elements, self.comm, target),
                false => can_order(&elements),
            };
            let stand_in = (!datatype.is_plain()).then(|| StandIn::new(address, count, datatype)).flatten();
            let (address, datatype) = stand_in.as_ref().map_or((address, datatype), StandIn::buffer);
            let tagged = can_order.then(|| OrderTag::new(stream, wants_buffer)).and_then(|tag| match &stand_in {
                Some(stand_in) => {
                    stand_in.order(tag);
                    Some(address)
                }
                None => tag.on(address).filter(|_| datatype.is_plain()),
            });
            let mode = if tagged.is_some() && wants_buffer { SEND_STANDARD } else { mode };
            let call = || stock(tagged.unwrap_or(address), datatype, mode);
            let place = match self.form {
                Form::Blocking => std::ptr::null_mut(),
                Form::Nonblocking(place) => place,
                Form::Persistent(place) => {
                    let status = call();
                    (status == SUCCESS).then(|| wrap_start(*place as _, self.send.is_some()));
                    return status;
                }
            };
            let target = self.send.map(|(target, _)| (self.comm, target));
            start(stream, tagged.map(|start| start..start + elements.bytes()), target, place, call)
        }
    }
}

/// Starts a send to a `target` or a receive, which is ordered on the GPU if it has `tagged` addresses.
///
/// # Safety
/// The target is valid, and `call` leaves a request in `place` unless that is null.
unsafe fn start(
    stream: &OrderedStream,
    tagged: Option<Range<usize>>,
    target: Option<(usize, c_int)>,
    place: *mut usize,
    call: impl FnOnce() -> c_int,
) -> c_int {
    let prepare = || -> Result<Option<Range<usize>>> {
        match (tagged, target) {
            (None, _) => stream.wait().map(|()| None),
            // SAFETY: the caller's promise.
            (_, Some((comm, rank))) if stream.is_capturing()? && !unsafe { comm::is_on_node(comm, rank) } => {
                Err(Error::Busy)
            }
            (_, Some(_)) => Ok(None),
            (addresses, None) => {
                stream.is_capturing().inspect(|_| ordered::note_receive()).map(|it| addresses.filter(|_| it))
            }
        }
    };
    let addresses = match prepare().inspect_err(ordered::report) {
        Ok(Some(addresses)) => addresses,
        Ok(None) => return call(),
        Err(_) => return MPI_ERR_OTHER,
    };
    let overlaps = |other: &Captured| other.addresses.start < addresses.end && addresses.start < other.addresses.end;
    let mut all = CAPTURED.lock();
    all.retain(|other| !overlaps(other));
    all.push(Captured { addresses: addresses.clone(), request: 0, has_failed: false });
    drop(all);
    let status = call();
    let mut all = CAPTURED.lock();
    let Some(own) = all.iter_mut().rfind(|other| overlaps(other)).filter(|_| status == SUCCESS) else { return status };
    // SAFETY: the caller's promise.
    own.request = unsafe { place.as_ref() }.copied().unwrap_or(0);
    // SAFETY: the request has not been returned yet.
    if own.has_failed && !unsafe { own.fail() } { MPI_ERR_OTHER } else { status }
}

impl Captured {
    /// Returns whether there is a request to tell.
    ///
    /// # Safety
    /// The request is live, if there is one.
    unsafe fn fail(&mut self) -> bool {
        self.has_failed = true;
        // SAFETY: the caller's promise.
        unsafe { (self.request as *mut Request).as_mut() }.map(|request| request.error = MPI_ERR_OTHER).is_some()
    }
}

/// Whether a copy of ob1's to this address must be left out, since its stream is being captured. The receive and the
/// capture then fail. ob1 would abort if the copy did.
#[inline]
pub fn refuse_write(address: usize) -> bool {
    let Some(ordering) = stand_in::ordering_at(address).filter(|it| it.stream.is_capturing().unwrap_or(false)) else {
        return false;
    };
    ordered::report(&Error::Busy);
    ordering.stream.invalidate_capture();
    // SAFETY: ob1 is receiving to the address.
    CAPTURED
        .lock()
        .iter_mut()
        .rfind(|receive| receive.addresses.contains(&address))
        .map(|receive| unsafe { receive.fail() });
    true
}

/// # Safety
/// It is a live persistent request of ob1's.
unsafe fn wrap_start(request: *mut request::Request, is_send: bool) {
    // SAFETY: the caller's promise.
    if let Some(entry) = unsafe { &mut (*request).start } {
        let own = [start_persistent::<false>, start_persistent::<true>][usize::from(is_send)];
        PERSISTENT_START.replace(entry, own);
    }
}

unsafe extern "C" fn start_persistent<const IS_SEND: bool>(
    count: usize,
    requests: *mut *mut request::Request,
) -> c_int {
    // SAFETY: they are ob1's requests. It may put a new one in the place of a send that is still under way.
    let start_one = |index| unsafe {
        let place = requests.add(index);
        let request = &*(*place).cast::<Request>();
        let (address, call) = (request.address(), || PERSISTENT_START.stock()(1, place));
        let ordering = stand_in::ordering_at(address);
        let is_buffered = ordering.as_ref().is_some_and(|it| it.is_buffered);
        let tagged = ordering.as_ref().map(|_| address..address + request.bytes());
        let stream = ordering.map(|it| it.stream).or_else(|| keys::of(request.communicator)?.stream);
        let Some(stream) = stream else { return call() };
        if is_buffered {
            // With no slot, ob1's copy to the attached buffer waits for the stream.
            let has_slot =
                comm::is_on_node(request.communicator, request.target()) && stream.can_buffer(request.bytes());
            pieces::set_mode((*place).cast(), if has_slot { SEND_STANDARD } else { SEND_BUFFERED });
        }
        let status =
            start(&stream, tagged, IS_SEND.then(|| (request.communicator, request.target())), place.cast(), call);
        wrap_start(*place, IS_SEND);
        status
    };
    guard(MPI_ERR_OTHER, || (0..count).map(start_one).find(|status| *status != SUCCESS).unwrap_or(SUCCESS))
}
