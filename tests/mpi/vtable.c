/* The entries of the accelerator's table that Open MPI 5.0 and 6.0 share. */
#include "table.h"

enum { UNTOUCHED = 66 };

static bool is_device(memory_kind kind) { return kind != HOST && kind != PINNED; }

static void expect_class(const void *address, bool on_device, int device, uint64_t flags) {
    int found_device = 1234;
    uint64_t found_flags = 1234;
    int result = CALL(check_addr, address, &found_device, &found_flags);
    EXPECT(result >= 0);
    EXPECT_EQ(result > 0, on_device);
    EXPECT_EQ(found_device, on_device ? device : ANY);
    EXPECT_EQ(found_flags, flags);
}

static void classification(void) {
    const opal_accelerator_base_component_t *selected = opal_symbol("opal_accelerator_base_selected_component");
    EXPECT(!strcmp(selected->base_version.mca_type_name, "accelerator"));
    for (memory_kind kind = 0; kind < KINDS; kind++) {
        STEP("%s memory", kind_name(kind));
        char *memory = allocate(kind, MIB);
        uint64_t flags = kind == MANAGED ? MCA_ACCELERATOR_FLAGS_UNIFIED_MEMORY : 0;
        expect_class(memory, is_device(kind), 0, flags);
        expect_class(memory + MIB - 1, is_device(kind), 0, flags);
        release(kind, memory);
    }
    expect_class(&rank, false, ANY, 0);
    /* Open MPI asks about MPI_BOTTOM, and would take an error for a device. */
    expect_class(NULL, false, ANY, 0);
}

static opal_accelerator_transfer_type_t direction(memory_kind from, memory_kind to) {
    if (is_device(from)) return is_device(to) ? MCA_ACCELERATOR_TRANSFER_DTOD : MCA_ACCELERATOR_TRANSFER_DTOH;
    return is_device(to) ? MCA_ACCELERATOR_TRANSFER_HTOD : MCA_ACCELERATOR_TRANSFER_HTOH;
}

/* The sizes lie either side of the default limits for copies by the CPU. */
static void blocking_copies(void) {
    static const size_t sizes[] = {0, 1, KIB, KIB + 1, MIB, MIB + 1};
    enum { ROOM = MIB + 16 };
    for (int pair = 0; pair < KINDS * KINDS; pair++) {
        memory_kind from = pair / KINDS, to = pair % KINDS;
        char *source = filled(from, ROOM, pair), *target = allocate(to, ROOM);
        for (int i = 0; i < LENGTH(sizes); i++) {
            STEP("%zu bytes, %s to %s", sizes[i], kind_name(from), kind_name(to));
            uint8_t *expected = new_pattern(sizes[i] + 8, UNTOUCHED);
            upload(target, expected, sizes[i] + 8);
            SUCCEEDS(mem_copy, ANY, ANY, target + 3, source, sizes[i], (i + rank) % 2 ? direction(from, to) : INFERRED);
            write_pattern(expected + 3, sizes[i], pair);
            EXPECT_BYTES(target, expected, sizes[i] + 8);
            free(expected);
        }
        release(from, source);
        release(to, target);
    }
}

static void overlapping_moves(void) {
    static const struct {
        size_t to, from, bytes;
    } moves[] = {{1, 0, 100},          {0, 1, 100},          {0, 0, 100},     {200, 0, 100},
                 {13, 0, 9 * MIB + 5}, {0, 13, 9 * MIB + 5}, {MIB, 0, 3 * MIB}, {5, 0, 0}};
    for (memory_kind kind = HOST; kind <= DEVICE; kind++) {
        for (int i = 0; i < LENGTH(moves); i++) {
            STEP("move %d in %s memory", i, kind_name(kind));
            size_t total = moves[i].to + moves[i].from + moves[i].bytes + 1;
            uint8_t *memory = filled(kind, total, i), *expected = new_pattern(total, i);
            SUCCEEDS(mem_move, ANY, ANY, memory + moves[i].to, memory + moves[i].from, moves[i].bytes, INFERRED);
            memmove(expected + moves[i].to, expected + moves[i].from, moves[i].bytes);
            EXPECT_BYTES(memory, expected, total);
            release(kind, memory);
            free(expected);
        }
    }
}

static void expect_new_object(const opal_object_t *object, size_t bytes) {
    EXPECT_EQ(object->obj_reference_count, 1);
    EXPECT(object->obj_class->cls_sizeof >= bytes);
    const opal_class_t *root = object->obj_class;
    while (root->cls_parent) root = root->cls_parent;
    EXPECT(root == opal_symbol("opal_object_t_class"));
}

/* Three copies in a chain, so the stream must keep their order. The CPU alone reads the result. */
static void *use_a_stream(void *seed) {
    opal_accelerator_stream_t *stream;
    opal_accelerator_event_t *event;
    SUCCEEDS(create_stream, ANY, &stream);
    SUCCEEDS(create_event, ANY, LOCAL(&event));
    expect_new_object(&stream->super, sizeof *stream);
    expect_new_object(&event->super, sizeof *event);
    SUCCEEDS(query_event, ANY, event);
    /* An object outlives the release of one of its two references. */
    stream->super.obj_reference_count++;
    opal_object_release(&stream->super);

    uint8_t *first = allocate(PINNED, 2 * MIB), *last = allocate(PINNED, 2 * MIB);
    char *device = allocate(DEVICE, 4 * MIB);
    for (size_t bytes = 2; bytes <= 2 * MIB; bytes <<= 5) {
        STEP("%zu bytes", bytes);
        write_pattern(first, bytes, (uintptr_t)seed + bytes);
        SUCCEEDS(mem_copy_async, ANY, ANY, device, first, bytes, stream, MCA_ACCELERATOR_TRANSFER_HTOD);
        SUCCEEDS(mem_copy_async, 0, 0, device + 2 * MIB, device, bytes, stream, INFERRED);
        SUCCEEDS(mem_copy_async, ANY, ANY, last, device + 2 * MIB, bytes, stream, MCA_ACCELERATOR_TRANSFER_DTOH);
        SUCCEEDS(record_event, ANY, event, stream);
        int result;
        while ((result = CALL(query_event, ANY, event)) == OPAL_ERR_RESOURCE_BUSY) sched_yield();
        EXPECT_EQ(result, OPAL_SUCCESS);
        EXPECT(!memcmp(first, last, bytes));
    }
    opal_object_release(&event->super);
    opal_object_release(&stream->super);
    return NULL;
}

/* First in its job, so that the threads race to initialise the component. */
static void streams_and_events(void) {
    pthread_t threads[4];
    for (intptr_t i = 0; i < LENGTH(threads); i++)
        EXPECT_EQ(pthread_create(&threads[i], NULL, use_a_stream, (void *)i), 0);
    for (int i = 0; i < LENGTH(threads); i++) pthread_join(threads[i], NULL);
}

static void allocation(void) {
    char *memory, *again;
    void *base;
    size_t bytes;
    uint64_t id, inner_id, later_id;
    SUCCEEDS(mem_alloc, ANY, (void **)&memory, 2 * MIB);
    expect_class(memory, true, 0, 0);
    shift_ring(memory, memory + MIB, MIB);
    SUCCEEDS(get_address_range, ANY, memory + MIB + 1, &base, &bytes);
    EXPECT(base == memory);
    EXPECT_EQ(bytes, 2 * MIB);
    SUCCEEDS(get_buffer_id, ANY, memory, &id);
    SUCCEEDS(get_buffer_id, 0, memory + MIB, &inner_id);
    EXPECT_EQ(inner_id, id);
    SUCCEEDS(mem_release, ANY, memory);
    SUCCEEDS(mem_alloc, 0, (void **)&again, 2 * MIB);
    SUCCEEDS(get_buffer_id, ANY, again, &later_id);
    EXPECT(later_id != id);
    SUCCEEDS(mem_release, 0, again);
    SUCCEEDS(mem_release, ANY, NULL);
}

static bool is_registered(void *memory) {
    bool known = GPU_STATUS(HostGetDevicePointer, &(void *){NULL}, memory, 0) == 0;
    GPU_STATUS(GetLastError);
    return known;
}

static void registration(void) {
    void *memory = aligned_alloc(4 * KIB, MIB);
    EXPECT(!is_registered(memory));
    SUCCEEDS(host_register, ANY, memory, MIB);
    EXPECT(is_registered(memory));
    expect_class(memory, false, ANY, 0);
    SUCCEEDS(host_unregister, ANY, memory);
    EXPECT(!is_registered(memory));
    free(memory);
}

/* Every answer is the runtime's own. */
static void devices(void) {
    for (int device = device_count() - 1, found; device >= 0; device--) {
        STEP("device %d", device);
        void *memory;
        SUCCEEDS(mem_alloc, device, &memory, 8);
        expect_class(memory, true, device, 0);
        SUCCEEDS(mem_release, device, memory);

        GPU(SetDevice, device);
        SUCCEEDS(get_device, &found);
        EXPECT_EQ(found, device);

        opal_accelerator_pci_attr_t pci;
        char ours[32], theirs[32];
        SUCCEEDS(get_device_pci_attr, device, &pci);
        snprintf(ours, sizeof ours, "%04x:%02x:%02x.%x", pci.domain_id, pci.bus_id, pci.device_id, pci.function_id);
        GPU(DeviceGetPCIBusId, theirs, sizeof theirs, device);
        if (strcasecmp(ours, theirs)) FAIL("the PCI address is %s, not %s", ours, theirs);

        for (int peer = 0, expected; peer < device_count(); peer++) {
            SUCCEEDS(device_can_access_peer, &found, device, peer);
            GPU(DeviceCanAccessPeer, &expected, device, peer);
            if (peer != device) EXPECT_EQ(found, expected);
        }
    }
}

static void null_arguments(void) {
    opal_accelerator_stream_t *stream;
    opal_accelerator_event_t *event;
    SUCCEEDS(create_stream, ANY, &stream);
    SUCCEEDS(create_event, ANY, LOCAL(&event));
    char *device = allocate(DEVICE, 8), host[8] = {0};
    int number;
    uint64_t word;
    void *base;
    size_t bytes;
    REFUSES(check_addr, device, NULL, &word);
    REFUSES(check_addr, device, &number, NULL);
    REFUSES(create_stream, ANY, NULL);
    REFUSES(create_event, ANY, LOCAL(NULL));
    REFUSES(record_event, ANY, NULL, stream);
    REFUSES(record_event, ANY, event, NULL);
    REFUSES(query_event, ANY, NULL);
    REFUSES(mem_copy_async, ANY, ANY, NULL, host, 8, stream, INFERRED);
    REFUSES(mem_copy_async, ANY, ANY, device, NULL, 8, stream, INFERRED);
    REFUSES(mem_copy_async, ANY, ANY, device, host, 8, NULL, INFERRED);
    REFUSES(mem_copy, ANY, ANY, NULL, device, 8, INFERRED);
    REFUSES(mem_copy, ANY, ANY, device, NULL, 8, INFERRED);
    REFUSES(mem_move, ANY, ANY, NULL, device, 8, INFERRED);
    REFUSES(mem_move, ANY, ANY, device, NULL, 8, INFERRED);
    REFUSES(mem_alloc, ANY, NULL, 8);
    REFUSES(get_address_range, ANY, NULL, &base, &bytes);
    REFUSES(get_address_range, ANY, device, NULL, &bytes);
    REFUSES(get_address_range, ANY, device, &base, NULL);
    REFUSES(host_register, ANY, NULL, 8);
    REFUSES(host_unregister, ANY, NULL);
    REFUSES(get_device, NULL);
    REFUSES(get_device_pci_attr, 0, NULL);
    REFUSES(device_can_access_peer, NULL, 0, 0);
    REFUSES(get_buffer_id, ANY, NULL, &word);
    REFUSES(get_buffer_id, ANY, device, NULL);
    opal_object_release(&event->super);
    opal_object_release(&stream->super);
}

static void arguments_out_of_range(void) {
    char *device = allocate(DEVICE, 2 * MIB), *host = allocate(HOST, 4 * MIB);
    opal_accelerator_stream_t *stream;
    opal_accelerator_event_t *event;
    int number;
    void *memory;
    for (const int *bad = (const int[]){-2, device_count(), 1 << 30, 0}; *bad; bad++) {
        STEP("device %d", *bad);
        REFUSES(create_stream, *bad, &stream);
        REFUSES(create_event, *bad, LOCAL(&event));
        REFUSES(mem_copy, *bad, ANY, device, host, 8, INFERRED);
        REFUSES(mem_move, ANY, *bad, host, device, 8, INFERRED);
        REFUSES(mem_alloc, *bad, &memory, 8);
        REFUSES(host_register, *bad, host, MIB);
        REFUSES(get_device_pci_attr, *bad, &(opal_accelerator_pci_attr_t){0});
        REFUSES(device_can_access_peer, &number, *bad, 0);
        REFUSES(device_can_access_peer, &number, 0, *bad);
    }
    STEP("sizes and addresses");
    REFUSES(mem_copy, ANY, ANY, device, host, 8, MCA_ACCELERATOR_TRANSFER_DTOD + 1);
    REFUSES(mem_copy, ANY, ANY, device + 2 * MIB - 8, host, 16, INFERRED);
    REFUSES(mem_copy, ANY, ANY, host, device, 4 * MIB, INFERRED);
    REFUSES(mem_alloc, ANY, &memory, SIZE_MAX / 2);
    REFUSES(mem_release, ANY, host);
    REFUSES(host_unregister, ANY, host);
    REFUSES(get_address_range, ANY, host, &memory, &(size_t){0});
    REFUSES(get_buffer_id, ANY, host, &(uint64_t){0});
    EXPECT_EQ(GPU_STATUS(GetLastError), 0);
    shift_ring(device, device + MIB, MIB);
}

/* Copies of each power of two up to 2 MiB, so that the sum in the stats shows which the CPU made. */
static void copy_powers_of_two(memory_kind from, memory_kind to) {
    void *source = allocate(from, 2 * MIB), *target = allocate(to, 2 * MIB);
    for (size_t bytes = 1; bytes <= 2 * MIB; bytes <<= 1) {
        fill(source, bytes, bytes);
        SUCCEEDS(mem_copy, ANY, ANY, target, source, bytes, INFERRED);
        EXPECT_PATTERN(target, bytes, bytes);
    }
}

/* Rank 0 writes to the device and rank 1 reads from it. No pool memory is known to be mapped for the CPU. */
static void copies_around_the_limits(void) {
    for (const memory_kind *kind = (const memory_kind[]){DEVICE, POOL, HOST}; *kind != HOST; kind++)
        copy_powers_of_two(rank ? *kind : HOST, rank ? HOST : *kind);
}

CASES(CASE_WITH(streams_and_events, THREADED), CASE(classification), CASE(blocking_copies), CASE(overlapping_moves),
      CASE(allocation), CASE(registration), CASE(devices), CASE(null_arguments), CASE(arguments_out_of_range),
      CASE(copies_around_the_limits))
