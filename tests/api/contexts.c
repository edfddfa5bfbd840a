/* The OpenCL functions of ferry.h, on contexts of this program's own. The "other" device is the last. */
#include "table.h"

#include "opencl.h"
#include "results.h"

typedef struct {
    cl_context context;
    cl_command_queue queue;
} queued_context;

static cl_device_id devices[MOST_DEVICES];

static queued_context open_context(bool on_other_device) {
    const int count = list_devices(devices);
    cl_device_id device = devices[on_other_device ? count - 1 : 0];
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    return (queued_context){context, clCreateCommandQueueWithProperties(context, device, NULL, NULL)};
}

static queued_context attached_context(bool on_other_device) {
    queued_context at = open_context(on_other_device);
    FERRY(ferry_opencl_attach(at.context));
    return at;
}

static char *svm(queued_context at, cl_device_id device, size_t bytes, uint64_t seed) {
    char *memory = clSVMAlloc(at.context, CL_MEM_READ_WRITE, bytes, 0);
    uint8_t *data = new_pattern(bytes, seed);
    CL(clEnqueueSVMMemcpy(at.queue, CL_TRUE, memory, data, bytes, 0, NULL, NULL));
    FERRY(ferry_opencl_register(at.context, device, memory, bytes));
    free(data);
    return memory;
}

static void expect_svm(queued_context at, const char *memory, size_t bytes, uint64_t seed) {
    uint8_t *actual = malloc(bytes), *expected = new_pattern(bytes, seed);
    CL(clEnqueueSVMMemcpy(at.queue, CL_TRUE, actual, memory, bytes, 0, NULL, NULL));
    EXPECT(!memcmp(actual, expected, bytes));
    free(actual), free(expected);
}

static cl_mem buffer(queued_context at, size_t bytes, uint64_t seed) {
    uint8_t *data = new_pattern(bytes, seed);
    cl_mem made = clCreateBuffer(at.context, CL_MEM_COPY_HOST_PTR, bytes, data, NULL);
    free(data);
    return made;
}

static void expect_buffer(queued_context at, cl_mem memory, const uint8_t *expected, size_t bytes) {
    uint8_t *actual = malloc(bytes);
    CL(clEnqueueReadBuffer(at.queue, memory, CL_TRUE, 0, bytes, actual, 0, NULL, NULL));
    EXPECT(!memcmp(actual, expected, bytes));
    free(actual);
}

/* The ordinal of the device that Open MPI takes an address to be on, or -1. */
static int owner(const void *address) {
    int ordinal;
    uint64_t flags;
    return CALL(check_addr, address, &ordinal, &flags) > 0 ? ordinal : -1;
}

static cl_uint references(cl_context context) {
    cl_uint count;
    CL(clGetContextInfo(context, CL_CONTEXT_REFERENCE_COUNT, sizeof count, &count, NULL));
    return count;
}

static void ranges(void) {
    queued_context at = open_context(false);
    char *memory = clSVMAlloc(at.context, CL_MEM_READ_WRITE, 8192, 0);
    REFUSED(ferry_opencl_register(at.context, NULL, memory, 4096), INVALID_ARGUMENT, "Call ferry_opencl_attach");
    REFUSED(ferry_opencl_detach(at.context), INVALID_ARGUMENT, "not attached");
    REFUSED(ferry_opencl_attach(NULL), INVALID_ARGUMENT, "context is null");
    FERRY(ferry_opencl_attach(at.context));
    FERRY(ferry_opencl_attach(at.context));
    EXPECT_EQ(owner(memory), -1);
    REFUSED(ferry_opencl_register(at.context, NULL, memory, 0), INVALID_ARGUMENT, "no range");
    FERRY(ferry_opencl_register(at.context, NULL, memory, 4096));
    EXPECT(owner(memory) == 0 && owner(memory + 4095) == 0 && owner(memory + 4096) == -1);
    REFUSED(ferry_opencl_register(at.context, NULL, memory + 4095, 2), INVALID_ARGUMENT, "overlap the 4096");
    REFUSED(ferry_opencl_unregister(memory + 1), INVALID_ARGUMENT, "no registered range starts");
    FERRY(ferry_opencl_unregister(memory));
    EXPECT_EQ(owner(memory), -1);
    FERRY(ferry_opencl_detach(at.context));
}

/* Sends the next rank a few bytes, then every second half of a KiB, and then all of it. */
static void exchange(queued_context at, cl_device_id device) {
    char *out = svm(at, device, MIB, (uint64_t)rank), *in = svm(at, device, MIB, 99);
    MPI_Sendrecv(out, 99, MPI_BYTE, next, 0, in, 99, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
    expect_svm(at, in, 99, (uint64_t)previous);
    MPI_Datatype halves;
    MPI_Type_vector(1024, 512, 1024, MPI_BYTE, &halves);
    MPI_Type_commit(&halves);
    MPI_Sendrecv(out, 1, halves, next, 0, in, 1, halves, previous, 0, WORLD, MPI_STATUS_IGNORE);
    expect_svm(at, in, 512, (uint64_t)previous);
    MPI_Sendrecv(out, MIB, MPI_BYTE, next, 0, in, MIB, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
    expect_svm(at, in, MIB, (uint64_t)previous);
    MPI_Type_free(&halves);
    FERRY(ferry_opencl_detach(at.context));
    EXPECT_EQ(owner(out), -1);
    clSVMFree(at.context, out), clSVMFree(at.context, in);
}

static void detaching_releases_the_context(void) {
    queued_context at = open_context(false);
    const cl_uint before = references(at.context);
    for (int round = 0; round < 2; round++) {
        FERRY(ferry_opencl_attach(at.context));
        exchange(at, NULL);
        /* A runtime's own threads may let go of a command a little after its end. */
        for (int tries = 0; tries < 10000 && references(at.context) != before; tries++) usleep(1000);
        EXPECT_EQ(references(at.context), before);
    }
}

static void one_context_for_all_devices(void) {
    const int count = list_devices(devices);
    cl_context context = clCreateContext(NULL, (cl_uint)count, devices, NULL, NULL, NULL);
    queued_context at = {context, clCreateCommandQueueWithProperties(context, devices[count - 1], NULL, NULL)};
    FERRY(ferry_opencl_attach(context));
    char *from = svm(at, NULL, KIB, 1), *to = svm(at, devices[count - 1], KIB, 2);
    EXPECT(owner(from) == 0 && owner(to) == count - 1);
    ferry_event done;
    FERRY(ferry_copy_peer(from, to, 0, 0, KIB, 0, NULL, &done));
    EXPECT_EQ(finish(done), FERRY_STATE_DONE);
    expect_svm(at, to, KIB, 1);
    exchange(at, devices[count - 1]);
}

/* Prints the route. */
static void copy_between_buffers(void) {
    const size_t size = 5 * MIB, bytes = size - 100;
    queued_context here = attached_context(false), there = attached_context(true);
    cl_mem from = buffer(here, size, 1), to = buffer(there, size, 2), back = buffer(here, size, 3);
    cl_event gates[] = {clCreateUserEvent(here.context, NULL), clCreateUserEvent(there.context, NULL)};
    ferry_event waits[2], first, second;
    for (int i = 0; i < 2; i++) FERRY(ferry_opencl_import_event(gates[i], &waits[i]));
    FERRY(ferry_opencl_copy_peer(from, to, 7, 100, bytes, 2, waits, &first));
    FERRY(ferry_opencl_copy_peer(to, back, 0, 0, size, 1, &first, &second));
    CL(clReleaseMemObject(from));

    uint8_t *source = new_pattern(size, 1), *expected = new_pattern(size, 2);
    for (int i = 0; i < 2; i++) {
        usleep(20000);
        EXPECT_EQ(state_of(first), FERRY_STATE_PENDING);
        expect_buffer(there, to, expected, size);
        CL(clSetUserEventStatus(gates[i], CL_COMPLETE));
    }
    finish(second);
    memcpy(expected + 100, source + 7, bytes);
    expect_buffer(here, back, expected, size);
    printf("route %s\n", route_name(finish(first)));
}

static void refused_buffers_and_events(void) {
    queued_context at = attached_context(false), stranger = open_context(true);
    cl_mem whole = buffer(at, 8192, 1), foreign = buffer(stranger, 8192, 2);
    cl_mem half = clCreateSubBuffer(whole, 0, CL_BUFFER_CREATE_TYPE_REGION, &(cl_buffer_region){4096, 4096}, NULL);
    REFUSED(ferry_opencl_copy_peer(whole, half, 0, 1, 4096, 0, NULL, NULL), OUT_OF_RANGE, "4096 bytes of `to`");
    REFUSED(ferry_opencl_copy_peer(whole, half, 8, 0, 4096, 0, NULL, NULL), OVERLAP, "by 8 bytes");
    REFUSED(ferry_opencl_copy_peer(foreign, whole, 0, 0, 8, 0, NULL, NULL), INVALID_ARGUMENT, "`from` is not attached");
    ferry_event event, done;
    REFUSED(ferry_opencl_import_event(clCreateUserEvent(stranger.context, NULL), &event), FOREIGN_EVENT, "not attached");
    REFUSED(ferry_event_record(NULL, &event), UNAVAILABLE, "ferry_opencl_import_event");

    cl_event doomed = clCreateUserEvent(at.context, NULL);
    FERRY(ferry_opencl_import_event(doomed, &event));
    FERRY(ferry_opencl_copy_peer(whole, half, 0, 0, 4096, 1, &event, &done));
    CL(clSetUserEventStatus(doomed, -1));
    REFUSED(ferry_event_wait(done), DEVICE_ERROR, "the copy was not made");
    uint8_t *expected = new_pattern(8192, 1);
    expect_buffer(at, whole, expected, 8192);

    FERRY(ferry_opencl_copy_peer(whole, half, 0, 0, 4096, 0, NULL, NULL));
    expect_buffer(at, half, expected, 4096);
}

/* Prints what Open MPI learns of the last device. */
static void pci_address(void) {
    attached_context(true);
    opal_accelerator_pci_attr_t pci;
    if (CALL(get_device_pci_attr, list_devices(devices) - 1, &pci) != OPAL_SUCCESS) puts("pci unknown");
    else printf("pci %04x:%02x:%02x.%x\n", pci.domain_id, pci.bus_id, pci.device_id, pci.function_id);
}

static void refused_under_another_back_end(void) {
    REFUSED(ferry_opencl_attach(open_context(false).context), UNAVAILABLE, "Set accelerator_ferry_backend to opencl");
}

#define OWN(function) CASE_WITH(function, LATE_RUNTIME)
CASES(OWN(ranges), OWN(detaching_releases_the_context), OWN(one_context_for_all_devices), OWN(copy_between_buffers),
      OWN(refused_buffers_and_events), OWN(pci_address), OWN(refused_under_another_back_end))
