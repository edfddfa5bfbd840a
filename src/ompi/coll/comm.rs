//! What collectives need to know of a communicator, and references that keep it alive.

use super::mpi;
use crate::ompi::abi::Object;
use crate::ompi::object;
use std::ffi::c_int;

/// For an intercommunicator, its local group.
#[derive(Clone, Copy)]
pub struct Group {
    pub rank: usize,
    pub size: usize,
    /// The size of the group that it sends to.
    pub remote_size: usize,
    pub is_inter: bool,
    pub spans_nodes: bool,
    /// A rank may die and the job go on, so ranks must wait for each other only through MPI.
    pub tolerates_faults: bool,
}

impl Group {
    pub const ALONE: Group =
        Group { rank: 0, size: 1, remote_size: 1, is_inter: false, spans_nodes: false, tolerates_faults: false };

    /// # Safety
    /// The communicator is live.
    pub unsafe fn of(comm: usize) -> Group {
        let (ompi, mut group) = (mpi(), 0);
        // SAFETY: the caller's promise, and the flag is a bool.
        unsafe {
            let ask = |query: unsafe extern "C" fn(usize, &mut c_int) -> c_int| {
                let mut number = 0;
                query(comm, &mut number);
                number as usize
            };
            let (rank, size, is_inter) = (ask(ompi.comm_rank), ask(ompi.comm_size), ask(ompi.comm_test_inter) != 0);
            let remote_size = if is_inter { ask(ompi.comm_remote_size) } else { size };
            (ompi.comm_group)(comm, &mut group);
            let spans_nodes = (ompi.group_has_remote_peers)(group);
            (ompi.group_free)(&mut group);
            let tolerates_faults = ompi.symbol("ompi_ftmpi_enabled").is_some_and(|flag| *flag.cast::<bool>());
            Group { rank, size, remote_size, is_inter, spans_nodes, tolerates_faults }
        }
    }
}

pub const TOPOLOGY_CARTESIAN: c_int = 1;
pub const TOPOLOGY_GRAPH: c_int = 2;

/// To how many neighbours a rank sends, and from how many it receives.
///
/// # Safety
/// The communicator is live, and has a topology.
pub unsafe fn degrees(comm: usize, rank: usize) -> [usize; 2] {
    let (ompi, mut topology, mut sources, mut targets) = (mpi(), 0, 0, 0);
    // SAFETY: the caller's promise.
    unsafe {
        (ompi.topology)(comm, &mut topology);
        match topology {
            TOPOLOGY_CARTESIAN => (ompi.dimensions)(comm, &mut targets),
            TOPOLOGY_GRAPH => (ompi.graph_degree)(comm, rank as c_int, &mut targets),
            _ => (ompi.degrees)(comm, &mut sources, &mut targets, &mut 0),
        };
    }
    match topology {
        TOPOLOGY_CARTESIAN => [2 * targets; 2],
        TOPOLOGY_GRAPH => [targets; 2],
        _ => [targets, sources],
    }
    .map(|degree| degree as usize)
}

/// A reference to any of Open MPI's objects.
pub struct Retained(usize);

impl Retained {
    /// # Safety
    /// The object is live.
    pub unsafe fn new(handle: usize) -> Retained {
        // SAFETY: the caller's promise.
        unsafe { object::retain(handle as *mut Object) };
        Retained(handle)
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        // SAFETY: this is the reference that `new` took.
        unsafe { object::release(self.0 as *mut Object) };
    }
}
