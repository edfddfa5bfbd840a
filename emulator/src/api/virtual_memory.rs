//! Virtual memory management: reserved addresses, and chunks of device memory that are mapped into them.

use std::fs::File;
use std::io::Write;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::call::{Array, Out, api};
use crate::device::Device;
use crate::error::{Error, Result, fault, require};
use crate::handles::{Handle, Handles};
use crate::ledger::{Block, Export};
use crate::memory::{self, Kind, Region};
use crate::reservation::{GRANULARITY, Reservation};
use crate::settings::SETTINGS;
use crate::stream::Stream;

const ON_A_DEVICE: u32 = 1;
const FILE_DESCRIPTOR: u32 = 1;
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
    _kind: u32,
    handle_type: u32,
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
        let Properties { handle_type, location, .. } = &properties.get(1)?[0];
        let mut block = Block::allocate(location.device()?.physical(), bytes)?;
        block.has_handle_type = *handle_type == FILE_DESCRIPTOR;
        out.set_with(|| Ok(CHUNKS.insert(Arc::new(block))))
    }

    /// The memory lasts until it is unmapped too.
    fn hipMemRelease(chunk: Handle) {
        CHUNKS.remove(chunk).map(drop)
    }

    fn hipMemRetainAllocationHandle(out: Out<Handle>, address: usize) {
        if !SETTINGS.is_rocm_7_14 {
            fault("before ROCm 7.14, hipMemRetainAllocationHandle may crash, or retain nothing");
        }
        let chunk = memory::find(address).filter(|region| region.kind == Kind::Mapped).ok_or(Error::INVALID_VALUE)?;
        out.set_with(|| Ok(CHUNKS.insert(chunk.block.clone().ok_or(Error::INVALID_VALUE)?)))
    }

    /// The file only names the chunk. A real one also keeps it alive.
    fn hipMemExportToShareableHandle(out: Out<i32>, chunk: Handle, handle_type: u32, _flags: u64) {
        let block = CHUNKS.get(chunk)?;
        require(handle_type == FILE_DESCRIPTOR && block.has_handle_type, Error::INVALID_VALUE)?;
        let Export { process, serial, bytes, .. } = block.export(0, block.bytes, true);
        let write = |mut file: File| file.write_all([process, serial, bytes].map(usize::to_ne_bytes).as_flattened()).map(|()| file);
        out.set_with(|| tempfile::tempfile().and_then(write).map(File::into_raw_fd).map_err(|_| Error::OUT_OF_MEMORY))
    }

    fn hipMemImportFromShareableHandle(out: Out<Handle>, file: usize, handle_type: u32) {
        require(handle_type == FILE_DESCRIPTOR && (1..=i32::MAX as usize).contains(&file), Error::INVALID_VALUE)?;
        // SAFETY: HIP's contract has the caller pass an open descriptor.
        let (file, mut words) = (unsafe { BorrowedFd::borrow_raw(file as i32) }, [[0; size_of::<usize>()]; 3]);
        let read = file.try_clone_to_owned().and_then(|file| File::from(file).read_exact_at(words.as_flattened_mut(), 0));
        let [process, serial, bytes] = words.map(usize::from_ne_bytes);
        let block = read.ok().and_then(|()| Block::import(&Export { process, address: 0, serial, bytes }));
        let block = block.filter(|block| Device::current().can_map(block.physical)).ok_or(Error::INVALID_VALUE)?;
        out.set_with(|| Ok(CHUNKS.insert(Arc::new(block))))
    }

    /// It waits for the null stream.
    fn hipMemMap(start: usize, bytes: usize, offset: usize, chunk: Handle, _flags: u64) {
        let block = CHUNKS.get(chunk)?;
        require(offset == 0 && bytes == block.bytes, Error::INVALID_VALUE)?;
        Stream::get(0)?.run_in_order(|| {})?;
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
