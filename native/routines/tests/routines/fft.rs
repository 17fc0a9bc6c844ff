use std::f64::consts::TAU;

use num_complex::Complex64;
use rexla_ir::routine::Routine;
use rexla_ir::{DType, TensorType};
use rexla_routines::{Level, Prepared};

use crate::numbers::{DTYPES, epsilon, random};
use crate::{Tensor, call, run};

fn plain(row: &[Complex64], bin: usize, inverse: bool) -> Complex64 {
    let length = row.len() as f64;
    let (turn, scale) = if inverse { (TAU, length) } else { (-TAU, 1.0) };
    let term = |(at, z)| z * Complex64::cis(turn * (at * bin % row.len()) as f64 / length);
    row.iter().enumerate().map(term).sum::<Complex64>() / scale
}

#[test]
fn every_length_agrees_with_the_sum() {
    let mut rng = fastrand::Rng::with_seed(4);
    let single_row = [(2, 257), (1, 1000), (2, 1002), (1, 4096), (2, 10_007), (1, 65_537)];
    // With 8 rows or more, lanes take some lengths of small factors, and primes next to those.
    let batched = [(300, 64), (9, 94), (9, 143), (11, 400), (9, 1009), (8, 2018), (9, 2048)];
    let batched =
        batched.into_iter().chain([(300, 100), (9, 208), (9, 676), (11, 2500), (9, 4550)]);
    let short = (1..=40).flat_map(|length| [(3, length), (13, length)]);
    for (rows, length) in short.chain(single_row).chain(batched) {
        for (dtype, inverse) in DTYPES.into_iter().flat_map(|d| [(d, false), (d, true)]) {
            let input = Tensor::rounded(dtype, &[rows, length], &random(&mut rng, rows * length));
            let output = run(Routine::Fft { inverse }, &[&input])[0].numbers();
            let typical = (length as f64).powf(if inverse { -0.5 } else { 0.5 });
            // The plain sum has an error of its own.
            let bound = typical * (16.0 * epsilon(dtype) + (length as f64).sqrt() * f64::EPSILON);
            for (row, got) in input.numbers().chunks(length).zip(output.chunks(length)) {
                for bin in (0..length).step_by(1 + length / 41 * 6) {
                    let error = (got[bin] - plain(row, bin, inverse)).norm();
                    assert!(error < bound, "{} at {bin}: {error}", input.ty);
                }
            }
        }
    }
}

#[test]
fn a_very_long_row_agrees_with_the_sum() {
    let mut rng = fastrand::Rng::with_seed(5);
    // Two odd factors, a large prime factor, and a prime.
    for (length, dtype, inverse) in [
        (1023 * 1027, DType::F32, false),
        (9 * 116_531, DType::C128, true),
        (1_048_583, DType::C64, true),
        (1_048_583, DType::F64, false),
    ] {
        let input = Tensor::rounded(dtype, &[1, length], &random(&mut rng, length));
        let (row, got) = (input.numbers(), run(Routine::Fft { inverse }, &[&input])[0].numbers());
        let typical = (length as f64).powf(if inverse { -0.5 } else { 0.5 });
        let bound = typical * (16.0 * epsilon(dtype) + (length as f64).sqrt() * f64::EPSILON);
        for bin in [0, 1, 1030, length / 2, length - 1] {
            let error = (got[bin] - plain(&row, bin, inverse)).norm();
            assert!(error < bound, "{} at {bin}: {error}", input.ty);
        }
    }
}

#[test]
fn a_row_keeps_its_nan_and_its_scale_to_itself() {
    for (rows, length) in [(3, 64), (9, 64), (9, 100), (9, 17)] {
        let mut data = random(&mut fastrand::Rng::with_seed(6), rows * length);
        let later_rows = |data: &[Complex64]| {
            let input = Tensor::rounded(DType::F32, &[rows, length], data);
            run(Routine::Fft { inverse: false }, &[&input])[0].numbers().split_off(2 * length)
        };
        let expected = later_rows(&data);
        (data[0], data[length]) = (f64::NAN.into(), 1e30.into());
        assert_eq!(later_rows(&data), expected);
    }
}

#[test]
fn work_that_cannot_fit_in_memory_is_only_announced() {
    let ty = TensorType::new(DType::C128, &[(1 << 40) + 15]);
    let prepared = Prepared::new(&call(Routine::Fft { inverse: false }, &[&ty]), Level::best());
    // The length is a prime, whose convolution holds four rows, of 2^44 bytes each.
    assert!(prepared.unwrap().scratch_bytes(1) >= 4 << 44);
}
