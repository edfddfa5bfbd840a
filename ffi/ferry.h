#ifndef FERRY_H
#define FERRY_H

/* Generated from src/api by cbindgen. docs/testing.md says how to renew it. */

#include <stddef.h>
#include <stdint.h>

/* What cl_context, cl_device_id, cl_event and cl_mem point to, so that this file needs none of OpenCL's. */
struct _cl_context;
struct _cl_device_id;
struct _cl_event;
struct _cl_mem;

/**
 * After a failure, `ferry_last_error` has the message.
 */
typedef enum {
  FERRY_RESULT_SUCCESS = 0,
  /**
   * A null pointer, memory that is not on a device, or a context that is not attached.
   */
  FERRY_RESULT_INVALID_ARGUMENT = 1,
  /**
   * The offset and length reach past the end of a buffer.
   */
  FERRY_RESULT_OUT_OF_RANGE = 2,
  /**
   * Source and destination have bytes in common.
   */
  FERRY_RESULT_OVERLAP = 3,
  /**
   * The event is not a live `ferry_event`, or is of a context that is not attached.
   */
  FERRY_RESULT_FOREIGN_EVENT = 4,
  /**
   * The runtime is missing, or the process uses another one.
   */
  FERRY_RESULT_UNAVAILABLE = 5,
  /**
   * The runtime reported an error.
   */
  FERRY_RESULT_DEVICE_ERROR = 6,
} ferry_result;

typedef enum {
  FERRY_STATE_PENDING = 0,
  /**
   * An event of the application's has happened, or a copy has ended within one device or OpenCL context.
   */
  FERRY_STATE_DONE = 1,
  /**
   * A copy has ended that went directly between two devices.
   */
  FERRY_STATE_DONE_DIRECT = 2,
  /**
   * A copy has ended that went through host memory.
   */
  FERRY_STATE_DONE_STAGED = 3,
} ferry_state;

/**
 * A handle, which is never used twice. A struct, so that the compiler refuses a runtime's event in its place.
 */
typedef struct {
  uint64_t id;
} ferry_event;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * ferry's version, such as "0.1.0". The string is static.
 */
const char *ferry_version(void);

/**
 * The message of this thread's latest failure, or "". It is valid until the next one.
 */
const char *ferry_last_error(void);

/**
 * 1 while MPI runs with ferry as its accelerator, else 0.
 */
int ferry_is_active(void);

/**
 * This process's line of statistics: `key=value` pairs with spaces between. Counting begins at the first call, unless
 * `accelerator_ferry_stats` is on. The string is valid until this thread's next call.
 */
const char *ferry_statistics(void);

/**
 * Copies between device memory of HIP, CUDA, or OpenCL (SVM and USM), on the same or on different devices, once all
 * events of `wait_list` have happened. It stores an event for the end of the copy in `done`, or blocks until then if
 * that is null. The copy is in no order with other work.
 *
 * # Safety
 * `wait_list` has `wait_count` events, and both buffers stay allocated until the copy has ended.
 */
ferry_result ferry_copy_peer(const void *from,
                             void *to,
                             size_t from_offset,
                             size_t to_offset,
                             size_t bytes,
                             size_t wait_count,
                             const ferry_event *wait_list,
                             ferry_event *done);

/**
 * As `ferry_copy_peer`, between buffers of attached contexts. Each is taken to live on its context's first device.
 *
 * # Safety
 * `wait_list` has `wait_count` events, and each buffer is live or null. ferry retains them.
 */
ferry_result ferry_opencl_copy_peer(struct _cl_mem *from,
                                    struct _cl_mem *to,
                                    size_t from_offset,
                                    size_t to_offset,
                                    size_t bytes,
                                    size_t wait_count,
                                    const ferry_event *wait_list,
                                    ferry_event *done);

/**
 * An event for the work now on a hipStream_t or cudaStream_t of the current device. Null is the null stream.
 *
 * # Safety
 * `stream` is live or null.
 */
ferry_result ferry_event_record(void *stream, ferry_event *event);

/**
 * An event for a cl_event of an attached context. ferry retains that, and flushes its queue.
 *
 * # Safety
 * `source` is live or null.
 */
ferry_result ferry_opencl_import_event(struct _cl_event *source, ferry_event *event);

/**
 * Does not block. A copy that failed gives its error here.
 */
ferry_result ferry_event_query(ferry_event event, ferry_state *state);

/**
 * Blocks until the event has happened. A copy that failed gives its error here.
 */
ferry_result ferry_event_wait(ferry_event event);

/**
 * Ends the handle. Copies that it stands for, or that wait for it, go on.
 */
ferry_result ferry_event_release(ferry_event event);

/**
 * The OpenCL device for this rank: the one that `ferry run --bind-gpu` chose, else the ranks of a node take the
 * devices in turn. Devices without SVM are left out, and so are those that are not GPUs if any is.
 */
ferry_result ferry_opencl_device(struct _cl_device_id **device);

/**
 * Lets ferry use a context and its devices, before or after MPI_Init. USM of the context is device memory from then
 * on, and SVM once it is registered. Attaching it again does nothing.
 *
 * # Safety
 * `context` is live or null.
 */
ferry_result ferry_opencl_attach(struct _cl_context *context);

/**
 * Forgets a context and its ranges, and releases all that ferry made in it. No MPI call or copy may be using it.
 */
ferry_result ferry_opencl_detach(struct _cl_context *context);

/**
 * Makes an allocation of clSVMAlloc device memory to MPI. `device` does ferry's work on it; null means the first
 * of the context.
 */
ferry_result ferry_opencl_register(struct _cl_context *context, struct _cl_device_id *device, void *base, size_t bytes);

/**
 * Call it before clSVMFree.
 */
ferry_result ferry_opencl_unregister(void *base);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FERRY_H */
