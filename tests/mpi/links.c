/* One long collective, for the emulator to count what each link carries. FERRY_TEST_COUNT is the ints of one rank's block.
 * Between hosts, rank 0 prints what its network interface has sent and received meanwhile. */
#include "forms.h"
#include "usage.h"

static int count, *in, *out;
static long bytes_before;

static long network_bytes(void) {
    FILE *table = fopen("/proc/net/dev", "r");
    long total = 0, received, sent;
    for (char line[512], name[32]; fgets(line, sizeof line, table);)
        if (sscanf(line, " %31[^:]: %ld %*d %*d %*d %*d %*d %*d %*d %ld", name, &received, &sent) == 3 && strcmp(name, "lo"))
            total += received + sent;
    fclose(table);
    return total;
}

/* Element i of a rank's input is 1000 * rank + i. */
#define RUN(Name, name, ...)                                                                             \
    do {                                                                                                 \
        const form form = setting("FERRY_TEST_FORM", BLOCKING);                                          \
        MPI_Comm comm = chosen_world();                                                                  \
        MPI_Request pending, *request = &pending;                                                        \
        watch_order(DEVICE, in, ranks * count * sizeof *in), watch_order(DEVICE, out, ranks * count * sizeof *out); \
        MPI_Barrier(WORLD);                                                                              \
        bytes_before = network_bytes();                                                                  \
        MPI_Barrier(WORLD);                                                                              \
        begin_order();                                                                                   \
        IN_FORM(Name, name, __VA_ARGS__);                                                                \
        complete_form(form, request);                                                                    \
        end_order();                                                                                     \
        MPI_Barrier(WORLD);                                                                              \
        if (rank == 0) printf(#name "_network_bytes=%ld\n", network_bytes() - bytes_before);             \
    } while (0)

static int prepare(void) {
    count = (int)setting("FERRY_TEST_COUNT", 1 << 16);
    in = sequence(DEVICE, ranks * count, 1000 * rank, 1), out = sequence(DEVICE, ranks * count, -1, 0);
    return (int)setting("FERRY_TEST_ROOT", 1);
}

static int sum_of_firsts(int contributors) { return 1000 * contributors * (contributors - 1) / 2; }

static void expect_blocks(int first) {
    for (int sender = 0; sender < ranks; sender++) EXPECT_SEQUENCE(out + sender * count, count, 1000 * sender + first, 1);
}

static void allreduce(void) {
    prepare();
    RUN(Allreduce, allreduce, in, out, ranks * count, MPI_INT, MPI_SUM);
    EXPECT_SEQUENCE(out, ranks * count, sum_of_firsts(ranks), ranks);
}

static void allreduce_in_place(void) {
    prepare();
    RUN(Allreduce, allreduce, MPI_IN_PLACE, in, ranks * count, MPI_INT, MPI_SUM);
    EXPECT_SEQUENCE(in, ranks * count, sum_of_firsts(ranks), ranks);
}

static void reduce(void) {
    const int root = prepare();
    RUN(Reduce, reduce, in, out, ranks * count, MPI_INT, MPI_SUM, root);
    EXPECT_SEQUENCE(out, ranks * count, rank == root ? sum_of_firsts(ranks) : -1, rank == root ? ranks : 0);
}

static void reduce_scatter(void) {
    prepare();
    RUN(Reduce_scatter_block, reduce_scatter_block, in, out, count, MPI_INT, MPI_SUM);
    EXPECT_SEQUENCE(out, count, sum_of_firsts(ranks) + ranks * rank * count, ranks);
}

static void scan(void) {
    prepare();
    RUN(Scan, scan, in, out, ranks * count, MPI_INT, MPI_SUM);
    EXPECT_SEQUENCE(out, ranks * count, sum_of_firsts(rank + 1), rank + 1);
}

static void bcast(void) {
    const int root = prepare();
    RUN(Bcast, bcast, in, ranks * count, MPI_INT, root);
    EXPECT_SEQUENCE(in, ranks * count, 1000 * root, 1);
}

static void allgather(void) {
    prepare();
    RUN(Allgather, allgather, in, count, MPI_INT, out, count, MPI_INT);
    expect_blocks(0);
}

static void alltoall(void) {
    prepare();
    RUN(Alltoall, alltoall, in, count, MPI_INT, out, count, MPI_INT);
    expect_blocks(rank * count);
}

static void gather(void) {
    const int root = prepare();
    RUN(Gather, gather, in, count, MPI_INT, out, count, MPI_INT, root);
    if (rank == root) expect_blocks(0);
}

static void scatter(void) {
    const int root = prepare();
    RUN(Scatter, scatter, in, count, MPI_INT, out, count, MPI_INT, root);
    EXPECT_SEQUENCE(out, count, 1000 * root + rank * count, 1);
}

/* Each start finds new contents, and two a new allocation at an old address: of a copy, then of a reduction. */
static void restarts(void) {
    MPI_Request requests[2];
    int *const sums = sequence(DEVICE, 1, 0, 0);
    prepare();
    MPI_Alltoall_init(in, count, MPI_INT, out, count, MPI_INT, WORLD, MPI_INFO_NULL, requests);
    MPI_Allreduce_init(out, sums, 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, requests + 1);
    for (int start = 0; start < 20; start++) {
        int *contents = sequence(HOST, ranks * count, 1000 * rank + start, 1), *const old = in;
        if (start == 10) release(DEVICE, in), in = allocate(DEVICE, ranks * count * sizeof *in);
        EXPECT(in == old);
        if (start == 15) {
            release(DEVICE, sums);
            EXPECT(allocate(DEVICE, sizeof *sums) == sums);
        }
        upload(in, contents, ranks * count * sizeof *in);
        for (int i = 0; i < 2; i++) MPI_Start(requests + i), MPI_Wait(requests + i, MPI_STATUS_IGNORE);
        expect_blocks(rank * count + start);
        EXPECT_SEQUENCE(sums, 1, count * ranks * (ranks - 1) / 2 + ranks * start, 0);
        free(contents);
    }
    MPI_Request_free(requests), MPI_Request_free(requests + 1);
}

CASES(CASE(allreduce), CASE(allreduce_in_place), CASE(reduce), CASE(reduce_scatter), CASE(scan), CASE(bcast),
      CASE(allgather), CASE(alltoall), CASE(gather), CASE(scatter), CASE(restarts))
