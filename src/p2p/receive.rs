//! One matched receive: the choice of its route, and each step along that.

use super::descriptor::{Access, Follows};
use super::descriptor::{Descriptor, Generation, Phase, Table};
use super::direct::{DirectCopy, Role, hand_over};
use super::fifo::DeviceRing;
use super::fifo::{Consumer, PullTrial};
use super::ordered::Incoming;
use super::{Step, report_failure};
use crate::device::{Error, Result};
use crate::engine::Completion;
use crate::engine::{self, Buffer, DeviceAddress, Engine, Kernel, Pipeline, Place, Reader, Writer};
use crate::node::{self, Lifetime, SharedAddress, now};
use crate::ordered::{self, OrderedStream};
use crate::shm::{Attached, Process};
use crate::trace::{self, Span, slow::Cause};
use crate::{settings, stats};
use std::sync::Arc;

/// One table of descriptors, and its owner.
pub struct Sender {
    pub table: Attached<Table>,
    pub process: Attached<Process>,
    pub trial: PullTrial,
}

impl Sender {
    #[inline]
    fn access(&self, engine: Option<&Engine>, source: &SharedAddress) -> Access {
        let is_peer = || node::joined().is_none_or(|own| own.key() != self.process.key());
        engine.filter(|engine| source.gpu == engine.info.identity && is_peer()).inspect(|engine| engine.note_sharer());
        match engine.filter(|engine| settings::IPC.is_on() && engine.reaches(source.gpu)) {
            Some(engine) if engine.alternates_with(source.gpu) && is_peer() => Access::InTurns,
            Some(_) => Access::Direct,
            None => Access::None,
        }
    }
    /// From here on the sender polls the descriptor, and may reuse it as soon as it is done.
    #[inline]
    pub fn notify(&self, index: usize, engine: Option<&Engine>, source: &SharedAddress) {
        self.table.descriptors[index].set_access(self.access(engine, source));
        self.table.notify(&self.process, index);
    }
}

/// Where the chunks of a staged message come from.
pub enum Source {
    /// At this address.
    EagerBuffer(usize),
    /// A message that `has_turn` is one of the few that its sender stages at a time.
    Fifo { ring: Option<DeviceRing>, has_turn: bool },
}

#[expect(clippy::large_enum_variant, reason = "the message path does not allocate")]
pub enum Route {
    Steps(Incoming),
    /// The sender is asked for other steps.
    Refused,
    /// The own stream has been waited for, and the copy waits for the sender's work.
    Unordered,
}

pub struct Receive<Request> {
    pub request: Request,
    pub sender: Arc<Sender>,
    pub index: usize,
    generation: Generation,
    source: SharedAddress,
    pub buffer: Buffer<'static>,
    /// Of the message.
    pub bytes: usize,
    is_sender_polling: bool,
    /// An open copy is left to the sender until then.
    take_back_at: u64,
    direct: DirectCopy,
    /// Work of the sender's that must end first.
    after: Option<Completion>,
    pub span: Span,
}

impl<Request> Receive<Request> {
    #[inline]
    pub fn new(
        sender: Arc<Sender>,
        index: usize,
        buffer: Buffer<'static>,
        request: impl FnOnce(usize) -> Request,
    ) -> Self {
        let (descriptor, owner) = (&sender.table.descriptors[index], sender.process.key());
        let (generation, bytes) = (descriptor.state.generation(), descriptor.bytes.get());
        // In this rank's own name it would be taken for an address of this process.
        let source = Some(descriptor.source.get())
            .filter(|source| source.owner == owner)
            .unwrap_or(SharedAddress::nowhere(owner));
        let (request, (is_sender_polling, take_back_at, direct, after)) = (request(bytes), Default::default());
        Receive {
            request,
            sender,
            index,
            generation,
            source,
            buffer,
            bytes,
            is_sender_polling,
            take_back_at,
            direct,
            after,
            span: Span::begin(c"ferry receive", trace::Route::Ipc, || bytes.min(buffer.bytes())),
        }
    }

    /// For a message of which an end has earlier work.
    #[inline(never)]
    pub fn follow(&mut self, stream: Option<&Arc<OrderedStream>>) -> Route {
        let ((descriptor, generation), bytes) = (self.descriptor(), self.accepted_bytes());
        let follows = descriptor.follows();
        let is_alike = |it| follows == if it { Follows::CapturedSteps } else { Follows::Steps };
        if let Some(stream) = stream.filter(|stream| stream.is_capturing().is_ok_and(is_alike)) {
            let (incoming, steps) =
                (Incoming::begin(stream, descriptor, &self.source, &self.buffer, bytes), descriptor.steps.get());
            let access = self.sender.access(self.buffer.engine(), &self.source);
            let is_lent = steps.slot_count > 0 && steps.chunk_bytes == 0 && access != Access::None;
            let next = if incoming.is_some() { Some(Phase::Ordered) } else { is_lent.then_some(Phase::Refused) };
            descriptor.accepted_bytes.set(bytes);
            if next.is_some_and(|next| descriptor.state.advance(generation, Phase::Unmatched, next)) {
                if access == Access::InTurns {
                    stream.note_shared_gpu();
                }
                return incoming.map_or(Route::Refused, Route::Steps);
            }
        }
        let waited = if follows == Follows::CapturedSteps {
            Err(Error::Busy)
        } else {
            stream.map_or(Ok(()), |stream| stream.wait())
        };
        let after =
            (follows != Follows::Nothing).then(|| descriptor.completion.get().attach(self.sender.process.clone()));
        if waited.inspect_err(ordered::report).is_err() || matches!(after, Some(None)) {
            self.set(Phase::Failed);
        }
        self.after = after.flatten();
        Route::Unordered
    }

    /// Whether the source is device memory that only the sender's GPU can reach, and should not pass through the host.
    fn needs_senders_gpu(&self) -> bool {
        let pays = match self
            .sender
            .access(self.buffer.engine().filter(|engine| engine.runtime.ipc().is_ok()), &self.source)
        {
            // Staging managed memory takes turns too.
            Access::InTurns => self.bytes >= settings::SLICED_STAGE_BYTES.bytes() || self.buffer.is_managed(),
            access => access == Access::Direct,
        };
        pays && self.source.address != 0 && !self.source.can_be_mapped(self.bytes)
    }

    /// Why a message between two GPUs is about to pass through the host.
    pub fn cause_of_staging(&self) -> Cause {
        let Some(engine) = self.buffer.engine() else { return Cause::None };
        match self.sender.access(Some(engine), &self.source) {
            _ if !settings::IPC.is_on() => Cause::IpcOff,
            Access::None => Cause::NoPeerAccess,
            Access::InTurns => Cause::TimeSliced,
            Access::Direct if self.source.can_be_mapped(self.bytes) => Cause::OpenFailed,
            Access::Direct => Cause::DeviceFull,
        }
    }

    pub fn new_ring(&self) -> Option<DeviceRing> {
        let engine = self.buffer.engine().filter(|_| self.needs_senders_gpu() && self.buffer.side().is_some())?;
        DeviceRing::new(engine, self.bytes, self.sender.access(Some(engine), &self.source) == Access::InTurns)
    }

    #[inline]
    pub fn descriptor(&self) -> (&Descriptor, Generation) {
        (&self.sender.table.descriptors[self.index], self.generation)
    }

    #[inline]
    pub fn phase(&self) -> Phase {
        self.direct.phase(self.descriptor())
    }

    pub fn set(&self, phase: Phase) {
        self.descriptor().0.state.set(self.generation, phase);
    }

    pub fn accepted_bytes(&self) -> usize {
        self.bytes.min(self.buffer.bytes())
    }

    /// The one that would fetch the message.
    fn engine(&self) -> Option<&'static Engine> {
        self.buffer.engine().or_else(Engine::any_in_use)
    }

    #[inline]
    pub fn notify(&mut self) {
        if !std::mem::replace(&mut self.is_sender_polling, true) {
            self.sender.notify(self.index, self.engine(), &self.source);
        }
    }

    /// For a phase after which the sender stops polling.
    pub fn notify_once(&mut self) {
        self.notify();
        self.is_sender_polling = false;
    }

    #[inline]
    pub fn step(&mut self) -> Step {
        let succeeded = match self.phase() {
            Phase::Unmatched => return self.choose_route(),
            Phase::Buffering | Phase::Claimed | Phase::Refused => return Step::Waiting,
            Phase::Buffered => return Step::Staged,
            Phase::Open if self.take_back_at > 0 && now() < self.take_back_at => return Step::Waiting,
            Phase::Open if self.buffer.engine().is_some_and(|engine| !engine.has_room()) => return Step::Waiting,
            phase @ (Phase::Open | Phase::Returned) => return self.fetch(phase),
            Phase::Running => self.direct.outcome((&self.sender.table.descriptors[self.index], self.generation)),
            Phase::Done => Some(true),
            // Only this rank sets the others, and then polls the message elsewhere.
            Phase::Failed | Phase::Queued | Phase::Staging | Phase::Ordered => Some(false),
        };
        let Some(succeeded) = succeeded else { return Step::Waiting };
        self.notify();
        stats::IPC_BYTES.add(if succeeded { self.accepted_bytes() } else { 0 });
        Step::Ended(succeeded)
    }

    #[inline]
    pub fn choose_route(&mut self) -> Step {
        match self.after.as_ref().map(Completion::outcome) {
            Some(None) => return Step::Waiting,
            Some(Some(false)) => {
                self.descriptor().0.state.advance(self.generation, Phase::Unmatched, Phase::Failed);
                return Step::Moved;
            }
            _ => {}
        }
        if self.is_faster_staged() {
            let (descriptor, generation) = self.descriptor();
            descriptor.accepted_bytes.set(self.accepted_bytes());
            if descriptor.state.advance(generation, Phase::Unmatched, Phase::Queued) {
                Step::Staged
            } else {
                Step::Moved
            }
        } else if self.should_wait()
            && let Some(step) = self.open()
        {
            step
        } else {
            self.fetch(Phase::Unmatched)
        }
    }

    /// The copy engines, which stage plain bytes, need no turn on a time-sliced GPU.
    #[inline]
    fn is_faster_staged(&self) -> bool {
        let Some(engine) = self.buffer.engine().filter(|engine| engine.takes_turns()) else {
            return false;
        };
        let is_plain = self.source.span_bytes == 0 && matches!(self.buffer.place(), Place::Device(_));
        is_plain
            && self.bytes <= settings::SLICED_STAGE_BYTES.bytes() / 16
            && self.sender.access(Some(engine), &self.source) == Access::InTurns
            && hand_over::is_contended(engine, self.source.owner)
    }

    /// A copy waits for the sender if that saves a switch of the GPU, or for company if that saves a launch.
    #[inline]
    fn should_wait(&mut self) -> bool {
        let Some((engine, own)) = self.buffer.engine().zip(node::joined()) else { return false };
        if self.source.owner == own.key() || !engine.reaches(self.source.gpu) {
            return false;
        }
        if !self.source.can_be_mapped(self.bytes) {
            // Only the sender can make the one copy.
            self.take_back_at = u64::MAX;
            return self.needs_senders_gpu();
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
        let target = node::share_buffer(&self.buffer, &mut layout, Lifetime::Call)
            .filter(|target| target.can_be_mapped(self.accepted_bytes()))?;
        descriptor.target.update(target);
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

    pub fn step_staged(&self, pipeline: &mut Pipeline, source: &Source) -> Step {
        let (Sender { process: sender, trial, .. }, target) = (&*self.sender, &self.buffer);
        let advanced = match *source {
            _ if self.phase() == Phase::Failed => return Step::Ended(false),
            Source::EagerBuffer(0) => Err(Error::Unavailable("the sender's shared memory is corrupt".into())),
            Source::EagerBuffer(address) => {
                // SAFETY: the sender leaves the eager buffer alone until `Done`.
                let source = unsafe { Buffer::new(Place::Host(address), self.bytes) };
                pipeline.advance(&mut Reader(&source), &mut Writer(target))
            }
            Source::Fifo { .. } => pipeline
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
