//! A time step as applications write it: a stencil kernel, a device synchronisation, and an exchange of faces.

use super::step::Form;
use anyhow::Result;

use super::Benchmark;
use super::gpu::{Pattern, Span};
use super::mpi::Message;
use super::rank::Rank;
use super::report::Unit;

pub const HALO: Benchmark = Benchmark {
    name: "halo",
    about: "a stencil kernel, a device synchronise, and a face to and from each of two neighbours",
    unit: Unit::Microseconds,
    default_sizes: "1K,64K,4M",
    default_ranks: Some(&[2, 4]),
    collective: false,
    forms: &[Form::Synchronised],
    measure,
    floor: None,
};

/// The ranks form a ring. Each owns this many planes, and has a ghost plane on either side of them.
const PLANES: usize = 4;

/// `StencilArgs` of bench.cu.
#[repr(C)]
struct Stencil {
    from: u64,
    to: u64,
    plane_words: u64,
    planes: u64,
    first_word: u64,
    ring_words: u64,
}

/// Each step adds one to every cell, provided that the ghosts were right. A ghost that was wrong in any step leaves an
/// error that spreads, so the final check covers the whole run.
fn measure(rank: &Rank, face_bytes: usize) -> Result<f64> {
    let Rank { gpu, mpi, .. } = rank;
    let plane_words = face_bytes.div_ceil(4);
    let plane_bytes = plane_words * 4;
    let first_word = (mpi.rank * PLANES * plane_words) as u64;
    let (below, above) = ((mpi.rank + mpi.size - 1) % mpi.size, (mpi.rank + 1) % mpi.size);

    let buffers = [gpu.allocate((PLANES + 2) * plane_bytes)?, gpu.allocate((PLANES + 2) * plane_bytes)?];
    let grids = buffers.each_ref().map(|buffer| buffer.all());
    let owned = grids.map(|grid| grid.part(plane_bytes, PLANES * plane_bytes));
    let exchange_faces = |grid: Span| {
        let face = |plane, peer, tag| Message { data: grid.part(plane * plane_bytes, plane_bytes), peer, tag };
        mpi.exchange(&[face(0, below, 1), face(PLANES + 1, above, 2)], &[face(PLANES, above, 1), face(1, below, 2)])
    };

    gpu.fill(owned[0], Pattern { first_word, offset: 0 })?;
    exchange_faces(grids[0])?;
    let mut steps = 0;
    let step = || {
        let (from, to) = (grids[steps % 2], grids[(steps + 1) % 2]);
        steps += 1;
        let stencil = Stencil {
            from: from.address,
            to: to.address,
            plane_words: plane_words as u64,
            planes: PLANES as u64,
            first_word,
            ring_words: (mpi.size * PLANES * plane_words) as u64,
        };
        // SAFETY: the kernel takes these arguments, and both grids have the planes that they describe.
        unsafe { gpu.run_kernel(c"bench_stencil", PLANES * plane_words, &stencil) }?;
        exchange_faces(to)
    };
    let seconds = rank.time(|| Ok(()), step)?;
    gpu.verify(owned[steps % 2], Pattern { first_word, offset: steps as u32 })?;
    Ok(seconds * 1e6)
}
