//! A datatype's layout: strides as far as it is regular, and a table for the rest.
//!
//! | Type | Layout | A thread finds its word by |
//! |---|---|---|
//! | Vectors, subarrays and their nestings | Up to five strides, counting the type's extent, in the kernel's arguments | One division a stride, in 32 bits where that fits |
//! | Indexed types and structs with short or equal blocks | A table with 8 bytes for each grain, the common divisor of the block lengths | One load |
//! | Anything else | A tree with 40 bytes for each run of equally spaced blocks | A binary search at each level |
//!
//! Tables lie in one device allocation of `table_bytes`, which a peer maps once. The kernel moves words of 1 to 16 bytes: the
//! widest that divides every address, stride and length at both ends. One odd-sized member makes a whole struct go bytewise.

mod array;
mod pack;
mod side;

pub use array::Array;
pub(super) use pack::PackArgs;
pub use side::Side;

use super::Engine;
use crate::device::Result;
use pack::DeviceTable;
use parking_lot::Mutex;
use side::*;
use std::ops::Range;

/// `count` items that lie `stride` apart.
#[derive(Clone, Debug)]
pub struct Part {
    pub displacement: isize,
    pub count: usize,
    pub stride: isize,
    pub item: Item,
}

#[derive(Clone, Debug)]
pub enum Item {
    Bytes(usize),
    /// Their displacements count from the item's.
    List(Vec<Part>),
}

enum Table {
    Empty,
    Grains(Vec<isize>),
    Tree(Vec<Entry>),
}

/// Displacements count from the buffer's address as MPI is given it. Offsets count in the packed stream, through any
/// number of elements.
pub struct Layout {
    /// The packed bytes of one element.
    pub size: usize,
    pub extent: isize,
    /// The lowest byte of the first element, and the one past its highest.
    bounds: Range<isize>,
    /// For a buffer at address zero.
    side: Side,
    table: Table,
    /// Copies of the table on GPUs.
    on_devices: Mutex<Vec<DeviceTable>>,
}

fn item_bytes(part: &Part) -> usize {
    match &part.item {
        Item::Bytes(bytes) => *bytes,
        Item::List(parts) => packed_bytes(parts),
    }
}

fn packed_bytes(parts: &[Part]) -> usize {
    parts.iter().map(|part| part.count * item_bytes(part)).sum()
}

fn repeat(bounds: Range<isize>, count: usize, stride: isize) -> Range<isize> {
    let last = (count.saturating_sub(1) as isize).saturating_mul(stride);
    bounds.start.saturating_add(last.min(0))..bounds.end.saturating_add(last.max(0))
}

fn bounds_of(parts: &[Part]) -> Range<isize> {
    let each = parts.iter().map(|part| {
        let item = match &part.item {
            Item::Bytes(bytes) => 0..*bytes as isize,
            Item::List(parts) => bounds_of(parts),
        };
        repeat(item.start + part.displacement..item.end + part.displacement, part.count, part.stride)
    });
    each.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end)).unwrap_or(0..0)
}

/// Drops what is empty, joins blocks that touch, and moves the list so that its first byte is at zero, which keeps the
/// place of the whole from spoiling the alignment of its parts. Returns where that byte was.
fn normalize(parts: &mut Vec<Part>) -> isize {
    for part in parts.iter_mut() {
        match &mut part.item {
            Item::List(inner) => part.displacement += normalize(inner),
            Item::Bytes(bytes) if part.stride == *bytes as isize => *bytes *= std::mem::replace(&mut part.count, 1),
            Item::Bytes(_) => {}
        }
        part.stride *= isize::from(part.count > 1);
    }
    parts.retain(|part| part.count > 0 && item_bytes(part) > 0);
    let first = parts.first().map_or(0, |part| part.displacement);
    parts.iter_mut().for_each(|part| part.displacement -= first);
    first
}

/// Adds a level inside the others, in place of one that merely continues it.
fn push_level(side: &mut Side, inner: Level) {
    let is_continued =
        |outer: &Level| inner.stride.checked_mul((outer.item_bytes / inner.item_bytes) as isize) == Some(outer.stride);
    side.depth -= u32::from(side.levels().last().is_some_and(is_continued));
    side.levels[side.depth as usize] = inner;
    side.depth += 1;
}

/// Appends the entries of a list, then those of the lists inside it.
fn plant(parts: &[Part], tree: &mut Vec<Entry>) {
    let (first, mut packed_start) = (tree.len(), 0);
    tree.resize(first + parts.len(), Entry::default());
    for (index, part) in parts.iter().enumerate() {
        let level = Level { item_bytes: item_bytes(part), stride: part.stride };
        let inner = if let Item::List(inner) = &part.item { &inner[..] } else { &[] };
        let (first_child, children) = (tree.len() as u32, inner.len() as u32);
        tree[first + index] = Entry { packed_start, displacement: part.displacement, level, first_child, children };
        packed_start += part.count * level.item_bytes;
        plant(inner, tree);
    }
}

/// The displacement of the byte at `offset`, and how many follow it in one piece.
fn search_tree(tree: &[Entry], roots: usize, mut offset: usize) -> (isize, usize) {
    let (mut list, mut displacement) = (&tree[..roots], 0);
    loop {
        let entry = &list[list.partition_point(|entry| entry.packed_start <= offset) - 1];
        offset -= entry.packed_start;
        displacement += entry.displacement + entry.level.enter(&mut offset);
        if entry.children == 0 {
            return (displacement + offset as isize, entry.level.item_bytes - offset);
        }
        list = &tree[entry.first_child as usize..][..entry.children as usize];
    }
}

/// Makes the table for a list, and describes it in `side`. Grains need no search, so they win unless they take more room.
fn tabulate(parts: &[Part], side: &mut Side) -> Table {
    let mut tree = Vec::new();
    plant(parts, &mut tree);
    side.table_alignment = tree
        .iter()
        .fold(0, |all, entry| all | entry.level.item_bytes | (entry.displacement | entry.level.stride) as usize);
    let grain = tree.iter().fold(0, |grain, entry| num_integer::gcd(grain, entry.level.item_bytes));
    let offsets = (0..packed_bytes(parts)).step_by(grain);
    if offsets.len() <= size_of_val(&tree[..]) / size_of::<isize>() {
        (side.leaf, side.leaf_size) = (LEAF_GRAINS, grain);
        Table::Grains(offsets.map(|offset| search_tree(&tree, parts.len(), offset).0).collect())
    } else {
        (side.leaf, side.leaf_size) = (LEAF_TREE, parts.len());
        Table::Tree(tree)
    }
}

impl Layout {
    pub fn new(mut parts: Vec<Part>, extent: isize) -> Layout {
        let first = normalize(&mut parts);
        let (size, bounds) = (packed_bytes(&parts), bounds_of(&parts));
        let mut side = Side::contiguous(first as usize);
        push_level(&mut side, Level { item_bytes: size.max(1), stride: extent });
        let mut rest = &parts[..];
        while let [only] = rest
            && (only.count == 1 || side.levels().len() < MOST_LEVELS)
        {
            if only.count > 1 {
                push_level(&mut side, Level { item_bytes: item_bytes(only), stride: only.stride });
            }
            rest = if let Item::List(inner) = &only.item { inner } else { &[] };
        }
        let table = if rest.is_empty() { Table::Empty } else { tabulate(rest, &mut side) };
        while rest.is_empty() && side.levels().last().is_some_and(|inner| inner.stride == inner.item_bytes as isize) {
            side.depth -= 1;
        }
        let bounds = bounds.start + first..bounds.end + first;
        Layout { size, extent, bounds, side, table, on_devices: Mutex::default() }
    }

    /// From the lowest byte of `count` elements to the one past their highest.
    pub fn bounds(&self, count: usize) -> Range<isize> {
        if count == 0 { 0..0 } else { repeat(self.bounds.clone(), count, self.extent) }
    }

    /// Whether `count` elements are one run of bytes in packed order. It then starts where `bounds` does.
    pub fn is_contiguous(&self, count: usize) -> bool {
        self.side.leaf == LEAF_BYTES && self.side.trimmed(count * self.size).depth == 0
    }

    /// The displacement of the byte at `offset`, and a number of bytes that follow it in one piece.
    fn locate(&self, mut offset: usize) -> (isize, usize) {
        let levels = self.side.levels();
        let item = levels.iter().fold(self.side.address as isize, |item, level| item + level.enter(&mut offset));
        let grain = self.side.leaf_size;
        let (inside, run) = match &self.table {
            Table::Empty => (offset as isize, levels.last().map_or(usize::MAX, |inner| inner.item_bytes - offset)),
            Table::Grains(grains) => (grains[offset / grain] + (offset % grain) as isize, grain - offset % grain),
            Table::Tree(tree) => search_tree(tree, self.side.leaf_size, offset),
        };
        (item + inside, run)
    }

    /// The displacement and length of each block that holds a range of the packed stream, in order.
    pub fn blocks(&self, mut packed: Range<usize>) -> impl Iterator<Item = (isize, usize)> {
        std::iter::from_fn(move || {
            let (start, mut length) = ((!packed.is_empty()).then(|| self.locate(packed.start).0)?, 0);
            while !packed.is_empty()
                && let (next, run) = self.locate(packed.start)
                && next == start + length as isize
            {
                length += run.min(packed.len());
                packed.start += run.min(packed.len());
            }
            Some((start, length))
        })
    }

    fn table(&self) -> &[u8] {
        match &self.table {
            Table::Empty => &[],
            Table::Grains(grains) => bytemuck::cast_slice(grains),
            Table::Tree(tree) => bytemuck::cast_slice(tree),
        }
    }

    /// A buffer at `base`, for an engine's kernel, valid while the layout lives. Fails if the table finds no room there.
    pub fn side(&self, engine: &'static Engine, base: usize) -> Result<Side> {
        let side = Side { address: base.wrapping_add(self.side.address), ..self.side };
        let table @ [_, ..] = self.table() else { return Ok(side) };
        let known = self.on_devices.lock().iter().find(|copy| copy.engine == engine).map(|copy| copy.block.address());
        let upload = || -> Result<usize> {
            let copy = DeviceTable::new(engine, table)?;
            let address = copy.block.address();
            self.on_devices.lock().push(copy);
            Ok(address)
        };
        Ok(Side { table: known.map_or_else(upload, Ok)?, ..side })
    }
}

#[cfg(test)]
mod tests;
