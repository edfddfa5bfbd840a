//! The GPU runtimes, and which of them the application uses.

mod cuda;
mod discover;
pub mod driver;
mod heap;
pub mod hip;
pub mod hiprtc;
pub mod hsa;
pub mod kernels;
mod known_host;
#[cfg(feature = "link-hip")]
mod linked_hip;
pub mod links;
pub mod opencl;
mod pages;
mod priority;
mod runtime;
mod symbols;
mod types;
mod unanswered;
pub mod vmm;

pub use discover::{
    adopt, any_runtime, classify, expected_backend, has_hsa_started, has_met_a_buffer, has_no_runtime, is_plainly_host,
    load, locate, note_who_started_hsa, runtime,
};
pub use known_host::KnownHost;
pub use priority::{StreamChoice, StreamLimits};
pub use runtime::*;
pub use types::*;
pub use unanswered::cpu_can_read;
