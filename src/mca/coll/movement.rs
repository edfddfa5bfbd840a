//! Device buffers in the stock collectives that only move data. They follow the default stream, and reach the stock
//! module in a form that it can take. No other rank can tell.

use super::tasks::{Operation, block_on, give_request};
use super::typed::Rewritten;
use crate::collective::{Blocks, follow, report_failure, wait_for};
use crate::datatype::{Elements, HostCopy};
use crate::explain;
use crate::node::EarlierWork;
use crate::ompi::coll::{
    Call, Form, Group, IN_PLACE, Kind, Outcome, OwnRequest, Retained, Stock, StockRequest, checked,
};
use std::sync::Arc;

/// A buffer that the stock module gets a host copy of.
struct StagedBuffer {
    copy: HostCopy,
    blocks: Vec<Elements>,
    is_read: bool,
    is_written: bool,
}

/// What the stock module is given.
enum Adapter {
    Unchanged,
    Typed(Rewritten),
    Staged(Call, Vec<StagedBuffer>),
}

impl Adapter {
    /// # Safety
    /// As for `serve`.
    unsafe fn new(
        stock: &Stock,
        call: &Call,
        group: Group,
        form: Form,
        buffers: &[Option<Blocks>; 2],
        may_rewrite: bool,
    ) -> Outcome<Adapter> {
        // Open MPI packs these block by block, and takes them for host memory if the address is MPI_BOTTOM.
        let is_packed_by_stock = (call.kind == Kind::Alltoallw && call.send == IN_PLACE
            || group.is_inter && matches!(form, Form::Blocking))
            && !buffers.iter().flatten().flat_map(Blocks::samples).all(|block| block.is_contiguous());
        Ok(if is_packed_by_stock || !stock.takes_device_memory(call.kind, form) {
            static EXPLAINED: std::sync::Once = std::sync::Once::new();
            EXPLAINED.call_once(|| {
                explain!("{:?} is staged, since its stock module may touch these buffers with the CPU", call.kind)
            });
            Adapter::staged(call, buffers)?
        } else {
            // SAFETY: the caller's promise.
            may_rewrite
                .then(|| unsafe { Rewritten::new(call, group) })
                .flatten()
                .map_or(Adapter::Unchanged, Adapter::Typed)
        })
    }

    /// Counts and datatypes stay as they are, since a module may choose its algorithm by them.
    fn staged(call: &Call, buffers: &[Option<Blocks>; 2]) -> Outcome<Adapter> {
        let (mut new, mut staged) = (*call, Vec::new());
        for (side, blocks) in buffers.iter().enumerate() {
            let Some(blocks) = blocks.filter(|blocks| blocks.samples().any(|block| block.allocation().is_some()))
            else {
                continue;
            };
            let (copy, is_written) = (HostCopy::new(blocks.iter()).map_err(report_failure)?, side == 1);
            let address = if is_written || call.kind == Kind::Bcast { &mut new.receive } else { &mut new.send };
            *address = copy.address_for(*address);
            // The block of a neighbour that does not exist is left alone.
            let is_read = !is_written || call.send == IN_PLACE || call.kind.is_among_neighbors();
            staged.push(StagedBuffer { copy, blocks: blocks.iter().collect(), is_read, is_written });
        }
        Ok(Adapter::Staged(new, staged))
    }

    fn call<'a>(&'a self, original: &'a Call) -> &'a Call {
        match self {
            Adapter::Unchanged => original,
            Adapter::Typed(rewritten) => &rewritten.call,
            Adapter::Staged(call, _) => call,
        }
    }

    /// # Safety
    /// The call's buffers are valid.
    unsafe fn copy_staged(&self, is_upload: bool) -> Outcome {
        let Adapter::Staged(_, buffers) = self else { return Ok(()) };
        let buffers = buffers.iter().filter(|buffer| if is_upload { buffer.is_written } else { buffer.is_read });
        let mut blocks = buffers.flat_map(|buffer| buffer.blocks.iter().map(|block| (&buffer.copy, block)));
        // SAFETY: the caller's promise, and each copy was made for its blocks.
        blocks
            .try_for_each(|(copy, block)| unsafe { if is_upload { copy.upload(block) } else { copy.download(block) } })
            .map_err(report_failure)
    }

    /// The stock collective runs even after a failure, since the other ranks wait for it.
    async fn before(&self, earlier: &EarlierWork) -> Outcome {
        follow(earlier).await?;
        match self {
            Adapter::Typed(rewritten) => rewritten.copy_own_block(),
            // SAFETY: an adapter lives no longer than its collective.
            _ => unsafe { self.copy_staged(false) },
        }
    }

    fn after(&self) -> Outcome {
        // SAFETY: as above.
        unsafe { self.copy_staged(true) }
    }
}

pub struct Deferred {
    request: StockRequest,
    /// The outcome of `Adapter::before`, for a request that is under way already.
    begun: Option<Outcome>,
    adapter: Adapter,
    samples: Vec<Elements>,
    _datatypes: Vec<Retained>,
}

// SAFETY: one thread at a time runs an operation, and MPI's handles may be used from any.
unsafe impl Send for Deferred {}
// SAFETY: as above.
unsafe impl Sync for Deferred {}

impl Operation for Deferred {
    async fn run(&self) -> Outcome {
        let engines = self.samples.iter().filter(|_| self.begun.is_none()).filter_map(Elements::engine);
        self.run_after(&EarlierWork::on(engines)).await
    }
}

impl Deferred {
    /// # Safety
    /// As for `serve`, of a call that can start late.
    pub unsafe fn prepare(stock: &Stock, call: &Call, group: Group, form: Form) -> Outcome<Deferred> {
        // SAFETY: the caller's promise.
        unsafe {
            let buffers = call.buffers(group);
            Deferred::new(stock, call, &buffers, Adapter::new(stock, call, group, form, &buffers, true)?, None)
        }
    }

    /// # Safety
    /// As for `serve`.
    unsafe fn new(
        stock: &Stock,
        call: &Call,
        buffers: &[Option<Blocks>; 2],
        adapter: Adapter,
        begun: Option<Outcome>,
    ) -> Outcome<Deferred> {
        let samples: Vec<_> = buffers.iter().flatten().flat_map(Blocks::samples).collect();
        // SAFETY: the caller's promise.
        unsafe {
            let request =
                if begun.is_none() { StockRequest::prepare } else { StockRequest::begin }(stock, adapter.call(call))?;
            let _datatypes = samples.iter().map(|block| Retained::new(block.datatype.address())).collect();
            Ok(Deferred { request, begun, adapter, samples, _datatypes })
        }
    }

    pub async fn run_after(&self, earlier: &EarlierWork) -> Outcome {
        let before = match self.begun {
            Some(outcome) => outcome,
            None => {
                let outcome = self.adapter.before(earlier).await;
                self.request.start().map(|()| outcome)?
            }
        };
        wait_for(|| self.request.outcome()).await.and(before).and_then(|()| self.adapter.after())
    }
}

/// `None` leaves the call as it is.
///
/// # Safety
/// The call is valid, on the communicator of `stock` and `group`, and has these buffers.
#[inline(never)]
pub unsafe fn serve(
    stock: &Stock,
    call: &Call,
    group: Group,
    form: Form,
    buffers: &[Option<Blocks>; 2],
) -> Outcome<Option<()>> {
    let samples = || buffers.iter().flatten().flat_map(Blocks::samples);
    let engines = || samples().filter_map(|block| block.engine());
    let (is_blocking, is_persistent) = (matches!(form, Form::Blocking), matches!(form, Form::Persistent { .. }));
    let has_request =
        OwnRequest::suits(call.kind, buffers.iter().flatten().map(|blocks| blocks.count).max().unwrap_or(0));
    let can_defer = has_request && (is_persistent || (!is_blocking && stock.can_start_late(call.kind, form)));
    let adapter = if is_blocking || has_request {
        // SAFETY: the caller's promise.
        unsafe { Adapter::new(stock, call, group, form, buffers, is_blocking || can_defer) }?
    } else {
        Adapter::Unchanged
    };
    let is_unchanged = matches!(adapter, Adapter::Unchanged);
    let may_wait = || is_persistent || engines().any(|engine| engine.is_default_stream_busy() != Some(false));
    if is_unchanged && !(EarlierWork::is_awaited() && may_wait()) {
        return Ok(None);
    }
    let begun = (!can_defer).then(|| block_on(adapter.before(&EarlierWork::on(engines()))));
    // SAFETY: the caller's promise. The new call names only the caller's buffers and what the adapter holds.
    unsafe {
        if let Some(before) = begun.filter(|_| is_blocking || is_unchanged) {
            return checked(stock.call(adapter.call(call), form)).and(before).and_then(|()| adapter.after()).map(Some);
        }
        give_request(call.comm, form, Arc::new(Deferred::new(stock, call, buffers, adapter, begun)?)).map(Some)
    }
}
