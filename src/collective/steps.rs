//! A reduction as steps on each rank's stream: the application's, or ferry's own if a buffer cannot be mapped.
//!
//! | Buffers | Steps of a rank |
//! |---|---|
//! | Long, and all can be mapped | Signal; do the work that the planner lists; wait for the others |
//! | Others, piece by piece | Copy the input to a slot; reduce all slots to the own output |
//! | The same, if long and among more than two | Copy the input to a slot; reduce a share of all slots in place; copy out |
//!
//! Between two steps the hosts meet, so that each waits only for steps that have been added.

use super::meetings::Meetings;
use super::plan::Contribution;
use super::plan::{MOST_RANKS, share_of};
use super::planner::{Planner, WorkList};
use super::series::SharedSlots;
use super::{Shape, wait_for};
use crate::device::Error;
use crate::engine::layout::Side;
use crate::engine::reduce::{ReduceArgs, Reduction, Scan};
use crate::engine::steps::{Step, Work};
use crate::node::{self, Lease, SharedAddress};
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::{Kind, Outcome};
use crate::ordered::{self, Held, OrderedStream, Slot, data_of, flag_of};
use crate::{settings, stats};
use arrayvec::ArrayVec;
use std::ops::Range;

const LEAST_PIECE_BYTES: usize = 64 << 10;
/// One for each rank.
type Addresses = ArrayVec<usize, MOST_RANKS>;

struct Reducer<'a> {
    shape: &'a Shape,
    /// Without one it only takes the rounds of a list.
    reduction: Option<Reduction>,
    stream: &'a OrderedStream,
    is_captured: bool,
    /// Otherwise the application reads the result as soon as the host has seen the end.
    is_ordered: bool,
    own_slots: ArrayVec<Slot, 2>,
    /// The slots of all ranks, for even and for odd pieces.
    slots: [Addresses; 2],
    leases: ArrayVec<Lease, { 2 * MOST_RANKS }>,
    signal: u64,
    piece_count: usize,
    /// The batch of the latest step.
    batch: u64,
}

/// `None` on all ranks, with nothing written, if one has no stream or cannot map what it needs. Unless `is_ordered` it
/// ends only when the steps have.
pub async fn run(
    planner: &Planner<'_>,
    reduction: Option<Reduction>,
    stream: Option<&OrderedStream>,
    is_ordered: bool,
    held: impl Iterator<Item = Held>,
) -> Option<Outcome> {
    let Planner { shape, ranks, number, .. } = *planner;
    let (mut meetings, _expected) = (Meetings::new(ranks, 0..ranks.len(), shape.group.rank, number), ordered::expect());
    let contributions = || ranks.iter().map(|rank| rank.slot(number).contribution.get());
    // With slots no rank waits for its readers, which on a time-sliced GPU would cost a further turn.
    let takes_turns = contributions().all(|it| it.takes_turns != 0)
        && contributions().skip(1).any(|it| Some(it.gpu) == contributions().next().map(|first| first.gpu));
    let least_mapped =
        settings::REDUCE_SPLIT.bytes().max(if takes_turns { settings::SLICED_STAGE_BYTES.bytes() } else { 0 });
    // A block in place would overwrite what another rank has yet to read.
    let can_map = |it: Contribution| it.is_private == 0 && !(shape.call.kind.scatters() && it.is_in_place != 0);
    let mut maps_buffers = reduction.is_none() || (shape.bytes() >= least_mapped && contributions().all(can_map));
    let mut list = WorkList::default();
    let mut reducer = loop {
        let reducer = stream.and_then(|stream| Reducer::new(shape, reduction, stream, is_ordered, maps_buffers));
        reducer.iter().for_each(|reducer| ranks[shape.group.rank].slot(number).slots.set(reducer.share()));
        meetings.meet(reducer.is_some()).await?;
        let (mut reducer, all) = (reducer?, || ranks.iter().map(|rank| rank.slot(number).slots.get()));
        if all().any(|theirs| (theirs.is_captured != 0) != reducer.is_captured) {
            ordered::report(&Error::Busy);
            return Some(Err(MPI_ERR_OTHER));
        }
        let is_mapped = all().try_for_each(|theirs| reducer.add_rank(&theirs)).is_some()
            && !(maps_buffers && planner.plan.issues(shape.group.rank) && planner.list(reduction, &mut list).is_err());
        if meetings.meet(is_mapped).await.is_some() {
            break reducer;
        }
        // A buffer may be refused for a while, where a slot is not.
        reduction.filter(|_| std::mem::take(&mut maps_buffers))?;
    };
    if maps_buffers {
        reducer.take_rounds(&list, &mut meetings).await
    } else {
        reducer.reduce_in_pieces(&mut meetings).await
    }?;
    let (stream, batch) = (reducer.stream, reducer.batch);
    stream.hold(batch, reducer.is_captured, reducer.leases.drain(..).chain(list.leases).map(Held::Lease).chain(held));
    ordered::flush();
    if is_ordered {
        stats::ORDERED.add(1);
        return Some(Ok(()));
    }
    let completion = stream.completion(batch)?;
    Some(wait_for(|| stream.outcome(&completion)).await.then_some(()).ok_or(MPI_ERR_OTHER))
}

impl<'a> Reducer<'a> {
    fn new(
        shape: &'a Shape,
        reduction: Option<Reduction>,
        stream: &'a OrderedStream,
        is_ordered: bool,
        maps_buffers: bool,
    ) -> Option<Self> {
        let (is_captured, bytes) =
            (stream.is_capturing().ok()?, if maps_buffers { 0 } else { shape.count * reduction?.element().extent() });
        // Two long slots halve the turns on a shared GPU, and would find no room beside two of the next size.
        let bytes =
            if !is_ordered && stream.shares_gpu() && bytes > ordered::MIDDLE_BYTES { usize::MAX } else { bytes };
        let take = |bytes, least_bytes| stream.take_slot(bytes, least_bytes, shape.group.size, is_captured);
        let first = take(bytes, bytes.min(LEAST_PIECE_BYTES))?;
        let second = (first.capacity() < bytes).then(|| take(first.capacity(), first.capacity())).flatten();
        let (own_slots, (slots, leases, signal, batch)) =
            ([first].into_iter().chain(second).collect(), Default::default());
        Some(Reducer {
            shape,
            reduction,
            stream,
            is_captured,
            is_ordered,
            own_slots,
            slots,
            leases,
            signal,
            piece_count: shape.count,
            batch,
        })
    }

    fn share(&self) -> SharedSlots {
        let (slots, capacity) =
            ([0, self.own_slots.len() - 1].map(|index| self.own_slots[index].shared), self.own_slots[0].capacity());
        let signal = ordered::new_signals(MOST_RANKS + 2 * self.shape.bytes() / (LEAST_PIECE_BYTES / 2));
        SharedSlots { signal, capacity, is_captured: self.is_captured.into(), slots }
    }

    fn map(&mut self, shared: &SharedAddress, bytes: usize) -> Option<usize> {
        let engine = self.stream.engine()?;
        if shared.address == 0 || shared.owner == self.own_slots[0].shared.owner {
            return Some(shared.address);
        }
        if engine.alternates_with(shared.gpu) {
            self.stream.note_shared_gpu();
        }
        self.leases.push(node::map(engine, shared, bytes).filter(|lease| lease.suits_kernels)?);
        self.leases.last().map(|lease| lease.address)
    }

    /// The first rank's signals serve all.
    fn add_rank(&mut self, SharedSlots { signal, capacity, slots: [even, odd], .. }: &SharedSlots) -> Option<()> {
        self.signal = if self.slots[0].is_empty() { *signal } else { self.signal };
        self.piece_count = self.piece_count.min(capacity / self.extent());
        let first = self.map(even, data_of(*capacity))?;
        let second = if odd == even { first } else { self.map(odd, data_of(*capacity))? };
        self.slots.iter_mut().zip([first, second]).for_each(|(all, slot)| all.push(slot));
        Some(())
    }

    fn extent(&self) -> usize {
        self.reduction.map_or(1, |reduction| reduction.element().extent())
    }

    /// Adds a step that reduces `count` elements from the inputs to the outputs.
    fn reduce(
        &mut self,
        flags: &[usize],
        [awaited, signalled]: [u64; 2],
        scan: Scan,
        count: usize,
        operands: [Addresses; 2],
    ) {
        let [inputs, outputs] = operands;
        let args = self
            .reduction
            .filter(|_| count > 0 && !inputs.is_empty())
            .map(|reduction| ReduceArgs::new(reduction, scan, count, inputs, outputs));
        let publishes = !self.is_ordered || signalled != 0;
        let (mut batch, work) =
            (self.stream.batch(self.is_captured), args.as_ref().map_or(Work::Nothing, Work::Reduce));
        // SAFETY: the operands are buffers of the call, or slots, and their mappings are held.
        unsafe { batch.push(Step { flags, awaited: Some(awaited), work, publishes, signalled: Some(signalled) }) };
        self.batch = batch.number;
    }

    fn skip(&self, addresses: impl IntoIterator<Item = usize>, elements: usize) -> Addresses {
        addresses.into_iter().map(|at| if at == 0 { 0 } else { at + elements * self.extent() }).collect()
    }

    /// This rank's flag in every rank's slot.
    fn flags(&self, parity: usize) -> Addresses {
        self.slots[parity].iter().map(|slot| flag_of(*slot, self.shape.group.rank)).collect()
    }

    /// In each round a rank says that it is ready, works once all are, and says that it has.
    async fn take_rounds(&mut self, list: &WorkList, meetings: &mut Meetings<'_>) -> Option<()> {
        let (own_flags, flags) = (self.own_slots[0].flags(), self.flags(0));
        for (round, signal) in (0..list.rounds.max(1)).zip(self.signal..) {
            let signal_only = |flags, awaited, value| Step {
                flags,
                awaited,
                work: Work::Nothing,
                publishes: false,
                signalled: Some(value),
            };
            // SAFETY: the flags are in a slot.
            unsafe {
                self.stream.batch(self.is_captured).push(signal_only(&own_flags, (round > 0).then_some(0), signal))
            };
            meetings.meet(true).await?;
            let (mut batch, count) = (self.stream.batch(self.is_captured), list.of_round(round).count());
            // SAFETY: likewise, and the caller holds the list's mappings. The buffers are the application's.
            unsafe {
                for work in list.of_round(round) {
                    batch.push(Step {
                        flags: &flags,
                        awaited: Some(signal),
                        work,
                        publishes: true,
                        signalled: (count == 1).then_some(0),
                    });
                }
                if count > 1 {
                    batch.barrier();
                }
                if count != 1 {
                    batch.push(signal_only(&flags, Some(signal), 0));
                }
            }
            drop(batch);
            meetings.meet(true).await?;
        }
        let mut batch = self.stream.batch(self.is_captured);
        self.own_slots.drain(..).for_each(|slot| batch.await_readers(slot));
        self.batch = batch.number;
        Some(())
    }

    async fn reduce_in_pieces(&mut self, meetings: &mut Meetings<'_>) -> Option<()> {
        let (shape, element) = (self.shape, self.reduction?.element());
        let has_one_slot = self.slots[0].iter().zip(&self.slots[1]).any(|(even, odd)| even == odd);
        for (index, start) in (0..shape.count).step_by(self.piece_count.max(1)).enumerate() {
            let (piece, parity, signal) =
                (start..shape.count.min(start + self.piece_count), index % 2, self.signal + 2 * index as u64);
            let slot_count = self.own_slots.len();
            let (slot, bytes) = (&mut self.own_slots[parity % slot_count], element.span(piece.len()));
            let [to, from] = [data_of(slot.address()), shape.input?.address_of(start)].map(Side::contiguous);
            let mut batch = self.stream.batch(self.is_captured);
            if index > 0 {
                batch.barrier();
            }
            // SAFETY: the input is the application's until the stream has passed the call, and the slot holds a piece.
            unsafe { batch.fill(slot, Work::Copy { to, from, bytes }, signal) };
            drop(batch);
            stats::BOUNCED_BYTES.add(bytes);
            meetings.meet(true).await?;
            if shape.group.size > 2 && bytes >= settings::REDUCE_SPLIT.bytes() && !shape.call.kind.scatters() {
                self.reduce_in_slots(meetings, piece.clone(), parity, signal).await?;
            } else {
                self.reduce_from_slots(piece.clone(), parity, signal);
            }
            if has_one_slot || piece.end == shape.count {
                meetings.meet(true).await?;
            }
        }
        Some(())
    }

    fn reduce_from_slots(&mut self, piece: Range<usize>, parity: usize, signal: u64) {
        let (shape, rank) = (self.shape, self.shape.group.rank);
        let block = shape.output.map_or(0..0, |_| shape.block(rank));
        let (start, end) = (block.start.max(piece.start), block.end.min(piece.end));
        let ranks = match shape.call.kind {
            Kind::Scan => rank + 1,
            Kind::Exscan => rank,
            _ => shape.group.size,
        };
        let inputs = self.skip(self.slots[parity][..ranks].iter().map(|slot| data_of(*slot)), start - piece.start);
        let output = self.skip(shape.output.map(|output| output.address), start - block.start);
        self.reduce(&self.flags(parity), [signal, 0], Scan::None, end.saturating_sub(start), [inputs, output]);
    }

    async fn reduce_in_slots(
        &mut self,
        meetings: &mut Meetings<'_>,
        piece: Range<usize>,
        parity: usize,
        signal: u64,
    ) -> Option<()> {
        let (shape, rank) = (self.shape, self.shape.group.rank);
        let share = share_of(rank, shape.group.size, piece.len());
        let inputs = self.skip(self.slots[parity].iter().map(|slot| data_of(*slot)), share.start);
        let is_idle = |other| match shape.call.kind {
            Kind::Reduce => other != shape.call.root as usize,
            kind => kind == Kind::Exscan && other == 0,
        };
        let outputs = inputs.iter().enumerate().map(|(other, input)| if is_idle(other) { 0 } else { *input }).collect();
        self.reduce(&self.flags(parity), [signal, signal + 1], shape.scan(), share.len(), [inputs, outputs]);
        meetings.meet(true).await?;
        // A reduction of one input copies it, and leaves the padding alone.
        let slot = &self.own_slots[parity % self.own_slots.len()];
        let operands = [
            self.skip([data_of(slot.address())], 0),
            self.skip(shape.output.map(|output| output.address), piece.start),
        ];
        self.reduce(&slot.flags(), [signal + 1, 0], Scan::None, shape.output.map_or(0, |_| piece.len()), operands);
        Some(())
    }
}

impl Drop for Reducer<'_> {
    fn drop(&mut self) {
        self.own_slots.drain(..).for_each(|slot| self.stream.return_slot(slot, false));
    }
}
