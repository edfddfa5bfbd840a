//! One end of a copy, as the kernel (kernels/pack.cu) takes it.

use bytemuck::{Pod, Zeroable};

pub const MOST_LEVELS: usize = 5;
const WIDEST_WORD: usize = 16;

pub const LEAF_BYTES: u32 = 0;
/// The table has a displacement for every `leaf_size` bytes.
pub const LEAF_GRAINS: u32 = 1;
/// The table is a tree of `Entry`, whose root is the first `leaf_size` of them.
pub const LEAF_TREE: u32 = 2;

/// Items that each hold `item_bytes` of the packed stream and lie `stride` apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Level {
    pub item_bytes: usize,
    pub stride: isize,
}

impl Level {
    /// Returns the displacement of the item that holds `offset`, which becomes an offset into that item.
    pub fn enter(&self, offset: &mut usize) -> isize {
        let item = *offset / self.item_bytes;
        *offset %= self.item_bytes;
        (item as isize).wrapping_mul(self.stride)
    }
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Entry {
    pub packed_start: usize,
    pub displacement: isize,
    pub level: Level,
    pub first_child: u32,
    /// Zero if the item is plain bytes.
    pub children: u32,
}

/// Nested strides, outermost first, around a leaf.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Side {
    pub(super) levels: [Level; MOST_LEVELS],
    pub(super) depth: u32,
    pub(super) leaf: u32,
    pub(super) leaf_size: usize,
    /// The table's sizes and displacements, or-ed together.
    pub(super) table_alignment: usize,
    /// The device address of the table, or zero if there is none.
    pub table: usize,
    /// Of the first byte in packed order, which need not be the lowest.
    pub address: usize,
    /// Where in the packed stream the copy starts.
    pub offset: usize,
}

impl Side {
    pub fn contiguous(address: usize) -> Side {
        Side { address, ..Side::default() }
    }

    /// The same end, further on in its packed stream.
    pub fn skip(self, bytes: usize) -> Side {
        Side { offset: self.offset + bytes, ..self }
    }

    /// The first byte, if all are in one piece.
    pub fn start(&self) -> Option<usize> {
        (self.depth == 0 && self.leaf == LEAF_BYTES).then(|| self.address.wrapping_add(self.offset))
    }

    pub(super) fn levels(&self) -> &[Level] {
        &self.levels[..self.depth as usize]
    }

    /// Checks a side that another process has described, whose address counts from the start of `span_bytes`: `bytes` of
    /// its stream stay within those, as far as that shows without reading the table. Returns the table's least length.
    pub fn table_bytes_if_within(&self, bytes: usize, span_bytes: usize) -> Option<usize> {
        let (mut lowest, mut highest) = (self.address as isize, self.address as isize);
        let mut item_bytes = self.offset.checked_add(bytes)?;
        for level in self.levels.get(..self.depth as usize)? {
            let last_item = item_bytes.saturating_sub(1).checked_div(level.item_bytes)?;
            let reach = isize::try_from(last_item).ok()?.checked_mul(level.stride)?;
            (lowest, highest) = (lowest.checked_add(reach.min(0))?, highest.checked_add(reach.max(0))?);
            item_bytes = level.item_bytes;
        }
        let (run, table_bytes) = match self.leaf {
            LEAF_BYTES => (item_bytes, 0),
            _ if self.table == 0 || self.leaf_size == 0 => return None,
            LEAF_GRAINS => (self.leaf_size, item_bytes.div_ceil(self.leaf_size).checked_mul(size_of::<isize>())?),
            LEAF_TREE => (1, self.leaf_size.checked_mul(size_of::<Entry>())?),
            _ => return None,
        };
        (lowest >= 0 && (highest as usize).checked_add(run)? <= span_bytes).then_some(table_bytes)
    }

    /// Drops the outer levels whose first item holds all of `bytes`. They would cost a division and narrow the word.
    pub(super) fn trimmed(mut self, bytes: usize) -> Side {
        while self.levels().first().is_some_and(|outer| self.offset + bytes <= outer.item_bytes) {
            self.levels.rotate_left(1);
            self.depth -= 1;
        }
        self
    }

    /// The widest word that is aligned, and in one piece, throughout `bytes`.
    pub(super) fn word_bytes(&self, bytes: usize) -> usize {
        let start = self.address | self.offset | self.table_alignment | bytes | WIDEST_WORD;
        let all = self.levels().iter().fold(start, |all, level| all | level.item_bytes | level.stride as usize);
        1 << all.trailing_zeros()
    }
}

const _: () = assert!(size_of::<Side>() == 128 && size_of::<Entry>() == 40);
