//! Copies of device buffers, which wait for the application's earlier work.

use crate::collective::follow;
use crate::datatype::{Elements, HostCopy};
use crate::device;
use crate::mca::coll::tasks::block_on;
use crate::node::EarlierWork;
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::Outcome;
use std::ffi::c_int;

pub fn follow_default_stream(buffers: &[Elements]) -> Outcome {
    block_on(follow(&EarlierWork::on(buffers.iter().filter_map(Elements::engine))))
}

pub fn report_failure(error: device::Error) -> c_int {
    crate::warn!(
        "copying device data to pack it, or for a file: {error}. Check that the buffers are allocated and that long."
    );
    MPI_ERR_OTHER
}

/// A host copy that holds the elements' data.
///
/// # Safety
/// They are a valid buffer.
pub unsafe fn download(elements: &Elements) -> Outcome<HostCopy> {
    follow_default_stream(&[*elements])?;
    let copy = HostCopy::new([*elements]).map_err(report_failure)?;
    // SAFETY: the caller's promise.
    unsafe { copy.download(elements) }.map(|()| copy).map_err(report_failure)
}
