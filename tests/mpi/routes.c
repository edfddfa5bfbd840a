/* Traffic whose route depends on the machine, and the runtime's state around it. */
#include "usage.h"

static const size_t SIZES[] = {8, 3000, 100000, 3 * MIB};

/* 4 MiB sent and 4 MiB received, in messages that are too long to be buffered eagerly. */
static void large_messages(void) {
    shift_ring_between(DEVICE, DEVICE, MIB / 4);
    shift_ring_between(DEVICE, DEVICE, 4 * MIB - MIB / 4);
}

static void small_messages(void) {
    for (size_t bytes = 1; bytes < 4 * KIB; bytes *= 7) shift_ring_between(DEVICE, DEVICE, bytes);
}

/* Everything that ferry holds on the device goes, in the middle of a job. 8 MiB sent and 8 MiB received. */
static void reset_between_messages(void) {
    for (int round = 0; round < 2; round++) {
        large_messages();
        MPI_Barrier(WORLD);
        GPU(DeviceReset);
    }
}

static void send_to_self(void *out, void *in, size_t bytes) {
    static int seed;
    fill(out, bytes, ++seed);
    MPI_Sendrecv(out, (int)bytes, MPI_BYTE, 0, 0, in, (int)bytes, MPI_BYTE, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    EXPECT_PATTERN(in, bytes, seed);
}

static void large_self_message(void) { send_to_self(allocate(DEVICE, 4 * MIB), allocate(DEVICE, 4 * MIB), 4 * MIB); }

static void large_message_to_host(void) { shift_ring_between(DEVICE, HOST, 4 * MIB); }

static void every_pair_of_kinds(void) {
    void *out[KINDS], *in[KINDS];
    for (memory_kind kind = 0; kind < KINDS; kind++) {
        out[kind] = allocate(kind, 3 * MIB);
        in[kind] = allocate(kind, 3 * MIB);
    }
    for (int pair = 0; pair < KINDS * KINDS; pair++) {
        for (int i = 0; i < LENGTH(SIZES); i++) {
            STEP("%zu bytes, %s to %s", SIZES[i], kind_name(pair / KINDS), kind_name(pair % KINDS));
            shift_ring(out[pair / KINDS], in[pair % KINDS], SIZES[i]);
            send_to_self(out[pair / KINDS], in[pair % KINDS], SIZES[i]);
        }
    }
}

static void host_messages(void) {
    for (int i = 0; i < LENGTH(SIZES); i++) {
        uint8_t *out = new_pattern(SIZES[i], rank), *in = allocate(HOST, SIZES[i]);
        MPI_Sendrecv(out, (int)SIZES[i], MPI_BYTE, next, 0, in, (int)SIZES[i], MPI_BYTE, previous, 0, WORLD,
                     MPI_STATUS_IGNORE);
        write_pattern(out, SIZES[i], previous);
        EXPECT(!memcmp(in, out, SIZES[i]));
    }
    int sum;
    MPI_Allreduce(&(int){1}, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    EXPECT_EQ(sum, ranks);
}

/* Even where one is installed, ferry leaves the loading of a runtime to the application. */
static void host_messages_load_no_runtime(void) {
    host_messages();
    EXPECT(!dlopen("libamdhip64.so", RTLD_NOW | RTLD_NOLOAD));
}

static void host_messages_beside_an_empty_runtime(void) {
    enum { NO_DEVICE = 100 };
    EXPECT_EQ(GPU_STATUS(GetDeviceCount, &(int){0}), NO_DEVICE);
    host_messages();
}

static int current_device(void) {
    int device;
    GPU(GetDevice, &device);
    return device;
}

/* Each of the two buffers, and the current device, is on device 0 or 1. Needs two devices. */
static void buffers_on_two_devices(void) {
    int home = current_device();
    void *out[2], *in[2];
    for (int device = 0; device < 2; device++) {
        GPU(SetDevice, device);
        out[device] = allocate(DEVICE, MIB);
        in[device] = allocate(DEVICE, MIB);
    }
    for (int choice = 0; choice < 8; choice++) {
        int from = choice & 1, to = choice >> 1 & 1, current = choice >> 2;
        for (size_t bytes = 16; bytes <= MIB; bytes <<= 8) {
            STEP("%zu bytes, device %d to %d, with %d current", bytes, from, to, current);
            for (int distance = 0; distance < 2; distance++) {
                int seed = 100 * choice + 10 * distance, source = distance ? previous : rank;
                GPU(SetDevice, from);
                fill(out[from], bytes, seed + rank);
                GPU(SetDevice, current);
                MPI_Sendrecv(out[from], (int)bytes, MPI_BYTE, distance ? next : rank, 0, in[to], (int)bytes, MPI_BYTE,
                             source, 0, WORLD, MPI_STATUS_IGNORE);
                EXPECT_EQ(current_device(), current);
                EXPECT_PATTERN(in[to], bytes, seed + source);
            }
        }
    }
    GPU(SetDevice, home);
}

/* For the end of a job that has used one device. HIP only. */
static void other_devices_are_untouched(void) {
    int count, active;
    GPU(GetDeviceCount, &count);
    EXPECT(count > 1);
    for (int device = 0; device < count; device++) {
        STEP("device %d", device);
        GPU(DevicePrimaryCtxGetState, device, &(unsigned){0}, &active);
        EXPECT_EQ(active, device == current_device());
    }
}

static void *send_device_buffer(void *data) {
    char *in = (char *)data + MIB;
    MPI_Sendrecv(data, MIB, MPI_BYTE, next, 0, in, MIB, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
    return NULL;
}

/* A new thread's current device is 0, wherever the buffer is. */
static void messages_from_a_new_thread(void) {
    char *data = filled(DEVICE, 2 * MIB, rank);
    pthread_t thread;
    EXPECT_EQ(pthread_create(&thread, NULL, send_device_buffer, data), 0);
    pthread_join(thread, NULL);
    EXPECT_PATTERN(data + MIB, MIB, previous);
}

/* Exchanges messages between the first `kinds` kinds, with no other call of the runtime before the error is read. */
static void expect_last_error_kept(int kinds, bool provoke) {
    for (int pair = 0; pair < kinds * kinds; pair++) {
        memory_kind from = pair / kinds, to = pair % kinds;
        void *out = filled(from, MIB, rank), *in = allocate(to, MIB);
        for (size_t bytes = 16; bytes <= MIB; bytes <<= 16) {
            STEP("%zu bytes, %s to %s", bytes, kind_name(from), kind_name(to));
            int error = provoke ? GPU_STATUS(SetDevice, 1 << 20) : 0;
            EXPECT_EQ(error != 0, provoke);
            MPI_Sendrecv(out, (int)bytes, MPI_BYTE, next, 0, in, (int)bytes, MPI_BYTE, previous, 0, WORLD,
                         MPI_STATUS_IGNORE);
            EXPECT_EQ(GPU_STATUS(GetLastError), error);
            EXPECT_PATTERN(in, bytes, previous);
        }
        release(from, out);
        release(to, in);
    }
}

static void no_error_is_left_behind(void) { expect_last_error_kept(KINDS, false); }
/* Up to ROCm 6 any call erases an unread error, and in ROCm 7 a failed export does. */
static void unread_error_survives(void) { expect_last_error_kept(DEVICE + 1, true); }

static void dawdle(void *unused) { (void)unused, usleep(50000); }

/* The default stream writes the buffer late, and nothing waits for it. */
static void unsynchronised_buffers(void) {
    char *out = filled(DEVICE, MIB, rank), *in = allocate(DEVICE, MIB), *expected = allocate(HOST, MIB);
    for (int round = 1; round <= 4; round++) {
        GPU(LaunchHostFunc, NULL, dawdle, NULL);
        GPU(MemsetAsync, out, round, MIB, NULL);
        if (round % 2) MPI_Sendrecv(out, MIB, MPI_BYTE, next, 0, in, MIB, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
        else MPI_Allreduce(out, in, MIB, MPI_BYTE, MPI_BOR, WORLD);
        EXPECT_BYTES(in, memset(expected, round, MIB), MIB);
    }
    free(expected);
}

enum { BUFFERS = 24, PASSES = 3 };

static void one_buffer_many_times(void) {
    char *data = allocate(DEVICE, 2 * MIB);
    for (int i = 0; i < BUFFERS; i++) shift_ring(data, data + MIB, MIB);
}

/* Each pass moves 1 MiB out of, and into, each of 24 live allocations. The last has all of them in flight at once. */
static void many_buffers(void) {
    char *data[BUFFERS];
    MPI_Request requests[2 * BUFFERS];
    for (int i = 0; i < BUFFERS; i++) data[i] = allocate(DEVICE, 2 * MIB);
    for (int i = 0; i < (PASSES - 1) * BUFFERS; i++) shift_ring(data[i % BUFFERS], data[i % BUFFERS] + MIB, MIB);
    for (int i = 0; i < BUFFERS; i++) fill(data[i], MIB, i * ranks + rank);
    for (int i = 0; i < BUFFERS; i++) MPI_Isend(data[i], MIB, MPI_BYTE, next, i, WORLD, &requests[i]);
    MPI_Probe(previous, BUFFERS - 1, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < BUFFERS; i++)
        MPI_Irecv(data[i] + MIB, MIB, MPI_BYTE, previous, i, WORLD, &requests[BUFFERS + i]);
    MPI_Waitall(LENGTH(requests), requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < BUFFERS; i++) EXPECT_PATTERN(data[i] + MIB, MIB, i * ranks + previous);
}

/* Pauses of about the copy kernel's patience meet it as it leaves. A copy that is made late or twice spoils a later message. */
static void messages_at_any_pace(void) {
    enum { SLOTS = 50, SLOT_BYTES = 40000 };
    char *out = allocate(DEVICE, SLOTS * SLOT_BYTES), *back = allocate(DEVICE, SLOTS * SLOT_BYTES);
    for (long round = 0; round < setting("FERRY_TEST_COUNT", 6); round++) {
        if (rank == 0) fill(out, SLOTS * SLOT_BYTES, round);
        for (int slot = 0; slot < SLOTS; slot++) {
            const uint64_t random = scramble((round * SLOTS + slot) * ranks + rank);
            const double end = seconds_on(CLOCK_MONOTONIC) + 1e-9 * (random % 4 ? 0 : random / 4 % 60000);
            while (seconds_on(CLOCK_MONOTONIC) < end) {}
            if (rank == 0) MPI_Send(out + slot * SLOT_BYTES, SLOT_BYTES, MPI_BYTE, next, 0, WORLD);
            MPI_Recv(rank == 0 ? back + slot * SLOT_BYTES : back, SLOT_BYTES, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
            if (rank != 0) MPI_Send(back, SLOT_BYTES, MPI_BYTE, next, 0, WORLD);
        }
        if (rank == 0) EXPECT_PATTERN(back, SLOTS * SLOT_BYTES, round);
    }
}

CASES(CASE(large_messages), CASE(small_messages), CASE(large_self_message), CASE(large_message_to_host),
      CASE(every_pair_of_kinds), CASE(host_messages), CASE_WITH(host_messages_load_no_runtime, LATE_RUNTIME),
      CASE_WITH(host_messages_beside_an_empty_runtime, LATE_RUNTIME), CASE(buffers_on_two_devices),
      CASE(other_devices_are_untouched), CASE_WITH(messages_from_a_new_thread, THREADED),
      CASE(no_error_is_left_behind), CASE(unread_error_survives), CASE(one_buffer_many_times), CASE(many_buffers),
      CASE(reset_between_messages), CASE(unsynchronised_buffers), CASE(messages_at_any_pace))
