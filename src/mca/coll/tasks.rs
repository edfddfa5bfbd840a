//! Runs the futures of collectives in Open MPI's progress loop.

use crate::collective::{direct, wait_for};
use crate::mca::guard_or_abort;
use crate::ompi::abi::SUCCESS;
use crate::ompi::coll::{Form, Outcome, OwnRequest, mpi};
use parking_lot::Mutex;
use std::ffi::c_int;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

struct Task(Pin<Box<dyn Future<Output = ()>>>);

// SAFETY: a task holds MPI's handles and buffers, which any thread may use, and one thread at a time polls it.
unsafe impl Send for Task {}

static TASKS: Mutex<Vec<Task>> = Mutex::new(Vec::new());
/// Lets an idle progress call return without the lock.
static HAS_TASKS: AtomicBool = AtomicBool::new(false);
static IS_REGISTERED: AtomicBool = AtomicBool::new(false);

/// A progress call takes as long as many looks at shared memory, and delays the one that succeeds.
const POLLS_PER_PROGRESS: usize = 16;

fn poll<Value>(future: Pin<&mut (impl Future<Output = Value> + ?Sized)>) -> Poll<Value> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

pub fn block_on<Value>(future: impl Future<Output = Value>) -> Value {
    let mut future = pin!(future);
    loop {
        for _ in 0..POLLS_PER_PROGRESS {
            if let Poll::Ready(value) = poll(future.as_mut()) {
                return value;
            }
        }
        join_progress_loop();
        (mpi().progress)();
    }
}

/// Polls the future before it returns: a few times, since ranks that call together are moments apart.
pub fn spawn(future: impl Future<Output = ()> + 'static) {
    let mut task = Task(Box::pin(future));
    if (0..POLLS_PER_PROGRESS).all(|_| poll(task.0.as_mut()).is_pending()) {
        let mut tasks = TASKS.lock();
        tasks.push(task);
        HAS_TASKS.store(true, Relaxed);
        join_progress_loop();
    }
}

/// Spawns a collective of ferry's own, for which no request waits. MPI's end does: MPI_Session_finalize has no barrier,
/// and a later rank could never finish its part with one that has gone.
pub fn spawn_unrequested(future: impl Future<Output = ()> + 'static) {
    static PENDING: AtomicUsize = AtomicUsize::new(0);
    static HAS_CLEANUP: AtomicBool = AtomicBool::new(false);
    extern "C" fn finish(_: usize) {
        guard_or_abort(|| block_on(wait_for(|| (PENDING.load(Relaxed) == 0).then_some(SUCCESS))));
        HAS_CLEANUP.store(false, Relaxed);
    }
    if !HAS_CLEANUP.swap(true, Relaxed) {
        // SAFETY: the name is a C string. Cleanups run last first, so communicators and the PML outlive this one.
        unsafe { (mpi().add_cleanup)(finish, c"ferry".as_ptr(), 0) };
    }
    PENDING.fetch_add(1, Relaxed);
    spawn(async {
        future.await;
        PENDING.fetch_sub(1, Relaxed);
    });
}

fn join_progress_loop() {
    if !IS_REGISTERED.load(Relaxed) && !IS_REGISTERED.swap(true, Relaxed) {
        (mpi().register_progress)(progress);
    }
}

/// What a non-blocking or persistent collective does each time that it is started.
pub trait Operation: Send + Sync + 'static {
    async fn run(&self) -> Outcome;
}

/// Gives the caller a request of ferry's own.
///
/// # Safety
/// The form is that of the current call, on `comm`.
pub unsafe fn give_request(comm: usize, form: Form, operation: Arc<impl Operation>) -> Outcome {
    let start = move |request: OwnRequest| {
        let operation = Arc::clone(&operation);
        let task = async move {
            let outcome = operation.run().await;
            // So that the communicator's last reference goes with the request, in the application's call.
            drop(operation);
            request.complete(outcome);
        };
        guard_or_abort(|| spawn(task));
        SUCCESS
    };
    // SAFETY: the caller's promise.
    unsafe { OwnRequest::create(comm, form, Box::new(start)) }
}

extern "C" fn progress() -> c_int {
    direct::note_presence();
    if HAS_TASKS.load(Relaxed) { guard_or_abort(advance) } else { 0 }
}

/// Holds no lock while it polls, since a task's calls into MPI may come back here, or start another task.
fn advance() -> c_int {
    let mut polled = std::mem::take(&mut *TASKS.lock());
    let before = polled.len();
    polled.retain_mut(|task| poll(task.0.as_mut()).is_pending());
    let ended = before - polled.len();
    let mut tasks = TASKS.lock();
    polled.append(&mut tasks);
    HAS_TASKS.store(!polled.is_empty(), Relaxed);
    *tasks = polled;
    ended as c_int
}

pub fn shut_down() {
    if IS_REGISTERED.swap(false, Relaxed) {
        (mpi().unregister_progress)(progress);
    }
    // What an unfinished task refers to has been torn down.
    std::mem::forget(std::mem::take(&mut *TASKS.lock()));
}
