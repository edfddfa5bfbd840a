/* Derived datatypes on device buffers. Each case does the same on host buffers, and compares. */
#include "types.h"

enum { STANDARD, SYNCHRONOUS, BUFFERED, PERSISTENT, PROBED, MODES };

static void shift(int mode, int to, int from, void *out, int out_count, MPI_Datatype out_type, void *in, int in_count,
                  MPI_Datatype in_type) {
    MPI_Request requests[2];
    MPI_Status statuses[2];
    if (mode == PERSISTENT) {
        MPI_Send_init(out, out_count, out_type, to, 0, WORLD, &requests[0]);
        MPI_Recv_init(in, in_count, in_type, from, 0, WORLD, &requests[1]);
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        MPI_Startall(2, requests);
    } else if (mode == PROBED) {
        MPI_Message message;
        MPI_Isend(out, out_count, out_type, to, 0, WORLD, &requests[0]);
        MPI_Mprobe(from, 0, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Imrecv(in, in_count, in_type, &message, &requests[1]);
    } else {
        MPI_Irecv(in, in_count, in_type, from, 0, WORLD, &requests[1]);
        (mode == SYNCHRONOUS ? MPI_Issend : mode == BUFFERED ? MPI_Ibsend : MPI_Isend)(out, out_count, out_type, to, 0,
                                                                                       WORLD, &requests[0]);
    }
    MPI_Waitall(2, requests, statuses);
    EXPECT_EQ(received_bytes(&statuses[1]), out_count * size_of(out_type));
    for (int i = 0; mode == PERSISTENT && i < 2; i++) MPI_Request_free(&requests[i]);
}

static void compare(int mode, bool to_self, memory_kind from_kind, int out_count, MPI_Datatype out_type,
                    memory_kind to_kind, int in_count, MPI_Datatype in_type) {
    checked_buffer out = with_reference(from_kind, out_type, out_count, random_state + rank + 1);
    checked_buffer in = with_reference(to_kind, in_type, in_count, random_state);
    const int to = to_self ? rank : next, from = to_self ? rank : previous;
    shift(mode, to, from, out.at, out_count, out_type, in.at, in_count, in_type);
    /* The references are packed and unpacked whole, since Open MPI can misplace a host element that fragments split. */
    const int sent = out_count * size_of(out_type), room = in_count * size_of(in_type);
    char *packed = allocate(HOST, sent + room);
    MPI_Pack(out.reference_at, out_count, out_type, packed, sent, &(int){0}, WORLD);
    MPI_Pack(in.reference_at, in_count, in_type, packed + sent, room, &(int){0}, WORLD);
    shift(STANDARD, to, from, packed, sent, MPI_PACKED, packed + sent, room, MPI_PACKED);
    MPI_Unpack(packed + sent, room, &(int){0}, in.reference_at, in_count, in_type, WORLD);
    free(packed);
    EXPECT_ALIKE(in);
    EXPECT_ALIKE(out);
}

/* The two ends have different types, and the message seldom fills the receive. */
static void random_types(void) {
    static char attached[8 * MIB];
    MPI_Buffer_attach(attached, sizeof attached);
    const char *rounds = getenv("FERRY_TEST_ROUNDS");
    for (int round = 0; round < (rounds ? atoi(rounds) : 200); round++) {
        STEP("round %d", round);
        random_state = scramble(round);
        /* No complex type: on the host, Open MPI rounds its strides to whole elements. */
        const MPI_Datatype basic = (MPI_Datatype[]){MPI_CHAR, MPI_SHORT, MPI_INT, MPI_DOUBLE}[round % 4];
        MPI_Datatype types[2];
        memory_kind kinds[2];
        for (int end = 0; end < 2; end++) {
            types[end] = committed(random_type(basic, between(0, 3)));
            if (between(0, 5) == 0) types[end] = resized(types[end], 0, -extent_of(types[end]));
            kinds[end] = (memory_kind[]){DEVICE, DEVICE, DEVICE, DEVICE, DEVICE, HOST, HOST, MANAGED}[between(0, 7)];
        }
        if (kinds[0] == HOST && kinds[1] == HOST) kinds[1] = DEVICE;
        const int out_count = 1 + between(0, 1) * between(0, 20000 / size_of(types[0]));
        const int in_count = (out_count * size_of(types[0]) - 1) / size_of(types[1]) + between(1, 2);
        const int mode = between(0, MODES - 1);
        compare(mode, between(0, 4) == 0, kinds[0], out_count, types[0], kinds[1], in_count, types[1]);
        for (int end = 0; end < 2; end++) MPI_Type_free(&types[end]);
    }
    MPI_Buffer_detach(&(void *){NULL}, &(int){0});
}

/* Each pair of a column, scattered ints and plain ints: nine messages of 1.25 MiB. */
static void pairs(memory_kind from, memory_kind to) {
    enum { INTS = 5 << 16 };
    MPI_Datatype types[] = {column(INTS / 4, 4, 8), scattered(INTS), MPI_INT};
    const int counts[] = {1, 1, INTS};
    for (int i = 0; i < 9; i++) {
        STEP("pair %d", i);
        compare(STANDARD, false, from, counts[i / 3], types[i / 3], to, counts[i % 3], types[i % 3]);
    }
    MPI_Type_free(&types[0]);
    MPI_Type_free(&types[1]);
}
static void device_pairs(void) { pairs(DEVICE, DEVICE); }
static void host_to_device(void) { pairs(HOST, DEVICE); }
static void device_to_host(void) { pairs(DEVICE, HOST); }

/* A struct of absolute addresses, whose three members lie in memory of the given kinds. */
static void from_bottom(const memory_kind kinds[3], int rows) {
    MPI_Datatype members[] = {column(rows, 1, 3), MPI_INT, column(rows, 2, 5)}, types[4];
    checked_buffer parts[2][3];
    for (int end = 0; end < 2; end++) {
        MPI_Aint places[2][3];
        for (int i = 0; i < 3; i++) {
            parts[end][i] = with_reference(kinds[i], members[i], 1, 10 * rank + 3 * end + i);
            MPI_Get_address(parts[end][i].at, &places[0][i]);
            MPI_Get_address(parts[end][i].reference_at, &places[1][i]);
        }
        for (int reference = 0; reference < 2; reference++) {
            MPI_Type_create_struct(3, (int[]){1, 1, 1}, places[reference], members, &types[2 * reference + end]);
            MPI_Type_commit(&types[2 * reference + end]);
        }
    }
    for (int i = 0; i < 4; i += 2) shift(STANDARD, next, previous, MPI_BOTTOM, 1, types[i], MPI_BOTTOM, 1, types[i + 1]);
    for (int i = 0; i < 6; i++) EXPECT_ALIKE(parts[i / 3][i % 3]);
    for (int i = 0; i < 4; i++) MPI_Type_free(&types[i]);
    MPI_Type_free(&members[0]);
    MPI_Type_free(&members[2]);
}

static void bottom(void) {
    from_bottom((memory_kind[]){DEVICE, DEVICE, DEVICE}, 2);
    from_bottom((memory_kind[]){DEVICE, DEVICE, DEVICE}, 5000);
    from_bottom((memory_kind[]){HOST, DEVICE, HOST}, 500);
    from_bottom((memory_kind[]){DEVICE, HOST, MANAGED}, 20);
}

static void truncated(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int i = 0; i < 4; i++) {
        const int rows = i % 2 ? 5000 : 5;
        MPI_Datatype longer = column(2 * rows, 1, 2), shorter = column(rows, 1, 3);
        checked_buffer out = with_reference(i / 2 ? HOST : DEVICE, longer, 1, 1), in = with_reference(DEVICE, shorter, 1, 2);
        MPI_Request request;
        MPI_Isend(out.at, 1, longer, next, 0, WORLD, &request);
        EXPECT_EQ(MPI_Recv(in.at, 1, shorter, previous, 0, WORLD, MPI_STATUS_IGNORE), MPI_ERR_TRUNCATE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int row = 0; row < rows; row++) ((int *)in.reference)[3 * row] = ((int *)out.reference)[2 * row];
        EXPECT_ALIKE(in);
        EXPECT_ALIKE(out);
        MPI_Type_free(&longer);
        MPI_Type_free(&shorter);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* Fifty types in turn, each freed while its message is pending. malloc gives the next one the same handle. */
static void short_lived_types(void) {
    for (int round = 0; round < 50; round++) {
        STEP("round %d", round);
        MPI_Datatype type = scattered(2000 + round);
        checked_buffer out = with_reference(DEVICE, type, 1, round + rank + 1), in = with_reference(DEVICE, type, 1, round);
        shift(STANDARD, next, previous, out.reference_at, 1, type, in.reference_at, 1, type);
        MPI_Request requests[2];
        MPI_Irecv(in.at, 1, type, previous, 0, WORLD, &requests[0]);
        MPI_Isend(out.at, 1, type, next, 0, WORLD, &requests[1]);
        MPI_Type_free(&type);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        EXPECT_ALIKE(in);
        EXPECT_ALIKE(out);
    }
}

/* Twelve strides are more than the kernel's arguments hold. */
static void deep_type(void) {
    MPI_Datatype type, outer;
    MPI_Type_dup(MPI_INT, &type);
    for (int level = 0; level < 12; level++) {
        MPI_Type_create_hvector(2, 1, extent_of(type) + 4 * (level + 1), type, &outer);
        MPI_Type_free(&type);
        type = committed(outer);
    }
    compare(STANDARD, false, DEVICE, 2, type, DEVICE, 2 << 12, MPI_INT);
    MPI_Type_free(&type);
}

static void long_table(void) {
    MPI_Datatype type = scattered(300);
    compare(STANDARD, false, DEVICE, 1, type, DEVICE, 1, type);
    MPI_Type_free(&type);
}

/* Rank 0 has used the GPU last, so where copies are handed over it is the one to copy between the two tables. */
static void late_receiver(void) {
    MPI_Datatype type = scattered(4000);
    checked_buffer data = with_reference(DEVICE, type, 1, rank);
    MPI_Request request;
    if (rank == 0) {
        MPI_Send(data.at, 1, type, 1, 0, WORLD);
        MPI_Send(data.reference_at, 1, type, 1, 0, WORLD);
    } else {
        MPI_Probe(0, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(data.at, 1, type, 0, 0, WORLD, &request);
        MPI_Recv(data.reference_at, 1, type, 0, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    EXPECT_ALIKE(data);
    MPI_Type_free(&type);
}

/* Each rank's share is one element of a type: a column where it is sent, and scattered ints where it arrives. */
static void collectives(void) {
    enum { INTS = 3000 };
    const MPI_Datatype from = column(INTS / 2, 2, 5), to = scattered(INTS);
    int ones[ranks], backwards[ranks];
    for (int i = 0; i < ranks; i++) ones[i] = 1, backwards[i] = ranks - 1 - i;
    for (int call = 0; call < 11; call++) {
        STEP("call %d", call);
        checked_buffer outs = with_reference(DEVICE, from, ranks, rank + 1), ins = with_reference(DEVICE, to, ranks, 100 + rank);
        for (int reference = 0; reference < 2; reference++) {
            void *out = reference ? outs.reference_at : outs.at, *in = reference ? ins.reference_at : ins.at;
            MPI_Request request = MPI_REQUEST_NULL;
            switch (call) {
            case 0: MPI_Bcast(rank == 1 ? out : in, ranks, rank == 1 ? from : to, 1, WORLD); break;
            case 1: MPI_Gather(out, 1, from, in, 1, to, 1, WORLD); break;
            case 2: MPI_Scatter(out, 1, from, in, 1, to, 1, WORLD); break;
            case 3: MPI_Allgather(out, 1, from, in, 1, to, WORLD); break;
            case 4: MPI_Alltoall(out, 1, from, in, 1, to, WORLD); break;
            case 5: MPI_Gatherv(out, 1, from, in, ones, backwards, to, 1, WORLD); break;
            case 6: MPI_Scatterv(out, ones, backwards, from, in, 1, to, 1, WORLD); break;
            case 7: MPI_Allgatherv(out, 1, from, in, ones, backwards, to, WORLD); break;
            case 8: MPI_Alltoallv(out, ones, backwards, from, in, ones, backwards, to, WORLD); break;
            case 9: MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, in, 1, to, WORLD); break;
            default: MPI_Ialltoall(out, 1, from, in, 1, to, WORLD, &request);
            }
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        EXPECT_ALIKE(ins);
        EXPECT_ALIKE(outs);
    }
    MPI_Type_free(&(MPI_Datatype){from});
    MPI_Type_free(&(MPI_Datatype){to});
}

static void pack_and_unpack(void) {
    enum { INTS = 300, BYTES = 2 * INTS * sizeof(int) };
    MPI_Datatype types[] = {column(INTS / 3, 3, 5), scattered(INTS)};
    for (memory_kind kind = HOST; kind <= DEVICE; kind++) {
        checked_buffer out = with_reference(DEVICE, types[0], 2, 1), in = with_reference(DEVICE, types[1], 2, 2);
        checked_buffer packed = with_reference(kind, MPI_BYTE, 4 + BYTES, 3);
        int positions[] = {4, 4, 4, 4};
        MPI_Pack(out.at, 2, types[0], packed.at, 4 + BYTES, &positions[0], WORLD);
        MPI_Pack(out.reference_at, 2, types[0], packed.reference_at, 4 + BYTES, &positions[1], WORLD);
        MPI_Unpack(packed.at, 4 + BYTES, &positions[2], in.at, 2, types[1], WORLD);
        MPI_Unpack(packed.reference_at, 4 + BYTES, &positions[3], in.reference_at, 2, types[1], WORLD);
        for (int i = 0; i < 4; i++) EXPECT_EQ(positions[i], 4 + BYTES);
        EXPECT_ALIKE(packed);
        EXPECT_ALIKE(in);
        EXPECT_ALIKE(out);
    }
    MPI_Type_free(&types[0]);
    MPI_Type_free(&types[1]);
}

/* A long is shorter in external32 than in memory. */
static void pack_external(void) {
    enum { COUNT = 4500 };
    MPI_Datatype types[] = {column(COUNT / 3, 3, 5), column(COUNT, 1, 2), MPI_LONG, MPI_DOUBLE};
    for (int i = 0; i < 3 * LENGTH(types); i++) {
        MPI_Datatype type = types[i / 3];
        memory_kind native = i % 3 ? DEVICE : HOST, external = i % 3 == 1 ? HOST : DEVICE;
        int count = i / 3 < 2 ? 2 : COUNT;
        MPI_Aint bytes, positions[4] = {0};
        STEP("type %d, %s to %s", i / 3, kind_name(native), kind_name(external));
        MPI_Pack_external_size("external32", count, type, &bytes);
        checked_buffer out = with_reference(native, type, count, 1), in = with_reference(native, type, count, 2);
        checked_buffer packed = with_reference(external, MPI_BYTE, bytes, 3);
        MPI_Pack_external("external32", out.at, count, type, packed.at, bytes, &positions[0]);
        MPI_Pack_external("external32", out.reference_at, count, type, packed.reference_at, bytes, &positions[1]);
        MPI_Unpack_external("external32", packed.at, bytes, &positions[2], in.at, count, type);
        MPI_Unpack_external("external32", packed.reference_at, bytes, &positions[3], in.reference_at, count, type);
        EXPECT(positions[0] == positions[1] && positions[2] == positions[3]);
        EXPECT_ALIKE(packed);
        EXPECT_ALIKE(in);
        EXPECT_ALIKE(out);
    }
}

CASES(CASE(random_types), CASE(device_pairs), CASE(host_to_device), CASE(device_to_host), CASE(bottom), CASE(truncated),
      CASE(short_lived_types), CASE(deep_type), CASE(long_table), CASE(late_receiver), CASE(collectives),
      CASE(pack_and_unpack), CASE(pack_external))
