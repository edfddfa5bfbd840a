/* Long messages between the two halves of a job, which tests put on different hosts. */
#include "harness.h"

static int opposite(void) { return (rank + ranks / 2) % ranks; }

static void exchange(int peer, memory_kind from, memory_kind to, size_t bytes, MPI_Comm comm) {
    STEP("%zu bytes, %s to %s", bytes, kind_name(from), kind_name(to));
    uint8_t *out = filled(from, bytes, rank), *in = filled(to, bytes + 64, 99);
    MPI_Status status;
    MPI_Sendrecv(out, (int)bytes, MPI_BYTE, peer, 5, in, (int)bytes + 64, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, comm,
                 &status);
    EXPECT(status.MPI_SOURCE == peer && status.MPI_TAG == 5 && (size_t)received_bytes(&status) == bytes);
    uint8_t *expected = new_pattern(bytes + 64, 99);
    write_pattern(expected, bytes, peer);
    EXPECT_BYTES(in, expected, bytes + 64);
    free(expected);
    release(from, out);
    release(to, in);
}

/* 4 MiB each way within the host, and 8 MiB each way across the link. */
static void near_and_far(void) {
    exchange(rank ^ 1, DEVICE, DEVICE, 4 * MIB, WORLD);
    MPI_Barrier(WORLD);
    exchange(opposite(), DEVICE, DEVICE, 8 * MIB, WORLD);
}

static void every_size_and_kind(void) {
    static const memory_kind PAIRS[][2] = {{DEVICE, DEVICE}, {DEVICE, HOST}, {HOST, DEVICE}, {MANAGED, POOL}};
    static const size_t SIZES[] = {1, 300, 3001, 20000, 100001, 600001, 9 * MIB + 1};
    for (int pair = 0; pair < LENGTH(PAIRS); pair++)
        for (int i = 0; i < LENGTH(SIZES); i++) exchange(opposite(), PAIRS[pair][0], PAIRS[pair][1], SIZES[i], WORLD);
}

static void host_only(void) { exchange(opposite(), HOST, HOST, 4 * MIB, WORLD); }

static void may_be_overtaken(void) {
    MPI_Comm comm = new_overtaking_world();
    exchange(opposite(), DEVICE, DEVICE, 2 * MIB, comm);
    MPI_Comm_free(&comm);
}

/* More messages than there are pipelines, between every pair. The receives are posted last first, on a communicator that is
 * freed while they are under way. */
static void many_at_once(void) {
    enum { EACH = 5, BYTES = 700001 };
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    int count = EACH * ranks;
    uint8_t *out[count], *in[count];
    MPI_Request requests[2 * count];
    for (int i = 0; i < count; i++) {
        out[i] = filled(DEVICE, BYTES, rank * count + i);
        in[i] = allocate(DEVICE, BYTES);
        MPI_Isend(out[i], BYTES, MPI_BYTE, i / EACH, i % EACH, comm, &requests[i]);
    }
    for (int i = count; i--;) MPI_Irecv(in[i], BYTES, MPI_BYTE, i / EACH, i % EACH, comm, &requests[count + i]);
    MPI_Comm_free(&comm);
    MPI_Waitall(2 * count, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < count; i++) {
        EXPECT_PATTERN(in[i], BYTES, i / EACH * count + rank * EACH + i % EACH);
        release(DEVICE, out[i]);
        release(DEVICE, in[i]);
    }
}

/* Every other KiB of a device buffer arrives as plain bytes, and goes back into the gaps. */
static void strided(void) {
    enum { BLOCKS = 1500 };
    MPI_Datatype type;
    MPI_Type_vector(BLOCKS, KIB, 2 * KIB, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    uint8_t *spread = filled(DEVICE, 2 * BLOCKS * KIB, rank), *packed = allocate(HOST, BLOCKS * KIB);
    int peer = opposite();
    MPI_Sendrecv(spread, 1, type, peer, 0, packed, BLOCKS * KIB, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv(packed, BLOCKS * KIB, MPI_BYTE, peer, 0, spread + KIB, 1, type, peer, 0, WORLD, MPI_STATUS_IGNORE);
    uint8_t *expected = new_pattern(2 * BLOCKS * KIB, rank);
    for (size_t at = 0; at < 2 * BLOCKS * KIB; at += 2 * KIB) memcpy(expected + at + KIB, expected + at, KIB);
    EXPECT_BYTES(spread, expected, 2 * BLOCKS * KIB);
    MPI_Type_free(&type);
}

static void too_long(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (memory_kind from = HOST; from <= DEVICE; from++) {
        uint8_t *out = filled(from, 3 * MIB, rank), *in = filled(DEVICE, 3 * MIB, 99);
        MPI_Request send;
        MPI_Isend(out, 3 * MIB, MPI_BYTE, opposite(), 0, WORLD, &send);
        EXPECT_EQ(MPI_Recv(in, 2 * MIB, MPI_BYTE, opposite(), 0, WORLD, MPI_STATUS_IGNORE), MPI_ERR_TRUNCATE);
        EXPECT_EQ(MPI_Wait(&send, MPI_STATUS_IGNORE), MPI_SUCCESS);
        uint8_t *expected = new_pattern(3 * MIB, 99);
        write_pattern(expected, 2 * MIB, opposite());
        EXPECT_BYTES(in, expected, 3 * MIB);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* Rank 0's message is longer than its allocation, so a copy fails. Both ends must hear of it. */
static void send_fails(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    uint8_t *buffer = allocate(DEVICE, rank == 0 ? 3 * MIB : 8 * MIB);
    if (rank == 0) EXPECT(MPI_Send(buffer, 8 * MIB, MPI_BYTE, opposite(), 0, WORLD) != MPI_SUCCESS);
    if (opposite() == 0) EXPECT(MPI_Recv(buffer, 8 * MIB, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

CASES(CASE(near_and_far), CASE(every_size_and_kind), CASE(host_only), CASE(may_be_overtaken), CASE(many_at_once),
      CASE(strided), CASE(too_long), CASE(send_fails))
