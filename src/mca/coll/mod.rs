//! The coll component. Its module sits above the stock ones on every communicator.

mod by_node;
mod communicator;
mod copies;
mod movement;
mod ordered;
pub mod tasks;
mod typed;

use super::keys;
use super::{component, guard, guard_or_abort, support};
use crate::ompi::abi::{ERR_NOT_AVAILABLE, ERROR, Object, SUCCESS};
use crate::ompi::coll::preference::{self, Original};
use crate::ompi::coll::{Call, CollComponent, Form, Handler, Stock, framework_version, module_class, mpi};
use crate::ompi::{interposed, object::Subclass};
use crate::{ompi, settings, warn};
use communicator::Communicator;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Mutable only so that it lies in writable memory, as Open MPI expects of a component.
#[unsafe(export_name = "mca_coll_ferry_component")]
pub static mut COMPONENT: CollComponent = CollComponent::new(register, init, query, close);

static MODULE: Subclass<OnceLock<Communicator>> = Subclass::new(interposed::COLL_MODULE_CLASS);

/// Of the communicators whose collectives are about to be selected.
static PREFERENCES: Mutex<BTreeMap<usize, Original>> = Mutex::new(BTreeMap::new());
static HAS_MET_COMM: AtomicBool = AtomicBool::new(false);

extern "C" fn register() -> c_int {
    if guard(None, ompi::get).is_none() {
        return ERR_NOT_AVAILABLE;
    }
    // SAFETY: Open MPI registers components on one thread, and reads the version afterwards.
    unsafe { COMPONENT.base.framework_version = framework_version() };
    SUCCESS
}

extern "C" fn init(_has_progress_threads: bool, _has_threads: bool) -> c_int {
    if component::is_selected() {
        guard((), component::note_transports);
        HAS_MET_COMM.store(false, Relaxed);
        // SAFETY: this is inside MPI_Init, after the PML has been selected and before it meets a communicator.
        guard((), || interposed::ADD_COMM.replace(unsafe { &mut (*mpi().pml).add_comm }, add_comm));
    }
    if is_on() { SUCCESS } else { ERR_NOT_AVAILABLE }
}

fn is_on() -> bool {
    component::is_selected() && settings::COLL_PRIORITY.is_on()
}

/// Open MPI calls it for each communicator before its collectives are selected.
unsafe extern "C" fn add_comm(comm: usize) -> c_int {
    guard((), || {
        if !HAS_MET_COMM.swap(true, Relaxed) {
            support::note_pml();
        }
        // SAFETY: the communicator is being set up.
        is_on().then(|| unsafe { keys::subscribe(comm) });
        // SAFETY: as above.
        PREFERENCES.lock().extend(is_on().then(|| Some((comm, unsafe { preference::prefer_ferry(comm) }?))).flatten());
    });
    // SAFETY: this function has replaced that one, and the argument is its own.
    unsafe { interposed::ADD_COMM.stock()(comm) }
}

extern "C" fn close() -> c_int {
    guard((), tasks::shut_down);
    SUCCESS
}

extern "C" fn query(comm: usize, priority: &mut c_int) -> *mut Object {
    *priority = settings::COLL_PRIORITY.get() as c_int;
    let create = || {
        if let Some(original) = PREFERENCES.lock().remove(&comm) {
            // SAFETY: Open MPI asks each component once, when it has read the key.
            unsafe { preference::restore(comm, original) };
        }
        let Some(class) = module_class() else {
            warn!(
                "reductions on device buffers will not work: this build's collectives are unknown. Use a release of Open MPI."
            );
            return None;
        };
        // SAFETY: that is the class of modules.
        unsafe { MODULE.create(mpi(), class, OnceLock::new()).inspect(|module| Stock::await_enabling(*module, enable)) }
    };
    guard(None, create).unwrap_or(null_mut())
}

unsafe extern "C" fn enable(module: *mut Object, comm: usize) -> c_int {
    // SAFETY: the module is the one that `query` made for this communicator.
    let install = || unsafe {
        MODULE.value(module)?.set(Communicator::new(comm, Stock::displace::<Entries>(module, comm)?)).ok()
    };
    guard(None, install).map_or(ERROR, |()| SUCCESS)
}

struct Entries;

impl Handler for Entries {
    #[inline(always)]
    unsafe fn handle(module: *mut Object, arguments: impl Fn() -> (Call, Form)) -> c_int {
        guard_or_abort(|| {
            // SAFETY: the caller's promise. The communicator keeps the module alive.
            unsafe { MODULE.value(module).and_then(OnceLock::get).expect("the module is enabled").handle(arguments) }
        })
    }
}
