//! Puts and Gets within a node: the origin copies to or from a mapping of the target's memory.

use super::staging;
use crate::datatype::{Packed, layout_of};
use crate::engine::layout::Layout;
use crate::engine::{self, Buffer, Completion, DeviceAddress, Engine, Kernel, Place, Reach};
use crate::node::{self, Lease, SharedAddress};
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::osc::{Access, Data, Kind, RmaRequest};
use crate::trace::{Route, Span};
use crate::{settings, stats};
use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::take;
use std::sync::Arc;

/// Well within the copy kernel's ring, which messages use too.
const MOST_COPIES: usize = 512;
/// A batch starts once it has this much data.
const BATCH_BYTES: usize = 4 << 20;

pub struct PendingCopy {
    completion: Completion,
    bytes: usize,
    request: RmaRequest,
    _lease: Lease,
    /// The kernel reads their tables, though the application may free its types.
    _layouts: [Option<Arc<Layout>>; 2],
}

/// One Put or Get.
pub struct Transfer<'a> {
    access: &'a Access,
    shared: &'a SharedAddress,
    is_put: bool,
    /// The origin's buffer.
    own: &'a Data,
    bytes: usize,
}

impl<'a> Transfer<'a> {
    #[inline]
    pub fn new(access: &'a Access, shared: &'a SharedAddress) -> Option<Self> {
        let (is_put, own, bytes) = match access.kind {
            Kind::Put => (true, &access.origin, access.origin.bytes()),
            Kind::Get => (false, &access.result, access.target.bytes()),
            _ => return None,
        };
        Some(Transfer { access, shared, is_put, own, bytes })
    }

    /// Returns the copy unless it has ended already. `None` leaves it, and the request, to an active message.
    #[inline]
    pub fn start(&self, request: &mut RmaRequest) -> Option<Option<PendingCopy>> {
        let span = Span::begin(c"ferry put or get", Route::Window, || self.bytes);
        let started = match self.own.contiguous_start().zip(self.access.target.contiguous_start()) {
            Some((start, _)) => self.start_flat(start, request).map(Some),
            None => self.start_typed(request),
        };
        if started.is_none() {
            span.abandon();
        }
        started.inspect(|_| stats::IPC_BYTES.add(self.bytes))
    }

    /// A lease that starts at the lowest byte of the target's data.
    #[inline]
    fn map(&self, engine: &'static Engine) -> Option<Lease> {
        let span = self.access.target.span();
        let address = self.shared.address.wrapping_add_signed(span.start as isize);
        node::note_gpu_use(engine);
        node::map(engine, &SharedAddress { address, ..*self.shared }, (span.end - span.start) as usize)
    }

    /// The destination and the source.
    #[inline]
    fn orient<End>(&self, own: End, target: End) -> (End, End) {
        if self.is_put { (target, own) } else { (own, target) }
    }

    #[inline]
    fn start_flat(&self, own: usize, request: &mut RmaRequest) -> Option<PendingCopy> {
        let (at, bytes) = (DeviceAddress::locate(own).transpose().ok()?, self.bytes);
        at.is_none_or(|at| !at.allocation.lives_on_host).then_some(())?;
        let engine = at.map(|at| at.engine).or_else(Engine::any_in_use)?;
        let lease = self.map(engine)?;
        let (to, from) = self.orient(own, lease.address);
        let suits_kernels = lease.suits_kernels && at.is_some_and(|at| at.suits_kernels(bytes));
        let reach = Reach::of(suits_kernels, self.is_put && self.shared.gpu != engine.info.identity);
        // SAFETY: MPI lends the origin's buffer until the copy is reported, and the lease is kept as long.
        let completion = unsafe { engine.queue_copy(to, from, bytes, reach) }.ok()?;
        Some(PendingCopy { completion, bytes, request: take(request), _lease: lease, _layouts: [None, None] })
    }

    /// With a host buffer it waits.
    #[inline(never)]
    fn start_typed(&self, request: &mut RmaRequest) -> Option<Option<PendingCopy>> {
        let (target, bytes) = (&self.access.target, self.bytes);
        // SAFETY: MPI lends the origin's buffer until the copy is reported.
        let packed = unsafe { staging::elements(self.own).packed() }?.ok()?;
        // SAFETY: as above.
        let own = unsafe { packed.buffer(bytes) }.ok()?;
        let engine = own.engine().or_else(Engine::any_in_use).filter(|engine| engine.kernel(Kernel::Pack).is_ok())?;
        let (lease, layout) = (self.map(engine).filter(|lease| lease.suits_kernels)?, layout_of(target.datatype())?);
        let side = layout.side(engine, lease.address.wrapping_sub(target.span().start as usize)).ok()?;
        if own.engine().is_none() {
            // SAFETY: the lease is kept until the copy has returned.
            let (to, from) = self.orient(own, unsafe { Buffer::new(Place::MappedArray(engine, &side), bytes) });
            engine::copy(&to, &from).ok()?;
            return request.complete(Ok(())).ok().map(|()| None);
        }
        let (to, from) = self.orient(own.side()?, side);
        // SAFETY: as above. The lease and the layouts are kept as long.
        let completion = unsafe { engine.queue_pack(to, from, bytes) }.ok()?;
        let _layouts = [if let Packed::Device(array) = packed { Some(array.layout) } else { None }, Some(layout)];
        Some(Some(PendingCopy { completion, bytes, request: take(request), _lease: lease, _layouts }))
    }
}

/// Copies that follow each other closely are started together, since a start may cost a launch.
#[derive(Default)]
pub struct Copies {
    /// Oldest first.
    queue: VecDeque<PendingCopy>,
    /// Of the copies that have not been flushed.
    batch_length: usize,
    batch_bytes: usize,
    ended: u64,
}

impl Copies {
    /// How many copies have been added so far.
    pub fn added(&self) -> u64 {
        self.ended + self.queue.len() as u64
    }

    /// They end in the order in which they were added.
    pub fn ended(&self) -> u64 {
        self.ended
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.queue.len() < MOST_COPIES
    }

    /// Returns whether the caller must flush.
    #[inline]
    pub fn add(&mut self, copy: PendingCopy) -> bool {
        (self.batch_length, self.batch_bytes) = (self.batch_length + 1, self.batch_bytes + copy.bytes);
        self.queue.push_back(copy);
        let is_full = self.batch_length >= settings::WINDOW_BATCH.bytes() || self.batch_bytes >= BATCH_BYTES;
        (is_full || self.queue.len() == 1) && self.take_batch()
    }

    /// Returns whether the caller must flush.
    pub fn take_batch(&mut self) -> bool {
        self.batch_bytes = 0;
        take(&mut self.batch_length) > 0
    }

    /// Returns whether any copy has ended. An error that no request reports goes to `error`.
    pub fn poll(&mut self, error: &mut Option<c_int>) -> bool {
        let ended_before = self.ended;
        while let Some(succeeded) = self.queue.front().and_then(|copy| copy.completion.outcome())
            && let Some(mut copy) = self.queue.pop_front()
        {
            self.ended += 1;
            *error = copy.request.complete(succeeded.then_some(()).ok_or(MPI_ERR_OTHER)).err().or(*error);
        }
        self.ended > ended_before
    }
}
