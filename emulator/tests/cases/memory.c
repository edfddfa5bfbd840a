#include "cases.h"

CASE(cpu_reads_device_memory) {
    volatile u32 *memory = device_memory(4);
    write_word((void *)memory, 7);
    EQUAL(*memory, 7);
    *memory = 8;
    EQUAL(read_word((void *)memory), 8);
}

CASE(cpu_reads_freed_memory) {
    volatile u32 *memory = device_memory(4);
    OK(hipFree((void *)memory));
    (void)*memory;
}

CASE(cpu_reads_pool_memory) {
    void *memory;
    OK(hipMallocAsync(&memory, 4, NULL));
    (void)*(volatile u32 *)memory;
}

CASE(addresses_return_and_ids_do_not) {
    u32 old_id, new_id;
    void *first = device_memory(MIB);
    CHECK(read_word(first) != 0);
    OK(hipPointerGetAttribute(&old_id, 7, first));
    OK(hipFree(first));
    EQUAL(hipFree(first), INVALID_VALUE);
    EQUAL(device_memory(MIB), first);
    OK(hipPointerGetAttribute(&new_id, 7, first));
    CHECK(new_id > old_id);
}

CASE(huge_buffers_are_lazy_and_counted) {
    char *memory = device_memory(40 * GIB);
    void *base, *more = &more;
    size_t bytes;
    write_word(memory + 40 * GIB - 4, 9);
    EQUAL(read_word(memory + 40 * GIB - 4), 9);
    OK(hipMemGetAddressRange(&base, &bytes, memory + 5 * GIB));
    CHECK(base == memory && bytes == 40 * GIB && used_bytes() == bytes);
    EQUAL(hipMalloc(&more, 40 * GIB), OUT_OF_MEMORY);
    EQUAL(more, NULL);
    OK(hipSetDevice(1));
    EQUAL(used_bytes(), 0);
}

CASE(copies_check_their_ranges) {
    char host[101] = "abcdefghi", *memory = device_memory(100);
    EQUAL(hipMemcpy(memory, host, 101, INFER), INVALID_VALUE);
    EQUAL(hipMemcpy(host, memory + 100, 1, INFER), INVALID_VALUE);
    EQUAL(hipMemset(host, 0, 1), INVALID_VALUE);
    OK(hipMemset(memory, '.', 100));
    OK(hipMemcpy2DAsync(memory, 4, host, 3, 2, 3, INFER, NULL));
    OK(hipMemcpy(host, memory, 12, INFER));
    OK(strcmp(host, "ab..de..gh.."));
    OK(hipFree(memory));
    EQUAL(hipMemcpy(host, memory, 1, INFER), INVALID_VALUE);
}

CASE(shared_segments_can_be_registered) {
    int id = shmget(IPC_PRIVATE, MIB, 0600);
    u64 *segment = shmat(id, NULL, 0);
    void *on_device;
    OK(shmctl(id, IPC_RMID, NULL));
    EQUAL(hipStreamWriteValue64(NULL, segment, 1, 0), INVALID_VALUE);
    OK(hipHostRegister(segment, MIB, 3));
    EQUAL(hipHostRegister(segment + 1, 8, 0), REGISTERED);
    OK(hipHostGetDevicePointer(&on_device, segment + 1, 0));
    OK(hipStreamWriteValue64(NULL, on_device, 5 * GIB, 0));
    OK(hipHostUnregister(segment));
    EQUAL(segment[1], 5 * GIB);
    EQUAL(hipHostUnregister(segment), NOT_REGISTERED);
    OK(shmdt(segment));
    EQUAL(hipHostRegister(segment, MIB, 0), INVALID_VALUE);
}

CASE(reset_ends_everything_on_one_device) {
    void *memory = device_memory(MIB), *stream = new_stream(0), *module = load_module(), *event, *function;
    OK(hipEventCreateWithFlags(&event, 0));
    OK(hipSetDevice(1));
    void *other_memory = device_memory(4), *other_stream = new_stream(0);
    OK(hipSetDevice(0));
    OK(hipDeviceReset());
    EQUAL(used_bytes(), 0);
    EQUAL(hipMemset(memory, 0, 1), INVALID_VALUE);
    EQUAL(hipStreamQuery(stream), DESTROYED);
    EQUAL(hipEventQuery(event), INVALID_HANDLE);
    EQUAL(hipModuleGetFunction(&function, module, "touch"), INVALID_HANDLE);
    OK(hipMemsetAsync(other_memory, 0, 4, other_stream));
    CHECK(new_stream(0) != stream);
}

static void *churn(void *seed) {
    void *stream = new_stream(NON_BLOCKING);
    for (u32 round = 0; round < 200; round++) {
        u32 value = 1000 * (u32)(size_t)seed + round;
        void *memory = device_memory(4 + value);
        OK(hipStreamWriteValue32(stream, memory, value, 0));
        OK(hipStreamSynchronize(stream));
        EQUAL(read_word(memory), value);
        OK(hipFree(memory));
    }
    OK(hipStreamDestroy(stream));
    return NULL;
}

CASE(threads_do_not_disturb_each_other) {
    pthread_t threads[8];
    for (size_t i = 0; i < 8; i++) OK(pthread_create(&threads[i], NULL, churn, (void *)i));
    for (size_t i = 0; i < 8; i++) OK(pthread_join(threads[i], NULL));
    EQUAL(used_bytes(), 0);
}
