//! Events: the ends of peer copies, and points in the application's own work for those to wait for.

use super::opencl::{ClEvent, opencl};
use super::{Code, Failure, Outcome, entry, handle, required};
use crate::device::{self, Backend, Device, Runtime, Stream, opencl::Command};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// Between two looks at an event of the application's.
pub(super) const POLL_INTERVAL: Duration = Duration::from_micros(20);

/// A handle, which is never used twice. A struct, so that the compiler refuses a runtime's event in its place.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Event {
    pub id: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub enum State {
    Pending = 0,
    /// An event of the application's has happened, or a copy has ended within one device or OpenCL context.
    Done = 1,
    /// A copy has ended that went directly between two devices.
    DoneDirect = 2,
    /// A copy has ended that went through host memory.
    DoneStaged = 3,
}

#[derive(Clone, Copy)]
pub(super) enum Route {
    /// Within one device, or one OpenCL context.
    Local,
    Peer,
    Staged,
}

pub(super) struct Recorded {
    runtime: &'static dyn Runtime,
    device: Device,
    event: device::Event,
}

impl Drop for Recorded {
    fn drop(&mut self) {
        // At worst it leaks.
        let _ = self.runtime.enter(self.device).and_then(|_entered| self.runtime.destroy_event(self.event));
    }
}

pub(super) enum Signal {
    Copy(OnceLock<Outcome<Route>>),
    Recorded(Recorded),
    Command(Command),
}

/// Handles start far from zero and from any pointer, so that an uninitialised one is most likely refused.
static NEXT_ID: AtomicU64 = AtomicU64::new(0xfe44 << 48);
static LIVE: Mutex<BTreeMap<u64, Arc<Signal>>> = Mutex::new(BTreeMap::new());

impl Signal {
    pub fn publish(self: Arc<Self>) -> Event {
        let id = NEXT_ID.fetch_add(1, Relaxed);
        LIVE.lock().insert(id, self);
        Event { id }
    }

    pub fn find(Event { id }: Event) -> Outcome<Arc<Signal>> {
        LIVE.lock().get(&id).cloned().ok_or_else(|| {
            let cure = "Make one of a runtime's event with ferry_event_record or ferry_opencl_import_event";
            Failure(Code::ForeignEvent, format!("{id:#x} is no event of ferry's, or has been released. {cure}"))
        })
    }

    pub fn state(&self) -> Outcome<State> {
        let has_happened = match self {
            Signal::Copy(outcome) => {
                return Ok(match outcome.get().cloned().transpose()? {
                    None => State::Pending,
                    Some(Route::Local) => State::Done,
                    Some(Route::Peer) => State::DoneDirect,
                    Some(Route::Staged) => State::DoneStaged,
                });
            }
            Signal::Recorded(Recorded { runtime, device, event }) => {
                runtime.enter(*device).and_then(|_entered| runtime.has_happened(*event))
            }
            Signal::Command(command) => command.has_ended(),
        };
        Ok(if has_happened? { State::Done } else { State::Pending })
    }

    pub fn wait(&self) -> Outcome {
        if let Signal::Copy(outcome) = self {
            outcome.wait();
        }
        while matches!(self.state()?, State::Pending) {
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }
}

/// An event for the work now on a hipStream_t or cudaStream_t of the current device. Null is the null stream.
///
/// # Safety
/// `stream` is live or null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_event_record(stream: *mut c_void, event: Option<&mut Event>) -> Code {
    entry("ferry_event_record", || {
        let event = required(event, "event")?;
        let runtime = device::runtime().filter(|runtime| runtime.backend() != Backend::OpenCl);
        let Some((runtime, device)) = runtime.and_then(|runtime| Some((runtime, runtime.current_device()?))) else {
            let message = "this thread has no HIP or CUDA device. On OpenCL, call ferry_opencl_import_event";
            return Err(Failure(Code::Unavailable, message.into()));
        };
        let recorded = Recorded { runtime, device, event: runtime.create_event()? };
        runtime.record_event(recorded.event, Stream(stream as usize))?;
        *event = Arc::new(Signal::Recorded(recorded)).publish();
        Ok(())
    })
}

/// An event for a cl_event of an attached context. ferry retains that, and flushes its queue.
///
/// # Safety
/// `source` is live or null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_opencl_import_event(source: *mut ClEvent, event: Option<&mut Event>) -> Code {
    entry("ferry_opencl_import_event", || {
        let (source, event) = (handle(source, "source")?, required(event, "event")?);
        // SAFETY: the caller's promise.
        let command = unsafe { opencl()?.retain_event(source) }?.ok_or_else(|| {
            Failure(Code::ForeignEvent, "the event's context is not attached. Call ferry_opencl_attach first".into())
        })?;
        *event = Arc::new(Signal::Command(command)).publish();
        Ok(())
    })
}

/// Does not block. A copy that failed gives its error here.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_event_query(event: Event, state: Option<&mut State>) -> Code {
    entry("ferry_event_query", || {
        *required(state, "state")? = Signal::find(event)?.state()?;
        Ok(())
    })
}

/// Blocks until the event has happened. A copy that failed gives its error here.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_event_wait(event: Event) -> Code {
    entry("ferry_event_wait", || Signal::find(event)?.wait())
}

/// Ends the handle. Copies that it stands for, or that wait for it, go on.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_event_release(event: Event) -> Code {
    entry("ferry_event_release", || Signal::find(event).map(|_dropped_unlocked| drop(LIVE.lock().remove(&event.id))))
}
