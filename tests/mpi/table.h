/* Calls to the accelerator's table as Open MPI makes them, through the declarations in opal_headers. */
#pragma once
#include "harness.h"

#ifndef OPAL_SERIES
#define OPAL_SERIES OMPI_MAJOR_VERSION
#endif
#include "accelerator.h"

enum { ANY = MCA_ACCELERATOR_NO_DEVICE_ID };
#define INFERRED MCA_ACCELERATOR_TRANSFER_UNSPEC

static inline void *opal_symbol(const char *name) {
    void *symbol = dlsym(RTLD_DEFAULT, name);
    if (!symbol) FAIL("Open MPI lacks %s", name);
    return symbol;
}
#define CALL(entry, ...) ((opal_accelerator_base_module_t *)opal_symbol("opal_accelerator"))->entry(__VA_ARGS__)
#define SUCCEEDS(...) EXPECT_EQ(CALL(__VA_ARGS__), OPAL_SUCCESS)
#define REFUSES(...) EXPECT(CALL(__VA_ARGS__) < 0)

/* The last arguments of create_event, for an event of this process alone. */
#if OPAL_SERIES == 6
#define LOCAL(event) event, false
#else
#define LOCAL(event) event
#endif

static inline int device_count(void) {
    int count;
    GPU(GetDeviceCount, &count);
    return count;
}
