//! The component and module structs. Open MPI 6.0 has the same entries, but framework version 4 and wide counts.

use super::{Operator, Type, Win};
use crate::ompi::Release;
use crate::ompi::abi::{Component, ComponentData};
use std::ffi::c_int;

pub const fn framework_version(release: Release) -> [c_int; 3] {
    [release.pick(3, 4), 0, 0]
}

/// A count or a displacement unit: an `int` in 5.0, a whole word in 6.0. Either way it is passed in a word of its own.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Count(pub(super) usize);

impl Count {
    #[inline]
    pub fn get(self) -> usize {
        Release::current().pick(self.0 as u32 as usize, self.0)
    }
}

/// The arguments are window, base, size, displacement unit, communicator, info and flavour; then the memory model.
#[repr(C)]
pub struct OscComponent {
    pub base: Component,
    pub data: ComponentData,
    pub init: extern "C" fn(bool, bool) -> c_int,
    pub query: unsafe extern "C" fn(Win, *mut usize, usize, Count, usize, usize, c_int) -> c_int,
    pub select: unsafe extern "C" fn(Win, *mut usize, usize, Count, usize, usize, c_int, *mut c_int) -> c_int,
    pub finalize: extern "C" fn() -> c_int,
}

macro_rules! entry {
    (transfer $(, $more:ty)*) => { entry!(usize, Count, Type, c_int, isize, Count, Type $(, $more)*) };
    (fetch $(, $more:ty)*) => {
        entry!(usize, Count, Type, usize, Count, Type, c_int, isize, Count, Type, Operator $(, $more)*)
    };
    ($($argument:ty),*) => { unsafe extern "C" fn($($argument),*) -> c_int };
}

/// The front of a module. Each window has its own. Entries that ferry neither replaces nor calls are plain words.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Table {
    pub shared_query: usize,
    pub attach: Option<entry!(Win, usize, usize)>,
    pub detach: Option<entry!(Win, usize)>,
    pub free: entry!(Win),
    pub put: entry!(transfer, Win),
    pub get: entry!(transfer, Win),
    pub accumulate: entry!(transfer, Operator, Win),
    pub compare_and_swap: entry!(usize, usize, usize, Type, c_int, isize, Win),
    pub fetch_and_op: entry!(usize, usize, Type, c_int, isize, Operator, Win),
    pub get_accumulate: entry!(fetch, Win),
    pub rput: entry!(transfer, Win, *mut usize),
    pub rget: entry!(transfer, Win, *mut usize),
    pub raccumulate: entry!(transfer, Operator, Win, *mut usize),
    pub rget_accumulate: entry!(fetch, Win, *mut usize),
    pub fence: entry!(c_int, Win),
    pub start: usize,
    pub complete: entry!(Win),
    pub post: entry!(usize, c_int, Win),
    pub wait: entry!(Win),
    pub test: entry!(Win, *mut c_int),
    pub lock: usize,
    pub unlock: entry!(c_int, Win),
    pub lock_all: entry!(c_int, Win),
    pub unlock_all: entry!(Win),
    pub sync: entry!(Win),
    pub flush: entry!(c_int, Win),
    pub flush_all: entry!(Win),
    pub flush_local: entry!(c_int, Win),
    pub flush_local_all: entry!(Win),
}
