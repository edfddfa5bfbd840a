/* Every way to send a device buffer, and every way for a request to end. */
#include "harness.h"

static const size_t SIZES[] = {8, 2000, 70000, 2 * MIB};
enum { LARGEST = 2 * MIB, SPOILT = 99 };
#define FOR_EACH_SIZE(bytes) \
    for (size_t i_ = 0, bytes; i_ < LENGTH(SIZES) && (bytes = SIZES[i_], STEP("%zu bytes", bytes)); i_++)

static void *attach_bsend_buffer(void) {
    void *buffer = allocate(HOST, 4 * LARGEST);
    MPI_Buffer_attach(buffer, 4 * LARGEST);
    return buffer;
}

static void detach_bsend_buffer(void *buffer) {
    MPI_Buffer_detach(&buffer, &(int){0});
    free(buffer);
}

static void receive_pattern(void *in, size_t bytes, int source, int seed) {
    MPI_Recv(in, (int)bytes, MPI_BYTE, source, 0, WORLD, MPI_STATUS_IGNORE);
    EXPECT_PATTERN(in, bytes, seed);
}

/* The synchronous send is still open after a later standard send has completed unmatched, and after many polls. */
static void ssend_waits_for_its_match(void) {
    void *out = allocate(DEVICE, LARGEST), *in = allocate(DEVICE, LARGEST);
    FOR_EACH_SIZE(bytes) {
        for (int distance = 0; distance < 2; distance++) {
            int to = distance ? next : rank, from = distance ? previous : rank, done;
            fill(out, bytes, bytes + rank);
            MPI_Request request;
            MPI_Issend(out, (int)bytes, MPI_BYTE, to, 0, WORLD, &request);
            MPI_Send(out, 4, MPI_BYTE, to, 1, WORLD);
            MPI_Probe(from, 0, WORLD, MPI_STATUS_IGNORE);
            for (int poll = 0; poll < 200; poll++) {
                MPI_Test(&request, &done, MPI_STATUS_IGNORE);
                EXPECT(!done);
            }
            MPI_Barrier(WORLD);
            receive_pattern(in, bytes, from, bytes + from);
            MPI_Recv(in, 4, MPI_BYTE, from, 1, WORLD, MPI_STATUS_IGNORE);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
    }
}

/* The sender spoils its buffer the moment a send returns, so completing too early shows. */
static void blocking_sends(void) {
    int (*const modes[])(const void *, int, MPI_Datatype, int, int, MPI_Comm) = {MPI_Send, MPI_Ssend, MPI_Rsend,
                                                                                 MPI_Bsend};
    void *attached = attach_bsend_buffer(), *out = allocate(DEVICE, LARGEST), *in = allocate(DEVICE, LARGEST);
    uint8_t *spoilt = new_pattern(LARGEST, SPOILT);
    FOR_EACH_SIZE(bytes) {
        for (int mode = 0; mode < LENGTH(modes); mode++) {
            STEP("%zu bytes, mode %d", bytes, mode);
            fill(out, bytes, 10 * mode + rank);
            MPI_Request request;
            MPI_Irecv(in, (int)bytes, MPI_BYTE, previous, 0, WORLD, &request);
            MPI_Barrier(WORLD);
            modes[mode](out, (int)bytes, MPI_BYTE, next, 0, WORLD);
            upload(out, spoilt, bytes);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            EXPECT_PATTERN(in, bytes, 10 * mode + previous);
        }
    }
    detach_bsend_buffer(attached);
}

static void bsend_needs_no_receive(void) {
    void *attached = attach_bsend_buffer(), *data = allocate(DEVICE, LARGEST);
    FOR_EACH_SIZE(bytes) {
        fill(data, bytes, rank);
        MPI_Bsend(data, (int)bytes, MPI_BYTE, next, 0, WORLD);
        fill(data, bytes, SPOILT);
        MPI_Barrier(WORLD);
        receive_pattern(data, bytes, previous, previous);
    }
    detach_bsend_buffer(attached);
}

/* Many programs rely on this, though the standard does not promise it. The send buffer is gone by the match. */
static void unmatched_small_sends(int to, int from, int count, int largest, memory_kind receiver) {
    STEP("%d sends to rank %d, into %s memory", count, to, kind_name(receiver));
    size_t total = 0;
    char *out = filled(DEVICE, (size_t)count * largest, rank), *in = allocate(receiver, (size_t)count * largest);
    for (int i = 0; i < count; i++) {
        int bytes = largest - i * 37 % largest;
        MPI_Send(out + total, bytes, MPI_BYTE, to, 0, WORLD);
        total += bytes;
    }
    fill(out, total, SPOILT);
    release(DEVICE, out);
    MPI_Barrier(WORLD);
    MPI_Status status;
    for (size_t at = 0; at < total; at += received_bytes(&status))
        MPI_Recv(in + at, largest, MPI_BYTE, from, 0, WORLD, &status);
    EXPECT_PATTERN(in, total, from);
    release(receiver, in);
}

/* The largest sizes are those that stock Open MPI sends eagerly over sm and self. */
static void small_sends_need_no_receive(void) {
    unmatched_small_sends(next, previous, 5, 4000, DEVICE);
    unmatched_small_sends(next, previous, 5, 4000, HOST);
    unmatched_small_sends(rank, rank, 5, 900, DEVICE);
}
static void sends_within_a_raised_eager_limit(void) {
    for (int round = 0; round < 2; round++) unmatched_small_sends(next, previous, 5, 30000, DEVICE);
}
static void thousands_of_small_sends(void) { unmatched_small_sends(next, previous, 5000, 4000, DEVICE); }

static void sendrecv_replace(void) {
    void *data = allocate(DEVICE, LARGEST);
    FOR_EACH_SIZE(bytes) {
        fill(data, bytes, rank);
        MPI_Sendrecv_replace(data, (int)bytes, MPI_BYTE, next, 0, previous, 0, WORLD, MPI_STATUS_IGNORE);
        EXPECT_PATTERN(data, bytes, previous);
    }
}

/* Up to 5.0.10 Open MPI sends the first start's data again, from host buffers too. */
#define RESTARTS_BUFFERED_SENDS (OMPI_MAJOR_VERSION > 5 || OMPI_RELEASE_VERSION > 10)

/* Each start sends what the buffer holds then. */
static void persistent_requests(void) {
    int (*const modes[])(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *) = {
        MPI_Send_init, MPI_Ssend_init, MPI_Rsend_init, MPI_Bsend_init};
    void *attached = attach_bsend_buffer(), *out = allocate(DEVICE, LARGEST), *in = allocate(DEVICE, LARGEST);
    FOR_EACH_SIZE(bytes) {
        for (int mode = 0; mode < LENGTH(modes); mode++) {
            MPI_Request requests[2];
            MPI_Recv_init(in, (int)bytes, MPI_BYTE, previous, 0, WORLD, &requests[0]);
            modes[mode](out, (int)bytes, MPI_BYTE, next, 0, WORLD, &requests[1]);
            const bool can_restart = modes[mode] != MPI_Bsend_init || RESTARTS_BUFFERED_SENDS;
            for (int round = 0; round < (can_restart ? 3 : 1); round++) {
                STEP("%zu bytes, mode %d, round %d", bytes, mode, round);
                fill(out, bytes, 10 * round + rank);
                if (modes[mode] == MPI_Rsend_init) {
                    MPI_Start(&requests[0]);
                    MPI_Barrier(WORLD);
                    MPI_Start(&requests[1]);
                } else {
                    MPI_Startall(2, requests);
                }
                MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
                EXPECT_PATTERN(in, bytes, 10 * round + previous);
            }
            MPI_Request_free(&requests[0]);
            MPI_Request_free(&requests[1]);
        }
    }
    detach_bsend_buffer(attached);
    if (!RESTARTS_BUFFERED_SENDS && rank == 0) puts("skipped persistent_requests of MPI_Bsend_init: needs Open MPI 5.0.11");
}

/* A partition is written only just before it is marked ready, and read as soon as it has arrived. */
static void partitioned_requests(void) {
    enum { PARTS = 4 };
    char *out = allocate(DEVICE, PARTS * LARGEST), *in = allocate(DEVICE, PARTS * LARGEST);
    FOR_EACH_SIZE(bytes) {
        MPI_Request requests[2];
        MPI_Precv_init(in, PARTS, bytes, MPI_BYTE, previous, 0, WORLD, MPI_INFO_NULL, &requests[0]);
        MPI_Psend_init(out, PARTS, bytes, MPI_BYTE, next, 0, WORLD, MPI_INFO_NULL, &requests[1]);
        for (int round = 0; round < 2; round++) {
            MPI_Startall(2, requests);
            for (int part = PARTS - 1; part >= 0; part--) {
                fill(out + part * bytes, bytes, 100 * round + 10 * part + rank);
                MPI_Pready(part, requests[1]);
            }
            for (int part = 0; part < PARTS; part++) {
                for (int arrived = 0; !arrived;) MPI_Parrived(requests[0], part, &arrived);
                EXPECT_PATTERN(in + part * bytes, bytes, 100 * round + 10 * part + previous);
            }
            MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        }
        MPI_Request_free(&requests[0]);
        MPI_Request_free(&requests[1]);
    }
}

/* Progress between the start and MPI_Pready must not count a partition as sent. */
static void partitions_that_come_late(void) {
    enum { PARTS = 3, BYTES = 1000 };
    char *out = allocate(DEVICE, PARTS * BYTES), *in = allocate(DEVICE, PARTS * BYTES);
    MPI_Request send, receive;
    MPI_Precv_init(in, PARTS, BYTES, MPI_BYTE, previous, 0, WORLD, MPI_INFO_NULL, &receive);
    MPI_Psend_init(out, PARTS, BYTES, MPI_BYTE, next, 0, WORLD, MPI_INFO_NULL, &send);
    for (int round = 0; round < 3; round++) {
        fill(out, PARTS * BYTES, 10 * round + rank);
        MPI_Start(&receive), MPI_Start(&send);
        for (int part = 0, is_sent; part < PARTS; part++) {
            for (int look = 0; look < 20; look++) {
                MPI_Test(&send, &is_sent, MPI_STATUS_IGNORE);
                EXPECT(!is_sent);
            }
            MPI_Pready(part, send);
        }
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        fill(out, PARTS * BYTES, SPOILT);
        MPI_Wait(&receive, MPI_STATUS_IGNORE);
        EXPECT_PATTERN(in, PARTS * BYTES, 10 * round + previous);
    }
    MPI_Request_free(&send), MPI_Request_free(&receive);
}

static bool cancel(MPI_Request *request) {
    MPI_Status status;
    int cancelled;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

/* An unmatched receive is cancelled and never written. A matched one goes on to complete. */
static void cancelled_receives(void) {
    void *out = filled(DEVICE, LARGEST, rank), *in = allocate(DEVICE, LARGEST);
    void *spare = filled(DEVICE, LARGEST, SPOILT);
    FOR_EACH_SIZE(bytes) {
        MPI_Request receive, send;
        fill(in, bytes, SPOILT);
        MPI_Irecv(spare, (int)bytes, MPI_BYTE, previous, 0, WORLD, &receive);
        EXPECT(cancel(&receive));
        MPI_Barrier(WORLD);
        MPI_Isend(out, (int)bytes, MPI_BYTE, next, 0, WORLD, &send);
        MPI_Probe(previous, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(in, (int)bytes, MPI_BYTE, previous, 0, WORLD, &receive);
        EXPECT(!cancel(&receive));
        EXPECT_PATTERN(in, bytes, previous);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
    }
    EXPECT_PATTERN(spare, LARGEST, SPOILT);
}

/* ob1 never grants the cancellation of a send, so the message must arrive. */
static void cancelled_sends(void) {
    void *out = filled(DEVICE, LARGEST, rank), *in = allocate(DEVICE, LARGEST);
    FOR_EACH_SIZE(bytes) {
        MPI_Request receive, send;
        fill(in, bytes, SPOILT);
        MPI_Irecv(in, (int)bytes, MPI_BYTE, previous, 0, WORLD, &receive);
        MPI_Isend(out, (int)bytes, MPI_BYTE, next, 0, WORLD, &send);
        EXPECT(!cancel(&send));
        MPI_Wait(&receive, MPI_STATUS_IGNORE);
        EXPECT_PATTERN(in, bytes, previous);
    }
}

/* A freed request still runs. Freed ones are reused, so there are many. */
static void freed_requests(void) {
    enum { MESSAGES = 16 };
    FOR_EACH_SIZE(bytes) {
        char *out = filled(DEVICE, MESSAGES * bytes, rank), *in = filled(DEVICE, MESSAGES * bytes, SPOILT);
        for (int i = 0; i < MESSAGES; i++) {
            MPI_Request request;
            MPI_Isend(out + i * bytes, (int)bytes, MPI_BYTE, next, 0, WORLD, &request);
            MPI_Request_free(&request);
        }
        for (int i = 0; i < MESSAGES; i++)
            MPI_Recv(in + i * bytes, (int)bytes, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
        EXPECT_PATTERN(in, MESSAGES * bytes, previous);
        MPI_Barrier(WORLD);
        release(DEVICE, out);
        release(DEVICE, in);
    }
}

/* Rank 0 goes into MPI_Finalize with an eagerly buffered send and a freed one unreceived. Ends its job. */
static void finalize_with_sends_unreceived(void) {
    void *small = filled(DEVICE, 100, rank), *large = filled(DEVICE, LARGEST, rank);
    if (rank == 0) {
        MPI_Request request;
        MPI_Send(small, 100, MPI_BYTE, 1, 0, WORLD);
        release(DEVICE, small);
        MPI_Isend(large, LARGEST, MPI_BYTE, 1, 0, WORLD, &request);
        MPI_Request_free(&request);
    } else if (rank == 1) {
        /* Only makes it likely that rank 0 is there first. */
        usleep(200000);
        receive_pattern(small, 100, 0, 0);
        receive_pattern(large, LARGEST, 0, 0);
        printf("ok %s\n", current_case);
    }
    exit(MPI_Finalize());
}

CASES(CASE(ssend_waits_for_its_match), CASE(blocking_sends), CASE(bsend_needs_no_receive),
      CASE(small_sends_need_no_receive), CASE(sends_within_a_raised_eager_limit), CASE(thousands_of_small_sends),
      CASE(sendrecv_replace), CASE(persistent_requests), CASE(partitioned_requests), CASE(partitions_that_come_late),
      CASE(cancelled_receives), CASE(cancelled_sends), CASE(freed_requests), CASE(finalize_with_sends_unreceived))
