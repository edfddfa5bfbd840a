/* What must happen while a rank is outside MPI. Ranks 0 and 1 take part, and in one case rank 2. */
#include "signals.h"

static const size_t SIZES[] = {8, 2000, 70000, 4 * MIB};

/* A rank that has just been busy may be the one that issues copies. */
static void ping_pong(void *data, int rounds) {
    for (int i = 0; rank < 2 && i < 2 * rounds; i++) {
        if (i % 2 == rank) MPI_Send(data, 8, MPI_BYTE, !rank, 9, WORLD);
        else MPI_Recv(data, 8, MPI_BYTE, !rank, 9, WORLD, MPI_STATUS_IGNORE);
    }
}

/* The sender starts `count` sends and makes no MPI call until all have been received. */
static void arrives_without_sender(int sender, memory_kind from, memory_kind to, size_t bytes, int count) {
    STEP("%d of %zu bytes from rank %d, %s to %s", count, bytes, sender, kind_name(from), kind_name(to));
    memory_kind kind = rank == sender ? from : to;
    char *data = filled(kind, count * bytes, rank);
    if (rank == sender) {
        MPI_Request requests[count];
        for (int i = 0; i < count; i++)
            MPI_Isend(data + i * bytes, (int)bytes, MPI_BYTE, !rank, 0, WORLD, &requests[i]);
        sleep_outside_mpi();
        MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    } else if (rank < 2) {
        for (int i = 0; i < count; i++)
            MPI_Recv(data + i * bytes, (int)bytes, MPI_BYTE, sender, 0, WORLD, MPI_STATUS_IGNORE);
        EXPECT_PATTERN(data, count * bytes, sender);
        wake_peer();
    }
    MPI_Barrier(WORLD);
    release(kind, data);
}

/* The receiver matches the message and makes no MPI call until the send has completed. */
static void completes_without_receiver(int sender, size_t bytes) {
    STEP("%zu bytes from rank %d", bytes, sender);
    void *data = filled(DEVICE, bytes, rank);
    if (rank == sender) {
        MPI_Ssend(data, (int)bytes, MPI_BYTE, !rank, 0, WORLD);
        fill(data, bytes, 99);
        wake_peer();
    } else if (rank < 2) {
        MPI_Request request;
        MPI_Probe(sender, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(data, (int)bytes, MPI_BYTE, sender, 0, WORLD, &request);
        sleep_outside_mpi();
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        EXPECT_PATTERN(data, bytes, sender);
    }
    MPI_Barrier(WORLD);
    release(DEVICE, data);
}

static void sender_is_away(void) {
    open_signals(WORLD);
    void *ball = allocate(DEVICE, 8);
    for (int i = 0; i < 2 * LENGTH(SIZES); i++) {
        arrives_without_sender(i % 2, DEVICE, DEVICE, SIZES[i / 2], 3);
        ping_pong(ball, 20);
    }
}

static void receiver_is_away(void) {
    open_signals(WORLD);
    void *ball = allocate(DEVICE, 8);
    for (int i = 0; i < 2 * LENGTH(SIZES); i++) {
        completes_without_receiver(i % 2, SIZES[i / 2]);
        ping_pong(ball, 20);
    }
}

static void small_isend_needs_no_further_call(void) {
    open_signals(WORLD);
    for (int sender = 0; sender < 2; sender++) {
        arrives_without_sender(sender, DEVICE, DEVICE, 64, 20);
        arrives_without_sender(sender, DEVICE, HOST, 64, 3);
        arrives_without_sender(sender, HOST, DEVICE, 64, 3);
        arrives_without_sender(sender, POOL, DEVICE, 64, 3);
    }
}

/* Rank 1 matches more long messages than rank 0 has staging memory for, and stays away until rank 2 has got one. */
static void absent_rank_delays_no_other(void) {
    enum { LONG = 24 };
    const size_t bytes = 3 * MIB;
    open_signals(WORLD);
    char *data = filled(DEVICE, LONG * bytes, rank);
    MPI_Request requests[LONG];
    if (rank == 0) {
        for (int i = 0; i < LONG; i++) MPI_Isend(data + i * bytes, (int)bytes, MPI_BYTE, 1, i, WORLD, &requests[i]);
        MPI_Recv(NULL, 0, MPI_BYTE, 1, LONG, WORLD, MPI_STATUS_IGNORE);
        for (int poll = 0; poll < 200; poll++) MPI_Iprobe(1, 0, WORLD, &(int){0}, MPI_STATUS_IGNORE), usleep(100);
        MPI_Ssend(data, (int)bytes, MPI_BYTE, 2, 0, WORLD);
        wake_peer();
    } else if (rank == 1) {
        MPI_Probe(0, LONG - 1, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < LONG; i++) MPI_Irecv(data + i * bytes, (int)bytes, MPI_BYTE, 0, i, WORLD, &requests[i]);
        MPI_Send(NULL, 0, MPI_BYTE, 0, LONG, WORLD);
        sleep_outside_mpi();
    } else {
        MPI_Recv(data, (int)bytes, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
    }
    if (rank < 2) MPI_Waitall(LONG, requests, MPI_STATUSES_IGNORE);
    EXPECT_PATTERN(data, rank < 2 ? LONG * bytes : bytes, 0);
    release(DEVICE, data);
}

/* A kernel that stayed would hang the synchronise, and polling that kept launching would show in the stats. */
static void idle_job(void) {
    open_signals(WORLD);
    void *data = allocate(DEVICE, 8);
    MPI_Request unmatched;
    MPI_Irecv(allocate(DEVICE, 8), 8, MPI_BYTE, previous, 1, WORLD, &unmatched);
    ping_pong(data, 5);
    for (int poll = 0, done; poll < 500; poll++) {
        if (poll % 10 == 0 && has_gpu()) GPU(DeviceSynchronize);
        MPI_Test(&unmatched, &done, MPI_STATUS_IGNORE);
        EXPECT(!done);
    }
    MPI_Cancel(&unmatched);
    MPI_Wait(&unmatched, MPI_STATUS_IGNORE);
}

CASES(CASE(sender_is_away), CASE(receiver_is_away), CASE(small_isend_needs_no_further_call), CASE(idle_job),
      CASE(absent_rank_delays_no_other))
