//! Memory that the processes of a node share. Another process may write anything to it, so it holds only atomics and
//! plain data.

mod flags;
mod frees;
mod posted;
mod process;
mod segment;

pub use flags::{Flags, ORDERED_STREAMS, RING_JOBS, STREAMS, Sequence, Status};
pub use posted::{Line, Posted, Word, prefetch_to_write};
pub use process::{MOST_ENGINES, Process};
pub use segment::{Attached, PAGE_BYTES, SegmentKey, Shared};
