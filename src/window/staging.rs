//! Host copies of device data.

use crate::datatype::Elements;
use crate::engine::Block;
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::Retained;
use crate::ompi::osc::{Data, MPI_ERR_NO_MEM, Outcome, Type};
use crate::{device, warn};
use std::ffi::c_int;

fn report(error: device::Error) -> c_int {
    warn!("a one-sided transfer failed: {error}. Check that its buffer and the window's memory are still allocated.");
    MPI_ERR_OTHER
}

/// The elements of some data, side by side in host memory.
pub struct Staging {
    _memory: Block,
    data: Data,
    _row: Option<Retained>,
}

impl Staging {
    pub fn new(element: Type, count: usize) -> Outcome<Staging> {
        let bytes = count.saturating_mul(element.extent() as usize);
        let memory = Block::pageable(bytes).map_err(|_| {
            warn!(
                "there is no host memory to stage {bytes} bytes. Use smaller one-sided operations, and flush sooner."
            );
            MPI_ERR_NO_MEM
        })?;
        // SAFETY: the memory lives as long as `data` can be had.
        let data = unsafe { Data::new(memory.address(), count, element) };
        Ok(Staging { _memory: memory, data, _row: None })
    }

    /// Room for the elements of `data`.
    pub fn for_data(data: &Data) -> Outcome<Staging> {
        let element = data.datatype().element();
        let count = data.bytes() / element.size();
        let mut staging = Staging::new(element, count)?;
        if c_int::try_from(count).is_err() {
            let (row, retained) = element.repeated(count / data.count())?;
            // SAFETY: the same memory, and the type is kept with it.
            staging.data = unsafe { Data::new(staging.data.address(), data.count(), row) };
            staging._row = Some(retained);
        }
        Ok(staging)
    }

    pub fn copy_of(data: &Data) -> Outcome<Staging> {
        let staging = Staging::for_data(data)?;
        copy(data, &staging.data).and(Ok(staging))
    }

    /// # Safety
    /// It is used only while `self` lives.
    pub unsafe fn data(&self) -> Data {
        self.data
    }

    pub fn copy_to(&self, to: &Data) -> Outcome {
        copy(&self.data, to)
    }

    /// # Safety
    /// The elements have no padding, and all have been written.
    pub unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.data.address() as _, self.data.bytes()) }
    }
}

pub fn elements(data: &Data) -> Elements {
    Elements { address: data.address(), count: data.count(), datatype: data.datatype() }
}

/// Copies all of `from`, and waits. At least one of the two is staging memory.
pub fn copy(from: &Data, to: &Data) -> Outcome {
    if !(is_on_device(from) || is_on_device(to)) {
        return from.copy_to(to);
    }
    // SAFETY: whoever made the data vouches for it.
    unsafe { elements(to).copy_from(&elements(from)) }.map_err(report)
}

pub fn is_on_device(data: &Data) -> bool {
    data.first_byte().and_then(device::locate).is_some()
}
