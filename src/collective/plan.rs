//! Who issues which part of a direct collective. Every rank works out the same plan from the same contributions.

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
const SHARE_GRAIN: usize = 256;
/// The most launches that bring a block of a scattered reduction straight to the front of its own input.
const MOST_STEPS: usize = 16;

/// A rank's buffers. One that it does not have has the address zero. A flag is true unless it is zero.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Contribution {
    /// As `Shape::bytes`: ranks that disagree are left to the stock module's error.
    pub bytes: usize,
    pub gpu: u64,
    pub takes_turns: u16,
    /// The rank shares no buffers, and proposes the route by alltoall instead.
    pub is_by_alltoall: u16,
    /// The rank has not looked at its default stream yet.
    pub follows_later: u16,
    /// The rank has a stream for it.
    pub is_ordered: u8,
    /// Only its own GPU can reach one of its buffers.
    pub is_private: u8,
    /// Work on the rank's default stream, which must end before the buffers are used.
    pub after: SharedCompletion,
    pub input: SharedAddress,
    pub output: SharedAddress,
}

/// What the plan needs of a contribution.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    gpu: u64,
    used_at: u64,
    takes_turns: bool,
    is_in_place: bool,
}

impl Member {
    pub fn new(&Contribution { gpu, takes_turns, input, output, .. }: &Contribution, used_at: u64) -> Member {
        Member { gpu, used_at, takes_turns: takes_turns != 0, is_in_place: input.address == output.address }
    }
}

/// The elements that the one with `index` among so many `sharers` reduces.
pub fn share_of(index: usize, sharers: usize, count: usize) -> Range<usize> {
    let length = count.div_ceil(sharers).next_multiple_of(SHARE_GRAIN);
    (index * length).min(count)..((index + 1) * length).min(count)
}

pub struct Plan {
    kind: Kind,
    /// For each rank, the rank that writes its output, unless the elements are shared out.
    servers: ArrayVec<u8, MOST_RANKS>,
    /// Sets of ranks.
    issuers: u64,
    in_place: u64,
}

impl Plan {
    /// One rank issues for all that share a GPU: the last to have used it, which is then the last again. Only copies on
    /// a GPU that runs processes side by side are faster when each rank fetches its own. A short reduction is not worth
    /// sharing among GPUs, and goes to the root's.
    pub fn new(kind: Kind, root: usize, is_long: bool, members: &[Member]) -> Plan {
        let lead_of = |rank: usize| {
            let neighbours = members.iter().enumerate().filter(|(_, member)| member.gpu == members[rank].gpu);
            neighbours.max_by_key(|(rank, member)| (member.used_at, Reverse(*rank))).map_or(rank, |(lead, _)| lead)
        };
        let server_of = |rank: usize| match (kind.reduces(), is_long) {
            (true, false) => lead_of(root),
            (false, _) if !members[rank].takes_turns => rank,
            _ => lead_of(rank),
        };
        let servers: ArrayVec<u8, _> = (0..members.len()).map(|rank| server_of(rank) as u8).collect();
        let has_work = |rank: &usize| kind != Kind::Bcast || *rank != root;
        let issuers = (0..members.len()).filter(has_work).fold(0, |set, rank| set | 1 << servers[rank]);
        let in_place = members.iter().rev().fold(0, |set, member| set << 1 | u64::from(member.is_in_place));
        Plan { kind, servers, issuers, in_place }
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

    fn shares_elements(&self) -> bool {
        self.kind.reduces() && !self.kind.scatters()
    }

    pub fn writes(&self, issuer: usize, rank: usize) -> bool {
        self.shares_elements() || usize::from(self.servers[rank]) == issuer
    }

    /// The elements that an issuer reduces for all ranks.
    pub fn share(&self, issuer: usize, count: usize) -> Range<usize> {
        share_of(self.issuers().take_while(|rank| *rank < issuer).count(), self.issuers.count_ones() as usize, count)
    }

    /// Whether it overwrites an input, so that it cannot be done again another way once it has begun.
    pub fn is_destructive(&self) -> bool {
        self.kind.reduces() && self.in_place != 0
    }

    /// Whether each issuer must know that the others can do their shares before it begins its own.
    pub fn must_start_together(&self) -> bool {
        self.is_destructive() && !self.has_one_issuer()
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
            is_in_place: false,
        });
        prop::collection::vec(member, 1..=MOST_RANKS)
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn shares_cover_every_element_once(members in members(), is_long: bool, count in 0..5000usize) {
            let plan = Plan::new(Kind::Allreduce, 0, is_long, &members);
            prop_assert!(plan.issuers().flat_map(|issuer| plan.share(issuer, count)).eq(0..count));
            prop_assert!(is_long || plan.issuers().count() == 1);
        }

        #[test]
        fn on_a_time_sliced_gpu_only_its_last_user_issues(members in members()) {
            let plan = Plan::new(Kind::Allgather, 0, false, &members);
            for (rank, member) in members.iter().enumerate() {
                let on_its_gpu: Vec<_> = plan.issuers().filter(|issuer| members[*issuer].gpu == member.gpu).collect();
                let writers: Vec<_> = plan.issuers().filter(|issuer| plan.writes(*issuer, rank)).collect();
                prop_assert!(writers.len() == 1 && writers == on_its_gpu && members[writers[0]].used_at >= member.used_at);
            }
        }
    }
}
