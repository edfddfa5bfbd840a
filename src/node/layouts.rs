//! How a buffer that is not in one piece is described to a peer, and made usable there.

use super::{Lease, Lifetime, SharedAddress, map, share, share_for};
use crate::engine::layout::Side;
use crate::engine::{Buffer, DeviceAddress, Engine, Place};
use bytemuck::{Pod, Zeroable};

/// What a peer needs besides the shared address of the buffer's lowest byte.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SharedLayout {
    /// Its address counts from that lowest byte.
    side: Side,
    /// Of no use if the side has no table.
    table: SharedAddress,
}

/// Shares one end of a message. `layout` is written only if the buffer has one that a peer can use.
#[inline]
pub fn share_buffer(buffer: &Buffer, layout: &mut Option<SharedLayout>, lifetime: Lifetime) -> Option<SharedAddress> {
    let nowhere = SharedAddress::nowhere(super::own()?.key());
    Some(match buffer.place() {
        Place::Device(at) => share_for(at, buffer.bytes(), lifetime),
        Place::Array(array, _, lowest) => share_array(buffer, lowest, array.span().1, layout, lifetime)
            .unwrap_or(SharedAddress { gpu: lowest.engine.info.identity, ..nowhere }),
        _ => nowhere,
    })
}

/// `None` unless one mapping gives a kernel all of the data.
#[inline(never)]
fn share_array(
    buffer: &Buffer,
    lowest: &DeviceAddress,
    span_bytes: usize,
    layout: &mut Option<SharedLayout>,
    lifetime: Lifetime,
) -> Option<SharedAddress> {
    let mut side = buffer.side().filter(|_| lowest.holds(span_bytes))?;
    side.address = side.address.wrapping_sub(lowest.address);
    let shared = SharedAddress { span_bytes, ..share_for(lowest, span_bytes, lifetime) };
    let table = if side.table == 0 { shared } else { share(&DeviceAddress::locate(side.table)?.ok()?) };
    *layout = Some(SharedLayout { side, table });
    Some(shared)
}

/// Makes `bytes` of a peer's buffer usable by an engine's datatype kernel, for as long as the leases are kept. `None`
/// means that they must be staged. `layout` is called only if the buffer has one.
pub fn map_side(
    engine: &'static Engine,
    shared: &SharedAddress,
    layout: impl FnOnce() -> SharedLayout,
    bytes: usize,
) -> Option<(Side, [Option<Lease>; 2])> {
    let plain = (SharedLayout { side: Side::default(), table: *shared }, bytes);
    let (SharedLayout { mut side, table }, span_bytes) =
        if shared.span_bytes > 0 { (layout(), shared.span_bytes) } else { plain };
    let table_bytes = side.table_bytes_if_within(bytes, span_bytes)?;
    // Within this process `map` leaves the length to the runtime, which a kernel cannot do.
    (table.owner == shared.owner && shared.can_be_mapped(bytes)).then_some(())?;
    let map = |shared, bytes| map(engine, shared, bytes).filter(|lease| lease.suits_kernels);
    let (data, table) = (map(shared, bytes)?, if side.table == 0 { None } else { Some(map(&table, table_bytes)?) });
    side.address = side.address.wrapping_add(data.address);
    side.table = table.as_ref().map_or(0, |table| table.address);
    Some((side, [Some(data), table]))
}
