/* The accelerator framework of Open MPI 5.0. libopen-pal exports the selected table as `opal_accelerator`,
 * and its component as `opal_accelerator_base_selected_component`. */
#pragma once
#include "component.h"
#include "object.h"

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

typedef struct {
#define ENTRY(name, ...) int (*name)(__VA_ARGS__);
#include "accelerator_entries.h"
#undef ENTRY
} opal_accelerator_base_module_t;

typedef struct {
    mca_base_component_t base_version;
    mca_base_component_data_t base_data;
    opal_accelerator_base_module_t *(*accelerator_init)(void);
    void (*accelerator_finalize)(opal_accelerator_base_module_t *);
} opal_accelerator_base_component_t;
