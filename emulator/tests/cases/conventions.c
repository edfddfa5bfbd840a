#include "cases.h"

static Attributes attributes_of(void *address) {
    Attributes attributes;
    OK(hipPointerGetAttributes(&attributes, address));
    return attributes;
}

CASE(pointer_queries) {
    const int version = atoi(getenv("FERRY_EMULATOR_ROCM"));
    EQUAL(rocm(), version);
    void *memory = device_memory(4 * GIB + 5), *managed;
    OK(hipMallocManaged(&managed, 4, 1));
    EQUAL(attributes_of(memory).type, version == 5 ? 1 : 2);
    EQUAL(attributes_of(pinned_memory(4)).type, version == 5 ? 0 : 1);
    EQUAL(attributes_of(managed).type, version == 5 ? 4 : 3);
    CHECK(attributes_of(managed).managed);

    Attributes plain = {.type = 9};
    EQUAL(hipPointerGetAttributes(&plain, &plain), version == 5 ? INVALID_VALUE : 0);
    CHECK(version == 5 || (plain.type == 0 && plain.device == -2));
    EQUAL(hipPointerGetAttributes(&plain, NULL), version < 7 ? INVALID_VALUE : 0);

    u64 id = ~0ull, size = ~0ull, is_managed = ~0ull;
    int wanted[] = {7, 12, 8};
    void *outputs[] = {&id, &size, &is_managed};
    OK(hipDrvPointerGetAttributes(3, wanted, outputs, memory));
    EQUAL(id, 0xffffffff00000001);
    EQUAL(size, 0xffffffff00000005);
    EQUAL(is_managed, ~0xffull);
    OK(hipDrvPointerGetAttributes(3, wanted, outputs, &plain));
    EQUAL(hipPointerGetAttribute(&id, 7, &plain), INVALID_VALUE);
}

CASE(last_error) {
    const int sticks = rocm() >= 7;
    EQUAL(hipSetDevice(9), INVALID_DEVICE);
    EQUAL(hipPeekAtLastError(), INVALID_DEVICE);
    OK(hipSetDevice(0));
    EQUAL(hipGetLastError(), sticks ? INVALID_DEVICE : 0);
    OK(hipGetLastError());
    close_gate(NULL);
    EQUAL(hipStreamQuery(NULL), NOT_READY);
    EQUAL(hipGetLastError(), sticks ? 0 : NOT_READY);
}

CASE(list_devices) {
    int count = -1, linked;
    int status = hipGetDeviceCount(&count);
    EQUAL(status, count == 0 ? NO_DEVICE : 0);
    for (int device = 0; device < count; device++) {
        char address[16];
        OK(hipDeviceGetPCIBusId(address, sizeof address, device));
        printf("%s ", address);
        for (int peer = 0; peer < count; peer++) {
            OK(hipDeviceCanAccessPeer(&linked, device, peer));
            printf("%d", linked);
        }
        puts("");
    }
}

CASE(properties_have_two_layouts) {
    int old[792 / 4 + 1] = {[792 / 4] = 7}, new[1472 / 4 + 1] = {[1472 / 4] = 7}, multiprocessors;
    OK(hipGetDeviceProperties(old, 1));
    OK(hipGetDevicePropertiesR0600(new, 1));
    OK(hipDeviceGetAttribute(&multiprocessors, 63, 1));
    CHECK(multiprocessors == 4 && old[336 / 4] == 4 && new[388 / 4] == 4);
    CHECK(old[368 / 4] == 0x18 && new[584 / 4] == 0x18);
    CHECK(old[792 / 4] == 7 && new[1472 / 4] == 7);
    CHECK(strstr((char *)old, "emulated") && strstr((char *)new, "emulated"));
}

CASE(allocate_four_times) {
    void *memory;
    unsigned flags;
    int active;
    OK(hipSetDevice(1));
    for (int i = 0; i < 4; i++) printf("%d", hipMalloc(&memory, MIB));
    EQUAL(ferry_emulator_call_count("hipMalloc"), 4);
    OK(hipDevicePrimaryCtxGetState(0, &flags, &active));
    EQUAL(active, 0);
}
