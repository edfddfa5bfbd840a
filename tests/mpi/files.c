/* MPI-IO on device buffers. A reference on the host goes through the same file with plain calls, and the two are compared. */
#include "types.h"

enum { INTS = 6000 };
enum { AT, AT_ALL, INDIVIDUAL, ALL, NONBLOCKING, NONBLOCKING_ALL, NONBLOCKING_AT, SPLIT_AT, SPLIT, WAYS };

/* The ranks' data is interleaved in runs of 100 ints. */
static MPI_File open_interleaved(void) {
    char name[64];
    int job = getpid();
    MPI_Bcast(&job, 1, MPI_INT, 0, WORLD);
    snprintf(name, sizeof name, "%s/ferry-test-%d", P_tmpdir, job);
    MPI_File file;
    const int mode = MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE;
    EXPECT_EQ(MPI_File_open(WORLD, name, mode, MPI_INFO_NULL, &file), MPI_SUCCESS);
    MPI_File_set_errhandler(file, MPI_ERRORS_ARE_FATAL);
    MPI_Datatype run = resized(column(1, 100, 100), 0, 100 * ranks * sizeof(int));
    MPI_File_set_view(file, 100 * rank * sizeof(int), MPI_INT, run, "native", MPI_INFO_NULL);
    MPI_Type_free(&run);
    return file;
}

static void expect_position(MPI_File file, int way, MPI_Offset bytes) {
    MPI_Offset ints;
    MPI_File_get_position(file, &ints);
    const bool has_offset = way == AT || way == AT_ALL || way == NONBLOCKING_AT || way == SPLIT_AT;
    EXPECT_EQ(ints, has_offset ? 0 : bytes / (MPI_Offset)sizeof(int));
}

#define TRANSFER(verb)                                                                                          \
    static void verb##_from_start(int way, MPI_File file, void *at, int count, MPI_Datatype type, MPI_Status *status) { \
        MPI_Request request = MPI_REQUEST_NULL;                                                                 \
        MPI_File_seek(file, 0, MPI_SEEK_SET);                                                                   \
        switch (way) {                                                                                          \
        case AT: MPI_File_##verb##_at(file, 0, at, count, type, status); break;                                 \
        case AT_ALL: MPI_File_##verb##_at_all(file, 0, at, count, type, status); break;                         \
        case INDIVIDUAL: MPI_File_##verb(file, at, count, type, status); break;                                 \
        case ALL: MPI_File_##verb##_all(file, at, count, type, status); break;                                  \
        case NONBLOCKING: MPI_File_i##verb(file, at, count, type, &request); break;                             \
        case NONBLOCKING_ALL: MPI_File_i##verb##_all(file, at, count, type, &request); break;                   \
        case NONBLOCKING_AT: MPI_File_i##verb##_at(file, 0, at, count, type, &request); break;                  \
        case SPLIT_AT:                                                                                          \
            MPI_File_##verb##_at_all_begin(file, 0, at, count, type);                                           \
            MPI_File_##verb##_at_all_end(file, at, status);                                                     \
            break;                                                                                              \
        default:                                                                                                \
            MPI_File_##verb##_all_begin(file, at, count, type);                                                 \
            MPI_File_##verb##_all_end(file, at, status);                                                        \
        }                                                                                                       \
        if (request != MPI_REQUEST_NULL) MPI_Wait(&request, status);                                            \
    }                                                                                                           \
    static void verb##_file(int way, MPI_File file, void *at, int count, MPI_Datatype type) {                   \
        MPI_Status status;                                                                                      \
        verb##_from_start(way, file, at, count, type, &status);                                                   \
        EXPECT_EQ(received_bytes(&status), count * size_of(type));                                              \
        expect_position(file, way, count * size_of(type));                                                      \
        MPI_File_sync(file);                                                                                    \
        MPI_Barrier(WORLD);                                                                                     \
    }
TRANSFER(read)
TRANSFER(write)

static void round_trips(int count, MPI_Datatype type) {
    MPI_File file = open_interleaved();
    for (int way = 0; way < WAYS; way++) {
        STEP("way %d", way);
        /* Open MPI's ROMIO crashes in these with any buffer. */
        if (way == NONBLOCKING_ALL && getenv("OMPI_MCA_io")) continue;
        checked_buffer out = with_reference(DEVICE, type, count, 10 * way + rank + 1), in = with_reference(DEVICE, type, count, 0);
        write_file(way, file, out.at, count, type);
        read_file(AT, file, in.reference_at, count, type);
        write_file(AT, file, out.reference_at, count, type);
        read_file(way, file, in.at, count, type);
        EXPECT_ALIKE(in);
        EXPECT_ALIKE(out);
    }
    MPI_File_close(&file);
}

static void plain(void) { round_trips(INTS, MPI_INT); }

static void strided(void) {
    MPI_Datatype type = column(INTS / 6, 3, 5);
    round_trips(2, type);
    MPI_Type_free(&type);
}

/* The address that MPI is given lies far outside the allocation, as MPI_BOTTOM does. */
static void displaced(void) {
    MPI_Datatype inner = scattered(INTS), type;
    MPI_Type_create_hindexed_block(1, 1, (MPI_Aint[]){(MPI_Aint)1 << 45}, inner, &type);
    round_trips(1, committed(type));
    MPI_Type_free(&type);
    MPI_Type_free(&inner);
}

static void shared_pointer(void) {
    MPI_File file = open_interleaved();
    MPI_File_set_view(file, 0, MPI_BYTE, MPI_BYTE, "native", MPI_INFO_NULL);
    MPI_Datatype type = scattered(INTS);
    checked_buffer out = with_reference(DEVICE, type, 1, rank + 1), in = with_reference(DEVICE, type, 1, 0);
    MPI_File_write_ordered(file, out.at, 1, type, MPI_STATUS_IGNORE);
    MPI_File_sync(file);
    MPI_File_seek_shared(file, 0, MPI_SEEK_SET);
    MPI_File_read_ordered(file, in.at, 1, type, MPI_STATUS_IGNORE);
    MPI_Sendrecv(out.reference_at, 1, type, 0, 0, in.reference_at, 1, type, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    EXPECT_ALIKE(in);
    EXPECT_ALIKE(out);
    MPI_Type_free(&type);
    MPI_File_close(&file);
}

static void external32(void) {
    MPI_File file = open_interleaved();
    MPI_File_set_view(file, rank * 100 * sizeof(int), MPI_INT, MPI_INT, "external32", MPI_INFO_NULL);
    MPI_Datatype type = column(10, 3, 5);
    checked_buffer out = with_reference(DEVICE, type, 2, rank + 1), in = with_reference(DEVICE, type, 2, 0);
    MPI_File_write_at(file, 0, out.at, 2, type, MPI_STATUS_IGNORE);
    MPI_File_read_at(file, 0, in.reference_at, 2, type, MPI_STATUS_IGNORE);
    MPI_File_write_at(file, 0, out.reference_at, 2, type, MPI_STATUS_IGNORE);
    MPI_File_read_at(file, 0, in.at, 2, type, MPI_STATUS_IGNORE);
    EXPECT_BYTES(in.reference, out.reference, 3 * sizeof(int));
    EXPECT_ALIKE(in);
    EXPECT_ALIKE(out);
    MPI_File_close(&file);
}

static MPI_Count bytes_read(int way, MPI_File file, void *at, int count, MPI_Datatype type) {
    MPI_Status status;
    read_from_start(way, file, at, count, type, &status);
    return received_bytes(&status);
}

/* ompio's non-blocking reads never end on a host buffer either, when they meet the end of the file. */
static void read_past_the_end(bool has_gaps) {
    static const int ways[] = {AT, AT_ALL, INDIVIDUAL, ALL};
    MPI_Datatype types[] = {MPI_INT, column(1, 3, 5), column(INTS / 3, 3, 5)};
    const int counts[] = {INTS, INTS / 3, 1};
    for (int written = 0; written <= 1200; written += 1200) {
        MPI_File file = open_interleaved();
        if (!has_gaps) MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
        if (written) write_file(AT, file, sequence(HOST, written, has_gaps * rank, 1), written, MPI_INT);
        for (int i = 0; i < LENGTH(ways) * LENGTH(types); i += has_gaps ? 1 : LENGTH(types)) {
            const int way = ways[i / LENGTH(types)], count = counts[i % LENGTH(types)];
            STEP("%d ints in the file, way %d, %d elements", written, way, count);
            MPI_Datatype type = types[i % LENGTH(types)];
            checked_buffer in = with_reference(DEVICE, type, count, i);
            const MPI_Count on_host = bytes_read(way, file, in.reference_at, count, type);
            EXPECT_EQ(bytes_read(way, file, in.at, count, type), on_host);
            if (way == AT) EXPECT_EQ(on_host, written * sizeof(int));
            EXPECT_ALIKE(in);
        }
        MPI_File_close(&file);
    }
}

static void past_the_end(void) { read_past_the_end(false); }
/* Here ROMIO fills the rest of any buffer, the host's too, from memory that it never set. */
static void past_the_end_with_gaps(void) { read_past_the_end(true); }

/* Longer than the pieces in which ferry stages it, and the file ends within the last. */
static void long_access(void) {
    const int count = 9 * MIB + 1, more = 3 * MIB;
    MPI_File file = open_interleaved();
    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    int *out = sequence(DEVICE, count, 5, 3);
    MPI_Status status;
    MPI_Offset position;
    if (rank == 0) MPI_File_write_at(file, 7, out, count, MPI_INT, &status);
    if (rank == 0) EXPECT_EQ(received_bytes(&status), count * sizeof(int));
    MPI_File_sync(file), MPI_Barrier(WORLD), MPI_File_sync(file);
    int *in = sequence(DEVICE, count + more, -1, 0);
    MPI_File_seek(file, 7, MPI_SEEK_SET);
    MPI_File_read(file, in, count - 1, MPI_INT, &status);
    MPI_File_get_position(file, &position);
    EXPECT_EQ(position, 7 + count - 1);
    EXPECT_SEQUENCE(in, count - 1, 5, 3);
    MPI_File_read_at(file, 8, in, count + more, MPI_INT, &status);
    EXPECT_EQ(received_bytes(&status), (count - 1) * sizeof(int));
    EXPECT_SEQUENCE(in, count - 1, 8, 3);
    EXPECT_SEQUENCE(in + count - 1, more + 1, -1, 0);
    MPI_File_close(&file);
}

CASES(CASE(plain), CASE(strided), CASE(displaced), CASE(shared_pointer), CASE(external32), CASE(past_the_end),
      CASE(past_the_end_with_gaps), CASE(long_access))
