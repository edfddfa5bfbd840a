//! Requests of ferry's that stand for a send or a receive. They are reused, so a message allocates none.

use super::call::Call;
use crate::Lock;
use crate::mca::guard;
use crate::ompi::abi::{Object, SUCCESS};
use crate::ompi::coll::request::{self, Request, Status};
use crate::ompi::coll::{MPI_ERR_NO_MEM, Outcome, Retained, mpi};
use crate::ompi::object::{self, Subclass};
use crate::ompi::{interposed, part};
use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

#[derive(Default)]
struct State {
    /// The application's handle, and the operation while it is under way.
    holders: AtomicU32,
    is_cancelled: AtomicBool,
    /// With its communicator and datatype, which the application may free meanwhile.
    call: UnsafeCell<Option<(Call, [Retained; 2])>>,
    room: UnsafeCell<Vec<u128>>,
}

/// The parent has a zero where `complete_request` looks for a flag of generalized requests.
static CLASS: Subclass<State> = Subclass::new(interposed::PROXY_CLASS);
static UNUSED: Lock<Vec<Proxy>> = Lock::new(Vec::new());

/// It is valid while it has a holder.
#[derive(Clone, Copy, PartialEq)]
pub struct Proxy(pub *mut Request);

// SAFETY: any thread may complete a request.
unsafe impl Send for Proxy {}

pub type Cancel = extern "C" fn(*mut Request, c_int) -> c_int;

/// Leaves the cancelling to whoever polls the operation, since that thread may be freeing it.
pub extern "C" fn cancel_soon(request: *mut Request, _: c_int) -> c_int {
    guard((), || Proxy(request).cancel_inner());
    SUCCESS
}

impl Proxy {
    /// It is persistent if it has a `start`, and otherwise under way.
    ///
    /// # Safety
    /// The call's handles are live.
    pub unsafe fn new(call: &Call, cancel: Cancel, start: Option<part::Start>) -> Outcome<Proxy> {
        let unused = UNUSED.lock().pop();
        // SAFETY: the caller's promise, and nothing else has the request.
        unsafe {
            let create = || CLASS.create(mpi(), mpi().coll_request_class, State::default()).map(|it| Proxy(it.cast()));
            let proxy @ Proxy(request) = unused.or_else(create).ok_or(MPI_ERR_NO_MEM)?;
            *proxy.state().call.get() = Some((*call, [Retained::new(call.comm), call.data.datatype.retain()]));
            proxy.state().holders.store(1, Relaxed);
            ((*request).kind, (*request).state) = (request::TYPE_MESSAGE, request::STATE_INACTIVE);
            ((*request).is_persistent, (*request).start, (*request).comm) = (start.is_some(), start, call.comm);
            (*request).status = Status::default();
            (&raw mut (*request).free).write(free);
            (&raw mut (*request).cancel).write(cancel);
            (*request).complete.store(request::COMPLETED, Relaxed);
            start.is_none().then(|| proxy.activate());
            Ok(proxy)
        }
    }

    fn state(&self) -> &State {
        // SAFETY: the object lives until the end of MPI.
        unsafe { CLASS.value(self.0.cast::<Object>()) }.expect("the request is a proxy")
    }

    pub fn call(self) -> Call {
        // SAFETY: it changes only while there is no holder.
        unsafe { &*self.state().call.get() }.as_ref().expect("the proxy has a holder").0
    }

    pub fn cancel_inner(self) {
        self.state().is_cancelled.store(true, Relaxed);
    }

    pub fn is_cancelled(self) -> bool {
        self.state().is_cancelled.load(Relaxed)
    }

    /// Memory for the operation, which stays in place if the same size is asked for.
    ///
    /// # Safety
    /// The first call for a size comes before the request is handed out.
    pub unsafe fn room(self, bytes: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        let room = unsafe { &mut *self.state().room.get() };
        room.resize(bytes.div_ceil(size_of::<u128>()), 0);
        room.as_mut_ptr().cast()
    }

    /// It must lead to one call of `complete`.
    ///
    /// # Safety
    /// It is not under way.
    pub unsafe fn activate(self) {
        self.state().holders.fetch_add(1, Relaxed);
        self.state().is_cancelled.store(false, Relaxed);
        // SAFETY: the caller's promise.
        unsafe {
            ((*self.0).state, (*self.0).status) = (request::STATE_ACTIVE, Status::default());
            (*self.0).complete.store(request::PENDING, Release);
        }
    }

    /// An error that the request has been given meanwhile stays.
    ///
    /// # Safety
    /// It is under way.
    pub unsafe fn complete(self, status: Status) {
        // SAFETY: the caller's promise. `complete_request` gives up a reference.
        unsafe {
            let error = Some((*self.0).status.error).filter(|error| *error != SUCCESS).unwrap_or(status.error);
            (*self.0).status = Status { error, ..status };
            object::retain(self.0.cast());
            (mpi().complete_request)(self.0 as usize);
        }
        self.let_go();
    }

    /// For a request that could not be started, and is not handed out.
    ///
    /// # Safety
    /// It is under way, and nothing else has it.
    pub unsafe fn discard(self) {
        self.let_go();
        self.let_go();
    }

    fn let_go(self) {
        if self.state().holders.fetch_sub(1, AcqRel) == 1 {
            // SAFETY: that was the last holder.
            drop(unsafe { (*self.state().call.get()).take() });
            UNUSED.lock().push(self);
        }
    }
}

unsafe extern "C" fn free(handle: &mut *mut Request) -> c_int {
    let proxy = Proxy(*handle);
    // SAFETY: the handle is a holder.
    guard((), || unsafe {
        request::clear_handle(handle);
        proxy.let_go();
    });
    SUCCESS
}

pub fn shut_down() {
    // SAFETY: the list has the only reference.
    std::mem::take(&mut *UNUSED.lock()).into_iter().for_each(|proxy| unsafe { object::release(proxy.0.cast()) });
}
