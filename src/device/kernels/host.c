/* The reduction kernel as one thread of the CPU, which gives the same bits as a GPU. These are the names of portable.h. */
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
typedef struct __attribute__((aligned(16))) { u64 low, high; } u128;

#define KERNEL(name, Args)                                      \
    static inline void name(const Args args);                   \
    void ferry_host_##name(const Args *args) { name(*args); }   \
    static inline void name(const Args args)
#define DEVICE_FN static inline __attribute__((always_inline, unused))
#define THREAD 0u
#define THREADS 1u
#define BLOCK 0u
#define BLOCKS 1u
#define BLOCK_SHARED(Type, name) Type name##_storage; Type *const name = &name##_storage
#define BARRIER() ((void)0)
#define FORGET_PEER_DATA() ((void)0)
#define GLOBAL
#define SHARED
#define SPAN(address, bytes) ((u8 *)(address))
#define READS(address, bytes) ((void)0)
#define WRITES(address, bytes) ((void)0)

#include "reduce.cu"
