/* SVM given straight to MPI, beside staging written for the purpose: pinned buffers, and pieces whose download, message
 * and upload overlap. That gets the best of several piece sizes. Build it as ring_opencl.c says.
 *
 *   opencl_staging MILLISECONDS BYTES...      on two ranks; sizes are multiples of 4, up to 64 MiB
 */
#define CL_TARGET_OPENCL_VERSION 200
#include <CL/cl.h>
#include <ferry.h>
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define WORLD MPI_COMM_WORLD
#define REQUIRE(condition) \
    ((condition) ? 0 : (fprintf(stderr, "failed: %s. %s\n", #condition, ferry_last_error()), MPI_Abort(WORLD, 1)))

enum { MOST_BYTES = 64 << 20, WINDOW = 16, RUNS = 3, MOST_PIECES = 1024 };
/* Zero stands for ferry. */
static const size_t piece_sizes[] = {0, 64 << 10, 256 << 10, 1 << 20, 4 << 20};
enum { WAYS = sizeof piece_sizes / sizeof *piece_sizes };

typedef struct {
    size_t bytes, messages, piece;
} traffic;

static int rank;
static cl_command_queue queue;
static char *sent, *received, *pinned;
static unsigned host[MOST_BYTES / 4];
static MPI_Request requests[MOST_PIECES];

static cl_event copy(void *to, const void *from, size_t bytes) {
    cl_event done;
    REQUIRE(clEnqueueSVMMemcpy(queue, CL_FALSE, to, from, bytes, 0, NULL, &done) == CL_SUCCESS);
    clFlush(queue);
    return done;
}

static void await(cl_event done) { clWaitForEvents(1, &done), clReleaseEvent(done); }

/* Fills in where each piece starts and the last ends, and returns their number. */
static int cut(traffic t, size_t *starts) {
    int count = 0;
    for (size_t message = 0; message < t.messages; message++)
        for (size_t at = 0; at < t.bytes; at += t.piece ? t.piece : t.bytes) starts[count++] = message * t.bytes + at;
    starts[count] = t.messages * t.bytes;
    return count;
}

static void send_all(const char *from, traffic t) {
    size_t at[MOST_PIECES + 1];
    cl_event downloads[MOST_PIECES];
    const int count = cut(t, at);
    for (int i = 0, queued = 0; i < count; i++) {
        for (; t.piece && queued < count && queued < i + 4; queued++)
            downloads[queued] = copy(pinned + at[queued], from + at[queued], at[queued + 1] - at[queued]);
        if (t.piece) await(downloads[i]);
        MPI_Isend((t.piece ? pinned : from) + at[i], (int)(at[i + 1] - at[i]), MPI_BYTE, !rank, 0, WORLD, &requests[i]);
    }
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
}

static void receive_all(char *to, traffic t) {
    size_t at[MOST_PIECES + 1];
    const int count = cut(t, at);
    for (int i = 0; i < count; i++) {
        const size_t bytes = at[i + 1] - at[i];
        MPI_Irecv((t.piece ? pinned : to) + at[i], (int)bytes, MPI_BYTE, !rank, 0, WORLD, &requests[i]);
        if (t.piece) MPI_Wait(&requests[i], MPI_STATUS_IGNORE), clReleaseEvent(copy(to + at[i], pinned + at[i], bytes));
    }
    if (t.piece) clFinish(queue);
    else MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
}

/* Rank 1 returns what it received, so the check on rank 0 covers both ways. */
static void round_trip(traffic t) {
    if (rank == 0) send_all(sent, t), receive_all(received, t);
    else receive_all(received, t), send_all(received, t);
}

static void sum(traffic t) {
    const int count = (int)(t.bytes / 4);
    if (t.piece) await(copy(pinned, sent, t.bytes));
    MPI_Allreduce(t.piece ? MPI_IN_PLACE : sent, t.piece ? pinned : received, count, MPI_UNSIGNED, MPI_SUM, WORLD);
    if (t.piece) await(copy(received, pinned, t.bytes));
}

/* The microseconds of one step. Word i of the result must be `factor` times i. */
static double measure(void (*step)(traffic), traffic t, unsigned factor, double seconds) {
    const size_t bytes = t.bytes * t.messages;
    step(t);
    double start = MPI_Wtime();
    step(t);
    int steps = 1 + (int)(seconds / (MPI_Wtime() - start));
    MPI_Bcast(&steps, 1, MPI_INT, 0, WORLD);
    REQUIRE(clEnqueueSVMMemFill(queue, received, &(int){-1}, 4, bytes, 0, NULL, NULL) == CL_SUCCESS);
    clFinish(queue), MPI_Barrier(WORLD);
    start = MPI_Wtime();
    for (int i = 0; i < steps; i++) step(t);
    const double each = (MPI_Wtime() - start) / steps;
    await(copy(host, received, bytes));
    for (unsigned i = 0; i < bytes / 4; i++) REQUIRE(host[i] == factor * i);
    return each * 1e6;
}

static int ascending(const void *a, const void *b) { return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b); }

/* The ways take turns, and each has the median of its runs. `trips` is how many transfers a step makes. */
static void compare(const char *name, void (*step)(traffic), traffic t, unsigned factor, int trips, double seconds) {
    double times[WAYS][RUNS], by_hand = INFINITY;
    int ways = step == sum ? 2 : WAYS;
    while (ways > 2 && piece_sizes[ways - 2] >= t.bytes) ways--;
    for (int run = 0; run < RUNS; run++)
        for (int way = 0; way < ways; way++)
            t.piece = piece_sizes[way], times[way][run] = measure(step, t, factor, seconds) / trips;
    for (int way = 0; way < ways; way++) {
        qsort(times[way], RUNS, sizeof(double), ascending);
        if (way > 0 && times[way][RUNS / 2] < by_hand) by_hand = times[way][RUNS / 2];
    }
    const double ferry = times[0][RUNS / 2];
    if (rank == 0) printf("%-10s %9zu %10.1f %10.1f %6.0f%%\n", name, t.bytes, ferry, by_hand, 100 * by_hand / ferry);
    fflush(stdout);
}

int main(int argc, char **argv) {
    int ranks;
    MPI_Init(&argc, &argv), MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &ranks);
    REQUIRE(ranks == 2 && argc > 2);
    cl_device_id device;
    REQUIRE(!ferry_opencl_device(&device));
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    queue = clCreateCommandQueueWithProperties(context, device, NULL, NULL);
    sent = clSVMAlloc(context, CL_MEM_READ_WRITE, 2 * (size_t)MOST_BYTES, 0), received = sent + MOST_BYTES;
    REQUIRE(!ferry_opencl_attach(context) && !ferry_opencl_register(context, NULL, sent, 2 * (size_t)MOST_BYTES));
    cl_mem buffer = clCreateBuffer(context, CL_MEM_ALLOC_HOST_PTR, MOST_BYTES, NULL, NULL);
    REQUIRE((pinned = clEnqueueMapBuffer(queue, buffer, CL_TRUE, CL_MAP_READ | CL_MAP_WRITE, 0, MOST_BYTES, 0, NULL, NULL, NULL)));
    for (unsigned i = 0; i < MOST_BYTES / 4; i++) host[i] = i;
    await(copy(sent, host, MOST_BYTES));

    if (rank == 0) printf("%-10s %9s %10s %10s %7s\n", "us each", "bytes", "ferry", "by hand", "speed");
    const double seconds = atof(argv[1]) / 1e3;
    for (int i = 2; i < argc; i++) {
        const size_t bytes = strtoul(argv[i], NULL, 10);
        REQUIRE(bytes > 0 && bytes <= MOST_BYTES && bytes % 4 == 0);
        compare("message", round_trip, (traffic){bytes, 1, 0}, 1, 2, seconds);
        if (2 * bytes * WINDOW <= MOST_BYTES) compare("window", round_trip, (traffic){bytes, WINDOW, 0}, 1, 2 * WINDOW, seconds);
        compare("allreduce", sum, (traffic){bytes, 1, 0}, 2, 1, seconds);
    }
    MPI_Finalize();
    return 0;
}
