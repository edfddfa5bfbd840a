/* The start of every component of MCA version 2.1. */
#pragma once
#include <stdint.h>

typedef struct {
    int mca_major_version, mca_minor_version, mca_release_version;
    char mca_project_name[16];
    int mca_project_major_version, mca_project_minor_version, mca_project_release_version;
    char mca_type_name[32];
    int mca_type_major_version, mca_type_minor_version, mca_type_release_version;
    char mca_component_name[64];
    int mca_component_major_version, mca_component_minor_version, mca_component_release_version;
    int (*mca_open_component)(void), (*mca_close_component)(void);
    int (*mca_query_component)(void *module, int *priority);
    int (*mca_register_component_params)(void);
    int32_t mca_component_flags;
    char reserved[28];
} mca_base_component_t;

typedef struct {
    uint32_t param_field;
    char reserved[32];
} mca_base_component_data_t;
