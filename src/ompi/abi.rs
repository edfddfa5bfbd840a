//! Open MPI's basic types and status codes, as a 64-bit release build lays them out.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

pub const SUCCESS: c_int = 0;
pub const ERROR: c_int = -1;
pub const ERR_OUT_OF_RESOURCE: c_int = -2;
pub const ERR_RESOURCE_BUSY: c_int = -4;
pub const ERR_BAD_PARAM: c_int = -5;
pub const ERR_WOULD_BLOCK: c_int = -10;
pub const ERR_NOT_AVAILABLE: c_int = -16;
pub const MPI_ERR_BUFFER: c_int = 1;
pub const MPI_ERR_COUNT: c_int = 2;
pub const MPI_ERR_OTHER: c_int = 16;
pub const MPI_ERR_INFO_VALUE: c_int = 33;

pub const NO_DEVICE_ID: c_int = -1;
pub const ADDRESS_IS_UNIFIED: u64 = 1;
/// Unspecified, then the four directions.
pub const TRANSFER_TYPES: std::ops::RangeInclusive<c_int> = 0..=4;

#[repr(C)]
pub struct Class {
    pub name: *const c_char,
    pub parent: *const Class,
    pub construct: Option<unsafe extern "C" fn(*mut Object)>,
    pub destruct: Option<unsafe extern "C" fn(*mut Object)>,
    pub initialized: c_int,
    pub depth: c_int,
    pub constructors: *const Option<unsafe extern "C" fn(*mut Object)>,
    pub destructors: *const Option<unsafe extern "C" fn(*mut Object)>,
    pub size: usize,
}

#[repr(C)]
pub struct Object {
    pub class: *const Class,
    pub references: i32,
}

#[repr(C)]
pub struct ListItem {
    pub object: Object,
    pub next: *const ListItem,
    pub previous: *const ListItem,
    pub is_free: i32,
}

#[repr(C)]
pub struct List {
    pub object: Object,
    pub sentinel: ListItem,
    pub length: usize,
}

impl List {
    /// # Safety
    /// Every item is an `Item`, and the list does not change meanwhile. It may be all zero.
    pub unsafe fn items<'a, Item: 'a>(&'a self) -> impl Iterator<Item = &'a Item> {
        // SAFETY: the caller's promise. The last item leads back to the sentinel.
        let next = |item: &&'a ListItem| unsafe { item.next.as_ref() };
        // SAFETY: the caller's promise.
        std::iter::successors(next(&&self.sentinel), next)
            .take(self.length)
            .map(|item| unsafe { &*std::ptr::from_ref(item).cast() })
    }
}

#[repr(C)]
pub struct Component {
    pub mca_version: [c_int; 3],
    pub project: [u8; 16],
    pub project_version: [c_int; 3],
    pub framework: [u8; 32],
    pub framework_version: [c_int; 3],
    pub name: [u8; 64],
    pub version: [c_int; 3],
    pub open: Option<extern "C" fn() -> c_int>,
    pub close: Option<extern "C" fn() -> c_int>,
    pub query: Option<unsafe extern "C" fn(*mut *mut c_void, *mut c_int) -> c_int>,
    pub register: Option<extern "C" fn() -> c_int>,
    pub flags: i32,
    pub reserved: [u8; 28],
}

/// What follows `Component` in every framework's own struct.
pub type ComponentData = [u32; 9];

pub(super) const fn padded<const N: usize>(text: &str) -> [u8; N] {
    let mut field = [0; N];
    field.split_at_mut(text.len()).0.copy_from_slice(text.as_bytes());
    field
}

const fn number(text: &str) -> c_int {
    match c_int::from_str_radix(text, 10) {
        Ok(number) => number,
        Err(_) => 0,
    }
}

impl Component {
    pub fn name(&self) -> &std::ffi::CStr {
        std::ffi::CStr::from_bytes_until_nul(&self.name).unwrap_or_default()
    }

    /// The component named `ferry` of a framework. Open MPI drops it if `register` fails.
    pub const fn new(
        project: &str,
        framework: &str,
        framework_version: [c_int; 3],
        register: extern "C" fn() -> c_int,
    ) -> Self {
        Component {
            mca_version: [2, 1, 0],
            project: padded(project),
            project_version: [5, 0, 0],
            framework: padded(framework),
            framework_version,
            name: padded("ferry"),
            version: [
                number(env!("CARGO_PKG_VERSION_MAJOR")),
                number(env!("CARGO_PKG_VERSION_MINOR")),
                number(env!("CARGO_PKG_VERSION_PATCH")),
            ],
            open: None,
            close: None,
            query: None,
            register: Some(register),
            flags: 0,
            reserved: [0; 28],
        }
    }
}

#[repr(C)]
pub struct AcceleratorComponent {
    pub base: Component,
    pub data: ComponentData,
    /// Gives the table of this release.
    pub init: extern "C" fn() -> *const c_void,
    /// Also called as a general clean-up, so its argument means nothing.
    pub finalize: extern "C" fn(*mut c_void),
}

/// A stream or an event: they have the same shape.
#[repr(C)]
pub struct HandleObject {
    pub object: Object,
    /// The component's own.
    pub handle: *mut c_void,
}

#[repr(C)]
pub struct PciAttributes {
    pub domain: u16,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

/// Stands for the runtime's default stream, in place of an object's address.
pub const DEFAULT_STREAM: usize = 2;

pub type IpcBytes = [u8; 64];

/// An event handle, and the front of a memory handle, which ends in the address that it is open at.
#[repr(C)]
pub struct IpcObject {
    pub object: Object,
    pub size: usize,
    pub bytes: IpcBytes,
}

/// `ompi_memkind_t`. The strings come from malloc.
#[repr(C)]
pub struct MemoryKind {
    pub name: *mut c_char,
    pub is_unrestricted: bool,
    pub restrictor_count: c_int,
    pub restrictors: [*mut c_char; 3],
}

type CopyOnStream = unsafe extern "C" fn(c_int, c_int, usize, usize, usize, *mut HandleObject, c_int) -> c_int;
type Copy = unsafe extern "C" fn(c_int, c_int, usize, usize, usize, c_int) -> c_int;

/// `opal_accelerator_base_module_t` of Open MPI 5.0. Buffer addresses are `usize`.
#[repr(C)]
pub struct AcceleratorModule {
    pub check_addr: extern "C" fn(usize, Option<&mut c_int>, Option<&mut u64>) -> c_int,
    pub create_stream: extern "C" fn(c_int, Option<&mut *mut HandleObject>) -> c_int,
    pub create_event: extern "C" fn(c_int, Option<&mut *mut HandleObject>) -> c_int,
    pub record_event: unsafe extern "C" fn(c_int, *mut HandleObject, *mut HandleObject) -> c_int,
    pub query_event: unsafe extern "C" fn(c_int, *mut HandleObject) -> c_int,
    pub mem_copy_async: CopyOnStream,
    pub mem_copy: Copy,
    pub mem_move: Copy,
    pub mem_alloc: extern "C" fn(c_int, Option<&mut usize>, usize) -> c_int,
    pub mem_release: extern "C" fn(c_int, usize) -> c_int,
    pub get_address_range: extern "C" fn(c_int, usize, Option<&mut usize>, Option<&mut usize>) -> c_int,
    pub host_register: extern "C" fn(c_int, usize, usize) -> c_int,
    pub host_unregister: extern "C" fn(c_int, usize) -> c_int,
    pub get_device: extern "C" fn(Option<&mut c_int>) -> c_int,
    pub get_device_pci_attr: extern "C" fn(c_int, Option<&mut PciAttributes>) -> c_int,
    pub device_can_access_peer: extern "C" fn(Option<&mut c_int>, c_int, c_int) -> c_int,
    pub get_buffer_id: extern "C" fn(c_int, usize, Option<&mut u64>) -> c_int,
}

/// The same in 6.0, where the framework's version does not show the change.
#[repr(C)]
pub struct AcceleratorModule6 {
    pub check_addr: extern "C" fn(usize, Option<&mut c_int>, Option<&mut u64>) -> c_int,
    pub create_stream: extern "C" fn(c_int, Option<&mut *mut HandleObject>) -> c_int,
    pub sync_stream: unsafe extern "C" fn(*mut HandleObject) -> c_int,
    pub create_event: extern "C" fn(c_int, Option<&mut *mut HandleObject>, bool) -> c_int,
    pub record_event: unsafe extern "C" fn(c_int, *mut HandleObject, *mut HandleObject) -> c_int,
    pub query_event: unsafe extern "C" fn(c_int, *mut HandleObject) -> c_int,
    pub wait_event: unsafe extern "C" fn(c_int, *mut HandleObject, *mut HandleObject) -> c_int,
    pub mem_copy_async: CopyOnStream,
    pub mem_copy: Copy,
    pub mem_move_async: CopyOnStream,
    pub mem_move: Copy,
    pub mem_alloc: extern "C" fn(c_int, Option<&mut usize>, usize) -> c_int,
    pub mem_release: extern "C" fn(c_int, usize) -> c_int,
    pub mem_alloc_stream: unsafe extern "C" fn(c_int, Option<&mut usize>, usize, *mut HandleObject) -> c_int,
    pub mem_release_stream: unsafe extern "C" fn(c_int, usize, *mut HandleObject) -> c_int,
    pub get_address_range: extern "C" fn(c_int, usize, Option<&mut usize>, Option<&mut usize>) -> c_int,
    pub is_ipc_enabled: extern "C" fn() -> bool,
    pub get_ipc_handle: unsafe extern "C" fn(c_int, usize, *mut IpcObject) -> c_int,
    pub import_ipc_handle: unsafe extern "C" fn(c_int, Option<&IpcBytes>, *mut IpcObject) -> c_int,
    pub open_ipc_handle: unsafe extern "C" fn(c_int, *mut IpcObject, Option<&mut usize>) -> c_int,
    pub compare_ipc_handles: extern "C" fn(Option<&IpcBytes>, Option<&IpcBytes>) -> c_int,
    pub get_ipc_event_handle: unsafe extern "C" fn(*mut HandleObject, *mut IpcObject) -> c_int,
    pub import_ipc_event_handle: unsafe extern "C" fn(Option<&IpcBytes>, *mut IpcObject) -> c_int,
    pub open_ipc_event_handle: unsafe extern "C" fn(*mut IpcObject, *mut HandleObject) -> c_int,
    pub host_register: extern "C" fn(c_int, usize, usize) -> c_int,
    pub host_unregister: extern "C" fn(c_int, usize) -> c_int,
    pub get_device: extern "C" fn(Option<&mut c_int>) -> c_int,
    pub get_device_pci_attr: extern "C" fn(c_int, Option<&mut PciAttributes>) -> c_int,
    pub device_can_access_peer: extern "C" fn(Option<&mut c_int>, c_int, c_int) -> c_int,
    pub get_buffer_id: extern "C" fn(c_int, usize, Option<&mut u64>) -> c_int,
    pub num_devices: extern "C" fn(Option<&mut c_int>) -> c_int,
    pub get_mem_bw: extern "C" fn(c_int, Option<&mut f32>) -> c_int,
    pub get_memkind: extern "C" fn(Option<&mut MaybeUninit<MemoryKind>>),
}
