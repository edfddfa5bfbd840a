//! Compiles ferry's kernels for the host.

use std::path::Path;
use std::{env, fs, io};

const KERNELS: &str = "../src/device/kernels";

fn main() -> io::Result<()> {
    compile_kernels(Path::new(&env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")))?;
    // Stream workers run the library's code for as long as the process lives.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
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
