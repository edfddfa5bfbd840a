//! Device buffers of derived types in the stock collectives that only move data.
//!
//! Their messages get stand-ins from the PML's wrappers, but Open MPI makes its local copies block by block, and on the
//! CPU if one type is MPI_PACKED. So a call is rewritten: ferry copies the rank's own block where the algorithm can do
//! without it, and a buffer that the algorithm copies from or to gets a stand-in. No other rank can tell.

use crate::collective::report_failure;
use crate::datatype::Elements;

use crate::mca::{component, stand_in::StandIn};
use crate::ompi::coll::{Call, Group, IN_PLACE, Kind, Outcome, OwnCounts};
use crate::ompi::datatype::Type;

/// Elements, at their stand-in if they have one.
struct Side {
    elements: Elements,

    _stand_in: Option<StandIn>,
}

impl Side {
    fn new(elements: Elements) -> Side {
        let Elements { address, count, datatype } = elements;
        if elements.is_contiguous() {
            return Side { elements, _stand_in: None };
        }
        // SAFETY: the elements are a call's, which outlive what is made of it.
        let stand_in = unsafe { StandIn::new(address, count, datatype) };
        let (address, datatype) = stand_in.as_ref().map_or((address, datatype), StandIn::buffer);
        Side { elements: Elements { address, count, datatype }, _stand_in: stand_in }
    }

    /// Of the same size. Open MPI copies on the device only between two buffers of one type.
    fn in_bytes(&self) -> Elements {
        let (elements, count) = (self.elements, self.elements.bytes());
        let fits = elements.is_contiguous() && i32::try_from(count).is_ok();
        if fits { Elements { count, datatype: Type::byte(), ..elements } } else { elements }
    }
}

/// The stock function's call, and what it needs.
pub struct Rewritten {
    pub call: Call,
    /// To and from.
    own_block: Option<[Elements; 2]>,
    whole: [Option<Side>; 2],
    counts: Vec<OwnCounts>,
}

impl Rewritten {
    /// `None` if the call can stay as it is.
    ///
    /// # Safety
    /// The call is valid, and what it names outlives the result.
    pub unsafe fn new(call: &Call, group: Group) -> Option<Rewritten> {
        // SAFETY: the caller's promise.
        let own = unsafe { call.own_block(group) }?;
        let has_two_types = matches!(own, [Some(sent), Some(received)] if sent.datatype != received.datatype);
        (has_two_types || !own.iter().flatten().all(Elements::is_contiguous)).then_some(())?;
        let mut new = Rewritten { call: *call, own_block: None, whole: [None, None], counts: Vec::new() };
        // The other two algorithms would need a word with the other ranks, to agree on their variant in place.
        if let [Some(from), Some(to)] = own
            && !matches!(call.kind, Kind::Alltoall | Kind::Allgatherv)
        {
            new.own_block = Some([to, from]);
            // SAFETY: the caller's promise.
            unsafe { new.leave_out_own_block(group) };
        }
        // SAFETY: the caller's promise.
        let [sent, received] = unsafe { new.call.copied_buffers(group) }.map(|whole| whole.map(Self::with_stand_in));
        new.whole = [sent, received].map(Option::flatten);
        new.substitute(group);
        Some(new)
    }

    /// Only ob1 leaves every access to ferry. Another PML would follow a stand-in's address.
    fn with_stand_in(elements: Elements) -> Option<Side> {
        (elements.is_contiguous() || component::is_ob1()).then(|| Side::new(elements))
    }

    /// # Safety
    /// The call is valid.
    unsafe fn leave_out_own_block(&mut self, group: Group) {
        let call = &mut self.call;
        match call.kind {
            Kind::Scatter | Kind::Scatterv => call.receive = IN_PLACE,
            Kind::Alltoallv | Kind::Alltoallw => {
                for counts in [&mut call.send_counts, &mut call.counts] {
                    // SAFETY: the caller's promise.
                    let count_of = |rank| if rank == group.rank { 0 } else { unsafe { counts.of(rank) } };
                    self.counts.push((0..group.size).map(count_of).collect());
                    *counts = self.counts[self.counts.len() - 1].lend();
                }
            }
            _ => call.send = IN_PLACE,
        }
    }

    /// Elements keep their size, by which algorithms cut messages into segments. Those of MPI_Alltoall never do.
    fn substitute(&mut self, group: Group) {
        let Call { kind, send, send_count, send_type, receive, count, datatype, .. } = &mut self.call;
        let fields = [(send, send_count, send_type), (receive, count, datatype)];
        for (side, (address, count, datatype)) in self.whole.iter().zip(fields) {
            let Some(side) = side else { continue };
            let mut elements = side.elements;
            if *kind == Kind::Alltoall || elements.datatype == Type::packed() {
                elements = side.in_bytes();
            }
            (*address, *datatype) = (elements.address, elements.datatype);
            if *kind == Kind::Alltoall {
                *count = elements.count / group.size;
            }
        }
        if self.call.kind == Kind::Allgather && self.call.send == IN_PLACE {
            // The choice of algorithm reads these even so.
            (self.call.send_count, self.call.send_type) = (self.call.count, self.call.datatype);
        }
    }

    pub fn copy_own_block(&self) -> Outcome {
        // SAFETY: promised to `new`.
        self.own_block.map_or(Ok(()), |[to, from]| unsafe { to.copy_from(&from) }.map_err(report_failure))
    }
}
