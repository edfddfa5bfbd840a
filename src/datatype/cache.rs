//! The layouts of the datatypes that have met device memory. Each dies with its type.

use super::Layout;
use crate::ompi::datatype::{Handle, MOST_DEPTH, Obituary};
use crate::{explain, ompi, stats};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::sync::Arc;

/// `None` remembers a type that is too deep.
static LAYOUTS: Mutex<FxHashMap<Handle, Option<Arc<Layout>>>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));
static OBITUARY: Obituary = Obituary::new(forget);

unsafe extern "C" fn forget(datatype: *mut ompi::abi::Object) {
    LAYOUTS.lock().remove(&Handle(datatype as usize));
}

/// The layout of any datatype, or `None` if it is nested too deeply. It makes no MPI call.
///
/// # Safety
/// The handle is that of a committed datatype.
pub unsafe fn layout_of(datatype: Handle) -> Option<Arc<Layout>> {
    let ompi = ompi::get()?;
    let work_out = || {
        stats::LAYOUTS.add(1);
        // SAFETY: the caller's promise.
        let (parts, extent) = unsafe {
            OBITUARY.subscribe(ompi, datatype);
            (datatype.parts(ompi), datatype.extent())
        };
        if parts.is_none() {
            explain!("a datatype of more than {MOST_DEPTH} nested loops is left to Open MPI");
        }
        Some(Arc::new(Layout::new(parts?, extent)))
    };
    LAYOUTS.lock().entry(datatype).or_insert_with(work_out).clone()
}
