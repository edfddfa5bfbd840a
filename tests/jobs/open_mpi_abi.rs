//! opal_headers and the layouts of src/ompi against Open MPI's real headers.

use std::mem::offset_of;
use std::path::Path;

use ferry::ompi::{Release, abi, btl, coll, datatype, file, framework, mtl, ob1, osc, part, pieces, pml, process};

use crate::harness::build::{assert_with, compile_and_run};

const HEADERS: &str = "debian/usr/include";
const HEADERS_OF_6: &str = "debian-sid/usr/include";

/// Compiler arguments for Open MPI's internal headers, which Debian keeps under the machine's library folder.
fn open_mpi_flags(include: &Path) -> Vec<String> {
    flags_for(std::env::consts::ARCH, include)
}

fn flags_for(processor: &str, include: &Path) -> Vec<String> {
    let machine = format!("{processor}-linux-gnu");
    let (lib, own) = (include.with_file_name("lib").join(&machine), include.join(&machine));
    let folders = [lib.join("openmpi/include"), lib.join("openmpi/include/openmpi"), lib.join("pmix2/include"), own];
    let folders = folders.iter().map(|folder| format!("-isystem{}", folder.display()));
    let first = ["-include", "ompi_config.h", "-include", "opal/constants.h"].map(String::from);
    folders.chain([format!("-idirafter{}", include.display())]).chain(first).collect()
}

#[test]
fn opal_headers_agree_with_open_mpi_5() {
    compare_opal_headers(5, open_mpi_flags(&reference!(HEADERS)), 17);
}

#[test]
fn opal_headers_agree_with_open_mpi_6() {
    compare_opal_headers(6, flags_of_6(&reference!(HEADERS_OF_6), &reference!(HEADERS)), 33);
}

/// Debian's package leaves out the headers of the thread library, for which 5.0's stand in.
fn flags_of_6(include: &Path, include_of_5: &Path) -> Vec<String> {
    [open_mpi_flags(include), vec![format!("-idirafter{}", include_of_5.display())]].concat()
}

#[track_caller]
fn compare_opal_headers(series: u8, mut flags: Vec<String>, entries: usize) {
    const SOURCE: &str = "tests/abi/accelerator.c";
    let define = &format!("-DOPAL_SERIES={series}");
    flags.extend(["-DHEADER=<opal/mca/accelerator/accelerator.h>", define, SOURCE].map(String::from));
    let real = compile_and_run(&format!("accelerator-{series}-real"), flags);
    let flags = ["-Iopal_headers", "-DHEADER=<accelerator.h>", define, SOURCE];
    let ours = compile_and_run(&format!("accelerator-{series}-ours"), flags);
    assert!(real.contains(&format!("sizeof(opal_accelerator_base_module_t) = {}", 8 * entries)), "{real}");
    let differences: Vec<_> = ours.lines().zip(real.lines()).filter(|(ours, real)| ours != real).collect();
    assert!(differences.is_empty(), "ours, then Open MPI's: {differences:#?}");
}

/// Facts about a Rust struct and the C struct that it stands for. `whole` also equates their sizes.
macro_rules! layouts {
    ($($($whole:ident)? ($rust:ty, $c:literal) { $($field:ident: $c_field:literal),* })*) => {
        vec![$(
            $(layouts!($whole $rust, $c),)?
            $(format!("offsetof({}, {}) == {}", $c, $c_field, offset_of!($rust, $field)),)*
        )*]
    };
    (whole $rust:ty, $c:literal) => {
        format!("sizeof({}) == {}", $c, size_of::<$rust>())
    };
}

/// `name == value` for each pair.
macro_rules! values {
    ($($name:expr => $value:expr),* $(,)?) => { [$(format!("{} == {}", $name, $value)),*] };
}

/// Headers that both series install.
const INSTALLED: [&str; 15] = [
    "opal/mca/accelerator/accelerator.h",
    "opal/mca/btl/base/base.h",
    "opal/datatype/opal_datatype_internal.h",
    "ompi/datatype/ompi_datatype.h",
    "ompi/mca/bml/bml.h",
    "ompi/mca/coll/base/coll_base_util.h",
    "ompi/mca/mtl/mtl.h",
    "ompi/mca/osc/osc.h",
    "ompi/mca/part/part.h",
    "ompi/mca/pml/base/pml_base_recvreq.h",
    "ompi/mca/pml/base/pml_base_sendreq.h",
    "ompi/mca/pml/pml.h",
    "ompi/message/message.h",
    "ompi/request/request.h",
    "ompi/win/win.h",
];

/// Defines a test for each series, from the facts about it.
macro_rules! in_both_series {
    ($($facts:ident $(with $headers:expr)?;)*) => {$(
        mod $facts {
            use super::*;

            fn check(compiler: &Path, release: Release, flags: Vec<String>) {
                let name = format!("{}-{release:?}-{}", stringify!($facts), compiler.is_absolute());
                assert_with(compiler, &name, &[&INSTALLED[..] $(, &$headers)?].concat(), flags, &super::$facts(release));
            }

            #[test]
            fn agree_with_5() {
                check(Path::new("cc"), Release::V5, open_mpi_flags(&reference!(HEADERS)));
            }

            /// Rust lays these out alike on both processors. scripts/test-builds installs the headers.
            #[test]
            fn agree_on_aarch64() {
                let mut flags = flags_for("aarch64", &reference!("aarch64/root/usr/include"));
                flags.push(format!("-idirafter{}", reference!(HEADERS).display()));
                check(&reference!("aarch64/guest/cc"), Release::V5, flags);
            }

            #[test]
            fn agree_with_6() {
                let include = reference!(HEADERS_OF_6);
                $(reference!(format!("{HEADERS_OF_6}/{}", $headers[0]));)?
                check(Path::new("cc"), Release::V6, flags_of_6(&include, &reference!(HEADERS)));
            }
        }
    )*};
}

in_both_series! {
    objects;
    accelerator;
    datatypes;
    transports;
    two_pmls;
    collectives;
    windows;
    components with COMPONENTS;
}

/// Headers that are only in the source package.
const COMPONENTS: [&str; 4] = [
    "ompi/mca/pml/ob1/pml_ob1.h",
    "ompi/mca/pml/ob1/pml_ob1_rdmafrag.h",
    "ompi/mca/part/persist/part_persist_sendreq.h",
    "ompi/mca/coll/libnbc/coll_libnbc.h",
];

fn objects(_: Release) -> Vec<String> {
    let mut facts = layouts! {
        whole (abi::Object, "opal_object_t") { class: "obj_class", references: "obj_reference_count" }
        whole (abi::Class, "opal_class_t") {
            name: "cls_name", parent: "cls_parent", construct: "cls_construct", destruct: "cls_destruct",
            initialized: "cls_initialized", depth: "cls_depth", constructors: "cls_construct_array",
            destructors: "cls_destruct_array", size: "cls_sizeof"
        }
        whole (abi::Component, "mca_base_component_t") {
            project: "mca_project_name", project_version: "mca_project_major_version", framework: "mca_type_name",
            framework_version: "mca_type_major_version", name: "mca_component_name",
            version: "mca_component_major_version", open: "mca_open_component", close: "mca_close_component",
            query: "mca_query_component", register: "mca_register_component_params", flags: "mca_component_flags"
        }
        whole (abi::ListItem, "opal_list_item_t") { next: "opal_list_next", previous: "opal_list_prev" }
        whole (abi::List, "opal_list_t") { sentinel: "opal_list_sentinel", length: "opal_list_length" }
        (framework::Framework, "mca_base_framework_t") {
            register: "framework_register", built_in: "framework_static_components", selection: "framework_selection",
            components: "framework_components"
        }
        whole (framework::Listed, "mca_base_component_list_item_t") { component: "cli_component" }
        whole (coll::Status, "MPI_Status") { error: "MPI_ERROR", bytes: "_ucount" }
        whole (coll::request::Request, "ompi_request_t") {
            kind: "req_type", status: "req_status", complete: "req_complete", state: "req_state",
            is_persistent: "req_persistent", fortran_index: "req_f_to_c_index", start: "req_start", free: "req_free",
            cancel: "req_cancel", comm: "req_mpi_object"
        }
    };
    facts.extend(values! {
        "offsetof(opal_cstring_t, string)" => coll::preference::TEXT_OFFSET,
        "sizeof(opal_infosubscriber_t) - offsetof(opal_infosubscriber_t, s_info)" => size_of::<usize>(),
        "offsetof(ompi_communicator_t, super)" => 0,
        "OPAL_SUCCESS" => abi::SUCCESS,
        "OPAL_ERROR" => abi::ERROR,
        "OPAL_ERR_OUT_OF_RESOURCE" => abi::ERR_OUT_OF_RESOURCE,
        "OPAL_ERR_RESOURCE_BUSY" => abi::ERR_RESOURCE_BUSY,
        "OPAL_ERR_BAD_PARAM" => abi::ERR_BAD_PARAM,
        "OPAL_ERR_WOULD_BLOCK" => abi::ERR_WOULD_BLOCK,
        "OPAL_ERR_NOT_AVAILABLE" => abi::ERR_NOT_AVAILABLE,
        "MPI_ERR_COUNT" => abi::MPI_ERR_COUNT,
        "MPI_ERR_INFO_VALUE" => abi::MPI_ERR_INFO_VALUE,
        "MPI_ANY_TAG" => pml::ANY_TAG,
        "MPI_ERR_OTHER" => abi::MPI_ERR_OTHER,
        "MPI_ERR_NO_MEM" => coll::MPI_ERR_NO_MEM,
        "MPI_ERR_REQUEST" => coll::request::MPI_ERR_REQUEST,
        "MPI_UNDEFINED" => coll::request::MPI_UNDEFINED,
        "OMPI_REQUEST_IO" => coll::request::TYPE_FILE,
        "OMPI_REQUEST_COLL" => coll::request::TYPE_COLLECTIVE,
        "OMPI_REQUEST_INVALID" => coll::request::STATE_INVALID,
        "OMPI_REQUEST_INACTIVE" => coll::request::STATE_INACTIVE,
        "OMPI_REQUEST_ACTIVE" => coll::request::STATE_ACTIVE,
        "(size_t)REQUEST_COMPLETED" => coll::request::COMPLETED,
    });
    facts.push(format!("MPI_MAX_DATAREP_STRING <= {}", file::MOST_NAME_BYTES));
    facts
}

fn accelerator(release: Release) -> Vec<String> {
    macro_rules! same_names {
        ($table:ty: $($entry:ident)*) => {
            values! {
                "sizeof(opal_accelerator_base_module_t)" => size_of::<$table>(),
                $(concat!("offsetof(opal_accelerator_base_module_t, ", stringify!($entry), ")") => offset_of!($table, $entry)),*
            }
        };
    }
    let mut facts = layouts! {
        whole (abi::AcceleratorComponent, "opal_accelerator_base_component_t") {
            data: "base_data", init: "accelerator_init", finalize: "accelerator_finalize"
        }
        whole (abi::HandleObject, "opal_accelerator_stream_t") { handle: "stream" }
        whole (abi::HandleObject, "opal_accelerator_event_t") { handle: "event" }
        whole (abi::PciAttributes, "opal_accelerator_pci_attr_t") {
            domain: "domain_id", bus: "bus_id", device: "device_id", function: "function_id"
        }
    };
    facts.extend(values! {
        "MCA_ACCELERATOR_NO_DEVICE_ID" => abi::NO_DEVICE_ID,
        "MCA_ACCELERATOR_FLAGS_UNIFIED_MEMORY" => abi::ADDRESS_IS_UNIFIED,
        "MCA_ACCELERATOR_TRANSFER_DTOD" => abi::TRANSFER_TYPES.end(),
    });
    if release == Release::V5 {
        facts.extend(same_names! { abi::AcceleratorModule:
            check_addr create_stream create_event record_event query_event mem_copy_async mem_copy mem_move mem_alloc
            mem_release get_address_range host_register host_unregister get_device get_device_pci_attr
            device_can_access_peer get_buffer_id
        });
        return facts;
    }
    facts.extend(same_names! { abi::AcceleratorModule6:
        check_addr create_stream sync_stream create_event record_event query_event wait_event mem_copy_async mem_copy
        mem_move_async mem_move mem_alloc mem_release mem_alloc_stream mem_release_stream get_address_range
        is_ipc_enabled get_ipc_handle import_ipc_handle open_ipc_handle compare_ipc_handles get_ipc_event_handle
        import_ipc_event_handle open_ipc_event_handle host_register host_unregister get_device get_device_pci_attr
        device_can_access_peer get_buffer_id num_devices get_mem_bw get_memkind
    });
    facts.extend(layouts! {
        whole (abi::IpcObject, "opal_accelerator_ipc_event_handle_t") { size: "size", bytes: "handle" }
        (abi::IpcObject, "opal_accelerator_ipc_handle_t") { size: "size", bytes: "handle" }
        whole (abi::MemoryKind, "ompi_memkind_t") {
            name: "im_name", is_unrestricted: "im_no_restrictors", restrictor_count: "im_num_restrictors",
            restrictors: "im_restrictors"
        }
    });
    facts
}

fn datatypes(release: Release) -> Vec<String> {
    let mut facts = layouts! {
        (ob1::Datatype, "opal_datatype_t") { flags: "flags", size: "size", true_lower_bound: "true_lb" }
        (datatype::Head, "opal_datatype_t") { true_upper_bound: "true_ub", lower_bound: "lb", upper_bound: "ub" }
        whole (datatype::Element, "dt_elem_desc_t") {
            flags: "elem.common.flags", kind: "elem.common.type", blocks: "elem.count", block_length: "elem.blocklen",
            stride: "elem.extent", displacement: "elem.disp", block_length: "loop.loops", displacement: "loop.extent"
        }
    };
    let in_tail = |field| {
        format!("offsetof(opal_datatype_t, {field}) + {} - sizeof(opal_datatype_t)", size_of::<datatype::Tail>())
    };
    facts.extend(values! {
        in_tail("opt_desc.used") => offset_of!(datatype::Tail, optimized_elements),
        in_tail("opt_desc.desc") => offset_of!(datatype::Tail, optimized),
        "sizeof(opal_convertor_t)" => ob1::Convertor::size(release),
        "offsetof(opal_convertor_t, flags)" => ob1::Convertor::flags_offset(release),
        "CONVERTOR_ACCELERATOR" => ob1::Convertor::on_device_flag(release),
        "OPAL_DATATYPE_LOOP" => datatype::LOOP,
        "OPAL_DATATYPE_END_LOOP" => datatype::END_LOOP,
        "OPAL_DATATYPE_FLAG_COMMITTED" => ob1::DATATYPE_COMMITTED,
        "OPAL_DATATYPE_FLAG_CONTIGUOUS" => ob1::DATATYPE_CONTIGUOUS,
        "OPAL_DATATYPE_FLAG_NO_GAPS" => ob1::DATATYPE_NO_GAPS,
        "OMPI_DATATYPE_FLAG_PREDEFINED" => datatype::predefined_flag(release),
    });
    facts
}

fn two_pmls(_: Release) -> Vec<String> {
    let mut facts = layouts! {
        (pml::Table, "mca_pml_base_module_t") {
            add_procs: "pml_add_procs", del_procs: "pml_del_procs", enable: "pml_enable", del_comm: "pml_del_comm",
            iprobe: "pml_iprobe", probe: "pml_probe", start: "pml_start", improbe: "pml_improbe", mprobe: "pml_mprobe",
            max_context_id: "pml_max_contextid", max_tag: "pml_max_tag", flags: "pml_flags"
        }
        whole (pml::PmlComponent, "mca_pml_base_component_t") { init: "pmlm_init", finalize: "pmlm_finalize" }
        (pml::Message, "ompi_message_t") { source: "peer" }
        (framework::Framework, "mca_base_framework_t") { open: "framework_open" }
        whole (coll::Status, "ompi_status_public_t") { source: "MPI_SOURCE", tag: "MPI_TAG", is_cancelled: "_cancelled" }
        whole (mtl::MtlRequest, "mca_mtl_request_t") { request: "ompi_req", on_completion: "completion_callback" }
        (mtl::Module, "mca_mtl_base_module_t") {
            request_bytes: "mtl_request_size", add_procs: "mtl_add_procs", isend: "mtl_isend", irecv: "mtl_irecv",
            imrecv: "mtl_imrecv", cancel: "mtl_cancel"
        }
        (mtl::MtlComponent, "mca_mtl_base_component_t") { takes_device_memory: "accelerator_support" }
        (process::Process, "opal_proc_t") { job: "proc_name.jobid", rank: "proc_name.vpid", locality: "proc_flags" }
        (process::Group, "ompi_group_t") { size: "grp_proc_count", members: "grp_proc_pointers" }
        (process::OwnInfo, "opal_process_info_t") { local_peers: "num_local_peers" }
        whole (process::PmixName, "pmix_proc_t") { namespace: "nspace", rank: "rank" }
        whole (process::PmixValue, "pmix_value_t") { kind: "type", data: "data" }
    };
    let before_hints =
        |field| format!("offsetof(ompi_communicator_t, c_assertions) - offsetof(ompi_communicator_t, {field})");
    facts.extend(values! {
        "offsetof(ompi_communicator_t, c_assertions) - sizeof(opal_infosubscriber_t) - sizeof(opal_mutex_t)"
            => ob1::ASSERTIONS_AFTER_MUTEX,
        before_hints("c_index") => process::INDEX_BEFORE_ASSERTIONS,
        before_hints("c_flags") => process::FLAGS_BEFORE_ASSERTIONS,
        "OMPI_COMM_GLOBAL_INDEX" => process::HAS_GLOBAL_INDEX,
        "OPAL_PROC_ON_NODE" => process::ON_NODE,
        "PMIX_BOOL" => process::PMIX_BOOL,
        "PMIX_GLOBAL" => process::PMIX_GLOBAL,
        "MCA_PML_BASE_FLAG_SUPPORTS_EXT_CID" => pml::FLAG_EXTENDED_IDS,
        "OMPI_REQUEST_PML" => coll::request::TYPE_MESSAGE,
        "MPI_ANY_SOURCE" => pml::ANY_SOURCE,
        "MPI_ERR_BUFFER" => abi::MPI_ERR_BUFFER,
    });
    facts
}

fn transports(release: Release) -> Vec<String> {
    let mut facts = layouts! {
        whole (btl::Segment, "mca_btl_base_segment_t") { address: "seg_addr", length: "seg_len" }
        whole (btl::Descriptor, "mca_btl_base_descriptor_t") {
            segments: "des_segments", segment_count: "des_segment_count", callback: "des_cbfunc",
            callback_data: "des_cbdata", context: "des_context", flags: "des_flags", order: "order"
        }
        whole (btl::Arrival, "mca_btl_base_receive_descriptor_t") {
            endpoint: "endpoint", segments: "des_segments", segment_count: "des_segment_count", tag: "tag",
            callback_data: "cbdata"
        }
        whole (btl::Trigger, "mca_btl_active_message_callback_t") { callback: "cbfunc", callback_data: "cbdata" }
        (btl::Module, "mca_btl_base_module_t") {
            component: "btl_component", eager_bytes: "btl_eager_limit", fragment_bytes: "btl_max_send_size",
            flags: "btl_flags", add_procs: "btl_add_procs", allocate: "btl_alloc", free: "btl_free",
            register: "btl_register_mem"
        }
        (btl::Selected, "mca_btl_base_selected_module_t") { component: "btl_component", module: "btl_module" }
        (btl::Bml, "mca_bml_base_module_t") { subscribe: "bml_register" }
        (pml::Table, "mca_pml_base_module_t") {
            add_comm: "pml_add_comm", irecv_init: "pml_irecv_init", irecv: "pml_irecv", recv: "pml_recv",
            isend_init: "pml_isend_init", isend: "pml_isend", send: "pml_send", imrecv: "pml_imrecv", mrecv: "pml_mrecv"
        }
        (pml::Message, "ompi_message_t") { communicator: "comm" }
        (part::Table, "mca_part_base_module_t") { send_init: "part_psend_init" }
        (ob1::Request, "mca_pml_base_request_t") {
            source: "req_ompi.req_status.MPI_SOURCE", error: "req_ompi.req_status.MPI_ERROR",
            communicator: "req_comm", datatype: "req_datatype", convertor: "req_convertor"
        }
    };
    let word_after = |index| ob1::Request::size(release) + 8 * index;
    facts.extend(values! {
        "offsetof(mca_btl_base_module_t, btl_prepare_src)" => offset_of!(btl::Module, data_path.prepare_source),
        "offsetof(mca_btl_base_module_t, btl_send)" => offset_of!(btl::Module, data_path.send),
        "offsetof(mca_btl_base_module_t, btl_sendi)" => offset_of!(btl::Module, data_path.send_inline),
        "offsetof(mca_btl_base_module_t, btl_get)" => offset_of!(btl::Module, data_path.get),
        "sizeof(mca_pml_base_request_t)" => ob1::Request::size(release),
        "offsetof(mca_pml_base_request_t, req_addr)" => ob1::Request::address_offset(release),
        "offsetof(mca_pml_base_request_t, req_count)" => ob1::Request::address_offset(release) + 8,
        "offsetof(mca_pml_base_request_t, req_peer)" => ob1::Request::address_offset(release) + 16,
        "offsetof(mca_pml_base_request_t, req_proc)" => ob1::Request::address_offset(release) + 24,
        "offsetof(mca_pml_base_recv_request_t, req_bytes_packed)" => word_after(pieces::MATCHED_BYTES_WORD),
        "offsetof(mca_pml_base_send_request_t, req_send_mode)" => word_after(pieces::SEND_MODE_WORD),
        "MCA_PML_BASE_SEND_BUFFERED" => pieces::SEND_BUFFERED,
        "MCA_PML_BASE_SEND_STANDARD" => pieces::SEND_STANDARD,
        "MCA_BTL_FLAGS_ACCELERATOR_RDMA" => btl::ACCELERATOR_RDMA,
        "MCA_BTL_DES_FLAGS_BTL_OWNERSHIP" => btl::FLAG_BTL_OWNS,
        "MCA_BTL_DES_SEND_ALWAYS_CALLBACK" => btl::FLAG_ALWAYS_CALL_BACK,
        "MCA_BTL_NO_ORDER" => btl::NO_ORDER,
    });
    if release == Release::V6 {
        facts.extend(values! {
        "OMPI_COMM_ASSERT_ALLOW_OVERTAKE" => ob1::ALLOWS_OVERTAKING,
        });
    }
    facts
}

fn collectives(_: Release) -> Vec<String> {
    use coll::table::*;
    const TABLE: &str = "mca_coll_base_comm_coll_t";
    let mut facts = layouts! {
        whole (CollComponent, "mca_coll_base_component_t") { init: "collm_init_query", query: "collm_comm_query" }
        (Module, "mca_coll_base_module_t") { enable: "coll_module_enable" }
        (Enabled, "mca_coll_base_avail_coll_t") { module: "ac_module" }
    };
    for (kind, place) in PLACES {
        let word = |letter: char| letter.is_uppercase().then_some('_').into_iter().chain(letter.to_lowercase());
        let name = &format!("{kind:?}").chars().flat_map(word).collect::<String>()[1..];
        let (forms, is_local) = ([name.into(), format!("i{name}"), format!("{name}_init")], name == "reduce_local");
        for (form, name) in forms.iter().enumerate().take(if is_local { 1 } else { 3 }) {
            let index = place + form * functions_per_form(kind);
            let in_module = if is_local { REDUCE_LOCAL_IN_MODULE } else { index };
            facts.extend(values! {
                format!("offsetof({TABLE}, coll_{name})") => index * size_of::<Entry>(),
                format!("offsetof({TABLE}, coll_{name}_module)") => index * size_of::<Entry>() + offset_of!(Entry, module),
                format!("offsetof(mca_coll_base_module_t, coll_{name})") => offset_of!(Module, functions) + 8 * in_module,
            });
        }
    }
    let (first, last) = MODULE_LIST_WORDS.into_inner();
    facts
        .push(format!("offsetof({TABLE}, module_list) / 8 >= {first} && offsetof({TABLE}, module_list) / 8 <= {last}"));
    facts.push(MODULE_SIZES.map(|size| format!("sizeof(mca_coll_base_module_t) == {size}")).join(" || "));
    facts.extend(values! {
        "offsetof(ompi_communicator_t, c_coll) - offsetof(ompi_communicator_t, error_handler)" => 8 * TABLE_AFTER_ERROR_HANDLER,
        "(size_t)MPI_IN_PLACE" => coll::IN_PLACE,
        "MPI_ROOT" => coll::ROOT,
        "MPI_PROC_NULL" => coll::PROC_NULL,
        "MPI_CART" => coll::comm::TOPOLOGY_CARTESIAN,
        "MPI_GRAPH" => coll::comm::TOPOLOGY_GRAPH,
    });
    facts
}

fn windows(_: Release) -> Vec<String> {
    let mut facts = layouts! {
        whole (osc::OscComponent, "ompi_osc_base_component_t") {
            init: "osc_init", query: "osc_query", select: "osc_select", finalize: "osc_finalize"
        }
        whole (osc::Table, "ompi_osc_base_module_t") {
            attach: "osc_win_attach", detach: "osc_win_detach", free: "osc_free", put: "osc_put", get: "osc_get",
            accumulate: "osc_accumulate", compare_and_swap: "osc_compare_and_swap", fetch_and_op: "osc_fetch_and_op",
            get_accumulate: "osc_get_accumulate", rput: "osc_rput", rget: "osc_rget", raccumulate: "osc_raccumulate",
            rget_accumulate: "osc_rget_accumulate", fence: "osc_fence", complete: "osc_complete", post: "osc_post",
            wait: "osc_wait", test: "osc_test", unlock: "osc_unlock", lock_all: "osc_lock_all",
            unlock_all: "osc_unlock_all", sync: "osc_sync", flush: "osc_flush", flush_all: "osc_flush_all",
            flush_local: "osc_flush_local", flush_local_all: "osc_flush_local_all"
        }
    };
    facts.extend(values! {
        "sizeof(ompi_win_t) - offsetof(ompi_win_t, w_osc_module)" => osc::MODULE_FROM_END,
        "offsetof(ompi_request_t, req_complete)" => osc::COMPLETE_OFFSET,
        "MPI_WIN_FLAVOR_CREATE" => osc::FLAVOR_CREATE,
        "MPI_WIN_FLAVOR_DYNAMIC" => osc::FLAVOR_DYNAMIC,
        "MPI_ERR_COUNT" => osc::ERR_COUNT,
        "MPI_ERR_OP" => osc::ERR_OP,
        "MPI_ERR_NO_MEM" => osc::MPI_ERR_NO_MEM,
    });
    facts
}

/// pml/ob1, part/persist and coll/libnbc.
fn components(release: Release) -> Vec<String> {
    let mut facts = layouts! {
        whole (ob1::RendezvousHeader, "mca_pml_ob1_rendezvous_hdr_t") {
            message_bytes: "hdr_msg_length", send_request: "hdr_src_req"
        }
        whole (ob1::AckHeader, "mca_pml_ob1_ack_hdr_t") {
            send_request: "hdr_src_req", receive_request: "hdr_dst_req", offset: "hdr_send_offset",
            bytes: "hdr_send_size"
        }
        whole (ob1::FragmentHeader, "mca_pml_ob1_frag_hdr_t") {
            offset: "hdr_frag_offset", send_request: "hdr_src_req", receive_request: "hdr_dst_req"
        }
        (ob1::RdmaFragment, "mca_pml_ob1_rdma_frag_t") { request: "rdma_req" }
    };
    // The headers of 5.0 are those of an early one.
    let (tail, from_end) = part::TAILS[release.pick(1, 0)];
    let size = part::tail_offset(release) + tail;
    let in_schedule =
        |field| format!("offsetof(ompi_coll_libnbc_request_t, {field}) - sizeof(ompi_coll_base_nbc_request_t)");
    facts.extend(values! {
        "MCA_PML_OB1_HDR_TYPE_MATCH" => ob1::TAG_MATCH,
        "MCA_PML_OB1_HDR_TYPE_RNDV" => ob1::TAG_RENDEZVOUS,
        "MCA_PML_OB1_HDR_TYPE_ACK" => ob1::TAG_ACK,
        "MCA_PML_OB1_HDR_TYPE_FRAG" => ob1::TAG_FRAGMENT,
        "MCA_PML_OB1_HDR_FLAGS_NBO" => pieces::FLAG_FOREIGN,
        "offsetof(mca_pml_ob1_common_hdr_t, hdr_flags)" => offset_of!(ob1::AckHeader, flags),
        "OMPI_PML_OB1_MATCH_HDR_LEN" => ob1::MATCH_HEADER_BYTES,
        "sizeof(mca_pml_ob1_rdma_frag_t)" => ob1::RdmaFragment::SIZE,
        "sizeof(mca_part_persist_psend_request_t)" => size,
        "offsetof(mca_part_persist_request_t, first_send)" => size - from_end,
        "sizeof(ompi_coll_libnbc_request_t) - sizeof(ompi_coll_base_nbc_request_t)" => size_of::<coll::request::Schedule>(),
        in_schedule("schedule") => offset_of!(coll::request::Schedule, rounds),
        in_schedule("tmpbuf") => offset_of!(coll::request::Schedule, scratch),
    });
    facts
}
