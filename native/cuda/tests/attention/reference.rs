//! What an attention kernel may give: results in `f64`, and the bound of docs/internals/gpu-attention.md.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use fastrand::Rng;
use rexla_dev::Tensor;
use rexla_dev::data::{self, Values};
use rexla_dev::scalar::to_f64;
use rexla_ir::kernel::{Role, Store, ValueId};
use rexla_ir::{Kernel, Literal, ReduceOp, TensorType};
use rexla_schedule::Attention;

use crate::common::{Slice, point};

pub const UNIT: f64 = 1.0 / (1 << 24) as f64;

type Line = Rc<[f64]>;

pub struct Problem<'a> {
    pub kernel: &'a Kernel,
    /// For each buffer that is read. They may change until the first results are admitted.
    pub inputs: Vec<Tensor>,
    lines: RefCell<HashMap<(ValueId, i64, i64), Line>>,
}

impl<'a> Problem<'a> {
    /// Floats are between -2 and 2, and integers between -3 and 3.
    pub fn new(kernel: &'a Kernel) -> Self {
        let mut rng = Rng::with_seed(1);
        let inputs = kernel.buffers.iter().filter(|buffer| !buffer.written).map(|buffer| {
            let values = if buffer.dtype.is_float() { Values::Ordinary } else { Values::Small };
            data::tensor(&mut rng, &TensorType::new(buffer.dtype, &[buffer.elements]), values)
        });
        Self { kernel, inputs: inputs.collect(), lines: RefCell::default() }
    }

    /// Fails at the first of `results` that the schedule of this name must not give. The logit and the
    /// epilogue must be monotonic.
    pub fn admit(&self, results: &[u8], name: &str) -> Result<(), String> {
        let view @ Attention { kernel, batches, rows, keys, depth, features, .. } =
            Attention::new(self.kernel);
        let [query, key, value] = view.operands;
        let (of_scores, of_weights) = match name.split('-').nth(2) {
            Some("tf32") => (2f64.powi(-10), 2f64.powi(-10)),
            Some("bf16") => (0.0, 2f64.powi(-8)),
            Some("f16") => (0.0, 2f64.powi(-11)),
            _ => (0.0, 0.0),
        };
        let of_scores = of_scores + 2.0 * (depth + 8) as f64 * UNIT;
        let of_sums = of_weights + 4.0 * (keys + 32) as f64 * UNIT;
        let mut slice =
            Slice::new(kernel, &self.inputs, view.factor.into_iter().chain([view.logit]));

        for (batch, row) in (0..batches).flat_map(|batch| (0..rows).map(move |row| (batch, row))) {
            let query = self.line(query, [Role::Left, Role::Depth], batch, row);
            let of_key = |nth| {
                let key = self.line(key, [Role::Inner, Role::Depth], batch, nth);
                let (score, magnitude) = dot(&query, &key);
                let point = point(kernel, &[batch, row, 0, nth, 0]);
                let logit = [0.0, -1.0, 1.0]
                    .map(|side| slice.at(&point, score + side * of_scores * magnitude, view.logit));
                (logit, view.factor.map_or(1.0, |factor| slice.get(factor)))
            };
            let (logits, factors): (Vec<_>, Vec<_>) = (0..keys).map(of_key).unzip();
            let (weights, slack) = softmax(&logits);
            for feature in 0..features {
                let value = self.line(value, [Role::Right, Role::Inner], batch, feature);
                let value: Vec<f64> = value.iter().zip(&factors).map(|(x, y)| x * y).collect();
                let (sum, magnitude) = dot(&weights, &value);
                let error = dot(&slack, &value).1 + of_sums * magnitude;
                let range = if sum.is_nan() { [sum; 2] } else { [sum - error, sum + error] };
                self.admit_sum(results, view.attend, [batch, row, feature, 0, 0], range)?;
            }

            let peaks = [1, 2].map(|at| logits.iter().map(|it| it[at]).fold(f64::MIN, f64::max));
            let error = 4.0 * (keys + 32) as f64 * UNIT;
            let totals = [(1, peaks[1], 1.0 - error), (2, peaks[0], 1.0 + error)].map(
                |(at, peak, share)| {
                    logits.iter().map(|it| (it[at] - peak).exp()).sum::<f64>() * share
                },
            );
            for (id, op, _) in view.statistics() {
                let is_nan = weights[0].is_nan();
                let range = match op {
                    ReduceOp::Max if is_nan => continue,
                    ReduceOp::Max => peaks,
                    _ if is_nan => [f64::NAN; 2],
                    _ => totals,
                };
                self.admit_sum(results, id, [batch, row, 0, 0, 0], range)?;
            }
        }
        Ok(())
    }

    /// An operand's elements along the second role, at a position along the first.
    pub fn line(&self, id: ValueId, [across, along]: [Role; 2], batch: i64, at: i64) -> Line {
        let compute = || {
            let mut slice = Slice::new(self.kernel, &self.inputs, [id]);
            let element = |nth| {
                let mut position = [batch, 0, 0, 0, 0];
                (position[across as usize], position[along as usize]) = (at, nth);
                slice.at(&point(self.kernel, &position), 0.0, id)
            };
            (0..self.kernel.extent(along)).map(element).collect()
        };
        self.lines.borrow_mut().entry((id, batch, at)).or_insert_with(compute).clone()
    }

    /// Checks what is stored of a reduction at a position along each role, if that is within `range`.
    pub fn admit_sum(
        &self,
        results: &[u8],
        id: ValueId,
        position: [i64; 5],
        range: [f64; 2],
    ) -> Result<(), String> {
        let (kernel, point) = (self.kernel, point(self.kernel, &position));
        let mut stores = kernel.stores.iter();
        let store = stores.find(|it| kernel.reductions(it.operands()) == [id]).unwrap();
        let mut epilogue = Slice::new(kernel, &self.inputs, store.operands());
        let range = range.map(|sum| epilogue.at(&point, sum, store.value));
        self.admit_element(results, store, epilogue.index(&store.index, &point), range)
    }

    /// `results` are the written buffers in order. A range of NaN admits only NaN.
    pub fn admit_element(
        &self,
        results: &[u8],
        store: &Store,
        index: i64,
        [low, high]: [f64; 2],
    ) -> Result<(), String> {
        let (buffers, dtype) = (&self.kernel.buffers, self.kernel.value(store.value).dtype);
        let before = buffers[self.inputs.len()..store.buffer].iter();
        let start: usize = before.map(|it| it.elements as usize * it.dtype.bytes()).sum();
        let bytes = &results[start + index as usize * dtype.bytes()..][..dtype.bytes()];
        let found = to_f64(Literal::from_bytes(dtype, bytes));
        if (found.is_nan() && low.is_nan()) || (low..=high).contains(&found) {
            return Ok(());
        }
        Err(format!("element {index} of buffer {} is {found}, not in {low}..={high}", store.buffer))
    }
}

/// The sum of the products, and of their magnitudes.
pub fn dot(xs: &[f64], ys: &[f64]) -> (f64, f64) {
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
