//! Doubles that are not in one piece: sent as a derived datatype, and by hand with pack and unpack kernels.

use super::step::Form;
use anyhow::Result;

use super::Benchmark;
use super::gpu::{Gpu, Pattern, Span};
use super::mpi::types::Datatype;
use super::rank::Rank;
use super::report::Unit;

/// A face's number is the axis across it, in C order.
const Z: usize = 0;
const Y: usize = 1;
const X: usize = 2;
const SCATTERED: usize = 3;

/// That of 256 by 256 by 256 doubles. A larger face gets a thinner grid.
const GRID_BYTES: usize = 128 << 20;
const DATA: Pattern = Pattern { first_word: 0, offset: 1 };
const BACKGROUND: Pattern = Pattern { first_word: 0, offset: 0x5555_5555 };

const fn benchmark<const SHAPE: usize, const BY_HAND: bool>(name: &'static str, about: &'static str) -> Benchmark {
    Benchmark {
        name,
        about,
        unit: Unit::Microseconds,
        default_sizes: if SHAPE == SCATTERED { "800000" } else { "512K" },
        default_ranks: None,
        collective: false,
        forms: &[Form::Synchronised],
        measure: |rank, bytes| measure(rank, bytes, SHAPE, BY_HAND),
        floor: None,
    }
}

const BY_HAND: &str = "a pack kernel, a contiguous message and an unpack kernel";
pub const FACE_X: Benchmark = benchmark::<X, false>("face-x", "a subarray: the face of a cube that is single doubles");
pub const FACE_Y: Benchmark = benchmark::<Y, false>("face-y", "a subarray: the face of a cube that is rows");
pub const FACE_Z: Benchmark = benchmark::<Z, false>("face-z", "a subarray: the face of a cube that is one piece");
pub const SCATTER: Benchmark = benchmark::<SCATTERED, false>("scattered", "an indexed type of doubles in no order");
pub const FACE_X_BY_HAND: Benchmark = benchmark::<X, true>("face-x-by-hand", BY_HAND);
pub const FACE_Y_BY_HAND: Benchmark = benchmark::<Y, true>("face-y-by-hand", BY_HAND);
pub const FACE_Z_BY_HAND: Benchmark = benchmark::<Z, true>("face-z-by-hand", BY_HAND);
pub const SCATTER_BY_HAND: Benchmark = benchmark::<SCATTERED, true>("scattered-by-hand", BY_HAND);

/// `GatherArgs` of bench.cu.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Gather {
    grid: u64,
    packed: u64,
    places: u64,
    doubles: u32,
    row_length: u32,
    row_stride: u32,
    stride: u32,
}

impl Gather {
    fn run(self, gpu: &Gpu, kernel: &'static std::ffi::CStr, grid: Span, packed: Span) -> Result<()> {
        let args = Gather { grid: grid.address, packed: packed.address, ..self };
        // SAFETY: both kernels take these arguments, and `measure` has sized the spans for them.
        unsafe { gpu.launch(kernel, self.doubles as usize, &args) }.and_then(|()| gpu.synchronize_stream())
    }
}

/// The type, the same for the kernels, and the doubles in the grid.
fn face(rank: &Rank, doubles: usize, axis: usize) -> Result<(Datatype<'_>, Gather, usize)> {
    let edge = doubles.isqrt();
    let (mut grid, mut corner) = ([edge; 3], [edge; 3]);
    (grid[axis], corner[axis]) = ((GRID_BYTES / 8 / doubles).min(edge).max(2), 1);
    let mut strides = vec![grid[1] * grid[2], grid[2], 1];
    strides.remove(axis);
    let [doubles, row_length, row_stride, stride] = [edge * edge, edge, strides[0], strides[1]].map(|n| n as u32);
    let gather = Gather { doubles, row_length, row_stride, stride, ..Gather::default() };
    Ok((rank.mpi.subarray(grid, corner)?, gather, grid.iter().product()))
}

/// Each double has a cell of the grid to itself. A prime step visits the cells out of order.
fn scattered<'a>(rank: &'a Rank, doubles: usize, list: Span) -> Result<(Datatype<'a>, Gather, usize)> {
    let cell = (GRID_BYTES / 8 / doubles).clamp(2, 16);
    let place = |index: usize| (index * 2_147_483_647 % doubles * cell + (index * index / 7) % cell) as i32;
    let places: Vec<_> = (0..doubles).map(place).collect();
    rank.gpu.upload(list, &places)?;
    let gather = Gather { doubles: doubles as u32, places: list.address, ..Gather::default() };
    Ok((rank.mpi.indexed(&places)?, gather, doubles * cell))
}

/// Half of a round trip. Rank 1 returns what it received, so the check on rank 0 covers both ways.
fn measure(rank: &Rank, bytes: usize, shape: usize, by_hand: bool) -> Result<f64> {
    let Rank { gpu, mpi, .. } = rank;
    let doubles = bytes.div_ceil(8);
    let list = gpu.allocate(doubles * 4)?;
    let (datatype, gather, grid_doubles) =
        if shape == SCATTERED { scattered(rank, doubles, list.all()) } else { face(rank, doubles, shape) }?;
    let allocate = |doubles: usize| gpu.allocate(doubles * 8);
    let packed = gather.doubles as usize;
    let buffers =
        [allocate(grid_doubles)?, allocate(grid_doubles)?, allocate(packed)?, allocate(packed)?, allocate(packed)?];
    let [sent, received, outgoing, incoming, background] = buffers.each_ref().map(|buffer| buffer.all());
    let pack = |grid, packed| gather.run(gpu, c"bench_pack", grid, packed);
    let unpack = |grid, packed| gather.run(gpu, c"bench_unpack", grid, packed);
    gpu.fill(outgoing, DATA).and_then(|()| unpack(sent, outgoing))?;
    gpu.fill(received, BACKGROUND).and_then(|()| pack(received, background))?;

    let peer = 1 - mpi.rank;
    let send = |grid| match by_hand {
        true => pack(grid, outgoing).and_then(|()| mpi.send(outgoing, peer)),
        false => datatype.send(grid, peer),
    };
    let receive = || match by_hand {
        true => mpi.receive(incoming, peer).and_then(|()| unpack(received, incoming)),
        false => datatype.receive(received, peer),
    };
    let round_trip = || match mpi.rank {
        0 => send(sent).and_then(|()| receive()),
        _ => receive().and_then(|()| send(received)),
    };
    let restore = || unpack(received, background);
    let seconds = rank.time(restore, round_trip)?;
    pack(received, outgoing).and_then(|()| gpu.verify(outgoing, DATA))?;
    // The gaps must be as they were.
    restore().and_then(|()| gpu.verify(received, BACKGROUND))?;
    Ok(seconds / 2.0 * 1e6)
}
