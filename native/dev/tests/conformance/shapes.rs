//! Ragged shapes that cross the edges of vectors, tiles, blocks and threads. The inputs are small
//! integers, so every sum is exact and one lost or doubled term shows.

use rexla_dev::data::Values;
use rexla_dev::devices;
use rexla_dev::evaluate::Element;

use crate::{assert_none, case, graph};

fn check(texts: impl IntoIterator<Item = String>) {
    let devices = devices();
    assert_none(texts.into_iter().filter_map(
        |text| match case(&text, Values::Small).check(&devices) {
            Ok(expected) => {
                assert_eq!(expected.share(|x| *x == Element::Unknown), 0.0, "{text}");
                None
            }
            Err(error) => Some(format!("{error}\n{text}")),
        },
    ));
}

#[test]
fn matrix_products() {
    let sizes =
        [(67, 35, 131), (13, 1031, 19), (515, 5, 33), (7, 9, 4099), (1, 263, 515), (517, 130, 1)];
    let layouts = [(1, 0), (1, 1), (0, 0), (0, 1)];
    let product = |dtype, (m, k, n), (left, right)| {
        let side = |free, axis| match axis {
            0 => format!("{dtype}[{k},{free}]"),
            _ => format!("{dtype}[{free},{k}]"),
        };
        graph(
            &[side(m, left), side(n, right)],
            &[format!("dot %a, %b left=[{left}] right=[{right}]")],
        )
    };
    let in_f32 =
        sizes.into_iter().flat_map(|size| layouts.map(|layout| product("f32", size, layout)));
    let others = ["f64", "bf16", "f16", "s8", "s32", "u64"];
    check(in_f32.chain(others.map(|dtype| product(dtype, (35, 67, 37), (1, 0)))));
}

#[test]
fn batched_products_with_producers_and_epilogues() {
    let attention = [
        "transpose %a axes=[0,2,1,3]",
        "transpose %b axes=[0,2,1,3]",
        "dot %0, %1 left=[3] right=[3] left_batch=[0,1] right_batch=[0,1]",
        "dot %2, %1 left=[3] right=[2] left_batch=[0,1] right_batch=[0,1]",
        "transpose %3 axes=[0,2,1,3]",
    ];
    let dense = ["abs %a", "dot %0, %b left=[2] right=[0]", "add %1, %c", "tanh %2"];
    check([
        graph(&["f32[2,33,3,17]", "f32[2,35,3,17]"], &attention),
        graph(&["f32[3,23,65]", "f32[65,70]", "f32[70]"], &dense),
        graph(&["f32[9,31,7]", "f32[7,33,9]"], &["dot %a, %b left=[0,2] right=[2,0]"]),
        graph(&["f32[70001]", "f32[70001]"], &["dot %a, %b left=[0] right=[0]"]),
        graph(&["f32[3,70001]", "f32[70001,2]"], &["dot %a, %b left=[1] right=[0]"]),
    ]);
}

#[test]
fn convolutions() {
    let conv =
        |input, kernel, options| graph(&[input, kernel], &[format!("conv %a, %b {options}")]);
    let channels_last = "graph main(%x: f32[2,13,11,7], %w: f32[3,3,7,19]) {
        %input = transpose %x axes=[0,3,1,2]
        %kernel = transpose %w axes=[3,2,0,1]
        %y = conv %input, %kernel low=[1,1] high=[1,1]
        %result = transpose %y axes=[0,2,3,1]
        return %result
    }";
    check([
        channels_last.to_owned(),
        conv("f32[2,5,17,19]", "f32[9,5,3,3]", "low=[1,1] high=[1,1]"),
        conv("f32[1,3,29,31]", "f32[17,3,7,7]", "strides=[2,2] low=[3,3] high=[3,3]"),
        conv("f32[1,67,9,7]", "f32[35,67,1,1]", ""),
        conv("f32[2,33,13,11]", "f32[33,1,3,3]", "feature_groups=33 low=[1,1] high=[1,1]"),
        conv("bf16[1,12,131]", "bf16[18,4,5]", "feature_groups=3 dilations=[3] low=[-2] high=[4]"),
        conv("f64[6,5,9,9]", "f64[9,5,2,3]", "batch_groups=3 interior=[1,2] low=[1,2]"),
        conv("s32[1,3,7,9,5]", "s32[5,3,2,3,2]", "strides=[2,1,2] high=[1,0,1]"),
    ]);
}

#[test]
fn row_and_column_reductions() {
    let shapes = ["3,4099", "4099,3", "259,131", "2,70001", "33,1025", "1031,33"];
    let both_ways =
        ["sum %a axes=[0]", "sum %a axes=[1]", "sum %a", "argmax %a axis=1 : s32[ROWS]"];
    let reduce = |dtype, shape: &str| {
        let rows = shape.split(',').next().unwrap();
        graph(&[format!("{dtype}[{shape}]")], &both_ways).replace("ROWS", rows)
    };
    let others = ["f64", "f16", "bf16", "u8", "s64"].map(|dtype| reduce(dtype, "67,263"));
    let middle = ["sum %a axes=[1]", "sum %a axes=[0,2]"];
    let rest = [graph(&["f32[19,67,35]"], &middle), graph(&["f32[300007]"], &["sum %a"])];
    check(shapes.map(|shape| reduce("f32", shape)).into_iter().chain(others).chain(rest));
}

/// Extremes of distinct values, and reductions that are broadcast back along either axis.
#[test]
fn dependent_reductions() {
    let centred = |shape, axis: usize| {
        let back = format!("axes=[{}] : f32[{shape}]", 1 - axis);
        format!(
            "graph main(%x: f32[{shape}]) {{
                %total = sum %x axes=[{axis}]
                %totals = broadcast %total {back}
                %place = iota axis={axis} : f32[{shape}]
                %moved = add %x, %totals
                %scaled = multiply %moved, %place
                %least = reduce_min %scaled axes=[{axis}]
                %leasts = broadcast %least {back}
                %result = subtract %scaled, %leasts
                return %result, %total
            }}"
        )
    };
    let shapes = ["5,4099", "1031,7", "67,385", "2,20011"];
    check(shapes.into_iter().flat_map(|shape| [centred(shape, 0), centred(shape, 1)]));
}

#[test]
fn transposes_and_other_movement() {
    let transpose = |ty, axes| graph(&[ty], &[format!("transpose %a axes=[{axes}]")]);
    let gather = ["iota : s32[131,1]", "reverse %0", "gather %a, %1"];
    check([
        transpose("f32[259,131]", "1,0"),
        transpose("u8[67,515]", "1,0"),
        transpose("f16[3,4099]", "1,0"),
        transpose("f64[35,33,31]", "2,0,1"),
        transpose("f32[3,37,5,65]", "0,2,1,3"),
        transpose("s16[3,5,7,2,9,11]", "5,3,1,4,0,2"),
        graph(&["f32[129,257]", "f32[257,129]"], &["transpose %a", "add %0, %b"]),
        graph(&["f32[67,129]", "f32[67,35]"], &["concatenate %a, %b, %a axis=1", "reverse %0"]),
        graph(&["f32[127,259]"], &gather),
        graph(&["f32[70001]"], &["slice %a starts=[3] : f32[69997]", "negate %0"]),
    ]);
}

/// More inputs and more nodes than one kernel may have.
#[test]
fn graphs_past_a_kernels_budgets() {
    let names = || (0..200).map(|i| format!("%x{i}"));
    let header = names().map(|name| name + ": s32[3,5]").collect::<Vec<_>>().join(", ");
    let all = names().collect::<Vec<_>>().join(", ");
    let link = |i| format!("%t{i} = multiply %y{i}, %x0\n%y{} = add %t{i}, %x{i}\n", i + 1);
    let chain = format!("%y0 = negate %x1\n{}", (0..200).map(link).collect::<String>());
    let bodies = [
        format!("%y = concatenate {all} axis=1"),
        format!("{chain}%y = sum %y200 axes=[1]"),
        format!("{chain}%y = dot %y200, %y100 left=[1] right=[1]"),
    ];
    check(bodies.map(|body| format!("graph main({header}) {{\n{body}\nreturn %y\n}}")));
}

/// Each has a form that does no work on the zeros, for any overlap of the window with the stride.
#[test]
fn windows_over_dilated_inputs() {
    let mut rng = fastrand::Rng::with_seed(3);
    check((0..60).map(|number| {
        let [window, interior, low, high] =
            [1..8, 0..5, -2..7, 4..9].map(|range| [(); 2].map(|()| rng.i64(range.clone())));
        let (window, dtype) =
            ([window[0], window[1].min(6)], ["f32", "bf16", "s32"][number / 2 % 3]);
        let padding = format!("low={low:?} high={high:?} interior={interior:?}");
        if number % 2 == 0 {
            let groups = rng.i64(1..3);
            let weights = format!("{dtype}[4,{},{},{}]", 2 / groups, window[0], window[1]);
            let conv = format!("conv %a, %b feature_groups={groups} {padding}");
            return graph(&[format!("{dtype}[3,2,5,4]"), weights], &[conv]);
        }
        let statements = [
            format!("const value=0 : {dtype}[]"),
            format!("pad %a, %0 {padding}"),
            format!("window %1 sizes={window:?}"),
            "sum %2 axes=[2,3]".into(),
        ];
        graph(&[format!("{dtype}[5,4]")], &statements)
    }));
}

/// The stride and the dilation may share a factor. A weight of 0 is made NaN in some.
#[test]
fn dilated_kernels_over_dilated_inputs() {
    let mut rng = fastrand::Rng::with_seed(4);
    check((0..48).map(|number| {
        let [window, interior, dilations, low, high] =
            [1..4, 0..4, 1..7, -2..9, 6..12].map(|range| [(); 2].map(|()| rng.i64(range.clone())));
        let (dtype, groups) = (["f32", "bf16", "s32", "f32"][number % 4], rng.i64(1..3));
        let weights = format!("{dtype}[4,{},{},{}]", 2 / groups, window[0], window[1]);
        let statements = [
            "divide %b, %b".into(),
            "multiply %b, %0".into(),
            format!(
                "conv %a, {} feature_groups={groups} low={low:?} high={high:?} \
                 interior={interior:?} dilations={dilations:?}",
                if number % 4 == 3 { "%1" } else { "%b" }
            ),
        ];
        graph(&[format!("{dtype}[3,2,13,9]"), weights], &statements)
    }));
}

#[test]
fn large_windows_one_axis_at_a_time() {
    let pools = ["sum", "reduce_max"].into_iter().flat_map(|op| {
        ["sizes=[1,9,7]", "sizes=[3,8,5] strides=[2,1,2] dilations=[1,2,1]"].map(|window| {
            let statements = [format!("window %a {window}"), format!("{op} %0 axes=[3,4,5]")];
            graph(&["f32[5,37,29]"], &statements)
        })
    });
    check(pools);
}
