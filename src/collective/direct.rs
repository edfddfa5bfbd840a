//! The route from device to device. Each function here returns `None`, with every input intact, if the collective must go
//! another way; all ranks then get that answer.

use super::contribution::{self, Own, locate};
use super::issue::Issue;
use super::meetings::Meetings;
use super::messages::{Messages, RECEIVED, SENT};
use super::pairwise::Exchange;
use super::plan::{Contribution, MOST_RANKS, Member, Method, Plan};
use super::planner::Planner;
use super::series::{Control, Report, Series};
use super::shape::Shape;
use super::slots::{Slots, Stage};
use super::{follow, steps, until, wait_for};
use crate::datatype::Elements;
use crate::engine::reduce::{ReduceArgs, Scan};
use crate::engine::{Completion, Kernel, SharedCompletion, StreamKind};
use crate::node::{self, EarlierWork, now};
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::{Group, Kind, Outcome};
use crate::ompi::osc::Data;
use crate::ompi::pieces::{TagUse, collective_tag};
use crate::ordered::{self, Held, OrderedStream};
use crate::trace::{Route, Span};
use crate::{explain, settings, stats, warn};
use arrayvec::ArrayVec;
use bytemuck::Zeroable;
use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

const MOMENT_US: u64 = 4;

/// Whether a communicator's collectives go through a series. It is the same on all its ranks.
pub fn serves(group: &Group) -> bool {
    !group.is_inter && !group.spans_nodes && !group.tolerates_faults && (2..=MOST_RANKS).contains(&group.size)
}

/// Whether the work succeeded. `None` counts as a failure.
fn ended(completion: Option<&Completion>) -> impl Future<Output = bool> {
    wait_for(move || completion.map_or(Some(false), Completion::outcome))
}

/// Takes the series' next number when it is first polled. A rank that `is_for_stock` passes. The `earlier` work of a
/// blocking call may be left for this to find. A call that does not reduce has `messages`.
pub async fn run(
    series: &Series,
    shape: &Shape,
    messages: Option<&Messages>,
    is_for_stock: bool,
    earlier: &OnceCell<EarlierWork>,
    stream: Option<&Arc<OrderedStream>>,
) -> Option<Outcome> {
    let _expected = stream.map(|_| ordered::expect());
    let number = series.take_number();
    let mut own = match messages {
        _ if is_for_stock => None,
        Some(messages) => Own::of_messages(series, messages, earlier, stream.map(Arc::as_ref)),
        None => Own::of_reduction(series, shape, earlier, stream.map(Arc::as_ref)),
    };
    if let Some((waiting, earlier)) = own.as_mut().zip(earlier.get())
        && waiting.contribution.after.get().is_none()
        && earlier.outcome() != Some(true)
    {
        let followed = follow(earlier).await;
        waiting.used_at = now();
        own = own.filter(|_| followed.is_ok());
    }
    until(|| series.is_turn_of(number)).await;
    let ranks = if own.is_some() { wait_for(|| series.ranks()).await } else { None };
    let (Some(own), Some(ranks)) = (own, ranks) else {
        series.pass(number);
        return None;
    };
    let span = Span::begin(c"ferry collective", Route::DirectCollective, || bytes_of(shape, messages));
    let control =
        wait_for(|| series.try_post(number, &own.contribution, own.operands.as_ref(), own.used_at, ranks)).await;
    let outcome = Collective { series, shape, messages, own: &own, control, ranks, number }.run(earlier, stream).await;
    control.advance(number, if matches!(outcome, Some(Err(_))) { Stage::Failed } else { Stage::Left });
    contribution::note_leaving();
    series.kept.iter().zip(own.table).for_each(|(kept, table)| *kept.table.lock() = Some(table));
    if outcome.is_some() {
        stats::DIRECT_COLLECTIVES.add(1);
    } else {
        span.abandon();
    }
    outcome
}

/// Of this rank's buffers.
pub fn bytes_of(shape: &Shape, messages: Option<&Messages>) -> usize {
    let messages = messages.iter().flat_map(|messages| messages.all()).map(|message| &message.data);
    shape.input.iter().chain(&shape.output).chain(messages).map(Elements::bytes).sum()
}

/// One for which this rank has posted.
struct Collective<'a> {
    series: &'a Series,
    shape: &'a Shape,
    messages: Option<&'a Messages>,
    own: &'a Own,
    control: &'a Control,
    ranks: &'a [Control],
    number: u64,
}

impl Collective<'_> {
    fn contributions(&self) -> impl Iterator<Item = Contribution> {
        self.ranks.iter().map(|rank| rank.slot(self.number).contribution.get())
    }

    fn earlier(&self) -> impl Iterator<Item = SharedCompletion> {
        let reductions = self.contributions().take(if self.messages.is_some() { 0 } else { MOST_RANKS });
        reductions.filter_map(|contribution| contribution.after.get())
    }

    async fn run(&self, earlier: &OnceCell<EarlierWork>, stream: Option<&Arc<OrderedStream>>) -> Option<Outcome> {
        // Ranks that call together are moments apart. A non-blocking call would otherwise return, and start the GPU later.
        let patience = now() + MOMENT_US;
        while self.ranks.iter().any(|rank| rank.has_posted(self.number).is_none()) && now() < patience {}
        for rank in self.ranks {
            wait_for(|| rank.has_posted(self.number)).await.then_some(())?;
        }
        let ((plan, needs_steps), rank, mut followed) = (self.plan()?, self.shape.group.rank, Ok(()));
        if needs_steps {
            let followed = follow(earlier.get_or_init(|| EarlierWork::on([self.own.engine]))).await;
            return Some(self.run_without_issuers(&plan, stream).await?.and(followed));
        }
        let is_sole_issuer = plan.has_one_issuer() && plan.issues(rank);
        self.own.reduction.inspect(|_| self.series.was_sole_issuer.store(is_sole_issuer, Relaxed));
        if self.own.contribution.follows_later != 0 && !is_sole_issuer {
            followed = follow(&EarlierWork::on([self.own.engine])).await;
            self.control.advance(self.number, Stage::Followed);
        }
        let mut issue =
            plan.issues(rank).then(|| Issue::new(self.own.engine, self.series.kept.as_ref().map(|kept| &kept.lists)));
        if let Some(issue) = &mut issue {
            self.control.slot(self.number).report.set(self.issue(&plan, issue).await);
            self.control.advance(self.number, Stage::Reported);
        }
        self.series.clear_slot_after(self.number, self.ranks);
        let outcome = self.read_reports(&plan).await;
        if self.earlier().any(|after| node::find(&after).is_some_and(|found| found.flags().has_failed())) {
            followed = Err(MPI_ERR_OTHER);
        }
        let outcome = outcome?.and(followed).and_then(|()| self.move_block_to_front(&plan));
        self.count_bytes();
        Some(outcome)
    }

    fn count_bytes(&self) {
        if stats::is_counting() {
            stats::IPC_BYTES.add(bytes_of(self.shape, self.messages));
        }
    }

    fn planner<'a>(&'a self, plan: &'a Plan, is_for_steps: bool) -> Planner<'a> {
        Planner {
            engine: self.own.engine,
            shape: self.shape,
            plan,
            ranks: self.ranks,
            number: self.number,
            is_for_steps,
        }
    }

    /// For a collective that is ordered, or has a buffer that cannot be mapped.
    async fn run_without_issuers(&self, plan: &Plan, stream: Option<&Arc<OrderedStream>>) -> Option<Outcome> {
        let Collective { shape, own, ranks, number, .. } = *self;
        if let (Some(messages), None) = (self.messages, stream) {
            // SAFETY: the promise to `Messages::new`.
            let exchange = unsafe {
                Exchange::new(
                    shape.call.comm,
                    collective_tag(TagUse::Direct, false, ranks[0].slot(number).serial.get()),
                )
            };
            return Some(exchange.run(messages, None).await);
        }
        // Messages serve an ordered call better, unless its data should be relayed.
        let is_mappable = self.contributions().all(|it| it.is_private == 0);
        (own.reduction.is_some() || (plan.method == Method::Relayed && is_mappable)).then_some(())?;
        // Each step would cost a turn on the GPU, where a stage costs none. The CPU is far slower to reduce than to copy.
        let is_managed = || shape.input.and_then(|input| input.allocation()).is_some_and(|it| it.is_managed);
        let is_short = || shape.bytes() < settings::SLICED_STAGE_BYTES.bytes() / 16 && !is_managed();
        let shares_turns =
            self.contributions().filter(|it| it.takes_turns != 0 && it.gpu == own.contribution.gpu).count() > 1;
        let own_stream = || (!(shares_turns && is_short())).then(|| OrderedStream::own(own.engine))?;
        let (is_ordered, stream) = (stream.is_some(), stream.cloned().or_else(own_stream));
        let stream = stream.as_deref().filter(|stream| stream.prepare() == Some(own.engine));
        stream.filter(|_| shares_turns).inspect(|stream| stream.note_shared_gpu());
        let layouts = own.table.iter().flat_map(|table| &table.layouts).cloned().map(Held::Layout);
        steps::run(&self.planner(plan, true), own.reduction, stream, is_ordered, layouts)
            .await
            .inspect(|_| self.count_bytes())
    }

    /// With whether some rank's buffers need steps instead.
    fn plan(&self) -> Option<(Plan, bool)> {
        let (call, engine, mut needs_steps) = (&self.shape.call, self.own.engine, false);
        let (mut members, mut longest) = (ArrayVec::<Member, MOST_RANKS>::new(), 0);
        for slot in self.ranks.iter().map(|rank| rank.slot(self.number)) {
            let theirs = slot.contribution.get();
            // Ranks that disagree are left to the stock module's error.
            let agrees =
                theirs.bytes == self.own.contribution.bytes || !(call.kind.reduces() || call.kind == Kind::Bcast);
            members.push((agrees && theirs.is_by_alltoall == 0).then(|| Member::new(&theirs, slot.used_at.get()))?);
            needs_steps |= theirs.is_ordered != 0 || theirs.is_private != 0;
            longest = longest.max(theirs.bytes);
            if theirs.gpu == engine.info.identity && members.len() != self.shape.group.rank + 1 {
                engine.note_sharer();
            }
        }
        Some((
            Plan::new(call.kind, call.root as usize, longest >= settings::REDUCE_SPLIT.bytes(), &members),
            needs_steps,
        ))
    }

    async fn issue(&self, plan: &Plan, issue: &mut Issue<'_>) -> Report {
        let explain =
            |error: &_| explain!("a collective of {} bytes is not direct: {error}", self.own.contribution.bytes);
        // The ranks of a collective that only copies have followed their default streams already.
        let reducers = if self.messages.is_some() { 0 } else { MOST_RANKS };
        for (rank, (control, _)) in self
            .ranks
            .iter()
            .zip(self.contributions())
            .enumerate()
            .take(reducers)
            .filter(|(_, (_, it))| it.follows_later != 0)
        {
            match rank == self.shape.group.rank && plan.has_one_issuer() {
                true => issue.follow_default_stream(),
                false => until(|| control.has_reached(self.number, Stage::Followed)).await,
            }
        }
        if !self.earlier().all(|after| issue.follow(&after)) {
            for after in self.earlier() {
                ended(node::watch(&after).as_ref()).await;
            }
        }
        let rounds = issue.prepare(&self.planner(plan, false), self.own.reduction).inspect_err(explain).ok();
        let mut meetings = Meetings::new(self.ranks, plan.issuers(), self.shape.group.rank, self.number);
        let mut report = Report { is_whole: rounds.is_some().into(), ..Report::zeroed() };
        for round in 0..rounds.unwrap_or(1) {
            if let Some(last) = issue.completions().last() {
                report.has_failed |= u32::from(!ended(Some(last)).await);
            }
            let can_go_on = report.is_whole != 0 && report.has_failed == 0;
            let may_start =
                if plan.must_start_together() { meetings.meet(can_go_on).await.is_some() } else { can_go_on };
            if !may_start {
                report.is_whole = 0;
                break;
            }
            report.is_whole = issue.start(plan, round).inspect_err(explain).is_ok().into();
            node::flush();
            if let Some((last, earlier)) = issue.completions().split_last() {
                report.last = last.share();
                for completion in earlier {
                    report.has_failed |= u32::from(!ended(Some(completion)).await);
                }
            }
        }
        report
    }

    fn may_touch_own_buffers(&self, plan: &Plan, issuer: usize) -> bool {
        let Some(messages) = self.messages.filter(|_| plan.method == Method::Whole) else { return true };
        let mut issued_for_peers = messages.with_data(if plan.pushes { RECEIVED } else { SENT });
        plan.serves(issuer, self.shape.group.rank)
            || issued_for_peers.any(|message| plan.serves(issuer, message.peer as usize))
    }

    /// Waits until no GPU works on this rank's buffers any more.
    async fn read_reports(&self, plan: &Plan) -> Option<Outcome> {
        let (mut is_whole, mut has_begun, mut has_failed) = (true, false, false);
        for (rank, issuer) in plan.issuers().map(|rank| (rank, &self.ranks[rank])) {
            until(|| issuer.has_reached(self.number, Stage::Reported)).await;
            let report = issuer.slot(self.number).report.get();
            is_whole &= report.is_whole != 0;
            has_failed |= report.has_failed != 0;
            if let Some(last) = report.last.get().filter(|_| self.may_touch_own_buffers(plan, rank)) {
                has_begun = true;
                has_failed |= match node::find(&last) {
                    // The issuer has seen the end, and its flags may have gone with its process.
                    None if issuer.has_reached(self.number, Stage::Left) => {
                        issuer.has_reached(self.number, Stage::Failed)
                    }
                    found => !ended(found.or_else(|| node::watch(&last)).as_ref()).await,
                };
            }
        }
        if has_failed || (!is_whole && has_begun && plan.is_destructive()) {
            warn!(
                "a collective failed on a GPU. Look for an earlier fault; accelerator_ferry_verbose=1 names the call."
            );
            return Some(Err(MPI_ERR_OTHER));
        }
        is_whole.then_some(Ok(()))
    }

    fn move_block_to_front(&self, plan: &Plan) -> Outcome {
        let (rank, block) = (self.shape.group.rank, self.shape.block(self.shape.group.rank));
        let Some(output) = self.shape.output.filter(|_| plan.leaves_block_in_place(rank, &block)) else {
            return Ok(());
        };
        // SAFETY: in place, the buffer holds all blocks.
        let [to, from] =
            [0, block.start].map(|at| unsafe { Data::new(output.address_of(at), block.len(), output.datatype) });
        from.copy_to(&to)
    }
}

/// MPI_Reduce_local, with both buffers on one GPU.
pub async fn reduce_local(shape: &Shape) -> Option<Outcome> {
    let reduction = shape.reduction()?;
    let ((input, _), (output, _)) = (locate(&shape.input?, reduction)?, locate(&shape.output?, reduction)?);
    (input.engine == output.engine && output.engine.kernel(Kernel::Reduce).is_ok()).then_some(())?;
    let args = ReduceArgs::new(reduction, Scan::None, shape.count, [input.address, output.address], [output.address]);
    // SAFETY: both buffers are on that GPU, and the call does not return before the kernel has ended.
    let completion = unsafe { output.engine.queue_reduce(StreamKind::Main, &args, false) }.ok()?;
    node::note_gpu_use(output.engine);
    node::flush();
    stats::DIRECT_COLLECTIVES.add(1);
    Some(if ended(Some(&completion)).await { Ok(()) } else { Err(MPI_ERR_OTHER) })
}
