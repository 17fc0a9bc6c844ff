//! Shapes chosen to reach each of the emitter's schedules, with vectors and without, and with both
//! widths of index. Inputs are small integers, so every sum is exact in any order.

use std::sync::Arc;

use fastrand::Rng;
use rexla_cuda::CudaDevice;
use rexla_dev::data::Values;
use rexla_dev::scalar::to_f64;
use rexla_dev::{Case, Subject, fuzz};
use rexla_ir::{Literal, Number};
use rexla_runtime::Client;

use crate::open;

fn subject(name: &str, device: CudaDevice) -> Subject {
    Subject { name: name.into(), client: Client::new(Arc::new(device)) }
}

fn subjects() -> [Subject; 2] {
    [subject("cuda", open()), subject("cuda, wide indices", open().with_wide_indices())]
}

/// A graph whose statements are parted by `;`.
fn case(parameters: &str, statements: &str) -> Case {
    let text = format!("graph main({parameters}) {{\n{}\n}}", statements.replace(';', "\n"));
    Case::parse(&text, Values::Small).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

/// Checks `count` seeded cases against the evaluator.
fn check_random(count: u64, make: impl Fn(&mut Rng) -> Case) {
    let subjects = subjects();
    for case in (0..count).map(|seed| make(&mut Rng::with_seed(seed))) {
        case.check(&subjects).unwrap_or_else(|error| panic!("{error}\n{}", case.module));
    }
}

/// Up to about `most`, spread evenly over the magnitudes and over the alignments.
fn extent(rng: &mut Rng, most: i64) -> i64 {
    let size = (most as f64).powf(rng.f64()) as u64 + 1;
    size.next_multiple_of(1 << rng.u32(..=size.ilog2().min(4))) as i64
}

fn dtype(rng: &mut Rng) -> &'static str {
    rng.choice(["f32", "f32", "f32", "f64", "bf16", "s8", "u16", "s64"]).unwrap()
}

#[test]
fn random_graphs_with_wide_indices() {
    let [_, wide] = subjects();
    for seed in 0..60 {
        if let Some(failure) = fuzz::check(fuzz::generate, seed, std::slice::from_ref(&wide)) {
            panic!("{failure}");
        }
    }
}

#[test]
fn movement() {
    check_random(30, |rng| {
        let (t, a, b, c) = (dtype(rng), extent(rng, 5), extent(rng, 90), extent(rng, 90));
        let (low, high) = (extent(rng, 16), extent(rng, 16));
        case(
            &format!("%x: {t}[{a},{b},{c}], %bias: {t}[{c}], %fill: {t}[]"),
            &format!(
                "%sum = add %x, %bias; %turned = transpose %x axes=[0,2,1]; %back = reverse %x
                 %padded = pad %x, %fill low=[0,1,{low}] high=[1,0,{high}]
                 return %sum, %turned, %back, %padded"
            ),
        )
    });
}

#[test]
fn reductions_along_rows_and_columns() {
    check_random(50, |rng| {
        let (t, length, axis) = (dtype(rng), extent(rng, 20_000), rng.usize(..2));
        let rows = extent(rng, 60_000 / length);
        let shape = if axis == 1 {
            format!("{t}[{rows},{length}]")
        } else {
            format!("{t}[{length},{rows}]")
        };
        case(
            &format!("%x: {shape}, %y: {shape}"),
            &format!(
                "%total = sum %y axes=[{axis}]; %first = sum %x axes=[{axis}]
                 %firsts = broadcast %first axes=[{other}] : {shape}; %moved = add %x, %firsts
                 %least = reduce_min %moved axes=[{axis}]
                 %leasts = broadcast %least axes=[{other}] : {shape}; %z = subtract %moved, %leasts
                 return %total, %z",
                other = 1 - axis
            ),
        )
    });
}

#[test]
fn small_products_in_every_layout() {
    check_random(50, |rng| {
        let (t, batch, m, n) = (dtype(rng), extent(rng, 2), extent(rng, 40), extent(rng, 70));
        let k = extent(rng, 200_000 / (batch * m * n));
        let mut side = |free| match rng.bool() {
            true => (format!("{t}[{batch},{free},{k}]"), 2),
            false => (format!("{t}[{batch},{k},{free}]"), 1),
        };
        let ((a, left), (b, right)) = (side(m), side(n));
        case(
            &format!("%a: {a}, %b: {b}, %bias: {t}[{n}]"),
            &format!(
                "%p = dot %a, %b left=[{left}] right=[{right}] left_batch=[0] right_batch=[0]
                 %y = add %p, %bias; return %y"
            ),
        )
    });
}

#[test]
fn convolutions_with_channels_last() {
    check_random(16, |rng| {
        let (t, side, channels) = (dtype(rng), extent(rng, 6), extent(rng, 16));
        let (groups, features) =
            if rng.bool() { (channels, channels) } else { (1, extent(rng, 20)) };
        case(
            &format!(
                "%x: {t}[2,{side},7,{channels}], %w: {t}[3,3,{},{features}]",
                channels / groups
            ),
            &format!(
                "%i = transpose %x axes=[0,3,1,2]; %k = transpose %w axes=[3,2,0,1]
                 %c = conv %i, %k feature_groups={groups} low=[1,1] high=[1,1]
                 %y = transpose %c axes=[0,2,3,1]; return %y"
            ),
        )
    });
}

/// A batch that fills the card gets the tile that fits its matrices. These are too large for the
/// evaluator, and `tan` makes the epilogue a loop.
#[test]
fn every_tile_whole_and_ragged() {
    let subjects = subjects();
    let tiles = [
        (128, 128),
        (128, 64),
        (64, 128),
        (64, 64),
        (64, 32),
        (32, 64),
        (32, 32),
        (64, 16),
        (16, 64),
        (32, 16),
        (16, 32),
        (16, 16),
    ];
    let batch = 128;
    for (at, (rows, columns)) in tiles.into_iter().enumerate() {
        for (short, k) in [(0, 24), (3, 11)] {
            let (m, n, turned) = (rows - short, columns - short, (at + short) % 2 == 1);
            let (b, right) = if turned { (format!("{n},{k}"), 2) } else { (format!("{k},{n}"), 1) };
            let case = case(
                &format!("%a: f32[{batch},{m},{k}], %b: f32[{batch},{b}]"),
                &format!(
                    "%p = dot %a, %b left=[2] right=[{right}] left_batch=[0] right_batch=[0]
                     %y = {} %p; return %y",
                    if turned { "tan" } else { "negate" }
                ),
            );
            let subject = &subjects[at / 2 % 2];
            let kernel =
                subject.client.compile(&case.module).unwrap().plan().kernels[0].kernel.clone();
            let gpu = rexla_ptx::Gpu::typical((5, 0), (11, 4));
            assert_eq!(
                rexla_ptx::emit(&kernel, &gpu).unwrap().launches[0].blocks,
                batch as u64,
                "{m}x{n}"
            );

            let [a, b] = [0, 1].map(|side| case.inputs[side].map(to_f64).elements);
            let found = subject.run(&case).unwrap().outputs.remove(0).elements;
            assert_eq!(found.len(), batch * m * n);
            for (position, found) in found.into_iter().enumerate() {
                let (row, column, entry) = (position / n, position % n, position / (m * n));
                let of_b =
                    |i| b[entry * k * n + if turned { column * k + i } else { i * n + column }];
                let sum = (0..k).fold(0.0, |sum, i| sum + a[row * k + i] * of_b(i));
                let op = if turned { rexla_ir::UnaryOp::Tan } else { rexla_ir::UnaryOp::Negate };
                let wanted =
                    rexla_dev::scalar::unary(op, Literal::new(found.dtype, Number::Float(sum)));
                assert_eq!(found, wanted, "element {position} of {m}x{k}x{n} on {}", subject.name);
            }
        }
    }
}
