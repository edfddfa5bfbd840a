//! The parts of a rank's buffers that the stock collectives copy locally, as they move data. Each pair is as sent, and
//! as received; a buffer that is not significant on this rank is `None`.

use super::shape::Elements;
use crate::ompi::coll::{Call, Counts, Group, IN_PLACE, Kind};
use crate::ompi::datatype::Handle;

/// How a call cuts one of its buffers into a block for each rank.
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
    },
}

/// The first block, if it is significant and the cut is not by lists, and the cut.
#[inline(always)]
fn buffers(call: &Call, group: Group) -> [Option<(Elements, Cut)>; 2] {
    let Call { kind, send_counts, send_places, send_types, counts, places, datatypes, .. } = *call;
    let listed = [Cut::Listed { counts: send_counts, places: send_places }, Cut::Listed { counts, places }];
    let at_root = |cut| (call.root as usize == group.rank).then_some(cut);
    let (send_cut, receive_cut) = match kind {
        Kind::Gather => (Some(Cut::Uncut), at_root(Cut::Even)),
        Kind::Gatherv => (Some(Cut::Uncut), at_root(listed[1])),
        Kind::Scatter => (at_root(Cut::Even), Some(Cut::Uncut)),
        Kind::Scatterv => (at_root(listed[0]), Some(Cut::Uncut)),
        Kind::Allgather => (Some(Cut::Uncut), Some(Cut::Even)),
        Kind::Allgatherv => (Some(Cut::Uncut), Some(listed[1])),
        Kind::Alltoall => (Some(Cut::Even), Some(Cut::Even)),
        Kind::Alltoallv => (Some(listed[0]), Some(listed[1])),
        Kind::Alltoallw => (
            Some(Cut::Typed { counts: send_counts, places: send_places, datatypes: send_types }),
            Some(Cut::Typed { counts, places, datatypes }),
        ),
        _ => (None, None),
    };
    let buffer = |address, count, datatype, cut: Option<Cut>| {
        cut.filter(|_| address != IN_PLACE).map(|cut| (Elements { address, count, datatype }, cut))
    };
    [
        buffer(call.send, call.send_count, call.send_type, send_cut),
        buffer(call.receive, call.count, call.datatype, receive_cut),
    ]
}

impl Call {
    /// `None` if there are two groups, between which no rank copies to itself.
    ///
    /// # Safety
    /// The call is valid, on that group.
    #[inline(always)]
    pub unsafe fn own_block(&self, group: Group) -> Option<[Option<Elements>; 2]> {
        let rank = group.rank;
        // SAFETY: the caller's promise means that each list has this rank.
        let own = |(first, cut): (Elements, Cut)| unsafe {
            match cut {
                Cut::Uncut => Some(first),
                Cut::Even => Some(Elements { address: first.address_of(rank * first.count), ..first }),
                Cut::Listed { counts, places } => {
                    Some(Elements { address: first.address_of(places.of(rank)), count: counts.of(rank), ..first })
                }
                // An empty block may come without a datatype.
                Cut::Typed { counts, places, datatypes } => (counts.of(rank) > 0).then(|| Elements {
                    address: first.address.wrapping_add(places.of(rank)),
                    count: counts.of(rank),
                    datatype: *(datatypes as *const Handle).add(rank),
                }),
            }
        };
        let [sent, received] = buffers(self, group);
        (!group.is_inter).then(|| [sent.and_then(own), received.and_then(own)])
    }

    /// The whole buffers, where an algorithm may rearrange the blocks of other ranks.
    ///
    /// # Safety
    /// As for `own_block`.
    pub unsafe fn copied_buffers(&self, group: Group) -> [Option<Elements>; 2] {
        let only_sends = matches!(self.kind, Kind::Gatherv | Kind::Scatterv)
            || (self.kind == Kind::Alltoallv && self.send != IN_PLACE);
        let whole = |(first, cut): (Elements, Cut)| match cut {
            Cut::Uncut => Some(first.count),
            Cut::Even => Some(first.count * group.size),
            Cut::Listed { counts, places } => (0..group.size).try_fold(0, |end: usize, rank| {
                // SAFETY: the caller's promise.
                let (place, count) = unsafe { (places.of(rank), counts.of(rank)) };
                // A place may be negative.
                isize::try_from(place).is_ok().then(|| if count > 0 { end.max(place + count) } else { end })
            }),
            Cut::Typed { .. } => None,
        };
        buffers(self, group).map(|buffer| {
            buffer.filter(|_| !only_sends).and_then(|buffer| Some(Elements { count: whole(buffer)?, ..buffer.0 }))
        })
    }
}
