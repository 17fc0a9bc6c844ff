use bytemuck::{Pod, cast_slice};
use num_complex::Complex;
use rexla_ir::routine::Routine;
use rexla_ir::{DType, ReduceOp};

use crate::{Tensor, run};

const SHAPES: [[usize; 3]; 10] = [
    [1, 1, 1],
    [3, 1, 5],
    [700, 33, 1],
    [2, 1025, 1],
    [2, 257, 3],
    [1, 16_385, 1],
    [2, 40_000, 1],
    [2, 6000, 7],
    [1, 1100, 513],
    [1, 3, 20_000],
];

fn scan<T: Pod>(op: ReduceOp, dtype: DType, dims: [usize; 3], data: &[T]) -> Vec<T> {
    run(Routine::Scan { op, axis: 1 }, &[&Tensor::new(dtype, &dims, data)])[0].data().to_vec()
}

/// The elements must be such that no order of joining them rounds.
fn check<T: Pod>(op: ReduceOp, dtype: DType, element: fn(i64) -> T, join: fn(T, T) -> T) {
    let mut rng = fastrand::Rng::with_seed(2);
    for dims @ [series, steps, width] in SHAPES {
        let data: Vec<T> = (0..series * steps * width).map(|_| element(rng.i64(..))).collect();
        let mut expected = data.clone();
        for at in (0..data.len()).filter(|at| at / width % steps > 0) {
            expected[at] = join(expected[at - width], data[at]);
        }
        let got = scan(op, dtype, dims, &data);
        assert!(
            cast_slice::<_, u8>(&got) == cast_slice::<_, u8>(&expected),
            "{op} {dtype}{dims:?}"
        );
    }
}

#[test]
fn integers_wrap() {
    macro_rules! check_all {
        ($($int:ty: $dtype:ident),*) => {$(
            check(ReduceOp::Sum, DType::$dtype, |n| n as $int, <$int>::wrapping_add);
            check(ReduceOp::Product, DType::$dtype, |n| n as $int | 1, <$int>::wrapping_mul);
            check(ReduceOp::Min, DType::$dtype, |n| n as $int, <$int>::min);
            check(ReduceOp::Max, DType::$dtype, |n| n as $int, <$int>::max);
        )*};
    }
    check_all!(i32: S32, u32: U32, i64: S64, u64: U64);
}

#[test]
fn floats_and_complex_numbers_join_in_order() {
    macro_rules! check_all {
        ($($float:ty: $real:ident, $complex:ident);*) => {$(
            check(ReduceOp::Sum, DType::$real, |n| (n % 9) as $float, |a, b| a + b);
            check(ReduceOp::Product, DType::$real, |n| n.signum() as $float, |a, b| a * b);
            check(ReduceOp::Min, DType::$real, |n| n as $float, <$float>::min);
            check(ReduceOp::Max, DType::$real, |n| n as $float, <$float>::max);
            let small = |n| Complex::new((n % 9) as $float, (n % 7) as $float);
            check(ReduceOp::Sum, DType::$complex, small, |a, b| a + b);
            let i = Complex::<$float>::i();
            let powers = scan(ReduceOp::Product, DType::$complex, [1, 20_000, 1], &[i; 20_000]);
            assert!(powers.iter().zip(1..).all(|(&power, n)| power == i.powi(n % 4)));
        )*};
    }
    check_all!(f32: F32, C64; f64: F64, C128);
}

#[test]
fn nan_propagates_and_negative_zero_is_the_lesser() {
    let nan = f32::NAN;
    for (op, data, expected) in [
        (ReduceOp::Min, [0.0, -0.0, 0.0, nan, -1.0], [0.0, -0.0, -0.0, nan, nan]),
        (ReduceOp::Max, [-0.0, 0.0, -0.0, nan, 1.0], [-0.0, 0.0, 0.0, nan, nan]),
        (ReduceOp::Sum, [-0.0, -0.0, 0.0, nan, 1.0], [-0.0, -0.0, 0.0, nan, nan]),
    ] {
        let got = scan(op, DType::F32, [1, 5, 1], &data);
        assert_eq!(format!("{got:?}"), format!("{expected:?}"));
    }
}

#[test]
fn a_long_float_sum_stays_accurate() {
    // Adding these one by one is wrong by a hundredth.
    let sums = scan(ReduceOp::Sum, DType::F32, [1, 1 << 21, 1], &vec![0.1f32; 1 << 21]);
    for (&sum, count) in sums.iter().zip(1..) {
        let exact = f64::from(0.1f32) * f64::from(count);
        assert!((f64::from(sum) - exact).abs() < 2e-6 * exact, "{sum} after {count}");
    }
}
