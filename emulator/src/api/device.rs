//! Versions, errors, device selection and peer access.

use std::ffi::c_char;

use super::module;
use crate::call::{LAST_ERROR, Out, api};
use crate::device::Device;
use crate::error::{Error, Result, require};
use crate::event::EVENTS;
use crate::links;
use crate::memory;
use crate::settings::SETTINGS;
use crate::stream::{STREAMS, synchronize_device};

/// Major * 10^7 + minor * 10^5 + patch, of ROCm 5.7, 6.3, 7.14 and 7.0.
fn version() -> i32 {
    match SETTINGS.rocm {
        5 => 50_731_921,
        6 => 60_342_134,
        _ if SETTINGS.is_rocm_7_14 => 71_460_850,
        _ => 70_051_831,
    }
}

fn as_result(last_error: i32) -> Result {
    require(Device::all().next().is_some(), Error::NO_DEVICE)?;
    require(last_error == 0, Error(last_error))
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(code: i32) -> *const c_char {
    Error(code).describe().0.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString(code: i32) -> *const c_char {
    Error(code).describe().1.as_ptr()
}

api! { Standalone:
    fn hipRuntimeGetVersion(out: Out<i32>) {
        out.set(version())
    }

    fn hipDriverGetVersion(out: Out<i32>) {
        out.set(version())
    }

    fn hipGetLastError() {
        as_result(LAST_ERROR.take())
    }

    fn hipPeekAtLastError() {
        as_result(LAST_ERROR.get())
    }
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDeviceCount(out: Out<i32>) -> i32 {
    #[linkme::distributed_slice(crate::call::CALLS)]
    static CALL: crate::call::Call = crate::call::Call::new("hipGetDeviceCount", crate::call::Class::Runtime);
    // Alone among the functions, this one writes its output when it fails too.
    out.set_if_wanted(0);
    CALL.run(|| out.set(Device::all().count() as i32))
}

api! { Runtime:
    fn hipInit(flags: u32) {
        require(flags == 0, Error::INVALID_VALUE)
    }

    fn hipGetDevice(out: Out<i32>) {
        out.set(Device::current().ordinal())
    }

    fn hipSetDevice(ordinal: i32) {
        Device::new(ordinal).map(Device::make_current)
    }

    fn hipDeviceGet(out: Out<i32>, ordinal: i32) {
        out.set(Device::new(ordinal)?.ordinal())
    }

    /// The flags only choose how the host waits.
    fn hipSetDeviceFlags(flags: u32) {
        require(flags < 0x20, Error::INVALID_VALUE)
    }

    fn hipDevicePrimaryCtxGetState(ordinal: i32, flags: Out<u32>, active: Out<i32>) {
        active.set(Device::new(ordinal)?.is_active().into())?;
        flags.set(0)
    }

    fn hipDeviceSynchronize() {
        synchronize_device(Device::current());
        Ok(())
    }

    fn hipDeviceReset() {
        let device = Device::current();
        synchronize_device(device);
        STREAMS.remove_all_on(device);
        EVENTS.remove_all_on(device);
        module::unload_all_on(device);
        device.deactivate();
        memory::regions_of(device).iter().try_for_each(|region| region.remove())
    }

    fn hipDeviceCanAccessPeer(out: Out<i32>, ordinal: i32, peer: i32) {
        out.set((Device::new(ordinal)?.reaches(Device::new(peer)?) && ordinal != peer).into())
    }

    fn hipExtGetLinkTypeAndHopCount(ordinal: i32, peer: i32, kind: Out<u32>, hops: Out<u32>) {
        const PCIE: u32 = 2;
        const XGMI: u32 = 4;
        require(ordinal != peer, Error::INVALID_VALUE)?;
        hops.set(links::path(Device::new(ordinal)?.physical(), Device::new(peer)?.physical()).len() as u32 - 1)?;
        kind.set(if SETTINGS.links == links::Layout::Tree { PCIE } else { XGMI })
    }

    fn hipDeviceEnablePeerAccess(peer: i32, flags: u32) {
        require(flags == 0, Error::INVALID_VALUE)?;
        Device::current().enable_peer(Device::new(peer)?)
    }

    fn hipDeviceDisablePeerAccess(peer: i32) {
        Device::current().disable_peer(Device::new(peer)?)
    }
}
