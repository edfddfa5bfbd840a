//! Device buffers of derived types in the stock collectives that only move data.
//!
//! Their messages get stand-ins from the PML's wrappers, but Open MPI makes its local copies block by block, and on the
//! CPU if one type is MPI_PACKED. So a call is rewritten: ferry copies the rank's own block where the algorithm can do
//! without it, and a buffer that the algorithm copies from or to gets a stand-in. No other rank can tell.

use super::tasks::{self, Operation};
use crate::collective::{Elements, wait_for};
use crate::device;
use crate::mca::accelerator::report_copy;
use crate::mca::stand_in::{self, StandIn};
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::{
    Call, Form, Group, IN_PLACE, Kind, Outcome, OwnCounts, OwnRequest, Retained, Stock, StockRequest, checked, mpi,
};
use crate::ompi::datatype::Handle;
use std::sync::{Arc, OnceLock};

/// Elements, at their stand-in if they have one.
struct Side {
    elements: Elements,
    is_on_device: bool,
    _stand_in: Option<StandIn>,
}

impl Side {
    fn new(elements: Elements) -> Side {
        let Elements { address, count, datatype } = elements;
        if elements.is_contiguous() {
            return Side { elements, is_on_device: device::classify(address).is_some(), _stand_in: None };
        }
        // SAFETY: the elements are a call's, which outlive what is made of it.
        let stand_in = unsafe { StandIn::new(address, count, datatype) };
        let (address, datatype) = stand_in.as_ref().map_or((address, datatype), StandIn::buffer);
        Side { elements: Elements { address, count, datatype }, is_on_device: stand_in.is_some(), _stand_in: stand_in }
    }

    /// Of the same size. Open MPI copies on the device only between two buffers of one type.
    fn in_bytes(&self) -> Elements {
        let (elements, count) = (self.elements, self.elements.bytes());
        let fits = elements.is_contiguous() && i32::try_from(count).is_ok();
        if fits { Elements { count, datatype: Call::byte(), ..elements } } else { elements }
    }

    fn copy_from(&self, source: &Side) -> Outcome {
        let (to, from) = (self.elements, source.elements);
        let are_flat = to.is_contiguous() && from.is_contiguous() && from.bytes() <= to.bytes();
        if are_flat && (self.is_on_device || source.is_on_device) {
            // SAFETY: both hold those bytes.
            let copied = unsafe { stand_in::copy(to.address, from.address, from.bytes()) };
            return report_copy(copied, from.bytes()).map_err(|_| MPI_ERR_OTHER);
        }
        let (to, from) = (self.in_bytes(), source.in_bytes());
        // SAFETY: both hold their elements.
        checked(unsafe {
            (mpi().copy_typed)(from.address, from.count, from.datatype.0, to.address, to.count, to.datatype.0)
        })
    }
}

/// Copies between any two kinds of memory, by kernel where a derived type is on the device.
///
/// # Safety
/// Both buffers hold their elements.
pub unsafe fn copy(to: Elements, from: Elements) -> Outcome {
    Side::new(to).copy_from(&Side::new(from))
}

/// The stock function's call, and what it needs.
struct Rewritten {
    call: Call,
    /// To and from.
    own_block: Option<[Side; 2]>,
    whole: [Option<Side>; 2],
    counts: Vec<OwnCounts>,
}

impl Rewritten {
    /// `None` if all is on the host. `own` is the rank's own block, as sent and as received.
    ///
    /// # Safety
    /// The call is valid.
    unsafe fn new(call: &Call, group: Group, own: [Option<Elements>; 2]) -> Option<Rewritten> {
        let mut new = Rewritten { call: *call, own_block: None, whole: [None, None], counts: Vec::new() };
        // The other two algorithms would need a word with the other ranks, to agree on their variant in place.
        if let [Some(from), Some(to)] = own
            && !matches!(call.kind, Kind::Alltoall | Kind::Allgatherv)
        {
            new.own_block = Some([to, from].map(Side::new));
            // SAFETY: the caller's promise.
            unsafe { new.leave_out_own_block(group) };
        }
        // SAFETY: the caller's promise.
        let [sent, received] = unsafe { new.call.copied_buffers(group) }.map(|whole| whole.map(Self::veil));
        new.whole = [sent, received].map(Option::flatten);
        new.substitute(group);
        new.own_block.iter().flatten().chain(new.whole.iter().flatten()).any(|side| side.is_on_device).then_some(new)
    }

    /// Only ob1 leaves every access to ferry. Another PML would follow a stand-in's address.
    fn veil(elements: Elements) -> Option<Side> {
        static IS_OB1: OnceLock<bool> = OnceLock::new();
        (elements.is_contiguous() || *IS_OB1.get_or_init(|| mpi().ob1_entries().is_some())).then(|| Side::new(elements))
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
            if *kind == Kind::Alltoall || elements.datatype == Call::packed() {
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

    fn copy_own_block(&self) -> Outcome {
        self.own_block.as_ref().map_or(Ok(()), |[to, from]| to.copy_from(from))
    }
}

struct Deferred {
    request: StockRequest,
    rewritten: Rewritten,
    _datatypes: [Option<Retained>; 2],
}

// SAFETY: one thread at a time runs an operation, and MPI's handles may be used from any.
unsafe impl Send for Deferred {}
// SAFETY: as above.
unsafe impl Sync for Deferred {}

impl Operation for Deferred {
    async fn run(&self) -> Outcome {
        let copied = self.rewritten.copy_own_block();
        self.request.start()?;
        wait_for(|| self.request.outcome()).await.and(copied)
    }
}

/// `None` leaves the call as it is.
///
/// # Safety
/// The call is valid, on the communicator of `stock` and `group`.
#[inline(always)]
pub unsafe fn serve(stock: &Stock, call: &Call, group: Group, form: Form) -> Option<Outcome> {
    // SAFETY: the caller's promise.
    let own = unsafe { call.own_block(group) }?;
    let is_plain = own.iter().flatten().all(Elements::is_contiguous);
    let has_one_type = !matches!(own, [Some(sent), Some(received)] if sent.datatype != received.datatype);
    // SAFETY: the caller's promise.
    if is_plain && has_one_type { None } else { unsafe { rewrite(stock, call, group, form, own) } }
}

/// # Safety
/// As for `serve`.
#[inline(never)]
unsafe fn rewrite(stock: &Stock, call: &Call, group: Group, form: Form, own: [Option<Elements>; 2]) -> Option<Outcome> {
    let is_blocking = matches!(form, Form::Blocking);
    let is_known = stock.uses_the_pml(call.kind, is_blocking) && (is_blocking || OwnRequest::suits(call.kind, group));
    // SAFETY: the caller's promise. The new call names only the caller's buffers and what `rewritten` holds.
    unsafe {
        let rewritten = is_known.then(|| Rewritten::new(call, group, own))??;
        if is_blocking {
            // The other ranks wait for the call, whatever becomes of the copy.
            let copied = rewritten.copy_own_block();
            return Some(checked(stock.call(&rewritten.call, form)).and(copied));
        }
        let _datatypes = own.map(|own| own.map(|Elements { datatype: Handle(handle), .. }| Retained::new(handle)));
        let deferred =
            StockRequest::prepare(stock, &rewritten.call).map(|request| Deferred { request, rewritten, _datatypes });
        Some(deferred.and_then(|deferred| tasks::give_request(call.comm, form, Arc::new(deferred))))
    }
}
