//! The C functions of ferry.h.

use std::ffi::c_char;

/// ferry's version, such as "0.1.0". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
