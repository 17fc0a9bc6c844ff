//! Products with quantised weights, and the GEMVs of a decoder layer with their neighbours.

#[path = "../../../dev/tests/conformance/decoder_layer.rs"]
mod decoder_layer;
#[path = "../../../dev/tests/conformance/weight_formats.rs"]
mod weight_formats;

use self::decoder_layer::{ALL, normed};
use self::weight_formats::formats;
use crate::{A100, Case, H100, MAXWELL, RTX5090, T4};

pub fn cases() -> Vec<Case> {
    let (mut cases, sides) = (Vec::new(), [4096, 3072]);
    let others =
        [(A100, "bf16"), (MAXWELL, "f32"), (T4, "f16"), (RTX5090, "f32")].into_iter().cycle();
    for (at, (format, other)) in formats(sides[0], sides[1]).iter().zip(others.clone()).enumerate()
    {
        // The first is the format of `Rexla.Quantization`, which every card gets.
        let cards = if at == 0 { others.clone().take(4).collect() } else { vec![other] };
        for (gpu, t) in cards.into_iter().chain([(H100, "bf16")]) {
            for rows in [1, 2 + at as i64 % 7, 512] {
                let wanted = match rows {
                    _ if gpu == MAXWELL => "",
                    512 => "HMMA",
                    _ => "FFMA LDG.128",
                };
                let name = format!("quantized-{}-{t}-{rows}", format.name.replace(' ', "-"));
                cases.push(Case::of_graph(&name, gpu, format.graph(t, sides, &[rows]), wanted));
            }
        }
    }
    for stored in ALL {
        for (rows, (gpu, t)) in
            [1, 1, 4, 8, 1].into_iter().zip([(H100, "f32")].into_iter().chain(others.clone()))
        {
            let layer = || normed(t, rows, 3072, stored, false);
            let graphs = [
                ("qkv", layer().attention_inputs(32, 1, true)),
                ("gate", layer().gated_unit(8192)),
            ];
            cases.extend(graphs.map(|(name, graph)| {
                let name = format!("gemv-{name}-{stored:?}-{t}-{rows}").to_lowercase();
                Case::of_graph(
                    &name,
                    gpu,
                    graph,
                    if gpu == MAXWELL || rows == 8 { "" } else { "FFMA LDG.128" },
                )
            }));
        }
    }
    cases
}
