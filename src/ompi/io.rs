//! ompio's table of entries, which Open MPI copies into each file that it opens.

use super::Ompi;
use super::abi::{Class, Component};
use crate::{device, loaded};
use libloading::os::unix::Library;
use std::ffi::c_void;
use std::sync::OnceLock;

pub const MPI_ERR_UNSUPPORTED_DATAREP: i32 = 51;
pub const MPI_SEEK_SET: usize = 600;

pub const OPEN: usize = 0;
pub const CLOSE: usize = 1;
pub const SET_VIEW: usize = 8;
pub const SEEK: usize = 26;
pub const GET_POSITION: usize = 27;
pub const ENTRIES: usize = 49;

/// Of a file of 6.0.
pub const FLAGS_OFFSET: usize = 116;
pub const HAS_NO_DEVICE_BUFFERS: u32 = 4;
/// Of a request.
pub const STATUS_BYTES_OFFSET: usize = 80;

/// No entry has more than six arguments, and all are words, so registers carry them and one type fits all.
pub type Entry = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> i32;

/// When an entry has finished with its buffer.
#[derive(Clone, Copy)]
pub enum Ending {
    AtReturn,
    /// The argument after the datatype is where the request goes.
    WithRequest,
    /// At the matching `end` call. A file has one such operation at a time.
    Split,
}

/// For an entry that takes a buffer, a count and a datatype in a row: the position of the buffer, and the ending.
pub const fn transfer_at(index: usize) -> Option<(usize, Ending)> {
    Some(match index {
        10..=13 => (2, Ending::AtReturn),
        14..=17 => (2, Ending::WithRequest),
        18..=21 | 29 | 30 | 33 | 34 => (1, Ending::AtReturn),
        22..=25 | 31 | 32 => (1, Ending::WithRequest),
        37 | 39 => (2, Ending::Split),
        41 | 43 | 45 | 47 => (1, Ending::Split),
        _ => return None,
    })
}

/// Whether an entry moves the rank's own file pointer, and returns before its data has moved.
pub const fn starts_at_own_pointer(index: usize) -> bool {
    matches!(index, 22..=25 | 41 | 43)
}

impl Ompi {
    /// Open MPI would load a plug-in only at the first MPI_File_open. The handle keeps its table in place for good.
    fn ompio_plug_in(&self) -> Option<&'static Library> {
        static PLUG_IN: OnceLock<Option<Library>> = OnceLock::new();
        let load = || {
            device::expected_backend()?;
            // SAFETY: it is a framework. MPI_Finalize closes it, however often it was opened.
            unsafe { (self.open_framework)(self.symbol("ompi_io_base_framework")?, 0) };
            loaded::library("mca_io_ompio").map(|(library, _)| library)
        };
        PLUG_IN.get_or_init(load).as_ref()
    }

    fn ompio_symbol(&self, name: &str) -> Option<*mut c_void> {
        self.symbol(name).or_else(|| loaded::symbol(self.ompio_plug_in()?, name))
    }

    pub fn ompio_request_class(&self) -> Option<*mut Class> {
        Some(self.ompio_symbol("mca_ompio_request_t_class")?.cast())
    }

    /// The table, and which bits of a register hold a count. `None` where there is no ompio.
    pub fn ompio_entries(&self) -> Option<(*mut [Entry; ENTRIES], usize)> {
        // SAFETY: every framework's component starts with `Component`.
        let component = unsafe { &*self.ompio_symbol("mca_io_ompio_component")?.cast::<Component>() };
        let count_bits = match component.framework_version[0] {
            2 => u32::MAX as usize,
            3 => usize::MAX,
            _ => return None,
        };
        Some((self.ompio_symbol("mca_io_ompio_module")?.cast(), count_bits))
    }
}
