fn main() {
    // Open MPI unloads components while objects and hooks still point into them.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
