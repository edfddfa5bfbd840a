//! The table through which Open MPI calls the selected PML.

use super::Ompi;
use super::abi::Component;
use super::datatype::Type;
use std::ffi::{CStr, c_int};

pub type AddComm = unsafe extern "C" fn(usize) -> c_int;
/// Each starts with a buffer, a count and a datatype. All but a blocking send end in the place for a request or a status.
pub type Receive = unsafe extern "C" fn(usize, usize, Type, c_int, c_int, usize, *mut usize) -> c_int;
pub type StartSend = unsafe extern "C" fn(usize, usize, Type, c_int, c_int, c_int, usize, *mut usize) -> c_int;
pub type BlockingSend = unsafe extern "C" fn(usize, usize, Type, c_int, c_int, c_int, usize) -> c_int;
pub type ReceiveProbed = unsafe extern "C" fn(usize, usize, Type, usize, *mut usize) -> c_int;

/// The front of `mca_pml`.
#[repr(C)]
pub struct Table {
    set_up: [usize; 4],
    pub add_comm: AddComm,
    end_of_comm: [usize; 2],
    pub irecv_init: Receive,
    pub irecv: Receive,
    pub recv: Receive,
    pub isend_init: StartSend,
    pub isend: StartSend,
    pub send: BlockingSend,
    probes_and_start: [usize; 5],
    pub imrecv: ReceiveProbed,
    pub mrecv: ReceiveProbed,
}

pub const ANY_TAG: c_int = -1;

/// The front of a probed message.
#[repr(C)]
pub struct Message {
    free_list_item: [usize; 7],
    fortran_index: c_int,
    pub communicator: usize,
}

/// # Safety
/// It is the address of a live message's handle.
pub unsafe fn communicator_of(message: usize) -> usize {
    // SAFETY: the caller's promise.
    unsafe { (**(message as *const *const Message)).communicator }
}

impl Ompi {
    /// `None` until there is one.
    pub fn selected_pml(&self) -> Option<&CStr> {
        // SAFETY: every framework's component starts with `Component`.
        let selected = unsafe { &*self.symbol("mca_pml_base_selected_component")?.cast::<Component>() };
        CStr::from_bytes_until_nul(&selected.name).ok().filter(|name| !name.is_empty())
    }
}
