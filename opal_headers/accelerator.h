/* The accelerator framework of Open MPI 5.0, or of 6.0 if OPAL_SERIES is 6. libopen-pal exports the selected table as
 * `opal_accelerator`, and its component as `opal_accelerator_base_selected_component`. */
#pragma once
#include "component.h"
#include "object.h"

#include <stdbool.h>

enum { MCA_ACCELERATOR_NO_DEVICE_ID = -1, MCA_ACCELERATOR_FLAGS_UNIFIED_MEMORY = 1 };

typedef enum {
    MCA_ACCELERATOR_TRANSFER_UNSPEC,
    MCA_ACCELERATOR_TRANSFER_HTOH,
    MCA_ACCELERATOR_TRANSFER_HTOD,
    MCA_ACCELERATOR_TRANSFER_DTOH,
    MCA_ACCELERATOR_TRANSFER_DTOD,
} opal_accelerator_transfer_type_t;

typedef struct {
    opal_object_t super;
    void *stream;
} opal_accelerator_stream_t;

typedef struct {
    opal_object_t super;
    void *event;
} opal_accelerator_event_t;

typedef struct {
    uint16_t domain_id;
    uint8_t bus_id, device_id, function_id;
} opal_accelerator_pci_attr_t;

#if OPAL_SERIES == 6
#define MCA_ACCELERATOR_STREAM_DEFAULT ((opal_accelerator_stream_t *)2)
enum { IPC_MAX_HANDLE_SIZE = 64 };

typedef struct {
    opal_object_t super;
    size_t size;
    uint8_t handle[IPC_MAX_HANDLE_SIZE];
    void *dev_ptr; /* Where the handle is open. Destructing it closes that. */
} opal_accelerator_ipc_handle_t;

typedef struct {
    opal_object_t super;
    size_t size;
    uint8_t handle[IPC_MAX_HANDLE_SIZE];
} opal_accelerator_ipc_event_handle_t;

typedef struct {
    char *im_name;
    bool im_no_restrictors;
    int im_num_restrictors;
    char *im_restrictors[3];
} ompi_memkind_t;
#endif

typedef struct {
#define ENTRY_OF(result, name, ...) result (*name)(__VA_ARGS__);
#include "accelerator_entries.h"
#undef ENTRY_OF
} opal_accelerator_base_module_t;

typedef struct {
    mca_base_component_t base_version;
    mca_base_component_data_t base_data;
    opal_accelerator_base_module_t *(*accelerator_init)(void);
    void (*accelerator_finalize)(opal_accelerator_base_module_t *);
} opal_accelerator_base_component_t;
