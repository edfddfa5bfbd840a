/* Random traffic against a model. Every rank draws the same script from FERRY_TEST_SEED, so each knows which
 * message each receive must match, and what every byte of its memory must then hold.
 * FERRY_TEST_ROUNDS sets its length, and FERRY_TEST_SHOW_ROUND prints the messages of one round. */
#include "harness.h"

enum { MESSAGES = 24, TAGS = 3, MAX_RANKS = 8, LARGEST_SHIFT = 19, ARENA = 32 * MIB, THREADS = 3, PARTS = 3 };
enum { EAGER = 256, BSEND_LARGEST = 64 * KIB };

typedef enum { ISEND, ISSEND, IBSEND, IRSEND, SEND, SEND_INIT, ISEND_FREED, SEND_STYLES } send_style;
/* Only the styles before RECV may be posted ahead of the sends. */
typedef enum { IRECV, RECV_INIT, AFTER_CANCELLED, RECV, PROBED, MPROBED, RECEIVE_STYLES } receive_style;

/* `blocks` runs of `block` bytes, `gap` apart, in a rank's arena of that kind. */
typedef struct {
    memory_kind kind;
    size_t offset, block, gap;
    int blocks;
} region;

typedef struct {
    int from, to, tag;
    region source, target;
    send_style send;
    receive_style receive;
    int wanted_source, wanted_tag;
    bool matched, posted_early;
} message;

typedef struct {
    message messages[MESSAGES];
    /* The messages in the order that their receives are posted. */
    message *receives[MESSAGES];
    size_t sent[MAX_RANKS][KINDS], received[MAX_RANKS][KINDS];
    uint64_t seed;
} script;

typedef struct {
    MPI_Comm comm;
    uint64_t state;
    int rounds;
    bool alone;
    uint8_t *out[KINDS], *in[KINDS];
} player;

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static size_t below(player *p, size_t limit) { return scramble(++p->state) % limit; }
static size_t size_of(region r) { return r.blocks * r.block; }
static size_t place_of(region r, size_t byte) { return r.offset + byte / r.block * (r.block + r.gap) + byte % r.block; }
static bool on_device(region r) { return has_gpu() && r.kind != HOST && r.kind != PINNED; }
/* In a job on two hosts. */
static bool is_far(const message *m) { return (m->from < ranks / 2) != (m->to < ranks / 2); }
static bool is_truncated(const message *m) { return size_of(m->source) > size_of(m->target); }
static uint64_t source_seed(const script *s, int from, memory_kind kind) { return s->seed + 1 + from * KINDS + kind; }

static memory_kind draw_kind(player *p) { return below(p, 2) ? DEVICE : below(p, KINDS); }

/* Takes room for at least `bytes` bytes from an arena. */
static region draw_region(player *p, memory_kind kind, size_t bytes, size_t used[KINDS]) {
    int blocks = bytes && below(p, 6) == 0 ? 2 + below(p, 4) : 1;
    region r = {kind, used[kind] + below(p, 20), (bytes + blocks - 1) / blocks, 1 + below(p, 40), blocks};
    used[kind] = r.offset + blocks * (r.block + r.gap);
    return r;
}

/* The model: a receive takes the earliest unmatched message that fits. A tag names its sender, so that
 * MPI_ANY_SOURCE leaves no doubt. */
static message *draw_match(player *p, script *s) {
    message *aim;
    do aim = &s->messages[below(p, MESSAGES)];
    while (aim->matched);
    bool sole_sender = true, any_tag = below(p, 3) == 0;
    message *first = NULL;
    for (message *m = s->messages; m < s->messages + MESSAGES; m++) {
        if (m->matched || m->to != aim->to) continue;
        if (m->from != aim->from) sole_sender = false;
        else if (!first && (any_tag || m->tag == aim->tag)) first = m;
    }
    first->matched = true;
    first->wanted_tag = any_tag ? MPI_ANY_TAG : aim->tag;
    first->wanted_source = (sole_sender || !any_tag) && below(p, 3) == 0 ? MPI_ANY_SOURCE : aim->from;
    return first;
}

static void draw_script(player *p, script *s) {
    *s = (script){.seed = scramble(++p->state)};
    for (message *m = s->messages; m < s->messages + MESSAGES; m++) {
        m->from = below(p, ranks);
        m->to = below(p, 4) ? (m->from + 1 + (int)below(p, ranks - 1)) % ranks : m->from;
        m->tag = m->from * TAGS + below(p, TAGS);
        size_t limit = (size_t)2 << below(p, LARGEST_SHIFT), bytes = below(p, limit);
        m->source = draw_region(p, draw_kind(p), bytes, s->sent[m->from]);
    }
    int early = below(p, MESSAGES + 1);
    for (int i = 0; i < MESSAGES; i++) {
        message *m = s->receives[i] = draw_match(p, s);
        m->posted_early = i < early;
        m->receive = below(p, m->posted_early ? RECV : RECEIVE_STYLES);
        m->send = below(p, SEND_STYLES);
        if (m->receive == MPROBED && is_far(m) && setting("FERRY_TEST_NO_MRECV", 0)) m->receive = PROBED;
        size_t bytes = size_of(m->source), room = bytes + (below(p, 2) ? below(p, 100) : 0);
        if ((m->send == IRSEND && !m->posted_early) || (m->send == SEND && !m->posted_early && bytes > EAGER) ||
            (m->send == IBSEND && bytes > BSEND_LARGEST))
            m->send = ISEND;
        m->target.kind = draw_kind(p);
        /* Stock Open MPI overruns a short receive between host buffers, and frees a persistent request that fails. */
        bool may_truncate = (on_device(m->source) || on_device(m->target)) && m->receive != RECV_INIT;
        /* UCX and libfabric deliver no part of such a message. */
        may_truncate &= !setting("FERRY_TEST_SITE_PML", 0) || !is_far(m);
        if (may_truncate && bytes && below(p, 8) == 0) room = below(p, bytes);
        m->target = draw_region(p, m->target.kind, room, s->received[m->to]);
    }
}

typedef struct {
    void *buffer;
    int count;
    MPI_Datatype type;
} typed_buffer;

static typed_buffer describe(region r, uint8_t *const arenas[KINDS]) {
    typed_buffer b = {arenas[r.kind] + r.offset, (int)r.block, MPI_BYTE};
    if (r.blocks > 1) {
        b.count = 1;
        MPI_Type_vector(r.blocks, (int)r.block, (int)(r.block + r.gap), MPI_BYTE, &b.type);
        MPI_Type_commit(&b.type);
    }
    return b;
}

static void forget(typed_buffer b) {
    if (b.type != MPI_BYTE) MPI_Type_free(&b.type);
}

static void start_send(const player *p, const message *m, MPI_Request *request) {
    int (*const starters[])(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *) = {
        [ISEND] = MPI_Isend,   [ISSEND] = MPI_Issend,       [IBSEND] = MPI_Ibsend,
        [IRSEND] = MPI_Irsend, [SEND_INIT] = MPI_Send_init, [ISEND_FREED] = MPI_Isend};
    typed_buffer b = describe(m->source, p->out);
    if (m->send == SEND) EXPECT_EQ(MPI_Send(b.buffer, b.count, b.type, m->to, m->tag, p->comm), MPI_SUCCESS);
    else EXPECT_EQ(starters[m->send](b.buffer, b.count, b.type, m->to, m->tag, p->comm, request), MPI_SUCCESS);
    if (m->send == SEND_INIT) MPI_Start(request);
    if (m->send == ISEND_FREED) MPI_Request_free(request);
    forget(b);
}

static void expect_envelope(const message *m, const MPI_Status *status) {
    EXPECT_EQ(status->MPI_SOURCE, m->from);
    EXPECT_EQ(status->MPI_TAG, m->tag);
    EXPECT_EQ(received_bytes(status), size_of(m->source));
}

static void expect_received(const message *m, int result, const MPI_Status *status) {
    MPI_Error_class(result, &result);
    EXPECT_EQ(result, is_truncated(m) ? MPI_ERR_TRUNCATE : MPI_SUCCESS);
    if (!is_truncated(m)) expect_envelope(m, status);
}

static void start_receive(const player *p, const message *m, MPI_Request *request) {
    typed_buffer b = describe(m->target, p->in);
    int source = m->wanted_source, tag = m->wanted_tag, cancelled;
    MPI_Status status;
    MPI_Message claimed;
    switch (m->receive) {
    case AFTER_CANCELLED:
        MPI_Irecv(b.buffer, b.count, b.type, source, MAX_RANKS * TAGS, p->comm, request);
        MPI_Cancel(request);
        MPI_Wait(request, &status);
        MPI_Test_cancelled(&status, &cancelled);
        EXPECT(cancelled);
        /* fall through */
    case IRECV: MPI_Irecv(b.buffer, b.count, b.type, source, tag, p->comm, request); break;
    case RECV_INIT:
        MPI_Recv_init(b.buffer, b.count, b.type, source, tag, p->comm, request);
        MPI_Start(request);
        break;
    case PROBED:
        MPI_Probe(source, tag, p->comm, &status);
        expect_envelope(m, &status);
        /* fall through */
    case RECV: expect_received(m, MPI_Recv(b.buffer, b.count, b.type, source, tag, p->comm, &status), &status); break;
    default:
        MPI_Mprobe(source, tag, p->comm, &claimed, &status);
        expect_envelope(m, &status);
        MPI_Imrecv(b.buffer, b.count, b.type, &claimed, request);
    }
    forget(b);
}

/* Compares all that was handed out of one receiving arena, the gaps too, with the model. */
static void expect_arena(const player *p, const script *s, memory_kind kind) {
    size_t used = s->received[rank][kind];
    uint8_t *expected = new_pattern(used, s->seed);
    for (const message *m = s->messages; m < s->messages + MESSAGES; m++) {
        if (m->to != rank || m->target.kind != kind) continue;
        uint8_t *sent = new_pattern(s->sent[m->from][m->source.kind], source_seed(s, m->from, m->source.kind));
        size_t bytes = size_of(is_truncated(m) ? m->target : m->source);
        for (size_t i = 0; i < bytes; i++) expected[place_of(m->target, i)] = sent[place_of(m->source, i)];
        free(sent);
    }
    EXPECT_BYTES(p->in[kind], expected, used);
    free(expected);
}

static void print_script(const script *s) {
    for (const message *m = s->messages; m < s->messages + MESSAGES; m++)
        fprintf(stderr, "%d to %d: send %d of %dx%zu %s at %zu, receive %d of %dx%zu %s at %zu, early %d\n", m->from,
                m->to, m->send, m->source.blocks, m->source.block, kind_name(m->source.kind), m->source.offset,
                m->receive, m->target.blocks, m->target.block, kind_name(m->target.kind), m->target.offset,
                m->posted_early);
}

/* A partitioned message round the ring, in the midst of the others. It uses the far ends of the device arenas. */
static void partitioned_interlude(player *p, uint64_t seed) {
    size_t part = 1 + below(p, 20000), at = ARENA - PARTS * part;
    fill(p->out[DEVICE] + at, PARTS * part, seed + rank);
    MPI_Request requests[2];
    MPI_Precv_init(p->in[DEVICE] + at, PARTS, part, MPI_BYTE, previous, 0, WORLD, MPI_INFO_NULL, &requests[0]);
    MPI_Psend_init(p->out[DEVICE] + at, PARTS, part, MPI_BYTE, next, 0, WORLD, MPI_INFO_NULL, &requests[1]);
    MPI_Startall(2, requests);
    MPI_Pready_range(0, PARTS - 1, requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    EXPECT_PATTERN(p->in[DEVICE] + at, PARTS * part, seed + previous);
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
}

static void play_round(player *p, const script *s) {
    MPI_Request sends[MESSAGES], receives[MESSAGES];
    for (int i = 0; i < MESSAGES; i++) sends[i] = receives[i] = MPI_REQUEST_NULL;
    for (memory_kind kind = 0; kind < KINDS; kind++) {
        fill(p->out[kind], s->sent[rank][kind], source_seed(s, rank, kind));
        fill(p->in[kind], s->received[rank][kind], s->seed);
    }
    int posted = 0;
    for (; posted < MESSAGES && s->receives[posted]->posted_early; posted++)
        if (s->receives[posted]->to == rank) start_receive(p, s->receives[posted], &receives[posted]);
    MPI_Barrier(p->comm);
    for (int i = 0; i < MESSAGES; i++)
        if (s->messages[i].from == rank) start_send(p, &s->messages[i], &sends[i]);
    if (p->alone && below(p, 4) == 0) partitioned_interlude(p, s->seed);
    for (; posted < MESSAGES; posted++)
        if (s->receives[posted]->to == rank) start_receive(p, s->receives[posted], &receives[posted]);
    for (int i = 0; i < MESSAGES; i++) {
        MPI_Status status;
        if (receives[i] == MPI_REQUEST_NULL) continue;
        expect_received(s->receives[i], MPI_Wait(&receives[i], &status), &status);
        if (s->receives[i]->receive == RECV_INIT) MPI_Request_free(&receives[i]);
    }
    for (memory_kind kind = 0; kind < KINDS; kind++) expect_arena(p, s, kind);
    EXPECT_EQ(MPI_Waitall(MESSAGES, sends, MPI_STATUSES_IGNORE), MPI_SUCCESS);
    for (int i = 0; i < MESSAGES; i++)
        if (sends[i] != MPI_REQUEST_NULL) MPI_Request_free(&sends[i]);
    /* Only this tells the sender of a freed request that its buffer is its own again. */
    MPI_Barrier(p->comm);
}

static void *play(void *argument) {
    player *p = argument;
    for (memory_kind kind = 0; kind < KINDS; kind++) {
        p->out[kind] = allocate(kind, ARENA);
        p->in[kind] = allocate(kind, ARENA);
    }
    for (int round = 0; round < p->rounds; round++) {
        STEP("seed %d, round %d", setting("FERRY_TEST_SEED", 1), round);
        if (below(p, 5) == 0) {
            uint8_t **arena = below(p, 2) ? &p->out[DEVICE] : &p->in[DEVICE];
            release(DEVICE, *arena);
            *arena = allocate(DEVICE, ARENA);
        }
        script s;
        draw_script(p, &s);
        if (rank == 0 && round == setting("FERRY_TEST_SHOW_ROUND", -1)) print_script(&s);
        play_round(p, &s);
    }
    return NULL;
}

static void play_together(int count) {
    enum { BSEND_ROOM = THREADS * MESSAGES * 4 * BSEND_LARGEST };
    EXPECT(ranks <= MAX_RANKS);
    void *attached = allocate(HOST, BSEND_ROOM);
    MPI_Buffer_attach(attached, BSEND_ROOM);
    player players[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < count; i++) {
        players[i] = (player){.state = scramble(setting("FERRY_TEST_SEED", 1) * THREADS + i),
                              .rounds = setting("FERRY_TEST_ROUNDS", 60) / count,
                              .alone = count == 1};
        MPI_Comm_dup(WORLD, &players[i].comm);
        MPI_Comm_set_errhandler(players[i].comm, MPI_ERRORS_RETURN);
    }
    for (int i = 1; i < count; i++) EXPECT_EQ(pthread_create(&threads[i], NULL, play, &players[i]), 0);
    play(&players[0]);
    for (int i = 1; i < count; i++) pthread_join(threads[i], NULL);
    MPI_Buffer_detach(&attached, &(int){0});
}

static void one_thread(void) { play_together(1); }
static void several_threads(void) { play_together(THREADS); }

CASES(CASE(one_thread), CASE_WITH(several_threads, THREADED))
