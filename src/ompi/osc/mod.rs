//! The `osc` framework: its tables, the stock components behind ferry's, and the MPI calls that windows need.

mod access;
mod calls;
mod data;
mod request;
mod stock;
mod table;

pub use super::datatype::Type;
pub use access::{Access, Kind, Operator};
pub use calls::{Comm, drain, has_ended, progress};
pub use data::Data;
pub use request::{COMPLETE_OFFSET, Listener, Requests, RmaRequest};
pub use stock::{Creation, FLAVOR_CREATE, FLAVOR_DYNAMIC, MODULE_FROM_END, Stock, Win};
pub use table::{Count, OscComponent, Table, framework_version};

pub use super::coll::{MPI_ERR_NO_MEM, Outcome, checked};

use super::abi::ERR_NOT_AVAILABLE;
use super::coll::mpi;
use std::ffi::c_int;

pub const ERR_BUFFER: c_int = 1;
pub const ERR_COUNT: c_int = 2;
pub const ERR_TYPE: c_int = 3;
pub const ERR_RANK: c_int = 6;
pub const ERR_OP: c_int = 10;
pub const ERR_TRUNCATE: c_int = 15;
pub const ERR_RMA_RANGE: c_int = 68;
pub const ERR_RMA_ATTACH: c_int = 69;

/// For a message that a peer waits for. That cannot be told of the error, and would hang.
pub fn end_job(code: c_int) -> ! {
    crate::warn!("ending the job: a window's message failed with MPI error {code}. Check host memory and the network.");
    std::process::abort()
}
