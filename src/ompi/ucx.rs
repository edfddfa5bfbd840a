//! Which device memory the UCX under pml/ucx can send from.

use super::{Ompi, library, pml};
use crate::device::Backend;
use crate::loaded;
use std::ffi::c_int;

/// `ucp_context_attr_t`, with room for what later releases add.
#[derive(Default)]
#[repr(C)]
pub struct Attributes {
    pub wanted: u64,
    request_size_and_thread_mode: [usize; 2],
    pub memory_types: u64,
    rest: [u64; 16],
}

pub const MEMORY_TYPES: u64 = 1 << 2;
/// The bits of plain and of managed memory.
pub const CUDA_MEMORY: u64 = 0b110;
pub const ROCM_MEMORY: u64 = 0b11000;

impl Ompi {
    /// # Safety
    /// The module is pml/ucx's, and has been started.
    pub unsafe fn ucx_takes(&self, module: *const pml::Table, backend: Backend) -> bool {
        type Query = unsafe extern "C" fn(usize, &mut Attributes) -> c_int;
        let needed = match backend {
            Backend::Hip => ROCM_MEMORY,
            Backend::Cuda => CUDA_MEMORY,
            Backend::OpenCl => return false,
        };
        let mut attributes = Attributes { wanted: MEMORY_TYPES, ..Attributes::default() };
        let Some((ucp, _)) = loaded::library("libucp") else { return false };
        // SAFETY: the module's context follows its table. A failure leaves the types empty.
        unsafe {
            let context = *module.byte_add(library::symbol_size(self.pml.cast())).cast::<usize>();
            ucp.get::<Query>(b"ucp_context_query").into_iter().for_each(|query| _ = query(context, &mut attributes));
        }
        attributes.memory_types & needed == needed
    }
}
