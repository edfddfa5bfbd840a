//! Open MPI's datatypes: their bounds, their description, and the notice when one is freed.

use super::abi::{Class, Object, SUCCESS};
use super::coll::Retained;
use super::ob1::{DATATYPE_COMMITTED, DATATYPE_NO_GAPS, Datatype};
use super::{Ompi, Release};
use crate::engine::layout::{Item, Part};
use memoffset::offset_of;
use std::ptr;
use std::sync::OnceLock;

/// Of loops in a description.
pub const MOST_DEPTH: usize = 32;

pub const LOOP: u16 = 0;
pub const END_LOOP: u16 = 1;

/// That of MPI's layer, in the 32 bits that start at a datatype's flags.
pub const fn predefined_flag(release: Release) -> u32 {
    release.pick(0x200, 0x4_0000)
}

/// A live `MPI_Datatype`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Type(pub(super) usize);

#[repr(C)]
pub struct Head {
    pub front: Datatype,
    pub true_upper_bound: isize,
    pub lower_bound: isize,
    pub upper_bound: isize,
}

/// The end of `opal_datatype_t`, which follows a name whose length depends on the build.
#[repr(C)]
pub struct Tail {
    pub optimized_elements: usize,
    pub optimized: *const Element,
    pub basic_counts: usize,
}

/// One line of a description: blocks of a basic type, or the start or the end of a loop.
#[repr(C)]
pub struct Element {
    pub flags: u16,
    pub kind: u16,
    pub blocks: u32,
    /// For a loop, the low half is the number of turns.
    pub block_length: usize,
    pub stride: isize,
    /// For a loop, its stride.
    pub displacement: isize,
}

/// Reads up to the end of the current loop.
fn read_list(ompi: &Ompi, elements: &mut std::slice::Iter<Element>, depth: usize) -> Option<Vec<Part>> {
    let mut parts = Vec::new();
    while let Some(element) = elements.next().filter(|element| element.kind != END_LOOP) {
        let &Element { kind, blocks, block_length, stride, displacement, .. } = element;
        parts.push(if kind == LOOP {
            let item = Item::List(read_list(ompi, elements, depth.checked_sub(1)?)?);
            Part { displacement: 0, count: block_length as u32 as usize, stride: displacement, item }
        } else {
            // SAFETY: any other kind is an index into that table.
            let item = Item::Bytes(block_length * unsafe { (**ompi.basic_datatypes.add(kind.into())).size });
            Part { displacement, count: blocks as usize, stride, item }
        });
    }
    Some(parts)
}

impl Type {
    /// # Safety
    /// The datatype is live wherever the handle is asked about it.
    #[inline]
    pub unsafe fn new(address: usize) -> Type {
        Type(address)
    }

    #[inline]
    pub fn address(self) -> usize {
        self.0
    }

    #[inline]
    pub(super) fn head(&self) -> &Head {
        // SAFETY: the datatype is live.
        unsafe { &*(self.0 as *const Head) }
    }

    /// Whether any number of elements are one run of bytes that starts at the buffer's address.
    #[inline]
    pub fn is_plain(self) -> bool {
        self.head().front.flags & DATATYPE_NO_GAPS != 0 && self.head().front.true_lower_bound == 0
    }

    pub fn is_committed(self) -> bool {
        self.head().front.flags & DATATYPE_COMMITTED != 0
    }

    pub fn is_predefined(self) -> bool {
        // SAFETY: the datatype is live.
        let flags = unsafe { *((self.0 + offset_of!(Datatype, flags)) as *const u32) };
        flags & predefined_flag(Release::current()) != 0
    }

    #[inline]
    pub fn size(self) -> usize {
        self.head().front.size
    }

    #[inline]
    pub fn extent(self) -> isize {
        self.head().upper_bound - self.head().lower_bound
    }

    /// From the lowest byte of an element to the one past its highest.
    #[inline]
    pub fn true_bounds(self) -> std::ops::Range<isize> {
        self.head().front.true_lower_bound..self.head().true_upper_bound
    }

    pub fn retain(self) -> Retained {
        // SAFETY: the datatype is live.
        unsafe { Retained::new(self.0) }
    }

    /// Empty until the datatype is committed.
    fn lines(&self, ompi: &Ompi) -> &[Element] {
        // SAFETY: the datatype is live. One without data may have no description.
        unsafe {
            let tail = &*((self.0 + (*ompi.opal_datatype_class).size - size_of::<Tail>()) as *const Tail);
            if self.size() == 0 || tail.optimized.is_null() {
                &[]
            } else {
                std::slice::from_raw_parts(tail.optimized, tail.optimized_elements)
            }
        }
    }

    /// The displacements of the first and the last block of each line of the description, in the first turn of any loop.
    pub fn sample_displacements(&self, ompi: &Ompi) -> impl Iterator<Item = isize> {
        let data = self.lines(ompi).iter().filter(|element| !matches!(element.kind, LOOP | END_LOOP));
        data.flat_map(|line| [line.displacement, line.displacement + (line.blocks as isize - 1) * line.stride])
    }

    /// Makes it a committed run of bytes.
    ///
    /// # Safety
    /// It is newly constructed, and nothing else uses it yet.
    pub unsafe fn define_as_bytes(self, ompi: &Ompi, bytes: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            (ompi.add_to_datatype)(self.0, ompi.one_byte, bytes, 0, 1) == SUCCESS
                && (ompi.commit_datatype)(self.0) == SUCCESS
        }
    }

    /// # Safety
    /// The caller holds a reference, and gives it up.
    pub unsafe fn release(self) {
        // SAFETY: the caller's promise.
        unsafe { super::object::release(self.0 as *mut Object) }
    }

    /// What an element consists of. `None` if it is deeper than `MOST_DEPTH`.
    pub fn parts(self, ompi: &Ompi) -> Option<Vec<Part>> {
        if self.is_plain() {
            return Some(vec![Part { displacement: 0, count: 1, stride: 0, item: Item::Bytes(self.size()) }]);
        }
        read_list(ompi, &mut self.lines(ompi).iter(), MOST_DEPTH)
    }
}

/// Tells when datatypes are freed, by moving them to a subclass that adds only a destructor. Unlike an attribute, that
/// needs no MPI call and so can be done anywhere.
pub struct FreeNotice {
    on_free: unsafe extern "C" fn(*mut Object),
    /// The address of the leaked `Class`, which Open MPI writes to.
    class: OnceLock<usize>,
}

impl FreeNotice {
    pub const fn new(on_free: unsafe extern "C" fn(*mut Object)) -> FreeNotice {
        FreeNotice { on_free, class: OnceLock::new() }
    }

    /// # Safety
    /// The datatype is live, and is always given to the same notice.
    pub unsafe fn subscribe(&self, ompi: &Ompi, datatype: Type) {
        // SAFETY: the caller's promise. Initialising a class again does nothing, except after a finalize.
        unsafe {
            let object = datatype.0 as *mut Object;
            let class = *self.class.get_or_init(|| {
                let (name, parent) = (c"ferry_datatype_t".as_ptr(), ompi.datatype_class);
                let (construct, destruct) = (None, Some(self.on_free));
                let class = Class { name, parent, construct, destruct, initialized: 0, ..ptr::read(parent) };
                Box::into_raw(Box::new(class)) as usize
            }) as *mut Class;
            (ompi.initialize_class)(class);
            if (*object).class == ompi.datatype_class {
                (*object).class = class;
            }
        }
    }
}
