//! The globals through which Open MPI finds components, and says which accelerator it has.

use super::abi::{Component, padded};
use super::{Ompi, Release};
use crate::device::Backend;
use std::ffi::c_void;

/// The front of `mca_base_framework_t`.
#[repr(C)]
pub struct Framework {
    names_functions_and_counts: [usize; 7],
    /// Ends in null. In 5.0 an entry points to a component, and in 6.0 to a pointer to one.
    pub built_in: *const *const c_void,
}

fn stock_name(backend: Backend) -> Option<&'static str> {
    match backend {
        Backend::Hip => Some("rocm"),
        Backend::Cuda => Some("cuda"),
        Backend::OpenCl => None,
    }
}

impl Ompi {
    /// Adds a component to those that were linked into a framework, which Open MPI opens without dlopen.
    ///
    /// # Safety
    /// `framework` names a framework that is not yet registered, and `component` is one of its kind that never goes away.
    pub unsafe fn build_in(&self, framework: &str, component: *const Component) {
        let Some(framework) = self.symbol(framework).map(<*mut c_void>::cast::<Framework>) else { return };
        let entry = match Release::current() {
            Release::V5 => component.cast(),
            Release::V6 => Box::into_raw(Box::new(component)).cast_const().cast(),
        };
        // SAFETY: the list ends in null, and the caller's promise means that nothing is reading it.
        unsafe {
            let stock = (*framework).built_in;
            let stock = (0..).map_while(|index| stock.as_ref().map(|_| *stock.add(index)).filter(|at| !at.is_null()));
            (*framework).built_in = stock.chain([entry, std::ptr::null()]).collect::<Vec<_>>().leak().as_ptr();
        }
    }

    /// Sets what MPIX_Query_rocm_support and MPIX_Query_cuda_support answer. The first reads two flags, and the second
    /// the name in Open MPI's copy of the selected component.
    pub fn declare_support(&self, backend: Backend) {
        match backend {
            Backend::Hip => {
                let flags = ["opal_rocm_runtime_initialized", "opal_built_with_rocm_support"];
                for flag in flags.into_iter().filter_map(|flag| self.symbol(flag)) {
                    // SAFETY: both are C bools.
                    unsafe { flag.cast::<bool>().write(true) };
                }
            }
            Backend::Cuda => self.take_stock_name(backend),
            Backend::OpenCl => {}
        }
    }

    /// Gives Open MPI's copy of the selected component the name of its own one for this back end.
    pub fn take_stock_name(&self, backend: Backend) {
        if let Some((selected, name)) = self.symbol("opal_accelerator_base_selected_component").zip(stock_name(backend))
        {
            // SAFETY: it is a whole component.
            unsafe { (*selected.cast::<Component>()).name = padded(name) };
        }
    }

    pub fn was_built_for(&self, backend: Backend) -> bool {
        let flag = stock_name(backend).and_then(|name| self.symbol(&format!("opal_built_with_{name}_support")));
        // SAFETY: it is a C bool.
        flag.is_some_and(|flag| unsafe { flag.cast::<bool>().read() })
    }
}
