//! The byte transfer layer's modules and descriptors.

use super::Ompi;
use super::abi::{Component, ListItem};
use super::ob1::Convertor;
use memoffset::offset_of;
use std::ffi::{CStr, c_int, c_void};

/// A peer, as one BTL knows it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Endpoint(pub usize);

pub const FLAG_BTL_OWNS: u32 = 2;
pub const FLAG_ALWAYS_CALL_BACK: u32 = 4;
pub const NO_ORDER: u8 = 255;

#[repr(C)]
pub struct Segment {
    pub address: *mut u8,
    pub length: usize,
}

pub type SendCallback = unsafe extern "C" fn(*mut Module, Endpoint, *mut Descriptor, c_int);
pub type GetCallback = unsafe extern "C" fn(*mut Module, Endpoint, usize, usize, usize, *mut c_void, c_int);
pub type ReceiveCallback = unsafe extern "C" fn(*mut Module, &Arrival);

#[repr(C)]
pub struct Descriptor {
    pub free_list_item: [usize; 7],
    pub segments: *mut Segment,
    pub segment_count: usize,
    pub callback: Option<SendCallback>,
    pub callback_data: *mut c_void,
    pub context: usize,
    pub flags: u32,
    pub order: u8,
}

/// What a BTL gives to the callback for a tag.
#[repr(C)]
pub struct Arrival {
    pub endpoint: Endpoint,
    pub segments: *const Segment,
    pub segment_count: usize,
    pub tag: u8,
    pub callback_data: usize,
}

#[repr(C)]
pub struct Trigger {
    pub callback: Option<ReceiveCallback>,
    pub callback_data: usize,
}

pub type SubscribeFn = unsafe extern "C" fn(u8, Option<ReceiveCallback>, usize) -> c_int;

/// The front of the BML's module, through which ob1 reaches the BTLs.
#[repr(C)]
pub struct Bml {
    component_and_set_up: [usize; 7],
    /// Sets the `Trigger` of a tag.
    pub subscribe: SubscribeFn,
}

pub type PrepareFn =
    unsafe extern "C" fn(*mut Module, Endpoint, *mut Convertor, u8, usize, &mut usize, u32) -> *mut Descriptor;
pub type RegisterFn = unsafe extern "C" fn(*mut Module, Endpoint, usize, usize, u32) -> usize;
pub type SendFn = unsafe extern "C" fn(*mut Module, Endpoint, *mut Descriptor, u8) -> c_int;
pub type SendInlineFn = unsafe extern "C" fn(
    *mut Module,
    Endpoint,
    *mut Convertor,
    *const u8,
    usize,
    usize,
    u8,
    u32,
    u8,
    *mut *mut Descriptor,
) -> c_int;
pub type GetFn = unsafe extern "C" fn(
    *mut Module,
    Endpoint,
    usize,
    u64,
    usize,
    usize,
    usize,
    c_int,
    c_int,
    GetCallback,
    usize,
    *mut c_void,
) -> c_int;

/// The entries that carry a message's data.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct DataPath {
    pub prepare_source: PrepareFn,
    pub send: SendFn,
    pub send_inline: SendInlineFn,
    pub put: usize,
    /// `sm` has none without a single-copy mechanism.
    pub get: Option<GetFn>,
}

/// The front of a module, which is the same in every build.
#[repr(C)]
pub struct Module {
    pub component: *const Component,
    pub limits_and_set_up: [usize; 20],
    pub allocate: unsafe extern "C" fn(*mut Module, Endpoint, u8, usize, u32) -> *mut Descriptor,
    pub free: unsafe extern "C" fn(*mut Module, *mut Descriptor) -> c_int,
    pub data_path: DataPath,
    pub dump_and_atomics: [usize; 4],
    /// `None` for a BTL that needs no registration.
    pub register: Option<RegisterFn>,
}

impl Module {
    pub const EAGER_BYTES_WORD: usize = 0;
    pub const FRAGMENT_BYTES_WORD: usize = 2;
    /// The flags are its high half.
    pub const FLAGS_WORD: usize = 7;
    pub const ACCELERATOR_RDMA: usize = 0xc00;

    /// The most that the first descriptor of a message holds.
    pub fn eager_bytes(&self) -> usize {
        self.limits_and_set_up[Self::EAGER_BYTES_WORD]
    }

    /// The most that one send carries.
    pub fn fragment_bytes(&self) -> usize {
        self.limits_and_set_up[Self::FRAGMENT_BYTES_WORD]
    }

    /// With these flags ob1 has the network card read device memory, which works only for the accelerators that the BTL
    /// knows by name, and never for a stand-in.
    pub fn forget_accelerator_rdma(&mut self) {
        self.limits_and_set_up[Self::FLAGS_WORD] &= !(Self::ACCELERATOR_RDMA << u32::BITS);
    }
}

#[repr(C)]
struct Selected {
    item: ListItem,
    component: *const Component,
    module: *mut Module,
}

const _: () = {
    assert!(size_of::<Descriptor>() == 104 && offset_of!(Descriptor, segments) == 56);
    assert!(offset_of!(Module, allocate) == 168 && offset_of!(Module, data_path) + offset_of!(DataPath, get) == 216);
};

impl Ompi {
    /// The modules that this job uses, each with the name of its BTL.
    pub fn btls(&self) -> impl Iterator<Item = (&CStr, *mut Module)> {
        // SAFETY: the list is zero before the framework opens, and does not change between selection and finalize.
        unsafe {
            let selected = (*self.btl_modules).items::<Selected>();
            selected.map(|btl| (CStr::from_bytes_until_nul(&(*btl.component).name).unwrap_or_default(), btl.module))
        }
    }

    pub fn btl_module(&self, name: &CStr) -> Option<*mut Module> {
        self.btls().find_map(|(found, module)| (found == name).then_some(module))
    }
}
