//! The sender's side of a message: describes it, and serves the match.

use super::count_staged;
use super::descriptor::{Access, Follows};
use super::descriptor::{DESCRIPTORS, DescriptorId, Phase, Table};
use super::direct::{DirectCopy, Role, hand_over};
use super::fifo::{Producer, sending_pipeline};
use super::ordered::{Launch, Outgoing, StreamOrder, complete_launched};
use super::unmatched::Prelude;
use super::unmatched::{Next, RequestToSend, Send, Unmatched};
use super::{Step, report_failure};
use crate::engine::{self, Buffer, Pipeline, Place, Reader};
use crate::engine::{DeviceAddress, Reach};
use crate::node::{Lease, Lifetime, SharedAddress};
use crate::ordered;
use crate::settings;
use crate::shm::{Attached, Process};
use crate::worklist::Worklist;
use crate::{Lock, node, stats};
use arrayvec::ArrayVec;
use bytemuck::Zeroable;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// So many descriptors are freed under one lock.
const BATCH: usize = 64;

pub struct Sends<Request> {
    unmatched: Lock<Unmatched<Request>>,
    /// Tells without the lock whether small sends wait there.
    has_eager: AtomicBool,
    matched: Worklist<(Send<Request>, DirectCopy)>,
    /// A receiver asks for only a few at a time.
    staged: Worklist<(Send<Request>, Pipeline, Option<Lease>)>,
    ordered: Worklist<(Send<Request>, Outgoing)>,
    launching: Worklist<(Request, Launch)>,
    /// The longest send that MPI calls eager.
    eager_limit: fn() -> usize,
}

impl<Request: Copy> Sends<Request> {
    pub const fn new(eager_limit: fn() -> usize) -> Self {
        let unmatched = Lock::new(Unmatched::new());
        let has_eager = AtomicBool::new(false);
        let ordered = Worklist::new();
        let launching = Worklist::new();
        Sends {
            unmatched,
            has_eager,
            matched: Worklist::new(),
            staged: Worklist::new(),
            ordered,
            launching,
            eager_limit,
        }
    }

    #[inline]
    fn with_unmatched<Value>(&self, change: impl FnOnce(&mut Unmatched<Request>) -> Value) -> Value {
        let mut unmatched = self.unmatched.lock();
        let value = change(&mut unmatched);
        self.has_eager.store(unmatched.has_work(), Relaxed);
        value
    }

    /// Starts a send to the `receiver`, which is any number that names it. An eager send completes even if no receive
    /// is posted. `None` leaves the send to the caller.
    #[inline]
    pub fn start(
        &self,
        request: Request,
        buffer: &Buffer<'static>,
        receiver: usize,
        is_eager: bool,
    ) -> Option<RequestToSend> {
        let mut layout = None;
        let (source, own) = (node::share_buffer(buffer, &mut layout, Lifetime::Call)?, node::joined()?);
        if is_eager
            && !source.can_be_mapped(buffer.bytes())
            && let Some(started) = self.start_bounced(request, buffer, receiver)
        {
            return Some(started);
        }
        if let Some(engine) = buffer.engine().filter(|engine| engine.takes_turns()) {
            if source.can_be_mapped(0) {
                // The copy may be handed to this rank, and loading the kernel then would outlast the receiver's patience.
                engine.prepare_copies();
            }
            hand_over::note_send(own);
        }
        let add = |sends: &mut Unmatched<_>| {
            sends.add((request, buffer, receiver), (&source, &layout), is_eager, self.eager_limit)
        };
        let (number, id, next) = self.with_unmatched(add)?;
        Some(self.go_on(number, id, next, buffer))
    }

    #[inline]
    fn go_on(&self, number: usize, id: DescriptorId, next: Next, buffer: &Buffer) -> RequestToSend {
        let mut enclosed = Vec::new();
        match next {
            Next::Buffer(encloses) => {
                let claimed = self.unmatched.lock().claim_for_buffering(number);
                claimed.inspect(|send| self.buffer(send, encloses.then_some(&mut enclosed)));
            }
            // Without IPC the message is sure to be staged, so its first download can overlap the match.
            Next::Prefetch if buffer.engine().is_some_and(|engine| engine.runtime.ipc().is_err()) => {
                self.prefetch(number, buffer)
            }
            _ => {}
        }
        RequestToSend { id, enclosed }
    }

    /// Copies a short message to memory that the receiver can map, so that it needs nothing more of this rank.
    #[inline(never)]
    fn start_bounced(&self, request: Request, buffer: &Buffer<'static>, receiver: usize) -> Option<RequestToSend> {
        let (access, bytes) = (self.unmatched.lock().access_of(receiver), buffer.bytes());
        let pays = access == Access::Direct
            || (access == Access::InTurns && (bytes >= settings::SLICED_STAGE_BYTES.bytes() || buffer.is_managed()));
        let block = buffer
            .engine()
            .filter(|engine| pays && engine.runtime.ipc().is_ok() && buffer.side().is_some())?
            .scratch(bytes)?;
        let at = DeviceAddress::locate(block.address())?.ok()?;
        let source = Some(node::share(&at)).filter(|source| source.can_be_mapped(bytes))?;
        // SAFETY: the send completes only after the copy, and keeps the block until then.
        let (completion, copy) = unsafe {
            (
                buffer.queue_exchange(true, 0, at.address, bytes, Reach::IntoOwnMemory).ok()?,
                Buffer::new(Place::Device(at), bytes),
            )
        };
        node::flush();
        stats::BOUNCED_BYTES.add(bytes);
        let mut prelude = Some(Prelude::Bounce { completion, _block: block });
        let added = self.with_unmatched(|sends| {
            let added = sends.add((request, &copy, receiver), (&source, &None), true, self.eager_limit)?;
            prelude.take().map(|prelude| sends.add_prelude(added.0, prelude)).and(Some(added))
        });
        prelude.into_iter().for_each(Prelude::end);
        added.map(|(number, id, next)| self.go_on(number, id, next, &copy))
    }

    /// As `start`, for a send that is ordered on a stream.
    #[inline(never)]
    pub fn start_ordered(
        &self,
        request: Request,
        buffer: &Buffer<'static>,
        receiver: usize,
        is_eager: bool,
        StreamOrder { stream, is_buffered }: StreamOrder,
    ) -> Option<RequestToSend> {
        let (mut layout, is_copied, is_captured) =
            (None, is_eager || is_buffered, stream.is_capturing().unwrap_or(true));
        let lifetime = Lifetime::of_call(is_captured);
        let shared = if is_copied { None } else { Some(node::share_buffer(buffer, &mut layout, lifetime)?) };
        // Waiting for a reader would cost a further turn on a time-sliced GPU.
        let prefers_slots = stream.shares_gpu() && buffer.bytes() < settings::SLICED_STAGE_BYTES.bytes();
        let is_lent = !prefers_slots && shared.is_some_and(|shared| shared.can_be_mapped(buffer.bytes()));
        let Some(outgoing) = Outgoing::begin(&stream, is_captured, buffer, is_lent, is_copied) else {
            if stream.wait().inspect_err(ordered::report).is_ok() {
                return self.start(request, buffer, receiver, is_eager);
            }
            // The receiver fails a captured send without steps, so that neither rank waits for ever.
            let source = SharedAddress::nowhere(node::own()?.key());
            let (_, id, _) = self.with_unmatched(|sends| {
                sends.add((request, buffer, receiver), (&source, &None), false, self.eager_limit)
            })?;
            let descriptor = self.unmatched.lock().find(id)?.descriptor().0;
            descriptor.steps.set(Zeroable::zeroed());
            descriptor.set_follows(Follows::CapturedSteps, None);
            return Some(RequestToSend { id, enclosed: Vec::new() });
        };
        let (copy, launch) = outgoing.copy().unzip();
        let buffer = copy.as_ref().unwrap_or(buffer);
        let (source, mut prelude) = (
            shared.or_else(|| node::share_buffer(buffer, &mut layout, lifetime)),
            Some(Prelude::Steps(outgoing, request)),
        );
        let id = self.with_unmatched(|sends| {
            let (number, id, _) =
                sends.add((request, buffer, receiver), (&source?, &layout), false, self.eager_limit)?;
            prelude.take().map(|prelude| sends.add_prelude(number, prelude)).and(Some(id))
        });
        prelude.into_iter().for_each(Prelude::end);
        self.launching.extend(id.and(launch).map(|launch| (request, launch)));
        id.map(|id| RequestToSend { id, enclosed: Vec::new() })
    }

    /// Waits for a prelude that still runs, and frees its memory.
    #[inline]
    fn end_prelude(&self, send: &Send<Request>) {
        if send.has_prelude {
            self.take_prelude(send).into_iter().for_each(Prelude::end);
        }
    }

    fn take_prelude(&self, send: &Send<Request>) -> Option<Prelude<Request>> {
        self.unmatched.lock().preludes.remove(&send.number)
    }

    /// The request and the data of an ordered send that may have completed, for a receiver that has declined it. The inner
    /// `None` means that the data is lost.
    pub fn copied_data(&self, id: DescriptorId) -> Option<(Request, Option<Vec<u8>>)> {
        let send = Some(*self.unmatched.lock().find(id)?)
            .filter(|send| send.has_prelude && send.request.is_none() && !send.is_buffered)?;
        let Prelude::Steps(outgoing, request) = self.take_prelude(&send)? else { return None };
        let mut data = vec![0; send.buffer.bytes()];
        // SAFETY: the vector is that long.
        let host = unsafe { Buffer::new(Place::Host(data.as_mut_ptr() as usize), data.len()) };
        let copied =
            outgoing.stream().wait().and_then(|()| engine::copy(&host, &send.buffer)).inspect_err(ordered::report);
        outgoing.finish(true);
        Some((request, copied.ok().map(|_| data)))
    }

    #[inline(never)]
    fn prefetch(&self, number: usize, buffer: &Buffer) {
        let mut pipeline = sending_pipeline(buffer);
        // After a failure staging tries again, and reports it.
        if matches!(buffer.place(), Place::Device(_)) && pipeline.fill(&mut Reader(buffer)).is_ok() {
            stats::PIPELINED_BYTES.add(std::mem::take(&mut pipeline.queued_bytes));
            let _dropped_unlocked = self.unmatched.lock().prefetched.replace((number, pipeline));
        }
    }

    fn take_prefetched(&self, number: usize) -> Option<Pipeline> {
        self.unmatched.lock().prefetched.take_if(|(owner, _)| *owner == number).map(|(_, pipeline)| pipeline)
    }

    #[inline(never)]
    fn buffer(&self, send: &Send<Request>, enclosed: Option<&mut Vec<u8>>) {
        let (bytes, prelude) = (send.buffer.bytes(), send.has_prelude.then(|| self.take_prelude(send)).flatten());
        let has_data = prelude.as_ref().is_none_or(Prelude::wait);
        let copied =
            Table::eager_buffer(send.table, send.number % DESCRIPTORS, bytes).filter(|_| has_data).filter(|address| {
                // SAFETY: it has that room, and the receiver waits for `Buffered`.
                engine::copy(&unsafe { Buffer::new(Place::Host(*address), bytes) }, &send.buffer)
                    .inspect_err(report_failure)
                    .is_ok()
            });
        if let Some((address, enclosed)) = copied.zip(enclosed) {
            // SAFETY: as above.
            enclosed.extend_from_slice(unsafe { std::slice::from_raw_parts(address as *const u8, bytes) });
        }
        send.advance(Phase::Buffering, if copied.is_some() { Phase::Buffered } else { Phase::Failed });
        self.with_unmatched(|sends| sends.newly_buffered.push(send.number));
        stats::BUFFERED_SENDS.add(1);
        stats::STAGED_BYTES.add(bytes);
    }

    /// While a send is held, only its receiver completes it.
    pub fn hold(&self, id: DescriptorId, is_held: bool) {
        self.with_unmatched(|sends| sends.hold(id, is_held));
    }

    /// Takes back a send that was not accepted, by a receiver that `has_declined` or else on a revoked communicator.
    /// Returns its request unless that is complete, and whether its data is lost.
    pub fn withdraw(&self, id: DescriptorId, has_declined: bool) -> Option<(Option<Request>, bool)> {
        let send = *self.unmatched.lock().find(id)?;
        drop(self.take_prefetched(send.number));
        // Another thread may be reading the buffer.
        while !send.advance(Phase::Unmatched, Phase::Done)
            && matches!(send.phase(), Phase::Unmatched | Phase::Buffering)
        {
            std::thread::yield_now();
        }
        self.end_prelude(&send);
        self.unmatched.lock().remove(send.number, has_declined)
    }

    /// Whether no matched send is under way.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.matched.is_empty() && self.staged.is_empty() && self.ordered.is_empty() && self.launching.is_empty()
    }

    /// Returns whether anything moved. `complete` gets each request once, with whether it succeeded.
    #[inline]
    pub fn progress(&self, own: &Attached<Process>, complete: impl Fn(Request, bool)) -> bool {
        let has_news = own.inbox.0.load(Relaxed) != 0;
        (has_news || self.has_eager.load(Relaxed) || !self.is_quiet()) && self.advance(own, has_news, complete)
    }

    #[inline(never)]
    fn advance(&self, own: &Attached<Process>, has_news: bool, complete: impl Fn(Request, bool)) -> bool {
        if has_news {
            self.matched.extend(self.unmatched.lock().take_notified(own).map(|send| (send, DirectCopy::default())));
        }
        let mut freed = ArrayVec::<usize, BATCH>::new();
        let mut end = |send: &Send<Request>, succeeded: bool| {
            self.end_prelude(send);
            send.request.into_iter().for_each(|request| complete(request, succeeded));
            if freed.is_full() {
                self.unmatched.lock().vacant.extend(freed.drain(..));
            }
            freed.extend(succeeded.then_some(send.number));
        };
        let mut has_moved = self.matched.poll(|item| {
            let Some((send, direct)) = item else { return false };
            match step(send, direct) {
                step @ (Step::Waiting | Step::Moved) => return step == Step::Moved,
                Step::Asleep if !self.unmatched.lock().put_back(send) => return true,
                Step::Asleep => {}
                Step::Staged => self.stage(send),
                Step::Refused => self.offer_chunks(send),
                Step::Ordered => match self.take_prelude(send) {
                    Some(Prelude::Steps(outgoing, _)) => self.ordered.push((*send, outgoing)),
                    // Only a stray store sets this phase for any other send.
                    other => {
                        other.into_iter().for_each(Prelude::end);
                        end(send, false);
                    }
                },
                Step::Ended(succeeded) => {
                    if send.buffer.engine().is_some_and(|engine| engine.runtime.ipc().is_err()) {
                        drop(self.take_prefetched(send.number));
                    }
                    end(send, succeeded);
                }
            }
            *item = None;
            true
        });
        has_moved |= self.staged.poll(|item| {
            let Some((send, pipeline, _)) = item else { return false };
            let step = step_staged(send, pipeline, own);
            if let Step::Ended(succeeded) = step {
                // The pipeline goes first, since it waits for copies that still read the buffer.
                item.take().map(|(send, ..)| send).inspect(|send| end(send, succeeded));
            }
            step != Step::Waiting
        });
        has_moved |= self.ordered.poll(|item| {
            let Some((mut send, outgoing)) = item.take_if(|(send, outgoing)| outgoing.advance(send.descriptor().0))
            else {
                return false;
            };
            let launch = outgoing.finish(false);
            self.launching.extend(send.request.take().map(|request| (request, launch)));
            send.has_prelude = false;
            end(&send, true);
            true
        });
        has_moved |= complete_launched(&self.launching, &complete);
        if !freed.is_empty() {
            self.unmatched.lock().vacant.extend(freed);
        }
        if has_moved {
            hand_over::note_activity();
        }
        (self.has_eager.load(Relaxed) && self.complete_eager(complete)) || has_moved
    }

    /// If there is no slot, the receiver waits for the stream, or fails in a capture.
    #[cold]
    fn offer_chunks(&self, send: &Send<Request>) {
        let (descriptor, generation) = send.descriptor();
        let prelude = match self.take_prelude(send) {
            Some(Prelude::Steps(lent, request)) => lent.in_chunks(&send.buffer).map(|it| Prelude::Steps(it, request)),
            other => other,
        };
        descriptor.steps.set(Zeroable::zeroed());
        self.with_unmatched(|sends| {
            sends.put_back(send);
            prelude.into_iter().for_each(|prelude| sends.add_prelude(send.number, prelude));
        });
        descriptor.state.set(generation, Phase::Unmatched);
    }

    #[inline(never)]
    fn stage(&self, send: &Send<Request>) {
        let through_host =
            || (self.take_prefetched(send.number).unwrap_or_else(|| sending_pipeline(&send.buffer)), None);
        let (pipeline, lease) = send.descriptor().0.fifo.join_ring(&send.buffer).unwrap_or_else(through_host);
        self.staged.push((*send, pipeline, lease));
    }

    fn complete_eager(&self, complete: impl Fn(Request, bool)) -> bool {
        let (overdue, has_buffered) =
            self.with_unmatched(|sends| (sends.claim_overdue(), !sends.newly_buffered.is_empty()));
        overdue.inspect(|send| self.buffer(send, None));
        let buffered = std::iter::from_fn(|| self.with_unmatched(Unmatched::take_buffered)).take(BATCH);
        (has_buffered || overdue.is_some())
            && buffered.map(|(request, succeeded)| complete(request, succeeded)).count() > 0
    }

    /// At the end of MPI, once the engines have no work left.
    pub fn shut_down(&self, own: &Attached<Process>) {
        let _dropped_unlocked =
            (self.matched.take_all(), self.staged.take_all(), self.unmatched.lock().prefetched.take());
        drop((self.ordered.take_all(), self.launching.take_all()));
        self.with_unmatched(|sends| {
            sends.forget_requests();
            sends.tables.iter().flat_map(|table| table.used()).for_each(|descriptor| descriptor.end_if_issued_by(own));
        });
    }
}

#[inline]
fn step<Request>(send: &Send<Request>, direct: &mut DirectCopy) -> Step {
    match direct.phase(send.descriptor()) {
        Phase::Open => serve(send, direct),
        Phase::Running => direct.outcome(send.descriptor()).map_or(Step::Waiting, |succeeded| {
            stats::IPC_BYTES.add(if succeeded { send.buffer.bytes() } else { 0 });
            Step::Ended(succeeded)
        }),
        Phase::Returned | Phase::Queued => Step::Asleep,
        Phase::Refused => Step::Refused,
        Phase::Staging => Step::Staged,
        Phase::Ordered => Step::Ordered,
        Phase::Done => {
            // The receiver has fetched it into host memory, unless it was buffered.
            stats::IPC_BYTES.add(if send.is_buffered { 0 } else { send.descriptor().0.accepted_bytes.get() });
            Step::Ended(true)
        }
        Phase::Failed => Step::Ended(false),
        _ => Step::Waiting,
    }
}

/// Makes the copy in the receiver's place. That does not count as using the GPU, or a receiver that has taken over would
/// lose it again to the backlog.
fn serve<Request>(send: &Send<Request>, direct: &mut DirectCopy) -> Step {
    let Some(engine) = send.buffer.engine().inspect(|engine| engine.prepare_copies()) else { return Step::Waiting };
    if !engine.has_room() || !send.advance(Phase::Open, Phase::Claimed) {
        return Step::Waiting;
    }
    let (descriptor, generation) = send.descriptor();
    let (target, bytes) = (descriptor.target.get(), descriptor.accepted_bytes.get().min(send.buffer.bytes()));
    let start = || DirectCopy::start(send.descriptor(), Role::Sender, &send.buffer, &target, bytes);
    match (target.owner != send.table.owner.get()).then(start).flatten() {
        Some(started) => {
            stats::SERVED_FOR_PEER.add(1);
            *direct = started;
        }
        None => descriptor.state.set(generation, Phase::Returned),
    }
    Step::Moved
}

fn step_staged<Request>(send: &Send<Request>, pipeline: &mut Pipeline, own: &Attached<Process>) -> Step {
    let (fifo, source) = (&send.descriptor().0.fifo, &send.buffer);
    match send.phase() {
        Phase::Staging => match pipeline.advance(&mut Reader(source), &mut Producer { fifo, own, source }) {
            Ok(true) => Step::Moved,
            Ok(false) => Step::Waiting,
            Err(error) => {
                report_failure(&error);
                send.advance(Phase::Staging, Phase::Failed);
                Step::Ended(false)
            }
        },
        Phase::Done => {
            count_staged(pipeline, source.bytes(), send.descriptor().0.cause());
            Step::Ended(true)
        }
        _ => Step::Ended(false),
    }
}
