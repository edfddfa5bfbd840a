//! The sends that wait for their receivers, and the eager buffering that lets a small one complete without a receive.

use super::descriptor::{Access, Follows};
use super::descriptor::{DESCRIPTORS, Descriptor, DescriptorId, Generation, Phase, Table, take_inbox};
use super::ordered::Outgoing;
use crate::engine::{Block, Completion};
use crate::engine::{Buffer, Pipeline};
use crate::node::{self, SharedAddress, SharedLayout, now};
use crate::settings;
use crate::shm::{Attached, Process};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::collections::VecDeque;

/// What must reach the receiver of a send.
pub struct RequestToSend {
    pub id: DescriptorId,
    /// The data of an eager send to a rank that has yet to attach the descriptor's table, which may be gone by then.
    pub enclosed: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct Send<Request> {
    /// Gone once the send has completed, which for a buffered one is before its descriptor is free.
    pub request: Option<Request>,
    /// Counts through all tables.
    pub number: usize,
    pub table: &'static Attached<Table>,
    pub generation: Generation,
    pub buffer: Buffer<'static>,
    pub is_buffered: bool,
    /// It has a `Prelude`.
    pub has_prelude: bool,
    receiver: usize,
    /// Its request-to-send has not left yet, so it does not complete by being buffered.
    is_held: bool,
}

impl<Request> Send<Request> {
    #[inline]
    pub fn descriptor(&self) -> (&'static Descriptor, Generation) {
        (&self.table.descriptors[self.number % DESCRIPTORS], self.generation)
    }

    #[inline]
    pub fn phase(&self) -> Phase {
        self.descriptor().0.state.phase(self.generation)
    }

    #[inline]
    pub fn advance(&self, from: Phase, to: Phase) -> bool {
        self.descriptor().0.state.advance(self.generation, from, to)
    }

    pub fn id(&self) -> DescriptorId {
        DescriptorId(self.table.key().0 | (self.number % DESCRIPTORS) as u64)
    }
}

/// Work on the sender's GPU that comes before the match.
#[expect(clippy::large_enum_variant, reason = "the message path does not allocate")]
pub enum Prelude<Request> {
    /// A copy of a short message whose own buffer cannot be mapped.
    Bounce { completion: Completion, _block: Block },
    /// With the request, which may have completed.
    Steps(Outgoing, Request),
}

impl<Request> Prelude<Request> {
    /// Returns whether a bounce buffer has its data.
    pub fn wait(&self) -> bool {
        !matches!(self, Prelude::Bounce { completion, .. } if completion.wait().is_err())
    }

    /// For a send that its receiver has not ordered, and no longer reads.
    pub fn end(self) {
        match self {
            Prelude::Steps(outgoing, _) => drop(outgoing.finish(true)),
            bounce => _ = bounce.wait(),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Receiver {
    /// A bit for each of the first tables that it has attached.
    attached_tables: u64,
    /// With any, it can fetch a message while this rank is outside MPI.
    access: Access,
    /// It cannot reach this rank's segments, or has no ferry.
    has_declined: bool,
    /// The number of the latest send that was buffered because it was late, until it has taken that.
    overdue: Option<usize>,
}

fn table_bit(number: usize) -> u64 {
    1u64.unbounded_shl((number / DESCRIPTORS) as u32)
}

/// What is left to do for a new send.
#[derive(PartialEq)]
pub enum Next {
    Nothing,
    /// With whether its data must be enclosed.
    Buffer(bool),
    /// It is the only one, so it may take pinned memory before it has a receive.
    Prefetch,
}

pub struct Unmatched<Request> {
    /// They are kept until the process exits, since a receiver may come after the end of MPI here.
    pub tables: Vec<&'static Attached<Table>>,
    /// By number. A send is absent while it is being polled.
    sends: Vec<Option<Send<Request>>>,
    pub vacant: Vec<usize>,
    /// By number, that of the send before, and that of the latest.
    previous: Vec<usize>,
    latest: usize,
    receivers: FxHashMap<usize, Receiver>,
    /// Sends that must complete even if no receive is ever posted, oldest first. Some have been matched since.
    eager: VecDeque<(usize, Generation)>,
    /// When the first of `eager` was first seen waiting.
    waiting_since: Option<u64>,
    /// Numbers that may have a buffered send to complete.
    pub newly_buffered: Vec<usize>,
    notified: Vec<usize>,
    pub prefetched: Option<(usize, Pipeline)>,
    /// By number.
    pub preludes: FxHashMap<usize, Prelude<Request>>,
    has_no_room: bool,
}

impl<Request: Copy> Unmatched<Request> {
    pub const fn new() -> Self {
        Unmatched {
            tables: Vec::new(),
            sends: Vec::new(),
            vacant: Vec::new(),
            previous: Vec::new(),
            latest: 0,
            receivers: FxHashMap::with_hasher(FxBuildHasher),
            eager: VecDeque::new(),
            waiting_since: None,
            newly_buffered: Vec::new(),
            notified: Vec::new(),
            prefetched: None,
            preludes: FxHashMap::with_hasher(FxBuildHasher),
            has_no_room: false,
        }
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.eager.is_empty() || !self.newly_buffered.is_empty()
    }

    #[cold]
    fn grow(&mut self, source: &SharedAddress, eager_limit: fn() -> usize) -> Option<usize> {
        if self.sends.len() == self.tables.len() * DESCRIPTORS {
            let table = (!self.has_no_room).then(|| Table::create(source.owner, self.sends.len(), eager_limit()))?;
            self.has_no_room = table.is_err();
            self.tables.push(Box::leak(Box::new(table.inspect_err(node::report_no_segment).ok()?)));
        }
        self.vacant.push(self.sends.len());
        self.sends.push(None);
        self.previous.push(0);
        self.vacant.last().copied()
    }

    /// Fills in a descriptor. A send with an `eager_limit` may be buffered.
    #[inline]
    pub fn add(
        &mut self,
        (request, buffer, receiver): (Request, &Buffer<'static>, usize),
        (source, layout): (&SharedAddress, &Option<SharedLayout>),
        is_eager: bool,
        eager_limit: fn() -> usize,
    ) -> Option<(usize, DescriptorId, Next)> {
        let peer = Some(*self.receivers.entry(receiver).or_default()).filter(|peer| !peer.has_declined)?;
        let number = self.vacant.last().copied().or_else(|| self.grow(source, eager_limit))?;
        let (table, index) = (self.tables[number / DESCRIPTORS], number % DESCRIPTORS);
        (!is_eager || Table::eager_buffer(table, index, buffer.bytes()).is_some()).then(|| self.vacant.pop())?;
        self.previous[number] = std::mem::replace(&mut self.latest, number);
        let descriptor = &table.descriptors[index];
        descriptor.bytes.set(buffer.bytes());
        descriptor.source.update(*source);
        layout.iter().for_each(|layout| descriptor.source_layout.set(*layout));
        let (request, generation) = (Some(request), descriptor.state.begin());
        descriptor.set_follows(Follows::Nothing, None);
        let send = Send {
            request,
            number,
            table,
            generation,
            buffer: *buffer,
            is_buffered: false,
            has_prelude: false,
            receiver,
            is_held: false,
        };
        let (id, has_attached) = (self.sends[number].insert(send).id(), peer.attached_tables & table_bit(number) != 0);
        let next = if !is_eager {
            if self.vacant.len() + 1 == self.sends.len() { Next::Prefetch } else { Next::Nothing }
        } else if has_attached && peer.access != Access::None && source.can_be_mapped(buffer.bytes()) {
            self.eager.push_back((number, generation));
            Next::Nothing
        } else {
            // Waiting is no use if the receiver would need this rank's help.
            Next::Buffer(!has_attached)
        };
        Some((number, id, next))
    }

    pub fn access_of(&self, receiver: usize) -> Access {
        self.receivers.get(&receiver).map_or(Access::None, |peer| peer.access)
    }

    /// For a send that has just been added.
    pub fn add_prelude(&mut self, number: usize, prelude: Prelude<Request>) {
        let Some(send) = &mut self.sends[number] else { return };
        match &prelude {
            Prelude::Bounce { completion, .. } => {
                send.descriptor().0.set_follows(Follows::Completion, Some(completion.share()))
            }
            Prelude::Steps(outgoing, _) => {
                outgoing.describe(send.descriptor().0);
                send.request.take_if(|_| outgoing.is_copied());
            }
        }
        send.has_prelude = true;
        self.preludes.insert(number, prelude);
    }

    /// Unless the send has been matched, the caller must copy its data and then add it to `newly_buffered`.
    pub fn claim_for_buffering(&mut self, number: usize) -> Option<Send<Request>> {
        let send = self.sends[number].as_mut().filter(|send| send.advance(Phase::Unmatched, Phase::Buffering))?;
        send.is_buffered = true;
        Some(*send)
    }

    /// The oldest small send, once no match has come for a while. Further ones to that rank follow without the wait until it
    /// takes the latest, but one a call: each blocks, and a receiver that is back matches them far faster.
    pub fn claim_overdue(&mut self) -> Option<Send<Request>> {
        while let Some(&(number, generation)) = self.eager.front() {
            let is_waiting = |send: &&Send<Request>| send.generation == generation && send.phase() == Phase::Unmatched;
            if let Some(send) = self.sends[number].as_ref().filter(is_waiting) {
                let (receiver, time) = (send.receiver, now());
                let is_due = self.receivers.get(&receiver).is_some_and(|peer| peer.overdue.is_some())
                    || time - *self.waiting_since.get_or_insert(time) >= settings::EAGER_WAIT_US.get();
                let claimed = is_due.then(|| self.claim_for_buffering(number))??;
                self.receivers.entry(receiver).or_default().overdue = Some(number);
                return Some(claimed);
            }
            self.eager.pop_front();
            self.waiting_since = None;
        }
        None
    }

    /// The request of a send whose data is in its eager buffer, with whether that worked.
    pub fn take_buffered(&mut self) -> Option<(Request, bool)> {
        std::iter::from_fn(|| self.newly_buffered.pop()).find_map(|number| {
            let send = self.sends[number]
                .as_mut()
                .filter(|send| send.is_buffered && !send.is_held && send.phase() != Phase::Buffering)?;
            Some((send.request.take()?, send.phase() != Phase::Failed))
        })
    }

    /// The sends whose receivers have news, oldest first. A notice may be left over from an earlier generation.
    #[inline]
    pub fn take_notified(&mut self, own: &Process) -> impl Iterator<Item = Send<Request>> {
        take_inbox(own, &self.tables, &self.previous, &mut self.notified);
        self.notified.drain(..).rev().filter_map(|number| {
            let is_matched = |send: &mut Send<Request>| {
                !matches!(send.phase(), Phase::Unmatched | Phase::Buffering | Phase::Buffered)
            };
            let send = self.sends.get_mut(number)?.take_if(is_matched)?;
            let receiver = self.receivers.entry(send.receiver).or_default();
            receiver.attached_tables |= table_bit(number);
            receiver.access = send.descriptor().0.access();
            send.buffer.engine().filter(|_| receiver.access == Access::InTurns).inspect(|engine| engine.note_sharer());
            receiver.overdue.take_if(|overdue| *overdue == number);
            Some(send)
        })
    }

    /// Keeps a send until its next notice. False if that may have come already, while the send was absent.
    pub fn put_back(&mut self, send: &Send<Request>) -> bool {
        let is_asleep = matches!(send.phase(), Phase::Returned | Phase::Refused | Phase::Queued);
        self.sends[send.number] = is_asleep.then_some(*send);
        is_asleep
    }

    pub fn find(&mut self, id: DescriptorId) -> Option<&mut Send<Request>> {
        let table = self.tables.iter().position(|table| table.key() == id.table())?;
        self.sends.get_mut(table * DESCRIPTORS + id.index())?.as_mut()
    }

    pub fn hold(&mut self, id: DescriptorId, is_held: bool) {
        let buffered = self.find(id).and_then(|send| {
            send.is_held = is_held;
            send.is_buffered.then_some(send.number)
        });
        self.newly_buffered.extend(buffered);
    }

    /// Frees the descriptor of a send that no receiver will look at. Returns the send, and whether its data is lost.
    pub fn remove(&mut self, number: usize, has_declined: bool) -> Option<(Option<Request>, bool)> {
        let send = self.sends[number].take()?;
        let receiver = self.receivers.entry(send.receiver).or_default();
        receiver.has_declined |= has_declined;
        receiver.overdue.take_if(|overdue| *overdue == number);
        let is_lost = send.phase() == Phase::Failed;
        send.descriptor().0.state.set(send.generation, Phase::Done);
        self.vacant.push(number);
        Some((send.request, is_lost))
    }

    /// At the end of MPI, whose requests and names of receivers mean nothing after it.
    pub fn forget_requests(&mut self) {
        self.sends.iter_mut().flatten().for_each(|send| send.request = None);
        self.receivers.clear();
        self.eager.clear();
    }
}
