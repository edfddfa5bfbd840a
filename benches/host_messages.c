/* Latency and bandwidth of host messages between ranks 0 and 1, received by name and from any source, which OSU cannot do.
 * An argument sets the rounds. Other ranks sleep. Prints the source, the bytes, microseconds one way, and MB/s with 32 messages under way. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WINDOW = 32, LONGEST = 1 << 20 };
static int rank;
static char *buffers;

static void expect(const char *data, int bytes, int round) {
    if (data[0] != (char)round || data[bytes - 1] != (char)round) MPI_Abort(MPI_COMM_WORLD, 1);
}

static double latency(int source, int bytes, int rounds) {
    double start = MPI_Wtime();
    for (int turn = 0; turn < 2 * rounds; turn++) {
        if (turn % 2 == rank) {
            buffers[0] = buffers[bytes - 1] = (char)turn;
            MPI_Send(buffers, bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(buffers, bytes, MPI_BYTE, source, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            expect(buffers, bytes, turn);
        }
    }
    return (MPI_Wtime() - start) * 1e6 / (2 * rounds);
}

static double bandwidth(int source, int bytes, int rounds) {
    MPI_Request requests[WINDOW];
    double start = MPI_Wtime();
    for (int round = 0; round < rounds; round++) {
        for (int i = 0; i < WINDOW; i++) {
            char *data = buffers + (size_t)i * bytes;
            data[0] = data[bytes - 1] = (char)(rank ? round - 1 : round);
            if (rank == 0) MPI_Isend(data, bytes, MPI_BYTE, 1, 1, MPI_COMM_WORLD, &requests[i]);
            else MPI_Irecv(data, bytes, MPI_BYTE, source, 1, MPI_COMM_WORLD, &requests[i]);
        }
        MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < WINDOW; i++) expect(buffers + (size_t)i * bytes, bytes, round);
        if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, source, 2, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        else MPI_Send(NULL, 0, MPI_BYTE, 0, 2, MPI_COMM_WORLD);
    }
    return 1e-6 * bytes * WINDOW * rounds / (MPI_Wtime() - start);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    buffers = malloc((size_t)WINDOW * LONGEST);
    memset(buffers, 0, (size_t)WINDOW * LONGEST);
    /* The other ranks may share a core with these two, and must be asleep by the start. */
    MPI_Barrier(MPI_COMM_WORLD);
    usleep(rank < 2 ? 100000 : 0);
    const int sizes[] = {8, 4096, 65536, LONGEST}, most_rounds = argc > 1 ? atoi(argv[1]) : 4000;
    for (int i = 0; i < 8 && rank < 2; i++) {
        int bytes = sizes[i / 2], source = i % 2 ? MPI_ANY_SOURCE : !rank, rounds = 1 + most_rounds / (1 + bytes / 16384);
        latency(source, bytes, rounds / 10);
        double time = latency(source, bytes, rounds), rate = bandwidth(source, bytes, 4 + rounds / WINDOW);
        if (rank == 0) printf("%s %d %.3f %.2f\n", i % 2 ? "any" : "named", bytes, time, rate);
    }
    MPI_Request end;
    MPI_Ibarrier(MPI_COMM_WORLD, &end);
    for (int is_done = 0; !is_done; usleep(20000)) MPI_Test(&end, &is_done, MPI_STATUS_IGNORE);
    MPI_Finalize();
    return 0;
}
