/* ferry_copy_peer on any runtime, without MPI, from the first device to the last. It prints the route taken. */
#include "buffers.h"
#include "results.h"

#include <pthread.h>
#include <semaphore.h>

typedef int gpu_StreamCreateWithFlags(void **, unsigned), gpu_LaunchHostFunc(void *, void (*)(void *), void *);
enum { NON_BLOCKING = 1, THREADS = 4 };

static int last_device;

static char *filled_on(int device, size_t bytes, uint64_t seed) {
    GPU(SetDevice, device);
    char *memory = filled(DEVICE, bytes, seed);
    GPU(SetDevice, 0);
    return memory;
}

static ferry_state copy_with_offsets(size_t from_offset, size_t to_offset, size_t bytes) {
    STEP("%zu bytes from %zu to %zu", bytes, from_offset, to_offset);
    const size_t from_size = from_offset + bytes + 1, to_size = to_offset + bytes + 9;
    char *from = filled_on(0, from_size, 1), *to = filled_on(last_device, to_size, 2);
    uint8_t *source = new_pattern(from_size, 1), *expected = new_pattern(to_size, 2);
    memcpy(expected + to_offset, source + from_offset, bytes);
    ferry_event done;
    FERRY(ferry_copy_peer(from, to, from_offset, to_offset, bytes, 0, NULL, &done));
    const ferry_state route = finish(done);
    EXPECT_BYTES(to, expected, to_size);
    release(DEVICE, from), release(DEVICE, to), free(source), free(expected);
    return route;
}

static void offsets(void) {
    copy_with_offsets(0, 0, 0), copy_with_offsets(3, 0, 1), copy_with_offsets(0, 4096, 64 * KIB);
    printf("route %s\n", route_name(copy_with_offsets(13, 70, 9 * MIB + 5)));
}

static void *many_copies(void *unused) {
    for (size_t round = 0; round < 10; round++) copy_with_offsets(round, 2 * round, 1000 * round + 1);
    return unused;
}

static void from_several_threads(void) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, many_copies, NULL);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static void wait_at(void *gate) { sem_wait(gate); }

/* A chain of two copies waits behind a stream that the host holds up, and an unrelated copy passes it. */
static void wait_lists(void) {
    char *a = filled_on(0, MIB, 1), *b = filled_on(last_device, MIB, 2), *c = filled_on(0, MIB, 3);
    void *stream;
    sem_t gate;
    sem_init(&gate, 0, 0);
    GPU(StreamCreateWithFlags, &stream, NON_BLOCKING);
    GPU(LaunchHostFunc, stream, wait_at, &gate);
    ferry_event opened, first, second, unrelated;
    FERRY(ferry_event_record(stream, &opened));
    FERRY(ferry_copy_peer(a, b, 0, 0, MIB, 1, &opened, &first));
    FERRY(ferry_copy_peer(b, c, 0, 0, MIB, 2, (ferry_event[]){opened, first}, &second));
    FERRY(ferry_event_release(first));
    FERRY(ferry_copy_peer(c, a, 0, 0, MIB, 0, NULL, &unrelated));
    finish(unrelated);
    EXPECT(state_of(opened) == FERRY_STATE_PENDING && state_of(second) == FERRY_STATE_PENDING);
    EXPECT_PATTERN(b, MIB, 2);
    sem_post(&gate);
    finish(second);
    EXPECT_EQ(finish(opened), FERRY_STATE_DONE);
    EXPECT_PATTERN(b, MIB, 3);
    EXPECT_PATTERN(c, MIB, 3);
}

static void refusals(void) {
    char *from = filled_on(0, 4 * MIB, 1), *to = filled_on(last_device, 2 * MIB, 2), host[8];
    REFUSED(ferry_copy_peer(from, to, 4 * MIB - 7, 0, 8, 0, NULL, NULL), OUT_OF_RANGE, "4194304 bytes of `from`");
    REFUSED(ferry_copy_peer(from, to + MIB, 0, MIB, 1, 0, NULL, NULL), OUT_OF_RANGE, "1048576 bytes of `to`");
    REFUSED(ferry_copy_peer(from, to, SIZE_MAX, 0, 2, 0, NULL, NULL), OUT_OF_RANGE, "`from`");
    REFUSED(ferry_copy_peer(from, from + 50, 0, 49, 100, 0, NULL, NULL), OVERLAP, "by 1 bytes");
    REFUSED(ferry_copy_peer(from, from, 5, 5, 100, 0, NULL, NULL), OVERLAP, "by 100 bytes");
    REFUSED(ferry_copy_peer(host, to, 0, 0, 8, 0, NULL, NULL), INVALID_ARGUMENT, "not device memory");
    REFUSED(ferry_copy_peer(from, NULL, 0, 0, 8, 0, NULL, NULL), INVALID_ARGUMENT, "to is null");
    REFUSED(ferry_copy_peer(from, to, 0, 0, 8, 1, NULL, NULL), INVALID_ARGUMENT, "wait_list is null");

    ferry_event released, invented = {(uintptr_t)host};
    FERRY(ferry_copy_peer(from, to, 0, 0, 0, 0, NULL, &released));
    finish(released);
    REFUSED(ferry_copy_peer(from, to, 0, 0, 8, 1, &released, NULL), FOREIGN_EVENT, "has been released");
    REFUSED(ferry_copy_peer(from, to, 0, 0, 8, 1, &invented, NULL), FOREIGN_EVENT, "no event of ferry's");
    REFUSED(ferry_event_wait(invented), FOREIGN_EVENT, "ferry_event_wait");
    REFUSED(ferry_event_release(released), FOREIGN_EVENT, "ferry_event_release");
    EXPECT_PATTERN(from, 4 * MIB, 1);
    EXPECT_PATTERN(to, 2 * MIB, 2);

    /* Ends that touch are apart, and a copy with no event blocks. */
    FERRY(ferry_copy_peer(from, from, 0, 2 * MIB, 2 * MIB, 0, NULL, NULL));
    EXPECT_PATTERN(from + 2 * MIB, 2 * MIB, 1);
}

int main(void) {
    GPU(GetDeviceCount, &last_device);
    last_device--;
    offsets();
    refusals();
    from_several_threads();
    /* contexts.c has those of OpenCL. */
    if (!runtime_is("opencl")) wait_lists();
    int current;
    GPU(GetDevice, &current);
    EXPECT_EQ(current, 0);
    return 0;
}
