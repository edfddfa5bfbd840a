/* ferry among other components and libraries. */
#include "traffic.h"

static void every_route(void) {
    prepare_traffic();
    run_traffic();
    check_traffic();
}

static void sum_and_gather_on(MPI_Comm comm) {
    int *own = sequence(DEVICE, 100, 100 * rank, 1), *all = sequence(DEVICE, 100 * ranks, 0, 0);
    MPI_Gather(own, 100, MPI_INT, all, 100, MPI_INT, 0, comm);
    if (rank == 0) EXPECT_SEQUENCE(all, 100 * ranks, 0, 1);
    MPI_Allreduce(own, all, 100, MPI_INT, MPI_SUM, comm);
    EXPECT_SEQUENCE(all, 100, 50 * ranks * (ranks - 1), ranks);
}

static void sum_and_gather(void) { sum_and_gather_on(WORLD); }

static void preferred_components(void) {
    static const char *const preferences[] = {"tuned", "libnbc,tuned", "^ferry", "tuned,^han,ferry"};
    for (int i = 0; i < LENGTH(preferences); i++) {
        STEP("%s", preferences[i]);
        MPI_Info info;
        MPI_Comm comm;
        MPI_Info_create(&info);
        MPI_Info_set(info, "ompi_comm_coll_preference", preferences[i]);
        MPI_Comm_dup_with_info(WORLD, info, &comm);
        sum_and_gather_on(comm);
        MPI_Info_free(&info);
        MPI_Comm_free(&comm);
    }
}

/* Rank 0's send is refused by a rank that has revoked the communicator. 4 MiB follow on another. */
static void messages_after_a_revoke(void) {
    int (*revoke)(MPI_Comm) = dlsym(RTLD_DEFAULT, "MPIX_Comm_revoke");
    char *data = filled(DEVICE, MIB, 0);
    MPI_Comm doomed;
    MPI_Request request;
    EXPECT(revoke);
    MPI_Comm_dup(WORLD, &doomed);
    MPI_Comm_set_errhandler(doomed, MPI_ERRORS_RETURN);
    MPI_Barrier(doomed);
    if (rank == 0) MPI_Isend(data, MIB, MPI_BYTE, 1, 0, doomed, &request);
    MPI_Barrier(WORLD);
    if (rank == 1) revoke(doomed);
    if (rank == 0) MPI_Wait(&request, MPI_STATUS_IGNORE);
    shift_ring_between(DEVICE, DEVICE, 4 * MIB);
}

/* The profiler, which tests/mpi/profiler.c is, must see the call as the program made it. */
static void profiled_pack(void) {
    void **last_buffer = dlsym(RTLD_DEFAULT, "profiler_last_buffer");
    int *packed = sequence(DEVICE, 100, 0, 0);
    MPI_Pack(sequence(HOST, 100, 1, 1), 100, MPI_INT, packed, 100 * sizeof(int), &(int){0}, WORLD);
    EXPECT_SEQUENCE(packed, 100, 1, 1);
    EXPECT(last_buffer && *last_buffer == packed);
}

static void fortran_pack(void) {
    void *bindings = dlopen("libmpi_mpifh.so.40", RTLD_NOW);
    if (!bindings) {
        if (rank == 0) puts("skipped this Open MPI has no Fortran bindings");
        return;
    }
    void (*pack)(void *, int *, int *, void *, int *, int *, int *, int *) = dlsym(bindings, "mpi_pack_");
    int *packed = sequence(DEVICE, 100, 0, 0), position = 0, error;
    pack(sequence(HOST, 100, 1, 1), &(int){100}, &(int){MPI_Type_c2f(MPI_INT)}, packed, &(int){400}, &position,
         &(int){MPI_Comm_c2f(WORLD)}, &error);
    EXPECT(error == MPI_SUCCESS && position == 400);
    EXPECT_SEQUENCE(packed, 100, 1, 1);
}

CASES(CASE(every_route), CASE(sum_and_gather), CASE(preferred_components), CASE(messages_after_a_revoke),
      CASE(profiled_pack), CASE(fortran_pack))
