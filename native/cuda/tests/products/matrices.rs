//! Plain products: layouts, alignments, fused operands and epilogues, and split sums.

use rexla_dev::data::Values;
use rexla_dev::scalar::float;
use rexla_ir::{DType, Kernel};
use rexla_ptx::{Gpu, Options, variants};

use crate::common::Card;
use crate::reference::Problem;
use crate::{Expected, kernel, types, widths};

const DOT: &str = "dot %a, %b left=[1] right=[0]";
const PLAIN: Expected = Expected { hopper: "wgmma tma.k tma.n", ampere: "mma copy" };

/// `layout` names the contiguous axis of each operand.
pub fn product(t: DType, [batch, m, n, k]: [i64; 4], layout: &str) -> Kernel {
    let operand = |side, is_deep| match is_deep {
        true => (format!("{t}[{batch},{side},{k}]"), 2),
        false => (format!("{t}[{batch},{k},{side}]"), 1),
    };
    let ((a, left), (b, right)) =
        (operand(m, layout.starts_with('k')), operand(n, layout.ends_with('k')));
    kernel(
        &format!("%a: {a}, %b: {b}"),
        &format!("%y = dot %a, %b left=[{left}] right=[{right}] left_batch=[0] right_batch=[0]"),
    )
}

#[test]
fn every_type_and_transposition_with_batches_and_ragged_edges() {
    let card = Card::open();
    for &t in types(&card.gpu) {
        let lanes = 16 / t.bytes();
        for layout in ["kn", "kk", "mn", "mk"] {
            let (a, b) = layout.split_at(1);
            let hopper = match (t, layout) {
                (DType::F32, "kn") => "wgmma tf32 tma.k tma.n swapped".into(),
                (DType::F32, "mn") => "wgmma tf32 tma.m packed.k".into(),
                _ => format!("wgmma tma.{a} tma.{b}"),
            };
            let ampere = format!("mma copy{lanes}.{a} copy{lanes}.{b}");
            // Only the contiguous extents need to be whole vectors.
            let [m, n] = [(a, 136), (b, 72)].map(|(major, side)| side - i64::from(major == "k"));
            let small = product(t, [2, m, n, if layout == "mn" { 75 } else { 72 }], layout);
            let expected = Expected { hopper: &hopper, ampere: &ampere };
            card.check_like(
                &product(t, [2, 1024, 1024, 1024], layout),
                &small,
                Values::Ordinary,
                expected,
            );
        }
    }
}

#[test]
fn rows_that_are_not_whole_vectors() {
    let card = Card::open();
    for t in widths(&card.gpu) {
        let single = if t == DType::F32 { "mma copy1.n" } else { "mma load1.n" };
        for (rows, extra, hopper, ampere) in [
            (128, 1, single, single),
            (128, 2, "mma copy2.n", "mma copy2.n"),
            (1024, 1, "wgmma packed", single),
        ] {
            let [large, small] = [[1, rows, 2048 + extra, 1024], [1, 70, 136 + extra, 88]]
                .map(|it| product(t, it, "kn"));
            card.check_like(&large, &small, Values::Ordinary, Expected { hopper, ampere });
        }
        let [large, small] = [[1, 256, 256, 1027], [1, 70, 40, 99]].map(|it| product(t, it, "kk"));
        card.check_like(
            &large,
            &small,
            Values::Ordinary,
            Expected { hopper: "mma", ampere: "mma" },
        );
    }
}

#[test]
fn operands_that_are_computed() {
    let card = Card::open();
    let cases = [
        ("%w = convert %q : T[K,N]; %b = multiply %w, %s", "mma load", "mma load"),
        (
            "%w = multiply %x, %s; %v = tan %w; %u = floor %v; %b = min %u, %s",
            "mma load",
            "mma load",
        ),
        ("%b = gather %x, %i axes=[0]", "wgmma copy", "mma copy"),
        (
            "%z = const value=0 : T[]; %b = pad %p, %z low=[3,8] high=[2,8]",
            "wgmma copy",
            "mma copy",
        ),
        ("%z = const value=1 : T[]; %b = pad %p, %z low=[3,8] high=[2,8]", "mma load", "mma load"),
    ];
    for t in widths(&card.gpu) {
        for (statements, hopper, ampere) in cases {
            let [large, small] = [[256, 1024, 512], [40, 136, 104]].map(|[m, n, k]| {
                let parameters = format!(
                    "%a: {t}[{m},{k}], %q: s8[{k},{n}], %x: {t}[{k},{n}], %s: {t}[{n}], %i: s32[{k},1], %p: {t}[{},{}]",
                    k - 5,
                    n - 16
                );
                let statements = statements.replace("K,N", &format!("{k},{n}")).replace('T', t.name());
                kernel(&parameters, &format!("{statements}; %y = {DOT}"))
            });
            card.check_like(&large, &small, Values::Small, Expected { hopper, ampere });
        }
    }
}

#[test]
fn light_and_heavy_epilogues() {
    let card = Card::open();
    let epilogues = [
        "%s = add %p, %c; %t = add %s, %r; %y = max %t, %c",
        "%s = add %p, %c; %t = erf %s; %y = multiply %t, %r",
        "%s = tan %p; %t = pow %s, %r; %u = sin %t; %v = cos %u; %w = atan2 %v, %s; %y = erf_inv %w",
        "%y = convert %p : s8[M,N]",
        "%y = reverse %p axes=[1]",
    ];
    for t in widths(&card.gpu) {
        for epilogue in epilogues {
            let [large, small] = [[1024, 1024, 256], [70, 136, 40]].map(|[m, n, k]| {
                let parameters =
                    format!("%a: {t}[{m},{k}], %b: {t}[{k},{n}], %c: {t}[{n}], %r: {t}[{m},{n}]");
                kernel(
                    &parameters,
                    &format!("%p = {DOT}; {}", epilogue.replace("M,N", &format!("{m},{n}"))),
                )
            });
            // A reversal moves into the operand, whose vectors then cannot be copied.
            let hopper = if epilogue.contains("reverse") { "mma" } else { "wgmma" };
            let expected = Expected { hopper, ampere: "mma" };
            card.check_like(&large, &small, Values::Small, expected);
        }
    }
}

#[test]
fn a_long_sum_with_few_results_is_split() {
    let card = Card::open();
    let biased = |t: DType, [m, n, k]: [i64; 3], precision: &str| {
        let parameters = format!("%a: {t}[{m},{k}], %b: {t}[{k},{n}], %c: {t}[{n}]");
        kernel(&parameters, &format!("%p = {DOT} precision={precision}; %y = add %p, %c"))
    };
    for t in widths(&card.gpu) {
        let gpu = Gpu { multiprocessors: 12, ..card.gpu };
        let variants = variants(&biased(t, [128, 128, 16384], "default"), &gpu);
        let expected = Expected { hopper: "wgmma split", ampere: "mma split" };
        card.check_all(&variants, &biased(t, [70, 72, 520], "default"), Values::Ordinary, expected);
    }
    for (t, values) in [
        (DType::F32, Values::Ordinary),
        (DType::F64, Values::Small),
        (DType::S32, Values::Ordinary),
    ] {
        let long = biased(t, [19, 22, 3001], "highest");
        let launches = |portable| {
            let options = Options { portable, ..Options::default() };
            card.check(&Problem::new(&long, values), options);
            rexla_ptx::emit_with(&long, &card.gpu, options).unwrap().launches.len()
        };
        assert_eq!([launches(false), launches(true)], [2, 1]);
    }
}

/// Zeros, and not neighbours, must fill a ragged slab: an infinity times zero would spread as NaN.
#[test]
fn an_infinity_reaches_only_its_own_results() {
    let card = Card::open();
    for t in widths(&card.gpu) {
        let variants = variants(&product(t, [1, 1024, 1024, 1024], "kn"), &card.gpu);
        PLAIN.check(&card.gpu, &variants);
        let small = product(t, [1, 41, 48, 40], "kn");
        let mut problem = Problem::new(&small, Values::Small);
        for input in &mut problem.inputs {
            *input.elements.last_mut().unwrap() = float(t, f64::INFINITY);
        }
        card.check(&problem, Options { variant: variants.first().copied(), ..Options::default() });
    }
}

/// Cutting the low bits off would shrink every product.
#[test]
fn tf32_rounds_to_nearest() {
    let card = Card::at_least(8, 0);
    for layout in ["kn", "kk", "mn"] {
        let variant = variants(&product(DType::F32, [1, 1024, 1024, 1024], layout), &card.gpu)[0];
        let small = product(DType::F32, [1, 32, 32, 32], layout);
        let mut problem = Problem::new(&small, Values::Small);
        let under_two = float(DType::F32, 2.0 - 2f64.powi(-12));
        problem.inputs.iter_mut().for_each(|input| input.elements.fill(under_two));
        let results = card.run(&problem, Options { variant: Some(variant), ..Options::default() });
        assert_eq!(results, 128f32.to_le_bytes().repeat(32 * 32), "{variant}");
    }
}
