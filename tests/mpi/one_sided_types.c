/* One-sided operations with derived types, held against packing and reducing on the host. */
#include "window.h"

/* Every type has INTS ints, and reaches less than HALF bytes to either side of its address. */
enum { INTS = 1200, SHAPES = 9, HALF = 32 * 1024, BYTES = 2 * HALF };

typedef struct {
    MPI_Datatype type;
    int count;
} shape;

static shape make_shape(int number) {
    MPI_Datatype type, inner;
    int count = 1, scattered[INTS];
    for (int i = 0; i < INTS; i++) scattered[i] = i * 7 % INTS * 3 + i % 2;
    MPI_Type_vector(3, 2, 5, MPI_INT, &inner);
    switch (number) {
    case 0: MPI_Type_dup(MPI_INT, &type), count = INTS; break;
    case 1: MPI_Type_vector(INTS / 4, 4, 7, MPI_INT, &type); break;
    case 2: MPI_Type_vector(INTS / 2, 2, -3, MPI_INT, &type); break;
    case 3: MPI_Type_create_indexed_block(INTS, 1, scattered, MPI_INT, &type); break;
    case 4: MPI_Type_create_resized(inner, -8, 100, &type), count = INTS / 6; break;
    case 5: MPI_Type_create_hindexed(1, (int[]){INTS}, (MPI_Aint[]){-40}, MPI_INT, &type); break;
    case 6:
        MPI_Type_create_subarray(3, (int[]){12, 14, 16}, (int[]){10, 10, 12}, (int[]){1, 2, 3}, MPI_ORDER_C,
                                 MPI_INT, &type);
        break;
    case 7:
        MPI_Type_create_darray(2, 1, 1, (int[]){2 * INTS}, (int[]){MPI_DISTRIBUTE_CYCLIC}, (int[]){3}, (int[]){2},
                               MPI_ORDER_C, MPI_INT, &type);
        break;
    default:
        MPI_Type_create_struct(2, (int[]){4, 1}, (MPI_Aint[]){64, 4}, (MPI_Datatype[]){MPI_INT, inner}, &type);
        count = INTS / 10;
    }
    MPI_Type_free(&inner);
    MPI_Type_commit(&type);
    return (shape){type, count};
}

/* A host image of the pattern `to_seed`, after data of the pattern `from_seed` has been copied or added to it. */
static uint8_t *expected(int to_shape, int to_seed, int from_shape, int from_seed, MPI_Op op) {
    shape to = make_shape(to_shape), from = make_shape(from_shape);
    uint8_t *image = new_pattern(BYTES, to_seed), *source = new_pattern(BYTES, from_seed);
    int operand[INTS], old[INTS];
    MPI_Pack(source + HALF, from.count, from.type, operand, sizeof operand, &(int){0}, WORLD);
    MPI_Pack(image + HALF, to.count, to.type, old, sizeof old, &(int){0}, WORLD);
    if (op != MPI_REPLACE) MPI_Reduce_local(old, operand, INTS, MPI_INT, op);
    MPI_Unpack(operand, sizeof operand, &(int){0}, image + HALF, to.count, to.type, WORLD);
    free(source), MPI_Type_free(&to.type), MPI_Type_free(&from.type);
    return image;
}

static void expect_image(const void *memory, uint8_t *image) {
    EXPECT_BYTES(memory, image, BYTES);
    free(image);
}

/* Every shape is the target's, against the origin's that is `step` further. Types are freed inside the epoch. */
static void shapes_on(flavour flavour, memory_kind kind, memory_kind own_kind, int step, bool accumulates) {
    enum { WRITTEN = 10, READ = 20, OUT = 30, IN = 40 };
    window w = open_window(flavour, kind, 2 * BYTES);
    uint8_t *out = filled(own_kind, BYTES, OUT + rank), *in = allocate(own_kind, BYTES);
    for (int target = 0; target < SHAPES; target++) {
        int origin = (target + step) % SHAPES;
        STEP("flavour %d in %s memory, %s shape %d, target shape %d", flavour, kind_name(kind),
             kind_name(own_kind), origin, target);
        shape own = make_shape(origin), theirs = make_shape(target);
        fill(w.base, BYTES, WRITTEN + rank), fill(w.base + BYTES, BYTES, READ + rank), fill(in, BYTES, IN);
        MPI_Aint at = w.start[next] + HALF;
        open_epoch(target % EPOCH_KINDS, w.win);
        if (accumulates) {
            MPI_Get_accumulate(out + HALF, own.count, own.type, in + HALF, own.count, own.type, next, at, theirs.count,
                               theirs.type, MPI_BXOR, w.win);
        } else {
            MPI_Put(out + HALF, own.count, own.type, next, at, theirs.count, theirs.type, w.win);
            MPI_Get(in + HALF, own.count, own.type, next, at + BYTES, theirs.count, theirs.type, w.win);
        }
        MPI_Type_free(&own.type), MPI_Type_free(&theirs.type);
        close_epoch(target % EPOCH_KINDS, w.win);
        MPI_Op op = accumulates ? MPI_BXOR : MPI_REPLACE;
        expect_image(w.base, expected(target, WRITTEN + rank, origin, OUT + previous, op));
        expect_image(in, expected(origin, IN, target, (accumulates ? WRITTEN : READ) + next, MPI_REPLACE));
    }
    release(own_kind, out), release(own_kind, in), close_window(&w);
}

static void typed_put_and_get(void) {
    for (int step = 0; step < 4; step++)
        shapes_on(step % 2 ? DYNAMIC : CREATED, DEVICE, step < 3 ? DEVICE : HOST, step, false);
}

static void typed_accumulate(void) {
    shapes_on(CREATED, DEVICE, DEVICE, 1, true);
    shapes_on(DYNAMIC, DEVICE, HOST, 0, true);
}

static void typed_host_windows(void) {
    shapes_on(ALLOCATED, HOST, DEVICE, 1, false);
    shapes_on(ALLOCATED, HOST, DEVICE, 2, true);
    shapes_on(CREATED, HOST, DEVICE, 3, false);
}

/* Both ends are absolute addresses. */
static void bottom(void) {
    window w = open_window(DYNAMIC, DEVICE, KIB);
    void *out = filled(DEVICE, KIB, rank);
    MPI_Datatype types[2];
    MPI_Aint addresses[] = {(MPI_Aint)out, w.start[next]};
    for (int i = 0; i < 2; i++) {
        MPI_Aint halves[] = {addresses[i] + KIB / 2, addresses[i]};
        MPI_Type_create_hindexed_block(2, KIB / 2, halves, MPI_BYTE, types + i);
        MPI_Type_commit(types + i);
    }
    open_epoch(FENCE, w.win);
    MPI_Put(MPI_BOTTOM, 1, types[0], next, 0, 1, types[1], w.win);
    close_epoch(FENCE, w.win);
    EXPECT_PATTERN(w.base, KIB, previous);
    MPI_Type_free(types), MPI_Type_free(types + 1), release(DEVICE, out), close_window(&w);
}

/* Types with padding, types that the kernel lacks, and types that Open MPI knows under another name. */
static void unusual_elements(void) {
    enum { COUNT = 1000 };
    typedef struct {
        double value;
        int place, padding;
    } pair;
    static struct {
        pair pairs[COUNT];
        long double wide[COUNT];
        unsigned long large[COUNT];
        bool truths[COUNT];
    } initial, operand, final;
    for (int i = 0; i < COUNT; i++) {
        initial.pairs[i] = (pair){i % 3, 1, 77}, operand.pairs[i] = (pair){1, 2, 88};
        final.pairs[i] = i % 3 ? initial.pairs[i] : (pair){1, 2, 77};
        initial.wide[i] = i, operand.wide[i] = 0.5, final.wide[i] = i + 0.5;
        initial.large[i] = i, operand.large[i] = final.large[i] = i + 5;
        initial.truths[i] = i % 2, operand.truths[i] = true, final.truths[i] = !(i % 2);
    }
    for (flavour flavour = CREATED; flavour <= ALLOCATED; flavour += ALLOCATED) {
        window w = open_window(flavour, DEVICE, sizeof initial);
        uint8_t *out = allocate(DEVICE, sizeof operand);
        upload(w.base, &initial, sizeof initial), upload(out, &operand, sizeof operand);
        open_epoch(FENCE, w.win);
#define AT(field) ((char *)initial.field - (char *)&initial)
#define ACCUMULATE(field, type, op) \
    MPI_Accumulate(out + AT(field), COUNT, type, next, AT(field), COUNT, type, op, w.win)
        ACCUMULATE(pairs, MPI_DOUBLE_INT, MPI_MAXLOC);
        ACCUMULATE(wide, MPI_LONG_DOUBLE, MPI_SUM);
        ACCUMULATE(large, MPI_UNSIGNED_LONG, MPI_MAX);
        ACCUMULATE(truths, MPI_C_BOOL, MPI_LXOR);
        close_epoch(FENCE, w.win);
        EXPECT_BYTES(w.base, &final, sizeof final);
        release(DEVICE, out), close_window(&w);
    }
}

/* osc/rdma sends a fragment for each int. The late rank finds the other in MPI_Win_free, so it hardly polls there. */
static void freed_after_many_pieces(void) {
    static int memory[3 * INTS], values[INTS];
    MPI_Datatype strided;
    MPI_Type_vector(INTS, 1, 3, MPI_INT, &strided);
    MPI_Type_commit(&strided);
    for (int round = 0; round < 20; round++) {
        MPI_Win win;
        for (int i = 0; i < INTS; i++) values[i] = round + i;
        MPI_Win_create(memory, sizeof memory, 1, MPI_INFO_NULL, WORLD, &win);
        MPI_Win_fence(0, win);
        MPI_Put(values, INTS, MPI_INT, next, 0, 1, strided, win);
        MPI_Win_fence(0, win);
        if (rank == round % 2) usleep(1000);
        MPI_Win_free(&win);
        for (int i = 0; i < INTS; i++) EXPECT_EQ(memory[3 * i], values[i]);
    }
    MPI_Type_free(&strided);
}

CASES(CASE(typed_put_and_get), CASE(typed_accumulate), CASE(typed_host_windows), CASE(bottom), CASE(unusual_elements),
      CASE(freed_after_many_pieces))
