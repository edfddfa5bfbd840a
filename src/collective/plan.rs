//! Who issues which part of a direct collective. Every rank works out the same plan from the same contributions.
//!
//! | Where | Plan |
//! |---|---|
//! | Ranks share a GPU | The one that used it last issues for all, so a time-sliced GPU never switches. Under MPS each issues its own copies |
//! | A short reduction | Each GPU reduces all inputs for its own ranks. In place, one GPU does it for all |
//! | A long one | Each GPU reduces a share for all ranks. The root of a Reduce takes none |
//! | A long broadcast | The other GPUs each fetch a share, and then gather the rest from each other |
//! | Copies to or from several GPUs | They share the copy kernel's blocks, and so run side by side |
//! | PCIe | Senders push, since reads are slow |
//! | PCIe switches or sockets with several GPUs each | A long broadcast, allgather or reduction crosses between them once, and is relayed within each |
//!
//! On the emulator's eight devices the busiest link carries at most 1.25× the least possible, on a switch, a mesh and a tree of two PCIe switches.
//! The exceptions are on the tree: 1.43× for Reduce, and 2.3× for a scan, which is held to the least of an allreduce.

use super::table::SharedTable;
use crate::device::links::{Link, Links};
use crate::engine::SharedCompletion;
use crate::engine::reduce::MOST_OPERANDS;
use crate::node::SharedAddress;
use crate::ompi::coll::Kind;
use arrayvec::ArrayVec;
use bytemuck::{Pod, Zeroable};
use std::cmp::Reverse;
use std::ops::Range;

pub const MOST_RANKS: usize = MOST_OPERANDS;
/// Shares start at a multiple of this many elements, which keeps them as aligned as the buffers.
pub const SHARE_GRAIN: usize = 256;
/// The most launches that bring a block of a scattered reduction straight to the front of its own input.
const MOST_STEPS: usize = 16;

pub type Ranks = ArrayVec<usize, MOST_RANKS>;

/// What a rank brings. A flag is true unless it is zero.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Contribution {
    /// As `Shape::bytes` for a reduction, or else those of the rank's longest message.
    pub bytes: usize,
    pub gpu: u64,
    pub takes_turns: u8,
    /// The rank shares no buffers, and proposes the route by alltoall instead.
    pub is_by_alltoall: u8,
    /// The rank has not looked at its default stream yet.
    pub follows_later: u8,
    /// The rank has a stream for it.
    pub is_ordered: u8,
    /// Only its own GPU can reach one of its buffers.
    pub is_private: u8,
    pub is_in_place: u8,
    /// Whether it has data to send, and to receive.
    pub has_data: [u8; 2],
    /// Unknown unless the collective is long.
    pub links: Links,
    /// Work on the rank's default stream, which must end before the buffers are used.
    pub after: SharedCompletion,
    pub table: SharedTable,
    /// Its operands include room for partial results.
    pub has_partials: u64,
}

/// Of a reduction: the input, the output, and room for the partial results of other branches. One that a rank does not have
/// has the address zero. Only issuers read them, so they are kept out of the contribution, which every rank copies.
pub type Operands = [SharedAddress; 3];

/// What the plan needs of a contribution.
#[derive(Clone, Copy, Debug, Default)]
pub struct Member {
    gpu: u64,
    used_at: u64,
    links: Links,
    takes_turns: bool,
    is_ordered: bool,
    is_in_place: bool,
    has_partials: bool,
    has_data: [bool; 2],
}

impl Member {
    pub fn new(contribution: &Contribution, used_at: u64) -> Member {
        let Contribution { gpu, links, takes_turns, is_ordered, is_in_place, has_data, has_partials, .. } =
            *contribution;
        let [takes_turns, is_ordered, is_in_place] = [takes_turns, is_ordered, is_in_place].map(|flag| flag != 0);
        Member {
            gpu,
            used_at,
            links,
            takes_turns,
            is_ordered,
            is_in_place,
            has_partials: has_partials != 0,
            has_data: has_data.map(|flag| flag != 0),
        }
    }
}

/// The elements that the one with `index` among so many `sharers` reduces.
pub fn share_of(index: usize, sharers: usize, count: usize) -> Range<usize> {
    let length = count.div_ceil(sharers).next_multiple_of(SHARE_GRAIN);
    (index * length).min(count)..((index + 1) * length).min(count)
}

pub fn overlap(one: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    let start = one.start.max(other.start);
    start..one.end.min(other.end).max(start)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    /// One issuer makes the whole of an output, or of a message.
    Whole,
    /// Each issuer reduces a share of the elements for all ranks.
    Shared,
    /// In rounds, between which ranks pass on what they have got, so that no link carries the same data twice.
    Relayed,
}

#[derive(Clone, PartialEq)]
pub struct Plan {
    kind: Kind,
    pub method: Method,
    /// A copy is issued for its sender, since reads over these links are slow.
    pub pushes: bool,
    pub spans_gpus: bool,
    /// For each rank, the rank that issues in its place.
    servers: ArrayVec<u8, MOST_RANKS>,
    /// For each rank, the first rank of its branch: the GPUs that reach the others through one link.
    branches: ArrayVec<u8, MOST_RANKS>,
    /// Sets of ranks.
    issuers: u64,
    in_place: u64,
}

/// By the lowest bridges under which no GPU is alone.
fn branches_of(members: &[Member]) -> Option<ArrayVec<u8, MOST_RANKS>> {
    (0..2).find_map(|level| {
        let mates = |rank: usize| {
            (0..members.len()).filter(move |it| members[*it].links.bridges[level] == members[rank].links.bridges[level])
        };
        let divides = (0..members.len()).all(|rank| (2..members.len()).contains(&mates(rank).count()));
        divides.then(|| (0..members.len()).flat_map(|rank| mates(rank).next()).map(|first| first as u8).collect())
    })
}

impl Plan {
    /// One rank issues for all that share a GPU: the last to have used it, which is then the last again. Where processes run
    /// side by side, each is faster to make its own copies. A short reduction in place is not worth the
    /// meeting that several issuers need, and goes to the root's GPU.
    pub fn new(kind: Kind, root: usize, is_long: bool, members: &[Member]) -> Plan {
        let (ranks, spans_gpus) = (0..members.len(), members.iter().any(|member| member.gpu != members[0].gpu));
        let set_of = |holds: &dyn Fn(usize) -> bool| {
            ranks.clone().filter(|rank| holds(*rank)).fold(0, |set, rank| set | 1 << rank)
        };
        let neighbours = |rank: usize| ranks.clone().filter(move |other| members[*other].gpu == members[rank].gpu);
        let lead_of =
            |rank: usize| neighbours(rank).max_by_key(|it| (members[*it].used_at, Reverse(*it))).unwrap_or(rank);
        let in_place: u64 = set_of(&|rank| members[rank].is_in_place);

        let server_of = |rank: usize| match members[rank] {
            Member { is_ordered: true, .. } => rank,
            Member { takes_turns: false, .. } if !kind.reduces() => rank,
            _ if kind.reduces() && !is_long && in_place != 0 => lead_of(root),
            _ => lead_of(rank),
        };
        let servers: ArrayVec<u8, _> = ranks.clone().map(|rank| server_of(rank) as u8).collect();
        let is_pcie = spans_gpus && members.iter().all(|member| member.links.kind() == Link::Pcie);
        let may_relay =
            is_long && spans_gpus && members.len() > 2 && ranks.clone().all(|rank| neighbours(rank).count() == 1);
        let branches = (may_relay && is_pcie).then(|| branches_of(members)).flatten();
        let method = match kind {
            Kind::Bcast if may_relay => Method::Relayed,
            Kind::Allgather | Kind::Allgatherv if branches.is_some() => Method::Relayed,
            _ if branches.is_some() && members.iter().all(|member| member.has_partials) => Method::Relayed,
            _ if is_long && kind.reduces() && !kind.scatters() => Method::Shared,
            _ => Method::Whole,
        };
        let pushes = is_pcie && !kind.reduces();
        let has_work = |rank: &usize| method != Method::Whole || members[*rank].has_data[usize::from(!pushes)];
        let mut issuers = ranks.clone().filter(has_work).fold(0_u64, |set, rank| set | 1 << servers[rank]);
        if kind == Kind::Reduce && method == Method::Shared && spans_gpus && issuers.count_ones() > 2 {
            // All results come through the root's link, which should carry no inputs besides.
            issuers &= !(1 << servers[root]);
        }
        let branches = branches.unwrap_or_else(|| ranks.map(|_| 0).collect());
        Plan { kind, method, pushes, spans_gpus, servers, branches, issuers, in_place }
    }

    pub fn issues(&self, rank: usize) -> bool {
        self.issuers >> rank & 1 == 1
    }

    pub fn has_one_issuer(&self) -> bool {
        self.issuers.is_power_of_two()
    }

    pub fn issuers(&self) -> impl Iterator<Item = usize> {
        (0..self.servers.len()).filter(|rank| self.issues(*rank))
    }

    pub fn serves(&self, issuer: usize, rank: usize) -> bool {
        usize::from(self.servers[rank]) == issuer
    }

    /// The ranks in the same branch as this one.
    pub fn branch_of(&self, rank: usize) -> Ranks {
        (0..self.branches.len()).filter(|other| self.branches[*other] == self.branches[rank]).collect()
    }

    /// All branches but that of a rank.
    pub fn branches_beside(&self, rank: usize) -> impl Iterator<Item = Ranks> {
        let is_first = move |first: &usize| {
            usize::from(self.branches[*first]) == *first && self.branches[*first] != self.branches[rank]
        };
        (0..self.branches.len()).filter(is_first).map(|first| self.branch_of(first))
    }

    /// The elements that an issuer reduces.
    pub fn share(&self, issuer: usize, count: usize) -> Range<usize> {
        match self.method {
            Method::Whole => 0..count,
            _ => share_of(
                self.issuers().take_while(|rank| *rank < issuer).count(),
                self.issuers.count_ones() as usize,
                count,
            ),
        }
    }

    /// Whether it overwrites an input, so that it cannot be done again another way once it has begun.
    pub fn is_destructive(&self) -> bool {
        self.kind.reduces() && self.in_place != 0
    }

    /// Whether each issuer must know that the others can do their parts before it begins its own.
    pub fn must_start_together(&self) -> bool {
        self.method == Method::Relayed || (self.is_destructive() && !self.has_one_issuer())
    }

    /// Whether a rank's block of a scattered reduction is reduced where it lies, for the rank to move to the front
    /// afterwards. It can go straight there only if earlier launches on the same stream have read all that it covers,
    /// so a block that is longer than its distance from the front goes in steps.
    pub fn leaves_block_in_place(&self, rank: usize, block: &Range<usize>) -> bool {
        let front_is_free = self.has_one_issuer() && block.len() <= MOST_STEPS * block.start;
        self.kind.scatters() && self.in_place >> rank & 1 == 1 && block.start > 0 && !front_is_free
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn members() -> impl Strategy<Value = Vec<Member>> {
        let member = (0..4u64, 0..3u64).prop_map(|(gpu, used_at)| Member {
            gpu,
            used_at,
            takes_turns: true,
            has_data: [true; 2],
            ..Member::default()
        });
        prop::collection::vec(member, 1..=MOST_RANKS)
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn shares_cover_every_element_once(members in members(), count in 0..5000usize) {
            let plan = Plan::new(Kind::Allreduce, 0, true, &members);
            prop_assert!(plan.issuers().flat_map(|issuer| plan.share(issuer, count)).eq(0..count));

        }

        #[test]
        fn on_a_time_sliced_gpu_only_its_last_user_issues(members in members()) {
            let plan = Plan::new(Kind::Allgather, 0, false, &members);
            for (rank, member) in members.iter().enumerate() {
                let on_its_gpu: Vec<_> = plan.issuers().filter(|issuer| members[*issuer].gpu == member.gpu).collect();
                let writers: Vec<_> = plan.issuers().filter(|issuer| plan.serves(*issuer, rank)).collect();
                prop_assert!(writers.len() == 1 && writers == on_its_gpu && members[writers[0]].used_at >= member.used_at);
            }
        }
    }
}
