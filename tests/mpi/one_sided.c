/* One-sided communication with device memory in the window, at the origin, or both. */
#include "window.h"

#include <sys/resource.h>

/* Every operation, in every kind of epoch, each on its own stretch of the next rank's window. */
static void every_operation(window *w, memory_kind own, int count) {
    enum { PUT, GET, SUM, FETCH_MAX, READ, REPLACE, ATOMICS, STRETCHES };
    for (epoch_kind epoch = 0; epoch < EPOCH_KINDS; epoch++) {
        STEP("flavour %d in %s memory, %s buffers, epoch %d", w->flavour, kind_name(w->kind), kind_name(own), epoch);
        int *base = (int *)w->base, first = 1000 * epoch, mine = first + rank, theirs = first + next;
        int *initial = sequence(HOST, count, mine, 2), *out = sequence(own, count, mine + 100000, 3);
        int *in = sequence(own, 4 * count, -1, 0), *expected = sequence(own, 2, theirs + 2, 1);
        MPI_Aint at[STRETCHES];
        for (int i = 0; i < STRETCHES; i++) {
            upload(base + i * count, initial, count * sizeof(int));
            at[i] = w->start[next] + i * count * sizeof(int);
        }
        MPI_Request requests[4];
        MPI_Datatype t = MPI_INT;
        open_epoch(epoch, w->win);
        if (epoch == LOCK_ALL) {
            MPI_Rput(out, count, t, next, at[PUT], count, t, w->win, requests);
            MPI_Rget(in, count, t, next, at[GET], count, t, w->win, requests + 1);
            MPI_Raccumulate(out, count, t, next, at[SUM], count, t, MPI_SUM, w->win, requests + 2);
            MPI_Rget_accumulate(out, count, t, in + count, count, t, next, at[FETCH_MAX], count, t, MPI_MAX, w->win,
                                requests + 3);
            MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
            EXPECT_SEQUENCE(in, count, theirs, 2);
            EXPECT_SEQUENCE(in + count, count, theirs, 2);
        } else {
            MPI_Put(out, count, t, next, at[PUT], count, t, w->win);
            MPI_Get(in, count, t, next, at[GET], count, t, w->win);
            MPI_Accumulate(out, count, t, next, at[SUM], count, t, MPI_SUM, w->win);
            MPI_Get_accumulate(out, count, t, in + count, count, t, next, at[FETCH_MAX], count, t, MPI_MAX, w->win);
        }
        MPI_Get_accumulate(NULL, 0, t, in + 2 * count, count, t, next, at[READ], count, t, MPI_NO_OP, w->win);
        MPI_Accumulate(out, count, t, next, at[REPLACE], count, t, MPI_REPLACE, w->win);
        int *fetched = in + 3 * count;
        MPI_Fetch_and_op(out, fetched, t, next, at[ATOMICS], MPI_SUM, w->win);
        MPI_Compare_and_swap(out, expected, fetched + 1, t, next, at[ATOMICS] + sizeof(int), w->win);
        MPI_Compare_and_swap(out, expected + 1, fetched + 2, t, next, at[ATOMICS] + 2 * sizeof(int), w->win);
        if (epoch >= LOCK) {
            (epoch == LOCK ? MPI_Win_flush : MPI_Win_flush_local)(next, w->win);
            EXPECT_SEQUENCE(in + 2 * count, count, theirs, 2);
            fill(out, count * sizeof(int), 0);
        }
        close_epoch(epoch, w->win);

        int sent = first + previous + 100000, atomics[] = {mine + sent, sent, mine + 4};
        for (int i = 0; i < 4; i++) EXPECT_SEQUENCE(in + i * count, i < 3 ? count : 3, theirs, 2);
        EXPECT_SEQUENCE(base + PUT * count, count, sent, 3);
        EXPECT_SEQUENCE(base + GET * count, count, mine, 2);
        EXPECT_SEQUENCE(base + SUM * count, count, mine + sent, 5);
        EXPECT_SEQUENCE(base + FETCH_MAX * count, count, sent, 3);
        EXPECT_SEQUENCE(base + READ * count, count, mine, 2);
        EXPECT_SEQUENCE(base + REPLACE * count, count, sent, 3);
        EXPECT_BYTES(base + ATOMICS * count, atomics, sizeof atomics);
        free(initial), release(own, out), release(own, in), release(own, expected);
    }
}

static void every_operation_on(flavour flavour, memory_kind kind, memory_kind own) {
    enum { LONG = 20001 };
    window w = open_window(flavour, kind, 7 * LONG * sizeof(int));
    every_operation(&w, own, 3);
    every_operation(&w, own, LONG);
    close_window(&w);
}

static void device_windows(void) {
    for (flavour flavour = CREATED; flavour <= DYNAMIC; flavour++)
        for (memory_kind own = HOST; own <= DEVICE; own++) every_operation_on(flavour, DEVICE, own);
}

static void mixed_windows(void) {
    every_operation_on(CREATED, rank % 2 ? DEVICE : HOST, DEVICE);
    every_operation_on(DYNAMIC, rank % 2 ? HOST : DEVICE, HOST);
}

static void unshareable_windows(void) {
    every_operation_on(CREATED, rank % 2 ? POOL : MANAGED, DEVICE);
    every_operation_on(DYNAMIC, POOL, MANAGED);
}

static void host_windows_with_device_buffers(void) {
    for (flavour flavour = 0; flavour < FLAVOURS; flavour++) every_operation_on(flavour, HOST, DEVICE);
}

static void host_only(void) {
    for (flavour flavour = 0; flavour < FLAVOURS; flavour++) every_operation_on(flavour, HOST, HOST);
}

/* 1 MiB each way in 2,048 operations, which is more than a queue holds. */
static void put_and_get(void) {
    enum { PIECE = 1024 };
    for (flavour flavour = CREATED; flavour <= DYNAMIC; flavour++) {
        window w = open_window(flavour, DEVICE, 2 * MIB);
        uint8_t *out = filled(DEVICE, MIB, rank), *in = filled(DEVICE, MIB, 99);
        fill(w.base + MIB, MIB, 10 + rank);
        open_epoch(LOCK, w.win);
        for (size_t at = 0; at < MIB; at += PIECE) {
            MPI_Put(out + at, PIECE, MPI_BYTE, next, w.start[next] + at, PIECE, MPI_BYTE, w.win);
            MPI_Get(in + at, PIECE, MPI_BYTE, next, w.start[next] + MIB + at, PIECE, MPI_BYTE, w.win);
        }
        close_epoch(LOCK, w.win);
        EXPECT_PATTERN(w.base, MIB, previous);
        EXPECT_PATTERN(in, MIB, 10 + next);
        release(DEVICE, out), release(DEVICE, in), close_window(&w);
    }
}

/* Rank 1 makes no MPI call until rank 0 has finished with its window. */
static void absent_target(void) {
    volatile int *is_done;
    window flag = open_window(SHARED, HOST, sizeof *is_done);
    MPI_Aint bytes;
    int unit;
    MPI_Win_shared_query(flag.win, 0, &bytes, &unit, &is_done);
    for (flavour flavour = CREATED; flavour <= DYNAMIC; flavour++) {
        window w = open_window(flavour, DEVICE, MIB);
        void *out = filled(DEVICE, MIB, flavour);
        if (rank == 0) *is_done = 0;
        MPI_Barrier(WORLD);
        if (rank == 0) {
            MPI_Win_lock(MPI_LOCK_SHARED, 1, MPI_MODE_NOCHECK, w.win);
            MPI_Put(out, MIB, MPI_BYTE, 1, w.start[1], MIB, MPI_BYTE, w.win);
            MPI_Win_unlock(1, w.win);
            *is_done = 1;
        }
        while (!*is_done) usleep(1000);
        if (rank == 1) EXPECT_PATTERN(w.base, MIB, flavour);
        release(DEVICE, out), close_window(&w);
    }
    close_window(&flag);
}

/* All ranks add to all of rank 0's window, which is longer than one piece of an accumulate. */
static void long_accumulate(void) {
    enum { COUNT = 2500001 };
    int *base = sequence(DEVICE, COUNT, 7, 0), *out = sequence(DEVICE, COUNT, rank, 1);
    MPI_Win win;
    MPI_Request request;
    MPI_Win_create(base, rank ? 0 : COUNT * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &win);
    open_epoch(LOCK_ALL, win);
    MPI_Raccumulate(out, COUNT, MPI_INT, 0, 0, COUNT, MPI_INT, MPI_SUM, win, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    fill(out, COUNT * sizeof(int), 0);
    close_epoch(LOCK_ALL, win);
    if (rank == 0) EXPECT_SEQUENCE(base, COUNT, 7 + ranks * (ranks - 1) / 2, ranks);
    MPI_Win_free(&win);
    release(DEVICE, base), release(DEVICE, out);
}

enum { THREADS = 2, INCREMENTS = 150 };

static void *increment_often(void *win) {
    long one = 1, values[INCREMENTS], sum = 0;
    for (int i = 0; i < INCREMENTS; i++) MPI_Fetch_and_op(&one, values + i, MPI_LONG, 0, 0, MPI_SUM, win);
    MPI_Win_flush(0, win);
    for (int i = 0; i < INCREMENTS; i++) {
        EXPECT(i == 0 || values[i] > values[i - 1]);
        sum += values[i];
    }
    return (void *)sum;
}

/* No value is fetched twice, and a thread's values ascend. Rank 0 polls the counter in its window. */
static void contended_counter(void) {
    window w = open_window(CREATED, DEVICE, sizeof(long));
    long sum = 0, counter = 0, all = ranks * THREADS * INCREMENTS;
    upload(w.base, &counter, sizeof counter);
    open_epoch(LOCK_ALL, w.win);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) pthread_create(threads + i, NULL, increment_often, w.win);
    for (int i = 0; i < THREADS; i++) {
        void *part;
        pthread_join(threads[i], &part);
        sum += (long)part;
    }
    while (rank == 0 && counter < all) {
        MPI_Win_sync(w.win);
        GPU(Memcpy, &counter, w.base, sizeof counter, GPU_COPY_INFERRED);
    }
    close_epoch(LOCK_ALL, w.win);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_LONG, MPI_SUM, WORLD);
    EXPECT_EQ(sum, all * (all - 1) / 2);
    close_window(&w);
}

/* A read and a write that are only right if the lock excludes the other ranks. */
static void exclusive_lock(void) {
    enum { ROUNDS = 20 };
    window w = open_window(CREATED, DEVICE, sizeof(int));
    int value = 0;
    upload(w.base, &value, sizeof value);
    MPI_Barrier(WORLD);
    for (int i = 0; i < ROUNDS; i++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
        MPI_Get(&value, 1, MPI_INT, 0, 0, 1, MPI_INT, w.win);
        MPI_Win_flush(0, w.win);
        value++;
        MPI_Put(&value, 1, MPI_INT, 0, 0, 1, MPI_INT, w.win);
        MPI_Win_unlock(0, w.win);
    }
    MPI_Barrier(WORLD);
    if (rank == 0) EXPECT_SEQUENCE((int *)w.base, 1, ROUNDS * ranks, 0);
    close_window(&w);
}

/* Within one epoch, memory is attached, written, detached and freed. Its address comes back as other memory. */
static void attachments_come_and_go(void) {
    window w = open_window(DYNAMIC, HOST, 64);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    open_epoch(LOCK_ALL, w.win);
    for (int round = 0; round < 6; round++) {
        memory_kind kind = round == 3 ? POOL : DEVICE;
        void *memory = filled(kind, MIB, 99), *out = filled(round % 2 ? DEVICE : HOST, MIB, round + rank);
        MPI_Aint there;
        EXPECT_EQ(MPI_Win_attach(w.win, memory, MIB), MPI_SUCCESS);
        EXPECT_EQ(error_class(MPI_Win_attach(w.win, (char *)memory + 1, 1)), MPI_ERR_RMA_ATTACH);
        MPI_Sendrecv(&memory, 1, MPI_AINT, previous, 0, &there, 1, MPI_AINT, next, 0, WORLD, MPI_STATUS_IGNORE);
        EXPECT_EQ(MPI_Put(out, MIB, MPI_BYTE, next, there, MIB, MPI_BYTE, w.win), MPI_SUCCESS);
        EXPECT_EQ(MPI_Put(out, 64, MPI_BYTE, next, w.start[next], 64, MPI_BYTE, w.win), MPI_SUCCESS);
        EXPECT_EQ(MPI_Win_flush_all(w.win), MPI_SUCCESS);
        MPI_Barrier(WORLD);
        EXPECT_PATTERN(memory, MIB, round + previous);
        EXPECT_PATTERN(w.base, 64, round + previous);
        EXPECT_EQ(MPI_Win_detach(w.win, memory), MPI_SUCCESS);
        MPI_Barrier(WORLD);
        EXPECT_EQ(error_class(MPI_Put(out, 1, MPI_BYTE, next, there, 1, MPI_BYTE, w.win)), MPI_ERR_RMA_RANGE);
        MPI_Barrier(WORLD);
        release(kind, memory), release(round % 2 ? DEVICE : HOST, out);
    }
    close_epoch(LOCK_ALL, w.win);
    close_window(&w);
}

static void mistakes(void) {
    enum { BYTES = 64 * 1024 };
    MPI_Datatype backwards;
    MPI_Type_vector(2, 1, -1, MPI_INT, &backwards);
    MPI_Type_commit(&backwards);
    for (flavour flavour = 0; flavour < FLAVOURS; flavour++) {
        STEP("flavour %d", flavour);
        window w = open_window(flavour, DEVICE, BYTES);
        void *own = filled(DEVICE, 64, 0);
        MPI_Aint first = w.start[next], last = first + BYTES - sizeof(int);
        MPI_Datatype t = MPI_INT;
        MPI_Request request;
        fill(w.base, BYTES, rank);
        MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
        if (flavour <= DYNAMIC) EXPECT_EQ(error_class(MPI_Put(own, 1, t, next, first, 1, t, w.win)), MPI_ERR_RMA_SYNC);
        open_epoch(LOCK, w.win);
        int codes[] = {
            MPI_Put(own, 2, t, next, last, 2, t, w.win),
            MPI_Put(own, 2, t, next, first, 1, backwards, w.win),
            MPI_Get(own, 1, t, next, last + 1, 1, t, w.win),
            MPI_Rget(own, 1, t, next, INTPTR_MAX / 2, 1, t, w.win, &request),
            MPI_Accumulate(own, 2, t, next, last, 2, t, MPI_SUM, w.win),
            MPI_Fetch_and_op(own, (int *)own + 1, t, next, last + 1, MPI_SUM, w.win),
        };
        for (int i = 0; i < LENGTH(codes); i++) EXPECT_EQ(error_class(codes[i]), MPI_ERR_RMA_RANGE);
        if (flavour <= DYNAMIC) {
            EXPECT_EQ(error_class(MPI_Put(own, 2, t, next, last, 1, t, w.win)), MPI_ERR_TRUNCATE);
            EXPECT_EQ(error_class(MPI_Get(own, 1, t, next, first, 2, t, w.win)), MPI_ERR_TRUNCATE);
            EXPECT_EQ(error_class(MPI_Put(NULL, 1, t, next, first, 1, t, w.win)), MPI_ERR_BUFFER);
        }
        EXPECT_EQ(MPI_Put(own, 0, t, next, last + sizeof(int), 0, t, w.win), MPI_SUCCESS);
        EXPECT_EQ(MPI_Get(own, 1, t, next, last, 1, t, w.win), MPI_SUCCESS);
        close_epoch(LOCK, w.win);
        uint8_t *theirs = new_pattern(BYTES, next);
        EXPECT_BYTES(own, theirs + BYTES - sizeof(int), sizeof(int));
        EXPECT_PATTERN(w.base, BYTES, rank);
        free(theirs), release(DEVICE, own), close_window(&w);
    }
    MPI_Type_free(&backwards);
}

/* The hint is true of what the application brings, though not of what the stock component is shown. */
static void same_size(void) {
    MPI_Info info;
    MPI_Win win;
    MPI_Info_create(&info);
    MPI_Info_set(info, "same_size", "true");
    memory_kind kind = rank % 2 ? DEVICE : HOST;
    void *base = filled(kind, KIB, 99), *out = filled(DEVICE, KIB, rank);
    MPI_Win_create(base, KIB, 1, info, WORLD, &win);
    open_epoch(FENCE, win);
    MPI_Put(out, KIB, MPI_BYTE, next, 0, KIB, MPI_BYTE, win);
    close_epoch(FENCE, win);
    EXPECT_PATTERN(base, KIB, previous);
    MPI_Win_free(&win), MPI_Info_free(&info), release(kind, base), release(DEVICE, out);
}

/* Rank 0 polls a flag in a window of host memory, which rank 1 sets once its accumulate into another has completed. */
static void polls_another_window(void) {
    window w = open_window(CREATED, DEVICE, sizeof(int)), flag = open_window(ALLOCATED, HOST, sizeof(int));
    int one = 1, seen = 0;
    upload(w.base, &seen, sizeof seen), upload(flag.base, &seen, sizeof seen);
    open_epoch(LOCK_ALL, w.win), open_epoch(LOCK_ALL, flag.win);
    if (rank == 1) {
        usleep(50000);
        MPI_Accumulate(&one, 1, MPI_INT, 0, 0, 1, MPI_INT, MPI_SUM, w.win);
        MPI_Win_flush(0, w.win);
        MPI_Accumulate(&one, 1, MPI_INT, 0, 0, 1, MPI_INT, MPI_SUM, flag.win);
    }
    while (!seen) {
        MPI_Fetch_and_op(NULL, &seen, MPI_INT, 0, 0, MPI_NO_OP, flag.win);
        MPI_Win_flush(0, flag.win);
    }
    close_epoch(LOCK_ALL, w.win), close_epoch(LOCK_ALL, flag.win);
    EXPECT_SEQUENCE((int *)w.base, 1, rank == 0, 0);
    close_window(&w), close_window(&flag);
}

static void add_one_late(window *w) {
    usleep(50000);
    static const int one = 1;
    MPI_Accumulate(&one, 1, MPI_INT, 0, w->start[0], 1, MPI_INT, MPI_SUM, w->win);
}

/* Rank 0 must serve rank 1's accumulate from inside MPI_Win_wait. */
static void target_waits_for_the_epoch(void) {
    for (flavour flavour = CREATED; flavour <= DYNAMIC; flavour++) {
        window w = open_window(flavour, DEVICE, sizeof(int));
        upload(w.base, &(int){0}, sizeof(int));
        open_epoch(PSCW, w.win);
        if (rank == 1) add_one_late(&w);
        MPI_Win_complete(w.win);
        MPI_Win_wait(w.win);
        EXPECT_SEQUENCE((int *)w.base, 1, rank == 0, 0);
        close_window(&w);
    }
}

/* The same from inside MPI_Win_lock, while rank 1 has the lock. */
static void target_waits_for_the_lock(void) {
    window w = open_window(CREATED, DEVICE, sizeof(int));
    upload(w.base, &(int){0}, sizeof(int));
    if (rank == 1) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
    MPI_Barrier(WORLD);
    if (rank == 1) add_one_late(&w);
    else MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
    EXPECT_SEQUENCE((int *)w.base, 1, rank == 0, 0);
    MPI_Win_unlock(0, w.win);
    close_window(&w);
}

/* A halo with no cells, as no elements and as one element of an empty type. */
static void nothing_to_move(void) {
    MPI_Datatype empty;
    MPI_Type_contiguous(0, MPI_INT, &empty);
    MPI_Type_commit(&empty);
    for (flavour flavour = CREATED; flavour <= DYNAMIC; flavour++) {
        window w = open_window(flavour, DEVICE, KIB);
        void *own = filled(DEVICE, KIB, 99);
        fill(w.base, KIB, rank);
        open_epoch(LOCK, w.win);
        for (int count = 0; count < 2; count++) {
            MPI_Datatype t = count ? empty : MPI_INT;
            MPI_Aint at = w.start[next] + 8;
            MPI_Request request;
            MPI_Put(own, count, t, next, at, count, t, w.win);
            MPI_Accumulate(own, count, t, next, at, count, t, MPI_SUM, w.win);
            MPI_Rget(own, count, t, next, at, count, t, w.win, &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        close_epoch(LOCK, w.win);
        EXPECT_PATTERN(w.base, KIB, rank);
        EXPECT_PATTERN(own, KIB, 99);
        release(DEVICE, own), close_window(&w);
    }
    MPI_Type_free(&empty);
}

static void *put_rank(void *argument) {
    window *w = argument;
    MPI_Put(&rank, 1, MPI_INT, 1, w->start[1], 1, MPI_INT, w->win);
    return NULL;
}

/* The origin has met no device memory yet, and the target has attached nothing else. Another thread ends the epoch. */
static void first_access_by_a_thread(void) {
    window w = {.base = (uint8_t *)sequence(DEVICE, 1, 99, 0)};
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &w.win);
    if (rank == 1) MPI_Win_attach(w.win, w.base, sizeof(int));
    MPI_Allgather(&w.base, 1, MPI_AINT, w.start, 1, MPI_AINT, WORLD);
    open_epoch(LOCK_ALL, w.win);
    pthread_t thread;
    if (rank == 0) pthread_create(&thread, NULL, put_rank, &w), pthread_join(thread, NULL);
    close_epoch(LOCK_ALL, w.win);
    MPI_Win_free(&w.win);
    if (rank == 1) EXPECT_SEQUENCE((int *)w.base, 1, 0, 0);
    release(DEVICE, w.base);
}

/* Programs forget to free windows, and MPI_Finalize must still return. */
static void never_freed(void) {
    for (flavour flavour = CREATED; flavour <= DYNAMIC; flavour++) {
        window w = open_window(flavour, DEVICE, KIB);
        void *out = filled(DEVICE, KIB, rank);
        open_epoch(FENCE, w.win);
        MPI_Accumulate(out, KIB, MPI_BYTE, next, w.start[next], KIB, MPI_BYTE, MPI_REPLACE, w.win);
        close_epoch(FENCE, w.win);
        EXPECT_PATTERN(w.base, KIB, previous);
    }
}

/* The test counts the instructions of each call. */
__attribute__((noipa)) void poll_for_nothing(void) {
    for (int i = 0; i < 1000; i++) MPI_Iprobe(rank, 0, WORLD, &(int){0}, MPI_STATUS_IGNORE);
}

/* Polls beside one window and then beside many, each of which has been an origin and a target. */
static void idle_windows(void) {
    window w[50];
    for (int i = 0; i < LENGTH(w); i++) {
        w[i] = open_window(CREATED, DEVICE, sizeof(int));
        open_epoch(FENCE, w[i].win);
        MPI_Accumulate(&rank, 1, MPI_INT, next, 0, 1, MPI_INT, MPI_REPLACE, w[i].win);
        close_epoch(FENCE, w[i].win);
        if (i == 0 || i == LENGTH(w) - 1) poll_for_nothing();
    }
    for (int i = 0; i < LENGTH(w); i++) close_window(w + i);
}

/* Rank 1 has no address space left for the operand of an accumulate with a result. The window stays usable. */
static void target_without_memory(void) {
    enum { COUNT = 24 * MIB, BYTES = COUNT * sizeof(int) };
    window w = open_window(CREATED, DEVICE, BYTES);
    int *buffers[] = {allocate(HOST, BYTES), allocate(DEVICE, BYTES)}, *in = allocate(HOST, BYTES), one = 1;
    upload(w.base, &(int){7}, sizeof(int));
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN), MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    shift_ring_between(DEVICE, DEVICE, MIB);
    struct rlimit usual;
    long pages;
    FILE *sizes = fopen("/proc/self/statm", "r");
    EXPECT(fscanf(sizes, "%ld", &pages) == 1 && !fclose(sizes) && !getrlimit(RLIMIT_AS, &usual));
    if (rank == 1) setrlimit(RLIMIT_AS, &(struct rlimit){pages * getpagesize() + BYTES / 4, usual.rlim_max});
    open_epoch(LOCK_ALL, w.win);
    for (int i = 0; i < LENGTH(buffers) && rank == 0; i++) {
        MPI_Get_accumulate(buffers[i], COUNT, MPI_INT, in, COUNT, MPI_INT, 1, 0, COUNT, MPI_INT, MPI_REPLACE, w.win);
        EXPECT_EQ(error_class(MPI_Win_flush(1, w.win)), MPI_ERR_NO_MEM);
        MPI_Request request;
        MPI_Rget_accumulate(buffers[i], COUNT, MPI_INT, in, COUNT, MPI_INT, 1, 0, COUNT, MPI_INT, MPI_SUM, w.win, &request);
        EXPECT_EQ(error_class(MPI_Wait(&request, MPI_STATUS_IGNORE)), MPI_ERR_NO_MEM);
        MPI_Fetch_and_op(&one, in, MPI_INT, 1, 0, MPI_SUM, w.win);
        EXPECT_EQ(MPI_Win_flush(1, w.win), MPI_SUCCESS);
        EXPECT_EQ(*in, 7 + i);
    }
    close_epoch(LOCK_ALL, w.win);
    setrlimit(RLIMIT_AS, &usual);
    release(HOST, buffers[0]), release(DEVICE, buffers[1]), release(HOST, in), close_window(&w);
}

CASES(CASE(device_windows), CASE(mixed_windows), CASE(unshareable_windows), CASE(host_windows_with_device_buffers),
      CASE(host_only), CASE(put_and_get), CASE(absent_target), CASE(long_accumulate),
      CASE_WITH(contended_counter, THREADED), CASE(exclusive_lock), CASE(attachments_come_and_go), CASE(mistakes),
      CASE(never_freed), CASE(same_size), CASE(polls_another_window),
      CASE(target_waits_for_the_epoch), CASE(target_waits_for_the_lock), CASE(nothing_to_move),
      CASE_WITH(first_access_by_a_thread, THREADED), CASE(idle_windows), CASE(target_without_memory))
