/* What the tests of collectives share. */
#pragma once
#include "ordered.h"

typedef enum { BLOCKING, NONBLOCKING, PERSISTENT, FORMS } form;
enum { MOST_RANKS = 16 };

/* Calls a collective. `form`, `comm` and `request` are variables of the caller. */
#define IN_FORM(Name, name, ...)                                     \
    (form == BLOCKING      ? MPI_##Name(__VA_ARGS__, comm)           \
     : form == NONBLOCKING ? MPI_I##name(__VA_ARGS__, comm, request) \
                           : MPI_##Name##_init(__VA_ARGS__, comm, MPI_INFO_NULL, request))

/* Runs what IN_FORM has begun, once and to its end. */
static inline void complete_form(form form, MPI_Request *request) {
    if (form == PERSISTENT) MPI_Start(request);
    if (form != BLOCKING) MPI_Wait(request, MPI_STATUS_IGNORE);
    if (form == PERSISTENT) MPI_Request_free(request);
}

/* An intercommunicator between the even and the odd ranks. */
static inline MPI_Comm even_and_odd(void) {
    MPI_Comm own, both;
    MPI_Comm_split(WORLD, rank % 2, rank, &own);
    MPI_Intercomm_create(own, 0, WORLD, 1 - rank % 2, 0, &both);
    MPI_Comm_free(&own);
    return both;
}

static inline int first_even_as_root(void) { return rank % 2 ? 0 : rank == 0 ? MPI_ROOT : MPI_PROC_NULL; }
