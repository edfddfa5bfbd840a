//! Gets ferry's coll and osc components selected wherever its accelerator is loaded. Without them a device buffer would
//! crash a reduction or a window, and sites' lists of components were written before they had ferry.

use super::{coll, guard, osc};
use crate::ompi::abi::{Component, SUCCESS};
use crate::ompi::framework::Register;
use crate::ompi::{self, Ompi};
use std::ffi::c_int;
use std::sync::OnceLock;

/// Each with whether a list may exclude ferry by name. `coll_priority=0` is the way to do without its collectives.
const FRAMEWORKS: [(&str, bool); 2] = [("ompi_coll_base_framework", false), ("ompi_osc_base_framework", true)];

/// The frameworks are in Open MPI's own library, which is never unloaded.
static STOCK: OnceLock<[Option<Register>; 2]> = OnceLock::new();

/// Call before those frameworks are registered.
pub fn join(ompi: &Ompi) {
    let own: [(*const Component, Register); 2] =
        [((&raw const coll::COMPONENT).cast(), register::<0>), ((&raw const osc::COMPONENT).cast(), register::<1>)];
    // SAFETY: Open MPI registers frameworks on one thread, and the components are statics.
    let join = |index: usize| unsafe {
        ompi.build_in(FRAMEWORKS[index].0, own[index].0);
        (*ompi.framework(FRAMEWORKS[index].0)?).register.replace(own[index].1)
    };
    STOCK.get_or_init(|| [0, 1].map(join));
}

unsafe extern "C" fn register<const INDEX: usize>(flags: c_int) -> c_int {
    let (name, may_exclude) = FRAMEWORKS[INDEX];
    // SAFETY: this is that framework's `register`.
    guard(None, || ompi::get()?.framework(name).map(|framework| unsafe { (*framework).select_ferry(may_exclude) }));
    // SAFETY: the entry's own argument.
    STOCK.get().and_then(|stock| stock[INDEX]).map_or(SUCCESS, |stock| unsafe { stock(flags) })
}
