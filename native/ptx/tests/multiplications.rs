//! The multiplications that ResNet-50's convolutions issue in a training step, over the useful ones.
//! With `--nocapture` it prints them. See docs/internals/gpu-performance.md.

use std::collections::BTreeMap;

use rexla_compile::{Target, compile};
use rexla_ptx::{Gpu, Options, emit_with, variants};

const A100: Gpu = Gpu::typical((8, 0), (12, 4));
const H100: Gpu = Gpu::typical((9, 0), (13, 0));

const IMAGES: i64 = 32;
const MAX_RATIO: f64 = 1.05;

/// A convolution of square images, channels last, whose padding keeps the side but for the stride.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Layer {
    side: i64,
    window: i64,
    channels: i64,
    features: i64,
    stride: i64,
}

const STEM: Layer = Layer { side: 224, window: 7, channels: 3, features: 64, stride: 2 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pass {
    Forward,
    InputGradient,
    WeightGradient,
}

/// Each distinct layer, and how many the network has.
fn resnet50() -> BTreeMap<Layer, u64> {
    let mut layers = BTreeMap::from([(STEM, 1)]);
    let mut add = |side, window, channels, features, stride| {
        *layers.entry(Layer { side, window, channels, features, stride }).or_default() += 1;
    };
    let (mut side, mut channels) = (56, 64);
    for (width, first_stride, blocks) in [(64, 1, 3), (128, 2, 4), (256, 2, 6), (512, 2, 3)] {
        add(side, 1, channels, 4 * width, first_stride);
        for block in 0..blocks {
            let stride = if block == 0 { first_stride } else { 1 };
            add(side, 1, channels, width, 1);
            add(side, 3, width, width, stride);
            (side, channels) = (side / stride, 4 * width);
            add(side, 1, width, channels, 1);
        }
    }
    layers
}

impl Layer {
    /// One for each result and tap of the forward pass. Either gradient needs the same.
    fn useful(self) -> u64 {
        let Self { side, window, channels, features, stride } = self;
        (IMAGES * (side / stride * window).pow(2) * channels * features) as u64
    }

    /// The pass as Nx writes it.
    fn graph(self, pass: Pass, t: &str, precision: &str) -> String {
        let Self { side, window, channels, features, stride } = self;
        let (pad, out, gap) = (window / 2, side / stride, stride - 1);
        let image = format!("{t}[{IMAGES},{side},{side},{channels}]");
        let filter = format!("{t}[{window},{window},{channels},{features}]");
        let result = format!("{t}[{IMAGES},{out},{out},{features}]");
        let padded = |name: &str, value: i64, high: i64| {
            format!("{name}=[{value},{value}] low=[{pad},{pad}] high=[{high},{high}]")
        };
        let (operands, [left, right, back], options, wanted) = match pass {
            Pass::Forward => {
                let axes = ["0,3,1,2", "3,2,0,1", "0,2,3,1"];
                ([&image, &filter], axes, padded("strides", stride, pad), &result)
            }
            Pass::InputGradient => {
                let axes = ["0,3,1,2", "2,3,0,1", "0,2,3,1"];
                ([&result, &filter], axes, padded("interior", gap, pad + gap), &image)
            }
            Pass::WeightGradient => {
                let axes = ["3,0,1,2", "3,0,1,2", "2,3,0,1"];
                ([&image, &result], axes, padded("dilations", stride, pad - gap), &filter)
            }
        };
        let [a, b] = operands;
        let taps = if pass == Pass::InputGradient { "%r" } else { "%k" };
        format!(
            "graph main(%a: {a}, %b: {b}) {{
               %i = transpose %a axes=[{left}]
               %k = transpose %b axes=[{right}]
               %r = reverse %k axes=[2,3]
               %c = conv %i, {taps} {options} precision={precision}
               %y = transpose %c axes=[{back}] : {wanted}
               return %y
             }}"
        )
    }
}

/// The multiplications of a graph's launches: with each kernel's first tiling, and with the most
/// wasteful one that timing may choose.
fn issued(graph: &str, gpu: &Gpu) -> [u64; 2] {
    let plan = compile(&rexla_ir::syntax::parse(graph).unwrap(), &Target::GPU).unwrap();
    let mut totals = [0; 2];
    for kernel in plan.kernels.iter().map(|entry| &entry.kernel) {
        let count = |variant| -> u64 {
            let emitted = emit_with(kernel, gpu, Options { variant, ..Options::default() });
            emitted.unwrap().launches.iter().map(|launch| launch.tile_multiplications).sum()
        };
        let first = count(None);
        let others = variants(kernel, gpu).into_iter().skip(1).map(Some);
        totals = [totals[0] + first, totals[1] + others.map(count).fold(first, u64::max)];
    }
    totals
}

/// The ratios of a whole step, as [`issued`] gives them.
fn ratios(name: &str, gpu: &Gpu, t: &str, precision: &str) -> [f64; 2] {
    let (mut step, mut step_useful) = ([0; 2], 0);
    for pass in [Pass::Forward, Pass::InputGradient, Pass::WeightGradient] {
        let (before, useful_before) = (step[0], step_useful);
        // Nothing needs the gradient of the images.
        let is_needed = |&(layer, _): &(Layer, u64)| (layer, pass) != (STEM, Pass::InputGradient);
        for (layer, count) in resnet50().into_iter().filter(is_needed) {
            let graph = layer.graph(pass, t, precision);
            let (issued, useful) = (issued(&graph, gpu), layer.useful());
            assert!(issued[0] >= useful, "some multiplications are not in tiles: {graph}");
            let [first, most] = issued.map(|it| it as f64 / useful as f64);
            if most > MAX_RATIO {
                println!("  {first:.3}, at most {most:.3}: {pass:?} of {count} of {layer:?}");
            }
            step = [0, 1].map(|at| step[at] + count * issued[at]);
            step_useful += count * useful;
        }
        let ratio = (step[0] - before) as f64 / (step_useful - useful_before) as f64;
        println!("{name}, {pass:?}: {ratio:.3}");
    }
    let [first, most] = step.map(|it| it as f64 / step_useful as f64);
    println!("{name}, the step: {first:.3}, at most {most:.3}, of {step_useful} useful ones\n");
    [first, most]
}

#[test]
fn a_training_step_of_resnet50_wastes_few_multiplications() {
    assert_eq!(resnet50().values().sum::<u64>(), 53);
    let all = [
        ratios("H100 bf16", &H100, "bf16", "default"),
        ratios("H100 TF32", &H100, "f32", "default"),
        ratios("H100 f32", &H100, "f32", "highest"),
        ratios("A100 bf16", &A100, "bf16", "default"),
        ratios("A100 TF32", &A100, "f32", "default"),
    ];
    assert!(all.as_flattened().iter().all(|&ratio| ratio <= MAX_RATIO), "{all:?}");
}
