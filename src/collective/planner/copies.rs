//! The copies of a collective that only moves data: one for each message, unless it is relayed.

use super::{Copy, Planner, WorkList, unmappable};
use crate::collective::messages::{RECEIVED, SENT};
use crate::collective::plan::{MOST_RANKS, Method, Ranks, overlap, share_of};
use crate::collective::table::{PeerTable, Row};
use crate::device::{Error, Result};
use crate::engine::Kernel;
use crate::engine::layout::Side;
use crate::node;
use crate::ompi::coll::Kind;
use arrayvec::ArrayVec;
use std::cell::OnceCell;
use std::ops::Range;

struct Copies<'a> {
    planner: &'a Planner<'a>,
    tables: ArrayVec<OnceCell<Option<PeerTable>>, MOST_RANKS>,
}

/// A rank, and one of its messages.
type End<'a> = (usize, &'a Row);

pub(super) fn list(planner: &Planner, list: &mut WorkList) -> Result<()> {
    let copies = Copies { planner, tables: planner.ranks.iter().map(|_| OnceCell::new()).collect() };
    match (planner.plan.method, planner.shape.call.kind) {
        (Method::Relayed, Kind::Bcast) => copies.relay_broadcast(list),
        (Method::Relayed, _) => copies.relay_blocks(list),
        _ => copies.match_messages(list),
    }
}

fn mismatch() -> Error {
    Error::Unavailable("the ranks' arguments do not match".into())
}

impl Copies<'_> {
    fn rows(&self, rank: usize, side: usize) -> Result<&[Row]> {
        let open = || PeerTable::open(self.planner.contribution(rank).table);
        Ok(self.tables.get(rank).and_then(|table| table.get_or_init(open).as_ref()).ok_or_else(unmappable)?.of(side))
    }

    /// A rank's message for a peer, where it has either one, or one for each rank.
    fn end(&self, rank: usize, side: usize, peer: usize) -> Result<End<'_>> {
        let rows = self.rows(rank, side)?;
        Ok((rank, rows.get(if rows.len() == 1 { 0 } else { peer }).ok_or_else(mismatch)?))
    }

    fn is_own_copy(&self, receiver: usize, sender: usize) -> bool {
        self.planner.serves(if self.planner.plan.pushes { sender } else { receiver })
    }

    /// Copies the part of a message that lies in `range`.
    fn add(&self, round: usize, to: End, from: End, range: Range<usize>, list: &mut WorkList) -> Result<()> {
        if !self.is_own_copy(to.0, from.0) {
            return Ok(());
        }
        let [target, source] = [to, from].map(|(_, row)| row.message.get());
        // The stock module has the error for that.
        (source.bytes <= target.bytes).then_some(()).ok_or_else(mismatch)?;
        let range = overlap(&range, &(0..source.bytes));
        let mut map = |row: &Row, address: node::SharedAddress| {
            if address.span_bytes == 0 {
                return self.planner.map(&address, range.end, list).map(Side::contiguous);
            }
            self.planner.engine.kernel(Kernel::Pack)?;
            let (side, leases) =
                node::map_side(self.planner.engine, &address, || row.layout.get(), range.end).ok_or_else(unmappable)?;
            list.leases.extend(leases.into_iter().flatten());
            Ok(side)
        };
        if !range.is_empty() {
            let (to, from) =
                (map(to.1, target.address)?.skip(range.start), map(from.1, source.address)?.skip(range.start));
            list.copies.push((round, Copy { to, from, bytes: range.len() }));
        }
        Ok(())
    }

    fn match_messages(&self, list: &mut WorkList) -> Result<()> {
        let Planner { shape, plan, .. } = self.planner;
        for receiver in (0..shape.group.size).filter(|rank| plan.pushes || self.planner.serves(*rank)) {
            let rows = self.rows(receiver, RECEIVED)?;
            // Each receiver starts with another sender, which spreads the load over the links.
            for index in (0..rows.len()).map(|step| (receiver + step) % rows.len()) {
                let key_of = |row: &Row| {
                    let message = row.message.get();
                    (message.peer as usize, message.direction)
                };
                let (sender, direction) =
                    Some(key_of(&rows[index])).filter(|(peer, _)| *peer < shape.group.size).ok_or_else(mismatch)?;
                if !self.is_own_copy(receiver, sender) || (sender == receiver && rows[index].message.get().bytes == 0) {
                    continue;
                }
                let from = if shape.call.kind.is_among_neighbors() {
                    // Several messages between two neighbours match in their order.
                    let earlier = rows[..index].iter().filter(|row| key_of(row) == (sender, direction)).count();
                    let mut sent = self.rows(sender, SENT)?.iter().filter(|row| key_of(row) == (receiver, direction));
                    (sender, sent.nth(earlier).ok_or_else(mismatch)?)
                } else {
                    self.end(sender, SENT, receiver)?
                };
                self.add(0, (receiver, &rows[index]), from, 0..usize::MAX, list)?;
            }
        }
        Ok(())
    }

    /// A block enters another branch once, at the rank in the sender's position there, which passes it on.
    fn relay_blocks(&self, list: &mut WorkList) -> Result<()> {
        let Planner { shape, plan, .. } = self.planner;
        list.rounds = 2;
        for sender in 0..shape.group.size {
            let near = plan.branch_of(sender);
            let position = near.iter().take_while(|rank| **rank < sender).count();
            let far = plan.branches_beside(sender).map(|branch| (Some(branch[position % branch.len()]), branch));
            for (relay, branch) in [(None, near)].into_iter().chain(far) {
                for receiver in branch {
                    let (round, from) = match relay.filter(|relay| *relay != receiver) {
                        Some(relay) => (1, self.end(relay, RECEIVED, sender)?),
                        None => (0, self.end(sender, SENT, receiver)?),
                    };
                    self.add(round, self.end(receiver, RECEIVED, sender)?, from, 0..usize::MAX, list)?;
                }
            }
        }
        Ok(())
    }

    /// The data passes from the root through one branch after another. The ranks of each fetch a share from those before
    /// them, and then gather the others' shares.
    fn relay_broadcast(&self, list: &mut WorkList) -> Result<()> {
        let (plan, root) = (self.planner.plan, self.planner.shape.call.root as usize);
        let end = |rank: usize| {
            if rank == root { self.end(root, SENT, usize::from(root == 0)) } else { self.end(rank, RECEIVED, root) }
        };
        let (bytes, mut holders) = (self.planner.contribution(root).bytes, Ranks::from_iter([root]));
        let shares = |ranks: &Ranks| {
            let count = ranks.len();
            ranks.clone().into_iter().enumerate().map(move |(index, rank)| (rank, share_of(index, count, bytes)))
        };
        let near = plan.branch_of(root).into_iter().filter(|rank| *rank != root).collect();
        for (round, branch) in [near].into_iter().chain(plan.branches_beside(root)).enumerate() {
            for (rank, share) in shares(&branch) {
                shares(&holders).try_for_each(|(holder, held)| {
                    self.add(round, end(rank)?, end(holder)?, overlap(&share, &held), list)
                })?;
                let mut mates = shares(&branch).filter(|(mate, _)| *mate != rank);
                mates.try_for_each(|(mate, held)| self.add(round + 1, end(rank)?, end(mate)?, held, list))?;
            }
            (holders, list.rounds) = (branch, round + 2);
        }
        Ok(())
    }
}
