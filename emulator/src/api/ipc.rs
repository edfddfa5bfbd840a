//! Sharing memory and events between processes.

use std::process;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::call::{Out, api};
use crate::device::Device;
use crate::error::{Error, Result, fault, require};
use crate::event::{EVENTS, Event};
use crate::handles::Handle;
use crate::ledger::{Block, Export};
use crate::memory::{self, Kind};
use crate::settings::SETTINGS;
use crate::stream::stall_device;

/// Makes opening and closing a mapping atomic with its count.
static IMPORTS: Mutex<()> = Mutex::new(());

/// The part of a handle that HIP writes, with size, offset and process id where HIP has them.
#[repr(C, packed)]
#[derive(Clone, Copy)]
struct Written {
    export: Export,
    bytes: usize,
    offset: usize,
    process: u32,
}

/// `hipIpcMemHandle_t` and `hipIpcEventHandle_t`.
#[repr(C)]
struct IpcHandle {
    written: Written,
    _untouched: [u8; 64 - size_of::<Written>()],
}

impl Written {
    fn new(export: Export, offset: usize) -> Self {
        Self { export, bytes: export.bytes, offset, process: process::id() }
    }
}

impl IpcHandle {
    fn foreign_export(&self) -> Result<Export> {
        require(self.written.process != process::id(), Error::INVALID_CONTEXT)?;
        require(self.written.process != 0, Error::INVALID_VALUE)?;
        Ok(self.written.export)
    }
}

fn open(export: &Export) -> Result<usize> {
    let device = Device::current();
    let block = Block::import(export).ok_or(Error::INVALID_DEVICE_POINTER)?;
    require(device.can_map(block.physical), Error::INVALID_DEVICE_POINTER)?;
    let (own, owner) = (device.physical(), block.physical);
    let block =
        if own != owner && SETTINGS.garbled == Some(owner) { Block::allocate(owner, export.bytes)? } else { block };
    let _imports = IMPORTS.lock();
    match memory::find_import(&block, device) {
        Some(region) => {
            region.opens.fetch_add(1, Relaxed);
            Ok(region.start)
        }
        None => memory::map_block(Kind::Imported, block, export.bytes, 0),
    }
}

api! { Runtime:
    fn hipIpcGetMemHandle(out: Out<Written>, address: usize) {
        let region = memory::find(address).ok_or(Error::INVALID_VALUE)?;
        if region.kind == Kind::Mapped {
            fault(format_args!("{address:#x} is VMM memory, whose IPC handle leaks or upsets the kernel driver"));
        }
        require(region.kind == Kind::Device, Error::INVALID_VALUE)?;
        let block = region.block.as_ref().ok_or(Error::INVALID_VALUE)?;
        // With ROCm 7.0's dmabuf handles, a new allocation at an old address can get the old bytes.
        let export = block.export(region.start, region.bytes, SETTINGS.rocm < 7);
        out.set(Written::new(export, address - region.start))
    }

    /// Gives the base of the allocation, whichever address in it was exported.
    fn hipIpcOpenMemHandle(out: Out<usize>, handle: IpcHandle, flags: u32) {
        let lazy_enable_peer_access = u32::from(SETTINGS.rocm >= 6);
        require(flags == lazy_enable_peer_access, Error::INVALID_VALUE)?;
        out.set_with(|| open(&handle.foreign_export()?))
    }

    fn hipIpcCloseMemHandle(address: usize) {
        let region = memory::find_start(address, &[Kind::Imported]).ok_or(Error::INVALID_VALUE)?;
        if SETTINGS.rocm >= 6 {
            stall_device(region.device);
        } else if region.last_copy.lock().as_ref().is_some_and(|copy| !copy.has_been_seen()) {
            fault(format_args!("the mapping at {address:#x} is closed, but nothing has waited for a copy that uses it"));
        }
        let _imports = IMPORTS.lock();
        if region.opens.fetch_sub(1, Relaxed) == 1 { region.remove() } else { Ok(()) }
    }

    fn hipIpcGetEventHandle(out: Out<Written>, event: Handle) {
        out.set(Written::new(EVENTS.get(event)?.export()?, 0))
    }

    fn hipIpcOpenEventHandle(out: Out<Handle>, handle: IpcHandle) {
        out.set_with(|| Ok(EVENTS.insert(Event::import(&handle.foreign_export()?)?)))
    }
}
