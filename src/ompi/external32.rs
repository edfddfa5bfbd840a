//! The table of functions with which Open MPI 5.0 converts each basic type to and from external32.

use super::library::symbol_size;
use super::ob1::Convertor;
use super::{Ompi, Release};
use std::ffi::c_int;
use std::slice;

/// Takes a count, then the source's address, length and stride, then the destination's, and a place for the bytes passed.
pub type Conversion =
    unsafe extern "C" fn(*const Convertor, usize, usize, usize, isize, usize, usize, isize, *mut isize) -> c_int;

pub const MASTER_OFFSET: usize = 96;
pub const REMOTE_SIZES_OFFSET: usize = 24;
/// The entries before it are never set.
pub const FIRST_TYPE: usize = 4;

/// Each has an entry for every basic type. Their number depends on the release.
pub struct Table {
    pub functions: *mut Option<Conversion>,
    pub native_sizes: &'static [usize],
    pub external_sizes: &'static [usize],
}

impl Ompi {
    /// It lasts until MPI is finalized. 6.0's functions take other arguments, so it gives `None`.
    pub fn external32_table(&self) -> Option<Table> {
        let native = self.symbol("opal_datatype_local_sizes").filter(|_| Release::current() == Release::V5)?;
        let types = symbol_size(native) / size_of::<usize>();
        let convertor = self.symbol("ompi_mpi_external32_convertor")?.cast::<*const u8>();
        // SAFETY: a convertor points to the master of its representation, in which the functions follow the sizes.
        unsafe {
            let master = *Some(*convertor).filter(|it| !it.is_null())?.add(MASTER_OFFSET).cast::<*const u8>();
            let external = master.add(REMOTE_SIZES_OFFSET).cast::<usize>();
            Some(Table {
                functions: *external.add(types).cast(),
                native_sizes: slice::from_raw_parts(native.cast(), types),
                external_sizes: slice::from_raw_parts(external, types),
            })
        }
    }
}
