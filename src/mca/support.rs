//! How an application learns that MPI takes its device buffers: MPIX_Query_*_support, and MPI 4.1's memory kinds.

use super::{component, guard, site};
use crate::device::{self, Backend};
use crate::ompi::abi::MemoryKind;
use crate::ompi::{self, Ompi};
use crate::{explain, loaded, settings, warn};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

/// Called once the BTLs are chosen, since smcuda outbids sm under an accelerator named cuda.
pub fn declare(ompi: &Ompi) {
    if let Some(backend) = device::expected_backend() {
        ompi.declare_support(backend);
    }
}

/// For another PML, which decides by the accelerator's name how to register device memory. Whether it can is not
/// ferry's to promise, so this only stands in for an accelerator that the build has of its own.
fn declare_as_stock_would(ompi: &Ompi) {
    if let Some(backend) = device::expected_backend().filter(|backend| ompi.was_built_for(*backend)) {
        ompi.declare_support(backend);
        ompi.take_stock_name(backend);
    }
}

/// Builds look for these flags in ompi_info's output. In a job they say what Open MPI's own code can do.
pub fn declare_to_ompi_info(ompi: &Ompi) {
    if std::env::current_exe().is_ok_and(|program| program.ends_with("ompi_info")) {
        device::expected_backend().inspect(|backend| ompi.declare_built_for(*backend));
    }
}

/// Before MPI_Init, Open MPI says no, since it has no accelerator yet.
fn query(name: &str, backend: Backend) -> c_int {
    let setting = |name: &str| std::env::var(format!("OMPI_MCA_accelerator{name}")).unwrap_or_default();
    if !component::is_selected() && setting("").trim() == "ferry" {
        // A bad value gets its message in MPI_Init.
        let _ = settings::BACKEND.set(&setting("_ferry_backend"));
        return (device::expected_backend() == Some(backend)).into();
    }
    // SAFETY: both functions have this type.
    let call = |stock| unsafe { std::mem::transmute::<*mut c_void, extern "C" fn() -> c_int>(stock) }();
    loaded::next_definition(name, "libmpi").map_or(0, call)
}

#[unsafe(no_mangle)]
extern "C" fn MPIX_Query_cuda_support() -> c_int {
    guard(0, || query("MPIX_Query_cuda_support", Backend::Cuda))
}

#[unsafe(no_mangle)]
extern "C" fn MPIX_Query_rocm_support() -> c_int {
    guard(0, || query("MPIX_Query_rocm_support", Backend::Hip))
}

/// Open MPI asks every accelerator for a kind. With no GPU, and for OpenCL, which MPI has no name for, it gets one that no request can name.
pub extern "C" fn get_memkind(kind: Option<&mut MaybeUninit<MemoryKind>>) {
    let name = match guard(None, device::expected_backend) {
        Some(Backend::Hip) => c"rocm",
        Some(Backend::Cuda) => c"cuda",
        Some(Backend::OpenCl) | None => c"",
    };
    // SAFETY: they are C strings. Open MPI frees the copies.
    let [name, restrictors @ ..] =
        [name, c"host", c"device", c"managed"].map(|text| unsafe { libc::strdup(text.as_ptr()) });
    if let Some(kind) = kind {
        kind.write(MemoryKind { name, is_unrestricted: false, restrictor_count: 3, restrictors });
    }
}

/// Tells the user if messages are not ferry's to move, and under `verbose` what carries them between nodes.
pub fn note_pml() {
    let Some((ompi, name)) = ompi::get().and_then(|ompi| Some((ompi, ompi.selected_pml()?))) else { return };
    let is_ob1 = component::is_ob1() || name == c"ob1";
    if !is_ob1 {
        declare_as_stock_would(ompi);
    }
    // mtl/ofi registers device memory by that name.
    device::expected_backend()
        .filter(|backend| site::mtl_takes(*backend))
        .inspect(|backend| ompi.take_stock_name(*backend));
    match name.to_string_lossy() {
        _ if ompi::launch_rank() != 0 => {}
        _ if is_ob1 => explain!("between nodes: {}", site::describe(ompi)),
        name => warn!(
            "point-to-point messages are left to pml/{name}, which must handle device buffers itself. ferry moves those \
             within a node if accelerator_ferry_beside_pml is 1, and the list of BTLs has self and sm."
        ),
    }
}
