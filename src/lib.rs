//! MCA components that make a stock Open MPI GPU-aware. docs/architecture.md is the map.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("ferry knows the layouts and the memory order of Linux on x86-64 and aarch64 only");

pub mod api;
pub mod collective;
pub mod datatype;
pub mod device;
pub mod engine;
mod loaded;
mod mca;
mod network;
mod node;
pub mod ompi;
mod ordered;
pub mod p2p;
pub mod report;
pub mod settings;
pub mod shm;
pub mod stats;
mod trace;
mod window;
mod worklist;

/// The lock of the message path. Nothing blocks under it, so it need not sleep, and unlocking is a plain store.
type Lock<Value> = spin::mutex::SpinMutex<Value, spin::Yield>;

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
