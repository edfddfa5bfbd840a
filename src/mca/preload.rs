//! Gets ferry into an Open MPI that was built without dlopen, and so loads no component files.
//!
//! A job has this library in LD_PRELOAD. MPI_Init, MPI_Session_init, MPI_T_init_thread and ompi_info all start with
//! `opal_init_util`, so the one below runs first however late libmpi is loaded, as it is in Python.

use super::{accelerator, guard};
use crate::ompi::abi::ERROR;
use crate::{loaded, ompi};
use std::ffi::{c_int, c_void};
use std::sync::Once;

fn add_components() {
    // Open MPI's compiler wrappers come here too.
    let Some(ompi) = ompi::is_loaded().then(ompi::get).flatten() else { return };
    // SAFETY: no framework is registered before OPAL starts, and the component is a static. It adds the other two.
    unsafe { ompi.build_in("opal_accelerator_base_framework", (&raw const accelerator::COMPONENT).cast()) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opal_init_util(argc: *mut c_int, argv: *mut c_void) -> c_int {
    type Start = unsafe extern "C" fn(*mut c_int, *mut c_void) -> c_int;
    static ADDED: Once = Once::new();
    guard(ERROR, || {
        ADDED.call_once(add_components);
        // RTLD_NEXT would miss a library that was loaded with RTLD_LOCAL.
        let Some((opal, _)) = loaded::library("libopen-pal") else {
            crate::warn!("this process has no libopen-pal, so ferry cannot be preloaded. Take it out of LD_PRELOAD.");
            return ERROR;
        };
        // SAFETY: that is the function's signature, and the arguments are its caller's.
        unsafe { opal.get::<Start>(b"opal_init_util").map_or(ERROR, |start| start(argc, argv)) }
    })
}
