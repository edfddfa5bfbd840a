/* The 17 entries of the table, in order, as ENTRY(name, parameters). Each returns an OPAL code.
 * A list of its own, so that it can be held against Open MPI's declarations. */

/* Returns more than 0 for device memory and 0 for host memory. */
ENTRY(check_addr, const void *address, int *device, uint64_t *flags)
ENTRY(create_stream, int device, opal_accelerator_stream_t **)
ENTRY(create_event, int device, opal_accelerator_event_t **)
ENTRY(record_event, int device, opal_accelerator_event_t *, opal_accelerator_stream_t *)
/* Returns OPAL_ERR_RESOURCE_BUSY until the stream has reached the event. */
ENTRY(query_event, int device, opal_accelerator_event_t *)
ENTRY(mem_copy_async, int to_device, int from_device, void *to, const void *from, size_t, opal_accelerator_stream_t *,
      opal_accelerator_transfer_type_t)
ENTRY(mem_copy, int to_device, int from_device, void *to, const void *from, size_t, opal_accelerator_transfer_type_t)
ENTRY(mem_move, int to_device, int from_device, void *to, const void *from, size_t, opal_accelerator_transfer_type_t)
ENTRY(mem_alloc, int device, void **memory, size_t)
ENTRY(mem_release, int device, void *memory)
ENTRY(get_address_range, int device, const void *address, void **base, size_t *bytes)
ENTRY(host_register, int device, void *memory, size_t)
ENTRY(host_unregister, int device, void *memory)
ENTRY(get_device, int *device)
ENTRY(get_device_pci_attr, int device, opal_accelerator_pci_attr_t *)
ENTRY(device_can_access_peer, int *answer, int device, int peer)
ENTRY(get_buffer_id, int device, const void *address, uint64_t *id)
