//! The requests that ferry gives to the application, and those of its own messages.

use super::data::fitting;
use super::{Access, Comm, Data, Outcome, Type, checked, end_job, mpi};
use crate::ompi::abi::SUCCESS;
use crate::ompi::coll::request::{Request, StockRequest};
use crate::ompi::library::StartMessage;
use arrayvec::ArrayVec;
use bytemuck::Pod;
use memoffset::offset_of;
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Acquire, Ordering::Relaxed};

const ANY_SOURCE: c_int = -1;
const STATUS_IGNORE: usize = 0;
/// Of the word in a request that is 1 once it has completed.
pub const COMPLETE_OFFSET: usize = offset_of!(Request, complete);
/// Of a request's completion callback, which its argument follows.
const CALLBACK_OFFSET: usize = offset_of!(Request, comm) - size_of::<[usize; 2]>();

/// The generalized request of an MPI_Rput or its like. Other calls have an empty one.
#[derive(Default)]
pub struct RmaRequest(Option<usize>);

impl RmaRequest {
    /// Gives the application its request, if the access has one.
    #[inline]
    pub fn start(access: &Access) -> Outcome<RmaRequest> {
        extern "C" fn nothing() -> c_int {
            SUCCESS
        }
        // SAFETY: it is null or the application's variable.
        let Some(handle) = (unsafe { access.request.as_mut() }) else { return Ok(RmaRequest(None)) };
        // SAFETY: a C function may ignore its arguments.
        checked(unsafe { (mpi().grequest_start)(nothing as _, nothing as _, nothing as _, 0, handle) })
            .inspect_err(|_| crate::warn!("there is no host memory for a request. Complete earlier requests first."))?;
        Ok(RmaRequest(Some(*handle)))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// An empty request returns the outcome, for a synchronisation to report.
    #[inline]
    pub fn complete(&mut self, outcome: Outcome) -> Outcome {
        let Some(handle) = self.0.take() else { return outcome };
        // SAFETY: the request lives until it has completed, and nobody reads its status before.
        unsafe {
            (*(handle as *mut Request)).status.error = outcome.err().unwrap_or(SUCCESS);
            checked((mpi().grequest_complete)(handle))
        }
    }
}

impl Drop for RmaRequest {
    /// Frees the request of a call that has failed.
    #[inline]
    fn drop(&mut self) {
        if let Some(mut handle) = self.0 {
            let _ = self.complete(Ok(()));
            // SAFETY: the application does not use the request of a failed call.
            unsafe { (mpi().wait)(&mut handle, STATUS_IGNORE) };
        }
    }
}

/// Requests that are waited for together. Their buffers must stay until `test` has returned true.
#[derive(Default)]
pub struct Requests {
    handles: ArrayVec<usize, 5>,
    /// The first so far.
    pub error: Option<c_int>,
}

impl Requests {
    /// # Safety
    /// The handle is a live request that nothing else will use.
    pub unsafe fn adopt(&mut self, handle: usize) {
        self.handles.push(handle);
    }

    fn start(&mut self, call: StartMessage, data: Data, peer: c_int, tag: c_int, comm: Comm) {
        let mut handle = 0;
        // SAFETY: whoever made the data vouches for it.
        let start = |count| unsafe { call(data.address(), count, data.datatype().0, peer, tag, comm.0, &mut handle) };
        fitting(data.count()).map(start).and_then(checked).unwrap_or_else(|code| end_job(code));
        self.handles.push(handle);
    }

    pub fn send(&mut self, data: Data, peer: c_int, tag: c_int, comm: Comm) {
        self.start(mpi().isend, data, peer, tag, comm);
    }

    pub fn receive(&mut self, data: Data, peer: c_int, tag: c_int, comm: Comm) {
        self.start(mpi().irecv, data, peer, tag, comm);
    }

    /// Keeps the error, unless there was an earlier one.
    pub fn record<Value>(&mut self, outcome: Outcome<Value>) -> Option<Value> {
        outcome.inspect_err(|error| self.error = self.error.or(Some(*error))).ok()
    }

    /// Whether all have completed. Unlike MPI_Test it makes no progress.
    #[inline]
    pub fn test(&mut self) -> bool {
        // SAFETY: a request lives until it is waited for.
        let is_complete = |handle: &usize| unsafe { (*(*handle as *const Request)).complete.load(Acquire) } == 1;
        while let Some(mut handle) = self.handles.last().copied().filter(is_complete) {
            self.handles.pop();
            // SAFETY: as above.
            self.record(checked(unsafe { (mpi().wait)(&mut handle, STATUS_IGNORE) }));
        }
        self.handles.is_empty()
    }
}

struct Signal {
    has_arrived: AtomicBool,
    notify: Box<dyn Fn() + Send + Sync>,
}

/// A receive from any rank that is always posted, and says when it needs a `poll`. It is persistent, so that its callback
/// is set before it starts: another thread could complete an MPI_Irecv first.
pub struct Listener<Message> {
    request: StockRequest,
    handle: usize,
    inbox: Box<Message>,
    signal: Arc<Signal>,
}

// SAFETY: any thread may use a request.
unsafe impl<Message: Send> Send for Listener<Message> {}

unsafe extern "C" fn on_completion(request: usize) -> c_int {
    // SAFETY: `listen` stored the argument. The listener waits for the completion, which follows this call.
    let signal = unsafe { &*(*((request + CALLBACK_OFFSET) as *const [*const Signal; 2]))[1] };
    signal.has_arrived.store(true, Relaxed);
    (signal.notify)();
    SUCCESS
}

impl<Message: Pod> Listener<Message> {
    /// `notify` runs inside the PML, on any thread, so it must not call MPI. The drop calls it too.
    pub fn new(tag: c_int, comm: Comm, notify: Box<dyn Fn() + Send + Sync>) -> Outcome<Self> {
        let (mut handle, mut inbox) = (0, Box::new(Message::zeroed()));
        let init = mpi().symbol("PMPI_Recv_init").ok_or(super::ERR_NOT_AVAILABLE)?;
        // SAFETY: it has the arguments of MPI_Irecv. The request ends before the inbox, which any bytes may fill.
        let request = unsafe {
            let (init, to) = (std::mem::transmute::<*mut c_void, StartMessage>(init), &raw mut *inbox as usize);
            checked(init(to, size_of::<Message>(), Type::byte().0, ANY_SOURCE, tag, comm.0, &mut handle))?;
            StockRequest::adopt(handle)
        };
        let listener =
            Listener { request, handle, inbox, signal: Arc::new(Signal { has_arrived: false.into(), notify }) };
        listener.listen().and(Ok(listener))
    }

    fn listen(&self) -> Outcome {
        self.signal.has_arrived.store(false, Relaxed);
        let callback = [on_completion as *const (), Arc::as_ptr(&self.signal).cast()];
        // SAFETY: the request is not active, so nothing reads these fields.
        unsafe { *((self.handle + CALLBACK_OFFSET) as *mut [*const (); 2]) = callback };
        self.request.start()
    }

    /// The callback comes just before the completion, so this can be true while `poll` has nothing yet.
    pub fn has_arrived(&self) -> bool {
        self.signal.has_arrived.load(Relaxed)
    }

    pub fn poll(&mut self) -> Option<Outcome<Message>> {
        let message = self.request.outcome()?.map(|()| *self.inbox);
        Some(self.listen().and(message))
    }
}

impl<Message> Drop for Listener<Message> {
    fn drop(&mut self) {
        // SAFETY: the request is live, and a wait does not free a persistent one.
        unsafe {
            (mpi().cancel)(&mut self.handle);
            (mpi().wait)(&mut self.handle, STATUS_IGNORE);
        }
    }
}
