//! Stream capture, and the calls that are illegal while it lasts. The rules are the stricter of HIP's and CUDA's.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, ThreadId};

use parking_lot::{Mutex, RwLock};

use crate::error::{Error, Result, require};
use crate::settings::SETTINGS;

/// Illegal beside a capture, unless the calling thread is in relaxed mode.
const UNSAFE_CALLS: [&str; 14] = [
    "hipEventQuery",
    "hipEventSynchronize",
    "hipExtMallocWithFlags",
    "hipFree",
    "hipHostFree",
    "hipHostMalloc",
    "hipHostRegister",
    "hipHostUnregister",
    "hipIpcCloseMemHandle",
    "hipMalloc",
    "hipMallocManaged",
    "hipModuleUnload",
    "hipStreamQuery",
    "hipStreamSynchronize",
];
/// Illegal in every mode.
const FORBIDDEN_CALLS: [&str; 4] = ["hipDeviceSynchronize", "hipMemcpy", "hipMemcpy2D", "hipMemset"];

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Global,
    ThreadLocal,
    Relaxed,
}

impl Mode {
    pub fn new(number: usize) -> Result<Mode> {
        [Mode::Global, Mode::ThreadLocal, Mode::Relaxed].get(number).copied().ok_or(Error::INVALID_VALUE)
    }
}

pub type Node = Arc<dyn Fn() + Send + Sync>;

pub struct Capture {
    mode: Mode,
    thread: ThreadId,
    is_of_blocking_stream: bool,
    is_invalid: AtomicBool,
    nodes: Mutex<Vec<Node>>,
}

static CAPTURES: RwLock<Vec<Arc<Capture>>> = RwLock::new(Vec::new());

thread_local! {
    pub static THREAD_MODE: Cell<Mode> = const { Cell::new(Mode::Global) };
}

impl Capture {
    pub fn begin(mode: Mode, is_of_blocking_stream: bool) -> Arc<Capture> {
        let (thread, is_invalid, nodes) = (thread::current().id(), AtomicBool::new(false), Mutex::default());
        let capture = Arc::new(Capture { mode, thread, is_of_blocking_stream, is_invalid, nodes });
        CAPTURES.write().push(capture.clone());
        capture
    }

    pub fn is_invalid(&self) -> bool {
        self.is_invalid.load(Relaxed)
    }

    pub fn invalidate(&self) {
        self.is_invalid.store(true, Relaxed);
    }

    pub fn add(&self, node: Node) -> Result {
        require(!self.is_invalid(), Error::CAPTURE_INVALIDATED).map(|()| self.nodes.lock().push(node))
    }

    pub fn end(self: Arc<Self>) -> Result<Vec<Node>> {
        CAPTURES.write().retain(|other| !Arc::ptr_eq(other, &self));
        require(!self.is_invalid(), Error::CAPTURE_INVALIDATED).map(|()| self.nodes.lock().clone())
    }

    fn restricts_this_thread(&self) -> bool {
        let is_own = self.mode != Mode::Relaxed && self.thread == thread::current().id();
        match THREAD_MODE.get() {
            Mode::Global => is_own || self.mode == Mode::Global,
            Mode::ThreadLocal => is_own,
            Mode::Relaxed => false,
        }
    }
}

/// Fails if any capture conflicts, and invalidates those that do.
fn invalidate(conflicts: impl Fn(&Capture) -> bool, error: Error) -> Result {
    let captures = CAPTURES.read();
    let invalidated = captures.iter().filter(|capture| conflicts(capture)).inspect(|capture| capture.invalidate());
    require(invalidated.count() == 0, error)
}

/// Comes before every call.
pub fn admit(function: &str) -> Result {
    let conflicts = |capture: &Capture| {
        FORBIDDEN_CALLS.contains(&function) || (UNSAFE_CALLS.contains(&function) && capture.restricts_this_thread())
    };
    invalidate(conflicts, Error::CAPTURE_UNSUPPORTED)
}

/// The null stream would have to wait for a blocking stream's captured work.
pub fn admit_null_stream() -> Result {
    invalidate(|capture| capture.is_of_blocking_stream, Error::CAPTURE_IMPLICIT)
}

pub fn is_null_stream_usable() -> bool {
    CAPTURES.read().iter().all(|capture| !capture.is_of_blocking_stream)
}

/// ROCm 5 ignores the thread's mode when a created stream is queried or waited for, though it spares the capture.
pub fn admit_wait_for_created_stream() -> Result {
    let is_refused = SETTINGS.rocm == 5 && CAPTURES.read().iter().any(|capture| capture.mode == Mode::Global);
    require(!is_refused, Error::CAPTURE_UNSUPPORTED)
}
