/* The names of portable.h, defined for OpenCL C 1.2. There are no pinned flags to poll and no clock here, so the names
 * that only copy.cu and steps.cu use are absent. */
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;
typedef long i64;
typedef struct __attribute__((aligned(16))) { u64 low, high; } u128;

#define KERNEL(name, Args) __kernel void name(const Args args)
#define DEVICE_FN static inline __attribute__((always_inline))
#define THREAD ((u32)get_local_id(0))
#define THREADS ((u32)get_local_size(0))
#define BLOCK ((u32)get_group_id(0))
#define BLOCKS ((u32)get_num_groups(0))

#define BLOCK_SHARED(Type, name) __local Type name##_storage; __local Type *const name = &name##_storage
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define ATOMIC_ADD(pointer, value) atomic_add(pointer, value)
/* No kernel reads another process's memory here. */
#define FORGET_PEER_DATA() ((void)0)

#define GLOBAL __global
#define SHARED __local
#define SPAN(address, bytes) ((GLOBAL u8 *)(address))
#define AT(Type, address) ((GLOBAL Type *)SPAN(address, sizeof(Type)))
#define READS(address, bytes) ((void)0)
#define WRITES(address, bytes) ((void)0)
