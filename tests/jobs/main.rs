//! Real MPI jobs, run through `ferry run`. One binary with a module per topic, as linking is slow.
//! See docs/testing.md.

// Its `#[test]` takes the place of Rust's own in every module.
#[macro_use]
extern crate ferry_test_attribute;

#[macro_use]
mod harness;

mod adversity;
mod allocators;
mod application;
mod builds;
mod collectives;
mod components;
mod datatypes;
mod failures;
mod ffi;
mod hosts;
mod kernels;
mod links;
mod load;
mod manual;
mod one_sided;
mod open_mpi_abi;
mod opencl;
mod parameters;
mod peer_copy;
mod placement;
mod priority;
mod reported;
mod rocm;
mod routes;
mod self_test;
mod semantics;
mod short_floats;
mod site_pml;
mod streams;
mod structure;
mod trace;
mod valgrind;
mod vmm;
mod vtable;

use harness::runner::main;
