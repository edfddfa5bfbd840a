//! Puts ferry's module on top of a communicator's, whatever the priorities and the application's own preference.
//!
//! Open MPI enables the modules that the info key `ompi_comm_coll_preference` names after all others, and the first of
//! them last. So the key is changed just before the selection, and put back once it has been read.

use super::mpi;
use crate::ompi::abi::Object;
use crate::ompi::framework::ComponentList;
use crate::ompi::object;
use std::ffi::{CStr, CString};

const KEY: &CStr = c"ompi_comm_coll_preference";
/// These two never touch a buffer, and should see every call.
const FIRST: [&str; 3] = ["monitoring", "sync", "ferry"];
/// Of the text in an `opal_cstring_t`.
pub const TEXT_OFFSET: usize = 25;

/// What the communicator had.
pub enum Original {
    NoInfo,
    NoKey,
    Value(CString),
}

/// # Safety
/// The communicator is live.
unsafe fn info_of<'a>(comm: usize) -> &'a mut usize {
    // SAFETY: a communicator starts with a subscriber, whose last field is its info.
    unsafe { &mut *((comm + (*mpi().subscriber_class).size - size_of::<usize>()) as *mut usize) }
}

/// # Safety
/// The communicator is being set up, and its collectives have not been selected.
pub unsafe fn prefer_ferry(comm: usize) -> Option<Original> {
    let (mut value, mut is_set) = (std::ptr::null_mut::<Object>(), 0);
    // SAFETY: the caller's promise means that no other thread has the communicator. A value comes with a reference.
    unsafe {
        let info = info_of(comm);
        let original = if *info == 0 {
            *info = object::create(mpi(), mpi().info_class)? as usize;
            Original::NoInfo
        } else if (mpi().get_info)(*info, KEY.as_ptr(), &mut value, &mut is_set) == 0 && is_set != 0 {
            let text = CStr::from_ptr(value.byte_add(TEXT_OFFSET).cast()).to_owned();
            object::release(value);
            Original::Value(text)
        } else {
            Original::NoKey
        };
        let text = if let Original::Value(text) = &original { text.to_string_lossy() } else { "".into() };
        let mut list = ComponentList::without_ferry(&text);
        list.included.splice(..0, FIRST);
        (mpi().set_info)(*info, KEY.as_ptr(), list.text().as_ptr());
        Some(original)
    }
}

/// # Safety
/// `prefer_ferry` returned `original` for this communicator, whose collectives are being selected.
pub unsafe fn restore(comm: usize, original: Original) {
    // SAFETY: the caller's promise.
    unsafe {
        let info = info_of(comm);
        match original {
            Original::NoInfo => object::release(std::mem::take(info) as *mut Object),
            Original::NoKey => _ = (mpi().delete_info)(*info, KEY.as_ptr()),
            Original::Value(text) => _ = (mpi().set_info)(*info, KEY.as_ptr(), text.as_ptr()),
        }
    }
}
