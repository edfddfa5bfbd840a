//! Puts and Gets within a node: the origin copies to or from a mapping of the target's memory.

use super::is_on_device;
use super::staging::{self, Staging, report};
use crate::datatype::{Layout, Packer, Side};
use crate::device::{Gpu, Reach, Status};
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::osc::{Access, Data, Kind, Outcome, RmaRequest, Type};
use crate::transport::with_node;
use crate::transport::{Completion, DeviceAddress, Lease, Node, SharedAddress};
use crate::{settings, stats};
use parking_lot::MappedMutexGuard;
use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::take;
use std::sync::Arc;

/// Well within the copy kernel's ring, which messages use too.
const MOST_COPIES: usize = 512;
/// A batch starts once it has this much data.
const BATCH_BYTES: usize = 4 << 20;

struct Flat {
    gpu: &'static Gpu,
    to: usize,
    from: usize,
    bytes: usize,
    reach: Reach,
}

struct PendingCopy {
    /// `None` while it is in the batch.
    completion: Option<Outcome<Completion>>,
    lease: Lease,
    request: RmaRequest,
    /// The kernel reads their tables, though the application may free its types.
    _layouts: Option<[Arc<Layout>; 2]>,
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

/// Copies that follow each other closely are started together, since a start may cost a launch.
#[derive(Default)]
pub struct Copies {
    /// Oldest first.
    queue: VecDeque<PendingCopy>,
    /// The copies at the end of the queue that have not been started.
    batch: Vec<Flat>,
    batch_bytes: usize,
    ended: u64,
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

    /// `None` leaves it, and the request, to an active message. A copy that blocks does not lock the queue.
    #[inline]
    pub fn start<'b>(
        &self,
        request: &mut RmaRequest,
        lock: impl FnOnce() -> MappedMutexGuard<'b, Copies>,
    ) -> Option<()> {
        match self.own.contiguous_start().zip(self.access.target.contiguous_start()) {
            Some((start, _)) => lock().add_flat(self, start, request),
            None if is_on_device(self.own) => lock().add_typed(self, request),
            None => self.copy_through_host().map(|()| _ = request.complete(Ok(()))),
        }
        .inspect(|()| stats::IPC_BYTES.add(self.bytes))
    }

    /// A lease that starts at the lowest byte of the target's data.
    #[inline]
    fn map(&self, node: &mut Node, gpu: &'static Gpu) -> Option<Lease> {
        let span = self.access.target.span();
        let address = self.shared.address.wrapping_add_signed(span.start as isize);
        node.map(gpu, &SharedAddress { address, ..*self.shared }, (span.end - span.start) as usize)
    }

    /// The target's data as the pack kernel takes it.
    fn map_side(&self, node: &mut Node, gpu: &'static Gpu, layout: &Layout) -> Option<(Lease, Side)> {
        let lease = self.map(node, gpu)?;
        let base = lease.address.wrapping_sub(self.access.target.span().start as usize);
        match lease.suits_kernels.then(|| layout.side(gpu, base)) {
            Some(Ok(side)) => Some((lease, side)),
            _ => {
                node.release(lease);
                None
            }
        }
    }

    /// The destination and the source.
    #[inline]
    fn orient<End>(&self, own: End, target: End) -> (End, End) {
        if self.is_put { (target, own) } else { (own, target) }
    }

    /// A host buffer and derived types: packs or unpacks on each side, and waits.
    fn copy_through_host(&self) -> Option<()> {
        let (gpu, layout) = (Gpu::any_in_use()?, staging::layout(&self.access.target)?);
        let packer = Packer::of(gpu).ok()?;
        let packed = Staging::new(Type::byte(), self.bytes).ok()?;
        let (lease, side) = with_node(|node| self.map_side(node, gpu, &layout))??;
        // SAFETY: the staging has these bytes, and the side is mapped.
        let copied = unsafe {
            let bytes = std::slice::from_raw_parts_mut(packed.data().address() as *mut u8, self.bytes);
            if self.is_put {
                self.own.copy_to(&packed.data()).is_ok() && packer.write(side, bytes).is_ok()
            } else {
                packer.read(side, bytes).is_ok() && packed.data().copy_to(self.own).is_ok()
            }
        };
        with_node(|node| node.release(lease));
        copied.then_some(())
    }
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

    #[inline]
    fn add_flat(&mut self, transfer: &Transfer, own: usize, request: &mut RmaRequest) -> Option<()> {
        let bytes = transfer.bytes;
        // A kernel that strays from an allocation takes the application's context down; the runtime's copy only fails.
        let (gpu, own_suits_kernels) = match DeviceAddress::locate(own) {
            Some(at) => at.map(|at| (at.gpu, !at.allocation.is_managed && at.allocation.contains(own, bytes))).ok()?,
            None => (Gpu::any_in_use()?, false),
        };
        with_node(|node| {
            let lease = transfer.map(node, gpu)?;
            let (to, from) = transfer.orient(own, lease.address);
            let reach = if !(own_suits_kernels && lease.suits_kernels) {
                Reach::RuntimeOnly
            } else if transfer.is_put && transfer.shared.gpu != gpu.info.identity {
                Reach::OutOfDevice
            } else {
                Reach::IntoOwnMemory
            };
            self.queue.push_back(PendingCopy { completion: None, lease, request: take(request), _layouts: None });
            self.batch.push(Flat { gpu, to, from, bytes, reach });
            self.batch_bytes += bytes;
            let is_batch_full = self.batch.len() >= settings::WINDOW_BATCH.bytes() || self.batch_bytes >= BATCH_BYTES;
            if is_batch_full || self.queue.len() == 1 {
                self.start(node);
            }
            Some(())
        })?
    }

    fn add_typed(&mut self, transfer: &Transfer, request: &mut RmaRequest) -> Option<()> {
        let (own, layout) = (staging::device_array(transfer.own)?, staging::layout(&transfer.access.target)?);
        let (packer, own_side) = own.kernel()?;
        with_node(|node| {
            let (lease, side) = transfer.map_side(node, own.gpu, &layout)?;
            let (to, from) = transfer.orient(own_side, side);
            self.start(node);
            // SAFETY: MPI lends the origin's buffer until the copy is reported. The lease and the layouts are kept as long.
            let Ok(completion) =
                node.enqueue(own.gpu, |stream| unsafe { packer.launch(to, from, transfer.bytes, stream) })
            else {
                node.release(lease);
                return None;
            };
            let (completion, request) = (Some(Ok(completion)), take(request));
            self.queue.push_back(PendingCopy { completion, lease, request, _layouts: Some([own.layout, layout]) });
            Some(())
        })?
    }

    fn start(&mut self, node: &mut Node) {
        let copies = self.queue.range_mut(self.queue.len() - self.batch.len()..);
        for (copy, Flat { gpu, to, from, bytes, reach }) in copies.zip(self.batch.drain(..)) {
            // SAFETY: MPI lends the origin's buffer until the copy is reported, and the lease is kept as long.
            copy.completion = Some(unsafe { node.copy(gpu, to, from, bytes, reach) }.map_err(report));
        }
        self.batch_bytes = 0;
    }

    /// Starts the batch, and returns whether any copy has ended. An error that no request reports goes to `error`.
    pub fn poll(&mut self, error: &mut Option<c_int>) -> bool {
        if self.queue.is_empty() {
            return false;
        }
        let ended_before = self.ended;
        let mut requests = Vec::new();
        with_node(|node| {
            self.start(node);
            while let Some(outcome) = self.queue.front().and_then(|copy| copy.outcome(node)) {
                let Some(PendingCopy { lease, request, .. }) = self.queue.pop_front() else { break };
                node.release(lease);
                self.ended += 1;
                if request.is_empty() {
                    *error = outcome.err().or(*error);
                } else {
                    requests.push((request, outcome));
                }
            }
        });
        // Not inside `with_node`: the application may act on a request at once.
        requests.into_iter().for_each(|(mut request, outcome)| _ = request.complete(outcome));
        self.ended > ended_before
    }
}

impl PendingCopy {
    fn outcome(&self, node: &mut Node) -> Option<Outcome> {
        match self.completion?.map(|completion| node.status(&completion)) {
            Ok(Status::Pending) => None,
            Ok(Status::Done) => Some(Ok(())),
            Ok(Status::Failed) => Some(Err(MPI_ERR_OTHER)),
            Err(error) => Some(Err(error)),
        }
    }
}
