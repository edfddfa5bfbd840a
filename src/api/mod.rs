//! The C functions of ferry.h. They work with or without MPI, from any thread.

mod copy;
mod events;
mod opencl;

use crate::{device, stats};
use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// After a failure, `ferry_last_error` has the message.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum Code {
    Success = 0,
    /// A null pointer, memory that is not on a device, or a context that is not attached.
    InvalidArgument = 1,
    /// The offset and length reach past the end of a buffer.
    OutOfRange = 2,
    /// Source and destination have bytes in common.
    Overlap = 3,
    /// The event is not a live `ferry_event`, or is of a context that is not attached.
    ForeignEvent = 4,
    /// The runtime is missing, or the process uses another one.
    Unavailable = 5,
    /// The runtime reported an error.
    DeviceError = 6,
}

#[derive(Clone, Debug)]
struct Failure(Code, String);
type Outcome<Value = ()> = Result<Value, Failure>;

impl From<device::Error> for Failure {
    fn from(error: device::Error) -> Failure {
        Failure(Code::DeviceError, error.to_string())
    }
}

/// Gives ferry's own refusals a code. The runtime's errors keep theirs.
fn refused_as(code: Code) -> impl Fn(device::Error) -> Failure {
    move |error| match error {
        device::Error::Unavailable(message) => Failure(code, message),
        error => error.into(),
    }
}

fn required<Value>(argument: Option<Value>, name: &str) -> Outcome<Value> {
    argument.ok_or_else(|| Failure(Code::InvalidArgument, format!("{name} is null")))
}

fn handle<Object>(pointer: *const Object, name: &str) -> Outcome<usize> {
    required((!pointer.is_null()).then_some(pointer as usize), name)
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// A panic has printed its cause, and becomes a failure.
fn caught<Value>(body: impl FnOnce() -> Outcome<Value>) -> Outcome<Value> {
    let panicked = |_| Err(Failure(Code::DeviceError, "an internal error, printed above. Please report it".into()));
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked)
}

fn entry(function: &str, body: impl FnOnce() -> Outcome) -> Code {
    let Err(Failure(code, message)) = caught(body) else { return Code::Success };
    // A thread that is ending has no message any more.
    let _ =
        LAST_ERROR.try_with(|last| last.replace(CString::new(format!("{function}: {message}")).unwrap_or_default()));
    code
}

/// ferry's version, such as "0.1.0". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The message of this thread's latest failure, or "". It is valid until the next one.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// 1 while MPI runs with ferry as its accelerator, else 0.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_is_active() -> c_int {
    crate::mca::component::is_running().into()
}

/// This process's line of statistics: `key=value` pairs with spaces between. Counting begins at the first call, unless
/// `accelerator_ferry_stats` is on. The string is valid until this thread's next call.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_statistics() -> *const c_char {
    thread_local! {
        static LINE: RefCell<CString> = RefCell::default();
    }
    stats::start_counting();
    let keep = |line: &RefCell<CString>| {
        line.replace(CString::new(stats::line(crate::ompi::launch_rank())).unwrap_or_default());
        line.borrow().as_ptr()
    };
    LINE.try_with(keep).unwrap_or(c"".as_ptr())
}
