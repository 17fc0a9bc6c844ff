//! Online softmax: a row's sums are kept relative to its running maximum, and are rescaled when
//! that grows. One pass over the keys is then enough.
//!
//! The maximum starts at the least finite number and not at minus infinity. So minus infinity never
//! has a weight, a mask's finite fill has one if there is nothing greater, and a row without any
//! weight ends as zero over zero. NaN and plus infinity make their own weight NaN, which stays.

use std::f64::consts::LOG2_E;
use std::ops::Range;

use rexla_ir::{CompareOp, DType, Index};

use super::scores::ByRow;
use crate::builder::{Builder, Val, tree};

/// Derived: from here on, two different `f32` logits are at least 32 apart, so the lesser's weight
/// is negligible.
const HUGE: f64 = (1 << 29) as f64;

/// One thread's share of a query's results.
#[derive(Clone)]
pub struct Row {
    pub max: Val,
    /// The sum of the weights.
    pub total: Val,
    /// The weighted sums of some features.
    pub sums: Vec<Val>,
}

#[derive(Clone, Copy)]
pub struct Softmax {
    /// What the logits must yet be multiplied by.
    pub scale: f64,
    /// Whether an exponent is one multiply-add. The maximum's product is then rounded, which gives all
    /// the weights of a row a common factor of up to `2^32`, which is near 1 if the logits are small.
    pub is_fused: bool,
    /// Every weight is halved this often, so that a row's weights add up to at most 1 and its sums
    /// cannot overflow before they are divided. It is a term of the exponent, and costs nothing.
    pub headroom: f64,
}

pub fn float(value: f64) -> Val {
    Val::float(DType::F32, value)
}

impl Row {
    /// Before the first key.
    pub fn new(sums: i64) -> Self {
        let zero = float(0.0);
        Self { max: float(f32::MIN.into()), total: zero, sums: vec![zero; sums as usize] }
    }

    /// Adds up the totals of `lanes` neighbouring lanes, which have had the same maximum throughout.
    pub fn reduce_total(&mut self, b: &Builder, lanes: i64) {
        self.total = butterfly(b, 1..lanes, self.total, |x, y| b.add(x, y));
    }

    /// Adds one key's value.
    pub fn add(&mut self, b: &Builder, weight: Val, value: &[Val]) {
        self.sums.iter_mut().zip(value).for_each(|(sum, &x)| *sum = b.mul_add(weight, x, *sum));
    }

    /// The results. The total must be the whole row's.
    pub fn quotients(&self, b: &Builder) -> Vec<Val> {
        let inverse = b.typed("rcp.rn", &[self.total]);
        self.sums.iter().map(|&sum| b.mul(sum, inverse)).collect()
    }

    fn rescale(&mut self, b: &Builder, factor: Val) {
        self.sums.iter_mut().chain([&mut self.total]).for_each(|sum| *sum = b.mul(*sum, factor));
    }
}

pub fn sums(rows: &[Row]) -> ByRow {
    rows.iter().map(|row| row.sums.clone()).collect()
}

pub fn set_sums(rows: &mut [Row], sums: ByRow) {
    rows.iter_mut().zip(sums).for_each(|(row, sums)| row.sums = sums);
}

/// [`Builder::fold`] over rows.
pub fn fold(
    b: &Builder,
    iterations: &Range<Index>,
    rows: &[Row],
    step: impl FnOnce(Index, &mut [Row]),
) -> Vec<Row> {
    let flatten = |rows: &[Row]| -> Vec<Val> {
        rows.iter().flat_map(|row| [&[row.max, row.total], &row.sums[..]].concat()).collect()
    };
    let restore = |state: Vec<Val>| -> Vec<Row> {
        let row = |all: &[Val]| Row { max: all[0], total: all[1], sums: all[2..].to_vec() };
        state.chunks(2 + rows[0].sums.len()).map(row).collect()
    };
    restore(b.fold_range(iterations, &flatten(rows), |iteration, state| {
        let mut rows = restore(state);
        step(iteration, &mut rows);
        flatten(&rows)
    }))
}

/// A butterfly all-reduce of `x` over the lanes whose numbers differ only in the bits of
/// `distances`, whose ends are powers of two.
pub fn butterfly(
    b: &Builder,
    distances: Range<i64>,
    x: Val,
    combine: impl Fn(Val, Val) -> Val,
) -> Val {
    let bits = distances.start.ilog2()..distances.end.ilog2();
    bits.fold(x, |x, bit| combine(x, b.shuffle_xor(b.materialize(x), 1 << bit)))
}

impl Softmax {
    /// For rows that [`Softmax::finalize`] has been applied to.
    pub const PLAIN: Self = Self { scale: 1.0, is_fused: false, headroom: 0.0 };

    /// Moves `row` on to a maximum that covers the `logits` of `lanes` neighbouring lanes, and returns
    /// this lane's weights, which it has added to the total.
    pub fn advance(&self, b: &Builder, row: &mut Row, logits: &[Val], lanes: i64) -> Vec<Val> {
        let greater = |x, y| b.typed("max", &[x, y]);
        let own = tree(logits, &greater);
        self.raise(b, row, greater(butterfly(b, 1..lanes, own, greater), row.max));
        let weights: Vec<Val> = logits.iter().map(|&x| self.weight(b, x, row.max)).collect();
        row.total = b.add(row.total, tree(&weights, &|x, y| b.add(x, y)));
        weights
    }

    /// [`Softmax::advance`] for each row.
    pub fn advance_all(&self, b: &Builder, rows: &mut [Row], logits: &ByRow, lanes: i64) -> ByRow {
        rows.iter_mut().zip(logits).map(|(row, own)| self.advance(b, row, own, lanes)).collect()
    }

    /// Makes `row` relative to a maximum that is no lower.
    pub fn raise(&self, b: &Builder, row: &mut Row, max: Val) {
        let factor = if self.is_fused {
            let [(old_rate, old), (rate, new)] = [row.max, max].map(|it| self.line(b, it));
            let is_same = b.compare(CompareOp::Equal, old_rate, rate);
            b.select(is_same, exp2(b, b.sub(new, old)), float(0.0))
        } else {
            Self { headroom: 0.0, ..*self }.weight(b, row.max, max)
        };
        row.rescale(b, factor);
        row.max = max;
    }

    /// Applies the deferred scale to the maximum, so that rows of different splits can be merged.
    /// The maximum's own weight is then `2^-headroom`.
    pub fn finalize(&self, b: &Builder, row: &mut Row) {
        if self.is_fused {
            let (rate, offset) = self.line(b, row.max);
            row.rescale(b, exp2(b, b.sub(float(-self.headroom), b.mul_add(row.max, rate, offset))));
        }
        row.max = b.mul(row.max, float(self.scale));
    }

    fn weight(&self, b: &Builder, logit: Val, max: Val) -> Val {
        if self.is_fused {
            let (rate, offset) = self.line(b, max);
            return exp2(b, b.mul_add(logit, rate, offset));
        }
        exp2(b, b.mul_add(b.sub(logit, max), float(self.scale * LOG2_E), float(-self.headroom)))
    }

    /// The rate and the offset of the fused exponent. Under a huge maximum the rate is 1, which neither
    /// rounds nor overflows, and changes only weights that do not count. Such a row has no headroom.
    fn line(&self, b: &Builder, max: Val) -> (Val, Val) {
        let max = b.materialize(max);
        let is_moderate =
            b.compare(CompareOp::Less, b.typed("abs", &[max]), float(HUGE / self.scale));
        let rate = b.select(is_moderate, float(self.scale * LOG2_E), float(1.0));
        (
            rate,
            b.mul_add(
                b.typed("neg", &[max]),
                rate,
                b.select(is_moderate, float(-self.headroom), float(0.0)),
            ),
        )
    }
}

fn exp2(b: &Builder, x: Val) -> Val {
    b.typed("ex2.approx.ftz", &[x])
}
