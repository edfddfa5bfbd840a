//! Gets ferry's coll and osc components selected wherever its accelerator is loaded. Without them a device buffer would
//! crash a reduction or a window, and sites' lists of components were written before they had ferry.

use super::{coll, guard, osc, site};
use crate::ompi::abi::{Component, SUCCESS};
use crate::ompi::{self, Ompi};
use crate::ompi::{framework::Register, interposed::FRAMEWORK_REGISTER};
use std::ffi::c_int;
use std::sync::Once;

/// Each with whether a list may exclude ferry by name. `coll_priority=0` is the way to do without its collectives.
const FRAMEWORKS: [(&str, bool); 2] = [("ompi_coll_base_framework", false), ("ompi_osc_base_framework", true)];

/// Call before those frameworks are registered. Once is enough, since Open MPI's own library is never unloaded.
pub fn join(ompi: &Ompi) {
    static JOINED: Once = Once::new();
    // SAFETY: Open MPI registers frameworks on one thread, and the components are statics.
    let join = |index: usize, component: *const Component, own: Register| unsafe {
        ompi.build_in(FRAMEWORKS[index].0, component);
        if let Some(framework) = ompi.framework(FRAMEWORKS[index].0) {
            FRAMEWORK_REGISTER[index].replace(&mut (*framework).register, Some(own));
        }
    };
    JOINED.call_once(|| {
        join(0, (&raw const coll::COMPONENT).cast(), register::<0>);
        join(1, (&raw const osc::COMPONENT).cast(), register::<1>);
        site::join(ompi);
    });
}

unsafe extern "C" fn register<const INDEX: usize>(flags: c_int) -> c_int {
    let (name, may_exclude) = FRAMEWORKS[INDEX];
    // SAFETY: this is that framework's `register`.
    guard(None, || ompi::get()?.framework(name).map(|framework| unsafe { (*framework).select_ferry(may_exclude) }));
    // SAFETY: this function has replaced that one, and the argument is its own.
    unsafe { FRAMEWORK_REGISTER[INDEX].stock().map_or(SUCCESS, |stock| stock(flags)) }
}
