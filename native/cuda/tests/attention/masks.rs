//! What fills, infinities and NaN among the logits mean, and huge values, in every form.

use rexla_dev::Tensor;
use rexla_dev::scalar::{float, to_f64};
use rexla_ir::{DType, Kernel, TensorType};
use rexla_ptx::Options;

use crate::gradients::{self, ALL};
use crate::heads::{Heads, Mask};
use crate::{Card, PORTABLE, Problem, kernel, tensor_types, with};

const HEAD: i64 = 48;
const FILL: f64 = f32::MIN as f64;
const NEVER: f64 = f64::NEG_INFINITY;

/// The bias of a key, given how many keys follow it.
type Bias = fn(i64) -> f64;

/// Rows of biases, and whether each gives NaN.
const ROWS: [(Bias, bool); 12] = [
    (|_| FILL, false),
    (|_| NEVER, true),
    (|after| if after < 3 { 0.0 } else { NEVER }, false),
    (|after| if after < 3 { 0.0 } else { FILL }, false),
    (|after| if after < 3 { FILL } else { NEVER }, false),
    (|after| if after < 200 { NEVER } else { FILL }, false),
    (|after| if after == 150 { f64::INFINITY } else { 0.0 }, true),
    (|after| if after == 150 { f64::NAN } else { NEVER }, true),
    (|after| if after % 50 == 0 { -FILL } else { FILL }, false),
    (|after| if after < 100 { -1e9 } else { -1.1e9 }, false),
    // Either side of where the exponent changes its form, and far too small to be weights as they are.
    (|after| if after < 100 { -5e8 } else { -6e8 }, false),
    (|after| -1e4 - after as f64, false),
];

/// Runs the queries from `first` on, with the biases of [`ROWS`] in turn.
fn check(card: &Card, heads: Heads, options: Options, first: usize) {
    check_kernel(card, &kernel(heads), heads, options, first);
}

fn check_kernel(card: &Card, kernel: &Kernel, heads: Heads, options: Options, first: usize) {
    let mut problem = Problem::new(kernel);
    let row = |query: i64| ROWS[(first + query as usize) % ROWS.len()];
    let mut inputs = problem.inputs.iter_mut();
    let bias = inputs.find(|it| it.ty.elements() == heads.queries * heads.keys).unwrap();
    for (at, element) in (0..).zip(&mut bias.elements) {
        *element = float(DType::F32, row(at / heads.keys).0(heads.keys - 1 - at % heads.keys));
    }
    let (results, _) = card.check(&problem, options);
    if heads.queries > 8 {
        card.skipping(&problem, options);
    }
    if kernel.stores.len() > 1 {
        return;
    }
    let ty = TensorType::new(heads.dtype, &[heads.queries * HEAD]);
    for (at, &result) in (0..).zip(&Tensor::from_bytes(&ty, &results).elements) {
        assert_eq!(to_f64(result).is_nan(), row(at / HEAD).1, "{heads:?} at {at}");
    }
}

fn biased(dtype: DType, tokens: [i64; 2]) -> Heads {
    Heads { heads: 1, ..Heads::new(dtype, tokens, HEAD, Mask::Bias) }
}

#[test]
fn masks_keep_their_meaning_without_tensor_cores() {
    let card = Card::open();
    for keys in [275, 1100] {
        check(&card, biased(DType::F32, [12, keys]), PORTABLE, 0);
        for first in [0, 6] {
            check(&card, biased(DType::BF16, [6, keys]), Options::default(), first);
        }
    }
}

#[test]
fn masks_keep_their_meaning_in_the_statistics() {
    let (card, heads) = (Card::open(), biased(DType::F32, [36, 280]));
    check_kernel(&card, &gradients::kernels(heads, ALL)[0], heads, PORTABLE, 0);
    if card.gpu.capability >= (8, 0) {
        let (kernel, variants) = gradients::on_tensor_cores(&card, heads, ALL).remove(0);
        check_kernel(&card, &kernel, heads, variants[0], 0);
    }
}

#[test]
fn masks_keep_their_meaning_on_tensor_cores() {
    let card = Card::at_least(7, 5);
    for &dtype in tensor_types(&card.gpu) {
        let heads = biased(dtype, [24, 275]);
        check(&card, heads, with(card.variants_like(heads)[0]), 0);
        // These keys are cut into parts.
        check(&card, biased(dtype, [24, 1100]), Options::default(), 0);
    }
}

#[test]
fn the_greatest_values_do_not_overflow() {
    let card = Card::open();
    for (dtype, queries) in [(DType::F32, 2), (DType::F32, 24), (DType::BF16, 24)] {
        for keys in [275, 1100] {
            let heads = Heads { heads: 1, ..Heads::new(dtype, [queries, keys], HEAD, Mask::None) };
            let kernel = kernel(heads);
            let mut problem = Problem::new(&kernel);
            // Equal scores, so every weight is the greatest.
            for (input, value) in problem.inputs.iter_mut().zip([0.0, 0.0, 1e38]) {
                input.elements.fill(float(dtype, value));
            }
            card.check(&problem, PORTABLE);
            card.check(&problem, Options::default());
            if queries > 8 && tensor_types(&card.gpu).contains(&dtype) && keys < 512 {
                card.check(&problem, with(card.variants_like(heads)[0]));
            }
        }
    }
}
