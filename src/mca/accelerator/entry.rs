//! What the accelerator's entries share: error codes, and the GPU that an ordinal stands for.

use crate::device::{self, Allocation, Error, Runtime};
use crate::engine::Engine;
use crate::explain;
use crate::mca::guard;
use crate::ompi::abi::*;
use std::ffi::c_int;

/// An OPAL error code.
pub struct Failure(pub c_int);
pub type Outcome<Value = ()> = Result<Value, Failure>;
pub const BAD_PARAM: Failure = Failure(ERR_BAD_PARAM);

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        explain!("{error}");
        Failure(ERROR)
    }
}

#[inline]
pub fn entry(body: impl FnOnce() -> Outcome) -> c_int {
    guard(ERROR, || body().map_or_else(|Failure(code)| code, |()| SUCCESS))
}

pub fn require(condition: bool) -> Outcome {
    condition.then_some(()).ok_or(BAD_PARAM)
}

/// The runtime that has this device.
pub fn runtime_of(ordinal: c_int) -> Outcome<&'static dyn Runtime> {
    let has_device = |runtime: &&dyn Runtime| runtime.device_count().is_ok_and(|count| (0..count).contains(&ordinal));
    device::any_runtime().filter(has_device).ok_or(BAD_PARAM)
}

/// Touches no runtime unless a device is named.
pub fn check_device(ordinal: c_int) -> Outcome {
    if ordinal == NO_DEVICE_ID { Ok(()) } else { runtime_of(ordinal).map(drop) }
}

/// The GPU named, or else the one that the application is using, if any.
pub fn chosen_engine(ordinal: c_int) -> Outcome<Option<&'static Engine>> {
    if ordinal == NO_DEVICE_ID {
        return Ok(Engine::current());
    }
    let runtime = runtime_of(ordinal)?;
    let current = runtime.current_device().filter(|device| device.ordinal == ordinal);
    Ok(Some(Engine::on(current.map_or_else(|| runtime.open_device(ordinal), Ok)?)?))
}

pub fn required_engine(ordinal: c_int) -> Outcome<&'static Engine> {
    chosen_engine(ordinal)?.ok_or(Failure(ERR_NOT_AVAILABLE))
}

pub fn allocation_at(ordinal: c_int, address: usize) -> Outcome<Allocation> {
    check_device(ordinal)?;
    device::locate(address).ok_or(BAD_PARAM)
}
