//! The route through host memory and the stock reductions, which works for every call.
//!
//! A short reduction is the same stock call on a copy, so ranks with host buffers need not know. Before a long one the
//! ranks vote, and unless all have host buffers, all go through it in pieces.

use super::scratch::Scratch;
use super::shape::Shape;
use super::short_floats;
use super::vote::{StockCall, Vote};
use crate::datatype::Elements;
use crate::engine::reduce::Scan;
use crate::ompi::coll::{Call, IN_PLACE, Kind, Outcome, Stock};
use crate::trace::{Route, Span, slow::Cause};
use crate::{settings, stats};
use std::ops::Range;

pub struct Staged<'a> {
    stock: &'a Stock,
    shape: Shape,
    is_host: bool,
    vote: Option<Vote>,
    piece_count: usize,
    piece: StockCall,
    /// For a last piece that is shorter.
    rest: Option<StockCall>,
    /// For 16-bit floats `piece` brings each rank a share of every input. This hands the results round, and has its length.
    way_back: Option<(StockCall, usize)>,
    /// Where a step leaves its result.
    result: usize,
    /// For the input and the output.
    scratch: [Scratch; 2],
}

impl<'a> Staged<'a> {
    /// Unless it is blocking, all ranks must call this at the same point in their order of collectives.
    pub fn new(stock: &'a Stock, shape: &Shape, is_host: bool, is_blocking: bool) -> Outcome<Self> {
        // SAFETY: each call is on the scratch, which lives as long, or is the application's own.
        let step = |call: Call| unsafe { StockCall::new(stock, call, is_blocking) };
        let (call, has_short_floats) = (shape.call, shape.short_floats().is_some());
        let is_one_piece = shape.is_one_piece() && !has_short_floats;
        let fitting = settings::REDUCE_PIECE.bytes() / (shape.bytes() / shape.count);
        let piece_count = if is_one_piece { shape.count } else { fitting.clamp(1, shape.count) };
        let share = piece_count.div_ceil(shape.group.size);
        let count = if has_short_floats { share * shape.group.size } else { piece_count };
        // Any number of the other forms may be under way, which must not pin memory each.
        let engine = shape.input.filter(|_| is_blocking && !is_host).and_then(|input| input.engine());
        let room = || Scratch::on_host(Elements { address: 0, count, datatype: call.datatype }, engine);
        let scratch = [room()?, room()?];
        if has_short_floats {
            let ([whole, shares], shape) = (scratch.each_ref().map(|it| it.address), *shape);
            let exchange = |kind, from, to| step(Call::on_bytes(kind, call.comm, from, to, share * size_of::<u16>()));
            let piece = exchange(Kind::Alltoall, whole, shares)?;
            let way_back = Some((
                exchange(if shape.scan() == Scan::None { Kind::Allgather } else { Kind::Alltoall }, shares, whole)?,
                share,
            ));
            // SAFETY: the scratch is that long. The end of a short piece is reduced too.
            unsafe { (whole as *mut u16).write_bytes(0, count) };
            return Ok(Staged {
                stock,
                shape,
                is_host,
                vote: None,
                piece_count,
                piece,
                rest: None,
                way_back,
                result: whole,
                scratch,
            });
        }
        let mut copy = Call { send: scratch[0].address, receive: scratch[1].address, ..call };
        if !is_one_piece {
            // Each rank picks its block from the whole result.
            copy = Call {
                kind: if call.kind.scatters() { Kind::Allreduce } else { call.kind },
                count: piece_count,
                ..copy
            };
        }
        // In place saves a copy. But a stock module may choose its algorithm by that, and other ranks may not be staging.
        let may_differ = copy.kind == Kind::Allreduce && is_blocking && !shape.group.is_inter && stock.mixes_places();
        if may_differ || (is_one_piece && call.send == IN_PLACE && shape.input.is_some()) {
            copy = Call { send: IN_PLACE, receive: scratch[0].address, ..copy };
        }
        // SAFETY: as for the steps.
        let vote = || unsafe { Vote::new(stock, if is_host { call } else { copy }, is_blocking) };
        let vote = (!is_one_piece && call.kind != Kind::ReduceLocal).then(vote).transpose()?;
        let (piece, left_over) = (step(copy)?, shape.count % piece_count);
        let rest = (left_over > 0).then(|| step(Call { count: left_over, ..copy })).transpose()?;
        Ok(Staged {
            stock,
            shape: *shape,
            is_host,
            vote,
            piece_count,
            piece,
            rest,
            way_back: None,
            result: copy.receive,
            scratch,
        })
    }

    pub async fn run(&self) -> Outcome {
        if let Some(vote) = &self.vote
            && vote.run(self.stock, self.is_host, self.shape.group.is_inter).await?
        {
            return Ok(());
        }
        let _span = (!self.is_host).then(|| {
            stats::STAGED_REDUCTIONS.add(1);
            // Across nodes, short ones are staged on purpose.
            (!self.shape.group.spans_nodes).then(|| Cause::Reduction.add(self.shape.bytes()));
            Span::begin(c"ferry staged reduction", Route::StagedReduction, || self.shape.bytes())
        });
        for start in (0..self.shape.count).step_by(self.piece_count) {
            let piece = start..self.shape.count.min(start + self.piece_count);
            self.fetch(&piece)?;
            self.rest
                .as_ref()
                .filter(|_| piece.len() < self.piece_count)
                .unwrap_or(&self.piece)
                .run(self.stock)
                .await?;
            if let Some(((way_back, share), reduction)) = self.way_back.as_ref().zip(self.shape.short_floats()) {
                // SAFETY: the step has filled the scratch with a share from each rank.
                let shares = unsafe {
                    std::slice::from_raw_parts_mut(self.scratch[1].address as *mut u16, share * self.shape.group.size)
                };
                short_floats::reduce(reduction, self.shape.scan(), shares, *share);
                way_back.run(self.stock).await?;
            }
            self.deliver(&piece)?;
        }
        Ok(())
    }

    fn fetch(&self, piece: &Range<usize>) -> Outcome {
        let Shape { call, input, output, .. } = &self.shape;
        let second = output.filter(|_| call.kind == Kind::ReduceLocal);
        [(*input, self.scratch[0].address), (second, self.scratch[1].address)].into_iter().try_for_each(
            |(buffer, to)| buffer.map_or(Ok(()), |buffer| self.copy(to, buffer.address_of(piece.start), piece.len())),
        )
    }

    /// In place this overwrites only elements that have been fetched.
    fn deliver(&self, piece: &Range<usize>) -> Outcome {
        let Some(output) = self.shape.output else { return Ok(()) };
        // A single piece has been scattered by the stock call.
        let own = if self.piece_count == self.shape.count && self.way_back.is_none() {
            0..output.count
        } else {
            self.shape.block(self.shape.group.rank)
        };
        let (start, end) = (own.start.max(piece.start), own.end.min(piece.end));
        if start >= end {
            return Ok(());
        }
        let from = Elements { address: self.result, ..output }.address_of(start - piece.start);
        self.copy(output.address_of(start - own.start), from, end - start)
    }

    fn copy(&self, to: usize, from: usize, count: usize) -> Outcome {
        let [to, from] = [to, from].map(|address| Elements { address, count, datatype: self.shape.call.datatype });
        // SAFETY: the two callers keep within a piece, which fits the scratch, and within the rank's buffers.
        unsafe { to.copy_from(&from) }.map_err(super::report_failure)
    }
}
