//! Compiles ferry's kernels for the host, and sets how the library is linked.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

const KERNELS: &str = "../src/device/kernels";

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    compile_kernels(&out)?;
    define_symbol_versions(&out)?;
    // Not `rustc-cdylib-link-arg`, which cargo also applies to the libraries of dependent packages.
    // Stream workers run the library's code for as long as the process lives.
    println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
    Ok(())
}

fn compile_kernels(out: &Path) -> io::Result<()> {
    println!("cargo::rerun-if-changed={KERNELS}");
    println!("cargo::rerun-if-changed=include");
    let mut units = Vec::new();
    for entry in fs::read_dir(KERNELS)? {
        let name = entry?.file_name();
        if let Some(stem) = name.to_string_lossy().strip_suffix(".cu") {
            let unit = out.join(format!("{stem}.c"));
            fs::write(&unit, format!("#include \"host_dialect.h\"\n#include \"{stem}.cu\"\n"))?;
            units.push(unit);
        }
    }
    units.sort();
    if !units.is_empty() {
        cc::Build::new()
            .files(units)
            .includes(["include", KERNELS])
            .std("gnu11")
            .opt_level(2)
            .flag("-fno-strict-aliasing")
            .flag("-Werror=implicit-function-declaration")
            // Nothing refers to a kernel: each one registers itself from a constructor.
            .link_lib_modifier("+whole-archive")
            .compile("kernels");
    }
    Ok(())
}

/// A program linked against ROCm asks for versions such as `hip_4.2`. Unversioned symbols satisfy it, but the
/// loader prints a warning for each version that the library does not define.
fn define_symbol_versions(out: &Path) -> io::Result<()> {
    let versions = (4..=7).flat_map(|major| (0..=7).map(move |minor| format!("hip_{major}.{minor} {{}};\n")));
    fs::write(out.join("versions.map"), versions.collect::<String>())?;
    let argument = format!("--version-script={}", out.join("versions.map").display());

    // LLD takes this script beside rustc's own; GNU ld does not.
    fs::write(out.join("probe.rs"), "")?;
    let mut probe = Command::new(env::var_os("RUSTC").expect("cargo sets RUSTC"));
    probe.current_dir(out).args(["probe.rs", "--crate-type=cdylib", "-Clink-arg=-Xlinker"]);
    probe.arg(format!("-Clink-arg={argument}")).args(env::var("TARGET").map(|target| format!("--target={target}")));
    probe.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    probe.args(env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default().split_terminator('\x1f'));
    println!("cargo::rustc-check-cfg=cfg(symbol_versions)");
    if probe.output()?.status.success() {
        println!("cargo::rustc-link-arg=-Xlinker\ncargo::rustc-link-arg={argument}");
        println!("cargo::rustc-cfg=symbol_versions");
    }
    Ok(())
}
