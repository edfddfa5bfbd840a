//! The functions that give a communicator info. A component can drop a key, but not fail the call.

use super::next::Call;
use super::packing::raise;
use crate::mca::keys;
use crate::ompi::abi::{MPI_ERR_INFO_VALUE, SUCCESS};
use std::ffi::c_int;

/// The communicator is made all the same, since the other ranks take part in that.
///
/// # Safety
/// The call is valid, and starts with a communicator.
pub unsafe fn refuse_bad_key(call: Call) -> Option<c_int> {
    // SAFETY: the caller's promise.
    let (status, has_refused) = keys::watch(|| unsafe { call.forward() });
    Some(if has_refused && status == SUCCESS { raise(call.arguments[0], MPI_ERR_INFO_VALUE) } else { status })
}
