//! Products and convolutions, with inputs whose sums are exact on every unit.

use super::Unit;
use crate::case::Case;

/// The digits of each operand in a sum of `terms`. The first gets as many as its unit keeps, so that
/// a product in a narrower type would show.
fn digits(unit: Unit, terms: i64) -> [u32; 2] {
    // Of 24 digits, one is left for the bias, and one for how tensor cores align their terms.
    let both = 22 - (terms as u64).next_power_of_two().ilog2();
    let first = (both - 1).min(if unit == Unit::Fma { 13 } else { 11 });
    [first, (both - first).min(8)]
}

/// The fewest multiplications for which the emitter picks `unit`.
fn threshold(unit: Unit, t: &str) -> i64 {
    match unit {
        Unit::Fma => 0,
        Unit::Mma if t != "f32" => 1 << 20,
        _ => 1 << 26,
    }
}

/// `a b + bias`. Each of `transposed` swaps the axes of one operand.
fn dense(unit: Unit, t: &str, [m, n, k]: [i64; 3], transposed: [bool; 2]) -> Case {
    let (a, left) = if transposed[0] { (format!("{k},{m}"), 0) } else { (format!("{m},{k}"), 1) };
    let (b, right) = if transposed[1] { (format!("{n},{k}"), 1) } else { (format!("{k},{n}"), 0) };
    Case::exact(
        format!("%a: {t}[{a}], %b: {t}[{b}], %bias: {t}[{n}]"),
        &format!("%p = dot %a, %b left=[{left}] right=[{right}]; %y = add %p, %bias"),
        &digits(unit, k),
    )
}

/// Weights that are stored as `s8` and widened by the kernel.
fn quantised(t: &str, [m, n, k]: [i64; 3]) -> Case {
    Case::exact(
        format!("%a: {t}[{m},{k}], %q: s8[{k},{n}]"),
        &format!("%b = convert %q : {t}[{k},{n}]; %y = dot %a, %b left=[1] right=[0]"),
        &[7],
    )
}

/// Statements for `%name`, weights of `[n, k]` in 4 bits with a scale for each 32, and their parameters.
fn nibbles(name: &str, t: &str, [n, k]: [i64; 2]) -> [String; 2] {
    let (words, groups) = (k / 8, k / 32);
    let statements = format!(
        "%@i = iota : s32[8]; %@4 = const value=4 : s32[]; %@by = multiply %@i, %@4
         %@moved = right_shift %@codes, %@by; %@15 = const value=15 : s32[]; %@f = bitwise_and %@moved, %@15
         %@8 = const value=8 : s32[]; %@c = subtract %@f, %@8; %@g = reshape %@c : s32[{n},{groups},32]
         %@v = convert %@g : f32[{n},{groups},32]; %@s = convert %@scales : f32[{n},{groups},1]
         %@scaled = multiply %@v, %@s; %@wide = reshape %@scaled : f32[{n},{k}]; %@ = convert %@wide : {t}[{n},{k}]"
    );
    let parameters = format!("%@codes: s32[{n},{words},1], %@scales: f16[{n},{groups},1]");
    [statements, parameters].map(|text| text.replace('@', name))
}

/// The digits of a row, of codes and of scales, with which a sum of up to 4,096 terms is exact.
const NIBBLE_DIGITS: [u32; 3] = [4, 31, 3];

fn packed(t: &str, [m, n, k]: [i64; 3]) -> Case {
    let [weights, parameters] = nibbles("w", t, [n, k]);
    Case::exact(
        format!("%a: {t}[{m},{k}], {parameters}"),
        &format!("{weights}; %y = dot %a, %w left=[1] right=[1]"),
        &NIBBLE_DIGITS,
    )
}

/// Three products of rows less their maxima, of which two meet in one result and one updates a cache.
fn fused(m: i64, is_packed: bool) -> Case {
    let k = 416;
    let [a, b, c] = [("a", 72), ("b", 72), ("c", 40)].map(|(name, n)| match is_packed {
        true => nibbles(name, "f32", [n, k]),
        false => {
            [format!("%{name} = transpose %{name}turned"), format!("%{name}turned: f32[{k},{n}]")]
        }
    });
    let [row, codes, scales] = NIBBLE_DIGITS;
    let weights = if is_packed { [codes, scales].repeat(3) } else { vec![6] };
    Case::exact(
        format!("%x: f32[{m},{k}], %at: s32[], %cache: f32[{},40], {}, {}, {}", m + 3, a[1], b[1], c[1]),
        &format!(
            "{}; {}; {}; %most = reduce_max %x axes=[1]; %each = broadcast %most axes=[0] : f32[{m},{k}]
             %n = subtract %x, %each; %p = dot %n, %a left=[1] right=[1]; %q = dot %n, %b left=[1] right=[1]
             %y = max %p, %q; %r = dot %n, %c left=[1] right=[1]; %y2 = update_slice %cache, %r, %at, %at",
            a[0], b[0], c[0]
        ),
        &[&[row, 2, 4], &weights[..]].concat(),
    )
}

pub fn fused_gemv() -> Vec<Case> {
    let alone = [
        packed("f32", [1, 100, 1184]),
        packed("bf16", [5, 264, 160]),
        quantised("bf16", [1, 264, 136]),
    ];
    let large = packed("f32", [1, 4096, 4096]).large();
    alone.into_iter().chain([fused(1, true), fused(3, true), fused(2, false), large]).collect()
}

pub fn gemv() -> Vec<Case> {
    let shapes = [
        ("f32", [1, 80, 96]),
        ("bf16", [1, 776, 264]),
        ("f16", [3, 1027, 40]),
        ("f64", [2, 33, 67]),
        ("f32", [8, 1040, 36]),
        ("s32", [5, 48, 260]),
        // Long sums with few results are cut into slices.
        ("f32", [3, 8, 9000]),
    ];
    let layouts = |(t, sizes)| [false, true].map(|it| dense(Unit::Fma, t, sizes, [false, it]));
    shapes.into_iter().flat_map(layouts).collect()
}

pub fn gemm(unit: Unit, t: &'static str) -> Vec<Case> {
    // Rows are whole vectors, and no side is whole tiles.
    let sizes @ [m, n, k] =
        if threshold(unit, t) > 1 << 20 { [520, 504, 264] } else { [136, 120, 72] };
    let mut cases = vec![dense(unit, t, sizes, [false, true])];
    // `f16` and `bf16` differ in one word of the text, so they share the layouts out.
    let more: &[[bool; 2]] = match t {
        "f16" => &[[true, true]],
        _ => &[[false, false], [true, false]],
    };
    // `wgmma` needs one TF32 operand along the contraction.
    let more = more.iter().filter(|it| !(unit == Unit::Wgmma && t == "f32" && it[0]));
    cases.extend(more.map(|&transposed| dense(unit, t, sizes, transposed)));
    if unit != Unit::Wgmma {
        cases.push(dense(unit, t, [m - 1, n + 1, k - 3], [false, false]));
        cases.extend((t != "f32").then(|| quantised(t, sizes)));
        cases.push(packed(t, [m, n, k + 24]));
    }
    let (batch, m, n) = if unit == Unit::Fma { (48, 29, 61) } else { (5, m / 2 - 4, n / 2 + 4) };
    cases.push(Case::exact(
        format!("%a: {t}[{batch},{m},{k}], %b: {t}[{batch},{n},{k}]"),
        "%y = dot %a, %b left=[2] right=[2] left_batch=[0] right_batch=[0]",
        &digits(unit, k),
    ));
    if (unit, t) == (Unit::Fma, "f32") {
        let others = ["f64", "s8", "s32", "u64", "f8", "c64"];
        cases.extend(others.map(|t| dense(unit, t, [37, 43, 21], [false, false])));
    }
    // The largest tiles, several to a block and timed. Odd rows are packed first for `wgmma`.
    cases.push(dense(unit, t, [2808, 3064, 1032], [false, false]).large());
    cases.extend((t != "f16").then(|| dense(unit, t, [1025, 1027, 517], [false, false]).large()));
    cases
}

/// Long sums with too few results to fill a card.
pub fn split_k(unit: Unit, t: &'static str) -> Vec<Case> {
    let sizes = if threshold(unit, t) > 1 << 20 { [72, 120, 7816] } else { [24, 40, 4104] };
    vec![dense(unit, t, sizes, [false, true])]
}

pub fn conv(unit: Unit, t: &'static str) -> Vec<Case> {
    let (images, side, channels) =
        if threshold(unit, t) > 1 << 20 { (5, 19, 72) } else { (2, 11, 24) };
    let last = |images, side, channels: i64, options: &str| {
        Case::exact(
            format!(
                "%x: {t}[{images},{side},{side},{channels}], %w: {t}[{channels},3,3,{channels}]"
            ),
            &format!(
                "%i = transpose %x axes=[0,3,1,2]; %k = transpose %w axes=[0,3,1,2]
                 %c = conv %i, %k {options}; %y = transpose %c axes=[0,2,3,1]"
            ),
            &digits(unit, 9 * channels),
        )
    };
    let first = |images, side, channels: i64, options: &str| {
        Case::exact(
            format!(
                "%x: {t}[{images},{channels},{side},{side}], %w: {t}[{channels},{channels},3,3]"
            ),
            &format!("%y = conv %x, %w {options}"),
            &digits(unit, 9 * channels),
        )
    };
    let mut cases = vec![last(images, side, channels, "low=[1,1] high=[1,1]")];
    if t == "bf16" || (t == "f16" && unit == Unit::Mma) || unit == Unit::Fma {
        cases.push(last(images, 2 * side, channels, "low=[0,0] high=[1,1] strides=[2,2]"));
        // The gradient of a strided convolution's image.
        cases.push(last(images, side / 2 + 1, channels, "low=[1,1] high=[1,1] interior=[1,1]"));
    }
    cases.extend(
        (unit != Unit::Wgmma).then(|| first(images, side, channels, "low=[1,1] high=[1,1]")),
    );
    // Its operands are transposed first, for tensor cores.
    cases.push(first(9, 29, 104, "low=[1,1] high=[1,1]").large());
    cases
}
