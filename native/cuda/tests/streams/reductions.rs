//! Reductions, passes over rows, products with a short side, and windows.

use rexla_dev::data::Values;
use rexla_ptx::Gpu;

use crate::{case, check, check_exact, subjects};

/// Two passes and a store along `axis`, each of which needs the one before.
fn centred(shape: &str, axis: usize) -> String {
    let other = 1 - axis;
    format!(
        "%most = reduce_max %x axes=[{axis}]; %mosts = broadcast %most axes=[{other}] : {shape}
         %below = subtract %x, %mosts; %total = sum %below axes=[{axis}]
         %totals = broadcast %total axes=[{other}] : {shape}; %y = add %below, %totals"
    )
}

/// Checks a graph of one kernel, which has to take `launches` launches.
fn check_launches(parameters: &str, statements: &str, launches: usize) {
    let case = case(parameters, statements, Values::Small);
    let [_, subject] = subjects();
    let executable = subject.client.compile(&case.module).unwrap();
    let [fused] = &executable.plan().kernels[..] else { panic!("{statements} is not one kernel") };
    let emitted = rexla_ptx::emit(&fused.kernel, &Gpu::typical((9, 0), (13, 0))).unwrap();
    assert_eq!(emitted.launches.len(), launches, "{parameters}");
    check(&case);
}

#[test]
fn rows_of_odd_length_at_every_offset_from_a_sector() {
    for (dtype, length) in [
        ("f32", 67),
        ("f32", 100),
        ("f32", 198),
        ("bf16", 197),
        ("s8", 259),
        ("f64", 33),
        ("f32", 2049),
    ] {
        let shape = format!("{dtype}[33,{length}]");
        check_exact(&format!("%x: {shape}"), "%y = sum %x axes=[1]");
        check_exact(&format!("%x: {shape}"), &centred(&shape, 1));
        let scaled = format!("%x = multiply %a, %scale; {}", centred(&shape, 1));
        check_exact(&format!("%a: {shape}, %scale: {dtype}[{length}]"), &scaled);
    }
    check_exact("%x: f32[1003]", "%y = sum %x");
    check_exact("%x: f32[3,5,101]", "%y = argmax %x axis=2 : s32[3,5]");
}

#[test]
fn short_rows_are_packed_and_end_anywhere_in_a_vector_or_a_block() {
    let shapes = [
        ("f32", 131, 10),
        ("f32", 65, 49),
        ("f32", 128, 3),
        ("bf16", 33, 127),
        ("s8", 129, 7),
        ("f64", 67, 31),
        ("s32", 40, 20),
    ];
    for (dtype, rows, length) in shapes {
        let shape = format!("{dtype}[{rows},{length}]");
        check_exact(&format!("%x: {shape}"), "%y = sum %x axes=[1]");
        let scaled = format!("%x = multiply %a, %scale; {}", centred(&shape, 1));
        check_exact(&format!("%a: {shape}, %scale: {dtype}[{length}]"), &scaled);
    }
    check_exact("%x: f32[3,15,11]", "%y = argmax %x axis=2 : s32[3,15]");
    let scaled =
        "%w = convert %s : f64[5]; %x = multiply %a, %w; %z = add %x, %b; %y = sum %z axes=[1]";
    check_exact("%a: f64[41,5], %s: s8[5], %b: f64[5]", scaled);
    check_exact("%x: f32[37,7,7]", "%y = reduce_max %x axes=[1,2]");
    let mixed =
        format!("%w = convert %a : f64[35,9]; %x = add %w, %b; {}", centred("f64[35,9]", 1));
    check_exact("%a: s8[35,9], %b: f64[35,9]", &mixed);
}

#[test]
fn odd_columns_are_rotated_with_and_without_slices() {
    for shape in ["f32[515,131]", "bf16[530,257]", "f64[513,65]"] {
        check_launches(&format!("%x: {shape}"), "%y = sum %x axes=[0]", 2);
    }
    check_launches("%x: s32[2,519,130]", "%y = reduce_min %x axes=[1]", 2);
    check_launches("%x: f64[65,4099]", "%y = sum %x axes=[0]", 1);
    check_launches("%x: f32[1,521], %w: f32[521,129]", "%y = dot %x, %w left=[1] right=[0]", 2);
}

#[test]
fn long_rows_wait_in_shared_memory_or_are_read_again() {
    for (dtype, length, axis) in
        [("f32", 17_001, 1), ("f16", 20_000, 1), ("f32", 60_004, 1), ("f32", 2300, 0)]
    {
        let shape = match axis {
            1 => format!("{dtype}[2,{length}]"),
            _ => format!("{dtype}[{length},12]"),
        };
        check_launches(&format!("%x: {shape}"), &centred(&shape, axis), 1);
    }
    // Two loads that one value stands for, and one that only the last two sweeps need.
    check_launches(
        "%a: s32[2,17003], %b: s32[2,17003], %c: s32[2,17003]",
        "%x = add %a, %b; %most = reduce_max %x axes=[1]; %m = reshape %most : s32[2,1]
         %below = subtract %x, %m; %mixed = multiply %below, %c; %total = sum %mixed axes=[1]
         %t = reshape %total : s32[2,1]; %moved = add %below, %t; %y = subtract %moved, %c",
        1,
    );
}

#[test]
fn softmax_is_within_its_bound() {
    for (dtype, rows, length) in
        [("f32", 70, 10), ("bf16", 9, 128), ("f16", 3, 1001), ("f32", 2, 9000), ("bf16", 2, 17_001)]
    {
        let statements = format!(
            "%most = reduce_max %x axes=[1]; %m = reshape %most : {dtype}[{rows},1]
             %below = subtract %x, %m; %e = exp %below; %total = sum %e axes=[1]
             %t = reshape %total : {dtype}[{rows},1]; %y = divide %e, %t"
        );
        check(&case(&format!("%x: {dtype}[{rows},{length}]"), &statements, Values::Ordinary));
    }
}

#[test]
fn few_long_rows_are_cut_into_slices() {
    check_launches("%x: f32[9001,12]", "%y = sum %x axes=[0]", 2);
    check_launches("%x: s64[2,33001]", "%y = reduce_min %x axes=[1]", 2);
    check_launches("%x: f64[20001,4]", &centred("f64[20001,4]", 0), 3);
    check_launches("%x: f64[17001,4]", "%y = argmin %x axis=0 : s32[4]", 3);
    check_launches("%x: f32[3,9000], %w: f32[9000,8]", "%y = dot %x, %w left=[1] right=[0]", 2);
}

#[test]
fn columns_of_every_width() {
    for (dtype, length, columns) in
        [("f32", 300, 36), ("bf16", 70, 200), ("s8", 130, 48), ("f32", 9, 4101), ("f64", 33, 3)]
    {
        let shape = format!("{dtype}[{length},{columns}]");
        check_exact(&format!("%x: {shape}"), "%y = sum %x axes=[0]");
        check_exact(&format!("%x: {shape}"), &centred(&shape, 0));
    }
}

#[test]
fn a_few_rows_times_weights_of_either_layout() {
    let shapes =
        [(1, 96, 80), (2, 67, 33), (3, 40, 1027), (5, 260, 48), (8, 36, 1040), (7, 12, 16)];
    for (at, (rows, depth, features)) in shapes.into_iter().enumerate() {
        for (turn, weights) in
            [format!("{depth},{features}"), format!("{features},{depth}")].iter().enumerate()
        {
            let (dtype, stored) =
                [("f32", "f32"), ("bf16", "bf16"), ("f32", "s8"), ("f64", "f64"), ("bf16", "s8")]
                    [(at + 2 * turn) % 5];
            check_exact(
                &format!(
                    "%x: {dtype}[{rows},{depth}], %q: {stored}[{weights}], %b: {dtype}[{features}]"
                ),
                &format!(
                    "%w = convert %q : {dtype}[{weights}]; %p = dot %x, %w left=[1] right=[{turn}]
                     %y = add %p, %b"
                ),
            );
        }
    }
}

#[test]
fn depthwise_convolutions_in_patches() {
    // The first two are large enough for patches, whose last ones start early.
    let shapes = [
        ("f32", 47, 64, 3, 1),
        ("bf16", 33, 128, 3, 1),
        ("f32", 13, 12, 5, 2),
        ("f64", 9, 3, 7, 1),
    ];
    for (dtype, side, channels, window, stride) in shapes {
        let conv = format!(
            "feature_groups={channels} strides=[{stride},{stride}] low=[{0},{0}] high=[{0},{0}]",
            window / 2
        );
        check_exact(
            &format!(
                "%x: {dtype}[1,{side},{side},{channels}], %w: {dtype}[{window},{window},1,{channels}]"
            ),
            &format!(
                "%i = transpose %x axes=[0,3,1,2]; %k = transpose %w axes=[3,2,0,1]
                 %c = conv %i, %k {conv}; %y = transpose %c axes=[0,2,3,1]"
            ),
        );
    }
    for (dtype, width, features) in [("f32", 28, 6), ("bf16", 7, 12)] {
        check_exact(
            &format!("%x: {dtype}[2,6,11,{width}], %w: {dtype}[{features},1,3,3]"),
            "%y = conv %x, %w feature_groups=6 low=[1,1] high=[1,1]",
        );
    }
    check_exact(
        "%x: f32[2,21,21,8]",
        "%w = window %x sizes=[1,3,3,1] strides=[1,2,2,1]; %y = reduce_max %w axes=[4,5,6,7]",
    );
}
