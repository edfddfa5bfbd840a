//! The `osc` framework: its tables, the stock components behind ferry's, and the MPI calls that windows need.

mod access;
mod calls;
mod data;
mod promise;
mod stock;
mod table;

pub use access::{Access, Kind, Operator};
pub use calls::{COMPLETE_OFFSET, Comm, Requests, drain, has_ended, progress};
pub use data::{Data, HeldType, Type};
pub use promise::Promise;
pub use stock::{Creation, FLAVOR_CREATE, FLAVOR_DYNAMIC, MODULE_FROM_END, Stock, Win};
pub use table::{Count, OscComponent, Table, framework_version};

use super::Ompi;
use std::ffi::c_int;

/// An MPI error class, or one of Open MPI's own negative codes.
pub type Outcome<Value = ()> = Result<Value, c_int>;

pub const ERR_BUFFER: c_int = 1;
pub const ERR_COUNT: c_int = 2;
pub const ERR_OP: c_int = 10;
pub const ERR_TRUNCATE: c_int = 15;
pub const ERR_NO_MEM: c_int = 39;
pub const ERR_RMA_RANGE: c_int = 68;
pub const ERR_RMA_ATTACH: c_int = 69;

pub fn checked(code: c_int) -> Outcome {
    if code == super::abi::SUCCESS { Ok(()) } else { Err(code) }
}

#[inline]
fn mpi() -> &'static Ompi {
    super::get().expect("the osc component registers only with a known Open MPI")
}
