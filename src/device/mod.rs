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
mod known_host;
mod linger;
#[cfg(feature = "link-hip")]
mod linked_hip;
pub mod opencl;
mod peer;
mod priority;
mod queue;
pub mod reduce;
mod ring;
mod runtime;
mod shuttle;
mod unanswered;

pub use board::{Board, Line, Mark, Status};
pub use discover::{
    adopt, any_runtime, classify, expected_backend, has_met_a_buffer, has_no_runtime, is_plainly_host, load, locate,
    runtime,
};
pub use gpu::Gpu;
pub use known_host::KnownHost;
pub use peer::{Route, relay};
pub use priority::{StreamChoice, StreamLimits};
pub use queue::{Queue, Reach};
pub use runtime::*;
