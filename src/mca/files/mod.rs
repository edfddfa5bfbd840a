//! Wrappers on ompio's reads and writes, which swap a device buffer that is not plain bytes for its stand-in.

mod repairs;

use super::guard;
use super::stand_in::StandIn;
use crate::ompi::abi::{MPI_ERR_OTHER, SUCCESS};
use crate::ompi::datatype::Handle;
use crate::ompi::io::*;
use crate::ompi::{Ompi, Release};
use crate::{device, warn};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

struct Stock {
    entries: [Entry; ENTRIES],
    count_bits: usize,
}

#[derive(Default)]
struct File {
    /// Its representation is not the native one, so ompio must see the real datatype.
    is_converted: bool,
    /// Zero before the first view, when it is one byte.
    etype_bytes: usize,
    /// ompio keeps no reference to a datatype, so those of operations that outlast their call wait here, by request.
    /// One goes when its request's address is used again, or when the file is closed.
    held: BTreeMap<usize, StandIn>,
}

static STOCK: OnceLock<Stock> = OnceLock::new();
static FILES: Mutex<BTreeMap<usize, File>> = Mutex::new(BTreeMap::new());

/// # Safety
/// Called inside MPI_Init, and only with ob1, since collective calls pass the stand-in on to the PML.
pub unsafe fn wrap(ompi: &Ompi) {
    macro_rules! wrappers {
        ($($index:literal)*) => { [$(($index, entry::<$index> as Entry)),*] };
    }
    let Some((table, count_bits)) = ompi.ompio_entries() else { return };
    // SAFETY: no file is being opened.
    let table = unsafe { &mut *table };
    STOCK.get_or_init(|| Stock { entries: *table, count_bits });
    for (index, wrapper) in
        wrappers!(0 1 8 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 29 30 31 32 33 34 37 39 41 43 45 47)
    {
        table[index] = wrapper;
    }
    if Release::current() == Release::V6 {
        // SAFETY: the caller's promise.
        unsafe { repairs::clear_counts_of_new_requests(ompi) };
    }
}

unsafe extern "C" fn entry<const INDEX: usize>(file: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_int {
    // SAFETY: these are the arguments of that entry.
    guard(None, || Some(unsafe { call(STOCK.get()?, INDEX, [file, b, c, d, e, f]) })).unwrap_or(MPI_ERR_OTHER)
}

/// Keeps up with an open, a new view or a close.
///
/// # Safety
/// The entry at `index` has just returned `status` for these arguments.
unsafe fn follow_file(index: usize, arguments: [usize; 6], status: c_int) {
    match (index, status) {
        // SAFETY: this entry has the file as its last argument.
        (OPEN, SUCCESS) if Release::current() == Release::V6 => unsafe { repairs::allow_device_buffers(arguments[4]) },
        (SET_VIEW, SUCCESS) => {
            let [file, _, etype, _, representation, _] = arguments;
            // SAFETY: MPI has checked both.
            let (etype_bytes, name) =
                unsafe { (Handle(etype).size(), CStr::from_ptr(representation as *const c_char)) };
            let mut files = FILES.lock();
            let view = files.entry(file).or_default();
            view.is_converted = name.to_bytes().eq_ignore_ascii_case(b"external32");
            view.etype_bytes = etype_bytes;
        }
        (CLOSE, _) => _ = FILES.lock().remove(&arguments[0]),
        _ => {}
    }
}

/// # Safety
/// The arguments are valid for the entry at `index`.
unsafe fn call(stock: &Stock, index: usize, mut arguments: [usize; 6]) -> c_int {
    // SAFETY: the caller's promise, and a stand-in is as good as the buffer that it replaces.
    let pass_on = |[a, b, c, d, e, f]: [usize; 6]| unsafe { stock.entries[index](a, b, c, d, e, f) };
    let file = arguments[0];
    let Some((at, ending)) = transfer_at(index) else {
        let status = pass_on(arguments);
        // SAFETY: the caller's promise.
        unsafe { follow_file(index, arguments, status) };
        return status;
    };
    let (buffer, count, datatype) = (arguments[at], arguments[at + 1] & stock.count_bits, Handle(arguments[at + 2]));
    let (is_converted, etype_bytes) =
        FILES.lock().get(&file).map_or((false, 0), |file| (file.is_converted, file.etype_bytes));
    if is_converted {
        // SAFETY: MPI has checked the datatype.
        let (size, first) = unsafe { (datatype.size(), buffer.wrapping_add_signed(datatype.true_bounds().start)) };
        if count > 0 && size > 1 && device::locate(first).is_some_and(|allocation| !allocation.is_managed) {
            warn!("Open MPI converts external32 on the CPU, which cannot reach device memory. Use a host buffer.");
            return MPI_ERR_UNSUPPORTED_DATAREP;
        }
        return pass_on(arguments);
    }
    let transfer = |arguments| {
        if Release::current() == Release::V5 || !starts_at_own_pointer(index) || etype_bytes <= 1 {
            return pass_on(arguments);
        }
        // SAFETY: MPI has checked the file and the datatype.
        unsafe {
            repairs::with_right_position(&stock.entries, file, count * datatype.size(), etype_bytes, || {
                pass_on(arguments)
            })
        }
    };
    // SAFETY: MPI has checked the buffer.
    let Some(stand_in) = (unsafe { (!datatype.is_plain()).then(|| StandIn::new(buffer, count, datatype)) }).flatten()
    else {
        return transfer(arguments);
    };
    (arguments[at], Handle(arguments[at + 2])) = stand_in.buffer();
    let status = transfer(arguments);
    let request = match ending {
        // SAFETY: the entry has stored its request there.
        Ending::WithRequest if status == SUCCESS => unsafe { *(arguments[at + 3] as *const usize) },
        Ending::Split if status == SUCCESS => 0,
        _ => return status,
    };
    FILES.lock().entry(file).or_default().held.insert(request, stand_in);
    status
}
