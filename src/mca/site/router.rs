//! The table that Open MPI calls while both PMLs run.

use super::call::{self, Action, Call};
use super::peers::{self, Peers};
use super::pmls::{self, Pmls};
use super::proxy::{self, Proxy};
use super::queue::Envelope;
use super::{forward, polling, remote, wildcards};
use crate::datatype::Elements;
use crate::mca::guard_or_abort;
use crate::ompi::abi::SUCCESS;
use crate::ompi::coll::request::{Request, Status};
use crate::ompi::coll::{Outcome, checked, mpi};
use crate::ompi::datatype::Type;
use crate::ompi::pml::{self, ANY_SOURCE, Table};
use crate::ompi::process::Process;
use std::ffi::c_int;
use std::ptr::null_mut;

pub fn table(Pmls { ob1, site, .. }: &Pmls) -> Table {
    Table {
        add_procs,
        del_procs,
        enable,
        add_comm,
        del_comm,
        irecv_init,
        irecv,
        recv,
        isend_init,
        isend,
        send,
        iprobe,
        probe,
        start,
        improbe,
        mprobe,
        imrecv,
        mrecv,
        max_context_id: ob1.max_context_id.min(site.max_context_id),
        max_tag: ob1.max_tag.min(site.max_tag),
        // ob1 serves the communicators of sessions if the other cannot.
        flags: ob1.flags | site.flags,
        ..*ob1
    }
}

/// Defines entries whose body has both PMLs at hand, and gives an `Outcome`.
macro_rules! entries {
    ($pmls:ident; $($(#[$note:meta])* fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        $(#[$note])*
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: the arguments are those of a valid call of this entry.
            let outcome: Outcome = guard_or_abort(|| unsafe {
                let $pmls = pmls::get();
                $body
            });
            outcome.err().unwrap_or(SUCCESS)
        }
    )*};
}

entries! {
    pmls;
    fn enable(is_on: bool) {
        checked((pmls.ob1.enable)(is_on))?;
        // cm would set up ob1's lists of requests anew.
        if pmls.mtl.is_some() { Ok(()) } else { checked((pmls.site.enable)(is_on)) }
    }
    fn add_procs(processes: *const *const Process, count: usize) {
        let all = (0..count).map(|index| *processes.add(index));
        let (mut remote, local): (Vec<_>, Vec<_>) = all.partition(|process| peers::is_remote(&**process));
        checked((pmls.ob1.add_procs)(local.as_ptr(), local.len()))?;
        let Some(mtl) = pmls.mtl else { return checked((pmls.site.add_procs)(remote.as_ptr(), remote.len())) };
        // Some MTLs must know the whole job. cm itself would refuse peers that have selected ob1.
        remote.extend(local.iter().filter(|process| (***process).job == mpi().own_job()));
        if remote.is_empty() { Ok(()) } else { checked((mtl.add_procs)(mtl, remote.len(), remote.as_ptr())) }
    }
    /// It comes only at the end of MPI. UCX makes progress meanwhile, so ob1 must still have its peers.
    fn del_procs(processes: *const *const Process, count: usize) {
        polling::stop_pacing();
        wildcards::shut_down();
        forward::shut_down();
        checked((pmls.site.del_procs)(processes, count)).and(checked((pmls.ob1.del_procs)(processes, count)))
    }
    /// cm clears the field that ob1 sets, so it goes first.
    fn add_comm(comm: usize) {
        checked((pmls.site.add_comm)(comm))?;
        // An MTL joins the progress loop only now.
        (!polling::is_pacing()).then(|| polling::pace_site(pmls.mtl.is_some()));
        checked((pmls.ob1.add_comm)(comm)).map(|()| peers::add(pmls, comm))
    }
    fn del_comm(comm: usize) {
        peers::remove(pmls, comm);
        checked((pmls.site.del_comm)(comm)).and(checked((pmls.ob1.del_comm)(comm)))
    }

    fn isend(address: usize, count: usize, datatype: Type, peer: c_int, tag: c_int, mode: c_int, comm: usize, request: *mut usize) {
        let data = Elements { address, count, datatype };
        begin(pmls, &Call { action: Action::Send(mode), data, peer, tag, comm }, request)
    }
    fn send(address: usize, count: usize, datatype: Type, peer: c_int, tag: c_int, mode: c_int, comm: usize) {
        let data = Elements { address, count, datatype };
        run(pmls, &Call { action: Action::Send(mode), data, peer, tag, comm }, null_mut())
    }
    fn irecv(address: usize, count: usize, datatype: Type, peer: c_int, tag: c_int, comm: usize, request: *mut usize) {
        begin(pmls, &Call { action: Action::Receive, data: Elements { address, count, datatype }, peer, tag, comm }, request)
    }
    fn recv(address: usize, count: usize, datatype: Type, peer: c_int, tag: c_int, comm: usize, status: *mut usize) {
        run(pmls, &Call { action: Action::Receive, data: Elements { address, count, datatype }, peer, tag, comm }, status)
    }
    fn imrecv(address: usize, count: usize, datatype: Type, message: usize, request: *mut usize) {
        begin(pmls, &probed(Elements { address, count, datatype }, message), request)
    }
    fn mrecv(address: usize, count: usize, datatype: Type, message: usize, status: *mut usize) {
        run(pmls, &probed(Elements { address, count, datatype }, message), status)
    }

    fn isend_init(address: usize, count: usize, datatype: Type, peer: c_int, tag: c_int, mode: c_int, comm: usize, request: *mut usize) {
        if !restarts_through_top(comm, Some(peer)) {
            return checked((pmls.ob1.isend_init)(address, count, datatype, peer, tag, mode, comm, request));
        }
        prepare(&Call { action: Action::Send(mode), data: Elements { address, count, datatype }, peer, tag, comm }, request)
    }
    fn irecv_init(address: usize, count: usize, datatype: Type, peer: c_int, tag: c_int, comm: usize, request: *mut usize) {
        if !restarts_through_top(comm, None) {
            return checked((pmls.ob1.irecv_init)(address, count, datatype, peer, tag, comm, request));
        }
        prepare(&Call { action: Action::Receive, data: Elements { address, count, datatype }, peer, tag, comm }, request)
    }

    fn iprobe(source: c_int, tag: c_int, comm: usize, is_found: &mut c_int, status: *mut Status) {
        find(pmls, comm, Envelope { source, tag }, null_mut(), status).map(|found| *is_found = found.into())
    }
    fn improbe(source: c_int, tag: c_int, comm: usize, is_found: &mut c_int, message: *mut usize, status: *mut Status) {
        find(pmls, comm, Envelope { source, tag }, message, status).map(|found| *is_found = found.into())
    }
    fn probe(source: c_int, tag: c_int, comm: usize, status: *mut Status) {
        if peers::of(pmls, comm).is_none() {
            return checked((pmls.ob1.probe)(source, tag, comm, status));
        }
        await_message(pmls, comm, Envelope { source, tag }, null_mut(), status)
    }
    fn mprobe(source: c_int, tag: c_int, comm: usize, message: *mut usize, status: *mut Status) {
        if peers::of(pmls, comm).is_none() {
            return checked((pmls.ob1.mprobe)(source, tag, comm, message, status));
        }
        await_message(pmls, comm, Envelope { source, tag }, message, status)
    }
}

/// # Safety
/// The message is live.
unsafe fn probed(data: Elements, handle: usize) -> Call {
    // SAFETY: the caller's promise.
    let message = unsafe { pml::message_at(handle) };
    Call { action: Action::ReceiveProbed(handle), data, peer: message.source, tag: 0, comm: message.communicator }
}

#[inline(always)]
fn local(pmls: &Pmls) -> &Table {
    polling::note_call(false);
    &pmls.ob1
}

/// Whether a call must mind the queue of receives. Without threads, none can join it before the call has been posted.
#[inline(always)]
fn minds_queue(pmls: &Pmls, peers: &Peers, call: &Call) -> bool {
    call.action == Action::Receive
        && peers.is_mixed
        && (call.peer == ANY_SOURCE || ((pmls.has_threads || !peers.queue.is_empty()) && !peers.is_remote(call.peer)))
}

/// # Safety
/// The call is valid, and has this place for its request.
#[inline(always)]
unsafe fn begin(pmls: &Pmls, call: &Call, request: *mut usize) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe {
        *request = match peers::of(pmls, call.comm) {
            Some(peers) if minds_queue(pmls, peers, call) => wildcards::receive(peers, call, false),
            Some(peers) if peers.is_remote(call.peer) => remote::start(call),
            _ => call.start(local(pmls)),
        }? as usize;
    }
    Ok(())
}

/// # Safety
/// The call is valid, and the status is null or can be written.
#[inline(always)]
unsafe fn run(pmls: &Pmls, call: &Call, status: *mut usize) -> Outcome {
    // SAFETY: the caller's promise.
    checked(unsafe {
        match peers::of(pmls, call.comm) {
            Some(peers) if minds_queue(pmls, peers, call) => call::wait(wildcards::receive(peers, call, true), status),
            Some(peers) if peers.is_remote(call.peer) => remote::run(call, status),
            _ => call.run(local(pmls), status),
        }
    })
}

/// Whether a persistent receive, or a send to this target, is a proxy that makes a new call into `mca_pml` at each start.
/// Such a start may have to be staged, or to queue.
///
/// # Safety
/// The communicator is live.
pub unsafe fn restarts_through_top(comm: usize, target: Option<c_int>) -> bool {
    // SAFETY: the caller's promise.
    let peers = pmls::current().and_then(|pmls| unsafe { peers::of(pmls, comm) });
    peers.is_some_and(|peers| target.is_none_or(|target| peers.is_remote(target)))
}

/// # Safety
/// As for `begin`.
unsafe fn prepare(call: &Call, request: *mut usize) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe { Proxy::new(call, proxy::cancel_soon, Some(start_proxies)).map(|proxy| *request = proxy.0 as usize) }
}

unsafe extern "C" fn start_proxies(count: usize, requests: *mut *mut Request) -> c_int {
    // SAFETY: they are inactive proxies, whose calls are valid again at each start.
    let start_one = |index| unsafe {
        let proxy = Proxy(*requests.add(index));
        let inner = proxy.call().start(&*mpi().pml)?;
        proxy.activate();
        forward::forward(proxy, Ok(inner), None, None);
        Ok(())
    };
    guard_or_abort(|| (0..count).try_for_each(start_one).err().unwrap_or(SUCCESS))
}

/// Collectives start requests of both kinds together, with gaps among them.
unsafe extern "C" fn start(count: usize, requests: *mut *mut Request) -> c_int {
    // SAFETY: each is null or a request, which has an entry if it is persistent.
    let start_one =
        |index| unsafe { (*requests.add(index)).as_ref()?.start.map(|start| start(1, requests.add(index))) };
    (0..count).filter_map(start_one).find(|code| *code != SUCCESS).unwrap_or(SUCCESS)
}

/// One probe, which takes the message if it has a place for its handle.
///
/// # Safety
/// The communicator is live, and each place is null or can be written.
unsafe fn find(pmls: &Pmls, comm: usize, wanted: Envelope, message: *mut usize, status: *mut Status) -> Outcome<bool> {
    // SAFETY: the caller's promise.
    unsafe {
        let found = match peers::of(pmls, comm) {
            Some(peers) if peers.is_remote(wanted.source) => wildcards::ask(&pmls.site, comm, wanted, message),
            Some(peers) => wildcards::probe(peers, comm, wanted, message),
            None => wildcards::ask(&pmls.ob1, comm, wanted, message),
        }?;
        // A probe leaves the field for errors as it is.
        found.zip(status.as_mut()).into_iter().for_each(|(found, own)| *own = Status { error: own.error, ..found });
        Ok(found.is_some())
    }
}

/// # Safety
/// As for `find`.
unsafe fn await_message(
    pmls: &Pmls,
    comm: usize,
    wanted: Envelope,
    message: *mut usize,
    status: *mut Status,
) -> Outcome {
    // SAFETY: the caller's promise.
    while !unsafe { find(pmls, comm, wanted, message, status) }? {
        (mpi().progress)();
    }
    Ok(())
}
