//! What ferry asks of an open file.

use super::Ompi;
use super::abi::SUCCESS;
use super::datatype::Type;

/// MPI_MAX_DATAREP_STRING is configurable, and at most this.
pub const MOST_NAME_BYTES: usize = 256;
const NATIVE: &[u8] = b"native\0";

impl Ompi {
    /// The size of the view's etype, unless the file converts its data or is in atomic mode.
    ///
    /// # Safety
    /// The file is open.
    pub unsafe fn native_etype_bytes(&self, file: usize) -> Option<usize> {
        let (mut etype, mut filetype, mut name, mut is_atomic) = (0, 0, [0; MOST_NAME_BYTES + 1], 0);
        // SAFETY: the caller's promise. Derived types in the answer are the caller's to free.
        unsafe {
            ((self.file_atomicity)(file, &mut is_atomic) == SUCCESS && is_atomic == 0).then_some(())?;
            ((self.file_view)(file, &mut 0, &mut etype, &mut filetype, name.as_mut_ptr()) == SUCCESS).then_some(())?;
            let bytes = Type(etype).size();
            for mut datatype in [etype, filetype].into_iter().filter(|datatype| !Type(*datatype).is_predefined()) {
                (self.type_free)(&mut datatype);
            }
            (bytes > 0 && name[..NATIVE.len()].eq_ignore_ascii_case(NATIVE)).then_some(bytes)
        }
    }
}
