//! The tables of functions in a coll module and in a communicator, and how ferry's get there.

pub use super::signatures::PLACES;
use super::signatures::{self, Handler};
use super::{Call, Form, Kind, Outcome, Retained, checked, mpi};
use crate::ompi::Release;
use crate::ompi::abi::{Class, Component, ComponentData, ERROR, List, ListItem, Object};
use std::ffi::{CStr, c_int};
use std::sync::OnceLock;

/// From the place of one form of a kind to that of the next.
pub fn functions_per_form(kind: Kind) -> usize {
    if kind.is_among_neighbors() { 5 } else { 17 }
}

/// The words of a communicator's table among which its list of modules is. Releases and build options move it.
pub const MODULE_LIST_WORDS: std::ops::RangeInclusive<usize> = 134..=139;
pub const REDUCE_LOCAL_IN_MODULE: usize = 69;
/// 5.0.10 added a function at the end.
pub const MODULE_SIZES: [usize; 2] = [592, 600];
/// From a communicator's error handler to its table, in words.
pub const TABLE_AFTER_ERROR_HANDLER: usize = 4;

pub type Enable = unsafe extern "C" fn(*mut Object, usize) -> c_int;
type Query = unsafe extern "C" fn(usize, &mut c_int) -> *mut Object;

#[repr(C)]
pub struct CollComponent {
    pub base: Component,
    data: ComponentData,
    pub init: extern "C" fn(bool, bool) -> c_int,
    pub query: Query,
}

impl CollComponent {
    pub const fn new(
        register: extern "C" fn() -> c_int,
        init: extern "C" fn(bool, bool) -> c_int,
        query: Query,
        close: extern "C" fn() -> c_int,
    ) -> CollComponent {
        let base = Component { close: Some(close), ..Component::new("ompi", "coll", [2, 4, 0], register) };
        CollComponent { base, data: [0; _], init, query }
    }
}

/// Open MPI ignores a component of any version but its own.
pub fn framework_version() -> [c_int; 3] {
    Release::current().pick([2, 4, 0], [3, 0, 0])
}

#[repr(C)]
pub struct Module {
    object: Object,
    pub enable: Enable,
    pub functions: [usize; REDUCE_LOCAL_IN_MODULE + 1],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Entry {
    function: usize,
    pub module: *mut Object,
}

/// Which word of a communicator points to its table. Releases and build options move it, along with the error handler,
/// which is known for MPI_COMM_NULL.
fn table_word() -> Option<usize> {
    static WORD: OnceLock<Option<usize>> = OnceLock::new();
    *WORD.get_or_init(|| {
        let (null, handler) = (mpi().handle("ompi_mpi_comm_null")?, mpi().handle("ompi_mpi_errors_are_fatal")?);
        // SAFETY: the class gives the size of the object.
        let words = unsafe {
            std::slice::from_raw_parts(null as *const usize, (*mpi().communicator_class).size / size_of::<usize>())
        };
        Some(words.iter().position(|word| *word == handler)? + TABLE_AFTER_ERROR_HANDLER)
            .filter(|word| *word < words.len())
    })
}

/// The parent class of ferry's module, if the layouts are known ones. Call once communicators exist.
pub fn module_class() -> Option<*const Class> {
    let class = mpi().coll_module_class;
    // SAFETY: it is one of Open MPI's classes.
    (MODULE_SIZES.contains(&unsafe { (*class).size }) && table_word().is_some()).then_some(class)
}

impl Call {
    /// Makes the blocking call as an application would, though without MPI's checks and error handlers.
    ///
    /// # Safety
    /// The call is valid.
    pub unsafe fn run(&self) -> Outcome {
        let word = table_word().ok_or(ERROR)?;
        // SAFETY: the caller's promise means that the communicator has its table.
        unsafe {
            let entry = *(*(self.comm as *const *const Entry).add(word)).add(PLACES[self.kind as usize].1);
            checked(signatures::invoke(entry.function, entry.module, self, Form::Blocking))
        }
    }
}

impl Entry {
    /// # Safety
    /// The module is null or live.
    unsafe fn class_name<'a>(&self) -> &'a CStr {
        // SAFETY: the caller's promise.
        unsafe { self.module.as_ref().map_or(c"", |module| CStr::from_ptr((*module.class).name)) }
    }
}

/// coll/cuda, which 6.0 calls coll/accelerator, only stages, after looking at the pointers once more. Its own table names what lies beneath it.
///
/// # Safety
/// The table is a communicator's.
unsafe fn entry_beneath_staging(table: *const Entry, index: usize) -> Entry {
    // SAFETY: an entry's module is null or an object, and that class is a module followed by a table.
    unsafe {
        let entry = *table.add(index);
        let staging = Release::current().pick(c"mca_coll_cuda_module_t", c"mca_coll_accelerator_module_t");
        let offset = (*mpi().coll_module_class).size + index * size_of::<Entry>();
        let has_entry = entry.class_name() == staging && offset + size_of::<Entry>() <= (*(*entry.module).class).size;
        if has_entry { *entry.module.byte_add(offset).cast() } else { entry }
    }
}

/// Open MPI's modules that move data only through the PML and the datatype engine.
const PML_MODULES: [&CStr; 4] =
    [c"mca_coll_tuned_module_t", c"mca_coll_basic_module_t", c"mca_coll_self_module_t", LIBNBC];
const LIBNBC: &CStr = c"ompi_coll_libnbc_module_t";
/// It does too, and through the collectives of other communicators, but it may leave a call to any module beneath it.
const HAN: &CStr = c"mca_coll_han_module_t";

/// An item of a communicator's list of modules.
#[repr(C)]
pub struct Enabled {
    item: ListItem,
    priority: c_int,
    pub module: *mut Object,
}

/// # Safety
/// The table is that of a communicator whose modules are being enabled.
unsafe fn are_all_known(table: *const Entry) -> bool {
    let others = [HAN, c"mca_coll_cuda_module_t", c"mca_coll_accelerator_module_t", c"mca_coll_ftagree_module_t"];
    // SAFETY: the words up to the list's are null or point to functions and objects. Each item of the list is an `Enabled`.
    unsafe {
        let mut words = MODULE_LIST_WORDS.filter_map(|word| (*table.cast::<*const List>().add(word)).as_ref());
        let Some(list) = words.find(|list| list.object.class == mpi().list_class) else { return false };
        let mut classes = list.items::<Enabled>().map(|enabled| CStr::from_ptr((*(*enabled.module).class).name));
        classes.all(|class| PML_MODULES.contains(&class) || others.contains(&class))
    }
}

/// The functions that a communicator would have without ferry.
pub struct Stock {
    entries: [[Entry; 3]; PLACES.len()],
    /// Whether every module of the communicator is one that `takes_device_memory`.
    are_all_known: bool,
    _modules: Vec<Retained>,
}

impl Stock {
    /// Has Open MPI call `enable` once the modules of lower priority are in place.
    ///
    /// # Safety
    /// `module` is a new object of a subclass of `module_class`.
    pub unsafe fn await_enabling(module: *mut Object, enable: Enable) {
        // SAFETY: the caller's promise.
        unsafe { (&raw mut (*module.cast::<Module>()).enable).write(enable) };
    }

    /// Puts `H` in front of every kind, but for the barriers that do not block.
    ///
    /// # Safety
    /// These are the arguments of `enable`.
    pub unsafe fn displace<H: Handler>(module: *mut Object, comm: usize) -> Option<Stock> {
        // SAFETY: the communicator has its table by now.
        let table = unsafe { *(comm as *const *mut Entry).add(table_word()?) };
        let mut entries = [[Entry { function: 0, module: std::ptr::null_mut() }; 3]; PLACES.len()];
        let mut modules = Vec::new();
        for (kind, place) in PLACES {
            for (form, own) in signatures::entries::<H>(kind).into_iter().enumerate().filter(|(_, own)| *own != 0) {
                let index = place + form * functions_per_form(kind);
                // SAFETY: both tables have that function, and an entry with a function has a module.
                unsafe {
                    let entry = entry_beneath_staging(table, index);
                    if entry.function == 0 {
                        continue;
                    }
                    entries[kind as usize][form] = entry;
                    modules.push(Retained::new(entry.module as usize));
                    let in_module = if kind == Kind::ReduceLocal { REDUCE_LOCAL_IN_MODULE } else { index };
                    match Release::current() {
                        _ if kind == Kind::Barrier && form > 0 => {}
                        // 5.0 copies a module's functions to the table, where 6.0 leaves that to the module.
                        Release::V5 => (*module.cast::<Module>()).functions[in_module] = own,
                        Release::V6 => *table.add(index) = Entry { function: own, module },
                    }
                }
            }
        }
        // SAFETY: as above.
        Some(Stock { entries, are_all_known: unsafe { are_all_known(table) }, _modules: modules })
    }

    /// Whether a rank may use the non-blocking form while another uses the persistent one.
    #[inline]
    pub fn mixes_forms(&self, kind: Kind) -> bool {
        let [_, nonblocking, persistent] = &self.entries[kind as usize];
        nonblocking.module == persistent.module
    }

    /// Whether a rank's blocking allreduce may be in place while another's is not. These modules only skip a local copy.
    pub fn mixes_places(&self) -> bool {
        // SAFETY: the module is retained.
        let class = unsafe { self.entries[Kind::Allreduce as usize][0].class_name() };
        [c"mca_coll_tuned_module_t", c"mca_coll_basic_module_t"].contains(&class)
    }

    fn class_of(&self, kind: Kind, form: Form) -> &CStr {
        // SAFETY: the modules are retained.
        unsafe { self.entry(kind, form).class_name() }
    }

    #[inline(always)]
    fn entry(&self, kind: Kind, form: Form) -> &Entry {
        let [blocking, nonblocking, persistent] = &self.entries[kind as usize];
        match form {
            Form::Blocking => blocking,
            Form::Nonblocking { .. } => nonblocking,
            Form::Persistent { .. } => persistent,
        }
    }

    /// Whether a collective that only moves data can be given device addresses. Other modules may read them with the CPU.
    pub fn takes_device_memory(&self, kind: Kind, form: Form) -> bool {
        let class = self.class_of(kind, form);
        PML_MODULES.contains(&class) || class == c"mca_coll_inter_module_t" || (class == HAN && self.are_all_known)
    }

    /// Whether the persistent form can stand in for the non-blocking one, and start later than on other ranks.
    pub fn can_start_late(&self, kind: Kind, form: Form) -> bool {
        self.class_of(kind, form) == LIBNBC && self.mixes_forms(kind)
    }

    /// # Safety
    /// The call is valid, on this table's communicator.
    #[inline(always)]
    pub unsafe fn call(&self, call: &Call, form: Form) -> c_int {
        let entry = self.entry(call.kind, form);
        // SAFETY: the caller's promise.
        unsafe { signatures::invoke(entry.function, entry.module, call, form) }
    }
}
