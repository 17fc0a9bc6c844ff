//! What a product's kernel may give: sums in `f64`, and the bounds of docs/internals/gpu-products.md.

use fastrand::Rng;
use rexla_dev::Tensor;
use rexla_dev::data::{self, Values};
use rexla_dev::scalar::to_f64;
use rexla_ir::kernel::Role;
use rexla_ir::{DType, Kernel, Literal, TensorType};

use crate::common::{Slice, point};

pub struct Problem<'a> {
    pub kernel: &'a Kernel,
    /// For each buffer but the last.
    pub inputs: Vec<Tensor>,
    /// Whether no order of adding rounds. If one may, the epilogue must be monotonic.
    is_exact: bool,
}

impl<'a> Problem<'a> {
    pub fn new(kernel: &'a Kernel, values: Values) -> Self {
        let mut rng = Rng::with_seed(1);
        let read = kernel.buffers.iter().filter(|buffer| !buffer.written);
        let types = read.map(|buffer| TensorType::new(buffer.dtype, &[buffer.elements]));
        let inputs = types.map(|ty| data::tensor(&mut rng, &ty, values)).collect();
        Self { kernel, inputs, is_exact: values == Values::Small }
    }

    /// Fails at the first of `results` that the schedule of this name must not give.
    pub fn admit(&self, results: &[u8], name: &str) -> Result<(), String> {
        let kernel = self.kernel;
        let (dot, store) = (kernel.passes()[0][0], &kernel.stores[0]);
        let operands = kernel.value(dot).scalar.operands();
        let [batches, rows, columns, depth] =
            [Role::Outer, Role::Left, Role::Right, Role::Inner].map(|role| kernel.extent(role));
        let unit =
            if kernel.value(dot).dtype == DType::F64 { 2f64.powi(-53) } else { 2f64.powi(-24) };
        let relative = match name {
            _ if self.is_exact => 0.0,
            "fma" => depth as f64 * unit,
            _ => {
                2.0 * depth as f64 * unit + if name.contains("tf32") { 2f64.powi(-9) } else { 0.0 }
            }
        };
        let mut epilogue = Slice::new(kernel, &self.inputs, store.operands());
        let size = kernel.buffers[store.buffer].dtype.bytes();

        for batch in 0..batches {
            let [left, right] = [(0, rows), (1, columns)].map(|(side, count)| {
                let mut slice = Slice::new(kernel, &self.inputs, [operands[side]]);
                let all = (0..count * depth).map(|at| {
                    let mut position = [batch, 0, 0, at % depth];
                    position[1 + side] = at / depth;
                    slice.at(&point(kernel, &position), 0.0, operands[side])
                });
                all.collect::<Vec<f64>>()
            });
            for (row, xs) in (0..).zip(left.chunks(depth as usize)) {
                for (column, ys) in (0..).zip(right.chunks(depth as usize)) {
                    let terms = xs.iter().zip(ys).map(|(x, y)| x * y);
                    let (sum, magnitude) =
                        terms.fold((0.0, 0.0), |(s, m), term| (s + term, m + term.abs()));
                    let error =
                        if relative > 0.0 && sum.is_finite() { relative * magnitude } else { 0.0 };
                    let point = point(kernel, &[batch, row, column, 0]);
                    let [low, high] =
                        [sum - error, sum + error].map(|sum| epilogue.at(&point, sum, store.value));
                    let at = epilogue.index(&store.index, &point) as usize;
                    let found = to_f64(Literal::from_bytes(
                        kernel.value(store.value).dtype,
                        &results[at * size..][..size],
                    ));
                    let is_nan = found.is_nan() && low.is_nan();
                    if !is_nan && !(low.min(high)..=low.max(high)).contains(&found) {
                        return Err(format!("at {point:?}, {found} is not in {low}..={high}"));
                    }
                }
            }
        }
        Ok(())
    }
}
