//! The layouts of the datatypes that have met device memory. Each dies with its type.

use crate::engine::layout::Layout;
use crate::ompi::datatype::{FreeNotice, MOST_DEPTH, Type};
use crate::{explain, ompi, stats};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::sync::Arc;

/// `None` remembers a type that is too deep.
static LAYOUTS: Mutex<FxHashMap<usize, Option<Arc<Layout>>>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));
static FREE_NOTICE: FreeNotice = FreeNotice::new(forget);

unsafe extern "C" fn forget(datatype: *mut ompi::abi::Object) {
    LAYOUTS.lock().remove(&(datatype as usize));
}

/// The layout of any datatype, or `None` if it is nested too deeply. It makes no MPI call.
pub fn layout_of(datatype: Type) -> Option<Arc<Layout>> {
    if let Some(known) = LAYOUTS.lock().get(&datatype.address()) {
        return known.clone();
    }
    let ompi = ompi::get()?;
    let layout = datatype.parts(ompi).map(|parts| Arc::new(Layout::new(parts, datatype.extent())));
    let first_use = || {
        stats::LAYOUTS.add(1);
        // SAFETY: there is no other notice.
        unsafe { FREE_NOTICE.subscribe(ompi, datatype) };
        if layout.is_none() {
            explain!("a datatype of more than {MOST_DEPTH} nested loops is left to Open MPI");
        }
        layout
    };
    LAYOUTS.lock().entry(datatype.address()).or_insert_with(first_use).clone()
}
