/* Memory that is freed, partly registered, or not from the runtime's usual allocator. */
#include "usage.h"

/* Rank 0 takes 70% of what is free, and the others map it. */
static void free_then_allocate_again(void) {
    size_t available, total;
    char *in = allocate(DEVICE, MIB);
    shift_ring_between(DEVICE, DEVICE, MIB);
    MPI_Barrier(WORLD);
    GPU(MemGetInfo, &available, &total);
    for (int round = 0; round < 6; round++) {
        STEP("round %d", round);
        char *large = allocate(DEVICE, rank == 0 ? available / 10 * 7 : MIB);
        if (round % 2) shift_ring(large, in, MIB);
        else shift_ring(in, large, MIB), MPI_Allreduce(MPI_IN_PLACE, large, MIB, MPI_BYTE, MPI_BOR, WORLD);
        release(DEVICE, large);
        MPI_Barrier(WORLD);
        MPI_Barrier(WORLD);
    }
}

/* Open MPI has no shared memory between jobs, but ferry's collectives do. */
static void sum_with(MPI_Comm others, int *data, bool is_parent) {
    MPI_Comm all;
    int *ones = sequence(HOST, 1000, 1, 1);
    MPI_Intercomm_merge(others, false, &all);
    upload(data, ones, 1000 * sizeof(int));
    MPI_Allreduce(MPI_IN_PLACE, data, 1000, MPI_INT, MPI_SUM, all);
    /* The last to arrive maps the other's memory. */
    if (is_parent) usleep(100000);
    MPI_Allreduce(MPI_IN_PLACE, data, 1000, MPI_INT, MPI_SUM, all);
    EXPECT_SEQUENCE(data, 1000, 4, 4);
    free(ones);
    MPI_Comm_free(&all);
    MPI_Comm_disconnect(&others);
}

/* What a spawned process runs. */
static void worker(void) {
    MPI_Comm parent;
    MPI_Comm_get_parent(&parent);
    sum_with(parent, allocate(DEVICE, 256 * MIB), false);
    MPI_Finalize();
    exit(0);
}

static void spawned_workers(void) {
    char program[4096] = "";
    int *data = allocate(DEVICE, MIB);
    EXPECT(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
    const usage before = measure_usage();
    for (int round = 0; round < 4; round++) {
        MPI_Comm workers;
        MPI_Comm_spawn(program, (char *[]){"worker", NULL}, 1, MPI_INFO_NULL, 0, WORLD, &workers, MPI_ERRCODES_IGNORE);
        sum_with(workers, data, true);
        /* A worker takes a while to exit. */
        for (int tries = 0; tries < 100 && device_bytes_taken() > before.device + 128 * (long)MIB; tries++) keep_house();
    }
    keep_house();
    print_growth("workers", before, measure_usage());
}

static void partly_registered(void) {
    const size_t bytes = 4 * MIB;
    char *host = aligned_alloc(4096, bytes), *device = allocate(DEVICE, bytes);
    for (size_t start = 0; start <= 2 * MIB; start += MIB) {
        STEP("from byte %zu", start);
        GPU(HostRegister, host + start, 2 * MIB, 0);
        for (size_t length = 8 * KIB; length <= bytes; length *= 8) {
            /* The end of the registered part lies within the message, unless that is the end of the buffer. */
            char *at = length == bytes ? host : host + (start == 2 * MIB ? start : start + 2 * MIB) - length / 2;
            for (int is_sent = 0; is_sent < 2; is_sent++) {
                if (is_sent) write_pattern((uint8_t *)at, length, length + rank);
                else fill(device, length, length + rank + 10);
                MPI_Sendrecv(is_sent ? at : device, (int)length, MPI_BYTE, next, 0, is_sent ? device : at, (int)length, MPI_BYTE,
                             previous, 0, WORLD, MPI_STATUS_IGNORE);
                uint8_t *expected = new_pattern(length, length + previous + (is_sent ? 0 : 10));
                if (is_sent) EXPECT_BYTES(device, expected, length);
                else EXPECT(!memcmp(at, expected, length));
                free(expected);
            }
        }
        int *numbers = sequence(DEVICE, bytes / sizeof(int), rank, 1), *sums = (int *)host;
        MPI_Allreduce(numbers, sums, bytes / sizeof(int), MPI_INT, MPI_SUM, WORLD);
        for (int i = 0; i < (int)(bytes / sizeof(int)); i++) EXPECT_EQ(sums[i], ranks * (ranks - 1) / 2 + ranks * i);
        MPI_Pack(numbers, bytes, MPI_BYTE, host, bytes, &(int){0}, WORLD);
        for (int i = 0; i < (int)(bytes / sizeof(int)); i++) EXPECT_EQ(sums[i], rank + i);
        release(DEVICE, numbers);
        GPU(HostUnregister, host + start);
    }
}

#define HSA(name, ...) EXPECT_EQ(((int (*)())dlsym(hsa, #name))(__VA_ARGS__), 0)
static void *hsa;

static int keep_first(uint64_t handle, uint64_t *first) { return *first = *first ? *first : handle, 0; }

static int keep_first_gpu(uint64_t agent, uint64_t *first) {
    enum { DEVICE_TYPE = 17 };
    int is_gpu;
    HSA(hsa_agent_get_info, agent, DEVICE_TYPE, &is_gpu);
    return is_gpu ? keep_first(agent, first) : 0;
}

/* As OpenMP offload has it: the program never calls HIP. */
static void known_only_to_hsa(void) {
    enum { INTS = 100000 };
    uint64_t agent = 0, pool = 0;
    int *out, *in, *host = sequence(HOST, INTS, rank, 1);
    EXPECT(hsa = dlopen("libhsa-runtime64.so.1", RTLD_NOW));
    HSA(hsa_init);
    HSA(hsa_iterate_agents, keep_first_gpu, &agent);
    HSA(hsa_amd_agent_iterate_memory_pools, agent, keep_first, &pool);
    HSA(hsa_amd_memory_pool_allocate, pool, INTS * sizeof(int), 0, &out);
    HSA(hsa_amd_memory_pool_allocate, pool, INTS * sizeof(int), 0, &in);
    HSA(hsa_memory_copy, out, host, INTS * sizeof(int));
    MPI_Datatype every_other;
    MPI_Type_vector(100, 1, 2, MPI_INT, &every_other);
    MPI_Type_commit(&every_other);
    for (int way = 0; way < 4; way++) {
        STEP("way %d", way);
        const int count = (int[]){2, INTS, 100, INTS}[way];
        if (way == 3) MPI_Allreduce(out, in, INTS, MPI_INT, MPI_SUM, WORLD);
        else MPI_Sendrecv(out, way == 2 ? 1 : count, way == 2 ? every_other : MPI_INT, next, 0, in, count, MPI_INT, previous, 0, WORLD,
                          MPI_STATUS_IGNORE);
        HSA(hsa_memory_copy, host, in, count * sizeof(int));
        for (int i = 0; i < count; i++)
            EXPECT_EQ(host[i], way == 3 ? ranks * (ranks - 1) / 2 + ranks * i : previous + i * (way == 2 ? 2 : 1));
    }
}

CASES(CASE(free_then_allocate_again), CASE(worker), CASE(spawned_workers), CASE(partly_registered), 
      CASE_WITH(known_only_to_hsa, LATE_RUNTIME))
