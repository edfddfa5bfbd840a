#include "cases.h"

CASE(nothing_happens_at_enqueue_time) {
    void *stream = new_stream(NON_BLOCKING), *memory = device_memory(4);
    u32 *from = pinned_memory(4), *to = pinned_memory(4);
    volatile u32 *gate = close_gate(stream);
    *from = 1;
    OK(hipMemcpyAsync(memory, from, 4, INFER, stream));
    OK(hipMemcpyAsync(to, memory, 4, INFER, stream));
    EQUAL(hipStreamQuery(stream), NOT_READY);
    *from = 2;
    *gate = 1;
    OK(hipStreamSynchronize(stream));
    EQUAL(*to, 2);
    OK(hipStreamQuery(stream));
}

CASE(only_some_copies_block) {
    void *from = device_memory(4), *to = device_memory(4);
    u32 pageable = 0;
    write_word(from, 5);
    volatile u32 *gate = close_gate(NULL);
    OK(hipMemcpy(to, from, 4, INFER));
    OK(hipMemset(from, 0, 4));
    open_gate_soon(gate);
    OK(hipMemcpyAsync(&pageable, to, 4, INFER, NULL));
    EQUAL(pageable, 5);
}

CASE(the_null_stream_orders_only_blocking_streams) {
    void *blocking = new_stream(0), *independent = new_stream(NON_BLOCKING), *memory = device_memory(4);
    volatile u32 *gate = close_gate(NULL);
    OK(hipStreamWriteValue32(blocking, memory, 2, 0));
    OK(hipStreamWriteValue32(independent, memory, 1, 0));
    OK(hipStreamSynchronize(independent));
    EQUAL(hipStreamQuery(blocking), NOT_READY);
    close_gate(independent);
    open_gate_soon(gate);
    EQUAL(read_word(memory), 2);
}

CASE(events_order_streams) {
    void *first = new_stream(NON_BLOCKING), *second = new_stream(NON_BLOCKING), *start, *stop;
    u32 *word = pinned_memory(4);
    float milliseconds;
    OK(hipEventCreateWithFlags(&start, 0));
    OK(hipEventCreateWithFlags(&stop, 0));
    OK(hipEventQuery(start));
    volatile u32 *gate = close_gate(first);
    OK(hipStreamWriteValue32(first, word, 1, 0));
    OK(hipEventRecord(start, first));
    OK(hipStreamWaitEvent(second, start, 0));
    OK(hipStreamWriteValue32(second, word, 2, 0));
    OK(hipEventRecord(stop, second));
    EQUAL(hipEventQuery(stop), NOT_READY);
    EQUAL(hipEventElapsedTime(&milliseconds, start, stop), NOT_READY);
    open_gate_soon(gate);
    OK(hipEventSynchronize(stop));
    EQUAL(*word, 2);
    OK(hipEventElapsedTime(&milliseconds, start, stop));
    CHECK(milliseconds > 0);
    OK(hipSetDevice(1));
    EQUAL(hipEventRecord(start, NULL), INVALID_HANDLE);
}

CASE(free_waits_even_for_a_destroyed_stream) {
    void *stream = new_stream(NON_BLOCKING), *memory = device_memory(4);
    volatile u32 *gate = close_gate(stream);
    OK(hipStreamDestroy(stream));
    open_gate_soon(gate);
    OK(hipFree(memory));
    EQUAL(*gate, 1);
}

CASE(copy_after_free_async) {
    void *stream = new_stream(NON_BLOCKING), *memory;
    OK(hipMallocAsync(&memory, 4, stream));
    volatile u32 *gate = close_gate(stream);
    OK(hipFreeAsync(memory, stream));
    OK(hipMemsetAsync(memory, 0, 4, stream));
    *gate = 1;
    OK(hipStreamSynchronize(stream));
}
