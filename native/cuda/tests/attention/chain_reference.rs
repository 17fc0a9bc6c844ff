//! What a GEMM chain may give: results in `f64`, and the bound of docs/internals/gpu-attention.md.

use rexla_ir::kernel::{Role, ValueId};
use rexla_schedule::GemmChain;

use crate::common::{Slice, point};
use crate::reference::{Problem, UNIT, dot};

impl Problem<'_> {
    /// As [`Problem::admit`]. Each weight must be monotonic in each score.
    pub fn admit_chain(&self, results: &[u8], name: &str) -> Result<(), String> {
        let (kernel, chain) = (self.kernel, GemmChain::new(self.kernel));
        let [batches, rows, features, columns, depth] =
            [Role::Outer, Role::Left, Role::Right, Role::Inner, Role::Depth]
                .map(|role| kernel.extent(role));
        let of_tf32 = if name.starts_with("chain-mma") { 2f64.powi(-10) } else { 0.0 };
        let of_sums = of_tf32 + 2.0 * (columns + 8) as f64 * UNIT;
        let stored = chain.weight_stores().map(|store| store.value);
        let roots: Vec<ValueId> = chain.sums.iter().map(|sum| sum.weight).chain(stored).collect();
        let mut weights = Slice::new(kernel, &self.inputs, roots.iter().copied());

        for (batch, row) in (0..batches).flat_map(|batch| (0..rows).map(move |row| (batch, row))) {
            let line = |id, side, at| self.line(id, [side, Role::Depth], batch, at);
            // For each root and column, the least and the most that it may be.
            let mut ranges = vec![Vec::new(); roots.len()];
            let queries: Vec<_> =
                chain.scores.iter().map(|it| line(it.query, Role::Left, row)).collect();
            for column in 0..columns {
                let scores = chain.scores.iter().zip(&queries).map(|(it, query)| {
                    let (score, magnitude) = dot(query, &line(it.key, Role::Inner, column));
                    let is_exact =
                        rexla_schedule::narrow_type(kernel, &[it.query, it.key]).is_some();
                    let share =
                        if is_exact { 0.0 } else { of_tf32 } + 2.0 * (depth + 8) as f64 * UNIT;
                    [score - share * magnitude, score + share * magnitude]
                });
                let (scores, at): (Vec<_>, _) =
                    (scores.collect(), point(kernel, &[batch, row, 0, column, 0]));
                let mut own = vec![[f64::INFINITY, f64::NEG_INFINITY]; roots.len()];
                for corner in 0..1 << scores.len() {
                    weights.evaluate(&at, |id| {
                        let nth = chain.scores.iter().position(|it| it.id == id).unwrap();
                        scores[nth][corner >> nth & 1]
                    });
                    for ([low, high], &root) in own.iter_mut().zip(&roots) {
                        (*low, *high) = (low.min(weights.get(root)), high.max(weights.get(root)));
                    }
                }
                for (store, &range) in chain.weight_stores().zip(&own[chain.sums.len()..]) {
                    self.admit_element(results, store, weights.index(&store.index, &at), range)?;
                }
                ranges.iter_mut().zip(own).for_each(|(all, own)| all.push(own));
            }
            for (sum, ranges) in chain.sums.iter().zip(&ranges) {
                let (middles, slack): (Vec<f64>, Vec<f64>) = ranges
                    .iter()
                    .map(|[low, high]| ((low + high) / 2.0, (high - low) / 2.0))
                    .unzip();
                for feature in 0..features {
                    let values = self.line(sum.value, [Role::Right, Role::Inner], batch, feature);
                    let ((total, magnitude), slack) =
                        (dot(&middles, &values), dot(&slack, &values).1);
                    let error = slack + of_sums * (magnitude + slack);
                    let at = [batch, row, feature, 0, 0];
                    self.admit_sum(results, sum.id, at, [total - error, total + error])?;
                }
            }
        }
        Ok(())
    }
}
