/* Copies of plain bytes by one block. */

/* Four loads in flight for each thread hide the latency of memory. */
#define COPY_WORDS(Word, load, to, from, bytes)                                              \
    do {                                                                                     \
        Word *out = (Word *)(to);                                                            \
        const Word *in = (const Word *)(from);                                               \
        const u32 count = (bytes) / sizeof(Word), step = THREADS;                            \
        for (u32 i = THREAD; i < count; i += 4 * step) {                                     \
            Word a = load(in + i), b = a, c = a, d = a;                                      \
            if (i + 3 * step < count) {                                                      \
                b = load(in + i + step), c = load(in + i + 2 * step), d = load(in + i + 3 * step); \
                out[i + step] = b, out[i + 2 * step] = c, out[i + 3 * step] = d;             \
            } else if (i + step < count) {                                                   \
                b = load(in + i + step);                                                     \
                if (i + 2 * step < count) out[i + 2 * step] = load(in + i + 2 * step);       \
                out[i + step] = b;                                                           \
            }                                                                                \
            out[i] = a;                                                                      \
        }                                                                                    \
    } while (0)

DEVICE_FN u64 load_fresh_u64(const u64 *from) { return *(const volatile u64 *)from; }

/* Copies as many whole rounds of the block as there are, with twice the loads in flight. Returns the bytes in them. */
DEVICE_FN u32 copy_deep_rounds(u128 *to, const u128 *from, u32 bytes) {
    enum { DEPTH = 8 };
    const u32 step = THREADS, count = bytes / sizeof(u128);
    u32 done = 0;
    for (; done + DEPTH * step <= count; done += DEPTH * step) {
        u128 words[DEPTH];
        for (u32 i = 0; i < DEPTH; i++) words[i] = load_payload_u128(from + done + THREAD + i * step);
        for (u32 i = 0; i < DEPTH; i++) to[done + THREAD + i * step] = words[i];
    }
    return done * sizeof(u128);
}

/* Copies with the widest word that both ends can be aligned to. */
DEVICE_FN void copy_span(u64 to_address, u64 from_address, u32 bytes) {
    u8 *to = SPAN(to_address, bytes);
    const u8 *from = SPAN(from_address, bytes);
    READS(from_address, bytes), WRITES(to_address, bytes);
    const u32 skew = (u32)(to_address ^ from_address);
    const u32 width = skew & 3 ? 1 : skew & 4 ? 4 : skew & 8 || bytes < 16 ? 8 : 16;
    const u32 to_boundary = (u32)-to_address & (width - 1);
    const u32 head = to_boundary < bytes ? to_boundary : bytes;
    const u32 body = (bytes - head) & ~(width - 1);
    const u32 deep = width == 16 ? copy_deep_rounds((u128 *)(to + head), (const u128 *)(from + head), body) : 0;
    if (width == 16) COPY_WORDS(u128, load_payload_u128, to + head + deep, from + head + deep, body - deep);
    else if (width == 8) COPY_WORDS(u64, LOAD_PAYLOAD, to + head, from + head, body);
    else if (width == 4) COPY_WORDS(u32, LOAD_PAYLOAD, to + head, from + head, body);
    else COPY_WORDS(u8, LOAD_PAYLOAD, to, from, body);
    for (u32 i = THREAD; i < bytes - body; i += THREADS) {
        const u32 at = i < head ? i : i + body;
        to[at] = LOAD_PAYLOAD(from + at);
    }
}

/* Copies a part of a range that is cut into parts of at least `part_bytes`. */
DEVICE_FN void copy_part(u64 to, u64 from, u64 bytes, u32 part_bytes, u32 part) {
    const u64 whole_lines = (part_bytes + 127) & ~127u, start = part * whole_lines;
    if (start < bytes) copy_span(to + start, from + start, (u32)(bytes - start < whole_lines ? bytes - start : whole_lines));
}
