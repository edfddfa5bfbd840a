//! What this rank brings to a direct collective.

use super::messages::{Messages, RECEIVED, SENT};
use super::plan::{Contribution, Operands};
use super::planner::partials_bytes;
use super::series::Series;
use super::shape::Shape;
use super::table::Table;
use crate::datatype::Elements;
use crate::device::links::{Link, Links};
use crate::engine::reduce::{Reduction, Scan};
use crate::engine::{Block, DeviceAddress, Engine, Kernel};
use crate::node::{self, EarlierWork, Lifetime, now};
use crate::ordered::OrderedStream;
use crate::settings;
use bytemuck::Zeroable;
use std::cell::OnceCell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// When this rank left its last direct collective, unless it has waited in MPI since.
static AWAY_SINCE: AtomicU64 = AtomicU64::new(NOT_AWAY);
const NOT_AWAY: u64 = u64::MAX;

/// Belongs in MPI's progress loop.
#[inline]
pub fn note_presence() {
    AWAY_SINCE.store(NOT_AWAY, Relaxed);
}

pub(super) fn note_leaving() {
    AWAY_SINCE.store(now(), Relaxed);
}

/// A rank that has been away has probably run a kernel. The last to come is also the one that can start a non-blocking
/// collective at once.
fn returned_at() -> Option<u64> {
    let since = Some(AWAY_SINCE.load(Relaxed)).filter(|since| *since != NOT_AWAY)?;
    Some(now()).filter(|time| time.saturating_sub(since) > settings::ABSENCE_US.get())
}

/// A buffer of a reduction that kernels can use, and the bytes that it reaches over.
pub(super) fn locate(buffer: &Elements, reduction: Reduction) -> Option<(DeviceAddress, usize)> {
    let (at, bytes) = (DeviceAddress::locate(buffer.start())?.ok()?, reduction.element().span(buffer.count));
    at.suits_kernels(bytes).then_some((at, bytes))
}

fn lifetime_on(stream: Option<&OrderedStream>) -> Lifetime {
    Lifetime::of_call(stream.is_some_and(|stream| stream.is_capturing().unwrap_or(true)))
}

pub(super) struct Own {
    pub engine: &'static Engine,
    pub reduction: Option<Reduction>,
    pub contribution: Contribution,
    pub operands: Option<Operands>,
    pub used_at: u64,
    pub table: Option<Table>,
    _partials: Option<Block>,
}

impl Own {
    fn new(engine: &'static Engine, bytes: usize, is_ordered: bool, returned_at: Option<u64>) -> Option<Own> {
        let process = node::own().filter(|_| settings::IPC.is_on() && engine.runtime.ipc().is_ok())?;
        let contribution = Contribution {
            bytes,
            gpu: engine.info.identity,
            takes_turns: engine.would_take_turns().into(),
            is_ordered: is_ordered.into(),
            links: if bytes >= settings::REDUCE_SPLIT.bytes() { engine.links() } else { Links::default() },
            ..Contribution::zeroed()
        };
        let used_at = returned_at.unwrap_or_else(|| process.gpu_used_at.0.load(Relaxed));
        Some(Own { engine, reduction: None, contribution, operands: None, used_at, table: None, _partials: None })
    }

    pub fn of_messages(
        series: &Series,
        messages: &Messages,
        earlier: &OnceCell<EarlierWork>,
        stream: Option<&OrderedStream>,
    ) -> Option<Own> {
        let table =
            Table::new(messages, series.kept.as_ref().and_then(|kept| kept.table.lock().take()), lifetime_on(stream))?;
        let bytes = messages.all().map(|message| message.data.bytes()).max().unwrap_or(0);
        let mut own = Own::new(table.engine.or_else(Engine::any_in_use)?, bytes, stream.is_some(), returned_at())?;
        // A copy would not gain from starting early, so the host follows this before it posts.
        earlier.get_or_init(|| EarlierWork::on(table.engine));
        own.contribution = Contribution {
            is_private: (table.is_private || messages.is_replacing).into(),
            has_data: [SENT, RECEIVED].map(|side| messages.with_data(side).next().is_some().into()),
            table: table.shared,
            ..own.contribution
        };
        Some(Own { table: Some(table), ..own })
    }

    pub fn of_reduction(
        series: &Series,
        shape: &Shape,
        earlier: &OnceCell<EarlierWork>,
        stream: Option<&OrderedStream>,
    ) -> Option<Own> {
        let (reduction, returned_at, is_ordered) = (shape.reduction()?, returned_at(), stream.is_some());
        let find = |buffer: &Option<Elements>| buffer.as_ref().map_or(Some(None), |it| locate(it, reduction).map(Some));
        let (input, output) = (find(&shape.input)??, find(&shape.output)?);
        let engine = Some(input.0.engine).filter(|engine| output.is_none_or(|(at, _)| at.engine == *engine))?;
        let mut own = Own::new(engine, shape.bytes(), is_ordered, returned_at)?;
        let is_in_place = output.is_some_and(|(at, _)| at.address == input.0.address);
        // A partial result would round a short float twice.
        let may_relay =
            own.contribution.links.kind() == Link::Pcie && shape.group.size >= 4 && shape.scan() == Scan::None;
        let may_relay = may_relay
            && !(is_ordered || reduction.element().is_short_float() || (is_in_place && shape.call.kind.scatters()));
        let partials = may_relay.then(|| engine.scratch(partials_bytes())).flatten();
        let room =
            partials.as_ref().and_then(|block| Some((DeviceAddress::locate(block.address())?.ok()?, partials_bytes())));
        let (mut is_private, lifetime) = (false, lifetime_on(stream));
        let operands = own.operands.insert(Zeroable::zeroed());
        for (place, buffer) in operands.iter_mut().zip([Some(input), output.filter(|_| !is_in_place), room]) {
            let Some((at, bytes)) = buffer else { continue };
            *place = node::share_for(&at, bytes, lifetime);
            is_private |= !place.can_be_mapped(bytes);
        }
        if is_in_place {
            // An issuer needs both in one mapping, though the output may be shorter.
            operands[1] = operands[0];
        }
        // The rank that will probably issue saves the look at its default stream, by launching behind that.
        let is_likely_issuer = series.was_sole_issuer.load(Relaxed) && !(engine.takes_turns() && returned_at.is_some());
        let can_launch_behind =
            || EarlierWork::is_awaited() && engine.has_loaded(Kernel::Reduce) && !settings::COMPUTE_UNITS.is_on();
        // Steps have a kernel of their own, and follow the default stream on the host.
        let reduces_at_once = !is_ordered && !is_private;
        let follows_later = reduces_at_once && earlier.get().is_none() && is_likely_issuer && can_launch_behind();
        let earlier = (!follows_later).then(|| earlier.get_or_init(|| EarlierWork::on([engine])));
        // Any rank may come to issue, and none should keep the others waiting while it loads the kernel.
        let _ =
            earlier.filter(|_| reduces_at_once).and_then(EarlierWork::outcome).map(|_| engine.kernel(Kernel::Reduce));
        own.contribution = Contribution {
            follows_later: follows_later.into(),
            is_private: is_private.into(),
            is_in_place: is_in_place.into(),
            has_partials: room.is_some().into(),
            has_data: [1, output.is_some().into()],
            // A time-sliced GPU should be left to the rank that finishes last.
            after: earlier
                .and_then(EarlierWork::completion)
                .filter(|_| !engine.takes_turns())
                .unwrap_or_else(Zeroable::zeroed),
            ..own.contribution
        };
        Some(Own { reduction: Some(reduction), _partials: partials, ..own })
    }
}
