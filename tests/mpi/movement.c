/* The collectives that only move data, each checked against the same call on host buffers. */
#include "forms.h"

typedef enum {
    BCAST, ALLGATHER, ALLTOALL, GATHER, SCATTER, GATHERV, SCATTERV, ALLGATHERV, ALLTOALLV, ALLTOALLW,
    NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV, NEIGHBOR_ALLTOALL, NEIGHBOR_ALLTOALLV, NEIGHBOR_ALLTOALLW, COLLECTIVES
} collective;

/* How a rank names one block of ints. */
typedef struct {
    MPI_Datatype type, types[MOST_RANKS];
    int count, counts[MOST_RANKS], places[MOST_RANKS], byte_places[MOST_RANKS];
    MPI_Aint addresses[MOST_RANKS];
} side;

typedef struct {
    collective what;
    form form;
    int ints, root;
    bool in_place;
    MPI_Comm comm;
    memory_kind from, to;
    MPI_Datatype send_type, receive_type;
} movement;

static side side_of(MPI_Datatype type, int ints) {
    int size;
    MPI_Aint lower_bound, extent;
    MPI_Type_size(type, &size);
    MPI_Type_get_extent(type, &lower_bound, &extent);
    side s = {.type = type, .count = ints * (int)sizeof(int) / size};
    for (int i = 0; i < MOST_RANKS; i++) {
        s.types[i] = type, s.counts[i] = s.count, s.places[i] = i * s.count;
        s.addresses[i] = s.byte_places[i] = s.places[i] * (int)extent;
    }
    return s;
}

static void perform(const movement *m, form form, MPI_Comm comm, const void *in, void *out) {
    const side s = side_of(m->send_type, m->ints), r = side_of(m->receive_type, m->ints);
    const int root = m->root;
    MPI_Request pending = MPI_REQUEST_NULL, *request = &pending;
    const bool is_rooted = m->what >= GATHER && m->what <= SCATTERV, scatters = m->what == SCATTER || m->what == SCATTERV;
    if (m->in_place && (!is_rooted || rank == root)) {
        if (scatters) out = MPI_IN_PLACE;
        else in = MPI_IN_PLACE;
    }
#define ONE(buffer, side) buffer, side.count, side.type
#define MANY(buffer, side) buffer, side.counts, side.places, side.type
#define TYPED(buffer, side, places) buffer, side.counts, side.places, side.types
    switch (m->what) {
    case BCAST: IN_FORM(Bcast, bcast, ONE(out, r), root); break;
    case ALLGATHER: IN_FORM(Allgather, allgather, ONE(in, s), ONE(out, r)); break;
    case ALLTOALL: IN_FORM(Alltoall, alltoall, ONE(in, s), ONE(out, r)); break;
    case GATHER: IN_FORM(Gather, gather, ONE(in, s), ONE(out, r), root); break;
    case SCATTER: IN_FORM(Scatter, scatter, ONE(in, s), ONE(out, r), root); break;
    case GATHERV: IN_FORM(Gatherv, gatherv, ONE(in, s), MANY(out, r), root); break;
    case SCATTERV: IN_FORM(Scatterv, scatterv, MANY(in, s), ONE(out, r), root); break;
    case ALLGATHERV: IN_FORM(Allgatherv, allgatherv, ONE(in, s), MANY(out, r)); break;
    case ALLTOALLV: IN_FORM(Alltoallv, alltoallv, MANY(in, s), MANY(out, r)); break;
    case ALLTOALLW: IN_FORM(Alltoallw, alltoallw, TYPED(in, s, byte_places), TYPED(out, r, byte_places)); break;
    case NEIGHBOR_ALLGATHER: IN_FORM(Neighbor_allgather, neighbor_allgather, ONE(in, s), ONE(out, r)); break;
    case NEIGHBOR_ALLGATHERV: IN_FORM(Neighbor_allgatherv, neighbor_allgatherv, ONE(in, s), MANY(out, r)); break;
    case NEIGHBOR_ALLTOALL: IN_FORM(Neighbor_alltoall, neighbor_alltoall, ONE(in, s), ONE(out, r)); break;
    case NEIGHBOR_ALLTOALLV: IN_FORM(Neighbor_alltoallv, neighbor_alltoallv, MANY(in, s), MANY(out, r)); break;
    default: IN_FORM(Neighbor_alltoallw, neighbor_alltoallw, TYPED(in, s, addresses), TYPED(out, r, addresses));
    }
    if (form == PERSISTENT) MPI_Start(request);
    MPI_Wait(request, MPI_STATUS_IGNORE);
    if (form == PERSISTENT) MPI_Request_free(request);
}

static void check(const movement *m) {
    static uint64_t seed;
    seed += 2 * MOST_RANKS;
    STEP("collective %d, form %d, %d ints, in place %d, %s to %s", m->what, m->form, m->ints, m->in_place,
         kind_name(m->from), kind_name(m->to));
    const size_t bytes = 2 * sizeof(int) * m->ints * (ranks + 1);
    void *in = filled(m->from, bytes, seed + rank), *out = filled(m->to, bytes, seed + MOST_RANKS + rank);
    void *host_in = download(in, bytes), *expected = download(out, bytes);
    /* Where both neighbours in a grid are one rank, the other stock forms swap their blocks. */
    perform(m, m->what >= NEIGHBOR_ALLGATHER ? BLOCKING : m->form, m->comm, host_in, expected);
    MPI_Comm comm = m->comm == WORLD ? chosen_world() : chosen_copy(m->comm);
    watch_order(m->from, in, bytes), watch_order(m->to, out, bytes);
    begin_order();
    perform(m, m->form, comm, in, out);
    end_order();
    if (m->comm != WORLD) MPI_Comm_free(&comm);
    EXPECT_BYTES(out, expected, bytes);
    EXPECT_BYTES(in, host_in, bytes);
    release(m->from, in), release(m->to, out), free(host_in), free(expected);
}

static movement of_ints(int ints) {
    return (movement){.ints = ints, .root = ranks - 1, .comm = WORLD, .from = DEVICE, .to = DEVICE,
                      .send_type = MPI_INT, .receive_type = MPI_INT};
}

static void check_range(movement m, collective first, collective last, form forms, bool may_be_in_place) {
    for (m.what = first; m.what <= last; m.what++)
        for (m.form = 0; m.form < forms; m.form++)
            for (int in_place = 0; in_place <= (may_be_in_place && m.what != BCAST); in_place++)
                m.in_place = in_place, check(&m);
}

static MPI_Datatype every_other_int(void) {
    MPI_Datatype type;
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &type);
    MPI_Type_commit(&type);
    return type;
}

/* Four sizes of three collectives, and an allgather in place. */
static void direct_copies(void) {
    const int sizes[] = {1, 3, 1025, 100000};
    for (int i = 0; i < LENGTH(sizes); i++) check_range(of_ints(sizes[i]), BCAST, ALLTOALL, 1, false);
    movement m = of_ints(77);
    m.what = ALLGATHER, m.in_place = true;
    check(&m);
}

static void all_forms(void) {
    check_range(of_ints(3), BCAST, ALLTOALLW, FORMS, true);
    check_range(of_ints(20000), BCAST, ALLTOALLW, FORMS, true);
}

/* One rank differs from the others, so none goes direct, and the stock algorithms get device buffers. */
static void mixed(form forms) {
    MPI_Datatype strided = every_other_int();
    for (int variant = 0; variant < 4; variant++) {
        movement m = of_ints(variant % 2 ? 6 : 1200);
        if (rank == 1 % ranks) {
            if (variant == 0) m.from = m.to = HOST;
            if (variant == 1) m.to = HOST;
            if (variant == 2) m.receive_type = strided;
            if (variant == 3) m.from = HOST, m.send_type = m.receive_type = strided;
        }
        check_range(m, BCAST, ALLTOALLW, forms, true);
    }
    MPI_Type_free(&strided);
}

static void mixed_blocking(void) { mixed(1); }
static void mixed_in_all_forms(void) { mixed(FORMS); }

/* A rank copies its own block with Open MPI's packer, which takes the packed side for host memory. */
static void packed(void) {
    for (int variant = 0; variant < 8; variant++) {
        movement m = of_ints(10);
        *(variant & 1 ? &m.send_type : &m.receive_type) = MPI_PACKED;
        m.from = variant & 2 ? HOST : DEVICE, m.to = variant & 4 ? HOST : DEVICE;
        check_range(m, BCAST, ALLTOALLW, FORMS, false);
    }
}

/* Open MPI alone would make thousands of copies for each rank's own block. */
static void derived(void) {
    MPI_Datatype strided = every_other_int();
    for (int variant = 1; variant < 4; variant++) {
        movement m = of_ints(5000);
        if (variant & 1) m.send_type = strided;
        if (variant & 2) m.receive_type = strided;
        check_range(m, BCAST, variant == 3 ? ALLTOALLV : ALLTOALLW, FORMS, variant == 3);
    }
    MPI_Type_free(&strided);
}

static void two_groups(void) {
    movement m = of_ints(1500);
    m.comm = even_and_odd(), m.root = first_even_as_root();
    check_range(m, BCAST, ALLTOALLW, FORMS, false);
    MPI_Comm_free(&m.comm);
}

static void neighbours(void) {
    for (int ints = 2; ints < 10000; ints *= 1000) {
        movement m = of_ints(ints);
        MPI_Cart_create(WORLD, 1, &ranks, (int[]){1}, 0, &m.comm);
        check_range(m, NEIGHBOR_ALLGATHER, NEIGHBOR_ALLTOALLW, FORMS, false);
        MPI_Comm_free(&m.comm);
    }
}

/* Blocks of any length, some empty and all out of order, and one rank with no data at all. 27 collectives. */
static void uneven(void) {
    for (int turn = 0; turn < 3 * 3 * FORMS; turn++) {
        const form form = turn % FORMS;
        int counts[2][MOST_RANKS], places[MOST_RANKS], root = turn / 9 % ranks;
        MPI_Comm comm = WORLD;
        MPI_Request pending, *request = &pending;
        const size_t bytes = ranks * 5000 * sizeof(int);
        void *in = filled(DEVICE, bytes, turn * ranks + rank), *out = filled(DEVICE, bytes, 0);
        void *buffers[][2] = {{download(in, bytes), download(out, bytes)}, {in, out}};
        for (int peer = 0; peer < ranks; peer++) {
            for (int side = 0; side < 2; side++) {
                const int sender = side ? peer : rank, receiver = turn / 3 % 3 ? 0 : side ? rank : peer;
                const bool is_idle = sender == ranks - 1 || (turn / 3 % 3 == 0 && receiver == ranks - 1);
                counts[side][peer] = is_idle ? 0 : (int)(scramble(turn * 1000 + sender * ranks + receiver) % 5) * 1111;
            }
            places[peer] = (ranks - 1 - peer) * 5000;
        }
        STEP("turn %d", turn);
        for (int i = 0; i < 2; i++) {
            void *from = buffers[i][0], *to = buffers[i][1];
            if (turn / 3 % 3 == 0) IN_FORM(Alltoallv, alltoallv, from, counts[0], places, MPI_INT, to, counts[1], places, MPI_INT);
            if (turn / 3 % 3 == 1) IN_FORM(Gatherv, gatherv, from, counts[0][0], MPI_INT, to, counts[1], places, MPI_INT, root);
            if (turn / 3 % 3 == 2) IN_FORM(Scatterv, scatterv, from, counts[1], places, MPI_INT, to, counts[0][0], MPI_INT, root);
            complete_form(form, request);
        }
        EXPECT_BYTES(out, buffers[0][1], bytes);
        release(DEVICE, in), release(DEVICE, out), free(buffers[0][0]), free(buffers[0][1]);
    }
}

/* Each rank sends twice to the next, once to itself, and nothing back. */
static void repeated_neighbours(void) {
    movement m = of_ints(300);
    MPI_Dist_graph_create_adjacent(WORLD, 3, (int[]){previous, rank, previous}, (int[]){1, 1, 1}, 3, (int[]){next, next, rank},
                                   (int[]){1, 1, 1}, MPI_INFO_NULL, 0, &m.comm);
    check_range(m, NEIGHBOR_ALLGATHER, NEIGHBOR_ALLTOALLW, FORMS, false);
    MPI_Comm_free(&m.comm);
}

/* A thousand collectives on the host, in a process that has a GPU runtime. */
static void host_blocks(void) {
    release(DEVICE, allocate(DEVICE, 1));
    static int sent[64], received[64];
    for (int turn = 0; turn < 1000; turn++) {
        for (int to = 0; to < ranks; to++) sent[to] = turn + 10 * rank + to;
        (turn % 2 ? MPI_Alltoall : MPI_Allgather)(sent, 1, MPI_INT, received, 1, MPI_INT, WORLD);
        for (int from = 0; from < ranks; from++) EXPECT_EQ(received[from], turn + 10 * from + turn % 2 * rank);
    }
}

CASES(CASE(direct_copies), CASE(all_forms), CASE(mixed_blocking), CASE(mixed_in_all_forms), CASE(packed), CASE(derived),
      CASE(two_groups), CASE(neighbours), CASE(host_blocks), CASE(uneven), CASE(repeated_neighbours))
