//! The blocks of a rank's buffers in the collectives that only move data. Each pair is as sent, and as received; a buffer
//! that is not significant on this rank is `None`.

use crate::datatype::Elements;
use crate::device::KnownHost;
use crate::ompi::coll::{Call, Counts, Group, IN_PLACE, Kind, PROC_NULL, ROOT, degrees};
use crate::ompi::datatype::Type;

/// How a call cuts one of its buffers into a block for each peer.
#[derive(Clone, Copy)]
enum Cut {
    Uncut,
    Even,
    Listed {
        counts: Counts,
        places: Counts,
    },
    /// The places are in bytes.
    Typed {
        counts: Counts,
        places: Counts,
        datatypes: usize,
        has_wide_places: bool,
    },
}

#[derive(Clone, Copy)]
pub struct Blocks {
    /// Its count has a meaning only without lists, and its datatype only without a list of those.
    first: Elements,
    cut: Cut,
    pub count: usize,
}

impl Blocks {
    /// `None` for an empty block that may come without a datatype.
    #[inline(always)]
    pub(super) fn get(&self, index: usize) -> Option<Elements> {
        let first = self.first;
        // SAFETY: `buffers` is promised a valid call, whose lists have an entry for each peer.
        unsafe {
            match self.cut {
                Cut::Uncut => Some(first),
                Cut::Even => Some(Elements { address: first.address_of(index * first.count), ..first }),
                Cut::Listed { counts, places } => {
                    Some(Elements { address: first.address_of(places.of(index)), count: counts.of(index), ..first })
                }
                Cut::Typed { counts, places, datatypes, has_wide_places } => (counts.of(index) > 0).then(|| Elements {
                    address: first.address.wrapping_add(if has_wide_places {
                        places.address_of(index)
                    } else {
                        places.of(index)
                    }),
                    count: counts.of(index),
                    datatype: *(datatypes as *const Type).add(index),
                }),
            }
        }
    }

    /// Those that hold data. Even blocks come as one.
    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = Elements> + use<> {
        let blocks = match self.cut {
            Cut::Even => Blocks {
                first: Elements { count: self.first.count * self.count, ..self.first },
                cut: Cut::Uncut,
                count: 1,
            },
            _ => *self,
        };
        (0..blocks.count)
            .filter_map(move |index| blocks.get(index))
            .filter(|block| block.count > 0 && block.bytes() > 0)
    }

    /// The blocks that tell where the buffer is. Only those with a datatype each can lie in different kinds of memory.
    #[inline(always)]
    pub fn samples(&self) -> impl Iterator<Item = Elements> + use<> {
        self.iter().take(if matches!(self.cut, Cut::Typed { .. }) { usize::MAX } else { 1 })
    }

    /// `known` must be dropped within the call.
    #[inline(always)]
    pub fn is_on_host(&self, known: &mut KnownHost) -> bool {
        self.samples().all(|block| block.is_on_host(known))
    }
}

impl Call {
    /// # Safety
    /// The call is valid, on that group, and what it names outlives the result.
    #[inline(always)]
    pub unsafe fn buffers(&self, group: Group) -> [Option<Blocks>; 2] {
        let Call { kind, root, send_counts, send_places, send_types, counts, places, datatypes, .. } = *self;
        let listed = [Cut::Listed { counts: send_counts, places: send_places }, Cut::Listed { counts, places }];
        let typed = |counts, places, datatypes| {
            Some(Cut::Typed { counts, places, datatypes, has_wide_places: kind.is_among_neighbors() })
        };
        let is_root = if group.is_inter { root == ROOT } else { root as usize == group.rank };
        let (at_root, at_member) =
            (|cut| is_root.then_some(cut), (root != ROOT && root != PROC_NULL).then_some(Cut::Uncut));
        let cuts = match kind {
            Kind::Bcast => [at_root(Cut::Uncut), at_member.filter(|_| !is_root)],
            Kind::Gather => [at_member, at_root(Cut::Even)],
            Kind::Gatherv => [at_member, at_root(listed[1])],
            Kind::Scatter => [at_root(Cut::Even), at_member],
            Kind::Scatterv => [at_root(listed[0]), at_member],
            Kind::Allgather | Kind::NeighborAllgather => [Some(Cut::Uncut), Some(Cut::Even)],
            Kind::Allgatherv | Kind::NeighborAllgatherv => [Some(Cut::Uncut), Some(listed[1])],
            Kind::Alltoall | Kind::NeighborAlltoall => [Some(Cut::Even); 2],
            Kind::Alltoallv | Kind::NeighborAlltoallv => listed.map(Some),
            Kind::Alltoallw | Kind::NeighborAlltoallw => {
                [typed(send_counts, send_places, send_types), typed(counts, places, datatypes)]
            }
            _ => [None; 2],
        };
        let received = Elements { address: self.receive, count: self.count, datatype: self.datatype };
        let sent = if kind == Kind::Bcast {
            received
        } else {
            Elements { address: self.send, count: self.send_count, datatype: self.send_type }
        };
        // SAFETY: the caller's promise.
        let neighbors = kind.is_among_neighbors().then(|| unsafe { degrees(self.comm, group.rank) });
        let peers = neighbors.unwrap_or([group.remote_size; 2]);
        [0, 1].map(|side| {
            let (first, cut) = ([sent, received][side], cuts[side]?);
            let count = if matches!(cut, Cut::Uncut) { 1 } else { peers[side] };
            (first.address != IN_PLACE && peers[side] > 0).then_some(Blocks { first, cut, count })
        })
    }

    /// For a call in which several ranks get the same data: its mean length from one sender, which all ranks know.
    ///
    /// # Safety
    /// As for `buffers`.
    pub unsafe fn shared_bytes(&self, group: Group) -> Option<usize> {
        let senders = match self.kind {
            Kind::Bcast => 1,
            Kind::Allgather | Kind::Allgatherv => group.size,
            _ => return None,
        };
        // SAFETY: the caller's promise.
        let [sent, received] = unsafe { self.buffers(group) };
        Some(received.or(sent)?.iter().map(|block| block.bytes()).sum::<usize>() / senders)
    }

    /// What a stock algorithm copies from the rank to itself. `None` where none does.
    ///
    /// # Safety
    /// As for `buffers`.
    pub unsafe fn own_block(&self, group: Group) -> Option<[Option<Elements>; 2]> {
        let has_one = !group.is_inter && self.kind != Kind::Bcast && !self.kind.is_among_neighbors();
        // SAFETY: the caller's promise.
        has_one.then(|| unsafe { self.buffers(group) }.map(|blocks| blocks?.get(group.rank)))
    }

    /// The whole buffers, where an algorithm may rearrange the blocks of other ranks.
    ///
    /// # Safety
    /// As for `buffers`.
    pub unsafe fn copied_buffers(&self, group: Group) -> [Option<Elements>; 2] {
        let only_sends = matches!(self.kind, Kind::Gatherv | Kind::Scatterv)
            || (self.kind == Kind::Alltoallv && self.send != IN_PLACE);
        let whole = |Blocks { first, cut, count }| match cut {
            Cut::Uncut | Cut::Even => Some(first.count * count),
            Cut::Listed { counts, places } => (0..count).try_fold(0, |end: usize, rank| {
                // SAFETY: the caller's promise.
                let (place, count) = unsafe { (places.of(rank), counts.of(rank)) };
                // A place may be negative.
                isize::try_from(place).is_ok().then(|| if count > 0 { end.max(place + count) } else { end })
            }),
            Cut::Typed { .. } => None,
        };
        // SAFETY: the caller's promise.
        unsafe { self.buffers(group) }.map(|buffer| {
            buffer.filter(|_| !only_sends).and_then(|buffer| Some(Elements { count: whole(buffer)?, ..buffer.first }))
        })
    }
}
