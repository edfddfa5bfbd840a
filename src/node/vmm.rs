//! VMM memory that peers map. The unit is an extent: the consecutive chunks that hold one buffer.
//!
//! The application may remap a chunk between any two calls, and keep its pointers. So the chunks are looked up for each
//! call, and whatever lasts longer, such as a graph or a window, does not use their mappings.

use super::exports::{self, Exported, SharedAddress};
use super::vmm_socket::{self, Files, MOST_CHUNKS};
use crate::device::{Chunk, Error, IpcHandle, Result};
use crate::engine::{DeviceAddress, Engine, Urgency};
use crate::{Lock, explain};
use arrayvec::ArrayVec;
use bytemuck::{Pod, Zeroable};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A mapping costs hundreds of microseconds a chunk, which memory that is used once would not repay. A call may have its
/// input and its output in one extent.
const USES_BEFORE_EXPORT: u8 = 2;
/// The ids of extents start above those of all allocations.
pub(super) const FIRST_ID: u64 = 1 << 63;

static EXTENTS: Lock<FxHashMap<Extent, (&'static Engine, State)>> = Lock::new(FxHashMap::with_hasher(FxBuildHasher));

#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Extent {
    base: usize,
    size: usize,
    /// The highest of its chunks, which rises when any of them is remapped.
    newest_id: u64,
}

#[derive(Clone, Copy)]
enum State {
    Used(u8),
    Exported { id: u64 },
    Private,
}

type Chunks = ArrayVec<Chunk, MOST_CHUNKS>;

impl Extent {
    /// Lists its chunks. `None` unless few enough of the engine's GPU hold all of the bytes.
    fn around(engine: &Engine, address: usize, bytes: usize, chunks: &mut Chunks) -> Option<Extent> {
        let (vmm, mut end) = (engine.runtime.vmm().ok()?, address);
        while end - address < bytes.max(1) {
            let chunk = vmm.find_chunk(end).filter(|chunk| chunk.ordinal == engine.device.ordinal)?;
            chunks.try_push(chunk).ok()?;
            end = chunk.base + chunk.size;
        }
        let (base, newest_id) = (chunks[0].base, chunks.iter().map(|chunk| chunk.id).max()?);
        Some(Extent { base, size: end - base, newest_id })
    }

    /// With their engine, unless one has been unmapped since.
    fn chunks(&self) -> Option<(&'static Engine, Chunks)> {
        let (engine, _) = *EXTENTS.lock().get(self)?;
        let mut chunks = Chunks::new();
        (Extent::around(engine, self.base, self.size, &mut chunks)? == *self).then_some((engine, chunks))
    }

    pub fn is_live(&self) -> bool {
        self.chunks().is_some()
    }

    /// Returns its id if peers may have mapped it.
    pub fn forget(&self) -> Option<u64> {
        if let (_, State::Exported { id }) = EXTENTS.lock().remove(self)? { Some(id) } else { None }
    }

    /// Each file keeps its chunk's memory taken, so none stays open.
    fn open_files(&self) -> Result<Files> {
        let (engine, chunks) = self.chunks().ok_or(Error::Unavailable("it has been unmapped".into()))?;
        engine.call(|runtime| chunks.iter().map(|it| Ok((runtime.vmm()?.export_chunk(it.base)?, it.size))).collect())
    }

    #[cold]
    fn export(&self) -> State {
        static NEXT_ID: AtomicU64 = AtomicU64::new(FIRST_ID);
        let serve = |_| vmm_socket::serve(|handle| Extent::from_handle(handle).open_files().ok());
        match self.open_files().and_then(serve) {
            Ok(()) => {
                exports::note_shared(self.size);
                State::Exported { id: NEXT_ID.fetch_add(1, Relaxed) }
            }
            Err(error) => {
                explain!("{} bytes of VMM memory at {:#x} cannot be mapped: {error}", self.size, self.base);
                State::Private
            }
        }
    }

    /// Counts a use.
    fn state(&self, engine: &'static Engine) -> State {
        let before = {
            let mut extents = EXTENTS.lock();
            let (known_engine, state) = extents.entry(*self).or_insert((engine, State::Used(0)));
            // VMM memory may outlive a reset of its device.
            *known_engine = engine;
            match *state {
                // Other threads go on without it, while this one exports it.
                State::Used(USES_BEFORE_EXPORT) => std::mem::replace(state, State::Private),
                State::Used(uses) => std::mem::replace(state, State::Used(uses + 1)),
                settled => settled,
            }
        };
        match before {
            State::Used(0) => exports::add_to_sweep(self.size, Exported::Extent(*self)),
            State::Used(USES_BEFORE_EXPORT) => {
                let state = self.export();
                EXTENTS.lock().entry(*self).and_modify(|known| known.1 = state);
                return state;
            }
            _ => {}
        }
        before
    }

    fn to_handle(self) -> IpcHandle {
        let mut handle = IpcHandle::zeroed();
        handle.0[..size_of::<Extent>()].copy_from_slice(bytemuck::bytes_of(&self));
        handle
    }

    fn from_handle(handle: &IpcHandle) -> Extent {
        bytemuck::pod_read_unaligned(&handle.0[..size_of::<Extent>()])
    }
}

/// Adds what a peer needs to map `bytes` at an address, for one call.
#[inline(never)]
pub(super) fn share(at: &DeviceAddress, bytes: usize, private: SharedAddress) -> Option<SharedAddress> {
    (super::own()?.vmm_is_refused.0.load(Relaxed) == 0).then_some(())?;
    let extent = Extent::around(at.engine, at.address, bytes, &mut Chunks::new())?;
    let State::Exported { id } = extent.state(at.engine) else { return None };
    Some(SharedAddress { base: extent.base, size: extent.size, id, handle: extent.to_handle(), ..private })
}

/// Maps a peer's extent. After any error but `Busy` the peer offers no more, since staging is slower than its own copies.
pub(super) fn open(engine: &'static Engine, shared: &SharedAddress) -> Result<usize> {
    let map = || {
        if engine.runtime.vmm()?.mapping_waits() && !engine.is_idle(Urgency::Low) {
            return Err(Error::Busy);
        }
        let files = vmm_socket::fetch(shared.owner, &shared.handle)?;
        if files.iter().try_fold(0, |sum: usize, (_, size)| sum.checked_add(*size)) != Some(shared.size) {
            return Err(Error::Unavailable("its chunks have another size".into()));
        }
        engine.call(|runtime| runtime.vmm()?.map_chunks(&files, engine.device.ordinal))
    };
    map().inspect_err(|error| {
        let owner = super::peer(shared.owner).filter(|_| !matches!(error, Error::Busy));
        owner.inspect(|owner| owner.vmm_is_refused.0.store(1, Relaxed));
    })
}
