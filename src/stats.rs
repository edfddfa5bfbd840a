//! The counters of the `stats` line.

use std::fmt::Write;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

static IS_COUNTING: AtomicBool = AtomicBool::new(false);

pub fn start_counting() {
    IS_COUNTING.store(true, Relaxed);
}

#[inline(always)]
pub fn is_counting() -> bool {
    IS_COUNTING.load(Relaxed)
}

pub struct Counter {
    key: &'static str,
    value: AtomicU64,
}

impl Counter {
    /// Counts only when that is wanted: a locked add is a visible part of a small message.
    #[inline]
    pub fn add(&self, amount: usize) {
        if is_counting() {
            self.value.fetch_add(amount as u64, Relaxed);
        }
    }
}

macro_rules! counters {
    ($($name:ident $key:literal,)*) => {
        $(pub static $name: Counter = Counter { key: $key, value: AtomicU64::new(0) };)*
        static ALL: &[&Counter] = &[$(&$name),*];
    };
}

// docs/parameters.md says what each one counts.
counters! {
    IPC_BYTES "ipc_bytes",
    STAGED_BYTES "staged_bytes",
    PIPELINED_BYTES "pipelined_bytes",
    PULLED_BYTES "pulled_bytes",
    NETWORK_BYTES "network_bytes",
    LAUNCHES "launches",
    RESIDENT_LAUNCHES "resident_launches",
    DRIVER_COPIES "driver_copies",
    SERVED_FOR_PEER "served_for_peer",
    BUFFERED_SENDS "parked",
    DIRECT_COLLECTIVES "direct_collectives",
    ALLTOALL_REDUCTIONS "folded_reductions",
    STAGED_REDUCTIONS "staged_reductions",
    IPC_OPENS "ipc_opens",
    IPC_CLOSES "ipc_closes",
    PACKED_BYTES "packed_bytes",
    LAYOUTS "layouts",
    TABLES "tables",
    BAR_BYTES "bar_bytes",
    PINNED_BYTES "pinned_bytes",
    DEVICE_BYTES "device_bytes",
    ACTIVE_MESSAGES "window_orders",
    WINDOW_REDUCED_BYTES "window_reduced_bytes",
    BOUNCED_BYTES "bounced_bytes",
    ORDERED "ordered",
    STREAM_WAITS "stream_waits",
    PLANS "plans",
    BY_NODE_COLLECTIVES "by_node_collectives",
    SITE_PML_MESSAGES "site_pml_messages",
}

pub fn line(rank: u32) -> String {
    ALL.iter().fold(format!("rank={rank}"), |mut line, counter| {
        let _ = write!(line, " {}={}", counter.key, counter.value.load(Relaxed));
        line
    })
}
