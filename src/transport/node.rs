//! What a rank needs to work on its peers' device memory: their segments, mappings of their allocations, and a queue for
//! each of its own GPUs, whose progress they can watch.

use super::belt::Belts;
use super::buffer::{Buffer, DeviceAddress};
use super::exports::{Exports, SharedAddress};
use super::mappings::{Mapper, MappingKey, Mappings};
use super::segment::{BOARDS, Segment, SegmentKey, Shared};
use super::staging::StagingArea;
use super::ticket::{Phase, Use};
use crate::device::{self, Board, Error, Gpu, Mark, Queue, Reach, Result, Status, Stream};
use crate::{explain, settings, stats, warn};
use rustc_hash::FxHashMap;
use std::sync::atomic::Ordering::Relaxed;

/// This rank's staging area and five peers': further peers' are read unpinned, which is slower.
const MOST_PINNED_AREAS: usize = 6;

/// For so many turns of housekeeping, freed memory may stay mapped because messages are under way.
const MOST_POSTPONED_CLOSINGS: u32 = 5;

/// A one-way stream flows faster when its receiver issues the copies, which after this many is worth a switch of the GPU.
pub(super) const MOST_HANDED_OVER: i32 = 96;

/// Names queued work so that any rank on the node can poll it. It is plain data.
#[derive(Clone, Copy, Debug)]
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

    fn open(self, shared: &SharedAddress) -> Option<usize> {
        let opened = self.enter().and_then(|_entered| self.runtime.open_mapping(&shared.handle));
        let opened = opened
            .inspect_err(|error| explain!("staging a peer's {} bytes at {:#x}: {error}", shared.size, shared.base));
        let base = opened.inspect(|_| stats::IPC_OPENS.add(1)).ok()?;
        // Every copy is checked against the size that the peer wrote, so that is checked against the runtime's.
        if device::locate(base).is_some_and(|found| found.size > 0 && !found.contains(base, shared.size)) {
            explain!("staging a peer's {} bytes at {:#x}: the allocation is shorter", shared.size, shared.base);
            self.close(base);
            return None;
        }
        Some(base)
    }

    fn close(self, base: usize) {
        stats::IPC_CLOSES.add(1);
        if self.is_alive()
            && let Err(error) = self.enter().and_then(|_entered| self.runtime.close_mapping(base))
        {
            explain!("a peer's memory stays mapped: {error}");
        }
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
type Segments = FxHashMap<SegmentKey, Option<&'static Segment>>;

pub struct Node {
    pub(super) own: &'static Segment,
    key: SegmentKey,
    segments: Segments,
    exports: Exports,
    mappings: Mappings<&'static Gpu>,
    postponed_closings: u32,
    /// A queue uses the board with its own index.
    queues: Vec<Queue>,
    /// Staging areas by address, with the GPU that pinned each if that worked.
    pinned_areas: Vec<(usize, Option<&'static Gpu>)>,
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
        let own = Segment::create()?;
        Ok(Node {
            own,
            key: own.key(),
            segments: [(own.key(), Some(own))].into_iter().collect(),
            exports: Exports::default(),
            mappings: Mappings::new(settings::MAPPING_LIMIT.bytes()),
            postponed_closings: 0,
            queues: Vec::new(),
            pinned_areas: Vec::new(),
            belts: Belts::default(),
            doors: FxHashMap::default(),
            has_used_shared_gpu: false,
            handed_over: 0,
        })
    }

    pub fn key(&self) -> SegmentKey {
        self.key
    }

    pub(super) fn segment(&mut self, key: SegmentKey) -> Option<&'static Segment> {
        let explain = |error: &_| {
            explain!("a peer's data goes through Open MPI's own staging; its shared memory is out of reach: {error}")
        };
        *self.segments.entry(key).or_insert_with(|| Segment::open(key).inspect_err(explain).ok())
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
        Some(Lease { address, suits_kernels: true, mapping: Some(key) })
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
        let queue = Queue::new(gpu, self.own.boards.get(board).ok_or_else(too_many)?);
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

    pub(super) fn flush(&mut self) {
        self.queues.iter_mut().for_each(Queue::flush);
        if std::mem::take(&mut self.has_used_shared_gpu) {
            self.note_gpu_use(now());
        }
    }

    /// Where a completion will show, if that is within reach.
    pub fn find(&mut self, completion: &Completion) -> Option<(&'static Board, Mark)> {
        let segment = if completion.owner == self.key { self.own } else { self.segment(completion.owner)? };
        Some((segment.boards.get(completion.board)?, completion.mark))
    }

    /// The same, where `None` counts as a failure.
    pub fn watch(&mut self, completion: &Completion) -> Option<(&'static Board, Mark)> {
        self.find(completion).or_else(|| {
            warn!("a device message failed: a peer's shared memory is out of reach, or corrupt. Check ulimit -v.");
            None
        })
    }

    pub fn status(&mut self, completion: &Completion) -> Status {
        self.watch(completion).map_or(Status::Failed, |(board, mark)| board.status(mark))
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
    pub(super) fn pin_area(&mut self, area: &StagingArea, buffer: &Buffer) {
        let address = std::ptr::from_ref(area) as usize;
        self.pinned_areas.retain(|(_, gpu)| gpu.is_none_or(|gpu| !gpu.was_reset()));
        if let Some(DeviceAddress { gpu, .. }) = buffer.device()
            && self.pinned_areas.len() < MOST_PINNED_AREAS
            && self.pinned_areas.iter().all(|(pinned, _)| *pinned != address)
        {
            self.pinned_areas.push((address, gpu.pin(address, size_of::<StagingArea>()).ok().map(|_| *gpu)));
        }
    }

    /// Moves `bytes` into a buffer by way of pinned memory. `fetch` fills a chunk with the data at an offset.
    pub fn relay(
        &mut self,
        target: &Buffer,
        bytes: usize,
        mut fetch: impl FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.pin_area(&self.own.staging, target);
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

    /// The work that is due every few milliseconds. Closing a mapping waits for the whole device, so it is left for a
    /// moment when no message does, unless none comes.
    pub(super) fn keep_house(&mut self, is_quiet: bool) {
        self.queues.iter_mut().for_each(Queue::check_health);
        self.exports.sweep(self.own);
        self.postponed_closings += u32::from(self.mappings.has_freed());
        if is_quiet || self.postponed_closings > MOST_POSTPONED_CLOSINGS {
            self.postponed_closings = 0;
            self.mappings.close_freed();
        }
    }

    /// Ends the tickets of the copies that this rank has issued. Their senders may look only when its boards are gone.
    fn sign_off(&self) {
        let tickets = self.segments.values().flatten().flat_map(|segment| Use::latest_of_each(&segment.tickets));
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
        self.sign_off();
        self.mappings.close_all();
        for (address, gpu) in self.pinned_areas.iter().filter_map(|(address, gpu)| Some((*address, (*gpu)?))) {
            // Nothing is left to do about a failure here.
            let _ = gpu.is_alive().then(|| gpu.enter().and_then(|_entered| gpu.runtime.unpin(address)));
        }
        // SAFETY: references into segments live only in the transport, which is being dropped.
        self.segments.values().flatten().for_each(|segment| unsafe { segment.detach() });
    }
}
