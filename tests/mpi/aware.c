/* Asks, as applications do, whether MPI takes device buffers, and then sends one. */
#include "harness.h"

#include <mpi-ext.h>

static void expect_answers(bool rocm, bool cuda) {
    EXPECT_EQ(MPIX_Query_rocm_support(), rocm);
    EXPECT_EQ(MPIX_Query_cuda_support(), cuda);
    shift_ring_between(DEVICE, DEVICE, MIB);
}

static void runtime_first(void) { expect_answers(runtime_is("hip"), runtime_is("cuda")); }
static void question_first(void) { runtime_first(); }
static void told_cuda(void) { expect_answers(false, true); }
static void told_nothing(void) { expect_answers(false, false); }
static void told_nothing_for_host_messages(void) {
    EXPECT(!MPIX_Query_rocm_support() && !MPIX_Query_cuda_support());
    shift_ring_between(HOST, HOST, MIB);
}

CASES(CASE(runtime_first), CASE_WITH(question_first, LATE_RUNTIME), CASE(told_cuda),
      CASE(told_nothing_for_host_messages),
      CASE_WITH(told_nothing, LATE_RUNTIME))
