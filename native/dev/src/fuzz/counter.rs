//! Loop counters, in the forms that a compiler may recognise and in some that only look like them.

use std::ops::RangeInclusive;

use rexla_ir::{BinaryOp, CompareOp, DType, Literal};

use super::dice::Dice;
use crate::scalar;

/// `for (i = start; i test limit; i = i advance step)`.
pub(super) struct Counter {
    pub start: Literal,
    pub test: CompareOp,
    pub limit: Literal,
    pub advance: BinaryOp,
    pub step: Literal,
    /// Whether each iteration also takes the step from the limit.
    pub limit_moves: bool,
    limit_first: bool,
    step_first: bool,
}

impl Counter {
    /// One that ends after so many iterations, perhaps only because it wraps.
    pub fn new(dice: &mut Dice, iterations: RangeInclusive<usize>) -> Self {
        let most = *iterations.end();
        use BinaryOp::{Add, Multiply, Subtract};
        loop {
            let dtype = if dice.chance(40) { DType::S32 } else { dice.pick(DType::ALL).real() };
            let base = dice.pick(&[0, 0, 0, 0, 124, 252, i32::MAX as i64 - 3, i64::MAX - 50]);
            let counter = Self {
                start: Literal::int(dtype, base + dice.pick(&[0, 0, 0, 1, 3, -2])),
                test: if dice.chance(30) { CompareOp::Less } else { dice.pick(CompareOp::ALL) },
                limit: Literal::int(dtype, base + dice.rng.i64(-3..=most as i64)),
                advance: dice.pick(&[Add, Add, Add, Subtract, Subtract, Multiply]),
                step: Literal::int(dtype, dice.pick(&[1, 1, 1, 1, 2, 3, -1, -2])),
                limit_moves: dice.chance(6),
                limit_first: dice.chance(35),
                step_first: dice.chance(35),
            };
            if counter.iterations(most).is_some_and(|count| iterations.contains(&count)) {
                return counter;
            }
        }
    }

    /// The operands of the test, in order.
    pub fn compared<T>(&self, i: T, limit: T) -> [T; 2] {
        if self.limit_first { [limit, i] } else { [i, limit] }
    }

    /// The operands of the advance, in order.
    pub fn advanced<T>(&self, i: T, step: T) -> [T; 2] {
        if self.step_first { [step, i] } else { [i, step] }
    }

    fn iterations(&self, most: usize) -> Option<usize> {
        let (mut i, mut limit) = (self.start, self.limit);
        (0..=most).find(|_| {
            let ([a, b], [c, d]) = (self.compared(i, limit), self.advanced(i, self.step));
            i = scalar::binary(self.advance, c, d);
            if self.limit_moves {
                limit = scalar::binary(BinaryOp::Subtract, limit, self.step);
            }
            scalar::compare(self.test, a, b).bits == 0
        })
    }
}
