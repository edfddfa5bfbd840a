/* Ordered communicators over time: their keys, long runs, and what can go wrong. */
#include "ordered.h"
#include "usage.h"

#include "../../ffi/mpix_stream.h"

#include <signal.h>

static void *stream;
static MPI_Comm comm;
static int *numbers, *spare;
enum { INTS = 3000 };

static void set_up(void) {
    stream = new_stream(GPU_STREAM_NON_BLOCKING);
    comm = order_on(WORLD, stream);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    numbers = sequence(DEVICE, INTS, rank, 1), spare = sequence(DEVICE, INTS, 0, 0);
}

static int class_of(int code) { return MPI_Error_class(code, &code), code; }

/* The numbers move on by one rank, and the first, whose maximum is taken, stays. */
static void take_step(MPI_Comm on) {
    EXPECT_EQ(MPI_Sendrecv(numbers, INTS, MPI_INT, next, 0, spare, INTS, MPI_INT, previous, 0, on, MPI_STATUS_IGNORE), 0);
    EXPECT_EQ(MPI_Allreduce(spare, numbers, 1, MPI_INT, MPI_MAX, on), 0);
    copy_on(stream, numbers + 1, spare + 1, (INTS - 1) * sizeof(int));
}

static void expect_steps(int steps) {
    GPU(StreamSynchronize, stream);
    EXPECT_SEQUENCE(numbers, 1, ranks - 1, 0);
    EXPECT_SEQUENCE(numbers + 1, INTS - 1, (rank + steps * (ranks - 1)) % ranks + 1, 1);
}

/* The runtime holds up a host whose stream is full. */
static void hosts_run_far_ahead(void) {
    set_up();
    pause_stream(stream, rank == 0 ? 1500000 : 1);
    for (int step = 0; step < 3001; step++) take_step(comm);
    expect_steps(3001);
}

static void thousands_of_replays(void) {
    set_up();
    GPU(StreamBeginCapture, stream, CAPTURE_GLOBAL);
    take_step(comm);
    replay(stream, 3001);
    take_step(comm);
    expect_steps(3002);
}

static void communicators_come_and_go(void) {
    usage before = {0};
    set_up();
    for (int round = 0; round < 301; round++) {
        if (round == 20) keep_house(), before = measure_usage();
        stream = new_stream(GPU_STREAM_NON_BLOCKING);
        MPI_Comm own = order_on(WORLD, stream);
        pause_stream(stream, 500);
        take_step(own);
        MPI_Comm_free(&own);
        expect_steps(round + 1);
        GPU(StreamDestroy, stream);
    }
    keep_house();
    print_growth("streams", before, measure_usage());
}

static void keys(void) {
    char values[5][32] = {"0", "(nil)"};
    set_up();
    snprintf(values[2], 32, "%zu", (size_t)stream), snprintf(values[3], 32, " 0X%zX ", (size_t)stream);
    for (int i = 0; i < 4; i++) {
        STEP("%s", values[i]);
        void *const created = stream;
        MPI_Comm own = with_key(WORLD, "ferry_stream", values[i]);
        stream = i < 2 ? NULL : created;
        start_waiting(stream);
        take_step(own);
        let_go();
        expect_steps(i + 1);
        MPI_Comm_free(&own);
        stream = created;
    }
    MPI_Comm copy, part;
    MPI_Comm_dup(comm, &copy);
    MPI_Comm_split(comm, 0, rank, &part);
    EXPECT(!has_key(copy, "ferry_stream") && !has_key(part, "ferry_stream") && !has_key(WORLD, "ferry_stream"));
    MPI_Comm_set_info(part, info_with("ferry_stream", values[2]));
    EXPECT(has_key(part, "ferry_stream"));
    start_waiting(stream);
    take_step(part);
    let_go();
    expect_steps(5);
}

static void names_of_mpich(void) {
    MPI_Info info = info_with("type", "hipStream_t");
    MPI_Request requests[2];
    MPIX_Stream named;
    set_up();
    EXPECT_EQ(MPIX_Info_set_hex(info, "value", &stream, sizeof stream), MPI_SUCCESS);
    EXPECT_EQ(MPIX_Stream_create(info, &named), MPI_SUCCESS);
    EXPECT_EQ(MPIX_Stream_comm_create(WORLD, named, &comm), MPI_SUCCESS);
    MPIX_Stream_free(&named);
    start_waiting(stream);
    MPIX_Irecv_enqueue(spare, INTS, MPI_INT, previous, 0, comm, requests);
    MPIX_Isend_enqueue(numbers, INTS, MPI_INT, next, 0, comm, requests + 1);
    MPIX_Waitall_enqueue(2, requests, MPI_STATUSES_IGNORE);
    MPIX_Allreduce_enqueue(spare, numbers, 1, MPI_INT, MPI_MAX, comm);
    copy_on(stream, numbers + 1, spare + 1, (INTS - 1) * sizeof(int));
    let_go();
    expect_steps(1);
}

static void names_of_mpich_without_ferry(void) {
    MPI_Info info = info_with("type", "cudaStream_t");
    MPIX_Stream named;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    EXPECT_EQ(MPIX_Stream_create(info, &named), MPI_ERR_INFO_VALUE);
    MPIX_Info_set_hex(info, "value", &stream, sizeof stream);
    EXPECT_EQ(MPIX_Stream_create(info, &named), MPI_SUCCESS);
    EXPECT_EQ(MPIX_Stream_comm_create(WORLD, named, &comm), MPI_ERR_UNSUPPORTED_OPERATION);
}

static void bad_keys(void) {
    const char *const values[] = {"stream", "0x", "-1", "0x1234", "0x2"};
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int i = 0; i < LENGTH(values); i++) {
        STEP("%s", values[i]);
        EXPECT_EQ(class_of(MPI_Comm_dup_with_info(WORLD, info_with("ferry_stream", values[i]), &comm)), MPI_ERR_INFO_VALUE);
    }
    EXPECT_EQ(class_of(MPI_Comm_set_info(WORLD, info_with("ferry_stream", "none"))), MPI_ERR_INFO_VALUE);
    EXPECT(!has_key(WORLD, "ferry_stream"));
    shift_ring_between(DEVICE, DEVICE, MIB);
}

static void destroyed_stream(void) {
    set_up();
    take_step(comm);
    expect_steps(1);
    GPU(StreamDestroy, stream);
    EXPECT(MPI_Send(numbers, 1, MPI_INT, next, 0, comm) && MPI_Recv(spare, 1, MPI_INT, previous, 0, comm, MPI_STATUS_IGNORE));
    EXPECT(MPI_Allreduce(numbers, spare, 1, MPI_INT, MPI_SUM, comm) && MPI_Bcast(numbers, 1, MPI_INT, 0, comm));
    MPI_Comm_free(&comm);
    shift_ring_between(DEVICE, DEVICE, MIB);
}

static void ignore(void *in, void *out, int *count, MPI_Datatype *type) { (void)in, (void)out, (void)count, (void)type; }

static void calls_that_cannot_be_captured(void) {
    int host = 0;
    MPI_Op op;
    set_up();
    MPI_Op_create(ignore, true, &op);
    GPU(StreamBeginCapture, stream, CAPTURE_GLOBAL);
    EXPECT(MPI_Send(&host, 1, MPI_INT, next, 0, comm) && MPI_Recv(&host, 1, MPI_INT, previous, 0, comm, MPI_STATUS_IGNORE));
    EXPECT(MPI_Allreduce(MPI_IN_PLACE, &host, 1, MPI_INT, MPI_SUM, comm) && MPI_Bcast(&host, 1, MPI_INT, 0, comm));
    EXPECT(MPI_Allreduce(numbers, spare, 1, MPI_INT, op, comm));
    take_step(comm);
    replay(stream, 3);
    expect_steps(3);
}

/* Both ranks hear of it, whichever sends. */
static void one_rank_captures(void) {
    void *graph;
    set_up();
    if (rank == 0) GPU(StreamBeginCapture, stream, CAPTURE_GLOBAL);
    for (int sender = 0; sender < 2; sender++)
        EXPECT(rank == sender ? MPI_Send(numbers, INTS, MPI_INT, 1 - rank, 0, comm)
                              : MPI_Recv(spare, INTS, MPI_INT, 1 - rank, 0, comm, MPI_STATUS_IGNORE));
    EXPECT(MPI_Allreduce(numbers, spare, 1, MPI_INT, MPI_SUM, comm));
    if (rank == 0) GPU(StreamEndCapture, stream, &graph);
    take_step(comm);
    expect_steps(1);
}

/* Rank 0's kernel waits for one that never runs. */
static void peer_dies(void) {
    set_up();
    if (rank == 1) start_waiting(stream);
    take_step(comm);
    MPI_Barrier(WORLD);
    if (rank == 1) raise(SIGKILL);
    /* Under MPS the death of one process fails the others' work. */
    if (GPU_STATUS(StreamSynchronize, stream) == 0) FAIL("the step has ended without its peer");
}

CASES(CASE(hosts_run_far_ahead), CASE(thousands_of_replays), CASE(communicators_come_and_go), CASE(keys), CASE(bad_keys),
      CASE(destroyed_stream), CASE(calls_that_cannot_be_captured), CASE(one_rank_captures), CASE(peer_dies),
      CASE(names_of_mpich), CASE(names_of_mpich_without_ferry))
