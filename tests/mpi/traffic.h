/* One round of MPI calls over every route. Between `prepare_traffic` and `check_traffic` the program itself makes no call
 * of the GPU runtime, so whatever happens to its own GPU work is ferry's doing. */
#pragma once
#include "types.h"

enum { MOST_RESULTS = 32, ROWS = 500 };

typedef struct {
    const char *name;
    memory_kind kind;
    int *memory, count, first, step;
} result;

static struct {
    int *sources[KINDS], seed, used;
    result results[MOST_RESULTS];
    /* Names the step that has done harm, if any. */
    void (*check_step)(void);
} traffic;

static const int LONG_INTS = 5 * MIB / sizeof(int);

/* Element i of a rank's sources is first_of(rank) + i. */
static inline int first_of(int sender) { return traffic.seed + 1000 * sender; }

/* The first pass allocates each buffer, and the second hands them out in the same order. */
static inline int *target(bool is_real, const char *name, memory_kind kind, int count, int first, int step) {
    EXPECT(traffic.used < MOST_RESULTS);
    result *slot = &traffic.results[traffic.used++];
    if (!is_real) *slot = (result){name, kind, sequence(kind, count, 0, 0), count, first, step};
    if (is_real && traffic.check_step) traffic.check_step();
    STEP("%s", name);
    return slot->memory;
}

static inline void message(bool is_real, const char *name, memory_kind from, memory_kind to, int count) {
    int *in = target(is_real, name, to, count, first_of(previous), 1);
    if (is_real) MPI_Sendrecv(traffic.sources[from], count, MPI_INT, next, 0, in, count, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
}

static inline void pass_traffic(bool is_real) {
    const int *out = traffic.sources[DEVICE], sum = ranks * traffic.seed + 500 * ranks * (ranks - 1);
    MPI_Datatype every_third = column(ROWS, 1, 3);
    MPI_Request request;
    traffic.used = 0;
    message(is_real, "a short message", DEVICE, DEVICE, 2);
    message(is_real, "a message", DEVICE, DEVICE, 20000);
    message(is_real, "a long message", DEVICE, DEVICE, LONG_INTS);
    message(is_real, "a message to the host", DEVICE, HOST, 300000);
    message(is_real, "a short message from the host", HOST, DEVICE, 2);
    message(is_real, "a message from the host", HOST, DEVICE, 300000);
    message(is_real, "a host message", HOST, HOST, 20000);
    message(is_real, "pinned memory", PINNED, DEVICE, 20000);
    message(is_real, "pool memory", POOL, POOL, LONG_INTS);
    message(is_real, "managed memory", MANAGED, MANAGED, 20000);

    int *in = target(is_real, "a derived type", DEVICE, ROWS, first_of(previous), 3);
    if (is_real) MPI_Sendrecv(out, 1, every_third, next, 0, in, ROWS, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    in = target(is_real, "packing", DEVICE, ROWS, first_of(rank), 3);
    if (is_real) MPI_Pack(out, 1, every_third, in, ROWS * sizeof(int), &(int){0}, WORLD);
    in = target(is_real, "a short reduction", DEVICE, 1, sum, ranks);
    if (is_real) MPI_Allreduce(out, in, 1, MPI_INT, MPI_SUM, WORLD);
    in = target(is_real, "a long reduction", DEVICE, LONG_INTS, sum, ranks);
    if (is_real) MPI_Allreduce(out, in, LONG_INTS, MPI_INT, MPI_SUM, WORLD);
    in = target(is_real, "a reduction of pool memory", POOL, 20000, sum, ranks);
    if (is_real) MPI_Allreduce(traffic.sources[POOL], in, 20000, MPI_INT, MPI_SUM, WORLD);
    in = target(is_real, "a non-blocking reduction on a new communicator", DEVICE, 20000, sum, ranks);
    if (is_real) {
        MPI_Comm comm;
        MPI_Comm_dup(WORLD, &comm);
        MPI_Iallreduce(out, in, 20000, MPI_INT, MPI_SUM, comm, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Comm_free(&comm);
    }
    in = target(is_real, "an allgather", DEVICE, ranks, traffic.seed, 1000);
    if (is_real) MPI_Allgather(out, 1, MPI_INT, in, 1, MPI_INT, WORLD);
    in = target(is_real, "a scatter", DEVICE, ROWS, first_of(0) + rank * ROWS, 1);
    if (is_real) MPI_Scatter(out, ROWS, MPI_INT, in, ROWS, MPI_INT, 0, WORLD);
    in = target(is_real, "a window", DEVICE, 20000, 2 * first_of(previous), 2);
    if (is_real) {
        MPI_Win window;
        MPI_Win_create(in, 20000 * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &window);
        MPI_Win_fence(0, window);
        MPI_Put(out, 20000, MPI_INT, next, 0, 20000, MPI_INT, window);
        MPI_Win_fence(0, window);
        MPI_Accumulate(out, 20000, MPI_INT, next, 0, 20000, MPI_INT, MPI_SUM, window);
        MPI_Win_fence(0, window);
        MPI_Win_free(&window);
    }
    MPI_Type_free(&every_third);
}

static inline void prepare_traffic(void) {
    traffic.seed += 7;
    for (memory_kind kind = 0; kind < KINDS; kind++) traffic.sources[kind] = sequence(kind, LONG_INTS, first_of(rank), 1);
    pass_traffic(false);
}

static inline void run_traffic(void) { pass_traffic(true); }

/* Frees every buffer too. */
static inline void check_traffic(void) {
    for (const result *it = traffic.results; it < traffic.results + traffic.used; it++) {
        STEP("%s", it->name);
        EXPECT_SEQUENCE(it->memory, it->count, it->first, it->step);
        release(it->kind, it->memory);
    }
    for (memory_kind kind = 0; kind < KINDS; kind++) release(kind, traffic.sources[kind]);
}
