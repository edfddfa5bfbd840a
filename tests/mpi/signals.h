/* Lets ranks 0 and 1 wait for each other outside MPI, through a mapped file. */
#pragma once
#include "harness.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>

enum { PATIENCE_SECONDS = 30 };

/* `number` is for a case to pass along with a signal. */
static struct {
    atomic_int sent, number;
} *signals;
static int signals_seen;

static inline void open_signals(MPI_Comm comm) {
    if (signals) return;
    char path[] = P_tmpdir "/ferry-test-XXXXXX";
    int file = rank == 0 ? mkstemp(path) : -1;
    if (rank == 0) EXPECT_EQ(ftruncate(file, sizeof *signals), 0);
    MPI_Bcast(path, sizeof path, MPI_CHAR, 0, comm);
    if (rank != 0) file = open(path, O_RDWR);
    signals = mmap(NULL, sizeof *signals, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    EXPECT(signals != MAP_FAILED);
    close(file);
    MPI_Barrier(comm);
    if (rank == 0) unlink(path);
}

static inline void wake_peer(void) { signals->sent = ++signals_seen; }

static inline void sleep_outside_mpi(void) {
    signals_seen++;
    for (time_t start = time(NULL); signals->sent < signals_seen; usleep(100))
        if (time(NULL) - start > PATIENCE_SECONDS) FAIL("the other rank is waiting for this one to enter MPI");
}
