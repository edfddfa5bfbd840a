//! The request of an MPI_Rput and its like: a generalized request, which needs no layout of Open MPI's.

use super::{Access, Outcome, checked, mpi};
use crate::ompi::abi::SUCCESS;
use std::ffi::c_int;

/// The error code is on the heap until MPI frees the request.
pub struct Promise {
    request: usize,
    code: usize,
}

unsafe extern "C" fn query(code: usize, _status: usize) -> c_int {
    // SAFETY: the request has not been freed.
    unsafe { *(code as *const c_int) }
}

unsafe extern "C" fn free(code: usize) -> c_int {
    // SAFETY: MPI calls this once, after completion.
    drop(unsafe { Box::from_raw(code as *mut c_int) });
    SUCCESS
}

extern "C" fn cancel(_code: usize, _is_complete: c_int) -> c_int {
    SUCCESS
}

impl Promise {
    /// Gives the application its request, if the access has one.
    #[inline]
    pub fn new(access: &Access) -> Option<Promise> {
        // SAFETY: it is null or the application's variable.
        let request = unsafe { access.request.as_mut() }?;
        let code = Box::into_raw(Box::new(SUCCESS)) as usize;
        // SAFETY: the callbacks have the standard's signatures.
        let started = unsafe { (mpi().grequest_start)(query as _, free as _, cancel as _, code, request) };
        checked(started).expect("there is memory for a request");
        Some(Promise { request: *request, code })
    }

    /// Completes the request. Without one, returns the error for someone else to report.
    #[inline]
    pub fn settle(promise: Option<Promise>, outcome: Outcome) -> Option<c_int> {
        let Some(Promise { request, code }) = promise else { return outcome.err() };
        // SAFETY: the request and its code live until it has completed.
        unsafe {
            *(code as *mut c_int) = outcome.err().unwrap_or(SUCCESS);
            (mpi().grequest_complete)(request);
        }
        None
    }
}
