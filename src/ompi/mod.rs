//! Open MPI as seen from outside. Only this module knows an offset or a version of it.

pub mod abi;
pub mod btl;
pub mod coll;
pub mod datatype;
pub mod file;
pub mod framework;
pub mod interposed;
mod library;
pub mod ob1;
pub mod object;
mod op;
pub mod osc;
pub mod parameters;
pub mod part;
pub mod pieces;
pub mod pml;
pub mod progress;
mod release;

pub use library::{Ompi, get, is_loaded};
pub use release::Release;

/// This process's rank in its job, as the launcher gave it. It is known before MPI_Init and after MPI_Finalize.
pub fn launch_rank() -> u32 {
    std::env::var("PMIX_RANK").ok().and_then(|rank| rank.parse().ok()).unwrap_or(0)
}
