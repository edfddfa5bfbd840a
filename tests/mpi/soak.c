/* Seeded random messages, one-sided operations and collectives, from several threads, while allocations, datatypes,
 * communicators and windows come and go. Every rank draws the same script, so each has a model of all its memory. */
#include "usage.h"

enum { THREADS = 2, OPERATIONS_PER_ROUND = 250, ROUNDS_PER_LAP = 4, MOST_RANKS = 8, MOST_BLOCKS = 24 };
/* An arena has a half that is only read, and then one that is only written. All lengths count words. */
enum { HALF = 1 << 18, LONGEST = 1 << 16, SOURCES = 2 * LONGEST, SHIFT = 16 };
typedef unsigned word;

typedef enum { SEND, SSEND, PUT, GET, ACCUMULATE, ALLREDUCE, IALLREDUCE, REDUCE, SCAN, BCAST, ACTIONS } action;

/* `blocks` runs of `block` words. The gaps between them are equal, or else need a table. */
typedef struct {
    memory_kind kind;
    int start, block, blocks, gap;
    bool is_irregular;
} region;

/* Data goes from `source` on one rank to `target` on another. In a collective every rank has both. */
typedef struct {
    action action;
    int from, to;
    region source, target;
} operation;

typedef struct {
    uint64_t state;
    /* `comm` has the ranks of `parent` in a random order. */
    MPI_Comm parent, comm;
    int me;
    /* Over the device arena. */
    MPI_Win win;
    word *arenas[KINDS], *models[KINDS];
    /* The first halves of all arenas of all ranks are views of this, each shifted a little. */
    word *sources;
    int written[KINDS];
    long rounds;
} player;

static int below(player *p, int limit) { return scramble(++p->state) % limit; }

static const word *source_of(const player *p, int owner, memory_kind kind) {
    return p->sources + (owner * KINDS + kind) * SHIFT;
}

static int block_start(region r, int block) { return block * (r.block + r.gap) + (r.is_irregular ? block * block / 5 : 0); }
static int place_of(region r, int index) { return r.start + block_start(r, index / r.block) + index % r.block; }
static int span_of(region r) { return block_start(r, r.blocks - 1) + r.block; }

static region draw_region(player *p, bool is_window, int blocks, int block) {
    region r = {.kind = is_window || below(p, 5) ? DEVICE : below(p, KINDS), .blocks = 1, .block = blocks * block};
    if (blocks > 1 && below(p, 3)) r = (region){r.kind, 0, block, blocks, 1 + below(p, 9), below(p, 2)};
    return r;
}

/* Targets never overlap. One that finds no room is drawn again. */
static operation draw_operation(player *p) {
    for (;;) {
        operation o = {.action = below(p, 50) ? (below(p, 4) ? below(p, 8) == 0 : PUT + below(p, 3))
                                              : ALLREDUCE + below(p, ACTIONS - ALLREDUCE)};
        o.from = below(p, ranks), o.to = below(p, ranks);
        bool is_collective = o.action >= ALLREDUCE;
        int scale = below(p, is_collective ? 3 : 40) ? 2 << below(p, 11) : LONGEST;
        int blocks = is_collective || below(p, 6) ? 1 : 2 + below(p, MOST_BLOCKS - 1);
        int block = 1 + below(p, scale) / blocks;
        o.source = draw_region(p, o.action == GET, blocks, block);
        o.target = draw_region(p, o.action == PUT || o.action == ACCUMULATE, blocks, block);
        o.source.start = below(p, SOURCES - span_of(o.source));
        o.target.start = HALF + p->written[o.target.kind] + below(p, 4);
        int end = o.target.start - HALF + span_of(o.target);
        if (end > HALF - 64 * OPERATIONS_PER_ROUND && span_of(o.target) > 60) continue;
        p->written[o.target.kind] = end;
        return o;
    }
}

static MPI_Datatype type_of(region r, int *count) {
    *count = r.blocks > 1 ? 1 : r.block;
    if (r.blocks == 1) return MPI_UNSIGNED;
    int starts[MOST_BLOCKS];
    for (int block = 0; block < r.blocks; block++) starts[block] = block_start(r, block);
    MPI_Datatype type;
    MPI_Type_create_indexed_block(r.blocks, r.block, starts, MPI_UNSIGNED, &type);
    MPI_Type_commit(&type);
    return type;
}

/* Starts this rank's part, with up to two requests. */
static void start(const player *p, const operation *o, int tag, MPI_Request requests[2]) {
    requests[0] = requests[1] = MPI_REQUEST_NULL;
    bool sends = o->from == p->me, receives = o->to == p->me;
    if (o->action < ALLREDUCE && !sends && !receives) return;
    int n, m;
    MPI_Datatype from_type = type_of(o->source, &n), to_type = type_of(o->target, &m);
    word *from = p->arenas[o->source.kind] + o->source.start, *to = p->arenas[o->target.kind] + o->target.start;
    switch (o->action) {
    case PUT:
        if (sends) MPI_Put(from, n, from_type, o->to, o->target.start, m, to_type, p->win);
        break;
    case GET:
        if (receives) MPI_Get(to, m, to_type, o->from, o->source.start, n, from_type, p->win);
        break;
    case ACCUMULATE:
        if (sends) MPI_Accumulate(from, n, from_type, o->to, o->target.start, m, to_type, MPI_BXOR, p->win);
        break;
    case ALLREDUCE: MPI_Allreduce(from, to, n, MPI_UNSIGNED, MPI_BXOR, p->comm); break;
    case IALLREDUCE: MPI_Iallreduce(from, to, n, MPI_UNSIGNED, MPI_BXOR, p->comm, requests); break;
    case REDUCE: MPI_Reduce(from, to, n, MPI_UNSIGNED, MPI_BXOR, o->to, p->comm); break;
    case SCAN: MPI_Scan(from, to, n, MPI_UNSIGNED, MPI_BXOR, p->comm); break;
    case BCAST: MPI_Bcast(sends ? from : to, n, MPI_UNSIGNED, o->from, p->comm); break;
    default:
        if (sends) (o->action == SEND ? MPI_Isend : MPI_Issend)(from, n, from_type, o->to, tag, p->comm, &requests[0]);
        if (receives) MPI_Irecv(to, m, to_type, o->from, tag, p->comm, &requests[1]);
    }
    if (from_type != MPI_UNSIGNED) MPI_Type_free(&from_type);
    if (to_type != MPI_UNSIGNED) MPI_Type_free(&to_type);
}

static void apply_to_model(player *p, const operation *o) {
    bool reaches_all = o->action >= ALLREDUCE && o->action != REDUCE;
    if (o->action == BCAST ? o->from == p->me : !reaches_all && o->to != p->me) return;
    bool is_reduction = o->action >= ALLREDUCE && o->action != BCAST;
    int first = is_reduction ? 0 : o->from, last = o->action == SCAN ? p->me : is_reduction ? ranks - 1 : o->from;
    for (int i = 0; i < o->source.blocks * o->source.block; i++) {
        word *target = &p->models[o->target.kind][place_of(o->target, i) - HALF];
        if (o->action != ACCUMULATE) *target = 0;
        for (int owner = first; owner <= last; owner++) *target ^= source_of(p, owner, o->source.kind)[place_of(o->source, i)];
    }
}

/* Its length varies, so that the runtime gives out both old addresses and new ones. */
static void renew_arena(player *p, memory_kind kind) {
    if (p->arenas[kind]) release(kind, p->arenas[kind]);
    /* The driver keeps caches of these two, which count as taken on the device. */
    const bool is_replaced = (kind == MANAGED || kind == POOL) && setting("FERRY_TEST_PLAIN_MEMORY", 0);
    p->arenas[kind] = allocate(is_replaced ? DEVICE : kind, 2 * HALF * sizeof(word) + below(p, 3) * MIB);
    upload(p->arenas[kind] + HALF, p->models[kind], HALF * sizeof(word));
}

static void close_communicator(player *p) {
    MPI_Win_free(&p->win);
    MPI_Comm_free(&p->comm);
}

static void open_communicator(player *p) {
    MPI_Comm_split(p->parent, 0, scramble(++p->state + rank) % 1000, &p->comm);
    MPI_Comm_rank(p->comm, &p->me);
    renew_arena(p, DEVICE);
    MPI_Win_create(p->arenas[DEVICE], 2 * HALF * sizeof(word), sizeof(word), MPI_INFO_NULL, p->comm, &p->win);
}

static void play_round(player *p) {
    STEP("seed %ld, round %ld", setting("FERRY_TEST_SEED", 1), p->rounds++);
    write_pattern((uint8_t *)p->sources, (SOURCES + MOST_RANKS * KINDS * SHIFT) * sizeof(word), ++p->state);
    for (memory_kind kind = 0; kind < KINDS; kind++) {
        if (kind != DEVICE && below(p, 8) == 0) renew_arena(p, kind);
        upload(p->arenas[kind], source_of(p, p->me, kind), SOURCES * sizeof(word));
        p->written[kind] = 0;
    }
    MPI_Request requests[2 * OPERATIONS_PER_ROUND];
    MPI_Win_fence(MPI_MODE_NOPRECEDE, p->win);
    for (int i = 0; i < OPERATIONS_PER_ROUND; i++) {
        operation o = draw_operation(p);
        start(p, &o, i, &requests[2 * i]);
        apply_to_model(p, &o);
    }
    MPI_Waitall(LENGTH(requests), requests, MPI_STATUSES_IGNORE);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, p->win);
    for (memory_kind kind = 0; kind < KINDS; kind++) {
        EXPECT_BYTES(p->arenas[kind] + HALF, p->models[kind], HALF * sizeof(word));
        EXPECT_BYTES(p->arenas[kind], source_of(p, p->me, kind), SOURCES * sizeof(word));
    }
}

/* Leaves no allocation, communicator or window behind, so that usage after any two laps can be compared. */
static void *play_lap(void *argument) {
    player *p = argument;
    for (memory_kind kind = 0; kind < KINDS; kind++)
        if (kind != DEVICE) renew_arena(p, kind);
    open_communicator(p);
    for (int round = 0; round < ROUNDS_PER_LAP; round++) {
        if (round > 0 && below(p, 3) == 0) close_communicator(p), open_communicator(p);
        play_round(p);
    }
    close_communicator(p);
    for (memory_kind kind = 0; kind < KINDS; kind++) release(kind, p->arenas[kind]), p->arenas[kind] = NULL;
    return NULL;
}

static void play_together(player players[THREADS]) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) EXPECT_EQ(pthread_create(&threads[i], NULL, play_lap, &players[i]), 0);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

/* Runs for FERRY_TEST_OPERATIONS, or else for FERRY_TEST_SECONDS. Pools and caches have the first quarter to fill. */
static void soak(void) {
    EXPECT(ranks <= MOST_RANKS);
    player players[THREADS];
    for (int i = 0; i < THREADS; i++) {
        players[i] = (player){.state = scramble(setting("FERRY_TEST_SEED", 1) * THREADS + i),
                              .sources = allocate(HOST, 2 * SOURCES * sizeof(word))};
        for (memory_kind kind = 0; kind < KINDS; kind++) players[i].models[kind] = filled(HOST, HALF * sizeof(word), kind);
        MPI_Comm_dup(WORLD, &players[i].parent);
    }
    long operations = 0, seconds = setting("FERRY_TEST_SECONDS", 0), quarters = 0;
    double began = MPI_Wtime();
    usage warm = {0};
    while (quarters < 4) {
        play_together(players);
        operations += THREADS * ROUNDS_PER_LAP * OPERATIONS_PER_ROUND;
        long due = seconds ? 4 * (MPI_Wtime() - began) / seconds : 4 * operations / setting("FERRY_TEST_OPERATIONS", 16000);
        MPI_Bcast(&due, 1, MPI_LONG, 0, WORLD);
        if (due <= quarters) continue;
        keep_house();
        usage now = measure_usage();
        if (++quarters == 1) warm = now;
        else print_growth((const char *[]){"half", "three_quarters", "growth"}[quarters - 2], warm, now);
        fflush(stdout);
    }
    if (rank == 0) printf("operations=%ld seconds=%.0f\n", operations, MPI_Wtime() - began);
    for (int i = 0; i < THREADS; i++) MPI_Comm_free(&players[i].parent);
}

CASES(CASE_WITH(soak, THREADED))
