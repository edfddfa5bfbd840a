/* Reductions on device buffers. */
#include "reduction.h"

#include <malloc.h>

/* Each pair of operator and type is tried with several counts, while the other arguments rotate. */
static void sweep(const element *types, int type_count, int least_valid) {
    const MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MAX, MPI_MIN,  MPI_LAND,   MPI_LOR,
                          MPI_LXOR, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_MAXLOC, MPI_MINLOC};
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    int valid = 0;
    for (int pair = 0; pair < type_count * LENGTH(ops); pair++)
        for (int trial = 0; trial < 2; trial++) {
            const uint64_t random = scramble(1 + 2 * pair + trial);
            reduction r = sum_of(random % COLLECTIVES, (random >> 8) % 2, trial ? 1 + (random >> 16) % 7 : 67);
            r.type = types[pair / LENGTH(ops)], r.op = ops[pair % LENGTH(ops)];
            r.root = (random >> 24) % ranks, r.in_place = random >> 32 & 1;
            r.skew = trial ? (int[]){0, 1, 4, 8}[(random >> 40) % 4] * (rank % 2) : 0;
            if (r.type.handle == MPI_DATATYPE_NULL || !check(r)) break;
            valid += trial;
        }
    EXPECT(valid >= least_valid);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* MPI_OFFSET gets no negative values, which Open MPI's own operators order as if they had no sign. */
static void operators_and_types(void) {
    const element types[] = {
        NUMBER(MPI_CHAR, 'i', 1), NUMBER(MPI_SIGNED_CHAR, 'i', 1), NUMBER(MPI_UNSIGNED_CHAR, 'i', 1),
        NUMBER(MPI_SHORT, 'i', 2), NUMBER(MPI_UNSIGNED_SHORT, 'i', 2), INTS, NUMBER(MPI_UNSIGNED, 'i', 4),
        NUMBER(MPI_LONG, 'i', 8), NUMBER(MPI_UNSIGNED_LONG, 'i', 8), NUMBER(MPI_LONG_LONG, 'i', 8),
        NUMBER(MPI_UNSIGNED_LONG_LONG, 'i', 8), NUMBER(MPI_INT8_T, 'i', 1), NUMBER(MPI_UINT8_T, 'i', 1),
        NUMBER(MPI_INT16_T, 'i', 2), NUMBER(MPI_UINT16_T, 'i', 2), NUMBER(MPI_INT32_T, 'i', 4),
        NUMBER(MPI_UINT32_T, 'i', 4), NUMBER(MPI_INT64_T, 'i', 8), NUMBER(MPI_UINT64_T, 'i', 8),
        NUMBER(MPI_AINT, 'i', 8), NUMBER(MPI_OFFSET, 'b', 8), NUMBER(MPI_COUNT, 'i', 8), NUMBER(MPI_BYTE, 'i', 1),
        NUMBER(MPI_C_BOOL, 'b', 1), NUMBER(MPI_CXX_BOOL, 'b', 1), NUMBER(MPI_FLOAT, 'f', 4), DOUBLES,
        COMPLEX(MPI_C_FLOAT_COMPLEX, 4), COMPLEX(MPI_C_DOUBLE_COMPLEX, 8), COMPLEX(MPI_CXX_FLOAT_COMPLEX, 4),
        COMPLEX(MPI_CXX_DOUBLE_COMPLEX, 8), PAIR(MPI_SHORT_INT, 'i', 2, 'i', 4, 4), PAIR(MPI_2INT, 'i', 4, 'i', 4, 4),
        PAIR(MPI_LONG_INT, 'i', 8, 'i', 8, 4), PAIR(MPI_FLOAT_INT, 'f', 4, 'i', 4, 4),
        PAIR(MPI_DOUBLE_INT, 'f', 8, 'i', 8, 4),
    };
    sweep(types, LENGTH(types), 230);
}

/* A build without Fortran has these types with no size. */
static void fortran_types(void) {
    int size;
    MPI_Type_size(MPI_INTEGER, &size);
    if (size != 4) {
        if (rank == 0) puts("skipped fortran_types: this Open MPI has no 4-byte INTEGER");
        return;
    }
    const element types[] = {
        NUMBER(MPI_INTEGER, 'i', 4), NUMBER(MPI_LOGICAL, 'b', 4), NUMBER(MPI_REAL, 'f', 4),
        NUMBER(MPI_DOUBLE_PRECISION, 'f', 8), COMPLEX(MPI_COMPLEX, 4), COMPLEX(MPI_DOUBLE_COMPLEX, 8),
        PAIR(MPI_2INTEGER, 'i', 4, 'i', 4, 4), COMPLEX(MPI_2REAL, 4), COMPLEX(MPI_2DOUBLE_PRECISION, 8),
#ifdef MPI_INTEGER8
        NUMBER(MPI_INTEGER1, 'i', 1), NUMBER(MPI_INTEGER2, 'i', 2), NUMBER(MPI_INTEGER4, 'i', 4),
        NUMBER(MPI_INTEGER8, 'i', 8), NUMBER(MPI_REAL4, 'f', 4), NUMBER(MPI_REAL8, 'f', 8), COMPLEX(MPI_COMPLEX8, 4),
        COMPLEX(MPI_COMPLEX16, 8), NUMBER(MPI_LOGICAL1, 'b', 1), NUMBER(MPI_LOGICAL8, 'b', 8),
#endif
    };
    sweep(types, LENGTH(types), 28);
}

static void long_doubles(void) {
    const element types[] = {NUMBER(MPI_LONG_DOUBLE, 'f', 16), COMPLEX(MPI_C_LONG_DOUBLE_COMPLEX, 16),
                             PAIR(MPI_LONG_DOUBLE_INT, 'f', 16, 'i', 16, 4)};
    sweep(types, LENGTH(types), 8);
}

static void all_forms(void) {
    check_all_forms(sum_of(0, 0, 3));
    check_all_forms(sum_of(0, 0, 2500));
}

/* The step kernel has paths of its own for a few numbers, and for whole words. */
static void sums_of_reals(void) {
    for (int i = 0; i < 8; i++) {
        reduction r = sum_of(ALLREDUCE, BLOCKING, (int[]){1, 300, 516, 100000}[i / 2]);
        r.type = i % 2 ? DOUBLES : NUMBER(MPI_FLOAT, 'f', 4);
        check(r);
    }
}

static void long_vectors(void) {
    for (collective what = 0; what < COLLECTIVES; what++) {
        reduction r = sum_of(what, what % FORMS, (5 * MIB / 4 + 3) / (what >= SCATTER ? ranks : 1));
        r.in_place = what % 2;
        check(r);
    }
}

/* The last rank has its input, its output or both elsewhere. */
static void mixed_memory(void) {
    const memory_kind kinds[][2] = {{HOST, HOST}, {HOST, DEVICE}, {DEVICE, HOST}, {MANAGED, POOL}};
    for (int i = 0; i < LENGTH(kinds); i++) {
        reduction r = sum_of(0, 0, i % 2 ? 5 : 700);
        if (rank == ranks - 1) r.from = kinds[i][0], r.to = kinds[i][1];
        check_all_forms(r);
    }
}

/* Against a known sum, since `check` trusts host buffers. */
static void host_only(void) {
    reduction r = sum_of(0, 0, 700);
    r.from = r.to = HOST;
    check_all_forms(r);
    int *numbers = sequence(HOST, 700, rank, 1);
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, numbers, 700, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Allreduce(MPI_IN_PLACE, numbers, 700, MPI_INT, MPI_SUM, WORLD);
    EXPECT_SEQUENCE(numbers, 700, ranks * ranks * (ranks - 1) / 2, ranks * ranks);
    free(numbers);
}

static long runtime_calls;
static bool count_call(const char *function) { return runtime_calls += !!function, false; }

/* Needs the emulator. */
static void heap_and_stack_are_not_asked_about(void) {
    int *numbers = sequence(HOST, 100, rank, 1), sums[100];
    release(DEVICE, allocate(DEVICE, 1));
    MPI_Bcast(numbers, 100, MPI_INT, 0, WORLD);
    intercept_gpu_calls(count_call);
    MPI_Allreduce(numbers, sums, 100, MPI_INT, MPI_SUM, WORLD);
    MPI_Sendrecv(sums, 100, MPI_INT, next, 0, numbers, 100, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    EXPECT_EQ(runtime_calls, 0);
    EXPECT_SEQUENCE(numbers, 100, 0, ranks);
}

/* Needs the emulator. Making a receive takes one question, also of a buffer that a collective has just used. */
static void host_buffer_is_asked_about_once(void) {
    static int numbers[100];
    for (int i = 0; i < 100; i++) numbers[i] = rank + i;
    release(DEVICE, allocate(DEVICE, 1));
    MPI_Bcast(numbers, 100, MPI_INT, 0, WORLD);
    intercept_gpu_calls(count_call);
    MPI_Bcast(numbers, 100, MPI_INT, 0, WORLD);
    const long in_collective = runtime_calls;
    MPI_Request request;
    MPI_Irecv(numbers + 50, 1, MPI_INT, rank, 0, WORLD, &request);
    EXPECT(in_collective > 0);
    EXPECT_EQ(runtime_calls, 2 * in_collective);
    MPI_Send(&(int){50}, 1, MPI_INT, rank, 0, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT_SEQUENCE(numbers, 100, 0, 1);
}

static void sums_in(memory_kind kind, int count) {
    int *numbers = sequence(kind, count, rank, 1), first = ranks * ranks * (ranks - 1) / 2;
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, numbers, count, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Allreduce(MPI_IN_PLACE, numbers, count, MPI_INT, MPI_SUM, WORLD);
    MPI_Bcast(numbers, count, MPI_INT, 0, WORLD);
    /* EXPECT_SEQUENCE would load the runtime. */
    for (int i = 0; i < count && kind == HOST; i++) EXPECT(numbers[i] == first + i * ranks * ranks);
    if (kind != HOST) EXPECT_SEQUENCE(numbers, count, first, ranks * ranks);
    release(kind, numbers);
}

/* A rank with no runtime takes a short cut, and must still number the collectives as rank 0 does. */
static void runtime_comes_late(void) {
    static const int counts[] = {7, 7, 700, 7};
    for (int i = 0; i < LENGTH(counts); i++) sums_in(rank == 0 ? DEVICE : HOST, counts[i]);
    MPI_Datatype empty;
    MPI_Type_contiguous(0, MPI_INT, &empty);
    MPI_Type_commit(&empty);
    MPI_Bcast(&(int){0}, 1, empty, 0, WORLD);
    MPI_Type_free(&empty);
    sums_in(DEVICE, 7);
}

/* Composes maps x -> a x + b, which does not commute. The type has a gap before, between and after the two. */
static void compose(void *in, void *in_out, int *count, MPI_Datatype *type) {
    (void)type;
    for (unsigned *first = in, *second = in_out, i = 0; i < (unsigned)*count; i++, first += 5, second += 5)
        second[3] += second[1] * first[3], second[1] *= first[1];
}

static reduction composition(void) {
    reduction r = sum_of(ALLREDUCE, NONBLOCKING, 150);
    MPI_Datatype two;
    MPI_Type_create_indexed_block(2, 1, (int[]){1, 3}, MPI_UNSIGNED, &two);
    r.type = (element){"a type with gaps", NULL, {{'i', 4, 4}, {'i', 12, 4}}};
    MPI_Type_create_resized(two, 0, 20, &r.type.handle);
    MPI_Type_commit(&r.type.handle);
    MPI_Type_free(&two);
    MPI_Op_create(compose, 0, &r.op);
    return r;
}

static void user_operator(void) {
    reduction r = composition();
    check_all_forms(r);
    /* All that it names may be freed while it runs. */
    MPI_Comm_dup(WORLD, &r.comm);
    prepare(&r);
    begin(&r);
    MPI_Op_free(&r.op);
    MPI_Type_free(&r.type.handle);
    MPI_Comm_free(&r.comm);
    await_result(&r);
    discard(&r);
}

static void split_communicators(void) {
    for (int round = 0; round < 3; round++) {
        reduction r = sum_of(0, 0, 9);
        MPI_Comm_split(WORLD, round && rank == round - 1, -rank, &r.comm);
        check_all_forms(r);
        MPI_Comm_free(&r.comm);
    }
}

/* Rank 1's block overlaps the front of its buffer. If it is not far longer than rank 0's, the rest keeps its input. */
/* The first call loads the kernel. Blocks are empty, odd and long. */
static void scatter_ragged_blocks(void) {
    int counts[ranks], total = 0, start = 0;
    for (int i = 0; i < ranks; i++) total += counts[i] = (int[]){3, 0, 40001, 1024}[i % 4], start += i < rank ? counts[i] : 0;
    for (int call = 0; call < 4; call++) {
        int *in = sequence(DEVICE, total, call + rank, 1), *out = sequence(DEVICE, counts[rank] + 1, -1, 0);
        MPI_Reduce_scatter(in, out, counts, MPI_INT, MPI_SUM, WORLD);
        EXPECT_SEQUENCE(out, counts[rank], ranks * (call + start) + ranks * (ranks - 1) / 2, ranks);
        EXPECT_SEQUENCE(out + counts[rank], 1, -1, 0);
    }
}

static void scatter_onto_own_block(void) {
    for (int length = 70; length <= 7000; length *= 100) {
        int counts[ranks], total = 0, start = rank == 0 ? 0 : rank == 1 ? 9 : length + 9 * (rank - 1);
        for (int i = 0; i < ranks; i++) total += counts[i] = i == 1 ? length : 9;
        int *data = sequence(DEVICE, total, rank, 1), own = counts[rank];
        MPI_Reduce_scatter(MPI_IN_PLACE, data, counts, MPI_INT, MPI_SUM, WORLD);
        EXPECT_SEQUENCE(data, own, ranks * start + ranks * (ranks - 1) / 2, ranks);
        if (length == 70) EXPECT_SEQUENCE(data + own, total - own, rank + own, 1);
        release(DEVICE, data);
    }
}

static void two_groups(void) {
    MPI_Comm both = even_and_odd();
    const collective kinds[] = {ALLREDUCE, REDUCE, SCATTER, SCATTER_BLOCK};
    for (int i = 0; i < LENGTH(kinds) * FORMS * 4; i++) {
        reduction r = sum_of(kinds[i % 4], i / 4 % FORMS, i / 12 % 2 ? 6 : 702);
        r.comm = both;
        r.root = first_even_as_root();
        if (i >= 24 && rank != 1) r.from = r.to = HOST;
        check(r);
    }
    MPI_Comm_free(&both);
}

/* More are under way than a series has slots. Each rank starts all of them before the next starts any, and some are staged. */
static void overlapping(void) {
    enum { MANY = 50 };
    static reduction all[MANY];
    MPI_Comm fresh;
    MPI_Comm_dup(WORLD, &fresh);
    for (int i = 0; i < MANY; i++) {
        all[i] = sum_of(i % COLLECTIVES, NONBLOCKING, i % 4 ? 11 : 600);
        all[i].comm = fresh;
        if (i % 7 == 3 && rank == i % ranks) all[i].from = all[i].to = HOST;
        prepare(&all[i]);
    }
    MPI_Request barrier;
    if (rank > 0) MPI_Recv(NULL, 0, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < MANY; i++) {
        begin(&all[i]);
        if (i == MANY / 2) MPI_Ibarrier(fresh, &barrier);
    }
    if (next > 0) MPI_Send(NULL, 0, MPI_INT, next, 0, WORLD);
    reduction meanwhile = sum_of(ALLREDUCE, BLOCKING, 5);
    meanwhile.comm = fresh;
    check(meanwhile);
    for (int i = MANY - 1; i >= 0; i--) {
        STEP("number %d", i);
        all[i].request = MPI_Request_f2c(MPI_Request_c2f(all[i].request));
        await_result(&all[i]);
        EXPECT(all[i].request == MPI_REQUEST_NULL);
        discard(&all[i]);
    }
    MPI_Wait(&barrier, MPI_STATUS_IGNORE);
    MPI_Comm_free(&fresh);
}

static void persistent_in_any_order(void) {
    reduction all[COLLECTIVES];
    MPI_Request requests[COLLECTIVES];
    for (int i = 0; i < COLLECTIVES; i++) {
        all[i] = sum_of(i, PERSISTENT, 300);
        prepare(&all[i]);
        begin(&all[i]);
        requests[(i + rank) % COLLECTIVES] = all[i].request;
    }
    for (int round = 0; round < 20; round++) {
        for (int i = 0; i < COLLECTIVES; i++) refill(&all[i]);
        MPI_Startall(COLLECTIVES, requests);
        MPI_Waitall(COLLECTIVES, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < COLLECTIVES; i++) expect_elements(&all[i], all[i].outputs);
    }
    for (int i = 0; i < COLLECTIVES; i++) MPI_Request_free(&requests[i]), discard(&all[i]);
}

/* Sums that do depend on the order equal, bit for bit, those taken from the first rank to the last. */
static void rank_order(void) {
    enum { COUNT = 3000 };
    static float own[COUNT], expected[COUNT];
    for (int i = 0; i < COUNT; i++)
        for (int other = 0; other < ranks; other++) {
            const uint64_t random = scramble(i * MOST_RANKS + other + 1);
            const float value = (float)(int32_t)random / (float)(1 + (random >> 32) % 100003);
            if (other == rank) own[i] = value;
            expected[i] = other ? expected[i] + value : value;
        }
    float *numbers = allocate(DEVICE, sizeof own);
    upload(numbers, own, sizeof own);
    MPI_Allreduce(MPI_IN_PLACE, numbers, COUNT, MPI_FLOAT, MPI_SUM, WORLD);
    EXPECT_BYTES(numbers, expected, sizeof expected);
    release(DEVICE, numbers);
}

static void local_between(memory_kind from, memory_kind to) {
    int *in = sequence(from, 1001, 5, 3), *in_out = sequence(to, 1001, 7, -1);
    MPI_Reduce_local(in, in_out, 1001, MPI_INT, MPI_SUM);
    EXPECT_SEQUENCE(in_out, 1001, 12, 2);
    EXPECT_SEQUENCE(in, 1001, 5, 3);
    release(from, in);
    release(to, in_out);
}

static void local_on_device(void) { local_between(DEVICE, DEVICE); }

static void local_mixed(void) {
    local_between(HOST, DEVICE);
    local_between(DEVICE, HOST);
}

static void *reduce_in_thread(void *comm) {
    int *out = sequence(DEVICE, 100, 0, 0), *in = sequence(DEVICE, 100, rank, 1);
    for (int round = 0; round < 30; round++) {
        MPI_Request request = MPI_REQUEST_NULL;
        if (round % 2) MPI_Allreduce(in, out, 100 - round, MPI_INT, MPI_SUM, comm);
        else MPI_Iallreduce(in, out, 100 - round, MPI_INT, MPI_MAX, comm, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        EXPECT_SEQUENCE(out, 100 - round, round % 2 ? ranks * (ranks - 1) / 2 : ranks - 1, round % 2 ? ranks : 1);
    }
    return NULL;
}

static void threads(void) {
    MPI_Comm comms[3];
    pthread_t workers[3];
    for (int i = 0; i < 3; i++) MPI_Comm_dup(WORLD, &comms[i]);
    for (int i = 0; i < 3; i++) pthread_create(&workers[i], NULL, reduce_in_thread, comms[i]);
    for (int i = 0; i < 3; i++) pthread_join(workers[i], NULL);
    for (int i = 0; i < 3; i++) MPI_Comm_free(&comms[i]);
}

static size_t resident_host_bytes(void) {
    FILE *status = fopen("/proc/self/statm", "r");
    size_t resident, shared;
    EXPECT(status && fscanf(status, "%*u %zu %zu", &resident, &shared) == 2);
    fclose(status);
    return (resident - shared) * getpagesize();
}

static size_t most_resident;

static void add_and_measure(void *in, void *in_out, int *count, MPI_Datatype *type) {
    MPI_Reduce_local(in, in_out, *count, *type, MPI_SUM);
    const size_t resident = resident_host_bytes();
    if (resident > most_resident) most_resident = resident;
}

static void scratch_is_bounded(void) {
    const int count = 96 * MIB / sizeof(int);
    int *numbers = sequence(DEVICE, count, rank, 1);
    MPI_Op op;
    MPI_Request request;
    MPI_Op_create(add_and_measure, 1, &op);
    const size_t before = resident_host_bytes();
    MPI_Allreduce(MPI_IN_PLACE, numbers, count, MPI_INT, op, WORLD);
    MPI_Iallreduce(MPI_IN_PLACE, numbers, count, MPI_INT, op, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(most_resident > 0 && most_resident < before + 40 * MIB);
    EXPECT_SEQUENCE(numbers, count, ranks * ranks * (ranks - 1) / 2, ranks * ranks);
    MPI_Op_free(&op);
    release(DEVICE, numbers);
}

static size_t allocated_host_bytes(void) {
    const struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

/* Each sets up a persistent stock reduction, in case it is staged. */
static void requests_leave_nothing_behind(void) {
    enum { COUNT = 16384, ROUNDS = 100 };
    int *in = sequence(DEVICE, COUNT, rank, 1), *out = sequence(DEVICE, COUNT, 0, 0);
    size_t before = 0;
    for (int round = -10; round < ROUNDS; round++) {
        if (round == 0) before = allocated_host_bytes();
        MPI_Request request;
        MPI_Iallreduce(in, out, COUNT, MPI_INT, MPI_SUM, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    EXPECT(allocated_host_bytes() < before + ROUNDS / 4 * COUNT * sizeof(int));
    EXPECT_SEQUENCE(out, COUNT, ranks * (ranks - 1) / 2, ranks);
    release(DEVICE, in), release(DEVICE, out);
}

CASES(CASE(operators_and_types), CASE(fortran_types), CASE(long_doubles), CASE(all_forms), CASE(long_vectors), CASE(sums_of_reals),
      CASE(mixed_memory), CASE(host_only), CASE(user_operator), CASE(split_communicators), CASE(two_groups),
      CASE(overlapping), CASE(persistent_in_any_order), CASE(rank_order), CASE(local_on_device), CASE(local_mixed),
      CASE_WITH(threads, THREADED), CASE(scratch_is_bounded), CASE(requests_leave_nothing_behind),
      CASE(scatter_ragged_blocks), CASE(scatter_onto_own_block),
      CASE(heap_and_stack_are_not_asked_about), CASE(host_buffer_is_asked_about_once),
      CASE_WITH(runtime_comes_late, LATE_RUNTIME))
