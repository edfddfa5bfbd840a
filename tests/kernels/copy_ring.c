/* Runs the copy kernel as one thread, on a ring that is filled beforehand. Prints which jobs are done after each launch. */
#include <stdio.h>
#include "host_dialect.h"
#include "copy.cu"

static const u64 NO_REMOVALS;
static const struct emulator_context CONTEXT = {.threads = 1, .blocks = 1, .removals = &NO_REMOVALS};
static Workspace workspace;
static u64 clock_ns;

const struct emulator_context *ferry_emulator_context(void) { return &CONTEXT; }
u8 *ferry_emulator_translate(u64 address, u64 bytes, u64 alignment) { return (void)bytes, (void)alignment, (u8 *)address; }
void ferry_emulator_register(const char *name, void (*entry)(const void *), u64 bytes) { (void)name, (void)entry, (void)bytes; }
void *ferry_emulator_block_shared(u64 bytes) { return (void)bytes, &workspace; }
void ferry_emulator_barrier(u32 line) { (void)line; }
void ferry_emulator_yield(void) {}
void ferry_emulator_count(u64 address, u64 bytes, u32 is_written) { (void)address, (void)bytes, (void)is_written; }
u64 ferry_emulator_now(void) { return clock_ns++; }

static Job jobs[RING_JOBS];
static u64 done[RING_JOBS], leaving, job_count;
static RingState state;
static char source = 'x', targets[] = "...";

static void add(const void *to, u64 shape) {
    const u64 lap = 1ull << 56;
    jobs[job_count++] = (Job){(u64)to | lap, (u64)&source | lap, shape | lap, 0};
}

static void add_copy(int index) { add(&targets[index], 1 | 1ull << 40); }
static void add_end(u64 launch) { add(NULL, (u32)launch); }

static void run(u64 launch) {
    copy_ring_body((CopyArgs){.jobs = (u64)jobs, .done = (u64)done, .leaving = (u64)&leaving, .state = (u64)&state,
                              .linger_ns = 10, .launch = launch});
    printf("%s ", targets);
}

int main(void) {
    /* The low half of the launch's number wraps around. */
    const u64 first = 0xffffffff;
    add_end(first - 1), add_copy(0), add_end(first + 1), add_copy(1), add_end(first + 2), add_copy(2);
    for (u64 launch = first; launch < first + 4; launch++) run(launch);
    return 0;
}
