//! The sender's side of a message: describes it, and serves the match.

use super::descriptor::{DESCRIPTORS, DescriptorId, Phase, Table};
use super::direct::{DirectCopy, Role, hand_over};
use super::fifo::{Producer, sending_pipeline};
use super::unmatched::{Next, RequestToSend, Send, Unmatched};
use super::{Step, report_failure};
use crate::engine::{self, Buffer, Pipeline, Place, Reader};
use crate::shm::{Attached, Process};
use crate::worklist::Worklist;
use crate::{Lock, node, stats};
use arrayvec::ArrayVec;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// So many descriptors are freed under one lock.
const BATCH: usize = 64;

pub struct Sends<Request> {
    unmatched: Lock<Unmatched<Request>>,
    /// Tells without the lock whether small sends wait there.
    has_eager: AtomicBool,
    matched: Worklist<(Send<Request>, DirectCopy)>,
    /// A receiver asks for only a few at a time.
    staged: Worklist<(Send<Request>, Pipeline)>,
    /// The longest send that MPI calls eager.
    eager_limit: fn() -> usize,
}

impl<Request: Copy> Sends<Request> {
    pub const fn new(eager_limit: fn() -> usize) -> Self {
        let unmatched = Lock::new(Unmatched::new());
        let has_eager = AtomicBool::new(false);
        Sends { unmatched, has_eager, matched: Worklist::new(), staged: Worklist::new(), eager_limit }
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
        let (source, own) = (node::share_buffer(buffer, &mut layout)?, node::joined()?);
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
        let ((number, id, next), mut enclosed) = (self.with_unmatched(add)?, Vec::new());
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
        Some(RequestToSend { id, enclosed })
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
        let bytes = send.buffer.bytes();
        let copied = Table::eager_buffer(send.table, send.number % DESCRIPTORS, bytes).filter(|address| {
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
        self.unmatched.lock().remove(send.number, has_declined)
    }

    /// Whether no matched send is under way.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.matched.is_empty() && self.staged.is_empty()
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
            let Some((send, pipeline)) = item else { return false };
            let step = step_staged(send, pipeline, own);
            if let Step::Ended(succeeded) = step {
                // The pipeline goes first, since it waits for copies that still read the buffer.
                item.take().map(|(send, _)| send).inspect(|send| end(send, succeeded));
            }
            step != Step::Waiting
        });
        if !freed.is_empty() {
            self.unmatched.lock().vacant.extend(freed);
        }
        if has_moved {
            hand_over::note_activity();
        }
        (self.has_eager.load(Relaxed) && self.complete_eager(complete)) || has_moved
    }

    #[inline(never)]
    fn stage(&self, send: &Send<Request>) {
        self.staged.push((*send, self.take_prefetched(send.number).unwrap_or_else(|| sending_pipeline(&send.buffer))));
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
        Phase::Staging => Step::Staged,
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
            stats::STAGED_BYTES.add(source.bytes());
            stats::PIPELINED_BYTES.add(pipeline.queued_bytes);
            Step::Ended(true)
        }
        _ => Step::Ended(false),
    }
}
