//! The conformance tests, in one binary because linking is slow.
//!
//! Each runs on all the devices that are present, so under `scripts/with-gpu` it covers CUDA too.

mod attention_gradients;
mod decoder_layer;
mod edges;
mod executor;
mod files;
mod formulas;
mod fuzz;
mod gemv_fusion;
mod large;
mod oracles;
mod padding;
mod quantized;
mod repeats;
mod rules;
mod scale;
mod shapes;
mod sharding;
mod small_types;
mod weight_formats;

use rexla_dev::data::Values;
use rexla_dev::{Case, Subject, devices};

fn fast_devices() -> Vec<Subject> {
    devices().into_iter().filter(|device| device.name != "interpreter").collect()
}

fn case(text: &str, values: Values) -> Case {
    Case::parse(text, values).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

/// The text of a graph that returns each of its `statements`. The parameters are `%a`, `%b` and so
/// on, and the statements `%0`, `%1` and so on.
fn graph(parameters: &[impl AsRef<str>], statements: &[impl AsRef<str>]) -> String {
    let parameters = ('a'..).zip(parameters).map(|(name, ty)| format!("%{name}: {}", ty.as_ref()));
    let lines = statements.iter().enumerate().map(|(at, s)| format!("  %{at} = {}\n", s.as_ref()));
    let outputs = (0..statements.len()).map(|at| format!("%{at}"));
    format!(
        "graph main({}) {{\n{}  return {}\n}}\n",
        parameters.collect::<Vec<_>>().join(", "),
        lines.collect::<String>(),
        outputs.collect::<Vec<_>>().join(", ")
    )
}

/// Fails with every failure, so that one run shows them all.
#[track_caller]
fn assert_none(failures: impl IntoIterator<Item = String>) {
    let failures: Vec<_> = failures.into_iter().collect();
    assert!(failures.is_empty(), "{} failed:\n\n{}", failures.len(), failures.join("\n\n"));
}
