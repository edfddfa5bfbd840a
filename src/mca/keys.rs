//! ferry's info keys on communicators. A key that does not take effect is dropped, so MPI_Comm_get_info tells.

use super::{component, guard};
use crate::device::{Backend, Error, Stream};
use crate::engine::Engine;
use crate::ompi::coll::mpi;
use crate::ordered::OrderedStream;
use crate::{Lock, explain, warn};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const STREAM: &CStr = c"ferry_stream";
const BFLOAT16: &CStr = c"ferry_bfloat16";
/// The handles of the legacy default stream, and of each thread's own.
const LEGACY_STREAM: usize = 1;
const PER_THREAD_STREAM: usize = 2;

#[derive(Clone, Default)]
pub struct Keys {
    pub stream: Option<Arc<OrderedStream>>,
    pub has_bfloat16: bool,
}

/// By communicator, with the streams that it has had before, which its requests may still name.
type Table = FxHashMap<usize, (Keys, Vec<Arc<OrderedStream>>)>;
static KEYS: Lock<Table> = Lock::new(FxHashMap::with_hasher(FxBuildHasher));
static HAS_ANY: AtomicBool = AtomicBool::new(false);

thread_local! {
    static HAS_REFUSED: Cell<bool> = const { Cell::new(false) };
}

/// Whether any communicator has a key.
#[inline(always)]
pub fn exist() -> bool {
    HAS_ANY.load(Relaxed)
}

#[inline]
pub fn of(comm: usize) -> Option<Keys> {
    exist().then(|| Some(KEYS.lock().get(&comm)?.0.clone()))?
}

/// Runs a call, and returns whether it was given a bad value too.
pub fn watch<Value>(call: impl FnOnce() -> Value) -> (Value, bool) {
    HAS_REFUSED.set(false);
    (call(), HAS_REFUSED.get())
}

fn change(comm: usize, change: impl FnOnce(&mut Keys)) {
    let mut table = KEYS.lock();
    let (keys, earlier) = table.entry(comm).or_default();
    earlier.extend(keys.stream.clone().filter(|stream| earlier.iter().all(|old| old.index != stream.index)));
    change(keys);
    if keys.stream.is_none() && !keys.has_bfloat16 && earlier.is_empty() {
        table.remove(&comm);
    }
    HAS_ANY.store(!table.is_empty(), Relaxed);
}

pub fn forget(comm: usize) {
    if exist() {
        let mut table = KEYS.lock();
        table.remove(&comm);
        HAS_ANY.store(!table.is_empty(), Relaxed);
    }
}

/// # Safety
/// The communicator is being set up.
pub unsafe fn subscribe(comm: usize) {
    forget(comm);
    for key in [STREAM, BFLOAT16] {
        // SAFETY: the caller's promise. A key without a value is given to the callback as an empty one.
        unsafe { (mpi().subscribe_to_info)(comm, key.as_ptr(), c"".as_ptr(), on_value) };
    }
}

unsafe extern "C" fn on_value(comm: usize, key: *const c_char, value: *const c_char) -> *const c_char {
    // SAFETY: Open MPI passes a key and its value.
    let (key, text) = unsafe { (CStr::from_ptr(key), CStr::from_ptr(value).to_string_lossy()) };
    let refuse = |cure: String| {
        warn!("{} is \"{text}\": {cure}.", key.to_string_lossy());
        HAS_REFUSED.set(true);
    };
    let takes_effect = guard(false, || {
        let text = text.trim().to_ascii_lowercase();
        if key == STREAM {
            let stream = open_stream(&text).map_err(refuse).ok().flatten();
            change(comm, |keys| keys.stream.clone_from(&stream));
            return stream.is_some();
        }
        // SAFETY: the communicator is live.
        let is_on = unsafe { parse_bfloat16(comm, &text) }.map_err(refuse).unwrap_or(false);
        change(comm, |keys| keys.has_bfloat16 = is_on);
        is_on
    });
    if takes_effect { value } else { std::ptr::null() }
}

/// # Safety
/// The communicator is live.
unsafe fn parse_bfloat16(comm: usize, text: &str) -> Result<bool, String> {
    match text {
        "" | "false" | "0" | "no" | "off" => Ok(false),
        // SAFETY: the caller's promise.
        _ if unsafe { crate::ompi::coll::comm::is_inter(comm) } => {
            Err("an intercommunicator cannot reduce bfloat16. Merge it".into())
        }
        "true" | "1" | "yes" | "on" => Ok(true),
        _ => Err("set it to true or false".into()),
    }
}

fn parse_handle(text: &str) -> Option<usize> {
    let handle = match text.strip_prefix("0x") {
        Some(digits) => usize::from_str_radix(digits, 16).ok(),
        None if text == "(nil)" => Some(0),
        None => text.parse().ok(),
    };
    handle.map(|handle| if handle == LEGACY_STREAM { 0 } else { handle })
}

fn open_stream(text: &str) -> Result<Option<Arc<OrderedStream>>, String> {
    if text.is_empty() {
        return Ok(None);
    }
    let handle =
        parse_handle(text).ok_or("give a hipStream_t or cudaStream_t in decimal, or in hexadecimal after 0x")?;
    let engine = Engine::current();
    let backend = engine.map(|engine| engine.runtime.backend());
    if !component::is_ob1() || backend == Some(Backend::OpenCl) {
        explain!("ferry_stream is dropped: it needs HIP or CUDA, and pml/ob1");
        return Ok(None);
    }
    let no_stream = |why: &dyn std::fmt::Display| format!("{why}. Give a live stream of the current device");
    match backend {
        _ if handle == 0 => {}
        _ if handle == PER_THREAD_STREAM => return Err(no_stream(&"that is another stream in each thread")),
        None => return Err(no_stream(&"this thread has no GPU")),
        _ => {}
    }
    let open = || -> Result<_, Error> {
        let stream = OrderedStream::open(Stream(handle), engine)?;
        stream.is_capturing().map(|_| stream)
    };
    open().inspect(|stream| stream.load_kernels()).map(Some).map_err(|error| no_stream(&error))
}

#[cfg(test)]
mod tests {
    use super::parse_handle;

    proptest::proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn a_handle_is_read_in_both_bases_and_nothing_else_is(handle in 2_usize.., rubbish in "[g-w -]+") {
            for text in [format!("{handle}"), format!("{handle:#x}"), format!("{handle:#020x}")] {
                assert_eq!(parse_handle(&text), Some(handle));
                assert_eq!(parse_handle(&(text + &rubbish)), None);
            }
        }
    }
}
