//! The route from device to device. Each function here returns `None`, with every input intact, if the collective must go
//! another way; all ranks then get that answer.

use super::issue::Issue;
use super::plan::{Contribution, MOST_RANKS, Member, Plan};
use super::series::{Control, Report, Series};
use super::shape::Shape;
use super::slots::{Slots, Stage};
use super::{Pairwise, steps};
use super::{follow, until, wait_for};
use crate::datatype::Elements;
use crate::engine::reduce::{ReduceArgs, Reduction, Scan};
use crate::engine::{Completion, DeviceAddress, Engine, Kernel, SharedCompletion, StreamKind};
use crate::node::{self, EarlierWork, SharedAddress, now};
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::{Group, Kind, Outcome};
use crate::ompi::osc::Data;
use crate::ordered::{self, OrderedStream};
use crate::{explain, settings, stats, warn};
use arrayvec::ArrayVec;
use bytemuck::Zeroable;
use std::cell::Cell;
use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// When this rank left its last direct collective, unless it has waited in MPI since.
static AWAY_SINCE: AtomicU64 = AtomicU64::new(NOT_AWAY);
const NOT_AWAY: u64 = u64::MAX;

/// Belongs in MPI's progress loop.
#[inline]
pub fn note_presence() {
    AWAY_SINCE.store(NOT_AWAY, Relaxed);
}

/// Whether a communicator's collectives go through a series. It is the same on all its ranks.
pub fn serves(group: &Group) -> bool {
    !group.is_inter && !group.spans_nodes && !group.tolerates_faults && (2..=MOST_RANKS).contains(&group.size)
}

/// A buffer that kernels can use, and the bytes that it reaches over.
fn locate(buffer: &Elements, reduction: Option<Reduction>) -> Option<(DeviceAddress, usize)> {
    let bytes = match reduction {
        Some(reduction) => reduction.element().span(buffer.count),
        None => buffer.is_contiguous().then(|| buffer.bytes())?,
    };
    let at = DeviceAddress::locate(buffer.start())?.ok()?;
    at.suits_kernels(bytes).then_some((at, bytes))
}

/// Whether a rank's two buffers suit a collective that only copies.
fn can_copy(shape: &Shape) -> bool {
    let Some((input, output)) = shape.input.zip(shape.output) else { return settings::DIRECT_COPIES.is_on() };
    let fits = match shape.call.kind {
        Kind::Allgather => input.bytes() == shape.bytes(),
        _ => input.bytes() == output.bytes() && input.address != output.address,
    };
    fits && settings::DIRECT_COPIES.is_on()
}

/// A rank that has been away has probably run a kernel. The last to come is also the one that can start a non-blocking
/// collective at once.
fn returned_at() -> Option<u64> {
    let since = Some(AWAY_SINCE.load(Relaxed)).filter(|since| *since != NOT_AWAY)?;
    Some(now()).filter(|time| time.saturating_sub(since) > settings::ABSENCE_US.get())
}

/// This rank's side of a collective.
struct Own {
    engine: &'static Engine,
    reduction: Option<Reduction>,
    contribution: Contribution,
    used_at: u64,
}

impl Own {
    fn new(series: &Series, shape: &Shape, earlier: &OnceCell<EarlierWork>, is_ordered: bool) -> Option<Own> {
        let reduction =
            if shape.call.kind.reduces() { Some(shape.reduction()?) } else { can_copy(shape).then_some(None)? };
        let find = |buffer: &Option<Elements>| buffer.as_ref().map_or(Some(None), |it| locate(it, reduction).map(Some));
        let (input, output) = (find(&shape.input)?, find(&shape.output)?);
        let engine = Some(input.or(output)?.0.engine).filter(|engine| engine.runtime.ipc().is_ok())?;
        let (process, is_private) = (node::own()?, Cell::new(false));
        let share = |buffer: Option<(DeviceAddress, usize)>| {
            let Some((at, bytes)) = buffer else { return Some(SharedAddress::nowhere(process.key())) };
            Some(node::share(&at))
                .filter(|_| settings::IPC.is_on() && at.engine == engine)
                .inspect(|shared| is_private.update(|it| it || !shared.can_be_mapped(bytes)))
        };
        let (input, output, returned_at) = (share(input)?, share(output)?, returned_at());
        // The rank that will probably issue saves the look at its default stream, by launching behind that.
        let is_likely_issuer = series.was_sole_issuer.load(Relaxed) && !(engine.takes_turns() && returned_at.is_some());
        let can_launch_behind =
            || EarlierWork::is_awaited() && engine.has_loaded(Kernel::Reduce) && !settings::COMPUTE_UNITS.is_on();
        // Steps have a kernel of their own, and follow the default stream on the host.
        let reduces_at_once = reduction.filter(|_| !is_ordered && !is_private.get());
        let follows_later =
            reduces_at_once.is_some() && earlier.get().is_none() && is_likely_issuer && can_launch_behind();
        let earlier = (!follows_later).then(|| earlier.get_or_init(|| EarlierWork::on([engine])));
        // Any rank may come to issue, and none should keep the others waiting while it loads the kernel.
        let _ = reduces_at_once.and(earlier).and_then(EarlierWork::outcome).map(|_| engine.kernel(Kernel::Reduce));
        // A copy would not gain from starting early, and a time-sliced GPU should be left to the rank that finishes last.
        let after = earlier.and_then(EarlierWork::completion).filter(|_| reduction.is_some() && !engine.takes_turns());
        let contribution = Contribution {
            bytes: shape.bytes(),
            gpu: engine.info.identity,
            takes_turns: engine.takes_turns().into(),
            is_by_alltoall: 0,
            follows_later: follows_later.into(),
            is_ordered: is_ordered.into(),
            is_private: is_private.get().into(),
            after: after.unwrap_or_else(Zeroable::zeroed),
            input,
            output,
        };
        Some(Own {
            engine,
            reduction,
            contribution,
            used_at: returned_at.unwrap_or_else(|| process.gpu_used_at.0.load(Relaxed)),
        })
    }
}

/// Whether the work succeeded. `None` counts as a failure.
fn ended(completion: Option<&Completion>) -> impl Future<Output = bool> {
    wait_for(move || completion.map_or(Some(false), Completion::outcome))
}

/// Takes the series' next number when it is first polled. A rank that `is_for_stock` passes. The `earlier` work of a
/// blocking call may be left for this to find.
pub async fn run(
    series: &Series,
    shape: &Shape,
    is_for_stock: bool,
    earlier: &OnceCell<EarlierWork>,
    stream: Option<&Arc<OrderedStream>>,
) -> Option<Outcome> {
    let _expected = stream.map(|_| ordered::expect());
    let number = series.take_number();
    let mut own = if is_for_stock { None } else { Own::new(series, shape, earlier, stream.is_some()) };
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
    let (Some(own), Some(ranks)) = (&own, ranks) else {
        series.pass(number);
        return None;
    };
    let control = wait_for(|| series.try_post(number, &own.contribution, own.used_at, ranks)).await;
    let outcome = Collective { series, shape, own, control, ranks, number }.run(earlier, stream).await;
    control.advance(number, if matches!(outcome, Some(Err(_))) { Stage::Failed } else { Stage::Left });
    AWAY_SINCE.store(now(), Relaxed);
    if outcome.is_some() {
        stats::DIRECT_COLLECTIVES.add(1);
        stats::IPC_BYTES.add(shape.input.iter().chain(&shape.output).map(Elements::bytes).sum());
    }
    outcome
}

/// One for which this rank has posted.
struct Collective<'a> {
    series: &'a Series,
    shape: &'a Shape,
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
        self.contributions().filter_map(|contribution| contribution.after.get())
    }

    async fn run(&self, earlier: &OnceCell<EarlierWork>, stream: Option<&Arc<OrderedStream>>) -> Option<Outcome> {
        for rank in self.ranks {
            wait_for(|| rank.has_posted(self.number)).await.then_some(())?;
        }
        let ((plan, needs_steps), rank, mut followed) = (self.plan()?, self.shape.group.rank, Ok(()));
        if needs_steps {
            let followed = follow(earlier.get_or_init(|| EarlierWork::on([self.own.engine]))).await;
            return Some(self.run_without_mappings(stream).await?.and(followed));
        }
        let is_sole_issuer = plan.has_one_issuer() && plan.issues(rank);
        self.own.reduction.inspect(|_| self.series.was_sole_issuer.store(is_sole_issuer, Relaxed));
        if self.own.contribution.follows_later != 0 && !is_sole_issuer {
            followed = follow(&EarlierWork::on([self.own.engine])).await;
            self.control.advance(self.number, Stage::Followed);
        }
        let mut issue = plan.issues(rank).then(|| Issue::new(self.own.engine, self.shape, &plan, self.own.reduction));
        if let Some(issue) = &mut issue {
            self.control.slot(self.number).report.set(self.issue(&plan, issue).await);
            self.control.advance(self.number, Stage::Reported);
        }
        self.series.clear_slot_after(self.number, self.ranks);
        let outcome = self.read_reports(&plan).await;
        if self.earlier().any(|after| node::find(&after).is_some_and(|found| found.flags().has_failed())) {
            followed = Err(MPI_ERR_OTHER);
        }
        Some(outcome?.and(followed).and_then(|()| self.move_block_to_front(&plan)))
    }

    /// For a collective that is ordered, or has a buffer that cannot be mapped.
    async fn run_without_mappings(&self, stream: Option<&Arc<OrderedStream>>) -> Option<Outcome> {
        let Collective { shape, own, ranks, number, .. } = *self;
        let Some(reduction) = own.reduction else {
            // SAFETY: the call is valid, and blocks until this has ended.
            return Some(unsafe { Pairwise::new(&shape.call, shape.group, number, None) }.run().await);
        };
        // Each step would cost a turn on the GPU, where a stage costs none. The CPU is far slower to reduce than to copy.
        let is_short = shape.bytes() < settings::SLICED_STAGE_BYTES.bytes() / 16;
        let shares_turns =
            self.contributions().filter(|it| it.takes_turns != 0 && it.gpu == own.contribution.gpu).count() > 1;
        let own_stream = || (!(is_short && shares_turns)).then(|| OrderedStream::own(own.engine))?;
        let (is_ordered, stream) = (stream.is_some(), stream.cloned().or_else(own_stream));
        let stream = stream.as_deref().filter(|stream| stream.prepare() == Some(own.engine));
        steps::run(shape, reduction, ranks, number, stream, is_ordered).await
    }

    /// With whether some rank's buffers need steps instead.
    fn plan(&self) -> Option<(Plan, bool)> {
        let (call, bytes, mut needs_steps) = (&self.shape.call, self.own.contribution.bytes, false);
        let mut members = ArrayVec::<Member, MOST_RANKS>::new();
        for slot in self.ranks.iter().map(|rank| rank.slot(self.number)) {
            let theirs = slot.contribution.get();
            needs_steps |= theirs.is_ordered != 0 || theirs.is_private != 0;
            members.push(
                (theirs.bytes == bytes && theirs.is_by_alltoall == 0)
                    .then(|| Member::new(&theirs, slot.used_at.get()))?,
            );
        }
        Some((Plan::new(call.kind, call.root as usize, bytes >= settings::REDUCE_SPLIT.bytes(), &members), needs_steps))
    }

    async fn issue(&self, plan: &Plan, issue: &mut Issue<'_>) -> Report {
        let explain = |error: &_| explain!("a collective of {} bytes is not direct: {error}", self.shape.bytes());
        for (rank, (control, _)) in
            self.ranks.iter().zip(self.contributions()).enumerate().filter(|(_, (_, it))| it.follows_later != 0)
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
        let is_whole = issue.prepare(self.contributions()).inspect_err(explain).is_ok()
            && (!plan.must_start_together() || self.are_all_ready(plan).await)
            && issue.start().inspect_err(explain).is_ok();
        node::flush();
        let mut report = Report { is_whole: is_whole.into(), ..Report::zeroed() };
        if let Some((last, earlier)) = issue.completions().split_last() {
            report.last = last.share();
            for completion in earlier {
                report.has_failed |= u32::from(!ended(Some(completion)).await);
            }
        }
        report
    }

    async fn are_all_ready(&self, plan: &Plan) -> bool {
        self.control.advance(self.number, Stage::Ready);
        for issuer in plan.issuers().map(|rank| &self.ranks[rank]) {
            until(|| issuer.has_reached(self.number, Stage::Ready)).await;
            if issuer.has_reached(self.number, Stage::Reported) && issuer.slot(self.number).report.get().is_whole == 0 {
                return false;
            }
        }
        true
    }

    /// Waits until no GPU works on the collective any more.
    async fn read_reports(&self, plan: &Plan) -> Option<Outcome> {
        let (mut is_whole, mut has_begun, mut has_failed) = (true, false, false);
        for issuer in plan.issuers().map(|rank| &self.ranks[rank]) {
            until(|| issuer.has_reached(self.number, Stage::Reported)).await;
            let report = issuer.slot(self.number).report.get();
            is_whole &= report.is_whole != 0;
            has_failed |= report.has_failed != 0;
            if let Some(last) = report.last.get() {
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
    let ((input, _), (output, _)) = (locate(&shape.input?, Some(reduction))?, locate(&shape.output?, Some(reduction))?);
    (input.engine == output.engine && output.engine.kernel(Kernel::Reduce).is_ok()).then_some(())?;
    let args = ReduceArgs::new(reduction, Scan::None, shape.count, [input.address, output.address], [output.address]);
    // SAFETY: both buffers are on that GPU, and the call does not return before the kernel has ended.
    let completion = unsafe { output.engine.queue_reduce(StreamKind::Main, &args) }.ok()?;
    node::note_gpu_use(output.engine);
    node::flush();
    stats::DIRECT_COLLECTIVES.add(1);
    Some(if ended(Some(&completion)).await { Ok(()) } else { Err(MPI_ERR_OTHER) })
}
