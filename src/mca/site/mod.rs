//! Two PMLs in one process: ob1 and ferry serve the node, and the site's PML, ucx or cm, serves all other peers.
//!
//! Each pair of processes has one PML, whatever the size or memory of a message, so each keeps its order.

mod bounce;
mod call;
mod forward;
mod mtl;
mod peers;
mod pmls;
mod polling;
mod proxy;
mod queue;
mod remote;
mod router;
mod select;
mod wildcards;

pub use pmls::{describe, mtl_takes};
pub use router::restarts_through_top;
pub use select::join;

/// Returns whether anything has moved.
#[inline]
pub fn progress() -> bool {
    wildcards::progress() | forward::progress()
}

/// Sees each callback that ob1 gives the BTLs.
pub fn watch(tag: u8, callback: &mut crate::ompi::btl::ReceiveCallback) {
    if pmls::current().is_some() {
        polling::count_arrivals(tag, callback);
    }
}
