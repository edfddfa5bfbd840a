//! ffi/ferry.h and the static library.

use std::fs;

use crate::harness::build::{compile_and_run, ferry, repository, scratch};

#[test]
fn the_header_is_current() {
    emulator_only!();
    let config = cbindgen::Config::from_file(repository().join("cbindgen.toml")).unwrap();
    let (current, committed) = (scratch("ferry.h"), repository().join("ffi/ferry.h"));
    let builder = cbindgen::Builder::new().with_config(config).with_src(repository().join("src/api/mod.rs"));
    builder.generate().unwrap().write_to_file(&current);
    let is_current = fs::read(&current).unwrap() == fs::read(&committed).unwrap();
    assert!(is_current, "the header is out of date. Run: cp {current:?} {committed:?}");
}

#[test]
fn c_links_the_static_library() {
    emulator_only!();
    let library = ferry().with_file_name("libferry.a");
    let arguments = ["-Iffi", "tests/abi/version.c", library.to_str().unwrap(), "-ldl", "-lm", "-pthread"];
    assert_eq!(compile_and_run("version", arguments).trim(), env!("CARGO_PKG_VERSION"));
}
