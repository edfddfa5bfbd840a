//! The table through which Open MPI calls a PML, and the component that gives it.

use super::abi::{Component, ComponentData};
use super::coll::Status;
use super::datatype::Type;
use super::process::Process;
use super::{Ompi, part};
use std::ffi::{CStr, c_int};

pub type OnProcesses = unsafe extern "C" fn(*const *const Process, usize) -> c_int;
pub type AddComm = unsafe extern "C" fn(usize) -> c_int;
/// Each starts with a buffer, a count and a datatype. All but a blocking send end in the place for a request or a status.
pub type Receive = unsafe extern "C" fn(usize, usize, Type, c_int, c_int, usize, *mut usize) -> c_int;
pub type StartSend = unsafe extern "C" fn(usize, usize, Type, c_int, c_int, c_int, usize, *mut usize) -> c_int;
pub type BlockingSend = unsafe extern "C" fn(usize, usize, Type, c_int, c_int, c_int, usize) -> c_int;
pub type ReceiveProbed = unsafe extern "C" fn(usize, usize, Type, usize, *mut usize) -> c_int;

/// The front of `mca_pml`. A probe starts with a source, a tag and a communicator.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Table {
    pub add_procs: OnProcesses,
    pub del_procs: OnProcesses,
    pub enable: unsafe extern "C" fn(bool) -> c_int,
    pub progress: usize,
    pub add_comm: AddComm,
    pub del_comm: AddComm,
    pub revoke_comm: usize,
    pub irecv_init: Receive,
    pub irecv: Receive,
    pub recv: Receive,
    pub isend_init: StartSend,
    pub isend: StartSend,
    pub send: BlockingSend,
    pub iprobe: unsafe extern "C" fn(c_int, c_int, usize, &mut c_int, *mut Status) -> c_int,
    pub probe: unsafe extern "C" fn(c_int, c_int, usize, *mut Status) -> c_int,
    pub start: part::Start,
    pub improbe: unsafe extern "C" fn(c_int, c_int, usize, &mut c_int, *mut usize, *mut Status) -> c_int,
    pub mprobe: unsafe extern "C" fn(c_int, c_int, usize, *mut usize, *mut Status) -> c_int,
    pub imrecv: ReceiveProbed,
    pub mrecv: ReceiveProbed,
    pub dump: usize,
    pub max_context_id: u32,
    pub max_tag: c_int,
    pub flags: c_int,
}

impl Table {
    /// A whole module that is never freed. The optional entries at its end are null.
    pub fn leak(self) -> *const Table {
        #[repr(C)]
        struct Whole(Table, [usize; 8]);
        Box::into_raw(Box::new(Whole(self, [0; _]))).cast()
    }
}

/// It can serve the communicators of sessions, whose index differs from rank to rank.
pub const FLAG_EXTENDED_IDS: c_int = 2;
pub const ANY_SOURCE: c_int = -1;
pub const ANY_TAG: c_int = -1;

/// Takes the place for a priority, and whether there are progress threads and other threads.
pub type Init = unsafe extern "C" fn(&mut c_int, bool, bool) -> *const Table;
pub type Finalize = unsafe extern "C" fn() -> c_int;

#[repr(C)]
pub struct PmlComponent {
    pub base: Component,
    pub data: ComponentData,
    pub init: Init,
    pub finalize: Finalize,
}

/// The front of a probed message.
#[repr(C)]
pub struct Message {
    free_list_item: [usize; 7],
    fortran_index: c_int,
    pub communicator: usize,
    request: usize,
    pub source: c_int,
}

/// # Safety
/// It is the address of a live message's handle.
pub unsafe fn message_at<'a>(handle: usize) -> &'a Message {
    // SAFETY: the caller's promise.
    unsafe { &**(handle as *const *const Message) }
}

impl Ompi {
    /// `None` until there is one.
    pub fn selected_pml(&self) -> Option<&CStr> {
        // SAFETY: every framework's component starts with `Component`.
        let selected = unsafe { &*self.symbol("mca_pml_base_selected_component")?.cast::<Component>() };
        Some(selected.name()).filter(|name| !name.is_empty())
    }
}
