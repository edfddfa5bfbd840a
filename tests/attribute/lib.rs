//! Rust's own `#[test]` drops its function in a binary that has its own runner. This one registers it with that runner.

use proc_macro::TokenStream;

#[proc_macro_attribute]
pub fn test(_: TokenStream, mut function: TokenStream) -> TokenStream {
    let mut words = function.clone().into_iter().map(|token| token.to_string());
    let name = words.by_ref().skip_while(|word| word != "fn").nth(1).expect("#[test] belongs on a function");
    function.extend(format!("register_test!({name});").parse::<TokenStream>().unwrap());
    function
}
