//! Progress and communicators.

use super::{Outcome, Type, Win, checked, mpi};
use crate::ompi::coll::request::MPI_UNDEFINED;
use bytemuck::Pod;
use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering::Acquire};

const TYPE_SHARED: c_int = 0;
const FORTRAN_INFO_NULL: c_int = 0;
const FORTRAN_ERRORS_RETURN: c_int = 2;

pub fn progress() {
    (mpi().progress)();
}

/// Makes progress until nothing is waiting.
pub fn drain() {
    // Other traffic may never pause.
    const MOST_ROUNDS: usize = 1 << 16;
    (0..MOST_ROUNDS).find(|_| (mpi().progress)() <= 0);
}

/// Whether MPI calls fail by now. Open MPI frees the windows that are left only after that.
pub fn has_ended() -> bool {
    // Only the count of sessions tells of a program without MPI_Init, but a build may hide it.
    if let Some(sessions) = mpi().symbol("ompi_instance_count") {
        // SAFETY: it is an int that Open MPI changes atomically.
        return unsafe { AtomicI32::from_ptr(sessions.cast()) }.load(Acquire) == 0;
    }
    let mut is_finalized = 0;
    (mpi().finalized)(&mut is_finalized);
    is_finalized != 0
}

/// A live `MPI_Comm`.
#[derive(Clone, Copy)]
pub struct Comm(pub(super) usize);

impl Comm {
    /// # Safety
    /// The communicator outlives the value.
    pub unsafe fn new(handle: usize) -> Comm {
        Comm(handle)
    }

    fn number(self, query: unsafe extern "C" fn(usize, &mut c_int) -> c_int) -> c_int {
        let mut number = 0;
        // SAFETY: the communicator is live.
        unsafe { query(self.0, &mut number) };
        number
    }

    pub fn rank(self) -> c_int {
        self.number(mpi().comm_rank)
    }

    pub fn size(self) -> usize {
        self.number(mpi().comm_size) as usize
    }

    /// The same ranks in a communicator that returns its errors. A split, unlike a dup, calls no attribute's callback.
    pub fn private_copy(self) -> Outcome<Comm> {
        let mut copy = 0;
        // SAFETY: both communicators are live.
        unsafe {
            checked((mpi().comm_split)(self.0, 0, 0, &mut copy))?;
            checked((mpi().comm_set_errhandler)(copy, (mpi().errhandler_f2c)(FORTRAN_ERRORS_RETURN)))
                .and(Ok(Comm(copy)))
        }
    }

    pub fn handle(self) -> usize {
        self.0
    }

    /// The ranks that join, in their order.
    pub fn subset(self, joins: bool) -> Outcome<Option<Comm>> {
        let mut subset = Comm(0);
        // SAFETY: the communicator is live.
        checked(unsafe { (mpi().comm_split)(self.0, if joins { 0 } else { MPI_UNDEFINED }, 0, &mut subset.0) })?;
        Ok(joins.then_some(subset))
    }

    pub fn split_by_node(self) -> Outcome<Comm> {
        let (mut node, no_info) = (Comm(0), (mpi().info_f2c)(FORTRAN_INFO_NULL));
        // SAFETY: the communicator is live.
        checked(unsafe { (mpi().comm_split_type)(self.0, TYPE_SHARED, 0, no_info, &mut node.0) }).and(Ok(node))
    }

    /// As `gather_all`, from the ranks on this rank's node.
    pub fn gather_on_node<Plain: Pod>(self, own: Plain) -> Outcome<Vec<Plain>> {
        let node = self.split_by_node()?;
        let values = node.gather_all(own);
        // SAFETY: it is not used again.
        unsafe { node.free() }.and(values)
    }

    /// # Safety
    /// It is one of ferry's own, and is not used again.
    pub unsafe fn free(mut self) -> Outcome {
        // SAFETY: the caller's promise.
        checked(unsafe { (mpi().comm_free)(&mut self.0) })
    }

    pub fn barrier(self) -> Outcome {
        // SAFETY: the communicator is live.
        checked(unsafe { (mpi().barrier)(self.0) })
    }

    pub fn gather_all<Plain: Pod>(self, own: Plain) -> Outcome<Vec<Plain>> {
        let mut all = vec![own; self.size()];
        let (bytes, byte) = (size_of::<Plain>() as c_int, Type::byte().0);
        let (from, to) = ((&raw const own) as usize, all.as_mut_ptr() as usize);
        // SAFETY: there is room for a value from each rank, and any bytes are one.
        checked(unsafe { (mpi().allgather)(from, bytes, byte, to, bytes, byte, self.0) }).and(Ok(all))
    }

    /// A window of host memory whose unit is a byte, and this rank's base in it.
    pub fn allocate_window(self, bytes: usize) -> Outcome<(Win, usize)> {
        let (mut win, mut base) = (0, 0);
        // SAFETY: the communicator is live.
        checked(unsafe {
            (mpi().win_allocate)(bytes, 1, (mpi().info_f2c)(FORTRAN_INFO_NULL), self.0, &mut base, &mut win)
        })?;
        Ok((Win(win), base))
    }
}
