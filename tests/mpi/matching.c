/* Device messages match, and are described, exactly as host messages are. */
#include "harness.h"

/* Either side of the sizes at which Open MPI changes protocol, in an order that lets a small one overtake. */
static const size_t SIZES[] = {MIB, 1, 40000, 0, 257, 4097, 8, 300000, 4000, 256};
enum { SIZE_COUNT = LENGTH(SIZES), SLOT = MIB + 64, UNTOUCHED = 77 };

/* Checks a slot that held the pattern UNTOUCHED and then received a message. */
static void expect_message(const void *slot, const MPI_Status *status, int source, int tag, size_t bytes, int seed) {
    EXPECT_EQ(status->MPI_SOURCE, source);
    EXPECT_EQ(status->MPI_TAG, tag);
    EXPECT_EQ(received_bytes(status), bytes);
    uint8_t *expected = new_pattern(SLOT, UNTOUCHED);
    write_pattern(expected, bytes, seed);
    EXPECT_BYTES(slot, expected, SLOT);
    free(expected);
}

/* One message of each size, all under way to one rank. Message i has the seed 100 * sender + i. */
typedef struct {
    void *data[SIZE_COUNT];
    memory_kind kinds[SIZE_COUNT];
    MPI_Request requests[SIZE_COUNT];
} volley;

static int seed_of(int sender, int i) { return 100 * (sender + 1) + i; }

static volley send_volley(int to, int tag_step, bool mix_kinds, MPI_Comm comm) {
    volley sent;
    for (int i = 0; i < SIZE_COUNT; i++) {
        sent.kinds[i] = mix_kinds && i % 2 ? i / 2 % KINDS : DEVICE;
        sent.data[i] = filled(sent.kinds[i], SIZES[i], seed_of(rank, i));
    }
    for (int i = 0; i < SIZE_COUNT; i++)
        MPI_Isend(sent.data[i], (int)SIZES[i], MPI_BYTE, to, i * tag_step, comm, &sent.requests[i]);
    return sent;
}

static void finish_volley(volley *sent) {
    MPI_Waitall(SIZE_COUNT, sent->requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < SIZE_COUNT; i++) release(sent->kinds[i], sent->data[i]);
}

static void receive_in_order(bool receives_first, int turn) {
    void *slots[SIZE_COUNT];
    MPI_Request requests[SIZE_COUNT];
    MPI_Status statuses[SIZE_COUNT];
    volley sent;
    for (int i = 0; i < SIZE_COUNT; i++) slots[i] = filled((i + turn) % KINDS, SLOT, UNTOUCHED);
    for (int phase = 0; phase < 2; phase++) {
        if (phase == receives_first) sent = send_volley(next, 0, true, WORLD);
        else
            for (int i = 0; i < SIZE_COUNT; i++) MPI_Irecv(slots[i], SLOT, MPI_BYTE, previous, 0, WORLD, &requests[i]);
        MPI_Barrier(WORLD);
    }
    MPI_Waitall(SIZE_COUNT, requests, statuses);
    for (int i = 0; i < SIZE_COUNT; i++) {
        memory_kind kind = (i + turn) % KINDS;
        STEP("message %d, %s to %s, receives first: %d", i, kind_name(sent.kinds[i]), kind_name(kind), receives_first);
        expect_message(slots[i], &statuses[i], previous, 0, SIZES[i], seed_of(previous, i));
        release(kind, slots[i]);
    }
    finish_volley(&sent);
}

static void order_across_sizes_and_kinds(void) {
    for (int turn = 0; turn < KINDS; turn++) {
        receive_in_order(true, turn);
        receive_in_order(false, turn);
    }
}

/* Receives one message into a fresh device slot, and checks that it is message `i` of a volley with tags. */
static void receive_numbered(int source, int i, MPI_Comm comm, int sender) {
    STEP("message %d", i);
    void *slot = filled(DEVICE, SLOT, UNTOUCHED);
    MPI_Status status;
    MPI_Recv(slot, SLOT, MPI_BYTE, source, i, comm, &status);
    expect_message(slot, &status, source, i, SIZES[i], seed_of(sender, i));
    release(DEVICE, slot);
}

/* An unmatched message holds up none of those behind it. */
static void tags_in_reverse(void) {
    volley sent = send_volley(next, 1, false, WORLD);
    for (int i = SIZE_COUNT - 1; i >= 0; i--) receive_numbered(previous, i, WORLD, previous);
    finish_volley(&sent);
}

/* Every rank, 0 included, sends to rank 0. Senders may interleave, but each keeps its order. */
static void wildcards(void) {
    volley sent = send_volley(0, 1, false, WORLD);
    int *arrived = calloc(ranks, sizeof(int));
    void *slot = allocate(DEVICE, SLOT);
    for (int n = 0; rank == 0 && n < ranks * SIZE_COUNT; n++) {
        fill(slot, SLOT, UNTOUCHED);
        MPI_Status status;
        MPI_Recv(slot, SLOT, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        int source = status.MPI_SOURCE, i = arrived[source]++;
        STEP("message %d of rank %d", i, source);
        expect_message(slot, &status, source, i, SIZES[i], seed_of(source, i));
    }
    finish_volley(&sent);
}

static void probes(void) {
    volley sent = send_volley(next, 1, false, WORLD);
    for (int i = 0; i < SIZE_COUNT; i++) {
        MPI_Status status;
        if (i % 2) MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        else
            for (int found = 0; !found;) MPI_Iprobe(previous, MPI_ANY_TAG, WORLD, &found, &status);
        EXPECT_EQ(status.MPI_TAG, i);
        EXPECT_EQ(received_bytes(&status), SIZES[i]);
        receive_numbered(previous, i, WORLD, previous);
    }
    finish_volley(&sent);
}

/* All the messages are claimed first, then received last to first. */
static void matched_probes(void) {
    volley sent = send_volley(next, 0, false, WORLD);
    MPI_Message messages[SIZE_COUNT];
    MPI_Status status;
    for (int i = 0; i < SIZE_COUNT; i++) {
        if (i % 2) MPI_Mprobe(previous, 0, WORLD, &messages[i], &status);
        else
            for (int found = 0; !found;) MPI_Improbe(MPI_ANY_SOURCE, 0, WORLD, &found, &messages[i], &status);
        EXPECT_EQ(received_bytes(&status), SIZES[i]);
    }
    for (int i = SIZE_COUNT - 1; i >= 0; i--) {
        STEP("message %d", i);
        memory_kind kind = i % 3 == 2 ? HOST : DEVICE;
        void *slot = filled(kind, SLOT, UNTOUCHED);
        if (i % 4 < 2) {
            MPI_Mrecv(slot, SLOT, MPI_BYTE, &messages[i], &status);
        } else {
            MPI_Request request;
            MPI_Imrecv(slot, SLOT, MPI_BYTE, &messages[i], &request);
            MPI_Wait(&request, &status);
        }
        expect_message(slot, &status, previous, 0, SIZES[i], seed_of(previous, i));
        release(kind, slot);
    }
    finish_volley(&sent);
}

/* A message may end part of the way through an element of the receive's datatype. */
static void status_counts(void) {
    enum { ROOM = 30000 };
    MPI_Datatype triple;
    MPI_Type_contiguous(3, MPI_INT, &triple);
    MPI_Type_commit(&triple);
    int *out = sequence(DEVICE, ROOM, rank, 1), *in = sequence(DEVICE, ROOM, 0, 0), count;
    MPI_Status status;
    for (const int *ints = (const int[]){0, 3, 4, 20000, 21000, -1}; *ints >= 0; ints++) {
        STEP("%d ints", *ints);
        MPI_Sendrecv(out, *ints, MPI_INT, next, 0, in, ROOM / 3, triple, previous, 0, WORLD, &status);
        MPI_Get_count(&status, triple, &count);
        EXPECT_EQ(count, *ints % 3 ? MPI_UNDEFINED : *ints / 3);
        MPI_Get_elements(&status, triple, &count);
        EXPECT_EQ(count, *ints);
        EXPECT_SEQUENCE(in, *ints, previous, 1);
        EXPECT_SEQUENCE(in + *ints, ROOM - *ints, 0, 0);
    }
    MPI_Sendrecv(out, ROOM, MPI_INT, MPI_PROC_NULL, 0, in, ROOM, MPI_INT, MPI_PROC_NULL, 0, WORLD, &status);
    EXPECT_EQ(status.MPI_SOURCE, MPI_PROC_NULL);
    EXPECT_EQ(received_bytes(&status), 0);
    MPI_Type_free(&triple);
}

/* Contiguous data need not start at the pointer that is passed. */
static void displaced_datatypes(void) {
    enum { SKIPPED = 5 };
    for (int count = 2; count < 1000000; count *= 50) {
        STEP("%d ints", count);
        int *out = sequence(DEVICE, SKIPPED + count, rank, 1), *in = sequence(DEVICE, SKIPPED + count, -1, 0);
        MPI_Datatype displaced;
        MPI_Type_create_indexed_block(1, count, (int[]){SKIPPED}, MPI_INT, &displaced);
        MPI_Type_commit(&displaced);
        MPI_Sendrecv(out, 1, displaced, next, 0, in, 1, displaced, previous, 0, WORLD, MPI_STATUS_IGNORE);
        EXPECT_SEQUENCE(in, SKIPPED, -1, 0);
        EXPECT_SEQUENCE(in + SKIPPED, count, previous + SKIPPED, 1);
        MPI_Type_free(&displaced);
    }
}

static void volley_over(MPI_Comm comm) {
    int mine;
    MPI_Comm_rank(comm, &mine);
    /* These communicators number the ranks backwards. */
    volley sent = send_volley((mine + 1) % ranks, 1, false, comm);
    for (int i = 0; i < SIZE_COUNT; i++) receive_numbered((mine + ranks - 1) % ranks, i, comm, next);
    finish_volley(&sent);
    MPI_Comm_free(&comm);
}

/* The first messages on a communicator made from a group carry a longer header. */
static void other_communicators(void) {
    MPI_Comm split, from_group;
    MPI_Group backwards;
    MPI_Comm_split(WORLD, 0, -rank, &split);
    MPI_Comm_group(split, &backwards);
    MPI_Comm_create_from_group(backwards, "ferry", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &from_group);
    volley_over(split);
    volley_over(from_group);
    MPI_Group_free(&backwards);
}

/* On 6.0 the barrier hangs if the message was a rendezvous. */
static void short_message_that_may_be_overtaken(void) {
    enum { INTS = 20 };
    MPI_Comm comm = new_overtaking_world();
    int *out = sequence(DEVICE, INTS, rank, 1), *in = sequence(DEVICE, INTS, 0, 0);
    MPI_Sendrecv(out, INTS, MPI_INT, next, 0, in, INTS, MPI_INT, previous, 0, comm, MPI_STATUS_IGNORE);
    EXPECT_SEQUENCE(in, INTS, previous, 1);
    MPI_Barrier(comm);
    MPI_Comm_free(&comm);
}

/* Open MPI builds these from its own sends and receives. */
static void collectives_that_only_move_data(void) {
    for (int count = 1; count < 1000000; count *= 60) {
        STEP("%d ints", count);
        int *out = sequence(DEVICE, ranks * count, rank, 7), *in = sequence(DEVICE, ranks * count, 0, 0);
        MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, WORLD);
        for (int from = 0; from < ranks; from++) EXPECT_SEQUENCE(in + from * count, count, from + 7 * rank * count, 7);
        MPI_Allgather(out, count, MPI_INT, in, count, MPI_INT, WORLD);
        for (int from = 0; from < ranks; from++) EXPECT_SEQUENCE(in + from * count, count, from, 7);
        MPI_Bcast(out, count, MPI_INT, 1, WORLD);
        EXPECT_SEQUENCE(out, count, 1, 7);
        release(DEVICE, out);
        release(DEVICE, in);
    }
}

CASES(CASE(order_across_sizes_and_kinds), CASE(tags_in_reverse), CASE(wildcards), CASE(probes), CASE(matched_probes),
      CASE(status_counts), CASE(displaced_datatypes), CASE(other_communicators),
      CASE(short_message_that_may_be_overtaken), CASE(collectives_that_only_move_data))
