/* The application's own GPU work beside MPI calls: captures, long kernels and synchronisation. */
#include "traffic.h"
#include "usage.h"
#include "waiting.h"

#include <stdatomic.h>

static void *stream;
static char *captured;
static pthread_barrier_t meeting;

static void begin_capture(void) {
    GPU(StreamBeginCapture, stream, CAPTURE_GLOBAL);
    GPU(MemsetAsync, captured, 1, KIB, stream);
}

static void end_capture(void) {
    void *graph, *executable;
    char expected[2 * KIB];
    GPU(MemsetAsync, captured + KIB, 2, KIB, stream);
    GPU(StreamEndCapture, stream, &graph);
    EXPECT_PATTERN(captured, 2 * KIB, 1);
    GPU(GraphInstantiateWithFlags, &executable, graph, 0);
    GPU(GraphLaunch, executable, stream);
    GPU(StreamSynchronize, stream);
    memset(expected, 1, KIB), memset(expected + KIB, 2, KIB);
    EXPECT_BYTES(captured, expected, 2 * KIB);
}

static void *capture_between_meetings(void *unused) {
    begin_capture();
    pthread_barrier_wait(&meeting);
    pthread_barrier_wait(&meeting);
    end_capture();
    return unused;
}

static void expect_capture(void) {
    int status;
    GPU(StreamIsCapturing, stream, &status);
    EXPECT_EQ(status, CAPTURE_ACTIVE);
}

/* The first round is ferry's first use. The second begins with the first's memory to be closed. */
static void capture(unsigned flags, bool is_on_other_thread) {
    stream = new_stream(flags);
    traffic.check_step = expect_capture;
    pthread_barrier_init(&meeting, NULL, 2);
    for (int round = 0; round < 2; round++) {
        pthread_t thread;
        prepare_traffic();
        captured = filled(DEVICE, 2 * KIB, 1);
        if (!is_on_other_thread) begin_capture();
        else pthread_create(&thread, NULL, capture_between_meetings, NULL), pthread_barrier_wait(&meeting);
        keep_house();
        run_traffic();
        keep_house();
        if (!is_on_other_thread) end_capture();
        else pthread_barrier_wait(&meeting), pthread_join(thread, NULL);
        check_traffic();
    }
}

static void capture_on_this_thread(void) { capture(GPU_STREAM_NON_BLOCKING, false); }
static void capture_on_another_thread(void) { capture(GPU_STREAM_NON_BLOCKING, true); }
static void capture_of_a_blocking_stream(void) { capture(0, false); }

static void kernel_awaits_first_use(void) {
    void *own = new_stream(GPU_STREAM_NON_BLOCKING);
    prepare_traffic();
    traffic.check_step = expect_patience;
    start_waiting(own);
    const double start = MPI_Wtime();
    shift_ring_on_host();
    run_traffic();
    if (rank == 0) printf("first_use_ms=%.0f\n", 1e3 * (MPI_Wtime() - start));
    keep_house();
    let_go();
    check_traffic();
}

static void idle_gpu(void) {
    prepare_traffic();
    run_traffic();
    check_traffic();
}

/* The rank before this one frees what this one has mapped only once the kernel runs here. */
static void kernel_awaits_messages_after_a_free(void) {
    void *own = new_stream(GPU_STREAM_NON_BLOCKING), *first = filled(DEVICE, 4 * MIB, 1), *second = filled(DEVICE, 4 * MIB, 2);
    MPI_Request request;
    if (rank == 0) MPI_Isend(first, 4 * MIB, MPI_BYTE, 1, 0, WORLD, &request), usleep(200000), MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Recv(first, 4 * MIB, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE), start_waiting(own);
    MPI_Barrier(WORLD);
    /* The new allocation may have the old one's address, and on ROCm 7 its handle too. */
    if (rank == 0) release(DEVICE, first), first = filled(DEVICE, 4 * MIB, 3);
    keep_house();
    shift_ring_on_host();
    if (rank == 0) MPI_Send(first, 4 * MIB, MPI_BYTE, 1, 0, WORLD);
    if (rank == 1) MPI_Recv(second, 4 * MIB, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE), let_go();
    if (rank == 1) EXPECT_PATTERN(second, 4 * MIB, 3);
    GPU(DeviceSynchronize);
    usleep(100000);
    keep_house();
}

static atomic_bool has_synchronised;

static void *synchronise_often(void *longest) {
    for (long left = setting("FERRY_TEST_COUNT", 20); left > 0; left--) {
        usleep(300);
        const double start = seconds_on(CLOCK_MONOTONIC);
        GPU(DeviceSynchronize);
        const double taken = seconds_on(CLOCK_MONOTONIC) - start;
        if (taken > *(double *)longest) *(double *)longest = taken;
    }
    has_synchronised = true;
    return NULL;
}

/* Messages keep coming until the other thread of each rank is done, so a starved one never is. */
static void synchronise_beside_messages(void) {
    char *out = filled(DEVICE, 8 * KIB, rank), *in = allocate(DEVICE, 8 * KIB);
    double longest = 0;
    pthread_t thread;
    int are_done = false;
    for (int round = 0; !are_done; round++) {
        for (int i = 0; i < 100; i++) {
            if (rank == 0) MPI_Send(out, 8 * KIB, MPI_BYTE, 1, 0, WORLD);
            MPI_Recv(in, 8 * KIB, MPI_BYTE, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
            if (rank == 1) MPI_Send(out, 8 * KIB, MPI_BYTE, 0, 0, WORLD);
        }
        if (round == 0) pthread_create(&thread, NULL, synchronise_often, &longest);
        MPI_Allreduce(&(int){has_synchronised}, &are_done, 1, MPI_INT, MPI_LAND, WORLD);
    }
    pthread_join(thread, NULL);
    EXPECT_PATTERN(in, 8 * KIB, 1 - rank);
    MPI_Allreduce(MPI_IN_PLACE, &longest, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    if (rank == 0) printf("longest_us=%.0f\n", 1e6 * longest);
}

/* The runtime is loaded, as in a linked program, and MPI is used, before the program's first call of the runtime. */
static void visible_devices_set_after_init(void) {
    int count;
    shift_ring_on_host();
    MPI_Allreduce(&(int){1}, &count, 1, MPI_INT, MPI_SUM, WORLD);
    setenv("HIP_VISIBLE_DEVICES", "1", 1);
    GPU(GetDeviceCount, &count);
    EXPECT_EQ(count, 1);
    shift_ring_between(DEVICE, DEVICE, MIB);
}

CASES(CASE(capture_on_this_thread), CASE(capture_on_another_thread), CASE(capture_of_a_blocking_stream),
      CASE(kernel_awaits_first_use), CASE(idle_gpu), CASE(kernel_awaits_messages_after_a_free),
      CASE(synchronise_beside_messages), CASE_WITH(visible_devices_set_after_init, UNSTARTED_RUNTIME))
