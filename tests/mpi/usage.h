/* What a rank holds of the machine. */
#pragma once
#include "harness.h"

#include <dirent.h>
#include <malloc.h>
#include <time.h>

typedef struct {
    /* Bytes: handed out by malloc, resident in System V segments, resident in all, and taken on the whole device. */
    long heap, segments, resident, device;
    long descriptors, mappings;
} usage;

static inline long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

static inline double seconds_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Collective. Stays in MPI for as long as ferry needs to notice frees, and its peers to hear of them. */
static inline void keep_house(void) {
    for (int turn = 0; turn < 4; turn++) {
        MPI_Barrier(WORLD);
        usleep(11000);
        for (int poll = 0; poll < 16; poll++) MPI_Iprobe(rank, 0, WORLD, &(int){0}, MPI_STATUS_IGNORE);
    }
}

static inline long device_bytes_taken(void) {
    size_t available, total;
    /* A pool gives freed memory back only at a synchronise. */
    GPU(DeviceSynchronize);
    MPI_Barrier(WORLD);
    GPU(MemGetInfo, &available, &total);
    MPI_Barrier(WORLD);
    return total - available;
}

/* Collective. */
static inline usage measure_usage(void) {
    struct mallinfo2 heap = mallinfo2();
    usage used = {.heap = heap.uordblks + heap.hblkhd, .device = device_bytes_taken()};
    DIR *descriptors = opendir("/proc/self/fd");
    FILE *maps = fopen("/proc/self/smaps", "r");
    EXPECT(descriptors && maps);
    while (readdir(descriptors)) used.descriptors++;
    bool is_segment = false;
    for (char line[4096]; fgets(line, sizeof line, maps);) {
        if (strchr("0123456789abcdef", line[0])) is_segment = strstr(line, "/SYSV"), used.mappings++;
        long resident = strncmp(line, "Rss:", 4) ? 0 : atol(line + 4) * KIB;
        used.resident += resident;
        used.segments += is_segment * resident;
    }
    closedir(descriptors);
    fclose(maps);
    return used;
}

/* Collective. Prints, as `name_heap=…` and so on, the most by which any rank's usage has grown. */
static inline void print_growth(const char *name, usage before, usage after) {
    static const char *const keys[] = {"heap", "segments", "resident", "device", "descriptors", "mappings"};
    long growth[] = {after.heap - before.heap,     after.segments - before.segments,       after.resident - before.resident,
                     after.device - before.device, after.descriptors - before.descriptors, after.mappings - before.mappings};
    MPI_Allreduce(MPI_IN_PLACE, growth, LENGTH(growth), MPI_LONG, MPI_MAX, WORLD);
    for (int i = 0; i < LENGTH(keys) && rank == 0; i++)
        printf("%s_%s=%ld%c", name, keys[i], growth[i], i + 1 < LENGTH(keys) ? ' ' : '\n');
}
