//! The segments of other processes, and the parts of them that this one's GPUs use.

use crate::device::{Error, Result};
use crate::engine::{ARENA_BYTES, Completion, Engine, Memory, Release, SharedCompletion, StreamKind};
use crate::shm::{Attached, PAGE_BYTES, Process, SegmentKey};
use crate::{Lock, explain, warn};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::sync::{Arc, OnceLock};

/// Further arenas of a peer are read unpinned, which is slower.
const PINNED_ARENAS_PER_PEER: usize = 2;

/// `None` remembers a failure.
static PEERS: Lock<FxHashMap<SegmentKey, Option<Attached<Process>>>> = Lock::new(FxHashMap::with_hasher(FxBuildHasher));
static PINNED: Lock<Vec<Arc<Pinned>>> = Lock::new(Vec::new());

/// A part of a peer's segment.
struct Pinned {
    owner: Attached<Process>,
    address: usize,
    bytes: usize,
    engine: &'static Engine,
    /// `None` remembers a failure.
    for_gpu: OnceLock<Option<usize>>,
}

pub fn explain_no_peer(error: &std::io::Error) {
    explain!("a peer's data goes through Open MPI's own staging; its shared memory is out of reach: {error}");
}

pub fn peer(key: SegmentKey) -> Option<Attached<Process>> {
    let known = PEERS.lock().get(&key).cloned();
    known.unwrap_or_else(|| {
        let opened = Attached::open(key).inspect_err(explain_no_peer).ok();
        PEERS.lock().insert(key, opened.clone());
        opened
    })
}

/// `None` if its flags are out of reach.
#[inline]
pub fn find(completion: &SharedCompletion) -> Option<Completion> {
    completion.attach(peer(completion.owner)?)
}

/// The same, where `None` counts as a failure.
#[inline]
pub fn watch(completion: &SharedCompletion) -> Option<Completion> {
    find(completion).or_else(|| {
        warn!("a device message failed: a peer's shared memory is out of reach, or corrupt. Check ulimit -v.");
        None
    })
}

/// Returns the address for GPUs, unless `most` parts of this size and owner are pinned already.
fn pin(engine: &'static Engine, owner: &Attached<Process>, address: usize, bytes: usize, most: usize) -> Option<usize> {
    let mut all = PINNED.lock();
    all.retain(|part| !part.engine.was_reset());
    let part = all.iter().find(|part| part.address == address).cloned().or_else(|| {
        (all.iter().filter(|part| part.bytes == bytes && part.owner.key() == owner.key()).count() < most)
            .then_some(())?;
        all.push(Arc::new(Pinned { owner: owner.clone(), address, bytes, engine, for_gpu: OnceLock::new() }));
        all.last().cloned()
    })?;
    drop(all);
    *part.for_gpu.get_or_init(|| engine.pin(address, bytes).ok())
}

/// The memory of a chunk at an address in a peer's segment, pinned if the budget allows.
pub fn pin_staged(engine: &'static Engine, owner: &Attached<Process>, address: usize) -> Memory {
    let offset = (address - owner.tail().start) % ARENA_BYTES;
    // This process's own arenas are its engines' to pin.
    let is_peer = super::joined().is_none_or(|own| own.key() != owner.key());
    let for_kernels =
        is_peer.then(|| pin(engine, owner, address - offset, ARENA_BYTES, PINNED_ARENAS_PER_PEER)).flatten();
    Memory { address: address - offset, for_kernels }.skip(offset)
}

/// Has a stream hold its later work until a batch of any stream on the node has ended.
pub fn wait_on_gpu(engine: &'static Engine, kind: StreamKind, earlier: &SharedCompletion) -> Result<()> {
    let flag_for_gpu = || {
        let (owner, completion) = (peer(earlier.owner)?, find(earlier)?);
        let (flags, sequence) = (completion.flags(), completion.sequence());
        let page = flags.batches_done.as_ptr() as usize;
        let offset = (flags.flag(sequence).as_ptr() as usize).checked_sub(page)?;
        let page = Engine::own_flags_for_gpu(page).or_else(|| pin(engine, &owner, page, PAGE_BYTES, usize::MAX))?;
        Some((page + offset, sequence.number))
    };
    let (flag, number) = flag_for_gpu().ok_or(Error::Unsupported("reach a rank's completion flags"))?;
    engine.submit(kind, |stream| engine.runtime.pinning()?.wait_for_value(stream, flag, number, false)).map(drop)
}

/// A segment is detached once it has been unpinned, and nothing else refers to it.
pub(super) fn forget(is_gone: impl Fn(&Process) -> bool) {
    let gone: Vec<_> = PEERS.lock().extract_if(|_, peer| peer.as_deref().is_some_and(&is_gone)).collect();
    for (key, peer) in gone {
        if !super::mappings::forget(key) {
            PEERS.lock().insert(key, peer);
        }
        let parts: Vec<_> = PINNED.lock().extract_if(.., |part| part.owner.key() == key).collect();
        for part in parts.iter().filter(|part| matches!(part.for_gpu.get(), Some(Some(_)))) {
            part.engine.release_later(Release::Pinned(part.address, Box::new(part.owner.clone())));
        }
    }
}
