/* Windows of every flavour, and epochs of every kind. */
#pragma once
#include "harness.h"

typedef enum { CREATED, DYNAMIC, ALLOCATED, SHARED, FLAVOURS } flavour;
typedef enum { FENCE, PSCW, LOCK, LOCK_ALL, EPOCH_KINDS } epoch_kind;
enum { MOST_RANKS = 8 };

/* Its displacement unit is a byte. */
typedef struct {
    MPI_Win win;
    flavour flavour;
    memory_kind kind;
    uint8_t *base;
    /* The displacement of each rank's first byte. */
    MPI_Aint start[MOST_RANKS];
} window;

/* The kind of memory counts only where the application brings it, and may differ between ranks. */
static inline window open_window(flavour flavour, memory_kind kind, size_t bytes) {
    window w = {.flavour = flavour, .kind = kind};
    if (flavour == ALLOCATED) MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, WORLD, &w.base, &w.win);
    else if (flavour == SHARED) MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, WORLD, &w.base, &w.win);
    else w.base = allocate(kind, bytes);
    if (flavour == CREATED) MPI_Win_create(w.base, bytes, 1, MPI_INFO_NULL, WORLD, &w.win);
    if (flavour == DYNAMIC) {
        MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &w.win);
        MPI_Win_attach(w.win, w.base, bytes);
        MPI_Allgather(&w.base, 1, MPI_AINT, w.start, 1, MPI_AINT, WORLD);
    }
    return w;
}

static inline void close_window(window *w) {
    MPI_Barrier(WORLD);
    if (w->flavour == DYNAMIC) MPI_Win_detach(w->win, w->base);
    MPI_Win_free(&w->win);
    if (w->flavour <= DYNAMIC) release(w->kind, w->base);
}

/* Every rank opens an epoch on the next, once all have written their windows. */
static inline void open_epoch(epoch_kind kind, MPI_Win win) {
    MPI_Barrier(WORLD);
    if (kind == FENCE) MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
    if (kind == LOCK) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, win);
    if (kind == LOCK_ALL) MPI_Win_lock_all(0, win);
    if (kind == PSCW) {
        MPI_Group all, origin, target;
        MPI_Win_get_group(win, &all);
        MPI_Group_incl(all, 1, &previous, &origin);
        MPI_Group_incl(all, 1, &next, &target);
        MPI_Win_post(origin, 0, win);
        MPI_Win_start(target, 0, win);
        MPI_Group_free(&all), MPI_Group_free(&origin), MPI_Group_free(&target);
    }
}

/* Afterwards a rank's buffers and its own window hold the results. Only a passive target needs a barrier for that. */
static inline void close_epoch(epoch_kind kind, MPI_Win win) {
    if (kind == FENCE) MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    if (kind == LOCK) MPI_Win_unlock(next, win);
    if (kind == LOCK_ALL) MPI_Win_unlock_all(win);
    if (kind >= LOCK) MPI_Barrier(WORLD);
    if (kind == PSCW) {
        MPI_Win_complete(win);
        for (int has_ended = 0; !has_ended;) MPI_Win_test(win, &has_ended);
    }
}

static inline int error_class(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}
