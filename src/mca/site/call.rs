//! A send or a receive, which can be given to any PML.

use crate::datatype::Elements;
use crate::ompi::coll::request::Request;
use crate::ompi::coll::{Outcome, checked, mpi};
use crate::ompi::pml::Table;
use std::ffi::c_int;

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    /// With its mode.
    Send(c_int),
    Receive,
    /// With the address of the message's handle, which lasts only for the current call.
    ReceiveProbed(usize),
}

#[derive(Clone, Copy)]
pub struct Call {
    pub action: Action,
    pub data: Elements,
    pub peer: c_int,
    pub tag: c_int,
    pub comm: usize,
}

impl Call {
    pub fn is_send(&self) -> bool {
        matches!(self.action, Action::Send(_))
    }

    /// # Safety
    /// The call is valid, and the PML reaches its peer.
    #[inline(always)]
    pub unsafe fn start(&self, pml: &Table) -> Outcome<*mut Request> {
        let (Call { data: Elements { address, count, datatype }, peer, tag, comm, .. }, mut request) = (*self, 0);
        // SAFETY: the caller's promise.
        checked(unsafe {
            match self.action {
                Action::Send(mode) => (pml.isend)(address, count, datatype, peer, tag, mode, comm, &mut request),
                Action::Receive => (pml.irecv)(address, count, datatype, peer, tag, comm, &mut request),
                Action::ReceiveProbed(message) => (pml.imrecv)(address, count, datatype, message, &mut request),
            }
        })?;
        Ok(request as *mut Request)
    }

    /// The blocking form.
    ///
    /// # Safety
    /// As for `start`, and the status is null or can be written.
    #[inline(always)]
    pub unsafe fn run(&self, pml: &Table, status: *mut usize) -> c_int {
        let Call { data: Elements { address, count, datatype }, peer, tag, comm, .. } = *self;
        // SAFETY: the caller's promise.
        unsafe {
            match self.action {
                Action::Send(mode) => (pml.send)(address, count, datatype, peer, tag, mode, comm),
                Action::Receive => (pml.recv)(address, count, datatype, peer, tag, comm, status),
                Action::ReceiveProbed(message) => (pml.mrecv)(address, count, datatype, message, status),
            }
        }
    }
}

/// Makes a blocking call of one that has been started.
///
/// # Safety
/// The request is the caller's, and the status is null or can be written.
pub unsafe fn wait(started: Outcome<*mut Request>, status: *mut usize) -> c_int {
    // SAFETY: the caller's promise. Open MPI frees a request only if it has succeeded.
    let wait = |request: *mut Request| unsafe {
        let mut handle = request;
        let code = (mpi().await_request)(&mut handle, status);
        if handle == request {
            ((*request).free)(&mut handle);
        }
        code
    };
    started.map_or_else(|code| code, wait)
}
