#include "cases.h"

typedef struct { u64 address, bytes; } Args;

/* The name comes out of a macro, as those of kernels that exist for several types do. */
#define NAMED(Type) sum_##Type
#define SUM_KERNEL(Type)                                                             \
    typedef struct { Type of[1024]; } Terms;                                         \
    KERNEL(NAMED(Type), Args) {                                                      \
        BLOCK_SHARED(Terms, terms);                                                  \
        terms->of[THREAD] = (BLOCK + 1) * (THREAD + 1);                              \
        YIELD();                                                                     \
        BARRIER();                                                                   \
        if (THREAD == 0)                                                             \
            for (u32 i = 0; i < THREADS; i++) ATOMIC_ADD(AT(Type, args.address), terms->of[i]); \
    }
SUM_KERNEL(u32)

KERNEL(touch, Args) {
    u8 *bytes = SPAN(args.address, args.bytes);
    for (u64 i = THREAD; i < args.bytes; i += THREADS) bytes[i] = 1;
}

KERNEL(touch_word, Args) { *AT(u32, args.address) = 1; }

KERNEL(diverge, Args) {
    (void)args;
    if (THREAD == 0) BARRIER();
    else BARRIER();
}

/* Every block reports in, and then touches the address that the host posts, twice over. */
KERNEL(resident, Args) {
    volatile u64 *mailbox = (volatile u64 *)SPAN(args.address, 3 * sizeof(u64));
    for (int round = 1; round <= 2; round++) {
        if (THREAD == 0) ATOMIC_ADD(&mailbox[0], 1);
        while (mailbox[round] == 0) YIELD();
        *AT(u32, mailbox[round]) = round;
        BARRIER();
    }
}

static void *function(const char *name) {
    void *found;
    OK(hipModuleGetFunction(&found, load_module(), name));
    return found;
}

static int launch(void *kernel, u32 blocks, void *stream, void *address, u64 bytes) {
    Args args = {(u64)address, bytes};
    void *parameters[] = {&args};
    int status = hipModuleLaunchKernel(kernel, blocks, 1, 1, 256, 1, 1, 0, stream, parameters, NULL);
    *(volatile u64 *)&args.address = 0;
    return status;
}

static void run(const char *name, void *address, u64 bytes) {
    OK(launch(function(name), 1, NULL, address, bytes));
    OK(hipDeviceSynchronize());
}

CASE(barriers_and_shared_memory_work) {
    void *sum = device_memory(4);
    write_word(sum, 0);
    void *kernel = function("sum_u32");
    volatile u32 *gate = close_gate(NULL);
    OK(launch(kernel, 1000, NULL, sum, 0));
    *gate = 1;
    EQUAL(read_word(sum), (1 + 2 + 3 + 4) * 1000 * 1001 / 2);
}

CASE(kernels_reach_every_kind_of_memory) {
    u32 registered;
    void *kinds[] = {device_memory(4), pinned_memory(4), NULL, NULL, NULL, NULL};
    OK(hipHostRegister(&registered, 4, 0));
    OK(hipHostGetDevicePointer(&kinds[2], &registered, 0));
    OK(hipMallocManaged(&kinds[3], 4, 1));
    OK(hipMallocAsync(&kinds[4], 4, NULL));
    OK(hipSetDevice(1));
    kinds[5] = device_memory(4);
    OK(hipSetDevice(0));
    OK(hipDeviceEnablePeerAccess(1, 0));
    EQUAL(hipDeviceEnablePeerAccess(1, 0), PEER_ENABLED);
    for (int i = 0; i < 6; i++) {
        run("touch", kinds[i], 4);
        EQUAL(read_word(kinds[i]), 0x01010101);
    }
    EQUAL(registered, 0x01010101);
    run("touch", NULL, 0);
}

CASE(resident_blocks_take_turns_and_follow_a_reused_address) {
    volatile u64 *mailbox = pinned_memory(3 * sizeof(u64));
    void *stream = new_stream(NON_BLOCKING), *memory = device_memory(4);
    OK(launch(function("resident"), 8, stream, (void *)mailbox, 0));
    while (mailbox[0] < 8) usleep(100);
    mailbox[1] = (u64)memory;
    while (mailbox[0] < 16) usleep(100);
    EQUAL(read_word(memory), 1);
    OK(hipFreeAsync(memory, NULL));
    OK(hipStreamSynchronize(NULL));
    EQUAL(device_memory(4), memory);
    mailbox[2] = (u64)memory;
    OK(hipStreamSynchronize(stream));
    EQUAL(read_word(memory), 2);
}

CASE(bad_launches_are_refused) {
    void *module, *kernel;
    EQUAL(hipModuleLoadData(&module, ".version 7.0"), INVALID_IMAGE);
    module = load_module();
    EQUAL(hipModuleGetFunction(&kernel, module, "absent"), NOT_FOUND);
    OK(hipModuleGetFunction(&kernel, module, "touch"));
    EQUAL(launch(kernel, 0, NULL, NULL, 0), INVALID_VALUE);
    OK(hipSetDevice(1));
    EQUAL(launch(kernel, 1, NULL, NULL, 0), INVALID_HANDLE);
    OK(hipSetDevice(0));
    OK(hipModuleUnload(module));
    EQUAL(launch(kernel, 1, NULL, NULL, 0), INVALID_HANDLE);
}

CASE(kernel_overruns) { run("touch", device_memory(100), 101); }
CASE(kernel_touches_pageable_memory) { run("touch", malloc(4), 4); }
CASE(kernel_is_misaligned) { run("touch_word", (char *)device_memory(8) + 2, 0); }
CASE(kernel_diverges) { run("diverge", NULL, 0); }

CASE(kernel_uses_a_host_address) {
    u32 registered;
    OK(hipHostRegister(&registered, 4, 0));
    run("touch", &registered, 4);
}

CASE(kernel_lacks_peer_access) {
    void *memory = device_memory(4);
    OK(hipSetDevice(1));
    run("touch", memory, 4);
}
