//! Wrappers on the PML's sends and receives, which swap a device buffer that is not plain bytes, or is ordered, for its stand-in.

use super::keys;
use super::ordered::{Form::*, Operation};
use super::stand_in::StandIn;
use super::{component, guard, partitions, site};
use crate::datatype::Elements;
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::btl::Module;
use crate::ompi::datatype::Type;
use crate::ompi::interposed::{self, ADD_PROCS};
use crate::ompi::{self, Ompi, pml};
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// ob1 has asked for a stream, which in some releases it does before it is selected.
static EXPECTS_OB1: AtomicBool = AtomicBool::new(false);

/// A row ends in the call's communicator, tag and form, and for a send its target and mode.
macro_rules! wrappers {
    ($($name:ident $saved:ident($($argument:ident: $type:ty),*) $comm:expr, $tag:expr, $form:expr $(, $target:ident, $mode:ident)?;)*) => {
        $(unsafe extern "C" fn $name(buffer: usize, count: usize, datatype: Type, $($argument: $type),*) -> c_int {
            /// Out of line, so that the wrapper of a plain type is a few tests and a jump.
            #[inline(never)]
            unsafe extern "C" fn examine(buffer: usize, count: usize, datatype: Type, $($argument: $type),*) -> c_int {
                // SAFETY: the arguments are those of a valid call, and a request keeps its stand-in alive.
                unsafe {
                    let operation = Operation { comm: $comm, tag: $tag, send: None $(.or(Some(($target, $mode))))?, form: $form };
                    let stock = |buffer, datatype, _mode| {
                        $(let $mode = _mode;)?
                        interposed::$saved.stock()(buffer, count, datatype, $($argument),*)
                    };
                    let target = operation.send.map(|(target, _)| target);
                    if matches!(operation.form, Persistent(_)) && site::restarts_through_top(operation.comm, target) {
                        return stock(buffer, datatype, operation.send.map_or(0, |(_, mode)| mode));
                    }
                    if let Some(stream) = operation.stream().filter(|_| datatype.size() > 0) {
                        return guard(MPI_ERR_OTHER, || operation.pass(&stream, Elements { address: buffer, count, datatype }, stock));
                    }
                    let stand_in = guard(None, || (!datatype.is_plain()).then(|| StandIn::new(buffer, count, datatype))?);
                    let (buffer, datatype) = stand_in.as_ref().map_or((buffer, datatype), StandIn::buffer);
                    stock(buffer, datatype, operation.send.map_or(0, |(_, mode)| mode))
                }
            }
            // SAFETY: the entry was saved before it was replaced, and the arguments are its own.
            unsafe {
                let passes = count == 0 || (datatype.is_plain() && !keys::exist());
                (if passes { interposed::$saved.stock() } else { examine })(buffer, count, datatype, $($argument),*)
            }
        })*

        fn wrap(table: &mut pml::Table) {
            $(interposed::$saved.replace(&mut table.$name, $name);)*
        }
    };
}

wrappers! {
    irecv_init IRECV_INIT(source: c_int, tag: c_int, comm: usize, request: *mut usize) comm, tag, Persistent(request);
    irecv IRECV(source: c_int, tag: c_int, comm: usize, request: *mut usize) comm, tag, Nonblocking(request);
    recv RECV(source: c_int, tag: c_int, comm: usize, status: *mut usize) comm, tag, Blocking;
    isend_init ISEND_INIT(target: c_int, tag: c_int, mode: c_int, comm: usize, request: *mut usize)
        comm, tag, Persistent(request), target, mode;
    isend ISEND(target: c_int, tag: c_int, mode: c_int, comm: usize, request: *mut usize)
        comm, tag, Nonblocking(request), target, mode;
    send SEND(target: c_int, tag: c_int, mode: c_int, comm: usize) comm, tag, Blocking, target, mode;
    imrecv IMRECV(message: usize, request: *mut usize) pml::message_at(message).communicator, 0, Nonblocking(request);
    mrecv MRECV(message: usize, status: *mut usize) pml::message_at(message).communicator, 0, Blocking;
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
