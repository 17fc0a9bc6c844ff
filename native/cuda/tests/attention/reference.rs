//! What an attention kernel may give: results in `f64`, and the bound of docs/internals/gpu-attention.md.

use fastrand::Rng;
use rexla_dev::Tensor;
use rexla_dev::data::{self, Values};
use rexla_dev::scalar::to_f64;
use rexla_ir::kernel::{Role, ValueId};
use rexla_ir::{Kernel, Literal, TensorType};

use crate::common::{Slice, point};

const UNIT: f64 = 1.0 / (1 << 24) as f64;

pub struct Problem<'a> {
    pub kernel: &'a Kernel,
    /// For each buffer but the last.
    pub inputs: Vec<Tensor>,
}

impl<'a> Problem<'a> {
    /// Floats are between -2 and 2, and integers between -3 and 3.
    pub fn new(kernel: &'a Kernel) -> Self {
        let mut rng = Rng::with_seed(1);
        let inputs = kernel.buffers.iter().filter(|buffer| !buffer.written).map(|buffer| {
            let values = if buffer.dtype.is_float() { Values::Ordinary } else { Values::Small };
            data::tensor(&mut rng, &TensorType::new(buffer.dtype, &[buffer.elements]), values)
        });
        Self { kernel, inputs: inputs.collect() }
    }

    /// Fails at the first of `results` that the schedule of this name must not give. The logit and the
    /// epilogue must be monotonic.
    pub fn admit(&self, results: &[u8], name: &str) -> Result<(), String> {
        let (kernel, store) = (self.kernel, &self.kernel.stores[0]);
        let [first, second] =
            [0, 1].map(|at| kernel.value(kernel.passes()[at][0]).scalar.operands());
        let [batches, rows, features, keys, depth] =
            [Role::Outer, Role::Left, Role::Right, Role::Inner, Role::Depth]
                .map(|role| kernel.extent(role));
        let (of_scores, of_weights) = match name.split('-').nth(2) {
            Some("tf32") => (2f64.powi(-10), 2f64.powi(-10)),
            Some("bf16") => (0.0, 2f64.powi(-8)),
            Some("f16") => (0.0, 2f64.powi(-11)),
            _ => (0.0, 0.0),
        };
        let of_scores = of_scores + 2.0 * (depth + 8) as f64 * UNIT;
        let of_sums = of_weights + 4.0 * (keys + 32) as f64 * UNIT;
        let (mut logit, mut epilogue) = (
            Slice::new(kernel, &self.inputs, [second[0]]),
            Slice::new(kernel, &self.inputs, store.operands()),
        );
        let stored = kernel.value(store.value).dtype;

        for batch in 0..batches {
            let matrix = |id: ValueId, [across, along]: [Role; 2]| -> Vec<Vec<f64>> {
                let mut slice = Slice::new(kernel, &self.inputs, [id]);
                let mut element = |line, nth| {
                    let mut position = [batch, 0, 0, 0, 0];
                    (position[across as usize], position[along as usize]) = (line, nth);
                    slice.at(&point(kernel, &position), 0.0, id)
                };
                let lines = 0..kernel.extent(across);
                lines
                    .map(|line| (0..kernel.extent(along)).map(|nth| element(line, nth)).collect())
                    .collect()
            };
            let queries = matrix(first[0], [Role::Left, Role::Depth]);
            let all_keys = matrix(first[1], [Role::Inner, Role::Depth]);
            let values = matrix(second[1], [Role::Right, Role::Inner]);
            for row in 0..rows {
                let logits = all_keys.iter().zip(0..).map(|(key, nth)| {
                    let (score, magnitude) = dot(&queries[row as usize], key);
                    let point = point(kernel, &[batch, row, 0, nth, 0]);
                    [0.0, -1.0, 1.0].map(|side| {
                        logit.at(&point, score + side * of_scores * magnitude, second[0])
                    })
                });
                let (weights, slack) = softmax(&logits.collect::<Vec<_>>());
                for feature in 0..features {
                    let value = &values[feature as usize];
                    let (sum, magnitude) = dot(&weights, value);
                    let error = dot(&slack, value).1 + of_sums * magnitude;
                    let point = point(kernel, &[batch, row, feature, 0, 0]);
                    let [low, high] =
                        [sum - error, sum + error].map(|sum| epilogue.at(&point, sum, store.value));
                    let at = epilogue.index(&store.index, &point) as usize * stored.bytes();
                    let found =
                        to_f64(Literal::from_bytes(stored, &results[at..][..stored.bytes()]));
                    let is_nan = found.is_nan() && sum.is_nan();
                    if !is_nan && !(low..=high).contains(&found) {
                        return Err(format!("at {point:?}, {found} is not in {low}..={high}"));
                    }
                }
            }
        }
        Ok(())
    }
}

/// The sum of the products, and of their magnitudes.
fn dot(xs: &[f64], ys: &[f64]) -> (f64, f64) {
    let terms = xs.iter().zip(ys).map(|(x, y)| x * y);
    terms.fold((0.0, 0.0), |(sum, magnitude), term| (sum + term, magnitude + term.abs()))
}

/// The weights and how far each may be off, given each logit with the least and the most it may be.
fn softmax(logits: &[[f64; 3]]) -> (Vec<f64>, Vec<f64>) {
    let peak = logits.iter().map(|it| it[0]).fold(f64::NEG_INFINITY, f64::max);
    let powers: Vec<[f64; 3]> = logits.iter().map(|it| it.map(|x| (x - peak).exp())).collect();
    let [total, least, most] = [0, 1, 2].map(|at| powers.iter().map(|it| it[at]).sum::<f64>());
    let weigh = |&[power, low, high]: &[f64; 3]| {
        (power / total, (high / least - power / total).max(power / total - low / most))
    };
    powers.iter().map(weigh).unzip()
}
