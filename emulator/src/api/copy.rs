//! Copies and fills.

use crate::call::api;
use crate::device::Device;
use crate::error::{Error, Result, require};
use crate::handles::Handle;
use crate::memory::{Kind, Span};
use crate::stream::{NULL_STREAM, Stream};

const INFER_DIRECTION: i32 = 4;
const WITHOUT_COMPUTE_UNITS: i32 = 1024;

/// When a call returns.
#[derive(Clone, Copy)]
enum Mode {
    /// When the work is done, unless it stays within one device.
    Blocking(Handle),
    /// At once, unless pageable memory takes part.
    Async(Handle),
}

/// An address and the distance between rows there.
type Rows = (usize, usize);

fn extent(pitch: usize, width: usize, height: usize) -> Result<usize> {
    require(pitch >= width, Error::INVALID_PITCH)?;
    pitch.checked_mul(height - 1).and_then(|rows| rows.checked_add(width)).ok_or(Error::INVALID_VALUE)
}

fn submit(stream: &Stream, blocks: bool, work: impl Fn() + Send + Sync + 'static) -> Result {
    if blocks {
        return stream.run_in_order(work);
    }
    stream.enqueue(work).map(drop)
}

fn copy_2d(
    (to, to_pitch): Rows,
    (from, from_pitch): Rows,
    (width, height): (usize, usize),
    direction: i32,
    mode: Mode,
) -> Result {
    // HIP goes by the addresses, whichever valid direction it is told.
    require(matches!(direction, 0..=INFER_DIRECTION | WITHOUT_COMPUTE_UNITS), Error::INVALID_DIRECTION)?;
    let (Mode::Blocking(stream) | Mode::Async(stream)) = mode;
    let stream = Stream::get(stream)?;
    if width == 0 || height == 0 {
        return Ok(());
    }
    let to = Span::new(to, extent(to_pitch, width, height)?)?;
    let from = Span::new(from, extent(from_pitch, width, height)?)?;
    let blocks = match mode {
        Mode::Blocking(_) => to.device().is_none() || to.device() != from.device(),
        Mode::Async(_) => to.region.is_none() || from.region.is_none(),
    };
    let regions = [to.region.clone(), from.region.clone()];
    if let [Some(to), Some(from)] = regions.each_ref().map(|region| Some(region.as_ref()?.block.as_ref()?.physical)) {
        crate::links::count(from, to, width * height);
    }
    submit(&stream, blocks, move || {
        let (to, from) = (to.pointer(), from.pointer());
        for row in 0..height {
            // SAFETY: the spans were checked and keep their memory mapped; pageable memory is the waiting caller's.
            unsafe { to.add(row * to_pitch).copy_from(from.add(row * from_pitch), width) };
        }
    })?;
    for region in regions.iter().flatten().filter(|region| !blocks && region.kind == Kind::Imported) {
        *region.last_copy.lock() = Some(stream.end());
    }
    Ok(())
}

fn copy(to: usize, from: usize, bytes: usize, direction: i32, mode: Mode) -> Result {
    copy_2d((to, bytes), (from, bytes), (bytes, 1), direction, mode)
}

fn fill<T: Copy + Send + Sync + 'static>(address: usize, value: T, count: usize, mode: Mode) -> Result {
    let (Mode::Blocking(stream) | Mode::Async(stream)) = mode;
    let stream = Stream::get(stream)?;
    if count == 0 {
        return Ok(());
    }
    require(address.is_multiple_of(align_of::<T>()), Error::INVALID_VALUE)?;
    let span = Span::known(address, count.saturating_mul(size_of::<T>()))?;
    // Unlike CUDA's, HIP's SYNC_MEMOPS does not make a fill wait.
    let blocks = matches!(mode, Mode::Blocking(_)) && span.device().is_none();
    submit(&stream, blocks, move || {
        // SAFETY: the span was checked for size and alignment, and keeps its memory mapped.
        unsafe { std::slice::from_raw_parts_mut(span.pointer().cast::<T>(), count) }.fill(value);
    })
}

const BLOCKING: Mode = Mode::Blocking(NULL_STREAM);

api! { Runtime:
    fn hipMemcpy(to: usize, from: usize, bytes: usize, direction: i32) {
        copy(to, from, bytes, direction, BLOCKING)
    }

    fn hipMemcpyWithStream(to: usize, from: usize, bytes: usize, direction: i32, stream: Handle) {
        copy(to, from, bytes, direction, Mode::Blocking(stream))
    }

    fn hipMemcpyAsync(to: usize, from: usize, bytes: usize, direction: i32, stream: Handle) {
        copy(to, from, bytes, direction, Mode::Async(stream))
    }

    fn hipMemcpyHtoD(to: usize, from: usize, bytes: usize) {
        copy(to, from, bytes, INFER_DIRECTION, BLOCKING)
    }

    fn hipMemcpyDtoH(to: usize, from: usize, bytes: usize) {
        copy(to, from, bytes, INFER_DIRECTION, BLOCKING)
    }

    fn hipMemcpyDtoD(to: usize, from: usize, bytes: usize) {
        copy(to, from, bytes, INFER_DIRECTION, BLOCKING)
    }

    fn hipMemcpyHtoDAsync(to: usize, from: usize, bytes: usize, stream: Handle) {
        copy(to, from, bytes, INFER_DIRECTION, Mode::Async(stream))
    }

    fn hipMemcpyDtoHAsync(to: usize, from: usize, bytes: usize, stream: Handle) {
        copy(to, from, bytes, INFER_DIRECTION, Mode::Async(stream))
    }

    fn hipMemcpyDtoDAsync(to: usize, from: usize, bytes: usize, stream: Handle) {
        copy(to, from, bytes, INFER_DIRECTION, Mode::Async(stream))
    }

    fn hipMemcpyPeer(to: usize, to_device: i32, from: usize, from_device: i32, bytes: usize) {
        Device::new(to_device).and(Device::new(from_device))?;
        copy(to, from, bytes, INFER_DIRECTION, BLOCKING)
    }

    fn hipMemcpyPeerAsync(to: usize, to_device: i32, from: usize, from_device: i32, bytes: usize, stream: Handle) {
        Device::new(to_device).and(Device::new(from_device))?;
        copy(to, from, bytes, INFER_DIRECTION, Mode::Async(stream))
    }

    fn hipMemcpy2D(
        to: usize, to_pitch: usize, from: usize, from_pitch: usize, width: usize, height: usize, direction: i32,
    ) {
        copy_2d((to, to_pitch), (from, from_pitch), (width, height), direction, BLOCKING)
    }

    fn hipMemcpy2DAsync(
        to: usize, to_pitch: usize, from: usize, from_pitch: usize, width: usize, height: usize, direction: i32,
        stream: Handle,
    ) {
        copy_2d((to, to_pitch), (from, from_pitch), (width, height), direction, Mode::Async(stream))
    }

    fn hipMemset(address: usize, value: i32, bytes: usize) {
        fill(address, value as u8, bytes, BLOCKING)
    }

    fn hipMemsetAsync(address: usize, value: i32, bytes: usize, stream: Handle) {
        fill(address, value as u8, bytes, Mode::Async(stream))
    }

    fn hipMemsetD32(address: usize, value: i32, count: usize) {
        fill(address, value, count, BLOCKING)
    }

    fn hipMemsetD32Async(address: usize, value: i32, count: usize, stream: Handle) {
        fill(address, value, count, Mode::Async(stream))
    }
}
