//! The kernels that memory bounds: maps, reductions, short products and the routines.
//!
//! Each case names the schedule that it is meant to reach.

#![allow(unexpected_cfgs, reason = "`inventory` names systems that some compilers do not know")]

#[macro_use]
extern crate rexla_test_macro;

#[path = "../common/harness.rs"]
mod harness;

mod bundles;
#[path = "../common/expression.rs"]
mod expression;
mod expressions;
mod maps;
mod reductions;
mod routines;

use std::sync::Arc;

use rexla_cuda::CudaDevice;
use rexla_dev::data::Values;
use rexla_dev::{Case, Subject};
use rexla_runtime::Client;

fn main() {
    harness::main();
}

/// The card with 32-bit indices where they fit, and with 64-bit ones everywhere.
fn subjects() -> [Subject; 2] {
    let driver = harness::driver();
    let open = || CudaDevice::open(&driver, 0).unwrap();
    let devices = [("cuda", open()), ("cuda, wide indices", open().with_wide_indices())];
    devices
        .map(|(name, device)| Subject { name: name.into(), client: Client::new(Arc::new(device)) })
}

/// A graph whose statements are parted by `;` and end with its result, `%y`.
fn case(parameters: &str, statements: &str, values: Values) -> Case {
    let text =
        format!("graph main({parameters}) {{\n{}\nreturn %y\n}}", statements.replace(';', "\n"));
    Case::parse(&text, values).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

/// Holds the card to the evaluator.
fn check(case: &Case) {
    case.check(&subjects()).unwrap_or_else(|error| panic!("{error}\n{}", case.module));
}

/// [`check`] on small integers, whose sums are exact in any order.
fn check_exact(parameters: &str, statements: &str) {
    check(&case(parameters, statements, Values::Small));
}
