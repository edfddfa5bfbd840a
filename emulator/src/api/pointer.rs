//! Pointer queries, whose answers depend on the ROCm version.

use std::sync::atomic::Ordering::Relaxed;

use crate::call::{Array, Out, api};
use crate::error::{Error, Result, require};
use crate::memory::{self, Kind};
use crate::settings::SETTINGS;

const MEMORY_TYPE: i32 = 2;
const DEVICE_POINTER: i32 = 3;
const HOST_POINTER: i32 = 4;
const SYNC_MEMOPS: i32 = 6;
const BUFFER_ID: i32 = 7;
const IS_MANAGED: i32 = 8;
const DEVICE_ORDINAL: i32 = 9;
const RANGE_START: i32 = 11;
const RANGE_SIZE: i32 = 12;
const MAPPED: i32 = 13;
const LAST_ATTRIBUTE: i32 = 17;

/// `hipPointerAttribute_t`.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    memory_type: u32,
    device: i32,
    device_pointer: usize,
    host_pointer: usize,
    is_managed: i32,
    allocation_flags: u32,
}

fn memory_type(kind: Kind) -> u32 {
    let (host, device, managed) = if SETTINGS.rocm == 5 { (0, 1, 4) } else { (1, 2, 3) };
    match kind {
        Kind::Pinned | Kind::Registered | Kind::Aliased => host,
        Kind::Device | Kind::Pool | Kind::Imported | Kind::Mapped | Kind::Hsa => device,
        Kind::Managed => managed,
    }
}

/// Writes one attribute, exactly as wide as HIP does.
fn get_attribute(out: &Out<u8>, attribute: i32, address: usize) -> Result {
    let Some(region) = memory::find(address) else {
        match attribute {
            MEMORY_TYPE | BUFFER_ID | RANGE_SIZE | MAPPED => out.cast().set(0_u32)?,
            DEVICE_POINTER | HOST_POINTER | RANGE_START => out.cast().set(0_usize)?,
            IS_MANAGED => out.set(0)?,
            _ => {}
        }
        return Err(Error::INVALID_VALUE);
    };
    let managed = region.kind == Kind::Managed;
    match attribute {
        MEMORY_TYPE if managed && SETTINGS.rocm < 7 => out.cast().set(memory_type(Kind::Pinned)),
        MEMORY_TYPE => out.cast().set(memory_type(region.kind)),
        DEVICE_POINTER => out.cast().set(region.on_device(address)),
        HOST_POINTER if region.block.is_none() => out.cast().set(region.on_host(address)),
        HOST_POINTER => out.cast().set(0_usize).and(Err(Error::INVALID_VALUE)),
        SYNC_MEMOPS => out.set(region.sync_memops.load(Relaxed).into()),
        BUFFER_ID => out.cast().set(region.id),
        IS_MANAGED => out.set(managed.into()),
        DEVICE_ORDINAL => out.cast().set(region.device.ordinal()),
        RANGE_START => out.cast().set(region.start),
        RANGE_SIZE => out.cast().set(region.bytes as u32),
        MAPPED => out.set(1),
        1..=LAST_ATTRIBUTE => Err(Error::NOT_SUPPORTED),
        _ => Err(Error::INVALID_VALUE),
    }
}

api! { Runtime:
    fn hipPointerGetAttributes(out: Out<Attributes>, address: usize) {
        require(address != 0 || SETTINGS.rocm >= 7, Error::INVALID_VALUE)?;
        let Some(region) = memory::find(address) else {
            require(SETTINGS.rocm >= 6, Error::INVALID_VALUE)?;
            return out.set(Attributes { device: -2, ..Attributes::default() });
        };
        out.set(Attributes {
            memory_type: memory_type(region.kind),
            device: region.device.ordinal(),
            device_pointer: region.on_device(address),
            host_pointer: if region.block.is_none() { region.on_host(address) } else { 0 },
            is_managed: (region.kind == Kind::Managed).into(),
            allocation_flags: region.flags,
        })
    }

    fn hipPointerGetAttribute(out: Out<u8>, attribute: i32, address: usize) {
        get_attribute(&out, attribute, address)
    }

    fn hipDrvPointerGetAttributes(count: u32, attributes: Array<i32>, outs: Array<Out<u8>>, address: usize) {
        require(count > 0 && address != 0, Error::INVALID_VALUE)?;
        for (&attribute, out) in attributes.get(count as usize)?.iter().zip(outs.get(count as usize)?) {
            // HIP swallows the failures of single attributes.
            let _ = get_attribute(out, attribute, address);
        }
        Ok(())
    }

    fn hipPointerSetAttribute(value: Array<u8>, attribute: i32, address: usize) {
        require(attribute == SYNC_MEMOPS, Error::INVALID_VALUE)?;
        let region = memory::find(address).ok_or(Error::INVALID_DEVICE_POINTER)?;
        region.sync_memops.store(value.get(1)?[0] != 0, Relaxed);
        Ok(())
    }

    fn hipMemGetAddressRange(start: Out<usize>, bytes: Out<usize>, address: usize) {
        let region = memory::find(address).ok_or(Error::NOT_FOUND)?;
        // HIP answers for all that only HSA knows with one object that covers the address space.
        let range = if region.kind == Kind::Hsa { (0, usize::MAX) } else { (region.start, region.bytes) };
        start.set_if_wanted(range.0);
        bytes.set_if_wanted(range.1);
        Ok(())
    }
}
