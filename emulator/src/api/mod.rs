//! The exported HIP functions. Addresses and handles travel as `usize`, which C passes like a pointer.

mod allocation;
mod copy;
mod device;
mod event;
mod graph;
mod hsa;
mod ipc;
mod module;
mod pointer;
mod properties;
mod rtc;
mod stream;
mod virtual_memory;
