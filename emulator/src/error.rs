//! HIP's error codes, and the faults that end the process.

use std::ffi::CStr;
use std::fmt::Display;
use std::io::{self, Write};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error(pub i32);

pub type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! errors {
    ($($constant:ident = $code:literal, $name:literal, $text:literal;)*) => {
        impl Error {
            $(pub const $constant: Self = Self($code);)*

            /// The enumerator's name and a description.
            pub fn describe(self) -> (&'static CStr, &'static CStr) {
                match self {
                    Self(0) => (c"hipSuccess", c"no error"),
                    $(Self::$constant => ($name, $text),)*
                    _ => Self::UNKNOWN.describe(),
                }
            }
        }
    };
}

errors! {
    INVALID_VALUE = 1, c"hipErrorInvalidValue", c"invalid argument";
    OUT_OF_MEMORY = 2, c"hipErrorOutOfMemory", c"out of memory";
    INVALID_CONFIGURATION = 9, c"hipErrorInvalidConfiguration", c"invalid launch configuration";
    INVALID_PITCH = 12, c"hipErrorInvalidPitchValue", c"invalid pitch";
    INVALID_DEVICE_POINTER = 17, c"hipErrorInvalidDevicePointer", c"invalid device pointer";
    INVALID_DIRECTION = 21, c"hipErrorInvalidMemcpyDirection", c"invalid copy direction";
    NO_DEVICE = 100, c"hipErrorNoDevice", c"no device is visible";
    INVALID_DEVICE = 101, c"hipErrorInvalidDevice", c"invalid device ordinal";
    INVALID_IMAGE = 200, c"hipErrorInvalidImage", c"invalid code object";
    INVALID_CONTEXT = 201, c"hipErrorInvalidContext", c"invalid device context";
    INVALID_HANDLE = 400, c"hipErrorInvalidHandle", c"invalid resource handle";
    ILLEGAL_STATE = 401, c"hipErrorIllegalState", c"the operation cannot be done in this state";
    NOT_FOUND = 500, c"hipErrorNotFound", c"not found";
    NOT_READY = 600, c"hipErrorNotReady", c"device not ready";
    PEER_ALREADY_ENABLED = 704, c"hipErrorPeerAccessAlreadyEnabled", c"peer access is already enabled";
    PEER_NOT_ENABLED = 705, c"hipErrorPeerAccessNotEnabled", c"peer access is not enabled";
    CONTEXT_DESTROYED = 709, c"hipErrorContextIsDestroyed", c"the stream or its context is destroyed";
    ALREADY_REGISTERED = 712, c"hipErrorHostMemoryAlreadyRegistered", c"host memory is already registered";
    NOT_REGISTERED = 713, c"hipErrorHostMemoryNotRegistered", c"host memory is not registered";
    NOT_SUPPORTED = 801, c"hipErrorNotSupported", c"operation not supported";
    CAPTURE_UNSUPPORTED = 900, c"hipErrorStreamCaptureUnsupported", c"operation not permitted when stream is capturing";
    CAPTURE_INVALIDATED = 901, c"hipErrorStreamCaptureInvalidated", c"an earlier error ended the capture";
    CAPTURE_IMPLICIT = 906, c"hipErrorStreamCaptureImplicit", c"the null stream would wait for a captured stream";
    UNKNOWN = 999, c"hipErrorUnknown", c"unknown error";
}

pub fn require(condition: bool, otherwise: Error) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// Prints a line in one write, so that the lines of several ranks do not mix.
pub fn report(message: impl Display) {
    // A closed stderr is no reason to fail the call that is being reported.
    let _ = io::stderr().write_all(format!("ferry-emulator: {message}\n").as_bytes());
}

/// Ends the process, as a memory fault on a real GPU does.
pub fn fault(message: impl Display) -> ! {
    report(format_args!("fault: {message}"));
    std::process::abort()
}
