//! Finds the Open MPI that loaded ferry, and checks that it is one whose layouts ferry knows.

use super::abi::{AcceleratorModule, AcceleratorModule6, Class, List, ListItem, Object};
use super::btl::{self, Bml, Descriptor, Trigger};
use super::framework::{self, Framework};
use super::ob1::{Convertor, RdmaFragment, Request};
use super::process;
use super::{Release, coll, datatype, part, pieces, pml};
use crate::{loaded, report};
use libloading::os::unix::Library;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

pub type ProgressFn = extern "C" fn() -> c_int;
type Text = *const c_char;
type Convert = unsafe extern "C" fn(*mut Convertor, &mut libc::iovec, &mut u32, &mut usize) -> i32;
type Prepare = unsafe extern "C" fn(*mut Convertor, *const c_void, usize, usize) -> i32;
type Count = unsafe extern "C" fn(usize, &mut c_int) -> c_int;
type OnHandle = unsafe extern "C" fn(&mut usize) -> c_int;
type FromFortran = extern "C" fn(c_int) -> usize;
/// Is given an object, a key and its value. Returns the value that took effect, or null.
pub type InfoCallback = unsafe extern "C" fn(usize, Text, Text) -> Text;
pub type StartMessage = unsafe extern "C" fn(usize, usize, usize, c_int, c_int, usize, &mut usize) -> c_int;

macro_rules! symbols {
    ($($field:ident $name:literal $(or $name_in_6:literal)?: $type:ty,)*) => {
        /// ferry links to nothing of Open MPI's, so that one binary serves every build.
        pub struct Ompi {
            library: Library,
            $(pub $field: $type,)*
        }

        impl Ompi {
            fn bind(library: Library) -> Result<Ompi, String> {
                Ok(Ompi {
                    $($field: {
                        let name = $name;
                        $(let name = Release::current().pick(name, $name_in_6);)?
                        let address = loaded::symbol(&library, name).ok_or_else(|| format!("it has no {name}"))?;
                        // SAFETY: the row gives the symbol's type in the releases that ferry knows.
                        unsafe { std::mem::transmute::<*mut c_void, $type>(address) }
                    },)*
                    library,
                })
            }
        }
    };
}

// A second name is 6.0's. Such a function takes its count as a word, of which 5.0's reads the low half.
symbols! {
    register_variable "mca_base_var_register":
        unsafe extern "C" fn(Text, Text, Text, Text, Text, c_int, usize, c_int, c_int, c_int, c_int, *mut Text) -> c_int,
    register_synonym "mca_base_var_register_synonym": unsafe extern "C" fn(c_int, Text, Text, Text, Text, c_int) -> c_int,

    initialize_class "opal_class_initialize": unsafe extern "C" fn(*mut Class),
    stream_class "opal_accelerator_stream_t_class": *const Class,
    event_class "opal_accelerator_event_t_class": *const Class,
    register_progress "opal_progress_register": extern "C" fn(ProgressFn) -> c_int,
    unregister_progress "opal_progress_unregister": extern "C" fn(ProgressFn) -> c_int,
    add_cleanup "opal_finalize_append_cleanup": unsafe extern "C" fn(extern "C" fn(usize), Text, usize),
    communicator_class "ompi_communicator_t_class": *const Class,
    coll_module_class "mca_coll_base_module_t_class": *const Class,
    coll_request_class "ompi_coll_base_nbc_request_t_class": *const Class,
    complete_request "ompi_grequest_complete": unsafe extern "C" fn(usize) -> c_int,
    fortran_requests "ompi_request_f_to_c_table": *mut u8,
    set_table_item "opal_pointer_array_set_item": unsafe extern "C" fn(*mut u8, c_int, usize) -> c_int,
    comm_test_inter "PMPI_Comm_test_inter": unsafe extern "C" fn(usize, &mut c_int) -> c_int,
    comm_group "PMPI_Comm_group": unsafe extern "C" fn(usize, &mut usize) -> c_int,
    group_free "PMPI_Group_free": unsafe extern "C" fn(&mut usize) -> c_int,
    group_has_remote_peers "ompi_group_have_remote_peers": unsafe extern "C" fn(usize) -> bool,
    btl_modules "mca_btl_base_modules_initialized": *const List,
    triggers "mca_btl_base_active_message_trigger": *mut Trigger,
    bml "mca_bml": *mut Bml,
    pml "mca_pml": *mut pml::Table,
    part "mca_part": *mut part::Table,
    pack "opal_convertor_pack": Convert,
    unpack "opal_convertor_unpack": Convert,
    opal_datatype_class "opal_datatype_t_class": *const Class,
    datatype_class "ompi_datatype_t_class": *const Class,
    one_byte "opal_datatype_uint1": *const c_void,
    add_to_datatype "opal_datatype_add": unsafe extern "C" fn(usize, *const c_void, usize, isize, isize) -> c_int,
    commit_datatype "opal_datatype_commit": unsafe extern "C" fn(usize) -> c_int,
    basic_datatypes "opal_datatype_basicDatatypes": *const *const super::ob1::Datatype,
    progress "opal_progress": extern "C" fn() -> c_int,
    osc_framework "ompi_osc_base_framework": *const Framework,
    set_info "opal_info_set": unsafe extern "C" fn(usize, Text, Text) -> c_int,
    get_info "opal_info_get": unsafe extern "C" fn(usize, Text, &mut *mut Object, &mut c_int) -> c_int,
    delete_info "opal_info_delete": unsafe extern "C" fn(usize, Text) -> c_int,
    subscribe_to_info "opal_infosubscribe_subscribe": unsafe extern "C" fn(usize, Text, Text, InfoCallback) -> c_int,
    info_class "opal_info_t_class": *const Class,
    subscriber_class "opal_infosubscriber_t_class": *const Class,
    mutex_class "opal_mutex_t_class": *const Class,
    list_class "opal_list_t_class": *const Class,
    own_process "ompi_proc_local_proc": *const usize,
    single_element "ompi_datatype_get_single_predefined_type_from_args": unsafe extern "C" fn(usize) -> usize,
    describe_type "ompi_datatype_get_pack_description": unsafe extern "C" fn(usize, &mut usize) -> c_int,
    description_length "ompi_datatype_pack_description_length": unsafe extern "C" fn(usize) -> usize,
    build_type "ompi_datatype_create_from_packed_description": unsafe extern "C" fn(&mut usize, usize) -> usize,
    copy_typed "ompi_datatype_sndrcv": unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> c_int,
    type_contiguous "PMPI_Type_contiguous" or "PMPI_Type_contiguous_c": unsafe extern "C" fn(usize, usize, &mut usize) -> c_int,
    type_commit "PMPI_Type_commit": OnHandle,
    op_c2f "PMPI_Op_c2f": unsafe extern "C" fn(usize) -> c_int,
    op_f2c "PMPI_Op_f2c": FromFortran,
    info_f2c "PMPI_Info_f2c": FromFortran,
    errhandler_f2c "PMPI_Errhandler_f2c": FromFortran,
    reduce_local "PMPI_Reduce_local" or "PMPI_Reduce_local_c": unsafe extern "C" fn(usize, usize, usize, usize, usize) -> c_int,
    comm_rank "PMPI_Comm_rank": Count,
    comm_size "PMPI_Comm_size": Count,
    comm_remote_size "PMPI_Comm_remote_size": Count,
    topology "PMPI_Topo_test": Count,
    dimensions "PMPI_Cartdim_get": Count,
    shift "PMPI_Cart_shift": unsafe extern "C" fn(usize, c_int, c_int, &mut c_int, &mut c_int) -> c_int,
    graph_neighbors "PMPI_Graph_neighbors": unsafe extern "C" fn(usize, c_int, c_int, *mut c_int) -> c_int,
    neighbors "PMPI_Dist_graph_neighbors":
        unsafe extern "C" fn(usize, c_int, *mut c_int, *mut c_int, c_int, *mut c_int, *mut c_int) -> c_int,
    group_of_ranks "PMPI_Group_incl": unsafe extern "C" fn(usize, c_int, &c_int, &mut usize) -> c_int,
    remote_group "PMPI_Comm_remote_group": unsafe extern "C" fn(usize, &mut usize) -> c_int,
    graph_degree "PMPI_Graph_neighbors_count": unsafe extern "C" fn(usize, c_int, &mut c_int) -> c_int,
    degrees "PMPI_Dist_graph_neighbors_count": unsafe extern "C" fn(usize, &mut c_int, &mut c_int, &mut c_int) -> c_int,
    raise_on_file "PMPI_File_call_errhandler": unsafe extern "C" fn(usize, c_int) -> c_int,
    file_view "PMPI_File_get_view": unsafe extern "C" fn(usize, &mut i64, &mut usize, &mut usize, *mut u8) -> c_int,
    file_atomicity "PMPI_File_get_atomicity": Count,
    external_size "PMPI_Pack_external_size" or "PMPI_Pack_external_size_c":
        unsafe extern "C" fn(usize, usize, usize, &mut usize) -> c_int,
    type_free "PMPI_Type_free": OnHandle,
    comm_split "PMPI_Comm_split": unsafe extern "C" fn(usize, c_int, c_int, &mut usize) -> c_int,
    comm_split_type "PMPI_Comm_split_type": unsafe extern "C" fn(usize, c_int, c_int, usize, &mut usize) -> c_int,
    comm_set_errhandler "PMPI_Comm_set_errhandler": unsafe extern "C" fn(usize, usize) -> c_int,
    comm_free "PMPI_Comm_free": OnHandle,
    barrier "PMPI_Barrier": unsafe extern "C" fn(usize) -> c_int,
    allgather "PMPI_Allgather": unsafe extern "C" fn(usize, c_int, usize, usize, c_int, usize, usize) -> c_int,
    isend "PMPI_Isend" or "PMPI_Isend_c": StartMessage,
    irecv "PMPI_Irecv" or "PMPI_Irecv_c": StartMessage,
    wait "PMPI_Wait": unsafe extern "C" fn(&mut usize, usize) -> c_int,
    request_status "PMPI_Request_get_status": unsafe extern "C" fn(usize, &mut c_int, &mut coll::Status) -> c_int,
    cancel "PMPI_Cancel": OnHandle,
    grequest_start "PMPI_Grequest_start": unsafe extern "C" fn(*const (), *const (), *const (), usize, &mut usize) -> c_int,
    grequest_complete "PMPI_Grequest_complete": unsafe extern "C" fn(usize) -> c_int,
    win_allocate "PMPI_Win_allocate": unsafe extern "C" fn(usize, c_int, usize, usize, &mut usize, &mut usize) -> c_int,
    finalized "PMPI_Finalized": extern "C" fn(&mut c_int) -> c_int,
    win_free "PMPI_Win_free": OnHandle,
    await_request "ompi_request_default_wait": unsafe extern "C" fn(&mut *mut coll::request::Request, *mut usize) -> c_int,
    world_size "ompi_proc_world_size": extern "C" fn() -> c_int,
    own_info "opal_process_info": *const process::OwnInfo,
    namespace_of "opal_pmix_convert_jobid": unsafe extern "C" fn(*mut c_char, u32) -> c_int,
    pmix_put "PMIx_Put": unsafe extern "C" fn(u8, Text, &process::PmixValue) -> c_int,
    pmix_get "PMIx_Get": unsafe extern "C" fn(&process::PmixName, Text, usize, usize, &mut *mut process::PmixValue) -> c_int,
    local_convertor "ompi_mpi_local_convertor": *const *const Convertor,
    clone_convertor "opal_convertor_clone": unsafe extern "C" fn(*const Convertor, *mut Convertor, i32) -> c_int,
    prepare_for_send "opal_convertor_prepare_for_send": Prepare,
    prepare_for_receive "opal_convertor_prepare_for_recv": Prepare,
    take_bsend_room "mca_pml_base_bsend_request_alloc_buf": unsafe extern "C" fn(usize, usize) -> *mut c_void,
    return_bsend_room "mca_pml_base_bsend_request_free": unsafe extern "C" fn(usize, usize) -> c_int,
}

// SAFETY: the pointers are to Open MPI's globals, which any thread may use.
unsafe impl Sync for Ompi {}
// SAFETY: as above.
unsafe impl Send for Ompi {}

/// A debug build, or another release, shows in these sizes. Zero stands for a symbol that is missing.
#[derive(Clone, Copy)]
struct Size {
    symbol: &'static str,
    found: usize,
    known: usize,
    /// ferry uses only the front of it, so it may be longer.
    is_front: bool,
}

impl Ompi {
    pub fn symbol(&self, name: &str) -> Option<*mut c_void> {
        loaded::symbol(&self.library, name)
    }

    fn sizes(&self, release: Release) -> Vec<Size> {
        let class = |symbol, known| {
            // SAFETY: `Class` has had this layout in every release.
            let found = self.symbol(symbol).map_or(0, |class| unsafe { (*class.cast::<Class>()).size });
            Size { symbol, known, found, is_front: false }
        };
        let variable =
            |symbol, known| Size { symbol, known, found: self.symbol(symbol).map_or(0, symbol_size), is_front: false };
        let mut sizes = vec![
            variable("opal_accelerator", release.pick(size_of::<AcceleratorModule>(), size_of::<AcceleratorModule6>())),
            class("opal_object_t_class", size_of::<Object>()),
            class("opal_list_item_t_class", size_of::<ListItem>()),
            class("opal_list_t_class", size_of::<List>()),
            class("opal_convertor_t_class", Convertor::size(release)),
            class("mca_btl_base_descriptor_t_class", size_of::<Descriptor>()),
            class("mca_pml_base_request_t_class", Request::size(release)),
            class("ompi_request_t_class", size_of::<coll::request::Request>()),
        ];
        let request_up_to = |word| Request::size(release) + (word + 1) * size_of::<usize>();
        let fronts = [
            variable("mca_pml", size_of::<pml::Table>()),
            variable("mca_bml", size_of::<Bml>()),
            variable("opal_process_info", size_of::<process::OwnInfo>()),
            class("opal_proc_t_class", size_of::<process::Process>()),
            variable("mca_part", size_of::<part::Table>()),
            variable("mca_btl_base_active_message_trigger", size_of::<[Trigger; pieces::TAG_NOTICE as usize + 1]>()),
            variable("ompi_osc_base_framework", size_of::<Framework>()),
            class("mca_base_component_list_item_t_class", size_of::<framework::Listed>()),
            class("mca_btl_base_selected_module_t_class", size_of::<btl::Selected>()),
            class("mca_coll_base_avail_coll_t_class", size_of::<coll::table::Enabled>()),
            class("mca_pml_base_recv_request_t_class", request_up_to(pieces::MATCHED_BYTES_WORD)),
            class("mca_pml_base_send_request_t_class", request_up_to(pieces::SEND_MODE_WORD)),
            class("ompi_message_t_class", size_of::<pml::Message>()),
            class("opal_cstring_t_class", coll::preference::TEXT_OFFSET),
            class("opal_datatype_t_class", size_of::<datatype::Head>() + size_of::<datatype::Tail>()),
            class("ompi_communicator_t_class", self.assertions_offset() + size_of::<u32>()),
        ];
        sizes.extend(fronts.map(|size| Size { is_front: true, ..size }));
        // Not visible where ob1 is a plug-in; `RdmaFragment::identify` looks at each fragment's class as well.
        sizes.extend(Some(class("mca_pml_ob1_rdma_frag_t_class", RdmaFragment::SIZE)).filter(|size| size.found != 0));
        sizes
    }
}

/// The size of an exported variable, from its ELF symbol.
pub(super) fn symbol_size(address: *mut c_void) -> usize {
    const RTLD_DL_SYMENT: c_int = 1;
    let mut place = std::mem::MaybeUninit::uninit();
    let mut symbol = std::ptr::null::<libc::Elf64_Sym>();
    // SAFETY: it fills both outputs, and the symbol table stays mapped.
    unsafe {
        libc::dladdr1(address, place.as_mut_ptr(), (&raw mut symbol).cast(), RTLD_DL_SYMENT);
        symbol.as_ref().map_or(0, |symbol| symbol.st_size as usize)
    }
}

fn library_version(library: &Library) -> Option<String> {
    type GetVersion = unsafe extern "C" fn(*mut u8, &mut c_int) -> c_int;
    // More than any MPI's MPI_MAX_LIBRARY_VERSION_STRING.
    let mut text = vec![0; 1 << 14];
    // SAFETY: the standard gives the signature, and allows the call before MPI_Init.
    unsafe { library.get::<GetVersion>(b"PMPI_Get_library_version").ok()?(text.as_mut_ptr(), &mut 0) };
    let text = CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy();
    text.split([',', '\n']).next().map(String::from)
}

fn check_sizes(sizes: &[Size]) -> Result<(), String> {
    match sizes.iter().find(|size| size.found < size.known || (size.found > size.known && !size.is_front)) {
        Some(Size { symbol, found, known, .. }) => {
            Err(format!("its {symbol} has {found} bytes where ferry knows {known}"))
        }
        None => Ok(()),
    }
}

pub fn is_loaded() -> bool {
    ["libmpi.so", "libopen_mpi.so"].into_iter().any(|name| loaded::library(name).is_some())
}

/// 6.0 keeps only the MPI functions in libmpi, which ompi_info and programs built for the standard ABI do not load.
fn libmpi() -> Library {
    let beside_the_rest = || {
        let (_, rest) = loaded::library("libopen_mpi.so")?;
        // SAFETY: it is the front of a library that is already loaded, and has no initialisers of its own.
        unsafe { Library::new(rest.with_file_name("libmpi.so.40")) }.ok()
    };
    loaded::library("libmpi.so").map(|(library, _)| library).or_else(beside_the_rest).unwrap_or_else(Library::this)
}

fn check(library: Library, version: &str) -> Result<Ompi, String> {
    let release = Release::of(version).ok_or("ferry does not know that release")?;
    release.make_current();
    let ompi = Ompi::bind(library)?;
    check_sizes(&ompi.sizes(release)).map(|()| ompi)
}

fn find() -> Result<Ompi, String> {
    const CURE: &str = "Use a build of Open MPI 5.0 or 6.0 without --enable-debug, such as conda-forge's";
    let library = libmpi();
    let version = library_version(&library).unwrap_or_else(|| "a process without libmpi".into());
    check(library, &version).map_err(|reason| format!("staying off in {version}: {reason}. {CURE}."))
}

/// `None`, after one message, if this Open MPI must not be touched.
pub fn get() -> Option<&'static Ompi> {
    static OMPI: OnceLock<Option<Ompi>> = OnceLock::new();
    let complain = |message: &String| {
        if super::launch_rank() == 0 {
            report::say(format_args!("{message}"));
        }
    };
    OMPI.get_or_init(|| find().inspect_err(complain).ok()).as_ref()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_debug_build_is_declined_by_name() {
        let object = Size { symbol: "opal_object_t_class", found: 16, known: 16, is_front: false };
        assert!(check_sizes(&[object]).is_ok());
        let reason = check_sizes(&[object, Size { found: 40, ..object }]).unwrap_err();
        assert_eq!(reason, "its opal_object_t_class has 40 bytes where ferry knows 16");
    }

    #[test]
    fn a_struct_whose_front_is_used_may_only_be_longer() {
        let check = |found| check_sizes(&[Size { symbol: "mca_pml", found, known: 160, is_front: true }]);
        assert!(check(160).is_ok() && check(192).is_ok() && check(152).is_err());
    }
}
