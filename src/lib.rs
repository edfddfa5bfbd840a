//! MCA components that make a stock Open MPI GPU-aware. docs/architecture.md is the map.

pub mod api;
mod collective;
pub mod datatype;
pub mod device;
mod loaded;
mod mca;
mod network;
pub mod ompi;
pub mod report;
pub mod settings;
pub mod stats;
pub mod transport;
mod window;

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
