//! The Fourier transform and linear algebra as they are compiled for a GPU, held to their definitions.
//! They run on the CPU, and on CUDA too where there is a driver.

#![cfg(all(feature = "cpu", feature = "cuda"))]

use std::f64::consts::TAU;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use fastrand::Rng;
use num_complex::Complex64 as C;
use rexla_cpu::{CpuDevice, Options};
use rexla_cuda::{CudaDevice, Driver};
use rexla_ir::graph::Builder;
use rexla_ir::plan::Step;
use rexla_ir::{DType, Literal, Module, Number, Op, Routine, TensorType};
use rexla_runtime::{Client, Executable, Progress, Run, Target};

const MATRIX_TYPES: [DType; 4] = [DType::F32, DType::F64, DType::C64, DType::C128];

static GPU: LazyLock<Option<Arc<CudaDevice>>> = LazyLock::new(|| {
    Driver::load().ok().map(|driver| Arc::new(CudaDevice::open(&driver, 0).unwrap()))
});

static CLIENTS: LazyLock<Vec<Client>> = LazyLock::new(|| {
    let cpu = Arc::new(CpuDevice::new(Options::default()).unwrap());
    let gpu = GPU.clone();
    assert!(gpu.is_some() || std::env::var_os("REXLA_SIM_PROFILE").is_none(), "no simulator");
    let gpu = gpu.map(|device| Client::new(device));
    let expanding = Target { has_attention: false, bundled_map: 0, ..Target::GPU };
    std::iter::once(Client::with_target(expanding, cpu)).chain(gpu).collect()
});

#[derive(Clone, PartialEq)]
struct Data {
    ty: TensorType,
    bytes: Vec<u8>,
}

impl Data {
    fn new(dtype: DType, dims: &[i64], mut element: impl FnMut(usize) -> C) -> Self {
        let ty = TensorType::new(dtype, dims);
        let parts = |z: C| [z.re, z.im].into_iter().take(1 + usize::from(dtype.is_complex()));
        let parts = (0..ty.elements() as usize).flat_map(|at| parts(element(at)));
        let bytes = parts.flat_map(|x| Literal::new(dtype, Number::Float(x)).to_bytes()).collect();
        Self { ty, bytes }
    }

    fn ints(dtype: DType, dims: &[i64], values: &[i64]) -> Self {
        let bytes = values.iter().flat_map(|&x| Literal::int(dtype, x).to_bytes()).collect();
        Self { ty: TensorType::new(dtype, dims), bytes }
    }

    fn values(&self) -> Vec<C> {
        let real = self.ty.dtype.real();
        let part = |bytes: &[u8]| match Literal::from_bytes(real, bytes).number() {
            Number::Float(x) => x,
            Number::Int(x) => x as f64,
        };
        let element =
            |bytes: &[u8]| C::new(part(bytes), bytes.chunks(real.bytes()).nth(1).map_or(0.0, part));
        self.bytes.chunks(self.ty.dtype.bytes()).map(element).collect()
    }

    fn matrices(&self) -> Vec<Matrix> {
        let &[m, n] = self.ty.dims.last_chunk().unwrap();
        let matrix = |all: &[C]| all.chunks(n as usize).map(<[C]>::to_vec).collect();
        self.values().chunks((m * n) as usize).map(matrix).collect()
    }
}

type Matrix = Vec<Vec<C>>;

fn product(a: &Matrix, b: &Matrix) -> Matrix {
    let element = |row: &[C], j: usize| row.iter().zip(b).map(|(x, b)| x * b[j]).sum();
    a.iter().map(|row| (0..b[0].len()).map(|j| element(row, j)).collect()).collect()
}

fn adjoint(a: &Matrix) -> Matrix {
    (0..a[0].len()).map(|j| a.iter().map(|row| row[j].conj()).collect()).collect()
}

fn entries(a: &Matrix) -> impl Iterator<Item = (usize, usize, C)> {
    a.iter().enumerate().flat_map(|(i, row)| row.iter().enumerate().map(move |(j, &x)| (i, j, x)))
}

fn random(rng: &mut Rng) -> C {
    C::new(rng.f64() * 2.0 - 1.0, rng.f64() * 2.0 - 1.0)
}

/// No element may be off by more than `ulps` roundings of the largest expected one.
#[track_caller]
fn assert_close(found: &[C], expected: &[C], ty: &TensorType, ulps: f64) {
    let epsilon = if ty.dtype.real() == DType::F32 { f32::EPSILON.into() } else { f64::EPSILON };
    let bound = ulps * epsilon * expected.iter().fold(0.0, |most, x| x.l1_norm().max(most));
    assert_eq!(found.len(), expected.len());
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).l1_norm() <= bound, "{ty} at {at}: {found}, not {expected}");
    }
}

fn module(routine: Routine, types: &[&TensorType]) -> Module {
    let mut builder = Builder::default();
    let args: Vec<_> = types.iter().map(|&ty| builder.parameter(ty.clone()).unwrap()).collect();
    let id = builder.add(Op::Routine(routine), &args).unwrap();
    let outputs = match routine.result_types(types).unwrap().len() {
        1 => vec![id],
        count => builder.results(id, count).unwrap(),
    };
    builder.close(outputs).unwrap();
    builder.finish().unwrap()
}

/// The results on each device. No plan may leave a step to the host or wait for the device.
fn run<const N: usize>(routine: Routine, args: &[&Data]) -> Vec<[Data; N]> {
    let module = Arc::new(module(routine, &args.iter().map(|arg| &arg.ty).collect::<Vec<_>>()));
    let on = |client: &Client| {
        let executable = client.compile(&module).unwrap();
        let waits = |step: &Step| matches!(step, Step::While { .. } | Step::Cond { .. });
        assert!(!executable.plan().steps().any(waits), "{routine:?}");
        assert!(executable.plan().own_routines().all(|it| it.routine.has_gpu_kernels(&it.args[0])));
        // The host's routine would hide a kernel that has failed its check.
        assert_eq!(GPU.iter().flat_map(|gpu| gpu.fallbacks()).next(), None);
        results(client, executable, args)
    };
    CLIENTS.iter().map(on).collect()
}

fn results<const N: usize>(client: &Client, code: Arc<Executable>, args: &[&Data]) -> [Data; N] {
    let inputs = args.iter().map(|arg| client.upload(&arg.bytes).unwrap()).collect();
    let mut run = Run::new(code.clone(), inputs).unwrap();
    let Progress::Done(outputs) = run.advance(Duration::from_secs(600)).unwrap() else {
        panic!("it does not end")
    };
    std::array::from_fn(|at| Data {
        ty: code.plan().outputs[at].ty.clone(),
        bytes: outputs[at].to_vec().unwrap(),
    })
}

#[test]
fn fft_matches_the_sum_that_defines_it() {
    let mut rng = Rng::with_seed(4);
    for n in [1, 2, 8, 13, 15, 31, 33, 67, 182, 243, 257, 400, 1024] {
        for (dtype, inverse) in [(DType::C64, n % 3 == 0), (DType::C128, n % 3 != 0)] {
            let a = Data::new(dtype, &[2, n as i64], |_| random(&mut rng));
            let (sign, scale) = if inverse { (TAU, n as f64) } else { (-TAU, 1.0) };
            let turn = |at: usize| (at as f64 - if 2 * at > n { n as f64 } else { 0.0 }) / n as f64;
            let roots: Vec<C> = (0..n).map(|at| C::cis(sign * turn(at))).collect();
            let (values, roots) = (a.values(), &roots);
            let expected: Vec<C> = (values.chunks(n))
                .flat_map(|row| {
                    (0..n)
                        .map(move |k| (0..n).map(|j| row[j] * roots[j * k % n]).sum::<C>() / scale)
                })
                .collect();
            // In f64 most of the error is that of the plain sum above.
            let ulps = if dtype == DType::C64 { 4.0 } else { 16.0 };
            for [found] in run(Routine::Fft { inverse }, &[&a]) {
                assert_close(&found.values(), &expected, &a.ty, ulps);
            }
        }
    }
}

/// A sum of a few waves has only their frequencies, at any length.
#[test]
fn fft_of_long_or_many_rows_finds_each_wave() {
    let mut rng = Rng::with_seed(9);
    let cases = [
        (DType::C64, 700, 6),
        (DType::C64, 1, 4096),
        (DType::C128, 3, 2048),
        (DType::C128, 2, 4096),
        (DType::C64, 3, 3 * 5 * 7 * 11 * 13),
        (DType::C64, 2, 4099),
        // Three passes.
        (DType::C128, 1, 5 << 16),
    ];
    for (dtype, rows, n) in cases {
        let mut waves = || [(); 3].map(|()| (rng.usize(..n), random(&mut rng)));
        let waves: Vec<_> = (0..rows).map(|_| waves()).collect();
        let dims = [rows as i64, n as i64];
        let signal = Data::new(dtype, &dims, |at| {
            let wave =
                |&(k, size): &(usize, C)| size * C::cis(TAU * (k * at % n) as f64 / n as f64);
            waves[at / n].iter().map(wave).sum()
        });
        let spectrum = Data::new(dtype, &dims, |at| {
            waves[at / n].iter().filter(|wave| wave.0 == at % n).map(|wave| wave.1 * n as f64).sum()
        });
        for (inverse, from, to) in [(false, &signal, &spectrum), (true, &spectrum, &signal)] {
            for [found] in run(Routine::Fft { inverse }, &[from]) {
                assert_close(&found.values(), &to.values(), &to.ty, 16.0);
            }
        }
    }
}

#[test]
fn fft_of_exact_inputs_has_exact_zeros() {
    for dtype in [DType::F32, DType::C64] {
        let step = Data::new(dtype, &[4], |at| f64::from(at < 2).into());
        for [found] in run(Routine::Fft { inverse: false }, &[&step]) {
            assert_eq!(found.values(), [2.0.into(), 1.0 - C::I, C::ZERO, 1.0 + C::I]);
        }
    }
    let ones = Data::new(DType::C64, &[32], |_| C::ONE);
    for [found] in run(Routine::Fft { inverse: true }, &[&ones]) {
        assert_eq!(found.values(), [vec![C::ONE], vec![C::ZERO; 31]].concat());
    }
}

/// Each type at each small size, each size of team, and several panels and tiles.
fn square_cases() -> impl Iterator<Item = (DType, usize)> {
    let small = [1, 2, 5, 33].into_iter().flat_map(|n| MATRIX_TYPES.map(|dtype| (dtype, n)));
    let real =
        [4, 16, 19, 32, 64, 97].into_iter().zip([DType::F32, DType::F64].into_iter().cycle());
    small.chain(real.map(|(n, dtype)| (dtype, n))).chain([(DType::F32, 151)])
}

#[test]
fn triangular_solve_reads_one_triangle() {
    let mut rng = Rng::with_seed(5);
    for ((dtype, n), lower) in square_cases().flat_map(|case| [(case, true), (case, false)]) {
        let is_read = |at: usize| if lower { at / n % n >= at % n } else { at / n % n <= at % n };
        let dims = [3, n as i64, n as i64];
        let clean = Data::new(dtype, &dims, |at| match at / n % n == at % n {
            true => random(&mut rng) + 2.0,
            false => random(&mut rng) * f64::from(is_read(at)) / n as f64,
        });
        let values = clean.values();
        let a =
            Data::new(dtype, &dims, |at| if is_read(at) { values[at] } else { C::ONE * f64::NAN });
        let sides = if n == 97 { 67 } else { [1, 3][(n + usize::from(lower)) % 2] };
        let b = Data::new(dtype, &[3, n as i64, sides], |_| random(&mut rng));
        for [x] in run(Routine::TriangularSolve { lower }, &[&a, &b]) {
            for ((a, x), b) in clean.matrices().iter().zip(x.matrices()).zip(b.matrices()) {
                assert_close(&product(a, &x).concat(), &b.concat(), &clean.ty, 16.0);
            }
        }
    }
}

#[test]
fn cholesky_reads_the_lower_triangle() {
    let mut rng = Rng::with_seed(6);
    for (dtype, n) in square_cases() {
        let dims = [3, n as i64, n as i64];
        let factors = Data::new(dtype, &dims, |at| {
            random(&mut rng) + f64::from(at / n % n == at % n) * (2 * n) as f64
        });
        let squares = factors.matrices().into_iter().map(|f| product(&f, &adjoint(&f)).concat());
        let whole: Vec<C> = squares.flatten().collect();
        let a = Data::new(dtype, &dims, |at| {
            whole[at] * if at / n % n < at % n { f64::NAN } else { 1.0 }
        });
        for [l] in run(Routine::Cholesky, &[&a]) {
            for (l, whole) in l.matrices().iter().zip(whole.chunks(n * n)) {
                assert!(entries(l).all(|(i, j, x)| i >= j || x == C::ZERO), "{}", a.ty);
                assert!((0..n).all(|i| l[i][i].re > 0.0 && l[i][i].im == 0.0), "{}", a.ty);
                assert_close(&product(l, &adjoint(l)).concat(), whole, &a.ty, 16.0);
            }
        }
    }
    let not_definite = Data::ints(DType::F32, &[2, 2, 2], &[1, 2, 2, 1, 0, 1, 1, 0]);
    for [l] in run(Routine::Cholesky, &[&not_definite]) {
        assert!(l.matrices().iter().all(|l| l[1][1].is_nan()));
    }
}

#[test]
fn cholesky_clears_the_columns_of_a_semidefinite_matrix_and_stops_at_a_negative_pivot() {
    const N: usize = 70;
    let ones = Data::new(DType::F32, &[N as i64; 2], |_| C::ONE);
    for [l] in run(Routine::Cholesky, &[&ones]) {
        assert!(entries(&l.matrices()[0]).all(|(_, j, x)| x == f64::from(j == 0).into()));
    }
    let element = |i, j| f64::from(i == j) * if i == 40 { -4.0 } else { 4.0 };
    let indefinite = Data::new(DType::F64, &[N as i64; 2], |at| element(at / N, at % N).into());
    for [l] in run(Routine::Cholesky, &[&indefinite]) {
        assert!(entries(&l.matrices()[0]).all(|(i, j, x)| match i >= j && j >= 40 {
            true => x.is_nan(),
            false => x == (2.0 * f64::from(i == j)).into(),
        }));
    }
}

#[test]
fn a_large_batch_of_small_matrices_is_factored_and_solved() {
    let mut rng = Rng::with_seed(10);
    let (dims, is_diagonal) = ([131, 3, 3], |at: usize| (at % 9).is_multiple_of(4));
    let lower = Data::new(DType::F32, &dims, |at| match is_diagonal(at) {
        true => 2.0.into(),
        false => f64::from(rng.i8(-3..=3) * i8::from(at % 9 / 3 > at % 3)).into(),
    });
    let all = lower.matrices();
    let transposed: Vec<C> = all.iter().flat_map(|l| adjoint(l).concat()).collect();
    let squares: Vec<C> = all.iter().flat_map(|l| product(l, &adjoint(l)).concat()).collect();
    let a = Data::new(DType::F32, &dims, |at| squares[at]);
    for [l] in run(Routine::Cholesky, &[&a]) {
        assert_eq!(l.values(), lower.values());
    }
    for [x] in run(Routine::TriangularSolve { lower: true }, &[&lower, &a]) {
        assert_eq!(x.values(), transposed);
    }
    for [rows, l, u] in run(Routine::Lu, &[&a]) {
        let ordered = rows.values().into_iter().enumerate();
        let ordered =
            ordered.flat_map(|(at, row)| &squares[(at / 3 * 3 + row.re as usize) * 3..][..3]);
        let products =
            l.matrices().into_iter().zip(u.matrices()).map(|(l, u)| product(&l, &u).concat());
        let products: Vec<C> = products.flatten().collect();
        assert_close(&products, &ordered.copied().collect::<Vec<_>>(), &a.ty, 6.0);
    }
}

/// An ordinary matrix, one with a column of zeros and equal rows, and one of zeros.
fn of_every_rank(rng: &mut Rng, dtype: DType, [m, n]: [usize; 2]) -> Data {
    let values: Vec<C> = (0..m * n).map(|_| random(rng)).collect();
    Data::new(dtype, &[3, m as i64, n as i64], |at| match (at / (m * n), at / n % m, at % n) {
        (0, ..) => values[at],
        (1, i, j) if j != n / 2 => values[i / 2 * n + j],
        _ => C::ZERO,
    })
}

#[test]
fn lu_pivots_and_takes_singular_matrices() {
    let mut rng = Rng::with_seed(7);
    for (dtype, n) in square_cases() {
        let a = of_every_rank(&mut rng, dtype, [n, n]);
        for [rows, l, u] in run(Routine::Lu, &[&a]) {
            let (rows, l, u) = (rows.values(), l.matrices(), u.matrices());
            for (((whole, rows), l), u) in a.matrices().iter().zip(rows.chunks(n)).zip(&l).zip(&u) {
                assert!((0..n).all(|row| rows.contains(&(row as f64).into())), "{}", a.ty);
                assert!(entries(l).all(|(i, j, x)| match i > j {
                    true => x.norm() <= 1.0 + 1e-6,
                    false => x == f64::from(i == j).into(),
                }));
                assert!(entries(u).all(|(i, j, x)| i <= j || x == C::ZERO), "{}", a.ty);
                let ordered: Matrix =
                    rows.iter().map(|row| whole[row.re as usize].clone()).collect();
                assert_close(&product(l, u).concat(), &ordered.concat(), &a.ty, 2.0 * n as f64);
            }
        }
    }
    let ties = Data::ints(DType::F32, &[3, 3], &[1, 0, 0, -2, 0, 1, 2, 0, 3]);
    let nan = Data::new(DType::F32, &[3, 3], |_| f64::NAN.into());
    for (a, expected) in [(ties, [1, 0, 2]), (nan, [0, 1, 2])] {
        for [rows, _, _] in run(Routine::Lu, &[&a]) {
            assert!(rows == Data::ints(DType::S32, &[3], &expected), "{:?}", rows.values());
        }
    }
}

#[test]
fn lu_passes_over_a_nan_as_the_host_does() {
    let host = Client::new(Arc::new(CpuDevice::new(Options::default()).unwrap()));
    let mut rng = Rng::with_seed(9);
    for (dtype, n) in square_cases().filter(|&(_, n)| (2..=64).contains(&n)) {
        // The first column has a NaN above its largest element, below it, and below a zero.
        let a = Data::new(dtype, &[3, n as i64, n as i64], |at| {
            match (at / (n * n), at / n % n, at % n) {
                (0, 0, 0) => f64::NAN.into(),
                (1 | 2, i, 0) if i == n - 1 => f64::NAN.into(),
                (2, _, 0) => C::ZERO,
                _ => random(&mut rng),
            }
        });
        let module = Arc::new(module(Routine::Lu, &[&a.ty]));
        let [rows, l, u] = results(&host, host.compile(&module).unwrap(), &[&a]);
        let nans = |x: &Data| x.values().into_iter().map(C::is_nan).collect::<Vec<_>>();
        assert!(u.matrices().iter().all(|u| !u[0][0].is_nan()), "{}", a.ty);
        for found in run::<3>(Routine::Lu, &[&a]) {
            assert_eq!(found[0].values(), rows.values(), "{}", a.ty);
            assert!(nans(&found[1]) == nans(&l) && nans(&found[2]) == nans(&u), "{}", a.ty);
        }
    }
}

#[test]
fn qr_ends_on_a_nan_and_keeps_it_from_the_rest_of_the_batch() {
    for n in [3, 40] {
        let element = |at: usize| if at.is_multiple_of(n + 1) { -2.0 } else { 0.0 };
        let a = Data::new(DType::F32, &[2, n as i64, n as i64], |at| match at {
            0 => f64::NAN.into(),
            _ => element(at % (n * n)).into(),
        });
        for [q, r] in run(Routine::Qr { complete: false }, &[&a]) {
            for (factor, scale) in [(q, 0.5), (r, -1.0)] {
                let wanted: Vec<C> = (0..n * n).map(|at| (scale * element(at)).into()).collect();
                assert!(factor.values()[0].is_nan());
                assert_eq!(factor.values()[n * n..], wanted);
            }
        }
    }
}

#[test]
fn a_real_qr_has_kernels_unless_it_is_skinny_or_tiny_and_in_a_loop() {
    let has_kernels = |x: &str, is_looped: bool| {
        let factor = "%f = qr %x\n%y = result %f index=0";
        let text = match is_looped {
            false => format!("graph main(%x: {x}) {{\n{factor}\nreturn %y\n}}"),
            true => format!(
                "graph test(%x: {x}) {{
                   %go = any %x
                   return %go
                 }}
                 graph body(%x: {x}) {{
                   {factor}
                   return %y
                 }}
                 graph main(%x: {x}) {{
                   %loop = while %x test=@test body=@body
                   %y = result %loop index=0
                   return %y
                 }}"
            ),
        };
        let executable = CLIENTS[0].compile(&Arc::new(rexla_ir::syntax::parse(&text).unwrap()));
        !executable.unwrap().plan().routines.is_empty()
    };
    let alone = ["f32[4,4]", "f32[1024,2]", "f64[99,2000,3]", "f32[2000,3]", "c64[4,4]"];
    assert_eq!(alone.map(|x| has_kernels(x, false)), [true, true, true, false, false]);
    assert_eq!(["f32[4,4]", "f32[17,17]"].map(|x| has_kernels(x, true)), [false, true]);
}

#[test]
fn qr_is_orthonormal_at_any_shape_rank_and_scale() {
    let mut rng = Rng::with_seed(8);
    let shapes = [[1, 1], [1, 3], [2, 1], [5, 3], [12, 31], [33, 33]];
    let small = shapes.into_iter().flat_map(|dims| MATRIX_TYPES.map(|dtype| (dtype, dims, 1.0)));
    // The edges of teams, panels and tiles, and then a matrix that is too skinny for the kernels.
    let real =
        [[4, 4], [16, 9], [32, 32], [33, 1], [2, 70], [32, 33], [64, 64], [97, 65], [70, 131]];
    let real = real.into_iter().zip([DType::F32, DType::F64].into_iter().cycle());
    let real = real.chain([([1030, 3], DType::F32)]).map(|(dims, dtype)| (dtype, dims, 1.0));
    let others = [
        (DType::F32, [257, 11], 1e30),
        (DType::F32, [40, 37], 1e-30),
        (DType::F64, [7, 6], 1e300),
        (DType::F64, [7, 6], 1e-290),
        (DType::C64, [13, 11], 1e-30),
    ];
    for (dtype, dims @ [m, n], scale) in small.chain(real).chain(others) {
        let a = of_every_rank(&mut rng, dtype, dims);
        let values = a.values();
        let a = Data::new(dtype, &a.ty.dims, |at| values[at] * scale);
        for complete in [false, true].into_iter().take(1 + usize::from(m > n && m < 1000)) {
            for [q, r] in run(Routine::Qr { complete }, &[&a]) {
                for ((whole, q), r) in a.matrices().iter().zip(q.matrices()).zip(r.matrices()) {
                    assert!(entries(&r).all(|(i, j, x)| i <= j || x == C::ZERO), "{}", a.ty);
                    assert!(entries(&r).all(|(i, j, x)| i != j || (x.re >= 0.0 && x.im == 0.0)));
                    assert_close(&product(&q, &r).concat(), &whole.concat(), &a.ty, 32.0);
                    let gram = product(&adjoint(&q), &q);
                    let eye: Vec<C> =
                        entries(&gram).map(|(i, j, _)| f64::from(i == j).into()).collect();
                    assert_close(&gram.concat(), &eye, &a.ty, 32.0);
                }
            }
        }
    }
}
