//! Sorting, top-k, scans and scatter.

use fastrand::Rng;
use rexla_dev::data::Values;
use rexla_dev::scalar::to_f64;
use rexla_dev::{Case, Tensor};
use rexla_ir::{Literal, Number};

use crate::{case, check, check_exact, subjects};

fn fill(case: &mut Case, input: usize, mut number: impl FnMut(&[i64]) -> Number) {
    let ty = case.inputs[input].ty.clone();
    case.inputs[input] = Tensor::from_fn(&ty, |at| Literal::new(ty.dtype.real(), number(at)));
}

/// Keys that differ in every digit, then keys that are nearly all tied, some with the greatest.
fn check_ranks(rows: i64, length: i64, count: i64) {
    let mut rng = Rng::with_seed(length as u64);
    for (dtype, spread) in
        [("u32", 1 << 31), ("u64", i64::MAX), (["u32", "u64"][rng.usize(..2)], 2)]
    {
        let statement = format!("%y = rank_keys %x count={count}");
        let mut case = case(&format!("%x: {dtype}[{rows},{length}]"), &statement, Values::Small);
        fill(&mut case, 0, |_| Number::Int(rng.i64(-spread..spread).into()));
        check(&case);
    }
}

#[test]
fn short_rows_sort_stably() {
    for (rows, length) in [
        (1, 1),
        (300, 3),
        (5, 67),
        (2, 128),
        (3, 129),
        (2, 256),
        (3, 257),
        (2, 1000),
        (1, 2049),
        (1, 4096),
    ] {
        check_ranks(rows, length, length);
    }
    check_ranks(7, 30, 4);
    check_ranks(2, 700, 9);
}

#[test]
fn long_rows_sort_stably_across_blocks() {
    check_ranks(1, 4097, 4097);
    check_ranks(2, 6144, 1500);
}

#[test]
fn a_block_of_a_long_sort_takes_several_tiles() {
    let mut case = case("%x: u32[70001]", "%y = rank_keys %x count=70001", Values::Small);
    let mut rng = Rng::with_seed(1);
    fill(&mut case, 0, |_| Number::Int((rng.u32(..) & 0x8101_ff03).into()));
    check(&case);
}

#[test]
fn top_k_keeps_the_first_of_equal_keys() {
    for (rows, length, count) in [(2, 4097, 1), (1, 8200, 50), (1, 17_500, 1024)] {
        check_ranks(rows, length, count);
    }
}

#[test]
fn scans_run_along_any_axis() {
    let shapes = [
        ("1", 0),
        ("300,5", 1),
        ("9,64", 1),
        ("3,1031", 1),
        ("2,4100", 1),
        ("2,31", 0),
        ("3,257,7", 1),
        ("70,33", 0),
        ("600,40", 0),
        ("9001,2", 0),
        ("20000", 0),
    ];
    let kinds = [
        ("sum", "f32"),
        ("reduce_max", "s64"),
        ("sum", "c64"),
        ("reduce_min", "f64"),
        ("product", "u32"),
    ];
    for (at, (dims, axis)) in shapes.into_iter().enumerate() {
        for (op, dtype) in [kinds[0], kinds[1 + at % 4]] {
            let statement = format!("%y = scan %x op={op} axis={axis}");
            check(&case(&format!("%x: {dtype}[{dims}]"), &statement, Values::Ordinary));
        }
        check_exact(&format!("%x: s32[{dims}]"), &format!("%y = scan %x op=sum axis={axis}"));
    }
}

#[test]
fn a_running_product_of_quarter_turns_is_exact() {
    for (dtype, length, inner) in [("c64", 5000, 1), ("c128", 77, 1), ("c64", 90, 5)] {
        let parameters = format!("%x: {dtype}[{length},{inner}]");
        let mut case = case(&parameters, "%y = scan %x op=product axis=0", Values::Small);
        let turns = |at: &[i64]| at[0] * at[0] / 3 + at[1];
        let part = |turns: i64, part: i64| [1, 0, -1, 0][(turns - part).rem_euclid(4) as usize];
        fill(&mut case, 0, |at| Number::Int(part(turns(at), at[2])));
        let mut totals = vec![0; inner];
        let expected = Tensor::from_fn(&case.inputs[0].ty, |at| {
            totals[at[1] as usize] += if at[2] == 0 { turns(at) } else { 0 };
            part(totals[at[1] as usize], at[2]) as f64
        });
        for subject in subjects() {
            assert!(subject.run(&case).unwrap().outputs[0].map(to_f64) == expected, "{parameters}");
        }
    }
}

#[test]
fn a_long_sum_is_accurate_and_special_values_only_reach_forwards() {
    let (infinity, nan) = (39_001, 39_990);
    let mut case = case("%x: f32[40009]", "%y = scan %x op=sum axis=0", Values::Small);
    let special = [(0, -0.0), (infinity, f64::INFINITY), (nan, f64::NAN)];
    fill(&mut case, 0, |at| {
        Number::Float(special.iter().find(|x| x.0 == at[0] as usize).map_or(0.1, |x| x.1))
    });
    for subject in subjects() {
        let sums = subject.run(&case).unwrap().outputs[0].map(to_f64).elements;
        assert!(sums[0].is_sign_negative());
        for (at, sum) in sums[..infinity].iter().enumerate() {
            let exact = f64::from(0.1f32) * at as f64;
            assert!((sum - exact).abs() <= 8.0 * f64::from(f32::EPSILON) * exact, "{sum} at {at}");
        }
        assert!(sums[infinity..nan].iter().all(|&sum| sum == f64::INFINITY));
        assert!(sums[nan..].iter().all(|sum| sum.is_nan()));
    }
}

#[test]
fn scatter_drops_what_is_outside_and_the_last_put_wins() {
    let mut rng = Rng::with_seed(3);
    let shapes = [
        [1, 1, 1],
        [31, 2, 1],
        [2, 1, 8],
        [33, 3, 9],
        [31, 8, 65],
        [300, 1, 600],
        [70_000, 1, 4111],
    ];
    for (at, [rows, width, count]) in shapes.into_iter().enumerate() {
        for (add, dtype) in
            [(true, ["f32", "s64", "f64"][at % 3]), (false, ["u8", "c64", "bf16"][at % 3])]
        {
            let parameters = format!(
                "%a: {dtype}[{rows},{width}], %at: s64[{count}], %new: {dtype}[{count},{width}]"
            );
            let statement = format!("%y = scatter_rows %a, %at, %new add={add}");
            let values = if add { Values::Small } else { Values::Ordinary };
            let mut case = case(&parameters, &statement, values);
            let outside = [-1, rows, i64::MIN, i64::MAX, 1 << 32];
            fill(&mut case, 1, |_| {
                Number::Int(i128::from(match rng.u8(..8) {
                    0 => rng.choice(outside).unwrap(),
                    1..4 => rng.choice([0, rows - 1]).unwrap(),
                    _ => rng.i64(0..rows),
                }))
            });
            check(&case);
        }
    }
}
