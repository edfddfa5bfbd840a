//! The receiver's side of a matched message: chooses its route and follows it to the end.

use super::descriptor::{Descriptor, DescriptorId, Generation, Phase, Table};
use super::direct::{DirectCopy, Role, hand_over};
use super::fifo::{Consumer, PullTrial};
use super::{Step, report_failure};
use crate::device::{Error, Result};
use crate::engine::{self, Buffer, DeviceAddress, Engine, Kernel, Pipeline, Place, Reader, Supply, Writer};
use crate::node::{self, SharedAddress, now};
use crate::shm::{Attached, Process, SegmentKey, prefetch_to_write};
use crate::worklist::{PeerQueues, Worklist};
use crate::{Lock, settings, stats};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// So many messages from each sender are staged at a time.
const MOST_STAGED: usize = 4;

/// One table of descriptors, and its owner.
struct Sender {
    table: Attached<Table>,
    process: Attached<Process>,
    trial: PullTrial,
}

impl Sender {
    /// From here on the sender polls the descriptor, and may reuse it as soon as it is done.
    #[inline]
    fn notify(&self, index: usize, engine: Option<&Engine>, source: &SharedAddress) {
        let has_gpu = settings::IPC.is_on() && engine.is_some_and(|engine| engine.reaches(source.gpu));
        self.table.descriptors[index].receiver_has_gpu.store(has_gpu.into(), Relaxed);
        self.table.notify(&self.process, index);
    }
}

pub struct Receives<Request> {
    /// By table. `None` remembers a failure.
    senders: Lock<FxHashMap<SegmentKey, Option<Arc<Sender>>>>,
    matched: Worklist<Receive<Request>>,
    /// From the FIFO, or from an eager buffer at an address.
    staged: Worklist<(Receive<Request>, Pipeline, Option<usize>)>,
    queued: PeerQueues<SegmentKey, Receive<Request>, MOST_STAGED>,
}

impl<Request: Copy> Receives<Request> {
    pub const fn new() -> Self {
        let senders = Lock::new(FxHashMap::with_hasher(FxBuildHasher));
        Receives { senders, matched: Worklist::new(), staged: Worklist::new(), queued: PeerQueues::new() }
    }

    #[inline]
    fn sender(&self, id: DescriptorId) -> Option<Arc<Sender>> {
        let known = self.senders.lock().get(&id.table()).cloned();
        node::own().and(known.unwrap_or_else(|| self.attach(id.table())))
    }

    #[cold]
    fn attach(&self, key: SegmentKey) -> Option<Arc<Sender>> {
        let table = node::own().and_then(|_| Attached::<Table>::open(key).inspect_err(node::explain_no_peer).ok());
        let sender = table.and_then(|table| {
            Some(Sender { process: node::peer(table.owner.get())?, table, trial: PullTrial::default() })
        });
        self.senders.lock().entry(key).or_insert(sender.map(Arc::new)).clone()
    }

    /// Answers a request-to-send that has brought its data along. `false` declines it.
    pub fn acknowledge(&self, id: DescriptorId) -> bool {
        let Some(sender) = self.sender(id) else { return false };
        let Descriptor { state, source, .. } = &sender.table.descriptors[id.index()];
        let source = source.get();
        state.set(state.generation(), Phase::Done);
        sender.notify(id.index(), Engine::any_in_use(), &source);
        true
    }

    /// Starts the receive for a descriptor; `request` is given the length of the message. `false` declines it.
    #[inline]
    pub fn accept(&self, id: DescriptorId, buffer: Buffer<'static>, request: impl FnOnce(usize) -> Request) -> bool {
        let Some(sender) = self.sender(id) else { return false };
        let mut receive = Receive::new(sender, id.index(), buffer, request);
        // It does not end the receive, since ob1 is not ready for that yet.
        let step = if receive.phase() == Phase::Unmatched { receive.choose_route() } else { Step::Waiting };
        node::flush();
        if step == Step::Staged {
            self.stage(receive)
        } else {
            self.matched.push(receive)
        }
        true
    }

    /// A buffered message needs nothing of its sender, and so must not wait behind those that do.
    #[inline(never)]
    fn stage(&self, receive: Receive<Request>) {
        if receive.phase() != Phase::Buffered {
            return self.ask_for_staging(self.queued.admit(receive.sender.process.key(), receive));
        }
        let address = Table::eager_buffer(&receive.sender.table, receive.index, receive.bytes);
        let needs_pinned = |engine: &&Engine| !engine.pins_in_place() || receive.buffer.packed_side().is_some();
        let supply =
            receive.buffer.engine().filter(needs_pinned).map_or(Supply::InPlace(address.unwrap_or(0)), Supply::Pinned);
        // SAFETY: the sender leaves the eager buffer alone until `Done`. Without one, the pipeline is never advanced.
        let pipeline = unsafe { Pipeline::new(receive.accepted_bytes(), usize::MAX, supply) };
        self.staged.push((receive, pipeline, Some(address.unwrap_or(0))));
    }

    fn ask_for_staging(&self, admitted: Option<Receive<Request>>) {
        let Some(mut receive) = admitted else { return };
        let pipeline = receive.descriptor().0.fifo.open(&receive.sender.trial, &receive.buffer, receive.bytes);
        receive.set(Phase::Staging);
        receive.notify();
        self.staged.push((receive, pipeline, None));
    }

    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.matched.is_empty() && self.staged.is_empty()
    }

    /// Returns whether anything moved. `complete` gets each request once, with whether it succeeded.
    #[inline]
    pub fn progress(&self, complete: impl Fn(Request, bool)) -> bool {
        let mut has_moved = self.matched.poll(|item| {
            let step = item.as_mut().map_or(Step::Waiting, Receive::step);
            match (step, &*item) {
                (Step::Staged, _) => item.take().into_iter().for_each(|receive| self.stage(receive)),
                (Step::Ended(succeeded), Some(receive)) => {
                    complete(receive.request, succeeded);
                    *item = None;
                }
                _ => {}
            }
            step != Step::Waiting
        });
        has_moved |= self.staged.poll(|item| {
            let Some((receive, pipeline, eager_buffer)) = item else { return false };
            let step = receive.step_staged(pipeline, *eager_buffer);
            if let Step::Ended(succeeded) = step
                && let Some((mut receive, pipeline, eager_buffer)) = item.take()
            {
                stats::STAGED_BYTES.add(receive.accepted_bytes());
                stats::PIPELINED_BYTES.add(pipeline.queued_bytes);
                // It waits for copies that still use either rank's memory.
                drop(pipeline);
                receive.set(if succeeded { Phase::Done } else { Phase::Failed });
                receive.notify();
                self.ask_for_staging(
                    eager_buffer.is_none().then(|| self.queued.finish(receive.sender.process.key())).flatten(),
                );
                complete(receive.request, succeeded);
            }
            step != Step::Waiting
        });
        if has_moved {
            hand_over::note_activity();
        }
        has_moved
    }

    /// Detaches the tables of senders that have left, unless a message still waits there.
    pub fn keep_house(&self) {
        let is_gone = |sender: &Sender| sender.process.has_left() && !sender.table.has_unreceived();
        let _dropped_unlocked: Vec<_> =
            self.senders.lock().extract_if(|_, sender| sender.as_deref().is_some_and(is_gone)).collect();
    }

    /// At the end of MPI, once the engines have no work left.
    pub fn shut_down(&self, own: &Attached<Process>) {
        drop((self.matched.take_all(), self.staged.take_all()));
        self.queued.clear();
        let senders = std::mem::take(&mut *self.senders.lock());
        senders
            .values()
            .flatten()
            .flat_map(|sender| sender.table.used())
            .for_each(|descriptor| descriptor.end_if_issued_by(own));
    }
}

struct Receive<Request> {
    request: Request,
    sender: Arc<Sender>,
    index: usize,
    generation: Generation,
    source: SharedAddress,
    buffer: Buffer<'static>,
    /// Of the message.
    bytes: usize,
    is_sender_polling: bool,
    /// An open copy is left to the sender until then.
    take_back_at: u64,
    direct: DirectCopy,
}

impl<Request> Receive<Request> {
    #[inline]
    fn new(sender: Arc<Sender>, index: usize, buffer: Buffer<'static>, request: impl FnOnce(usize) -> Request) -> Self {
        let (descriptor, owner) = (&sender.table.descriptors[index], sender.process.key());
        prefetch_to_write(descriptor);
        let (generation, bytes) = (descriptor.state.generation(), descriptor.bytes.get());
        // In this rank's own name it would be taken for an address of this process.
        let source = Some(descriptor.source.get())
            .filter(|source| source.owner == owner)
            .unwrap_or(SharedAddress::nowhere(owner));
        let (request, (is_sender_polling, take_back_at, direct)) = (request(bytes), Default::default());
        Receive { request, sender, index, generation, source, buffer, bytes, is_sender_polling, take_back_at, direct }
    }

    #[inline]
    fn descriptor(&self) -> (&Descriptor, Generation) {
        (&self.sender.table.descriptors[self.index], self.generation)
    }

    #[inline]
    fn phase(&self) -> Phase {
        self.direct.phase(self.descriptor())
    }

    fn set(&self, phase: Phase) {
        self.descriptor().0.state.set(self.generation, phase);
    }

    fn accepted_bytes(&self) -> usize {
        self.bytes.min(self.buffer.bytes())
    }

    /// The one that would fetch the message.
    fn engine(&self) -> Option<&'static Engine> {
        self.buffer.engine().or_else(Engine::any_in_use)
    }

    #[inline]
    fn notify(&mut self) {
        if !std::mem::replace(&mut self.is_sender_polling, true) {
            self.sender.notify(self.index, self.engine(), &self.source);
        }
    }

    #[inline]
    fn step(&mut self) -> Step {
        let succeeded = match self.phase() {
            Phase::Unmatched => return self.choose_route(),
            Phase::Buffering | Phase::Claimed => return Step::Waiting,
            Phase::Buffered => return Step::Staged,
            Phase::Open if self.take_back_at > 0 && now() < self.take_back_at => return Step::Waiting,
            Phase::Open if self.buffer.engine().is_some_and(|engine| !engine.has_room()) => return Step::Waiting,
            phase @ (Phase::Open | Phase::Returned) => return self.fetch(phase),
            Phase::Running => self.direct.outcome((&self.sender.table.descriptors[self.index], self.generation)),
            Phase::Done => Some(true),
            // Only this rank sets the other two, and then polls the message elsewhere.
            Phase::Failed | Phase::Queued | Phase::Staging => Some(false),
        };
        let Some(succeeded) = succeeded else { return Step::Waiting };
        self.notify();
        stats::IPC_BYTES.add(if succeeded { self.accepted_bytes() } else { 0 });
        Step::Ended(succeeded)
    }

    #[inline]
    fn choose_route(&mut self) -> Step {
        if self.should_wait()
            && let Some(step) = self.open()
        {
            step
        } else {
            self.fetch(Phase::Unmatched)
        }
    }

    /// A copy waits for the sender if that saves a switch of the GPU, or for company if that saves a launch.
    #[inline]
    fn should_wait(&mut self) -> bool {
        let Some((engine, own)) = self.buffer.engine().zip(node::joined()) else { return false };
        if self.source.owner == own.key() || !self.source.can_be_mapped(self.bytes) || !engine.reaches(self.source.gpu)
        {
            return false;
        }
        engine.prepare_copies();
        if hand_over::pays(engine, &self.source, own, &self.sender.process) {
            self.take_back_at = now() + settings::TAKE_BACK_US.get();
            return true;
        }
        !engine.is_cheap_to_start() || !engine.has_room()
    }

    /// Leaves the copy to whichever rank comes first, so that it does not depend on this one staying in MPI.
    fn open(&mut self) -> Option<Step> {
        let (mut layout, (descriptor, generation)) = (None, self.descriptor());
        let target = node::share_buffer(&self.buffer, &mut layout)
            .filter(|target| target.can_be_mapped(self.accepted_bytes()))?;
        descriptor.target.set(target);
        layout.into_iter().for_each(|layout| descriptor.target_layout.set(layout));
        descriptor.accepted_bytes.set(self.accepted_bytes());
        if descriptor.state.advance(generation, Phase::Unmatched, Phase::Open) {
            self.notify();
        }
        Some(Step::Moved)
    }

    /// Claims the copy and issues it, or else queues the message for staging.
    #[inline]
    fn fetch(&mut self, phase: Phase) -> Step {
        let (bytes, (descriptor, generation)) = (self.accepted_bytes(), self.descriptor());
        if !descriptor.state.advance(generation, phase, Phase::Claimed) {
            return Step::Moved;
        }
        descriptor.accepted_bytes.set(bytes);
        let has_started = match self.buffer.engine().filter(|_| bytes > 0) {
            Some(engine) => DirectCopy::start(self.descriptor(), Role::Receiver, &self.buffer, &self.source, bytes)
                .map(|direct| {
                    self.direct = direct;
                    node::note_gpu_use(engine);
                }),
            None => self.fetch_to_host().map(|fetched| {
                self.set(if fetched.inspect_err(report_failure).is_ok() { Phase::Done } else { Phase::Failed })
            }),
        };
        // The sender stops polling at these two phases.
        self.is_sender_polling &= has_started.is_some() && phase != Phase::Returned;
        if has_started.is_none() {
            self.set(Phase::Queued);
            return Step::Staged;
        }
        self.notify();
        Step::Moved
    }

    /// Blocks, as any copy to pageable memory does. `None` if the source cannot be mapped.
    #[inline(never)]
    fn fetch_to_host(&self) -> Option<Result<usize>> {
        let bytes @ 1.. = self.accepted_bytes() else { return Some(Ok(0)) };
        let engine = self.engine()?;
        // SAFETY: the leases are kept until the copy has returned.
        let fetch = |place| engine::copy(&self.buffer, &unsafe { Buffer::new(place, bytes) });
        if self.source.span_bytes == 0 {
            let lease = node::map(engine, &self.source, bytes)?;
            return Some(fetch(Place::Device(DeviceAddress::mapped(engine, lease.address))));
        }
        engine.kernel(Kernel::Pack).ok()?;
        let (side, _leases) = node::map_side(engine, &self.source, || self.descriptor().0.source_layout.get(), bytes)?;
        // Staging can start again, unless a convertor has moved on.
        Some(fetch(Place::MappedArray(engine, &side)))
            .filter(|fetched| fetched.is_ok() || matches!(self.buffer.place(), Place::Convertor(_)))
    }

    fn step_staged(&self, pipeline: &mut Pipeline, eager_buffer: Option<usize>) -> Step {
        let (Sender { process: sender, trial, .. }, target) = (&*self.sender, &self.buffer);
        let advanced = match eager_buffer {
            _ if self.phase() == Phase::Failed => return Step::Ended(false),
            Some(0) => Err(Error::Unavailable("the sender's shared memory is corrupt".into())),
            Some(address) => {
                // SAFETY: the sender leaves the eager buffer alone until `Done`.
                let source = unsafe { Buffer::new(Place::Host(address), self.bytes) };
                pipeline.advance(&mut Reader(&source), &mut Writer(target))
            }
            None => pipeline
                .advance(&mut Consumer { fifo: &self.descriptor().0.fifo, sender, trial, target }, &mut Writer(target)),
        };
        match advanced.inspect_err(report_failure) {
            Ok(_) if pipeline.is_done() => Step::Ended(true),
            Ok(true) => Step::Moved,
            Ok(false) => Step::Waiting,
            Err(_) => Step::Ended(false),
        }
    }
}
