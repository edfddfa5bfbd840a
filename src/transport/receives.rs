//! The receiver's side of a matched message: chooses its route and follows it to the end.

use super::buffer::{Buffer, DeviceAddress, Place};
use super::direct::{DirectCopy, End};
use super::exports::SharedAddress;
use super::node::{MOST_HANDED_OVER, Node, now, takes_turns};
use super::report_failure;
use super::segment::Segment;
use super::staging::Flow;
use super::ticket::{Phase, Token, Use, prefetch_to_write};
use super::worklist::Step;
use crate::device::{Gpu, Result, Status};
use crate::{settings, stats};
use std::sync::atomic::Ordering::Relaxed;

/// Ends a ticket whose data came with its offer. `None` if the sender's segment is out of reach.
pub fn acknowledge(node: &mut Node, token: Token) -> Option<()> {
    let sender = node.segment(token.segment())?;
    let ticket = Use::current(&sender.tickets[token.index()]);
    ticket.set(Phase::Done);
    answer(sender, token.index(), Gpu::any_in_use(), &ticket.ticket.source.get());
    Some(())
}

/// From here on the sender polls the ticket, and may reuse it as soon as it is done.
fn answer(sender: &Segment, index: usize, gpu: Option<&'static Gpu>, source: &SharedAddress) {
    let has_gpu = settings::IPC.is_on() && gpu.is_some_and(|gpu| gpu.reaches(source.gpu));
    sender.tickets[index].receiver_has_gpu.store(has_gpu, Relaxed);
    sender.inbox.push(index, &sender.tickets[index]);
}

pub struct Receive<Request> {
    pub request: Request,
    sender: &'static Segment,
    index: usize,
    ticket: Use,
    source: SharedAddress,
    buffer: Buffer,
    message_bytes: usize,
    has_told_sender: bool,
    /// An open copy is left to the sender until then.
    take_back_at: u64,
    direct: DirectCopy,
    flow: Flow,
}

impl<Request> Receive<Request> {
    /// `None` if the sender's segment is out of reach. `request` is given the length of the message.
    pub fn new(node: &mut Node, token: Token, buffer: Buffer, request: impl FnOnce(usize) -> Request) -> Option<Self> {
        let sender = node.segment(token.segment())?;
        prefetch_to_write(&sender.tickets[token.index()]);
        let ticket = Use::current(&sender.tickets[token.index()]);
        let message_bytes = ticket.ticket.bytes.get();
        // In this rank's own name it would be taken for an address of this process.
        let source = Some(ticket.ticket.source.get()).filter(|source| source.owner == token.segment());
        Some(Receive {
            request: request(message_bytes),
            sender,
            index: token.index(),
            ticket,
            source: source.unwrap_or(SharedAddress::nowhere(token.segment())),
            buffer,
            message_bytes,
            has_told_sender: false,
            take_back_at: 0,
            direct: DirectCopy::default(),
            flow: Flow::default(),
        })
    }

    fn accepted_bytes(&self) -> usize {
        self.message_bytes.min(self.buffer.bytes())
    }

    /// The GPU that would fetch the message.
    fn gpu(&self) -> Option<&'static Gpu> {
        self.buffer.device().map(|device| device.gpu).or_else(Gpu::any_in_use)
    }

    /// Takes the first step, at the match. It does not end the receive, since ob1 is not ready for that yet.
    pub fn begin(&mut self, node: &mut Node) {
        if self.ticket.phase() == Phase::Offered {
            self.choose_route(node);
        }
    }

    /// Whether the receive succeeded, or else what kind of step this was.
    pub fn step(&mut self, node: &mut Node) -> std::result::Result<bool, Step> {
        match if self.direct.is_running() { Phase::Running } else { self.ticket.phase() } {
            Phase::Offered => Err(self.choose_route(node)),
            Phase::Parking | Phase::Claimed => Err(Step::Waiting),
            Phase::Parked => self.take_parked(node),
            Phase::Open if self.take_back_at > 0 && now() < self.take_back_at => Err(Step::Waiting),
            phase @ (Phase::Open | Phase::Returned) => Err(self.fetch(node, phase)),
            Phase::Running => match self.direct.poll(node, self.ticket) {
                Status::Pending => Err(Step::Waiting),
                Status::Failed => Ok(false),
                Status::Done => Ok(self.count_direct()),
            },
            Phase::Staging => self.unstage(node),
            Phase::Done => Ok(self.count_direct()),
            Phase::Failed => {
                self.flow.end(&mut node.belts, false);
                self.tell_sender();
                Ok(false)
            }
        }
    }

    fn count_direct(&self) -> bool {
        stats::IPC_BYTES.add(self.accepted_bytes());
        true
    }

    fn tell_sender(&mut self) {
        if !std::mem::replace(&mut self.has_told_sender, true) {
            answer(self.sender, self.index, self.gpu(), &self.source);
        }
    }

    fn choose_route(&mut self, node: &mut Node) -> Step {
        match self.buffer.device().copied() {
            Some(own) if self.should_wait(node, &own) => self.open(node),
            _ => self.fetch(node, Phase::Offered),
        }
    }

    /// A copy waits for the sender if that saves a switch of the GPU, or for company if that saves a launch.
    fn should_wait(&mut self, node: &mut Node, own: &DeviceAddress) -> bool {
        let (sender, this_rank) = (self.source.owner, node.key());
        if sender == this_rank || !self.source.can_be_mapped(self.message_bytes) || !own.gpu.reaches(self.source.gpu) {
            return false;
        }
        if takes_turns(own.gpu)
            && self.source.gpu == own.gpu.info.identity
            && node.gpu_used_at(sender) > node.gpu_used_at(this_rank)
        {
            if node.handed_over < MOST_HANDED_OVER {
                node.handed_over += 1;
                self.take_back_at = now() + settings::TAKE_BACK_US.get();
                return true;
            }
            node.handed_over = 0;
        }
        node.queue(own.gpu).is_ok_and(|queue| !queue.is_cheap_to_start() || !queue.has_room())
    }

    /// Leaves the copy to whichever rank comes first, so that it does not depend on this one staying in MPI.
    fn open(&mut self, node: &mut Node) -> Step {
        let target = node.share_buffer(&self.buffer, &self.ticket.ticket.target_layout);
        if !target.can_be_mapped(self.accepted_bytes()) {
            return self.fetch(node, Phase::Offered);
        }
        self.ticket.ticket.target.set(target);
        self.ticket.ticket.accepted_bytes.set(self.accepted_bytes());
        if self.ticket.advance(Phase::Offered, Phase::Open) {
            self.tell_sender();
        }
        Step::Moved
    }

    /// Claims the copy and issues it, or else asks for staging.
    fn fetch(&mut self, node: &mut Node, phase: Phase) -> Step {
        if phase == Phase::Open
            && self.buffer.device().is_some_and(|own| node.queue(own.gpu).is_ok_and(|queue| !queue.has_room()))
        {
            return Step::Waiting;
        }
        if !self.ticket.advance(phase, Phase::Claimed) {
            return Step::Moved;
        }
        let bytes = self.accepted_bytes();
        self.ticket.ticket.accepted_bytes.set(bytes);
        let has_started = match *self.buffer.place() {
            _ if bytes == 0 => {
                self.ticket.set(Phase::Done);
                true
            }
            Place::Device(_) => self.direct.start(node, self.ticket, End::Receiver, &self.buffer, &self.source, bytes),
            _ => self.fetch_to_host(node),
        };
        if !has_started {
            self.ticket.ticket.lane.clear(node.try_door(self.sender));
            self.ticket.set(Phase::Staging);
        }
        self.tell_sender();
        Step::Moved
    }

    /// Blocks, as any copy to pageable memory does, and ends the ticket. `false` if the source cannot be mapped.
    fn fetch_to_host(&mut self, node: &mut Node) -> bool {
        let bytes = self.accepted_bytes();
        if self.source.span_bytes > 0 {
            let fetched = self.gpu().and_then(|gpu| {
                node.fetch_array(gpu, &self.source, &self.ticket.ticket.source_layout, &self.buffer, bytes)
            });
            return fetched.map(|fetched| self.end_fetch(fetched)).is_some();
        }
        let Some((gpu, lease)) = self.gpu().and_then(|gpu| Some((gpu, node.map(gpu, &self.source, bytes)?))) else {
            return false;
        };
        // SAFETY: the buffer, and below it the chunk, has room for the bytes copied.
        let copy = |to: usize, offset: usize, bytes: usize| unsafe { gpu.copy(to, lease.address + offset, bytes) };
        let fetched = match *self.buffer.place() {
            Place::Host(address) => copy(address, 0, bytes),
            _ => {
                node.relay(&self.buffer, bytes, |offset, chunk| copy(chunk.as_mut_ptr() as usize, offset, chunk.len()))
            }
        };
        node.release(lease);
        self.end_fetch(fetched);
        true
    }

    fn end_fetch(&self, fetched: Result<()>) {
        self.ticket.set(if fetched.inspect_err(report_failure).is_ok() { Phase::Done } else { Phase::Failed });
    }

    fn take_parked(&mut self, node: &mut Node) -> std::result::Result<bool, Step> {
        // SAFETY: the sender leaves the data alone until `Done`.
        let data = unsafe { self.sender.parking.place(self.index, self.message_bytes) };
        match self.flow.unpark(&mut node.belts, data, &self.buffer) {
            Ok(false) => Err(Step::Waiting),
            last => Ok(self.end_staged(node, last.map(drop))),
        }
    }

    fn unstage(&mut self, node: &mut Node) -> std::result::Result<bool, Step> {
        node.pin_area(self.sender, &self.buffer);
        let areas = (&self.sender.staging, &node.own.staging);
        match self.flow.empty(&mut node.belts, &self.ticket.ticket.lane, areas, &self.buffer) {
            Ok(false) => Err(Step::Waiting),
            Ok(true) if !self.flow.has_carried(self.message_bytes) => Err(Step::Moved),
            last => Ok(self.end_staged(node, last.map(drop))),
        }
    }

    fn end_staged(&mut self, node: &mut Node, written: Result<()>) -> bool {
        self.flow.end(&mut node.belts, written.is_ok());
        let succeeded = written.inspect_err(report_failure).is_ok();
        stats::STAGED_BYTES.add(self.accepted_bytes());
        self.ticket.set(if succeeded { Phase::Done } else { Phase::Failed });
        self.tell_sender();
        succeeded
    }
}
