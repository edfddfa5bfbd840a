/* Ordered communicators, and a frame that proves the order of any call on one.
 *
 * Within the frame a watched buffer has its contents only from the stream's work before the call to that after it.
 * FERRY_TEST_ORDER says what the stream does meanwhile:
 *   held      nothing, until all hosts have returned, so a call that waits for it fails;
 *   captured  it is captured, and the graph is then replayed twice;
 *   delayed   it pauses, so a call may wait for it.
 * Without the variable the frame does nothing. */
#pragma once
#include "waiting.h"

static inline MPI_Info info_with(const char *key, const char *value) {
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, key, value);
    return info;
}

static inline bool has_key(MPI_Comm comm, const char *key) {
    MPI_Info info;
    int is_found;
    MPI_Comm_get_info(comm, &info);
    MPI_Info_get_string(info, key, &(int){0}, (char[1]){0}, &is_found);
    MPI_Info_free(&info);
    return is_found;
}

static inline MPI_Comm with_key(MPI_Comm parent, const char *key, const char *value) {
    MPI_Info info = info_with(key, value);
    MPI_Comm comm;
    MPI_Comm_dup_with_info(parent, info, &comm);
    MPI_Info_free(&info);
    EXPECT(has_key(comm, key));
    return comm;
}

static inline MPI_Comm order_on(MPI_Comm parent, void *stream) {
    char value[32];
    snprintf(value, sizeof value, "%p", stream);
    return with_key(parent, "ferry_stream", value);
}

static inline void copy_on(void *stream, void *to, const void *from, size_t bytes) {
    GPU(MemcpyAsync, to, from, bytes, GPU_COPY_INFERRED, stream);
}

static inline void sleep_for(void *microseconds) { usleep((useconds_t)(uintptr_t)microseconds); }
static inline void pause_stream(void *stream, uintptr_t microseconds) {
    GPU(LaunchHostFunc, stream, sleep_for, (void *)microseconds);
}

/* Ends the stream's capture, and runs the graph. */
static inline void replay(void *stream, int times) {
    void *graph, *executable;
    GPU(StreamEndCapture, stream, &graph);
    GPU(GraphInstantiateWithFlags, &executable, graph, 0);
    while (times--) GPU(GraphLaunch, executable, stream);
    GPU(StreamSynchronize, stream);
    GPU(GraphExecDestroy, executable);
    GPU(GraphDestroy, graph);
}

static inline bool order_is(const char *name) {
    const char *chosen = getenv("FERRY_TEST_ORDER");
    return chosen && !strcmp(chosen, name);
}

static struct {
    void *stream;
    MPI_Comm world;
    int count;
    struct {
        char *buffer, *before, *after;
        size_t bytes;
    } watched[16];
} order;

/* A copy of the communicator, which is ordered if FERRY_TEST_ORDER is set. */
static inline MPI_Comm chosen_copy(MPI_Comm parent) {
    MPI_Comm comm;
    if (!getenv("FERRY_TEST_ORDER")) return MPI_Comm_dup(parent, &comm), comm;
    if (!order.stream) order.stream = new_stream(GPU_STREAM_NON_BLOCKING);
    return order_on(parent, order.stream);
}

static inline MPI_Comm chosen_world(void) {
    if (!getenv("FERRY_TEST_ORDER")) return WORLD;
    return order.world = order.world ? order.world : chosen_copy(WORLD);
}

static inline void watch_order(memory_kind kind, void *buffer, size_t bytes) {
    if (!order.stream || kind == HOST) return;
    EXPECT(order.count < LENGTH(order.watched));
    typeof(*order.watched) *next = &order.watched[order.count++];
    *next = (typeof(*next)){buffer, .bytes = bytes};
    GPU(Malloc, (void **)&next->before, 2 * bytes);
    next->after = next->before + bytes;
    upload(next->before, buffer, bytes);
    fill(buffer, bytes, 987654);
}

static inline void begin_order(void) {
    if (!order.stream) return;
    if (order_is("held")) start_waiting(order.stream);
    else if (order_is("captured")) GPU(StreamBeginCapture, order.stream, CAPTURE_GLOBAL);
    else pause_stream(order.stream, 1000 * (1 + rank % 3));
    for (int i = 0; i < order.count; i++)
        copy_on(order.stream, order.watched[i].buffer, order.watched[i].before, order.watched[i].bytes);
}

/* Collective. The buffers then hold what they did just after the call. */
static inline void end_order(void) {
    if (!order.stream) return;
    for (int i = 0; i < order.count; i++) {
        copy_on(order.stream, order.watched[i].after, order.watched[i].buffer, order.watched[i].bytes);
        GPU(MemsetAsync, order.watched[i].buffer, 0xee, order.watched[i].bytes, order.stream);
    }
    MPI_Barrier(WORLD);
    if (order_is("held")) usleep(300 * rank), let_go();
    if (order_is("captured")) replay(order.stream, 2);
    GPU(StreamSynchronize, order.stream);
    while (order.count) {
        const typeof(*order.watched) last = order.watched[--order.count];
        upload(last.buffer, last.after, last.bytes);
        GPU(Free, last.before);
    }
}
