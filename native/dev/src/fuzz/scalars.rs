//! Flags and scalar state, in forms that the host can compute and in some that it only nearly can.

use rexla_ir::{BinaryOp, DType, Literal, NodeId, Op, TensorType, UnaryOp};

use super::generator::Generator;
use crate::Tensor;

impl Generator<'_> {
    pub(super) fn scalar(&mut self, value: Literal, constant: bool) -> NodeId {
        self.holding(Tensor::cycling(&TensorType::scalar(value.dtype), &[value]), constant)
    }

    /// A `u8` scalar, which when true need not be 1. It may be one that has been used before.
    pub(super) fn flag(&mut self) -> NodeId {
        let flag = match self.dice.rng.u8(..100) {
            0..50 if !self.flags.is_empty() => return self.dice.pick(&self.flags),
            0..60 if let Some(a) = self.formula() => {
                let (a, dtype) = (self.reshape(a, &[]), self.ty(a).dtype);
                let (op, b) = (self.dice.comparison(dtype), self.term(dtype));
                self.add(Op::Compare(op), &[a, b])
            }
            0..20 | 60..75 => {
                let value = Literal::int(DType::U8, self.dice.pick(&[0, 0, 0, 1, 2, 128]));
                let constant = self.dice.chance(30);
                self.scalar(value, constant)
            }
            _ => {
                let a = self.pick();
                let ty = TensorType::scalar(self.ty(a).dtype);
                let args = [self.fit(a, &ty), self.operand(&ty, false)];
                let op = self.dice.comparison(ty.dtype);
                self.add(Op::Compare(op), &args)
            }
        };
        self.flags.push(flag);
        flag
    }

    /// A few ops on the graph's parameters of one real element, if it has any.
    pub(super) fn formula(&mut self) -> Option<NodeId> {
        use BinaryOp::{Add, And, Multiply, Remainder, Subtract};
        let first = self.scalar_parameter()?;
        let mut a = self.reshape(first, &[]);
        for _ in 0..self.dice.rng.u8(..3) {
            let dtype = self.ty(a).dtype;
            let b = self.term(dtype);
            a = match self.dice.rng.u8(..10) {
                0 => {
                    let dtype = self.dice.dtype().real();
                    self.convert(a, dtype)
                }
                1 => {
                    let ops = [UnaryOp::Negate, UnaryOp::Abs, UnaryOp::Not, UnaryOp::Sign];
                    let op = self.dice.pick_where(&ops, |op| op.accepts(dtype));
                    self.add(Op::Unary(op), &[a])
                }
                2 => {
                    let (op, other) = (self.dice.comparison(dtype), self.term(dtype));
                    let holds = self.add(Op::Compare(op), &[a, other]);
                    self.add(Op::Select, &[holds, a, b])
                }
                kind => {
                    let common = [Add, And, Multiply, Remainder, Subtract];
                    let ops = if kind < 6 { BinaryOp::ALL } else { &common };
                    let op = self.dice.pick_where(ops, |op| op.accepts(dtype));
                    self.binary(op, a, b)
                }
            };
        }
        Some(a)
    }

    /// A small constant, or a parameter as this type.
    fn term(&mut self, dtype: DType) -> NodeId {
        match self.scalar_parameter() {
            Some(id) if self.dice.chance(30) => self.fit(id, &TensorType::scalar(dtype)),
            _ => {
                let value = Literal::int(dtype, self.dice.rng.i64(-1..=3));
                self.scalar(value, true)
            }
        }
    }

    fn scalar_parameter(&mut self) -> Option<NodeId> {
        let graph = self.builder.graph();
        let fits = |&id: &NodeId| graph.ty(id).elements() == 1 && !graph.ty(id).dtype.is_complex();
        let all: Vec<_> = graph.parameters().iter().copied().filter(fits).collect();
        (!all.is_empty()).then(|| self.dice.pick(&all))
    }
}
