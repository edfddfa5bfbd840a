//! The byte transfer layer's modules and descriptors.

use super::Ompi;
use super::abi::{Component, ListItem};
use super::ob1::Convertor;
use std::ffi::{CStr, c_int, c_void};

/// A peer, as one BTL knows it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Endpoint(pub usize);

pub const FLAG_BTL_OWNS: u32 = 2;
pub const FLAG_ALWAYS_CALL_BACK: u32 = 4;
pub const NO_ORDER: u8 = 255;
/// With these flags of a module, ob1 has the network card read device memory. That works only for the accelerators that
/// the BTL knows by name, and never for a stand-in.
pub const ACCELERATOR_RDMA: u32 = 0xc00;

pub const NETWORKS: [&CStr; 6] = [c"tcp", c"ofi", c"uct", c"usnic", c"ugni", c"portals4"];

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
    /// Sets the `Trigger` of a tag. The module is filled in once all BTLs have been chosen.
    pub subscribe: Option<SubscribeFn>,
}

pub type AddProcsFn = unsafe extern "C" fn(*mut Module, usize, usize, usize, usize) -> c_int;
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
    /// The most that the first descriptor of a message holds.
    pub eager_bytes: usize,
    rendezvous_bytes: usize,
    /// The most that one send carries.
    pub fragment_bytes: usize,
    pipeline_and_ranking: [u32; 9],
    pub flags: u32,
    atomics_and_registration: [usize; 8],
    /// Its first call comes inside MPI_Init, after the PML has been selected.
    pub add_procs: AddProcsFn,
    rest_of_set_up: [usize; 3],
    pub allocate: unsafe extern "C" fn(*mut Module, Endpoint, u8, usize, u32) -> *mut Descriptor,
    pub free: unsafe extern "C" fn(*mut Module, *mut Descriptor) -> c_int,
    pub data_path: DataPath,
    pub dump_and_atomics: [usize; 4],
    /// `None` for a BTL that needs no registration.
    pub register: Option<RegisterFn>,
}

/// A descriptor of one segment: room for a header, then the whole of a small message.
///
/// # Safety
/// The arguments are those of one of ob1's eager sends.
pub unsafe fn with_host_data(
    module: *mut Module,
    endpoint: Endpoint,
    convertor: *mut Convertor,
    order: u8,
    header_bytes: usize,
    data_bytes: usize,
    flags: u32,
) -> Option<*mut Descriptor> {
    let ompi = super::get()?;
    // SAFETY: the caller's promise, and the segment is as long as was asked. Packing host data cannot fail.
    unsafe {
        let descriptor = ((*module).allocate)(module, endpoint, order, header_bytes + data_bytes, flags).as_mut()?;
        ompi.convert(convertor, true, (*descriptor.segments).address.add(header_bytes), data_bytes);
        Some(descriptor)
    }
}

#[repr(C)]
pub struct Selected {
    item: ListItem,
    pub component: *const Component,
    pub module: *mut Module,
}

impl Ompi {
    /// The modules that this job uses, each with the name of its BTL.
    pub fn btls(&self) -> impl Iterator<Item = (&CStr, *mut Module)> {
        // SAFETY: the list is zero before the framework opens, and does not change between selection and finalize.
        unsafe {
            let selected = (*self.btl_modules).items::<Selected>();
            selected.map(|btl| (CStr::from_bytes_until_nul(&(*btl.component).name).unwrap_or_default(), btl.module))
        }
    }

    /// For a start of MPI, at which the BML's module may still be that of an earlier one. Where MPI_T has kept the BML open,
    /// the module stays in force and is not filled in again.
    pub fn forget_closed_bml(&self) {
        // SAFETY: the function has this type.
        let ask = |function| unsafe { std::mem::transmute::<*mut c_void, extern "C" fn() -> bool>(function) }();
        if self.symbol("mca_bml_base_inited").map(ask) == Some(false) {
            // SAFETY: nothing uses the module before it is filled in again.
            unsafe { (*self.bml).subscribe = None };
        }
    }

    pub fn has_chosen_btls(&self) -> bool {
        // SAFETY: the module changes only while MPI starts.
        unsafe { (*self.bml).subscribe.is_some() }
    }

    pub fn btl_module(&self, name: &CStr) -> Option<*mut Module> {
        self.btls().find_map(|(found, module)| (found == name).then_some(module))
    }
}
