fn main() {
    // Open MPI unloads components while objects and hooks still point into them.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-changed=src/device/kernels");
    cc::Build::new()
        .file("src/device/kernels/host.c")
        .std("gnu11")
        .opt_level(2)
        .flags(["-fno-strict-aliasing", "-ffp-contract=off"])
        .compile("host_kernels");
}
