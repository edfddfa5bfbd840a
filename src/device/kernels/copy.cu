/* The copy kernel: serves a ring of copies that the host fills in pinned memory (see ring.rs).
 * Reads of one line of host memory queue up at 1.5 us each, so block 0 alone polls it. That block copies the
 * small jobs and relays every job to a ring in device memory, from which the others take their parts. */
#include "span.h"

#define RING_JOBS 1024
#define IDLE_FETCH 4
#define BUSY_FETCH 32
#define MOST_GIVEN 8

/* The top byte of each word holds the lap of the ring, so a half-written job is never mistaken for a new one. */
typedef struct __attribute__((aligned(16))) {
    u64 to;
    u64 from;
    u64 shape; /* bytes: 32 bits, first block: 8, parts: 8, leaves the device: 1. No parts: launch number `bytes` ends here. */
    u64 unused;
} Job;

/* Device memory, zero at first. */
typedef struct {
    Job relayed[RING_JOBS];
    u32 finished_parts[RING_JOBS];
    u64 cursors[256]; /* the next job of each block */
    u64 end;          /* where block 0 stopped, and in which launch */
} RingState;

typedef struct {
    u64 jobs;    /* pinned Job[RING_JOBS] */
    u64 done;    /* pinned u64[RING_JOBS]: one more than the number of the slot's last finished job */
    u64 leaving; /* pinned u64: the last launch that timed out */
    u64 state;
    u64 linger_ns;
    u64 launch;
    u64 first_given, given_count; /* if there are any, the launch serves only these jobs, and reads no ring */
    u64 given[MOST_GIVEN][3];
} CopyArgs;

typedef struct {
    union {
        u128 halves[2 * BUSY_FETCH];
        Job jobs[BUSY_FETCH];
    } fetched;
    u32 may_leave;
} Workspace;

#define PAYLOAD(word) ((word) & 0x00ffffffffffffffull)
#define BYTES(job) ((u32)(job)->shape)
#define FIRST_BLOCK(job) ((u32)((job)->shape >> 32) & 0xff)
#define PARTS(job) ((u32)((job)->shape >> 40) & 0xff)
#define LEAVES_DEVICE(job) ((job)->shape >> 48 & 1)

/* The part of a job that this block copies; PARTS(job) or more when it has none. Parts wrap around past block 0. */
DEVICE_FN u32 own_part(const Job *job) {
    const u32 first = FIRST_BLOCK(job);
    if (BLOCK == 0 || first == 0) return BLOCK == first ? 0 : PARTS(job);
    return BLOCK >= first ? BLOCK - first : BLOCK + BLOCKS - 1 - first;
}

/* Zero: the word is of job `number`. Below 128: of a later job, so `number` finished without this block. */
DEVICE_FN u32 laps_ahead(u64 word, u64 number) { return (u32)((word >> 56) - (number / RING_JOBS + 1)) & 0xff; }

DEVICE_FN int is_whole(const Job *job, u64 number) {
    return (laps_ahead(job->to, number) | laps_ahead(job->from, number) | laps_ahead(job->shape, number)) == 0;
}

DEVICE_FN int has_arrived(const Job *job, u64 number) {
    return is_whole(job, number) || laps_ahead(job->shape, number) - 1 < 127;
}

DEVICE_FN int has_own_part(const Job *job, u64 number) { return own_part(job) < PARTS(job) && is_whole(job, number); }

DEVICE_FN void copy_own_part(const Job *job) {
    copy_part(PAYLOAD(job->to), PAYLOAD(job->from), BYTES(job), (BYTES(job) + PARTS(job) - 1) / PARTS(job), own_part(job));
}

DEVICE_FN void report_own_part(const CopyArgs *args, RingState *state, const Job *job, u64 number) {
    const u64 slot = number % RING_JOBS;
    if (LEAVES_DEVICE(job)) FENCE_SYSTEM();
    else FENCE_DEVICE();
    if (PARTS(job) > 1) {
        if (ATOMIC_ADD(&state->finished_parts[slot], 1u) + 1 < PARTS(job)) return;
        *(volatile u32 *)&state->finished_parts[slot] = 0;
    }
    *(volatile u64 *)AT(u64, args->done + slot * sizeof(u64)) = number + 1;
}

DEVICE_FN u64 end_word(const CopyArgs *args, u64 next) { return next << 16 | (args->launch & 0xffff); }

/* Each block has one part of one job. The rest is for the next launch that reads the ring, which starts after them. */
DEVICE_FN void serve_given(const CopyArgs *args, RingState *state) {
    Job job = {0, 0, 0, 0};
    u32 index = 0, part = 0;
    for (u32 i = 0, start = 0; i < MOST_GIVEN; i++) {
        const Job other = {args->given[i][0], args->given[i][1], args->given[i][2], 0};
        if (i < args->given_count && BLOCK >= start) job = other, index = i, part = BLOCK - start;
        start += PARTS(&other);
    }
    FORGET_PEER_DATA();
    copy_part(PAYLOAD(job.to), PAYLOAD(job.from), BYTES(&job), (BYTES(&job) + PARTS(&job) - 1) / PARTS(&job), part);
    BARRIER();
    if (THREAD == 0) report_own_part(args, state, &job, args->first_given + index);
    if (BLOCK != 0) return;
    const u64 first = state->cursors[0], end = args->first_given + args->given_count;
    BARRIER();
    for (u64 number = first + THREAD; number < end; number += THREADS) {
        const u64 lap = (number / RING_JOBS + 1) << 56;
        const Job empty = {lap, lap, lap, 0};
        state->relayed[number % RING_JOBS] = empty;
    }
    for (u32 block = THREAD; block < 256; block += THREADS) state->cursors[block] = end;
}

KERNEL(copy_ring, CopyArgs) {
    BLOCK_SHARED(Workspace, shared);
    RingState *state = AT(RingState, args.state);
    if (args.given_count > 0) {
        serve_given(&args, state);
        return;
    }
    const u128 *ring = BLOCK == 0 ? (const u128 *)SPAN(args.jobs, sizeof state->relayed) : (const u128 *)state->relayed;
    const Job *jobs = shared->fetched.jobs;
    u64 next = state->cursors[BLOCK], busy_at = NOW_NS();
    u32 fetch = BUSY_FETCH;
    int stopped = 0, leaving = BLOCK != 0;
    while (!stopped) {
        for (u32 half = THREAD; half < 2 * fetch; half += THREADS)
            shared->fetched.halves[half] = load_fresh_u128(ring + (2 * next + half) % (2 * RING_JOBS));
        if (THREAD == THREADS - 1)
            shared->may_leave = BLOCK == 0 ? NOW_NS() - busy_at > args.linger_ns : load_fresh_u64(&state->end) == end_word(&args, next);
        BARRIER();

        u32 ready = 0;
        for (; !stopped && ready < fetch && has_arrived(&jobs[ready], next + ready); ready++) {
            /* A launch that has timed out may still be here. The end of a later one is its end too, and stays for that one. */
            const int launches_ahead = (int)(BYTES(&jobs[ready]) - (u32)args.launch);
            stopped = BLOCK == 0 && PARTS(&jobs[ready]) == 0 && launches_ahead >= 0;
            if (stopped && launches_ahead > 0) break;
        }
        if (ready > 0) {
            if (BLOCK == 0)
                for (u32 half = THREAD; half < 2 * ready; half += THREADS)
                    store_through_u128((u128 *)state->relayed + (2 * next + half) % (2 * RING_JOBS), &shared->fetched.halves[half]);
            FORGET_PEER_DATA();
            for (u32 job = 0; job < ready; job++)
                if (has_own_part(&jobs[job], next + job)) copy_own_part(&jobs[job]);
            BARRIER();
            for (u32 job = THREAD; job < ready; job += THREADS)
                if (has_own_part(&jobs[job], next + job)) report_own_part(&args, state, &jobs[job], next + job);
            next += ready;
            busy_at = NOW_NS();
        } else if (leaving && shared->may_leave) {
            stopped = 1;
        } else if (shared->may_leave) {
            /* Say so, then look once more: the host sees this word, or this block sees the host's job. */
            if (THREAD == 0) *(volatile u64 *)AT(u64, args.leaving) = args.launch;
            if (THREAD == 0) FENCE_SYSTEM();
            leaving = 1;
        } else {
            YIELD();
        }
        fetch = ready > 1 || BLOCK != 0 ? BUSY_FETCH : IDLE_FETCH;
        BARRIER();
    }
    if (THREAD == 0) state->cursors[BLOCK] = next;
    if (THREAD == 0 && BLOCK == 0) *(volatile u64 *)&state->end = end_word(&args, next);
}
