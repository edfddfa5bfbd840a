/* MPI_Session_finalize waits for no other rank, so any may be gone first. A job runs one case. */
#include "session.h"
#include "signals.h"

static void sender_leaves_first(void) {
    static const int sizes[] = {8, 200, 3000};
    void *data = filled(DEVICE, 3000, rank);
    if (rank == 1) sleep_outside_mpi();
    for (int i = 0; i < LENGTH(sizes); i++) {
        if (rank == 0) MPI_Send(data, sizes[i], MPI_BYTE, 1, 0, pair);
        else MPI_Recv(data, sizes[i], MPI_BYTE, 0, 0, pair, MPI_STATUS_IGNORE);
        EXPECT_PATTERN(data, sizes[i], 0);
    }
    leave();
    if (rank == 0) wake_peer();
}

static void receiver_leaves_first(void) {
    void *data = filled(DEVICE, 2 * MIB, rank);
    if (rank == 0) {
        MPI_Request request;
        MPI_Isend(data, 2 * MIB, MPI_BYTE, 1, 0, pair, &request);
        sleep_outside_mpi();
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        MPI_Recv(data, 2 * MIB, MPI_BYTE, 0, 0, pair, MPI_STATUS_IGNORE);
    }
    leave();
    if (rank == 1) wake_peer();
    EXPECT_PATTERN(data, 2 * MIB, 0);
}

static void sum_in(int *numbers, MPI_Request *request) {
    MPI_Iallreduce(MPI_IN_PLACE, numbers, 100, MPI_INT, MPI_SUM, pair, request);
}

/* Rank 0 reduces for both, and is gone before rank 1 has ever looked at its segment. */
static void issuer_leaves_first(void) {
    MPI_Request request;
    /* The first collective finds the control blocks, without which rank 1 could not post at once. */
    sum_in(sequence(HOST, 100, 0, 0), &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < 3; i++) MPI_Barrier(pair);
    int *numbers = sequence(DEVICE, 100, rank, 1);
    if (rank == 0) sleep_outside_mpi();
    sum_in(numbers, &request);
    if (rank == 1) wake_peer(), sleep_outside_mpi();
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT_SEQUENCE(numbers, 100, 1, 2);
    release(DEVICE, numbers);
    leave();
    if (rank == 0) wake_peer();
}

/* In a tree, some rank can finish a reduction without the root. It must not leave ferry's own exchange half done. */
static void reduce_to_late_root(bool is_persistent) {
    MPI_Request request;
    /* On a new communicator, a first send to a rank that has gone never completes. */
    MPI_Comm_free(&pair);
    join("tree");
    MPI_Comm_size(pair, &ranks);
    const memory_kind kind = rank == 0 ? DEVICE : HOST;
    int *in = sequence(kind, 10, rank, 1), *out = sequence(kind, 10, 0, 0);
    if (rank == 0) sleep(2);
    if (is_persistent) {
        MPI_Reduce_init(in, out, 10, MPI_INT, MPI_SUM, 0, pair, MPI_INFO_NULL, &request);
        MPI_Start(&request);
    } else {
        MPI_Ireduce(in, out, 10, MPI_INT, MPI_SUM, 0, pair, &request);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (is_persistent) MPI_Request_free(&request);
    if (rank == 0) EXPECT_SEQUENCE(out, 10, ranks * (ranks - 1) / 2, ranks);
    leave();
}

static void leaf_leaves_first(void) { reduce_to_late_root(false); }

static void persistent_leaf_leaves_first(void) { reduce_to_late_root(true); }

/* Open MPI unloads its components in between. Whatever is mapped then keeps them from coming back at their old addresses. */
static void second_start(void) {
    for (int start = 0; start < 2; start++) {
        int *out = sequence(DEVICE, MIB, rank, 1), *in = sequence(DEVICE, MIB, 0, 0);
        MPI_Sendrecv(out, MIB, MPI_INT, 1 - rank, 0, in, MIB, MPI_INT, 1 - rank, 0, pair, MPI_STATUS_IGNORE);
        EXPECT_SEQUENCE(in, MIB, 1 - rank, 1);
        MPI_Allreduce(out, in, MIB, MPI_INT, MPI_SUM, pair);
        EXPECT_SEQUENCE(in, MIB, 1, 2);
        MPI_Barrier(pair);
        leave();
        for (int i = 0; i < 500; i++) mmap(NULL, 32 * KIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (start == 0) enter();
    }
}

/* The tool interface keeps Open MPI's frameworks open in between. */
static void second_start_under_tools(void) {
    MPI_T_init_thread(MPI_THREAD_SINGLE, &(int){0});
    second_start();
    MPI_T_finalize();
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(sender_leaves_first), CASE(receiver_leaves_first),
                                      CASE(issuer_leaves_first), CASE(leaf_leaves_first),
                                      CASE(persistent_leaf_leaves_first), CASE(second_start),
                                      CASE(second_start_under_tools)};
    if (argc < 2) return run_cases(cases, LENGTH(cases), argc, argv);
    enter();
    open_signals(pair);
    /* By now ob1 knows the communicator at both ends, and sends its usual headers. */
    MPI_Barrier(pair);
    current_case = argv[1];
    find_case(cases, LENGTH(cases), argv[1])->run();
    if (rank == 0) printf("ok %s\n", current_case);
}
