//! MPI's buffers and datatypes, as the engine takes them.

mod cache;
mod elements;
mod host_copy;

pub use cache::layout_of;
pub use elements::{Elements, Packed};
pub use host_copy::HostCopy;
