//! Lowers indices. What is affine in the tile's axes becomes strides. Quotients, remainders and
//! values that vary inside a tile become ordinary `s64` instructions, so they are hoisted like any
//! other and reach a load as a table. Division by a constant is a multiplication and a shift.

use rexla_ir::{Atom, BinaryOp, DType, Index};

use super::Lowering;
use crate::simd::Operation;
use crate::tile::{Access, Shape, SlotId, Span, Step};

/// A factor and a shift with `n * factor >> shift == n / divisor` for every `n` below 2^31. The
/// factor is too large by less than 1, which moves the quotient by less than `1 / divisor`.
fn reciprocal(divisor: i64) -> Option<(i64, i64)> {
    let divisor = u64::from(u32::try_from(divisor).ok()?);
    let shift = 31 + divisor.next_power_of_two().ilog2();
    Some(((1u64 << shift).div_ceil(divisor) as i64, shift.into()))
}

impl Lowering<'_> {
    /// Splits an index for an instruction of the given span.
    pub(super) fn access(&mut self, index: &Index, span: Span) -> Access {
        let Shape { rows, columns, .. } = self.program.shape;
        let mut access = Access { fixed: index.offset().into(), ..Access::default() };
        for (atom, scale) in index.terms() {
            let term = Index::from(atom.clone());
            let varies = self.index_variation(&term).0;
            if let Atom::Axis { axis, .. } = *atom {
                if Some(axis) == if span == Span::Rows { rows.axis } else { columns.axis } {
                    access.lane_stride = *scale;
                } else if Some(axis) == rows.axis {
                    access.row_stride = *scale;
                }
                access.strides.push((axis, *scale));
            } else if varies == Span::Scalar {
                access.fixed = access.fixed + term * *scale;
            } else {
                let by_row = varies == Span::Rows && span != Span::Rows;
                let table = if by_row { &mut access.by_row } else { &mut access.by_lane };
                let mut sum = self.atom(atom);
                if *scale != 1 {
                    sum = self.with_constant(BinaryOp::Multiply, sum, *scale);
                }
                *table = Some(table.map_or(sum, |before| self.add(before, sum)));
            }
        }
        access
    }

    fn atom(&mut self, atom: &Atom) -> SlotId {
        let (op, dividend, divisor) = match atom {
            Atom::Axis { .. } => return self.index(&atom.clone().into()),
            Atom::Value { value, .. } => return self.of(*value),
            Atom::Div(dividend, divisor) => (BinaryOp::Divide, dividend, *divisor),
            Atom::Mod(dividend, divisor) => (BinaryOp::Remainder, dividend, *divisor),
        };
        let (is_narrow, dividend) = (dividend.fits_i32(), self.index(dividend));
        // A dividend is never negative, so a power of two needs no division.
        match (op, (divisor as u64).is_power_of_two()) {
            (BinaryOp::Divide, true) => {
                self.with_constant(BinaryOp::ShiftRight, dividend, divisor.ilog2().into())
            }
            (_, true) => self.with_constant(BinaryOp::And, dividend, divisor - 1),
            _ if is_narrow && let Some((factor, shift)) = reciprocal(divisor) => {
                let product = self.with_constant(BinaryOp::Multiply, dividend, factor);
                let quotient = self.with_constant(BinaryOp::ShiftRight, product, shift);
                if op == BinaryOp::Divide {
                    return quotient;
                }
                let taken = self.with_constant(BinaryOp::Multiply, quotient, -divisor);
                self.add(dividend, taken)
            }
            _ => self.with_constant(op, dividend, divisor),
        }
    }

    /// The index as an `s64` slot.
    pub(super) fn index(&mut self, index: &Index) -> SlotId {
        let split = self.access(index, Span::Full);
        let linear = split.strides.iter().fold(split.fixed.clone(), |sum, &(axis, stride)| {
            sum + Index::axis(axis, self.kernel.axes[axis].extent) * stride
        });
        let (span, axes) = self.index_variation(&linear);
        let strided = self.access(&linear, span);
        let ramp = self.emit(DType::S64.bytes(), (span, axes), Step::Ramp(strided));
        split.tables().fold(ramp, |sum, table| self.add(sum, table))
    }

    fn add(&mut self, a: SlotId, b: SlotId) -> SlotId {
        self.apply(Operation::Binary(BinaryOp::Add, DType::S64), DType::S64, [a, b])
    }

    /// Unsigned arithmetic serves, and is the faster: only a multiplier can be negative.
    fn with_constant(&mut self, op: BinaryOp, a: SlotId, constant: i64) -> SlotId {
        let b = self.constant(DType::U64, constant as u64);
        self.apply(Operation::Binary(op, DType::U64), DType::U64, [a, b])
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_reciprocal_divides_exactly_on_both_sides_of_the_last_multiples() {
        let (mut rng, top) = (fastrand::Rng::with_seed(1), i64::from(i32::MAX));
        for divisor in (3..2000).chain([top, top + 2]).chain((0..2000).map(|_| rng.i64(3..top))) {
            let (factor, shift) = super::reciprocal(divisor).unwrap();
            let last = top - top % divisor;
            for n in [0, divisor - 1, divisor, last - 1, last, top].map(|n| n.clamp(0, top)) {
                assert_eq!((n * factor) >> shift, n / divisor, "{n} / {divisor}");
            }
        }
    }
}
