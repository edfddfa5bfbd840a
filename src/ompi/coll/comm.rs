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
    /// Its info says that MPI_UINT16_T is bfloat16.
    pub has_bfloat16: bool,
}

impl Group {
    pub const ALONE: Group = Group {
        rank: 0,
        size: 1,
        remote_size: 1,
        is_inter: false,
        spans_nodes: false,
        tolerates_faults: false,
        has_bfloat16: false,
    };

    /// # Safety
    /// The communicator is live.
    pub unsafe fn of(comm: usize) -> Group {
        let (ompi, mut group) = (mpi(), 0);
        // SAFETY: the caller's promise.
        unsafe {
            let ask = |query: unsafe extern "C" fn(usize, &mut c_int) -> c_int| {
                let mut number = 0;
                query(comm, &mut number);
                number as usize
            };
            let (rank, size, is_inter) = (ask(ompi.comm_rank), ask(ompi.comm_size), is_inter(comm));
            let remote_size = if is_inter { ask(ompi.comm_remote_size) } else { size };
            (ompi.comm_group)(comm, &mut group);
            let spans_nodes = (ompi.group_has_remote_peers)(group);
            (ompi.group_free)(&mut group);
            Group {
                rank,
                size,
                remote_size,
                is_inter,
                spans_nodes,
                tolerates_faults: tolerates_faults(),
                has_bfloat16: false,
            }
        }
    }
}

/// # Safety
/// The communicator is live, though it need not be active yet.
pub unsafe fn is_inter(comm: usize) -> bool {
    let mut is_inter = 0;
    // SAFETY: the caller's promise.
    unsafe { (mpi().comm_test_inter)(comm, &mut is_inter) };
    is_inter != 0
}

pub fn tolerates_faults() -> bool {
    // SAFETY: the flag is a bool.
    mpi().symbol("ompi_ftmpi_enabled").is_some_and(|flag| unsafe { *flag.cast::<bool>() })
}

/// # Safety
/// The communicator is live, and can send to that rank.
pub unsafe fn is_on_node(comm: usize, rank: c_int) -> bool {
    let (ompi, mut all, mut one) = (mpi(), 0, 0);
    // SAFETY: the caller's promise.
    unsafe {
        (if is_inter(comm) { ompi.remote_group } else { ompi.comm_group })(comm, &mut all);
        (ompi.group_of_ranks)(all, 1, &rank, &mut one);
        let is_remote = (ompi.group_has_remote_peers)(one);
        [all, one].iter_mut().for_each(|group| _ = (ompi.group_free)(group));
        !is_remote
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

/// The ranks to which a rank sends, those from which it receives, and whether they are a Cartesian grid's.
///
/// # Safety
/// As for `degrees`.
pub unsafe fn neighbors(comm: usize, rank: usize) -> ([Vec<c_int>; 2], bool) {
    let (ompi, mut topology) = (mpi(), 0);
    // SAFETY: the caller's promise, and each list has room for as many as the call is told.
    unsafe {
        let [mut targets, mut sources] = degrees(comm, rank).map(|degree| vec![0; degree]);
        let (out, into, mut weights) =
            (targets.len() as c_int, sources.len() as c_int, vec![0; 1 + targets.len().max(sources.len())]);
        (ompi.topology)(comm, &mut topology);
        match topology {
            TOPOLOGY_CARTESIAN => (0..)
                .zip(targets.as_chunks_mut().0)
                .for_each(|(dimension, [below, above])| _ = (ompi.shift)(comm, dimension, 1, below, above)),
            TOPOLOGY_GRAPH => _ = (ompi.graph_neighbors)(comm, rank as c_int, out, targets.as_mut_ptr()),
            _ => {
                let weights = weights.as_mut_ptr();
                (ompi.neighbors)(comm, into, sources.as_mut_ptr(), weights, out, targets.as_mut_ptr(), weights);
                return ([targets, sources], false);
            }
        }
        ([targets.clone(), targets], topology == TOPOLOGY_CARTESIAN)
    }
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
