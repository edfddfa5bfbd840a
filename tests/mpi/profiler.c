/* A library that uses MPI's profiling interface. */
#include <mpi.h>

void *profiler_last_buffer;

int MPI_Pack(const void *data, int count, MPI_Datatype type, void *packed, int size, int *position, MPI_Comm comm) {
    profiler_last_buffer = packed;
    return PMPI_Pack(data, count, type, packed, size, position, comm);
}
