//! Sorts, scans, scatter, the Fourier transform and linear algebra.

use super::roundoff;
use crate::case::Case;
use crate::compare::Tolerance;
use crate::data::Fill;

/// Rows that are ranked by counting, sorted by one block, and sorted across blocks.
pub fn sort() -> Vec<Case> {
    let case = |(t, dims, order)| {
        let statements = format!(
            "%y = sort %x descending={order}; %y_at = argsort %x descending={order} : s32[{dims}]"
        );
        Case::bitwise(format!("%x: {t}[{dims}]"), &statements)
    };
    let all = [
        ("f32", "3,257", false),
        ("f32", "5,67", true),
        ("s64", "37,3", false),
        ("bf16", "2,1031", true),
        ("f64", "1,2049", false),
        ("s32", "2,4099", false),
        ("u64", "1,4099", true),
    ];
    all.map(case).into()
}

pub fn top_k() -> Vec<Case> {
    let case = |(t, rows, length, count)| {
        let statement =
            format!("%y = argsort %x count={count} descending=true : s32[{rows},{count}]");
        Case::bitwise(format!("%x: {t}[{rows},{length}]"), &statement)
    };
    let all =
        [("f32", 2, 8201, 50), ("f64", 1, 4099, 7), ("s8", 1, 9001, 1024), ("f16", 7, 251, 5)];
    all.map(|sizes| case(sizes).filled(&[Fill::Digits(20)])).into()
}

/// Along rows and columns. The longest series are cut into slices.
pub fn scan() -> Vec<Case> {
    let case = |(shape, op, axis)| {
        Case::exact(
            format!("%x: {shape}"),
            &format!("%y = cumulative %x op={op} axis={axis}"),
            &[8],
        )
    };
    let all = [
        ("f32[3,1031]", "sum", 1),
        ("f32[70,33]", "sum", 0),
        ("f32[20011]", "sum", 0),
        ("bf16[300,5]", "sum", 1),
        ("c64[3,257,7]", "sum", 1),
        ("s64[9001,2]", "sum", 0),
        ("f64[9,67]", "reduce_min", 1),
        ("s32[601,40]", "reduce_max", 0),
        ("u32[67,9]", "product", 1),
    ];
    all.map(case).into()
}

pub fn scatter() -> Vec<Case> {
    let case = |(t, op, rows, width, updates)| {
        Case::exact(
            format!("%x: {t}[{rows},{width}], %at: s32[{updates},1], %new: {t}[{updates},{width}]"),
            &format!("%y = indexed_{op} %x, %at, %new"),
            &[],
        )
        .filled(&[Fill::Digits(8), Fill::Positions(rows), Fill::Digits(8)])
    };
    let all = [
        ("f32", "add", 37, 13, 601),
        ("f64", "add", 300, 1, 4099),
        ("bf16", "add", 67, 24, 131),
        ("s64", "add", 5, 3, 77),
        ("f32", "put", 67, 52, 131),
        ("s8", "put", 300, 7, 259),
    ];
    let pool = Case::exact(
        "%x: f32[13,21], %source: f32[6,10], %zero: f32[]",
        "%y = window_scatter_max %x, %source, %zero sizes=[3,3] strides=[2,2]",
        &[8],
    );
    all.map(case).into_iter().chain([pool]).collect()
}

/// A power of two, mixed radices, two passes, and a prime, which goes by Bluestein's method.
pub fn fft() -> Vec<Case> {
    let case = |(t, length, inverse): (&str, i64, bool)| {
        let n = length as f64;
        // Each device is within `6 (2 + log2 n) u` of the result's norm, and no part exceeds 1.
        let norm = 2f64.sqrt() * if inverse { 1.0 } else { n };
        let bound = 2.0 * 6.0 * (2.0 + n.log2()) * roundoff(t) * norm;
        Case::exact(
            format!("%x: {t}[3,{length}]"),
            &format!("%y = fft %x inverse={inverse}"),
            &[20],
        )
        .within(Tolerance::Absolute(bound))
    };
    [
        ("c64", 256, false),
        ("f32", 105, false),
        ("c128", 60, true),
        ("c128", 2400, false),
        ("c64", 67, true),
    ]
    .map(case)
    .into()
}

pub fn linear_algebra() -> Vec<Case> {
    /// Gershgorin's discs put the eigenvalues of `%a` within `2n ± √2 n`.
    const CONDITION: f64 = 6.0;
    let case = |t: &str, n: f64, statements: &str| {
        let u = roundoff(t);
        // The backward errors of docs/numerics.md. The CPU computes small `f32` matrices in `f64`.
        let cpu = 16.0 * n.sqrt() * if u < f64::from(f32::EPSILON) / 4.0 { n + 1.0 } else { 1.0 };
        let statements = format!(
            "%xt = transpose %x axes=[0,2,1]; %xh = conjugate %xt; %sum = add %x, %xh
             %eye = eye : {t}[{n},{n}]; %size = const value={} : f32[]; %shift = convert %size : {t}[]
             %diagonal = multiply %eye, %shift; %a = add %sum, %diagonal; {statements}",
            4.0 * n
        );
        Case::exact(format!("%x: {t}[3,{n},{n}]"), &statements, &[8])
            .within(Tolerance::OfLargest(CONDITION * (64.0 + cpu) * u))
    };
    let factors = |op: &str, count: usize| {
        let results: String =
            (0..count).map(|at| format!("; %y_{op}{at} = result %f index={at}")).collect();
        // Reversed rows make LU pivot, with no pivot in doubt.
        let operand = if op == "lu" { "%reversed" } else { "%a" };
        format!("%reversed = reverse %a axes=[1]; %f = {op} {operand}{results}")
    };
    let direct = [
        "%y = cholesky %a".into(),
        "%y = triangular_solve %a, %x lower=true".into(),
        factors("lu", 3),
        factors("qr", 2),
    ];
    let mut cases = Vec::new();
    for t in ["f32", "f64", "c64"] {
        cases.extend(direct.iter().map(|statements| case(t, 11.0, statements)));
    }
    // Two panels.
    cases.extend(direct.iter().map(|statements| case("f32", 41.0, statements)));
    // The host computes these for both devices.
    let on_host = [factors("eigh", 2), factors("svd", 3)];
    cases.extend(on_host.map(|statements| case("f32", 11.0, &statements).within(Tolerance::Bits)));
    cases
}
