//! A copy of a buffer in host memory, laid out as the original, for code that cannot take a device address.

use super::Elements;
use crate::device::{Error, Result};
use crate::shm::PAGE_BYTES;
use memmap2::{MmapOptions, MmapRaw};

pub struct HostCopy {
    /// Gaps are never touched, and so take no memory.
    _memory: MmapRaw,
    /// From an address in the original to the same place in the copy.
    distance: usize,
}

impl HostCopy {
    /// With room for all of the blocks.
    pub fn new(blocks: impl IntoIterator<Item = Elements>) -> Result<HostCopy> {
        let spans = blocks.into_iter().filter(|block| block.bytes() > 0).map(|block| block.span());
        let span = spans.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end)).unwrap_or(0..0);
        let start = span.start - span.start % PAGE_BYTES;
        let mut memory = MmapOptions::new().len(span.end - start).no_reserve_swap().map_anon().map_err(|error| {
            Error::Unavailable(format!("there is no host memory for a copy of {} bytes: {error}", span.len()))
        })?;
        Ok(HostCopy { distance: (memory.as_mut_ptr() as usize).wrapping_sub(start), _memory: memory.into() })
    }

    pub fn address_for(&self, original: usize) -> usize {
        original.wrapping_add(self.distance)
    }

    fn copy_of(&self, block: &Elements) -> Elements {
        Elements { address: self.address_for(block.address), ..*block }
    }

    /// # Safety
    /// The block is valid, and lies within those that `new` was given.
    pub unsafe fn download(&self, block: &Elements) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy_of(block).copy_from(block) }
    }

    /// # Safety
    /// As for `download`.
    pub unsafe fn upload(&self, block: &Elements) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { block.copy_from(&self.copy_of(block)) }
    }
}
