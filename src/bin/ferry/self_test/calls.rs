//! The MPI calls that the self-test needs beyond those of the benchmarks. Elements are 32-bit, and reductions add them.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use anyhow::Result;
use libloading::os::unix::Library;

use crate::bench::gpu::Span;
use crate::bench::mpi::{Handle, Mpi, calls, check};

calls! {
    allreduce = "MPI_Allreduce"(u64, u64, c_int, Handle, Handle, Handle);
    iallreduce = "MPI_Iallreduce"(u64, u64, c_int, Handle, Handle, Handle, *mut Handle);
    reduce = "MPI_Reduce"(u64, u64, c_int, Handle, Handle, c_int, Handle);
    reduce_scatter = "MPI_Reduce_scatter_block"(u64, u64, c_int, Handle, Handle, Handle);
    scan = "MPI_Scan"(u64, u64, c_int, Handle, Handle, Handle);
    bcast = "MPI_Bcast"(u64, c_int, Handle, c_int, Handle);
    allgather = "MPI_Allgather"(u64, c_int, Handle, u64, c_int, Handle, Handle);
    gather = "MPI_Gather"(u64, c_int, Handle, u64, c_int, Handle, c_int, Handle);
    alltoall = "MPI_Alltoall"(u64, c_int, Handle, u64, c_int, Handle, Handle);
    wait = "MPI_Wait"(*mut Handle, *mut c_void);
    win_create = "MPI_Win_create"(u64, usize, c_int, Handle, Handle, *mut Handle);
    win_fence = "MPI_Win_fence"(c_int, Handle);
    win_free = "MPI_Win_free"(*mut Handle);
    put = "MPI_Put"(u64, c_int, Handle, c_int, usize, c_int, Handle, Handle);
    get = "MPI_Get"(u64, c_int, Handle, c_int, usize, c_int, Handle, Handle);
    accumulate = "MPI_Accumulate"(u64, c_int, Handle, c_int, usize, c_int, Handle, Handle, Handle);
}

pub struct MoreMpi {
    calls: Calls,
    ranks: usize,
    world: Handle,
    word: Handle,
    sum: Handle,
    no_info: Handle,
}

#[derive(Clone, Copy, Debug)]
pub enum Collective {
    Allreduce,
    Iallreduce,
    /// To rank 0.
    Reduce,
    ReduceScatter,
    Scan,
    /// The target of rank 0 goes to all.
    Bcast,
    Allgather,
    /// To rank 0.
    Gather,
    Alltoall,
}

#[derive(Clone, Copy, Debug)]
pub enum Access {
    Put,
    Get,
    Accumulate,
}

fn words(span: Span) -> c_int {
    (span.bytes / 4) as c_int
}

impl MoreMpi {
    /// Open MPI's symbols are global once it has started.
    pub fn find(mpi: &Mpi) -> Result<Self> {
        let library = Library::this();
        // SAFETY: only the symbol's address is taken.
        let handle = |name: &str| unsafe { library.get::<Handle>(name.as_bytes()) }.map(|symbol| symbol.into_raw());
        Ok(Self {
            calls: Calls::load(&library)?,
            ranks: mpi.size,
            world: handle("ompi_mpi_comm_world")?,
            word: handle("ompi_mpi_uint32_t")?,
            sum: handle("ompi_mpi_op_sum")?,
            no_info: handle("ompi_mpi_info_null")?,
        })
    }

    /// Both buffers have a block for each rank. A collective that takes one block uses the first.
    pub fn collective(&self, which: Collective, to: Span, from: Span) -> Result<()> {
        let Self { calls, ranks, world, word, sum, .. } = self;
        let (all, block) = (words(to), words(to) / *ranks as c_int);
        let (to, from, mut request) = (to.address, from.part(0, to.bytes).address, null_mut());
        // SAFETY: no call goes past `all` words of either buffer, and each has ended on return.
        check(unsafe {
            match which {
                Collective::Allreduce => (calls.allreduce)(from, to, all, *word, *sum, *world),
                Collective::Iallreduce => {
                    check((calls.iallreduce)(from, to, all, *word, *sum, *world, &mut request))?;
                    (calls.wait)(&mut request, null_mut())
                }
                Collective::Reduce => (calls.reduce)(from, to, all, *word, *sum, 0, *world),
                Collective::ReduceScatter => (calls.reduce_scatter)(from, to, block, *word, *sum, *world),
                Collective::Scan => (calls.scan)(from, to, all, *word, *sum, *world),
                Collective::Bcast => (calls.bcast)(to, all, *word, 0, *world),
                Collective::Allgather => (calls.allgather)(from, block, *word, to, block, *word, *world),
                Collective::Gather => (calls.gather)(from, block, *word, to, block, *word, 0, *world),
                Collective::Alltoall => (calls.alltoall)(from, block, *word, to, block, *word, *world),
            }
        })
    }

    /// Makes a window for as long as `work` runs.
    pub fn with_window(&self, memory: Span, work: impl FnOnce(&Window) -> Result<()>) -> Result<()> {
        let mut handle = null_mut();
        // SAFETY: the span outlives the window, unless the process is about to end with an error.
        check(unsafe {
            (self.calls.win_create)(memory.address, memory.bytes, 1, self.no_info, self.world, &mut handle)
        })?;
        work(&Window { mpi: self, handle })?;
        // SAFETY: no epoch is open.
        check(unsafe { (self.calls.win_free)(&mut handle) })
    }
}

pub struct Window<'a> {
    mpi: &'a MoreMpi,
    handle: Handle,
}

impl Window<'_> {
    /// One access between two fences, at `start` bytes into the target's window.
    pub fn epoch(&self, access: Access, origin: Span, target: usize, start: usize) -> Result<()> {
        let (MoreMpi { calls, word, sum, .. }, window) = (self.mpi, self.handle);
        let (data, count, target) = (origin.address, words(origin), target as c_int);
        // SAFETY: the span outlives the second fence, and MPI checks the target's range.
        unsafe {
            check((calls.win_fence)(0, window))?;
            check(match access {
                Access::Put => (calls.put)(data, count, *word, target, start, count, *word, window),
                Access::Get => (calls.get)(data, count, *word, target, start, count, *word, window),
                Access::Accumulate => (calls.accumulate)(data, count, *word, target, start, count, *word, *sum, window),
            })?;
            check((calls.win_fence)(0, window))
        }
    }
}
