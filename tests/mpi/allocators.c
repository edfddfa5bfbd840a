/* Messages between buffers that have no IPC handle: from pools, from virtual memory management, and managed ones. */
#include "usage.h"

static const memory_kind ON_DEVICE[] = {DEVICE, POOL, MANAGED, VIRTUAL};

/* The first message to a rank is buffered on the host, whatever its memory. */
static void meet(void) { shift_ring_between(DEVICE, DEVICE, 8); }

static void every_pair(void) {
    meet();
    for (int i = 0; i < 16; i++)
        for (size_t bytes = 9000; bytes < 8 * MIB; bytes *= 25) shift_ring_between(ON_DEVICE[i / 4], ON_DEVICE[i % 4], bytes);
}

/* Each receive is posted first, so that no send waits for long enough to be buffered. */
static void short_messages(void) {
    meet();
    for (int i = 0; i < 16; i++) {
        void *out = filled(ON_DEVICE[i / 4], KIB, i + rank), *in = allocate(ON_DEVICE[i % 4], KIB);
        MPI_Request request;
        MPI_Irecv(in, KIB, MPI_BYTE, previous, 0, WORLD, &request);
        MPI_Barrier(WORLD);
        MPI_Send(out, KIB, MPI_BYTE, next, 0, WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        EXPECT_PATTERN(in, KIB, i + previous);
    }
}

static void one_plain_end(void) {
    for (int i = 1; i < 4; i++) shift_ring_between(ON_DEVICE[i], DEVICE, 3 * MIB), shift_ring_between(DEVICE, ON_DEVICE[i], 3 * MIB);
}

static void remapped(void) {
    const size_t bytes = 3 * CHUNK_BYTES;
    char *out = allocate(VIRTUAL, bytes), *in = allocate(VIRTUAL, bytes);
    for (size_t at = 0; at < bytes; at += CHUNK_BYTES) {
        shift_ring(out, in, bytes);
        shift_ring(out + CHUNK_BYTES - 5000, in + 2 * CHUNK_BYTES - 7000, 20000);
        unmap_chunks(out + at, CHUNK_BYTES), map_chunks(out + at, CHUNK_BYTES);
        unmap_chunks(in, bytes), map_chunks(in, bytes);
    }
}

static void managed_on_host(void) {
    enum { PREFERRED_LOCATION = 3, CPU = -1 };
    uint8_t *out = allocate(MANAGED, MIB), *in = allocate(MANAGED, MIB), *expected = new_pattern(MIB, previous);
    GPU(MemAdvise, out, MIB, PREFERRED_LOCATION, CPU);
    GPU(MemAdvise, in, MIB, PREFERRED_LOCATION, CPU);
    write_pattern(out, MIB, rank);
    MPI_Sendrecv(out, MIB, MPI_BYTE, next, 0, in, MIB, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
    EXPECT(!memcmp(in, expected, MIB));
    MPI_Allreduce(MPI_IN_PLACE, in, MIB, MPI_BYTE, MPI_BOR, WORLD);
}

/* Four messages to every rank, of 6 MiB each. */
static void all_at_once(void) {
    const size_t bytes = 6 * MIB, count = 4 * ranks;
    char *out = filled(POOL, bytes, rank), *in = allocate(VIRTUAL, count * bytes);
    MPI_Request *requests = allocate(HOST, 2 * count * sizeof *requests);
    for (size_t i = 0; i < count; i++) {
        MPI_Irecv(in + i * bytes, bytes, MPI_BYTE, i % ranks, 0, WORLD, requests + 2 * i);
        MPI_Isend(out, bytes, MPI_BYTE, i % ranks, 0, WORLD, requests + 2 * i + 1);
    }
    MPI_Waitall(2 * count, requests, MPI_STATUSES_IGNORE);
    for (size_t i = 0; i < count; i++) EXPECT_PATTERN(in + i * bytes, bytes, i % ranks);
}

static void longer_than_any_ring(void) {
    shift_ring_between(POOL, VIRTUAL, 34 * MIB + 3);
}

static void longer_than_any_slot(void) {
    for (int ints = 1 << 20; ints < 20 << 20; ints = 9 * ints + 1) {
        int *numbers = sequence(POOL, ints, rank, 1);
        MPI_Allreduce(MPI_IN_PLACE, numbers, ints, MPI_INT, MPI_SUM, WORLD);
        EXPECT_SEQUENCE(numbers, ints, ranks * (ranks - 1) / 2, ranks);
    }
}

static void full_device(void) {
    enum { INTS = 1 << 20 };
    char *out = allocate(POOL, 5 * MIB), *in = allocate(POOL, 5 * MIB);
    int *numbers = sequence(POOL, INTS, rank, 1);
    MPI_Barrier(WORLD);
    for (size_t bytes = GIB; bytes >= 4 * KIB; bytes /= 2)
        while (GPU_STATUS(Malloc, &(void *){NULL}, bytes) == 0) {}
    MPI_Barrier(WORLD);
    for (size_t bytes = 5; bytes <= 5 * MIB; bytes <<= 5) shift_ring(out, in, bytes);
    MPI_Allreduce(MPI_IN_PLACE, numbers, INTS, MPI_INT, MPI_SUM, WORLD);
    EXPECT_SEQUENCE(numbers, INTS, ranks * (ranks - 1) / 2, ranks);
}

CASES(CASE(every_pair), CASE(short_messages), CASE(one_plain_end), CASE(remapped), CASE(managed_on_host),
      CASE(all_at_once), CASE(longer_than_any_ring), CASE(longer_than_any_slot), CASE(full_device))
