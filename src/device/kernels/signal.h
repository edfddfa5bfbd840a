/* How a launch tells hosts of its own end, which is sooner than its stream could. */
typedef struct {
    u64 state; /* device memory that starts with a u32 of zero */
    u64 done;  /* a pinned u64 that gets `number` at the end; zero: none */
    u64 number;
    u64 fence; /* what must see the launch's writes by then */
} Signal;

enum { NO_FENCE, DEVICE_FENCE, SYSTEM_FENCE };

#ifdef STORE_FLAG
DEVICE_FN void fence_for(u64 fence) {
    if (fence == DEVICE_FENCE) FENCE_DEVICE();
    if (fence == SYSTEM_FENCE) FENCE_SYSTEM();
}

DEVICE_FN int is_last_to_arrive(u32 *arrived, u32 blocks) {
    if (blocks == 1) return 1;
    if (ATOMIC_ADD(arrived, 1u) + 1 < blocks) return 0;
    *(volatile u32 *)arrived = 0;
    return 1;
}

/* For each block, after a barrier that follows its last write. */
DEVICE_FN void signal_end(const Signal signal) {
    if (THREAD != 0 || !signal.done) return;
    fence_for(signal.fence);
    if (is_last_to_arrive(AT(u32, signal.state), BLOCKS)) STORE_FLAG(AT(u64, signal.done), signal.number);
}
#else
#define signal_end(signal) ((void)0)
#endif
