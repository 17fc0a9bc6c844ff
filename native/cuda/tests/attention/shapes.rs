//! Each form on ragged queries, keys and heads, in each type and layout.

use rexla_ir::DType::{self, BF16, F16, F32};
use rexla_ir::{Literal, TensorType};
use rexla_ptx::Options;

use crate::gradients::{self, ALL};
use crate::heads::{Heads, Mask};
use crate::{Card, PORTABLE, Problem, kernel, tensor_types, with};

/// Heads of every awkward kind, for so many queries and keys.
fn assorted(dtype: DType, tokens: [i64; 2]) -> [Heads; 8] {
    let new = |head, mask| Heads::new(dtype, tokens, head, mask);
    [
        Heads { batch: 2, ..new(64, Mask::Causal) },
        Heads { group: 2, ..new(128, Mask::None) },
        Heads { features: 40, ..new(80, Mask::Bias) },
        Heads { heads: 1, ..new(256, Mask::Causal) },
        Heads { features: 2, heads: 3, ..new(2, Mask::Capped) },
        Heads { features: 19, ..new(37, Mask::Causal) },
        Heads { transposed: true, ..new(64, Mask::None) },
        Heads { fused: true, ..new(24, Mask::Capped) },
    ]
}

#[test]
fn multiply_adds_are_right() {
    let card = Card::open();
    for (nth, heads) in assorted(F32, [37, 75]).into_iter().enumerate() {
        for dtype in [F32, [F16, BF16][nth % 2]] {
            let kernel = kernel(Heads { dtype, ..heads });
            let options = Options { wide_indices: dtype == F16, ..PORTABLE };
            assert_eq!(card.forms(&kernel, options), "fma");
            card.check(&Problem::new(&kernel), options);
        }
    }
    // Many blocks make the patches large.
    for head in [16, 64] {
        let heads = Heads::new(F32, [130, 67], head, Mask::None);
        let heads =
            Heads { heads: card.gpu.multiprocessors as i64 / 4, precision: "highest", ..heads };
        let kernel = kernel(heads);
        assert_eq!(card.forms(&kernel, Options::default()), "fma");
        card.check(&Problem::new(&kernel), Options::default());
    }
}

#[test]
fn decoding_is_right_with_short_and_long_caches() {
    let card = Card::open();
    let caches = [([1, 2], "decode"), ([3, 77], "decode"), ([1, 531], "decode join")];
    for (at, (tokens, forms)) in caches.into_iter().enumerate() {
        for (nth, heads) in assorted(F32, tokens).into_iter().enumerate() {
            let kernel = kernel(Heads { dtype: [F32, F16, BF16][(at + nth) % 3], ..heads });
            let options = Options { wide_indices: nth % 4 == at, ..Options::default() };
            // A block takes hundreds of keys at once if their heads are small.
            let forms = if heads.depth < 64 && at == 2 { "decode" } else { forms };
            assert!(card.forms(&kernel, options).starts_with(forms), "{heads:?}");
            card.check(&Problem::new(&kernel), options);
        }
    }
    // The most rows and the widest head, and more parts than are joined at once.
    let widest = Heads { group: 8, heads: 1, ..Heads::new(BF16, [1, 1100], 256, Mask::Causal) };
    for heads in [widest, Heads::new(F32, [1, 5000], 8, Mask::None)] {
        let kernel = kernel(heads);
        assert_eq!(card.forms(&kernel, Options::default()), "decode join");
        card.check(&Problem::new(&kernel), Options::default());
    }
}

#[test]
fn tensor_cores_are_right_and_every_variant_gives_the_same_bits() {
    let card = Card::at_least(7, 5);
    let has_wgmma = card.gpu.capability == (9, 0) && card.gpu.cuda >= (12, 0);
    for &dtype in tensor_types(&card.gpu) {
        for (nth, heads) in assorted(dtype, [72, 264]).into_iter().enumerate() {
            // An odd number of tokens, where the layout still allows vectors.
            let odd = i64::from(!heads.transposed);
            let heads = Heads { queries: [72, 136][nth % 2] - odd, keys: 264 - odd, ..heads };
            let (kernel, variants) = (kernel(heads), card.variants_like(heads));
            let is_boxed = dtype != F32 && heads.features >= 40;
            let form = if has_wgmma && is_boxed { "wgmma" } else { "mma" };
            assert_eq!(card.forms(&kernel, with(variants[0])), form, "{heads:?}");
            let problem = Problem::new(&kernel);
            let (results, _) = card.check(&problem, with(variants[0]));
            for &variant in &variants[1..] {
                let options = Options { wide_indices: nth % 2 == 0, ..with(variant) };
                assert!(card.launch(&kernel, &problem.inputs, options).0 == results, "{variant}");
            }
        }
    }
}

#[test]
fn few_blocks_share_out_the_keys() {
    let card = Card::open();
    for (dtype, queries) in [(F32, 11), (F16, 11), (BF16, 27), (F16, 70)] {
        let keys = if queries > 64 { 3800 } else { 1100 };
        let kernel = kernel(Heads::new(dtype, [queries, keys], 64, Mask::Causal));
        assert!(card.forms(&kernel, Options::default()).ends_with(" join"));
        card.check(&Problem::new(&kernel), Options::default());
    }
}

#[test]
fn a_probe_passes_and_would_notice_a_wrong_key() {
    let card = Card::at_least(7, 5);
    let like = |dtype| Heads::new(dtype, [4096; 2], 64, Mask::None);
    let types = tensor_types(&card.gpu).iter();
    let forward = types.clone().map(|&dtype| card.variants_like(like(dtype))[0]);
    let training = types.flat_map(|&dtype| gradients::kernels(like(dtype), ALL));
    let training = training.filter_map(|it| rexla_ptx::variants(&it, &card.gpu).first().copied());
    for probe in forward.chain(training).map(|variant| variant.probe()) {
        let mut inputs = Problem::new(&probe.kernel).inputs;
        for input in &mut inputs {
            *input = input
                .map(|x| rexla_dev::scalar::float(x.dtype, rexla_dev::scalar::to_f64(x) / 2.0));
        }
        let run = |inputs: &[_], options| {
            let bytes = card.launch(&probe.kernel, inputs, options).0;
            let ty = TensorType::new(F32, &[bytes.len() as i64 / 4]);
            rexla_dev::Tensor::from_bytes(&ty, &bytes).map(rexla_dev::scalar::to_f64).elements
        };
        let expected = run(&inputs, PORTABLE);
        let agrees = |found: Vec<f64>| {
            found.iter().zip(&expected).all(|(x, y)| (x - y).abs() <= probe.tolerance)
        };
        assert!(agrees(run(&inputs, with(probe.variant))), "{}", probe.variant);
        inputs[1]
            .elements
            .iter_mut()
            .rev()
            .take(8 * 56)
            .for_each(|x| *x = Literal::int(x.dtype, 0));
        assert!(!agrees(run(&inputs, with(probe.variant))), "{}", probe.variant);
    }
}

#[test]
fn a_variant_is_refused_for_other_heads() {
    let card = Card::at_least(7, 5);
    let dtype = tensor_types(&card.gpu)[0];
    let heads = Heads::new(dtype, [40, 40], 64, Mask::None);
    let options = with(card.variants_like(heads)[0]);
    let others = [
        (Heads { dtype: F32, ..heads }, "types"),
        (Heads { features: 128, ..heads }, "size of the heads"),
        (Heads { depth: 63, ..heads }, "layouts"),
    ];
    for (other, cause) in others {
        let error = rexla_ptx::emit_with(&kernel(other), &card.gpu, options).unwrap_err();
        assert!(error.to_string().ends_with(cause), "{error}");
    }
}

#[test]
fn dropout_takes_only_the_forms_that_apply_it() {
    let card = Card::open();
    let new =
        |dtype, tokens| Heads { has_dropout: true, ..Heads::new(dtype, tokens, 64, Mask::Causal) };
    let few = kernel(new(F32, [3, 77]));
    assert_eq!(card.forms(&few, Options::default()), "fma");
    card.check(&Problem::new(&few), Options::default());
    for &dtype in tensor_types(&card.gpu) {
        let heads = new(dtype, [72, 136]);
        let (kernel, options) = (kernel(heads), with(card.variants_like(heads)[0]));
        assert_eq!(card.forms(&kernel, options), "mma");
        card.check(&Problem::new(&kernel), options);
    }
}
