/* GPU work that lasts until the host lets it go, or gives up. It is a kernel on CUDA, and a host function elsewhere. */
#pragma once
#include "harness.h"

#include <time.h>

enum { WAITING, LET_GO, GAVE_UP };

/* One thread reads the word until it is not zero, or writes 2 to it after 30 s. */
static const char WAITING_KERNEL[] =
    ".version 7.0\n.target sm_52\n.address_size 64\n"
    ".visible .entry wait(.param .u64 word) {\n"
    ".reg .u64 at, end, now; .reg .u32 state; .reg .pred more;\n"
    "ld.param.u64 at, [word]; mov.u64 end, %globaltimer; add.u64 end, end, 30000000000;\n"
    "again: ld.volatile.u32 state, [at]; setp.ne.u32 more, state, 0; @more ret;\n"
    "mov.u64 now, %globaltimer; setp.lt.u64 more, now, end; @more bra again;\n"
    "st.volatile.u32 [at], 2; ret; }\n";

static volatile int *waiting_state;
static void *waiting_kernel;

static inline void wait_on_host(void *unused) {
    (void)unused;
    for (time_t start = time(NULL); *waiting_state == WAITING; usleep(200))
        if (time(NULL) - start > 30) *waiting_state = GAVE_UP;
}

static inline void start_waiting(void *stream) {
    if (!waiting_state) waiting_state = allocate(PINNED, sizeof(int));
    *waiting_state = WAITING;
    if (!runtime_is("cuda")) {
        GPU(LaunchHostFunc, stream, wait_on_host, NULL);
        return;
    }
    int (*load)(void **, const void *) = cuda_driver("cuModuleLoadData");
    int (*find)(void **, void *, const char *) = cuda_driver("cuModuleGetFunction");
    int (*launch)(void *, int, int, int, int, int, int, int, void *, void **, void **) = cuda_driver("cuLaunchKernel");
    void *module;
    if (!waiting_kernel) EXPECT(!load(&module, WAITING_KERNEL) && !find(&waiting_kernel, module, "wait"));
    EXPECT_EQ(launch(waiting_kernel, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&waiting_state}, NULL), 0);
}

static inline void expect_patience(void) {
    if (*waiting_state == GAVE_UP) FAIL("an MPI call has waited for work that is not its own");
}

static inline void let_go(void) {
    expect_patience();
    *waiting_state = LET_GO;
}

static inline void *new_stream(unsigned flags) {
    void *stream;
    GPU(StreamCreateWithFlags, &stream, flags);
    return stream;
}
