//! A strict stand-in for the HIP runtime. docs/emulator.md says what it checks.
//!
//! `api` holds the exported functions; the other modules are the machine behind them.

mod api;
mod call;
mod capture;
mod device;
mod error;
mod event;
mod grid;
mod handles;
mod job;
mod kernel;
mod ledger;
mod links;
mod memory;
mod reservation;
mod settings;
mod stream;
