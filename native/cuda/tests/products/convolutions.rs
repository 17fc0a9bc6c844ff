//! Convolutions with channels last and first, and their two gradients.

use rexla_dev::data::Values;
use rexla_ir::{DType, Kernel};
use rexla_ptx::Options;

use crate::common::Card;
use crate::reference::Problem;
use crate::{Expected, kernel, types, widths};

/// Permutations from an image, a filter and a result to and from the orders that `conv` has.
const LAST: [&str; 3] = ["0,3,1,2", "3,2,0,1", "0,2,3,1"];
const FIRST: [&str; 3] = ["0,1,2,3"; 3];

/// With a bias along the features, where `bias` gives its shape, and a rectifier.
fn convolution(
    t: DType,
    shapes: [String; 3],
    [image, filter, result]: [&str; 3],
    options: &str,
) -> Kernel {
    let [x, w, bias] = shapes;
    let reverse = if options.contains("interior") {
        "reverse %k axes=[2,3]"
    } else {
        "transpose %k axes=[0,1,2,3]"
    };
    kernel(
        &format!("%x: {t}[{x}], %w: {t}[{w}], %bias: {t}[{bias}]"),
        &format!(
            "%i = transpose %x axes=[{image}]; %k = transpose %w axes=[{filter}]; %f = {reverse}
             %c = conv %i, %f {options}; %o = transpose %c axes=[{result}]; %s = add %o, %bias
             %z = const value=0 : {t}[]; %y = max %s, %z"
        ),
    )
}

/// Checks `make`, which takes the images, their side and the features, for each width of type.
fn check(make: impl Fn(DType, [i64; 3]) -> Kernel, expected: impl Fn(DType) -> Expected<'static>) {
    let card = Card::open();
    for t in widths(&card.gpu) {
        card.check_like(
            &make(t, [256, 28, 128]),
            &make(t, [2, 7, 72]),
            Values::Ordinary,
            expected(t),
        );
    }
}

/// TF32 needs the filter along the depth.
fn gathered(t: DType) -> Expected<'static> {
    let hopper = if t == DType::F32 { "wgmma copy4.k packed.k" } else { "wgmma copy8.k tma.n" };
    Expected { hopper, ampere: "mma copy" }
}

#[test]
fn channels_last() {
    let cases = [
        (3, 24, "low=[1,1] high=[1,1]"),
        (3, 16, "strides=[2,2] dilations=[1,2] low=[0,2] high=[1,3]"),
        (1, 88, "strides=[2,2]"),
    ];
    for (window, c, options) in cases {
        let shapes = |[n, side, f]: [i64; 3]| {
            [format!("{n},{side},{side},{c}"), format!("{window},{window},{c},{f}"), format!("{f}")]
        };
        check(|t, sizes| convolution(t, shapes(sizes), LAST, options), gathered);
    }
}

#[test]
fn channels_last_with_a_filter_that_has_them_last_too() {
    let shapes = |[n, side, f]: [i64; 3]| {
        [format!("{n},{side},{side},16"), format!("{f},3,3,16"), format!("{f}")]
    };
    let orders = [LAST[0], "0,3,1,2", LAST[2]];
    let expected = Expected { hopper: "wgmma copy tma.k", ampere: "mma copy" };
    check(|t, sizes| convolution(t, shapes(sizes), orders, "low=[1,1] high=[1,1]"), |_| expected);
}

#[test]
fn a_first_layer_of_three_channels() {
    let shapes = |[n, side, f]: [i64; 3]| {
        [format!("{n},{side},{side},3"), format!("7,7,3,{f}"), format!("{f}")]
    };
    let expected = Expected { hopper: "mma", ampere: "mma" };
    check(
        |t, sizes| convolution(t, shapes(sizes), LAST, "strides=[2,2] low=[3,3] high=[3,3]"),
        |_| expected,
    );
}

#[test]
fn channels_first_are_transposed_where_they_are_whole_vectors() {
    let cases = [
        (1, "low=[1,1] high=[1,1]"),
        (1, "strides=[2,1] dilations=[1,2] low=[0,2] high=[1,3]"),
        (2, "feature_groups=2"),
    ];
    for (groups, options) in cases {
        let shapes = |[n, side, f]: [i64; 3]| {
            [
                format!("{n},{},{side},{side}", 24 * groups),
                format!("{},24,3,3", f * groups),
                format!("{},1,1", f * groups),
            ]
        };
        let expected =
            Expected { hopper: "wgmma tma.k copy transposed", ampere: "mma copy transposed" };
        check(|t, sizes| convolution(t, shapes(sizes), FIRST, options), |_| expected);
    }
}

#[test]
fn channels_first_as_they_are() {
    for (window, c, options, hopper) in
        [(3, 19, "low=[1,1] high=[1,1]", "mma"), (1, 24, "", "wgmma tma.k copy")]
    {
        let shapes = |[n, side, f]: [i64; 3]| {
            [
                format!("{n},{c},{side},{}", 168 / side),
                format!("{f},{c},{window},{window}"),
                format!("{f},1,1"),
            ]
        };
        let make = |t, sizes| convolution(t, shapes(sizes), FIRST, options);
        check(make, |_| Expected { hopper, ampere: "mma" });
    }
}

#[test]
fn groups_are_a_batch() {
    let shapes = |[n, side, f]: [i64; 3]| {
        [format!("{n},{side},{side},16"), format!("3,3,8,{}", 2 * f), format!("{}", 2 * f)]
    };
    check(
        |t, sizes| convolution(t, shapes(sizes), LAST, "feature_groups=2 low=[1,1] high=[1,1]"),
        gathered,
    );
}

/// The filter is reversed and has its channels exchanged, and a stride has become a dilated input.
#[test]
fn the_gradient_of_the_image() {
    let orders = [LAST[0], "2,3,0,1", LAST[2]];
    for (gap, high) in [(0, 1), (1, 2)] {
        let options = format!("interior=[{gap},{gap}] low=[1,1] high=[{high},{high}]");
        let shapes = |[n, side, f]: [i64; 3]| {
            [format!("{n},{0},{0},64", side / (gap + 1)), format!("3,3,{f},64"), format!("{f}")]
        };
        let expected = Expected { hopper: "wgmma copy tma.k", ampere: "mma copy" };
        check(|t, sizes| convolution(t, shapes(sizes), orders, &options), |_| expected);
    }
}

/// The images and pixels are contracted: a long sum with few results.
#[test]
fn the_gradient_of_the_filter() {
    let card = Card::open();
    for t in widths(&card.gpu) {
        let [large, small] = [[64, 28, 64, 128], [5, 7, 8, 72]].map(|[n, side, c, f]| {
            let shapes = [
                format!("{n},{side},{side},{c}"),
                format!("{n},{side},{side},{f}"),
                format!("{f}"),
            ];
            convolution(t, shapes, ["3,0,1,2", "3,0,1,2", "2,3,0,1"], "low=[1,1] high=[1,1]")
        });
        let variants =
            rexla_ptx::variants(&large, &rexla_ptx::Gpu { multiprocessors: 30, ..card.gpu });
        let expected = Expected { hopper: "wgmma copy split", ampere: "mma copy split" };
        card.check_all(&variants, &small, Values::Ordinary, expected);
    }
}

#[test]
fn random_windows_and_layouts() {
    let card = Card::open();
    let first = std::env::var("REXLA_FUZZ_SEED").map_or(0, |seed| seed.parse().unwrap());
    for seed in first..first + 20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let t = *rng.choice(types(&card.gpu)).unwrap();
        let [c, f] = [0; 2].map(|_| rng.choice([16, 18, 24, 33, 64, 72]).unwrap());
        let [[kh, kw], [h, w]] =
            [1..4, 6..10].map(|range| [rng.i64(range.clone()), rng.i64(range)]);
        let pairs = [
            ("strides", 1..3),
            ("dilations", 1..3),
            ("low", 0..3),
            ("high", 0..3),
            ("interior", 0..2),
        ];
        let options = pairs.map(|(name, range)| match rng.bool() {
            true => format!("{name}=[{},{}]", rng.i64(range.clone()), rng.i64(range)),
            false => String::new(),
        });
        let (is_first, filter_is_first) = (rng.bool(), rng.bool());
        let [large, small] = [1 << 14, 10].map(|n| {
            let (image, bias, mut orders) = match is_first {
                true => (format!("{n},{c},{h},{w}"), format!("{f},1,1"), FIRST),
                false => (format!("{n},{h},{w},{c}"), format!("{f}"), LAST),
            };
            orders[1] = if filter_is_first { FIRST[1] } else { LAST[1] };
            let filter = if filter_is_first {
                format!("{f},{c},{kh},{kw}")
            } else {
                format!("{kh},{kw},{c},{f}")
            };
            convolution(t, [image, filter, bias], orders, &options.join(" "))
        });
        let variant = rng.choice(rexla_ptx::variants(&large, &card.gpu));
        let options = Options { variant, wide_indices: rng.bool(), ..Options::default() };
        card.check(&Problem::new(&small, Values::Small), options);
    }
}
