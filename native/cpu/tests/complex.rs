//! Complex graphs on the CPU device, against mpmath, written values and plain loops.
//!
//! `REXLA_COMPLEX_TABLE` names a larger table from `tools/complex_reference.py`.

use std::f64::consts::{FRAC_PI_2, FRAC_PI_4, PI};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use num_complex::Complex64 as C;
use rexla_cpu::{CpuDevice, Options};
use rexla_ir::{DType, Literal, Number};
use rexla_runtime::{Client, Executable, Progress, Run};

const TYPES: [DType; 2] = [DType::C64, DType::C128];
const MAX_ULPS: f64 = 5.0;
const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

static CLIENT: LazyLock<Client> =
    LazyLock::new(|| Client::new(Arc::new(CpuDevice::new(Options::default()).unwrap())));

fn c(re: impl Into<f64>, im: impl Into<f64>) -> C {
    C::new(re.into(), im.into())
}

/// Compiles statements that compute `%out` from `%a` and `%b`, with `T` for the type.
fn compile(dtype: DType, shapes: &[&str], body: &str) -> Arc<Executable> {
    let parameters =
        ["a", "b"].iter().zip(shapes).map(|(name, dims)| format!("%{name}: T[{dims}]"));
    let parameters = parameters.collect::<Vec<_>>().join(", ");
    let text = format!("graph main({parameters}) {{\n{body}\nreturn %out\n}}\n");
    let text = text.replace('T', dtype.name()).replace("; ", "\n");
    let module = rexla_ir::syntax::parse(&text).unwrap_or_else(|error| panic!("{error}\n{text}"));
    CLIENT.compile(&Arc::new(module)).unwrap()
}

/// A real type takes only the real parts, and a real result has imaginary parts of 0.
fn run(dtype: DType, inputs: &[(&str, &[C])], body: &str) -> Vec<C> {
    let executable = compile(dtype, &inputs.iter().map(|input| input.0).collect::<Vec<_>>(), body);
    let upload = |(_, values): &(&str, &[C])| {
        let count = 1 + usize::from(dtype.is_complex());
        let parts = values.iter().flat_map(|z| [z.re, z.im].into_iter().take(count));
        let bytes = parts.flat_map(|part| Literal::new(dtype, Number::Float(part)).to_bytes());
        CLIENT.upload(&bytes.collect::<Vec<_>>()).unwrap()
    };
    let result = executable.plan().outputs[0].ty.dtype;
    let mut run = Run::new(executable, inputs.iter().map(upload).collect()).unwrap();
    let Progress::Done(outputs) = run.advance(Duration::MAX).unwrap() else { panic!("suspended") };
    let part = |bytes: &[u8]| match Literal::from_bytes(result.real(), bytes).number() {
        Number::Float(value) => value,
        Number::Int(value) => value as f64,
    };
    let element = |bytes: &[u8]| {
        let (re, im) = bytes.split_at(result.real().bytes());
        c(part(re), if im.is_empty() { 0.0 } else { part(im) })
    };
    outputs[0].to_vec().unwrap().chunks(result.bytes()).map(element).collect()
}

/// Applies an elementwise op to each row of operands.
fn apply(dtype: DType, op: &str, rows: &[&[C]]) -> Vec<C> {
    let (length, arity) = (rows.len().to_string(), rows[0].len());
    let columns: Vec<Vec<C>> =
        (0..arity).map(|at| rows.iter().map(|row| row[at]).collect()).collect();
    let inputs: Vec<_> = columns.iter().map(|column| (&length[..], &column[..])).collect();
    run(dtype, &inputs, &format!("%out = {op} {}", ["%a", "%b"][..arity].join(", ")))
}

/// The distance in units of the last place of the expected magnitude.
fn ulps(dtype: DType, found: C, expected: C) -> f64 {
    let (epsilon, least) = match dtype {
        DType::C64 => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
        _ => (f64::EPSILON, f64::MIN_POSITIVE),
    };
    let binade = f64::from_bits(expected.norm().max(least).to_bits() & INF.to_bits());
    let error = (found - expected).norm() / binade / epsilon;
    if error.is_nan() { INF } else { error }
}

/// Small whole numbers, whose sums and products are exact.
fn whole_numbers(count: usize, seed: u64) -> Vec<C> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| c(rng.i8(-9..=9), rng.i8(-9..=9))).collect()
}

#[test]
fn functions_are_within_their_bounds() {
    let table = match std::env::var("REXLA_COMPLEX_TABLE") {
        Ok(path) => std::fs::read_to_string(path).unwrap(),
        Err(_) => include_str!("complex.txt").to_owned(),
    };
    let lines: Vec<Vec<&str>> = table.lines().map(|line| line.split(' ').collect()).collect();
    assert!(!lines.is_empty());
    let mut failures = Vec::new();
    for lines in lines.chunk_by(|a, b| a[..2] == b[..2]) {
        let (op, dtype) = (lines[0][0], DType::from_name(lines[0][1]).unwrap());
        let number = |parts: &[&str]| C::new(parts[0].parse().unwrap(), parts[1].parse().unwrap());
        let cases: Vec<Vec<C>> =
            lines.iter().map(|line| line[2..].chunks(2).map(number).collect()).collect();
        let rows: Vec<_> = cases.iter().map(|case| &case[..case.len() - 1]).collect();
        let error = |(found, case): (C, &Vec<C>)| {
            // A c128 power has no wider type to work in, so it inherits the error of `w log z`.
            let is_wide_power = op == "pow" && dtype == DType::C128;
            let growth = if is_wide_power { (case[1] * case[0].ln()).norm() } else { 1.0 };
            (ulps(dtype, found, case[case.len() - 1]) / growth.max(1.0), found, case.clone())
        };
        let errors = apply(dtype, op, &rows).into_iter().zip(&cases).map(error);
        let (worst, found, case) = errors.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        println!("{op} {dtype} {worst:.2}");
        if worst > MAX_ULPS {
            failures.push(format!("{op} {dtype}: {worst} ULP: {found:e} for {case:?}"));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn cuts_zeros_and_infinities_have_their_written_values() {
    // acosh 2 and atanh 1/2.
    let (a, t) = (1.316_957_896_924_816_6, 0.549_306_144_334_054_9);
    let real = |x: f64| c(x, 0.0);
    let cases: &[(&str, &[C], C)] = &[
        ("abs", &[c(NAN, -INF)], real(INF)),
        ("abs", &[c(NAN, 1.0)], real(NAN)),
        ("negate", &[real(1.0)], c(-1.0, -0.0)),
        ("add", &[c(1.0, INF), c(2.0, 3.0)], c(3.0, INF)),
        ("subtract", &[c(1.0, 5.0), c(2.0, 3.0)], c(-1.0, 2.0)),
        ("equal", &[c(1.0, 0.0), c(1.0, -0.0)], real(1.0)),
        ("equal", &[c(1.0, 2.0), c(1.0, 3.0)], real(0.0)),
        ("not_equal", &[c(1.0, NAN), c(1.0, NAN)], real(1.0)),
        ("not_equal", &[c(1.0, 2.0), c(1.0, 2.0)], real(0.0)),
        ("multiply", &[real(INF), real(2.0)], real(INF)),
        ("multiply", &[real(-2.0), c(1.0, INF)], c(-2.0, -INF)),
        ("multiply", &[real(INF), real(0.0)], real(NAN)),
        ("multiply", &[real(-2.0), real(-3.0)], c(6.0, -0.0)),
        ("divide", &[real(1.0), real(0.0)], real(INF)),
        ("divide", &[real(0.0), real(0.0)], real(NAN)),
        ("divide", &[c(1.0, -1.0), real(0.0)], c(INF, -INF)),
        ("divide", &[c(INF, 1.0), real(2.0)], c(INF, 0.5)),
        ("divide", &[c(2.0, 1.0), c(INF, INF)], c(0.0, -0.0)),
        ("divide", &[real(-1.0), real(-2.0)], real(0.5)),
        ("divide", &[real(1.0), c(1.0, NAN)], c(NAN, NAN)),
        ("pow", &[real(0.0), real(0.0)], real(1.0)),
        ("pow", &[real(0.0), real(-2.5)], real(INF)),
        ("pow", &[real(0.0), c(2.0, 1.0)], real(0.0)),
        ("pow", &[c(1.0, 1.0), real(2.0)], c(0.0, 2.0)),
        ("pow", &[real(-2.0), real(9.0)], real(-512.0)),
        ("pow", &[real(INF), real(0.5)], real(INF)),
        ("sqrt", &[real(-4.0)], c(0.0, 2.0)),
        ("sqrt", &[c(-4.0, -0.0)], c(-0.0, 2.0)),
        ("sqrt", &[real(0.0)], real(0.0)),
        ("sqrt", &[real(-INF)], c(0.0, INF)),
        ("sqrt", &[c(1.0, -INF)], c(INF, -INF)),
        ("rsqrt", &[real(0.0)], real(INF)),
        ("exp", &[real(INF)], real(INF)),
        ("exp", &[real(1e4)], real(INF)),
        ("exp", &[c(-INF, INF)], real(0.0)),
        ("exp", &[c(INF, NAN)], c(INF, NAN)),
        ("exp", &[c(1.0, INF)], c(NAN, NAN)),
        ("expm1", &[real(-INF)], real(-1.0)),
        ("log", &[real(0.0)], real(-INF)),
        ("log", &[real(-1.0)], c(0.0, PI)),
        ("log", &[c(-1.0, -0.0)], c(0.0, -PI)),
        ("log", &[c(INF, INF)], c(INF, FRAC_PI_4)),
        ("log1p", &[real(-1.0)], real(-INF)),
        ("log1p", &[c(-2.0, -0.0)], c(0.0, PI)),
        ("sigmoid", &[real(1e4)], real(1.0)),
        ("sigmoid", &[real(-INF)], real(0.0)),
        ("sin", &[c(0.0, INF)], c(0.0, INF)),
        ("cos", &[real(0.0)], c(1.0, -0.0)),
        ("sinh", &[real(-INF)], real(-INF)),
        ("cosh", &[c(INF, 2.0)], c(-INF, INF)),
        ("tanh", &[c(-1e30, 1.0)], real(-1.0)),
        ("tanh", &[c(INF, NAN)], real(1.0)),
        ("tan", &[c(1.0, 1e30)], c(0.0, 1.0)),
        ("asin", &[real(2.0)], c(FRAC_PI_2, -a)),
        ("asin", &[real(-2.0)], c(-FRAC_PI_2, a)),
        ("asin", &[c(1.0, INF)], c(0.0, INF)),
        ("acos", &[real(2.0)], c(0.0, -a)),
        ("acos", &[real(-2.0)], c(PI, -a)),
        ("asinh", &[c(0.0, -2.0)], c(-a, -FRAC_PI_2)),
        ("acosh", &[real(-2.0)], c(a, PI)),
        ("acosh", &[c(0.0, -0.0)], c(0.0, -FRAC_PI_2)),
        ("acosh", &[real(INF)], real(INF)),
        ("atan", &[c(0.0, 2.0)], c(FRAC_PI_2, t)),
        ("atan", &[real(INF)], real(FRAC_PI_2)),
        ("atanh", &[real(2.0)], c(t, -FRAC_PI_2)),
        ("atanh", &[real(-1.0)], real(-INF)),
    ];
    let agree = |dtype, found: f64, expected: f64| match expected {
        _ if expected.is_nan() => found.is_nan(),
        _ if expected.is_normal() => ulps(dtype, real(found), real(expected)) <= 2.0,
        _ => found.to_bits() == expected.to_bits(),
    };
    let mut failures = Vec::new();
    for (dtype, &(op, args, expected)) in TYPES.iter().flat_map(|t| cases.iter().map(|c| (*t, c))) {
        let found = apply(dtype, op, &[args])[0];
        if !agree(dtype, found.re, expected.re) || !agree(dtype, found.im, expected.im) {
            failures.push(format!("{op} {dtype} {args:?} is {found:?}, not {expected:?}"));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn a_constant_exponent_gives_the_bits_of_a_variable_one() {
    let bases: Vec<C> = whole_numbers(9, 1).iter().map(|z| z / 7.0).collect();
    for (dtype, n) in TYPES.into_iter().flat_map(|t| (-2..=5).map(move |n| (t, n))) {
        let body = format!("%n = const value={n} : T[]; %out = pow %a, %n");
        let constant = run(dtype, &[("9", &bases)], &body);
        let variable = run(dtype, &[("9", &bases), ("", &[c(n, 0)])], "%out = pow %a, %b");
        assert_eq!(format!("{constant:?}"), format!("{variable:?}"), "{dtype} {n}");
        let mut pairs = constant.iter().zip(&bases);
        assert!(pairs.all(|(found, z)| ulps(dtype, *found, z.powi(n)) < 16.0), "{dtype} {n}");
    }
}

#[test]
fn movement_and_sums_treat_each_part_as_a_real() {
    let prelude = "%i = const value=1 : s32[]; %j = const value=9 : s64[]; \
        %k = const value=[2, 0, 7] : s32[3,1]; %m = const value=[1, 0, 0, 1, 1] : u8[5]; \
        %u = slice %x starts=[1, 0] strides=[1, 2] : T[2,3]";
    let bodies = [
        "%out = reshape %x : T[2,10]",
        "%out = transpose %x",
        "%out = broadcast %x axes=[0, 2] : T[4,2,5]",
        "%out = reverse %u axes=[1]",
        "%out = pad %x, %b low=[1, -1] high=[2, 2] interior=[0, 1]",
        "%out = concatenate %x, %a axis=1",
        "%out = concatenate %a, %x, %a axis=0",
        "%out = window %x sizes=[2, 2] dilations=[1, 2]",
        "%out = dynamic_slice %x, %i, %j : T[2,2]",
        "%out = update_slice %x, %u, %j, %i",
        "%out = gather %x, %k axes=[1]",
        "%out = select %m, %x, %b",
        "%out = sum %x axes=[0]",
    ];
    let (a, b) = (whole_numbers(20, 2), [c(11, -12)]);
    // A stored operand and a computed one take different ways through the compiler.
    let operands = ["%x = reshape %a : T[4,5]", "%x = subtract %b, %a"];
    for (body, operand) in bodies.iter().flat_map(|body| operands.map(|operand| (body, operand))) {
        let body = format!("{operand}; {prelude}; {body}");
        let part = |take: fn(&C) -> f64| {
            let [a, b]: [Vec<C>; 2] =
                [&a[..], &b].map(|all| all.iter().map(|z| c(take(z), 0)).collect());
            run(DType::F64, &[("4,5", &a), ("", &b)], &body)
        };
        let parts = part(|z| z.re).into_iter().zip(part(|z| z.im));
        let expected: Vec<C> = parts.map(|(re, im)| c(re.re, im.re)).collect();
        for dtype in TYPES {
            assert_eq!(run(dtype, &[("4,5", &a), ("", &b)], &body), expected, "{dtype} {body}");
        }
    }
}

#[test]
fn products_match_plain_loops() {
    let (a, b) = (whole_numbers(15, 3), whole_numbers(5, 4));
    let reals = |all: &[C]| all.iter().map(|z| c(z.re, 0)).collect::<Vec<_>>();
    let inner = |row: &[C], b: &[C]| row.iter().zip(b).map(|(x, y)| x * y).sum::<C>();
    let dot = |a: &[C], b: &[C]| a.chunks(5).map(|row| inner(row, b)).collect::<Vec<_>>();
    let contract = "left=[1] right=[0]";
    let cases: [(String, Vec<C>); 6] = [
        (format!("%out = dot %a, %b {contract}"), dot(&a, &b)),
        (
            format!("%r = real %a; %z = convert %r : T[3,5]; %out = dot %z, %b {contract}"),
            dot(&reals(&a), &b),
        ),
        (
            format!("%r = real %b; %z = convert %r : T[5]; %out = dot %a, %z {contract}"),
            dot(&a, &reals(&b)),
        ),
        (
            "%x = reshape %a : T[1,1,15]; %k = reshape %b : T[1,1,5]; %out = conv %x, %k".into(),
            a.windows(5).map(|window| inner(window, &b)).collect(),
        ),
        ("%out = product %a axes=[1]".into(), a.chunks(5).map(|r| r.iter().product()).collect()),
        (
            "%x = slice %a : T[3,2]; %out = product %x".into(),
            vec![a.chunks(5).flat_map(|row| &row[..2]).product()],
        ),
    ];
    for (dtype, (body, expected)) in TYPES.iter().flat_map(|t| cases.iter().map(|c| (*t, c))) {
        assert_eq!(&run(dtype, &[("3,5", &a), ("5", &b)], body), expected, "{dtype} {body}");
    }
}

#[test]
fn conversions_keep_or_drop_the_imaginary_part() {
    let a = [c(0.1, -0.2), c(-300.5, 1e300)];
    let cases = [
        ("%out = convert %a : c64[2]", [c(0.1f32, -0.2f32), c(-300.5, INF)]),
        (
            "%n = convert %a : c64[2]; %out = convert %n : T[2]",
            [c(0.1f32, -0.2f32), c(-300.5, INF)],
        ),
        ("%out = convert %a : f32[2]", [c(0.1f32, 0), c(-300.5, 0)]),
        ("%n = convert %a : s8[2]; %out = convert %n : c64[2]", [c(0, 0), c(-128, 0)]),
        (
            "%n = convert %a : bf16[2]; %out = convert %n : T[2]",
            [c(0.100_097_656_25, 0), c(-300, 0)],
        ),
        ("%out = iota axis=0 : T[2]", [c(0, 0), c(1, 0)]),
    ];
    for (body, expected) in cases {
        assert_eq!(run(DType::C128, &[("2", &a)], body), expected, "{body}");
    }
}

#[test]
fn a_scalar_constant_is_written_into_the_kernel() {
    let body = "%k = const value=0x0000004000004040 : T[]; %out = multiply %a, %k";
    assert_eq!(run(DType::C64, &[("2", &[c(1, 0), c(0, 1)])], body), [c(2, 3), c(-3, 2)]);
    assert!(compile(DType::C64, &["2"], body).plan().constants.is_empty());
}
