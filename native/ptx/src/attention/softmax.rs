//! The online softmax: a row's sums are relative to its greatest logit so far, and shrink as it grows.
//!
//! The peak starts at the least finite number and not at minus infinity. So minus infinity never
//! has a weight, a mask's finite fill has one if there is nothing greater, and a row without any
//! weight ends as zero over zero. NaN and plus infinity make their own weight NaN, which stays.

use std::f64::consts::LOG2_E;

use rexla_ir::{CompareOp, DType, Index};

use crate::builder::{Builder, Val, tree};

/// From here on, two different logits are at least 32 apart, and the lesser counts for nothing.
const HUGE: f64 = (1 << 29) as f64;

/// One thread's share of a query's results.
#[derive(Clone)]
pub struct Row {
    pub peak: Val,
    /// The sum of the weights.
    pub total: Val,
    /// The weighted sums of some features.
    pub sums: Vec<Val>,
}

#[derive(Clone, Copy)]
pub struct Softmax {
    /// What the logits must yet be multiplied by.
    pub scale: f64,
    /// Whether an exponent is one multiply-add. The peak's product is then rounded, which gives all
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
        Self { peak: float(f32::MIN.into()), total: zero, sums: vec![zero; sums as usize] }
    }

    /// Adds up the totals of `lanes` neighbouring lanes, which have had the same peak throughout.
    pub fn share_total(&mut self, b: &Builder, lanes: i64) {
        self.total = among(b, 1..lanes, self.total, |x, y| b.add(x, y));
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

/// [`Builder::fold`] over rows.
pub fn fold(
    b: &Builder,
    trips: i64,
    rows: &[Row],
    step: impl FnOnce(Index, &mut [Row]),
) -> Vec<Row> {
    let flatten = |rows: &[Row]| -> Vec<Val> {
        rows.iter().flat_map(|row| [&[row.peak, row.total], &row.sums[..]].concat()).collect()
    };
    let restore = |state: Vec<Val>| -> Vec<Row> {
        let row = |all: &[Val]| Row { peak: all[0], total: all[1], sums: all[2..].to_vec() };
        state.chunks(2 + rows[0].sums.len()).map(row).collect()
    };
    restore(b.fold(trips, &flatten(rows), |trip, state| {
        let mut rows = restore(state);
        step(trip, &mut rows);
        flatten(&rows)
    }))
}

/// Combines `x` over the lanes whose numbers differ only in the bits of `distances`, whose ends are
/// powers of two. All of them get the same result.
pub fn among(
    b: &Builder,
    distances: std::ops::Range<i64>,
    x: Val,
    combine: impl Fn(Val, Val) -> Val,
) -> Val {
    let bits = distances.start.ilog2()..distances.end.ilog2();
    bits.fold(x, |x, bit| combine(x, b.shuffle_xor(b.materialize(x), 1 << bit)))
}

impl Softmax {
    /// For rows that [`Softmax::settle`] has been applied to.
    pub const PLAIN: Self = Self { scale: 1.0, is_fused: false, headroom: 0.0 };

    /// Moves `row` on to a peak that covers the `logits` of `lanes` neighbouring lanes, and returns
    /// this lane's weights, which it has added to the total.
    pub fn advance(&self, b: &Builder, row: &mut Row, logits: &[Val], lanes: i64) -> Vec<Val> {
        let greater = |x, y| b.typed("max", &[x, y]);
        let own = tree(logits, &greater);
        self.raise(b, row, greater(among(b, 1..lanes, own, greater), row.peak));
        let weights: Vec<Val> = logits.iter().map(|&x| self.weight(b, x, row.peak)).collect();
        row.total = b.add(row.total, tree(&weights, &|x, y| b.add(x, y)));
        weights
    }

    /// Makes `row` relative to a peak that is no lower.
    pub fn raise(&self, b: &Builder, row: &mut Row, peak: Val) {
        let factor = if self.is_fused {
            let [(old_rate, old), (rate, new)] = [row.peak, peak].map(|it| self.line(b, it));
            let is_same = b.compare(CompareOp::Equal, old_rate, rate);
            b.select(is_same, exp2(b, b.sub(new, old)), float(0.0))
        } else {
            Self { headroom: 0.0, ..*self }.weight(b, row.peak, peak)
        };
        row.rescale(b, factor);
        row.peak = peak;
    }

    /// Makes the peak a true logit, whose weight is what the headroom leaves of 1.
    pub fn settle(&self, b: &Builder, row: &mut Row) {
        if self.is_fused {
            let (rate, offset) = self.line(b, row.peak);
            row.rescale(
                b,
                exp2(b, b.sub(float(-self.headroom), b.mul_add(row.peak, rate, offset))),
            );
        }
        row.peak = b.mul(row.peak, float(self.scale));
    }

    fn weight(&self, b: &Builder, logit: Val, peak: Val) -> Val {
        if self.is_fused {
            let (rate, offset) = self.line(b, peak);
            return exp2(b, b.mul_add(logit, rate, offset));
        }
        exp2(b, b.mul_add(b.sub(logit, peak), float(self.scale * LOG2_E), float(-self.headroom)))
    }

    /// The rate and the offset of the fused exponent. Under a huge peak the rate is 1, which neither
    /// rounds nor overflows, and changes only weights that do not count. Such a row has no headroom.
    fn line(&self, b: &Builder, peak: Val) -> (Val, Val) {
        let peak = b.materialize(peak);
        let is_moderate =
            b.compare(CompareOp::Less, b.typed("abs", &[peak]), float(HUGE / self.scale));
        let rate = b.select(is_moderate, float(self.scale * LOG2_E), float(1.0));
        (
            rate,
            b.mul_add(
                b.typed("neg", &[peak]),
                rate,
                b.select(is_moderate, float(-self.headroom), float(0.0)),
            ),
        )
    }
}

fn exp2(b: &Builder, x: Val) -> Val {
    b.typed("ex2.approx.ftz", &[x])
}
