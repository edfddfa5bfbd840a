//! part/persist, which makes a partitioned send of one persistent send for each partition.

use super::Release;
use super::abi::Object;
use super::coll::request::Request;
use super::datatype::Type;
use super::ob1::{self, Convertor};
use memoffset::offset_of;
use std::ffi::{CStr, c_int};

/// Takes the buffer, the partitions, the count of each, the datatype, target, tag, communicator and info.
pub type SendInit =
    unsafe extern "C" fn(usize, usize, usize, Type, c_int, c_int, usize, usize, &mut *mut Request) -> c_int;

pub type Start = unsafe extern "C" fn(usize, *mut *mut Request) -> c_int;

/// The front of `mca_part`.
#[repr(C)]
pub struct Table {
    progress_and_receive: [usize; 2],
    pub send_init: Option<SendInit>,
}

/// The bytes of a send request after its convertor, and how far before its end `first_send` lies. Early 5.0s have the second.
pub const TAILS: [(usize, usize); 2] = [(240, 112), (216, 96)];

/// The front of a request is laid out as the PML's.
pub const fn tail_offset(release: Release) -> usize {
    offset_of!(ob1::Request, convertor) + Convertor::size(release)
}

/// The flag that makes a start treat every partition as not yet ready. `None` for a request of an unknown layout.
///
/// # Safety
/// The request is live.
pub unsafe fn first_send_flag(request: *mut Request) -> Option<*mut c_int> {
    // SAFETY: the caller's promise, and every class has a name.
    let (name, size) = unsafe {
        let class = &*(*request.cast::<Object>()).class;
        (CStr::from_ptr(class.name), class.size)
    };
    let (_, from_end) = TAILS.into_iter().find(|(tail, _)| tail_offset(Release::current()) + tail == size)?;
    (name == c"mca_part_persist_psend_request_t").then(|| request.wrapping_byte_add(size - from_end).cast())
}
