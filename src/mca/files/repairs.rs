//! Mends three faults of 6.0's ompio that meet device buffers. Each repair does nothing where the fault is gone.

use crate::ompi::Ompi;
use crate::ompi::abi::{Object, SUCCESS};
use crate::ompi::io::*;
use std::ffi::c_int;
use std::sync::OnceLock;

/// ompio marks a file as open with the flag that promises host buffers, and reads that mark nowhere.
///
/// # Safety
/// ompio of 6.0 has just opened the file.
pub unsafe fn allow_device_buffers(file: usize) {
    // SAFETY: the caller's promise means that no other thread knows the file.
    unsafe { *((file + FLAGS_OFFSET) as *mut u32) &= !HAS_NO_DEVICE_BUFFERS };
}

static STOCK_CONSTRUCT: OnceLock<unsafe extern "C" fn(*mut Object)> = OnceLock::new();

/// A request adds the bytes of its pieces to a count that nothing has cleared.
///
/// # Safety
/// Called inside MPI_Init of 6.0, before any of ompio's requests is made.
pub unsafe fn clear_counts_of_new_requests(ompi: &Ompi) {
    // SAFETY: the caller's promise means that nothing else uses the class.
    if let Some(Some(entry)) = ompi.ompio_request_class().map(|class| unsafe { &mut (*class).construct }) {
        STOCK_CONSTRUCT.get_or_init(|| *entry);
        *entry = construct;
    }
}

unsafe extern "C" fn construct(request: *mut Object) {
    if let Some(stock) = STOCK_CONSTRUCT.get() {
        // SAFETY: it is a new request of the class whose constructor that is.
        unsafe {
            stock(request);
            request.byte_add(STATUS_BYTES_OFFSET).cast::<usize>().write(0);
        }
    }
}

/// A transfer that outlasts its call moves the file pointer by its bytes, where the pointer counts etypes.
///
/// # Safety
/// The entries are ompio's own, and the file is open.
pub unsafe fn with_right_position(
    entries: &[Entry; ENTRIES],
    file: usize,
    bytes: usize,
    etype_bytes: usize,
    start: impl FnOnce() -> c_int,
) -> c_int {
    let position = || {
        let mut etypes = 0usize;
        // SAFETY: the caller's promise, and the entry writes one offset.
        unsafe { entries[GET_POSITION](file, &raw mut etypes as usize, 0, 0, 0, 0) };
        etypes
    };
    let (before, status) = (position(), start());
    if status != SUCCESS || position() != before + bytes {
        return status;
    }
    // SAFETY: the caller's promise. The transfer has a copy of the pointer for itself.
    unsafe { entries[SEEK](file, before + bytes / etype_bytes, MPI_SEEK_SET, 0, 0, 0) }
}
