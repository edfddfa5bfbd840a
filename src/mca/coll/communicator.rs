//! The collectives of one communicator: the choice of route, in each of the three forms.

use super::ordered;
use super::tasks::{Operation, block_on, give_request, spawn_unrequested};
use crate::collective::alltoall::ByAlltoall;
use crate::collective::nodes;
use crate::collective::pairwise::wait_for_stream;
use crate::collective::staged::Staged;
use crate::collective::{Series, Shape, SharedControl, direct, follow, wait_for};
use crate::datatype::Elements;
use crate::device::KnownHost;
use crate::engine::reduce::{Element, Reduction};
use crate::mca::component;
use crate::mca::keys::{self, Keys};
use crate::node::{self, EarlierWork, has_shared_large};
use crate::ompi::abi::SUCCESS;
use crate::ompi::coll::mpi;
use crate::ompi::coll::{
    Call, Form, Group, Kind, Outcome, OwnCounts, PROC_NULL, Retained, Stock, StockRequest, checked,
};
use crate::ompi::datatype::Type;
use crate::ompi::osc::ERR_TYPE;
use crate::ompi::pieces::{TagUse, collective_tag};
use crate::ordered::OrderedStream;
use crate::warn;
use crate::{device, settings};
use bytemuck::Pod;
use bytemuck::Zeroable;
use std::borrow::Cow;
use std::cell::OnceCell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

#[derive(Default)]
pub(super) struct NodeMap {
    /// With whether any rank may have a GPU.
    pub found: OnceLock<Outcome<(nodes::Nodes, bool)>>,
    /// Set only in a blocking call, so that all ranks stop voting at the same one.
    pub has_no_gpu: std::sync::atomic::AtomicBool,
}

pub struct Communicator {
    comm: usize,
    pub(super) stock: Stock,
    /// How many collectives have taken tags.
    tagged: AtomicU64,
    /// MPI cannot be asked yet when a communicator is set up.
    group: OnceLock<Group>,
    /// Open MPI starts non-blocking collectives of its own at any time, as for MPI_Comm_idup, so the two forms are numbered
    /// apart. Persistent requests may be started in any order, so each has a series to itself.
    blocking_series: OnceLock<Arc<Series>>,
    nonblocking_series: OnceLock<Arc<Series>>,
    pub(super) node_map: OnceLock<Arc<NodeMap>>,
}

impl Drop for Communicator {
    fn drop(&mut self) {
        keys::forget(self.comm);
    }
}

/// A non-blocking or persistent reduction.
struct Deferred {
    shape: Shape,
    is_host: bool,
    series: Option<Arc<Series>>,
    stream: Option<Arc<OrderedStream>>,
    /// Set before the call that starts the reduction returns.
    staged: OnceLock<Outcome<Staged<'static>>>,
    /// What the call names, which the application may free while it is under way.
    _counts: OwnCounts,
    _handles: [Retained; 3],
}

// SAFETY: one thread at a time runs an operation, and MPI's handles may be used from any.
unsafe impl Send for Deferred {}
// SAFETY: as above.
unsafe impl Sync for Deferred {}

impl Operation for Deferred {
    async fn run(&self) -> Outcome {
        let earlier =
            OnceCell::from(if self.stream.is_some() { EarlierWork::default() } else { self.shape.earlier_work() });
        if let Some(series) = &self.series
            && let Some(outcome) =
                direct::run(series, &self.shape, None, self.is_host, &earlier, self.stream.as_ref()).await
        {
            return outcome;
        }
        wait_for_stream(self.stream.as_deref())?;
        let followed = follow(earlier.get_or_init(EarlierWork::default)).await;
        wait_for(|| self.staged.get()).await.as_ref().map_err(|error| *error)?.run().await.and(followed)
    }
}

/// mpi4py passes a tensor of bfloat16 as bytes, on which MPI defines no arithmetic.
fn with_bytes_as_bfloat16(call: &Call) -> Outcome<Call> {
    let is_arithmetic =
        || mpi().operator(call.op).and_then(|operator| Reduction::new(operator, Element::BF16)).is_some();
    match call.kind.reduces() && call.datatype == Type::byte() && is_arithmetic() {
        false => Ok(*call),
        true if call.kind != Kind::ReduceScatter && call.count.is_multiple_of(2) => {
            Ok(Call { count: call.count / 2, datatype: Type::uint16(), ..*call })
        }
        true => {
            warn!("this reduction of MPI_BYTE cannot be taken for bfloat16. Name the elements as MPI_UINT16_T.");
            Err(ERR_TYPE)
        }
    }
}

impl Communicator {
    pub fn new(comm: usize, stock: Stock) -> Communicator {
        let (tagged, group, blocking_series, nonblocking_series, node_map) = Default::default();
        Communicator { comm, stock, tagged, group, blocking_series, nonblocking_series, node_map }
    }

    /// # Safety
    /// The call is valid, on this communicator, whose handle keeps it alive.
    #[inline(always)]
    pub unsafe fn handle(&'static self, arguments: impl Fn() -> (Call, Form)) -> c_int {
        let ((call, form), mut known) = (arguments(), KnownHost::default());
        let has_passed = match device::has_no_runtime() {
            _ if keys::exist() && call.kind != Kind::Barrier && keys::of(call.comm).is_some() => false,
            true => self.pass_without_runtime(&call, form),
            false => {
                let is_barrier = call.kind == Kind::Barrier;
                if device::has_met_a_buffer() && matches!(form, Form::Blocking) && (is_barrier || has_shared_large()) {
                    crate::ordered::keep_house();
                    node::release_freed(is_barrier);
                }
                is_barrier || self.pass_host_broadcast(&call, form, &mut known)
            }
        };
        // SAFETY: the caller's promise.
        unsafe { if has_passed { self.stock.call(&call, form) } else { self.route(arguments) } }
    }

    /// Out of line, so that a call which passes at once is never written to memory.
    ///
    /// # Safety
    /// As for `handle`.
    #[inline(never)]
    unsafe fn route(&'static self, arguments: impl Fn() -> (Call, Form)) -> c_int {
        let (ref call, form) = arguments();
        // SAFETY: the caller's promise.
        unsafe {
            let group = if call.kind == Kind::ReduceLocal {
                &Group::ALONE
            } else {
                self.group.get_or_init(|| Group::of(call.comm))
            };
            match keys::of(call.comm) {
                Some(keys) => self.route_with_keys(call, *group, form, keys).err().unwrap_or(SUCCESS),
                None => self.choose_route(call, *group, form, None),
            }
        }
    }

    /// # Safety
    /// As for `handle`.
    #[inline(always)]
    unsafe fn choose_route(
        &'static self,
        call: &Call,
        group: Group,
        form: Form,
        stream: Option<&Arc<OrderedStream>>,
    ) -> c_int {
        let mut known = KnownHost::default();
        // SAFETY: the caller's promise.
        unsafe {
            // Only ob1 is sure to take device buffers.
            let by_node =
                (nodes::serves(call, group) && component::is_ob1()).then(|| self.run_by_node(call, group, form));
            let outcome = match by_node.flatten() {
                None if call.kind.reduces() => self.serve_reduction(call, group, form, &mut known, stream),
                None => self.serve_copies(call, group, form, &mut known),
                outcome => outcome,
            };
            outcome.map_or_else(|| self.stock.call(call, form), |outcome| outcome.err().unwrap_or(SUCCESS))
        }
    }

    /// # Safety
    /// As for `handle`.
    #[inline(never)]
    unsafe fn route_with_keys(
        &'static self,
        call: &Call,
        group: Group,
        form: Form,
        Keys { stream, has_bfloat16 }: Keys,
    ) -> Outcome {
        let (call, group) =
            (&if has_bfloat16 { with_bytes_as_bfloat16(call)? } else { *call }, Group { has_bfloat16, ..group });
        // SAFETY: the caller's promise.
        unsafe {
            let route = |form, stream| checked(self.choose_route(call, group, form, stream));
            let Some(stream) = stream else { return route(form, None) };
            let is_on_node = direct::serves(&group) || (group.size == 1 && !group.is_inter);
            if is_on_node && !call.kind.reduces() {
                return self.order_copies(call, group, form, stream);
            }
            let shape = is_on_node.then(|| Shape::new(call, group)).filter(|shape| shape.reduction().is_some());
            if shape.is_some_and(|shape| shape.bytes() == 0 || !shape.is_for_stock(&mut KnownHost::default())) {
                return route(form, Some(&stream));
            }
            if let Form::Persistent { info, .. } = form {
                return ordered::wait_at_each_start(call.comm, form, stream, |request| {
                    route(Form::Persistent { info, request }, None)
                });
            }
            let waited = wait_for_stream(Some(&stream));
            // Ranks with device buffers wait to hear that this one has none.
            if shape.is_some() && waited.is_err() && matches!(form, Form::Blocking) {
                self.series(&self.blocking_series, group, true).try_pass();
            }
            waited.and_then(|()| route(form, None))
        }
    }

    /// Does what `route` would for a call that is as short as one message, and so would feel its cost.
    #[inline(always)]
    fn pass_host_broadcast(&self, call: &Call, form: Form, known: &mut KnownHost) -> bool {
        let buffer = Elements { address: call.receive, count: call.count, datatype: call.datatype };
        let (Kind::Bcast, Form::Blocking, Some(series)) = (call.kind, form, self.blocking_series.get()) else {
            return false;
        };
        buffer.is_contiguous() && buffer.bytes() > 0 && buffer.is_on_host(known) && series.try_pass()
    }

    /// Does for the usual call what `route` would, without working out its shape.
    #[inline(always)]
    fn pass_without_runtime(&self, call: &Call, form: Form) -> bool {
        let kind = call.kind;
        let series = match form {
            _ if kind == Kind::Barrier => return true,
            _ if kind.scatters() || kind == Kind::ReduceLocal => None,
            Form::Blocking => self.blocking_series.get(),
            Form::Nonblocking { .. } if self.stock.mixes_forms(kind) => self.nonblocking_series.get(),
            _ => None,
        };
        series.is_some_and(|series| {
            let bytes = || Elements { address: 0, count: call.count, datatype: call.datatype }.bytes();
            // A type of two bytes may be a float.
            let suits_stock = || (1..=settings::REDUCE_PIECE.bytes()).contains(&bytes()) && call.datatype.size() != 2;
            (!kind.reduces() || suits_stock()) && series.try_pass()
        })
    }

    /// `None` leaves the call to the stock module.
    ///
    /// # Safety
    /// As for `handle`.
    #[inline(always)]
    unsafe fn serve_reduction(
        &'static self,
        call: &Call,
        group: Group,
        form: Form,
        known: &mut KnownHost,
        stream: Option<&Arc<OrderedStream>>,
    ) -> Option<Outcome> {
        let (kind, is_local) = (call.kind, call.kind == Kind::ReduceLocal);
        let has_series = direct::serves(&group) || stream.is_some();
        if kind == Kind::Reduce && call.root == PROC_NULL {
            return None;
        }
        // SAFETY: the caller's promise.
        let shape = unsafe { Shape::new(call, group) };
        if shape.bytes() == 0 {
            return None;
        }
        let is_host = shape.is_for_stock(known);
        let is_blocking = matches!(form, Form::Blocking);
        let is_alone = group.size == 1 && !group.is_inter && !is_local && stream.is_none();
        if is_alone && (is_host || self.can_copy_alone(&shape, form)) {
            return None;
        }
        let needs_no_vote = is_host && (is_local || (shape.is_one_piece() && shape.short_floats().is_none()));
        let series = match form {
            _ if !has_series => None,
            Form::Blocking => Some(self.series(&self.blocking_series, group, true)),
            Form::Nonblocking { .. } => Some(self.series(&self.nonblocking_series, group, false)),
            Form::Persistent { .. } => {
                let series = shape.reduction().and_then(|_| self.persistent_series(group, is_host));
                return (!needs_no_vote).then(|| self.defer(&shape, form, is_host, series, stream));
            }
        };
        if needs_no_vote
            && (is_blocking || self.stock.mixes_forms(kind))
            && series.is_none_or(|series| series.try_pass())
        {
            return None;
        }
        if is_blocking {
            self.run_blocking(&shape, is_host, series, stream)
        } else {
            Some(self.defer(&shape, form, is_host, series.cloned(), stream))
        }
    }

    /// A single rank only copies, which most stock modules do in any memory.
    #[inline(never)]
    fn can_copy_alone(&self, shape: &Shape, form: Form) -> bool {
        let is_persistent = matches!(form, Form::Persistent { .. });
        self.stock.takes_device_memory(shape.call.kind, form)
            && shape.input.is_none_or(|input| input.is_contiguous())
            && !(is_persistent && EarlierWork::is_awaited())
            && block_on(follow(&shape.earlier_work())).is_ok()
    }

    #[inline(never)]
    fn run_blocking(
        &self,
        shape: &Shape,
        is_host: bool,
        series: Option<&Arc<Series>>,
        stream: Option<&Arc<OrderedStream>>,
    ) -> Option<Outcome> {
        let earlier =
            if is_host || stream.is_some() { OnceCell::from(EarlierWork::default()) } else { OnceCell::new() };
        let follow = || block_on(follow(earlier.get_or_init(|| shape.earlier_work())));
        let direct = match series {
            Some(series) => match ByAlltoall::new(shape, is_host) {
                Some(by_alltoall) => block_on(by_alltoall.run(series, &self.stock)),
                None => block_on(direct::run(series, shape, None, is_host, &earlier, stream)),
            },
            None if shape.call.kind == Kind::ReduceLocal && follow().is_ok() => block_on(direct::reduce_local(shape)),
            None => None,
        };
        let stage = || {
            wait_for_stream(stream.map(Arc::as_ref))?;
            let followed = follow();
            block_on(Staged::new(&self.stock, shape, is_host, true)?.run()).and(followed)
        };
        direct.or_else(|| Some(stage()))
    }

    #[inline(never)]
    fn defer(
        &'static self,
        shape: &Shape,
        form: Form,
        is_host: bool,
        series: Option<Arc<Series>>,
        stream: Option<&Arc<OrderedStream>>,
    ) -> Outcome {
        let call = shape.call;
        // SAFETY: the call is still under way, so what it names is live.
        let (_counts, _handles) = unsafe {
            (
                call.counts.duplicate(shape.group.size),
                [call.op, call.datatype.address(), call.comm].map(|it| Retained::new(it)),
            )
        };
        let shape = Shape { call: Call { counts: _counts.lend(), ..call }, ..*shape };
        let may_start_gpu = series.is_some() && !is_host && matches!(form, Form::Nonblocking { .. });
        let deferred = Arc::new(Deferred {
            shape,
            is_host,
            series,
            stream: stream.cloned(),
            staged: OnceLock::new(),
            _counts,
            _handles,
        });
        let prepare = || deferred.staged.get_or_init(|| Staged::new(&self.stock, &shape, is_host, false));
        if !may_start_gpu {
            prepare().as_ref().map_err(|error| *error)?;
        }
        // SAFETY: the form is the call's.
        unsafe { give_request(call.comm, form, Arc::clone(&deferred)) }?;
        // The fallback costs microseconds, which pass while the GPU works. Its failure counts only if it is needed.
        prepare();
        Ok(())
    }

    /// The first of the two tags of a collective that is made of messages.
    pub(super) fn next_tag(&self, tag_use: TagUse, form: Form) -> c_int {
        collective_tag(tag_use, matches!(form, Form::Persistent { .. }), self.tagged.fetch_add(1, Relaxed))
    }

    /// `None` for a persistent call in which the rank takes no part.
    #[inline(always)]
    pub(super) fn series_for(&self, group: Group, form: Form, takes_part: bool) -> Option<Cow<'_, Arc<Series>>> {
        match form {
            Form::Blocking => Some(Cow::Borrowed(self.series(&self.blocking_series, group, true))),
            Form::Nonblocking { .. } => Some(Cow::Borrowed(self.series(&self.nonblocking_series, group, false))),
            Form::Persistent { .. } => self.persistent_series(group, !takes_part).map(Cow::Owned),
        }
    }

    #[inline(always)]
    fn series<'a>(&self, place: &'a OnceLock<Arc<Series>>, group: Group, may_block: bool) -> &'a Arc<Series> {
        place.get().unwrap_or_else(|| {
            // In place first, as a stock allgather may be made of collectives that come back here.
            let series = place.get_or_init(|| Arc::new(Series::open(false)));
            self.connect(Some(series.clone()), group.size, may_block);
            series
        })
    }

    /// A rank with host buffers shares no control block, which tells the others for good.
    #[inline(never)]
    fn persistent_series(&self, group: Group, is_host: bool) -> Option<Arc<Series>> {
        let series = (!is_host).then(|| Arc::new(Series::open(true)));
        self.connect(series.clone(), group.size, false);
        series
    }

    /// The one allgather that a series costs. If it fails, no rank has a control block.
    #[cold]
    fn connect(&self, series: Option<Arc<Series>>, size: usize, may_block: bool) {
        let own = series.as_ref().map_or_else(SharedControl::zeroed, |series| series.share());
        self.gather(own, size, may_block, move |all| {
            series.inspect(|series| series.connect(all.unwrap_or_else(|_| vec![SharedControl::zeroed(); size])));
        });
    }

    /// Gives a value from each rank to `then`: now, or else from the progress loop.
    pub(super) fn gather<Value: Pod>(
        &self,
        own: Value,
        size: usize,
        may_block: bool,
        then: impl FnOnce(Outcome<Vec<Value>>) + 'static,
    ) {
        let (own, mut all) = (Box::new(own), vec![Value::zeroed(); size]);
        let (from, to) = (&raw const *own as usize, all.as_mut_ptr() as usize);
        let call = Call::on_bytes(Kind::Allgather, self.comm, from, to, size_of::<Value>());
        if may_block {
            // SAFETY: both buffers outlive the call.
            return then(checked(unsafe { self.stock.call(&call, Form::Blocking) }).map(|()| all));
        }
        // SAFETY: the task keeps both buffers, and the communicator.
        let (request, comm) = unsafe { (StockRequest::begin(&self.stock, &call), Retained::new(call.comm)) };
        spawn_unrequested(async move {
            let outcome = match request {
                Ok(request) => wait_for(|| request.outcome()).await,
                Err(error) => Err(error),
            };
            then(outcome.map(|()| all));
            drop((own, comm));
        });
    }
}
