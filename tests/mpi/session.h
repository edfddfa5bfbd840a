/* For programs that start MPI with a session, and so have neither MPI_COMM_WORLD nor a barrier at their end. */
#pragma once
#include "harness.h"

static MPI_Session session;
static MPI_Comm pair;

static inline void join(const char *name) {
    MPI_Group group;
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, name, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &pair);
    MPI_Group_free(&group);
}

static inline void enter(void) {
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    join("pair");
    MPI_Comm_rank(pair, &rank);
}

static inline void leave(void) {
    MPI_Comm_free(&pair);
    MPI_Session_finalize(&session);
}
