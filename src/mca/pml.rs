//! Wrappers on the PML's sends and receives, which swap a device buffer that is not plain bytes for its stand-in.

use super::replaced::replaced;
use super::stand_in::StandIn;
use super::{guard, partitions, support};
use crate::ompi::btl::Module;
use crate::ompi::datatype::Handle;
use crate::ompi::pml::*;
use crate::ompi::{self, Ompi};
use crate::warn;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

static STOCK: [AtomicUsize; ENTRIES] = [const { AtomicUsize::new(0) }; _];
replaced! {
    STOCK_ADD_PROCS: AddProcsFn;
    STOCK_ADD_COMM: AddCommFn;

}
/// ob1 has asked for a stream, which in some releases it does before it is selected.
static EXPECTS_OB1: AtomicBool = AtomicBool::new(false);
static IS_OB1: AtomicBool = AtomicBool::new(false);
static HAS_MET_COMM: AtomicBool = AtomicBool::new(false);

macro_rules! wrappers {
    ($($name:ident $index:ident($($argument:ident: $type:ty),*);)*) => {
        $(unsafe extern "C" fn $name(buffer: usize, count: usize, datatype: Handle, $($argument: $type),*) -> c_int {
            type Entry = unsafe extern "C" fn(usize, usize, Handle, $($type),*) -> c_int;

            /// Out of line, so that the wrapper of a plain type is a test and a jump.
            #[inline(never)]
            unsafe extern "C" fn derived(buffer: usize, count: usize, datatype: Handle, $($argument: $type),*) -> c_int {
                // SAFETY: MPI has checked the arguments. ob1 keeps a reference to the stand-in's type for its request.
                unsafe {
                    let stand_in = guard(None, || StandIn::new(buffer, count, datatype));
                    let (buffer, datatype) = stand_in.as_ref().map_or((buffer, datatype), StandIn::buffer);
                    stock()(buffer, count, datatype, $($argument),*)
                }
            }

            #[inline(always)]
            fn stock() -> Entry {
                // SAFETY: it is the entry that this wrapper has replaced.
                unsafe { std::mem::transmute::<usize, Entry>(STOCK[$index].load(Relaxed)) }
            }

            // SAFETY: the arguments are the entry's own. An empty message may come without a datatype.
            unsafe {
                let entry = if count == 0 || datatype.is_plain() { stock() } else { derived };
                entry(buffer, count, datatype, $($argument),*)
            }
        })*

        fn wrap(entries: &mut [usize; ENTRIES]) {
            $(STOCK[$index].store(std::mem::replace(&mut entries[$index], $name as *const () as usize), Relaxed);)*
        }
    };
}

wrappers! {
    irecv_init IRECV_INIT(source: c_int, tag: c_int, communicator: usize, request: usize);
    irecv IRECV(source: c_int, tag: c_int, communicator: usize, request: usize);
    recv RECV(source: c_int, tag: c_int, communicator: usize, status: usize);
    isend_init ISEND_INIT(target: c_int, tag: c_int, mode: c_int, communicator: usize, request: usize);
    isend ISEND(target: c_int, tag: c_int, mode: c_int, communicator: usize, request: usize);
    send SEND(target: c_int, tag: c_int, mode: c_int, communicator: usize);
    imrecv IMRECV(message: usize, request: usize);
    mrecv MRECV(message: usize, status: usize);
}

/// Whether ob1 carries the messages. The selected PML's name does not say, since pml/monitoring and vprotocol change it.
pub fn is_ob1() -> bool {
    IS_OB1.load(Relaxed)
}

pub fn forget_ob1() {
    [&EXPECTS_OB1, &IS_OB1].into_iter().for_each(|flag| flag.store(false, Relaxed));
}

/// Has ferry hear of each communicator before its collectives are selected.
///
/// # Safety
/// Called inside MPI_Init, after the PML has been selected and before it meets a communicator.
pub unsafe fn watch_communicators() {
    HAS_MET_COMM.store(false, Relaxed);

    // SAFETY: the caller's promise means that nothing else uses the table.
    STOCK_ADD_COMM.replace(unsafe { &mut *ompi::coll::mpi().add_comm_entry() }, add_comm);
}

unsafe extern "C" fn add_comm(comm: usize) -> c_int {
    guard((), || {
        if !HAS_MET_COMM.swap(true, Relaxed) {
            note_selection();
        }
        // SAFETY: the communicator is being set up.
        unsafe { super::coll::before_selection(comm) };
    });
    // SAFETY: the entry's own argument.
    STOCK_ADD_COMM.get().map_or(ompi::abi::ERROR, |stock| unsafe { stock(comm) })
}

/// Tells the user if messages are not ferry's to move.
fn note_selection() {
    let Some((ompi, name)) = ompi::get().and_then(|ompi| Some((ompi, ompi.selected_pml()?))) else { return };
    if is_ob1() || name == c"ob1" {
        return;
    }
    support::declare_as_stock_would(ompi);
    if ompi::launch_rank() == 0 {
        let name = name.to_string_lossy();
        warn!(
            "point-to-point messages are left to pml/{name}, which must handle device buffers itself. ferry moves them under --mca pml ob1."
        );
    }
}

/// Selecting the PML overwrites its table, so the wrappers go in at the first `add_procs` of the `self` BTL after that.
///
/// # Safety
/// Called inside MPI_Init, before the PML is selected.
pub unsafe fn wrap_once_selected(ompi: &Ompi) {
    // SAFETY: the caller's promise means that nothing else uses the module.
    if let Some(entry) = ompi.btl_module(c"self").map(|module| unsafe { (*module).add_procs() }) {
        STOCK_ADD_PROCS.replace(entry, add_procs);
        EXPECTS_OB1.store(true, Relaxed);
    }
}

unsafe extern "C" fn add_procs(module: *mut Module, count: usize, procs: usize, ends: usize, reached: usize) -> c_int {
    let Some(stock) = STOCK_ADD_PROCS.get() else { return ompi::abi::ERROR };
    // SAFETY: with ob1 this is inside MPI_Init, so no message is under way. The arguments are the entry's own.
    unsafe {
        *(*module).add_procs() = stock;
        guard(None, || {
            let ompi = ompi::get().filter(|_| EXPECTS_OB1.load(Relaxed))?;
            IS_OB1.store(true, Relaxed);
            wrap(&mut *ompi.pml_entries());
            partitions::wrap(ompi);
            Some(())
        });
        stock(module, count, procs, ends, reached)
    }
}
