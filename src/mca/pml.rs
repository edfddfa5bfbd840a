//! Wrappers on the PML's sends and receives, which swap a device buffer that is not plain bytes for its stand-in.

use super::stand_in::StandIn;
use super::{component, guard, partitions};
use crate::ompi::btl::Module;
use crate::ompi::datatype::Type;
use crate::ompi::interposed::{self, ADD_PROCS};
use crate::ompi::{self, Ompi, pml};
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// ob1 has asked for a stream, which in some releases it does before it is selected.
static EXPECTS_OB1: AtomicBool = AtomicBool::new(false);

macro_rules! wrappers {
    ($($name:ident $saved:ident($($argument:ident: $type:ty),*);)*) => {
        $(unsafe extern "C" fn $name(buffer: usize, count: usize, datatype: Type, $($argument: $type),*) -> c_int {
            /// Out of line, so that the wrapper of a plain type is a test and a jump.
            #[inline(never)]
            unsafe extern "C" fn derived(buffer: usize, count: usize, datatype: Type, $($argument: $type),*) -> c_int {
                // SAFETY: MPI has checked the arguments. ob1 keeps a reference to the stand-in's type for its request.
                unsafe {
                    let stand_in = guard(None, || StandIn::new(buffer, count, datatype));
                    let (buffer, datatype) = stand_in.as_ref().map_or((buffer, datatype), StandIn::buffer);
                    interposed::$saved.stock()(buffer, count, datatype, $($argument),*)
                }
            }

            // SAFETY: the arguments are the entry's own. An empty message may come without a datatype.
            unsafe {
                let entry = if count == 0 || datatype.is_plain() { interposed::$saved.stock() } else { derived };
                entry(buffer, count, datatype, $($argument),*)
            }
        })*

        fn wrap(table: &mut pml::Table) {
            $(interposed::$saved.replace(&mut table.$name, $name);)*
        }
    };
}

wrappers! {
    irecv_init IRECV_INIT(source: c_int, tag: c_int, communicator: usize, request: *mut usize);
    irecv IRECV(source: c_int, tag: c_int, communicator: usize, request: *mut usize);
    recv RECV(source: c_int, tag: c_int, communicator: usize, status: *mut usize);
    isend_init ISEND_INIT(target: c_int, tag: c_int, mode: c_int, communicator: usize, request: *mut usize);
    isend ISEND(target: c_int, tag: c_int, mode: c_int, communicator: usize, request: *mut usize);
    send SEND(target: c_int, tag: c_int, mode: c_int, communicator: usize);
    imrecv IMRECV(message: usize, request: *mut usize);
    mrecv MRECV(message: usize, status: *mut usize);
}

pub fn forget_ob1() {
    EXPECTS_OB1.store(false, Relaxed);
    component::set_ob1(false);
}

/// Selecting the PML overwrites its table, so the wrappers go in at the first `add_procs` of the `self` BTL after that.
///
/// # Safety
/// Called inside MPI_Init, before the PML is selected.
pub unsafe fn wrap_once_selected(ompi: &Ompi) {
    // SAFETY: the caller's promise means that nothing else uses the module.
    if let Some(entry) = ompi.btl_module(c"self").map(|module| unsafe { &mut (*module).add_procs }) {
        ADD_PROCS.replace(entry, add_procs);
        EXPECTS_OB1.store(true, Relaxed);
    }
}

unsafe extern "C" fn add_procs(module: *mut Module, count: usize, procs: usize, ends: usize, reached: usize) -> c_int {
    // SAFETY: with ob1 this is inside MPI_Init, so no message is under way. The arguments are the entry's own.
    unsafe {
        (*module).add_procs = ADD_PROCS.stock();
        guard(None, || {
            let ompi = ompi::get().filter(|_| EXPECTS_OB1.load(Relaxed))?;
            component::set_ob1(true);
            wrap(&mut *ompi.pml);
            partitions::wrap(ompi);
            Some(())
        });
        ADD_PROCS.stock()(module, count, procs, ends, reached)
    }
}
