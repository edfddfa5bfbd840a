//! Host copies of device data.

use crate::datatype::{self, Array, End, Layout, layout_of};
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::Retained;
use crate::ompi::osc::{Data, ERR_NO_MEM, Outcome, Type};
use crate::{device, warn};
use std::ffi::c_int;
use std::sync::Arc;

pub fn report(error: device::Error) -> c_int {
    warn!("a one-sided transfer failed: {error}. Check that its buffer and the window's memory are still allocated.");
    MPI_ERR_OTHER
}

/// The elements of some data, side by side in host memory.
pub struct Staging {
    /// Only its capacity is used. The type gives the alignment of any element.
    memory: Vec<u128>,
    data: Data,
    _row: Option<Retained>,
}

impl Staging {
    pub fn new(element: Type, count: usize) -> Outcome<Staging> {
        let mut memory = Vec::new();
        let bytes = count.saturating_mul(element.extent() as usize);
        memory.try_reserve_exact(bytes.div_ceil(size_of::<u128>())).map_err(|_| {
            warn!(
                "there is no host memory to stage {bytes} bytes. Use smaller one-sided operations, and flush sooner."
            );
            ERR_NO_MEM
        })?;
        // SAFETY: the memory lives as long as `data` can be had.
        let data = unsafe { Data::new(memory.as_mut_ptr() as usize, count, element) };
        Ok(Staging { memory, data, _row: None })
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

    /// Valid while `self` is.
    pub fn data(&self) -> Data {
        self.data
    }

    /// # Safety
    /// The elements have no padding, and all have been written.
    pub unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.data.bytes()) }
    }
}

/// `None` if the type is nested too deeply to have a layout.
pub fn layout(data: &Data) -> Option<Arc<Layout>> {
    // SAFETY: MPI takes only committed types.
    unsafe { layout_of(data.datatype().handle()) }
}

/// `None` for host data, and for a type without a layout.
pub fn device_array(data: &Data) -> Option<Array> {
    let allocation = device::locate(data.first_byte()?)?;
    // SAFETY: whoever made the data vouches for it.
    unsafe { Array::new(layout(data)?, data.address(), data.count(), allocation) }.ok()
}

/// Copies all of `from`, and waits. At least one of the two is staging memory.
pub fn copy(from: &Data, to: &Data) -> Outcome {
    let [from_array, to_array] =
        [from, to].map(|data| data.contiguous_start().map_or_else(|| device_array(data), |_| None));
    let ends = [(from, &from_array), (to, &to_array)]
        .map(|(data, array)| array.as_ref().map(|array| End::Array(array, 0)).or(data.contiguous_start().map(End::at)));
    match ends {
        [Some(End::Host(_)), Some(End::Host(_))] | [None, _] | [_, None] => from.copy_to(to),
        // SAFETY: whoever made the data vouches for it.
        [Some(start), Some(end)] => unsafe { datatype::copy(end, start, from.bytes().min(to.bytes())) }.map_err(report),
    }
}
