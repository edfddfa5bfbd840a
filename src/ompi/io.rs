//! ompio's table of entries, which Open MPI copies into each file that it opens.

use super::Ompi;
use super::abi::Component;

pub const MPI_ERR_UNSUPPORTED_DATAREP: i32 = 51;

pub const CLOSE: usize = 1;
pub const SET_VIEW: usize = 8;
pub const ENTRIES: usize = 49;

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

impl Ompi {
    /// The table, and which bits of a register hold a count. `None` where ompio is a plug-in or was not built.
    pub fn ompio_entries(&self) -> Option<(*mut [Entry; ENTRIES], usize)> {
        // SAFETY: every framework's component starts with `Component`.
        let component = unsafe { &*self.symbol("mca_io_ompio_component")?.cast::<Component>() };
        let count_bits = match component.framework_version[0] {
            2 => u32::MAX as usize,
            3 => usize::MAX,
            _ => return None,
        };
        Some((self.symbol("mca_io_ompio_module")?.cast(), count_bits))
    }
}
