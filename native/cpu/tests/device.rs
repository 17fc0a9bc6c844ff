//! The device against the naive evaluator, at every level, on shapes that span several tiles,
//! blocks and threads and end in ragged ones. `rexla-dev` covers each op on small shapes.

use std::sync::Arc;

use rexla_cpu::{CpuDevice, Level, Options};
use rexla_dev::data::Values;
use rexla_dev::{Case, Subject, Tensor};
use rexla_ir::{DType, Literal};
use rexla_runtime::{Client, Device};

fn subject(level: Level, threads: usize) -> Subject {
    let device = CpuDevice::new(Options { level: Some(level), threads: Some(threads) }).unwrap();
    Subject { name: format!("{} x{threads}", level.name()), client: Client::new(Arc::new(device)) }
}

/// The statements are separated by semicolons, and the result is `%y`.
fn case(parameters: &str, body: &str, values: Values) -> Case {
    let text = format!("graph main({parameters}) {{\n{}\nreturn %y\n}}", body.replace(';', "\n"));
    Case::parse(&text, values).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

/// Each level agrees with the evaluator in stress mode too, and gives the same bits for any number of threads.
fn check_case(case: &Case) {
    let expected = case.expected().unwrap();
    for level in Level::available() {
        let [alone, few, many] =
            [1, 2, 7].map(|threads| subject(level, threads).run(case).unwrap());
        let device = CpuDevice::stressed(Options { level: Some(level), threads: Some(3) }).unwrap();
        let stressed = Subject { name: "stressed".into(), client: Client::new(Arc::new(device)) };
        for (mode, outcome) in [("plain", &alone), ("stressed", &stressed.run(case).unwrap())] {
            if let Err(error) = expected.admit(outcome) {
                panic!("{}, {mode}: {error}\n{}", level.name(), case.module);
            }
        }
        assert!(alone == few && alone == many, "threads change the result of\n{}", case.module);
    }
}

fn check(parameters: &str, body: &str) {
    check_case(&case(parameters, body, Values::Ordinary));
}

#[test]
fn broadcasts_over_short_and_long_rows() {
    for (rows, columns) in [(1500, 3), (700, 32), (90, 50), (37, 130), (3, 2500), (70, 1030)] {
        check(
            &format!("%x: f32[2,{rows},{columns}], %row: f32[2,{rows},1], %column: f32[{columns}]"),
            "%a = multiply %x, %row; %b = add %a, %column; %c = greater %b, %row;
             %y = select %c, %b, %column",
        );
    }
}

#[test]
fn moves_elements_of_every_size() {
    for t in ["u8", "bf16", "f32", "s64"] {
        check(&format!("%x: {t}[3,70,101]"), "%y = transpose %x axes=[0,2,1]");
        check(&format!("%x: {t}[5,3,900]"), "%y = transpose %x axes=[2,0,1]");
        check(&format!("%x: {t}[70,101]"), "%y = reverse %x");
        check(
            &format!("%x: {t}[70,99]"),
            &format!("%t = transpose %x; %y = reshape %t : {t}[63,110]"),
        );
        check(
            &format!("%x: {t}[40,1100], %v: {t}[]"),
            "%r = reverse %x axes=[1]; %y = pad %r, %v low=[3,-5] high=[30,40]",
        );
        check(&format!("%x: {t}[40,50], %v: {t}[]"), "%y = pad %x, %v low=[1,2] interior=[1,2]");
        check(&format!("%x: {t}[9,77]"), &format!("%y = slice %x strides=[1,2] : {t}[9,39]"));
        check(&format!("%x: {t}[300,7], %z: {t}[300,45]"), "%y = concatenate %x, %z, %x axis=1");
        check(&format!("%x: {t}[90,100], %at: s32[150,1]"), "%y = gather %x, %at");
        check(&format!("%x: {t}[90,100], %at: s32[1500,2]"), "%y = gather %x, %at axes=[0,1]");
    }
}

#[test]
fn turns_large_tensors_directly_and_through_a_stage() {
    for (dims, axes) in [
        ("[401,333]", "[1,0]"),
        ("[256,531]", "[1,0]"),
        ("[517,256]", "[1,0]"),
        ("[3,21,33,67]", "[0,3,1,2]"),
        ("[129,5,226]", "[2,1,0]"),
    ] {
        check(&format!("%x: s32{dims}"), &format!("%y = transpose %x axes={axes}"));
    }
    check("%x: s32[401,333]", "%r = reverse %x axes=[0]; %y = transpose %r axes=[1,0]");
}

#[test]
fn gathers_runs_of_consecutive_elements_and_runs_with_one_stray() {
    for (t, shift, stray) in [("u8", -45, 70), ("f32", 0, 33), ("f64", 45, 95), ("f32", 3, 500)] {
        let body = format!(
            "%n = iota : s32[300,1]; %shift = const value={shift} : s32[]; %far = add %n, %shift
             %stray = const value={stray} : s32[]; %is_stray = equal %n, %stray
             %at = select %is_stray, %shift, %far; %y = gather %x, %at axes=[0]"
        );
        check(&format!("%x: {t}[290]"), &body);
    }
}

#[test]
fn gathers_rows_of_every_short_length() {
    for width in (2..10).chain([15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129]) {
        check(&format!("%x: u8[9,{width}], %at: s8[333,1]"), "%y = gather %x, %at axes=[0]");
    }
    check("%x: f32[9,3], %at: s8[3333,1]", "%y = gather %x, %at axes=[0]");
}

#[test]
fn ragged_rows_leave_their_neighbours_alone() {
    for (t, width, rest) in [("f32", 77, 3), ("f32", 65, 1), ("f64", 90, 6), ("bf16", 99, 13)] {
        check(
            &format!("%x: {t}[90,{width}], %row: {t}[90,1], %other: {t}[90,{rest}]"),
            "%a = multiply %x, %row; %y = concatenate %other, %a axis=1",
        );
    }
}

#[test]
fn passes_that_prefetch_give_the_same_rows() {
    for (rows, columns) in [(1801, 77), (201, 700), (3, 50_021)] {
        check(
            &format!("%x: f32[{rows},{columns}]"),
            &format!(
                "%m = reduce_max %x axes=[1]; %most = reshape %m : f32[{rows},1]; %d = subtract %x, %most;
                 %e = multiply %d, %d; %n = reduce_max %e axes=[1]; %far = reshape %n : f32[{rows},1];
                 %y = divide %d, %far"
            ),
        );
    }
}

#[test]
fn reduces_along_either_direction() {
    for (t, op) in [("f32", "sum"), ("s64", "sum"), ("u32", "product"), ("f64", "reduce_max")] {
        for axes in ["[0]", "[1]", "[2]", "[0,2]", "[0,1,2]"] {
            for dims in ["[9,35,131]", "[600,17,3]", "[2,3,9001]"] {
                check(
                    &format!("%x: {t}{dims}"),
                    &format!("%n = negate %x; %y = {op} %n axes={axes}"),
                );
            }
        }
    }
}

#[test]
fn extremes_keep_nan_and_the_sign_of_zero() {
    for (op, t) in [("reduce_min", "f32"), ("reduce_max", "f32"), ("reduce_max", "f64")] {
        for (usual, rare) in [("0.0", "-0.0"), ("-0.0", "0.0"), ("1.0", "nan")] {
            for (axis, rows, columns) in [(0, 41, 41), (1, 41, 41), (1, 150, 147), (1, 9, 163)] {
                let body = format!(
                    "%e = eye : u8[{rows},{columns}]; %a = const value={rare} : {t}[];
                     %b = const value={usual} : {t}[]; %x = select %e, %a, %b;
                     %y = {op} %x axes=[{axis}]"
                );
                check("", &body);
            }
        }
    }
}

#[test]
fn the_extreme_of_a_long_row_is_found_wherever_it_is() {
    for (op, rare) in [("reduce_max", "2"), ("reduce_min", "-2"), ("reduce_max", "nan")] {
        for (t, n) in [("f32", 128), ("f32", 147), ("f32", 163), ("f64", 139)] {
            for at in [0, 15, 16, 33, n - 17, n - 9, n - 1] {
                let body = format!(
                    "%i = iota axis=1 : s32[2,{n}]; %at = const value={at} : s32[]; %e = equal %i, %at;
                     %a = const value={rare} : {t}[]; %s = select %e, %a, %x; %y = {op} %s axes=[1]"
                );
                let case = case(&format!("%x: {t}[2,{n}]"), &body, Values::Ordinary);
                case.check(
                    &Level::available().into_iter().map(|it| subject(it, 1)).collect::<Vec<_>>(),
                )
                .unwrap();
            }
        }
    }
}

#[test]
fn later_passes_see_earlier_values_in_rows_of_any_length() {
    for (rows, columns) in [(700, 5), (67, 128), (21, 390), (17, 5000), (2, 70_000)] {
        for (dims, axis) in [([rows, columns], 1), ([columns, rows], 0)] {
            let back = format!("axes=[{}] : s64{dims:?}", 1 - axis);
            let body = format!(
                "%a = multiply %x, %x; %m = reduce_max %a axes=[{axis}]; %mb = broadcast %m {back};
                 %d = subtract %a, %mb; %s = sum %d axes=[{axis}]; %sb = broadcast %s {back};
                 %e = bitwise_xor %d, %sb; %y = add %e, %a"
            );
            check(&format!("%x: s64{dims:?}"), &body);
        }
    }
}

#[test]
fn reduces_small_windows() {
    for (t, op) in
        [("f32", "reduce_max"), ("f32", "sum"), ("s32", "reduce_min"), ("f64", "product")]
    {
        let x = |dims| format!("%x: {t}{dims}, %v: {t}[]");
        check(
            &x("[2,21,23,20]"),
            &format!(
                "%p = pad %x, %v low=[0,1,1,0] high=[0,1,2,0];
                 %w = window %p sizes=[1,3,3,1] strides=[1,2,2,1]; %y = {op} %w axes=[4,5,6,7]"
            ),
        );
        check(
            &x("[5,30,43]"),
            &format!(
                "%p = pad %x, %v low=[0,0,3] high=[0,1,2];
                 %w = window %p sizes=[1,2,2] strides=[1,2,2]; %y = {op} %w axes=[3,4,5]"
            ),
        );
        check(&x("[3000,3]"), &format!("%n = multiply %x, %v; %y = {op} %n axes=[1]"));
        check(&x("[4]"), &format!("%y = {op} %x"));
    }
    // As in the gradient of pooling: each element is compared with its window's result.
    check(
        "%x: s32[40,2,9,2,8]",
        "%m = reduce_max %x axes=[1,3]; %mb = broadcast %m axes=[0,2,4] : s32[40,2,9,2,8];
         %d = subtract %x, %mb; %s = sum %d axes=[1,3];
         %sb = broadcast %s axes=[0,2,4] : s32[40,2,9,2,8]; %y = bitwise_xor %d, %sb",
    );
}

#[test]
fn a_long_sum_of_equal_terms_stays_accurate() {
    for (dims, terms) in [("[16,1000000]", "[1]"), ("[1000000,16]", "[0]")] {
        let body = format!(
            "%x = broadcast %v axes=[{}] : f32{dims}; %y = sum %x axes={terms}",
            if terms == "[1]" { 0 } else { 1 }
        );
        let mut case = case("%v: f32[16]", &body, Values::Small);
        let tenth = Literal { dtype: DType::F32, bits: 0.1f32.to_bits().into() };
        case.inputs[0] = Tensor::cycling(&case.inputs[0].ty, &[tenth]);
        for level in Level::available() {
            for sum in &subject(level, 1).run(&case).unwrap().outputs[0].elements {
                let sum = f32::from_bits(sum.bits as u32);
                assert!((sum / 1e5 - 1.0).abs() < 2e-6, "{sum}");
            }
        }
    }
}

#[test]
fn multiplies_matrices_in_every_layout() {
    let thin = [(1, 70, 1100), (30, 2100, 1), (1, 9000, 1), (40, 1, 50), (3, 500, 3)];
    let packed = [(55, 70, 41), (26, 530, 19), (7, 20, 1100), (1100, 5, 17), (64, 64, 64)];
    for (m, k, n) in thin.into_iter().chain(packed) {
        for (types, left, right) in [(["f32", "u64", "bf16"], 1, 0), (["f64", "s32", "s8"], 0, 1)] {
            for t in types {
                let a = if left == 1 { [m, k] } else { [k, m] };
                let b = if right == 0 { [k, n] } else { [n, k] };
                check(
                    &format!("%a: {t}{a:?}, %b: {t}{b:?}, %bias: {t}[{n}]"),
                    &format!("%d = dot %a, %b left=[{left}] right=[{right}]; %y = add %d, %bias"),
                );
            }
        }
    }
}

#[test]
fn multiplies_over_groups_of_axes() {
    check(
        "%q: f32[2,50,3,20], %k: f32[2,50,3,20]",
        "%y = dot %q, %k left=[3] right=[3] left_batch=[0,2] right_batch=[0,2]",
    );
    // With no epilogue the sums go straight to the output, also between slices of the depth.
    check("%a: f32[27,530], %b: f32[530,64]", "%y = dot %a, %b left=[1] right=[0]");
    check("%x: f32[2,30,29,20], %w: f32[30,20,37]", "%y = dot %x, %w left=[1,3] right=[0,1]");
    check(
        "%x: f32[3,35,40], %w: f32[40,5,22]",
        "%d = dot %x, %w left=[2] right=[0]; %y = transpose %d axes=[0,2,1,3]",
    );
    for attributes in [
        "low=[1,1] high=[1,1]",
        "strides=[2,2] dilations=[2,2] low=[3,3]",
        "interior=[1,1] high=[2,2]",
    ] {
        check("%x: f32[2,5,9,21], %w: f32[18,5,3,3]", &format!("%y = conv %x, %w {attributes}"));
        check(
            "%x: f32[2,8,9,20], %w: f32[3,3,20,18]",
            &format!(
                "%a = transpose %x axes=[0,3,1,2]; %b = transpose %w axes=[3,2,0,1];
                 %c = conv %a, %b {attributes}; %y = transpose %c axes=[0,2,3,1]"
            ),
        );
    }
    check(
        "%x: f32[2,8,30,40], %w: f32[8,1,3,3]",
        "%y = conv %x, %w feature_groups=8 low=[1,1] high=[1,1]",
    );
}

#[test]
fn converts_every_narrow_float_and_the_ties_between_them() {
    for t in ["f16", "bf16"] {
        let all = format!("%i = iota : u16[65536]; %h = bitcast %i : {t}[65536]");
        check("", &format!("{all}; %y = convert %h : f32[65536]"));
        // Patterns of the top 20 bits, among which are the ties, and their two neighbours.
        for nudge in [0, 1, u32::MAX] {
            let body = format!(
                "%i = iota : u32[65536]; %s = const value=69632 : u32[]; %n = const value={nudge} : u32[];
                 %top = multiply %i, %s; %b = add %top, %n; %f = bitcast %b : f32[65536];
                 %y = convert %f : {t}[65536]"
            );
            check("", &body);
        }
    }
}

#[test]
fn runs_on_a_small_stack() {
    let case = case(
        "%a: f64[40,600], %b: f64[600,50]",
        "%d = dot %a, %b left=[1] right=[0]; %s = sin %d; %p = pow %s, %d; %y = sum %p axes=[1]",
        Values::Small,
    );
    let run = move || Level::available().into_iter().all(|it| subject(it, 1).run(&case).is_ok());
    assert!(std::thread::Builder::new().stack_size(128 << 10).spawn(run).unwrap().join().unwrap());
}

#[test]
fn refuses_what_it_cannot_do() {
    let refusal = |options| CpuDevice::new(options).err().expect("a refusal").to_string();
    for threads in [0, usize::MAX] {
        assert!(refusal(Options { level: None, threads: Some(threads) }).contains("threads"));
    }
    let foreign = if cfg!(target_arch = "aarch64") { Level::Avx2 } else { Level::Neon };
    assert!(refusal(Options { level: Some(foreign), threads: None }).contains(foreign.name()));
    let device = CpuDevice::new(Options::default()).unwrap();
    for bytes in [1 << 60, u64::MAX] {
        assert_eq!(device.reserve(bytes), Ok(None));
    }
}
