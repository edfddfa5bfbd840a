//! The accelerator component's life: registration, selection and finalize.

use super::{accelerator, guard, messages, network};
use crate::ompi::Release;
use crate::ompi::abi::{AcceleratorComponent, Component, ERR_NOT_AVAILABLE, SUCCESS};
use crate::{device, ompi, report, settings, stats, transport};
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_SELECTED: AtomicBool = AtomicBool::new(false);
static HAD_HSA_STARTED: AtomicBool = AtomicBool::new(false);

/// Mutable only so that it lies in writable memory, as Open MPI expects of a component.
#[unsafe(export_name = "mca_accelerator_ferry_component")]
pub static mut COMPONENT: AcceleratorComponent = AcceleratorComponent {
    base: Component::new("opal", "accelerator", [1, 0, 0], register),
    data: [0; _],
    init,
    finalize,
};

extern "C" fn register() -> c_int {
    guard(None, || ompi::get().inspect(|ompi| super::frameworks::join(ompi)).map(ompi::parameters::register_all))
        .map_or(ERR_NOT_AVAILABLE, |()| SUCCESS)
}

/// ferry is selected even without a GPU, since the application may load its runtime later.
extern "C" fn init() -> *const c_void {
    guard((), || crate::loaded::check_for_twin().unwrap_or_else(|message| crate::warn!("{message}.")));
    HAD_HSA_STARTED.store(guard(false, device::has_hsa_started), Relaxed);
    transport::set_lender(messages::lend_node);
    IS_SELECTED.store(true, Relaxed);
    Release::current().pick((&raw const accelerator::MODULE).cast(), (&raw const accelerator::MODULE_6).cast())
}

/// Call once Open MPI has started its transports.
pub fn note_transports() {
    device::note_who_started_hsa(HAD_HSA_STARTED.load(Relaxed));
}

/// Whether ferry is Open MPI's accelerator.
pub fn is_selected() -> bool {
    IS_SELECTED.load(Relaxed)
}

extern "C" fn finalize(_: *mut c_void) {
    guard((), || {
        // Before the last mappings are closed, so that the count is of those closed while the job ran.
        if settings::STATS.is_on() {
            report::say(format_args!("{}", stats::line(ompi::launch_rank())));
        }
        network::shut_down();
        messages::shut_down();
    });
}
