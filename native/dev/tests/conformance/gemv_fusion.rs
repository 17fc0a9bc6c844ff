//! GEMVs that share a launch with their neighbours on a GPU: how many launches are left, and the values.

use fastrand::Rng;
use rexla_compile::{bytes_copied_in_loops, compile};
use rexla_dev::evaluate::Element;
use rexla_dev::{Subject, subjects};
use rexla_ir::plan::Step;
use rexla_ir::syntax;
use rexla_runtime::Target;

use crate::assert_none;
use crate::decoder_layer::{ALL, Stored, normed};
use crate::quantized::with_random_codes;

fn launches(text: &str) -> usize {
    let module = syntax::parse(text).unwrap_or_else(|error| panic!("{error}\n{text}"));
    compile(&module, &Target::GPU).unwrap().launches().iter().sum()
}

fn gpus() -> Vec<Subject> {
    let is_wanted = |it: &Subject| it.name.ends_with("for a GPU") || it.name == "cuda, fused";
    subjects().into_iter().filter(is_wanted).collect()
}

#[test]
fn a_norm_and_all_that_follows_its_products_are_one_launch() {
    for (stored, rows) in ALL.into_iter().flat_map(|it| [1, 3, 8].map(|rows| (it, rows))) {
        for (t, flag, copies) in [("f32", true, 1), ("bf16", false, 3)] {
            let layer = || normed(t, rows, 1024, stored, flag);
            assert_eq!(
                launches(&layer().attention_inputs(8, copies, flag)),
                1,
                "{stored:?} {rows}"
            );
            assert_eq!(launches(&layer().gated_unit(2816)), 1, "{stored:?} {rows}");
        }
    }
}

#[test]
fn no_product_is_computed_twice_and_a_gemm_is_left_alone() {
    let layer = |rows| normed("f32", rows, 1024, Stored::Rows, false);
    let shifted = "%turned = reverse %p axes=[1]; %y = add %p, %turned";
    assert_eq!(launches(&layer(1).dense("p", 512).add(shifted.into()).returning("%y")), 2);
    // The norm's result is needed in memory anyway.
    assert_eq!(launches(&layer(1).dense("p", 512).dense("r", 64).returning("%p, %r, %n")), 2);
    assert_eq!(launches(&layer(9).gated_unit(512)), 3);
}

#[test]
fn caches_are_updated_in_place_after_their_other_readers() {
    let mut layer = normed("f32", 1, 1024, Stored::Rows, false);
    layer.dense("k", 64).cache("k", "k", 2, 1).dense("v", 64).cache("v", "v", 2, 1);
    let state = layer.parameters.join(", ");
    // The sum reads the old values, and needs the new keys.
    let text = format!(
        "graph test({state}, %at: s32[]) {{\n%go = nonzero %at\nreturn %go\n}}
         graph body({state}, %at: s32[]) {{\n{}
           %both = multiply %knew, %vold
           %seen = sum %both
           %next = convert %seen : s32[]
           return %x, %gamma, %kw, %knew, %vw, %vnew, %next
         }}
         graph main({state}, %at: s32[]) {{
           %loop = while %x, %gamma, %kw, %kold, %vw, %vold, %at test=@test body=@body
           %y = result %loop index=5
           return %y
         }}",
        layer.statements
    );
    for text in [text.replace("%knew, %vold", "%knew, %vnew"), text] {
        let plan = compile(&syntax::parse(&text).unwrap(), &Target::GPU).unwrap();
        assert_eq!(bytes_copied_in_loops(&plan), 0);
        let has_dots = |step: &&Step| matches!(step, Step::Launch { kernel, .. } if plan.kernels[*kernel].kernel.is_gemv());
        assert_eq!(plan.steps().filter(has_dots).count(), 1);
    }
}

#[test]
fn fused_gemvs_have_the_values_of_their_ops() {
    let (subjects, mut rng) = (gpus(), Rng::with_seed(20));
    assert_none((0..24).filter_map(|number| {
        let (stored, rows) = (ALL[number % 4], [1, 1, 2, 3, 5, 8][rng.usize(..6)]);
        let ragged = if number % 4 < 2 { [0, 0, 2, 7][rng.usize(..4)] } else { 0 };
        let depth = 32 * rng.i64(8..24) + ragged;
        let layer = normed(["f32", "f32", "bf16"][rng.usize(..3)], rows, depth, stored, rng.bool());
        let text = match number / 4 % 2 {
            0 => layer.attention_inputs(2, rng.i64(1..3), rng.bool()),
            _ => layer.gated_unit(rng.i64(64..100)),
        };
        assert_eq!(launches(&text), 1, "{text}");
        let expected = match with_random_codes(&text).check(&subjects) {
            Ok(expected) => expected,
            Err(error) => return Some(format!("{error}\n{text}")),
        };
        (expected.share(|it| matches!(it, Element::Unknown)) > 0.0)
            .then(|| format!("no bounds\n{text}"))
    }));
}
