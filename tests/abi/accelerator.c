/* Prints every fact that opal_headers declares. It is compiled against those headers and against Open MPI's own,
 * where a signature that differs does not compile. */
#include HEADER
#include <stddef.h>
#include <stdio.h>

#define VALUE(expression) printf("%s = %ld\n", #expression, (long)(expression));
#define FIELD(type, name) VALUE(offsetof(type, name)) VALUE(sizeof(((type *)0)->name))
#define IDENTITY(prefix)                                                                                  \
    FIELD(mca_base_component_t, prefix##_major_version) FIELD(mca_base_component_t, prefix##_minor_version) \
    FIELD(mca_base_component_t, prefix##_release_version)
#define ENTRY_OF(result, name, ...)             \
    FIELD(opal_accelerator_base_module_t, name) \
    _Static_assert(_Generic(((opal_accelerator_base_module_t *)0)->name, result (*)(__VA_ARGS__): 1, default: 0), #name);

int main(void) {
    VALUE(OPAL_SUCCESS) VALUE(OPAL_ERROR) VALUE(OPAL_ERR_OUT_OF_RESOURCE) VALUE(OPAL_ERR_RESOURCE_BUSY)
    VALUE(OPAL_ERR_BAD_PARAM) VALUE(OPAL_ERR_NOT_SUPPORTED) VALUE(OPAL_ERR_WOULD_BLOCK) VALUE(OPAL_ERR_NOT_AVAILABLE)

    VALUE(sizeof(opal_object_t)) FIELD(opal_object_t, obj_class) FIELD(opal_object_t, obj_reference_count)
    VALUE(sizeof(opal_class_t)) FIELD(opal_class_t, cls_name) FIELD(opal_class_t, cls_parent)
    FIELD(opal_class_t, cls_construct) FIELD(opal_class_t, cls_destruct) FIELD(opal_class_t, cls_initialized)
    FIELD(opal_class_t, cls_depth) FIELD(opal_class_t, cls_construct_array) FIELD(opal_class_t, cls_destruct_array)
    FIELD(opal_class_t, cls_sizeof)

    VALUE(sizeof(mca_base_component_t)) IDENTITY(mca) IDENTITY(mca_project) IDENTITY(mca_type) IDENTITY(mca_component)
    FIELD(mca_base_component_t, mca_project_name) FIELD(mca_base_component_t, mca_type_name)
    FIELD(mca_base_component_t, mca_component_name) FIELD(mca_base_component_t, mca_open_component)
    FIELD(mca_base_component_t, mca_close_component) FIELD(mca_base_component_t, mca_query_component)
    FIELD(mca_base_component_t, mca_register_component_params) FIELD(mca_base_component_t, mca_component_flags)
    VALUE(sizeof(mca_base_component_data_t)) FIELD(mca_base_component_data_t, param_field)

    VALUE(MCA_ACCELERATOR_NO_DEVICE_ID) VALUE(MCA_ACCELERATOR_FLAGS_UNIFIED_MEMORY)
    VALUE(sizeof(opal_accelerator_transfer_type_t)) VALUE(MCA_ACCELERATOR_TRANSFER_UNSPEC)
    VALUE(MCA_ACCELERATOR_TRANSFER_HTOH) VALUE(MCA_ACCELERATOR_TRANSFER_HTOD)
    VALUE(MCA_ACCELERATOR_TRANSFER_DTOH) VALUE(MCA_ACCELERATOR_TRANSFER_DTOD)
    VALUE(sizeof(opal_accelerator_stream_t)) FIELD(opal_accelerator_stream_t, stream)
    VALUE(sizeof(opal_accelerator_event_t)) FIELD(opal_accelerator_event_t, event)
    VALUE(sizeof(opal_accelerator_pci_attr_t)) FIELD(opal_accelerator_pci_attr_t, domain_id)
    FIELD(opal_accelerator_pci_attr_t, bus_id) FIELD(opal_accelerator_pci_attr_t, device_id)
    FIELD(opal_accelerator_pci_attr_t, function_id)
    VALUE(sizeof(opal_accelerator_base_component_t)) FIELD(opal_accelerator_base_component_t, base_data)
    FIELD(opal_accelerator_base_component_t, accelerator_init)
    FIELD(opal_accelerator_base_component_t, accelerator_finalize)

#if OPAL_SERIES == 6
    VALUE(MCA_ACCELERATOR_STREAM_DEFAULT) VALUE(IPC_MAX_HANDLE_SIZE)
    VALUE(sizeof(opal_accelerator_ipc_handle_t)) FIELD(opal_accelerator_ipc_handle_t, size)
    FIELD(opal_accelerator_ipc_handle_t, handle) FIELD(opal_accelerator_ipc_handle_t, dev_ptr)
    VALUE(sizeof(opal_accelerator_ipc_event_handle_t)) FIELD(opal_accelerator_ipc_event_handle_t, size)
    FIELD(opal_accelerator_ipc_event_handle_t, handle)
    VALUE(sizeof(ompi_memkind_t)) FIELD(ompi_memkind_t, im_name) FIELD(ompi_memkind_t, im_no_restrictors)
    FIELD(ompi_memkind_t, im_num_restrictors) FIELD(ompi_memkind_t, im_restrictors)
#endif

    VALUE(sizeof(opal_accelerator_base_module_t))
#include "../../opal_headers/accelerator_entries.h"
    return 0;
}
