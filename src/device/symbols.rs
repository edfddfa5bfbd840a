//! Tables of a runtime's functions, found by name, and calls through them.

use std::ffi::c_void;

/// Finds a function of the runtime by name.
pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<*mut c_void>;

/// A function of the runtime, with its name for messages.
pub struct Entry<Signature> {
    pub name: &'static str,
    pub function: Signature,
}

/// Declares a table of functions that return a status. A row has one name for each vendor that the table serves.
macro_rules! functions {
    ($table:ident { $($field:ident: [$($name:literal),*] ($($argument:ty),*);)* }) => {
        pub struct $table {
            $(pub $field: $crate::device::symbols::Entry<unsafe extern "C" fn($($argument),*) -> std::ffi::c_int>,)*
        }

        impl $table {
            pub fn load(lookup: $crate::device::symbols::Lookup, column: usize) -> $crate::device::Result<Self> {
                Ok(Self { $($field: {
                    type Signature = unsafe extern "C" fn($($argument),*) -> std::ffi::c_int;
                    let name = [$($name),*][column];
                    let address = lookup(name).ok_or_else(|| $crate::device::Error::Unavailable(format!(
                        "the GPU runtime has no {name}; ferry needs ROCm 5.7 or later, or a CUDA 12 driver or later"
                    )))?;
                    // SAFETY: the row gives the function's documented signature.
                    let function = unsafe { std::mem::transmute::<*mut std::ffi::c_void, Signature>(address) };
                    $crate::device::symbols::Entry { name, function }
                },)* })
            }
        }
    };
}
pub(super) use functions;

/// Calls an `Entry` and has the vendor turn its status into a `Result`.
macro_rules! call {
    ($vendor:expr, $entry:expr $(, $argument:expr)*) => {{
        let entry = &$entry;
        // SAFETY: the signature is the runtime's own. Callers pass references for outputs, and plain numbers that the
        // runtime checks; the `unsafe fn`s among them have the promise of their own callers for host addresses.
        let status = unsafe { (entry.function)($($argument),*) };
        if status == 0 { Ok(()) } else { Err($vendor.failure(entry.name, status)) }
    }};
}
pub(super) use call;
