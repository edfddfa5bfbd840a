//! Copies between buffers that are not in one piece, and how such a buffer is described to a peer.

use super::buffer::{Buffer, DeviceAddress, Place};
use super::exports::SharedAddress;
use super::node::{Completion, Lease, Node};
use super::ticket::Posted;
use crate::datatype::{Packer, Side};
use crate::device::{Gpu, Result};

/// What a peer needs besides the shared address of the buffer's lowest byte.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct SharedLayout {
    /// Its address counts from that lowest byte.
    side: Side,
    /// Of no use if the side has no table.
    table: SharedAddress,
}

/// A peer's buffer as a kernel of this rank takes it. Give it to `Node::release_side` after the work has ended.
#[must_use]
pub struct LeasedSide {
    pub side: Side,
    pub data: Lease,
    pub table: Option<Lease>,
}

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

    /// Shares one end of a message. `layout` is written only if the buffer has one.
    #[inline]
    pub(super) fn share_buffer(&mut self, buffer: &Buffer, layout: &Posted<SharedLayout>) -> SharedAddress {
        match buffer.device() {
            None => SharedAddress::nowhere(self.key()),
            Some(device) if buffer.array().is_none() => self.share(device),
            Some(device) => self.share_array(buffer, device, layout).unwrap_or_else(|| SharedAddress {
                gpu: device.gpu.info.identity,
                ..SharedAddress::nowhere(self.key())
            }),
        }
    }

    /// `None` unless one mapping gives a kernel all of the data.
    fn share_array(
        &mut self,
        buffer: &Buffer,
        lowest: &DeviceAddress,
        layout: &Posted<SharedLayout>,
    ) -> Option<SharedAddress> {
        let (mut side, (_, span_bytes)) = (buffer.side()?, buffer.array()?.span());
        side.address = side.address.wrapping_sub(lowest.address);
        let table = match side.table {
            0 => SharedAddress::nowhere(self.key()),
            table => self.share(&DeviceAddress::locate(table)?.ok()?),
        };
        layout.set(SharedLayout { side, table });
        lowest
            .allocation
            .contains(lowest.address, span_bytes)
            .then(|| SharedAddress { span_bytes, ..self.share(lowest) })
    }

    /// Makes `bytes` of a peer's buffer usable by the datatype kernel on `gpu`. `None` means that they must be staged.
    pub(super) fn map_side(
        &mut self,
        gpu: &'static Gpu,
        shared: &SharedAddress,
        layout: &Posted<SharedLayout>,
        bytes: usize,
    ) -> Option<LeasedSide> {
        let plain = SharedLayout { side: Side::default(), table: *shared };
        let SharedLayout { mut side, table } = if shared.span_bytes > 0 { layout.get() } else { plain };
        let span_bytes = if shared.span_bytes > 0 { shared.span_bytes } else { bytes };
        let table_bytes = side.table_bytes_if_within(bytes, span_bytes)?;
        if table.owner != shared.owner {
            return None;
        }
        // Within this process `map` leaves the length to the runtime, which a kernel cannot do.
        let data = shared.can_be_mapped(bytes).then(|| self.map(gpu, shared, bytes))??;
        let table = if side.table == 0 { None } else { self.map(gpu, &table, table_bytes) };
        let is_usable = data.suits_kernels && table.as_ref().map_or(side.table == 0, |table| table.suits_kernels);
        side.address = side.address.wrapping_add(data.address);
        side.table = table.as_ref().map_or(0, |table| table.address);
        let leased = LeasedSide { side, data, table };
        if is_usable {
            return Some(leased);
        }
        self.release_side(leased);
        None
    }

    /// Packs a peer's buffer that has a layout into one on the host. `None` means that it must be staged.
    pub(super) fn fetch_array(
        &mut self,
        gpu: &'static Gpu,
        source: &SharedAddress,
        layout: &Posted<SharedLayout>,
        target: &Buffer,
        bytes: usize,
    ) -> Option<Result<()>> {
        let packer = Packer::of(gpu).ok().filter(|packer| packer.reaches_host())?;
        let source = self.map_side(gpu, source, layout, bytes)?;
        // SAFETY: the lease is kept until the last read has returned, and a buffer has room for its bytes.
        let fetched = unsafe {
            match *target.place() {
                Place::Host(address) => {
                    packer.read(source.side, std::slice::from_raw_parts_mut(address as *mut u8, bytes))
                }
                _ => self.relay(target, bytes, |offset, chunk| packer.read(source.side.skip(offset), chunk)),
            }
        };
        self.release_side(source);
        Some(fetched)
    }

    pub(super) fn release_side(&mut self, leased: LeasedSide) {
        leased.table.into_iter().chain([leased.data]).for_each(|lease| self.release(lease));
    }
}
