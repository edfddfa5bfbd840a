//! Makes the restart of a partitioned send safe for device buffers.
//!
//! From its second start on, Open MPI counts a partition that is not ready yet as sent, if progress is made meanwhile. The
//! request then completes early or never. Short host messages hide that, since they are sent at once. The first start has
//! no such fault, so each start is made to look like the first.

use super::guard;
use crate::datatype::Elements;
use crate::ompi::Ompi;
use crate::ompi::abi::SUCCESS;
use crate::ompi::coll::request::Request;
use crate::ompi::datatype::Type;
use crate::ompi::interposed::{PARTITIONED_INIT, PARTITIONED_START};
use crate::ompi::part::first_send_flag;
use std::ffi::c_int;

/// # Safety
/// Called inside MPI_Init, after the part component has been selected.
pub unsafe fn wrap(ompi: &Ompi) {
    // SAFETY: nothing else uses the table yet.
    if let Some(entry) = unsafe { &mut (*ompi.part).send_init } {
        PARTITIONED_INIT.replace(entry, send_init);
    }
}

unsafe extern "C" fn send_init(
    buffer: usize,
    partitions: usize,
    count: usize,
    datatype: Type,
    target: c_int,
    tag: c_int,
    comm: usize,
    info: usize,
    request: &mut *mut Request,
) -> c_int {
    // SAFETY: the arguments are the entry's own, and the new request is this call's alone.
    unsafe {
        let status = PARTITIONED_INIT.stock()(buffer, partitions, count, datatype, target, tag, comm, info, request);
        let is_on_device = || Elements { address: buffer, count: partitions * count, datatype }.allocation().is_some();
        if status == SUCCESS
            && guard(false, || is_on_device() && first_send_flag(*request).is_some())
            && let Some(entry) = &mut (**request).start
        {
            PARTITIONED_START.replace(entry, start);
        }
        status
    }
}

unsafe extern "C" fn start(count: usize, requests: *mut *mut Request) -> c_int {
    // SAFETY: Open MPI passes inactive requests that have this function.
    unsafe {
        (0..count).filter_map(|index| first_send_flag(*requests.add(index))).for_each(|flag| *flag = 1);
        PARTITIONED_START.stock()(count, requests)
    }
}
