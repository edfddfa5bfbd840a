//! Streams: queues of work, each served by a thread that sleeps while its queue is empty.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread;

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};

use crate::capture::{self, Capture, Mode, Node};
use crate::device::Device;
use crate::error::{Error, Result, fault, require};
use crate::handles::{Handle, Handles};
use crate::settings::SETTINGS;

pub const NULL_STREAM: Handle = 0;
const LEGACY_STREAM: Handle = 1;
const PER_THREAD_STREAM: Handle = 2;
pub const NON_BLOCKING: u32 = 1;

pub static STREAMS: Handles<Stream> = Handles::new(Error::CONTEXT_DESTROYED);
/// From ROCm 7 on, a call follows the handle without looking it up.
static DESTROYED: Mutex<BTreeSet<Handle>> = Mutex::new(BTreeSet::new());
static NULL_STREAMS: Mutex<BTreeMap<Device, Arc<Stream>>> = Mutex::new(BTreeMap::new());
/// Includes the queues of destroyed streams that still have work.
static QUEUES: Mutex<Vec<Weak<Queue>>> = Mutex::new(Vec::new());

/// Held for writing by a call that keeps every thread of the process from adding work.
static SUBMISSION: RwLock<()> = RwLock::new(());

thread_local! {
    static THREAD_STREAMS: RefCell<BTreeMap<Device, Arc<Stream>>> = const { RefCell::new(BTreeMap::new()) };
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Null,
    /// Takes turns with the null stream.
    Blocking,
    NonBlocking,
}

struct Work {
    after: Vec<Marker>,
    run: Box<dyn FnOnce() + Send>,
}

#[derive(Default)]
struct Progress {
    waiting: VecDeque<Work>,
    submitted: u64,
    completed: u64,
    /// How far a wait or a query has found the queue.
    seen: u64,
    has_worker: bool,
    closed: bool,
}

struct Queue {
    device: Device,
    role: Role,
    progress: Mutex<Progress>,
    submission: Condvar,
    completion: Condvar,
}

/// A point in a stream.
#[derive(Clone)]
pub struct Marker {
    queue: Arc<Queue>,
    position: u64,
}

impl Marker {
    pub fn is_reached(&self) -> bool {
        let mut progress = self.queue.progress.lock();
        progress.seen = progress.completed;
        progress.completed >= self.position
    }

    /// HIP keeps finished work, with references to its memory, until then.
    pub fn has_been_seen(&self) -> bool {
        self.queue.progress.lock().seen >= self.position
    }

    pub fn wait(&self) {
        let mut progress = self.queue.progress.lock();
        self.queue.completion.wait_while(&mut progress, |progress| progress.completed < self.position);
        progress.seen = progress.completed;
    }
}

impl Queue {
    fn serve(&self) {
        let mut progress = self.progress.lock();
        loop {
            self.submission.wait_while(&mut progress, |progress| progress.waiting.is_empty() && !progress.closed);
            let Some(work) = progress.waiting.pop_front() else { return };
            MutexGuard::unlocked(&mut progress, || {
                work.after.iter().for_each(Marker::wait);
                thread::sleep(SETTINGS.delay);
                if catch_unwind(AssertUnwindSafe(work.run)).is_err() {
                    fault("a stream's worker panicked");
                }
            });
            progress.completed += 1;
            self.completion.notify_all();
        }
    }
}

/// The ends of the chosen queues that are not known to be idle.
fn unfinished(chosen: impl Fn(&Queue) -> bool) -> Vec<Marker> {
    let end = |queue: Arc<Queue>| {
        let progress = queue.progress.lock();
        (progress.seen < progress.submitted).then(|| Marker { queue: queue.clone(), position: progress.submitted })
    };
    QUEUES.lock().iter().filter_map(Weak::upgrade).filter(|queue| chosen(queue)).filter_map(end).collect()
}

/// Waits for the work that all streams of the device have now.
pub fn synchronize_device(device: Device) {
    unfinished(|queue| queue.device == device).iter().for_each(Marker::wait);
}

/// The same, as CUDA waits when it loads a module or closes a mapping: meanwhile no thread can add work.
pub fn stall_device(device: Device) {
    let _stalled = SUBMISSION.write();
    synchronize_device(device);
}

pub fn is_null_stream(handle: Handle) -> bool {
    matches!(handle, NULL_STREAM | LEGACY_STREAM)
}

pub struct Stream {
    queue: Arc<Queue>,
    capture: Mutex<Option<Arc<Capture>>>,
    pub priority: i32,
}

impl Stream {
    /// Creates a stream on the current device.
    pub fn new(flags: u32, priority: i32) -> Arc<Self> {
        Self::with_role(if flags & NON_BLOCKING == 0 { Role::Blocking } else { Role::NonBlocking }, priority)
    }

    fn with_role(role: Role, priority: i32) -> Arc<Self> {
        let queue = Arc::new(Queue {
            device: Device::current(),
            role,
            progress: Mutex::default(),
            submission: Condvar::new(),
            completion: Condvar::new(),
        });
        let mut queues = QUEUES.lock();
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Arc::downgrade(&queue));
        Arc::new(Self { queue, priority, capture: Mutex::default() })
    }

    /// The handle points to memory, whose first word changes when it is destroyed, as a freed object's does.
    pub fn issue_handle(self: Arc<Self>) -> Handle {
        STREAMS.insert_as(Box::leak(Box::new(AtomicU64::new(1))).as_ptr() as Handle, self)
    }

    pub fn destroy(handle: Handle) -> Result<()> {
        STREAMS.remove(handle)?;
        // SAFETY: it comes from `issue_handle`.
        unsafe { AtomicU64::from_ptr(handle as *mut u64) }.store(0, Relaxed);
        DESTROYED.lock().extend((SETTINGS.rocm >= 7).then_some(handle));
        Ok(())
    }

    pub fn get(handle: Handle) -> Result<Arc<Self>> {
        let implicit = |streams: &mut BTreeMap<Device, Arc<Self>>, role| {
            Device::current().activate();
            Ok(streams.entry(Device::current()).or_insert_with(|| Self::with_role(role, 0)).clone())
        };
        match handle {
            NULL_STREAM | LEGACY_STREAM => {
                capture::admit_null_stream().and_then(|()| implicit(&mut NULL_STREAMS.lock(), Role::Null))
            }
            PER_THREAD_STREAM => THREAD_STREAMS.with_borrow_mut(|streams| implicit(streams, Role::Blocking)),
            _ if DESTROYED.lock().contains(&handle) => fault(format_args!("use of the destroyed stream {handle:#x}")),
            _ => STREAMS.get(handle),
        }
    }

    pub fn device(&self) -> Device {
        self.queue.device
    }

    pub fn flags(&self) -> u32 {
        if self.queue.role == Role::NonBlocking { NON_BLOCKING } else { 0 }
    }

    /// The work of other streams that new work on this one must follow.
    fn predecessors(&self) -> Vec<Marker> {
        let other = match self.queue.role {
            Role::Null => Role::Blocking,
            Role::Blocking => Role::Null,
            Role::NonBlocking => return Vec::new(),
        };
        unfinished(|queue| queue.device == self.device() && queue.role == other)
    }

    pub fn capture(&self) -> Option<Arc<Capture>> {
        self.capture.lock().clone()
    }

    pub fn begin_capture(&self, mode: Mode) -> Result {
        let mut capture = self.capture.lock();
        require(capture.is_none(), Error::ILLEGAL_STATE)?;
        *capture = Some(Capture::begin(mode, self.queue.role == Role::Blocking));
        Ok(())
    }

    pub fn end_capture(&self) -> Result<Vec<Node>> {
        self.capture.lock().take().ok_or(Error::ILLEGAL_STATE)?.end()
    }

    /// For calls that need the stream's work to be running.
    fn require_no_capture(&self) -> Result {
        require(self.capture().inspect(|capture| capture.invalidate()).is_none(), Error::CAPTURE_UNSUPPORTED)
    }

    /// Under capture the work becomes a node of the graph instead, and may run any number of times.
    pub fn enqueue(&self, run: impl Fn() + Send + Sync + 'static) -> Result<Marker> {
        if let Some(capture) = self.capture() {
            return capture.add(Arc::new(run)).map(|()| self.end());
        }
        drop(SUBMISSION.read());
        let after = self.predecessors();
        let mut progress = self.queue.progress.lock();
        if !progress.has_worker {
            let queue = self.queue.clone();
            let worker = thread::Builder::new().name("hip-stream".into());
            worker.spawn(move || queue.serve()).map_err(|_| Error::OUT_OF_MEMORY)?;
            progress.has_worker = true;
        }
        progress.waiting.push_back(Work { after, run: Box::new(run) });
        progress.submitted += 1;
        let position = progress.submitted;
        drop(progress);
        self.queue.submission.notify_one();
        Ok(Marker { queue: self.queue.clone(), position })
    }

    /// Does work that the caller has to wait for on the caller's thread, which saves two context switches.
    pub fn run_in_order(&self, run: impl FnOnce()) -> Result {
        self.require_no_capture()?;
        drop(SUBMISSION.read());
        self.predecessors().iter().for_each(Marker::wait);
        self.end().wait();
        run();
        Ok(())
    }

    pub fn end(&self) -> Marker {
        Marker { queue: self.queue.clone(), position: self.queue.progress.lock().submitted }
    }

    /// What has to finish before the stream counts as idle.
    pub fn outstanding(&self) -> Result<impl Iterator<Item = Marker>> {
        self.require_no_capture()?;
        let others = match self.queue.role {
            Role::Null => self.predecessors(),
            _ => capture::admit_wait_for_created_stream().map(|()| Vec::new())?,
        };
        Ok(others.into_iter().chain([self.end()]))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.queue.progress.lock().closed = true;
        self.queue.submission.notify_one();
    }
}

/// Answers a query. A caller that polls gives up its core, which the worker that it waits for may need.
pub fn ready_if(done: bool) -> Result {
    if done {
        return Ok(());
    }
    thread::yield_now();
    Err(Error::NOT_READY)
}

/// Waits for something that another process, or plain host code, does without telling us.
pub fn poll_until(done: impl Fn() -> bool) {
    while !done() {
        thread::sleep(std::time::Duration::from_micros(50));
    }
}
