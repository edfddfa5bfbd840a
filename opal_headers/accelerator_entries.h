/* The entries of the table, 17 in 5.0 and 33 in 6.0, in order, as ENTRY_OF(result, name, parameters).
 * A list of its own, so that it can be held against Open MPI's declarations. */
#define ENTRY(...) ENTRY_OF(int, __VA_ARGS__) /* Returns an OPAL code. */

/* Returns more than 0 for device memory and 0 for host memory. */
ENTRY(check_addr, const void *address, int *device, uint64_t *flags)
ENTRY(create_stream, int device, opal_accelerator_stream_t **)
#if OPAL_SERIES == 6
ENTRY(sync_stream, opal_accelerator_stream_t *)
ENTRY(create_event, int device, opal_accelerator_event_t **, bool between_processes)
#else
ENTRY(create_event, int device, opal_accelerator_event_t **)
#endif
ENTRY(record_event, int device, opal_accelerator_event_t *, opal_accelerator_stream_t *)
/* Returns OPAL_ERR_RESOURCE_BUSY until the stream has reached the event. */
ENTRY(query_event, int device, opal_accelerator_event_t *)
#if OPAL_SERIES == 6
ENTRY(wait_event, int device, opal_accelerator_event_t *, opal_accelerator_stream_t *)
#endif
ENTRY(mem_copy_async, int to_device, int from_device, void *to, const void *from, size_t, opal_accelerator_stream_t *,
      opal_accelerator_transfer_type_t)
ENTRY(mem_copy, int to_device, int from_device, void *to, const void *from, size_t, opal_accelerator_transfer_type_t)
#if OPAL_SERIES == 6
ENTRY(mem_move_async, int to_device, int from_device, void *to, const void *from, size_t, opal_accelerator_stream_t *,
      opal_accelerator_transfer_type_t)
#endif
ENTRY(mem_move, int to_device, int from_device, void *to, const void *from, size_t, opal_accelerator_transfer_type_t)
ENTRY(mem_alloc, int device, void **memory, size_t)
ENTRY(mem_release, int device, void *memory)
#if OPAL_SERIES == 6
ENTRY(mem_alloc_stream, int device, void **memory, size_t, opal_accelerator_stream_t *)
ENTRY(mem_release_stream, int device, void *memory, opal_accelerator_stream_t *)
#endif
ENTRY(get_address_range, int device, const void *address, void **base, size_t *bytes)
#if OPAL_SERIES == 6
ENTRY_OF(bool, is_ipc_enabled, void)
/* Handles, and an opened event, are constructed in the caller's storage. */
ENTRY(get_ipc_handle, int device, void *memory, opal_accelerator_ipc_handle_t *)
ENTRY(import_ipc_handle, int device, uint8_t *bytes, opal_accelerator_ipc_handle_t *)
ENTRY(open_ipc_handle, int device, opal_accelerator_ipc_handle_t *, void **base)
/* Returns 0 for handles of the same allocation. */
ENTRY(compare_ipc_handles, uint8_t *first, uint8_t *second)
ENTRY(get_ipc_event_handle, opal_accelerator_event_t *, opal_accelerator_ipc_event_handle_t *)
ENTRY(import_ipc_event_handle, uint8_t *bytes, opal_accelerator_ipc_event_handle_t *)
ENTRY(open_ipc_event_handle, opal_accelerator_ipc_event_handle_t *, opal_accelerator_event_t *)
#endif
ENTRY(host_register, int device, void *memory, size_t)
ENTRY(host_unregister, int device, void *memory)
ENTRY(get_device, int *device)
ENTRY(get_device_pci_attr, int device, opal_accelerator_pci_attr_t *)
ENTRY(device_can_access_peer, int *answer, int device, int peer)
ENTRY(get_buffer_id, int device, const void *address, uint64_t *id)
#if OPAL_SERIES == 6
ENTRY(num_devices, int *count)
ENTRY(get_mem_bw, int device, float *gigabytes_per_second)
ENTRY_OF(void, get_memkind, ompi_memkind_t *)
#endif
#undef ENTRY
