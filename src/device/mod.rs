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
pub mod hsa;
mod idle;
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
mod release;
mod ring;
mod runtime;
mod shuttle;
mod unanswered;

pub use board::{Board, Line, Mark, PAGE_BYTES, Status};
pub use discover::{
    adopt, any_runtime, classify, expected_backend, has_hsa_started, has_met_a_buffer, has_no_runtime, is_plainly_host,
    load, locate, note_who_started_hsa, runtime,
};
pub use gpu::Gpu;
pub use idle::Urgency;
pub use known_host::KnownHost;
pub use peer::{Route, relay};
pub use priority::{StreamChoice, StreamLimits};
pub use queue::{Queue, Reach};
pub use release::{Release, release_on_idle_gpus};
pub use runtime::*;
