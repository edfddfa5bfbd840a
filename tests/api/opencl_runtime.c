/* The calls of tests/mpi/gpu.h on OpenCL, as an application would make them, so that every program there runs on it.
 * Each device has a context of its own. Device memory is SVM; where there is USM, pool memory is its device kind,
 * managed memory its shared kind and pinned memory its host kind. */
#include "opencl.h"
#include "results.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

typedef struct {
    cl_context context;
    cl_command_queue queue;
} queued_context;

typedef struct allocation {
    struct allocation *next;
    char *base;
    size_t bytes;
    queued_context *owner;
    enum { SVM, DEVICE_USM, SHARED_USM, HOST_USM } kind;
} allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cl_device_id devices[MOST_DEVICES];
static cl_platform_id platform;
static queued_context contexts[MOST_DEVICES];
static int count;
static allocation *allocations;
static _Thread_local int current;

#define USM(name) ((name##INTEL_fn)clGetExtensionFunctionAddressForPlatform(platform, #name "INTEL"))

int openclGetDeviceCount(int *out) {
    pthread_mutex_lock(&lock);
    if (!count) count = list_devices(devices);
    if (!platform) CL(clGetPlatformIDs(1, &platform, NULL));
    pthread_mutex_unlock(&lock);
    *out = count;
    return 0;
}

static queued_context *current_context(void) {
    openclGetDeviceCount(&(int){0});
    pthread_mutex_lock(&lock);
    queued_context *at = &contexts[current];
    if (!at->context) {
        at->context = clCreateContext(NULL, 1, &devices[current], NULL, NULL, NULL);
        at->queue = clCreateCommandQueueWithProperties(at->context, devices[current], NULL, NULL);
        FERRY(ferry_opencl_attach(at->context));
    }
    pthread_mutex_unlock(&lock);
    return at;
}

int openclSetDevice(int ordinal) {
    openclGetDeviceCount(&(int){0});
    if (ordinal >= count) return CL_INVALID_DEVICE;
    current = ordinal;
    return 0;
}

int openclGetDevice(int *ordinal) {
    *ordinal = current;
    return 0;
}

int openclDeviceSynchronize(void) { return clFinish(current_context()->queue); }

static int allocate(void **out, size_t bytes, int kind) {
    queued_context *at = current_context();
    if (!USM(clDeviceMemAlloc)) kind = SVM;
    /* NVIDIA's clSVMAlloc can fail while another thread allocates or frees. */
    pthread_mutex_lock(&lock);
    switch (kind) {
    case SVM: *out = clSVMAlloc(at->context, CL_MEM_READ_WRITE, bytes, 0); break;
    case DEVICE_USM: *out = USM(clDeviceMemAlloc)(at->context, devices[current], NULL, bytes, 0, NULL); break;
    case SHARED_USM: *out = USM(clSharedMemAlloc)(at->context, devices[current], NULL, bytes, 0, NULL); break;
    default: *out = USM(clHostMemAlloc)(at->context, NULL, bytes, 0, NULL);
    }
    pthread_mutex_unlock(&lock);
    if (!*out) return CL_OUT_OF_RESOURCES;
    if (kind == SVM) FERRY(ferry_opencl_register(at->context, NULL, *out, bytes));
    allocation *made = malloc(sizeof *made);
    pthread_mutex_lock(&lock);
    *made = (allocation){allocations, *out, bytes, at, kind};
    allocations = made;
    pthread_mutex_unlock(&lock);
    return 0;
}

/* A copy of the record of the allocation around an address, which has no owner for plain host memory. */
static allocation find(const char *address, bool forget) {
    pthread_mutex_lock(&lock);
    allocation **link = &allocations;
    while (*link && (size_t)(address - (*link)->base) >= (*link)->bytes) link = &(*link)->next;
    allocation found = *link ? **link : (allocation){0};
    if (*link && forget) free(*link), *link = found.next;
    pthread_mutex_unlock(&lock);
    return found;
}

int openclMalloc(void **out, size_t bytes) { return allocate(out, bytes, SVM); }
int openclMallocAsync(void **out, size_t bytes, void *stream) { return (void)stream, allocate(out, bytes, DEVICE_USM); }
int openclMallocManaged(void **out, size_t bytes, unsigned flags) { return (void)flags, allocate(out, bytes, SHARED_USM); }

int openclHostMalloc(void **out, size_t bytes, unsigned flags) {
    (void)flags, current_context();
    return USM(clHostMemAlloc) ? allocate(out, bytes, HOST_USM) : !(*out = malloc(bytes));
}

int openclFree(void *base) {
    allocation found = find(base, true);
    if (!found.owner) return free(base), 0;
    if (found.kind != SVM) return USM(clMemBlockingFree)(found.owner->context, base);
    FERRY(ferry_opencl_unregister(base));
    pthread_mutex_lock(&lock);
    clSVMFree(found.owner->context, base);
    pthread_mutex_unlock(&lock);
    return 0;
}

int openclHostFree(void *base) { return openclFree(base); }

int openclMemcpy(void *to, const void *from, size_t bytes, int direction) {
    (void)direction;
    allocation end = find(to, false);
    if (!end.owner) end = find(from, false);
    if (!end.owner) return memcpy(to, from, bytes), 0;
    return (end.kind == SVM ? clEnqueueSVMMemcpy : USM(clEnqueueMemcpy))(end.owner->queue, CL_TRUE, to, from, bytes, 0, NULL, NULL);
}
