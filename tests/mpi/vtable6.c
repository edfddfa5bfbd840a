/* The entries that Open MPI 6.0 adds to the accelerator's table, on two ranks. vtable.c has the others. */
#define OPAL_SERIES 6
#include "table.h"

#include <stdatomic.h>

#define DEFAULT MCA_ACCELERATOR_STREAM_DEFAULT
/* Large enough that CUDA gives it an allocation of its own. */
#define BYTES (4 * MIB)
/* Time for work that wrongly does not wait to show itself. */
#define PAUSE() usleep(30000)

typedef int gpu_LaunchHostFunc(void *, void (*)(void *), void *), gpu_DeviceGetAttribute(int *, int, int);

static atomic_bool is_held;

/* Gives up after ten seconds, so that a call which waits for the device fails the test rather than hangs it. */
static void wait_while_held(void *unused) {
    (void)unused;
    for (int i = 0; is_held && i < 10000; i++) usleep(1000);
}

/* Work put on the default stream from now on waits until is_held is cleared. */
static void hold_default_stream(void) {
    is_held = true;
    GPU(LaunchHostFunc, NULL, wait_while_held, NULL);
}

static opal_accelerator_stream_t *new_stream(void) {
    opal_accelerator_stream_t *stream;
    SUCCEEDS(create_stream, ANY, &stream);
    return stream;
}

static opal_accelerator_event_t *new_event(bool between_processes) {
    opal_accelerator_event_t *event;
    SUCCEEDS(create_event, ANY, &event, between_processes);
    return event;
}

static bool is_on_device(const void *address) { return CALL(check_addr, address, &(int){0}, &(uint64_t){0}) > 0; }

static void swap_handles(uint8_t *ours, uint8_t *theirs) {
    enum { SIZE = IPC_MAX_HANDLE_SIZE };
    MPI_Sendrecv(ours, SIZE, MPI_BYTE, next, 0, theirs, SIZE, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
}

/* Each rank offers an address, and gets the base of its peer's allocation. The storage starts as rubbish. */
static void *open_peers_memory(void *offered, opal_accelerator_ipc_handle_t *opened) {
    opal_accelerator_ipc_handle_t own;
    uint8_t received[IPC_MAX_HANDLE_SIZE];
    void *base;
    memset(&own, 0xAB, sizeof own);
    memset(opened, 0xAB, sizeof *opened);
    SUCCEEDS(get_ipc_handle, ANY, offered, &own);
    swap_handles(own.handle, received);
    SUCCEEDS(import_ipc_handle, ANY, received, opened);
    EXPECT_EQ(CALL(compare_ipc_handles, opened->handle, received), 0);
    EXPECT(CALL(compare_ipc_handles, opened->handle, own.handle) != 0);
    opal_object_destruct(&own.super);
    SUCCEEDS(open_ipc_handle, ANY, opened, &base);
    EXPECT(opened->dev_ptr == base);
    return base;
}

static void shared_memory(void) {
    EXPECT(CALL(is_ipc_enabled));
    char *own = filled(DEVICE, BYTES, rank), *copy = allocate(DEVICE, BYTES);
    opal_accelerator_ipc_handle_t opened;
    void *peers = open_peers_memory(own + MIB, &opened);
    EXPECT_EQ(CALL(open_ipc_handle, ANY, &opened, &(void *){NULL}), OPAL_ERR_WOULD_BLOCK);
    SUCCEEDS(mem_copy, ANY, ANY, copy, peers, BYTES, INFERRED);
    EXPECT_PATTERN(copy, BYTES, previous);
    fill(copy, BYTES, 10 + rank);
    SUCCEEDS(mem_copy, ANY, ANY, peers, copy, BYTES, INFERRED);
    EXPECT(is_on_device(peers));
    opal_object_destruct(&opened.super);
    EXPECT(!is_on_device(peers));
    MPI_Barrier(WORLD);
    EXPECT_PATTERN(own, BYTES, 10 + next);
}

static void handles_name_allocations(void) {
    opal_accelerator_ipc_handle_t first, inner, later;
    char *memory = allocate(DEVICE, BYTES);
    SUCCEEDS(get_ipc_handle, ANY, memory, &first);
    SUCCEEDS(get_ipc_handle, 0, memory + MIB, &inner);
    EXPECT_EQ(CALL(compare_ipc_handles, first.handle, inner.handle), 0);
    release(DEVICE, memory);
    SUCCEEDS(get_ipc_handle, ANY, allocate(DEVICE, BYTES), &later);
    EXPECT(CALL(compare_ipc_handles, first.handle, later.handle) != 0);
}

/* In each round one rank fills its memory on a stream that is held, and the other reads it behind the event. The first
 * round holds nothing, since a runtime may wait for the device when it first does a thing. */
static void shared_events(void) {
    char *own = allocate(DEVICE, BYTES), *private = allocate(DEVICE, BYTES);
    opal_accelerator_ipc_handle_t opened;
    void *peers = open_peers_memory(own, &opened);
    opal_accelerator_stream_t *stream = new_stream();
    opal_accelerator_event_t *event = new_event(true), peers_event;
    opal_accelerator_ipc_event_handle_t handle, imported;
    uint8_t received[IPC_MAX_HANDLE_SIZE];
    SUCCEEDS(get_ipc_event_handle, event, &handle);
    swap_handles(handle.handle, received);
    SUCCEEDS(import_ipc_event_handle, received, &imported);
    SUCCEEDS(open_ipc_event_handle, &imported, &peers_event);
    opal_object_destruct(&handle.super);
    opal_object_destruct(&imported.super);

    for (int round = 0; round < 4; round++) {
        STEP("round %d", round);
        bool writes = round % 2 == rank, holds = round >= 2;
        if (writes) {
            fill(private, BYTES, round);
            if (holds) hold_default_stream();
            SUCCEEDS(mem_copy_async, ANY, ANY, own, private, BYTES, DEFAULT, INFERRED);
            SUCCEEDS(record_event, ANY, event, DEFAULT);
        }
        MPI_Barrier(WORLD);
        if (holds) EXPECT_EQ(CALL(query_event, ANY, writes ? event : &peers_event), OPAL_ERR_RESOURCE_BUSY);
        MPI_Barrier(WORLD);
        if (writes) {
            PAUSE();
            is_held = false;
        } else {
            SUCCEEDS(wait_event, ANY, &peers_event, stream);
            SUCCEEDS(mem_copy_async, ANY, ANY, private, peers, BYTES, stream, INFERRED);
            SUCCEEDS(sync_stream, stream);
            EXPECT_PATTERN(private, BYTES, round);
        }
        MPI_Barrier(WORLD);
    }
    opal_object_destruct(&peers_event.super);
    opal_object_destruct(&opened.super);
    MPI_Barrier(WORLD);
    opal_object_release(&event->super);
    opal_object_release(&stream->super);
}

static void streams_wait_for_events(void) {
    char *first = allocate(DEVICE, BYTES), *second = allocate(DEVICE, BYTES), *third = allocate(DEVICE, BYTES);
    opal_accelerator_stream_t *stream = new_stream();
    opal_accelerator_event_t *written = new_event(false), *done = new_event(false);
    SUCCEEDS(wait_event, ANY, written, stream);
    SUCCEEDS(sync_stream, stream);
    for (int holds = 0; holds < 2; holds++) {
        fill(first, BYTES, holds);
        if (holds) hold_default_stream();
        SUCCEEDS(mem_copy_async, ANY, ANY, second, first, BYTES, DEFAULT, INFERRED);
        SUCCEEDS(record_event, ANY, written, DEFAULT);
        SUCCEEDS(wait_event, ANY, written, stream);
        SUCCEEDS(mem_copy_async, ANY, ANY, third, second, BYTES, stream, INFERRED);
        SUCCEEDS(record_event, ANY, done, stream);
        PAUSE();
        if (holds) EXPECT_EQ(CALL(query_event, ANY, done), OPAL_ERR_RESOURCE_BUSY);
        is_held = false;
        SUCCEEDS(sync_stream, stream);
        SUCCEEDS(query_event, ANY, done);
        EXPECT_PATTERN(third, BYTES, holds);
    }
    hold_default_stream();
    SUCCEEDS(record_event, ANY, done, DEFAULT);
    is_held = false;
    SUCCEEDS(sync_stream, DEFAULT);
    SUCCEEDS(query_event, ANY, done);
}

static void stream_ordered_memory(void) {
    char *source = filled(DEVICE, BYTES, 7), *target = allocate(DEVICE, BYTES), *memory;
    for (opal_accelerator_stream_t **stream = (opal_accelerator_stream_t *[]){DEFAULT, new_stream(), NULL}; *stream;
         stream++) {
        SUCCEEDS(mem_alloc_stream, ANY, (void **)&memory, BYTES, *stream);
        SUCCEEDS(sync_stream, *stream);
        shift_ring(memory, target, BYTES);
        SUCCEEDS(mem_copy_async, ANY, ANY, memory, source, BYTES, *stream, INFERRED);
        SUCCEEDS(mem_copy_async, ANY, ANY, target, memory, BYTES, *stream, INFERRED);
        SUCCEEDS(mem_release_stream, ANY, memory, *stream);
        SUCCEEDS(mem_release_stream, ANY, NULL, *stream);
        SUCCEEDS(sync_stream, *stream);
        EXPECT_PATTERN(target, BYTES, 7);
        /* CUDA's pool may keep the address. */
        if (!runtime_is("cuda")) EXPECT(!is_on_device(memory));
    }
}

/* The data gets there by an earlier copy on the same stream. The long moves take more than one piece. */
static void moves_on_a_stream(void) {
    static const struct {
        size_t to, from, bytes;
    } moves[] = {{1, 0, 100}, {0, 1, 100}, {0, 0, 100}, {200, 0, 100}, {13, 0, 17 * MIB}, {0, 13, 17 * MIB}, {5, 0, 0}};
    opal_accelerator_stream_t *streams[] = {DEFAULT, new_stream()};
    for (memory_kind kind = DEVICE; kind <= PINNED; kind++) {
        for (int i = 0; i < LENGTH(moves); i++) {
            STEP("move %d in %s memory", i, kind_name(kind));
            opal_accelerator_stream_t *stream = streams[(i + rank) % 2];
            size_t total = moves[i].to + moves[i].from + moves[i].bytes + 1;
            uint8_t *source = filled(DEVICE, total, i), *memory = allocate(kind, total), *expected = new_pattern(total, i);
            SUCCEEDS(mem_copy_async, ANY, ANY, memory, source, total, stream, INFERRED);
            SUCCEEDS(mem_move_async, ANY, ANY, memory + moves[i].to, memory + moves[i].from, moves[i].bytes, stream,
                     INFERRED);
            SUCCEEDS(sync_stream, stream);
            memmove(expected + moves[i].to, expected + moves[i].from, moves[i].bytes);
            EXPECT_BYTES(memory, expected, total);
            release(DEVICE, source);
            release(kind, memory);
            free(expected);
        }
    }
}

static void device_facts(void) {
    int count, kilohertz, bits;
    float bandwidth;
    SUCCEEDS(num_devices, &count);
    EXPECT_EQ(count, has_gpu() ? device_count() : 0);
    for (int device = 0; device < count; device++) {
        GPU(DeviceGetAttribute, &kilohertz, runtime_is("cuda") ? 36 : 60, device);
        GPU(DeviceGetAttribute, &bits, runtime_is("cuda") ? 37 : 59, device);
        SUCCEEDS(get_mem_bw, device, &bandwidth);
        double ratio = bandwidth / (2e-6 * kilohertz * bits / 8);
        EXPECT(ratio > 0.999 && ratio < 1.001);
    }
    REFUSES(get_mem_bw, count, &bandwidth);
}

/* As an application asks: of the kinds that the job was started with, the world lists those that MPI supports. */
static void memory_kinds(void) {
    MPI_Info info;
    char kinds[256];
    int found;
    MPI_Comm_get_info(WORLD, &info);
    MPI_Info_get_string(info, "mpi_memory_alloc_kinds", &(int){sizeof kinds}, kinds, &found);
    STEP("%.100s", kinds);
    EXPECT(found && strstr(kinds, "system"));
    EXPECT_EQ(strstr(kinds, "rocm:device") && strstr(kinds, "rocm:managed"), runtime_is("hip"));
    EXPECT_EQ(strstr(kinds, "cuda:device") && strstr(kinds, "cuda:managed"), runtime_is("cuda"));
    MPI_Info_free(&info);
}

static void bad_arguments(void) {
    opal_accelerator_stream_t *stream = new_stream();
    opal_accelerator_event_t *local = new_event(false), *shared = new_event(true), opened;
    opal_accelerator_ipc_handle_t handle;
    opal_accelerator_ipc_event_handle_t event_handle;
    uint8_t host[IPC_MAX_HANDLE_SIZE] = {0};
    void *device = allocate(DEVICE, BYTES), *memory;
    REFUSES(sync_stream, NULL);
    REFUSES(wait_event, ANY, NULL, stream);
    REFUSES(wait_event, ANY, local, NULL);
    REFUSES(wait_event, device_count(), local, stream);
    REFUSES(mem_move_async, ANY, ANY, NULL, device, 8, stream, INFERRED);
    REFUSES(mem_move_async, ANY, ANY, device, device, 8, NULL, INFERRED);
    REFUSES(mem_alloc_stream, ANY, NULL, 8, stream);
    REFUSES(mem_alloc_stream, ANY, &memory, 8, NULL);
    REFUSES(mem_alloc_stream, ANY, &memory, SIZE_MAX / 2, stream);
    REFUSES(mem_release_stream, ANY, host, stream);
    REFUSES(get_ipc_handle, ANY, host, &handle);
    REFUSES(get_ipc_handle, ANY, device, NULL);
    REFUSES(get_ipc_handle, ANY, allocate(MANAGED, BYTES), &handle);
    REFUSES(import_ipc_handle, ANY, NULL, &handle);
    REFUSES(import_ipc_handle, ANY, host, NULL);
    REFUSES(open_ipc_handle, ANY, NULL, &memory);
    SUCCEEDS(get_ipc_handle, ANY, device, &handle);
    REFUSES(open_ipc_handle, ANY, &handle, NULL);
    /* No process opens its own handle. */
    REFUSES(open_ipc_handle, ANY, &handle, &memory);
    opal_object_destruct(&handle.super);
    REFUSES(compare_ipc_handles, NULL, host);
    REFUSES(get_ipc_event_handle, local, &event_handle);
    REFUSES(get_ipc_event_handle, shared, NULL);
    REFUSES(import_ipc_event_handle, NULL, &event_handle);
    REFUSES(open_ipc_event_handle, NULL, &opened);
    REFUSES(num_devices, NULL);
    REFUSES(get_mem_bw, 0, NULL);
    shift_ring(device, (char *)device + MIB, MIB);
}

static void sharing_is_off(void) { EXPECT(!CALL(is_ipc_enabled)); }

CASES(CASE(shared_memory), CASE(handles_name_allocations), CASE(shared_events), CASE(streams_wait_for_events),
      CASE(stream_ordered_memory), CASE(moves_on_a_stream), CASE(device_facts), CASE(memory_kinds), CASE(bad_arguments),
      CASE(sharing_is_off))
