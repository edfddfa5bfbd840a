/* Time steps with no synchronise: a communicator is ordered on a stream, and then a graph replays the steps.
 * Build and run it as ring.c says. */
#include <mpi.h>
#include <stdio.h>

#ifdef USE_CUDA
#include <cuda_runtime_api.h>
#define GPU(name) cuda##name
#else
#include <hip/hip_runtime_api.h>
#define GPU(name) hip##name
#endif

#define REQUIRE(holds) ((holds) ? 0 : (fprintf(stderr, "steps: %s is false\n", #holds), MPI_Abort(MPI_COMM_WORLD, 1)))
#define CALL(name, ...) REQUIRE(GPU(name)(__VA_ARGS__) == GPU(Success))

enum { STEPS = 100 };
static int rank, ranks, *value, *received;
static GPU(Stream_t) stream;
static MPI_Comm comm;

/* The value moves on by one rank. The copy stands for your kernel. */
static void step(void) {
    MPI_Sendrecv(value, 1, MPI_INT, (rank + 1) % ranks, 0, received, 1, MPI_INT, (rank + ranks - 1) % ranks, 0, comm,
                 MPI_STATUS_IGNORE);
    CALL(MemcpyAsync, value, received, sizeof *value, GPU(MemcpyDeviceToDevice), stream);
}

int main(int argc, char **argv) {
    int devices, result;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CALL(GetDeviceCount, &devices);
    CALL(SetDevice, rank % devices);
    CALL(StreamCreateWithFlags, &stream, GPU(StreamNonBlocking));
    CALL(Malloc, (void **)&value, sizeof *value);
    CALL(Malloc, (void **)&received, sizeof *value);

    char handle[32];
    MPI_Info info;
    snprintf(handle, sizeof handle, "%p", (void *)stream);
    MPI_Info_create(&info);
    MPI_Info_set(info, "ferry_stream", handle);
    MPI_Comm_dup_with_info(MPI_COMM_WORLD, info, &comm);
    MPI_Info_free(&info);

    CALL(MemcpyAsync, value, &rank, sizeof rank, GPU(MemcpyHostToDevice), stream);
    for (int i = 0; i < STEPS; i++) step();

    GPU(Graph_t) graph;
    GPU(GraphExec_t) executable;
    CALL(StreamBeginCapture, stream, GPU(StreamCaptureModeGlobal));
    step();
    CALL(StreamEndCapture, stream, &graph);
    CALL(GraphInstantiateWithFlags, &executable, graph, 0);
    for (int i = 0; i <= STEPS; i++) CALL(GraphLaunch, executable, stream);

    CALL(MemcpyAsync, &result, value, sizeof result, GPU(MemcpyDeviceToHost), stream);
    CALL(StreamSynchronize, stream);
    REQUIRE((result + 2 * STEPS + 1) % ranks == rank);
    if (rank == 0) printf("after %d steps rank 0 has the value of rank %d\n", 2 * STEPS + 1, result);
    MPI_Comm_free(&comm);
    MPI_Finalize();
    return 0;
}
