//! Factors must have their form and multiply back to the operand, on awkward matrices too.

use num_complex::Complex64;
use rexla_ir::DType;
use rexla_ir::routine::Routine;

use crate::matrix::{Matrix, awkward};
use crate::numbers::{DTYPES, epsilon, random};
use crate::{Tensor, run};

/// The last is computed in its own precision, and is past the sizes of the blocks.
const SQUARES: [(usize, usize); 7] =
    [(1, 1), (2, 2), (3, 3), (9, 9), (24, 24), (33, 33), (131, 131)];
const OBLONGS: [(usize, usize); 12] = [
    (1, 5),
    (5, 1),
    (3, 2),
    (2, 3),
    (21, 8),
    (7, 16),
    (33, 9),
    (9, 33),
    (40, 31),
    (130, 35),
    (65, 90),
    (140, 67),
];

/// Runs a batch for each type and shape, and checks each matrix with its results and a tolerance.
fn each(
    routine: Routine,
    shapes: &[(usize, usize)],
    operands: impl Fn(Matrix) -> Vec<Matrix>,
    check: impl Fn(&[Matrix], &[Matrix], f64),
) {
    let mut rng = fastrand::Rng::with_seed(5);
    for (dtype, &(m, n)) in DTYPES.iter().flat_map(|&d| shapes.iter().map(move |shape| (d, shape)))
    {
        // It takes the paths of `c128`, so it skips the slowest.
        if dtype == DType::C64 && m * n > 10_000 {
            continue;
        }
        let cases: Vec<Vec<Matrix>> =
            awkward(&mut rng, dtype, m, n).into_iter().map(&operands).collect();
        // Small matrices run side by side in a long batch, and one by one in a short one.
        let lengths = [cases.len(), 3].into_iter().take(if m.max(n) <= 32 { 2 } else { 1 });
        for cases in lengths.flat_map(|length| cases.chunks(length)) {
            let stack =
                |arg| Matrix::stack(dtype, &cases.iter().map(|c| &c[arg]).collect::<Vec<_>>());
            let args: Vec<Tensor> = (0..cases[0].len()).map(stack).collect();
            let results = run(routine, &args.iter().collect::<Vec<_>>());
            for number in 0..cases.len() {
                println!("{routine:?} of {}, matrix {number}", args[0].ty);
                let pick =
                    |all: &[Tensor]| all.iter().map(|t| Matrix::of(t, number)).collect::<Vec<_>>();
                let mut rounding = epsilon(dtype) + m.max(n) as f64 * f64::EPSILON;
                if dtype == DType::F32 && args[0].ty.dims[1..].iter().all(|&extent| extent >= 64) {
                    // These are computed in single precision.
                    rounding *= (m.max(n) as f64).sqrt();
                }
                check(&pick(&args), &pick(&results), 8.0 * rounding);
            }
        }
    }
}

/// Fills what must not be read with NaN.
fn triangle(a: &Matrix, lower: bool) -> Matrix {
    a.map(|i, j, x| if i == j || (j < i) == lower { x } else { f64::NAN.into() })
}

fn hermitian(a: &Matrix) -> Matrix {
    a.map(|i, j, x| {
        if i == j {
            x.re.into()
        } else if j < i {
            x
        } else {
            a[(j, i)].conj()
        }
    })
}

fn assert_descending(values: &Matrix) {
    assert!(values.data.is_sorted_by(|a, b| a.norm() >= b.norm()), "{:?}", values.data);
}

#[test]
fn triangular_solves_read_one_triangle() {
    for lower in [true, false] {
        let operands = |b: Matrix| {
            let (n, scale) = (b.rows as f64, b.largest().max(1.0));
            let a = Matrix::new(b.rows, b.rows, |i, j| {
                b[(i, j % b.columns)] / scale + if i == j { 2.0 * n } else { 0.0 }
            });
            vec![triangle(&a, lower), b]
        };
        let shapes = [&SQUARES[..], &OBLONGS].concat();
        each(Routine::TriangularSolve { lower }, &shapes, operands, |args, x, tolerance| {
            let a = args[0].map(|_, _, x| if x.is_nan() { 0.0.into() } else { x });
            a.times(&x[0]).assert_near(&args[1], tolerance);
        });
    }
}

#[test]
fn cholesky_reads_the_lower_triangle() {
    let operands = |a: Matrix| {
        let shift = 2.0 * a.rows as f64 * if a.largest() > 0.0 { a.largest() } else { 1.0 };
        vec![triangle(&a.map(|i, j, x| if i == j { x + shift } else { x }), true)]
    };
    each(Routine::Cholesky, &SQUARES, operands, |a, l, tolerance| {
        assert!(
            l[0].all(
                |i, j, x| j < i || (x.im == 0.0 && if i == j { x.re > 0.0 } else { x.re == 0.0 })
            )
        );
        l[0].times(&l[0].adjoint()).assert_near(&hermitian(&a[0]), tolerance);
    });
}

#[test]
fn lu_pivots_by_magnitude() {
    each(
        Routine::Lu,
        &SQUARES,
        |a| vec![a],
        |a, results, tolerance| {
            let [rows, l, u] = results else { panic!() };
            let rows: Vec<usize> = rows.data.iter().map(|row| row.re as usize).collect();
            assert!((0..rows.len()).all(|row| rows.contains(&row)));
            assert!(l.all(|i, j, x| if j < i {
                x.norm() <= 1.0 + tolerance
            } else {
                x == f64::from(i == j).into()
            }));
            assert!(u.all(|i, j, x| j >= i || x == 0.0.into()));
            l.times(u).assert_near(&a[0].map(|i, j, _| a[0][(rows[i], j)]), tolerance);
        },
    );
}

#[test]
fn qr_has_a_diagonal_that_is_not_negative() {
    for complete in [false, true] {
        let shapes = [&SQUARES[..if complete { 2 } else { 7 }], &OBLONGS].concat();
        each(
            Routine::Qr { complete },
            &shapes,
            |a| vec![a],
            |a, results, tolerance| {
                let [q, r] = results else { panic!() };
                assert!(r.all(|i, j, x| j > i
                    || (x.im == 0.0 && if i == j { x.re >= 0.0 } else { x.re == 0.0 })));
                q.assert_orthonormal(tolerance);
                q.times(r).assert_near(&a[0], tolerance);
            },
        );
    }
}

fn check_eigh(a: &[Matrix], results: &[Matrix], tolerance: f64) {
    let [values, vectors] = results else { panic!() };
    assert_descending(values);
    vectors.assert_orthonormal(tolerance);
    let scaled = vectors.map(|_, j, x| x * values.data[j]);
    scaled.times(&vectors.adjoint()).assert_near(&hermitian(&a[0]), tolerance);
}

#[test]
fn eigenvalues_descend_in_magnitude() {
    let shapes = [&SQUARES[..], &[(4, 4), (6, 6), (7, 7)]].concat();
    each(Routine::Eigh, &shapes, |a| vec![triangle(&a, true)], check_eigh);
}

fn check_svd(a: &[Matrix], results: &[Matrix], tolerance: f64) {
    let [u, s, vh] = results else { panic!() };
    assert_descending(s);
    assert!(s.all(|_, _, x| x.re.is_sign_positive()));
    u.assert_orthonormal(tolerance);
    vh.adjoint().assert_orthonormal(tolerance);
    let scaled =
        Matrix::new(u.rows, vh.rows, |i, j| s.data.get(j).map_or(0.0.into(), |s| u[(i, j)] * s));
    scaled.times(vh).assert_near(&a[0], tolerance);
}

#[test]
fn singular_values_descend() {
    for complete in [false, true] {
        let shapes = [&SQUARES[..if complete { 2 } else { 7 }], &OBLONGS].concat();
        each(Routine::Svd { complete }, &shapes, |a| vec![a], check_svd);
    }
}

/// Each result of a routine on square `f32` matrices, as it prints.
fn printed(routine: Routine, args: &[&[f32]]) -> String {
    let args: Vec<Tensor> =
        args.iter().map(|a| Tensor::new(DType::F32, &[a.len().isqrt(); 2], a)).collect();
    let results = run(routine, &args.iter().collect::<Vec<_>>());
    let reals = |result: &Tensor| result.numbers().iter().map(|z| z.re as f32).collect();
    format!("{:?}", results.iter().map(reals).collect::<Vec<Vec<f32>>>())
}

#[test]
fn what_is_free_follows_a_convention() {
    let svd = Routine::Svd { complete: true };
    assert_eq!(printed(svd, &[&[0.0]]), "[[1.0], [0.0], [1.0]]");
    assert_eq!(printed(svd, &[&[-2.0]]), "[[1.0], [2.0], [-1.0]]");
    assert_eq!(
        printed(Routine::Eigh, &[&[1.0, 0.0, 0.0, 1.0]]),
        "[[1.0, 1.0], [1.0, 0.0, 0.0, 1.0]]"
    );
    assert_eq!(
        printed(Routine::Eigh, &[&[-1.0, 0.0, 0.0, 1.0]]),
        "[[1.0, -1.0], [0.0, 1.0, 1.0, 0.0]]"
    );
    assert_eq!(
        printed(Routine::Eigh, &[&[-1.0, 2.0, 2.0, -1.0]]),
        "[[-3.0, 1.0], [0.70710677, 0.70710677, -0.70710677, 0.70710677]]"
    );
    assert_eq!(
        printed(Routine::Lu, &[&[-2.0, 1.0, 2.0, 3.0]]),
        "[[0.0, 1.0], [1.0, 0.0, -1.0, 1.0], [-2.0, 1.0, 0.0, 4.0]]"
    );
    assert_eq!(
        printed(Routine::Lu, &[&[0.0, 1.0, 0.0, 3.0]]),
        "[[0.0, 1.0], [1.0, 0.0, 0.0, 1.0], [0.0, 1.0, 0.0, 3.0]]"
    );
}

#[test]
fn a_bad_pivot_gives_infinity_or_nan() {
    assert_eq!(printed(Routine::TriangularSolve { lower: true }, &[&[0.0], &[1.0]]), "[[inf]]");
    assert_eq!(printed(Routine::Cholesky, &[&[1.0, 0.0, 2.0, 1.0]]), "[[1.0, 0.0, 2.0, NaN]]");
    assert_eq!(printed(Routine::Cholesky, &[&[-1.0]]), "[[NaN]]");
    assert!(printed(Routine::Cholesky, &[&[0.0, 1.0, 1.0, 0.0]]).ends_with("NaN]]"));
}

#[test]
fn a_semidefinite_matrix_has_a_cholesky_factor() {
    assert_eq!(printed(Routine::Cholesky, &[&[0.0, 0.0, 0.0, 4.0]]), "[[0.0, 0.0, 0.0, 2.0]]");
    assert_eq!(printed(Routine::Cholesky, &[&[25.0; 4]]), "[[5.0, 0.0, 5.0, 0.0]]");
}

#[test]
fn a_tall_matrix_keeps_its_smallest_singular_value() {
    let (rows, small) = (4096, 2f64.powi(-40));
    let data: Vec<f64> = (0..rows).flat_map(|i| [1.0, 1.0 + [small, -small][i % 2]]).collect();
    let a = Tensor::new(DType::F64, &[rows, 2], &data);
    let r = run(Routine::Qr { complete: false }, &[&a])[1].data::<f64>()[3];
    let s = run(Routine::Svd { complete: false }, &[&a])[1].data::<f64>()[1];
    assert!((r / (64.0 * small) - 1.0).abs() < 0.01, "{r}");
    assert!((s * 2f64.sqrt() / (64.0 * small) - 1.0).abs() < 0.01, "{s}");
}

#[test]
fn a_diagonal_keeps_its_values_however_small() {
    let a = Tensor::new(DType::F64, &[3, 3], &[1e-200, 0.0, 0.0, 0.0, -3.0, 0.0, 0.0, 0.0, 1e-20]);
    assert_eq!(run(Routine::Eigh, &[&a])[0].data::<f64>(), [-3.0, 1e-20, 1e-200]);
    assert_eq!(run(Routine::Svd { complete: true }, &[&a])[1].data::<f64>(), [3.0, 1e-20, 1e-200]);
}

/// `run` compares the bits of one thread and of three, which share a matrix only if it is alone.
#[test]
fn threads_that_share_a_matrix_change_no_bit() {
    use Routine::*;
    let (mut rng, complete) = (fastrand::Rng::with_seed(7), false);
    for (dtype, n) in [(DType::F32, 301), (DType::C128, 141)] {
        let noise = Matrix { rows: n, columns: n, data: random(&mut rng, n * n) };
        let a = Matrix::stack(dtype, &[&noise.map(|i, j, x| x + f64::from(i == j) * n as f64)]);
        let solves = [true, false].map(|lower| TriangularSolve { lower });
        for routine in
            [Cholesky, Lu, Qr { complete }, Eigh, Svd { complete }].into_iter().chain(solves)
        {
            let results = run(routine, &[&a, &a][..1 + usize::from(solves.contains(&routine))]);
            assert!(
                results.iter().flat_map(Tensor::numbers).all(Complex64::is_finite),
                "{routine:?}"
            );
        }
    }
}

/// A band goes through the first reduction unchanged, so these aim at the merges: with clusters,
/// exact ties, and parts whose squares vanish.
#[test]
fn clustered_and_graded_bands_keep_orthogonal_vectors() {
    let mut rng = fastrand::Rng::with_seed(8);
    let scales = [0.0, 1.0, 1.0, 1.0, 1e-4, 1e-8, 1e-15, 1e-16, 1e-30, 1e-160, 1e-320];
    for round in 0..200 {
        let (dtype, n) =
            if round % 16 == 0 { (DType::F32, 70) } else { (DType::F64, rng.usize(2..30)) };
        let [noise, few @ ..] = [(); 4].map(|()| rng.choice(scales).unwrap());
        let (run_length, slope) = (rng.usize(1..9), f64::from(rng.u8(..3) == 0));
        let (mut band, mut sizes) = (Vec::new(), [1.0; 2]);
        for i in 0..n {
            if i % run_length == 0 && i > 0 {
                sizes = sizes.map(|_| rng.choice(few).unwrap());
            }
            let [on, beside] = sizes.map(|size| size * (1.0 + noise * rng.f64()));
            band.push([on + slope * i.abs_diff(n / 2) as f64, beside]);
        }
        let a = Matrix::new(n, n, |i, j| band[i].get(i.wrapping_sub(j)).map_or(0.0, |&x| x).into());
        let (a, tolerance) =
            (Matrix::stack(dtype, &[&a]), 8.0 * epsilon(dtype) * (n as f64).sqrt());
        let factors =
            |routine| run(routine, &[&a]).iter().map(|t| Matrix::of(t, 0)).collect::<Vec<_>>();
        println!("round {round}");
        check_eigh(&[Matrix::of(&a, 0)], &factors(Routine::Eigh), tolerance);
        check_svd(&[Matrix::of(&a, 0)], &factors(Routine::Svd { complete: true }), tolerance);
    }
}

#[test]
fn nan_and_infinity_spoil_only_their_own_matrix() {
    use Routine::*;
    let (solve, complete) = (TriangularSolve { lower: true }, true);
    for routine in [solve, Cholesky, Lu, Qr { complete }, Eigh, Svd { complete }] {
        for (dtype, n) in DTYPES.into_iter().flat_map(|dtype| [2, 33].map(|n| (dtype, n))) {
            let good =
                Matrix::new(n, n, |i, j| Complex64::new(if i == j { 99.0 } else { 1.0 }, 0.5));
            let with =
                |bad: f64| good.map(|i, j, x| if (i, j) == (n - 1, 0) { bad.into() } else { x });
            let a = Matrix::stack(dtype, &[&with(f64::NAN), &good, &with(f64::INFINITY)]);
            let results = run(routine, &[&a, &a][..1 + usize::from(routine == solve)]);
            let finite =
                |at| results.iter().all(|r| Matrix::of(r, at).all(|_, _, x| x.is_finite()));
            assert_eq!([0, 1, 2].map(finite), [false, true, false], "{routine:?} of {}", a.ty);
        }
    }
}

#[test]
fn a_small_matrix_gives_the_same_bits_beside_any_others() {
    use Routine::*;
    let (mut rng, complete) = (fastrand::Rng::with_seed(9), true);
    for routine in [Lu, Qr { complete }, Eigh, Svd { complete }] {
        let all = awkward(&mut rng, DType::F64, 5, 5);
        let together = run(routine, &[&Matrix::stack(DType::F64, &all.iter().collect::<Vec<_>>())]);
        for (number, a) in all.iter().enumerate() {
            let alone = run(routine, &[&Matrix::stack(DType::F64, &[a])]);
            for (together, alone) in together.iter().zip(&alone) {
                let [x, y] = [Matrix::of(together, number), Matrix::of(alone, 0)].map(|it| it.data);
                assert_eq!(format!("{x:?}"), format!("{y:?}"), "{routine:?}, matrix {number}");
            }
        }
    }
}
