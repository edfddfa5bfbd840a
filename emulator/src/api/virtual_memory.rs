//! Virtual memory management: reserved addresses, and chunks of device memory that are mapped into them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::call::{Array, Out, api};
use crate::device::Device;
use crate::error::{Error, Result, require};
use crate::handles::{Handle, Handles};
use crate::ledger::Block;
use crate::memory::{self, Kind, Region};
use crate::reservation::{GRANULARITY, Reservation};
use crate::settings::SETTINGS;

const ON_A_DEVICE: u32 = 1;
const READ_AND_WRITE: u32 = 3;

static CHUNKS: Handles<Block> = Handles::new(Error::INVALID_VALUE);

/// `hipMemLocation`.
#[repr(C)]
struct Location {
    kind: u32,
    ordinal: i32,
}

impl Location {
    fn device(&self) -> Result<Device> {
        require(self.kind == ON_A_DEVICE, Error::INVALID_VALUE).and_then(|()| Device::new(self.ordinal))
    }
}

/// The front of `hipMemAllocationProp`.
#[repr(C)]
struct Properties {
    _kind_and_handle_types: [u32; 2],
    location: Location,
}

/// `hipMemAccessDesc`.
#[repr(C)]
struct Access {
    location: Location,
    flags: u32,
}

fn require_whole_granules(bytes: usize) -> Result {
    require(SETTINGS.rocm >= 6, Error::NOT_SUPPORTED)?;
    require(bytes > 0 && bytes.is_multiple_of(GRANULARITY), Error::INVALID_VALUE)
}

/// The mapped chunks that make up a range exactly.
fn chunks_of(start: usize, bytes: usize) -> Result<Vec<Arc<Region>>> {
    let (mut chunks, mut address) = (Vec::new(), start);
    while address - start < bytes {
        chunks.push(memory::find_start(address, &[Kind::Mapped]).ok_or(Error::INVALID_VALUE)?);
        address += chunks[chunks.len() - 1].bytes;
    }
    require(address - start == bytes, Error::INVALID_VALUE).map(|()| chunks)
}

api! { Runtime:
    fn hipMemGetAllocationGranularity(out: Out<usize>, properties: Array<Properties>, _option: u32) {
        properties.get(1)?[0].location.device()?;
        out.set(GRANULARITY)
    }

    fn hipMemAddressReserve(out: Out<usize>, bytes: usize, _alignment: usize, _wish: usize, _flags: u64) {
        require_whole_granules(bytes)?;
        out.set_with(|| Reservation::create(bytes))
    }

    fn hipMemAddressFree(start: usize, bytes: usize) {
        Reservation::free(start, bytes)
    }

    fn hipMemCreate(out: Out<Handle>, bytes: usize, properties: Array<Properties>, _flags: u64) {
        require_whole_granules(bytes)?;
        let device = properties.get(1)?[0].location.device()?;
        out.set_with(|| Ok(CHUNKS.insert(Arc::new(Block::allocate(device.physical(), bytes)?))))
    }

    /// The memory lasts until it is unmapped too.
    fn hipMemRelease(chunk: Handle) {
        CHUNKS.remove(chunk).map(drop)
    }

    fn hipMemMap(start: usize, bytes: usize, offset: usize, chunk: Handle, _flags: u64) {
        let block = CHUNKS.get(chunk)?;
        require(offset == 0 && bytes == block.bytes, Error::INVALID_VALUE)?;
        memory::map_chunk(start, block)
    }

    /// Unlike `hipFree`, it waits for nothing.
    fn hipMemUnmap(start: usize, bytes: usize) {
        chunks_of(start, bytes)?.iter().try_for_each(|chunk| chunk.remove())
    }

    fn hipMemSetAccess(start: usize, bytes: usize, accesses: Array<Access>, count: usize) {
        let chunks = chunks_of(start, bytes)?;
        for Access { location, flags } in accesses.get(count)? {
            let bit = location.device()?.bit();
            for chunk in &chunks {
                chunk.access.fetch_and(!bit, Relaxed);
                chunk.access.fetch_or(if *flags == READ_AND_WRITE { bit } else { 0 }, Relaxed);
            }
        }
        Ok(())
    }

    /// ROCm 5's is a stub, which succeeds for any address and writes nothing.
    fn hipMemGetAccess(out: Out<u64>, location: Array<Location>, address: usize) {
        if SETTINGS.rocm == 5 {
            return Ok(());
        }
        let chunk = memory::find(address).filter(|region| region.kind == Kind::Mapped).ok_or(Error::INVALID_VALUE)?;
        out.set(if chunk.is_mapped_on(location.get(1)?[0].device()?) { READ_AND_WRITE.into() } else { 0 })
    }
}
