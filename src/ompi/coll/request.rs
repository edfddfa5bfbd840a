//! `ompi_request_t`: the stock modules' requests, and ferry's own.

use super::{Call, Form, Kind, MPI_ERR_NO_MEM, Outcome, Stock, checked, mpi};
use crate::ompi::abi::{Object, SUCCESS};
use crate::ompi::object::{self, Subclass};
use crate::ompi::{Release, interposed};
use std::ffi::{CStr, c_int};
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{self, Acquire};

pub const TYPE_MESSAGE: c_int = 0;
pub const TYPE_FILE: c_int = 1;
pub const TYPE_COLLECTIVE: c_int = 4;
pub const STATE_INVALID: c_int = 0;
pub const STATE_INACTIVE: c_int = 1;
pub const STATE_ACTIVE: c_int = 2;
pub const PENDING: usize = 0;
pub const COMPLETED: usize = 1;
pub const MPI_UNDEFINED: c_int = -32766;
pub const MPI_ERR_REQUEST: c_int = 7;

#[repr(C)]
pub struct Request {
    free_list_item: [usize; 7],
    pub kind: c_int,
    pub status: Status,
    /// While a thread waits, what it waits on.
    pub complete: AtomicUsize,
    pub state: c_int,
    pub is_persistent: bool,
    pub fortran_index: c_int,
    pub start: Option<unsafe extern "C" fn(usize, *mut *mut Request) -> c_int>,
    pub free: unsafe extern "C" fn(&mut *mut Request) -> c_int,
    pub cancel: extern "C" fn(*mut Request, c_int) -> c_int,
    callback: [usize; 2],
    /// Or the file of a file's request.
    pub comm: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Status {
    pub source: c_int,
    pub tag: c_int,
    pub error: c_int,
    pub is_cancelled: c_int,
    pub bytes: usize,
}

/// A request of a stock module. It must not be active when it is dropped.
pub struct StockRequest(*mut Request);

impl StockRequest {
    /// Starts the non-blocking form.
    ///
    /// # Safety
    /// The call is valid, and its buffers outlive the request.
    pub unsafe fn begin(stock: &Stock, call: &Call) -> Outcome<StockRequest> {
        let mut handle = 0;
        // SAFETY: the caller's promise.
        checked(unsafe { stock.call(call, Form::Nonblocking { request: &raw mut handle }) })?;
        Ok(StockRequest(handle as *mut Request))
    }

    /// Sets up the persistent form. That takes its place in the order of collectives, so it can be started at any time.
    ///
    /// # Safety
    /// As for `begin`.
    pub unsafe fn prepare(stock: &Stock, call: &Call) -> Outcome<StockRequest> {
        static NO_INFO: OnceLock<usize> = OnceLock::new();
        let info = *NO_INFO.get_or_init(|| mpi().handle("ompi_mpi_info_null").unwrap_or(0));
        let mut handle = 0;
        // SAFETY: the caller's promise.
        checked(unsafe { stock.call(call, Form::Persistent { info, request: &raw mut handle }) })?;
        Ok(StockRequest(handle as *mut Request))
    }

    /// # Safety
    /// The handle is a live request that nothing else will use.
    pub unsafe fn adopt(handle: usize) -> StockRequest {
        StockRequest(handle as *mut Request)
    }

    /// `None` while it is active.
    pub fn status(&self) -> Option<Status> {
        // SAFETY: the request is live, and its module leaves it alone once it is complete. A generalized request, as
        // ROMIO's are, fills its status only when it is asked.
        unsafe {
            ((*self.0).complete.load(Acquire) == COMPLETED).then(|| {
                (mpi().request_status)(self.0 as usize, &mut 0, &mut Status::default());
                (*self.0).status
            })
        }
    }

    /// For a prepared request that is not active.
    pub fn start(&self) -> Outcome {
        let mut request = self.0;
        // SAFETY: the request is live. One with nothing to do has no such function, and is always complete.
        unsafe { (*request).start.map_or(Ok(()), |start| checked(start(1, &raw mut request))) }
    }

    /// `None` while it is active.
    pub fn outcome(&self) -> Option<Outcome> {
        // SAFETY: the request is live, and its module leaves it alone once it is complete.
        unsafe {
            ((*self.0).complete.load(Acquire) == COMPLETED).then(|| {
                if (*self.0).is_persistent {
                    (*self.0).state = STATE_INACTIVE;
                }
                (*self.0).start.map_or(Ok(()), |_| checked((*self.0).status.error))
            })
        }
    }
}

/// What libnbc's requests add to their parent class.
#[repr(C)]
pub struct Schedule {
    progress: [usize; 6],
    pub rounds: *mut Object,
    pub scratch: *mut libc::c_void,
}

impl StockRequest {
    /// libnbc never frees these for a persistent request, and the scratch is as long as the message.
    fn free_schedule(&mut self) {
        // SAFETY: the request is live and not active, and its class tells what it is.
        unsafe {
            let (class, inherited) = (&*(*self.0.cast::<Object>()).class, (*mpi().coll_request_class).size);
            if CStr::from_ptr(class.name) == c"ompi_coll_libnbc_request_t"
                && class.size == inherited + size_of::<Schedule>()
            {
                let schedule = &mut *self.0.byte_add(inherited).cast::<Schedule>();
                NonNull::new(std::mem::take(&mut schedule.rounds)).inspect(|rounds| object::release(rounds.as_ptr()));
                libc::free(std::mem::take(&mut schedule.scratch));
            }
        }
    }
}

impl Drop for StockRequest {
    fn drop(&mut self) {
        self.free_schedule();
        // SAFETY: the request is live until this call.
        unsafe { ((*self.0).free)(&mut self.0) };
    }
}

/// What starting a request does. It must lead to one call of `complete`.
pub type Start = Box<dyn Fn(OwnRequest) -> c_int>;

/// MPI's entry points write to the fields that the non-blocking collectives' class adds, so that is the parent.
static CLASS: Subclass<Start> = Subclass::new(interposed::COLL_REQUEST_CLASS);

/// One of ferry's requests, from its start to its completion.
pub struct OwnRequest(*mut Request);

impl OwnRequest {
    /// `complete` reads a flag of generalized requests in 6.0, where MPI_Ialltoallw keeps the second byte of a group's size.
    pub fn suits(kind: Kind, peers: usize) -> bool {
        !matches!(kind, Kind::Alltoallw | Kind::NeighborAlltoallw) || peers < 256 || Release::current() == Release::V5
    }

    /// Gives the caller of a non-blocking or persistent form its request, and starts the former.
    ///
    /// # Safety
    /// The form is that of the current call, on `comm`.
    pub unsafe fn create(comm: usize, form: Form, on_start: Start) -> Outcome {
        let (Form::Nonblocking { request: handle } | Form::Persistent { request: handle, .. }) = form else {
            unreachable!("a blocking call has no request")
        };
        let is_persistent = matches!(form, Form::Persistent { .. });
        // SAFETY: the caller has a place for the handle.
        unsafe {
            let mut request = Self::inactive(TYPE_COLLECTIVE, comm, on_start, handle)?;
            (*request).is_persistent = is_persistent;
            if is_persistent { Ok(()) } else { checked(start(1, &raw mut request)) }
        }
    }

    /// Gives the caller of a non-blocking read or write a request that is under way.
    ///
    /// # Safety
    /// The file and the place for the handle are the current call's.
    pub unsafe fn for_file(file: usize, handle: *mut usize) -> Outcome<OwnRequest> {
        // SAFETY: the caller's promise.
        unsafe {
            let mut request = Self::inactive(TYPE_FILE, file, Box::new(|_| SUCCESS), handle)?;
            checked(start(1, &raw mut request)).map(|()| OwnRequest(request))
        }
    }

    /// # Safety
    /// `handle` can be written.
    unsafe fn inactive(kind: c_int, owner: usize, on_start: Start, handle: *mut usize) -> Outcome<*mut Request> {
        // SAFETY: the caller's promise, and the parent class starts with a request.
        unsafe {
            let request =
                CLASS.create(mpi(), mpi().coll_request_class, on_start).ok_or(MPI_ERR_NO_MEM)?.cast::<Request>();
            ((*request).kind, (*request).state, (*request).comm) = (kind, STATE_INACTIVE, owner);
            (*request).start = Some(start);
            (&raw mut (*request).free).write(free);
            (&raw mut (*request).cancel).write(cancel);
            *handle = request as usize;
            Ok(request)
        }
    }

    pub fn complete_as(self, status: &Status, outcome: Outcome) {
        // SAFETY: `start` took a reference, and nobody reads the status before the completion.
        unsafe { (*self.0).status = *status };
        self.complete(outcome);
    }

    pub fn complete(self, outcome: Outcome) {
        // SAFETY: `start` took a reference, which this call drops after it has woken any waiting thread. See `suits` for the
        // one field of a generalized request that it reads.
        unsafe {
            (*self.0).status.error = outcome.err().unwrap_or(SUCCESS);
            (mpi().complete_request)(self.0 as usize);
        }
    }
}

unsafe extern "C" fn start(count: usize, requests: *mut *mut Request) -> c_int {
    // SAFETY: Open MPI passes inactive requests that have this function.
    let start_one = |index| unsafe {
        let request: *mut Request = *requests.add(index);
        ((*request).state, (*request).status.error) = (STATE_ACTIVE, SUCCESS);
        (*request).complete.store(PENDING, Ordering::Release);
        object::retain(request.cast());
        checked(CLASS.value(request.cast::<Object>()).map_or(MPI_ERR_REQUEST, |on_start| on_start(OwnRequest(request))))
    };
    (0..count).try_for_each(start_one).err().unwrap_or(SUCCESS)
}

unsafe extern "C" fn free(handle: &mut *mut Request) -> c_int {
    let request = *handle;
    // SAFETY: only ferry's requests have this function, and the handle holds a reference.
    unsafe {
        if (*request).kind == TYPE_COLLECTIVE && (*request).complete.load(Acquire) != COMPLETED {
            return MPI_ERR_REQUEST;
        }
        clear_handle(handle);
        object::release(request.cast());
    }
    SUCCESS
}

/// Makes a request's handles in C and Fortran null.
///
/// # Safety
/// The request is live.
pub unsafe fn clear_handle(handle: &mut *mut Request) {
    static NULL: OnceLock<usize> = OnceLock::new();
    // SAFETY: the caller's promise.
    unsafe {
        (**handle).state = STATE_INVALID;
        let index = std::mem::replace(&mut (**handle).fortran_index, MPI_UNDEFINED);
        if index != MPI_UNDEFINED {
            (mpi().set_table_item)(mpi().fortran_requests, index, 0);
        }
    }
    *handle = *NULL.get_or_init(|| mpi().handle("ompi_request_null").unwrap_or(0)) as *mut Request;
}

/// A collective must not be cancelled. For a file's request the attempt is allowed, and has no effect.
extern "C" fn cancel(request: *mut Request, _: c_int) -> c_int {
    // SAFETY: Open MPI passes a live request.
    if unsafe { (*request).kind } == TYPE_FILE { SUCCESS } else { MPI_ERR_REQUEST }
}
