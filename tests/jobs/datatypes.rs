//! Derived datatypes, from tests/mpi/datatypes.c.

use crate::harness::{Job, KIB, MIB};

/// What a rank sends in one of the cases of pairs. One message of the nine is plain at both ends.
const PAIR_BYTES: u64 = 5 * MIB / 4;

#[test]
fn random_types_match_the_host() {
    let outcome = Job::new("datatypes", &["random_types", "bottom", "truncated", "deep_type", "pack_and_unpack"]).run();
    outcome.total_is("packed_bytes", MIB..).each_has("ipc_bytes", 500 * KIB..).each_has("tables", 50..).said_nothing();
}

#[test]
fn one_launch_joins_two_layouts() {
    let outcome = Job::new("datatypes", &["device_pairs"]).run();
    outcome.each_has("ipc_bytes", 18 * PAIR_BYTES..=18 * PAIR_BYTES).each_has("staged_bytes", ..=0);
    outcome.total_is("packed_bytes", 16 * PAIR_BYTES..=16 * PAIR_BYTES).total_is("launches", 16..=20);
    outcome.each_has("layouts", 2..=2).each_has("tables", 1..=1);
}

#[test]
fn the_sender_can_write_the_receivers_layout() {
    let job = Job::new("datatypes", &["late_receiver"]).param("hand_over", 1).param("take_back_us", 1_000_000);
    job.run().rank_has(0, "packed_bytes", 4 * 4000..=4 * 4000).rank_has(1, "packed_bytes", ..=0);
}

#[test]
fn host_ends_are_packed_by_kernel() {
    let outcome = Job::new("datatypes", &["host_to_device", "device_to_host"]).run();
    outcome.each_has("packed_bytes", 12 * PAIR_BYTES..=12 * PAIR_BYTES).each_has("launches", ..400);
}

#[test]
fn staging_and_the_network_pack_by_kernel() {
    let job = Job::new("datatypes", &["device_pairs"]);
    for job in [job.clone().param("ipc", 0), job.mca("btl", "self,tcp")] {
        let outcome = job.run();
        outcome.each_has("ipc_bytes", ..=0).each_has("packed_bytes", 12 * PAIR_BYTES..=12 * PAIR_BYTES);
    }
    Job::new("datatypes", &["random_types", "bottom"]).mca("btl", "self,tcp").run().said_nothing();
}

#[test]
fn a_table_dies_with_its_type() {
    let outcome = Job::new("datatypes", &["short_lived_types"]).param("table_bytes", "40k").run();
    outcome.each_has("layouts", 50..=50).each_has("tables", 50..=50).each_has("staged_bytes", ..=0);
}

#[test]
fn without_kernel_or_room_the_result_is_the_same() {
    let job = Job::new("datatypes", &["random_types", "bottom"]).env("FERRY_TEST_ROUNDS", 12);
    job.clone().param("kernels", 0).run().each_has("packed_bytes", ..=0).said_nothing();
    job.param("table_bytes", "1k").run().said_nothing();
}

#[test]
fn a_table_past_the_limit_is_named_and_arrives() {
    let job = Job::new("datatypes", &["long_table"]).param("table_bytes", "1k").param("verbose", 1);
    let outcome = job.run();
    outcome.each_has("packed_bytes", ..=0);
    assert!(outcome.messages().iter().any(|line| line.contains("raise accelerator_ferry_table_bytes")), "{outcome}");
}

#[test]
fn files_take_device_buffers_and_pack_them_by_kernel() {
    // Nine ways for each of two derived types, and one with the shared pointer. A write packs, and a read unpacks as well.
    let packed = (2 * 9 + 1) * 3 * 24_000;
    let job = Job::new("files", &["plain", "strided", "displaced", "shared_pointer"]);
    job.clone().run().each_has("packed_bytes", packed..=packed).said_nothing();
    job.ranks(3).mca("fcoll", "dynamic").run().total_is("packed_bytes", 3 * packed..).said_nothing();
}

#[test]
fn external32_files_long_accesses_and_the_end_of_a_file_are_as_on_the_host() {
    let job = Job::new("files", &["external32", "past_the_end", "past_the_end_with_gaps", "long_access"]);
    job.run().each_has("staged_bytes", 100 * MIB..).said_nothing();
}

#[test]
fn romio_takes_device_buffers() {
    needs_open_mpi!(5);
    let cases = ["plain", "strided", "displaced", "shared_pointer", "external32", "past_the_end"];
    Job::new("files", &cases).env("OMPI_MCA_io", "romio341").run().each_has("launches", 1..100).said_nothing();
}

#[test]
fn pack_and_unpack_join_any_kinds_of_memory_in_a_few_launches() {
    let outcome =
        Job::new("packing", &["pack_between_kinds", "bad_calls_fail_as_on_the_host", "large_counts"]).ranks(1).run();
    outcome.each_has("launches", 1..=30).each_has("driver_copies", ..=0).said_nothing();
}

#[test]
fn calls_in_place_work_at_the_bottom_in_a_few_launches() {
    let outcome = Job::new("packing", &["replace", "alltoallw_in_place"]).ranks(3).run();
    outcome.each_has("launches", 1..=50).each_has("driver_copies", ..=0).said_nothing();
}

#[test]
fn a_long_accumulate_takes_pairs_without_their_padding() {
    Job::new("packing", &["accumulate_of_packed_pairs"]).run().each_has("window_orders", 1..).said_nothing();
}

#[test]
fn insignificant_arguments_are_not_read() {
    let job = Job::new("packing", &["insignificant_arguments"]).ranks(3);
    job.clone().run().each_has("direct_collectives", 3..).said_nothing();
    job.without_gpu().run().said_nothing();
}
