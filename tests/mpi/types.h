/* Random nested datatypes from every constructor, and buffers for them with a reference copy on the host. */
#pragma once
#include "harness.h"

static uint64_t random_state;

static inline int between(int low, int high) {
    return low + (int)(scramble(++random_state) % (uint64_t)(high - low + 1));
}

static inline MPI_Datatype committed(MPI_Datatype type) {
    MPI_Type_commit(&type);
    return type;
}

static inline MPI_Aint extent_of(MPI_Datatype type) {
    MPI_Aint lower, extent;
    MPI_Type_get_extent(type, &lower, &extent);
    return extent;
}

static inline int size_of(MPI_Datatype type) {
    int size;
    MPI_Type_size(type, &size);
    return size;
}

/* Frees the old type. */
static inline MPI_Datatype resized(MPI_Datatype old, MPI_Aint lower, MPI_Aint extent) {
    MPI_Datatype type;
    MPI_Type_create_resized(old, lower, extent, &type);
    MPI_Type_free(&old);
    return committed(type);
}

/* Its extent is positive and covers its data, so that copies of it at different multiples never overlap. */
static inline MPI_Datatype random_type(MPI_Datatype basic, int depth) {
    enum { MOST = 6 };
    MPI_Datatype type, members[MOST];
    if (depth == 0) {
        MPI_Type_dup(basic, &type);
        return type;
    }
    MPI_Datatype inner = random_type(basic, depth - 1);
    const int count = between(1, MOST), length = between(1, 3), sign = between(0, 2) ? 1 : -1, unit = size_of(basic);
    const int order = between(0, 1) ? MPI_ORDER_C : MPI_ORDER_FORTRAN;
    const MPI_Aint extent = extent_of(inner);
    /* Slots of four items, visited out of order. */
    int lengths[MOST], slots[MOST];
    MPI_Aint places[MOST];
    for (int i = 0, first = between(0, 6), step = between(1, 6); i < count; i++) {
        lengths[i] = between(i == 0, 4);
        slots[i] = 4 * ((first + i * step) % 7 - 3);
        places[i] = slots[i] * extent;
        members[i] = inner;
    }
    switch (between(0, 8)) {
    case 0: MPI_Type_contiguous(count, inner, &type); break;
    case 1: MPI_Type_vector(count, length, sign * (length + between(1, 2)), inner, &type); break;
    case 2: MPI_Type_create_hvector(count, length, sign * (length * extent + between(2, 9)), inner, &type); break;
    case 3: MPI_Type_indexed(count, lengths, slots, inner, &type); break;
    case 4: MPI_Type_create_hindexed(count, lengths, places, inner, &type); break;
    case 5: MPI_Type_create_indexed_block(count, length, slots, inner, &type); break;
    case 6:
        members[count - 1] = basic;
        MPI_Aint lower, unused;
        MPI_Type_get_extent(inner, &lower, &unused);
        places[count - 1] += lower;
        MPI_Type_create_struct(count, lengths, places, members, &type);
        break;
    case 7:
        MPI_Type_create_subarray(3, (int[]){3, 4, 5}, (int[]){between(1, 2), length, between(1, 3)},
                                 (int[]){between(0, 1), between(0, 1), between(0, 2)}, order, inner, &type);
        break;
    default:
        MPI_Type_create_darray(4, between(0, 3), 2, (int[]){4, 7}, (int[]){MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_CYCLIC},
                               (int[]){MPI_DISTRIBUTE_DFLT_DARG, length}, (int[]){2, 2}, order, inner, &type);
    }
    MPI_Type_free(&inner);
    MPI_Aint lower, span;
    MPI_Type_get_true_extent(type, &lower, &span);
    const int before = between(0, 1) * unit;
    return resized(type, lower - before, span + before + between(0, 2) * unit);
}

/* `memory` and `reference` start with the same pattern. `at` and `reference_at` are the addresses to give to MPI. */
typedef struct {
    memory_kind kind;
    size_t bytes;
    char *memory, *reference, *at, *reference_at;
} checked_buffer;

/* The allocation holds no more than the data, so the address for MPI often lies outside it. */
static inline checked_buffer with_reference(memory_kind kind, MPI_Datatype type, int count, uint64_t seed) {
    MPI_Aint lower, span, last = (count - 1) * extent_of(type);
    MPI_Type_get_true_extent(type, &lower, &span);
    lower += last < 0 ? last : 0;
    const size_t bytes = (size_t)(span + labs(last));
    char *memory = filled(kind, bytes, seed), *reference = filled(HOST, bytes, seed);
    return (checked_buffer){kind, bytes, memory, reference, memory - lower, reference - lower};
}

/* Checks the gaps as well as the data, and frees both. */
static inline void expect_alike_at(const char *file, int line, checked_buffer buffers) {
    expect_bytes_at(file, line, buffers.memory, buffers.reference, buffers.bytes);
    release(buffers.kind, buffers.memory);
    free(buffers.reference);
}
#define EXPECT_ALIKE(buffers) expect_alike_at(__FILE__, __LINE__, buffers)

static inline MPI_Datatype column(int rows, int width, int stride) {
    MPI_Datatype type;
    MPI_Type_vector(rows, width, stride, MPI_INT, &type);
    return committed(type);
}

/* `count` ints out of order, with gaps. */
static inline MPI_Datatype scattered(int count) {
    int *places = allocate(HOST, count * sizeof(int));
    for (int i = 0; i < count; i++) places[i] = 3 * (int)((i * 7919LL) % count) + (int)(scramble(i) % 2);
    MPI_Datatype type;
    MPI_Type_create_indexed_block(count, 1, places, MPI_INT, &type);
    free(places);
    return committed(type);
}
