//! What collectives need to know of a communicator, and references that keep it alive.

use super::mpi;
use crate::ompi::abi::Object;
use crate::ompi::object;

/// For an intercommunicator, its local group.
#[derive(Clone, Copy)]
pub struct Group {
    pub rank: usize,
    pub size: usize,
    pub is_inter: bool,
    pub spans_nodes: bool,
    /// A rank may die and the job go on, so ranks must wait for each other only through MPI.
    pub tolerates_faults: bool,
}

impl Group {
    pub const ALONE: Group = Group { rank: 0, size: 1, is_inter: false, spans_nodes: false, tolerates_faults: false };

    /// # Safety
    /// The communicator is live.
    pub unsafe fn of(comm: usize) -> Group {
        let (ompi, mut rank, mut size, mut is_inter, mut group) = (mpi(), 0, 0, 0, 0);
        // SAFETY: the caller's promise. A build with fault tolerance has that flag.
        unsafe {
            (ompi.comm_rank)(comm, &mut rank);
            (ompi.comm_size)(comm, &mut size);
            (ompi.comm_test_inter)(comm, &mut is_inter);
            (ompi.comm_group)(comm, &mut group);
            let spans_nodes = (ompi.group_has_remote_peers)(group);
            (ompi.group_free)(&mut group);
            let tolerates_faults = ompi.symbol("ompi_ftmpi_enabled").is_some_and(|flag| *flag.cast::<bool>());
            Group { rank: rank as usize, size: size as usize, is_inter: is_inter != 0, spans_nodes, tolerates_faults }
        }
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
