//! A rank's messages in its shared memory, where the issuers of a direct collective look them up.

use super::messages::{Message, Messages, RECEIVED, SENT};
use crate::datatype::{Elements, Packed};
use crate::engine::layout::Layout;
use crate::engine::{Block, DeviceAddress, Engine};
use crate::node::{self, Lifetime, SharedAddress, SharedLayout};
use crate::shm::{Attached, Posted, Process, SegmentKey};
use bytemuck::{Pod, Zeroable};
use std::ffi::c_int;
use std::sync::Arc;

/// A rank with more neighbours leaves the collective to the stock module.
const MOST_MESSAGES: usize = 1024;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SharedMessage {
    pub peer: c_int,
    pub direction: c_int,
    pub bytes: usize,
    pub address: SharedAddress,
}

/// Its layout is touched only if the address has `span_bytes`.
#[repr(C)]
pub struct Row {
    pub message: Posted<SharedMessage>,
    pub layout: Posted<SharedLayout>,
}

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct SharedTable {
    owner: SegmentKey,
    /// In the tail of the owner's segment.
    offset: usize,
    /// For each side.
    rows: [u32; 2],
    /// Counts the changes, where a table is kept from one collective to the next.
    generation: u64,
}

pub struct Table {
    block: Block,
    pub shared: SharedTable,
    /// `None` if the rank has no data.
    pub engine: Option<&'static Engine>,
    /// Only its own GPU can reach some of the data.
    pub is_private: bool,
    /// Kernels read their tables.
    pub layouts: Vec<Arc<Layout>>,
}

/// A write would take the line from the readers' caches, though most collectives repeat the last one.
fn update<Value: Pod>(place: &Posted<Value>, value: Value) -> bool {
    let differs = bytemuck::bytes_of(&place.get()) != bytemuck::bytes_of(&value);
    differs.then(|| place.set(value)).is_some()
}

impl Table {
    /// `None` unless all data is on one GPU, where kernels can use it. `last` is of the same messages.
    pub fn new(messages: &Messages, last: Option<Table>, lifetime: Lifetime) -> Option<Table> {
        let rows = [SENT, RECEIVED].map(|side| messages.of(side).len());
        let count = Some(rows[0] + rows[1]).filter(|count| *count <= MOST_MESSAGES)?;
        let (generation, is_kept) = (last.as_ref().map_or(0, |last| last.shared.generation), last.is_some());
        let block = last.map(|last| last.block).or_else(|| Block::shared(count * size_of::<Row>()))?;
        // SAFETY: the block has room, and any bytes are a row.
        let places = unsafe { std::slice::from_raw_parts(block.address() as *const Row, count) };
        let own = node::own()?;
        let shared = SharedTable {
            owner: own.key(),
            offset: block.address() - own.tail().start,
            rows: rows.map(|it| it as u32),
            generation,
        };
        let mut table = Table { block, shared, engine: None, is_private: false, layouts: Vec::new() };
        let (mut known, mut has_changed) = (None, false);
        for (&Message { data, peer, direction }, place) in
            messages.of(SENT).iter().chain(messages.of(RECEIVED)).zip(places)
        {
            let mut layout = None;
            let address = if data.count == 0 {
                SharedAddress::zeroed()
            } else {
                table.share(&data, &mut known, &mut layout, lifetime)?
            };
            has_changed |= update(&place.message, SharedMessage { peer, direction, bytes: data.bytes(), address });
            has_changed |= layout.is_some_and(|layout| update(&place.layout, layout));
        }
        table.shared.generation += u64::from(is_kept && has_changed);
        Some(table)
    }

    /// The blocks of a buffer are mostly in one allocation, which is `known` after the first.
    fn share(
        &mut self,
        data: &Elements,
        known: &mut Option<(DeviceAddress, SharedAddress)>,
        layout: &mut Option<SharedLayout>,
        lifetime: Lifetime,
    ) -> Option<SharedAddress> {
        let (address, bytes) = (data.address, data.bytes());
        if let Some((at, shared)) = known.filter(|_| data.is_contiguous()) {
            // A buffer's VMM chunks are less than its allocation.
            let shared = SharedAddress { address, ..shared };
            if shared.can_be_mapped(bytes) || (shared.size == 0 && at.allocation.contains(address, bytes)) {
                return Some(shared);
            }
        }
        // SAFETY: the promise to `Messages::new`.
        let packed = unsafe { data.packed() }?.ok()?;
        // SAFETY: likewise.
        let buffer = unsafe { packed.buffer(bytes) }.ok().filter(|buffer| buffer.side().is_some())?;
        let (at, shared) = (*buffer.device()?, node::share_buffer(&buffer, layout, lifetime)?);
        (*self.engine.get_or_insert(at.engine) == at.engine).then_some(())?;
        self.is_private |= !shared.can_be_mapped(bytes);
        match &packed {
            Packed::Device(array) => self.layouts.push(array.layout.clone()),
            _ => *known = Some((at, shared)),
        }
        Some(shared)
    }
}

/// The table of any rank of the node.
pub struct PeerTable {
    _owner: Attached<Process>,
    start: usize,
    rows: [usize; 2],
}

impl PeerTable {
    /// `None` if it is out of reach, or corrupt.
    pub fn open(SharedTable { owner, offset, rows, .. }: SharedTable) -> Option<PeerTable> {
        let (owner, rows) = (
            node::joined().filter(|own| own.key() == owner).cloned().or_else(|| node::peer(owner))?,
            rows.map(|it| it as usize),
        );
        let start = owner
            .in_tail(offset, (rows[0] + rows[1]) * size_of::<Row>())
            .filter(|start| start.is_multiple_of(align_of::<Row>()))?;
        Some(PeerTable { _owner: owner, start, rows })
    }

    pub fn of(&self, side: usize) -> &[Row] {
        // SAFETY: `open` has checked the range, and any bytes are a row.
        let all = unsafe { std::slice::from_raw_parts(self.start as *const Row, self.rows[0] + self.rows[1]) };
        if side == SENT { &all[..self.rows[0]] } else { &all[self.rows[0]..] }
    }
}
