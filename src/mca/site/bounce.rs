//! Bounce buffers, which hold the packed bytes of a message that the site's PML cannot take where it is.
//!
//! One holds the whole message, since the peer may have a host buffer and know nothing of pieces.

use crate::datatype::Elements;
use crate::device::Result;
use crate::engine::{self, ARENA_BYTES, Block, Buffer, Engine};
use crate::mca::stand_in;
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::Outcome;
use crate::trace::{Route, Span, slow::Cause};
use crate::{stats, warn};

/// A longer block would stay pinned for good.
pub fn on_host(engine: Option<&'static Engine>, bytes: usize) -> Result<Block> {
    engine
        .filter(|_| bytes <= ARENA_BYTES)
        .and_then(|engine| engine.pinned(bytes))
        .map_or_else(|| Block::pageable(bytes), Ok)
}

pub fn reported<Value>(result: Result<Value>) -> Outcome<Value> {
    result.map_err(|error| {
        warn!("a message between nodes failed: {error}. Check that its buffer is allocated and that long.");
        MPI_ERR_OTHER
    })
}

/// Packs the first bytes of the data to an address, or unpacks them from there.
///
/// # Safety
/// Both hold so many bytes, and any stream has been waited for.
pub unsafe fn exchange(is_read: bool, data: &Elements, address: usize, bytes: usize) -> Outcome {
    let _span = Span::begin(if is_read { c"ferry pack" } else { c"ferry unpack" }, Route::SitePml, || bytes);
    // SAFETY: the caller's promise.
    let copy = || unsafe {
        if !data.is_contiguous() {
            let packed = Elements::of_bytes(address, bytes);
            return if is_read { packed.copy_from(data) } else { data.copy_from(&packed) };
        }
        let (own, packed) = (stand_in::buffer_without_wait(data.address, bytes)?, Buffer::at(address, bytes)?);
        let staged = if is_read { engine::copy(&packed, &own) } else { engine::copy(&own, &packed) }?;
        stats::STAGED_BYTES.add(staged);
        Cause::SitePml.add(staged);
        Ok(())
    };
    reported(copy())
}
