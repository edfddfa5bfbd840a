//! Events, within a process and between processes.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use memmap2::MmapRaw;
use parking_lot::Mutex;

use crate::device::Device;
use crate::error::{Error, Result, require};
use crate::handles::Handles;
use crate::ledger::{Block, Export, HOST};
use crate::stream::{Marker, Stream, poll_until};

const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;
/// Blocking synchronisation and the three choices of fence, which change nothing here.
const HINTS: u32 = 1 | 0xE000_0000;

pub static EVENTS: Handles<Event> = Handles::new(Error::INVALID_HANDLE);

/// The state of an event that other processes can see.
pub struct Shared {
    mapping: MmapRaw,
    block: Block,
}

#[repr(C)]
struct Counters {
    recorded: AtomicU64,
    completed: AtomicU64,
}

impl Shared {
    fn new(block: Block) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { mapping: block.map()?, block }))
    }

    fn counters(&self) -> &Counters {
        // SAFETY: the mapping is a page that starts as zeros and that all processes use only through these atomics.
        unsafe { &*self.mapping.as_ptr().cast() }
    }
}

/// One recording of an event.
#[derive(Clone)]
pub enum Recording {
    Local(Marker, Arc<OnceLock<Instant>>),
    Shared(Arc<Shared>, u64),
}

impl Recording {
    pub fn is_reached(&self) -> bool {
        match self {
            Self::Local(marker, _) => marker.is_reached(),
            Self::Shared(shared, number) => shared.counters().completed.load(SeqCst) >= *number,
        }
    }

    pub fn wait(&self) {
        match self {
            Self::Local(marker, _) => marker.wait(),
            Self::Shared(..) => poll_until(|| self.is_reached()),
        }
    }
}

pub struct Event {
    device: Device,
    timed: bool,
    shared: Option<Arc<Shared>>,
    latest: Mutex<Option<Recording>>,
}

impl Event {
    pub fn new(flags: u32) -> Result<Arc<Self>> {
        let (timed, interprocess) = (flags & DISABLE_TIMING == 0, flags & INTERPROCESS != 0);
        let known = flags & !(DISABLE_TIMING | INTERPROCESS | HINTS) == 0;
        require(known && !(timed && interprocess), Error::INVALID_VALUE)?;
        let shared = interprocess.then(|| Shared::new(Block::allocate(HOST, size_of::<Counters>())?)).transpose()?;
        Ok(Arc::new(Self { device: Device::current(), timed, shared, latest: Mutex::default() }))
    }

    pub fn export(&self) -> Result<Export> {
        Ok(self.shared.as_ref().ok_or(Error::INVALID_CONFIGURATION)?.block.export(0, 0, true))
    }

    pub fn import(export: &Export) -> Result<Arc<Self>> {
        let block = Block::import(export).filter(|block| block.physical == HOST).ok_or(Error::INVALID_VALUE)?;
        let shared = Some(Shared::new(block)?);
        Ok(Arc::new(Self { device: Device::current(), timed: false, shared, latest: Mutex::default() }))
    }

    pub fn record(&self, stream: &Stream) -> Result {
        require(stream.device() == self.device, Error::INVALID_HANDLE)?;
        if let Some(shared) = self.shared.clone() {
            let number = shared.counters().recorded.fetch_add(1, SeqCst) + 1;
            stream.enqueue(move || _ = shared.counters().completed.fetch_max(number, SeqCst))?;
        } else {
            let time = Arc::new(OnceLock::new());
            let stamp = time.clone();
            let marker = stream.enqueue(move || _ = stamp.set(Instant::now()))?;
            *self.latest.lock() = Some(Recording::Local(marker, time));
        }
        Ok(())
    }

    pub fn latest(&self) -> Option<Recording> {
        match &self.shared {
            Some(shared) => Some(Recording::Shared(shared.clone(), shared.counters().recorded.load(SeqCst))),
            None => self.latest.lock().clone(),
        }
    }

    pub fn time(&self) -> Result<Instant> {
        match self.latest() {
            Some(Recording::Local(_, time)) if self.timed => time.get().copied().ok_or(Error::NOT_READY),
            _ => Err(Error::INVALID_HANDLE),
        }
    }
}
