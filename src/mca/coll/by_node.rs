//! The route across nodes: the vote that comes before it, and what the ranks once learn of each other.

use super::communicator::{Communicator, NodeMap};
use super::tasks::{Operation, block_on, give_request};
use crate::collective::direct::bytes_of;
use crate::collective::messages::Messages;
use crate::collective::nodes::{self, Nodes};
use crate::collective::pairwise::Exchange;
use crate::collective::vote::Vote;
use crate::collective::{Shape, follow, wait_for};
use crate::device::{self, KnownHost};
use crate::ompi::coll::{Call, Form, Group, Outcome, OwnCounts, Retained, Stock};
use crate::ompi::pieces::TagUse;
use crate::stats;
use crate::trace::{Route, Span};
use std::ffi::c_int;
use std::hash::BuildHasher;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

struct ByNode {
    shape: Shape,
    /// Unless it reduces.
    messages: Option<Messages>,
    is_host: bool,
    vote: Vote,
    map: Arc<NodeMap>,
    stock: &'static Stock,
    tag: c_int,
    /// What the call names, which the application may free while it is under way.
    _counts: OwnCounts,
    _handles: Vec<Retained>,
}

// SAFETY: Open MPI's handles are not tied to a thread, and only one run is under way at a time.
unsafe impl Send for ByNode {}
// SAFETY: as for `Send`.
unsafe impl Sync for ByNode {}

impl Operation for ByNode {
    async fn run(&self) -> Outcome {
        let ByNode { shape, messages, is_host, stock, tag, .. } = self;
        let earlier = messages.as_ref().map_or_else(|| shape.earlier_work(), Messages::earlier_work);
        if self.vote.run(stock, *is_host, false).await? {
            return Ok(());
        }
        let (nodes, _) = wait_for(|| self.map.found.get()).await.as_ref().map_err(|error| *error)?;
        let followed = follow(&earlier).await;
        stats::BY_NODE_COLLECTIVES.add(1);
        let _span = Span::begin(c"ferry collective by node", Route::ByNode, || bytes_of(shape, messages.as_ref()));
        // SAFETY: the promise to `run_by_node`.
        unsafe {
            match messages {
                Some(messages) => nodes.copy(shape, messages, Exchange::new(shape.call.comm, *tag)).await.and(followed),
                None => nodes::reduce(nodes, shape, stock, *tag).await.and(followed),
            }
        }
    }
}

/// A name for this node, and whether the rank has a GPU runtime or could load one.
fn introduction() -> [u64; 2] {
    let name = std::fs::read("/proc/sys/kernel/hostname").unwrap_or_default();
    let may_have_gpu =
        !device::has_no_runtime() || ["/dev/nvidiactl", "/dev/kfd"].iter().any(|file| Path::new(file).exists());
    [rustc_hash::FxBuildHasher.hash_one(name), may_have_gpu.into()]
}

impl Communicator {
    /// `None` leaves the call to the other routes.
    ///
    /// # Safety
    /// As for `handle`, of a call that `nodes::serves`.
    #[inline(never)]
    pub(super) unsafe fn run_by_node(&'static self, call: &Call, group: Group, form: Form) -> Option<Outcome> {
        let is_blocking = matches!(form, Form::Blocking);
        let map = self.node_map.get().unwrap_or_else(|| {
            // In place first, as a stock allgather may be made of collectives that come back here.
            let (map, kept) = (self.node_map.get_or_init(Arc::default), self.node_map.get().cloned());
            self.gather(introduction(), group.size, is_blocking, move |all| {
                let found = all.map(|all| (Nodes::new(all.iter().map(|it| it[0])), all.iter().any(|it| it[1] != 0)));
                kept.inspect(|map| _ = map.found.set(found));
            });
            map
        });
        if is_blocking && !matches!(block_on(wait_for(|| map.found.get())), Ok((_, true))) {
            map.has_no_gpu.store(true, Relaxed);
        }
        (!map.has_no_gpu.load(Relaxed)).then_some(())?;
        // SAFETY: the caller's promise.
        let run = || unsafe {
            let (_counts, reduces) = (call.counts.duplicate(group.size), call.kind.reduces());
            let shape = Shape::new(&Call { counts: _counts.lend(), ..*call }, group);
            let messages = (!reduces).then(|| Messages::new(call, group));
            let is_host = match &messages {
                Some(messages) => messages.all().all(|message| message.data.allocation().is_none()),
                None => shape.is_for_stock(&mut KnownHost::default()),
            };
            let _handles = [call.comm, call.op, call.datatype.address()]
                .into_iter()
                .filter(|it| *it != 0)
                .map(|it| Retained::new(it))
                .collect();
            let (vote, tag) = (Vote::new(&self.stock, *call, is_blocking)?, self.next_tag(TagUse::ByNode, form));
            let by_node =
                ByNode { shape, messages, is_host, vote, map: map.clone(), stock: &self.stock, tag, _counts, _handles };
            if is_blocking { block_on(by_node.run()) } else { give_request(call.comm, form, Arc::new(by_node)) }
        };
        Some(run())
    }
}
