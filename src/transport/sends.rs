//! The sender's side of a message: offers it, parks it if it is small and nobody comes, and serves the match.

use super::buffer::Buffer;
use super::direct::{DirectCopy, End};
use super::node::{MOST_HANDED_OVER, Node, now, takes_turns};
use super::parking::Parking;
use super::staging::{Flow, LANES};
use super::ticket::{Phase, TICKETS, Token, Use};
use super::worklist::{Step, Worklist};
use super::{Outcomes, report_failure};
use crate::device::Status;
use crate::{settings, stats};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// A rank that has been away from its messages for this many microseconds has probably run a kernel.
const ABSENCE_US: u64 = 50;

/// What must reach the receiver of a send.
pub struct Offer {
    pub token: Token,
    /// The data of an eager send to a rank that has yet to attach this one's segment, which may be gone by then.
    pub enclosed: Vec<u8>,
}

#[derive(Default)]
struct Receiver {
    /// It has attached this rank's segment.
    has_answered: bool,
    /// It has shown that it can fetch a message while this rank is outside MPI.
    has_gpu: bool,
    /// It cannot reach this rank's segment, or has no ferry.
    has_declined: bool,
    /// Parked messages that it has yet to take.
    parked: usize,
}

struct Send<Request> {
    /// Gone once the send has completed, which for a parked one is before its ticket is free.
    request: Option<Request>,
    ticket: Use,
    buffer: Buffer,
    receiver: usize,
    is_parked: bool,
    /// Its offer has not left yet, so it does not complete by being parked.
    is_held: bool,
    direct: DirectCopy,
    lane: Option<usize>,
    flow: Flow,
}

pub struct Sends<Request> {
    /// By ticket.
    pending: Vec<Option<Send<Request>>>,
    vacant: Vec<usize>,
    receivers: FxHashMap<usize, Receiver>,
    /// Sends that must complete even if no receive is ever posted, oldest first. Some have been matched since.
    eager: VecDeque<(usize, Use)>,
    /// When the first of `eager` was first seen waiting.
    waiting_since: Option<u64>,
    /// Tickets that may have a parked send to report.
    newly_parked: Vec<usize>,
    newly_matched: Vec<usize>,
    matched: Worklist<usize>,
    free_lanes: Vec<usize>,
    active_at: u64,
}

impl<Request> Default for Sends<Request> {
    fn default() -> Self {
        Sends {
            pending: Vec::new(),
            vacant: Vec::new(),
            receivers: FxHashMap::default(),
            eager: VecDeque::new(),
            waiting_since: None,
            newly_parked: Vec::new(),
            newly_matched: Vec::new(),
            matched: Worklist::default(),
            free_lanes: (0..LANES).collect(),
            active_at: 0,
        }
    }
}

impl<Request: Copy> Sends<Request> {
    pub fn is_empty(&self) -> bool {
        self.vacant.len() == self.pending.len()
    }

    pub fn has_matched(&self) -> bool {
        !self.matched.is_empty()
    }

    pub fn note_activity(&mut self) {
        self.active_at = now();
    }

    pub fn offer(
        &mut self,
        node: &mut Node,
        request: Request,
        buffer: Buffer,
        receiver: usize,
        is_eager: bool,
    ) -> Option<Offer> {
        let &mut Receiver { has_answered, has_gpu, has_declined, .. } = self.receivers.entry(receiver).or_default();
        let next = self.vacant.last().copied().unwrap_or(self.pending.len());
        if has_declined || next == TICKETS || (is_eager && buffer.bytes() > Parking::room(next)) {
            return None;
        }
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.pending.push(None);
            self.pending.len() - 1
        });
        let ticket = &node.own.tickets[index];
        let source = node.share_buffer(&buffer, &ticket.source_layout);
        ticket.bytes.set(buffer.bytes());
        ticket.source.set(source);
        let ticket = Use::begin(ticket);
        let (request, direct) = (Some(request), DirectCopy::default());
        self.pending[index] = Some(Send {
            request,
            ticket,
            buffer,
            receiver,
            is_parked: false,
            is_held: false,
            direct,
            lane: None,
            flow: Flow::default(),
        });

        if let Some(device) = buffer.device().filter(|device| takes_turns(device.gpu)) {
            // The copy may be handed to this rank, and loading the kernel then would outlast the receiver's patience.
            let _ = source.can_be_mapped(0).then(|| node.queue(device.gpu));
            node.handed_over = (node.handed_over - 1).max(-MOST_HANDED_OVER);
            let left_at = std::mem::replace(&mut self.active_at, now());
            if self.active_at - left_at > ABSENCE_US {
                node.note_gpu_use(self.active_at);
            }
        }
        let mut enclosed = Vec::new();
        if is_eager {
            // Waiting is no use if the receiver would need this rank's help.
            if has_gpu && source.can_be_mapped(buffer.bytes()) {
                self.eager.push_back((index, ticket));
            } else {
                let parked = self.park(node, index);
                enclosed.extend_from_slice(parked.filter(|_| !has_answered).unwrap_or_default());
            }
        } else if self.vacant.len() + 1 == self.pending.len()
            && let Some(send) = &mut self.pending[index]
        {
            // Only a lone send, since those that wait for a receive must leave belts to those that have one.
            send.flow.fetch_ahead(&mut node.belts, &send.buffer);
        }
        Some(Offer { token: Token::new(node.key(), index), enclosed })
    }

    /// Returns the data, unless the send has been matched or its buffer cannot be read.
    fn park(&mut self, node: &Node, index: usize) -> Option<&'static [u8]> {
        let send = self.pending[index].as_mut().filter(|send| send.ticket.advance(Phase::Offered, Phase::Parking))?;
        // SAFETY: the receiver waits for `Parked`, and only reads.
        let place = unsafe { node.own.parking.place(index, send.buffer.bytes()) };
        let copied = send.buffer.read(0, place).inspect_err(report_failure).is_ok();
        send.ticket.set(if copied { Phase::Parked } else { Phase::Failed });
        send.is_parked = true;
        self.newly_parked.push(index);
        self.receivers.entry(send.receiver).or_default().parked += 1;
        stats::PARKED.add(1);
        stats::STAGED_BYTES.add(send.buffer.bytes());
        copied.then_some(place)
    }

    pub fn hold(&mut self, token: Token, is_held: bool) {
        if let Some(send) = &mut self.pending[token.index()] {
            send.is_held = is_held;
            self.newly_parked.extend(send.is_parked.then_some(token.index()));
        }
    }

    /// Parks the oldest small send once no match has come for a while. Further ones to that rank follow without
    /// the wait, but one a call: each blocks, and a receiver that is back matches them far faster.
    fn park_overdue(&mut self, node: &Node) {
        while let Some(&(index, ticket)) = self.eager.front() {
            let unmatched = self.pending[index].as_ref().filter(|_| ticket.phase() == Phase::Offered);
            if let Some(send) = unmatched {
                let is_behind = self.receivers.get(&send.receiver).is_some_and(|receiver| receiver.parked > 0);
                let time = now();
                if is_behind || time - *self.waiting_since.get_or_insert(time) >= settings::PARK_US.get() {
                    self.park(node, index);
                }
                return;
            }
            self.eager.pop_front();
            self.waiting_since = None;
        }
    }

    pub fn withdraw(&mut self, node: &mut Node, token: Token, has_declined: bool) -> Option<(Option<Request>, bool)> {
        let mut send = self.pending.get_mut(token.index()).filter(|_| token.segment() == node.key())?.take()?;
        send.flow.end(&mut node.belts, true);
        let receiver = self.receivers.entry(send.receiver).or_default();
        receiver.has_declined |= has_declined;
        receiver.parked = receiver.parked.saturating_sub(send.is_parked.into());
        let is_lost = send.ticket.phase() == Phase::Failed;
        send.ticket.set(Phase::Done);
        self.vacant.push(token.index());
        Some((send.request, is_lost))
    }

    /// Returns whether anything moved.
    pub fn progress(&mut self, node: &mut Node, outcomes: &mut Outcomes<Request>) -> bool {
        node.own.inbox.take(&node.own.tickets, &mut self.newly_matched);
        for index in self.newly_matched.drain(..).rev() {
            let Some(Some(send)) = self.pending.get(index) else { continue };
            let receiver = self.receivers.entry(send.receiver).or_default();
            receiver.has_answered = true;
            receiver.has_gpu = send.ticket.ticket.receiver_has_gpu.load(std::sync::atomic::Ordering::Relaxed);
            receiver.parked = receiver.parked.saturating_sub(send.is_parked.into());
            self.matched.push(index);
        }
        let has_moved = self.matched.poll(|&mut index| {
            let Some(send) = self.pending[index].as_mut().filter(|_| !outcomes.is_full()) else { return Step::Waiting };
            let succeeded = match send.step(node, &mut self.free_lanes) {
                Err(step) => return step,
                Ok(succeeded) => succeeded,
            };
            if let Some(request) = send.request {
                outcomes.push((request, succeeded));
            }
            self.free_lanes.extend(send.lane);
            send.flow.end(&mut node.belts, succeeded);
            self.vacant.extend(succeeded.then_some(index));
            self.pending[index] = None;
            Step::Ended
        });
        self.park_overdue(node);
        while !outcomes.is_full()
            && let Some(index) = self.newly_parked.pop()
        {
            if let Some(send) = self.pending[index].as_mut().filter(|send| send.is_parked && !send.is_held) {
                outcomes.extend(send.request.take().map(|request| (request, send.ticket.phase() != Phase::Failed)));
            }
        }
        has_moved
    }
}

impl<Request> Send<Request> {
    /// Whether the send succeeded, or else what kind of step this was.
    fn step(&mut self, node: &mut Node, free_lanes: &mut Vec<usize>) -> std::result::Result<bool, Step> {
        let bytes = self.buffer.bytes();
        match if self.direct.is_running() { Phase::Running } else { self.ticket.phase() } {
            Phase::Open => Err(self.serve(node)),
            Phase::Running => match self.direct.poll(node, self.ticket) {
                Status::Pending => Err(Step::Waiting),
                Status::Failed => Ok(false),
                Status::Done => {
                    stats::IPC_BYTES.add(bytes);
                    Ok(true)
                }
            },
            Phase::Staging => Err(self.stage(node, free_lanes)),
            Phase::Done => {
                // The receiver has fetched it into host memory, unless it went through this rank's segment.
                let fetched = self.ticket.ticket.accepted_bytes.get().saturating_sub(self.flow.bytes_sent());
                stats::IPC_BYTES.add(if self.is_parked { 0 } else { fetched });
                stats::STAGED_BYTES.add(self.flow.bytes_sent());
                Ok(true)
            }
            Phase::Failed => Ok(false),
            _ => Err(Step::Waiting),
        }
    }

    /// Makes the copy in the receiver's place.
    fn serve(&mut self, node: &mut Node) -> Step {
        let Some(own) = self.buffer.device() else { return Step::Waiting };
        if !node.queue(own.gpu).is_ok_and(|queue| queue.has_room()) || !self.ticket.advance(Phase::Open, Phase::Claimed)
        {
            return Step::Waiting;
        }
        let (target, bytes) =
            (self.ticket.ticket.target.get(), self.ticket.ticket.accepted_bytes.get().min(self.buffer.bytes()));
        // Serving does not count as using the GPU, or a receiver that has taken over would lose it again to the backlog.
        let had_used_gpu = node.has_used_shared_gpu;
        let has_started = target.owner != node.key()
            && self.direct.start(node, self.ticket, End::Sender, &self.buffer, &target, bytes);
        node.has_used_shared_gpu = had_used_gpu;
        if has_started {
            stats::SERVED_FOR_PEER.add(1);
        } else {
            self.ticket.set(Phase::Returned);
        }
        Step::Moved
    }

    fn stage(&mut self, node: &mut Node, free_lanes: &mut Vec<usize>) -> Step {
        if self.flow.has_carried(self.buffer.bytes()) {
            // The next message need not wait for the receiver's last upload.
            let Some(lane) = self.lane.take_if(|_| self.flow.has_drained(&self.ticket.ticket.lane)) else {
                return Step::Waiting;
            };
            self.flow.end(&mut node.belts, true);
            free_lanes.push(lane);
            return Step::Moved;
        }
        self.lane = self.lane.or_else(|| free_lanes.pop());
        let Some(lane) = self.lane else { return Step::Waiting };
        node.pin_area(node.own, &self.buffer);
        match self.flow.fill(&mut node.belts, &self.ticket.ticket.lane, (&node.own.staging, lane), &self.buffer) {
            Ok(false) => return Step::Waiting,
            Ok(true) => {}
            Err(error) => {
                report_failure(&error);
                self.ticket.set(Phase::Failed);
            }
        }
        Step::Moved
    }
}
