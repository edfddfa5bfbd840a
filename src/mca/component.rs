//! Which components Open MPI has selected.

use super::guard;
use crate::device;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_SELECTED: AtomicBool = AtomicBool::new(false);
static IS_RUNNING: AtomicBool = AtomicBool::new(false);
static IS_OB1: AtomicBool = AtomicBool::new(false);
static HAD_HSA_STARTED: AtomicBool = AtomicBool::new(false);

/// Call when ferry becomes Open MPI's accelerator.
pub fn note_selection() {
    HAD_HSA_STARTED.store(guard(false, device::has_hsa_started), Relaxed);
    IS_SELECTED.store(true, Relaxed);
    IS_RUNNING.store(true, Relaxed);
}

pub fn note_end() {
    IS_RUNNING.store(false, Relaxed);
}

/// Whether MPI runs, with ferry as its accelerator.
pub fn is_running() -> bool {
    IS_RUNNING.load(Relaxed)
}

/// Call once Open MPI has started its transports.
pub fn note_transports() {
    device::note_who_started_hsa(HAD_HSA_STARTED.load(Relaxed));
}

/// Whether ferry is Open MPI's accelerator.
pub fn is_selected() -> bool {
    IS_SELECTED.load(Relaxed)
}

pub fn set_ob1(is_ob1: bool) {
    IS_OB1.store(is_ob1, Relaxed);
}

/// Whether ob1 carries the messages. The selected PML's name does not say, since pml/monitoring and vprotocol change it.
pub fn is_ob1() -> bool {
    IS_OB1.load(Relaxed)
}
