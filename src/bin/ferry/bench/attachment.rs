//! What an OpenCL program does through ferry.h. The command has ferry's code built in, and MPI must be told through
//! the library that it loads itself.

use std::ffi::{CStr, c_char, c_int};

use anyhow::{Result, ensure};
use ferry::device::Device;
use ferry::device::opencl::OpenCl;
use libloading::Library;

use crate::install;

pub struct Attachment {
    library: Library,
    context: usize,
}

impl Attachment {
    pub fn new(device: Device) -> Result<Self> {
        // SAFETY: ferry's library may be loaded at any time, and is never unloaded.
        let library = unsafe { Library::new(install::library()?) }?;
        let attachment = Attachment { library, context: OpenCl::get()?.context_of(device)? };
        // SAFETY: the signature of ferry.h, and a live context.
        attachment.check(unsafe {
            attachment.function::<unsafe extern "C" fn(usize) -> c_int>("ferry_opencl_attach")?(attachment.context)
        })?;
        Ok(attachment)
    }

    pub fn register(&self, base: usize, bytes: usize) -> Result<()> {
        type Register = extern "C" fn(usize, usize, usize, usize) -> c_int;
        // SAFETY: the signature of ferry.h.
        self.check(unsafe { self.function::<Register>("ferry_opencl_register") }?(self.context, 0, base, bytes))
    }

    pub fn unregister(&self, base: usize) -> Result<()> {
        // SAFETY: the signature of ferry.h.
        self.check(unsafe { self.function::<extern "C" fn(usize) -> c_int>("ferry_opencl_unregister") }?(base))
    }

    /// # Safety
    /// `Signature` is the function's type.
    unsafe fn function<Signature: Copy>(&self, name: &str) -> Result<Signature> {
        // SAFETY: the caller's promise.
        Ok(*unsafe { self.library.get(name.as_bytes()) }?)
    }

    fn check(&self, code: c_int) -> Result<()> {
        // SAFETY: the signature of ferry.h, which returns a C string.
        let message =
            unsafe { CStr::from_ptr(self.function::<extern "C" fn() -> *const c_char>("ferry_last_error")?()) };
        ensure!(code == 0, "{}", message.to_string_lossy());
        Ok(())
    }
}
