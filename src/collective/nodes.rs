//! The route across nodes. Each node reduces to its first rank, these leaders reduce among themselves, and each node
//! hands the result out. Every step is a collective on a communicator of ferry's own, and takes its own best route.

use super::scratch::Scratch;
use super::shape::Shape;
use crate::datatype::Elements;
use crate::ompi::coll::{Call, Group, IN_PLACE, Kind, Outcome, OwnCounts};
use crate::ompi::osc::{Comm, has_ended};
use crate::settings;
use std::ffi::c_int;
use std::ops::Range;

/// Whether a blocking reduction is worth the vote that this route needs. It is the same on all ranks.
#[inline]
pub fn serves(shape: &Shape) -> bool {
    let Group { spans_nodes, is_inter, tolerates_faults, .. } = shape.group;
    spans_nodes
        && shape.bytes() >= settings::REDUCE_BY_NODE.bytes()
        && (matches!(shape.call.kind, Kind::Allreduce | Kind::Reduce) || shape.call.kind.scatters())
        && !(is_inter || tolerates_faults)
        && shape.reduction().is_some_and(|reduction| !reduction.element().is_short_float())
}

pub struct Nodes {
    node: Comm,
    /// `None` on a rank that does not lead.
    leaders: Option<Comm>,
    /// The ranks of this node, and each rank's leader, as ranks of the whole.
    neighbours: Vec<c_int>,
    leader_of: Vec<c_int>,
}

impl Nodes {
    /// Collective. `None` if every rank has a node to itself.
    pub fn find(whole: Comm) -> Outcome<Option<Nodes>> {
        let node = whole.split_by_node()?;
        let mut nodes = Nodes { node, leaders: None, neighbours: Vec::new(), leader_of: Vec::new() };
        nodes.neighbours = node.gather_all(whole.rank())?;
        nodes.leader_of = whole.gather_all(nodes.neighbours[0])?;
        if nodes.leaders_before(whole.size()) == whole.size() {
            return Ok(None);
        }
        nodes.leaders = whole.subset(node.rank() == 0)?;
        Ok(Some(nodes))
    }

    fn leaders_before(&self, rank: usize) -> usize {
        (0..rank).filter(|rank| self.leader_of[*rank] as usize == *rank).count()
    }

    pub fn reduce(&self, shape: &Shape) -> Outcome {
        let (input, call) = (shape.input.expect("within one group every rank has an input"), shape.call);
        if let (Kind::Allreduce, Some(output)) = (call.kind, shape.output) {
            self.reduce_to_leaders(&call, input, output.address)?;
            // SAFETY: it is the caller's buffer.
            return unsafe { Call { kind: Kind::Bcast, comm: self.node.handle(), root: 0, ..call }.run() };
        }
        // A leader may have no output that is long enough, so the result passes through it in pieces.
        let piece_count = (settings::REDUCE_PIECE.bytes() / input.extent()).clamp(1, shape.count);
        let partial = self.leaders.map(|_| Scratch::beside(Elements { count: piece_count, ..input })).transpose()?;
        let partial = partial.as_ref().map_or(0, |scratch| scratch.address);
        (0..shape.count).step_by(piece_count).try_for_each(|start| {
            let piece = start..shape.count.min(start + piece_count);
            let input = Elements { address: input.address_of(start), count: piece.len(), ..input };
            self.reduce_to_leaders(&call, input, partial)?;
            self.hand_out(shape, &piece, partial)
        })
    }

    fn reduce_to_leaders(&self, call: &Call, input: Elements, result: usize) -> Outcome {
        let step = Call { kind: Kind::Reduce, count: input.count, receive: result, root: 0, ..*call };
        let send = if self.leaders.is_some() && input.address == result { IN_PLACE } else { input.address };
        // SAFETY: on a leader, `result` has room for the input's elements.
        unsafe { Call { comm: self.node.handle(), send, ..step }.run() }?;
        let Some(leaders) = self.leaders else { return Ok(()) };
        let mut step = Call { kind: Kind::Allreduce, comm: leaders.handle(), send: IN_PLACE, ..step };
        if call.kind == Kind::Reduce {
            let root = self.leaders_before(self.leader_of[call.root as usize] as usize) as c_int;
            let send = if root == leaders.rank() { IN_PLACE } else { result };
            step = Call { kind: Kind::Reduce, root, send, ..step };
        }
        // SAFETY: as above.
        unsafe { step.run() }
    }

    /// In place this overwrites only elements that have been reduced.
    fn hand_out(&self, shape: &Shape, piece: &Range<usize>, partial: usize) -> Outcome {
        let share_of = |rank: usize| {
            let is_idle = shape.call.kind == Kind::Reduce && rank != shape.call.root as usize;
            let block = if is_idle { 0..0 } else { shape.block(rank) };
            block.start.clamp(piece.start, piece.end)..block.end.clamp(piece.start, piece.end)
        };
        let shares = || self.neighbours.iter().map(|rank| share_of(*rank as usize));
        let counts: OwnCounts = shares().map(|share| share.len()).collect();
        let places: OwnCounts = shares().map(|share| share.start - piece.start).collect();
        let (own, block) = (share_of(shape.group.rank), shape.block(shape.group.rank));
        let call = Call {
            send: partial,
            send_counts: counts.lend(),
            send_places: places.lend(),
            send_type: shape.call.datatype,
            receive: shape.output.map_or(0, |output| output.address_of(own.start.saturating_sub(block.start))),
            count: own.len(),
            datatype: shape.call.datatype,
            ..Call::on_bytes(Kind::Scatterv, self.node.handle(), 0, 0, 0)
        };
        // SAFETY: each share lies within both the piece and its rank's block.
        unsafe { call.run() }
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        // Open MPI frees what is left at its end by itself, in an order of its own.
        for comm in self.leaders.into_iter().chain([self.node]).filter(|_| !has_ended()) {
            // SAFETY: both are this value's own. Nothing is left to do about a failure.
            let _ = unsafe { comm.free() };
        }
    }
}
