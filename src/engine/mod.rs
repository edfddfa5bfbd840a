//! The transfer engine: all that ferry holds on a GPU, and every way in which it moves bytes there.
//!
//! | To | Use |
//! |---|---|
//! | Copy between any two [`Buffer`]s, and wait | [`copy`] |
//! | Move a buffer chunk by chunk, from or to any [`End`] | [`Pipeline`] |
//! | Queue a copy or a kernel, for a [`Completion`] | [`Engine::queue_copy`], [`Engine::submit`], then [`flush`] |
//! | Have a stream wait for peers, copy and reduce | [`steps::Steps`] |
//! | Borrow memory, as a [`Block`] | [`Engine::pinned`], [`Engine::scratch`] |

mod bar;
mod blocking;
mod buffer;
mod completion;
mod copy;
mod default_stream;
mod idle;
mod kernels;
pub mod layout;
mod linger;
mod peers;
mod pipeline;
mod pool;
mod queue;
pub mod reduce;
mod release;
pub mod ring;
mod signal;
pub mod steps;

pub use buffer::{Buffer, Convertor, DeviceAddress, Place};
pub use completion::{Completion, SharedCompletion};
pub use copy::{copy, pieces, relay};
pub use idle::Urgency;
pub use kernels::Kernel;
pub use peers::{Verdict, note_ranks_on_node};
pub use pipeline::{Callback, Chunk, DEPTH, End, Pipeline, Reader, Supply, Writer};
pub use pool::{ARENA_BYTES, Block, Memory};
pub use queue::{Reach, StreamKind, check_health, drain, flush, progress};
pub use release::{Release, release_on_idle_gpus};

use crate::device::{self, Allocation, Device, DeviceInfo, Entered, Error, Result, Runtime, Stream};
use crate::shm::MOST_ENGINES;
use crate::{explain, stats, warn};
use parking_lot::Mutex;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release as Publish};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

/// There is one for each GPU that the application uses, made at its first buffer.
pub struct Engine {
    pub runtime: &'static dyn Runtime,
    pub device: Device,
    pub info: DeviceInfo,
    /// Its place among the engines of the process, and so that of its flags.
    pub index: usize,
    peers: peers::Peers,
    /// For blocking copies.
    stream: Stream,
    /// A small allocation that a device reset takes away with ferry's streams and modules.
    reset_marker: Option<Allocation>,
    was_reset: AtomicBool,
    /// The newest buffer id seen. A buffer made after a reset is newer still.
    newest_id: AtomicU64,
    queue: OnceLock<queue::Queue>,
    kernels: kernels::Loaded,
    pinned: pool::Pool,
    scratch: pool::Pool,
    /// The part of the scratch that holds tables of datatypes.
    table_bytes: AtomicUsize,
    idleness: Mutex<idle::Idleness>,
    unreleased: Mutex<Vec<Release>>,
    /// The application has been seen to capture a blocking stream.
    captures_blocking_streams: AtomicBool,
}

impl PartialEq for Engine {
    fn eq(&self, other: &Engine) -> bool {
        std::ptr::eq(self, other)
    }
}

/// Engines are leaked. After a device reset, the next new one takes the place.
static ENGINES: [AtomicPtr<Engine>; MOST_ENGINES] = [const { AtomicPtr::new(std::ptr::null_mut()) }; _];
const MARKER_BYTES: usize = 256;

impl Engine {
    /// The engine for an allocation. Every use of an application's buffer begins here.
    #[inline]
    pub fn of(allocation: &Allocation) -> Result<&'static Engine> {
        // Without a range there is no id either.
        let is_new = |engine: &Engine| allocation.id > engine.newest_id.load(Relaxed) || allocation.size == 0;
        let engine = match Engine::find(allocation.device) {
            Some(engine) if !is_new(engine) => engine,
            _ => Engine::on(allocation.device)
                .inspect(|engine| _ = engine.newest_id.fetch_max(allocation.id, Relaxed))?,
        };
        engine.prepare_for(allocation).map(|()| engine)
    }

    /// That of the GPU which this thread has selected, or else any.
    pub fn current() -> Option<&'static Engine> {
        device::runtime()?.current_device().map_or_else(Engine::any_in_use, |device| Engine::on(device).ok())
    }

    /// That of any GPU which the application is known to use. HIP has a current device even in a program that uses none.
    pub fn any_in_use() -> Option<&'static Engine> {
        let current = || Engine::on(device::runtime()?.current_device().filter(|device| device.context != 0)?).ok();
        Engine::all().find(|engine| engine.is_alive()).or_else(current)
    }

    pub fn on(device: Device) -> Result<&'static Engine> {
        static TABLE: Mutex<()> = Mutex::new(());
        if let Some(engine) = Engine::find(device).filter(|engine| engine.is_alive()) {
            return Ok(engine);
        }
        let runtime = device::any_runtime().ok_or_else(|| Error::Unavailable("no GPU runtime is loaded".into()))?;
        let _only_writer = TABLE.lock();
        if let Some(engine) = Engine::find(device) {
            return Ok(engine);
        }
        let replaced = Engine::all().find(|engine| !engine.is_alive()).inspect(|old| old.pinned.drop_unused_arenas());
        let index = replaced.map_or_else(|| Engine::all().count(), |old| old.index);
        // Open MPI aborts on what follows from this without saying why.
        let complain = |error: &_| warn!("device {} cannot be used: {error}. Check the GPU's health.", device.ordinal);
        let engine = Box::leak(Box::new(Engine::open(runtime, device, index).inspect_err(complain)?));
        ENGINES[index].store(engine, Publish);
        Ok(engine)
    }

    #[inline]
    fn all() -> impl Iterator<Item = &'static Engine> {
        // SAFETY: an entry is null or leaked.
        ENGINES.iter().map_while(|engine| unsafe { engine.load(Acquire).as_ref() })
    }

    #[inline]
    fn find(device: Device) -> Option<&'static Engine> {
        Engine::all().find(|engine| engine.device == device && !engine.was_reset())
    }

    #[cold]
    fn open(runtime: &'static dyn Runtime, device: Device, index: usize) -> Result<Engine> {
        if index == MOST_ENGINES {
            return Err(Error::Unavailable(format!("one process uses more than {MOST_ENGINES} GPU contexts")));
        }
        let (_entered, ordinal) = (runtime.enter(device)?, device.ordinal);
        let info = runtime.describe(ordinal)?;
        let marker = runtime.allocate(MARKER_BYTES).ok().and_then(|address| runtime.locate(address));
        let reset_marker = marker.filter(|marker| marker.size > 0);
        stats::DEVICE_BYTES.add(MARKER_BYTES);
        let sharing = if info.time_sliced { ", time-sliced" } else { "" };
        explain!("device {ordinal} is {} at {}{sharing}", info.name, info.pci);
        Ok(Engine {
            runtime,
            device,
            info,
            index,
            peers: peers::Peers::new(runtime, ordinal),
            // The null stream serves too, though it waits for the application's work.
            stream: reset_marker.and_then(|_| runtime.create_stream().ok()).unwrap_or_default(),
            reset_marker,
            was_reset: AtomicBool::new(false),
            newest_id: AtomicU64::new(0),
            queue: OnceLock::new(),
            kernels: Default::default(),
            pinned: pool::Pool::new(ARENA_BYTES),
            scratch: pool::Pool::new(pool::scratch_arena_bytes()),
            table_bytes: AtomicUsize::new(0),
            idleness: Mutex::default(),
            unreleased: Mutex::default(),
            captures_blocking_streams: AtomicBool::new(false),
        })
    }

    /// No other engine of this process ever has the same.
    pub fn id(&self) -> usize {
        std::ptr::from_ref(self) as usize
    }

    /// As last seen; `is_alive` looks.
    pub fn was_reset(&self) -> bool {
        self.was_reset.load(Relaxed)
    }

    /// False once the application has reset the device: ferry's handles must then never be used again.
    pub fn is_alive(&self) -> bool {
        // An empty range means that the runtime did not answer, which is no reset.
        let is_gone = |marker: Allocation| {
            self.runtime.locate(marker.base).is_none_or(|found| found.size > 0 && found.id != marker.id)
        };
        if !self.was_reset() && self.reset_marker.is_some_and(is_gone) {
            self.was_reset.store(true, Relaxed);
        }
        !self.was_reset()
    }

    /// Handles may be kept on this GPU only if a reset would be noticed.
    fn can_keep_handles(&self) -> bool {
        self.reset_marker.is_some()
    }

    pub fn enter(&self) -> Result<Entered<'static>> {
        self.runtime.enter(self.device)
    }

    /// Makes calls of the runtime with this GPU selected.
    #[inline]
    pub fn call<Value>(&self, calls: impl FnOnce(&'static dyn Runtime) -> Result<Value>) -> Result<Value> {
        self.enter().and_then(|_entered| calls(self.runtime))
    }

    /// Otherwise the only fast host memory is the runtime's own, and kernels cannot address it.
    pub fn pins_in_place(&self) -> bool {
        self.runtime.pinning().is_ok()
    }
}
