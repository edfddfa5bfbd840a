//! The accelerator component: its tables, registration, selection and finalize.

mod entry;
mod events;
mod ipc;
mod memory;
mod streams;

use super::{component, frameworks, guard, progress, support};
use crate::device::{self, Backend};
use crate::ompi::{Release, abi::*};
use crate::trace;
use crate::{ompi, report, settings, stats};
use std::ffi::{c_int, c_void};

/// Mutable only so that it lies in writable memory, as Open MPI expects of a component.
#[unsafe(export_name = "mca_accelerator_ferry_component")]
pub static mut COMPONENT: AcceleratorComponent = AcceleratorComponent {
    base: Component::new("opal", "accelerator", [1, 0, 0], register),
    data: [0; _],
    init,
    finalize,
};

/// A table of the entries that every release has, and of those given.
macro_rules! module {
    ($Table:ident { $($entries:tt)* }) => { $Table {
        check_addr: memory::check_addr,
        create_stream: streams::create_stream,
        record_event: events::record_event,
        query_event: events::query_event,
        mem_copy_async: streams::mem_move_async,
        mem_copy: memory::mem_move,
        mem_move: memory::mem_move,
        mem_alloc: memory::mem_alloc,
        mem_release: memory::mem_release,
        get_address_range: memory::get_address_range,
        host_register: memory::host_register,
        host_unregister: memory::host_unregister,
        get_device: memory::get_device,
        get_device_pci_attr: memory::get_device_pci_attr,
        device_can_access_peer: memory::device_can_access_peer,
        get_buffer_id: memory::get_buffer_id,
        $($entries)*
    } };
}

static MODULE: AcceleratorModule = module!(AcceleratorModule { create_event: events::create_local_event });

static MODULE_6: AcceleratorModule6 = module!(AcceleratorModule6 {
    sync_stream: streams::sync_stream,
    create_event: events::create_event,
    wait_event: events::wait_event,
    mem_move_async: streams::mem_move_async,
    mem_alloc_stream: streams::mem_alloc_stream,
    mem_release_stream: streams::mem_release_stream,
    is_ipc_enabled: ipc::is_ipc_enabled,
    get_ipc_handle: ipc::get_ipc_handle,
    import_ipc_handle: ipc::import_ipc_handle,
    open_ipc_handle: ipc::open_ipc_handle,
    compare_ipc_handles: ipc::compare_ipc_handles,
    get_ipc_event_handle: ipc::get_ipc_event_handle,
    import_ipc_event_handle: ipc::import_ipc_event_handle,
    open_ipc_event_handle: ipc::open_ipc_event_handle,
    num_devices: memory::num_devices,
    get_mem_bw: memory::get_mem_bw,
    get_memkind: support::get_memkind,
});

extern "C" fn register() -> c_int {
    let register = |ompi| {
        frameworks::join(ompi);
        ompi::parameters::register_all(ompi);
        support::declare_to_ompi_info(ompi);
    };
    guard(None, || ompi::get().map(register)).map_or(ERR_NOT_AVAILABLE, |()| SUCCESS)
}

/// ferry is selected even without a GPU, since the application may load its runtime later.
extern "C" fn init() -> *const c_void {
    guard((), || crate::loaded::check_for_second_copy().unwrap_or_else(|message| crate::warn!("{message}.")));
    guard(None, ompi::get).inspect(|ompi| ompi.forget_closed_bml());
    ompi::progress::prepare(progress::progress);
    component::note_selection();
    settings::STATS.is_on().then(stats::start_counting);
    guard((), trace::start);
    Release::current().pick((&raw const MODULE).cast(), (&raw const MODULE_6).cast())
}

extern "C" fn finalize(_: *mut c_void) {
    guard((), || {
        // Before the last mappings are closed, so that the count is of those closed while the job ran.
        if settings::STATS.is_on() {
            report::say(format_args!("{}", stats::line(ompi::launch_rank())));
        }
        if settings::STATS.get() > 1 {
            report::say(format_args!("{}", trace::table(ompi::launch_rank())));
        }
        // OpenCL has no faster route.
        let backend = device::has_met_a_buffer().then(device::runtime).flatten().map(|runtime| runtime.backend());
        if let Some(backend) = backend.filter(|backend| *backend != Backend::OpenCl && ompi::launch_rank() == 0) {
            trace::slow::notice(backend == Backend::Hip).inspect(|notice| report::say(format_args!("{notice}")));
        }
        progress::shut_down();
        component::note_end();
    });
}
