//! The planner: turns a plan into one issuer's list of copies and reductions, on addresses of its own GPU.

mod copies;
mod reductions;

pub use reductions::partials_bytes;

use super::plan::{Contribution, Plan};
use super::series::Control;
use super::shape::Shape;
use crate::device::{Error, Result};
use crate::engine::Engine;
use crate::engine::layout::Side;
use crate::engine::reduce::{ReduceArgs, Reduction};
use crate::engine::steps::Work;
use crate::node::{self, Lease, SharedAddress};
use crate::stats;

struct Copy {
    to: Side,
    from: Side,
    bytes: usize,
}

/// Each item has its round. A round starts when all issuers have ended the one before.
#[derive(Default)]
pub struct WorkList {
    copies: Vec<(usize, Copy)>,
    /// Those of one round run in their order.
    reductions: Vec<(usize, ReduceArgs)>,
    /// The same for all issuers.
    pub rounds: usize,
    pub leases: Vec<Lease>,
}

impl WorkList {
    pub fn of_round(&self, round: usize) -> impl Iterator<Item = Work<'_>> {
        let copies = self.copies.iter().filter(move |(own, _)| *own == round);
        let reductions = self.reductions.iter().filter(move |(own, _)| *own == round);
        copies
            .map(|&(_, Copy { to, from, bytes })| Work::Copy { to, from, bytes })
            .chain(reductions.map(|(_, args)| Work::Reduce(args)))
    }

    /// It keeps its memory.
    pub fn clear(&mut self) {
        self.copies.clear();
        self.reductions.clear();
        self.leases.clear();
        self.rounds = 0;
    }
}

/// All ranks have posted for the number, and stay until the issuer has reported.
pub struct Planner<'a> {
    pub engine: &'static Engine,
    pub shape: &'a Shape,
    pub plan: &'a Plan,
    pub ranks: &'a [Control],
    pub number: u64,
    /// The step kernel will take the list.
    pub is_for_steps: bool,
}

fn unmappable() -> Error {
    Error::Unavailable("a rank's buffer cannot be mapped".into())
}

fn is_own(shared: &SharedAddress) -> bool {
    node::joined().is_some_and(|own| own.key() == shared.owner)
}

impl Planner<'_> {
    /// Without a reduction it copies. It touches no data.
    pub fn list(&self, reduction: Option<Reduction>, list: &mut WorkList) -> Result<()> {
        stats::PLANS.add(1);
        list.clear();
        list.rounds = 1;
        match reduction {
            Some(reduction) => reductions::list(self, reduction, list),
            None => copies::list(self, list),
        }
    }

    fn contribution(&self, rank: usize) -> Contribution {
        self.ranks[rank].slot(self.number).contribution.get()
    }

    fn operand(&self, rank: usize, index: usize) -> SharedAddress {
        self.ranks[rank].slot(self.number).operands[index].get()
    }

    fn serves(&self, rank: usize) -> bool {
        self.plan.serves(self.shape.group.rank, rank)
    }

    fn map(&self, shared: &SharedAddress, bytes: usize, list: &mut WorkList) -> Result<usize> {
        // An own buffer is on this GPU, or the rank would not have posted.
        if shared.address == 0 || is_own(shared) {
            return Ok(shared.address);
        }
        let lease = node::map(self.engine, shared, bytes).filter(|lease| lease.suits_kernels).ok_or_else(unmappable)?;
        let address = lease.address;
        list.leases.push(lease);
        Ok(address)
    }
}
