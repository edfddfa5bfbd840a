/* The reduction kernel (see reduce.rs): combines its inputs from the first to the last, element by element.
 * A thread takes 16 bytes, a whole number of elements of every type, and reads them from an input before it writes
 * them to the output with the same index. So an output may be that input. */
#define MOST_OPERANDS 64

enum { SUM, PRODUCT, MAXIMUM, MINIMUM, AND, OR, XOR, BIT_AND, BIT_OR, BIT_XOR, MAX_LOCATION, MIN_LOCATION, REPLACE };
enum {
    I8, U8, I16, U16, I32, U32, I64, U64, F32, F64, COMPLEX_F32, COMPLEX_F64,
    I16_I32, I32_I32, I64_I32, I64_I64, F32_I32, F64_I32, F32_F32, F64_F64
};
enum { TOTAL, INCLUSIVE, EXCLUSIVE };

typedef struct {
    u64 bytes;
    u32 operation, element, scan;
    u32 data_mask; /* which of 16 bytes are not padding */
    u32 alignment; /* of all addresses */
    u32 input_count, output_count;
    u64 inputs[MOST_OPERANDS];
    u64 outputs[MOST_OPERANDS]; /* zero: none */
} ReduceArgs;

typedef struct {
    GLOBAL u8 *inputs[MOST_OPERANDS], *outputs[MOST_OPERANDS];
} Operands;

typedef union {
    u128 whole;
    u8 u8s[16];
    u16 u16s[8];
    u32 u32s[4];
    u64 u64s[2];
    short i16s[8];
    int i32s[4];
    i64 i64s[2];
    float f32s[4];
    double f64s[2];
} Word;

/* Unrolled, so that a word stays in registers. */
#if defined(__CUDACC_RTC__) || defined(__HIP__) || defined(__OPENCL_VERSION__)
#define EACH(i, count) _Pragma("unroll") for (u32 i = 0; i < (count); i++)
#else
#define EACH(i, count) for (u32 i = 0; i < (count); i++)
#endif

DEVICE_FN Word load_word(const GLOBAL u8 *from, u32 mask, u32 alignment) {
    Word word;
    if (mask == 0xffff && alignment >= 16) {
        word.whole = *(const GLOBAL u128 *)from;
        return word;
    }
    EACH(quarter, 4) {
        u32 value = 0;
        if ((mask >> 4 * quarter & 15) == 15 && alignment >= 4) value = ((const GLOBAL u32 *)from)[quarter];
        else EACH(i, 4) if (mask >> (4 * quarter + i) & 1) value |= (u32)from[4 * quarter + i] << 8 * i;
        word.u32s[quarter] = value;
    }
    return word;
}

DEVICE_FN void store_word(GLOBAL u8 *to, Word word, u32 mask, u32 alignment) {
    if (mask == 0xffff && alignment >= 16) {
        *(GLOBAL u128 *)to = word.whole;
        return;
    }
    EACH(quarter, 4) {
        const u32 value = word.u32s[quarter];
        if ((mask >> 4 * quarter & 15) == 15 && alignment >= 4) ((GLOBAL u32 *)to)[quarter] = value;
        else EACH(i, 4) if (mask >> (4 * quarter + i) & 1) to[4 * quarter + i] = (u8)(value >> 8 * i);
    }
}

/* The macros below set `out` from `left` and `right`. */
#define LANES(Type, lanes, expression)                     \
    EACH(i, 16 / sizeof(Type)) {                           \
        const Type a = left.lanes[i], b = right.lanes[i];  \
        out.lanes[i] = (Type)(expression);                 \
    }

/* Flipping the sign bit orders signed numbers as unsigned ones. */
#define INTEGERS(Type, lanes, is_signed)                                                              \
    do {                                                                                              \
        const Type sign = (Type)((Type)(is_signed) << (8 * sizeof(Type) - 1));                        \
        if (operation == SUM) LANES(Type, lanes, a + b)                                               \
        else if (operation == PRODUCT) LANES(Type, lanes, 1u * a * b)                                 \
        else if (operation <= MINIMUM)                                                                \
            LANES(Type, lanes, ((b ^ sign) > (a ^ sign)) == (operation == MAXIMUM) ? b : a)           \
        else LANES(Type, lanes, truth_table >> ((a != 0) + (b != 0)) & 1)                             \
    } while (0)

#define REALS(Type, lanes)                                                \
    do {                                                                  \
        if (operation == SUM) LANES(Type, lanes, a + b)                   \
        else if (operation == PRODUCT) LANES(Type, lanes, a * b)          \
        else if (operation == MAXIMUM) LANES(Type, lanes, b > a ? b : a)  \
        else LANES(Type, lanes, b < a ? b : a)                            \
    } while (0)

#define COMPLEX_PRODUCTS(Type, lanes)                                         \
    EACH(i, 8 / sizeof(Type)) {                                               \
        const Type a = left.lanes[2 * i], b = left.lanes[2 * i + 1];          \
        const Type c = right.lanes[2 * i], d = right.lanes[2 * i + 1];        \
        out.lanes[2 * i] = a * c - b * d, out.lanes[2 * i + 1] = a * d + b * c; \
    }

/* `count` pairs, each with its location in its second half. Of equal values the lower location wins. */
#define PAIRS(count, values, locations)                                                             \
    EACH(i, count) {                                                                                \
        const u32 v = i * 8 / sizeof *out.values, k = (i * 8 + 8 / (count)) / sizeof *out.locations; \
        if (operation == MAX_LOCATION ? left.values[v] > right.values[v] : left.values[v] < right.values[v]) \
            out.values[v] = left.values[v], out.locations[k] = left.locations[k];                   \
        else if (left.values[v] == right.values[v] && !(right.locations[k] < left.locations[k]))    \
            out.locations[k] = left.locations[k];                                                   \
    }

DEVICE_FN Word combine(u32 operation, u32 element, Word left, Word right) {
    /* By the number of true operands. */
    const u32 truth_table = operation == AND ? 4 : operation == OR ? 6 : 2;
    Word out = right;
    if (operation == REPLACE) return out;
    if (operation >= BIT_AND && operation <= BIT_XOR) {
        LANES(u64, u64s, operation == BIT_AND ? a & b : operation == BIT_OR ? a | b : a ^ b)
        return out;
    }
    if (operation == SUM && element == COMPLEX_F32) element = F32;
    if (operation == SUM && element == COMPLEX_F64) element = F64;
    switch (element) {
    case I8: case U8: INTEGERS(u8, u8s, element == I8); break;
    case I16: case U16: INTEGERS(u16, u16s, element == I16); break;
    case I32: case U32: INTEGERS(u32, u32s, element == I32); break;
    case I64: case U64: INTEGERS(u64, u64s, element == I64); break;
    case F32: REALS(float, f32s); break;
    case F64: REALS(double, f64s); break;
    case COMPLEX_F32: COMPLEX_PRODUCTS(float, f32s) break;
    case COMPLEX_F64: COMPLEX_PRODUCTS(double, f64s) break;
    case I16_I32: PAIRS(2, i16s, i32s) break;
    case I32_I32: PAIRS(2, i32s, i32s) break;
    case I64_I32: PAIRS(1, i64s, i32s) break;
    case I64_I64: PAIRS(1, i64s, i64s) break;
    case F32_I32: PAIRS(2, f32s, i32s) break;
    case F64_I32: PAIRS(1, f64s, i32s) break;
    case F32_F32: PAIRS(2, f32s, f32s) break;
    case F64_F64: PAIRS(1, f64s, f64s) break;
    }
    return out;
}

KERNEL(reduce, ReduceArgs) {
    BLOCK_SHARED(Operands, operands);
    FORGET_PEER_DATA();
    for (u32 k = THREAD; k < args.input_count; k += THREADS) operands->inputs[k] = SPAN(args.inputs[k], args.bytes);
    for (u32 k = THREAD; k < args.output_count; k += THREADS)
        operands->outputs[k] = args.outputs[k] ? SPAN(args.outputs[k], args.bytes) : 0;
    BARRIER();

    for (u64 at = 16 * ((u64)BLOCK * THREADS + THREAD); at < args.bytes; at += 16 * (u64)BLOCKS * THREADS) {
        const u32 mask = args.data_mask & (args.bytes - at < 16 ? (1u << (args.bytes - at)) - 1 : 0xffff);
        Word next = load_word(operands->inputs[0] + at, mask, args.alignment), total = next;
        for (u32 k = 0; k < args.input_count; k++) {
            /* Two loads are in flight, which hides the latency of memory. */
            const Word input = next, before = total;
            if (k + 1 < args.input_count) next = load_word(operands->inputs[k + 1] + at, mask, args.alignment);
            if (k > 0) total = combine(args.operation, args.element, total, input);
            if (args.scan != TOTAL && operands->outputs[k])
                store_word(operands->outputs[k] + at, args.scan == INCLUSIVE ? total : before, mask, args.alignment);
        }
        for (u32 k = 0; args.scan == TOTAL && k < args.output_count; k++)
            if (operands->outputs[k]) store_word(operands->outputs[k] + at, total, mask, args.alignment);
    }
}
