/* Fills shared virtual memory with a kernel, passes it round a ring of ranks, then sums it over them.
 *
 *   mpicc ring_opencl.c -o ring_opencl $(pkg-config --cflags --libs ferry) -lOpenCL
 *   ferry run --bind-gpu -n 2 ./ring_opencl
 */
#define CL_TARGET_OPENCL_VERSION 200
#include <CL/cl.h>
#include <ferry.h>
#include <mpi.h>
#include <stdio.h>

enum { COUNT = 1 << 18 };
static float host[COUNT];
static const char *source = "kernel void fill(global float *data, float value) { data[get_global_id(0)] = value; }";

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "ring_opencl: %s failed. %s\n", what, ferry_last_error());
    MPI_Abort(MPI_COMM_WORLD, 1);
}

/* OpenCL cannot tell whether an address is SVM, so ferry is told. */
static float *allocate(cl_context context) {
    float *memory = clSVMAlloc(context, CL_MEM_READ_WRITE, sizeof host, 0);
    require(ferry_opencl_register(context, NULL, memory, sizeof host) == FERRY_RESULT_SUCCESS, "an allocation");
    return memory;
}

static void expect_all(cl_command_queue queue, const float *device, float value, const char *what) {
    require(clEnqueueSVMMemcpy(queue, CL_TRUE, host, device, sizeof host, 0, NULL, NULL) == CL_SUCCESS, "the download");
    for (int i = 0; i < COUNT; i++) require(host[i] == value, what);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;

    cl_device_id device;
    require(ferry_opencl_device(&device) == FERRY_RESULT_SUCCESS, "finding a device");
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    require(ferry_opencl_attach(context) == FERRY_RESULT_SUCCESS, "attaching the context");
    cl_command_queue queue = clCreateCommandQueueWithProperties(context, device, NULL, NULL);
    float *out = allocate(context), *in = allocate(context), value = rank + 1;

    cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    require(clBuildProgram(program, 0, NULL, NULL, NULL, NULL) == CL_SUCCESS, "building the kernel");
    cl_kernel fill = clCreateKernel(program, "fill", NULL);
    clSetKernelArgSVMPointer(fill, 0, out);
    clSetKernelArg(fill, 1, sizeof value, &value);
    require(clEnqueueNDRangeKernel(queue, fill, 1, NULL, &(size_t){COUNT}, NULL, 0, NULL, NULL) == CL_SUCCESS, "the launch");
    /* MPI knows nothing of queues: a buffer must be ready before the call. */
    require(clFinish(queue) == CL_SUCCESS, "waiting for the device");

    MPI_Sendrecv(out, COUNT, MPI_FLOAT, next, 0, in, COUNT, MPI_FLOAT, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    expect_all(queue, in, previous + 1, "the exchange");
    MPI_Allreduce(MPI_IN_PLACE, in, COUNT, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    expect_all(queue, in, ranks * (ranks + 1) / 2, "the sum");
    if (rank == 0) printf("the sum over %d ranks is %g\n", ranks, host[0]);

    /* This forgets the context's ranges too. */
    require(ferry_opencl_detach(context) == FERRY_RESULT_SUCCESS, "detaching the context");
    clSVMFree(context, out), clSVMFree(context, in);
    clReleaseKernel(fill), clReleaseProgram(program), clReleaseCommandQueue(queue), clReleaseContext(context);
    MPI_Finalize();
    return 0;
}
