/* Reductions (see reduce.rs), which combine their inputs from the first to the last, element by element.
 * A thread takes 16 bytes, a whole number of elements of every type, and reads them from an input before it writes
 * them to the output with the same index. So an output may be that input. */
#define MOST_OPERANDS 64

enum { SUM, PRODUCT, MAXIMUM, MINIMUM, AND, OR, XOR, BIT_AND, BIT_OR, BIT_XOR, MAX_LOCATION, MIN_LOCATION, REPLACE };
enum {
    I8, U8, I16, U16, I32, U32, I64, U64, F32, F64, COMPLEX_F32, COMPLEX_F64,
    I16_I32, I32_I32, I64_I32, I64_I64, F32_I32, F64_I32, F32_F32, F64_F64, F16, BF16
};
enum { TOTAL, INCLUSIVE, EXCLUSIVE };

typedef struct {
    u64 bytes;
    u32 operation, element, scan;
    u32 data_mask; /* which of 16 bytes are not padding */
    u32 alignment; /* of all addresses */
    u32 input_count, output_count;
    u32 segment_count; /* only for reduce.cu */
} ReduceShape;

typedef struct {
    GLOBAL u8 *inputs[MOST_OPERANDS], *outputs[MOST_OPERANDS]; /* an output may be null */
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

DEVICE_FN void reduce_word(ReduceShape shape, const SHARED Operands *operands, u64 at, u32 mask) {
    Word next = {0}, total = {0};
    for (u32 k = 0; k < shape.input_count; k++) {
        Word input = next;
        if (mask != 0xffff || shape.alignment < 16) {
            input = load_word(operands->inputs[k] + at, mask, shape.alignment);
        } else if (k % 2 == 0) {
            /* Two loads in flight hide the latency of memory. More would spill registers. */
            input.whole = *(const GLOBAL u128 *)(operands->inputs[k] + at);
            if (k + 1 < shape.input_count) next.whole = *(const GLOBAL u128 *)(operands->inputs[k + 1] + at);
        }
        const Word before = total;
        total = k > 0 ? combine(shape.operation, shape.element, total, input) : input;
        if (shape.scan != TOTAL && operands->outputs[k])
            store_word(operands->outputs[k] + at, shape.scan == INCLUSIVE ? total : before, mask, shape.alignment);
    }
    for (u32 k = 0; shape.scan == TOTAL && k < shape.output_count; k++)
        if (operands->outputs[k]) store_word(operands->outputs[k] + at, total, mask, shape.alignment);
}

typedef union {
    float value;
    u32 bits;
} Single;

/* Where the dialect has no instructions for them. */
#ifndef HAS_HALF
DEVICE_FN float from_half(u16 bits) {
    const u32 exponent = bits >> 10 & 31, fraction = bits & 1023;
    Single single;
    if (exponent == 0) single.value = (float)fraction / (1 << 24);
    else single.bits = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
    single.bits |= (u32)(bits & 0x8000) << 16;
    return single.value;
}

DEVICE_FN u16 to_half(float value) {
    Single single = {value};
    const u32 sign = single.bits >> 16 & 0x8000, size = single.bits &= 0x7fffffff;
    if (size >= 0x477ff000) return (u16)(sign | 0x7c00);
    if (size >= 0x38800000) return (u16)(sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13);
    /* The last place of one half is that of a subnormal result, so the addition rounds it. */
    single.value += 0.5f;
    return (u16)(sign | (single.bits - 0x3f000000));
}
#endif

DEVICE_FN float widen(u32 element, u16 bits) {
    Single single;
    single.bits = (u32)bits << 16;
    return element == F16 ? from_half(bits) : single.value;
}

/* Rounds to the nearest, and to even. Processors differ in their NaNs, so there is only one. */
DEVICE_FN Word narrow(u32 element, const float *values) {
    Word word;
    EACH(i, 8) {
        const Single single = {values[i]};
        const u16 rounded = element == F16 ? to_half(values[i]) : (u16)((single.bits + 0x7fff + (single.bits >> 16 & 1)) >> 16);
        word.u16s[i] = values[i] == values[i] ? rounded : 0x7fff;
    }
    return word;
}

/* Floats of 16 bits are combined as those of 32, and rounded once. */
DEVICE_FN void reduce_short_floats(ReduceShape shape, const SHARED Operands *operands, u64 at, u32 mask) {
    Word next = load_word(operands->inputs[0] + at, mask, shape.alignment);
    float totals[8] = {0};
    for (u32 k = 0; k < shape.input_count; k++) {
        const Word input = next;
        if (k + 1 < shape.input_count) next = load_word(operands->inputs[k + 1] + at, mask, shape.alignment);
        if (shape.scan == EXCLUSIVE && operands->outputs[k])
            store_word(operands->outputs[k] + at, narrow(shape.element, totals), mask, shape.alignment);
        EACH(i, 8) {
            const float a = totals[i], b = widen(shape.element, input.u16s[i]);
            const int takes_later = k == 0 || (shape.operation == MAXIMUM ? b > a : b < a);
            totals[i] = k > 0 && shape.operation == SUM ? a + b : k > 0 && shape.operation == PRODUCT ? a * b : takes_later ? b : a;
        }
        if (shape.scan == INCLUSIVE && operands->outputs[k])
            store_word(operands->outputs[k] + at, narrow(shape.element, totals), mask, shape.alignment);
    }
    next = narrow(shape.element, totals);
    for (u32 k = 0; shape.scan == TOTAL && k < shape.output_count; k++)
        if (operands->outputs[k]) store_word(operands->outputs[k] + at, next, mask, shape.alignment);
}

/* The share of the block that has `part`. */
DEVICE_FN void reduce_part(ReduceShape shape, const SHARED Operands *operands, u32 part, u32 parts) {
    for (u64 at = 16 * ((u64)part * THREADS + THREAD); at < shape.bytes; at += 16 * (u64)parts * THREADS) {
        const u32 mask = shape.data_mask & (shape.bytes - at < 16 ? (1u << (shape.bytes - at)) - 1 : 0xffff);
        if (shape.element >= F16 && shape.operation != REPLACE) reduce_short_floats(shape, operands, at, mask);
        else reduce_word(shape, operands, at, mask);
    }
}
