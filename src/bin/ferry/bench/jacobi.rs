//! A Jacobi solver for Laplace's equation on a square of floats, which the ranks split by rows.

use super::Benchmark;
use super::gpu::{Buffer, Gpu, Pattern, Span};
use super::mpi::collectives::Collective::Allreduce;
use super::mpi::{Message, Mpi};
use super::rank::Rank;
use super::step::{Form, SENDRECV};
use anyhow::{Result, ensure};
use std::ops::Range;

pub const JACOBI: Benchmark = Benchmark {
    name: "jacobi",
    about: "an iteration on a square whose rows have this size: a stencil kernel, two halos each way, and a norm",
    default_sizes: "1K,4K,16K",
    collective: true,
    forms: &[Form::Synchronised, Form::ByHand, Form::Ordered, Form::Graph],
    measure,
    ..SENDRECV
};

/// `JacobiArgs` of bench.cu.
#[repr(C)]
struct Iteration {
    from: u64,
    to: u64,
    norms: u64,
    width: u64,
    rows: u64,
    parity: u64,
}

/// Some rows of the square between two ghost rows, for even and for odd iterations. The square is periodic from top to bottom.
struct Part<'a> {
    gpu: &'a Gpu,
    grids: [Buffer<'a>; 2],
    /// `Norms` of bench.cu.
    norms: Buffer<'a>,
    width: usize,
    rows: usize,
}

impl<'a> Part<'a> {
    fn new(gpu: &'a Gpu, width: usize, rows: Range<usize>) -> Result<Self> {
        let grid = || gpu.allocate((rows.len() + 2) * width * 4);
        let part = Part { gpu, grids: [grid()?, grid()?], norms: gpu.allocate(16)?, width, rows: rows.len() };
        let cells = (rows.start + width - 1..=rows.end + width)
            .flat_map(|row| (0..width).map(move |x| row % width * width + x));
        let start: Vec<_> = cells.map(|cell| ((cell * cell % 1009) as f32 / 1009.0).to_bits() as i32).collect();
        gpu.upload(part.grids[1].all(), &start)?;
        gpu.fill(part.grids[0].all(), Pattern { first_word: 0, offset: 0 })?;
        gpu.upload(part.norms.all(), &[0; 4]).map(|()| part)
    }

    fn rows_after(&self, iteration: usize, rows: Range<usize>) -> Span<'_> {
        self.grids[iteration % 2].all().part(rows.start * self.width * 4, rows.len() * self.width * 4)
    }

    /// Returns what the kernel leaves for other ranks, and the places for what it needs of them: two rows, and the norm.
    fn iterate(&self, iteration: usize) -> Result<[[Span<'_>; 3]; 2]> {
        let ([to, from], norms) =
            ([iteration, iteration + 1].map(|it| self.grids[it % 2].all().address), self.norms.all());
        let [width, rows, parity] = [self.width, self.rows, iteration % 2].map(|number| number as u64);
        // SAFETY: the struct is the kernel's, and freeing the buffers waits for it.
        unsafe {
            self.gpu.launch(
                c"bench_jacobi",
                self.rows * self.width,
                &Iteration { from, to, norms: norms.address, width, rows, parity },
            )
        }?;
        let row = |index| self.rows_after(iteration, index..index + 1);
        Ok([
            [row(self.rows), row(1), norms.part(4 * (iteration % 2), 4)],
            [row(0), row(self.rows + 1), norms.part(8, 4)],
        ])
    }

    /// The cells of some rows, the last norm, and a hash of all earlier ones.
    fn result(&self, iterations: usize, rows: Range<usize>) -> Result<[Vec<u8>; 2]> {
        Ok([self.gpu.download(self.rows_after(iterations - 1, rows))?, self.gpu.download(self.norms.all().part(8, 8))?])
    }
}

fn communicate(mpi: &Mpi, [sent, received]: [[Span; 3]; 2]) -> Result<()> {
    let peers = [(mpi.rank + mpi.size - 1) % mpi.size, (mpi.rank + 1) % mpi.size];
    let receives = [0, 1].map(|side| Message { data: received[side], peer: peers[side], tag: side as i32 });
    let sends = [0, 1].map(|side| Message { data: sent[side], peer: peers[1 - side], tag: side as i32 });
    mpi.exchange(&receives, &sends)?;
    mpi.collective(Allreduce, received[2], sent[2])
}

fn measure(rank: &Rank, row_bytes: usize) -> Result<f64> {
    let (Rank { gpu, mpi, .. }, width) = (rank, row_bytes.div_ceil(4).max(rank.mpi.size));
    let rows = mpi.rank * width / mpi.size..(mpi.rank + 1) * width / mpi.size;
    let (part, pinned) = (Part::new(gpu, width, rows.clone())?, gpu.pinned(6 * width * 4)?);
    let (microseconds, iterations) = rank.time_steps(|iteration| {
        let on_device = part.iterate(iteration)?;
        if rank.form != Form::ByHand {
            return communicate(rank.after_kernels()?, on_device);
        }
        let on_host =
            [0, 1].map(|side| [0, 1, 2].map(|it| pinned.part((3 * side + it) * width * 4, on_device[side][it].bytes)));
        gpu.copy_all(on_host[0].into_iter().zip(on_device[0]))?;
        communicate(mpi, on_host)?;
        gpu.queue_copies(on_device[1].into_iter().zip(on_host[1]))
    })?;
    let whole = Part::new(gpu, width, 0..width)?;
    for iteration in 0..iterations {
        let [sent, received] = whole.iterate(iteration)?;
        gpu.queue_copies(received.into_iter().zip(sent))?;
    }
    let is_alike =
        part.result(iterations, 1..rows.len() + 1)? == whole.result(iterations, rows.start + 1..rows.end + 1)?;
    ensure!(is_alike, "wrong data: after {iterations} iterations the cells or the norms differ from one rank's");
    Ok(microseconds)
}
