//! What each transfer took: for the table of `stats=2`, and as a range for a profiler. With neither, it costs one load.

mod profilers;
pub mod slow;

use crate::settings;
use profilers::Profiler;
use std::ffi::CStr;
use std::fmt::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

macro_rules! routes {
    ($($name:ident $label:literal,)*) => {
        #[derive(Clone, Copy)]
        pub enum Route { $($name),* }
        const LABELS: &[&str] = &[$($label),*];
    };
}

// Only a receiver knows the route of a message within the node.
routes! {
    Send "sends within the node",
    Ipc "receives by IPC",
    Bounced "receives through device memory",
    Staged "receives through the host",
    Ordered "receives on a stream",
    Network "pieces over ob1's network",
    SitePml "site's PML, packed or staged",
    DirectCollective "direct collectives",
    ByNode "collectives by node",
    StagedReduction "staged reductions",
    Window "puts and gets by IPC",
}

static IS_ON: AtomicBool = AtomicBool::new(false);
static PROFILER: OnceLock<Option<Profiler>> = OnceLock::new();
/// Calls, bytes and nanoseconds.
static TOTALS: [[AtomicU64; 3]; LABELS.len()] = [const { [const { AtomicU64::new(0) }; 3] }; _];

/// Call when MPI starts. A profiler is attached from the start of a process.
pub fn start() {
    IS_ON.store(PROFILER.get_or_init(Profiler::find).is_some() || settings::STATS.get() > 1, Relaxed);
}

#[inline(always)]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// A transfer, until it is dropped.
#[derive(Default)]
pub struct Span(Option<Running>);

struct Running {
    route: Route,
    bytes: usize,
    since: Instant,
    range: u64,
}

impl Span {
    /// The name is the range's.
    #[inline(always)]
    pub fn begin(name: &CStr, route: Route, bytes: impl FnOnce() -> usize) -> Span {
        Span(is_on().then(|| Running::new(name, route, bytes())))
    }

    #[inline]
    pub fn reroute(&mut self, route: Route) {
        self.0.iter_mut().for_each(|running| running.route = route);
    }

    /// For a transfer that goes another way, and is counted there.
    #[inline]
    pub fn abandon(mut self) {
        if let Some(running) = self.0.take() {
            running.end_range();
        }
    }
}

impl Drop for Span {
    #[inline]
    fn drop(&mut self) {
        self.0.iter().for_each(Running::end);
    }
}

impl Running {
    #[cold]
    fn new(name: &CStr, route: Route, bytes: usize) -> Running {
        let range = PROFILER.get().and_then(Option::as_ref).map_or(0, |profiler| profiler.start(name));
        Running { route, bytes, since: Instant::now(), range }
    }

    fn end_range(&self) {
        PROFILER.get().into_iter().flatten().for_each(|profiler| profiler.end(self.range));
    }

    #[cold]
    fn end(&self) {
        let amounts = [1, self.bytes as u64, self.since.elapsed().as_nanos() as u64];
        TOTALS[self.route as usize]
            .iter()
            .zip(amounts)
            .for_each(|(total, amount)| _ = total.fetch_add(amount, Relaxed));
        self.end_range();
    }
}

/// The routes that were taken.
pub fn table(rank: u32) -> String {
    let mut text = format!("{:<32} {:>10} {:>14} {:>12}", format!("routes of rank {rank}"), "calls", "bytes", "ms");
    for (label, totals) in LABELS.iter().zip(&TOTALS) {
        if let [calls @ (1..), bytes, nanoseconds] = totals.each_ref().map(|total| total.load(Relaxed)) {
            let _ = write!(text, "\n       {label:<32} {calls:>10} {bytes:>14} {:>12.3}", nanoseconds as f64 / 1e6);
        }
    }
    text
}
