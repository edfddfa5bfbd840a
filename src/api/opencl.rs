//! How an application tells ferry about its OpenCL contexts and their memory.

use super::{Code, Failure, Outcome, entry, handle, refused_as, required};
use crate::device::opencl::OpenCl;
use crate::device::{self, Devices, PciAddress};
use crate::loaded;
use std::ffi::c_void;

/// What OpenCL's handles point to. cbindgen.toml gives them their names in C.
pub enum ClContext {}
pub enum ClDevice {}
pub enum ClMem {}
pub enum ClEvent {}

pub(super) fn opencl() -> Outcome<&'static OpenCl> {
    OpenCl::get().map_err(refused_as(Code::Unavailable))
}

/// The OpenCL device for this rank: the one that `ferry run --bind-gpu` chose, else the ranks of a node take the
/// devices in turn. Devices without SVM are left out, and so are those that are not GPUs if any is.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_opencl_device(device: Option<&mut *mut ClDevice>) -> Code {
    entry("ferry_opencl_device", || {
        let (device, opencl) = (required(device, "device")?, opencl()?);
        let variable = |name| std::env::var(name).unwrap_or_default();
        let (count, bound) = (opencl.device_count()?, PciAddress::parse(&variable("FERRY_GPU")));
        let is_bound = |ordinal: &i32| opencl.describe(*ordinal).is_ok_and(|info| Some(info.pci) == bound);
        let in_turn = variable("OMPI_COMM_WORLD_LOCAL_RANK").parse().unwrap_or(0i32).checked_rem(count);
        let none = || Failure(Code::Unavailable, "no OpenCL device has SVM. `ferry doctor` lists what there is".into());
        *device = opencl.hardware((0..count).find(is_bound).or(in_turn).ok_or_else(none)?)?.id as _;
        Ok(())
    })
}

/// Lets ferry use a context and its devices, before or after MPI_Init. USM of the context is device memory from then
/// on, and SVM once it is registered. Attaching it again does nothing.
///
/// # Safety
/// `context` is live or null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_opencl_attach(context: *mut ClContext) -> Code {
    entry("ferry_opencl_attach", || {
        let (context, opencl) = (handle(context, "context")?, opencl()?);
        loaded::check_for_second_copy().map_err(|message| Failure(Code::Unavailable, message))?;
        device::adopt(opencl).map_err(refused_as(Code::Unavailable))?;
        // SAFETY: the caller's promise.
        unsafe { opencl.attach(context) }.map_err(refused_as(Code::Unavailable))
    })
}

/// Forgets a context and its ranges, and releases all that ferry made in it. No MPI call or copy may be using it.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_opencl_detach(context: *mut ClContext) -> Code {
    entry("ferry_opencl_detach", || {
        opencl()?.detach(handle(context, "context")?).map_err(refused_as(Code::InvalidArgument))
    })
}

/// Makes an allocation of clSVMAlloc device memory to MPI. `device` does ferry's work on it; null means the first
/// of the context.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_opencl_register(
    context: *mut ClContext,
    device: *mut ClDevice,
    base: *mut c_void,
    bytes: usize,
) -> Code {
    entry("ferry_opencl_register", || {
        let (context, base) = (handle(context, "context")?, handle(base, "base")?);
        opencl()?.register(context, device as usize, base, bytes).map_err(refused_as(Code::InvalidArgument))
    })
}

/// Call it before clSVMFree.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_opencl_unregister(base: *mut c_void) -> Code {
    entry("ferry_opencl_unregister", || {
        opencl()?.unregister(handle(base, "base")?).map_err(refused_as(Code::InvalidArgument))
    })
}
