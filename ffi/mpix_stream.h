/* MPICH's stream extension, over ferry's info key. See docs/streams.md.
 *
 * Only streams of HIP and CUDA are offered, one to a communicator. Where ferry does not take the key,
 * MPIX_Stream_comm_create fails with MPI_ERR_UNSUPPORTED_OPERATION. */
#ifndef FERRY_MPIX_STREAM_H
#define FERRY_MPIX_STREAM_H

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* It is the info that orders a communicator. */
typedef MPI_Info MPIX_Stream;
#define MPIX_STREAM_NULL MPI_INFO_NULL

/* Two digits for each byte, in the order of memory. */
static inline int MPIX_Info_set_hex(MPI_Info info, const char *key, const void *value, int bytes) {
    char text[MPI_MAX_INFO_VAL] = "";
    if (bytes < 1 || bytes >= MPI_MAX_INFO_VAL / 2) return MPI_ERR_INFO_VALUE;
    for (int i = 0; i < bytes; i++) snprintf(text + 2 * i, 3, "%02x", ((const unsigned char *)value)[i]);
    return MPI_Info_set(info, key, text);
}

/* The info has "type", which is hipStream_t or cudaStream_t, and the stream as "value" from MPIX_Info_set_hex. */
static inline int MPIX_Stream_create(MPI_Info info, MPIX_Stream *stream) {
    char type[32] = "", text[32] = "";
    unsigned char bytes[sizeof(uintptr_t)];
    int type_length = sizeof type, text_length = sizeof text, is_found;
    uintptr_t handle;
    if (info != MPI_INFO_NULL) {
        MPI_Info_get_string(info, "type", &type_length, type, &is_found);
        MPI_Info_get_string(info, "value", &text_length, text, &is_found);
    }
    if ((strcmp(type, "hipStream_t") && strcmp(type, "cudaStream_t")) ||
        strspn(text, "0123456789abcdefABCDEF") != 2 * sizeof bytes) {
        fprintf(stderr, "ferry: MPIX_Stream_create has no GPU stream. Set \"type\" to hipStream_t or cudaStream_t, "
                        "and \"value\" with MPIX_Info_set_hex.\n");
        return MPI_ERR_INFO_VALUE;
    }
    for (size_t i = 0; i < sizeof bytes; i++) sscanf(text + 2 * i, "%2hhx", &bytes[i]);
    memcpy(&handle, bytes, sizeof handle);
    snprintf(text, sizeof text, "%#llx", (unsigned long long)handle);
    const int status = MPI_Info_create(stream);
    return status == MPI_SUCCESS ? MPI_Info_set(*stream, "ferry_stream", text) : status;
}

static inline int MPIX_Stream_free(MPIX_Stream *stream) { return MPI_Info_free(stream); }

/* With MPIX_STREAM_NULL the new communicator is an ordinary one. */
static inline int MPIX_Stream_comm_create(MPI_Comm parent, MPIX_Stream stream, MPI_Comm *comm) {
    MPI_Info info;
    int length = 0, is_ordered = 0, status = MPI_Comm_dup_with_info(parent, stream, comm);
    char nothing;
    if (status != MPI_SUCCESS || stream == MPIX_STREAM_NULL) return status;
    MPI_Comm_get_info(*comm, &info);
    MPI_Info_get_string(info, "ferry_stream", &length, &nothing, &is_ordered);
    MPI_Info_free(&info);
    if (is_ordered) return MPI_SUCCESS;
    fprintf(stderr, "ferry: this MPI does not order calls on a stream. Start the job with `ferry run`.\n");
    MPI_Comm_free(comm);
    MPI_Comm_call_errhandler(parent, MPI_ERR_UNSUPPORTED_OPERATION);
    return MPI_ERR_UNSUPPORTED_OPERATION;
}

/* On such a communicator the ordinary calls enqueue. */
#define MPIX_Send_enqueue MPI_Send
#define MPIX_Recv_enqueue MPI_Recv
#define MPIX_Isend_enqueue MPI_Isend
#define MPIX_Irecv_enqueue MPI_Irecv
#define MPIX_Wait_enqueue MPI_Wait
#define MPIX_Waitall_enqueue MPI_Waitall
#define MPIX_Allreduce_enqueue MPI_Allreduce

#endif
