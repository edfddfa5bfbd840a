/* OPAL's reference-counted objects, as in a build of Open MPI without --enable-debug. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

enum {
    OPAL_SUCCESS = 0,
    OPAL_ERROR = -1,
    OPAL_ERR_OUT_OF_RESOURCE = -2,
    OPAL_ERR_RESOURCE_BUSY = -4,
    OPAL_ERR_BAD_PARAM = -5,
    OPAL_ERR_NOT_SUPPORTED = -8,
    OPAL_ERR_WOULD_BLOCK = -10,
    OPAL_ERR_NOT_AVAILABLE = -16,
};

typedef struct {
    struct opal_class_t *obj_class;
    int32_t obj_reference_count;
} opal_object_t;

typedef void (*opal_object_hook_t)(opal_object_t *);

typedef struct opal_class_t {
    const char *cls_name;
    struct opal_class_t *cls_parent;
    opal_object_hook_t cls_construct, cls_destruct;
    int cls_initialized, cls_depth;
    /* The hooks of the whole ancestry, each list ending in NULL. */
    opal_object_hook_t *cls_construct_array, *cls_destruct_array;
    size_t cls_sizeof;
} opal_class_t;

/* Ends an object that lives in the caller's storage. */
static inline void opal_object_destruct(opal_object_t *object) {
    for (opal_object_hook_t *hook = object->obj_class->cls_destruct_array; *hook; hook++) (*hook)(object);
}

/* Open MPI inlines its release, so every object that is released must come from malloc. */
static inline void opal_object_release(opal_object_t *object) {
    if (__atomic_sub_fetch(&object->obj_reference_count, 1, __ATOMIC_ACQ_REL)) return;
    opal_object_destruct(object);
    free(object);
}
