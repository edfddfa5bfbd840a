/* Faults that users of GPU-aware MPI have reported in public, each reduced to a few calls. */
#include "harness.h"

static int sum_of_ranks(void) { return ranks * (ranks - 1) / 2; }

/* Each rank sends and receives 32 MiB less one byte. */
static void every_size(void) {
    size_t largest = 16 * MIB;
    void *out = allocate(DEVICE, largest), *in = allocate(DEVICE, largest);
    for (size_t bytes = 1; bytes <= largest; bytes <<= 1) {
        STEP("%zu bytes", bytes);
        shift_ring(out, in, bytes);
    }
}

/* MPI_Init has seen no runtime, let alone a device. */
static void device_chosen_after_init(void) {
    if (has_gpu()) GPU(SetDevice, 0);
    every_size();
}

static void host_meets_device(void) {
    for (size_t bytes = 4; bytes <= 4 * MIB; bytes <<= 4) {
        shift_ring_between(DEVICE, HOST, bytes);
        shift_ring_between(HOST, DEVICE, bytes);
    }
}

/* Stock Open MPI applies the operator with the CPU, to device addresses. */
static void nonblocking_reduction(void) {
    enum { COUNT = 1000 };
    int *terms = sequence(DEVICE, COUNT, rank, 1), *sums = sequence(DEVICE, COUNT, 0, 0);
    MPI_Request request;
    MPI_Iallreduce(terms, sums, COUNT, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT_SEQUENCE(sums, COUNT, sum_of_ranks(), ranks);
}

/* The buffer holds a block for each rank on entry, though only one on return. */
static void reduce_scatter_in_place(void) {
    enum { BLOCK = 50000 };
    int *blocks = sequence(DEVICE, (size_t)BLOCK * ranks, rank, 1);
    MPI_Reduce_scatter_block(MPI_IN_PLACE, blocks, BLOCK, MPI_INT, MPI_SUM, WORLD);
    EXPECT_SEQUENCE(blocks, BLOCK, sum_of_ranks() + rank * BLOCK * ranks, ranks);
}

/* Two columns of a matrix travel, and the other columns are left alone. */
static void strided_halo(void) {
    enum { ROWS = 20000, COLUMNS = 8, HALO = 2, CELLS = ROWS * COLUMNS };
    int *out = sequence(DEVICE, CELLS, rank, 1), *in = sequence(DEVICE, CELLS, -1, 0);
    MPI_Datatype halo;
    MPI_Type_vector(ROWS, HALO, COLUMNS, MPI_INT, &halo);
    MPI_Type_commit(&halo);
    MPI_Sendrecv(out, 1, halo, next, 0, in, 1, halo, previous, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Type_free(&halo);
    int *expected = sequence(HOST, CELLS, previous, 1);
    for (int cell = 0; cell < CELLS; cell++)
        if (cell % COLUMNS >= HALO) expected[cell] = -1;
    EXPECT_BYTES(in, expected, CELLS * sizeof(int));
}

/* The runtime hands out the same addresses again; a cached mapping would show the old contents. 59 MiB each way. */
static void freed_address_reused(void) {
    for (int round = 0; round < 20; round++) shift_ring_between(DEVICE, DEVICE, (2 + round % 3) * MIB);
}

static size_t free_device_memory(void) {
    size_t available = 0, total;
    MPI_Barrier(WORLD);
    if (has_gpu()) GPU(MemGetInfo, &available, &total);
    MPI_Barrier(WORLD);
    return available;
}

/* Freed memory lives on while a peer has it mapped, so those mappings must go. Needs the device to itself. */
static void freed_memory_comes_back(void) {
    enum { WARM_UP = 4, ROUNDS = 44 };
    size_t when_warm = 0;
    for (int round = 0; round < ROUNDS; round++) {
        if (round == WARM_UP) when_warm = free_device_memory();
        size_t bytes = (64 + 2 * round) * MIB;
        void *data = allocate(DEVICE, bytes);
        /* Never freed, so that the next round cannot have quite the same place. */
        allocate(DEVICE, 2 * MIB);
        if (rank == 0) fill(data, MIB, round);
        MPI_Bcast(data, (int)bytes, MPI_BYTE, 0, WORLD);
        EXPECT_PATTERN(data, MIB, round);
        release(DEVICE, data);
    }
    size_t at_end = free_device_memory();
    if (at_end + GIB < when_warm) FAIL("%zu MiB did not come back", (when_warm - at_end) / MIB);
}

/* A handle made from an inner pointer still opens at the start of the allocation. 4 MiB each way. */
static void views_of_one_allocation(void) {
    enum { VIEWS = 4 };
    char *out = filled(DEVICE, VIEWS * MIB, rank), *in = allocate(DEVICE, VIEWS * MIB);
    MPI_Request requests[2 * VIEWS];
    for (int view = 0; view < VIEWS; view++) {
        MPI_Irecv(in + view * MIB, MIB, MPI_BYTE, previous, view, WORLD, &requests[2 * view]);
        MPI_Isend(out + view * MIB, MIB, MPI_BYTE, next, view, WORLD, &requests[2 * view + 1]);
    }
    MPI_Waitall(LENGTH(requests), requests, MPI_STATUSES_IGNORE);
    EXPECT_PATTERN(in, VIEWS * MIB, previous);
}

/* Neither of these kinds has an IPC handle. */
static void pool_memory(void) { shift_ring_between(POOL, POOL, 2 * MIB); }
static void managed_memory(void) { shift_ring_between(MANAGED, MANAGED, 2 * MIB); }

static void *send_to_rank_one(void *data) {
    MPI_Send(data, 2 * MIB, MPI_BYTE, 1, 0, WORLD);
    return NULL;
}

/* The thread that sends has no current device or context. */
static void send_from_new_thread(void) {
    void *data = filled(DEVICE, 2 * MIB, rank);
    if (rank == 0) {
        pthread_t sender;
        EXPECT_EQ(pthread_create(&sender, NULL, send_to_rank_one, data), 0);
        pthread_join(sender, NULL);
    } else if (rank == 1) {
        MPI_Recv(data, 2 * MIB, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        EXPECT_PATTERN(data, 2 * MIB, 0);
    }
}

/* MPI_Finalize finds every stream, event and mapping gone. Comes last in its job. */
static void reset_before_finalize(void) {
    every_size();
    MPI_Barrier(WORLD);
    if (has_gpu()) GPU(DeviceReset);
}

/* The first half of a window takes a put, and the second half of rank 0's a sum. */
static void one_sided(void) {
    enum { HALF = 8192, INITIAL = 7 };
    int *exposed = sequence(DEVICE, 2 * HALF, INITIAL, 0), *mine = sequence(DEVICE, HALF, rank, 1);
    MPI_Win window;
    MPI_Win_create(exposed, 2 * HALF * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(mine, HALF, MPI_INT, next, 0, HALF, MPI_INT, window);
    MPI_Accumulate(mine, HALF, MPI_INT, 0, HALF, HALF, MPI_INT, MPI_SUM, window);
    MPI_Win_fence(0, window);
    EXPECT_SEQUENCE(exposed, HALF, previous, 1);
    if (rank == 0) EXPECT_SEQUENCE(exposed + HALF, HALF, INITIAL + sum_of_ranks(), ranks);
    MPI_Win_free(&window);
}

/* Each rank writes its part of a file from the device, and reads its neighbour's part back. */
static void file_round_trip(void) {
    enum { COUNT = 100000, PART = COUNT * sizeof(int) };
    int *out = sequence(DEVICE, COUNT, rank, 3), *in = sequence(DEVICE, COUNT, 0, 0);
    char path[] = P_tmpdir "/ferry-test-XXXXXX";
    if (rank == 0) EXPECT_EQ(close(mkstemp(path)), 0);
    MPI_Bcast(path, sizeof path, MPI_CHAR, 0, WORLD);
    MPI_File file;
    EXPECT_EQ(MPI_File_open(WORLD, path, MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file), MPI_SUCCESS);
    EXPECT_EQ(MPI_File_write_at_all(file, rank * PART, out, COUNT, MPI_INT, MPI_STATUS_IGNORE), MPI_SUCCESS);
    MPI_File_sync(file);
    MPI_Barrier(WORLD);
    MPI_File_sync(file);
    EXPECT_EQ(MPI_File_read_at(file, next * PART, in, COUNT, MPI_INT, MPI_STATUS_IGNORE), MPI_SUCCESS);
    EXPECT_SEQUENCE(in, COUNT, next, 3);
    MPI_File_close(&file);
}

CASES(CASE(every_size), CASE_WITH(device_chosen_after_init, LATE_RUNTIME), CASE(host_meets_device),
      CASE(nonblocking_reduction), CASE(reduce_scatter_in_place), CASE(strided_halo), CASE(freed_address_reused),
      CASE(freed_memory_comes_back), CASE(views_of_one_allocation), CASE(pool_memory), CASE(managed_memory),
      CASE_WITH(send_from_new_thread, THREADED), CASE(reset_before_finalize), CASE(one_sided), CASE(file_round_trip))
