//! Collectives across nodes, in which data crosses the network once for each node. They are messages of the PML, so any mix of
//! memory and any number of them at a time will do.
//!
//! Ranks with host buffers must know to join in, so all vote first. That is why short calls are staged instead. Scans and 16-bit
//! floats always are, since a node's partial result would be rounded twice.

mod reduce;

use super::messages::{Messages, RECEIVED, SENT};
use super::pairwise::Exchange;
use super::shape::Shape;
use crate::datatype::Elements;
use crate::ompi::coll::{Call, Group, Kind, Outcome};
use crate::settings;
use rustc_hash::FxHashMap;
use std::ffi::c_int;

pub use reduce::reduce;

/// Whether a call is worth the vote that this route needs. It is the same on all ranks.
///
/// # Safety
/// The call is valid, on that group.
#[inline]
pub unsafe fn serves(call: &Call, group: Group) -> bool {
    /// The blocks of an allgather are shorter, but each goes to every rank.
    const BLOCKS_PER_CALL: usize = 8;
    let is_long = |bytes: usize| bytes > 0 && bytes >= settings::REDUCE_BY_NODE.bytes();
    // SAFETY: the caller's promise.
    let shape = || unsafe { Shape::new(call, group) };
    let is_worth = || match call.kind {
        // A node's result would round a short float twice.
        Kind::Allreduce | Kind::Reduce | Kind::ReduceScatter | Kind::ReduceScatterBlock => {
            is_long(shape().bytes())
                && shape().reduction().is_some_and(|reduction| !reduction.element().is_short_float())
        }
        // SAFETY: likewise.
        kind => unsafe { call.shared_bytes(group) }
            .is_some_and(|bytes| is_long(if kind == Kind::Bcast { bytes } else { bytes * BLOCKS_PER_CALL })),
    };
    group.spans_nodes && !group.is_inter && !group.tolerates_faults && is_worth()
}

/// The ranks of a communicator, by node.
pub struct Nodes {
    members: Vec<Vec<c_int>>,
    /// For each rank, its node and its position there.
    places: Vec<(usize, usize)>,
}

impl Nodes {
    /// From a name for each rank's node. A wrong one costs only time.
    pub fn new(names: impl Iterator<Item = u64>) -> Nodes {
        let (mut numbers, mut nodes) = (FxHashMap::default(), Nodes { members: Vec::new(), places: Vec::new() });
        for (rank, name) in names.enumerate() {
            let node = *numbers.entry(name).or_insert(nodes.members.len());
            nodes.members.resize(numbers.len(), Vec::new());
            nodes.places.push((node, nodes.members[node].len()));
            nodes.members[node].push(rank as c_int);
        }
        nodes
    }

    /// The rank of a node that is in the same position there as this one is in its own.
    fn counterpart(&self, rank: usize, node: usize) -> c_int {
        self.members[node][self.places[rank].1 % self.members[node].len()]
    }

    /// The other ranks of its node.
    fn neighbours(&self, rank: usize) -> impl Iterator<Item = c_int> {
        self.members[self.places[rank].0].iter().copied().filter(move |other| *other as usize != rank)
    }

    pub async fn copy(&self, shape: &Shape, messages: &Messages, mut exchange: Exchange) -> Outcome {
        let own = shape.group.rank;
        let sent = messages.with_data(SENT).next().map_or(Elements::of_bytes(0, 0), |message| message.data);
        if shape.call.kind == Kind::Bcast {
            let data = messages.of(RECEIVED).first().map_or(sent, |message| message.data);
            return self.broadcast(own, shape.call.root as usize, data, exchange).await;
        }
        // Each block goes to its sender's counterparts, which pass it on.
        let (node, blocks) = (self.places[own].0, messages.of(RECEIVED));
        let relay_of = |sender: usize| (self.places[sender].0 != node).then(|| self.counterpart(sender, node));
        for (sender, block) in
            blocks.iter().enumerate().filter(|(it, _)| relay_of(*it).is_none_or(|relay| relay as usize == own))
        {
            exchange.receive(block.data, sender as c_int);
        }
        let far = (0..self.members.len()).filter(|other| *other != node).map(|other| self.counterpart(own, other));
        far.chain(self.members[node].iter().copied())
            .for_each(|rank| exchange.send(messages.of(SENT)[rank as usize].data, rank));
        let outcome = exchange.finish().await;
        for (block, relay) in blocks.iter().enumerate().filter_map(|(sender, block)| Some((block, relay_of(sender)?))) {
            match relay as usize == own {
                true => self.neighbours(own).for_each(|rank| exchange.send(block.data, rank)),
                false => exchange.receive(block.data, relay),
            }
        }
        exchange.finish().await.and(outcome)
    }

    /// Down a binomial tree of the root's counterparts, each of which serves its node.
    async fn broadcast(&self, own: usize, root: usize, data: Elements, mut exchange: Exchange) -> Outcome {
        let (count, first) = (self.members.len(), self.places[root].0);
        let (index, relay_at) = ((self.places[own].0 + count - first) % count, |index: usize| {
            self.counterpart(root, (first + index) % count)
        });
        let is_relay = relay_at(index) as usize == own;
        if own != root {
            exchange.receive(data, relay_at(if is_relay { index & (index - 1) } else { index }));
        }
        let outcome = exchange.finish().await;
        if is_relay {
            let children = (0..index.trailing_zeros().min(c_int::BITS))
                .rev()
                .map(|bit| index + (1 << bit))
                .filter(|child| *child < count);
            children.map(relay_at).chain(self.neighbours(own)).for_each(|rank| exchange.send(data, rank));
        }
        exchange.finish().await.and(outcome)
    }
}
