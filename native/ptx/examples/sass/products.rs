//! Large GEMMs, and the convolutions of ResNet-50.

use rexla_ptx::Gpu;

use crate::{A100, Case, EARLY_H100, H100, H800, RTX5090, T4};

const WGMMA: &str = "HGMMA UTMALDG STG.128";
const GATHERED: &str = "HGMMA UTMALDG LDGSTS.128 STG.128";
const MMA: &str = "HMMA LDGSTS.128 STG.128";
const FMA: &str = "FFMA LDG.128 LDS.128 STG.128";

/// Image side, channels, features, window and stride, after the first layer.
const RESNET: [[i64; 5]; 22] = [
    [56, 64, 64, 1, 1],
    [56, 64, 64, 3, 1],
    [56, 64, 256, 1, 1],
    [56, 256, 64, 1, 1],
    [56, 256, 128, 1, 1],
    [56, 128, 128, 3, 2],
    [56, 256, 512, 1, 2],
    [28, 128, 512, 1, 1],
    [28, 512, 128, 1, 1],
    [28, 128, 128, 3, 1],
    [28, 512, 256, 1, 1],
    [28, 256, 256, 3, 2],
    [28, 512, 1024, 1, 2],
    [14, 256, 1024, 1, 1],
    [14, 1024, 256, 1, 1],
    [14, 256, 256, 3, 1],
    [14, 1024, 512, 1, 1],
    [14, 512, 512, 3, 2],
    [14, 1024, 2048, 1, 2],
    [7, 512, 2048, 1, 1],
    [7, 2048, 512, 1, 1],
    [7, 512, 512, 3, 1],
];
const STEM: [i64; 5] = [224, 3, 64, 7, 2];
const IMAGES: i64 = 32;

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for layout in ["kn", "kk", "mn", "mk"] {
        for t in ["bf16", "f32"] {
            cases.push(product(H100, t, [4096; 3], layout, "", WGMMA));
            cases.push(product(A100, t, [4096; 3], layout, "", MMA));
        }
        cases.push(product(H100, "f32", [4096; 3], layout, "highest", FMA));
    }
    for t in ["bf16", "f32"] {
        cases.extend([
            product(EARLY_H100, t, [8192; 3], "kn", "", WGMMA),
            product(H800, t, [4096; 3], "kn", "", MMA),
            product(RTX5090, t, [4096; 3], "kn", "", MMA),
            product(H100, t, [4096, 3072, 768], "kn", "gelu", WGMMA),
            product(A100, t, [4096, 3072, 768], "kn", "gelu", MMA),
            product(H100, t, [1024, 50257, 768], "kn", "", "HGMMA UTMALDG"),
            product(A100, t, [1024, 50257, 768], "kn", "", "HMMA LDGSTS.128"),
            product(H100, t, [128, 768, 3072], "kn", "", "HGMMA UTMALDG"),
            product(H100, t, [32, 4096, 4096], "kn", "", "HMMA LDGSTS.128"),
            convolution(H100, t, STEM, "HMMA STG.128"),
            channels_first(H100, t, GATHERED),
            gradient(H100, t, "HGMMA LDGSTS.128"),
            gradient(A100, t, "HMMA LDGSTS.128"),
        ]);
        for layer @ [.., window, stride] in RESNET {
            cases.push(convolution(
                H100,
                t,
                layer,
                if window == 1 && (stride == 1 || t == "f32") { WGMMA } else { GATHERED },
            ));
        }
        cases.extend([1, 2, 15].map(|at| convolution(A100, t, RESNET[at], MMA)));
    }
    cases.extend([T4, A100].map(|gpu| product(gpu, "f32", [4096; 3], "kn", "highest", FMA)));
    cases.push(product(T4, "f16", [4096; 3], "kn", "", "HMMA LDSM LDG.128 STS.128 STG.128"));
    cases
}

/// `layout` names the contiguous axis of each operand.
fn product(
    gpu: Gpu,
    t: &str,
    [m, n, k]: [i64; 3],
    layout: &str,
    kind: &str,
    wanted: &'static str,
) -> Case {
    let (a, left) =
        if layout.starts_with('k') { (format!("{m},{k}"), 1) } else { (format!("{k},{m}"), 0) };
    let (b, right) =
        if layout.ends_with('k') { (format!("{n},{k}"), 1) } else { (format!("{k},{n}"), 0) };
    let dot = format!("dot %a, %b left=[{left}] right=[{right}]");
    let statements = match kind {
        "highest" => format!("%y = {dot} precision=highest"),
        "gelu" => format!(
            "%p = {dot}; %s = add %p, %c; %e = erf %s; %h = multiply %s, %e; %y = add %s, %h"
        ),
        _ => format!("%y = {dot}"),
    };
    let name = format!("product-{t}{kind}-{m}x{n}x{k}-{layout}");
    Case::new(&name, gpu, &format!("%a: {t}[{a}], %b: {t}[{b}], %c: {t}[{n}]"), &statements, wanted)
}

/// Channels last, with a scale, a bias, a residual where the channels widen, and a rectifier.
fn convolution(gpu: Gpu, t: &str, layer: [i64; 5], wanted: &'static str) -> Case {
    let [side, channels, features, window, stride] = layer;
    let (pad, out) = (window / 2, side / stride);
    let parameters = format!(
        "%x: {t}[{IMAGES},{side},{side},{channels}], %w: {t}[{window},{window},{channels},{features}], \
         %g: {t}[{features}], %b: {t}[{features}], %r: {t}[{IMAGES},{out},{out},{features}]"
    );
    let statements = format!(
        "%i = transpose %x axes=[0,3,1,2]; %k = transpose %w axes=[3,2,0,1]
         %c = conv %i, %k strides=[{stride},{stride}] low=[{pad},{pad}] high=[{pad},{pad}]
         %o = transpose %c axes=[0,2,3,1]; %s = multiply %o, %g; %n = add %s, %b; %m = add %n, %r
         %z = const value=0 : {t}[]; %y = max {}, %z",
        if features == 4 * channels { "%m" } else { "%n" }
    );
    let name = format!("conv-{t}-{side}x{channels}to{features}-{window}by{stride}");
    Case::new(&name, gpu, &parameters, &statements, wanted)
}

fn channels_first(gpu: Gpu, t: &str, wanted: &'static str) -> Case {
    let parameters = format!("%x: {t}[{IMAGES},128,28,28], %w: {t}[128,128,3,3]");
    let statements = "%y = conv %x, %w low=[1,1] high=[1,1]";
    Case::new(&format!("conv-channels-first-{t}"), gpu, &parameters, statements, wanted)
}

/// Of a convolution's weights: few results, and a long sum over all the pixels.
fn gradient(gpu: Gpu, t: &str, wanted: &'static str) -> Case {
    let parameters = format!("%x: {t}[{IMAGES},28,28,128], %d: {t}[{IMAGES},28,28,128]");
    let statements = "%i = transpose %x axes=[3,0,1,2]; %k = transpose %d axes=[3,0,1,2]
         %c = conv %i, %k low=[1,1] high=[1,1]; %y = transpose %c axes=[2,3,0,1]";
    Case::new(&format!("conv-gradient-{t}"), gpu, &parameters, statements, wanted)
}
