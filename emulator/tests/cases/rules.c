/* Graph capture, calls that wait for the whole device, virtual memory, and HSA. */
#include "cases.h"

enum { CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901, CAPTURE_IMPLICIT = 906, HSA_NOT_INITIALIZED = 0x100b };
enum { GLOBAL_MODE, THREAD_LOCAL_MODE, RELAXED_MODE };

int hipStreamBeginCapture(void *, int), hipStreamEndCapture(void *, void **), hipStreamIsCapturing(void *, int *),
    hipThreadExchangeStreamCaptureMode(int *), hipGraphInstantiateWithFlags(void **, void *, u64),
    hipGraphLaunch(void *, void *);
int hipMemAddressReserve(void *, size_t, size_t, void *, u64), hipMemAddressFree(void *, size_t),
    hipMemCreate(void **, size_t, const int *, u64), hipMemRelease(void *),
    hipMemMap(void *, size_t, size_t, void *, u64), hipMemUnmap(void *, size_t),
    hipMemSetAccess(void *, size_t, const int *, size_t), hipMemGetAccess(u64 *, const int *, void *);
int hsa_init(void), hsa_amd_pointer_info(const void *, void *, void *, void *, void *);

CASE(captured_work_runs_only_when_replayed) {
    void *stream = new_stream(NON_BLOCKING), *graph, *executable;
    u32 *from = pinned_memory(4), *to = pinned_memory(4);
    OK(hipStreamBeginCapture(stream, GLOBAL_MODE));
    OK(hipMemcpyAsync(to, from, 4, INFER, stream));
    OK(hipStreamEndCapture(stream, &graph));
    OK(hipGraphInstantiateWithFlags(&executable, graph, 0));
    for (*from = 1; *from < 4; ++*from) {
        EQUAL(*to, *from - 1);
        OK(hipGraphLaunch(executable, stream));
        OK(hipStreamSynchronize(stream));
    }
}

static int query_idle_stream(void) { return hipStreamQuery(new_stream(NON_BLOCKING)); }
static int query_null_stream(void) { return hipStreamQuery(NULL); }

static int ask_about_null_stream(void) {
    int status;
    return hipStreamIsCapturing(NULL, &status);
}

static void expect_beside_capture(unsigned flags, int thread_mode, int (*call)(void), int of_call, int of_capture) {
    void *stream = new_stream(flags), *graph;
    OK(hipStreamBeginCapture(stream, GLOBAL_MODE));
    OK(hipThreadExchangeStreamCaptureMode(&thread_mode));
    EQUAL(call(), of_call);
    OK(hipThreadExchangeStreamCaptureMode(&thread_mode));
    EQUAL(hipStreamEndCapture(stream, &graph), of_capture);
}

CASE(some_calls_invalidate_a_capture) {
    expect_beside_capture(NON_BLOCKING, GLOBAL_MODE, query_idle_stream, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED);
    expect_beside_capture(NON_BLOCKING, RELAXED_MODE, query_idle_stream, 0, 0);
    expect_beside_capture(NON_BLOCKING, RELAXED_MODE, hipDeviceSynchronize, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED);
    expect_beside_capture(NON_BLOCKING, RELAXED_MODE, query_null_stream, 0, 0);
    expect_beside_capture(0, RELAXED_MODE, query_null_stream, CAPTURE_IMPLICIT, CAPTURE_INVALIDATED);
    expect_beside_capture(0, GLOBAL_MODE, ask_about_null_stream, CAPTURE_IMPLICIT, 0);
}

CASE(loading_a_module_waits_for_the_device) {
    volatile u32 *gate = close_gate(new_stream(NON_BLOCKING));
    open_gate_soon(gate);
    load_module();
    EQUAL(*gate, 1);
}

static const int on_device_0[] = {1, 0}, for_device_0[8] = {1, 0, 1, 0}, open_to_device_0[] = {1, 0, 3};

static u8 *two_mapped_chunks(void) {
    u8 *start;
    OK(hipMemAddressReserve(&start, 3 * MIB, 0, NULL, 0));
    for (int i = 0; i < 2; i++) {
        void *chunk;
        OK(hipMemCreate(&chunk, MIB, for_device_0, 0));
        OK(hipMemMap(start + i * MIB, MIB, 0, chunk, 0));
        OK(hipMemRelease(chunk));
    }
    return start;
}

CASE(a_copy_crosses_chunks_that_are_mapped_and_open) {
    u8 *start = two_mapped_chunks();
    u32 value = 7;
    u64 access;
    EQUAL(hipMemcpy(start, &value, 4, INFER), INVALID_VALUE);
    OK(hipMemSetAccess(start, 2 * MIB, open_to_device_0, 1));
    write_word(start + MIB - 2, 0x01020304);
    EQUAL(read_word(start + MIB) & 0xffff, 0x0102);
    EQUAL(hipMemcpy(start + 2 * MIB - 2, &value, 4, INFER), INVALID_VALUE);
    OK(hipMemGetAccess(&access, on_device_0, start));
    EQUAL(access, 3);
    EQUAL(hipMemGetAccess(&access, on_device_0, device_memory(4)), INVALID_VALUE);
    EQUAL(hipMemAddressFree(start, 3 * MIB), INVALID_VALUE);
    OK(hipMemUnmap(start, 2 * MIB));
    OK(hipMemAddressFree(start, 3 * MIB));
    CHECK(used_bytes() < MIB);
}

CASE(mapped_memory_is_exported) {
    IpcHandle handle;
    hipIpcGetMemHandle(&handle, two_mapped_chunks());
}

CASE(hsa_answers_without_starting_hip) {
    u32 info[14] = {sizeof info};
    int count;
    EQUAL(hsa_amd_pointer_info(info, info, NULL, NULL, NULL), HSA_NOT_INITIALIZED);
    OK(hsa_init());
    OK(hsa_amd_pointer_info(info, info, NULL, NULL, NULL));
    EQUAL(info[1], 0);
    setenv("HIP_VISIBLE_DEVICES", "1", 1);
    OK(hipGetDeviceCount(&count));
    EQUAL(count, 1);
}
