/* Windows and long messages in a program that has no MPI_COMM_SELF, and whose ranks wait for nobody when they leave. */
#include "session.h"

/* The accumulates are short, so the target reduces them on the host. */
static void accumulate(void) {
    enum { COUNT = 10 };
    for (int is_dynamic = 0; is_dynamic < 2; is_dynamic++) {
        int *base = sequence(DEVICE, COUNT, 7, 0), *out = sequence(DEVICE, COUNT, rank, 1);
        MPI_Aint starts[2] = {0};
        MPI_Win win;
        if (is_dynamic) {
            MPI_Win_create_dynamic(MPI_INFO_NULL, pair, &win);
            MPI_Win_attach(win, base, COUNT * sizeof(int));
            MPI_Allgather(&base, 1, MPI_AINT, starts, 1, MPI_AINT, pair);
        } else {
            MPI_Win_create(base, COUNT * sizeof(int), 1, MPI_INFO_NULL, pair, &win);
        }
        MPI_Win_lock(MPI_LOCK_SHARED, !rank, 0, win);
        MPI_Accumulate(out, COUNT, MPI_INT, !rank, starts[!rank], COUNT, MPI_INT, MPI_SUM, win);
        MPI_Win_unlock(!rank, win);
        MPI_Win_free(&win);
        EXPECT_SEQUENCE(base, COUNT, 7 + !rank, 1);
        release(DEVICE, base), release(DEVICE, out);
    }
}

/* Rank 1 is in MPI_Win_free before rank 0 starts. */
static void late_get(void) {
    void *base = filled(DEVICE, 4 * MIB, rank), *in = allocate(DEVICE, 4 * MIB);
    MPI_Win win;
    MPI_Win_create(base, 4 * MIB, 1, MPI_INFO_NULL, pair, &win);
    if (rank == 0) {
        usleep(100000);
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, win);
        MPI_Get(in, 4 * MIB, MPI_BYTE, 1, 0, 4 * MIB, MPI_BYTE, win);
        MPI_Win_unlock(1, win);
        EXPECT_PATTERN(in, 4 * MIB, 1);
    }
    MPI_Win_free(&win);
    release(DEVICE, base), release(DEVICE, in);
}

/* The slow rank is away between its calls, so the other has left before it sees the end. */
static void long_message(int slow_rank) {
    void *data = filled(DEVICE, 4 * MIB, rank);
    MPI_Request request;
    if (rank == 0) MPI_Isend(data, 4 * MIB, MPI_BYTE, 1, 0, pair, &request);
    else MPI_Irecv(data, 4 * MIB, MPI_BYTE, 0, 0, pair, &request);
    for (int is_done = 0; !is_done; MPI_Test(&request, &is_done, MPI_STATUS_IGNORE))
        if (rank == slow_rank) usleep(20000);
    EXPECT_PATTERN(data, 4 * MIB, 0);
    release(DEVICE, data);
}

static void slow_sender(void) { long_message(0); }
static void slow_receiver(void) { long_message(1); }

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(accumulate), CASE(late_get), CASE(slow_sender), CASE(slow_receiver)};
    if (argc < 2) return run_cases(cases, LENGTH(cases), argc, argv);
    enter();
    for (int i = 1; i < argc; i++) {
        current_case = argv[i];
        find_case(cases, LENGTH(cases), argv[i])->run();
        if (rank == 0) printf("ok %s\n", current_case);
    }
    leave();
}
