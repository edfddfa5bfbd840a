//! Copies between buffers that are not in one piece, and how such a buffer is described to a peer.

use super::node::{Completion, Node};
use crate::datatype::{Packer, Side};
use crate::device::{Gpu, Result};

impl Node {
    /// Queues one kernel that copies `bytes` of the packed stream, after earlier work of `enqueue`. An error means that
    /// nothing was queued; `Layout::blocks` then gives the pieces to copy.
    ///
    /// # Safety
    /// Kernels on `gpu` can address the bytes of both sides, and their layouts live, until the copy has ended.
    pub unsafe fn copy_sides(&mut self, gpu: &'static Gpu, to: Side, from: Side, bytes: usize) -> Result<Completion> {
        let packer = Packer::of(gpu)?;
        // SAFETY: the caller's promise.
        self.enqueue(gpu, |stream| unsafe { packer.launch(to, from, bytes, stream) })
    }
}
