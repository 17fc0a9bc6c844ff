//! Reductions, in each layout that the emitter has.

use super::roundoff;
use crate::case::Case;
use crate::compare::Tolerance;

/// Up to 2^16 terms of so many digits add up exactly in `f32`.
const DIGITS: &[u32] = &[8];

fn reduce(shape: &str, op: &str, axis: usize) -> Case {
    Case::exact(format!("%x: {shape}"), &format!("%y = {op} %x axes=[{axis}]"), DIGITS)
}

/// Two passes and a store along `axis`, each of which needs the one before.
fn centre(shape: &str, axis: usize) -> Case {
    let other = 1 - axis;
    let statements = format!(
        "%most = reduce_max %x axes=[{axis}]; %mosts = broadcast %most axes=[{other}] : {shape}
         %below = subtract %x, %mosts; %total = sum %below axes=[{axis}]
         %totals = broadcast %total axes=[{other}] : {shape}; %y = add %below, %totals"
    );
    // The differences have one digit more.
    Case::exact(format!("%x: {shape}"), &statements, &[DIGITS[0] - 1])
}

pub fn rows() -> Vec<Case> {
    // Whole vectors, long rows of odd length, and short rows that are packed in shared memory.
    let layouts = ["f32[37,1032]", "f32[33,2049]", "f32[131,10]", "bf16[33,127]", "f64[67,31]"];
    let types = "s2 s4 s8 s16 s32 s64 u2 u4 u8 u16 u32 u64 f8 f8_e4m3fn f16 bf16 f64 c64 c128";
    let mut cases = Vec::from(layouts.map(|shape| reduce(shape, "sum", 1)));
    cases.extend(types.split(' ').map(|t| reduce(&format!("{t}[9,259]"), "sum", 1)));
    cases.extend([
        reduce("f32[33,198]", "reduce_max", 1),
        reduce("s16[33,198]", "reduce_min", 1),
        reduce("u64[67,13]", "product", 1),
        Case::exact("%x: u8[131,3]", "%y_all = all %x axes=[1]; %y_any = any %x axes=[1]", &[1]),
        Case::bitwise("%x: f32[131,7]", "%y = reduce_min %x axes=[1]"),
        Case::bitwise("%x: s32[131,4]", "%minus = negate %x; %y = reduce_max %minus axes=[1]"),
        // The compiler cuts this in two stages.
        Case::exact("%x: f32[140009]", "%y = sum %x", &[6]),
    ]);
    cases
}

pub fn columns() -> Vec<Case> {
    // The last has lines that start inside a vector, which are rotated.
    let sums = ["f32[300,36]", "bf16[70,200]", "s8[130,48]", "f32[9,4101]", "f64[65,4099]"];
    let others = [reduce("f16[77,133]", "reduce_max", 0), reduce("s64[33,3]", "reduce_min", 0)];
    sums.map(|shape| reduce(shape, "sum", 0)).into_iter().chain(others).collect()
}

pub fn passes() -> Vec<Case> {
    // Rows that are packed, stay in registers, stay in shared memory, and are read again.
    let rows = ["f32[65,49]", "bf16[33,197]", "f64[9,1032]", "f32[2,17001]", "f32[2,60004]"];
    let mut cases = Vec::from(rows.map(|shape| centre(shape, 1)));
    cases.extend(["f32[300,36]", "f32[2300,12]"].map(|shape| centre(shape, 0)));
    cases.push(Case::exact("%x: f32[15,101]", "%y = argmax %x axis=1 : s32[15]", &[4]));
    cases.push(Case::bitwise("%x: f16[13,67]", "%y = argmin %x axis=0 : s64[67]"));
    cases.extend([softmax("f32", 70, 10), softmax("f32", 9, 1001), softmax("f64", 9, 131)]);
    cases
}

fn softmax(t: &str, rows: i64, length: i64) -> Case {
    let statements = format!(
        "%most = reduce_max %x axes=[1]; %m = reshape %most : {t}[{rows},1]
         %below = subtract %x, %m; %e = exp %below; %total = sum %e axes=[1]
         %t = reshape %total : {t}[{rows},1]; %y = divide %e, %t"
    );
    // The exponentials have the same bits. Each device rounds at every term and at the quotient.
    let bound = 2.0 * (length + 1) as f64 * roundoff(t);
    Case::exact(format!("%x: {t}[{rows},{length}]"), &statements, DIGITS)
        .within(Tolerance::OfLargest(bound))
}

/// Few long rows, which several blocks share.
pub fn slices() -> Vec<Case> {
    vec![
        reduce("f32[9001,12]", "sum", 0),
        reduce("f32[515,131]", "sum", 0),
        reduce("bf16[530,257]", "sum", 0),
        reduce("s64[2,33001]", "reduce_min", 1),
        centre("f64[20001,4]", 0),
    ]
}

pub fn windows() -> Vec<Case> {
    let depthwise = |(t, side, channels, window, stride): (&str, i64, i64, i64, i64)| {
        let (stride, edge) = ([stride; 2], [window / 2; 2]);
        Case::exact(
            format!("%x: {t}[1,{side},{side},{channels}], %w: {t}[{window},{window},1,{channels}]"),
            &format!(
                "%i = transpose %x axes=[0,3,1,2]; %k = transpose %w axes=[3,2,0,1]
                 %c = conv %i, %k feature_groups={channels} strides={stride:?} low={edge:?} high={edge:?}
                 %y = transpose %c axes=[0,2,3,1]"
            ),
            DIGITS,
        )
    };
    let pool = |(t, op)| {
        let window = "%w = window %x sizes=[1,3,3,1] strides=[1,2,2,1]";
        let statements = format!("{window}; %y = {op} %w axes=[4,5,6,7]");
        Case::exact(format!("%x: {t}[2,21,23,8]"), &statements, DIGITS)
    };
    // The first two are large enough that a thread takes a patch of results.
    let convolutions = [("f32", 47, 64, 3, 1), ("bf16", 33, 128, 3, 1), ("f64", 13, 12, 5, 2)];
    let pools = [("f32", "reduce_max"), ("f16", "sum"), ("s32", "reduce_min")];
    convolutions.map(depthwise).into_iter().chain(pools.map(pool)).collect()
}
