//! The launches of a reduction.

use super::{Planner, WorkList};
use crate::collective::plan::{MOST_RANKS, Method, Ranks, SHARE_GRAIN, overlap, share_of};
use crate::device::Result;
use crate::engine::Kernel;
use crate::engine::reduce::{MOST_SEGMENTS, ReduceArgs, Reduction};
use crate::ompi::coll::Kind;
use crate::settings;
use arrayvec::ArrayVec;
use std::ops::Range;

/// As in `Operands`.
const INPUT: usize = 0;
const OUTPUT: usize = 1;
const PARTIALS: usize = 2;

/// A rank's room for partial results. The least holds two grains from each of the most branches.
pub fn partials_bytes() -> usize {
    settings::REDUCE_PIECE.bytes().clamp(512 << 10, 8 << 20)
}

struct Reductions<'a> {
    planner: &'a Planner<'a>,
    reduction: Reduction,
    list: &'a mut WorkList,
    /// For each rank and buffer, once it is mapped.
    addresses: &'a mut [[Option<usize>; 3]],
}

pub(super) fn list(planner: &Planner, reduction: Reduction, list: &mut WorkList) -> Result<()> {
    let addresses = &mut ArrayVec::<_, MOST_RANKS>::new();
    addresses.extend(planner.ranks.iter().map(|_| [None; _]));
    let mut reductions = Reductions { planner, reduction, list, addresses };
    match planner.plan.method {
        Method::Relayed => reductions.relay(),
        _ if planner.shape.call.kind.scatters() => reductions.reduce_blocks(),
        _ => reductions.reduce_share(),
    }
}

impl Reductions<'_> {
    /// Of an element in a rank's buffer, or zero if the rank has no such buffer.
    fn address(&mut self, buffer: usize, rank: usize, index: usize) -> Result<usize> {
        let (shape, element) = (self.planner.shape, self.reduction.element());
        let bytes = || match buffer {
            INPUT => element.span(shape.count),
            OUTPUT => element.span(shape.block(rank).len()),
            _ => partials_bytes(),
        };
        let map = || self.planner.map(&self.planner.operand(rank, buffer), bytes(), self.list);
        let start = self.addresses[rank][buffer].map_or_else(map, Ok)?;
        self.addresses[rank][buffer] = Some(start);
        Ok(if start == 0 { 0 } else { start + index * element.extent() })
    }

    fn of_ranks(&mut self, buffer: usize, ranks: impl IntoIterator<Item = usize>, index: usize) -> Result<Ranks> {
        ranks.into_iter().map(|rank| self.address(buffer, rank, index)).collect()
    }

    fn add(&mut self, round: usize, count: usize, inputs: Ranks, outputs: impl IntoIterator<Item = usize>) {
        let args = || ReduceArgs::new(self.reduction, self.planner.shape.scan(), count, inputs, outputs);
        self.list.reductions.extend((count > 0).then(args).map(|args| (round, args)));
    }

    fn reduce_share(&mut self) -> Result<()> {
        let planner @ Planner { shape, plan, .. } = self.planner;
        let (share, ranks) = (plan.share(shape.group.rank, shape.count), 0..shape.group.size);
        let inputs = self.of_ranks(INPUT, ranks.clone(), share.start)?;
        let output = |rank| {
            if plan.method == Method::Shared || planner.serves(rank) {
                self.address(OUTPUT, rank, share.start)
            } else {
                Ok(0)
            }
        };
        let outputs: Ranks = ranks.map(output).collect::<Result<_>>()?;
        self.add(0, share.len(), inputs, outputs);
        Ok(())
    }

    fn reduce_blocks(&mut self) -> Result<()> {
        let planner @ Planner { shape, plan, .. } = self.planner;
        let served: Ranks =
            (0..shape.group.size).filter(|rank| planner.serves(*rank) && !shape.block(*rank).is_empty()).collect();
        // A launch costs more than a short block. Blocks in place must run in their order.
        let has_kernel = !planner.is_for_steps && planner.engine.has_loaded(Kernel::Reduce);
        if has_kernel && (2..=MOST_SEGMENTS).contains(&served.len()) && !plan.is_destructive() {
            let inputs = self.of_ranks(INPUT, 0..shape.group.size, 0)?;
            let segment = |rank| Ok((shape.block(rank), self.address(OUTPUT, rank, 0)?));
            let segments: ArrayVec<_, MOST_SEGMENTS> = served.into_iter().map(segment).collect::<Result<_>>()?;
            self.list.reductions.push((0, ReduceArgs::of_segments(self.reduction, inputs, &segments)));
            return Ok(());
        }
        for rank in served {
            let block = shape.block(rank);
            let stays = plan.leaves_block_in_place(rank, &block);
            let overtakes_input =
                self.address(OUTPUT, rank, 0)? == self.address(INPUT, rank, 0)? && block.start > 0 && !stays;
            let step = if overtakes_input { block.start } else { block.len().max(1) };
            for start in block.clone().step_by(step) {
                let output = self.address(OUTPUT, rank, if stays { start } else { start - block.start })?;
                let inputs = self.of_ranks(INPUT, 0..shape.group.size, start)?;
                self.add(0, step.min(block.end - start), inputs, [output]);
            }
        }
        Ok(())
    }

    /// Each rank owns some of the elements, and has a helper in every other branch. In one round the helpers reduce a piece of
    /// their branches' inputs, in the next the owner finishes it, and in a third the helpers hand the result round.
    fn relay(&mut self) -> Result<()> {
        let Planner { shape, plan, .. } = self.planner;
        let (kind, own, root) = (shape.call.kind, shape.group.rank, shape.call.root as usize);
        let works = |rank: &usize| kind != Kind::Reduce || *rank != root;
        let owners: Ranks = (0..shape.group.size).filter(works).collect();
        let far_branches = plan.branches_beside(0).count();
        let piece_count =
            partials_bytes() / 2 / far_branches / self.reduction.element().extent() / SHARE_GRAIN * SHARE_GRAIN;
        for (position, &owner) in owners.iter().enumerate() {
            let owned =
                if kind.scatters() { shape.block(owner) } else { share_of(position, owners.len(), shape.count) };
            let helper_in = |branch: Ranks| branch.into_iter().filter(works).cycle().nth(position);
            let helpers: Ranks = plan.branches_beside(owner).flat_map(helper_in).collect();
            for (round, start) in owned.clone().step_by(piece_count).enumerate() {
                let piece: Range<usize> = overlap(&owned, &(start..start + piece_count));
                // Helpers fill one half of the owner's room while it reads the other.
                let place_of = |helper: usize| (round % 2 * far_branches + helper) * piece_count;
                self.list.rounds = self.list.rounds.max(round + if kind == Kind::Allreduce { 3 } else { 2 });
                if let Some(index) = helpers.iter().position(|helper| *helper == own) {
                    let (inputs, partial) = (
                        self.of_ranks(INPUT, plan.branch_of(own), start)?,
                        self.address(PARTIALS, owner, place_of(index))?,
                    );
                    self.add(round, piece.len(), inputs, [partial]);
                    if kind == Kind::Allreduce {
                        let mates = plan.branch_of(own).into_iter().filter(|mate| *mate != own);
                        let (result, outputs) =
                            (self.of_ranks(OUTPUT, [own], start)?, self.of_ranks(OUTPUT, mates, start)?);
                        self.add(round + 2, piece.len(), result, outputs);
                    }
                } else if owner == own {
                    let mut inputs = self.of_ranks(INPUT, plan.branch_of(own), start)?;
                    (0..far_branches)
                        .try_for_each(|index| self.address(PARTIALS, own, place_of(index)).map(|it| inputs.push(it)))?;
                    let outputs = match kind {
                        Kind::Allreduce => {
                            self.of_ranks(OUTPUT, plan.branch_of(own).into_iter().chain(helpers.clone()), start)
                        }
                        Kind::Reduce => self.of_ranks(OUTPUT, [root], start),
                        _ => self.of_ranks(OUTPUT, [own], start - owned.start),
                    }?;
                    self.add(round + 1, piece.len(), inputs, outputs);
                }
            }
        }
        Ok(())
    }
}
