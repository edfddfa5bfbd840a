/* Calls in which Open MPI itself packs, and calls with arguments that mean nothing. A reference on the host gives each result. */
#include "forms.h"
#include "types.h"

enum { INTS = 3000 };

static MPI_Datatype at_bottom(const void *address, MPI_Datatype inner) {
    MPI_Datatype type;
    MPI_Type_create_hindexed_block(1, 1, (MPI_Aint[]){(MPI_Aint)address}, inner, &type);
    return committed(type);
}

static void pack_between_kinds(void) {
    MPI_Datatype types[] = {MPI_INT, MPI_CHAR, MPI_DOUBLE_INT, column(INTS, 1, 2), scattered(INTS)};
    for (int i = 0; i < LENGTH(types) * 8; i++) {
        MPI_Datatype type = types[i / 8];
        const memory_kind data_kind = i & 1 ? DEVICE : HOST, packed_kind = i & 2 ? DEVICE : HOST;
        const bool is_external = i & 4;
        const int count = i / 8 < 3 ? INTS : 1, size = 12 * INTS + 20;
        STEP("type %d, %s data, %s bytes, external %d", i / 8, kind_name(data_kind), kind_name(packed_kind), is_external);
        checked_buffer out = with_reference(data_kind, type, count, 1), in = with_reference(data_kind, type, count, 2);
        checked_buffer packed = with_reference(packed_kind, MPI_BYTE, size, 3);
        MPI_Aint wide[] = {5, 5, 5, 5};
        int narrow[] = {5, 5, 5, 5};
        if (is_external) {
            MPI_Pack_external("external32", out.at, count, type, packed.at, size, &wide[0]);
            MPI_Pack_external("external32", out.reference_at, count, type, packed.reference_at, size, &wide[1]);
            MPI_Unpack_external("external32", packed.at, size, &wide[2], in.at, count, type);
            MPI_Unpack_external("external32", packed.reference_at, size, &wide[3], in.reference_at, count, type);
        } else {
            MPI_Pack(out.at, count, type, packed.at, size, &narrow[0], WORLD);
            MPI_Pack(out.reference_at, count, type, packed.reference_at, size, &narrow[1], WORLD);
            MPI_Unpack(packed.at, size, &narrow[2], in.at, count, type, WORLD);
            MPI_Unpack(packed.reference_at, size, &narrow[3], in.reference_at, count, type, WORLD);
        }
        for (int call = 0; call < 4; call++) EXPECT_EQ(is_external ? wide[call] : narrow[call], 5 + count * size_of(type));
        EXPECT_ALIKE(out), EXPECT_ALIKE(packed), EXPECT_ALIKE(in);
    }
}

static void bad_calls_fail_as_on_the_host(void) {
    MPI_Datatype uncommitted;
    MPI_Type_vector(10, 1, 2, MPI_INT, &uncommitted);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    checked_buffer data = with_reference(DEVICE, MPI_INT, 100, 1), packed = with_reference(DEVICE, MPI_INT, 100, 2);
    const struct { int count; MPI_Datatype type; int size; MPI_Comm comm; } calls[] = {
        {100, MPI_INT, 399, WORLD}, {-1, MPI_INT, 400, WORLD}, {1, MPI_INT, -4, WORLD},
        {1, uncommitted, 400, WORLD}, {1, MPI_DATATYPE_NULL, 400, WORLD}, {1, MPI_INT, 400, MPI_COMM_NULL}};
    for (int i = 0, position = 0; i < LENGTH(calls); i++) {
        STEP("call %d", i);
        const int error = MPI_Pack(data.reference, calls[i].count, calls[i].type, packed.reference, calls[i].size, &position, calls[i].comm);
        EXPECT(error != MPI_SUCCESS);
        EXPECT_EQ(MPI_Pack(data.at, calls[i].count, calls[i].type, packed.at, calls[i].size, &position, calls[i].comm), error);
        EXPECT_EQ(position, 0);
    }
    EXPECT_ALIKE(data), EXPECT_ALIKE(packed);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* 5.0 has no such functions, but ferry's serve a program that looks for them. */
static void large_counts(void) {
    int (*pack)(const void *, MPI_Count, MPI_Datatype, void *, MPI_Count, MPI_Count *, MPI_Comm) = dlsym(RTLD_DEFAULT, "MPI_Pack_c");
    EXPECT(pack);
    for (memory_kind kind = HOST; kind <= DEVICE; kind++) {
        int *packed = sequence(kind, 11, 0, 0);
        MPI_Count position = sizeof(int);
        EXPECT_EQ(pack(sequence(HOST, 10, 1, 1), 10, MPI_INT, packed, 11 * sizeof(int), &position, WORLD), MPI_SUCCESS);
        EXPECT_EQ(position, 11 * sizeof(int));
        EXPECT_SEQUENCE(packed, 11, 0, 1);
    }
}

static void replace(void) {
    MPI_Datatype strided = column(INTS, 1, 2);
    for (int way = 0; way < 4; way++) {
        STEP("way %d", way);
        checked_buffer data = with_reference(DEVICE, strided, 1, 10 * way + rank);
        MPI_Datatype type = way & 1 ? at_bottom(data.at, strided) : strided;
        MPI_Request request;
        MPI_Status status;
        MPI_Sendrecv_replace(data.reference_at, 1, strided, next, 0, previous, 0, WORLD, MPI_STATUS_IGNORE);
        if (way & 2) {
            MPI_Isendrecv_replace(way & 1 ? MPI_BOTTOM : data.at, 1, type, next, 0, previous, 0, WORLD, &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        } else {
            MPI_Sendrecv_replace(way & 1 ? MPI_BOTTOM : data.at, 1, type, next, 0, previous, 0, WORLD, &status);
            EXPECT_EQ(received_bytes(&status), INTS * sizeof(int));
        }
        EXPECT_ALIKE(data);
    }
}

static void alltoallw_in_place(void) {
    MPI_Datatype block = resized(column(INTS, 1, 2), 0, 2 * INTS * sizeof(int)), types[MOST_RANKS], absolute[MOST_RANKS];
    int ones[MOST_RANKS], zeros[MOST_RANKS] = {0}, places[MOST_RANKS];
    MPI_Comm comm = WORLD;
    MPI_Request handle, *request = &handle;
    for (int way = 0; way < 2 * FORMS; way++) {
        STEP("way %d", way);
        const form form = way / 2;
        checked_buffer data = with_reference(DEVICE, block, ranks, 10 * way + rank);
        for (int peer = 0; peer < ranks; peer++) {
            ones[peer] = 1, types[peer] = block, places[peer] = peer * (int)extent_of(block);
            absolute[peer] = at_bottom(data.at + places[peer], block);
        }
        MPI_Alltoallw(MPI_IN_PLACE, NULL, NULL, NULL, data.reference_at, ones, places, types, comm);
        if (way % 2) IN_FORM(Alltoallw, alltoallw, MPI_IN_PLACE, NULL, NULL, NULL, MPI_BOTTOM, ones, zeros, absolute);
        else IN_FORM(Alltoallw, alltoallw, MPI_IN_PLACE, NULL, NULL, NULL, data.at, ones, places, types);
        complete_form(form, request);
        EXPECT_ALIKE(data);
    }
}

/* Longer than the pieces in which a window moves it. */
static void accumulate_of_packed_pairs(void) {
    const int count = 400000;
    MPI_Datatype pair;
    MPI_Type_create_resized(MPI_DOUBLE_INT, 0, 12, &pair);
    MPI_Type_commit(&pair);
    char *host = allocate(HOST, 12 * count), *out = allocate(DEVICE, 12 * count), *memory = allocate(DEVICE, 12 * count);
    for (int pass = 0; pass < 3; pass++) {
        for (int i = 0; i < count; i++) {
            /* The window's own, the origin's, and the result. The origin wins at odd places. */
            const bool is_origins = pass == 1 || (pass == 2 && i % 2);
            memcpy(host + 12 * i, &(double){is_origins ? i % 2 * 2 : 1}, 8);
            memcpy(host + 12 * i + 8, &(int){is_origins ? i : -i}, 4);
        }
        if (pass < 2) upload(pass ? out : memory, host, 12 * count);
    }
    MPI_Win window;
    MPI_Win_create(memory, 12 * count, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Accumulate(out, count, pair, next, 0, count, pair, MPI_MAXLOC, window);
    MPI_Win_fence(0, window);
    EXPECT_BYTES(memory, host, 12 * count);
    MPI_Win_free(&window);
}

static void *volatile WILD = (void *)8;

/* A rank that only stands by passes what it likes, as far as Open MPI's own checks allow. So do those that are not the root. */
static void insignificant_arguments(void) {
    const int count = 1200000, root = first_even_as_root(), odd_ranks = ranks / 2;
    const bool is_root = root == MPI_ROOT, stands_by = root == MPI_PROC_NULL, is_odd = rank % 2;
    MPI_Comm both = even_and_odd(), comm;
    MPI_Request handle, *request = &handle;
    for (int way = 0; way < 2 * FORMS; way++) {
        STEP("way %d", way);
        const form form = way / 2;
        const memory_kind kind = way % 2 ? DEVICE : HOST;
        int *out = sequence(kind, count, 1, 1), *in = sequence(kind, count, 0, 0);
        comm = both;
        IN_FORM(Reduce, reduce, is_odd ? out : WILD, is_root ? in : NULL, stands_by ? 3 : count, MPI_INT, MPI_SUM, root);
        complete_form(form, request);
        if (is_root) EXPECT_SEQUENCE(in, count, odd_ranks, odd_ranks);
        IN_FORM(Bcast, bcast, stands_by ? WILD : is_root ? out : in, stands_by ? 3 : count, MPI_INT, root);
        complete_form(form, request);
        if (is_odd) EXPECT_SEQUENCE(in, count, 1, 1);
        IN_FORM(Gather, gather, is_odd ? out : WILD, is_odd ? 1 : -1, is_odd ? MPI_INT : MPI_DATATYPE_NULL, is_root ? in : WILD,
                is_root ? 1 : -1, is_root ? MPI_INT : MPI_DATATYPE_NULL, root);
        complete_form(form, request);
        if (is_root) EXPECT_SEQUENCE(in, odd_ranks, 1, 0);

        comm = WORLD;
        int ones[MOST_RANKS], places[MOST_RANKS];
        for (int peer = 0; peer < ranks; peer++) ones[peer] = 1, places[peer] = peer;
        IN_FORM(Reduce, reduce, out, rank ? WILD : in, count, MPI_INT, MPI_SUM, 0);
        complete_form(form, request);
        if (rank == 0) EXPECT_SEQUENCE(in, count, ranks, ranks);
        IN_FORM(Gatherv, gatherv, out, 1, MPI_INT, rank ? WILD : in, rank ? WILD : ones, rank ? WILD : places,
                rank ? MPI_DATATYPE_NULL : MPI_INT, 0);
        complete_form(form, request);
        if (rank == 0) EXPECT_SEQUENCE(in, ranks, 1, 0);
        IN_FORM(Scatterv, scatterv, rank ? WILD : out, rank ? WILD : ones, rank ? WILD : places, rank ? MPI_DATATYPE_NULL : MPI_INT,
                in, 1, MPI_INT, 0);
        complete_form(form, request);
        EXPECT_SEQUENCE(in, 1, 1 + rank, 0);
        IN_FORM(Allgather, allgather, MPI_IN_PLACE, -1, MPI_DATATYPE_NULL, out, 1, MPI_INT);
        complete_form(form, request);
        EXPECT_SEQUENCE(out, count, 1, 1);
        release(kind, out), release(kind, in);
    }
}

CASES(CASE(pack_between_kinds), CASE(bad_calls_fail_as_on_the_host), CASE(large_counts), CASE(replace), CASE(alltoallw_in_place),
      CASE(accumulate_of_packed_pairs), CASE(insignificant_arguments))
