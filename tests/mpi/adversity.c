/* Ranks that are killed, that are short of something, or whose shared memory is overwritten. */
#include "usage.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { COUNT = 30000, BYTES = COUNT * sizeof(int), MOST_SEGMENTS = 64 };

typedef struct {
    uint64_t *words;
    int id;
    struct shmid_ds status;
} segment;

/* The System V segments that this rank has attached. */
static int find_segments(segment found[MOST_SEGMENTS]) {
    FILE *maps = fopen("/proc/self/maps", "r");
    EXPECT(maps);
    int count = 0;
    for (char line[4096]; fgets(line, sizeof line, maps) && count < MOST_SEGMENTS;) {
        segment *s = &found[count];
        if (!strstr(line, "/SYSV") || sscanf(line, "%p-%*x %*s %*x %*s %d", (void **)&s->words, &s->id) != 2) continue;
        EXPECT_EQ(shmctl(s->id, IPC_STAT, &s->status), 0);
        count++;
    }
    fclose(maps);
    return count;
}

/* Messages by every route, a reduction and a window, between buffers that exist already. */
static void traffic_between(int *out, int *in) {
    shift_ring(out, in, 100);
    shift_ring(out, in, BYTES);
    int *terms = sequence(HOST, COUNT, rank, 1), *expected = sequence(HOST, COUNT, previous, 1);
    upload(out, terms, BYTES);
    MPI_Allreduce(out, in, COUNT, MPI_INT, MPI_SUM, WORLD);
    int sum_of_ranks = ranks * (ranks - 1) / 2;
    EXPECT_SEQUENCE(in, COUNT, sum_of_ranks, ranks);

    MPI_Datatype evens;
    MPI_Type_vector(100, 1, 2, MPI_INT, &evens);
    MPI_Type_commit(&evens);
    MPI_Sendrecv(out, 1, evens, next, 0, in, 100, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    EXPECT_SEQUENCE(in, 100, previous, 2);
    MPI_Type_free(&evens);

    MPI_Sendrecv(terms, COUNT, MPI_INT, next, 0, in, COUNT, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    EXPECT_BYTES(in, expected, BYTES);
    free(terms), free(expected);
}

static void accesses_between(int *out, int *in, MPI_Win win) {
    MPI_Win_fence(0, win);
    MPI_Put(out, COUNT, MPI_INT, next, 0, COUNT, MPI_INT, win);
    MPI_Win_fence(0, win);
    MPI_Accumulate(out, COUNT, MPI_INT, next, 0, COUNT, MPI_INT, MPI_SUM, win);
    MPI_Win_fence(0, win);
    EXPECT_SEQUENCE(in, COUNT, 2 * previous, 2);
}

/* `deprive` runs once the program has what it needs for itself. */
static void traffic_after(void (*deprive)(void)) {
    int *out = allocate(DEVICE, BYTES), *in = allocate(DEVICE, BYTES);
    MPI_Barrier(WORLD);
    if (deprive) deprive();
    MPI_Barrier(WORLD);
    traffic_between(out, in);
    MPI_Win win;
    MPI_Win_create(in, BYTES, sizeof(int), MPI_INFO_NULL, WORLD, &win);
    accesses_between(out, in, win);
    MPI_Win_free(&win);
}

static void traffic(void) { traffic_after(NULL); }

static void take_all_device_memory(void) {
    void *memory;
    for (size_t bytes = 64 * GIB; bytes > 0; bytes /= 2)
        while (GPU_STATUS(Malloc, &memory, bytes) == 0) continue;
    GPU_STATUS(GetLastError);
}
static void device_is_full(void) { traffic_after(take_all_device_memory); }

/* Leaves the last rank enough for Open MPI's windows and the emulator's threads, and no room for a segment. */
static void limit_address_space(void) {
    long pages;
    FILE *sizes = fopen("/proc/self/statm", "r");
    EXPECT(sizes && fscanf(sizes, "%ld", &pages) == 1);
    fclose(sizes);
    rlim_t limit = pages * sysconf(_SC_PAGESIZE) + 400 * MIB;
    if (rank == ranks - 1) EXPECT_EQ(setrlimit(RLIMIT_AS, &(struct rlimit){limit, limit}), 0);
}
static void address_space_is_short(void) { traffic_after(limit_address_space); }

/* ob1 registers its callbacks again for each intercommunicator, while the last rank is declining rank 0's requests-to-send. */
static void declined_while_meeting_peers(void) {
    enum { MESSAGES = 3000, INTERCOMMS = 2000 };
    int *data = rank == 0 ? sequence(DEVICE, MESSAGES, 0, 1) : allocate(DEVICE, MESSAGES * sizeof(int));
    MPI_Request requests[MESSAGES];
    limit_address_space();
    for (int i = 0; rank == 0 && i < MESSAGES; i++) MPI_Issend(data + i, 1, MPI_INT, 2, 0, WORLD, &requests[i]);
    for (int i = 0; rank == 2 && i < MESSAGES; i++, usleep(100))
        MPI_Recv(data + i, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; rank < 2 && i < INTERCOMMS; i++) {
        MPI_Comm inter;
        MPI_Intercomm_create(MPI_COMM_SELF, 0, WORLD, !rank, 1, &inter);
        MPI_Comm_free(&inter);
    }
    if (rank == 0) MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE);
    if (rank == 2) EXPECT_SEQUENCE(data, MESSAGES, 0, 1);
}

static void filter_system_calls(int call, unsigned verdict, unsigned verdict_on_others) {
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1), BPF_STMT(BPF_RET | BPF_K, verdict),
                                  BPF_STMT(BPF_RET | BPF_K, verdict_on_others)};
    EXPECT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    EXPECT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, (&(struct sock_fprog){LENGTH(rules), rules})), 0);
}

/* Every message asks where its buffer is. The child dies of any system call but its exit. */
static void buffers_are_placed_without_a_system_call(void) {
    static int elsewhere[1];
    int *on_heap = sequence(HOST, 1, 7, 0), on_stack = 0, status;
    shift_ring_between(DEVICE, DEVICE, 8);
    const pid_t child = fork();
    if (child == 0) {
        MPI_Pack(on_heap, 1, MPI_INT, &(int){0}, sizeof(int), &(int){0}, WORLD);
        filter_system_calls(SYS_exit_group, SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS);
        MPI_Pack(on_heap, 1, MPI_INT, elsewhere, sizeof(int), &(int){0}, WORLD);
        MPI_Unpack(elsewhere, sizeof(int), &(int){0}, &on_stack, 1, MPI_INT, WORLD);
        _exit(on_stack);
    }
    EXPECT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, W_EXITCODE(7, 0));
}

/* As in a container whose profile forbids the call. */
static void others_memory_cannot_be_read(void) {
    filter_system_calls(SYS_process_vm_readv, SECCOMP_RET_ERRNO | EPERM, SECCOMP_RET_ALLOW);
    for (int round = 0; round < 3; round++) shift_ring_between(DEVICE, DEVICE, MIB);
}

/* Open MPI needs a descriptor to make a window, so that comes first. */
static void no_descriptor_is_left(void) {
    int *out = allocate(DEVICE, BYTES), *in = allocate(DEVICE, BYTES);
    MPI_Win win;
    MPI_Win_create(in, BYTES, sizeof(int), MPI_INFO_NULL, WORLD, &win);
    struct rlimit usual;
    EXPECT_EQ(getrlimit(RLIMIT_NOFILE, &usual), 0);
    EXPECT_EQ(setrlimit(RLIMIT_NOFILE, &(struct rlimit){setting("FERRY_TEST_DESCRIPTORS", 64), usual.rlim_max}), 0);
    int taken[256], count = 0;
    while (count < LENGTH(taken) && (taken[count] = open("/dev/null", O_RDONLY)) >= 0) count++;
    EXPECT(count < LENGTH(taken));
    traffic_between(out, in);
    accesses_between(out, in, win);
    while (count > 0) close(taken[--count]);
    EXPECT_EQ(setrlimit(RLIMIT_NOFILE, &usual), 0);
    MPI_Win_free(&win);
}

/* Prints each segment of each rank, once it has been found closed to others and marked for removal. */
static void segments_are_private(void) {
    traffic();
    segment segments[MOST_SEGMENTS];
    for (int i = find_segments(segments); i-- > 0;) {
        EXPECT_EQ(segments[i].status.shm_perm.mode, SHM_DEST | 0600);
        printf("process %d segment %d of %d\n", getpid(), segments[i].id, segments[i].status.shm_cpid);
    }
    fflush(stdout);
    MPI_Barrier(WORLD);
}

/* Goes on while the job that FERRY_TEST_MEETING is shared with has not got here too. */
static void beside_another_job(void) {
    traffic();
    FILE *meeting = fopen(getenv("FERRY_TEST_MEETING"), "a");
    EXPECT(meeting);
    if (rank == 0) fputc('.', meeting), fflush(meeting);
    for (long arrived = 0; arrived < 2; MPI_Bcast(&arrived, 1, MPI_LONG, 0, WORLD)) {
        shift_ring_between(DEVICE, DEVICE, BYTES);
        fseek(meeting, 0, SEEK_END);
        arrived = ftell(meeting);
    }
    fclose(meeting);
    segments_are_private();
}

/* The last rank dies with copies under way in both directions, while the others wait for it in a reduction. */
static void one_is_killed(void) {
    segments_are_private();
    char *out = allocate(DEVICE, 8 * MIB), *in = allocate(DEVICE, 8 * MIB);
    MPI_Win win;
    MPI_Win_create(in, 8 * MIB, 1, MPI_INFO_NULL, WORLD, &win);
    MPI_Request requests[16];
    for (int i = 0; i < 8; i++) {
        MPI_Irecv(in + i * MIB, MIB, MPI_BYTE, previous, 0, WORLD, &requests[2 * i]);
        MPI_Isend(out + i * MIB, MIB, MPI_BYTE, next, 0, WORLD, &requests[2 * i + 1]);
    }
    MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
    if (rank == ranks - 1) raise(SIGKILL);
    MPI_Waitall(LENGTH(requests), requests, MPI_STATUSES_IGNORE);
    MPI_Allreduce(out, in, COUNT, MPI_INT, MPI_SUM, WORLD);
}

/* The word of this rank's own segments that holds an address which no earlier message had. */
static uint64_t *find_word(const void *address) {
    segment segments[MOST_SEGMENTS];
    for (int i = find_segments(segments); i-- > 0;) {
        size_t bytes = segments[i].status.shm_segsz < 8 * MIB ? segments[i].status.shm_segsz : 8 * MIB;
        if (segments[i].status.shm_cpid != getpid()) continue;
        uint64_t *word = memmem(segments[i].words, bytes, &address, sizeof address);
        if (word) return word;
    }
    FAIL("no segment holds %p", address);
}

/* Rank 0 overwrites a word of a pending send's description, as a stray store would. The data may then be wrong, but no
 * copy may leave an allocation, which the emulator would end the job for, or touch what lies around the receive. */
static void overwrite(MPI_Datatype type, int word, uint64_t added) {
    enum { SENT = 64, GUARD = 64, UNTOUCHED = 9 };
    static int unique;
    STEP("word %d plus %#lx", word, added);
    int *data = sequence(DEVICE, 4 * KIB, rank ? UNTOUCHED : 0, !rank), *start = data + GUARD + ++unique % 2048;
    MPI_Request request;
    if (rank == 0) {
        MPI_Issend(start, 1, type, 1, 0, WORLD, &request);
        uint64_t *address = find_word(start);
        address[word] += added;
        /* An allocation that claims to be longer, with the data in the part that is not there. */
        if (word == 3 && added < GIB) address[0] += added;
    }
    MPI_Barrier(WORLD);
    if (rank == 1) MPI_Irecv(start, SENT, MPI_INT, 0, 0, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 1) {
        EXPECT_SEQUENCE(start - GUARD, GUARD, UNTOUCHED, 0);
        EXPECT_SEQUENCE(start + SENT, GUARD, UNTOUCHED, 0);
    }
    MPI_Barrier(WORLD);
    release(DEVICE, data);
}

static void descriptions_are_overwritten(void) {
    /* From the owner, just before the address, to the end of the layout. */
    enum { PLAIN_WORDS = 14, ALL_WORDS = 66 };
    MPI_Datatype types[3];
    MPI_Type_contiguous(64, MPI_INT, &types[0]);
    MPI_Type_vector(32, 2, 3, MPI_INT, &types[1]);
    MPI_Type_create_indexed_block(4, 16, (int[]){0, 17, 40, 99}, MPI_INT, &types[2]);
    for (int i = 0; i < LENGTH(types); i++) {
        MPI_Type_commit(&types[i]);
        for (int word = -1; word < (i ? ALL_WORDS : PLAIN_WORDS); word++) {
            overwrite(types[i], word, 64 * MIB);
            overwrite(types[i], word, -(64 * MIB));
        }
    }
}

/* No further device message follows the free. Needs the device to itself. */
static void freed_memory_is_soon_free(void) {
    shift_ring_between(DEVICE, DEVICE, MIB);
    keep_house();
    long idle = device_bytes_taken();
    void *data = allocate(DEVICE, 256 * MIB);
    shift_ring(data, (char *)data + MIB, MIB);
    release(DEVICE, data);
    keep_house();
    EXPECT(device_bytes_taken() < idle + (long)(64 * MIB));
}

/* A fault for valgrind to find. */
static void freed_buffer_is_reduced(void) {
    traffic();
    void *volatile freed = calloc(1, 64);
    free(freed);
    MPI_Allreduce(freed, allocate(DEVICE, 64), 64, MPI_BYTE, MPI_BOR, WORLD);
}

CASES(CASE(traffic), CASE(device_is_full), CASE(address_space_is_short), CASE(no_descriptor_is_left), CASE(beside_another_job),
      CASE(one_is_killed), CASE(descriptions_are_overwritten), CASE(freed_memory_is_soon_free),
      CASE(freed_buffer_is_reduced), CASE(others_memory_cannot_be_read), CASE(declined_while_meeting_peers),
      CASE(buffers_are_placed_without_a_system_call))
