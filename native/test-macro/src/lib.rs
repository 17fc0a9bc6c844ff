//! A `#[test]` that registers its function with `native/cuda/tests/common/harness.rs`.
//!
//! Imported with `#[macro_use]`, it shadows the built-in attribute in the whole crate. Without that a
//! plain `#[test]` would be dropped in silence, since such a crate has no built-in harness.

use proc_macro::TokenStream;

#[proc_macro_attribute]
pub fn test(_arguments: TokenStream, mut item: TokenStream) -> TokenStream {
    let mut tokens = item.clone().into_iter().map(|token| token.to_string());
    let name = tokens.find(|token| token == "fn").and(tokens.next()).expect("a test is a function");
    let path = format!(r#"concat!(module_path!(), "::{name}")"#);
    let entry =
        format!("inventory::submit!(crate::harness::Test {{ path: {path}, run: {name} }});");
    item.extend(entry.parse::<TokenStream>().expect("the entry is valid Rust"));
    item
}
