/* Passes a device buffer round a ring of ranks, then sums it over them. Nothing here names ferry.
 *
 *   HIP:      mpicc ring.c -o ring -D__HIP_PLATFORM_AMD__ -I/opt/rocm/include -L/opt/rocm/lib -lamdhip64
 *   CUDA:     mpicc ring.c -o ring -DUSE_CUDA -I/usr/local/cuda/include -L/usr/local/cuda/lib64 -lcudart
 *   No GPU:   eval "$(ferry env --emulate)"; mpicc ring.c -o ring -lamdhip64
 *   Then:     ferry run -n 2 ./ring
 */
#include <mpi.h>
#include <stdio.h>

#ifdef USE_CUDA
#include <cuda_runtime_api.h>
#define GPU(name) cuda##name
#else
#include <hip/hip_runtime_api.h>
#define GPU(name) hip##name
#endif

enum { COUNT = 1 << 18 };
static float host[COUNT];

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "ring: %s failed\n", what);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void expect_all(const float *device, float value, const char *what) {
    require(GPU(Memcpy)(host, device, sizeof host, GPU(MemcpyDeviceToHost)) == GPU(Success), "the download");
    for (int i = 0; i < COUNT; i++) require(host[i] == value, what);
}

int main(int argc, char **argv) {
    int rank, ranks, devices;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;

    float *out, *in;
    require(GPU(GetDeviceCount)(&devices) == GPU(Success) && devices > 0, "finding a GPU");
    require(GPU(SetDevice)(rank % devices) == GPU(Success), "choosing a GPU");
    require(GPU(Malloc)((void **)&out, sizeof host) == GPU(Success), "an allocation");
    require(GPU(Malloc)((void **)&in, sizeof host) == GPU(Success), "an allocation");
    for (int i = 0; i < COUNT; i++) host[i] = rank + 1;
    require(GPU(Memcpy)(out, host, sizeof host, GPU(MemcpyHostToDevice)) == GPU(Success), "the upload");
    /* MPI knows nothing of streams: a buffer must be ready before the call. */
    require(GPU(DeviceSynchronize)() == GPU(Success), "waiting for the GPU");

    MPI_Sendrecv(out, COUNT, MPI_FLOAT, next, 0, in, COUNT, MPI_FLOAT, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    expect_all(in, previous + 1, "the exchange");
    MPI_Allreduce(MPI_IN_PLACE, in, COUNT, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    expect_all(in, ranks * (ranks + 1) / 2, "the sum");
    if (rank == 0) printf("the sum over %d ranks is %g\n", ranks, host[0]);

    require(GPU(Free)(out) == GPU(Success) && GPU(Free)(in) == GPU(Success), "freeing");
    MPI_Finalize();
    return 0;
}
