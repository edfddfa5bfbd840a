/* Memory from the runtime's virtual memory management: a range of addresses with a chunk mapped at every 2 MiB. */
#pragma once
#include "gpu.h"

#include <stdint.h>

enum { CHUNK_BYTES = 2 << 20 };

/* HIP has these in its runtime, and CUDA in its driver. */
typedef int gpu_MemAddressReserve(char **, size_t, size_t, void *, uint64_t), gpu_MemAddressFree(void *, size_t);
typedef int gpu_MemCreate(void **, size_t, const int *, uint64_t), gpu_MemRelease(void *);
typedef int gpu_MemMap(void *, size_t, size_t, void *, uint64_t), gpu_MemUnmap(void *, size_t);
typedef int gpu_MemSetAccess(void *, size_t, const int *, size_t);
#define VMM(name, ...) \
    EXPECT_EQ(((gpu_##name *)(runtime_is("cuda") ? cuda_driver("cu" #name) : gpu_function(#name)))(__VA_ARGS__), 0)

static struct {
    char *start;
    size_t bytes;
} virtual_ranges[256];

/* Every other chunk has a handle type, or with FERRY_TEST_HANDLE_TYPES each. */
static inline void map_chunks(char *start, size_t bytes) {
    enum { PINNED_TYPE = 1, ON_DEVICE = 1, READ_AND_WRITE = 3 };
    static int has_handle_type;
    int device;
    GPU(GetDevice, &device);
    for (size_t at = 0; at < bytes; at += CHUNK_BYTES) {
        void *chunk;
        has_handle_type = !has_handle_type || getenv("FERRY_TEST_HANDLE_TYPES");
        VMM(MemCreate, &chunk, CHUNK_BYTES, (int[8]){PINNED_TYPE, has_handle_type, ON_DEVICE, device}, 0);
        VMM(MemMap, start + at, CHUNK_BYTES, 0, chunk, 0);
        VMM(MemRelease, chunk);
        VMM(MemSetAccess, start + at, CHUNK_BYTES, (int[]){ON_DEVICE, device, READ_AND_WRITE}, 1);
    }
}

static inline void unmap_chunks(char *start, size_t bytes) {
    GPU(DeviceSynchronize);
    for (size_t at = 0; at < bytes; at += CHUNK_BYTES) VMM(MemUnmap, start + at, CHUNK_BYTES);
}

static inline size_t virtual_range_at(const void *start) {
    for (size_t i = 0; i < sizeof virtual_ranges / sizeof *virtual_ranges; i++)
        if (virtual_ranges[i].start == start) return i;
    FAIL("no range of addresses starts at %p", start);
}

static inline void *allocate_virtual(size_t bytes) {
    const size_t i = virtual_range_at(NULL);
    virtual_ranges[i].bytes = (bytes + CHUNK_BYTES - 1) / CHUNK_BYTES * CHUNK_BYTES;
    VMM(MemAddressReserve, &virtual_ranges[i].start, virtual_ranges[i].bytes, 0, NULL, 0);
    map_chunks(virtual_ranges[i].start, virtual_ranges[i].bytes);
    return virtual_ranges[i].start;
}

static inline void release_virtual(char *start) {
    const size_t i = virtual_range_at(start);
    unmap_chunks(start, virtual_ranges[i].bytes);
    VMM(MemAddressFree, start, virtual_ranges[i].bytes);
    virtual_ranges[i].start = NULL;
}
