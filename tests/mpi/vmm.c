/* VMM memory that peers map by file descriptor, which they do from a buffer's third use on. */
#include "ordered.h"
#include "signals.h"
#include "usage.h"

enum { USES = 4, BYTES = 3 * CHUNK_BYTES, INTS = BYTES / sizeof(int) };

static void remap(void *start, int chunk) {
    unmap_chunks((char *)start + chunk * CHUNK_BYTES, CHUNK_BYTES), map_chunks((char *)start + chunk * CHUNK_BYTES, CHUNK_BYTES);
}

/* Returns what the sums start with. */
static int renew(int *numbers) {
    static int first;
    int *fresh = sequence(HOST, INTS, (first += 7) + rank, 1);
    upload(numbers, fresh, BYTES), free(fresh);
    return ranks * first + ranks * (ranks - 1) / 2;
}

static void repeated(void) {
    char *out = allocate(VIRTUAL, BYTES), *in = allocate(VIRTUAL, BYTES);
    for (int use = 0; use < 10; use++) shift_ring(out, in, BYTES);
}

/* The extents overlap, and each chunk changes in turn. */
static void remapped_messages(void) {
    char *out = allocate(VIRTUAL, BYTES), *in = allocate(VIRTUAL, BYTES);
    for (int chunk = 0; chunk < 4; chunk++) {
        for (int use = 0; use < USES; use++) {
            STEP("chunk %d, use %d", chunk, use);
            shift_ring(out + CHUNK_BYTES - 50000, in + CHUNK_BYTES - 70000, CHUNK_BYTES + 100000);
            shift_ring(out + CHUNK_BYTES - 50000, in + 2 * CHUNK_BYTES - 70000, 100000);
            shift_ring(out + CHUNK_BYTES, in, 100000);
        }
        remap(out, chunk % 3), remap(in, (chunk + 1) % 3);
    }
}

static void remapped_collectives(void) {
    int *out = allocate(VIRTUAL, BYTES), *in = allocate(VIRTUAL, BYTES), block = INTS / ranks;
    MPI_Comm ordered = order_on(WORLD, new_stream(GPU_STREAM_NON_BLOCKING));
    MPI_Request persistent;
    MPI_Allreduce_init(out, in, INTS, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &persistent);
    for (int chunk = 0; chunk < 3; chunk++) {
        for (int use = 0; use < USES; use++) {
            STEP("chunk %d, use %d", chunk, use);
            const int sum = renew(out), first = (sum - ranks * (ranks - 1) / 2) / ranks;
            if (use == USES - 2) MPI_Allreduce(out, in, INTS, MPI_INT, MPI_SUM, ordered);
            else MPI_Start(&persistent), MPI_Wait(&persistent, MPI_STATUS_IGNORE);
            GPU(DeviceSynchronize);
            EXPECT_SEQUENCE(in, INTS, sum, ranks);
            MPI_Alltoall(out, block, MPI_INT, in, block, MPI_INT, WORLD);
            for (int from = 0; from < ranks; from++) EXPECT_SEQUENCE(in + from * block, block, first + from + rank * block, 1);
        }
        remap(rank % 2 ? in : out, chunk);
    }
    MPI_Request_free(&persistent);
    MPI_Comm_free(&ordered);
}

/* In place a rank's output is only the front of its input, and so in fewer chunks. */
static void scatter_in_place(void) {
    int *data = allocate(VIRTUAL, BYTES);
    for (int first = 9; first < INTS / 3; first += INTS / 5)
        for (int use = 0; use < USES; use++) {
            const int counts[] = {first, 2 * CHUNK_BYTES / sizeof(int)}, sum = renew(data);
            MPI_Reduce_scatter(MPI_IN_PLACE, data, counts, MPI_INT, MPI_SUM, WORLD);
            EXPECT_SEQUENCE(data, counts[rank], sum + rank * ranks * first, ranks);
        }
}

/* Peers have the buffers mapped before the graph and the window are made. */
static void graph_and_window_outlast_a_remap(void) {
    int *out = allocate(VIRTUAL, BYTES), *in = allocate(VIRTUAL, BYTES), *sums = allocate(VIRTUAL, BYTES);
    void *stream = new_stream(GPU_STREAM_NON_BLOCKING), *graph, *executable;
    MPI_Comm ordered = order_on(WORLD, stream);
    MPI_Win window;
    for (int use = 0; use <= USES; use++) {
        GPU(DeviceSynchronize);
        if (use == USES) GPU(StreamBeginCapture, stream, CAPTURE_GLOBAL);
        MPI_Sendrecv(out, INTS, MPI_INT, next, 0, in, INTS, MPI_INT, previous, 0, ordered, MPI_STATUS_IGNORE);
        MPI_Allreduce(out, sums, INTS, MPI_INT, MPI_SUM, ordered);
    }
    GPU(StreamEndCapture, stream, &graph);
    GPU(GraphInstantiateWithFlags, &executable, graph, 0);
    MPI_Win_create(out, BYTES, sizeof(int), MPI_INFO_NULL, WORLD, &window);
    for (int chunk = 0; chunk < 2; chunk++) {
        const int sum = renew(out), first = (sum - ranks * (ranks - 1) / 2) / ranks;
        GPU(GraphLaunch, executable, stream);
        GPU(StreamSynchronize, stream);
        EXPECT_SEQUENCE(in, INTS, first + previous, 1);
        EXPECT_SEQUENCE(sums, INTS, sum, ranks);
        MPI_Win_fence(0, window);
        MPI_Get(sums, INTS, MPI_INT, next, 0, INTS, MPI_INT, window);
        MPI_Win_fence(0, window);
        EXPECT_SEQUENCE(sums, INTS, first + next, 1);
        remap(out, chunk), remap(in, chunk), remap(sums, chunk);
    }
    MPI_Win_free(&window);
    MPI_Comm_free(&ordered);
}

/* Two blocks, at the ends of the most chunks that are mapped together, and of one more. */
static void wide_datatypes(void) {
    enum { BLOCK = 100000 };
    char *out = allocate(VIRTUAL, 65 * CHUNK_BYTES), *in = allocate(POOL, 2 * BLOCK);
    for (int last = 63; last < 65; last++)
        for (int use = 0; use < USES; use++) {
            MPI_Datatype ends;
            MPI_Type_vector(2, BLOCK, last * CHUNK_BYTES, MPI_BYTE, &ends), MPI_Type_commit(&ends);
            fill(out, BLOCK, rank + use), fill(out + last * CHUNK_BYTES, BLOCK, rank + use + last);
            MPI_Sendrecv(out, 1, ends, next, 0, in, 2 * BLOCK, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
            EXPECT_PATTERN(in, BLOCK, previous + use);
            EXPECT_PATTERN(in + BLOCK, BLOCK, previous + use + last);
            MPI_Type_free(&ends);
        }
}

/* Rank 0's buffer has been used often enough, and rank 1 has yet to map it. */
static char *exported_buffer(void) {
    char *out = filled(VIRTUAL, BYTES, 5), *in = allocate(DEVICE, BYTES);
    shift_ring_between(DEVICE, DEVICE, 8);
    for (int use = 0; use < USES; use++) MPI_Sendrecv(out, BYTES, MPI_BYTE, rank, 0, in, BYTES, MPI_BYTE, rank, 0, WORLD, MPI_STATUS_IGNORE);
    return rank == 0 ? out : allocate(POOL, BYTES);
}

static void owner_is_outside_mpi(void) {
    char *buffer = exported_buffer();
    MPI_Request request;
    open_signals(WORLD);
    if (rank == 0) {
        MPI_Isend(buffer, BYTES, MPI_BYTE, 1, 0, WORLD, &request);
        sleep_outside_mpi();
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        MPI_Recv(buffer, BYTES, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        wake_peer();
    }
    EXPECT_PATTERN(buffer, BYTES, 5);
}

static void receiver_has_a_waiting_kernel(void) {
    char *buffer = exported_buffer();
    start_waiting(NULL);
    if (rank == 0) MPI_Send(buffer, BYTES, MPI_BYTE, 1, 0, WORLD);
    else MPI_Recv(buffer, BYTES, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
    let_go();
    GPU(DeviceSynchronize);
    EXPECT_PATTERN(buffer, BYTES, 5);
}

static void freed_chunks_return(void) {
    usage before = {0};
    for (int round = 0; round < 4; round++) {
        char *out = allocate(VIRTUAL, BYTES), *in = allocate(VIRTUAL, BYTES);
        for (int use = 0; use < USES; use++) shift_ring(out, in, BYTES);
        release(VIRTUAL, out), release(VIRTUAL, in);
        keep_house();
        if (round == 0) before = measure_usage();
    }
    print_growth("vmm", before, measure_usage());
}

static void persistent_request_lets_chunks_go(void) {
    int *data = allocate(VIRTUAL, BYTES);
    MPI_Request request;
    MPI_Allreduce_init(MPI_IN_PLACE, data, INTS, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &request);
    for (int use = 0; use < USES; use++) MPI_Start(&request), MPI_Wait(&request, MPI_STATUS_IGNORE);
    const usage before = measure_usage();
    unmap_chunks((char *)data, BYTES), map_chunks((char *)data, BYTES);
    keep_house();
    print_growth("vmm", before, measure_usage());
    MPI_Request_free(&request);
}

CASES(CASE(repeated), CASE(remapped_messages), CASE(remapped_collectives), CASE(scatter_in_place),
      CASE(graph_and_window_outlast_a_remap), CASE(persistent_request_lets_chunks_go), CASE(wide_datatypes),
      CASE(owner_is_outside_mpi), CASE(receiver_has_a_waiting_kernel), CASE(freed_chunks_return))
