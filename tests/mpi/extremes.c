/* Odd addresses, short receives, and messages that are very long or very many. */
#include "harness.h"

enum { UNTOUCHED = 55 };

static const struct {
    memory_kind from, to;
} ENDS[] = {{DEVICE, DEVICE}, {HOST, DEVICE}, {DEVICE, HOST}};

/* A message of each pair of offsets goes into a slot of its own, and the bytes around it stay. */
static void every_offset(memory_kind from, memory_kind to, size_t bytes, int offset_step) {
    enum { OFFSETS = 17 };
    STEP("%zu bytes, %s to %s", bytes, kind_name(from), kind_name(to));
    size_t slot = (bytes + 2 * OFFSETS + 15) / 16 * 16, side = (OFFSETS + offset_step - 1) / offset_step;
    size_t total = side * side * slot, at = 0;
    uint8_t *out = filled(from, slot, rank), *in = filled(to, total, UNTOUCHED);
    uint8_t *sent = new_pattern(slot, previous), *expected = new_pattern(total, UNTOUCHED);
    MPI_Request requests[2 * OFFSETS * OFFSETS];
    int started = 0;
    for (int source = 0; source < OFFSETS; source += offset_step) {
        for (int target = 0; target < OFFSETS; target += offset_step, at += slot) {
            MPI_Irecv(in + at + target, (int)bytes, MPI_BYTE, previous, 0, WORLD, &requests[started++]);
            MPI_Isend(out + source, (int)bytes, MPI_BYTE, next, 0, WORLD, &requests[started++]);
            memcpy(expected + at + target, sent + source, bytes);
        }
    }
    MPI_Waitall(started, requests, MPI_STATUSES_IGNORE);
    EXPECT_BYTES(in, expected, total);
    release(from, out);
    release(to, in);
    free(sent);
    free(expected);
}

static void any_alignment(void) {
    static const size_t sizes[] = {1, 3, 15, 16, 33, 1027};
    for (int i = 0; i < LENGTH(sizes); i++) every_offset(DEVICE, DEVICE, sizes[i], 1);
    for (int ends = 0; ends < LENGTH(ENDS); ends++) {
        every_offset(ENDS[ends].from, ENDS[ends].to, 21, 3);
        every_offset(ENDS[ends].from, ENDS[ends].to, 70001, 3);
        every_offset(ENDS[ends].from, ENDS[ends].to, MIB + 7, 7);
    }
}

/* The receive's allocation could hold the whole message, so an overrun shows as changed guard bytes. */
static void truncate_one(memory_kind from, memory_kind to, int distance, size_t bytes, size_t room, bool posted) {
    enum { GUARD = 64 };
    STEP("%zu bytes into %zu, %s to %s, distance %d, posted first: %d", bytes, room, kind_name(from), kind_name(to),
         distance, posted);
    int target = distance ? next : rank, source = distance ? previous : rank, error_class;
    uint8_t *out = filled(from, bytes, rank), *in = filled(to, bytes + 2 * GUARD, UNTOUCHED);
    MPI_Request send, receive;
    if (posted) MPI_Irecv(in + GUARD, (int)room, MPI_BYTE, source, 0, WORLD, &receive);
    MPI_Barrier(WORLD);
    MPI_Isend(out, (int)bytes, MPI_BYTE, target, 0, WORLD, &send);
    if (!posted) {
        MPI_Probe(source, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(in + GUARD, (int)room, MPI_BYTE, source, 0, WORLD, &receive);
    }
    MPI_Error_class(MPI_Wait(&receive, MPI_STATUS_IGNORE), &error_class);
    EXPECT_EQ(error_class, MPI_ERR_TRUNCATE);
    EXPECT_EQ(MPI_Wait(&send, MPI_STATUS_IGNORE), MPI_SUCCESS);
    MPI_Barrier(WORLD);
    uint8_t *expected = new_pattern(bytes + 2 * GUARD, UNTOUCHED);
    write_pattern(expected + GUARD, room, source);
    EXPECT_BYTES(in, expected, bytes + 2 * GUARD);
    free(expected);
    release(from, out);
    release(to, in);
}

static void truncation(void) {
    static const struct {
        size_t bytes, room;
    } lengths[] = {{8, 5}, {2000, 1999}, {2000, 0}, {50000, 100}, {MIB, MIB - 1}, {3 * MIB, 70001}, {MIB, 0}};
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int ends = 0; ends < LENGTH(ENDS); ends++)
        for (int i = 0; i < LENGTH(lengths); i++)
            for (int way = 0; way < 4; way++)
                truncate_one(ENDS[ends].from, ENDS[ends].to, way / 2, lengths[i].bytes, lengths[i].room, way % 2);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    shift_ring_between(DEVICE, DEVICE, MIB);
}

/* These come before any other device message of their job. */
static void truncation_of_first_messages(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    truncate_one(DEVICE, DEVICE, 1, 2000, 1999, rank == 0);
    truncate_one(DEVICE, DEVICE, 0, 800, 0, rank == 0);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* 4 GiB and 1 MiB from rank 0 to rank 1. Windows that straddle every multiple of 256 MiB are checked, and the end. */
static void past_four_gib(void) {
    size_t bytes = 4 * GIB + MIB, window = 64 * KIB;
    if (rank > 1) return;
    char *data = allocate(DEVICE, bytes + window);
    size_t starts[18] = {0, bytes - window};
    for (int i = 2; i < LENGTH(starts); i++) starts[i] = (i - 1) * 256 * MIB - window / 2;
    fill(data + bytes, window, UNTOUCHED + rank);
    if (rank == 0) {
        for (int i = 0; i < LENGTH(starts); i++) fill(data + starts[i], window, i);
        MPI_Send(data, (int)(bytes / sizeof(double)), MPI_DOUBLE, 1, 0, WORLD);
    } else {
        MPI_Status status;
        MPI_Recv(data, (int)(bytes / sizeof(double)), MPI_DOUBLE, 0, 0, WORLD, &status);
        EXPECT_EQ(received_bytes(&status), bytes);
        for (int i = 0; i < LENGTH(starts); i++) EXPECT_PATTERN(data + starts[i], window, i);
    }
    EXPECT_PATTERN(data + bytes, window, UNTOUCHED + rank);
    release(DEVICE, data);
}

/* Every rank starts all its sends, to every rank, before any receive is posted. Each batch is over 64 MiB. */
static void flood(memory_kind kind, int messages, size_t bytes) {
    STEP("%d messages of %zu bytes, %s", messages, bytes, kind_name(kind));
    int each = messages / ranks;
    char *out = filled(kind, each * bytes, rank), *in = allocate(kind, each * bytes);
    MPI_Request *sends = allocate(HOST, messages * sizeof *sends), *receives = allocate(HOST, each * sizeof *receives);
    for (int i = 0; i < each * ranks; i++)
        MPI_Isend(out + i / ranks * bytes, (int)bytes, MPI_BYTE, i % ranks, 0, WORLD, &sends[i]);
    MPI_Barrier(WORLD);
    for (int from = 0; from < ranks; from++) {
        for (int i = 0; i < each; i++) MPI_Irecv(in + i * bytes, (int)bytes, MPI_BYTE, from, 0, WORLD, &receives[i]);
        MPI_Waitall(each, receives, MPI_STATUSES_IGNORE);
        EXPECT_PATTERN(in, each * bytes, from);
    }
    MPI_Waitall(each * ranks, sends, MPI_STATUSES_IGNORE);
    release(kind, out);
    release(kind, in);
    free(sends);
    free(receives);
}

static void many_pending_messages(void) {
    flood(DEVICE, 18000, 4000);
    flood(POOL, 72, MIB);
}

CASES(CASE(any_alignment), CASE(truncation), CASE(truncation_of_first_messages), CASE(past_four_gib),
      CASE(many_pending_messages))
