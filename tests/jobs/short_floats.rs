//! Reductions of fp16 and bfloat16, from tests/mpi/short_floats.c. Every route must give the same bits.

use crate::harness::Job;

fn job() -> Job {
    Job::new("short_floats", &["halves", "bfloats", "bfloats_as_bytes"]).ranks(3)
}

#[test]
fn the_kernel_reduces_them() {
    for job in [job(), job().param("reduce_split", 1024).env("FERRY_TEST_MEMORY", "pool")] {
        job.param("hand_over", 0)
            .run()
            .each_has("direct_collectives", 120..)
            .each_has("staged_reductions", ..=0)
            .said_nothing();
    }
}

#[test]
fn fortran_has_them_too() {
    Job::new("short_floats", &["fortran_halves"]).run().each_has("staged_reductions", ..=0).said_nothing();
}

#[test]
fn the_host_reduces_them() {
    let mixed = job().env("FERRY_TEST_HOST_RANKS", 0b010).param("reduce_piece", 10_000);
    for job in [mixed, job().env("FERRY_TEST_HOST_RANKS", 0b111), job().without_gpu(), job().param("ipc", 0)] {
        job.run().each_has("direct_collectives", ..=0).said_nothing();
    }
}

#[test]
fn they_are_rounded_once_across_nodes() {
    needs_two_hosts!();
    job().ranks(4).on_two_hosts().run().each_has("staged_reductions", 120..).said_nothing();
}

#[test]
fn other_communicators_still_sum_integers() {
    Job::new("short_floats", &["bfloats", "integers_without_the_key"]).run().each_has("direct_collectives", 61..=61);
}
