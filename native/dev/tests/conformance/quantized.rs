//! Products with weights that are dequantised from many formats: no plan stores them, and their values.

use fastrand::Rng;
use rexla_dev::Case;
use rexla_dev::data::Values;
use rexla_ir::kernel::Role;
use rexla_ir::plan::Step;
use rexla_ir::{Literal, Plan, syntax};
use rexla_runtime::Target;

use crate::weight_formats::formats;
use crate::{assert_none, case, fast_devices};

/// A case whose integer tensors have random bits in every field.
pub fn with_random_codes(text: &str) -> Case {
    let (mut case, mut rng) = (case(text, Values::Ordinary), Rng::with_seed(4));
    for input in case.inputs.iter_mut().filter(|it| it.elements.len() > 1) {
        let codes = input.elements.iter_mut().filter(|code| code.dtype.is_int());
        codes.for_each(|code| *code = Literal::int(code.dtype, rng.i64(..)));
    }
    case
}

fn plans(text: &str) -> [Plan; 2] {
    let module = syntax::parse(text).unwrap_or_else(|error| panic!("{error}\n{text}"));
    [Target::CPU, Target::GPU].map(|target| rexla_compile::compile(&module, &target).unwrap())
}

fn largest_allocation(plan: &Plan) -> u64 {
    let sizes = plan.steps().filter_map(|step| match step {
        Step::Allocate { bytes, .. } => Some(*bytes),
        _ => None,
    });
    sizes.max().unwrap()
}

#[test]
fn each_product_dequantises_its_weights_with_affine_indices() {
    for (format, dtype) in formats(1024, 512).iter().zip(["f32", "bf16"].into_iter().cycle()) {
        for plan in plans(&format.graph(dtype, [1024, 512], &[1, 5, 40])) {
            assert!(largest_allocation(&plan) <= 40 * 1024 * 4, "{}", format.name);
            assert_eq!(plan.launches(), [1, 1, 1], "{}", format.name);
            for kernel in plan.kernels.iter().map(|fused| &fused.kernel) {
                let axes = 0..kernel.axes.len();
                let mut indices = kernel.indices();
                let is_affine = indices.all(|it| axes.clone().all(|at| it.stride(at).is_some()));
                assert!(is_affine, "{}: {kernel}", format.name);
            }
        }
    }
}

#[test]
fn the_sum_runs_over_groups_then_words_then_fields() {
    for plan in plans(&formats(1024, 512)[0].graph("f32", [1024, 512], &[1, 300])) {
        for fused in &plan.kernels {
            let inner = fused.kernel.axes.iter().filter(|axis| axis.role == Role::Inner);
            assert_eq!(inner.map(|axis| axis.extent).collect::<Vec<_>>(), [16, 4, 8]);
        }
    }
}

#[test]
fn no_loop_hoists_dequantised_weights() {
    for side in [32, 512] {
        for format in formats(side, side) {
            let state = format!("{}, %x0: f32[1,{side}]", format.parameters());
            let text = format!(
                "graph test({state}) {{\n%go = any %x0\nreturn %go\n}}
                 graph body({state}) {{\n{}\nreturn %codes, %scales, %y0\n}}
                 graph main({state}) {{
                   %loop = while %codes, %scales, %x0 test=@test body=@body
                   %y = result %loop index=2
                   return %y
                 }}",
                format.products("f32", [side, side], 1)
            );
            for plan in plans(&text) {
                assert_eq!(largest_allocation(&plan), 4 * side as u64, "{}", format.name);
            }
        }
    }
}

/// Sums of 19 rows are long enough for a GPU's tensor cores in the last case.
#[test]
fn values_are_those_of_the_dequantised_weights() {
    let devices = fast_devices();
    let cases: [(_, _, &[i64]); 4] = [
        ("f32", [24, 96], &[1, 19]),
        ("f32", [40, 1120], &[1, 3]),
        ("bf16", [72, 160], &[2, 8, 19]),
        ("f16", [136, 416], &[19]),
    ];
    assert_none(cases.into_iter().flat_map(|(dtype, sides @ [n, k], rows)| {
        let devices = &devices;
        formats(n, k).into_iter().filter_map(move |format| {
            let text = format.graph(dtype, sides, rows);
            let error = with_random_codes(&text).check(devices).err()?;
            Some(format!("{} in {dtype}{sides:?}: {error}", format.name))
        })
    }));
}
