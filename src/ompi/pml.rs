//! The table through which Open MPI calls the selected PML.

use super::Ompi;
use super::abi::Component;
use super::btl::Module;
use std::ffi::{CStr, c_int};

pub const ADD_COMM: usize = 4;
/// Indices of the entries that take a buffer, a count and a datatype, which are their first three arguments.
pub const IRECV_INIT: usize = 7;
pub const IRECV: usize = 8;
pub const RECV: usize = 9;
pub const ISEND_INIT: usize = 10;
pub const ISEND: usize = 11;
pub const SEND: usize = 12;
pub const IMRECV: usize = 18;
pub const MRECV: usize = 19;
pub const ENTRIES: usize = 20;

pub type AddCommFn = unsafe extern "C" fn(usize) -> c_int;
pub type AddProcsFn = unsafe extern "C" fn(*mut Module, usize, usize, usize, usize) -> c_int;

impl Module {
    /// Its first call comes inside MPI_Init, after the PML has been selected.
    pub fn add_procs(&mut self) -> &mut AddProcsFn {
        // SAFETY: that word is the entry, which every BTL has.
        unsafe { &mut *(&raw mut self.limits_and_set_up[16]).cast() }
    }
}

impl Ompi {
    /// `None` until there is one.
    pub fn selected_pml(&self) -> Option<&CStr> {
        // SAFETY: every framework's component starts with `Component`.
        let selected = unsafe { &*self.symbol("mca_pml_base_selected_component")?.cast::<Component>() };
        CStr::from_bytes_until_nul(&selected.name).ok().filter(|name| !name.is_empty())
    }

    pub fn add_comm_entry(&self) -> *mut AddCommFn {
        self.pml.wrapping_add(ADD_COMM).cast_mut().cast()
    }

    /// The entries of `mca_pml`.
    pub fn pml_entries(&self) -> *mut [usize; ENTRIES] {
        self.pml.cast_mut().cast()
    }
}
