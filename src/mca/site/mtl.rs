//! Sends and receives of plain bytes through the MTL, with proxies for requests. pml/cm would take its own from ob1's lists.

use super::call::{Action, Call};
use super::proxy::Proxy;
use super::{bounce, pmls};
use crate::datatype::Elements;
use crate::mca::{guard_or_abort, stand_in};
use crate::ompi::Release;
use crate::ompi::abi::{MPI_ERR_BUFFER, SUCCESS};
use crate::ompi::coll::request::{Request, Status};
use crate::ompi::coll::{Outcome, checked, mpi};
use crate::ompi::mtl::{Module, MtlRequest};
use crate::ompi::ob1::Convertor;
use crate::ompi::pieces::{SEND_BUFFERED, SEND_STANDARD};
use std::ffi::c_int;

/// A proxy's room has a convertor, and then the MTL's request.
const CONVERTOR_BYTES: usize = Convertor::size(Release::V5).next_multiple_of(64);

/// # Safety
/// As for `Proxy::room`.
unsafe fn room(mtl: &Module, proxy: Proxy) -> (*mut Convertor, *mut MtlRequest) {
    // SAFETY: the caller's promise.
    let start = unsafe { proxy.room(CONVERTOR_BYTES + size_of::<MtlRequest>() + mtl.request_bytes) };
    (start.cast(), start.wrapping_add(CONVERTOR_BYTES).cast())
}

/// # Safety
/// The call is valid, and its data is plain bytes unless it is a buffered send.
pub unsafe fn start(mtl: &Module, call: &Call) -> Outcome<*mut Request> {
    // SAFETY: the caller's promise.
    unsafe {
        if call.action == Action::Send(SEND_BUFFERED) { buffer(mtl, call) } else { post(mtl, call, on_completion) }
    }
}

/// # Safety
/// The call is valid, with plain bytes.
unsafe fn post(
    mtl: &Module,
    call: &Call,
    on_completion: unsafe extern "C" fn(*mut MtlRequest),
) -> Outcome<*mut Request> {
    let Call { action, data, peer, tag, comm } = *call;
    // SAFETY: the caller's promise. The room lasts until the proxy completes.
    unsafe {
        let proxy = Proxy::new(call, cancel, None)?;
        let (convertor, request) = room(mtl, proxy);
        mpi().prepare_convertor(convertor, call.is_send(), data.address, data.bytes());
        request.write(MtlRequest { request: proxy.0, on_completion });
        let code = match action {
            Action::Send(mode) => (mtl.isend)(mtl, comm, peer, tag, convertor, mode, false, request),
            Action::Receive => (mtl.irecv)(mtl, comm, peer, tag, convertor, request),
            Action::ReceiveProbed(message) => (mtl.imrecv)(mtl, convertor, message, request),
        };
        checked(code).inspect_err(|_| proxy.discard()).map(|()| proxy.0)
    }
}

/// Sends a copy from the attached buffer, and returns a request that is complete.
///
/// # Safety
/// The call is a valid send.
unsafe fn buffer(mtl: &Module, call: &Call) -> Outcome<*mut Request> {
    let bytes = call.data.bytes();
    // SAFETY: the caller's promise. The room goes back when the send from it ends.
    unsafe {
        bounce::reported(stand_in::await_stream(call.data.address))?;
        let room = Some(mpi().take_attached(call.comm, bytes) as usize).filter(|at| *at != 0).ok_or(MPI_ERR_BUFFER)?;
        let copy = Call { action: Action::Send(SEND_STANDARD), data: Elements::of_bytes(room, bytes), ..*call };
        let posted = bounce::exchange(true, &call.data, room, bytes).and_then(|()| post(mtl, &copy, on_copy_sent));
        let mut sent = posted.inspect_err(|_| mpi().return_attached(call.comm, room))?;
        ((*sent).free)(&mut sent);
        Proxy::new(call, cancel, None).inspect(|proxy| proxy.complete(Status::default())).map(|proxy| proxy.0)
    }
}

unsafe extern "C" fn on_completion(request: *mut MtlRequest) {
    // SAFETY: the MTL has written the status into the proxy.
    guard_or_abort(|| unsafe { Proxy((*request).request).complete((*(*request).request).status) });
}

unsafe extern "C" fn on_copy_sent(request: *mut MtlRequest) {
    // SAFETY: the call's data is room in the attached buffer.
    unsafe {
        let call = guard_or_abort(|| Proxy((*request).request).call());
        mpi().return_attached(call.comm, call.data.address);
        on_completion(request);
    }
}

/// Only a receive that has no message yet can be cancelled.
extern "C" fn cancel(request: *mut Request, flag: c_int) -> c_int {
    guard_or_abort(|| {
        let mtl = pmls::get().mtl.filter(|_| Proxy(request).call().action == Action::Receive);
        // SAFETY: `post` has made the room.
        mtl.map_or(SUCCESS, |mtl| unsafe { (mtl.cancel)(mtl, room(mtl, Proxy(request)).1, flag) })
    })
}
