//! `cargo install` keeps only executables, so the command has to carry its libraries.

use proc_macro::TokenStream;
use std::path::Path;

/// The bytes of the shared library that was built with the named dependency, or none in a mere check or a unit test.
///
/// The compiler's own arguments say where the dependency's rlib is, and one compilation writes both files side by side.
/// So nothing is built twice, and nothing depends on how cargo lays out its folders.
#[proc_macro]
pub fn shared_library(dependency: TokenStream) -> TokenStream {
    let prefix = format!("{dependency}=");
    let arguments: Vec<_> = std::env::args_os().filter_map(|argument| argument.into_string().ok()).collect();
    let rlib = arguments.iter().find_map(|argument| argument.strip_prefix(&prefix).filter(|it| it.ends_with(".rlib")));
    let code = match rlib.filter(|_| !arguments.contains(&"--test".into())) {
        Some(rlib) => format!("include_bytes!({:?})", Path::new(rlib).with_extension("so")),
        None => "&[]".into(),
    };
    code.parse().expect("both forms are expressions")
}
