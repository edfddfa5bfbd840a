//! How an application learns that MPI takes its device buffers: MPIX_Query_*_support, and MPI 4.1's memory kinds.

use super::guard;
use crate::device::{self, Backend};
use crate::ompi::Ompi;
use crate::ompi::abi::MemoryKind;
use std::mem::MaybeUninit;

/// Called once the BTLs are chosen, since smcuda outbids sm under an accelerator named cuda.
pub fn declare(ompi: &Ompi) {
    if let Some(backend) = device::expected_backend() {
        ompi.declare_support(backend);
    }
}

/// For another PML, which decides by the accelerator's name how to register device memory. Whether it can is not
/// ferry's to promise, so this only stands in for an accelerator that the build has of its own.
pub fn declare_as_stock_would(ompi: &Ompi) {
    if let Some(backend) = device::expected_backend().filter(|backend| ompi.was_built_for(*backend)) {
        ompi.declare_support(backend);
        ompi.take_stock_name(backend);
    }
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
