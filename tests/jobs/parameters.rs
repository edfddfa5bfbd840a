//! The MCA parameters, as users set and list them.

use std::process::Command;

use ferry::settings;

use crate::harness::build::{ferry, run_tool};
use crate::harness::{Job, MIB};

fn large_messages() -> Job {
    Job::new("routes", &["large_messages"])
}

/// What `ompi_info` prints under `ferry env`, with these MCA variables exported.
fn listing(exported: &[(&str, &str)]) -> String {
    let script = r#"eval "$("$0" env)" && ompi_info --parsable --level 9 --param accelerator ferry"#;
    let variables = exported.iter().map(|(name, value)| (format!("OMPI_MCA_{name}"), value));
    run_tool(Command::new("sh").args(["-c", script]).arg(ferry()).envs(variables))
}

#[track_caller]
fn field<'a>(listing: &'a str, parameter: &str, field: &str) -> &'a str {
    let start = format!("mca:accelerator:ferry:param:accelerator_ferry_{parameter}:{field}:");
    let found = listing.lines().find_map(|line| line.strip_prefix(&start));
    found.unwrap_or_else(|| panic!("no {start} in\n{listing}")).trim_matches('"')
}

#[test]
fn ompi_info_lists_every_parameter_with_help() {
    let listing = listing(&[]);
    for setting in settings::ALL {
        assert_eq!(field(&listing, setting.name, "help"), setting.help);
    }
    let public = [
        ("memcpyH2D_limit", "1048576"),
        ("memcpyD2H_limit", "1024"),
        ("memcpy_async", "1"),
        ("verbose", "0"),
        ("backend", "auto"),
        ("ipc", "1"),
        ("stats", "0"),
    ];
    for (name, default) in public {
        assert_eq!(field(&listing, name, "value"), default);
    }
}

#[test]
fn the_stock_names_set_the_same_parameters() {
    let values = [("memcpyH2D_limit", "11"), ("memcpyD2H_limit", "12"), ("memcpy_async", "0"), ("verbose", "1")];
    for prefix in ["accelerator_rocm", "mpi_accelerator_rocm"] {
        let names = values.map(|(name, _)| format!("{prefix}_{name}"));
        let exported: Vec<_> = names.iter().zip(values).map(|(name, (_, value))| (name.as_str(), value)).collect();
        let listing = listing(&exported);
        for (name, value) in values {
            assert_eq!(field(&listing, name, "value"), value, "{prefix}");
        }
    }
}

#[test]
fn each_bad_value_gets_one_message_and_the_default() {
    let bad = [("backend", "metal"), ("ipc", "maybe"), ("memcpyH2D_limit", "-5"), ("mapping_limit", "0")];
    let outcome = bad.iter().fold(large_messages().ranks(3), |job, (name, value)| job.param(name, value)).run();
    outcome.each_has("ipc_bytes", 8 * MIB..);
    assert_eq!(outcome.messages().len(), bad.len(), "{outcome}");
    for (name, value) in bad {
        let names_both = |message: &&str| message.contains(name) && message.contains(value);
        assert!(outcome.messages().iter().any(names_both), "nothing about {name}\n{outcome}");
    }
}

#[test]
fn values_are_read_as_people_type_them() {
    large_messages().param("ipc", "Off").param("backend", " AUTO ").run().each_has("ipc_bytes", ..=0).said_nothing();
}

#[test]
fn verbose_names_the_back_end_and_why_a_buffer_is_staged() {
    emulator_only!();
    let outcome = large_messages().param("verbose", 1).emulator("FAIL", "hipIpcGetMemHandle").run();
    for expected in ["hip", "libamdhip64", "hipIpcGetMemHandle"] {
        assert!(outcome.messages().iter().any(|message| message.contains(expected)), "no {expected}\n{outcome}");
    }
}
