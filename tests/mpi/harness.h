/* The frame of a test program. `program` lists its cases; `program a b` runs a, then b, in one MPI job.
 * Include this first. */
#pragma once
#include "buffers.h"

#include <mpi.h>
#include <pthread.h>

#define WORLD MPI_COMM_WORLD

static int ranks, next, previous;

enum {
    THREADED = 1,     /* Needs MPI_THREAD_MULTIPLE. */
    LATE_RUNTIME = 2, /* The runtime is not loaded before MPI_Init. Has meaning for the first case of a job. */
    UNSTARTED_RUNTIME = 4, /* It is loaded, but not called. Likewise. */
};
typedef struct {
    const char *name;
    void (*run)(void);
    int flags;
} test_case;
#define CASE(function) {#function, function, 0}
#define CASE_WITH(function, flags) {#function, function, flags}

/* Every rank sends a new pattern to the next rank, and checks what comes from the previous one. */
static inline void shift_ring(void *out, void *in, size_t bytes) {
    static uint64_t round = 1000;
    round += ranks;
    fill(out, bytes, round + rank);
    MPI_Sendrecv(out, (int)bytes, MPI_BYTE, next, 0, in, (int)bytes, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
    EXPECT_PATTERN(in, bytes, round + previous);
}

/* The same, between new buffers of the given kinds. */
static inline void shift_ring_between(memory_kind from, memory_kind to, size_t bytes) {
    STEP("%zu bytes, %s to %s", bytes, kind_name(from), kind_name(to));
    void *out = allocate(from, bytes), *in = allocate(to, bytes);
    shift_ring(out, in, bytes);
    release(from, out);
    release(to, in);
}

/* The same with no call of the GPU runtime. */
static inline void shift_ring_on_host(void) {
    int received;
    MPI_Sendrecv(&rank, 1, MPI_INT, next, 0, &received, 1, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    EXPECT_EQ(received, previous);
}

static inline MPI_Comm new_overtaking_world(void) {
    MPI_Info info;
    MPI_Comm comm;
    MPI_Info_create(&info);
    MPI_Info_set(info, "mpi_assert_allow_overtaking", "true");
    MPI_Comm_dup_with_info(WORLD, info, &comm);
    MPI_Info_free(&info);
    return comm;
}

static inline MPI_Count received_bytes(const MPI_Status *status) {
    MPI_Count bytes;
    MPI_Get_elements_x(status, MPI_BYTE, &bytes);
    return bytes;
}

static inline const test_case *find_case(const test_case *cases, int count, const char *name) {
    for (int i = 0; i < count; i++)
        if (!strcmp(cases[i].name, name)) return &cases[i];
    FAIL("there is no case named %s", name);
}

static inline int run_cases(const test_case *cases, int count, int argc, char **argv) {
    if (argc < 2) {
        for (int i = 0; i < count; i++) puts(cases[i].name);
        return 0;
    }
    int wanted = MPI_THREAD_SINGLE, provided;
    for (int i = 1; i < argc; i++)
        if (find_case(cases, count, argv[i])->flags & THREADED) wanted = MPI_THREAD_MULTIPLE;
    const int flags = find_case(cases, count, argv[1])->flags;
    if (flags & UNSTARTED_RUNTIME) {
        gpu_library();
    } else if (has_gpu() && !(flags & LATE_RUNTIME)) {
        const char *device = getenv("FERRY_TEST_DEVICE");
        GPU(SetDevice, device ? atoi(device) : 0);
        release(DEVICE, allocate(DEVICE, 1));
    }
    MPI_Init_thread(NULL, NULL, wanted, &provided);
    EXPECT(provided >= wanted);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    for (int i = 1; i < argc; i++) {
        current_case = argv[i];
        current_step[0] = 0;
        find_case(cases, count, argv[i])->run();
        MPI_Barrier(WORLD);
        if (rank == 0) printf("ok %s\n", current_case);
        fflush(stdout);
    }
    MPI_Finalize();
    return 0;
}

/* Defines main from a list of CASE and CASE_WITH. */
#define CASES(...)                                          \
    int main(int argc, char **argv) {                       \
        static const test_case cases[] = {__VA_ARGS__};     \
        return run_cases(cases, LENGTH(cases), argc, argv); \
    }
