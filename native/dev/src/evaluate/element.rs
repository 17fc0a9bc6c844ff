//! What is known of one element of a result, and how elementwise ops carry that knowledge on.
//!
//! A device may add floats in any order, so some elements are only known to lie in a range. Rounded
//! arithmetic is monotonic on each side of zero, so the results at the corners of the operands'
//! ranges bound every result. Where nothing can be proven, the element is `Unknown`.

use std::fmt;

use rexla_ir::{BinaryOp, CompareOp, DType, Literal, UnaryOp};
use smallvec::{SmallVec, smallvec};

use crate::scalar::{self, float, is_nan, to_f64};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    /// These bits, or any NaN if they are a NaN.
    Exact(Literal),
    /// A float between two finite ones, inclusive, where -0 is below +0.
    Between(Literal, Literal),
    Unknown,
}

type Corners = SmallVec<[Literal; 4]>;

impl Element {
    pub fn admits(self, found: Literal) -> bool {
        match self {
            Self::Exact(wanted) => scalar::same(wanted, found),
            Self::Between(low, high) => (rank(low)..=rank(high)).contains(&rank(found)),
            Self::Unknown => true,
        }
    }

    pub fn exact(self) -> Option<Literal> {
        if let Self::Exact(literal) = self { Some(literal) } else { None }
    }

    pub(super) fn is_nan(self) -> bool {
        self.exact().is_some_and(is_nan)
    }

    /// The ends of the range, and both zeros if it holds them. None if nothing is known.
    pub(super) fn corners(self) -> Corners {
        match self {
            Self::Exact(literal) => smallvec![literal],
            Self::Between(low, high) if rank(low) < 0 && rank(high) >= 0 => {
                smallvec![low, float(low.dtype, -0.0), float(low.dtype, 0.0), high]
            }
            Self::Between(low, high) => smallvec![low, high],
            Self::Unknown => smallvec![],
        }
    }

    /// The least that covers `results`, which come from the corners of a range.
    pub(super) fn covering(results: impl IntoIterator<Item = Literal>) -> Self {
        let mut results: Corners = results.into_iter().collect();
        results.sort_by_key(|&result| rank(result));
        let finite = |end: Literal| end.dtype.is_float() && to_f64(end).is_finite();
        match (results.first(), results.last()) {
            (Some(&low), Some(&high)) if low == high && !is_nan(low) => Self::Exact(low),
            (Some(&low), Some(&high)) if finite(low) && finite(high) => Self::Between(low, high),
            _ => Self::Unknown,
        }
    }

    /// `value`, give or take one rounding of a number of the size `error`. A zero has either sign.
    pub(super) fn around(dtype: DType, value: f64, error: f64) -> Self {
        let epsilon = if dtype.real() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        let ends = [-0.5, 0.5].map(|side| float(dtype, value + side * epsilon * error));
        Self::covering(ends).up_to_specials()
    }

    /// For formulas that differ only in the sign of a zero, and in where they give NaN.
    pub(super) fn up_to_specials(self) -> Self {
        let signs = |end: Literal| {
            let other = if to_f64(end) == 0.0 { scalar::unary(UnaryOp::Negate, end) } else { end };
            [end, other]
        };
        Self::covering(self.corners().into_iter().flat_map(signs))
    }

    /// One value that this admits, unless nothing is known.
    pub(crate) fn middle(self) -> Option<Literal> {
        let Self::Between(low, high) = self else { return self.exact() };
        Some(float(low.dtype, to_f64(low).midpoint(to_f64(high))))
    }

    /// Makes room for a function that is monotonic only within its error: that at the corner and
    /// that inside, each up to 2 ULP in `f32` and 4 in `f64`, and twice the steps across a binade.
    fn widened(self) -> Self {
        let corners = self.corners();
        let (Some(&low), Some(&high)) = (corners.first(), corners.last()) else { return self };
        let steps = match low.dtype {
            DType::F64 => 16,
            DType::F32 => 8,
            _ => 1,
        };
        Self::covering([
            unrank(low.dtype, rank(low) - steps),
            unrank(low.dtype, rank(high) + steps),
        ])
    }

    pub(super) fn unary(self, op: UnaryOp) -> Self {
        let results = self.corners().into_iter().map(|a| scalar::unary(op, a));
        match (self, op) {
            (Self::Exact(a), _) => Self::Exact(scalar::unary(op, a)),
            (_, UnaryOp::Sin | UnaryOp::Cos | UnaryOp::Tan) => Self::Unknown,
            _ if op <= UnaryOp::Round => Self::covering(results),
            _ => Self::covering(results).widened(),
        }
    }

    pub(super) fn binary(self, op: BinaryOp, other: Self) -> Self {
        if let (Self::Exact(a), Self::Exact(b)) = (self, other) {
            return Self::Exact(scalar::binary(op, a, b));
        }
        let results = self.corner_pairs(other).map(|(a, b)| scalar::binary(op, a, b));
        match op {
            BinaryOp::Pow if other.exact().is_some() => Self::covering(results).widened(),
            BinaryOp::Pow | BinaryOp::Atan2 | BinaryOp::Remainder => Self::Unknown,
            _ if self.is_nan() => self,
            _ if other.is_nan() => other,
            _ => Self::covering(results),
        }
    }

    pub(super) fn compare(self, op: CompareOp, other: Self) -> Self {
        let Some((a, b)) = self.corner_pairs(other).next() else { return Self::Unknown };
        if self.corner_pairs(other).all(|(x, y)| scalar::order(x, y) == scalar::order(a, b)) {
            Self::Exact(scalar::compare(op, a, b))
        } else {
            Self::Unknown
        }
    }

    pub(super) fn select(self, on_true: Self, on_false: Self) -> Self {
        self.exact().map_or(Self::Unknown, |flag| if flag.bits != 0 { on_true } else { on_false })
    }

    pub(super) fn convert(self, dtype: DType) -> Self {
        match self {
            Self::Exact(a) => Self::Exact(a.convert(dtype)),
            _ => Self::covering(self.corners().into_iter().map(|a| a.convert(dtype))),
        }
    }

    pub(super) fn bitcast(self, dtype: DType) -> Self {
        match self {
            Self::Exact(a) if !is_nan(a) => Self::Exact(Literal { dtype, bits: a.bits }),
            _ => Self::Unknown,
        }
    }

    pub(super) fn corner_pairs(self, other: Self) -> impl Iterator<Item = (Literal, Literal)> {
        self.corners()
            .into_iter()
            .flat_map(move |a| other.corners().into_iter().map(move |b| (a, b)))
    }
}

/// A float's place among those of its type. -0 is -1, +0 is 0, and NaNs lie beyond the infinities.
fn rank(a: Literal) -> i128 {
    let sign = 1 << (a.dtype.bits() - 1);
    let magnitude = i128::from(a.bits & !sign);
    if a.bits & sign == 0 { magnitude } else { -1 - magnitude }
}

fn unrank(dtype: DType, rank: i128) -> Literal {
    let bits = if rank >= 0 { rank as u64 } else { (-1 - rank) as u64 | 1 << (dtype.bits() - 1) };
    Literal { dtype, bits }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(literal) => write!(f, "{}", literal.number()),
            Self::Between(low, high) => write!(f, "{} to {}", low.number(), high.number()),
            Self::Unknown => f.write_str("anything"),
        }
    }
}
