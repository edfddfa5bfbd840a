//! Receives and probes on a communicator with both kinds of peer, where MPI_ANY_SOURCE concerns both PMLs.
//!
//! Such a receive is posted to the site's PML, and waits in the communicator's queue as well. If ob1 gets a message for it
//! first, it is cancelled there, and posted to ob1 once that has succeeded.

use super::call::{Action, Call};
use super::peers::{self, Peers};
use super::proxy::{self, Proxy};
use super::queue::Envelope;
use super::{forward, pmls, polling, remote};
use crate::mca::guard_or_abort;
use crate::node;
use crate::ompi::abi::SUCCESS;
use crate::ompi::coll::request::{Request, Status};
use crate::ompi::coll::{Outcome, checked, mpi};
use crate::ompi::pml::{ANY_SOURCE, ANY_TAG, Table};
use crate::ompi::progress;
use crate::worklist::Worklist;
use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// ob1's messages go first, except at every so many calls, so that neither kind of peer is starved.
const CALLS_PER_SITE_TURN: u32 = 4;
const CALLS_PER_RESTING_SITE_TURN: u32 = 64;

/// The communicators whose queues have receives.
static POLLED: Worklist<(Arc<Peers>, usize)> = Worklist::new();

fn is_site_s_turn() -> bool {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    // A count lost between threads does no harm.
    let calls = CALLS.load(Relaxed).wrapping_add(1);
    CALLS.store(calls, Relaxed);
    calls.is_multiple_of(if polling::is_site_resting() { CALLS_PER_RESTING_SITE_TURN } else { CALLS_PER_SITE_TURN })
}

/// Takes a message that ob1 already has. While the traffic is within the node, a blocking receive waits a moment for one,
/// which costs less than to be posted and cancelled.
///
/// # Safety
/// As for `receive`, and the place can be written.
unsafe fn take_local(peers: &Peers, call: &Call, is_blocking: bool, message: *mut usize) -> Outcome<bool> {
    let (envelope, mut deadline) = (Envelope { source: call.peer, tag: call.tag }, None);
    loop {
        let arrivals = polling::arrivals(peers.index);
        if peers.empty_at.load(Relaxed) != arrivals {
            // SAFETY: the caller's promise.
            match peers.queue.pass(envelope, || unsafe { ask(&pmls::get().ob1, call.comm, envelope, message) }) {
                Some(Ok(None)) => peers.empty_at.store(arrivals, Relaxed),
                Some(found) => return found.map(|_| true),
                None => return Ok(false),
            }
        }
        let is_late = |deadline: &mut Option<u64>| {
            let now = node::now();
            now >= *deadline.get_or_insert(now + polling::INTERVAL_US)
        };
        if !is_blocking || !polling::is_site_resting() || is_late(&mut deadline) {
            return Ok(false);
        }
        (mpi().progress)();
    }
}

/// # Safety
/// The call is a valid receive on the communicator of these peers, from any source or from one of ob1's.
pub unsafe fn receive(peers: &Peers, call: &Call, is_blocking: bool) -> Outcome<*mut Request> {
    let (ob1, envelope) = (&pmls::get().ob1, Envelope { source: call.peer, tag: call.tag });
    let enqueue = |proxy| {
        if peers.queue.push(envelope, proxy) {
            progress::start();
            POLLED.push((peers.share(), call.comm));
        }
        proxy.0
    };
    // SAFETY: the caller's promise.
    unsafe {
        if call.peer != ANY_SOURCE {
            polling::note_call(false);
            return peers
                .queue
                .pass(envelope, || call.start(ob1))
                .unwrap_or_else(|| Proxy::new(call, cancel, None).map(enqueue));
        }
        let mut message = 0;
        if !is_site_s_turn() && take_local(peers, call, is_blocking, &mut message)? {
            polling::note_call(false);
            return Call { action: Action::ReceiveProbed(&raw mut message as usize), ..*call }.start(ob1);
        }
        let proxy = Proxy::new(call, proxy::cancel_soon, None)?;
        let inner = remote::start(call).inspect_err(|_| proxy.discard())?;
        enqueue(proxy);
        forward::forward(proxy, Ok(inner), None, Some(leave_site));
        Ok(proxy.0)
    }
}

/// The site's PML has ended a receive from any source.
///
/// # Safety
/// The proxy is under way, and in its communicator's queue.
unsafe fn leave_site(proxy: Proxy, status: &Status) -> Option<Outcome<*mut Request>> {
    polling::note_call(status.is_cancelled == 0);
    // SAFETY: the proxy holds its communicator.
    unsafe {
        let peers = peers::of(pmls::get(), proxy.call().comm)?;
        let posted = (status.is_cancelled != 0).then(|| post_if_chosen(peers, proxy)).flatten();
        peers.queue.remove(proxy);
        posted
    }
}

/// # Safety
/// As for `leave_site`.
unsafe fn post_if_chosen(peers: &Peers, proxy: Proxy) -> Option<Outcome<*mut Request>> {
    let Envelope { source, tag } = peers.queue.chosen_for(proxy)?;
    // SAFETY: the proxy holds the call's handles.
    Some(unsafe { Call { peer: source, tag, ..proxy.call() }.start(&pmls::get().ob1) })
}

/// For a receive that names its source.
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

/// Probes one PML. With a place for its handle, it takes the message.
///
/// # Safety
/// The communicator is live, and the place is null or can be written.
pub unsafe fn ask(
    pml: &Table,
    comm: usize,
    Envelope { source, tag }: Envelope,
    message: *mut usize,
) -> Outcome<Option<Status>> {
    let (mut is_found, mut status) = (0, Status::default());
    // SAFETY: the caller's promise.
    checked(unsafe {
        match message.is_null() {
            true => (pml.iprobe)(source, tag, comm, &mut is_found, &mut status),
            false => (pml.improbe)(source, tag, comm, &mut is_found, message, &mut status),
        }
    })?;
    Ok((is_found != 0).then_some(status))
}

fn envelope_of(status: Status) -> Envelope {
    Envelope { source: status.source, tag: status.tag }
}

/// As `ask`, for a message that no earlier receive takes, from any source or from one of ob1's.
///
/// # Safety
/// As for `ask`, and these are the communicator's peers.
pub unsafe fn probe(peers: &Peers, comm: usize, wanted: Envelope, message: *mut usize) -> Outcome<Option<Status>> {
    let pmls = pmls::get();
    // SAFETY: the caller's promise.
    let ask = |pml, envelope, message| unsafe { ask(pml, comm, envelope, message) };
    let take = |envelope| peers.queue.pass(envelope, || ask(&pmls.ob1, envelope, message));
    let peek = || {
        let error = Cell::new(Ok(()));
        let look = || ask(&pmls.ob1, wanted, null_mut()).map_err(|code| error.set(Err(code))).ok()?;
        let found = peers.queue.peek(|| look().map(|status| (envelope_of(status), status)));
        error.get().map(|()| found)
    };
    let local = || match (!message.is_null()).then(|| take(wanted)) {
        None => Ok(peek()?.map(|(_, status)| status)),
        Some(Some(taken)) => taken,
        Some(None) => Ok(peek()?.and_then(|(envelope, _)| take(envelope)).transpose()?.flatten()),
    };
    let remote = || if wanted.source == ANY_SOURCE { ask(&pmls.site, wanted, message) } else { Ok(None) };
    let or = |found: Option<Status>, other: &dyn Fn() -> Outcome<Option<Status>>| {
        found.map_or_else(other, |it| Ok(Some(it)))
    };
    let found = if is_site_s_turn() { or(remote()?, &local) } else { or(local()?, &remote) }?;
    if found.is_none() && !peers.queue.is_empty() {
        (mpi().progress)();
    }
    Ok(found)
}

fn step(item: &mut Option<(Arc<Peers>, usize)>) -> bool {
    let Some((peers, comm)) = item else { return false };
    // SAFETY: a receive in the queue holds the communicator.
    let probe = |wanted| match unsafe { ask(&pmls::get().ob1, *comm, wanted, null_mut()) } {
        Ok(found) => found.map(envelope_of),
        Err(code) => panic!("a probe for a receive from any source failed with code {code}"),
    };
    // One from any source goes on in `leave_site`.
    let claim =
        |proxy: Proxy, own: Envelope| (own.source != ANY_SOURCE).then_some(proxy).ok_or_else(|| proxy.cancel_inner());
    let mut has_moved = false;
    while let Some(claimed) = peers.queue.choose(polling::arrivals(peers.index), probe, claim) {
        has_moved = true;
        let Ok(proxy) = claimed else { continue };
        // SAFETY: it is under way, and has been chosen.
        unsafe {
            let inner = post_if_chosen(peers, proxy);
            peers.queue.remove(proxy);
            inner.into_iter().for_each(|inner| forward::forward(proxy, inner, None, None));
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
