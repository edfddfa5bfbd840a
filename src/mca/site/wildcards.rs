//! Receives and probes on a communicator with both kinds of peer, where MPI_ANY_SOURCE concerns both PMLs.

use super::call::Call;
use super::peers::{self, Peers};
use super::proxy::{self, Proxy};
use super::queue::Envelope;
use super::{forward, pmls, remote};
use crate::mca::guard_or_abort;
use crate::ompi::abi::SUCCESS;
use crate::ompi::coll::request::{Request, Status};
use crate::ompi::coll::{Outcome, checked, mpi};
use crate::ompi::pml::{ANY_SOURCE, ANY_TAG, Table};
use crate::ompi::progress;
use crate::worklist::Worklist;
use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A probe costs about as much as the rest of a progress call, so a receive that waits long, such as a window's, is
/// probed for less often: one more poll is left out for each so many idle ones, up to a limit.
const IDLE_POLLS_PER_STEP: u32 = 256;
const LONGEST_PERIOD: u32 = 32;

/// The communicators whose queues have receives.
static POLLED: Worklist<(Arc<Peers>, usize)> = Worklist::new();

/// Gives a call to its peer's PML.
///
/// # Safety
/// The call is valid on the communicator of these peers.
#[inline(always)]
pub unsafe fn start_at_once(peers: &Peers, call: &Call) -> Outcome<*mut Request> {
    // An MTL that is out of room waits for the peer, and makes no other progress. So both must keep posting their receives.
    if !peers.queue.is_empty() && call.is_send() && pmls::get().mtl.is_some() {
        progress();
    }
    // SAFETY: the caller's promise.
    unsafe { if peers.is_remote(call.peer) { remote::start(call) } else { call.start(&pmls::get().ob1) } }
}

/// # Safety
/// As for `start_at_once`, with a receive.
pub unsafe fn receive(peers: &Peers, call: &Call) -> Outcome<*mut Request> {
    let envelope = Envelope { source: call.peer, tag: call.tag };
    // SAFETY: the caller's promise.
    unsafe {
        if call.peer != ANY_SOURCE
            && let Some(started) = peers.queue.pass(envelope, || start_at_once(peers, call))
        {
            return started;
        }
        let proxy = Proxy::new(call, cancel, None)?;
        peers.idle_polls.store(0, Relaxed);
        if peers.queue.push(envelope, proxy) {
            progress::start();
            POLLED.push((peers.share(), call.comm));
        }
        Ok(proxy.0)
    }
}

extern "C" fn cancel(request: *mut Request, flag: c_int) -> c_int {
    // SAFETY: the proxy holds its communicator, and one that leaves the queue is under way.
    guard_or_abort(|| unsafe {
        let proxy = Proxy(request);
        if !peers::of(pmls::get(), proxy.call().comm).is_some_and(|peers| peers.queue.cancel(proxy)) {
            return proxy::cancel_soon(request, flag);
        }
        proxy.complete(Status { source: ANY_SOURCE, tag: ANY_TAG, is_cancelled: 1, ..Status::default() });
        SUCCESS
    })
}

/// Asks the PMLs that could have a message from a source, until one has. They take turns to be first, so that neither
/// kind of peer is starved.
fn ask(
    peers: &Peers,
    source: c_int,
    mut probe: impl FnMut(&Table, &mut c_int, &mut Status) -> c_int,
) -> Outcome<Option<Status>> {
    static WAS_REMOTE: AtomicBool = AtomicBool::new(false);
    let first = if source == ANY_SOURCE { !WAS_REMOTE.load(Relaxed) } else { peers.is_remote(source) };
    for is_remote in [first].into_iter().chain((source == ANY_SOURCE).then_some(!first)) {
        let (pmls, mut is_found, mut status) = (pmls::get(), 0, Status::default());
        checked(probe(if is_remote { &pmls.site } else { &pmls.ob1 }, &mut is_found, &mut status))?;
        if is_found != 0 {
            WAS_REMOTE.store(is_remote, Relaxed);
            return Ok(Some(status));
        }
    }
    Ok(None)
}

/// # Safety
/// The communicator is live, and these are its peers.
unsafe fn look(peers: &Peers, comm: usize, Envelope { source, tag }: Envelope) -> Outcome<Option<(Envelope, Status)>> {
    // SAFETY: the caller's promise.
    let found =
        ask(peers, source, |pml, is_found, status| unsafe { (pml.iprobe)(source, tag, comm, is_found, status) })?;
    // UCX reports only the low bits of a negative tag.
    Ok(found
        .map(|status| (Envelope { source: status.source, tag: if tag == ANY_TAG { status.tag } else { tag } }, status)))
}

/// Finds a message that no earlier receive takes. With a place for its handle, it takes the message.
///
/// # Safety
/// As for `look`, and the place is null or can be written.
pub unsafe fn probe(peers: &Peers, comm: usize, wanted: Envelope, message: *mut usize) -> Outcome<Option<Status>> {
    // SAFETY: the caller's promise.
    unsafe {
        let take = |envelope @ Envelope { source, tag }: Envelope| {
            let improbe = |pml: &Table, is_found: &mut _, status: &mut _| {
                (pml.improbe)(source, tag, comm, is_found, message, status)
            };
            peers.queue.pass(envelope, || ask(peers, source, improbe))
        };
        let peek = || {
            let error = Cell::new(Ok(()));
            let found = peers.queue.peek(|| look(peers, comm, wanted).map_err(|code| error.set(Err(code))).ok()?);
            error.get().map(|()| found)
        };
        let found = match (!message.is_null()).then(|| take(wanted)) {
            None => peek()?.map(|(_, status)| status),
            Some(Some(taken)) => taken?,
            Some(None) => peek()?.and_then(|(envelope, _)| take(envelope)).transpose()?.flatten(),
        };
        if found.is_none() && !peers.queue.is_empty() {
            peers.idle_polls.store(0, Relaxed);
            (mpi().progress)();
        }
        Ok(found)
    }
}

fn step(item: &mut Option<(Arc<Peers>, usize)>) -> bool {
    let Some((peers, comm)) = item else { return false };
    let idle = peers.idle_polls.load(Relaxed);
    peers.idle_polls.store(idle.wrapping_add(1), Relaxed);
    if !idle.is_multiple_of((idle / IDLE_POLLS_PER_STEP).clamp(1, LONGEST_PERIOD)) {
        return false;
    }
    let mut has_moved = false;
    // SAFETY: a receive in the queue holds the communicator and its datatype.
    unsafe {
        let probe = |wanted| match look(peers, *comm, wanted) {
            Ok(found) => found.map(|(envelope, _)| envelope),
            Err(code) => panic!("a probe for a receive from any source failed with code {code}"),
        };
        let post =
            |proxy: Proxy, Envelope { source, tag }| start_at_once(peers, &Call { peer: source, tag, ..proxy.call() });
        while let Some((proxy, inner)) = peers.queue.advance(probe, post) {
            forward::forward(proxy, inner, None);
            peers.idle_polls.store(0, Relaxed);
            has_moved = true;
        }
    }
    item.take_if(|(peers, _)| peers.queue.stop_polling());
    has_moved
}

#[inline]
pub fn progress() -> bool {
    POLLED.poll(step)
}

pub fn shut_down() {
    POLLED.take_all();
}
