//! opal_headers and the layouts of src/ompi against Open MPI's real headers.

use std::mem::offset_of;
use std::path::Path;

use ferry::ompi::{Release, abi, btl, coll, datatype, framework, ob1, osc, part, pieces, pml};

use crate::harness::build::{assert_in_c, compile_and_run};

const HEADERS: &str = "debian/usr/include";
const HEADERS_OF_6: &str = "debian-sid/usr/include";

/// Compiler arguments for Open MPI's internal headers, which Debian keeps under the machine's library folder.
fn open_mpi_flags(include: &Path) -> Vec<String> {
    let machine = format!("{}-linux-gnu", std::env::consts::ARCH);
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

#[track_caller]
fn assert_of_open_mpi(name: &str, include: &Path, facts: &[String]) {
    let headers = [
        "opal/mca/accelerator/accelerator.h",
        "opal/mca/btl/base/base.h",
        "ompi/mca/pml/base/pml_base_recvreq.h",
        "ompi/mca/pml/ob1/pml_ob1.h",
        "ompi/mca/pml/ob1/pml_ob1_rdmafrag.h",
        "ompi/mca/part/persist/part_persist_sendreq.h",
        "opal/datatype/opal_datatype_internal.h",
        "ompi/win/win.h",
    ];
    assert_in_c(name, &headers, open_mpi_flags(include), facts);
}

#[test]
fn the_accelerators_layouts_agree() {
    let facts = layouts! {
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
        whole (abi::AcceleratorComponent, "opal_accelerator_base_component_t") {
            data: "base_data", init: "accelerator_init", finalize: "accelerator_finalize"
        }
        whole (abi::HandleObject, "opal_accelerator_stream_t") { handle: "stream" }
        whole (abi::HandleObject, "opal_accelerator_event_t") { handle: "event" }
        whole (abi::PciAttributes, "opal_accelerator_pci_attr_t") {
            domain: "domain_id", bus: "bus_id", device: "device_id", function: "function_id"
        }
        whole (abi::AcceleratorModule, "opal_accelerator_base_module_t") {
            check_addr: "check_addr", create_stream: "create_stream", create_event: "create_event",
            record_event: "record_event", query_event: "query_event", mem_copy_async: "mem_copy_async",
            mem_copy: "mem_copy", mem_move: "mem_move", mem_alloc: "mem_alloc", mem_release: "mem_release",
            get_address_range: "get_address_range", host_register: "host_register", host_unregister: "host_unregister",
            get_device: "get_device", get_device_pci_attr: "get_device_pci_attr",
            device_can_access_peer: "device_can_access_peer", get_buffer_id: "get_buffer_id"
        }
    };
    assert_of_open_mpi("accelerator-layouts", &reference!(HEADERS), &facts);
}

/// About the structs that 6.0 has rearranged.
fn facts_that_vary(release: Release) -> Vec<String> {
    let mut facts = layouts! {
        (ob1::Datatype, "opal_datatype_t") { flags: "flags", size: "size", true_lower_bound: "true_lb" }
        (ob1::Request, "mca_pml_base_request_t") {
            source: "req_ompi.req_status.MPI_SOURCE", error: "req_ompi.req_status.MPI_ERROR",
            communicator: "req_comm", datatype: "req_datatype", convertor: "req_convertor"
        }
        whole (pieces::Status, "MPI_Status") {
            bytes: "_ucount"
        }
        (btl::Bml, "mca_bml_base_module_t") { subscribe: "bml_register" }
        (framework::Framework, "mca_base_framework_t") {
            register: "framework_register", built_in: "framework_static_components", selection: "framework_selection"
        }
    };
    let word_after = |index| ob1::Request::size(release) + 8 * index;
    let values = [
        ("sizeof(opal_convertor_t)", ob1::Convertor::size(release)),
        ("offsetof(opal_convertor_t, flags)", ob1::Convertor::flags_offset(release)),
        ("CONVERTOR_ACCELERATOR", ob1::Convertor::on_device_flag(release) as usize),
        ("sizeof(mca_pml_base_request_t)", ob1::Request::size(release)),
        ("offsetof(mca_pml_base_request_t, req_addr)", ob1::Request::address_offset(release)),
        ("offsetof(mca_pml_base_request_t, req_count)", ob1::Request::address_offset(release) + 8),
        ("offsetof(mca_pml_base_request_t, req_peer)", ob1::Request::address_offset(release) + 16),
        ("offsetof(mca_pml_base_request_t, req_proc)", ob1::Request::address_offset(release) + 24),
        ("offsetof(mca_pml_base_recv_request_t, req_bytes_packed)", word_after(pieces::MATCHED_BYTES_WORD)),
        ("offsetof(mca_pml_base_send_request_t, req_send_mode)", word_after(pieces::SEND_MODE_WORD)),
        ("MCA_PML_BASE_SEND_BUFFERED", pieces::SEND_BUFFERED as usize),
        ("MCA_PML_BASE_SEND_STANDARD", pieces::SEND_STANDARD as usize),
        ("offsetof(mca_btl_base_module_t, btl_eager_limit)", 8 + 8 * btl::Module::EAGER_BYTES_WORD),
        ("offsetof(mca_btl_base_module_t, btl_max_send_size)", 8 + 8 * btl::Module::FRAGMENT_BYTES_WORD),
        ("offsetof(mca_btl_base_module_t, btl_flags)", 12 + 8 * btl::Module::FLAGS_WORD),
        ("offsetof(mca_btl_base_module_t, btl_register_mem)", offset_of!(btl::Module, register)),
        ("MCA_BTL_FLAGS_ACCELERATOR_RDMA", btl::Module::ACCELERATOR_RDMA),
        ("offsetof(mca_pml_base_module_t, pml_add_comm)", 8 * pml::ADD_COMM),
        ("offsetof(opal_cstring_t, string)", coll::preference::TEXT_OFFSET),
        ("sizeof(opal_infosubscriber_t) - offsetof(opal_infosubscriber_t, s_info)", 8),
        ("offsetof(ompi_communicator_t, super)", 0),
        ("OPAL_DATATYPE_FLAG_COMMITTED", ob1::DATATYPE_COMMITTED.into()),
        ("OMPI_DATATYPE_FLAG_PREDEFINED", datatype::predefined_flag(release) as usize),
        ("OMPI_REQUEST_IO", coll::request::TYPE_FILE as usize),
        ("MPI_CART", coll::comm::TOPOLOGY_CARTESIAN as usize),
        ("MPI_GRAPH", coll::comm::TOPOLOGY_GRAPH as usize),
        ("MPI_ERR_COUNT", abi::MPI_ERR_COUNT as usize),
    ];
    facts.extend(values.map(|(name, value)| format!("{name} == {value}")));
    facts
}

#[test]
fn the_layouts_of_6_agree() {
    macro_rules! same_names {
        ($($entry:ident)*) => {
            [$((stringify!($entry), offset_of!(abi::AcceleratorModule6, $entry))),*]
        };
    }
    let entries: [_; 33] = same_names! {
        check_addr create_stream sync_stream create_event record_event query_event wait_event mem_copy_async mem_copy
        mem_move_async mem_move mem_alloc mem_release mem_alloc_stream mem_release_stream get_address_range
        is_ipc_enabled get_ipc_handle import_ipc_handle open_ipc_handle compare_ipc_handles get_ipc_event_handle
        import_ipc_event_handle open_ipc_event_handle host_register host_unregister get_device get_device_pci_attr
        device_can_access_peer get_buffer_id num_devices get_mem_bw get_memkind
    };
    let mut facts = layouts! {
        whole (abi::IpcObject, "opal_accelerator_ipc_event_handle_t") { size: "size", bytes: "handle" }
        (abi::IpcObject, "opal_accelerator_ipc_handle_t") { size: "size", bytes: "handle" }
        whole (abi::MemoryKind, "ompi_memkind_t") {
            name: "im_name", is_unrestricted: "im_no_restrictors", restrictor_count: "im_num_restrictors",
            restrictors: "im_restrictors"
        }
    };
    facts.extend(entries.map(|(name, at)| format!("offsetof(opal_accelerator_base_module_t, {name}) == {at}")));
    facts.extend(facts_that_vary(Release::V6));
    let values = [
        ("offsetof(ompi_communicator_t, c_assertions)", ob1::ASSERTIONS_OFFSET),
        ("OMPI_COMM_ASSERT_ALLOW_OVERTAKE", ob1::ALLOWS_OVERTAKING as usize),
    ];
    facts.extend(values.map(|(name, value)| format!("{name} == {value}")));
    let headers = [
        "opal/mca/accelerator/accelerator.h",
        "opal/mca/btl/btl.h",
        "ompi/mca/bml/bml.h",
        "ompi/mca/pml/base/pml_base_recvreq.h",
        "ompi/mca/pml/base/pml_base_sendreq.h",
        "ompi/datatype/ompi_datatype.h",
    ];
    assert_in_c("layouts-of-6", &headers, flags_of_6(&reference!(HEADERS_OF_6), &reference!(HEADERS)), &facts);
}

#[test]
fn the_transports_layouts_agree() {
    let mut facts = layouts! {
        whole (abi::ListItem, "opal_list_item_t") { next: "opal_list_next", previous: "opal_list_prev" }
        whole (abi::List, "opal_list_t") { sentinel: "opal_list_sentinel", length: "opal_list_length" }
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
        (btl::Module, "mca_btl_base_module_t") { component: "btl_component", allocate: "btl_alloc", free: "btl_free" }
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
    facts.extend(facts_that_vary(Release::V5));
    let data_path = [
        ("prepare_src", offset_of!(btl::Module, data_path.prepare_source)),
        ("send", offset_of!(btl::Module, data_path.send)),
        ("sendi", offset_of!(btl::Module, data_path.send_inline)),
        ("get", offset_of!(btl::Module, data_path.get)),
    ];
    facts.extend(data_path.map(|(name, at)| format!("offsetof(mca_btl_base_module_t, btl_{name}) == {at}")));
    assert_of_open_mpi("transport-layouts", &reference!(HEADERS), &facts);
}

#[test]
fn the_windows_layouts_agree() {
    let mut facts = layouts! {
        whole (osc::OscComponent, "ompi_osc_base_component_t") {
            init: "osc_init", query: "osc_query", select: "osc_select", finalize: "osc_finalize"
        }
        whole (osc::Table, "ompi_osc_base_module_t") {
            attach: "osc_win_attach", detach: "osc_win_detach", free: "osc_free", put: "osc_put", get: "osc_get",
            accumulate: "osc_accumulate", compare_and_swap: "osc_compare_and_swap", fetch_and_op: "osc_fetch_and_op",
            get_accumulate: "osc_get_accumulate", rput: "osc_rput", rget: "osc_rget", raccumulate: "osc_raccumulate",
            rget_accumulate: "osc_rget_accumulate", fence: "osc_fence", complete: "osc_complete", test: "osc_test",
            unlock: "osc_unlock", lock_all: "osc_lock_all", unlock_all: "osc_unlock_all", sync: "osc_sync",
            flush: "osc_flush", flush_all: "osc_flush_all", flush_local: "osc_flush_local",
            flush_local_all: "osc_flush_local_all"
        }
    };
    let values = [
        ("sizeof(ompi_win_t) - offsetof(ompi_win_t, w_osc_module)", osc::MODULE_FROM_END as i32),
        ("offsetof(mca_base_framework_t, framework_components)", osc::COMPONENTS_OFFSET as i32),
        ("offsetof(ompi_request_t, req_complete)", osc::COMPLETE_OFFSET as i32),
        ("MPI_WIN_FLAVOR_CREATE", osc::FLAVOR_CREATE),
        ("MPI_WIN_FLAVOR_DYNAMIC", osc::FLAVOR_DYNAMIC),
        ("MPI_ERR_COUNT", osc::ERR_COUNT),
        ("MPI_ERR_OP", osc::ERR_OP),
        ("MPI_ERR_NO_MEM", osc::ERR_NO_MEM),
    ];
    facts.extend(values.map(|(name, value)| format!("{name} == {value}")));
    assert_of_open_mpi("window-layouts", &reference!(HEADERS), &facts);
}

#[test]
fn the_layouts_of_partitions_agree() {
    // These headers are of an early 5.0. The jobs on newer builds try the other.
    let (tail, from_end) = part::TAILS[1];
    let size = part::tail_offset(Release::V5) + tail;
    let values = [
        ("offsetof(mca_part_base_module_t, part_psend_init)", 8 * part::SEND_INIT),
        ("sizeof(mca_part_persist_psend_request_t)", size),
        ("offsetof(mca_part_persist_request_t, first_send)", size - from_end),
    ];
    assert_of_open_mpi(
        "wrapped-layouts",
        &reference!(HEADERS),
        &values.map(|(name, value)| format!("{name} == {value}")),
    );
}

#[test]
fn the_constants_agree() {
    let constants = [
        ("OPAL_SUCCESS", abi::SUCCESS.into()),
        ("OPAL_ERROR", abi::ERROR.into()),
        ("OPAL_ERR_OUT_OF_RESOURCE", abi::ERR_OUT_OF_RESOURCE.into()),
        ("OPAL_ERR_RESOURCE_BUSY", abi::ERR_RESOURCE_BUSY.into()),
        ("OPAL_ERR_BAD_PARAM", abi::ERR_BAD_PARAM.into()),
        ("OPAL_ERR_WOULD_BLOCK", abi::ERR_WOULD_BLOCK.into()),
        ("OPAL_ERR_NOT_AVAILABLE", abi::ERR_NOT_AVAILABLE.into()),
        ("MPI_ERR_OTHER", abi::MPI_ERR_OTHER.into()),
        ("MCA_ACCELERATOR_NO_DEVICE_ID", abi::NO_DEVICE_ID.into()),
        ("MCA_ACCELERATOR_FLAGS_UNIFIED_MEMORY", abi::ADDRESS_IS_UNIFIED as i64),
        ("MCA_ACCELERATOR_TRANSFER_DTOD", (*abi::TRANSFER_TYPES.end()).into()),
        ("MCA_BTL_DES_FLAGS_BTL_OWNERSHIP", btl::FLAG_BTL_OWNS.into()),
        ("MCA_BTL_DES_SEND_ALWAYS_CALLBACK", btl::FLAG_ALWAYS_CALL_BACK.into()),
        ("MCA_BTL_NO_ORDER", btl::NO_ORDER.into()),
        ("MCA_PML_OB1_HDR_TYPE_MATCH", ob1::TAG_MATCH.into()),
        ("MCA_PML_OB1_HDR_TYPE_RNDV", ob1::TAG_RENDEZVOUS.into()),
        ("MCA_PML_OB1_HDR_FLAGS_NBO", pieces::FLAG_FOREIGN.into()),
        ("MCA_PML_OB1_HDR_TYPE_ACK", ob1::TAG_ACK.into()),
        ("MCA_PML_OB1_HDR_TYPE_FRAG", ob1::TAG_FRAGMENT.into()),
        ("OMPI_PML_OB1_MATCH_HDR_LEN", ob1::MATCH_HEADER_BYTES as i64),
        ("sizeof(mca_pml_ob1_rdma_frag_t)", ob1::RdmaFragment::SIZE as i64),
        ("OPAL_DATATYPE_FLAG_CONTIGUOUS", ob1::DATATYPE_CONTIGUOUS.into()),
        ("OPAL_DATATYPE_FLAG_NO_GAPS", ob1::DATATYPE_NO_GAPS.into()),
    ];
    assert_of_open_mpi("constants", &reference!(HEADERS), &constants.map(|(name, value)| format!("{name} == {value}")));
}
