//! Runs the futures of collectives in Open MPI's progress loop.

use crate::collective::wait_for;
use crate::mca::guard_or_abort;
use crate::ompi::abi::SUCCESS;
use crate::ompi::coll::{Form, Outcome, OwnRequest, mpi};
use crate::worklist::Worklist;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

struct Task(Pin<Box<dyn Future<Output = ()>>>);

// SAFETY: a task holds MPI's handles and buffers, which any thread may use, and one thread at a time polls it.
unsafe impl Send for Task {}

static TASKS: Worklist<Task> = Worklist::new();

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
        crate::ompi::progress::start();
        (mpi().progress)();
    }
}

/// Polls the future before it returns: a few times, since ranks that call together are moments apart.
pub fn spawn(future: impl Future<Output = ()> + 'static) {
    let mut task = Task(Box::pin(future));
    if (0..POLLS_PER_PROGRESS).all(|_| poll(task.0.as_mut()).is_pending()) {
        TASKS.push(task);
        crate::ompi::progress::start();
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

/// Returns whether any task has ended.
#[inline]
pub fn progress() -> bool {
    TASKS.poll(|task| task.take_if(|task| poll(task.0.as_mut()).is_ready()).is_some())
}

pub fn shut_down() {
    // What an unfinished task refers to has been torn down.
    std::mem::forget(TASKS.take_all());
}
