//! Maps: elementwise ops and movement, which have the same bits on every device.

use rexla_ir::DType;

use crate::case::Case;
use crate::data::Fill;

/// One type of each width.
const WIDTHS: [&str; 5] = ["f32", "bf16", "s8", "f64", "c128"];

/// A result for each of the unary ops of `%a`, and of the binary ops of `%a` and `%b`.
fn ops(unary: &str, binary: &str) -> String {
    let unary = unary.split_whitespace().map(|op| format!("%y_{op} = {op} %a;"));
    unary.chain(binary.split_whitespace().map(|op| format!("%y_{op} = {op} %a, %b;"))).collect()
}

fn elementwise(t: impl std::fmt::Display, statements: &str) -> Case {
    Case::bitwise(format!("%a: {t}[2053], %b: {t}[2053], %c: {t}[2053]"), statements)
}

pub fn arithmetic() -> Vec<Case> {
    let common = ops("negate abs", "add subtract multiply divide equal");
    let real = ops("sign", "min max remainder less greater_equal")
        + "%less = less %b, %c; %y_select = select %less, %a, %c; %y_clip = clip %a, %b, %c;";
    // NVIDIA's assembler has got these two chains wrong.
    let chains = "%minus = negate %b; %least = min %a, %minus; %y_chain = min %least, %c
                  %size = abs %c; %y_sign_of_abs = sign %size;";
    let float = ops("floor ceil round sqrt is_nan is_infinity", "");
    let int = ops(
        "bitwise_not population_count count_leading_zeros",
        "bitwise_and bitwise_or bitwise_xor left_shift right_shift pow",
    );
    let case = |&t: &DType| match t {
        _ if t.is_complex() => elementwise(t, &common),
        _ if t.is_float() => elementwise(t, &format!("{common}{real}{chains}{float}")),
        _ => elementwise(t, &format!("{common}{real}{chains}{int}")),
    };
    DType::ALL.iter().map(case).collect()
}

pub fn functions() -> Vec<Case> {
    let groups = [
        ops("exp expm1 log log1p sigmoid rsqrt cbrt", "pow"),
        ops("sin cos tan asin acos atan", "atan2"),
        ops("sinh cosh tanh asinh acosh atanh", ""),
        ops("erf erfc erf_inv", ""),
    ];
    let wide = ["f32", "f64"].iter().flat_map(|t| groups.iter().map(move |it| elementwise(t, it)));
    let others = ["f16", "bf16", "f8", "f8_e4m3fn", "c64", "c128"];
    wide.chain(others.map(|t| elementwise(t, &ops("exp log sqrt tanh", "")))).collect()
}

/// From every type to every type.
pub fn conversions() -> Vec<Case> {
    let to_all: String =
        DType::ALL.iter().map(|t| format!("%y_{t} = convert %a : {t}[1031];")).collect();
    DType::ALL.iter().map(|t| Case::bitwise(format!("%a: {t}[1031]"), &to_all)).collect()
}

pub fn movement() -> Vec<Case> {
    let case = |t| {
        Case::bitwise(
            format!("%x: {t}[3,37,52], %row: {t}[52], %fill: {t}[]"),
            &format!(
                "%y_broadcast = broadcast %row : {t}[41,52]
                 %y_slice = slice %x starts=[1,2,3] strides=[1,2,3] : {t}[2,17,16]
                 %y_pad = pad %x, %fill low=[0,1,4] high=[1,-2,3] interior=[0,1,0]
                 %back = reverse %x; %y_join = concatenate %x, %back axis=2"
            ),
        )
    };
    let counts = "%at = iota axis=1 : s32[67,131]; %eye = eye : s32[67,131]
                  %both = add %at, %eye; %y = add %both, %x";
    WIDTHS.map(case).into_iter().chain([Case::bitwise("%x: s32[131]", counts)]).collect()
}

pub fn gather() -> Vec<Case> {
    let case = |(t, index)| {
        Case::bitwise(
            format!(
                "%x: {t}[67,52], %patch: {t}[5,9], %rows: {index}[131,1], %along: {index}[67,23], \
                 %i: {index}[], %j: {index}[]"
            ),
            &format!(
                "%y_gather = gather %x, %rows; %y_along = take_along_axis %x, %along
                 %y_slice = dynamic_slice %x, %i, %j : {t}[11,13]
                 %y_update = update_slice %x, %patch, %i, %j"
            ),
        )
        .filled(&[Fill::Any, Fill::Any, Fill::Positions(67), Fill::Positions(52)])
    };
    WIDTHS.into_iter().zip(["s32", "s64", "u8", "s16", "u64"]).map(case).collect()
}

/// Whole vectors, odd lines, which are rotated, and a side shorter than a tile.
pub fn transpose() -> Vec<Case> {
    let case =
        |t, shape| Case::bitwise(format!("%x: {t}[2,{shape}]"), "%y = transpose %x axes=[0,2,1]");
    WIDTHS.iter().flat_map(|t| ["80,144", "131,67", "300,3"].map(|shape| case(t, shape))).collect()
}

/// An optimiser's updates: two bodies, over tensors of many lengths.
pub fn bundle() -> Vec<Case> {
    let case = |t| {
        let (mut parameters, mut statements) = (format!("%rate: {t}[]"), String::new());
        for (at, length) in [5003, 3, 700, 2048, 77, 2049].into_iter().enumerate() {
            let op = ["subtract", "add"][at % 2];
            parameters += &format!(", %x{at}: {t}[{length}]");
            statements +=
                &format!("%t{at} = multiply %x{at}, %rate; %y{at} = {op} %x{at}, %t{at};");
        }
        Case::bitwise(parameters, &statements).filled(&[Fill::Digits(24), Fill::Any])
    };
    ["f32", "bf16", "f64", "s32"].map(case).into()
}
