//! Which schedule a GEMM gets. `rexla-cuda` tests results, and `scripts/check-sass` machine code.

use rexla_compile::{Target, compile};
use rexla_ir::Kernel;
use rexla_ptx::{Gpu, Options, emit, emit_with, variants};

const A100: Gpu = Gpu::typical((8, 0), (12, 4));
const H100: Gpu = Gpu::typical((9, 0), (13, 0));

fn product(t: &str, [m, n, k]: [i64; 3], precision: &str) -> Kernel {
    let text = format!(
        "graph main(%a: {t}[{m},{k}], %b: {t}[{k},{n}]) {{
           %y = dot %a, %b left=[1] right=[0] precision={precision}
           return %y
         }}"
    );
    let plan = compile(&rexla_ir::syntax::parse(&text).unwrap(), &Target::GPU).unwrap();
    Kernel::clone(&plan.kernels[0].kernel)
}

/// The family and the type of the first variant.
fn family(kernel: &Kernel, gpu: &Gpu) -> String {
    let name = variants(kernel, gpu).first().map_or("fma".into(), ToString::to_string);
    name.split('-').take(2).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_family_follows_the_card_and_the_driver() {
    let mma = ["mma f16", "mma bf16", "mma tf32"];
    let cases = [
        ((5, 2), (12, 5), "4.0 sm_50", ["fma"; 3]),
        ((7, 0), (11, 4), "4.0 sm_50", ["fma"; 3]),
        ((7, 5), (11, 4), "6.5 sm_75", ["mma f16", "fma", "fma"]),
        ((8, 0), (11, 4), "7.0 sm_80", mma),
        ((8, 9), (12, 8), "7.0 sm_80", mma),
        ((9, 0), (11, 8), "7.0 sm_80", mma),
        ((9, 0), (12, 0), "8.0 sm_90a", ["wgmma f16", "wgmma bf16", "wgmma tf32"]),
        ((12, 0), (12, 8), "7.0 sm_80", mma),
        ((14, 0), (15, 0), "7.0 sm_80", mma),
    ];
    let kernels = ["f16", "bf16", "f32"].map(|t| product(t, [2048; 3], "default"));
    for (capability, cuda, header, families) in cases {
        let gpu = Gpu::typical(capability, cuda);
        assert_eq!(kernels.each_ref().map(|kernel| family(kernel, &gpu)), families, "{gpu:?}");
        let text = |portable| {
            let options = Options { portable, ..Options::default() };
            emit_with(&kernels[0], &gpu, options).unwrap().launches.remove(0).text
        };
        assert!(
            text(false).starts_with(&format!(".version {}\n", header.replace(' ', "\n.target ")))
        );
        assert!(text(true).starts_with(".version 4.0\n.target sm_50\n"));
    }
}

#[test]
fn tf32_is_only_for_large_products_that_allow_it() {
    let cases = [
        ("f32", [512, 512, 256], "default", "wgmma tf32"),
        ("f32", [512, 512, 255], "default", "fma"),
        ("f32", [4096; 3], "highest", "fma"),
        ("f32", [15, 4096, 4096], "default", "fma"),
        ("f32", [16, 4096, 4096], "default", "mma tf32"),
        ("f64", [4096; 3], "default", "fma"),
        ("s32", [4096; 3], "default", "fma"),
        ("bf16", [4096; 3], "highest", "wgmma bf16"),
        ("bf16", [128, 128, 64], "default", "mma bf16"),
        ("bf16", [64; 3], "default", "fma"),
    ];
    for (t, shape, precision, wanted) in cases {
        assert_eq!(family(&product(t, shape, precision), &H100), wanted, "{t} {shape:?}");
    }
}

#[test]
fn variants_differ_only_in_their_tiling_and_fit_the_card() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..40 {
        let capability = random.choice([(7, 5), (8, 0), (8, 6), (9, 0), (9, 0)]).unwrap();
        let gpu = Gpu::typical(capability, (12, 4));
        let shape = [0; 3].map(|_| random.i64(16..64) << random.u32(2..9));
        let kernel = product(
            if capability < (8, 0) || random.bool() { "f16" } else { "f32" },
            shape,
            "default",
        );
        let all = variants(&kernel, &gpu);
        let names: Vec<String> = all.iter().map(ToString::to_string).collect();
        let order = |name: &str| {
            name.split('-')
                .enumerate()
                .filter(|(at, _)| !(2..5).contains(at))
                .map(|it| it.1)
                .collect::<String>()
        };
        for (nth, name) in names.iter().enumerate() {
            assert!(order(name) == order(&names[0]) && !names[..nth].contains(name), "{names:?}");
            let emitted =
                emit_with(&kernel, &gpu, Options { variant: Some(all[nth]), ..Options::default() })
                    .unwrap();
            assert!(emitted.launches.iter().all(|launch| launch.shared_bytes <= gpu.shared_bytes));
            assert_eq!(emitted == emit(&kernel, &gpu).unwrap(), nth == 0, "{name}");
        }
    }
}

#[test]
fn a_variant_of_another_kernel_or_card_is_refused() {
    let variant = variants(&product("bf16", [2048; 3], "default"), &H100).first().copied();
    let refusal = |t, shape, gpu| {
        let options = Options { variant, ..Options::default() };
        emit_with(&product(t, shape, "default"), gpu, options).unwrap_err().to_string()
    };
    assert!(refusal("bf16", [2048; 3], &A100).contains("this card"));
    assert!(refusal("f16", [2048; 3], &H100).contains("types"));
    assert!(refusal("bf16", [2048, 2047, 2048], &H100).contains("layouts"));
}

#[test]
fn the_split_follows_the_shape_and_the_card() {
    let parts = |shape, multiprocessors| {
        let emitted =
            emit(&product("bf16", shape, "default"), &Gpu { multiprocessors, ..H100 }).unwrap();
        assert_eq!(emitted.launches.len(), if emitted.scratch_bytes == 0 { 1 } else { 2 });
        (emitted.scratch_bytes as i64 / (shape[0] * shape[1] * 4)).max(1)
    };
    assert_eq!(
        [parts([4096; 3], 132), parts([128, 128, 256], 132), parts([128, 128, 1 << 16], 1)],
        [1; 3]
    );
    assert!(parts([128, 128, 1 << 16], 132) >= 32);
    // No chain is longer than 65,536 terms.
    assert_eq!(parts([128, 128, 1 << 18], 1), 4);
}

#[test]
fn tensors_past_32_bits_have_wide_indices() {
    for gpu in [A100, H100] {
        let emitted = emit(&product("bf16", [1 << 20, 4096, 4096], "default"), &gpu).unwrap();
        assert!(emitted.launches[0].text.contains("mad.lo.s64"));
    }
}
