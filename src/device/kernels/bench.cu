/* The kernels of `ferry bench`. */

/* Strides over `count` items with the whole grid. */
#define FOR_EACH(index, count) \
    for (u64 index = (u64)BLOCK * THREADS + THREAD; index < (count); index += (u64)BLOCKS * THREADS)

DEVICE_FN u32 pattern(u64 word) {
    u32 mixed = (u32)word * 0x9e3779b1u;
    return mixed ^ (mixed >> 15);
}

/* Word i of the span is pattern(first_word + i) + offset. The span starts on a word, and may end within one. */
typedef struct {
    u64 address, bytes, first_word;
    u64 wrong_words; /* The address of a u32, for bench_verify. */
    u64 offset;
} PatternArgs;

KERNEL(bench_fill, PatternArgs) {
    GLOBAL u8 *data = SPAN(args.address, args.bytes);
    FOR_EACH(word, (args.bytes + 3) / 4) {
        u32 value = pattern(args.first_word + word) + (u32)args.offset;
        if (word < args.bytes / 4) {
            ((GLOBAL u32 *)data)[word] = value;
        } else {
            for (u32 byte = 0; byte < args.bytes % 4; byte++) data[word * 4 + byte] = (u8)(value >> (8 * byte));
        }
    }
}

KERNEL(bench_verify, PatternArgs) {
    const GLOBAL u8 *data = SPAN(args.address, args.bytes);
    u32 wrong = 0;
    FOR_EACH(word, (args.bytes + 3) / 4) {
        u32 value = pattern(args.first_word + word) + (u32)args.offset;
        if (word < args.bytes / 4) {
            wrong += ((const GLOBAL u32 *)data)[word] != value;
        } else {
            u32 differs = 0;
            for (u32 byte = 0; byte < args.bytes % 4; byte++)
                differs |= data[word * 4 + byte] != (u8)(value >> (8 * byte));
            wrong += differs;
        }
    }
    if (wrong) ATOMIC_ADD(AT(u32, args.wrong_words), wrong);
}

/* A grid is `planes` planes between two ghost planes. It is the part from `first_word` on of a ring of `ring_words`. */
typedef struct {
    u64 from, to, plane_words, planes, first_word, ring_words;
} StencilArgs;

/* A cell holds its pattern plus an age. Its next age is one more than its two neighbours' ages less its own. */
KERNEL(bench_stencil, StencilArgs) {
    const u64 plane_words = args.plane_words;
    const GLOBAL u32 *from = (const GLOBAL u32 *)SPAN(args.from, (args.planes + 2) * plane_words * 4);
    GLOBAL u32 *to = (GLOBAL u32 *)SPAN(args.to, (args.planes + 2) * plane_words * 4);
    FOR_EACH(owned, args.planes * plane_words) {
        u64 cell = owned + plane_words, word = args.first_word + owned;
        u64 below = word >= plane_words ? word - plane_words : word + args.ring_words - plane_words;
        u64 above = word + plane_words < args.ring_words ? word + plane_words : word + plane_words - args.ring_words;
        u32 ages = (from[cell - plane_words] - pattern(below)) + (from[cell + plane_words] - pattern(above));
        to[cell] = pattern(word) + ages - (from[cell] - pattern(word)) + 1;
    }
}

typedef struct {
    u64 to, from, words, factor, increment;
} AdvanceArgs;

KERNEL(bench_advance, AdvanceArgs) {
    const GLOBAL u32 *from = (const GLOBAL u32 *)SPAN(args.from, args.words * 4);
    GLOBAL u32 *to = (GLOBAL u32 *)SPAN(args.to, args.words * 4);
    FOR_EACH(word, args.words) to[word] = (u32)(args.factor * from[word] + args.increment);
}

/* A norm adds up the changes of the cells in fixed point, so that it does not depend on the order. */
typedef struct {
    u32 own[2]; /* of even and of odd iterations */
    u32 total, hash_of_totals;
} Norms;

typedef struct {
    u64 from, to, norms, width, rows, parity;
} JacobiArgs;

KERNEL(bench_jacobi, JacobiArgs) {
    BLOCK_SHARED(u32, of_block);
    const u32 width = (u32)args.width;
    const GLOBAL float *from = (const GLOBAL float *)SPAN(args.from, (args.rows + 2) * width * 4);
    GLOBAL float *to = (GLOBAL float *)SPAN(args.to, (args.rows + 2) * width * 4);
    GLOBAL Norms *norms = AT(Norms, args.norms);
    u32 change = 0;
    if (THREAD == 0) *of_block = 0;
    if (THREAD == 0 && BLOCK == 0)
        norms->hash_of_totals = pattern(norms->hash_of_totals) + norms->total, norms->own[1 - args.parity] = 0;
    BARRIER();
    FOR_EACH(owned, args.rows * width) {
        const u64 cell = owned + width;
        const u32 x = (u32)owned % width;
        const float left = x > 0 ? from[cell - 1] : 1, right = x + 1 < width ? from[cell + 1] : 0, old = from[cell];
        const float mean = (left + right + from[cell - width] + from[cell + width]) / 4;
        to[cell] = mean;
        change += (u32)((mean > old ? mean - old : old - mean) * (1 << 24));
    }
    ATOMIC_ADD(of_block, change);
    BARRIER();
    if (THREAD == 0) ATOMIC_ADD(&norms->own[args.parity], *of_block);
}

/* The doubles of a grid that a message holds: at the listed `places` if there is a list, or else in rows. */
typedef struct {
    u64 grid, packed, places;
    u32 doubles, row_length, row_stride, stride;
} GatherArgs;

DEVICE_FN GLOBAL u64 *grid_double(const GatherArgs *args, u32 index) {
    const u32 place = args->places ? *AT(u32, args->places + index * sizeof(u32))
                                   : index / args->row_length * args->row_stride + index % args->row_length * args->stride;
    return AT(u64, args->grid + place * sizeof(u64));
}

KERNEL(bench_pack, GatherArgs) {
    FOR_EACH(index, args.doubles) *AT(u64, args.packed + index * sizeof(u64)) = *grid_double(&args, (u32)index);
}

KERNEL(bench_unpack, GatherArgs) {
    FOR_EACH(index, args.doubles) *grid_double(&args, (u32)index) = *AT(u64, args.packed + index * sizeof(u64));
}

typedef struct {
    u64 counts; /* The address of two u32: blocks that have run, and a sum that keeps the arithmetic from being dropped. */
    u64 rounds;
} LoadArgs;

KERNEL(bench_load, LoadArgs) {
    u32 value = THREAD + 1;
    for (u32 round = 0; round < (u32)args.rounds; round++) value = pattern(value);
    if (THREAD == 0) ATOMIC_ADD(AT(u32, args.counts), 1u);
    if (value == 1) ATOMIC_ADD(AT(u32, args.counts + sizeof(u32)), value);
}
