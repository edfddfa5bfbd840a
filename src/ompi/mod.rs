//! Open MPI as seen from outside. Only this module knows an offset or a version of it.

pub mod abi;
pub mod btl;
pub mod coll;
pub mod datatype;
pub mod file;
pub mod framework;
pub mod interposed;
mod library;
pub mod mtl;
pub mod ob1;
pub mod object;
mod op;
pub mod osc;
pub mod parameters;
pub mod part;
pub mod pieces;
pub mod pml;
pub mod process;
pub mod progress;
mod release;
pub mod ucx;

pub use library::{Ompi, get, is_loaded};
pub use release::Release;

/// This process's rank in its job, as the launcher gave it. It is known before MPI_Init and after MPI_Finalize.
pub fn launch_rank() -> u32 {
    std::env::var("PMIX_RANK").ok().and_then(|rank| rank.parse().ok()).unwrap_or(0)
}

/// How many ranks the launcher has started on this node. If it does not say, as many as a large node has GPUs.
pub fn ranks_on_node() -> usize {
    let count = |name| std::env::var(name).ok()?.split(['(', ',']).next()?.parse().ok();
    ["OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE"].into_iter().find_map(count).unwrap_or(8)
}
