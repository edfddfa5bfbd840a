/* Seeded random programs of GPU work, delays and MPI calls on ordered communicators.
 * Every rank follows all ranks' buffers in a sequential model, and compares its own at the end. */
#include "ordered.h"
#include "usage.h"

enum { BUFFERS = 4, INTS = 40000, MOST_RANKS = 8, PROGRAMS = 3 };
typedef enum { SET, COPY, DELAY, SHIFT, HALO, ONE_MESSAGE, ALLREDUCE, BCAST, ALLGATHER, OPERATIONS } operation;

typedef struct {
    uint64_t state;
    void *stream;
    MPI_Comm comm;
    unsigned *buffers[BUFFERS], (*model)[BUFFERS][INTS];
} program;

static int below(program *p, int limit) { return (int)(scramble(++p->state) % (uint64_t)limit); }

static program new_program(int index) {
    program p = {.state = scramble(setting("FERRY_TEST_SEED", 1) * PROGRAMS + index)};
    p.stream = new_stream(GPU_STREAM_NON_BLOCKING);
    p.comm = order_on(WORLD, p.stream);
    p.model = allocate(HOST, ranks * sizeof *p.model);
    write_pattern((uint8_t *)p.model, ranks * sizeof *p.model, p.state);
    for (int i = 0; i < BUFFERS; i++) {
        p.buffers[i] = allocate((memory_kind[]){DEVICE, DEVICE, POOL, VIRTUAL}[(i + rank) % BUFFERS], sizeof **p.model);
        upload(p.buffers[i], p.model[rank][i], sizeof **p.model);
    }
    return p;
}

/* All ranks draw the same operation. It is applied to the model, and to the GPU unless `is_replayed`. */
static void take_operation(program *p, bool is_replayed) {
    const operation what = below(p, OPERATIONS);
    const int a = below(p, BUFFERS), b = (a + 1 + below(p, BUFFERS - 1)) % BUFFERS, one = below(p, ranks);
    const int count = 1 + below(p, (int[]){MOST_RANKS, 900, 5000, INTS}[below(p, 4)] / (what == ALLGATHER ? ranks : 1));
    const int distance = 1 + below(p, ranks - 1), value = below(p, 256), variant = below(p, 2);
    const int up = (rank + distance) % ranks, down = (rank + ranks - distance) % ranks;
    const size_t bytes = count * sizeof(unsigned);
    unsigned *from = p->buffers[a], *to = p->buffers[b];
    MPI_Request requests[2];
    for (int r = 0; r < ranks; r++) {
        unsigned *out = p->model[r][b];
        const int source = what == COPY ? r : what == BCAST ? one : (r + ranks - distance) % ranks;
        if (what == SET && r == one) memset(out, value, bytes / 2);
        if (what == COPY || what == SHIFT || what == HALO || (what == ONE_MESSAGE && source == one))
            memcpy(out, p->model[source][a], bytes);
        if (what == BCAST) memmove(out, p->model[one][b], bytes);
        if (what == ALLREDUCE) memset(out, 0, bytes);
        for (int other = 0; other < ranks; other++) {
            if (what == ALLGATHER) memcpy(out + other * count, p->model[other][a], bytes);
            for (int i = 0; what == ALLREDUCE && i < count; i++) out[i] += p->model[other][a][i];
        }
    }
    if (is_replayed) return;
    switch (what) {
    case SET:
        if (rank == one) GPU(MemsetAsync, to, value, bytes / 2, p->stream);
        break;
    case COPY: copy_on(p->stream, to, from, bytes); break;
    case DELAY:
        if (rank == one) variant ? pause_stream(p->stream, 10 * value) : (void)usleep(10 * value);
        break;
    case SHIFT:
        MPI_Sendrecv(from, count, MPI_UNSIGNED, up, 0, to, count, MPI_UNSIGNED, down, 0, p->comm, MPI_STATUS_IGNORE);
        break;
    case HALO:
        MPI_Irecv(to, count, MPI_UNSIGNED, down, 0, p->comm, requests);
        (variant ? MPI_Isend : MPI_Issend)(from, count, MPI_UNSIGNED, up, 0, p->comm, requests + 1);
        for (int i = 0; i < 2; i++) MPI_Wait(requests + (i + value + rank) % 2, MPI_STATUS_IGNORE);
        break;
    case ONE_MESSAGE:
        if (rank == one) MPI_Send(from, count, MPI_UNSIGNED, up, 0, p->comm);
        if (down == one) MPI_Recv(to, count, MPI_UNSIGNED, down, 0, p->comm, MPI_STATUS_IGNORE);
        break;
    case ALLREDUCE:
        if (variant) MPI_Allreduce(from, to, count, MPI_UNSIGNED, MPI_SUM, p->comm);
        else MPI_Iallreduce(from, to, count, MPI_UNSIGNED, MPI_SUM, p->comm, requests), MPI_Wait(requests, MPI_STATUS_IGNORE);
        break;
    case BCAST: MPI_Bcast(to, count, MPI_UNSIGNED, one, p->comm); break;
    default: MPI_Allgather(from, count, MPI_UNSIGNED, to, count, MPI_UNSIGNED, p->comm);
    }
}

static void take_graph(program *p) {
    const int operations = 1 + below(p, 8), replays = 1 + below(p, 3);
    const uint64_t start = p->state;
    GPU(StreamBeginCapture, p->stream, CAPTURE_THREAD_LOCAL);
    for (int round = 0; round < replays; round++) {
        p->state = start;
        for (int i = 0; i < operations; i++) take_operation(p, round > 0);
    }
    replay(p->stream, replays);
}

static void expect_model(program *p) {
    GPU(StreamSynchronize, p->stream);
    for (int i = 0; i < BUFFERS; i++) EXPECT_BYTES(p->buffers[i], p->model[rank][i], sizeof **p->model);
}

static void *take_operations(void *argument) {
    for (int i = 1; i <= setting("FERRY_TEST_COUNT", 600); i++) {
        STEP("operation %d", i);
        take_operation(argument, false);
        if (i % 40 == 0) expect_model(argument);
    }
    return NULL;
}

static void several_streams(void) {
    program programs[PROGRAMS];
    for (int i = 0; i < PROGRAMS; i++) programs[i] = new_program(i);
    for (int i = 1; i <= setting("FERRY_TEST_COUNT", 600); i++) {
        program *p = &programs[below(programs, PROGRAMS)];
        STEP("operation %d", i);
        if (below(p, 20)) take_operation(p, false);
        else take_graph(p);
        for (int k = 0; k < PROGRAMS && i % 60 == 0; k++) expect_model(&programs[k]);
    }
}

static void several_threads(void) {
    program programs[PROGRAMS];
    pthread_t threads[PROGRAMS];
    for (int i = 0; i < PROGRAMS; i++) programs[i] = new_program(i);
    for (int i = 0; i < PROGRAMS; i++) pthread_create(threads + i, NULL, take_operations, programs + i);
    for (int i = 0; i < PROGRAMS; i++) pthread_join(threads[i], NULL);
}

CASES(CASE(several_streams), CASE_WITH(several_threads, THREADED))
