/* Buffers that the default stream has yet to write when MPI is called. */
#include "forms.h"
#include "types.h"
#include "waiting.h"

enum { INTS = 5000 };

static void dawdle(void *unused) { (void)unused, usleep(20000); }

/* From then on the buffer holds first, first + 1 and so on, but only for what is ordered after the default stream. */
static void write_late(int *buffer, int count, int first) {
    static int *source;
    if (source) release(DEVICE, source);
    source = sequence(DEVICE, count, first, 1);
    fill(buffer, count * sizeof(int), first);
    MPI_Barrier(WORLD);
    /* Not on every rank, so that one which is ready has to wait for another's stream. */
    if (rank != first % ranks) GPU(LaunchHostFunc, NULL, dawdle, NULL);
    GPU(MemcpyAsync, buffer, source, count * sizeof(int), GPU_COPY_INFERRED, NULL);
}

enum { ALLREDUCE, REDUCE, SCAN, BCAST, ALLGATHER, ALLTOALL, GATHER, SCATTER, STRIDED_GATHER, NEIGHBORS, COLLECTIVES };

static void start(int which, form form, int *out, int *in, MPI_Comm comm, MPI_Request *request) {
    MPI_Datatype odd = column(INTS, 1, 2);
    switch (which) {
    case ALLREDUCE: IN_FORM(Allreduce, allreduce, out, in, INTS, MPI_INT, MPI_SUM); break;
    case REDUCE: IN_FORM(Reduce, reduce, out, in, INTS, MPI_INT, MPI_SUM, 0); break;
    case SCAN: IN_FORM(Scan, scan, out, in, INTS, MPI_INT, MPI_SUM); break;
    case BCAST: IN_FORM(Bcast, bcast, rank == 0 ? out : in, INTS, MPI_INT, 0); break;
    case ALLGATHER: IN_FORM(Allgather, allgather, out, INTS, MPI_INT, in, INTS, MPI_INT); break;
    case ALLTOALL: IN_FORM(Alltoall, alltoall, out, INTS, MPI_INT, in, INTS, MPI_INT); break;
    case GATHER: IN_FORM(Gather, gather, out, INTS, MPI_INT, in, INTS, MPI_INT, 0); break;
    case SCATTER: IN_FORM(Scatter, scatter, out, INTS, MPI_INT, in, INTS, MPI_INT, 0); break;
    case STRIDED_GATHER: IN_FORM(Gather, gather, out, 1, odd, in, INTS, MPI_INT, 0); break;
    default: IN_FORM(Neighbor_allgather, neighbor_allgather, out, INTS, MPI_INT, in, INTS, MPI_INT);
    }
    MPI_Type_free(&odd);
}

/* Against the same call on the host. */
static void collectives(void) {
    const int count = (ranks + 1) * INTS;
    MPI_Comm ring;
    MPI_Request request;
    MPI_Cart_create(WORLD, 1, &ranks, (int[]){true}, false, &ring);
    int *out = allocate(DEVICE, count * sizeof(int));
    for (int i = 0; i < COLLECTIVES * FORMS; i++) {
        const int which = i / FORMS, first = 1000 * ranks * rank + i;
        const form form = i % FORMS;
        STEP("collective %d, form %d", which, form);
        checked_buffer in = with_reference(DEVICE, MPI_INT, count, i);
        int *on_host = sequence(HOST, count, first, 1);
        start(which, BLOCKING, on_host, (int *)in.reference, ring, &request);
        if (form == PERSISTENT) start(which, form, out, (int *)in.memory, ring, &request);
        write_late(out, count, first);
        if (form != PERSISTENT) start(which, form, out, (int *)in.memory, ring, &request);
        complete_form(form, &request);
        EXPECT_ALIKE(in);
        free(on_host);
    }
}

static void packing_and_files(void) {
    int *out = allocate(DEVICE, INTS * sizeof(int)), *in = allocate(HOST, INTS * sizeof(int));
    write_late(out, INTS, 1);
    MPI_Pack(out, INTS, MPI_INT, in, INTS * sizeof(int), &(int){0}, WORLD);
    EXPECT_SEQUENCE(in, INTS, 1, 1);
    char name[64];
    MPI_File file;
    snprintf(name, sizeof name, "%s/ferry-test-%d", P_tmpdir, getpid());
    MPI_File_open(MPI_COMM_SELF, name, MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file);
    write_late(out, INTS, 2);
    MPI_File_write_at(file, 0, out, INTS, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_read_at(file, 0, in, INTS, MPI_INT, MPI_STATUS_IGNORE);
    EXPECT_SEQUENCE(in, INTS, 2, 1);
    MPI_File_close(&file);
}

static void windows(void) {
    int *memory = allocate(DEVICE, INTS * sizeof(int)), *in = allocate(DEVICE, INTS * sizeof(int));
    MPI_Win window;
    MPI_Group world, origin, target;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &previous, &origin);
    MPI_Group_incl(world, 1, &next, &target);
    enum { CREATE, FENCE, POST, SYNC, WAYS };
    for (int way = 0; way < WAYS; way++) {
        STEP("way %d", way);
        write_late(memory, INTS, 1000 * ranks * rank + way);
        if (way == CREATE) MPI_Win_create(memory, INTS * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &window);
        if (way == CREATE || way == SYNC) MPI_Win_lock_all(0, window);
        if (way == SYNC) MPI_Win_sync(window), MPI_Barrier(WORLD);
        if (way == FENCE) MPI_Win_fence(0, window);
        if (way == POST) MPI_Win_post(origin, 0, window), MPI_Win_start(target, 0, window);
        MPI_Get(in, INTS, MPI_INT, next, 0, INTS, MPI_INT, window);
        if (way == CREATE || way == SYNC) MPI_Win_unlock_all(window);
        if (way == FENCE) MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        if (way == POST) MPI_Win_complete(window), MPI_Win_wait(window);
        EXPECT_SEQUENCE(in, INTS, 1000 * ranks * next + way, 1);
        MPI_Barrier(WORLD);
    }
    MPI_Win_free(&window);
}

/* A halo must overlap the kernel of the interior. */
static void messages_overlap_the_default_stream(void) {
    char *out = filled(DEVICE, MIB, rank), *in = allocate(DEVICE, MIB);
    start_waiting(NULL);
    for (size_t bytes = 16; bytes <= MIB; bytes <<= 8)
        MPI_Sendrecv(out, (int)bytes, MPI_BYTE, next, 0, in, (int)bytes, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
    let_go();
    EXPECT_PATTERN(in, MIB, previous);
}

/* The other ranks may need this one's next message before its stream can go on. */
static void nonblocking_collectives_return_at_once(void) {
    int *out = sequence(DEVICE, INTS, rank, 1), *sum = sequence(DEVICE, INTS, 0, 0), *all = sequence(DEVICE, ranks, 0, 0);
    MPI_Request requests[2];
    start_waiting(NULL);
    MPI_Iallreduce(out, sum, INTS, MPI_INT, MPI_SUM, WORLD, &requests[0]);
    MPI_Iallgather(out, 1, MPI_INT, all, 1, MPI_INT, WORLD, &requests[1]);
    shift_ring_on_host();
    let_go();
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    EXPECT_SEQUENCE(sum, INTS, ranks * (ranks - 1) / 2, ranks);
    EXPECT_SEQUENCE(all, ranks, 0, 1);
}

CASES(CASE(collectives), CASE(packing_and_files), CASE(windows), CASE(messages_overlap_the_default_stream),
      CASE(nonblocking_collectives_return_at_once))
