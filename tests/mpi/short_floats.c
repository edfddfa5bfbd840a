/* Reductions of fp16 and bfloat16, bit for bit against sums in fp32 that are rounded once.
 * FERRY_TEST_HOST_RANKS has a bit for each rank whose buffers are on the host. */
#include "forms.h"
#include "usage.h"

#include <math.h>
#include <mpi-ext.h>

typedef enum { FP16, BFLOAT16 } format;
typedef enum { ALLREDUCE, REDUCE, SCAN, EXSCAN, SCATTER_BLOCK, COLLECTIVES } collective;
typedef union {
    float value;
    uint32_t bits;
    _Float16 half;
    uint16_t low;
} number;

static float widen(format f, uint16_t bits) {
    return f == FP16 ? (float)(number){.low = bits}.half : (number){.bits = (uint32_t)bits << 16}.value;
}

static uint16_t narrow(format f, float value) {
    if (isnan(value)) return 0x7fff;
    if (f == FP16) return (number){.half = (_Float16)value}.low;
    const uint32_t bits = (number){value}.bits, rest = bits & 0xffff;
    return (uint16_t)((bits >> 16) + (rest > 0x8000 || (rest == 0x8000 && bits >> 16 & 1)));
}

/* Most are of like size, so that rounding matters. The others are any bits: subnormal, infinite or no number. */
static uint16_t input_of(format f, int owner, int index) {
    const uint64_t random = scramble(scramble(owner + 1) + index);
    return index % 4 ? narrow(f, (float)(random % 4001) / 999 - 2) : (uint16_t)random;
}

static uint16_t result_of(format f, MPI_Op op, int contributors, int index) {
    float total = widen(f, input_of(f, 0, index));
    for (int owner = 1; owner < contributors; owner++) {
        const float x = widen(f, input_of(f, owner, index));
        total = op == MPI_SUM ? total + x : op == MPI_PROD ? total * x : (op == MPI_MAX ? x > total : x < total) ? x : total;
    }
    return narrow(f, total);
}

static void check(format f, MPI_Datatype type, MPI_Comm comm, collective what, form form, MPI_Op op, int count) {
    STEP("format %d, collective %d, form %d, %d elements", f, what, form, count);
    const memory_kind kind = setting("FERRY_TEST_HOST_RANKS", 0) >> rank & 1 ? HOST : DEVICE;
    const int inputs = what == SCATTER_BLOCK ? count * ranks : count, named = type == MPI_BYTE ? 2 * count : count;
    const size_t bytes = inputs * sizeof(uint16_t);
    uint16_t *host = allocate(HOST, bytes), *in = allocate(kind, bytes), *out = allocate(kind, bytes);
    MPI_Request pending, *request = &pending;
    for (int i = 0; i < inputs; i++) host[i] = input_of(f, rank, i);
    upload(in, host, bytes);
    watch_order(kind, in, bytes), watch_order(kind, out, bytes);
    begin_order();
    if (what == ALLREDUCE) IN_FORM(Allreduce, allreduce, in, out, named, type, op);
    if (what == REDUCE) IN_FORM(Reduce, reduce, in, out, named, type, op, ranks - 1);
    if (what == SCAN) IN_FORM(Scan, scan, in, out, named, type, op);
    if (what == EXSCAN) IN_FORM(Exscan, exscan, in, out, named, type, op);
    if (what == SCATTER_BLOCK) IN_FORM(Reduce_scatter_block, reduce_scatter_block, in, out, named, type, op);
    complete_form(form, request);
    end_order();
    const int contributors = what == SCAN ? rank + 1 : what == EXSCAN ? rank : what == REDUCE && rank < ranks - 1 ? 0 : ranks;
    for (int i = 0; i < count; i++) host[i] = result_of(f, op, contributors, (what == SCATTER_BLOCK ? rank * count : 0) + i);
    if (contributors) EXPECT_BYTES(out, host, count * sizeof(uint16_t));
    release(kind, in), release(kind, out), free(host);
}

/* 60 reductions. */
static void sweep(format f, MPI_Datatype type) {
    MPI_Comm comm = chosen_copy(WORLD);
    if (f == BFLOAT16) MPI_Comm_set_info(comm, info_with("ferry_bfloat16", "True"));
    EXPECT_EQ(has_key(comm, "ferry_bfloat16"), f == BFLOAT16);
    for (int i = 0; i < COLLECTIVES * FORMS * 4; i++)
        check(f, type, comm, i % COLLECTIVES, i % FORMS, (MPI_Op[]){MPI_SUM, MPI_PROD, MPI_MAX, MPI_MIN}[i % 4],
              (int[]){1, 1003, 70001}[i / 20]);
    MPI_Comm_free(&comm);
}

static void sweep_halves(MPI_Datatype type, const char *name) {
    int size = 0;
    if (type != MPI_DATATYPE_NULL) MPI_Type_size(type, &size);
    if (size == 2) sweep(FP16, type);
    else if (rank == 0) printf("skipped this Open MPI has no %s\n", name);
}

static void halves(void) {
#ifndef MPIX_C_FLOAT16
#define MPIX_C_FLOAT16 MPI_DATATYPE_NULL
#endif
    sweep_halves(MPIX_C_FLOAT16, "MPIX_C_FLOAT16");
}

static void fortran_halves(void) {
#ifndef MPI_REAL2
#define MPI_REAL2 MPI_DATATYPE_NULL
#endif
    sweep_halves(MPI_REAL2, "MPI_REAL2");
}

static void bfloats(void) { sweep(BFLOAT16, MPI_UINT16_T); }
static void bfloats_as_bytes(void) { sweep(BFLOAT16, MPI_BYTE); }

static void integers_without_the_key(void) {
    uint16_t *sum = allocate(DEVICE, sizeof *sum);
    upload(sum, &(uint16_t){0x1fc0}, sizeof *sum);
    MPI_Allreduce(MPI_IN_PLACE, sum, 1, MPI_UINT16_T, MPI_SUM, WORLD);
    EXPECT_BYTES(sum, &(uint16_t){0x1fc0 * ranks}, sizeof *sum);
}

CASES(CASE(halves), CASE(fortran_halves), CASE(bfloats), CASE(bfloats_as_bytes), CASE(integers_without_the_key))
