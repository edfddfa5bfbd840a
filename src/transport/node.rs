//! What a rank needs to work on its peers' device memory: their segments, mappings of their allocations, and a queue for
//! each of its own GPUs, whose progress they can watch.

use super::belt::Belts;
use super::buffer::{Buffer, DeviceAddress};
use super::exports::{Exports, SharedAddress};
use super::mappings::{Mapper, MappingKey, Mappings, Refusal};
use super::segment::{Attached, BOARDS, Segment, SegmentKey, Shared};
use super::staging::StagingArea;
use super::ticket::{Phase, Use};
use crate::device::reduce::MOST_OPERANDS;
use crate::device::{self, Error, Gpu, IpcHandle, Mark, Queue, Reach, Release, Result, Status, Stream, Urgency};
use crate::{explain, settings, stats, warn};
use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed};

/// This rank's staging area and five peers': further peers' are read unpinned, which is slower.
const MOST_PINNED_AREAS: usize = 6;

/// For so many turns of housekeeping, freed memory may stay mapped because messages are under way.
const MOST_POSTPONED_CLOSINGS: u32 = 5;

/// A one-way stream flows faster when its receiver issues the copies, which after this many is worth a switch of the GPU.
pub(super) const MOST_HANDED_OVER: i32 = 96;

/// Names queued work so that any rank on the node can poll it. It is plain data.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Completion {
    owner: SegmentKey,
    board: usize,
    mark: Mark,
}

/// A shared address, made usable on one of this rank's GPUs. Give it back to `Node::release` after the work has ended.
#[must_use]
pub struct Lease {
    pub address: usize,
    /// Otherwise only the runtime's copies may use it.
    pub suits_kernels: bool,
    mapping: Option<MappingKey>,
}

impl Mapper for &'static Gpu {
    fn key(self) -> usize {
        std::ptr::from_ref(self) as usize
    }

    fn open(self, shared: &SharedAddress) -> std::result::Result<usize, Refusal> {
        self.release_if_idle(Urgency::Low);
        // A new allocation may have the handle of a freed one, and would be answered with its mapping.
        if self.is_closing(|handle| *handle == shared.handle) {
            return Err(Refusal::ForNow);
        }
        let base = self.enter().and_then(|_entered| self.runtime.open_mapping(&shared.handle)).map_err(|error| {
            explain!("staging a peer's {} bytes at {:#x}: {error}", shared.size, shared.base);
            if self.is_closing(|_| true) { Refusal::ForNow } else { Refusal::ForGood }
        })?;
        stats::IPC_OPENS.add(1);
        note_shared(shared.size);
        // Every copy is checked against the size that the peer wrote, so that is checked against the runtime's.
        if device::locate(base).is_some_and(|found| found.size > 0 && !found.contains(base, shared.size)) {
            explain!("staging a peer's {} bytes at {:#x}: the allocation is shorter", shared.size, shared.base);
            self.close(base, shared.handle);
            return Err(Refusal::ForGood);
        }
        Ok(base)
    }

    fn close(self, base: usize, handle: IpcHandle) {
        stats::IPC_CLOSES.add(1);
        self.release_later(Release::Mapping { base, handle });
    }
}

/// An application that frees so much may need it back at once.
const LARGE_BYTES: usize = 128 << 20;
static HAS_SHARED_LARGE: AtomicBool = AtomicBool::new(false);

pub(super) fn note_shared(bytes: usize) {
    HAS_SHARED_LARGE.fetch_or(bytes >= LARGE_BYTES, Relaxed);
}

/// Whether this rank has ever exported or mapped a large allocation.
#[inline]
pub fn has_shared_large() -> bool {
    HAS_SHARED_LARGE.load(Relaxed)
}

/// Where a completion will show. It keeps that memory attached.
pub struct Watch {
    segment: Arc<Attached<Segment>>,
    board: usize,
    mark: Mark,
}

impl Watch {
    #[inline]
    pub fn status(&self) -> Status {
        self.segment.boards[self.board].status(self.mark)
    }

    /// For the mark of a default stream, which after a failure reads as done, so that no stream waits for ever.
    pub fn has_failed(&self) -> bool {
        self.segment.boards[self.board].has_failed()
    }
}

/// Microseconds on a clock that the processes of a node share.
pub fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it fills the struct.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

/// Attached segments, this rank's among them. `None` remembers a failure.
type Segments = FxHashMap<SegmentKey, Option<Arc<Attached<Segment>>>>;

pub struct Node {
    /// It lives as long as its entry in `segments`.
    pub(super) own: &'static Segment,
    key: SegmentKey,
    segments: Segments,
    exports: Exports,
    mappings: Mappings<&'static Gpu>,
    postponed_closings: u32,
    /// A queue uses the board with its own index.
    queues: Vec<Queue>,
    /// Staging areas by address, with the GPU that pinned each if that worked.
    pinned_areas: Vec<(SegmentKey, usize, Option<&'static Gpu>)>,
    /// Pages with the counts of peers' streams, by address, with the GPU that pinned each and its own address for it.
    pinned_counts: Vec<(SegmentKey, usize, &'static Gpu, usize)>,
    /// When the exports were last swept for a barrier.
    swept_at: u64,
    pub(super) belts: Belts,
    /// The edition of each door that was last tried, and whether it admits this rank.
    doors: FxHashMap<SegmentKey, (u64, bool)>,
    /// Work has been queued on a GPU where it matters who used it last.
    pub(super) has_used_shared_gpu: bool,
    /// By how many the copies that this rank has left to their senders outnumber its own sends.
    pub(super) handed_over: i32,
}

impl Node {
    pub(super) fn new() -> std::io::Result<Node> {
        let segment = Segment::create()?;
        // SAFETY: the node keeps the segment, and references into it live only in the transport, which drops the node last.
        let own: &'static Segment = unsafe { &*std::ptr::from_ref(&**segment) };
        Ok(Node {
            own,
            key: own.key(),
            segments: [(own.key(), Some(segment))].into_iter().collect(),
            exports: Exports::default(),
            mappings: Mappings::new(settings::MAPPING_LIMIT.bytes()),
            postponed_closings: 0,
            queues: Vec::new(),
            pinned_areas: Vec::new(),
            pinned_counts: Vec::new(),
            swept_at: now(),
            belts: Belts::default(),
            doors: FxHashMap::default(),
            has_used_shared_gpu: false,
            handed_over: 0,
        })
    }

    pub fn key(&self) -> SegmentKey {
        self.key
    }

    fn attached(&mut self, key: SegmentKey) -> Option<&Arc<Attached<Segment>>> {
        let explain = |error: &_| {
            explain!("a peer's data goes through Open MPI's own staging; its shared memory is out of reach: {error}")
        };
        self.segments.entry(key).or_insert_with(|| Segment::open(key).inspect_err(explain).ok()).as_ref()
    }

    pub(super) fn segment(&mut self, key: SegmentKey) -> Option<&'static Segment> {
        // SAFETY: a segment is forgotten only when no receive or mapping refers to it.
        self.attached(key).map(|segment| unsafe { &*std::ptr::from_ref(&***segment) })
    }

    pub fn share(&mut self, at: &DeviceAddress) -> SharedAddress {
        self.exports.share(self.own, at)
    }

    /// Makes `bytes` at a shared address usable on `gpu`. `None` means that the data must be staged.
    pub fn map(&mut self, gpu: &'static Gpu, shared: &SharedAddress, bytes: usize) -> Option<Lease> {
        if !settings::IPC.is_on() {
            return None;
        }
        if shared.owner == self.key {
            let allocation = device::locate(shared.address)?;
            let suits_kernels =
                allocation.device == gpu.device && !allocation.is_managed && allocation.contains(shared.address, bytes);
            return Some(Lease { address: shared.address, suits_kernels, mapping: None });
        }
        if !shared.can_be_mapped(bytes) {
            return None;
        }
        if !gpu.reaches(shared.gpu) {
            static EXPLAINED: std::sync::Once = std::sync::Once::new();
            let ordinal = gpu.device.ordinal;
            EXPLAINED.call_once(|| {
                explain!("staging: a peer's GPU is hidden from this rank, or device {ordinal} has no peer access to it")
            });
            return None;
        }
        let frees = &self.segment(shared.owner)?.frees;
        let (address, key) = self.mappings.acquire(gpu, shared, frees)?;
        Some(Lease { address, suits_kernels: gpu.runs_kernels_on(shared.gpu), mapping: Some(key) })
    }

    pub fn release(&mut self, lease: Lease) {
        lease.mapping.into_iter().for_each(|key| self.mappings.release(key));
    }

    fn board_of(&mut self, gpu: &'static Gpu) -> Result<usize> {
        self.queues.iter().position(|queue| std::ptr::eq(queue.gpu, gpu)).map_or_else(|| self.add_queue(gpu), Ok)
    }

    #[cold]
    fn add_queue(&mut self, gpu: &'static Gpu) -> Result<usize> {
        let board = self.queues.iter().position(|queue| !queue.gpu.is_alive()).unwrap_or(self.queues.len());
        let too_many = || Error::Unavailable(format!("one rank uses more than {BOARDS} GPU contexts"));
        let queue = Queue::new(
            gpu,
            self.own.boards.get(board).ok_or_else(too_many)?,
            Box::new(self.segments[&self.key].clone()),
        );
        match self.queues.get_mut(board) {
            Some(reset) => *reset = queue,
            None => self.queues.push(queue),
        }
        Ok(board)
    }

    pub(super) fn queue(&mut self, gpu: &'static Gpu) -> Result<&mut Queue> {
        self.board_of(gpu).map(|board| &mut self.queues[board])
    }

    fn submit(&mut self, gpu: &'static Gpu, add: impl FnOnce(&mut Queue) -> Result<Mark>) -> Result<Completion> {
        let board = self.board_of(gpu)?;
        self.has_used_shared_gpu |= takes_turns(gpu);
        add(&mut self.queues[board]).map(|mark| Completion { owner: self.key, board, mark })
    }

    /// Queues a copy, in no order with other work. It starts when the transport is unlocked.
    ///
    /// # Safety
    /// As for `Queue::copy`.
    pub unsafe fn copy(
        &mut self,
        gpu: &'static Gpu,
        to: usize,
        from: usize,
        bytes: usize,
        reach: Reach,
    ) -> Result<Completion> {
        // SAFETY: the caller's promise.
        self.submit(gpu, |queue| unsafe { queue.copy(to, from, bytes, reach) })
    }

    /// Queues what `work` puts on the stream, such as a kernel, after earlier work queued this way.
    pub fn enqueue(&mut self, gpu: &'static Gpu, work: impl FnOnce(Stream) -> Result<()>) -> Result<Completion> {
        self.submit(gpu, |queue| queue.enqueue(work))
    }

    /// As `enqueue`, after work on any GPU of the node, and in order only with other work that is queued this way.
    pub fn enqueue_after(
        &mut self,
        gpu: &'static Gpu,
        earlier: impl IntoIterator<Item = Completion>,
        work: impl FnOnce(Stream) -> Result<()>,
    ) -> Result<Completion> {
        let words: ArrayVec<_, MOST_OPERANDS> =
            earlier.into_iter().map(|it| Ok((self.word_for(gpu, &it)?, it.mark.value))).collect::<Result<_>>()?;
        let wait = |stream| words.iter().try_for_each(|&(word, value)| gpu.runtime.wait_for_value(stream, word, value));
        self.submit(gpu, |queue| queue.enqueue_waiting(|stream| wait(stream).and_then(|()| work(stream))))
    }

    /// The address at which `gpu` sees the count of a stream.
    fn word_for(&mut self, gpu: &'static Gpu, completion: &Completion) -> Result<usize> {
        let unreachable = || Error::Unavailable("a rank's completion flags are out of reach".into());
        let watch = self.find(completion).ok_or_else(unreachable)?;
        let board = &watch.segment.boards[watch.board];
        let (page, word) = (board.counts_page(), board.word(watch.mark).as_ptr() as usize);
        let offset = word.checked_sub(page).ok_or_else(unreachable)?;
        if completion.owner == self.key {
            return self
                .queues
                .get(watch.board)
                .and_then(Queue::counts_page)
                .map(|page| page + offset)
                .ok_or_else(unreachable);
        }
        self.pinned_counts.retain(|(_, _, gpu, _)| !gpu.was_reset());
        if let Some((.., on_gpu)) = self.pinned_counts.iter().find(|pinned| pinned.1 == page) {
            return Ok(on_gpu + offset);
        }
        let on_gpu = gpu.pin(page, device::PAGE_BYTES)?;
        self.pinned_counts.push((completion.owner, page, gpu, on_gpu));
        Ok(on_gpu + offset)
    }

    /// Names the end of the default stream's work so far.
    pub fn mark_default_stream(&mut self, gpu: &'static Gpu) -> Result<Completion> {
        self.submit(gpu, Queue::mark_default_stream)
    }

    pub(super) fn flush(&mut self) {
        self.queues.iter_mut().for_each(Queue::flush);
        if std::mem::take(&mut self.has_used_shared_gpu) {
            self.note_gpu_use(now());
        }
    }

    /// Where a completion will show, if that is within reach.
    pub fn find(&mut self, completion: &Completion) -> Option<Watch> {
        let &Completion { owner, board, mark } = completion;
        Some(Watch { segment: self.attached(owner).filter(|_| board < BOARDS)?.clone(), board, mark })
    }

    /// The same, where `None` counts as a failure.
    pub fn watch(&mut self, completion: &Completion) -> Option<Watch> {
        self.find(completion).or_else(|| {
            warn!("a device message failed: a peer's shared memory is out of reach, or corrupt. Check ulimit -v.");
            None
        })
    }

    pub fn status(&mut self, completion: &Completion) -> Status {
        self.watch(completion).map_or(Status::Failed, |watch| watch.status())
    }

    pub(super) fn note_gpu_use(&self, time: u64) {
        self.own.gpu_used_at.0.store(time, Relaxed);
    }

    /// When a rank last used its GPU, by `now`. On a time-sliced GPU the latest user can issue work without a switch.
    pub fn gpu_used_at(&mut self, rank: SegmentKey) -> u64 {
        self.segment(rank).map_or(0, |segment| segment.gpu_used_at.0.load(Relaxed))
    }

    /// The edition of a sender's door, if that admits this rank. Else zero.
    pub(super) fn try_door(&mut self, sender: &Segment) -> u64 {
        let (door, edition) = (&sender.staging.door, sender.staging.door.edition());
        if edition == 0 || !settings::STAGING_PULL.is_on() {
            return 0;
        }
        let (tried, admits) = self.doors.entry(sender.key()).or_default();
        if std::mem::replace(tried, edition) != edition {
            *admits = door.admits();
        }
        if *admits { edition } else { 0 }
    }

    /// Pins a staging area for copies with a buffer, if that is on a device and the budget allows.
    pub(super) fn pin_area(&mut self, segment: &Segment, buffer: &Buffer) {
        let address = std::ptr::from_ref(&segment.staging) as usize;
        self.pinned_areas.retain(|(_, _, gpu)| gpu.is_none_or(|gpu| !gpu.was_reset()));
        if let Some(DeviceAddress { gpu, .. }) = buffer.device()
            && self.pinned_areas.len() < MOST_PINNED_AREAS
            && self.pinned_areas.iter().all(|(_, pinned, _)| *pinned != address)
        {
            self.pinned_areas.push((
                segment.key(),
                address,
                gpu.pin(address, size_of::<StagingArea>()).ok().map(|_| *gpu),
            ));
        }
    }

    /// Moves `bytes` into a buffer by way of pinned memory. `fetch` fills a chunk with the data at an offset.
    pub fn relay(
        &mut self,
        target: &Buffer,
        bytes: usize,
        mut fetch: impl FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.pin_area(self.own, target);
        // SAFETY: no other rank uses the bounce chunk, and `self` is borrowed exclusively.
        let bounce = unsafe { self.own.staging.bounce.borrow() };
        (0..bytes).step_by(bounce.len()).try_for_each(|offset| {
            let length = bounce.len().min(bytes - offset);
            fetch(offset, &mut bounce[..length]).and_then(|()| target.write(offset, &bounce[..length]))
        })
    }

    /// Returns whether the GPUs have nothing left to do.
    pub(super) fn settle(&mut self) -> bool {
        self.queues.iter_mut().map(Queue::settle).filter(|is_idle| !is_idle).count() == 0
    }

    /// The work that is due every few milliseconds. Closing a mapping needs an idle GPU, so it is left for a moment when
    /// no message is under way, unless none comes.
    pub(super) fn keep_house(&mut self, is_quiet: bool) {
        self.queues.iter_mut().for_each(Queue::check_health);
        self.exports.sweep(self.own, 0, 0);
        self.postponed_closings += 1;
        if is_quiet || self.postponed_closings > MOST_POSTPONED_CLOSINGS {
            self.postponed_closings = 0;
            self.close_unneeded(is_quiet, Urgency::Low);
        }
    }

    /// For a call that synchronises ranks: after two of them, what was freed before can be allocated again. A barrier looks
    /// at allocations of any size, for a small share of the time since the last one.
    pub(super) fn release_freed(&mut self, is_barrier: bool, is_quiet: bool) {
        const MICROSECONDS_PER_CHECK: u64 = 4;
        if is_barrier {
            let last = std::mem::replace(&mut self.swept_at, now());
            self.exports.sweep(self.own, 0, ((self.swept_at - last) / MICROSECONDS_PER_CHECK) as usize);
        } else {
            self.exports.sweep(self.own, LARGE_BYTES, 0);
        }
        self.close_unneeded(is_quiet, Urgency::High);
    }

    fn close_unneeded(&mut self, is_quiet: bool, urgency: Urgency) {
        self.mappings.close_freed();
        let has_left = |segment: &Segment| segment.has_left.0.load(Acquire) != 0;
        let left: Vec<_> = self.segments.values().flatten().filter(|segment| has_left(segment)).cloned().collect();
        for segment in left {
            // A message that has completed at its sender may still wait there.
            let is_empty = || Use::all_have_ended(&segment.tickets);
            if self.mappings.forget(segment.key()) && is_quiet && is_empty() {
                self.forget(segment.key());
            }
        }
        device::release_on_idle_gpus(urgency);
    }

    /// The segment is detached once it has been unpinned.
    fn forget(&mut self, key: SegmentKey) {
        let segment = self.segments.remove(&key);
        let areas = self
            .pinned_areas
            .extract_if(.., |area| area.0 == key)
            .filter_map(|(_, address, gpu)| Some((address, gpu?)));
        let counts = self.pinned_counts.extract_if(.., |page| page.0 == key).map(|(_, address, gpu, _)| (address, gpu));
        areas
            .chain(counts)
            .for_each(|(address, gpu)| gpu.release_later(Release::Pinned(address, Box::new(segment.clone()))));
        self.doors.remove(&key);
    }

    /// Ends the tickets of the copies that this rank has issued. Their senders may look only when its boards are gone.
    fn sign_off(&mut self, keys: &[SegmentKey]) {
        let segments: Vec<_> = keys.iter().filter_map(|key| self.segment(*key)).collect();
        let tickets = segments.iter().flat_map(|segment| Use::latest_of_each(&segment.tickets));
        for ticket in tickets {
            let Some(completion) = ticket.completion().filter(|completion| completion.owner == self.key) else {
                continue;
            };
            let status = self.own.boards.get(completion.board).map(|board| board.status(completion.mark));
            ticket.advance(Phase::Running, if status == Some(Status::Done) { Phase::Done } else { Phase::Failed });
        }
    }
}

/// Whether ranks that share this GPU should leave their work to the one that used it last.
pub fn takes_turns(gpu: &Gpu) -> bool {
    settings::HAND_OVER.or_auto(gpu.info.time_sliced)
}

impl Drop for Node {
    fn drop(&mut self) {
        self.queues.clear();
        let keys: Vec<_> = self.segments.keys().copied().collect();
        self.sign_off(&keys);
        self.own.has_left.0.store(1, Ordering::Release);
        self.mappings.close_all();
        keys.into_iter().for_each(|key| self.forget(key));
        device::release_on_idle_gpus(Urgency::High);
    }
}
