/* Messages of rank 0 that wait for rank 1, often more than btl/sm has room for. */
#include "signals.h"

/* `FLOOD` is more than ob1's sequence numbers can tell apart. */
enum { FILLERS = 1000, FLOOD = 70000, HOST_INTS = 250 };

/* After this many messages, sm uses a small ring for the pair. */
static void warm_up(memory_kind kind) {
    open_signals(WORLD);
    for (int i = 0; i < 40; i++) {
        shift_ring_between(kind, kind, 8);
        MPI_Barrier(WORLD);
    }
}

/* `FILLERS` messages use up the room, one of `odd_ints` comes next, and the flood follows. All have one tag. */
static void flood_after(memory_kind filler_kind, int filler_ints, int odd_ints, bool is_odd_one_buffered) {
    warm_up(filler_kind);
    int *fillers = sequence(filler_kind, FILLERS * filler_ints, 1, !rank), *odd = sequence(HOST, 1, !rank, 0);
    int *flood = sequence(DEVICE, FLOOD, 1, !rank);
    if (rank == 0) {
        static char room[MPI_BSEND_OVERHEAD + 1024];
        MPI_Buffer_attach(room, sizeof room);
        MPI_Request *requests = allocate(HOST, (FILLERS + 1 + FLOOD) * sizeof *requests), *request = requests;
        sleep_outside_mpi();
        for (int i = 0; i < FILLERS; i++)
            MPI_Isend(fillers + i * filler_ints, filler_ints, MPI_INT, 1, 0, WORLD, request++);
        (is_odd_one_buffered ? MPI_Ibsend : MPI_Isend)(odd, odd_ints, MPI_INT, 1, 0, WORLD, request++);
        for (int i = 0; i < FLOOD; i++) MPI_Isend(flood + i, 1, MPI_INT, 1, 0, WORLD, request++);
        wake_peer();
        MPI_Waitall((int)(request - requests), requests, MPI_STATUSES_IGNORE);
    } else {
        wake_peer();
        sleep_outside_mpi();
        MPI_Status status;
        for (int i = 0; i < FILLERS; i++)
            MPI_Recv(fillers + i * filler_ints, filler_ints, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(odd, 1, MPI_INT, 0, 0, WORLD, &status);
        for (int i = 0; i < FLOOD; i++) MPI_Recv(flood + i, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        EXPECT_EQ(received_bytes(&status), odd_ints * sizeof(int));
        EXPECT_EQ(*odd, odd_ints);
        EXPECT_SEQUENCE(fillers, FILLERS * filler_ints, 1, 1);
        EXPECT_SEQUENCE(flood, FLOOD, 1, 1);
    }
}

static void empty_send_is_held_up(void) { flood_after(DEVICE, 1, 0, false); }
static void buffered_send_is_held_up(void) { flood_after(DEVICE, 1, 1, true); }
static void host_sends_are_held_up(void) { flood_after(HOST, HOST_INTS, 1, false); }

/* Rank 0 tells how many of its sends have completed, and makes no MPI call until those have been received. */
static void completed_sends_arrive(void) {
    warm_up(DEVICE);
    int *data = sequence(DEVICE, FILLERS, 1, !rank), completed = 0;
    MPI_Request requests[FILLERS];
    if (rank == 0) {
        sleep_outside_mpi();
        for (int i = 0; i < FILLERS; i++) MPI_Isend(data + i, 1, MPI_INT, 1, 0, WORLD, &requests[i]);
        for (int idle_polls = 0, is_done; completed < FILLERS && idle_polls < 1000; completed += is_done) {
            MPI_Test(&requests[completed], &is_done, MPI_STATUS_IGNORE);
            idle_polls = is_done ? 0 : idle_polls + 1;
            usleep(10);
        }
        signals->number = completed;
        wake_peer();
        sleep_outside_mpi();
        MPI_Waitall(FILLERS, requests, MPI_STATUSES_IGNORE);
    } else {
        wake_peer();
        sleep_outside_mpi();
        for (int i = 0; i < FILLERS; i++) {
            MPI_Recv(data + i, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
            if (i + 1 == signals->number) wake_peer();
        }
        EXPECT_SEQUENCE(data, FILLERS, 1, 1);
    }
}

/* Two buffered messages stay unreceived, the pair's first and an overdue one, while later ones find a late receiver. */
static void old_messages_stay_unreceived(void) {
    enum { OLD = 2, ROUNDS = 100 };
    int *data = sequence(DEVICE, OLD + ROUNDS, 1, !rank);
    if (rank == 0) MPI_Send(data, 1, MPI_INT, 1, 1000, WORLD);
    shift_ring_between(DEVICE, DEVICE, MIB);
    if (rank == 0) MPI_Send(data + 1, 1, MPI_INT, 1, 1000, WORLD);
    for (int i = OLD; i < OLD + ROUNDS; i++) {
        MPI_Barrier(WORLD);
        if (rank == 0) {
            MPI_Send(data + i, 1, MPI_INT, 1, 0, WORLD);
        } else {
            usleep(2000);
            MPI_Recv(data + i, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        }
    }
    for (int i = 0; i < OLD && rank == 1; i++) MPI_Recv(data + i, 1, MPI_INT, 0, 1000, WORLD, MPI_STATUS_IGNORE);
    EXPECT_SEQUENCE(data, OLD + ROUNDS, 1, 1);
}

CASES(CASE(empty_send_is_held_up), CASE(buffered_send_is_held_up), CASE(host_sends_are_held_up),
      CASE(completed_sends_arrive), CASE(old_messages_stay_unreceived))
