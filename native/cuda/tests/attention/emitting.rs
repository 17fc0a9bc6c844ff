//! Every head has a schedule on every card. This needs no card.

use fastrand::Rng;
use rexla_ir::{DType, Kernel};
use rexla_ptx::{Family, Gpu, Options, Variant, emit_with};

use crate::gradients::{self, ALL};
use crate::heads::{Heads, Mask};
use crate::{PORTABLE, kernel, with};

#[test]
fn random_heads_fit_every_card_as_do_their_probes() {
    let mut rng = Rng::with_seed(1);
    let capabilities = [(5, 0), (7, 0), (7, 5), (8, 0), (8, 9), (9, 0), (9, 0), (12, 0)];
    for capability in capabilities.into_iter().cycle().take(64) {
        let gpu = Gpu::typical(capability, (12, 8));
        let [depth, features] = [(); 2].map(|()| match rng.u8(..3) {
            0 => rng.i64(2..=256),
            1 => 8 * rng.i64(1..=32),
            _ => 256,
        });
        let tokens = [1, 2].map(|least| least + rng.i64(0..1 << 13) / (1 << rng.u32(..13)));
        let dtype = rng.choice([DType::F16, DType::BF16, DType::F32]).unwrap();
        let mask = rng.choice([Mask::None, Mask::Causal, Mask::Bias, Mask::Capped]).unwrap();
        let heads = Heads {
            batch: rng.i64(1..9),
            group: rng.i64(1..4),
            features,
            transposed: rng.u8(..4) == 0,
            fused: rng.u8(..4) == 0,
            ..Heads::new(dtype, tokens, depth, mask)
        };
        emit_all(&kernel(heads), heads, &gpu);
    }
}

#[test]
fn gradients_of_any_head_fit_every_card_and_agree_on_the_tensor_cores() {
    let mut rng = Rng::with_seed(1);
    for capability in [(5, 0), (7, 5), (8, 0), (8, 9), (9, 0)].into_iter().cycle().take(30) {
        let gpu = Gpu::typical(capability, (12, 8));
        let head = [rng.i64(2..=256), 8 * rng.i64(1..=32), 256][rng.usize(..3)];
        let tokens = [(); 2].map(|()| 32 + rng.i64(0..1 << 12) / (1 << rng.u32(..6)));
        let dtype = rng.choice([DType::F16, DType::BF16, DType::F32]).unwrap();
        let mask = rng.choice([Mask::None, Mask::Causal]).unwrap();
        let heads = Heads {
            batch: rng.i64(1..9),
            group: rng.i64(1..4),
            transposed: rng.u8(..4) == 0,
            has_dropout: rng.bool(),
            ..Heads::new(dtype, tokens, head, mask)
        };
        let kernels = gradients::kernels(heads, ALL);
        let families: Vec<_> = kernels.iter().map(|it| emit_all(it, heads, &gpu)).collect();
        assert!(families.iter().all(|&it| it == families[0]), "{heads:?}: {families:?}");
    }
}

/// Emits the portable form, a variant and the probes, and returns the family that comes first.
fn emit_all(kernel: &Kernel, heads: Heads, gpu: &Gpu) -> Family {
    let emit = |kernel, options: Options| {
        let emitted = emit_with(kernel, gpu, options);
        emitted.unwrap_or_else(|error| panic!("{heads:?} on {:?}: {error}", gpu.capability))
    };
    assert!(emit(kernel, PORTABLE).launches.iter().all(|it| it.text.contains("sm_50")));
    let variants = rexla_ptx::variants(kernel, gpu);
    let probes: Vec<_> = variants.iter().map(|variant| variant.probe()).collect();
    emit(kernel, variants.last().copied().map_or_else(Options::default, with));
    for probe in &probes {
        emit(&probe.kernel, with(probe.variant));
    }
    variants.first().map_or(Family::Fma, Variant::family)
}
