//! The MTL under pml/cm. cm's own requests come from the lists that ob1 uses, so ferry calls the MTL with its own.

use super::abi::{Component, ComponentData};
use super::coll::request::Request;
use super::ob1::Convertor;
use super::process::Process;
use super::{Ompi, Release};
use std::ffi::{c_int, c_void};

/// The front of the MTL's part of a request.
#[repr(C)]
pub struct MtlRequest {
    pub request: *mut Request,
    pub on_completion: unsafe extern "C" fn(*mut MtlRequest),
}

/// The front of `ompi_mtl`. A send and a receive take the communicator, the peer and the tag.
#[repr(C)]
pub struct Module {
    limits: [c_int; 2],
    /// Beyond `MtlRequest`.
    pub request_bytes: usize,
    flags: u32,
    pub add_procs: unsafe extern "C" fn(&Module, usize, *const *const Process) -> c_int,
    others: [usize; 3],
    /// After the convertor come the mode, and whether the caller blocks.
    pub isend:
        unsafe extern "C" fn(&Module, usize, c_int, c_int, *mut Convertor, c_int, bool, *mut MtlRequest) -> c_int,
    pub irecv: unsafe extern "C" fn(&Module, usize, c_int, c_int, *mut Convertor, *mut MtlRequest) -> c_int,
    iprobe: usize,
    pub imrecv: unsafe extern "C" fn(&Module, *mut Convertor, usize, *mut MtlRequest) -> c_int,
    improbe: usize,
    pub cancel: unsafe extern "C" fn(&Module, *mut MtlRequest, c_int) -> c_int,
}

#[repr(C)]
pub struct MtlComponent {
    pub base: Component,
    data: ComponentData,
    init: usize,
    /// Its provider has FI_HMEM.
    pub takes_device_memory: bool,
}

impl Ompi {
    /// The selected one, until pml/cm closes.
    pub fn mtl(&self) -> Option<(&'static Module, &'static MtlComponent)> {
        // SAFETY: both variables are pointers of these types.
        unsafe {
            let component = *self.symbol("ompi_mtl_base_selected_component")?.cast::<*const MtlComponent>();
            (*self.symbol("ompi_mtl")?.cast::<*const Module>()).as_ref().zip(component.as_ref())
        }
    }

    /// Makes a convertor of plain bytes, which needs no destructor.
    ///
    /// # Safety
    /// The place has room for a convertor, and the bytes outlive it.
    pub unsafe fn prepare_convertor(&self, place: *mut Convertor, is_send: bool, address: usize, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            (self.clone_convertor)(*self.local_convertor, place, 0);
            (if is_send { self.prepare_for_send } else { self.prepare_for_receive })(
                place,
                self.one_byte,
                bytes,
                address,
            );
        }
    }

    /// Takes room from the buffer that the application has attached. Null if there is none.
    ///
    /// # Safety
    /// The communicator is live.
    pub unsafe fn take_attached(&self, comm: usize, bytes: usize) -> *mut c_void {
        // SAFETY: the caller's promise. 5.0's function has no communicator.
        unsafe { (self.take_bsend_room)(Release::current().pick(bytes, comm), bytes) }
    }

    /// # Safety
    /// `take_attached` gave the room for this communicator.
    pub unsafe fn return_attached(&self, comm: usize, room: usize) {
        // SAFETY: as above.
        unsafe { (self.return_bsend_room)(Release::current().pick(room, comm), room) };
    }
}
