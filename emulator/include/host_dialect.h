/* The names of src/device/kernels/portable.h, defined for the host. The other half is src/kernel.rs. */
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
typedef struct __attribute__((aligned(16))) { u64 low, high; } u128;

enum { EMULATOR_WINDOWS = 8 };

/* The state of the stream worker that runs the kernel; `Context` in src/kernel.rs. */
struct emulator_context {
    u32 thread, threads, block, blocks;
    const volatile u64 *removals;
    u64 removals_seen;
    struct emulator_window { u64 start, bytes, backing; } windows[EMULATOR_WINDOWS];
};

/* Constant, because a fiber never leaves its worker. */
__attribute__((const)) const struct emulator_context *ferry_emulator_context(void);
__attribute__((cold)) u8 *ferry_emulator_translate(u64 address, u64 bytes, u64 alignment);
void ferry_emulator_register(const char *name, void (*entry)(const void *), u64 argument_bytes);
void *ferry_emulator_block_shared(u64 bytes);
void ferry_emulator_barrier(u32 line);
void ferry_emulator_yield(void);
void ferry_emulator_count(u64 address, u64 bytes, u32 is_written);
u64 ferry_emulator_now(void);

#define DEVICE_FN static inline __attribute__((always_inline, unused))
#define OUTLINED_FN static

DEVICE_FN u8 *emulator_span(u64 address, u64 bytes, u64 alignment) {
    const struct emulator_context *context = ferry_emulator_context();
    if (address % alignment == 0 && *context->removals == context->removals_seen)
        for (int i = 0; i < EMULATOR_WINDOWS; i++) {
            const struct emulator_window *window = &context->windows[i];
            u64 offset = address - window->start;
            if (offset < window->bytes && bytes <= window->bytes - offset) return (u8 *)(window->backing + offset);
        }
    return ferry_emulator_translate(address, bytes, alignment);
}

/* Two levels, so that a name that is itself a macro is expanded before it is pasted. */
#define KERNEL(name, Args) EMULATOR_KERNEL(name, Args)
#define EMULATOR_KERNEL(name, Args)                                  \
    static void name##_body(const Args args);                        \
    static void name##_entry(const void *bytes) {                    \
        Args args;                                                   \
        __builtin_memcpy(&args, bytes, sizeof args);                 \
        name##_body(args);                                           \
    }                                                                \
    __attribute__((constructor)) static void name##_register(void) { \
        ferry_emulator_register(#name, name##_entry, sizeof(Args));  \
    }                                                                \
    static void name##_body(const Args args)

#define THREAD (ferry_emulator_context()->thread)
#define THREADS (ferry_emulator_context()->threads)
#define BLOCK (ferry_emulator_context()->block)
#define BLOCKS (ferry_emulator_context()->blocks)

#define BLOCK_SHARED(Type, name) Type *const name = ferry_emulator_block_shared(sizeof(Type))
#define BARRIER() ferry_emulator_barrier(__LINE__)
#define YIELD() ferry_emulator_yield()
#define FENCE_DEVICE() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define FENCE_SYSTEM() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define FORGET_PEER_DATA() BARRIER()
#define ATOMIC_ADD(pointer, value) __atomic_fetch_add(pointer, value, __ATOMIC_SEQ_CST)
#define NOW_NS() ferry_emulator_now()

#define LOAD_FLAG(flag) __atomic_load_n(flag, __ATOMIC_SEQ_CST)
#define STORE_FLAG(flag, value) __atomic_store_n(flag, value, __ATOMIC_SEQ_CST)

#define READS(address, bytes) (THREAD == 0 ? ferry_emulator_count(address, bytes, 0) : (void)0)
#define WRITES(address, bytes) (THREAD == 0 ? ferry_emulator_count(address, bytes, 1) : (void)0)
#define GLOBAL
#define SHARED
#define SPAN(address, bytes) emulator_span((u64)(address), bytes, 1)
#define AT(Type, address) ((Type *)emulator_span((u64)(address), sizeof(Type), _Alignof(Type)))

DEVICE_FN void store_through_u128(u128 *to, const u128 *from) { *to = *from; }

DEVICE_FN u128 load_fresh_u128(const u128 *from) {
    typedef u64 pair __attribute__((vector_size(16)));
    pair loaded = *(const volatile pair *)from;
    u128 value = {loaded[0], loaded[1]};
    return value;
}

#define LOAD_PAYLOAD(from) (*(const volatile __typeof__(*(from)) *)(from))
#define load_payload_u128 load_fresh_u128
