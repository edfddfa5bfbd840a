//! The route from device to device. Each function here returns `None`, with every input intact, if the collective must go
//! another way; all ranks then get that answer.

use super::issue::Issue;
use super::lane::{Lane, Post, Report, Seat, Stage};
use super::plan::{MOST_RANKS, Member, Offer, Plan};
use super::shape::Shape;
use super::{until, wait_for};
use crate::datatype::Elements;
use crate::device::reduce::{Fold, ReduceArgs, Reducer, Reduction};
use crate::device::{Gpu, Status};
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::{Group, Kind, Outcome, mpi};
use crate::transport::{
    Completion, DeviceAddress, EarlierWork, Node, SharedAddress, Watch, now, takes_turns, with_node,
};
use crate::{explain, settings, stats, warn};
use arrayvec::ArrayVec;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// When this rank left its last direct collective, unless it has waited in MPI since.
static AWAY_SINCE: AtomicU64 = AtomicU64::new(NOT_AWAY);
const NOT_AWAY: u64 = u64::MAX;

/// Belongs in MPI's progress loop.
#[inline]
pub fn note_presence() {
    AWAY_SINCE.store(NOT_AWAY, Relaxed);
}

/// Whether a communicator's collectives go through a lane. It is the same on all its ranks.
pub fn serves(group: &Group) -> bool {
    !group.is_inter && !group.spans_nodes && !group.tolerates_faults && (2..=MOST_RANKS).contains(&group.size)
}

pub fn reduction_of(shape: &Shape) -> Option<Reduction> {
    mpi().reduction(shape.call.op, shape.call.datatype.0)
}

/// A buffer that lies within one device allocation, and the bytes that it reaches over.
fn locate(buffer: &Elements, reduction: Option<Reduction>) -> Option<(DeviceAddress, usize)> {
    let bytes = match reduction {
        Some(reduction) => reduction.element().span(buffer.count),
        None => buffer.is_contiguous().then(|| buffer.bytes())?,
    };
    let at = DeviceAddress::locate(buffer.start())?.ok()?;
    at.allocation.contains(at.address, bytes).then_some((at, bytes))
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
fn gpu_used_at(node: &mut Node) -> u64 {
    let since = Some(AWAY_SINCE.load(Relaxed)).filter(|since| *since != NOT_AWAY);
    let returned_at =
        since.and_then(|since| Some(now()).filter(|time| time.saturating_sub(since) > settings::ABSENCE_US.get()));
    returned_at.unwrap_or_else(|| node.gpu_used_at(node.key()))
}

/// This rank's side of a collective.
struct Own {
    gpu: &'static Gpu,
    reduction: Option<Reduction>,
    offer: Offer,
    used_at: u64,
}

impl Own {
    fn new(shape: &Shape, earlier: &EarlierWork) -> Option<Own> {
        let reduction =
            if shape.call.kind.reduces() { Some(reduction_of(shape)?) } else { can_copy(shape).then_some(None)? };
        let find = |buffer: &Option<Elements>| buffer.as_ref().map_or(Some(None), |it| locate(it, reduction).map(Some));
        let (input, output) = (find(&shape.input)?, find(&shape.output)?);
        let gpu = Some(input.or(output)?.0.gpu).filter(|gpu| gpu.runtime.shares_memory())?;
        // Any rank may come to issue, and none should keep the others waiting while it loads the kernel.
        let _ = reduction.filter(|_| earlier.outcome().is_some()).map(|_| Reducer::on(gpu));
        // A copy would not gain from starting early, and a time-sliced GPU should be left to the rank that finishes last.
        let after = earlier.completion().filter(|_| reduction.is_some() && !takes_turns(gpu));
        with_node(|node| {
            let (used_at, nowhere) = (gpu_used_at(node), SharedAddress::nowhere(node.key()));
            let mut share = |buffer: Option<(DeviceAddress, usize)>| {
                let Some((at, bytes)) = buffer else { return Some(nowhere) };
                Some(node.share(&at)).filter(|shared| shared.can_be_mapped(bytes) && std::ptr::eq(at.gpu, gpu))
            };
            let (input, output, takes_turns) = (share(input)?, share(output)?, takes_turns(gpu));
            let offer =
                Offer { bytes: shape.bytes(), gpu: gpu.info.identity, takes_turns, folds: false, after, input, output };
            Some(Own { gpu, reduction, offer, used_at })
        })?
    }
}

/// Whether the work succeeded.
fn ended(completion: &Completion) -> impl Future<Output = bool> {
    ended_on(with_node(|node| node.watch(completion)).flatten())
}

fn ended_on(watched: Option<Watch>) -> impl Future<Output = bool> {
    wait_for(move || match watched.as_ref().map_or(Status::Failed, Watch::status) {
        Status::Pending => None,
        status => Some(status == Status::Done),
    })
}

/// Takes the lane's next number when it is first polled. A rank that `is_for_stock` passes.
pub async fn run(lane: &Lane, shape: &Shape, is_for_stock: bool, earlier: &EarlierWork) -> Option<Outcome> {
    let number = lane.take_number();
    let mut own = if is_for_stock { None } else { Own::new(shape, earlier) };
    if let Some(waiting) = own.as_mut().filter(|own| own.offer.after.is_none() && earlier.outcome() != Some(true)) {
        let has_ended_well = wait_for(|| earlier.outcome()).await;
        waiting.used_at = now();
        own = own.filter(|_| has_ended_well);
    }
    until(|| lane.is_turn_of(number)).await;
    let seats = if own.is_some() { wait_for(|| lane.seats()).await } else { None };
    let (Some(own), Some(seats)) = (&own, seats) else {
        lane.pass(number);
        return None;
    };
    let post = wait_for(|| lane.try_post(number, &own.offer, own.used_at, seats)).await;
    let outcome = Meeting { lane, shape, own, seats, number }.hold().await;
    post.advance(if matches!(outcome, Some(Err(_))) { Stage::Failed } else { Stage::Left });
    AWAY_SINCE.store(now(), Relaxed);
    if outcome.is_some() {
        stats::DIRECT_COLLECTIVES.add(1);
        stats::IPC_BYTES.add(shape.input.iter().chain(&shape.output).map(Elements::bytes).sum());
    }
    outcome
}

/// A collective for which this rank has posted.
struct Meeting<'a> {
    lane: &'a Lane,
    shape: &'a Shape,
    own: &'a Own,
    seats: &'a [Seat],
    number: u64,
}

impl Meeting<'_> {
    fn post_of(&self, rank: usize) -> &Post {
        self.seats[rank].post(self.number)
    }

    fn offers(&self) -> impl Iterator<Item = Offer> {
        self.seats.iter().map(|seat| seat.post(self.number).offer.get())
    }

    async fn hold(&self) -> Option<Outcome> {
        for seat in self.seats {
            wait_for(|| seat.has_posted(self.number)).await.then_some(())?;
        }
        let (plan, rank) = (self.plan()?, self.shape.group.rank);
        let mut issue = plan.issues(rank).then(|| Issue::new(self.own.gpu, self.shape, &plan, self.own.reduction));
        if let Some(issue) = &mut issue {
            self.post_of(rank).report.set(self.issue(&plan, issue).await);
            self.post_of(rank).advance(Stage::Reported);
        }
        self.lane.clear_place_after(self.number, self.seats);
        let outcome = self.hear_reports(&plan).await;
        issue.and_then(|issue| with_node(|node| issue.release(node)));
        let has_failed = |after| with_node(|node| node.find(&after)).flatten().is_some_and(|watch| watch.has_failed());
        let followed =
            if self.offers().filter_map(|offer| offer.after).any(has_failed) { Err(MPI_ERR_OTHER) } else { Ok(()) };
        Some(outcome?.and(followed).and_then(|()| self.move_block_to_front(&plan)))
    }

    fn plan(&self) -> Option<Plan> {
        let (call, bytes) = (&self.shape.call, self.own.offer.bytes);
        let mut members = ArrayVec::<Member, MOST_RANKS>::new();
        for post in self.seats.iter().map(|seat| seat.post(self.number)) {
            let offer = post.offer.get();
            members.push((offer.bytes == bytes && !offer.folds).then(|| Member::new(&offer, post.used_at.get()))?);
        }
        Some(Plan::new(call.kind, call.root as usize, bytes >= settings::REDUCE_SPLIT.bytes(), &members))
    }

    async fn issue(&self, plan: &Plan, issue: &mut Issue<'_>) -> Report {
        let succeeded = |done: Option<crate::device::Result<()>>| {
            let explain = |error: &_| explain!("a collective of {} bytes is not direct: {error}", self.shape.bytes());
            done.is_some_and(|done| done.inspect_err(explain).is_ok())
        };
        let earlier = || self.offers().filter_map(|offer| offer.after);
        if earlier().next().is_some() && with_node(|node| issue.follow(node, earlier())) != Some(true) {
            for completion in earlier() {
                ended(&completion).await;
            }
        }
        let is_whole = if plan.must_start_together() {
            succeeded(with_node(|node| issue.prepare(node, self.offers())))
                && self.are_all_ready(plan).await
                && succeeded(with_node(|node| issue.start(node)))
        } else {
            succeeded(with_node(|node| issue.prepare(node, self.offers()).and_then(|()| issue.start(node))))
        };
        let mut report = Report { is_whole, ..Report::default() };
        if let Some((last, earlier)) = issue.completions().split_last() {
            report.last = Some(*last);
            for completion in earlier {
                report.has_failed |= !ended(completion).await;
            }
        }
        report
    }

    async fn are_all_ready(&self, plan: &Plan) -> bool {
        self.post_of(self.shape.group.rank).advance(Stage::Ready);
        for post in plan.issuers().map(|rank| self.post_of(rank)) {
            until(|| post.has_reached(Stage::Ready)).await;
            if post.has_reached(Stage::Reported) && !post.report.get().is_whole {
                return false;
            }
        }
        true
    }

    /// Waits until no GPU works on the collective any more.
    async fn hear_reports(&self, plan: &Plan) -> Option<Outcome> {
        let (mut is_whole, mut has_begun, mut has_failed) = (true, false, false);
        for post in plan.issuers().map(|rank| self.post_of(rank)) {
            until(|| post.has_reached(Stage::Reported)).await;
            let report = post.report.get();
            is_whole &= report.is_whole;
            has_failed |= report.has_failed;
            if let Some(last) = &report.last {
                has_begun = true;
                has_failed |= match with_node(|node| node.find(last)).flatten() {
                    // The issuer has seen the end, and its board may have gone with its session.
                    None if post.has_reached(Stage::Left) => post.has_reached(Stage::Failed),
                    None => !ended(last).await,
                    board => !ended_on(board).await,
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
        unsafe { self.shape.call.copy(output.address, output.address_of(block.start), block.len()) }
    }
}

/// MPI_Reduce_local, with both buffers on one GPU.
pub async fn reduce_local(shape: &Shape) -> Option<Outcome> {
    let reduction = reduction_of(shape)?;
    let ((input, _), (output, _)) = (locate(&shape.input?, Some(reduction))?, locate(&shape.output?, Some(reduction))?);
    let reducer = Reducer::on(output.gpu).ok().filter(|_| std::ptr::eq(input.gpu, output.gpu))?;
    let args = ReduceArgs::new(reduction, Fold::Total, shape.count, [input.address, output.address], [output.address]);
    // SAFETY: both buffers are on that GPU, and the call does not return before the kernel has ended.
    let launch = |stream| unsafe { reducer.launch(&args, stream) };
    let completion = with_node(|node| node.enqueue(output.gpu, launch))?.ok()?;
    stats::DIRECT_COLLECTIVES.add(1);
    Some(if ended(&completion).await { Ok(()) } else { Err(MPI_ERR_OTHER) })
}
