/* What a message costs, and a rank holds, with FERRY_TEST_COUNT pending messages or live allocations, or with many ranks.
 * It needs the emulator, which counts the runtime's calls. */
#include "signals.h"
#include "usage.h"

enum { WORDS = 16, BYTES = WORDS * sizeof(int), BATCH = 248 };

static long calls;
static bool count_call(const char *function) { return calls += !!function, false; }

typedef struct {
    long calls, nanoseconds;
} cost;

static cost spent(void) {
    intercept_gpu_calls(count_call);
    return (cost){calls, seconds_on(CLOCK_THREAD_CPUTIME_ID) * 1e9};
}

/* Collective. Both ends of a message count, and so does waiting. */
static void print_cost(const char *name, cost before, long messages) {
    cost now = spent();
    long sums[] = {now.calls - before.calls, now.nanoseconds - before.nanoseconds};
    MPI_Allreduce(MPI_IN_PLACE, sums, LENGTH(sums), MPI_LONG, MPI_SUM, WORLD);
    if (rank == 0) printf("%s_calls=%ld %s_ns=%ld\n", name, sums[0] / messages, name, sums[1] / messages);
}

/* Rank 0 starts a send from each buffer before rank 1 posts a receive. Either may claim a copy, unless rank 0 is away. */
static void send_all(int **buffers, int count, bool is_synchronous, bool is_sender_away) {
    MPI_Request *requests = allocate(HOST, count * sizeof *requests);
    for (int i = 0; i < count && rank == 0; i++)
        (is_synchronous ? MPI_Issend : MPI_Isend)(buffers[i], WORDS, MPI_INT, 1, 0, WORLD, &requests[i]);
    if (rank == 0 && !is_synchronous) MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    MPI_Barrier(WORLD);
    if (rank == 0 && is_sender_away) wake_peer();
    if (is_sender_away) sleep_outside_mpi();
    for (int i = 0; i < count && rank == 1; i++) MPI_Irecv(buffers[i], WORDS, MPI_INT, 0, 0, WORLD, &requests[i]);
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    if (rank == 1 && is_sender_away) wake_peer();
    free(requests);
}

static void pending(const char *name, bool is_synchronous) {
    int count = setting("FERRY_TEST_COUNT", 1000), **buffers = allocate(HOST, count * sizeof *buffers);
    int *data = sequence(DEVICE, count * WORDS, 0, rank == 0);
    for (int i = 0; i < count; i++) buffers[i] = data + i * WORDS;
    shift_ring_between(DEVICE, DEVICE, BYTES);
    usage idle = measure_usage();
    cost before = spent();
    send_all(buffers, count, is_synchronous, false);
    print_cost(name, before, count);
    print_growth(name, idle, measure_usage());
    EXPECT_SEQUENCE(data, count * WORDS, 0, 1);
    release(DEVICE, data);
    free(buffers);
}

static void pending_sends(void) { pending("pending", true); }
static void buffered_sends(void) { pending("buffered", false); }

/* Both ranks start every send before either posts a receive. The messages are too long to be eager, and overlap. */
static void pending_each_way(void) {
    enum { INTS = 2 * KIB, PLACES = 1000 };
    const int count = setting("FERRY_TEST_COUNT", 1000);
    int *out = sequence(DEVICE, INTS + PLACES, rank, 1), *in = sequence(DEVICE, INTS * PLACES, 0, 0);
    MPI_Request *requests = allocate(HOST, 2 * count * sizeof *requests);
    shift_ring_between(DEVICE, DEVICE, INTS * sizeof(int));
    usage idle = measure_usage();
    cost before = spent();
    for (int i = 0; i < count; i++) MPI_Isend(out + i % PLACES, INTS, MPI_INT, next, 0, WORLD, &requests[i]);
    MPI_Barrier(WORLD);
    for (int i = 0; i < count; i++)
        MPI_Irecv(in + i % PLACES * INTS, INTS, MPI_INT, previous, 0, WORLD, &requests[count + i]);
    MPI_Waitall(2 * count, requests, MPI_STATUSES_IGNORE);
    print_cost("each_way", before, 2 * count);
    print_growth("each_way", idle, measure_usage());
    for (int i = 0; i < PLACES; i++) EXPECT_SEQUENCE(in + i * INTS, INTS, previous + i, 1);
}

static void live_allocations(void) {
    int count = setting("FERRY_TEST_COUNT", 1000), **buffers = allocate(HOST, count * sizeof *buffers);
    shift_ring_between(DEVICE, DEVICE, BYTES);
    open_signals(WORLD);
    keep_house();
    usage idle = measure_usage();
    int *received = sequence(DEVICE, count * WORDS, 0, 0);
    for (int i = 0; i < count; i++) buffers[i] = rank == 0 ? sequence(DEVICE, WORDS, i * WORDS, 1) : received + i * WORDS;
    usage allocated = measure_usage();
    for (int pass = 0; pass < 2; pass++) {
        cost before = spent();
        for (int i = 0; i < count; i += BATCH) send_all(buffers + i, count - i < BATCH ? count - i : BATCH, true, true);
        print_cost(pass ? "live" : "first_use", before, count);
        if (rank == 1) EXPECT_SEQUENCE(received, count * WORDS, 0, 1);
        fill(received, count * BYTES, pass);
    }
    print_growth("live", allocated, measure_usage());
    for (int i = 0; i < count && rank == 0; i++) release(DEVICE, buffers[i]);
    release(DEVICE, received);
    keep_house();
    print_growth("freed", idle, measure_usage());
    free(buffers);
}

/* Every rank sends batches to the `peers` ranks after it, in turn. */
static void exchange(const char *name, int peers, usage idle) {
    enum { ROUNDS = 4 };
    int *out = sequence(DEVICE, BATCH * WORDS, rank, 1), *in = allocate(DEVICE, BATCH * BYTES), expected[BATCH * WORDS];
    cost before = {0};
    for (int round = -1; round < ROUNDS; round++) {
        if (round == 0) before = spent();
        MPI_Request requests[2 * BATCH];
        for (int i = 0; i < BATCH; i++) {
            int distance = 1 + i % peers, from = (rank + ranks - distance) % ranks;
            int piece = (i + ROUNDS + round) % BATCH * WORDS;
            MPI_Irecv(in + i * WORDS, WORDS, MPI_INT, from, 0, WORLD, &requests[2 * i]);
            MPI_Issend(out + piece, WORDS, MPI_INT, (rank + distance) % ranks, 0, WORLD, &requests[2 * i + 1]);
            for (int word = 0; word < WORDS; word++) expected[i * WORDS + word] = from + piece + word;
        }
        MPI_Waitall(LENGTH(requests), requests, MPI_STATUSES_IGNORE);
        EXPECT_BYTES(in, expected, sizeof expected);
    }
    print_cost(name, before, (long)ROUNDS * BATCH * ranks);
    print_growth(name, idle, measure_usage());
    release(DEVICE, out), release(DEVICE, in);
}

static void many_ranks(void) {
    usage idle = measure_usage();
    exchange("ring", 1, idle);
    exchange("all", ranks - 1, idle);
}

CASES(CASE(pending_sends), CASE(buffered_sends), CASE(pending_each_way), CASE(live_allocations), CASE(many_ranks))
