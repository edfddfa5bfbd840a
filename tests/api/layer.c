/* An OpenCL layer that adds over PoCL the extensions named in FERRY_LAYER_EXTENSIONS, with the rules that AMD's runtime
 * has for them. It answers only for what it advertises, and says on stderr what it was asked to do.
 * Device n is at PCI bus 0x40 + n, in domain 2 where the query has one. FERRY_LAYER_NO_PEERS empties the peer lists. */
#include "opencl.h"

#include <CL/cl_layer.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum {
    PEER_COUNT = 0x4088, PEERS = 0x4089, SEMAPHORES = 0xf050, SEMAPHORE_BYTES = 0xf051,
    REAL_TIME_QUEUES = 0x404d, REAL_TIME_UNITS = 0x404e, REAL_TIME_GRANULARITY = 0x403a,
    QUEUE_UNITS = 0x404f, QUEUE_MEDIUM = 0x4050,
};
enum { MOST_QUEUES = 2, MOST_UNITS = 8, GRANULARITY = 4, SUGGESTED_THREADS = 32 };
#define AMD_QUERIES "cl_amd_device_attribute_query"
#define PEER_COPY "cl_amd_copy_buffer_p2p"
#define SUGGESTED_SIZE "cl_khr_suggested_local_work_size"
#define SAY(...) fprintf(stderr, "layer: " __VA_ARGS__)

static const cl_icd_dispatch *below;
static cl_icd_dispatch own;

static const char *added(void) { return getenv("FERRY_LAYER_EXTENSIONS") ?: ""; }
static bool offers(const char *extension) { return strstr(added(), extension); }

static cl_int answer(const void *value, size_t bytes, size_t room, void *place, size_t *size) {
    if (place && room < bytes) return CL_INVALID_VALUE;
    if (place) memcpy(place, value, bytes);
    if (size) *size = bytes;
    return CL_SUCCESS;
}
#define ANSWER(value) answer(&(value), sizeof(value), room, place, size)

/* Lists the other devices of the platform, and returns this one's number. */
static int neighbours(cl_device_id device, cl_device_id others[MOST_DEVICES], cl_uint *count) {
    cl_platform_id platform;
    CL(below->clGetDeviceInfo(device, CL_DEVICE_PLATFORM, sizeof platform, &platform, NULL));
    CL(below->clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, MOST_DEVICES, others, count));
    int number = 0;
    while (others[number] != device) number++;
    others[number] = others[--*count];
    if (getenv("FERRY_LAYER_NO_PEERS")) *count = 0;
    return number;
}

static cl_int get_device_info(cl_device_id device, cl_device_info name, size_t room, void *place, size_t *size) {
    cl_device_id peers[MOST_DEVICES];
    cl_uint peer_count;
    const int bus = 0x40 + neighbours(device, peers, &peer_count);
    if (name == CL_DEVICE_EXTENSIONS) {
        char theirs[8192], all[sizeof theirs + 1024];
        CL(below->clGetDeviceInfo(device, name, sizeof theirs, theirs, NULL));
        return answer(all, (size_t)snprintf(all, sizeof all, "%s %.1000s", theirs, added()) + 1, room, place, size);
    }
    if (name == CL_DEVICE_PCI_BUS_INFO_KHR && offers("cl_khr_pci_bus_info"))
        return ANSWER(((cl_device_pci_bus_info_khr){2, bus, 3, 1}));
    if (offers(AMD_QUERIES)) switch (name) {
        case CL_DEVICE_TOPOLOGY_AMD: return ANSWER(((cl_uchar[24]){1, [21] = bus, 3, 1}));
        case REAL_TIME_QUEUES: return ANSWER((cl_uint){MOST_QUEUES});
        case REAL_TIME_UNITS: return ANSWER((cl_uint){MOST_UNITS});
        case REAL_TIME_GRANULARITY: return ANSWER((cl_uint){GRANULARITY});
        }
    if (name == PEER_COUNT && offers(PEER_COPY)) return ANSWER(peer_count);
    if (name == PEERS && offers(PEER_COPY))
        return place ? answer(peers, peer_count * sizeof *peers, room, place, size) : CL_INVALID_VALUE;
    if (name == SEMAPHORES && offers("cl_amd_semaphore")) return ANSWER((cl_uint){16});
    if (name == SEMAPHORE_BYTES && offers("cl_amd_semaphore")) return ANSWER((size_t){8});
    return below->clGetDeviceInfo(device, name, room, place, size);
}

static cl_command_queue create_queue(cl_context context, cl_device_id device, const cl_queue_properties *properties,
                                     cl_int *status) {
    const cl_queue_properties name = properties ? properties[0] : 0, value = name ? properties[1] : 0;
    if (name == CL_QUEUE_PRIORITY_KHR && offers("cl_khr_priority_hints")) {
        SAY("%s queue\n", value == CL_QUEUE_PRIORITY_HIGH_KHR ? "high" : value == CL_QUEUE_PRIORITY_LOW_KHR ? "low" : "other");
    } else if ((name == QUEUE_UNITS || name == QUEUE_MEDIUM) && offers(AMD_QUERIES)) {
        if (value > MOST_UNITS || value % GRANULARITY) FAIL("a queue with %d units", (int)value);
        SAY("%s queue with %d units\n", name == QUEUE_UNITS ? "real-time" : "medium", (int)value);
    } else {
        return below->clCreateCommandQueueWithProperties(context, device, properties, status);
    }
    return below->clCreateCommandQueueWithProperties(context, device, properties + 2, status);
}

/* A queue on the first device of a buffer's context. */
static cl_command_queue queue_for(cl_mem buffer, cl_context *context) {
    cl_device_id devices[MOST_DEVICES];
    CL(below->clGetMemObjectInfo(buffer, CL_MEM_CONTEXT, sizeof *context, context, NULL));
    CL(below->clGetContextInfo(*context, CL_CONTEXT_DEVICES, sizeof devices, devices, NULL));
    return below->clCreateCommandQueueWithProperties(*context, devices[0], NULL, NULL);
}

static cl_int copy_between_peers(cl_command_queue queue, cl_mem from, cl_mem to, size_t from_offset, size_t to_offset,
                                 size_t bytes, cl_uint wait_count, const cl_event *wait_list, cl_event *done) {
    cl_context context, from_context, to_context;
    cl_command_queue reader = queue_for(from, &from_context), writer = queue_for(to, &to_context);
    CL(below->clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof context, &context, NULL));
    EXPECT(context == from_context || context == to_context);
    for (cl_uint i = 0; i < wait_count; i++) CL(below->clWaitForEvents(1, &wait_list[i]));
    void *data = malloc(bytes);
    CL(below->clEnqueueReadBuffer(reader, from, CL_TRUE, from_offset, bytes, data, 0, NULL, NULL));
    CL(below->clEnqueueWriteBuffer(writer, to, CL_TRUE, to_offset, bytes, data, 0, NULL, NULL));
    free(data), below->clReleaseCommandQueue(reader), below->clReleaseCommandQueue(writer);
    SAY("peer copy of %zu bytes\n", bytes);
    return below->clEnqueueMarkerWithWaitList(queue, 0, NULL, done);
}

static cl_int suggest_size(cl_command_queue queue, cl_kernel kernel, cl_uint dimensions, const size_t *offset,
                           const size_t *global, size_t *local) {
    EXPECT(queue && kernel && dimensions == 1 && !offset && *global % SUGGESTED_THREADS == 0);
    *local = SUGGESTED_THREADS;
    return CL_SUCCESS;
}

static cl_int launch(cl_command_queue queue, cl_kernel kernel, cl_uint dimensions, const size_t *offset,
                     const size_t *global, const size_t *local, cl_uint wait_count, const cl_event *wait_list,
                     cl_event *done) {
    SAY("launch in groups of %zu\n", local ? *local : 0);
    return below->clEnqueueNDRangeKernel(queue, kernel, dimensions, offset, global, local, wait_count, wait_list, done);
}

static cl_int write_rows(cl_command_queue queue, cl_mem buffer, cl_bool blocks, const size_t *to, const size_t *from,
                         const size_t *region, size_t to_row, size_t to_slice, size_t from_row, size_t from_slice,
                         const void *data, cl_uint wait_count, const cl_event *wait_list, cl_event *done) {
    SAY("%zu rows of %zu bytes\n", region[1], region[0]);
    return below->clEnqueueWriteBufferRect(queue, buffer, blocks, to, from, region, to_row, to_slice, from_row, from_slice,
                                           data, wait_count, wait_list, done);
}

static void *find_function(cl_platform_id platform, const char *name) {
    if (!strcmp(name, "clEnqueueCopyBufferP2PAMD") && offers(PEER_COPY)) return copy_between_peers;
    if (!strcmp(name, "clGetKernelSuggestedLocalWorkSizeKHR") && offers(SUGGESTED_SIZE)) return suggest_size;
    return below->clGetExtensionFunctionAddressForPlatform(platform, name);
}

cl_int clGetLayerInfo(cl_layer_info name, size_t room, void *place, size_t *size) {
    return name == CL_LAYER_API_VERSION ? ANSWER((cl_layer_api_version){CL_LAYER_API_VERSION_100}) : CL_INVALID_VALUE;
}

/* The loader fills the entries that a layer leaves empty. */
cl_int clInitLayer(cl_uint entries, const cl_icd_dispatch *target, cl_uint *own_entries, const cl_icd_dispatch **table) {
    below = target;
    own.clGetDeviceInfo = get_device_info;
    own.clCreateCommandQueueWithProperties = create_queue;
    own.clEnqueueNDRangeKernel = launch;
    own.clEnqueueWriteBufferRect = write_rows;
    own.clGetExtensionFunctionAddressForPlatform = find_function;
    *own_entries = entries < sizeof own / sizeof(void *) ? entries : sizeof own / sizeof(void *);
    *table = &own;
    return CL_SUCCESS;
}
