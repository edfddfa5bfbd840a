//! The routes of the collectives that only move data.

use super::communicator::Communicator;
use super::movement;
use super::tasks::{Operation, block_on, give_request, spawn_unrequested};
use crate::collective::messages::Messages;
use crate::collective::pairwise::Exchange;
use crate::collective::{Series, Shape, direct, wait_for};
use crate::device::{self, KnownHost};
use crate::node::EarlierWork;
use crate::ompi::coll::{Call, Form, Group, Kind, Outcome, OwnRequest, Retained};
use crate::ompi::pieces::TagUse;
use crate::ordered::OrderedStream;
use crate::{settings, stats};
use std::cell::OnceCell;
use std::ffi::c_int;
use std::sync::{Arc, OnceLock};

/// A non-blocking or persistent call that may be direct.
struct Deferred {
    shape: Shape,
    messages: Messages,
    series: Arc<Series>,
    /// Set before the call that starts it returns.
    stock: OnceLock<Outcome<movement::Deferred>>,
    _comm: Retained,
}

struct Ordered {
    shape: Shape,
    messages: Messages,
    /// For a call whose data may be relayed.
    series: Option<Arc<Series>>,
    stream: Arc<OrderedStream>,
    tag: c_int,
    _comm: Retained,
}

// SAFETY: Open MPI's handles are not tied to a thread, and only one run is under way at a time.
unsafe impl Send for Deferred {}
// SAFETY: as for `Send`.
unsafe impl Sync for Deferred {}
// SAFETY: as for `Deferred`.
unsafe impl Send for Ordered {}
// SAFETY: likewise.
unsafe impl Sync for Ordered {}

impl Operation for Deferred {
    async fn run(&self) -> Outcome {
        let earlier = OnceCell::from(self.messages.earlier_work());
        if let Some(outcome) = direct::run(&self.series, &self.shape, Some(&self.messages), false, &earlier, None).await
        {
            return outcome;
        }
        let stock = wait_for(|| self.stock.get()).await.as_ref().map_err(|error| *error)?;
        stock.run_after(earlier.get_or_init(EarlierWork::default)).await
    }
}

impl Operation for Ordered {
    async fn run(&self) -> Outcome {
        let (Ordered { shape, messages, series, stream, tag, .. }, earlier) =
            (self, OnceCell::from(EarlierWork::default()));
        if let Some(series) = series
            && let Some(outcome) = direct::run(series, shape, Some(messages), false, &earlier, Some(stream)).await
        {
            return outcome;
        }
        // SAFETY: the promise to `order_copies`.
        let outcome = unsafe { Exchange::new(shape.call.comm, *tag) }.run(messages, Some(stream)).await;
        stats::DIRECT_COLLECTIVES
            .add((stats::is_counting() && messages.all().all(|it| it.data.allocation().is_some())).into());
        outcome
    }
}

impl Communicator {
    /// `None` leaves the call to the stock module. `known` must be dropped within the call.
    ///
    /// # Safety
    /// As for `handle`.
    #[inline(always)]
    pub(super) unsafe fn serve_copies(
        &self,
        call: &Call,
        group: Group,
        form: Form,
        known: &mut KnownHost,
    ) -> Option<Outcome> {
        // SAFETY: the caller's promise.
        let buffers = unsafe { call.buffers(group) };
        let is_host = buffers.iter().flatten().all(|blocks| blocks.is_on_host(known));
        if direct::serves(&group) {
            // A rank without data must not turn the others away.
            let is_idle = || {
                let may_differ = call.kind > Kind::Alltoall && !matches!(call.kind, Kind::Gather | Kind::Scatter);
                may_differ
                    && device::has_met_a_buffer()
                    && buffers.iter().flatten().all(|it| it.iter().next().is_none())
            };
            let peers = || buffers.iter().flatten().map(|blocks| blocks.count).max().unwrap_or(0);
            let can_fall_back = || {
                matches!(form, Form::Blocking)
                    || (self.stock.can_start_late(call.kind, form) && OwnRequest::suits(call.kind, peers()))
            };
            let takes_part = (!is_host || is_idle()) && settings::DIRECT_COPIES.is_on() && can_fall_back();
            let series = self.series_for(group, form, takes_part);
            if let Some(series) = series.as_ref().filter(|_| takes_part)
// SAFETY: the caller's promise.
&& let Some(outcome) = unsafe { self.try_direct(call, group, form, series) }
            {
                return Some(outcome);
            }
            if let Some(series) = series.filter(|series| !takes_part && !series.try_pass()) {
                spawn_unrequested(series.into_owned().pass_later());
            }
        }
        // SAFETY: likewise.
        (!is_host).then(|| unsafe { movement::serve(&self.stock, call, group, form, &buffers) }.transpose())?
    }

    /// # Safety
    /// As for `handle`.
    #[inline(never)]
    unsafe fn try_direct(&self, call: &Call, group: Group, form: Form, series: &Arc<Series>) -> Option<Outcome> {
        // SAFETY: the caller's promise.
        unsafe {
            let (shape, messages) = (Shape::new(call, group), Messages::new(call, group));
            if let Form::Blocking = form {
                return block_on(direct::run(series, &shape, Some(&messages), false, &OnceCell::new(), None));
            }
            let deferred = Arc::new(Deferred {
                shape,
                messages,
                series: series.clone(),
                stock: OnceLock::new(),
                _comm: Retained::new(call.comm),
            });
            let outcome = give_request(call.comm, form, Arc::clone(&deferred));
            // The fallback costs microseconds, which pass while the GPU works. Its failure counts only if it is needed.
            deferred.stock.get_or_init(|| movement::Deferred::prepare(&self.stock, call, group, form));
            Some(outcome)
        }
    }

    /// # Safety
    /// As for `handle`, on one node.
    pub(super) unsafe fn order_copies(
        &self,
        call: &Call,
        group: Group,
        form: Form,
        stream: Arc<OrderedStream>,
    ) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe {
            let may_relay =
                group.size > 2 && call.shared_bytes(group).is_some_and(|bytes| bytes >= settings::REDUCE_SPLIT.bytes());
            let series =
                may_relay.then(|| self.series_for(group, form, true)).flatten().map(|series| series.into_owned());
            let (shape, messages, tag) =
                (Shape::new(call, group), Messages::new(call, group), self.next_tag(TagUse::Ordered, form));
            let ordered = Ordered { shape, messages, series, stream, tag, _comm: Retained::new(call.comm) };
            match form {
                Form::Blocking => block_on(ordered.run()),
                _ => give_request(call.comm, form, Arc::new(ordered)),
            }
        }
    }
}
