//! The next definition of an MPI function, and a call on its way there.

use crate::datatype::Elements;
use crate::mca::component;
use crate::ompi::abi::{MPI_ERR_COUNT, MPI_ERR_OTHER};
use crate::ompi::datatype::Type;
use crate::{device, loaded, ompi, warn};
use std::ffi::c_int;
use std::sync::OnceLock;

const MOST_ARGUMENTS: usize = 9;
/// Places among the arguments, counted from a buffer's address.
pub const COUNT: usize = 1;
pub const DATATYPE: usize = 2;
pub const AFTER_BUFFER: usize = 3;
const LIBRARY: &str = "libmpi";
/// In the standard ABI. The one before them is MPI_DATATYPE_NULL.
const PREDEFINED_DATATYPES: std::ops::Range<usize> = 0x201..0x400;

/// Every argument is an integer or a pointer, and the caller clears the stack, so this type can call any of the functions.
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, usize, usize, usize) -> c_int;

pub trait Argument: Copy {
    fn word(self) -> usize;
    fn fits_int(self) -> bool {
        true
    }
}

impl Argument for usize {
    fn word(self) -> usize {
        self
    }
}

impl Argument for c_int {
    fn word(self) -> usize {
        self as usize
    }
}

impl Argument for i64 {
    fn word(self) -> usize {
        self as usize
    }

    fn fits_int(self) -> bool {
        c_int::try_from(self).is_ok()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Abi {
    Native,
    /// That of 6.0's libmpi_abi. Predefined handles are small numbers, and a status has another layout.
    Standard,
}

impl Abi {
    fn of(Definition { name, address }: Definition) -> Option<Abi> {
        let standard = loaded::library("libmpi_abi").and_then(|(library, _)| loaded::symbol(&library, name));
        let known = [(ompi::get()?.symbol(name), Abi::Native), (standard, Abi::Standard)];
        known.into_iter().find_map(|(found, abi)| (found == Some(address as _)).then_some(abi))
    }
}

/// Calls a function of the application's MPI library, whichever ABI that has.
///
/// # Safety
/// These are its arguments.
pub unsafe fn call_by_name(name: &str, first: usize, second: usize) -> Option<()> {
    // SAFETY: the caller's promise, and see `Function`.
    let status = unsafe {
        std::mem::transmute::<*mut std::ffi::c_void, Function>(loaded::next_definition(name, LIBRARY)?)(
            first, second, 0, 0, 0, 0, 0, 0, 0,
        )
    };
    (status == 0).then_some(())
}

/// # Safety
/// It is a handle of the standard ABI.
unsafe fn native_datatype(handle: usize) -> Option<usize> {
    let mut copy = 0;
    // SAFETY: a duplicate is a native object, which records what it was made of.
    unsafe {
        call_by_name("PMPI_Type_dup", handle, &raw mut copy as usize)?;
        let native = (ompi::get()?.single_element)(copy);
        call_by_name("PMPI_Type_free", &raw mut copy as usize, 0).map(|()| native)
    }
}

pub struct Next {
    name: &'static str,
    found: OnceLock<Definition>,
    /// `None` for a definition that is not Open MPI's.
    abi: OnceLock<Option<Abi>>,
}

#[derive(Clone, Copy)]
struct Definition {
    name: &'static str,
    address: usize,
}

impl Next {
    pub const fn new(name: &'static str) -> Next {
        Next { name, found: OnceLock::new(), abi: OnceLock::new() }
    }

    /// 5.0 has no large counts. A program that looks for them at run time finds ferry's, which must then do.
    fn find(&self) -> Option<Definition> {
        let named = |name| Some(Definition { name, address: loaded::next_definition(name, LIBRARY)? as usize });
        self.found.get().copied().or_else(|| {
            let found = named(self.name).or_else(|| named(self.name.strip_suffix("_c")?))?;
            Some(*self.found.get_or_init(|| found))
        })
    }

    /// `serve` returns `None` to pass the call on as it is.
    ///
    /// # Safety
    /// The arguments are the function's, and `serve` is for that function.
    #[inline]
    pub unsafe fn call(&self, given: &[usize], fits_int: bool, serve: unsafe fn(Call) -> Option<c_int>) -> c_int {
        let Some(definition @ Definition { name, address }) = self.find() else {
            warn!("{} was called in a process without an MPI library. Link the program with one.", self.name);
            return MPI_ERR_OTHER;
        };
        if name.len() != self.name.len() && !fits_int {
            warn!("this Open MPI has no {}, and a count is too large for {name}. Use Open MPI 6.0.", self.name);
            return MPI_ERR_COUNT;
        }
        // SAFETY: see `Function`.
        let function = unsafe { std::mem::transmute::<usize, Function>(address) };
        let mut call =
            Call { function, arguments: [0; _], has_large_counts: self.name.ends_with("_c"), abi: Abi::Native };
        call.arguments[..given.len()].copy_from_slice(given);
        let has_gpu = component::is_selected() && !device::has_no_runtime();
        let abi = has_gpu.then(|| *self.abi.get_or_init(|| Abi::of(definition))).flatten();
        call.abi = abi.unwrap_or(call.abi);
        // SAFETY: the caller's promise.
        unsafe {
            if abi.is_some()
                && let Some(status) = serve(call)
            {
                status
            } else {
                call.forward()
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Call {
    function: Function,
    /// Integers keep their sign.
    pub arguments: [usize; MOST_ARGUMENTS],
    pub has_large_counts: bool,
    pub abi: Abi,
}

impl Call {
    pub fn with(mut self, index: usize, value: usize) -> Call {
        self.arguments[index] = value;
        self
    }

    /// # Safety
    /// The arguments are as valid as the application's were.
    pub unsafe fn forward(self) -> c_int {
        let [a, b, c, d, e, f, g, h, i] = self.arguments;
        // SAFETY: the caller's promise.
        unsafe { (self.function)(a, b, c, d, e, f, g, h, i) }
    }

    /// The address, count and datatype from this argument on. `None` if they hold no data, or are for Open MPI to refuse.
    ///
    /// # Safety
    /// The datatype is null or live.
    pub unsafe fn elements(&self, index: usize) -> Option<Elements> {
        let [address, count, datatype] = *self.arguments[index..].first_chunk()?;
        let is_predefined = self.abi == Abi::Standard && PREDEFINED_DATATYPES.contains(&datatype);
        // SAFETY: the caller's promise. No object has an address as low as a predefined handle.
        let (datatype, size) = unsafe {
            let datatype = Type::new(if is_predefined { native_datatype(datatype)? } else { datatype });
            (datatype.address() >= PREDEFINED_DATATYPES.end && datatype.is_committed())
                .then(|| (datatype, datatype.size()))?
        };
        ((count as isize).checked_mul(size as isize)? > 0).then_some(Elements { address, count, datatype })
    }
}
