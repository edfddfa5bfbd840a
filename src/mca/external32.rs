//! Wrappers on the conversions behind MPI_Pack_external and MPI_Unpack_external, which Open MPI makes on the CPU.

use super::accelerator::report_copy;
use super::{guard_or_abort, stand_in};
use crate::device;
use crate::ompi::Ompi;
use crate::ompi::external32::{Conversion, FIRST_TYPE};
use crate::ompi::ob1::Convertor;
use std::ffi::c_int;
use std::sync::OnceLock;

const MOST_TYPES: usize = 32;
const PIECE_BYTES: usize = 16 << 10;

struct Stock {
    convert: Conversion,
    native_size: usize,
    external_size: usize,
}

static STOCK: [OnceLock<Stock>; MOST_TYPES] = [const { OnceLock::new() }; _];

/// # Safety
/// Called inside MPI_Init, once for each time that Open MPI has made the table.
pub unsafe fn wrap(ompi: &Ompi) {
    macro_rules! wrappers {
        ($($index:literal)*) => { [$(entry::<$index> as Conversion),*] };
    }
    let wrappers: [_; MOST_TYPES - FIRST_TYPE] =
        wrappers!(4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
    let Some(table) = ompi.external32_table() else { return };
    for (index, wrapper) in (FIRST_TYPE..table.native_sizes.len()).zip(wrappers) {
        // SAFETY: the index is within the table, which nothing else uses yet.
        if let Some(entry) = unsafe { &mut *table.functions.add(index) } {
            let (native_size, external_size) = (table.native_sizes[index], table.external_sizes[index]);
            STOCK[index].get_or_init(|| Stock { convert: *entry, native_size, external_size });
            *entry = wrapper;
        }
    }
}

/// Values of one size at equal distances.
#[derive(Clone, Copy)]
struct Run {
    address: usize,
    size: usize,
    stride: isize,
}

impl Run {
    fn dense(self, memory: &mut [u128]) -> Run {
        Run { address: memory.as_mut_ptr() as usize, size: self.size, stride: self.size as isize }
    }

    fn skip(self, count: usize) -> Run {
        Run { address: self.address.wrapping_add_signed(count as isize * self.stride), ..self }
    }

    /// # Safety
    /// Both runs have `count` values.
    unsafe fn copy_from(self, from: Run, count: usize) {
        let is_dense = [self, from].iter().all(|run| run.stride == run.size as isize);
        let (copies, bytes) = if is_dense { (1, count * self.size) } else { (count, self.size) };
        for index in 0..copies {
            // SAFETY: the caller's promise.
            let copied = unsafe { stand_in::copy(self.skip(index).address, from.skip(index).address, bytes) };
            // Open MPI ignores what a conversion returns, so only ending the job keeps wrong data from the application.
            report_copy(copied, bytes).unwrap_or_else(|_| std::process::abort());
        }
    }
}

unsafe extern "C" fn entry<const TYPE: usize>(
    convertor: *const Convertor,
    count: usize,
    from: usize,
    from_bytes: usize,
    from_stride: isize,
    to: usize,
    to_bytes: usize,
    to_stride: isize,
    passed: *mut isize,
) -> c_int {
    let Some(stock) = STOCK[TYPE].get() else { return 0 };
    // SAFETY: the arguments are the entry's own.
    guard_or_abort(|| unsafe {
        if [from, to].into_iter().all(|address| device::classify(address).is_none()) {
            return (stock.convert)(convertor, count, from, from_bytes, from_stride, to, to_bytes, to_stride, passed);
        }
        let sizes = [stock.external_size, stock.native_size];
        let is_packing = usize::from((*convertor).is_packing());
        let from = Run { address: from, size: sizes[is_packing], stride: from_stride };
        convert_on_host(
            stock,
            convertor,
            count,
            from,
            Run { address: to, size: sizes[1 - is_packing], stride: to_stride },
        );
        *passed = count as isize * from_stride;
        count as c_int
    })
}

/// # Safety
/// The convertor is that of the current conversion, and both runs have `count` values.
#[inline(never)]
unsafe fn convert_on_host(stock: &Stock, convertor: *const Convertor, count: usize, from: Run, to: Run) {
    let [mut before, mut after] = [[0; PIECE_BYTES / size_of::<u128>()]; 2];
    let (before, after, step) = (from.dense(&mut before), to.dense(&mut after), PIECE_BYTES / from.size.max(to.size));
    for done in (0..count).step_by(step) {
        let (count, room) = (step.min(count - done), PIECE_BYTES);
        // SAFETY: the caller's promise, and a step fits both pieces.
        unsafe {
            before.copy_from(from.skip(done), count);
            (stock.convert)(
                convertor,
                count,
                before.address,
                room,
                before.stride,
                after.address,
                room,
                after.stride,
                &mut 0,
            );
            to.skip(done).copy_from(after, count);
        }
    }
}
