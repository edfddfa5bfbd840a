//! Collectives of 32-bit words, whose reductions add.

use super::{Mpi, check, words};
use crate::bench::gpu::Span;
use anyhow::Result;
use std::{ffi::c_int, ptr::null_mut};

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

impl Mpi {
    /// Both buffers have a block for each rank. A collective that takes one block uses the first.
    pub fn collective(&self, which: Collective, to: Span, from: Span) -> Result<()> {
        let Self { calls, size: ranks, world, word, sum, .. } = self;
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
}
