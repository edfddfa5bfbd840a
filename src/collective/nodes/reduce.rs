//! A reduction across nodes, piece by piece. Each of a node's first ranks is a carrier: it reduces a share of the node's inputs
//! on its GPU, to pinned memory, reduces that with its counterparts over the network, and hands the result out.

use super::Nodes;
use crate::collective::pairwise::Exchange;
use crate::collective::plan::{SHARE_GRAIN, overlap, share_of};
use crate::collective::scratch::Scratch;
use crate::collective::{Shape, report_failure, wait_for};
use crate::datatype::Elements;
use crate::engine::Engine;
use crate::engine::reduce::{MOST_OPERANDS, ReduceArgs, Scan};
use crate::engine::{Completion, DeviceAddress, Kernel, StreamKind};
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::{Call, Form, Kind, Outcome, Stock, checked};
use crate::{node, settings};
use futures_lite::future::zip;
use std::ffi::c_int;
use std::ops::Range;

/// Longer shares leave the network idle while the first is copied.
const MOST_SHARE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
struct Reduction<'a> {
    nodes: &'a Nodes,
    shape: &'a Shape,
    stock: &'a Stock,
    input: Elements,
    carriers: usize,
    /// The elements that a carrier takes of a piece.
    share_count: usize,
}

/// A carrier's memory for one piece.
struct Room {
    /// For the shares of the node's other ranks.
    others: Scratch,
    /// On the host: the result so far, and what is added to it.
    total: Scratch,
    operand: Scratch,
}

/// # Safety
/// The shape's call is valid, and no other under way has the tag or the next.
pub async unsafe fn reduce(nodes: &Nodes, shape: &Shape, stock: &Stock, tag: c_int) -> Outcome {
    let (input, sizes) =
        (shape.input.expect("within one group every rank has an input"), || nodes.members.iter().map(Vec::len));
    let share_count = (MOST_SHARE_BYTES.min(settings::REDUCE_PIECE.bytes() / sizes().max().unwrap_or(1))
        / input.extent())
    .next_multiple_of(SHARE_GRAIN)
    .max(SHARE_GRAIN);
    let reduction = Reduction { nodes, shape, stock, input, carriers: sizes().min().unwrap_or(1), share_count };
    // Two pieces are under way, so that one is copied while the other crosses. But a block in place would overwrite an input
    // that the other has yet to read.
    if shape.call.kind.scatters() && shape.output.is_some_and(|output| output.address == input.address) {
        return reduction.take_pieces(0, 1, tag).await;
    }
    let (even, odd) = zip(reduction.take_pieces(0, 2, tag), reduction.take_pieces(1, 2, tag)).await;
    even.and(odd)
}

async fn ended(completion: Completion) -> Outcome {
    node::flush();
    wait_for(|| completion.outcome()).await.then_some(()).ok_or(MPI_ERR_OTHER)
}

/// A copy to or from the host. With pinned memory other pieces go on meanwhile.
async fn copy(to: Elements, from: Elements, stream: StreamKind, on_host: &Scratch) -> Outcome {
    let engine = if stream == StreamKind::Upload { to.engine() } else { from.engine() };
    let queue = |engine: &'static Engine| {
        // SAFETY: the promise to `reduce`, and this waits for the end.
        engine
            .submit(stream, |stream| unsafe {
                engine.runtime.copy_async(to.address, from.address, from.bytes(), stream)
            })
            .ok()
    };
    match engine.filter(|_| from.is_contiguous() && on_host.for_kernels().is_some()).and_then(queue) {
        Some(completion) => ended(completion).await,
        // SAFETY: likewise.
        None => unsafe { to.copy_from(&from) }.map_err(report_failure),
    }
}

impl Reduction<'_> {
    /// Some of the elements at an address.
    fn at(&self, address: usize, range: Range<usize>) -> Elements {
        Elements {
            address: Elements { address, ..self.input }.address_of(range.start),
            count: range.len(),
            ..self.input
        }
    }

    fn neighbours(&self) -> impl Iterator<Item = c_int> {
        self.nodes.neighbours(self.shape.group.rank)
    }

    /// A failure does not end it, since the other ranks wait for each message.
    async fn take_pieces(self, first: usize, stride: usize, tag: c_int) -> Outcome {
        let (Shape { count, group, call, .. }, piece_count) = (*self.shape, self.share_count * self.carriers);
        let (node, position) = self.nodes.places[group.rank];
        let share = self.at(0, 0..self.share_count.min(count));
        let on_host = || Scratch::pinned(share, self.input.engine());
        let others =
            || Scratch::beside(Elements { count: share.count * self.neighbours().count().max(1), ..self.input });
        let is_carrier = position < self.carriers && first * piece_count < count;
        let room = is_carrier
            .then(|| Outcome::Ok(Room { others: others()?, total: on_host()?, operand: on_host()? }))
            .transpose()?;
        let mut outcome = Ok(());
        for (index, start) in (0..count).step_by(piece_count).enumerate().skip(first).step_by(stride) {
            // SAFETY: the promise to `reduce`, and each message has finished before the room goes.
            let mut exchange = unsafe { Exchange::new(call.comm, tag + index as c_int % 2) };
            let share_at = |position| {
                let share = share_of(position, self.carriers, piece_count.min(count - start));
                start + share.start..start + share.end
            };
            let carriers = || {
                self.nodes.members[node].iter().take(self.carriers).enumerate().filter(|(other, _)| *other != position)
            };
            let shares = || carriers().map(|(other, rank)| (*rank, share_at(other)));
            shares().for_each(|(carrier, share)| exchange.send(self.at(self.input.address, share), carrier));
            let own = room.as_ref().map(|room| (room, share_at(position))).filter(|(_, share)| !share.is_empty());
            if let Some((room, share)) = &own {
                outcome = self.reduce_node(room, share, &mut exchange).await.and(outcome);
                outcome = self.reduce_across(room, share.len(), &mut exchange).await.and(outcome);
            }
            outcome = exchange.finish().await.and(outcome);
            shares().for_each(|(carrier, share)| exchange.receive(self.output_of(&share), carrier));
            if let Some((room, share)) = &own {
                outcome = self.hand_out(room, share, &mut exchange).await.and(outcome);
            }
            outcome = exchange.finish().await.and(outcome);
        }
        outcome
    }

    /// The part of a share that a rank gets.
    fn wanted(&self, rank: usize, share: &Range<usize>) -> Range<usize> {
        let is_idle = self.shape.call.kind == Kind::Reduce && rank != self.shape.call.root as usize;
        overlap(share, &if is_idle { 0..0 } else { self.shape.block(rank) })
    }

    fn output_of(&self, share: &Range<usize>) -> Elements {
        let (rank, address) = (self.shape.group.rank, self.shape.output.map_or(0, |output| output.address));
        let wanted = self.wanted(rank, share);
        let start = wanted.start.saturating_sub(self.shape.block(rank).start);
        self.at(address, start..start + wanted.len())
    }

    fn combine(&self, operand: Elements, total: Elements) -> Outcome {
        let call = Call {
            kind: Kind::ReduceLocal,
            send: operand.address,
            receive: total.address,
            count: total.count,
            ..self.shape.call
        };
        // SAFETY: both are in the room, on the host.
        checked(unsafe { self.stock.call(&call, Form::Blocking) })
    }

    async fn reduce_node(&self, room: &Room, share: &Range<usize>, exchange: &mut Exchange) -> Outcome {
        let count = share.len();
        let others = || {
            (0..self.neighbours().count()).map(|index| self.at(room.others.address, index * count..(index + 1) * count))
        };
        others().zip(self.neighbours()).for_each(|(place, rank)| exchange.receive(place, rank));
        exchange.finish().await?;
        let own = self.at(self.input.address, share.clone());
        if let Some(completion) = self.launch(|| [own].into_iter().chain(others()), &room.total) {
            return ended(completion).await;
        }
        let [total, operand] = [&room.total, &room.operand].map(|it| self.at(it.address, 0..count));
        copy(total, own, StreamKind::Download, &room.total).await?;
        for other in others() {
            copy(operand, other, StreamKind::Download, &room.operand)
                .await
                .and_then(|()| self.combine(operand, total))?;
        }
        Ok(())
    }

    /// `None` unless there are several inputs, and a kernel can reach them and the total.
    fn launch<Inputs: Iterator<Item = Elements>>(
        &self,
        inputs: impl Fn() -> Inputs,
        total: &Scratch,
    ) -> Option<Completion> {
        let (reduction, engine, count) = (self.shape.reduction()?, self.input.engine()?, inputs().next()?.count);
        let is_reachable = |input: Elements| {
            DeviceAddress::locate(input.address)
                .and_then(Result::ok)
                .is_some_and(|at| at.engine == engine && at.suits_kernels(reduction.element().span(count)))
        };
        ((2..=MOST_OPERANDS).contains(&inputs().count())
            && inputs().all(is_reachable)
            && engine.kernel(Kernel::Reduce).is_ok())
        .then_some(())?;
        let args =
            ReduceArgs::new(reduction, Scan::None, count, inputs().map(|input| input.address), [total.for_kernels()?]);
        // SAFETY: all have been checked, and the caller waits for the end.
        unsafe { engine.queue_reduce(StreamKind::Main, &args, true) }.ok()
    }

    /// Recursive halving and doubling, which computes each element once. Nodes beyond a power of two go through an earlier one.
    async fn reduce_across(&self, room: &Room, count: usize, exchange: &mut Exchange) -> Outcome {
        let (rank, nodes) = (self.shape.group.rank, self.nodes.members.len());
        let (node, levels, mut outcome) = (self.nodes.places[rank].0, nodes.ilog2(), Ok(()));
        let mut swap = async |node: usize, sent: Range<usize>, received: Range<usize>, is_operand: bool| {
            let (peer, total) = (self.nodes.counterpart(rank, node), self.at(room.total.address, received.clone()));
            let place = if is_operand { self.at(room.operand.address, received) } else { total };
            exchange.receive(place, peer);
            exchange.send(self.at(room.total.address, sent), peer);
            outcome = exchange
                .finish()
                .await
                .and_then(|()| if is_operand { self.combine(place, total) } else { Ok(()) })
                .and(outcome);
        };
        let kept_after = |node: usize, level: u32| {
            (0..level).fold(0..count, |kept, bit| {
                let middle = kept.start.midpoint(kept.end);
                if node >> bit & 1 == 0 { kept.start..middle } else { middle..kept.end }
            })
        };
        let spare = node ^ 1 << levels;
        if spare < node {
            swap(spare, 0..count, 0..0, false).await;
            swap(spare, 0..0, 0..count, false).await;
            return outcome;
        }
        if spare < nodes {
            swap(spare, 0..0, 0..count, true).await;
        }
        for (level, other) in (0..levels).map(|level| (level + 1, node ^ 1 << level)) {
            swap(other, kept_after(other, level), kept_after(node, level), true).await;
        }
        for (level, other) in (0..levels).rev().map(|level| (level + 1, node ^ 1 << level)) {
            swap(other, kept_after(node, level), kept_after(other, level), false).await;
        }
        if spare < nodes {
            swap(spare, 0..count, 0..0, false).await;
        }
        outcome
    }

    async fn hand_out(&self, room: &Room, share: &Range<usize>, exchange: &mut Exchange) -> Outcome {
        let total_for = |rank| {
            Some(self.wanted(rank, share))
                .filter(|it| !it.is_empty())
                .map_or(0..0, |it| it.start - share.start..it.end - share.start)
        };
        let (output, own) = (self.output_of(share), self.at(room.total.address, total_for(self.shape.group.rank)));
        let outcome = copy(output, own, StreamKind::Upload, &room.total).await;
        for rank in self.neighbours() {
            // From the own output it goes from device to device.
            let is_for_all = self.shape.call.kind == Kind::Allreduce;
            exchange
                .send(if is_for_all { output } else { self.at(room.total.address, total_for(rank as usize)) }, rank);
        }
        outcome
    }
}
