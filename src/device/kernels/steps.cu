/* The step kernel (see steps.rs). A step waits for flags, copies or reduces, and sets the same flags.
 * Each block takes its steps in their order, and skips those in which it has no part. */
#include "combine.h"
#include "layout.h"
#include "signal.h"
#include "span.h"

#define STEP_WORDS 208
#define FEW_WORDS 56
#define POLLS_PER_LOOK_AT_HOST 4096
/* The operating system sets this bit in a robust mutex when its owner dies. */
#define OWNER_DIED 0x40000000u

enum { NOTHING, COPY, PACK, REDUCE };

/* The addresses of its flags follow it, and then the arguments of its work. */
typedef struct {
    u8 work, waits, signals, flag_count;
    u8 words, fence;
    u16 first_block;
    u64 parts, awaited, signalled;
} Step;

/* Device memory, zero between launches. */
typedef struct {
    u32 arrived[64]; /* for the launch, and then for each of its steps */
    u32 is_orphaned; /* the process has died, so nothing more may be done or signalled */
} StepsState;

typedef struct {
    Signal signal; /* with an owner, its state is a StepsState */
    u64 owner;     /* a pinned robust mutex, which the process holds; zero if no step waits or signals */
    u64 word_count;
} Launch;

typedef struct {
    Launch launch;
    u64 words[STEP_WORDS];
} StepsArgs;

/* Long arguments cost the host a microsecond a launch. */
typedef struct {
    Launch launch;
    u64 words[FEW_WORDS];
} FewStepsArgs;

typedef struct {
    u64 words[STEP_WORDS];
    Operands operands;
    u32 is_orphaned;
} Workspace;

/* False if the process dies first. */
DEVICE_FN int await_flag(u64 flag, u64 value, u64 owner) {
    for (u32 polls = 1; LOAD_FLAG(AT(u64, flag)) != value; polls++) {
        if (polls % POLLS_PER_LOOK_AT_HOST == 0 && *(const volatile u32 *)AT(u32, owner) & OWNER_DIED) return 0;
        YIELD();
    }
    return 1;
}

/* Both kernels share these, which are long and would take the short paths' registers. */
OUTLINED_FN void pack_any(const PackArgs *args, u32 part, u32 parts) { pack_part(args, part, parts); }
OUTLINED_FN void reduce_any(const ReduceShape *shape, const Operands *operands, u32 part, u32 parts) {
    reduce_part(*shape, operands, part, parts);
}

/* A sum of whole words, with eight loads in flight. `element` is a constant. */
DEVICE_FN void sum_part(u32 element, const ReduceShape *shape, const u64 *inputs, u32 part, u32 parts) {
    enum { DEPTH = 4 };
    const u64 bytes = shape->bytes, stride = 16 * (u64)parts * THREADS, *outputs = inputs + shape->input_count;
    for (u64 at = 16 * ((u64)part * THREADS + THREAD); at < bytes; at += DEPTH * stride) {
        Word totals[DEPTH] = {0}, next[DEPTH] = {0};
#define EACH_WORD(i) EACH(i, DEPTH) if (at + i * stride < bytes)
        EACH_WORD(i) totals[i].whole = *AT(u128, inputs[0] + at + i * stride);
        for (u32 k = 1; k < shape->input_count; k++) {
            EACH_WORD(i) next[i].whole = *AT(u128, inputs[k] + at + i * stride);
            EACH(i, DEPTH) totals[i] = combine(SUM, element, totals[i], next[i]);
        }
        for (u32 k = 0; k < shape->output_count; k++)
            if (outputs[k]) EACH_WORD(i) *AT(u128, outputs[k] + at + i * stride) = totals[i].whole;
    }
}

/* A sum of so few numbers, such as a norm, that each thread takes one. */
#define SUM_SCALARS(Type, shape, inputs)                                                                       \
    do {                                                                                                       \
        const u64 at = THREAD * sizeof(Type), *outputs = inputs + shape->input_count;                          \
        if (at >= shape->bytes) break;                                                                         \
        Type total = 0, next[8];                                                                               \
        for (u32 k = 0; k < shape->input_count; k += 8) {                                                      \
            EACH(i, 8) next[i] = k + i < shape->input_count ? *AT(Type, inputs[k + i] + at) : 0;               \
            EACH(i, 8) if (k + i < shape->input_count) total = k + i == 0 ? next[i] : total + next[i];         \
        }                                                                                                      \
        for (u32 k = 0; k < shape->output_count; k++)                                                          \
            if (outputs[k]) *AT(Type, outputs[k] + at) = total;                                                \
    } while (0)

DEVICE_FN void do_work(const Step *step, const u64 *work, Operands *operands, u32 part) {
    const u32 parts = (u32)step->parts;
    if (step->work == COPY) copy_part(work[0], work[1], work[2], (u32)work[3], part);
    if (step->work == PACK) pack_any((const PackArgs *)work, part, parts);
    if (step->work != REDUCE) return;
    const ReduceShape *shape = (const ReduceShape *)work;
    const u64 *inputs = work + sizeof *shape / sizeof *work, *outputs = inputs + shape->input_count;
    for (u32 k = 0; part == 0 && k < shape->input_count; k++) READS(inputs[k], shape->bytes);
    for (u32 k = 0; part == 0 && k < shape->output_count; k++) WRITES(outputs[k], shape->bytes);
    const u32 element = shape->element == I32 ? U32 : shape->element, size = element == F64 ? 8 : 4;
    const u32 is_sum = shape->operation == SUM && shape->scan == TOTAL && (element == F32 || element == F64 || element == U32);
    if (is_sum && parts == 1 && shape->bytes <= THREADS * size && shape->alignment >= size) {
        if (element == F32) SUM_SCALARS(float, shape, inputs);
        else if (element == F64) SUM_SCALARS(double, shape, inputs);
        else SUM_SCALARS(u32, shape, inputs);
    } else if (is_sum && shape->alignment >= 16 && shape->bytes % 16 == 0) {
        if (element == F32) sum_part(F32, shape, inputs, part, parts);
        else if (element == F64) sum_part(F64, shape, inputs, part, parts);
        else sum_part(U32, shape, inputs, part, parts);
    } else {
        for (u32 k = THREAD; k < shape->input_count; k += THREADS) operands->inputs[k] = SPAN(inputs[k], shape->bytes);
        for (u32 k = THREAD; k < shape->output_count; k += THREADS)
            operands->outputs[k] = outputs[k] ? SPAN(outputs[k], shape->bytes) : 0;
        BARRIER();
        reduce_any(shape, operands, part, parts);
    }
}

DEVICE_FN void take_steps(const Launch args, Workspace *shared) {
    StepsState *state = args.owner ? AT(StepsState, args.signal.state) : 0;
    if (THREAD == THREADS - 1) shared->is_orphaned = state ? *(const volatile u32 *)&state->is_orphaned : 0;
    BARRIER();

    for (u32 at = 0, index = 1; at < args.word_count; index++) {
        const Step *step = (const Step *)(shared->words + at);
        const u64 *flags = (const u64 *)(step + 1);
        const u32 part = (BLOCK + BLOCKS - step->first_block % BLOCKS) % BLOCKS;
        at += step->words;
        if (part >= step->parts) continue;
        for (u32 i = THREAD; step->waits && i < step->flag_count; i += THREADS)
            if (!await_flag(flags[i], step->awaited, args.owner)) state->is_orphaned = shared->is_orphaned = 1;
        BARRIER();
        if (shared->is_orphaned) return;
        FORGET_PEER_DATA();
        do_work(step, flags + step->flag_count, &shared->operands, part);
        BARRIER();
        if (THREAD == 0 && step->signals) {
            fence_for(step->fence);
            if (is_last_to_arrive(&state->arrived[index], (u32)step->parts))
                for (u32 i = 0; i < step->flag_count; i++) STORE_FLAG(AT(u64, flags[i]), step->signalled);
        }
        /* A later step may wait for these very flags to change back. */
        if (step->work == NOTHING) BARRIER();
    }
    signal_end(args.signal);
}

#define STEP_KERNEL(name, Args)                                                                      \
    KERNEL(name, Args) {                                                                             \
        BLOCK_SHARED(Workspace, shared);                                                             \
        for (u32 i = THREAD; i < args.launch.word_count; i += THREADS) shared->words[i] = args.words[i]; \
        take_steps(args.launch, shared);                                                             \
    }
STEP_KERNEL(run_steps, StepsArgs)
STEP_KERNEL(run_few_steps, FewStepsArgs)
