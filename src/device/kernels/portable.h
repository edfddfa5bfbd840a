/* The dialect that every kernel is written in: plain C plus these names.
 * This file defines them for CUDA and HIP; opencl.h does for OpenCL, and the emulator for the host.
 * Kernels work with any number of threads. Only the step kernel needs all of its blocks to run at once. */
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
typedef struct __attribute__((aligned(16))) { u64 low, high; } u128;

/* A kernel takes one struct by value, named `args`. */
#define KERNEL(name, Args) extern "C" __global__ void __launch_bounds__(1024) name(const Args args)
#define DEVICE_FN static __device__ inline __attribute__((always_inline, unused))
#define OUTLINED_FN static __device__ __attribute__((noinline))
#define THREAD ((u32)threadIdx.x)
#define THREADS ((u32)blockDim.x)
#define BLOCK ((u32)blockIdx.x)
#define BLOCKS ((u32)gridDim.x)

/* Declares `Type *name`, common to the threads of a block. At most one in a kernel. */
#define BLOCK_SHARED(Type, name) __shared__ Type name##_storage; Type *const name = &name##_storage
#define BARRIER() __syncthreads()
/* Belongs in every loop that waits for the host. */
#define YIELD() ((void)0)
#define FENCE_SYSTEM() __threadfence_system()
/* Returns the old value of a u32. */
#define ATOMIC_ADD(pointer, value) atomicAdd(pointer, value)

/* These belong in the type of every pointer to device memory, and to that of a block, for OpenCL. */
#define GLOBAL
#define SHARED
/* Addresses travel as u64. These make a pointer to `bytes` bytes, or to one `Type`, at an address. */
#define SPAN(address, bytes) ((u8 *)(address))
#define AT(Type, address) ((Type *)SPAN(address, sizeof(Type)))
/* All threads of one block say how much is read from, and written to, the memory at an address. The emulator counts it. */
#define READS(address, bytes) ((void)0)
#define WRITES(address, bytes) ((void)0)

/* `from_half` and `to_half` are instructions. */
#define HAS_HALF

#ifdef __HIP__
/* The constant clock ticks at 25 MHz up to MI250, and at 100 MHz on later GPUs. */
#if defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__)
#define NOW_NS() ((u64)wall_clock64() * 40)
#else
#define NOW_NS() ((u64)wall_clock64() * 10)
#endif

/* The copy engines and the CPU may not see what is only in the L2 cache, so the device's scope is not enough. */
#define FENCE_DEVICE() __threadfence_system()
/* The whole block does this before it reads a peer's memory. The L2 cache keeps such lines from earlier reads, and a
 * launch does not drop them. */
#define FORGET_PEER_DATA()                                             \
    do {                                                               \
        if (THREAD == 0) __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""); \
        BARRIER();                                                     \
    } while (0)

/* For a u64 through which GPUs wait for each other. The fences keep it from staying in the L2 cache. */
#define LOAD_FLAG(flag) __atomic_load_n(flag, __ATOMIC_ACQUIRE)
#define STORE_FLAG(flag, value) (__atomic_store_n(flag, value, __ATOMIC_RELAXED), __threadfence_system())

DEVICE_FN float from_half(u16 bits) { return (float)__builtin_bit_cast(_Float16, bits); }
DEVICE_FN u16 to_half(float value) { return __builtin_bit_cast(u16, (_Float16)value); }

/* For data that other blocks poll. An MI300 has an L2 cache for each die, where a plain store would stay. */
DEVICE_FN void store_through_u128(u128 *to, const u128 *from) {
    ((volatile u64 *)to)[0] = from->low, ((volatile u64 *)to)[1] = from->high;
}

DEVICE_FN u128 load_fresh_u128(const u128 *from) {
    u128 value = {((const volatile u64 *)from)[0], ((const volatile u64 *)from)[1]};
    return value;
}

/* For the data of a message, after FORGET_PEER_DATA. The compiler would wait for each volatile load before the next. */
#define LOAD_PAYLOAD(from) __builtin_nontemporal_load(from)

DEVICE_FN u128 load_payload_u128(const u128 *from) {
    typedef u64 pair __attribute__((ext_vector_type(2)));
    const pair loaded = __builtin_nontemporal_load((const pair *)from);
    u128 value = {loaded.x, loaded.y};
    return value;
}
#else
DEVICE_FN u64 global_timer(void) {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}
#define NOW_NS() global_timer()
#define FENCE_DEVICE() __threadfence()
#define FORGET_PEER_DATA() ((void)0)
#define store_through_u128(to, from) (*(to) = *(from))

DEVICE_FN u64 load_flag(const u64 *flag) {
    u64 value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
    return value;
}
#define LOAD_FLAG load_flag
#define STORE_FLAG(flag, value) (*(volatile u64 *)(flag) = (value))

DEVICE_FN float from_half(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE_FN u16 to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

/* Reads past the multiprocessor's cache, which may hold what an earlier message left there. */
DEVICE_FN u128 load_fresh_u128(const u128 *from) {
    u128 value;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(value.low), "=l"(value.high) : "l"(from));
    return value;
}

template <typename Word> DEVICE_FN Word load_fresh(const Word *from) { return *(const volatile Word *)from; }
#define LOAD_PAYLOAD load_fresh
#define load_payload_u128 load_fresh_u128
#endif
