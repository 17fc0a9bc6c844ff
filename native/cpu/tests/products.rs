//! Each way of running a product, a depthwise convolution or attention, against the naive
//! evaluator at every level, on shapes that end in ragged blocks.

use std::sync::Arc;

use rexla_cpu::{CpuDevice, Level, Options};
use rexla_dev::data::Values;
use rexla_dev::{Case, Subject};
use rexla_ir::kernel::Skeleton;
use rexla_runtime::{Client, Target};

/// The statements are separated by semicolons, and the result is `%y`. It must be one kernel of the
/// skeleton, agree with the evaluator in stress mode too, and have the same bits for any number of threads.
fn check_as(skeleton: Skeleton, parameters: &str, body: &str) {
    let text = format!("graph main({parameters}) {{\n{}\nreturn %y\n}}", body.replace(';', "\n"));
    let case = Case::parse(&text, Values::Ordinary).unwrap_or_else(|it| panic!("{it}\n{text}"));
    let expected = case.expected().unwrap();
    for level in Level::available() {
        let options = |threads| Options { level: Some(level), threads: Some(threads) };
        let devices = [
            CpuDevice::new(options(1)),
            CpuDevice::new(options(3)),
            CpuDevice::stressed(options(3)),
        ];
        let outcomes = devices.map(|device| {
            let target = Target { has_attention: true, ..Target::CPU };
            let client = Client::with_target(target, Arc::new(device.unwrap()));
            let executable = client.compile(&case.module).unwrap();
            let kernels = &executable.plan().kernels;
            assert!(
                kernels.iter().any(|it| it.kernel.skeleton == skeleton),
                "no {skeleton}: {text}"
            );
            Subject { name: level.name().into(), client }.run(&case).unwrap()
        });
        expected.admit(&outcomes[0]).unwrap_or_else(|it| panic!("{level:?}: {it}\n{text}"));
        expected
            .admit(&outcomes[2])
            .unwrap_or_else(|it| panic!("{level:?}, stressed: {it}\n{text}"));
        assert!(outcomes[0] == outcomes[1], "threads change the result of\n{text}");
    }
}

fn check(parameters: &str, body: &str) {
    check_as(Skeleton::Contract, parameters, body);
}

#[test]
fn few_rows_read_weights_of_every_type_in_either_layout() {
    let shapes =
        [(1, 203, 701), (2, 37, 96), (3, 70, 75), (5, 131, 45), (16, 259, 35), (29, 9, 13)];
    for stored in ["f32", "f64", "bf16", "f16", "s8", "u8"] {
        let sum = if stored == "f64" { "f64" } else { "f32" };
        for (m, k, n) in shapes {
            for (dims, axis) in [([k, n], 0), ([n, k], 1)] {
                check(
                    &format!("%a: {sum}[{m},{k}], %w: {stored}{dims:?}"),
                    &format!(
                        "%b = convert %w : {sum}{dims:?}; %y = dot %a, %b left=[1] right=[{axis}]"
                    ),
                );
            }
        }
    }
}

#[test]
fn batches_of_tiny_products_take_every_layout() {
    let shapes = [(300, 7, 9, 5), (1000, 3, 3, 3), (40, 1, 4, 17), (9, 24, 24, 24), (70, 13, 2, 9)];
    for (t, (b, m, k, n)) in ["f32", "f64"].iter().flat_map(|t| shapes.map(|shape| (t, shape))) {
        for (left, right, options) in [
            ([b, m, k], [b, k, n], "left=[2] right=[1] left_batch=[0] right_batch=[0]"),
            ([b, k, m], [b, n, k], "left=[1] right=[2] left_batch=[0] right_batch=[0]"),
        ] {
            check(
                &format!("%a: {t}{left:?}, %w: {t}{right:?}"),
                &format!("%y = dot %a, %w {options}"),
            );
        }
    }
}

#[test]
fn thin_products_span_slices_and_groups_of_axes() {
    check("%a: f32[2,4200], %w: f32[4200,19]", "%y = dot %a, %w left=[1] right=[0]");
    check("%a: f32[2,4203], %w: f32[32,4203]", "%y = dot %a, %w left=[1] right=[1]");
    check(
        "%a: f32[1,520], %w: f32[520,389], %b: f32[389]",
        "%p = dot %a, %w left=[1] right=[0]; %y = add %p, %b",
    );
    check("%a: f32[516,301], %w: f32[516,2]", "%y = dot %a, %w left=[0] right=[0]");
    check("%a: bf16[6,70], %w: bf16[6,70,5,99]", "%y = dot %a, %w left=[0,1] right=[0,1]");
    check("%a: f32[301,70], %w: f32[70,3]", "%y = dot %a, %w left=[1] right=[0]");
    check("%a: f32[70,301], %w: f32[70,3]", "%y = dot %a, %w left=[0] right=[0]");
    check("%a: f32[5,3,20], %w: f32[5,20,41]", "%y = dot %a, %w left=[0,2] right=[0,1]");
    check("%a: f32[3,30], %w: f32[4,30,21]", "%y = dot %a, %w left=[1] right=[1]");
}

#[test]
fn transposed_operands_are_turned_as_they_are_packed() {
    for t in ["f32", "bf16", "f64"] {
        check(&format!("%a: {t}[531,29], %w: {t}[37,531]"), "%y = dot %a, %w left=[0] right=[1]");
    }
}

#[test]
fn convolutions_gather_their_windows() {
    for (input, weights, attributes) in [
        ("[1,17,19,3]", "[7,7,3,20]", "strides=[2,2] low=[3,3] high=[3,3]"),
        ("[2,5,4,70]", "[3,3,70,17]", "low=[1,1] high=[1,1]"),
        ("[1,3,31,5]", "[2,3,5,40]", "low=[4,-2] high=[3,5] dilations=[1,3]"),
        ("[2,9,9,21]", "[1,1,21,32]", "strides=[2,2]"),
        ("[1,9,9,12]", "[3,2,4,27]", "feature_groups=3 low=[1,0]"),
    ] {
        check(&format!("%x: f32{input}, %w: f32{weights}"), &channels_last(attributes));
    }
}

#[test]
fn convolutions_with_channels_first_pack_whole_planes() {
    for (input, weights, attributes) in [
        ("[2,9,5,37]", "[19,9,3,3]", "low=[1,1] high=[1,1]"),
        ("[1,61,6,7]", "[17,61,3,3]", "low=[2,2] high=[0,3]"),
        ("[1,8,11,41]", "[20,8,2,5]", "strides=[2,2] dilations=[3,2] low=[0,9]"),
        ("[1,10,5,9]", "[25,10,3,2]", ""),
    ] {
        let parameters = format!("%x: f32{input}, %w: f32{weights}");
        check(&parameters, &format!("%y = conv %x, %w {attributes}"));
    }
}

#[test]
fn dilated_inputs_run_in_phases_and_keep_weights_that_are_not_finite() {
    for (t, [height, width], attributes) in [
        ("f32", [3, 3], "interior=[1,1] low=[1,1] high=[2,2]"),
        ("f32", [4, 2], "interior=[2,1] low=[3,0] high=[-1,1]"),
        ("bf16", [2, 5], "interior=[0,3] low=[0,2]"),
        ("f32", [1, 1], "interior=[1,1] high=[1,1]"),
        ("f32", [1, 3], "interior=[2,1] high=[2,1]"),
        ("s32", [2, 2], "interior=[1,1] low=[1,1] high=[1,1]"),
    ] {
        let parameters = format!("%x: {t}[2,5,7,9], %w: {t}[{height},{width},9,19]");
        check(&parameters, &channels_last(attributes));
        let parameters = format!("%x: {t}[2,9,5,7], %w: {t}[19,9,{height},{width}]");
        check(&parameters, &format!("%y = conv %x, %w {attributes}"));
    }
    let weights = [["inf"].as_slice(), &["1"; 3 * 3 * 2 * 8 - 1]].concat().join(",");
    let body = channels_last("interior=[1,1]");
    check("%x: f32[1,6,6,2]", &format!("%w = const value=[{weights}] : f32[3,3,2,8]; {body}"));
}

#[test]
fn a_weight_gradient_packs_along_its_channels() {
    check(
        "%x: f32[2,19,15,21], %dy: f32[2,17,15,21]",
        "%a = transpose %x axes=[1,0,2,3]; %b = transpose %dy axes=[1,0,2,3];
         %c = conv %a, %b low=[1,1] high=[1,1]; %y = transpose %c axes=[1,0,2,3]",
    );
}

#[test]
fn a_weight_gradient_that_is_laid_out_by_window_is_reoriented() {
    for (input, order, stride) in [("[3,9,33,29]", "[1,0,2,3]", 2), ("[3,17,15,9]", "[3,0,1,2]", 1)]
    {
        check(
            &format!("%x: f32{input}, %dy: f32[3,37,17,15]"),
            &format!(
                "%a = transpose %x axes={order}; %b = transpose %dy axes=[1,0,2,3];
                 %c = conv %a, %b low=[1,1] high=[1,1] dilations=[{stride},{stride}];
                 %y = transpose %c axes=[1,0,2,3]"
            ),
        );
    }
}

fn channels_last(attributes: &str) -> String {
    format!(
        "%a = transpose %x axes=[0,3,1,2]; %b = transpose %w axes=[3,2,0,1];
         %c = conv %a, %b {attributes}; %y = transpose %c axes=[0,2,3,1]"
    )
}

#[test]
fn depthwise_convolutions_run_in_either_layout() {
    for (t, [channels, height, width], window, attributes) in [
        ("f32", [147, 3, 21], 3, "low=[1,1] high=[1,1]"),
        ("f32", [2, 21, 147], 3, "low=[1,1] high=[1,1]"),
        ("f32", [16, 16, 16], 3, "low=[1,1] high=[1,1]"),
        ("bf16", [19, 11, 13], 5, "strides=[2,2] low=[2,1] high=[2,2]"),
        ("f64", [5, 9, 10], 2, "dilations=[3,3] low=[5,0] high=[0,6]"),
        ("f16", [7, 8, 9], 3, ""),
    ] {
        let attributes = format!("feature_groups={channels} {attributes}");
        check(
            &format!(
                "%x: {t}[2,{height},{width},{channels}], %w: {t}[{window},{window},1,{channels}]"
            ),
            &channels_last(&attributes),
        );
        check(
            &format!(
                "%x: {t}[2,{channels},{height},{width}], %w: {t}[{channels},1,{window},{window}]"
            ),
            &format!("%y = conv %x, %w {attributes}"),
        );
    }
}

#[test]
fn attention_keeps_the_meaning_of_masks_across_slices_of_the_keys() {
    for (queries, keys, depth, features) in
        [(1, 1100, 19, 21), (3, 70, 32, 16), (29, 401, 5, 35), (131, 37, 17, 3)]
    {
        // A query sees keys from `first` on, so some see none, and others none of the first slice.
        for fill in ["-inf", "-3.4028235e38"] {
            let dims = format!("[2,{queries},{keys}]");
            let step = keys / (queries - 1).max(1) + 1;
            let body = format!(
                "%s = dot %q, %k left=[2] right=[2] left_batch=[0] right_batch=[0];
                 %query = iota axis=1 : s32{dims}; %key = iota axis=2 : s32{dims};
                 %step = const value={step} : s32[]; %first = multiply %query, %step;
                 %sees = greater_equal %key, %first; %fill = const value={fill} : f32[];
                 %l = select %sees, %s, %fill; %m = reduce_max %l axes=[2];
                 %mb = broadcast %m axes=[0,1] : f32{dims}; %d = subtract %l, %mb; %e = exp %d;
                 %t = sum %e axes=[2]; %tb = broadcast %t axes=[0,1] : f32{dims};
                 %p = divide %e, %tb;
                 %y = dot %p, %v left=[2] right=[1] left_batch=[0] right_batch=[0]"
            );
            let parameters = format!(
                "%q: f32[2,{queries},{depth}], %k: f32[2,{keys},{depth}], %v: f32[2,{keys},{features}]"
            );
            check_as(Skeleton::Attention, &parameters, &body);
        }
    }
}

#[test]
fn attention_skips_only_the_tiles_that_would_get_no_weight() {
    // A late key or value is multiplied by `boost`, so that its score can beat the mask, or be NaN.
    for (fill, scale, boosted, boost) in [
        ("-3.4028235e38", "0.25", "k", "1"),
        ("-inf", "-0.25", "k", "1"),
        ("-200", "0.25", "k", "1024"),
        ("-200", "-0.25", "k", "1024"),
        ("-3.4028235e38", "0.25", "k", "nan"),
        ("-inf", "0.25", "v", "inf"),
    ] {
        let [k, v] = ["k", "v"].map(|name| if name == boosted { "boosted" } else { name });
        let body = format!(
            "%row = iota axis=0 : s32[450,16]; %late = const value=400 : s32[]; %is_late = equal %row, %late
             %boost = const value={boost} : f32[]; %more = multiply %{boosted}, %boost
             %boosted = select %is_late, %more, %{boosted}
             %s = dot %q, %{k} left=[1] right=[1]; %scale = const value={scale} : f32[]
             %query = iota axis=0 : s32[250,450]; %key = iota axis=1 : s32[250,450]
             %sees = less_equal %key, %query; %fill = const value={fill} : f32[]
             %zero = const value=0 : f32[]; %bias = select %sees, %zero, %fill
             %scaled = multiply %s, %scale; %l = add %scaled, %bias; %m = reduce_max %l axes=[1]
             %mb = broadcast %m axes=[0] : f32[250,450]; %d = subtract %l, %mb; %e = exp %d
             %t = sum %e axes=[1]; %tb = broadcast %t axes=[0] : f32[250,450]; %p = divide %e, %tb
             %y = dot %p, %{v} left=[1] right=[0]"
        );
        check_as(Skeleton::Attention, "%q: f32[250,16], %k: f32[450,16], %v: f32[450,16]", &body);
    }
}

#[test]
fn attention_over_the_greatest_values_does_not_overflow() {
    let text = "# input 0: 0
        # input 1: 1.7014118346046923e38
        graph main(%q: f32[256,16], %v: f32[256,16]) {
            %s = dot %q, %q left=[1] right=[1]
            %m = reduce_max %s axes=[1]
            %mb = broadcast %m axes=[0] : f32[256,256]
            %d = subtract %s, %mb
            %e = exp %d
            %t = sum %e axes=[1]
            %tb = broadcast %t axes=[0] : f32[256,256]
            %p = divide %e, %tb
            %y = dot %p, %v left=[1] right=[0]
            return %y
        }";
    let case = Case::parse(text, Values::Ordinary).unwrap();
    for level in Level::available() {
        let device = CpuDevice::new(Options { level: Some(level), threads: Some(1) }).unwrap();
        let client = Client::new(Arc::new(device));
        let executable = client.compile(&case.module).unwrap();
        assert_eq!(executable.plan().kernels[0].kernel.skeleton, Skeleton::Attention);
        let outcome = Subject { name: level.name().into(), client }.run(&case).unwrap();
        assert!(outcome.outputs[0] == case.inputs[1], "{level:?}");
    }
}

/// Gradients are convolutions too, with their axes in other orders.
#[test]
fn random_convolutions_run_in_any_order_of_axes() {
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..60 {
        let groups = [1, 1, 2, 11][rng.usize(..4)];
        let [inputs, outputs] = [(); 2].map(|()| if groups > 2 { 1 } else { rng.usize(1..20) });
        let window = [(); 2].map(|()| rng.usize(1..5));
        let [strides, dilations] = [(); 2].map(|()| [(); 2].map(|()| rng.usize(1..3)));
        let [low, high] = [(); 2].map(|()| [(); 2].map(|()| rng.usize(..4).saturating_sub(1)));
        let [height, width] = [0, 1].map(|at| window[at] * dilations[at] + rng.usize(1..11));
        let interior = [usize::from(rng.u8(..3) == 0); 2];
        let t = ["f32", "f32", "f64", "bf16"][rng.usize(..4)];
        let x = [rng.usize(1..3), groups * inputs, height, width];
        let w = [groups * outputs, inputs, window[0], window[1]];
        let orders = [[0, 1, 2, 3], [0, 3, 1, 2], [3, 0, 1, 2], [3, 2, 0, 1], [0, 2, 3, 1]];
        let [a, b, c] = [(); 3].map(|()| orders[rng.usize(..orders.len())]);
        let stored = |dims: [usize; 4], order: [usize; 4]| {
            [0, 1, 2, 3].map(|axis| dims[order.iter().position(|&it| it == axis).unwrap()])
        };
        check(
            &format!("%x: {t}{:?}, %w: {t}{:?}", stored(x, a), stored(w, b)),
            &format!(
                "%a = transpose %x axes={a:?}; %b = transpose %w axes={b:?};
                 %c = conv %a, %b strides={strides:?} dilations={dilations:?} low={low:?} \
                      high={high:?} interior={interior:?} feature_groups={groups};
                 %y = transpose %c axes={c:?}"
            ),
        );
    }
}

#[test]
fn narrow_operands_are_multiplied_in_groups_in_every_layout() {
    let types = [
        ("bf16", "bf16", "f32"),
        ("s8", "s8", "s32"),
        ("u8", "s8", "s32"),
        ("s8", "u8", "s32"),
        ("u8", "u8", "u32"),
    ];
    for (a, b, sum) in types {
        for (m, k, n, [left, right]) in [
            (67, 64, 80, [1, 0]),
            (29, 131, 37, [1, 1]),
            (31, 70, 129, [0, 0]),
            (18, 2101, 21, [1, 0]),
            (70, 3, 40, [0, 1]),
        ] {
            let dims = |other, axis| if axis == 0 { [k, other] } else { [other, k] };
            let (first, second) = (dims(m, left), dims(n, right));
            check(
                &format!("%a: {a}{first:?}, %b: {b}{second:?}"),
                &format!(
                    "%c = convert %a : {sum}{first:?}; %d = convert %b : {sum}{second:?}
                     %y = dot %c, %d left=[{left}] right=[{right}]"
                ),
            );
        }
    }
    for channels in [3, 6, 16] {
        let parameters = format!("%x: bf16[2,7,9,{channels}], %w: bf16[3,3,{channels},35]");
        check(&parameters, &channels_last("low=[1,1] high=[1,1]"));
    }
}

#[test]
fn the_highest_precision_keeps_denormal_factors() {
    let text = "# input 0: 9.183549615799121e-41
        # input 1: 1.2676506002282294e30
        graph main(%a: bf16[70,256], %b: bf16[256,80]) {
            %y = dot %a, %b left=[1] right=[0] precision=highest
            return %y
        }";
    let case = Case::parse(text, Values::Ordinary).unwrap();
    let expected = case.check(&rexla_dev::devices()).unwrap();
    assert!(
        !expected.outputs[0].elements[0].admits(rexla_ir::Literal::int(rexla_ir::DType::BF16, 0))
    );
}

#[test]
fn a_weights_gradient_reads_its_transposed_operand_in_place() {
    for t in ["f32", "f64", "s32"] {
        check(&format!("%a: {t}[150,1013], %b: {t}[150,19]"), "%y = dot %a, %b left=[0] right=[0]");
    }
    for (channels, attributes) in
        [(16, "low=[1,1] high=[1,1]"), (41, "low=[2,0] high=[1,3] dilations=[2,1]")]
    {
        check(
            &format!("%x: f32[3,9,7,{channels}], %g: f32[3,5,6,64]"),
            &format!(
                "%a = transpose %x axes=[3,0,1,2]; %b = transpose %g axes=[3,0,1,2]
                 %c = conv %a, %b {attributes}; %y = transpose %c axes=[2,3,0,1]"
            ),
        );
    }
}

#[test]
fn few_features_share_vectors_with_the_terms() {
    for (channels, features, options) in [
        (24, 3, "low=[2,2] high=[2,2] interior=[1,1]"),
        (4, 1, "low=[1,2] high=[3,0]"),
        (44, 7, "low=[1,1] high=[1,1] strides=[2,1]"),
        (8, 8, "dilations=[2,1]"),
    ] {
        check(
            &format!("%x: f32[2,13,17,{channels}], %w: f32[5,3,{channels},{features}]"),
            &format!(
                "%i = transpose %x axes=[0,3,1,2]; %k = transpose %w axes=[3,2,0,1];
                 %c = conv %i, %k {options}; %y = transpose %c axes=[0,2,3,1]"
            ),
        );
    }
    check("%a: f32[301,1100], %w: f32[1100,8]", "%y = dot %a, %w left=[1] right=[0]");
    check("%a: f32[77,36], %w: f32[5,36]", "%p = dot %a, %w left=[1] right=[1]; %y = exp %p");
}

/// Statements for `%w`, from `%codes` of a type in groups along K, with `%s` and perhaps `%z` for each.
fn dequantised(
    codes: &str,
    [n, k, group]: [usize; 3],
    weight: &str,
    rounding: &str,
) -> (String, String) {
    let (each, all) = (format!("[{n},{},1]", k / group), format!("[{n},{},{group}]", k / group));
    let mut rng = fastrand::Rng::with_seed(n as u64);
    let values = match codes {
        "words" => format!(
            "%codes = const value={:?} : u32[{n},{words},1]; %i = iota : u32[8]; %four = const value=4 : u32[];
             %by = multiply %i, %four; %moved = right_shift %codes, %by; %mask = const value=15 : u32[];
             %f = bitwise_and %moved, %mask; %u = convert %f : f32[{n},{words},8];
             %eight = const value=8 : f32[]; %flat = subtract %u, %eight",
            Vec::from_iter((0..n * k / 8).map(|_| rng.u32(..))),
            words = k / 8
        ),
        _ => format!("%flat = convert %codes : f32[{n},{k}]"),
    };
    let codes =
        if codes == "words" { String::new() } else { format!("%codes: {codes}[{n},{k}], ") };
    let body = format!(
        "{values}; %v = reshape %flat : f32{all}; %s = convert %scales : f32{each}; {weight};
         %r = convert %x : {rounding}{all}; %wide = convert %r : f32{all}; %w = reshape %wide : f32[{n},{k}]"
    );
    (format!("{codes}%scales: f16{each}, %z: f32{each}"), body)
}

#[test]
fn quantised_weights_take_every_path() {
    let weights = [
        "%x = multiply %v, %s",
        "%c = subtract %v, %z; %x = multiply %s, %c",
        "%c = multiply %v, %s; %x = add %c, %z",
    ];
    let shapes = [[37, 96, 32], [6, 1152, 128], [133, 64, 64]];
    let mut forms =
        weights.iter().flat_map(|it| ["f32", "bf16", "f16"].map(|rounding| (it, rounding))).cycle();
    for codes in ["words", "s8", "u8", "s4", "f8", "f8_e4m3fn"] {
        for (m, sizes @ [_, k, _]) in [1, 5, 31].into_iter().flat_map(|m| shapes.map(|it| (m, it)))
        {
            for (weight, rounding) in [(&weights[0], "f32"), forms.nth(1).unwrap()] {
                let (parameters, body) = dequantised(codes, sizes, weight, rounding);
                let product = if m == 1 { "dot %w, %a" } else { "dot %a, %w" };
                check(
                    &format!("{parameters}, %a: f32[{m},{k}]"),
                    &format!("{body}; %y = {product} left=[1] right=[1]"),
                );
            }
        }
    }
}

#[test]
fn quantised_weights_round_as_a_conversion_does_over_the_whole_range() {
    for (codes, rounding) in
        [("words", "f16"), ("s8", "f16"), ("words", "bf16"), ("f8_e4m3fn", "bf16")]
    {
        for factor in ["1e-41", "3e-7", "0.125", "2e4", "3e37"] {
            let weight = format!(
                "%k = const value={factor} : f32[]; %t = multiply %s, %k; %x = multiply %v, %t"
            );
            let (parameters, body) = dequantised(codes, [40, 32, 32], &weight, rounding);
            check(
                &parameters,
                &format!("{body}; %a = eye : f32[32,32]; %y = dot %a, %w left=[1] right=[1]"),
            );
        }
    }
}

#[test]
fn every_byte_is_dequantised_to_its_value() {
    let bytes: String = (0..=255).flat_map(|byte| vec![format!("{byte:02x}"); 32]).collect();
    for codes in ["s8", "u8", "f8", "f8_e4m3fn"] {
        let weights = format!(
            "%codes = const value=0x{bytes} : {codes}[256,32]; %v = convert %codes : f32[256,32]"
        );
        let product = "%w = multiply %v, %s; %y = dot %a, %w left=[1] right=[1]";
        check("%a: f32[1,32], %s: f32[256,1]", &format!("{weights}; {product}"));
    }
}

#[test]
fn quantised_weights_may_be_a_batch_or_a_slice_and_meet_bf16() {
    let (parameters, body) = dequantised("words", [48, 64, 32], "%x = multiply %v, %s", "bf16");
    for m in [1, 4, 40] {
        for (a, product) in [
            (
                format!("f32[3,{m},64]"),
                "%b = reshape %w : f32[3,16,64]; %y = dot %a, %b left=[2] right=[2] left_batch=[0] right_batch=[0]",
            ),
            (
                format!("f32[{m},64]"),
                "%b = slice %w starts=[5,0] : f32[33,64]; %y = dot %a, %b left=[1] right=[1]",
            ),
            (
                format!("f32[{m},32]"),
                "%b = slice %w starts=[0,32] : f32[48,32]; %y = dot %a, %b left=[1] right=[1]",
            ),
            (
                format!("f32[{m},64]"),
                "%b = reshape %w : f32[2,24,64]; %p = dot %a, %b left=[1] right=[2]; %y = transpose %p axes=[1,0,2]",
            ),
            (
                format!("bf16[{m},64]"),
                "%b = reshape %r : bf16[48,64]; %y = dot %a, %b left=[1] right=[1]",
            ),
        ] {
            check(&format!("{parameters}, %a: {a}"), &format!("{body}; {product}"));
        }
    }
}
