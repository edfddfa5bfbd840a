/* Scenarios that use the emulator as a HIP program does. `cases NAME` runs one; ../strictness.rs sets the scene. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "host_dialect.h"

#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

#define EQUAL(actual, expected) expect((i64)(actual), (i64)(expected), #actual, __FILE__, __LINE__)
#define CHECK(condition) EQUAL(!!(condition), 1)
#define OK(call) EQUAL(call, 0)
#define CASE(name)                                                                \
    static void name(void);                                                       \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
    static void name(void)

void add_case(const char *name, void (*run)(void));
void expect(i64 actual, i64 expected, const char *what, const char *file, int line);

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_POINTER = 17, NO_DEVICE = 100, INVALID_DEVICE = 101,
       INVALID_IMAGE = 200, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600,
       PEER_ENABLED = 704, DESTROYED = 709, REGISTERED = 712, NOT_REGISTERED = 713 };
enum { INFER = 4, NON_BLOCKING = 1, INTERPROCESS_EVENT = 6 };

typedef struct { char bytes[64]; } IpcHandle;
typedef struct { int type, device; void *device_pointer, *host_pointer; int managed; unsigned flags; } Attributes;

int hipRuntimeGetVersion(int *), hipGetLastError(void), hipPeekAtLastError(void), hipGetDeviceCount(int *),
    hipSetDevice(int), hipGetDevice(int *), hipDeviceReset(void), hipDeviceSynchronize(void),
    hipDeviceGetAttribute(int *, int, int), hipDeviceGetPCIBusId(char *, int, int), hipGetDeviceProperties(void *, int),
    hipGetDevicePropertiesR0600(void *, int), hipDevicePrimaryCtxGetState(int, unsigned *, int *),
    hipDeviceCanAccessPeer(int *, int, int), hipDeviceEnablePeerAccess(int, unsigned);
int hipMalloc(void **, size_t), hipMallocAsync(void **, size_t, void *), hipMallocManaged(void **, size_t, unsigned),
    hipHostMalloc(void **, size_t, unsigned), hipFree(void *), hipFreeAsync(void *, void *),
    hipMemGetInfo(size_t *, size_t *), hipHostRegister(void *, size_t, unsigned), hipHostUnregister(void *),
    hipHostGetDevicePointer(void **, void *, unsigned), hipPointerGetAttributes(Attributes *, const void *),
    hipPointerGetAttribute(void *, int, void *), hipDrvPointerGetAttributes(unsigned, int *, void **, void *),
    hipMemGetAddressRange(void **, size_t *, void *);
int hipMemcpy(void *, const void *, size_t, int), hipMemcpyAsync(void *, const void *, size_t, int, void *),
    hipMemcpy2DAsync(void *, size_t, const void *, size_t, size_t, size_t, int, void *), hipMemset(void *, int, size_t),
    hipMemsetAsync(void *, int, size_t, void *);
int hipStreamCreateWithFlags(void **, unsigned), hipStreamDestroy(void *), hipStreamQuery(void *),
    hipStreamSynchronize(void *), hipStreamWaitEvent(void *, void *, unsigned),
    hipStreamWriteValue32(void *, void *, u32, unsigned), hipStreamWriteValue64(void *, void *, u64, unsigned),
    hipStreamWaitValue32(void *, void *, u32, unsigned, u32), hipEventCreateWithFlags(void **, unsigned),
    hipEventRecord(void *, void *), hipEventQuery(void *), hipEventSynchronize(void *),
    hipEventElapsedTime(float *, void *, void *);
int hipIpcGetMemHandle(IpcHandle *, void *), hipIpcOpenMemHandle(void **, IpcHandle, unsigned),
    hipIpcCloseMemHandle(void *), hipIpcGetEventHandle(IpcHandle *, void *), hipIpcOpenEventHandle(void **, IpcHandle);
int hipModuleLoadData(void **, const void *), hipModuleUnload(void *),
    hipModuleGetFunction(void **, void *, const char *),
    hipModuleLaunchKernel(void *, u32, u32, u32, u32, u32, u32, u32, void *, void **, void **);
int hiprtcCreateProgram(void **, const char *, const char *, int, const char **, const char **),
    hiprtcCompileProgram(void *, int, const char **), hiprtcGetCodeSize(void *, size_t *),
    hiprtcGetCode(void *, char *), hiprtcDestroyProgram(void **);
i64 ferry_emulator_call_count(const char *);

int rocm(void);
void *device_memory(size_t bytes);
void *pinned_memory(size_t bytes);
size_t used_bytes(void);
u32 read_word(const void *device);
void write_word(void *device, u32 value);
void *new_stream(unsigned flags);
/* Holds the stream's later work back until the returned word is set to 1. */
volatile u32 *close_gate(void *stream);
/* Sets it from another thread, after long enough that a call that does not wait has returned. */
void open_gate_soon(volatile u32 *gate);
void *load_module(void);
