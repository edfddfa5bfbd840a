/* Built for 6.0's standard ABI, whose predefined handles are small numbers. */
#include "harness.h"

static void pack_and_files(void) {
    int *packed = sequence(DEVICE, 100, 0, 0), *read = sequence(DEVICE, 100, 0, 0);
    MPI_Pack(sequence(HOST, 100, 1, 1), 100, MPI_INT, packed, 100 * sizeof(int), &(int){0}, WORLD);
    char name[64];
    MPI_File file;
    MPI_Request request;
    MPI_Status status;
    snprintf(name, sizeof name, "%s/ferry-test-%d", P_tmpdir, getpid());
    MPI_File_open(MPI_COMM_SELF, name, MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file);
    MPI_File_write_at(file, 0, packed, 100, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_iread_at(file, 0, read, 100, MPI_INT, &request);
    MPI_Wait(&request, &status);
    EXPECT_EQ(received_bytes(&status), 100 * sizeof(int));
    EXPECT_SEQUENCE(read, 100, 1, 1);
    MPI_File_close(&file);
}

CASES(CASE(pack_and_files))
