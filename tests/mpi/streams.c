/* Messages on an ordered communicator. Every case runs in the frame of ordered.h. */
#include "ordered.h"
#include "types.h"

static uint64_t seed;

typedef struct {
    memory_kind from, to;
    size_t bytes;
    char *out, *in;
} exchange;

static exchange begin_exchange(memory_kind from, memory_kind to, size_t bytes) {
    STEP("%zu bytes, %s to %s", bytes, kind_name(from), kind_name(to));
    chosen_world();
    seed += ranks;
    const exchange e = {from, to, bytes, filled(from, bytes, seed + rank), filled(to, bytes, 0)};
    watch_order(from, e.out, bytes), watch_order(to, e.in, bytes);
    begin_order();
    return e;
}

static void end_exchange(exchange e) {
    end_order();
    EXPECT_PATTERN(e.in, e.bytes, seed + previous);
    EXPECT_PATTERN(e.out, e.bytes, seed + rank);
    release(e.from, e.out), release(e.to, e.in);
}

static void shift(memory_kind from, memory_kind to, size_t bytes) {
    const exchange e = begin_exchange(from, to, bytes);
    MPI_Status status;
    MPI_Sendrecv(e.out, (int)bytes, MPI_BYTE, next, 7, e.in, (int)bytes, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG,
                 order.world, &status);
    EXPECT(status.MPI_SOURCE == previous && status.MPI_TAG == 7 && received_bytes(&status) == (MPI_Count)bytes);
    end_exchange(e);
}

static void ring(void) {
    for (size_t bytes = 1; bytes < 5 * MIB; bytes = 7 * bytes + 1) shift(DEVICE, DEVICE, bytes);
}

static void long_message(void) { shift(DEVICE, DEVICE, 40 * MIB + 3); }

static void every_pair_of_allocators(void) {
    const memory_kind kinds[] = {DEVICE, POOL, MANAGED, VIRTUAL};
    for (int i = 0; i < 16; i++) shift(kinds[i / 4], kinds[i % 4], 100), shift(kinds[i / 4], kinds[i % 4], 2 * MIB + 100);
}

static void host_ends(void) {
    for (size_t bytes = 10; bytes < 2 * MIB; bytes *= 300)
        shift(HOST, DEVICE, bytes), shift(DEVICE, HOST, bytes), shift(HOST, HOST, bytes);
}

static void send_modes(void) {
    static char room[MIB];
    const typeof(&MPI_Send) blocking[] = {MPI_Send, MPI_Ssend, MPI_Rsend, MPI_Bsend};
    const typeof(&MPI_Isend) nonblocking[] = {MPI_Isend, MPI_Issend, MPI_Irsend, MPI_Ibsend};
    const typeof(&MPI_Isend) persistent[] = {MPI_Send_init, MPI_Ssend_init, MPI_Rsend_init, MPI_Bsend_init};
    MPI_Buffer_attach(room, sizeof room);
    for (int i = 0; i < 4 * 3 * 2; i++) {
        const int mode = i % 4, form = i / 4 % 3, bytes = i < 12 ? 24 : 100000;
        const exchange e = begin_exchange(DEVICE, DEVICE, bytes);
        MPI_Request requests[] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
        STEP("mode %d, form %d, %d bytes", mode, form, bytes);
        (form == 2 ? MPI_Recv_init : MPI_Irecv)(e.in, bytes, MPI_BYTE, previous, 0, order.world, requests);
        if (form == 2) persistent[mode](e.out, bytes, MPI_BYTE, next, 0, order.world, requests + 1);
        for (int round = 0; round < (form == 2 ? 3 : 1); round++) {
            if (form == 2) MPI_Start(requests);
            MPI_Barrier(order.world);
            if (form == 0) blocking[mode](e.out, bytes, MPI_BYTE, next, 0, order.world);
            if (form == 1) nonblocking[mode](e.out, bytes, MPI_BYTE, next, 0, order.world, requests + 1);
            if (form == 2) MPI_Start(requests + 1);
            for (int are_done = 0; !are_done;) MPI_Testall(2, requests, &are_done, MPI_STATUSES_IGNORE);
        }
        if (form == 2) MPI_Request_free(requests), MPI_Request_free(requests + 1);
        end_exchange(e);
    }
    MPI_Buffer_detach(&(void *){NULL}, &(int){0});
}

static void matched_probes(void) {
    for (int i = 0; i < 4; i++) {
        const int bytes = i < 2 ? 24 : 100000;
        const exchange e = begin_exchange(DEVICE, DEVICE, bytes);
        MPI_Request requests[] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
        MPI_Message message;
        MPI_Status status;
        MPI_Isend(e.out, bytes, MPI_BYTE, next, 0, order.world, requests);
        MPI_Mprobe(MPI_ANY_SOURCE, 0, order.world, &message, &status);
        EXPECT_EQ(received_bytes(&status), bytes);
        if (i % 2) MPI_Mrecv(e.in, bytes, MPI_BYTE, &message, MPI_STATUS_IGNORE);
        else MPI_Imrecv(e.in, bytes, MPI_BYTE, &message, requests + 1);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        end_exchange(e);
    }
}

static void replace(void) {
    for (int i = 0; i < 6; i++) {
        const int bytes = (int[]){24, 100000, 3 * MIB}[i / 2];
        const exchange e = begin_exchange(DEVICE, DEVICE, bytes);
        MPI_Request request;
        MPI_Status status;
        copy_on(order.stream, e.in, e.out, bytes);
        if (i % 2) {
            MPI_Sendrecv_replace(e.in, bytes, MPI_BYTE, next, 3, MPI_ANY_SOURCE, 3, order.world, &status);
        } else {
            MPI_Isendrecv_replace(e.in, bytes, MPI_BYTE, next, 3, MPI_ANY_SOURCE, 3, order.world, &request);
            MPI_Wait(&request, &status);
        }
        EXPECT(status.MPI_SOURCE == previous && received_bytes(&status) == bytes);
        end_exchange(e);
    }
}

enum { PARTS = 200, PART_BYTES = 100 };

static void small_sends_need_no_receive(void) {
    const exchange e = begin_exchange(DEVICE, DEVICE, PARTS * PART_BYTES);
    for (int i = 0; i < PARTS; i++) MPI_Send(e.out + i * PART_BYTES, PART_BYTES, MPI_BYTE, next, i, order.world);
    MPI_Barrier(WORLD);
    for (int i = PARTS; i--;)
        MPI_Recv(e.in + i * PART_BYTES, PART_BYTES, MPI_BYTE, previous, i, order.world, MPI_STATUS_IGNORE);
    end_exchange(e);
}

static void many_requests(void) {
    enum { BYTES = 9000 };
    const exchange e = begin_exchange(DEVICE, DEVICE, PARTS * BYTES);
    MPI_Request requests[2 * PARTS];
    for (int i = 0, last = PARTS - 1; i < PARTS; i++) {
        MPI_Isend(e.out + i * BYTES, BYTES, MPI_BYTE, next, i, order.world, requests + 2 * i);
        MPI_Irecv(e.in + (last - i) * BYTES, BYTES, MPI_BYTE, previous, last - i, order.world, requests + 2 * i + 1);
    }
    MPI_Waitall(2 * PARTS, requests, MPI_STATUSES_IGNORE);
    end_exchange(e);
}

/* Each type is freed before the stream has run. */
static void datatypes(void) {
    for (int round = 0; round < 24; round++) {
        STEP("round %d", round);
        MPI_Datatype type = round < 22 ? committed(random_type(MPI_INT, 1 + round % 3)) : scattered(50000);
        const int count = between(1, 9), ints = count * size_of(type) / (int)sizeof(int);
        const bool is_sent = round % 3 != 0, is_received = round % 3 != 1;
        MPI_Datatype sent = is_sent ? type : MPI_INT, received = is_received ? type : MPI_INT;
        const int sends = is_sent ? count : ints, receives = is_received ? count : ints;
        checked_buffer out = with_reference(DEVICE, sent, sends, round * ranks + rank);
        checked_buffer in = with_reference(DEVICE, received, receives, 999);
        MPI_Sendrecv(out.reference_at, sends, sent, next, 0, in.reference_at, receives, received, previous, 0, WORLD,
                     MPI_STATUS_IGNORE);
        chosen_world();
        watch_order(DEVICE, out.memory, out.bytes), watch_order(DEVICE, in.memory, in.bytes);
        begin_order();
        MPI_Sendrecv(out.at, sends, sent, next, 0, in.at, receives, received, previous, 0, order.world, MPI_STATUS_IGNORE);
        MPI_Type_free(&type);
        end_order();
        EXPECT_ALIKE(out), EXPECT_ALIKE(in);
    }
}

static void truncation(void) {
    MPI_Comm_set_errhandler(chosen_world(), MPI_ERRORS_RETURN);
    for (int bytes = 100; bytes < 2 * (int)MIB; bytes *= 100) {
        const exchange e = begin_exchange(DEVICE, DEVICE, bytes);
        MPI_Request request;
        int class;
        MPI_Isend(e.out, bytes, MPI_BYTE, next, 0, order.world, &request);
        MPI_Error_class(MPI_Recv(e.in, bytes / 2, MPI_BYTE, previous, 0, order.world, MPI_STATUS_IGNORE), &class);
        EXPECT_EQ(class, MPI_ERR_TRUNCATE);
        EXPECT_EQ(MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_SUCCESS);
        end_order();
        uint8_t *expected = new_pattern(bytes, 0);
        write_pattern(expected, bytes / 2, seed + previous);
        EXPECT_BYTES(e.in, expected, bytes);
        free(expected);
    }
    MPI_Comm_set_errhandler(order.world, MPI_ERRORS_ARE_FATAL);
}

CASES(CASE(ring), CASE(long_message), CASE(every_pair_of_allocators), CASE(host_ends), CASE(send_modes),
      CASE(matched_probes), CASE(replace), CASE(small_sends_need_no_receive), CASE(many_requests), CASE(datatypes),
      CASE(truncation))
