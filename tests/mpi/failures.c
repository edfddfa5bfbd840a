/* Fails ferry's runtime calls one at a time, on the emulator. Wrong data and hangs fail the program, and an MPI error
 * ends the job as usual.
 *
 * Each attempt fails the first call whose call site has not had its turn, and then resets the device, so that ferry starts
 * afresh. The sites are kept in the file FERRY_TEST_SITES, from which the next job goes on. */
#include "usage.h"
#include "window.h"

#include <execinfo.h>

enum { SMALL = 60, LARGE = 20000, UNTOUCHED = -1, MOST_SITES = 1 << 16, MOST_FRAMES = 64 };
typedef enum { ONCE, FROM_THEN_ON, DURATIONS } duration;

static struct {
    FILE *file;
    uint64_t tried[MOST_SITES];
    int count;
    /* Counts scenes, then durations, then the rank that suffers. */
    int turn;
    /* A site is a function in a turn, with so many of its callers. */
    int depth;
} sites;

/* The application's own calls never fail. */
static bool is_in_mpi;
static const char *failed_function;

static int victim(void) { return sites.turn % 2; }
static duration duration_of_turn(void) { return sites.turn / 2 % DURATIONS; }

static uint64_t site_of(const char *function) {
    uint64_t site = scramble(sites.turn);
    for (const char *letter = function; *letter; letter++) site = scramble(site + *letter);
    void *frames[MOST_FRAMES];
    /* Only the offset within a page is the same in the next job. */
    for (int i = sites.depth ? backtrace(frames, sites.depth) : 0; i-- > 0;) site = scramble(site + (uintptr_t)frames[i] % 4096);
    return site;
}

/* FERRY_TEST_SPARED has a space on each side of a name. */
static bool is_spared(const char *function) {
    char word[64];
    snprintf(word, sizeof word, " %s ", function);
    return getenv("FERRY_TEST_SPARED") && strstr(getenv("FERRY_TEST_SPARED"), word);
}

static bool should_fail(const char *function) {
    if (!is_in_mpi || rank != victim()) return false;
    if (failed_function) return duration_of_turn() == FROM_THEN_ON && !strcmp(function, failed_function);
    if (is_spared(function)) return false;
    uint64_t site = site_of(function);
    for (int i = 0; i < sites.count; i++)
        if (sites.tried[i] == site) return false;
    EXPECT(sites.count < MOST_SITES);
    sites.tried[sites.count++] = site;
    failed_function = strdup(function);
    fprintf(sites.file, "%d %lx %s\n", sites.turn, site, function);
    fflush(sites.file);
    return true;
}

static void load_sites(void) {
    sites.file = fopen(getenv("FERRY_TEST_SITES"), "a+");
    sites.depth = setting("FERRY_TEST_DEPTH", 0);
    EXPECT(sites.file && sites.depth <= MOST_FRAMES);
    while (fscanf(sites.file, "%d %lx %*s", &sites.turn, &sites.tried[sites.count]) == 2) sites.count++;
    MPI_Barrier(WORLD);
    intercept_gpu_calls(should_fail);
}

#define IN_MPI(...) (is_in_mpi = true, __VA_ARGS__, is_in_mpi = false)

/* Rank 0 sends, is the root, or is the origin. */
typedef struct scene {
    void (*play)(const struct scene *);
    memory_kind kinds[2];
    int count;
    bool is_scattered;
} scene;

/* Takes `count` of twice as many ints, at distances that need a table. */
static bool is_taken(const scene *s, int i) { return s->is_scattered ? (scramble(i / 2) ^ i) & 1 : i < s->count; }

static MPI_Datatype type_of(const scene *s) {
    int *places = allocate(HOST, s->count * sizeof(int)), taken = 0;
    for (int i = 0; i < 2 * s->count; i++)
        if (is_taken(s, i)) places[taken++] = i;
    MPI_Datatype type;
    if (s->is_scattered) MPI_Type_create_indexed_block(taken, 1, places, MPI_INT, &type);
    else MPI_Type_contiguous(taken, MPI_INT, &type);
    MPI_Type_commit(&type);
    free(places);
    return type;
}

/* The ints that the scene takes are `first + i * step`, and the others `rest`. */
static void expect_taken(const scene *s, const int *data, int first, int step, int rest) {
    int *expected = sequence(HOST, 2 * s->count, first, step);
    for (int i = 0; i < 2 * s->count; i++)
        if (!is_taken(s, i)) expected[i] = rest;
    EXPECT_BYTES(data, expected, 2 * s->count * sizeof(int));
    free(expected);
}

static int *own_buffer(const scene *s, int first, int step) { return sequence(s->kinds[rank], 2 * s->count, first, step); }

/* The second message meets what the failure has left. */
static void transfer(const scene *s) {
    MPI_Datatype type = type_of(s);
    for (int round = 0; round < 2; round++) {
        int *data = own_buffer(s, rank ? UNTOUCHED : round, !rank);
        IN_MPI(rank ? MPI_Recv(data, 1, type, 0, 0, WORLD, MPI_STATUS_IGNORE) : MPI_Send(data, 1, type, 1, 0, WORLD));
        if (rank) expect_taken(s, data, round, 1, UNTOUCHED);
        release(s->kinds[rank], data);
    }
    MPI_Type_free(&type);
}

static void reduction(const scene *s) {
    int *terms = own_buffer(s, rank, 1), *sums = own_buffer(s, UNTOUCHED, 0);
    IN_MPI(MPI_Allreduce(terms, sums, s->count, MPI_INT, MPI_SUM, WORLD));
    expect_taken(s, sums, 1, 2, UNTOUCHED);
    MPI_Request request;
    IN_MPI(MPI_Iallreduce(MPI_IN_PLACE, sums, s->count, MPI_INT, MPI_SUM, WORLD, &request), MPI_Wait(&request, MPI_STATUS_IGNORE));
    expect_taken(s, sums, 2, 4, UNTOUCHED);
    IN_MPI(MPI_Bcast(rank ? sums : terms, s->count, MPI_INT, 0, WORLD));
    if (rank) expect_taken(s, sums, 0, 1, UNTOUCHED);
    release(s->kinds[rank], terms), release(s->kinds[rank], sums);
}

static void one_sided(const scene *s) {
    int *data = own_buffer(s, rank ? UNTOUCHED : 5, !rank), *fetched = own_buffer(s, UNTOUCHED, 0);
    MPI_Datatype type = type_of(s);
    MPI_Win win;
    is_in_mpi = true;
    MPI_Win_create(data, 2 * s->count * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &win);
    MPI_Win_fence(0, win);
    if (rank == 0) MPI_Put(data, 1, type, 1, 0, 1, type, win);
    MPI_Win_fence(0, win);
    if (rank == 0) MPI_Accumulate(data, 1, type, 1, 0, 1, type, MPI_SUM, win);
    MPI_Win_fence(0, win);
    if (rank == 0) MPI_Get(fetched, 1, type, 1, 0, 1, type, win);
    MPI_Win_fence(0, win);
    MPI_Win_free(&win);
    is_in_mpi = false;
    expect_taken(s, rank ? data : fetched, 10, 2, UNTOUCHED);
    MPI_Type_free(&type);
    release(s->kinds[rank], data), release(s->kinds[rank], fetched);
}

/* Returns whether a call was failed. */
static bool attempt(const scene *s) {
    STEP("turn %d, after %d sites", sites.turn, sites.count);
    failed_function = NULL;
    s->play(s);
    bool has_failed = failed_function;
    MPI_Bcast(&has_failed, 1, MPI_C_BOOL, victim(), WORLD);
    MPI_Barrier(WORLD);
    GPU(DeviceReset);
    MPI_Barrier(WORLD);
    return has_failed;
}

static void sweep(const scene *scenes, int count) {
    load_sites();
    for (; sites.turn < count * 2 * DURATIONS; sites.turn++)
        while (attempt(&scenes[sites.turn / (2 * DURATIONS)])) continue;
}
#define SWEEP(...) sweep((const scene[]){__VA_ARGS__}, LENGTH(((const scene[]){__VA_ARGS__})))

static void transfers(void) {
    SWEEP({transfer, {DEVICE, DEVICE}, LARGE, false}, {transfer, {DEVICE, DEVICE}, SMALL, false},
          {transfer, {DEVICE, DEVICE}, LARGE, true}, {transfer, {POOL, POOL}, LARGE, false},
          {transfer, {HOST, DEVICE}, LARGE, false}, {transfer, {HOST, DEVICE}, SMALL, true},
          {transfer, {DEVICE, HOST}, LARGE, false}, {transfer, {DEVICE, HOST}, LARGE, true});
}

static void reductions(void) {
    SWEEP({reduction, {DEVICE, DEVICE}, LARGE, false}, {reduction, {DEVICE, HOST}, LARGE, false});
}

static void windows(void) {
    SWEEP({one_sided, {DEVICE, DEVICE}, LARGE, false}, {one_sided, {DEVICE, DEVICE}, SMALL, true},
          {one_sided, {HOST, POOL}, SMALL, false}, {one_sided, {DEVICE, HOST}, SMALL, false});
}

CASES(CASE_WITH(transfers, LATE_RUNTIME), CASE_WITH(reductions, LATE_RUNTIME), CASE_WITH(windows, LATE_RUNTIME))
