//! What one rank gives to a collective, and what it gets.

use crate::datatype::Elements;
use crate::device::KnownHost;
use crate::engine::reduce::{Element, Reduction};
use crate::ompi::coll::mpi;
use crate::ompi::coll::{Call, Group, IN_PLACE, Kind, PROC_NULL, ROOT};
use crate::ompi::datatype::Type;

use crate::engine::reduce::Scan;
use crate::node::EarlierWork;
use crate::settings;
use std::ops::Range;

/// A buffer that is not significant on this rank is `None`, and so are both of a call that does not reduce.
#[derive(Clone, Copy)]
pub struct Shape {
    pub call: Call,
    pub group: Group,
    pub input: Option<Elements>,
    pub output: Option<Elements>,
    /// The elements that each rank reduces.
    pub count: usize,
}

impl Shape {
    /// # Safety
    /// The call is valid, and what it names outlives the shape.
    #[inline(always)]
    pub unsafe fn new(call: &Call, group: Group) -> Shape {
        let Call { kind, send, receive, count, datatype, root, .. } = *call;
        let elements = |address, count| Elements { address, count, datatype };
        let source = if send == IN_PLACE { receive } else { send };
        let is_root = if group.is_inter { root == ROOT } else { root as usize == group.rank };
        let mut shape = Shape { call: *call, group, input: None, output: None, count };
        (shape.input, shape.output) = match kind {
            Kind::Allreduce | Kind::Scan | Kind::ReduceLocal => {
                (Some(elements(source, count)), Some(elements(receive, count)))
            }
            Kind::Exscan => (Some(elements(source, count)), (group.rank > 0).then(|| elements(receive, count))),
            Kind::Reduce => (
                (root != ROOT && root != PROC_NULL).then(|| elements(source, count)),
                is_root.then(|| elements(receive, count)),
            ),
            Kind::ReduceScatter | Kind::ReduceScatterBlock => {
                shape.count = shape.block(group.size - 1).end;
                let own = shape.block(group.rank).len();
                (Some(elements(source, shape.count)), (own > 0).then(|| elements(receive, own)))
            }
            _ => (None, None),
        };
        shape
    }

    /// The elements of a reduction's result that a rank gets.
    #[inline(always)]
    pub fn block(&self, rank: usize) -> Range<usize> {
        let count = self.call.count;
        match self.call.kind {
            Kind::ReduceScatter => {
                // SAFETY: such a call has a count for each rank.
                let count_of = |rank| unsafe { self.call.counts.of(rank) };
                let start = (0..rank).map(count_of).sum();
                start..start + count_of(rank)
            }
            Kind::ReduceScatterBlock => rank * count..(rank + 1) * count,
            _ => 0..count,
        }
    }

    /// The packed size of `count` elements, which is the same on all ranks.
    #[inline]
    pub fn bytes(&self) -> usize {
        Elements { address: 0, count: self.count, datatype: self.call.datatype }.bytes()
    }

    /// `None` if the kernel cannot do it.
    pub fn reduction(&self) -> Option<Reduction> {
        match self.call.datatype {
            datatype if self.group.has_bfloat16 && datatype == Type::uint16() => {
                Reduction::new(mpi().operator(self.call.op)?, Element::BF16)
            }
            datatype => mpi().reduction(self.call.op, datatype.address()),
        }
    }

    /// A reduction across ranks that no stock module would round only once.
    #[inline]
    pub fn short_floats(&self) -> Option<Reduction> {
        let may_be = self.call.datatype.size() == 2
            && self.call.kind.reduces()
            && self.call.kind != Kind::ReduceLocal
            && !self.group.is_inter;
        may_be.then(|| self.reduction().filter(|reduction| reduction.element().is_short_float()))?
    }

    pub fn scan(&self) -> Scan {
        match self.call.kind {
            Kind::Scan => Scan::Inclusive,
            Kind::Exscan => Scan::Exclusive,
            _ => Scan::None,
        }
    }

    /// What the call must follow. That is settled when it starts.
    pub fn earlier_work(&self) -> EarlierWork {
        EarlierWork::on(self.input.iter().chain(&self.output).filter_map(Elements::engine))
    }

    /// Whether a staged reduction takes a single step. Between two groups the idle ranks of MPI_Reduce need not know its
    /// size, so they could not follow any other number.
    #[inline]
    pub fn is_one_piece(&self) -> bool {
        self.bytes() <= settings::REDUCE_PIECE.bytes()
            || self.count == 1
            || (self.group.is_inter && self.call.kind == Kind::Reduce)
    }

    /// Whether a reduction's buffers are on the host. `known` must be dropped within the call.
    #[inline(always)]
    pub fn is_for_stock(&self, known: &mut KnownHost) -> bool {
        let mut is_host = |buffer: Elements| buffer.is_on_host(known);
        let Shape { input, output, .. } = *self;
        let output = output.filter(|output| input.is_none_or(|input| input.address != output.address));
        input.is_none_or(&mut is_host) && output.is_none_or(is_host)
    }
}
