//! Tiles that a mask leaves empty are skipped, and that changes no bit of any result.

use rexla_dev::scalar::float;
use rexla_ir::DType::{BF16, F32, S32};
use rexla_ir::{Kernel, Literal};
use rexla_ptx::Options;

use crate::gradients::{self, ALL};
use crate::harness::require_simulator;
use crate::heads::{Heads, Mask};
use crate::{Card, PORTABLE, Problem, kernel, tensor_types, with};

impl Card {
    /// The share of the multiplications that remains, if there is a simulator to count them.
    pub fn skipping(&self, problem: &Problem, options: Options) -> Option<f64> {
        let skips = Options { always_skips: true, ..options };
        assert!(self.forms(problem.kernel, skips).starts_with("magnitudes flags "));
        let [all, fewer] =
            [options, skips].map(|it| self.launch(problem.kernel, &problem.inputs, it));
        assert!(all.0 == fewer.0, "{options:?}\n{}", problem.kernel);
        Some(multiplications(&fewer.1?) / multiplications(&all.1?))
    }

    /// A layer's kernels for inference and for training, in each form that the card has.
    fn in_every_form(&self, heads: Heads) -> Vec<(Heads, Kernel, Options)> {
        let plain = [kernel(heads)].into_iter().chain(gradients::kernels(heads, ALL));
        let mut all: Vec<_> = plain.map(|kernel| (heads, kernel, PORTABLE)).collect();
        for &dtype in tensor_types(&self.gpu) {
            let heads = Heads { dtype, ..heads };
            all.push((heads, kernel(heads), with(self.variants_like(heads)[0])));
        }
        if self.gpu.capability >= (8, 0) {
            let heads = Heads { dtype: BF16, ..heads };
            let training = gradients::on_tensor_cores(self, heads, ALL).into_iter();
            all.extend(training.map(|(kernel, variants)| (heads, kernel, variants[0])));
        }
        all
    }
}

/// The tensor-core instructions in a report of the simulator, or without any the multiply-adds.
fn multiplications(report: &str) -> f64 {
    let count = |opcodes: &[&str]| -> f64 {
        let lines = report.lines().filter(|line| opcodes.iter().any(|it| line.contains(it)));
        let fields = lines.flat_map(|line| line.split(' '));
        fields.filter_map(|it| it.strip_prefix("executions=")?.parse::<f64>().ok()).sum()
    };
    let on_tensor_cores = count(&["opcode=mma.", "opcode=wgmma.mma_async"]);
    if on_tensor_cores > 0.0 { on_tensor_cores } else { count(&["opcode=fma.rn.f32"]) }
}

/// Each query sees the keys up to its own, but for the first `padding` of them.
pub fn causal(kernel: &Kernel, heads: Heads, padding: i64) -> Problem<'_> {
    let Heads { queries, keys, .. } = heads;
    let mut problem = gradients::problem(kernel, heads);
    // If several kernels use the queries' positions, those are an input in place of the offset.
    let has_offset = problem.inputs.iter().any(|it| it.ty.elements() == 1);
    for input in problem.inputs.iter_mut().filter(|it| !it.ty.dtype.is_float()) {
        let count = input.ty.elements();
        for (element, at) in input.elements.iter_mut().zip(0..) {
            let value = match count {
                // The offset, which `Heads` counts from four keys earlier.
                1 => 4,
                _ if input.ty.dtype == S32 && !has_offset => at + keys - queries,
                _ => (at >= padding).into(),
            };
            *element = Literal::int(element.dtype, value);
        }
    }
    problem
}

#[test]
fn a_causal_mask_saves_nearly_half_of_the_multiplications() {
    require_simulator();
    let card = Card::open();
    let heads = Heads { heads: 1, ..Heads::new(F32, [1024, 1024], 40, Mask::Causal) };
    for (heads, kernel, options) in card.in_every_form(heads) {
        let share = card.skipping(&causal(&kernel, heads, 0), options).unwrap();
        // The tiles on the diagonal, of up to 128 keys, are computed whole.
        assert!((0.5..0.6).contains(&share), "{options:?}: {share}");
    }
}

#[test]
fn padding_and_what_is_not_finite_give_the_same_bits() {
    let card = Card::open();
    let heads = Heads { group: 2, heads: 1, ..Heads::new(F32, [136, 296], 40, Mask::Causal) };
    for (nth, (heads, kernel, options)) in card.in_every_form(heads).into_iter().enumerate() {
        // With more padding, the first queries see no key at all.
        for padding in [135, 200] {
            let share = card.skipping(&causal(&kernel, heads, padding), options);
            assert!(padding > 160 || share.is_none_or(|it| it < 0.8), "{options:?}: {share:?}");
        }
        for at in 0..kernel.buffers.iter().filter(|it| !it.written).count() {
            let mut problem = causal(&kernel, heads, 135);
            let first = &mut problem.inputs[at].elements[0];
            if first.dtype.is_float() {
                *first = float(first.dtype, [f64::NAN, f64::INFINITY, 1e38][(nth + at) % 3]);
                card.skipping(&problem, options);
            }
        }
    }
}

#[test]
fn a_split_of_the_keys_may_be_empty_throughout() {
    let card = Card::open();
    let heads = Heads { heads: 1, ..Heads::new(F32, [72, 1 << 15], 40, Mask::Causal) };
    let mut forms = vec![(heads, Options { wide_indices: true, ..PORTABLE })];
    for &dtype in tensor_types(&card.gpu) {
        forms.push((Heads { dtype, ..heads }, Options::default()));
    }
    for (heads, options) in forms {
        let kernel = kernel(heads);
        assert!(card.forms(&kernel, options).ends_with("join"));
        let share = card.skipping(&causal(&kernel, heads, heads.keys * 3 / 4), options);
        assert!(share.is_none_or(|it| it < 0.6), "{options:?}: {share:?}");
    }
}

#[test]
fn only_long_masked_attention_looks_for_empty_tiles() {
    let card = Card::open();
    let cases = [(4096, Mask::Causal, true), (4096, Mask::None, false), (128, Mask::Causal, false)];
    for (tokens, mask, looks) in cases {
        let heads = Heads { batch: 8, ..Heads::new(BF16, [tokens; 2], 64, mask) };
        for kernel in gradients::kernels(heads, ALL).into_iter().chain([kernel(heads)]) {
            assert_eq!(
                card.forms(&kernel, Options::default()).contains("flags"),
                looks,
                "{heads:?}"
            );
        }
    }
}
