//! The receiver's side of matched messages: their senders, and the lists of those under way.

use super::Step;
use super::count_staged;
use super::descriptor::Follows;
use super::descriptor::{Descriptor, DescriptorId, Phase, Table};
use super::direct::hand_over;
use super::fifo::DeviceRing;
use super::fifo::PullTrial;
use super::ordered::{Incoming, Launch, complete_launched};
use super::receive::Route;
use super::receive::{Receive, Sender, Source};
use crate::Lock;
use crate::engine::{Buffer, Engine, Pipeline, Supply};
use crate::node::{self};
use crate::ordered::OrderedStream;
use crate::shm::{Attached, Process, SegmentKey, prefetch_to_write};
use crate::trace::{self, slow::Cause};
use crate::worklist::{PeerQueues, Worklist};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::sync::Arc;

/// So many messages from each sender are staged at a time.
const MOST_STAGED: usize = 4;

pub struct Receives<Request> {
    /// By table. `None` remembers a failure.
    senders: Lock<FxHashMap<SegmentKey, Option<Arc<Sender>>>>,
    matched: Worklist<Receive<Request>>,
    staged: Worklist<(Receive<Request>, Pipeline, Source)>,
    ordered: Worklist<(Receive<Request>, Incoming)>,
    refused: Worklist<(Receive<Request>, Option<Arc<OrderedStream>>)>,
    launching: Worklist<(Request, Launch)>,
    queued: PeerQueues<SegmentKey, Receive<Request>, MOST_STAGED>,
}

impl<Request: Copy> Receives<Request> {
    pub const fn new() -> Self {
        let senders = Lock::new(FxHashMap::with_hasher(FxBuildHasher));
        let ordered = Worklist::new();
        let launching = Worklist::new();
        Receives {
            senders,
            matched: Worklist::new(),
            staged: Worklist::new(),
            refused: Worklist::new(),
            ordered,
            launching,
            queued: PeerQueues::new(),
        }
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
    pub fn accept(
        &self,
        id: DescriptorId,
        target: impl FnOnce() -> (Buffer<'static>, Option<Arc<OrderedStream>>),
        request: impl FnOnce(usize) -> Request,
    ) -> bool {
        let Some(sender) = self.sender(id) else { return false };
        // It comes from the sender's cache while the runtime is asked about the buffer.
        prefetch_to_write(&sender.table.descriptors[id.index()]);
        let (buffer, stream) = target();
        self.begin(Receive::new(sender, id.index(), buffer, request), stream);
        true
    }

    #[inline]
    fn begin(&self, mut receive: Receive<Request>, stream: Option<Arc<OrderedStream>>) {
        let has_earlier_work = stream.is_some() || receive.descriptor().0.follows() != Follows::Nothing;
        match if has_earlier_work { receive.follow(stream.as_ref()) } else { Route::Unordered } {
            Route::Steps(mut incoming) => {
                receive.span.reroute(trace::Route::Ordered);
                let has_all = incoming.advance(receive.descriptor().0);
                receive.notify();
                return if has_all {
                    self.launching.push((receive.request, incoming.finish()))
                } else {
                    self.ordered.push((receive, incoming))
                };
            }
            Route::Refused => {
                receive.notify_once();
                return self.refused.push((receive, stream));
            }
            Route::Unordered => {}
        }
        // It does not end the receive, since ob1 is not ready for that yet.
        let step = if receive.phase() == Phase::Unmatched { receive.choose_route() } else { Step::Waiting };
        node::flush();
        if step == Step::Staged { self.stage(receive) } else { self.matched.push(receive) }
    }

    /// A buffered message needs nothing of its sender, and so must not wait behind those that do.
    #[inline(never)]
    fn stage(&self, mut receive: Receive<Request>) {
        receive.span.reroute(trace::Route::Staged);
        if receive.phase() != Phase::Buffered {
            // Any number of short messages pass through rings at a time, so that their copies start together.
            let is_short = receive.bytes <= DeviceRing::SHORT_BYTES.min(DeviceRing::share_of_pool() / 2);
            return match is_short.then(|| receive.new_ring()).flatten() {
                Some(ring) => self.open_fifo(receive, Some(ring), false),
                None => self.ask_for_staging(self.queued.admit(receive.sender.process.key(), receive)),
            };
        }
        let address = Table::eager_buffer(&receive.sender.table, receive.index, receive.bytes);
        let needs_pinned = |engine: &&Engine| !engine.pins_in_place() || receive.buffer.packed_side().is_some();
        let supply =
            receive.buffer.engine().filter(needs_pinned).map_or(Supply::InPlace(address.unwrap_or(0)), Supply::Pinned);
        // SAFETY: the sender leaves the eager buffer alone until `Done`. Without one, the pipeline is never advanced.
        let pipeline = unsafe { Pipeline::new(receive.accepted_bytes(), usize::MAX, supply) };
        self.staged.push((receive, pipeline, Source::EagerBuffer(address.unwrap_or(0))));
    }

    fn ask_for_staging(&self, admitted: Option<Receive<Request>>) {
        let Some(receive) = admitted else { return };
        let ring = receive.new_ring();
        self.open_fifo(receive, ring, true);
    }

    fn open_fifo(&self, mut receive: Receive<Request>, ring: Option<DeviceRing>, has_turn: bool) {
        let pipeline =
            receive.descriptor().0.fifo.open(&receive.sender.trial, &receive.buffer, receive.bytes, ring.as_ref());
        ring.as_ref().inspect(|_| receive.span.reroute(trace::Route::Bounced));
        receive.descriptor().0.set_cause(if ring.is_some() { Cause::None } else { receive.cause_of_staging() });
        receive.set(Phase::Staging);
        receive.notify();
        self.staged.push((receive, pipeline, Source::Fifo { ring, has_turn }));
    }

    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.matched.is_empty()
            && self.staged.is_empty()
            && self.ordered.is_empty()
            && self.refused.is_empty()
            && self.launching.is_empty()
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
            let Some((receive, pipeline, source)) = item else { return false };
            let step = receive.step_staged(pipeline, source);
            if let Step::Ended(succeeded) = step
                && let Some((mut receive, pipeline, source)) = item.take()
            {
                let cause = if let Source::Fifo { .. } = source { receive.descriptor().0.cause() } else { Cause::None };
                count_staged(&pipeline, receive.accepted_bytes(), cause);
                // It waits for copies that still use either rank's memory.
                drop(pipeline);
                receive.set(if succeeded { Phase::Done } else { Phase::Failed });
                receive.notify();
                if let Source::Fifo { ring, has_turn } = source {
                    // After a failure the sender's GPU may still write to the ring.
                    std::mem::forget(ring.filter(|_| !succeeded));
                    self.ask_for_staging(has_turn.then(|| self.queued.finish(receive.sender.process.key())).flatten());
                }
                complete(receive.request, succeeded);
            }
            step != Step::Waiting
        });
        has_moved |= self.refused.poll(|item| {
            let answered = item.take_if(|(receive, _)| receive.phase() != Phase::Refused);
            answered.map(|(receive, stream)| self.begin(receive, stream)).is_some()
        });
        has_moved |= self.ordered.poll(|item| {
            let ended = item.take_if(|(receive, incoming)| incoming.advance(receive.descriptor().0));
            ended.map(|(receive, incoming)| self.launching.push((receive.request, incoming.finish()))).is_some()
        });
        has_moved |= complete_launched(&self.launching, &complete);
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
        drop((self.matched.take_all(), self.staged.take_all(), self.ordered.take_all(), self.launching.take_all()));
        drop(self.refused.take_all());
        self.queued.clear();
        let senders = std::mem::take(&mut *self.senders.lock());
        senders
            .values()
            .flatten()
            .flat_map(|sender| sender.table.used())
            .for_each(|descriptor| descriptor.end_if_issued_by(own));
    }
}
