/* Any reduction in any form, checked against the same call on host buffers. */
#pragma once
#include "forms.h"

typedef enum { ALLREDUCE, REDUCE, SCAN, EXSCAN, SCATTER, SCATTER_BLOCK, COLLECTIVES } collective;
enum { GUARD = 32 };

/* An element is one or two numbers: i for an integer, b for a truth value, f for a real. What is left is padding. */
typedef struct {
    char family;
    int offset, bytes;
} field;
typedef struct {
    const char *name;
    MPI_Datatype handle;
    field fields[2];
} element;
#define NUMBER(handle, family, bytes) ((element){#handle, handle, {{family, 0, bytes}}})
#define PAIR(handle, family, bytes, ...) ((element){#handle, handle, {{family, 0, bytes}, {__VA_ARGS__}}})
#define COMPLEX(handle, bytes) ((element){#handle, handle, {{'f', 0, bytes}, {'f', bytes, bytes}}})
#define INTS NUMBER(MPI_INT, 'i', 4)
#define DOUBLES NUMBER(MPI_DOUBLE, 'f', 8)

typedef struct {
    collective what;
    form form;
    element type;
    MPI_Op op;
    int count, root;
    bool in_place;
    MPI_Comm comm;
    memory_kind from, to;
    /* Of the buffers from their allocations, in bytes. */
    int skew;
    /* Set by `prepare`. */
    int counts[MOST_RANKS], inputs, outputs;
    size_t extent, bytes;
    uint8_t *input, *output, *before, *expected;
    MPI_Request request;
} reduction;

static inline reduction sum_of(collective what, form form, int count) {
    return (reduction){what, form, INTS, MPI_SUM, count, .comm = WORLD, .from = DEVICE, .to = DEVICE};
}

static inline int call(reduction *r, form form, MPI_Comm comm, const void *in, void *out) {
    MPI_Datatype type = r->type.handle;
    MPI_Request *request = &r->request;
    switch (r->what) {
    case ALLREDUCE: return IN_FORM(Allreduce, allreduce, in, out, r->count, type, r->op);
    case REDUCE: return IN_FORM(Reduce, reduce, in, out, r->count, type, r->op, r->root);
    case SCAN: return IN_FORM(Scan, scan, in, out, r->count, type, r->op);
    case EXSCAN: return IN_FORM(Exscan, exscan, in, out, r->count, type, r->op);
    case SCATTER: return IN_FORM(Reduce_scatter, reduce_scatter, in, out, r->counts, type, r->op);
    default: return IN_FORM(Reduce_scatter_block, reduce_scatter_block, in, out, r->count, type, r->op);
    }
}

/* Reals are small whole numbers, so that results do not depend on the order. Zeros and ties are common. */
static inline void write_field(uint8_t *at, field f, uint64_t random) {
    const int small = (int)(random >> 8 & 0xff) % 5 - 2;
    const int64_t integer = f.family == 'b' ? (int64_t)(random & 1) : random & 2 ? small : (int64_t)scramble(random);
    const float narrow = (float)small;
    const double wide = small;
    const long double widest = small;
    const void *real = f.bytes == 4 ? (const void *)&narrow : f.bytes == 8 ? (const void *)&wide : &widest;
    memcpy(at + f.offset, f.family == 'f' ? real : &integer, f.bytes);
}

static inline void write_elements(const reduction *r, uint8_t *host, int count, uint64_t seed) {
    for (int i = 0; i < count; i++)
        for (int k = 0; k < 2; k++)
            write_field(host + i * r->extent, r->type.fields[k], scramble(scramble(seed) + 2 * i + k));
}

static inline long double real_at(const uint8_t *at, int bytes) {
    union {
        float narrow;
        double wide;
        long double widest;
    } real;
    memcpy(&real, at, bytes);
    return bytes == 4 ? real.narrow : bytes == 8 ? real.wide : real.widest;
}

/* Checks `count` results, and that no other byte has changed. In place, the input that follows them may be spoilt. */
static inline void expect_elements(const reduction *r, int count) {
    uint8_t *actual = download(r->output, r->bytes);
    const size_t start = GUARD + r->skew;
    for (int i = 0; i < (r->in_place ? r->inputs : count); i++)
        for (int k = 0; k < 2; k++) {
            const field f = r->type.fields[k];
            const size_t at = i * r->extent + f.offset;
            uint8_t *got = actual + start + at, *want = r->expected + at;
            if (i < count && (f.family == 'f' ? real_at(got, f.bytes) != real_at(want, f.bytes) : memcmp(got, want, f.bytes)))
                FAIL("element %d of %d is wrong", i, count);
            memcpy(got, r->before + start + at, f.bytes);
        }
    EXPECT(!memcmp(actual, r->before, r->bytes));
    free(actual);
}

/* Gives the buffers new contents, and works out the result on the host. Returns the error class of that. */
static inline int refill(reduction *r) {
    static uint64_t seed;
    seed += 2 * MOST_RANKS;
    uint8_t *input = new_pattern(r->bytes, seed + rank), *aligned = new_pattern(r->bytes, 0);
    write_elements(r, input + GUARD + r->skew, r->inputs, seed + rank);
    write_elements(r, aligned, r->inputs, seed + rank);
    write_pattern(r->before, r->bytes, seed + MOST_RANKS + rank);
    if (r->in_place) memcpy(r->before, input, r->bytes);
    upload(r->input, input, r->bytes);
    upload(r->output, r->before, r->bytes);
    int class;
    MPI_Error_class(call(r, BLOCKING, r->comm, aligned, r->expected), &class);
    free(input);
    free(aligned);
    return class;
}

/* Between two groups, `root` is that of the call and `count` must be a multiple of both sizes. */
static inline int prepare(reduction *r) {
    int own, size, is_inter;
    MPI_Aint lower_bound, extent;
    MPI_Comm_rank(r->comm, &own);
    MPI_Comm_size(r->comm, &size);
    MPI_Comm_test_inter(r->comm, &is_inter);
    MPI_Type_get_extent(r->type.handle, &lower_bound, &extent);
    if (is_inter && r->what >= SCATTER) r->count /= size;
    r->inputs = r->outputs = r->count;
    if (r->what >= SCATTER) {
        /* Uneven blocks: the second is the longest, and the third is empty. */
        r->inputs = 0;
        for (int i = 0; i < size; i++) {
            const int uneven = i == 1 ? 2 * r->count + 1 : i == 2 ? 0 : r->count;
            r->inputs += r->counts[i] = r->what == SCATTER && !is_inter ? uneven : r->count;
        }
        r->outputs = r->counts[own];
    }
    if (r->what == REDUCE && r->root != (is_inter ? MPI_ROOT : own)) r->outputs = 0, r->in_place = false;
    if (r->what == EXSCAN && own == 0) r->outputs = 0;
    r->extent = extent;
    r->bytes = r->inputs * r->extent + 2 * GUARD + r->skew;
    r->input = allocate(r->from, r->bytes), r->output = allocate(r->to, r->bytes);
    r->before = allocate(HOST, r->bytes), r->expected = allocate(HOST, r->bytes);
    return refill(r);
}

static inline void begin_order_of(reduction *r) {
    chosen_world();
    watch_order(r->from, r->input, r->bytes), watch_order(r->to, r->output, r->bytes);
    begin_order();
}

static inline int begin(reduction *r) {
    const size_t start = GUARD + r->skew;
    MPI_Comm comm = r->comm == WORLD ? chosen_world() : r->comm;
    return call(r, r->form, comm, r->in_place ? MPI_IN_PLACE : r->input + start, r->output + start);
}

static inline void await_result(reduction *r) {
    if (r->form != BLOCKING) EXPECT_EQ(MPI_Wait(&r->request, MPI_STATUS_IGNORE), MPI_SUCCESS);
    end_order();
    expect_elements(r, r->outputs);
}

static inline void discard(reduction *r) {
    release(r->from, r->input);
    release(r->to, r->output);
    free(r->before);
    free(r->expected);
}

/* Returns whether the operator applies to the type. If not, device buffers must give the same error. */
static inline bool check(reduction r) {
    STEP("collective %d, form %d, %d of %s, in place %d, %s to %s, skew %d", r.what, r.form, r.count, r.type.name,
         r.in_place, kind_name(r.from), kind_name(r.to), r.skew);
    int class, expected_class = prepare(&r);
    if (r.form != PERSISTENT) begin_order_of(&r);
    MPI_Error_class(begin(&r), &class);
    EXPECT_EQ(class, expected_class);
    if (class != MPI_SUCCESS) {
        EXPECT_EQ(class, MPI_ERR_OP);
    } else if (r.form == PERSISTENT) {
        for (int round = 0; round < 2; round++) {
            refill(&r);
            begin_order_of(&r);
            MPI_Start(&r.request);
            await_result(&r);
        }
        MPI_Request_free(&r.request);
    } else {
        await_result(&r);
    }
    discard(&r);
    return class == MPI_SUCCESS;
}

/* Every collective in every form, in place and not, with the other fields of `r`. */
static inline void check_all_forms(reduction r) {
    int size;
    MPI_Comm_size(r.comm, &size);
    for (int i = 0; i < COLLECTIVES * FORMS * 2; i++) {
        r.what = i % COLLECTIVES, r.form = i / COLLECTIVES % FORMS, r.in_place = i / (COLLECTIVES * FORMS);
        r.root = i / COLLECTIVES % size;
        EXPECT(check(r));
    }
}
