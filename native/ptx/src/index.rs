//! Index expressions over a thread's own values, and their lowering to instructions.
//!
//! Schedules describe positions with the IR's [`Index`], in which an `Atom::Value` here names a
//! register. Its algebra then cancels divisions and proves alignment. That is sound only while each
//! register is inside its stated extent, so a thread that is past an edge is clamped back onto it:
//! it computes a real point again, loads with no guard, and stores nothing.

use rexla_ir::kernel::ValueId;
use rexla_ir::{Atom, Bound, CompareOp, DType, Index};

use crate::builder::{Builder, Grid, Guard, Operand, Place, Pred, Val, count};

impl Builder {
    /// The index that stands for `value`, which is in `0..extent`.
    pub fn variable(&self, value: Val, extent: i64) -> Index {
        Atom::Value { value: ValueId(self.intern(value)), extent }.into()
    }

    /// The number of the thread's block, and of the thread within it.
    pub fn block_and_thread(&self, grid: Grid) -> (Index, Index) {
        let block = self.variable(self.block_number(), grid.blocks);
        (block, self.variable(self.special("%tid.x"), grid.threads))
    }

    /// The value of `index`: an `s32` where no step can overflow that, and else an `s64`.
    pub fn index(&self, index: &Index) -> Val {
        let narrow = index.fits_i32() && !self.options.wide_indices;
        let dtype = if narrow { DType::S32 } else { DType::S64 };
        let term = |(atom, scale): &(Atom, i64)| (self.resize(self.atom(atom), dtype), *scale);
        let mut terms: Vec<(Val, i64)> = index.terms().iter().map(term).collect();
        // Terms from outer scopes come first, so that their partial sum leaves the loop.
        terms.sort_by_key(|(value, _)| value.depth());
        let sum = terms.into_iter().fold(None, |sum, (value, scale)| match (sum, scale) {
            (None, 1) => Some(value),
            (None, _) => Some(self.mul(value, value.like(scale))),
            (Some(sum), 1) => Some(self.add(sum, value)),
            (Some(sum), _) => Some(self.mul_add(value, value.like(scale), sum)),
        });
        match (sum, index.offset()) {
            (None, offset) => Val::int(dtype, offset),
            (Some(sum), 0) => sum,
            (Some(sum), offset) => self.add(sum, sum.like(offset)),
        }
    }

    /// The condition `0 <= index < limit`.
    pub fn below(&self, index: &Index, limit: i64) -> Guard {
        let Bound { index, limit } = coarsened(index, limit);
        let (least, greatest) = index.range();
        if least >= 0 && greatest < limit {
            return None;
        }
        // A negative index is a huge unsigned one. Capping the limit makes it fit the index's type.
        let value = self.materialize(self.index(&index)).unsigned();
        Some(self.compare(CompareOp::Less, value, value.like(limit.min(greatest + 1).max(0))))
    }

    /// A position that is never negative, held inside `0..extent`, and whether it already was.
    pub fn clamp(&self, index: &Index, extent: i64) -> Place {
        if index.range().1 < extent {
            return (index.clone(), None);
        }
        let value = self.materialize(self.index(index));
        let inside = self.compare(CompareOp::Less, value, value.like(extent));
        (self.variable(self.typed("min", &[value, value.like(extent - 1)]), extent), Some(inside))
    }

    /// The condition `index < limit`, for a limit that is known only at run time.
    pub fn less(&self, index: &Index, limit: &Index) -> Pred {
        let [index, limit] = self.in_one_type([index, limit]);
        self.compare(CompareOp::Less, index, limit)
    }

    /// [`Builder::clamp`] to an extent in `1..=capacity` that is known only at run time.
    pub fn clamp_to(&self, index: &Index, extent: &Index, capacity: i64) -> Place {
        let held = self.typed("min", &self.in_one_type([index, &(extent.clone() + -1)]));
        (self.variable(held, capacity), Some(self.less(index, extent)))
    }

    /// The iteration after this one of a loop that stops at `end`, and whether there is one.
    pub fn successor(&self, iteration: &Index, end: &Index) -> Place {
        let next = iteration.clone() + 1;
        match end.as_constant() {
            Some(end) => self.clamp(&next, end),
            None => self.clamp_to(&next, end, end.range().1),
        }
    }

    /// Position `nth` of run number `run`, where runs of `length` cover `0..extent`. A last run that
    /// would pass the edge starts early instead, so that its positions stay neighbours.
    pub fn place_in_run(&self, run: &Index, nth: &Index, length: i64, extent: i64) -> Place {
        let first = run.clone() * length;
        if extent % length == 0 {
            return (first + nth.clone(), None);
        }
        let position = self.clamp(&first, extent - length + 1).0 + nth.clone();
        let is_own = self.below(&(position.clone() + first * -1), length);
        (position, is_own)
    }

    /// The `width` positions of vector number `group`, each clamped. They stay one vector if the
    /// edge cannot fall between them.
    pub fn clamp_vector(&self, group: &Index, width: i64, extent: i64) -> Vec<Place> {
        if extent % width != 0 {
            return (0..width)
                .map(|elem| self.clamp(&(group.clone() * width + elem), extent))
                .collect();
        }
        let (group, inside) = self.clamp(group, extent / width);
        (0..width).map(|elem| (group.clone() * width + elem, inside)).collect()
    }

    /// The values of two indices, in the wider of their types.
    pub fn in_one_type(&self, indices: [&Index; 2]) -> [Val; 2] {
        let [x, y] = indices.map(|index| self.materialize(self.index(index)));
        let dtype = if x.dtype == y.dtype { x.dtype } else { DType::S64 };
        [x, y].map(|value| self.resize(value, dtype))
    }

    fn atom(&self, atom: &Atom) -> Val {
        match atom {
            Atom::Axis { .. } => unreachable!("a point has replaced every axis"),
            Atom::Value { value, .. } => self.interned(value.0),
            Atom::Div(dividend, divisor) => self.quotient(self.index(dividend), *divisor),
            Atom::Mod(dividend, divisor) => {
                let x = self.index(dividend);
                if divisor.count_ones() == 1 {
                    self.bitwise("and", &[x, x.like(divisor - 1)])
                } else {
                    self.mul_add(self.quotient(x, *divisor), x.like(-divisor), x)
                }
            }
        }
    }

    /// `x` is not negative, and its type holds `divisor`.
    fn quotient(&self, x: Val, divisor: i64) -> Val {
        if divisor.count_ones() == 1 {
            return self.shr(x, count(divisor.ilog2()));
        }
        let (factor, shift) = reciprocal(divisor as u64, x.dtype.bits());
        let high = self.typed("mul.hi", &[x.unsigned(), x.unsigned().like(factor as i64)]);
        self.shr(high, count(shift)).retyped(x.dtype)
    }
}

/// Division by multiplication (Granlund and Montgomery): a factor and a shift for which
/// `(x * factor) >> (bits + shift)` is `x / divisor` for every `x` below `2^(bits - 1)`. The spare
/// bit of `x` is what lets the factor fit in `bits`.
fn reciprocal(divisor: u64, bits: u32) -> (u64, u32) {
    let shift = divisor.ilog2();
    ((1u128 << (bits + shift)).div_ceil(divisor.into()) as u64, shift)
}

/// The same condition as `0 <= index < limit`, with the power of two common to the terms divided
/// out. The elements of a vector that the edge cannot split then have one and the same bound.
fn coarsened(index: &Index, limit: i64) -> Bound {
    let zeros = index.terms().iter().map(|(_, scale)| scale.trailing_zeros()).min();
    let unit = 1 << zeros.unwrap_or(0);
    let fine = index.offset().rem_euclid(unit);
    Bound { index: index.quotient(unit), limit: (limit - fine + unit - 1).div_euclid(unit) }
}

/// Whether `index` is a multiple of `factor` everywhere, as far as its form shows.
pub fn is_multiple(index: &Index, factor: i64) -> bool {
    index.offset() % factor == 0 && index.terms().iter().all(|(_, scale)| scale % factor == 0)
}

/// [`Index::delinearize`] for a fixed number of extents.
pub fn split<const N: usize>(index: &Index, dims: [i64; N]) -> [Index; N] {
    index.delinearize(&dims).try_into().expect("a coordinate for each extent")
}

pub fn div_ceil(count: i64, by: i64) -> i64 {
    (count + by - 1) / by
}

/// The least multiple of `unit` that is not below `count`.
pub fn padded(count: i64, unit: i64) -> i64 {
    div_ceil(count, unit) * unit
}

/// The least power of two that is not below `count`.
pub fn power_above(count: i64) -> i64 {
    (count as u64).next_power_of_two() as i64
}

/// The greatest power of two that is not above `count`, or 1.
pub fn power_below(count: i64) -> i64 {
    1 << count.max(1).ilog2()
}

/// The greatest power of two that divides `count`.
pub fn power_dividing(count: i64) -> i64 {
    1 << count.trailing_zeros()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reciprocal_divides_exactly() {
        let mut random = fastrand::Rng::with_seed(1);
        for bits in [32, 64] {
            let greatest = u64::MAX >> (65 - bits);
            let large = (0..2000).map(|_| random.u64(3..=greatest) >> random.u32(..bits - 1));
            for divisor in (3..2000).chain(large).filter(|divisor| divisor.count_ones() > 1) {
                let (factor, shift) = reciprocal(divisor, bits);
                assert_eq!(u128::from(factor) >> bits, 0);
                let last = greatest / divisor * divisor;
                for x in [0, divisor - 1, divisor, last - 1, last, greatest] {
                    let quotient = (u128::from(x) * u128::from(factor)) >> (bits + shift);
                    assert_eq!(quotient as u64, x / divisor, "{x} / {divisor}");
                }
            }
        }
    }

    #[test]
    fn a_coarsened_bound_holds_at_the_same_points() {
        for scale in [-8, -3, 1, 4, 12] {
            for (offset, limit) in (-20..20).flat_map(|offset| (0..20).map(move |n| (offset, n))) {
                let index = Index::axis(0, 9) * scale + offset;
                let coarse = coarsened(&index, limit);
                for at in 0..9 {
                    let holds =
                        |index: &Index, limit| (0..limit).contains(&index.evaluate(&[at], &|_| 0));
                    assert_eq!(holds(&coarse.index, coarse.limit), holds(&index, limit));
                }
            }
        }
    }
}
