//! ferry among the components and libraries that a site may choose, from tests/mpi/components.c.

use crate::harness::build::{C_FLAGS, repository, run_tool, scratch};
use crate::harness::{Job, MIB, announce_skip, real_runtime};
use std::process::Command;
use std::{env, fs};

fn components(cases: &[&'static str]) -> Job {
    Job::new("components", cases)
}

#[test]
fn collectives_are_right_whatever_else_is_selected() {
    let settings: [&[_]; 8] = [
        &[("coll_tuned_priority", "100")],
        &[("coll", "basic,tuned,libnbc,self")],
        &[("coll", "^ferry")],
        &[("coll_ucc_enable", "1"), ("coll_ucc_priority", "50")],
        &[("coll_ucc_enable", "1"), ("coll_ucc_priority", "100")],
        &[("coll_sm_priority", "100")],
        &[("coll_han_priority", "100"), ("coll_adapt_priority", "99")],
        &[("accelerator_ferry_coll_priority", "1")],
    ];
    for settings in settings {
        let job = settings
            .iter()
            .fold(components(&["sum_and_gather", "every_route"]), |job, (name, value)| job.mca(name, value));
        job.ranks(3).run().each_has("direct_collectives", 5..).said_nothing();
    }
    // Its long reductions crash with any buffers where there is no xpmem.
    components(&["sum_and_gather"]).mca("coll_xhc_priority", 100).ranks(3).run().each_has("direct_collectives", 2..=2);
}

#[test]
fn a_communicators_preference_keeps_ferry_on_top() {
    components(&["preferred_components"]).ranks(3).run().each_has("direct_collectives", 8..=8).said_nothing();
}

#[test]
fn the_monitoring_pml_is_still_ob1() {
    // That of 6.0.0rc2 crashes in MPI_Init.
    needs_open_mpi!(5);
    let job = components(&["every_route"]).mca("pml", "ob1,monitoring").mca("pml_monitoring_enable", 1);
    job.run().each_has("ipc_bytes", 10 * MIB..).each_has("packed_bytes", 1..).said_nothing();
}

#[test]
fn the_wrong_backend_gets_a_message_and_right_results() {
    emulator_only!();
    let outcome = components(&["sum_and_gather"]).param("backend", "cuda").run();
    assert!(outcome.messages().iter().any(|line| line.contains("accelerator_ferry_backend")), "{outcome}");
}

#[test]
fn ipc_outlives_a_revoked_communicator() {
    let outcome = components(&["messages_after_a_revoke"]).mca("mpi_ft_enable", 1).run();
    outcome.each_has("ipc_bytes", 8 * MIB..=8 * MIB).each_has("staged_bytes", ..=0).said_nothing();
}

#[test]
fn smcuda_may_start_beside_sm() {
    let path = if real_runtime().is_some() {
        env::var_os("LD_LIBRARY_PATH").unwrap_or_default()
    } else {
        // It is linked with CUDA's driver, and calls nothing there.
        let folder = scratch("empty-driver");
        fs::create_dir_all(&folder).unwrap();
        run_tool(Command::new("cc").args(["-shared", "-xc", "/dev/null", "-o"]).arg(folder.join("libcuda.so.1")));
        folder.into()
    };
    let listed = run_tool(Command::new("ompi_info").arg("--parsable").env("LD_LIBRARY_PATH", &path));
    if !listed.contains("mca:btl:smcuda:") {
        return announce_skip("this Open MPI has no btl/smcuda");
    }
    let job = components(&["messages_after_a_revoke"]).mca("mpi_ft_enable", 1).mca("btl", "^ofi");
    job.env("LD_LIBRARY_PATH", path.display()).run().each_has("ipc_bytes", 8 * MIB..=8 * MIB);
}

#[test]
fn a_profiler_works_before_ferry_and_after_it() {
    emulator_only!();
    let profiler = scratch("libprofiler.so");
    let mut compile = Command::new("mpicc");
    compile.env("OMPI_CC", "cc").current_dir(repository()).args(C_FLAGS);
    run_tool(compile.args(["-shared", "-fPIC", "tests/mpi/profiler.c", "-o"]).arg(&profiler));
    let profiler = profiler.display();
    for order in [format!("{profiler}:$LD_PRELOAD"), format!("$LD_PRELOAD:{profiler}")] {
        let job = components(&["profiled_pack"]).ranks_under(&[
            "sh",
            "-c",
            &format!(r#"LD_PRELOAD={order} exec "$@";"#),
            "sh",
        ]);
        job.run().each_has("staged_bytes", 400..=400).said_nothing();
    }
}

#[test]
fn fortran_reaches_ferrys_definitions() {
    components(&["fortran_pack"]).run().said_nothing();
}
