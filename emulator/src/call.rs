//! What happens around every exported call: counting, injected failures, the last error and the trace.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Once, OnceLock};

use crate::device::Device;
use crate::error::{Error, Result, report};
use crate::settings::{SETTINGS, Trace, usual_error};

#[linkme::distributed_slice]
pub static CALLS: [Call];

/// Is given the name of each call, and says whether that should fail.
type Interceptor = extern "C" fn(*const c_char) -> bool;
static INTERCEPTOR: OnceLock<Interceptor> = OnceLock::new();

thread_local! {
    pub static LAST_ERROR: Cell<i32> = const { Cell::new(0) };
}

/// How a function relates to the runtime's state.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    /// Fails when no device is visible, and sets the last error.
    Runtime,
    /// Works without a device and leaves the last error alone.
    Standalone,
    /// Belongs to the layer beneath, and so does not start HIP.
    Hsa,
}

pub struct Call {
    pub name: &'static str,
    class: Class,
    count: AtomicU64,
}

impl Call {
    pub const fn new(name: &'static str, class: Class) -> Self {
        Self { name, class, count: AtomicU64::new(0) }
    }

    pub fn run(&self, body: impl FnOnce() -> Result) -> i32 {
        let code = self.admit().and_then(|()| body()).map_or_else(|error| error.0, |()| 0);
        // Up to ROCm 6 a success erases an unread error too.
        if self.class == Class::Runtime && (SETTINGS.rocm < 7 || ![0, Error::NOT_READY.0].contains(&code)) {
            LAST_ERROR.set(code);
        }
        if SETTINGS.trace != Trace::Off {
            self.trace(code);
        }
        code
    }

    fn admit(&self) -> Result {
        let number = self.count.fetch_add(1, Relaxed) + 1;
        let has_no_device = self.class != Class::Hsa && Device::all().next().is_none();
        let injected = SETTINGS.failures.iter().find(|failure| {
            failure.function == self.name
                && (failure.first..=failure.last).contains(&number)
                && failure.rank.is_none_or(|rank| rank == SETTINGS.rank)
        });
        match injected {
            Some(failure) => Err(failure.error),
            None if self.is_intercepted() => Err(usual_error(self.name)),
            None if self.class == Class::Runtime && has_no_device => Err(Error::NO_DEVICE),
            None => crate::capture::admit(self.name),
        }
    }

    fn is_intercepted(&self) -> bool {
        INTERCEPTOR.get().is_some_and(|fails| CString::new(self.name).is_ok_and(|name| fails(name.as_ptr())))
    }

    fn trace(&self, code: i32) {
        static AT_EXIT: Once = Once::new();
        if SETTINGS.trace == Trace::Calls {
            let device = Device::current().ordinal();
            report(format_args!("rank={} device={device} call={} result={code}", SETTINGS.rank, self.name));
        } else {
            // SAFETY: the library is never unloaded, so the handler stays valid.
            AT_EXIT.call_once(|| _ = unsafe { libc::atexit(report_counts) });
        }
    }
}

extern "C" fn report_counts() {
    let active: Vec<_> = Device::all().filter(|device| device.is_active()).map(|d| d.ordinal().to_string()).collect();
    let mut counts: Vec<_> = CALLS
        .iter()
        .filter(|call| call.count.load(Relaxed) > 0)
        .map(|call| format!("{}={}", call.name, call.count.load(Relaxed)))
        .collect();
    counts.sort();
    counts.extend(crate::links::counts());
    report(format_args!("rank={} active_devices={} {}", SETTINGS.rank, active.join(","), counts.join(" ")));
}

/// How often this process has called a function, or -1 if there is none of that name.
#[unsafe(no_mangle)]
extern "C" fn ferry_emulator_call_count(function: Text) -> i64 {
    let call = function.get().ok().and_then(|name| CALLS.iter().find(|call| call.name.as_bytes() == name.to_bytes()));
    call.map_or(-1, |call| call.count.load(Relaxed) as i64)
}

/// Lets a program choose the calls that fail. The first interceptor stays.
#[unsafe(no_mangle)]
extern "C" fn ferry_emulator_intercept(interceptor: Interceptor) {
    INTERCEPTOR.get_or_init(|| interceptor);
}

/// Exports functions whose bodies give a `Result`, as C functions that return its code.
macro_rules! api {
    ($class:ident: $($(#[$doc:meta])* fn $name:ident($($parameter:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        extern "C" fn $name($($parameter: $type),*) -> i32 {
            #[linkme::distributed_slice($crate::call::CALLS)]
            static CALL: $crate::call::Call = $crate::call::Call::new(stringify!($name), $crate::call::Class::$class);
            CALL.run(|| $body)
        }
    )*};
}
pub(crate) use api;

/// A C caller's output parameter: null, or valid for what the function is documented to write.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(&self, value: T) -> Result {
        self.set_with(|| Ok(value))
    }

    /// Makes the value only if there is somewhere to put it, so that nothing leaks.
    pub fn set_with(&self, make: impl FnOnce() -> Result<T>) -> Result {
        if self.0.is_null() {
            return Err(Error::INVALID_VALUE);
        }
        let value = make()?;
        // SAFETY: only C callers make an `Out`, and HIP's contract has them pass room for the value.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    pub fn set_if_wanted(&self, value: T) {
        let _ = self.set(value);
    }

    /// For a `void *` whose type depends on another parameter.
    pub fn cast<U>(&self) -> Out<U> {
        Out(self.0.cast())
    }
}

impl Out<u8> {
    /// Writes as much of a text as fits, and a terminator.
    pub fn set_text(&self, text: &str, capacity: i32) -> Result {
        if self.0.is_null() || capacity <= 0 {
            return Err(Error::INVALID_VALUE);
        }
        let bytes = text.bytes().take(capacity as usize - 1).chain([0]);
        bytes.enumerate().try_for_each(|(index, byte)| Out(self.0.wrapping_add(index)).set(byte))
    }
}

/// A C caller's array: null, or as long as the function's other parameters say.
#[repr(transparent)]
pub struct Array<T>(*const T);

impl<T> Array<T> {
    /// For a parameter that is both read and written.
    pub fn as_out(&self) -> Out<T> {
        Out(self.0.cast_mut())
    }

    pub fn get(&self, length: usize) -> Result<&[T]> {
        if self.0.is_null() {
            return Err(Error::INVALID_VALUE);
        }
        // SAFETY: only C callers make an `Array`, and HIP's contract gives its length.
        Ok(unsafe { std::slice::from_raw_parts(self.0, length) })
    }
}

/// A C caller's string: null or terminated.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn get(&self) -> Result<&CStr> {
        if self.0.is_null() {
            return Err(Error::INVALID_VALUE);
        }
        // SAFETY: only C callers make a `Text`, and HIP's contract has them terminate it.
        Ok(unsafe { CStr::from_ptr(self.0) })
    }
}
