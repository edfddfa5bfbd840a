//! MPI datatypes as layouts that a kernel can walk. docs/datatypes.md describes them.

mod array;
mod cache;
mod copy;
mod elements;
mod host_copy;
mod layout;
mod packer;
mod side;

pub use array::Array;
pub use cache::layout_of;
pub use copy::{End, copy};
pub use elements::{Elements, Packed};
pub use host_copy::HostCopy;
pub use layout::Layout;
pub use packer::Packer;
pub use side::Side;
