/* The GPU runtime, loaded by name so that one binary serves every machine.
 * FERRY_TEST_RUNTIME is hip (the default; the emulator is one), cuda, opencl (tests/api/opencl_runtime.c), or host, where
 * "device" memory is malloc's. */
#pragma once
#include "check.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* HIP and CUDA agree on these signatures and values. */
typedef int gpu_DeviceReset(void), gpu_DeviceSynchronize(void), gpu_GetLastError(void);
typedef int gpu_GetDevice(int *), gpu_GetDeviceCount(int *), gpu_SetDevice(int);
typedef int gpu_DeviceCanAccessPeer(int *, int, int), gpu_DeviceGetPCIBusId(char *, int, int);
typedef int gpu_DevicePrimaryCtxGetState(int, unsigned *, int *);
typedef int gpu_Malloc(void **, size_t), gpu_MallocAsync(void **, size_t, void *);
typedef int gpu_MallocManaged(void **, size_t, unsigned), gpu_HostMalloc(void **, size_t, unsigned);
typedef int gpu_Free(void *), gpu_HostFree(void *), gpu_MemGetInfo(size_t *, size_t *);
typedef int gpu_Memcpy(void *, const void *, size_t, int), gpu_HostGetDevicePointer(void **, void *, unsigned);
typedef int gpu_HostRegister(void *, size_t, unsigned), gpu_HostUnregister(void *);
typedef int gpu_StreamCreateWithFlags(void **, unsigned), gpu_StreamSynchronize(void *), gpu_StreamDestroy(void *);
typedef int gpu_LaunchHostFunc(void *, void (*)(void *), void *), gpu_MemsetAsync(void *, int, size_t, void *);
typedef int gpu_MemcpyAsync(void *, const void *, size_t, int, void *);
typedef int gpu_StreamBeginCapture(void *, int), gpu_StreamEndCapture(void *, void **), gpu_GraphLaunch(void *, void *);
typedef int gpu_GraphInstantiateWithFlags(void **, void *, unsigned long long), gpu_StreamIsCapturing(void *, int *);
typedef int gpu_GraphDestroy(void *), gpu_GraphExecDestroy(void *);
typedef int gpu_MemPrefetchAsync(const void *, size_t, int, void *), gpu_MemAdvise(const void *, size_t, int, int);
enum { CAPTURE_GLOBAL = 0, CAPTURE_THREAD_LOCAL = 1, CAPTURE_ACTIVE = 1 };
enum { GPU_COPY_INFERRED = 4, GPU_ATTACH_GLOBAL = 1, GPU_STREAM_NON_BLOCKING = 1 };

static inline bool runtime_is(const char *name) {
    const char *chosen = getenv("FERRY_TEST_RUNTIME");
    return !strcmp(chosen ? chosen : "hip", name);
}
static inline bool has_gpu(void) { return !runtime_is("host"); }

static inline void *gpu_library(void) {
    static const char *const hip[] = {"libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", NULL};
    static const char *const cuda[] = {"libcudart.so.12", "libcudart.so.13", "libcudart.so", NULL};
    static const char *const opencl[] = {"libtest_opencl.so", NULL};
    static _Thread_local void *library;
    for (const char *const *name = runtime_is("cuda") ? cuda : runtime_is("opencl") ? opencl : hip; !library && *name; name++)
        library = dlopen(*name, RTLD_NOW | RTLD_LOCAL);
    if (!library) FAIL("no GPU runtime: %s", dlerror());
    return library;
}

/* Needs the emulator, which asks `should_fail` before each call. */
static inline void intercept_gpu_calls(bool (*should_fail)(const char *function)) {
    void (*intercept)(bool (*)(const char *)) = dlsym(gpu_library(), "ferry_emulator_intercept");
    EXPECT(intercept);
    intercept(should_fail);
}

static inline void *gpu_function(const char *name) {
    bool cuda = runtime_is("cuda");
    if (cuda && !strcmp(name, "HostMalloc")) name = "HostAlloc";
    if (cuda && !strcmp(name, "HostFree")) name = "FreeHost";
    char symbol[64];
    snprintf(symbol, sizeof symbol, "%s%s", cuda ? "cuda" : runtime_is("opencl") ? "opencl" : "hip", name);
    void *function = dlsym(gpu_library(), symbol);
    if (!function) FAIL("the runtime lacks %s", symbol);
    return function;
}

static inline void *cuda_driver(const char *name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

/* GPU_STATUS(Free, p) is what hipFree(p) or cudaFree(p) returns. GPU(Free, p) requires success. */
#define GPU_STATUS(name, ...) ((gpu_##name *)gpu_function(#name))(__VA_ARGS__)
#define GPU(name, ...)                                  \
    do {                                                \
        int status_ = GPU_STATUS(name, __VA_ARGS__);    \
        if (status_) FAIL(#name " gave %d", status_);   \
    } while (0)
