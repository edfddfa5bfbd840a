//! GPUs, with no knowledge of MPI.

mod bar;
mod batches;
mod board;
mod cuda;
mod discover;
pub mod driver;
mod gpu;
pub mod hip;
pub mod hiprtc;
pub mod kernels;
mod linger;
#[cfg(feature = "link-hip")]
mod linked_hip;
mod queue;
pub mod reduce;
mod ring;
mod runtime;
mod unanswered;

pub use board::{Board, Line, Mark, Status};
pub use discover::{any_runtime, classify, expected_backend, has_met_a_buffer, load, locate, runtime};
pub use gpu::Gpu;
pub use queue::{Queue, Reach};
pub use runtime::*;
