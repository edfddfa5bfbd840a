/* Memory of every kind, and contents that can be checked. */
#pragma once
#include "virtual.h"

#include <stdint.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

typedef enum { HOST, DEVICE, PINNED, MANAGED, POOL, KINDS, VIRTUAL = KINDS } memory_kind;

static inline const char *kind_name(memory_kind kind) {
    return (const char *[]){"host", "device", "pinned", "managed", "pool", "vmm"}[kind];
}

/* FERRY_TEST_MEMORY names the kind that stands for DEVICE. */
static inline memory_kind allocator_of(memory_kind kind) {
    const char *name = getenv("FERRY_TEST_MEMORY");
    if (!has_gpu()) return HOST;
    for (memory_kind other = DEVICE; name && kind == DEVICE && other <= VIRTUAL; other++)
        if (!strcmp(name, kind_name(other))) return other;
    return kind;
}

static inline void *allocate(memory_kind kind, size_t bytes) {
    void *memory = NULL;
    switch (allocator_of(kind)) {
    case VIRTUAL: memory = allocate_virtual(bytes); break;
    case DEVICE: GPU(Malloc, &memory, bytes); break;
    case PINNED: GPU(HostMalloc, &memory, bytes, 0); break;
    case MANAGED: GPU(MallocManaged, &memory, bytes, GPU_ATTACH_GLOBAL); break;
    case POOL:
        GPU(MallocAsync, &memory, bytes, NULL);
        GPU(DeviceSynchronize);
        break;
    default: memory = malloc(bytes);
    }
    EXPECT(memory);
    return memory;
}

static inline void release(memory_kind kind, void *memory) {
    kind = allocator_of(kind);
    if (kind == HOST) free(memory);
    else if (kind == VIRTUAL) release_virtual(memory);
    else if (kind == PINNED) GPU(HostFree, memory);
    else GPU(Free, memory);
}

/* Writes host bytes to memory of any kind, and waits until they are there. */
static inline void upload(void *to, const void *from, size_t bytes) {
    if (!has_gpu()) {
        memcpy(to, from, bytes);
    } else if (bytes) {
        GPU(Memcpy, to, from, bytes, GPU_COPY_INFERRED);
        GPU(DeviceSynchronize);
    }
}

/* A malloc'd copy. It does not synchronise the device, which would hide a copy that MPI reported too early. */
static inline void *download(const void *from, size_t bytes) {
    void *copy = allocate(HOST, bytes + 1);
    if (!has_gpu()) memcpy(copy, from, bytes);
    else if (bytes) GPU(Memcpy, copy, from, bytes, GPU_COPY_INFERRED);
    return copy;
}

static inline uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 31) * 0xd6e8feb86659fd93u;
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93u;
    return x ^ x >> 32;
}

/* The pattern of a seed has no period, so shifted, stale and swapped data all show. */
static inline void write_pattern(uint8_t *host, size_t bytes, uint64_t seed) {
    uint64_t counter = scramble(seed + 1), word;
    for (; bytes >= sizeof word; bytes -= sizeof word, host += sizeof word) {
        word = scramble(counter++);
        memcpy(host, &word, sizeof word);
    }
    word = scramble(counter);
    memcpy(host, &word, bytes);
}

static inline uint8_t *new_pattern(size_t bytes, uint64_t seed) {
    uint8_t *host = allocate(HOST, bytes + 1);
    write_pattern(host, bytes, seed);
    return host;
}

static inline void fill(void *memory, size_t bytes, uint64_t seed) {
    uint8_t *host = new_pattern(bytes, seed);
    upload(memory, host, bytes);
    free(host);
}

static inline void *filled(memory_kind kind, size_t bytes, uint64_t seed) {
    void *memory = allocate(kind, bytes ? bytes : 1);
    fill(memory, bytes, seed);
    return memory;
}

static inline void expect_bytes_at(const char *file, int line, const void *memory, const void *host, size_t bytes) {
    uint8_t *actual = download(memory, bytes);
    const uint8_t *expected = host;
    if (memcmp(actual, expected, bytes)) {
        size_t first = 0, last = bytes - 1;
        while (actual[first] == expected[first]) first++;
        while (actual[last] == expected[last]) last--;
        fail_at(file, line, "wrong data from byte %zu to byte %zu of %zu", first, last, bytes);
    }
    free(actual);
}
#define EXPECT_BYTES(memory, host, bytes) expect_bytes_at(__FILE__, __LINE__, memory, host, bytes)

static inline void expect_pattern_at(const char *file, int line, const void *memory, size_t bytes, uint64_t seed) {
    uint8_t *expected = new_pattern(bytes, seed);
    expect_bytes_at(file, line, memory, expected, bytes);
    free(expected);
}
#define EXPECT_PATTERN(memory, bytes, seed) expect_pattern_at(__FILE__, __LINE__, memory, bytes, seed)

/* An array of ints whose element i is first + i * step. */
static inline int *sequence(memory_kind kind, size_t count, int first, int step) {
    int *host = allocate(HOST, count * sizeof(int));
    for (size_t i = 0; i < count; i++) host[i] = first + (int)i * step;
    if (kind == HOST) return host;
    int *memory = allocate(kind, count * sizeof(int));
    upload(memory, host, count * sizeof(int));
    free(host);
    return memory;
}

static inline void expect_sequence_at(const char *file, int line, const int *memory, size_t count, int first,
                                      int step) {
    int *expected = sequence(HOST, count, first, step);
    expect_bytes_at(file, line, memory, expected, count * sizeof(int));
    free(expected);
}
#define EXPECT_SEQUENCE(memory, count, first, step) expect_sequence_at(__FILE__, __LINE__, memory, count, first, step)
