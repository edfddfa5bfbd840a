//! A blocking copy between any two buffers of this process.

use super::{Buffer, Callback, Engine, Kernel, Pipeline, Place, Reader, Supply, Writer};
use crate::device::Result;

const CHUNK_BYTES: usize = 1 << 20;

/// The offset and length of each piece of a move, starting at the end that is overwritten first.
pub fn pieces(to: usize, from: usize, bytes: usize, piece: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut offsets = (0..if to == from { 0 } else { bytes }).step_by(piece.max(1));
    std::iter::from_fn(move || if to < from { offsets.next() } else { offsets.next_back() })
        .map(move |offset| (offset, piece.min(bytes - offset)))
}

/// Copies as much as both buffers hold, and returns how many bytes passed between a device and the host. The buffers may
/// overlap if they are plain bytes, or parts of one array.
pub fn copy(to: &Buffer, from: &Buffer) -> Result<usize> {
    let bytes = to.bytes().min(from.bytes());
    let starts = match (to.place(), from.place()) {
        (Place::Device(to), Place::Device(from)) => Some((to.address, from.address)),
        (Place::Array(one, to, _), Place::Array(other, from, _)) if std::ptr::eq(*one, *other) => Some((*to, *from)),
        _ => None,
    };
    let overlap = starts.filter(|(to, from)| to.abs_diff(*from) < bytes);
    // SAFETY: each end is within a buffer.
    unsafe {
        match (*to.place(), *from.place()) {
            _ if bytes == 0 => return Ok(0),
            (Place::Device(at), _) if at.allocation.lives_on_host && overlap.is_none() => {
                return copy(&Buffer::new(Place::Host(at.address), bytes), from);
            }
            (_, Place::Device(at)) if at.allocation.lives_on_host && overlap.is_none() => {
                return copy(to, &Buffer::new(Place::Host(at.address), bytes));
            }
            // Ends that are far enough apart take a few copies that do not overlap.
            (Place::Device(to), Place::Device(from)) if to.address.abs_diff(from.address) >= bytes.min(CHUNK_BYTES) => {
                let mut pieces = pieces(to.address, from.address, bytes, to.address.abs_diff(from.address));
                return pieces
                    .try_for_each(|(at, bytes)| to.engine.copy(to.address + at, from.address + at, bytes))
                    .map(|()| 0);
            }
            (Place::Host(address), _) if from.packed_side().is_none() => _ = from.exchange(true, 0, address, bytes)?,
            (_, Place::Host(address)) if to.packed_side().is_none() => _ = to.exchange(false, 0, address, bytes)?,
            _ => {
                if let Some(engine) = to.engine().filter(|engine| overlap.is_none() && from.engine() == Some(engine))
                    && let Some((to, from)) = to.side().zip(from.side())
                    && engine.kernel(Kernel::Pack).is_ok()
                {
                    return engine.run(|stream| engine.launch_pack(to, from, bytes, stream)).map(|()| 0);
                }
                let supply = Supply::suiting(if from.engine().is_some() { from } else { to });
                let is_backward = overlap.is_some_and(|(to, from)| to > from);
                Pipeline::new(bytes, CHUNK_BYTES, supply).run(&mut Reader(from), &mut Writer(to), is_backward)?;
            }
        }
    }
    Ok(if to.engine().or(from.engine()).is_some() { bytes } else { 0 })
}

/// Passes bytes through host memory: `fetch` fills a chunk with those at an offset, and `deliver` takes them.
pub fn relay(
    engine: Option<&'static Engine>,
    bytes: usize,
    fetch: impl FnMut(usize, &mut [u8]) -> Result<()>,
    deliver: impl FnMut(usize, &mut [u8]) -> Result<()>,
) -> Result<()> {
    // SAFETY: the supply is not in place.
    let pipeline = unsafe { Pipeline::new(bytes, CHUNK_BYTES, engine.map_or(Supply::Pageable, Supply::Pinned)) };
    pipeline.run(&mut Callback(fetch), &mut Callback(deliver), false)
}

impl Buffer<'_> {
    /// Fills the buffer by way of host memory, as `relay` does.
    pub fn fill_with(&self, fetch: impl FnMut(usize, &mut [u8]) -> Result<()>) -> Result<()> {
        // SAFETY: the supply is not in place.
        let pipeline = unsafe { Pipeline::new(self.bytes(), CHUNK_BYTES / 2, Supply::suiting(self)) };
        pipeline.run(&mut Callback(fetch), &mut Writer(self), false)
    }

    /// Copies by way of host memory, even where one copy of the runtime's would do.
    pub fn stage_from(&self, from: &Buffer) -> Result<()> {
        // SAFETY: the supply is not in place.
        let pipeline = unsafe { Pipeline::new(self.bytes().min(from.bytes()), CHUNK_BYTES, Supply::suiting(from)) };
        pipeline.run(&mut Reader(from), &mut Writer(self), false)
    }
}
