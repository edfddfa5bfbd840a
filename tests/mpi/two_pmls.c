/* What is special about communicators whose peers are on this host and on another. Each half of the job is one host. */
#include "session.h"

#include <unistd.h>

static int opposite(void) { return (rank + ranks / 2) % ranks; }

static int read_int(const int *device) {
    int *copy = download(device, sizeof *device), value = *copy;
    free(copy);
    return value;
}

static void send_int(int value, int to, int tag, MPI_Comm comm) {
    int *device = allocate(DEVICE, sizeof value);
    upload(device, &value, sizeof value);
    MPI_Send(device, 1, MPI_INT, to, tag, comm);
    release(DEVICE, device);
}

/* From any source, and by a matched probe unless the network cannot do that. */
static void receive_probed(int *into, int tag) {
    MPI_Message message;
    if (getenv("FERRY_TEST_NO_MRECV")) {
        MPI_Recv(into, 1, MPI_INT, MPI_ANY_SOURCE, tag, WORLD, MPI_STATUS_IGNORE);
    } else {
        MPI_Mprobe(MPI_ANY_SOURCE, tag, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(into, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
    }
}

/* Every rank sends numbered messages to every rank, and all are received from any source. */
static void each_sender_keeps_its_order(void) {
    enum { EACH = 200 };
    int count = EACH * ranks, *in = allocate(DEVICE, count * sizeof *in), numbers[EACH], seen[ranks];
    MPI_Request receives[count], sends[count];
    MPI_Status statuses[count];
    for (int i = 0; i < EACH; i++) numbers[i] = i;
    for (int i = 0; i < count; i++) {
        MPI_Irecv(in + i, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &receives[i]);
        MPI_Isend(&numbers[i / ranks], 1, MPI_INT, i % ranks, i / ranks % 7, WORLD, &sends[i]);
    }
    MPI_Waitall(count, receives, statuses);
    MPI_Waitall(count, sends, MPI_STATUSES_IGNORE);
    memset(seen, 0, sizeof seen);
    for (int i = 0; i < count; i++) {
        EXPECT_EQ(statuses[i].MPI_TAG, seen[statuses[i].MPI_SOURCE] % 7);
        EXPECT_EQ(read_int(in + i), seen[statuses[i].MPI_SOURCE]++);
    }
}

/* Whatever comes after a receive from any source must not take or see its message. */
static void a_wildcard_goes_first(void) {
    int *in = allocate(DEVICE, 3 * sizeof *in);
    for (int turn = 0; turn < 2; turn++) {
        int peer = turn ? opposite() : rank ^ 1, is_found;
        MPI_Request requests[2];
        MPI_Message message;
        MPI_Status status;
        MPI_Irecv(in, 1, MPI_INT, MPI_ANY_SOURCE, 1, WORLD, &requests[0]);
        MPI_Recv_init(in + 1, 1, MPI_INT, peer, MPI_ANY_TAG, WORLD, &requests[1]);
        MPI_Start(&requests[1]);
        MPI_Barrier(WORLD);
        for (int i = 0; i < 3; i++) send_int(10 + i, peer, i < 2 ? 1 : 2, WORLD);
        MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        EXPECT(status.MPI_SOURCE == peer && status.MPI_TAG == 2);
        MPI_Improbe(peer, 1, WORLD, &is_found, &message, &status);
        EXPECT(!is_found);
        receive_probed(in + 2, MPI_ANY_TAG);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        MPI_Request_free(&requests[1]);
        for (int i = 0; i < 3; i++) EXPECT_EQ(read_int(in + i), 10 + i);
        MPI_Barrier(WORLD);
    }
}

/* The receive behind a cancelled one gets its message, and a cancelled persistent receive starts again. */
static void wildcards_are_cancelled(void) {
    int *in = allocate(DEVICE, 2 * sizeof *in), is_cancelled;
    MPI_Request any, named, remote;
    MPI_Status status;
    MPI_Recv_init(in, 1, MPI_INT, MPI_ANY_SOURCE, 4, WORLD, &any);
    MPI_Start(&any);
    MPI_Irecv(in + 1, 1, MPI_INT, opposite(), 4, WORLD, &named);
    MPI_Irecv(in, 1, MPI_INT, opposite(), 5, WORLD, &remote);
    for (int i = 0; i < 2; i++) {
        MPI_Cancel(i ? &remote : &any);
        MPI_Wait(i ? &remote : &any, &status);
        MPI_Test_cancelled(&status, &is_cancelled);
        EXPECT(is_cancelled);
    }
    MPI_Barrier(WORLD);
    for (int i = 0; i < 2; i++) send_int(20 + i, opposite(), 4, WORLD);
    MPI_Start(&any);
    MPI_Wait(&any, &status);
    MPI_Test_cancelled(&status, &is_cancelled);
    MPI_Wait(&named, MPI_STATUS_IGNORE);
    EXPECT(!is_cancelled && status.MPI_SOURCE == opposite() && read_int(in) == 21 && read_int(in + 1) == 20);
    MPI_Request_free(&any);
}

enum { THREADS = 3, FOR_EACH_THREAD = 150 };

/* Thread 0 receives from any source, thread 1 probes so, and thread 2 names each sender under a tag of its own. */
static void *receive_share(void *argument) {
    long thread = (long)argument, sum = 0;
    for (int i = 0; i < FOR_EACH_THREAD * ranks; i++) {
        int value;
        if (thread == 1) {
            receive_probed(&value, 0);
        } else {
            MPI_Recv(&value, 1, MPI_INT, thread ? i % ranks : MPI_ANY_SOURCE, thread, WORLD, MPI_STATUS_IGNORE);
        }
        sum += value;
    }
    return (void *)sum;
}

static void threads_share_a_communicator(void) {
    pthread_t threads[THREADS];
    long sum = 0, count = THREADS * FOR_EACH_THREAD;
    for (long i = 0; i < THREADS; i++) EXPECT_EQ(pthread_create(&threads[i], NULL, receive_share, (void *)i), 0);
    for (int i = 0; i < count; i++)
        for (int to = 0; to < ranks; to++) MPI_Send(&i, 1, MPI_INT, to, i % THREADS == 2 ? 2 : 0, WORLD);
    for (int i = 0; i < THREADS; i++) {
        void *share;
        pthread_join(threads[i], &share);
        sum += (long)share;
    }
    EXPECT_EQ(sum, ranks * count * (count - 1) / 2);
}

/* Each rank sends 300 KB to every rank of the other group, which receives from any source. */
static void exchange_with_all(MPI_Comm comm) {
    enum { BYTES = 300000 };
    int is_inter, peers, own;
    MPI_Comm_test_inter(comm, &is_inter);
    MPI_Comm_rank(comm, &own);
    (is_inter ? MPI_Comm_remote_size : MPI_Comm_size)(comm, &peers);
    void *out = filled(DEVICE, BYTES, own), *in = allocate(DEVICE, BYTES);
    MPI_Request sends[peers];
    for (int i = 0; i < peers; i++) MPI_Isend(out, BYTES, MPI_BYTE, i, 0, comm, &sends[i]);
    for (int i = 0; i < peers; i++) {
        MPI_Status status;
        MPI_Recv(in, BYTES, MPI_BYTE, MPI_ANY_SOURCE, 0, comm, &status);
        EXPECT_PATTERN(in, BYTES, status.MPI_SOURCE);
    }
    MPI_Waitall(peers, sends, MPI_STATUSES_IGNORE);
    release(DEVICE, out);
    release(DEVICE, in);
}

/* The other group is on both hosts, and then all on the other one. */
static void intercommunicators(void) {
    for (int by_host = 0; by_host < 2; by_host++) {
        int side = by_host ? rank >= ranks / 2 : rank % 2;
        MPI_Comm half, inter;
        MPI_Comm_split(WORLD, side, rank, &half);
        MPI_Intercomm_create(half, 0, WORLD, side ? 0 : by_host ? ranks / 2 : 1, 0, &inter);
        exchange_with_all(inter);
        MPI_Comm_free(&inter);
        MPI_Comm_free(&half);
    }
}

/* The children are all on one host. With some on each, mpirun often hangs, without ferry too. */
static void spawned(void) {
    MPI_Comm inter, merged;
    MPI_Comm_get_parent(&inter);
    bool is_child = inter != MPI_COMM_NULL;
    if (!is_child) {
        char path[4096] = "";
        MPI_Info info;
        EXPECT(readlink("/proc/self/exe", path, sizeof path - 1) > 0);
        MPI_Info_create(&info);
        MPI_Info_set(info, "host", "second");
        MPI_Info_set(info, "map_by", "node:oversubscribe");
        MPI_Comm_spawn(path, (char *[]){"spawned", NULL}, 2, info, 0, WORLD, &inter, MPI_ERRCODES_IGNORE);
        MPI_Info_free(&info);
    }
    exchange_with_all(inter);
    MPI_Intercomm_merge(inter, is_child, &merged);
    exchange_with_all(merged);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&inter);
    if (is_child) exit(MPI_Finalize());
}

static void made_from_a_group(void) {
    MPI_Comm duplicate;
    enter();
    exchange_with_all(pair);
    MPI_Comm_dup(pair, &duplicate);
    exchange_with_all(duplicate);
    MPI_Comm_free(&duplicate);
    leave();
}

static void too_long(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int source = 0; source < 2; source++) {
        uint8_t *out = filled(DEVICE, 3000, rank), *in = filled(DEVICE, 3000, 99), *expected = new_pattern(3000, 99);
        MPI_Send(out, 3000, MPI_BYTE, opposite(), 0, WORLD);
        int code = MPI_Recv(in, 2000, MPI_BYTE, source ? opposite() : MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
        EXPECT_EQ(code, MPI_ERR_TRUNCATE);
        EXPECT_BYTES(in + 2000, expected + 2000, 1000);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void ucx_is_idle(void) {
    char line[512];
    FILE *maps = fopen("/proc/self/maps", "r");
    shift_ring_between(DEVICE, DEVICE, MIB);
    /* A context loads this plug-in. */
    while (fgets(line, sizeof line, maps)) EXPECT(!strstr(line, "libuct_cma"));
    fclose(maps);
}

CASES(CASE(each_sender_keeps_its_order), CASE(a_wildcard_goes_first), CASE(wildcards_are_cancelled),
      CASE_WITH(threads_share_a_communicator, THREADED), CASE(intercommunicators), CASE(spawned), CASE(made_from_a_group),
      CASE(too_long), CASE(ucx_is_idle))
