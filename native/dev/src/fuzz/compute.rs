//! Random steps that compute: elementwise ops and reductions.
//!
//! Most float sums are fed small integers, which makes them exact in any order. The rest see
//! whatever comes, special values included, and are held to the evaluator's bound.

use rexla_ir::graph::Axes;
use rexla_ir::{BinaryOp, CompareOp, DType, NodeId, Op, ReduceOp, TensorType, UnaryOp};

use super::generator::{Generator, VALID};
use super::movement::MAX_RANK;

/// These lose little of their operands, so a fault before them stays visible.
const PLAIN: &[BinaryOp] = &[BinaryOp::Add, BinaryOp::Subtract, BinaryOp::Multiply];

impl Generator<'_> {
    pub fn elementwise(&mut self, a: NodeId) -> NodeId {
        let ty = self.ty(a);
        match self.dice.rng.u8(..20) {
            0..5 if ty.dtype.is_complex() => {
                let op = self.dice.pick(&[UnaryOp::Negate, UnaryOp::Negate, UnaryOp::Abs]);
                self.add(Op::Unary(op), &[a])
            }
            0..5 => {
                let op = self.dice.pick_where(UnaryOp::ALL, |op| op.accepts(ty.dtype));
                self.add(Op::Unary(op), &[a])
            }
            5..10 => self.combine(PLAIN, a),
            10 if ty.dtype.is_complex() => self.combine(&[BinaryOp::Divide], a),
            11..14 if ty.dtype.is_complex() => self.parts(a),
            10..14 => self.combine(BinaryOp::ALL, a),
            14..17 => {
                let (op, b) = (self.dice.comparison(ty.dtype), self.operand(&ty, false));
                let flag = match self.dice.rng.u8(..5) {
                    0 => return self.add(Op::Compare(op), &[a, b]),
                    1 => self.operand(&ty.with_dtype(DType::U8), false),
                    _ => self.add(Op::Compare(op), &[a, b]),
                };
                let other = self.operand(&ty, false);
                self.add(Op::Select, &[flag, a, other])
            }
            17..19 => {
                let dtype = self.dice.pick(DType::ALL);
                let converted = self.add(Op::Convert(dtype), &[a]);
                if self.dice.chance(40) { self.convert(converted, ty.dtype) } else { converted }
            }
            _ if ty.dtype.is_complex() => self.parts(a),
            _ if ty.dtype.complex().is_some() && self.dice.chance(30) => {
                let imaginary = self.operand(&ty, false);
                self.builder.join_complex([a, imaginary]).expect(VALID)
            }
            _ => {
                let fits = |to: DType| to.bits() == ty.dtype.bits() && !to.is_complex();
                let dtype = self.dice.pick_where(DType::ALL, fits);
                self.add(Op::Bitcast(dtype), &[a])
            }
        }
    }

    /// One part of a complex value, its conjugate, or its interleaved parts after a real op.
    fn parts(&mut self, a: NodeId) -> NodeId {
        match self.dice.rng.usize(..5) {
            part @ 0..2 => self.builder.split_complex(a).expect(VALID)[part],
            2 => self.builder.conjugate(a).expect(VALID),
            _ => {
                let pairs = self.add(Op::Parts, &[a]);
                let other = self.fit(a, &self.ty(pairs));
                let pairs = self.join(PLAIN, pairs, other);
                self.add(Op::FromParts, &[pairs])
            }
        }
    }

    /// A concatenation of equal parts that share their producers, and some work after it.
    pub fn siblings(&mut self, a: NodeId) -> NodeId {
        let mut ty = self.ty(a);
        let (count, axis) =
            (self.dice.pick(&[2, 2, 2, 3, 4, 5]), self.dice.rng.usize(..=ty.rank()));
        if self.room(&ty) < 2 || ty.rank() >= MAX_RANK {
            return self.elementwise(a);
        } else if axis == ty.rank() || self.dice.chance(60) {
            ty.dims.insert(axis, 1);
        }
        let mut shared = vec![a, self.combine(PLAIN, a)];
        for _ in 0..count {
            let [x, y] = [(); 2].map(|()| self.dice.pick(&shared));
            shared.push(if self.dice.chance(60) {
                self.join(PLAIN, x, y)
            } else {
                self.elementwise(x)
            });
            let last = shared.len() - 1;
            shared[last] = self.convert(shared[last], ty.dtype);
        }
        if self.dice.chance(20) {
            self.pool.push(self.dice.pick(&shared));
        }
        let parts: Vec<_> = shared[2..].iter().map(|&part| self.reshape(part, &ty.dims)).collect();
        let mut joined = self.add(Op::Concat(axis), &parts);
        if self.dice.chance(35) {
            joined = self.movement(joined);
        }
        self.epilogue(joined)
    }

    /// One of `ops` on `a` and another value, which may be a constant that invites a rewrite.
    fn combine(&mut self, ops: &[BinaryOp], a: NodeId) -> NodeId {
        let b = if self.dice.chance(20) {
            let value = self.dice.pick(&[0.0, -0.0, 1.0, -1.0, 2.0, 3.0, 0.5, 8.0, f64::INFINITY]);
            self.splat(a, value)
        } else {
            self.operand(&self.ty(a), false)
        };
        self.join(ops, a, b)
    }

    fn join(&mut self, ops: &[BinaryOp], a: NodeId, b: NodeId) -> NodeId {
        let dtype = self.ty(a).dtype;
        let op = self.dice.pick_where(ops, |op| op.accepts(dtype));
        if self.dice.chance(70) { self.binary(op, a, b) } else { self.binary(op, b, a) }
    }

    /// Combines `a` with a value of the pool, so that both reach the result.
    pub fn mix(&mut self, a: NodeId) -> NodeId {
        let b = self.pick();
        let b = self.fit(b, &self.ty(a));
        self.join(PLAIN, a, b)
    }

    pub fn reduce(&mut self, a: NodeId) -> NodeId {
        let axes = self.dice.some_axes(self.ty(a).rank());
        let reduced = self.reduce_over(a, &axes);
        if self.dice.chance(20) {
            let sibling = self.reduce_over(a, &axes);
            return self.join(PLAIN, reduced, sibling);
        }
        reduced
    }

    fn reduce_over(&mut self, a: NodeId, axes: &Axes) -> NodeId {
        let (op, terms) = self.reduction(a);
        self.add(Op::Reduce(op, axes.clone()), &[terms])
    }

    /// An operation that the type of `a` has, and terms on which it is mostly exact.
    pub fn reduction(&mut self, a: NodeId) -> (ReduceOp, NodeId) {
        let dtype = self.ty(a).dtype;
        let op = match self.dice.chance(35) {
            true => ReduceOp::Sum,
            false => self.dice.pick_where(ReduceOp::ALL, |op| op.combiner().accepts(dtype)),
        };
        let terms = match op {
            ReduceOp::Sum if self.dice.chance(85) => self.tame(a),
            ReduceOp::Product if dtype.is_complex() || self.dice.chance(85) => self.factors(a),
            _ => a,
        };
        (op, terms)
    }

    /// Values whose long products neither vanish nor overflow: odd integers, ±1, or i and -1.
    fn factors(&mut self, a: NodeId) -> NodeId {
        let dtype = self.ty(a).dtype;
        let real = self.convert(a, dtype.real());
        let [zero, one, minus] = [0.0, 1.0, -1.0].map(|value| self.splat(real, value));
        if dtype.is_int() {
            return self.binary(BinaryOp::Or, a, one);
        }
        let flag = self.add(Op::Compare(CompareOp::Less), &[real, one]);
        if dtype.is_float() {
            return self.add(Op::Select, &[flag, minus, one]);
        }
        let parts = [[minus, zero], [zero, one]].map(|[x, y]| self.add(Op::Select, &[flag, x, y]));
        self.builder.join_complex(parts).expect(VALID)
    }

    /// Reductions that are broadcast back, as in softmax and the norms.
    pub fn normalize(&mut self, mut a: NodeId) -> NodeId {
        let ty = self.ty(a);
        let mut axes = self.dice.some_axes(ty.rank());
        if ty.dtype.is_float() && self.dice.chance(20) {
            return self.softmax(a, &axes);
        }
        for _ in 0..self.dice.rng.u8(1..4) {
            let mut reduced = self.reduce_over(a, &axes);
            if self.dice.chance(30) {
                reduced = self.combine(PLAIN, reduced);
            }
            if self.dice.chance(25) {
                self.pool.push(reduced);
            }
            let spread = self.spread(reduced, &ty, &axes);
            a = self.join(PLAIN, a, spread);
            if self.dice.chance(15) {
                axes = self.dice.some_axes(ty.rank());
            }
        }
        a
    }

    /// Broadcasts a reduction over `axes` back to `ty`, directly or through axes of one element.
    pub(super) fn spread(&mut self, mut reduced: NodeId, ty: &TensorType, axes: &Axes) -> NodeId {
        let mut kept: Axes = (0..ty.rank()).filter(|axis| !axes.contains(axis)).collect();
        if self.dice.chance(50) {
            let mut dims = ty.dims.clone();
            axes.iter().for_each(|&axis| dims[axis] = 1);
            (reduced, kept) = (self.reshape(reduced, &dims), (0..ty.rank()).collect());
        }
        self.add(Op::Broadcast { dims: ty.dims.clone(), axes: kept }, &[reduced])
    }

    pub(super) fn epilogue(&mut self, product: NodeId) -> NodeId {
        if self.dice.chance(15) {
            self.pool.push(product);
        }
        (0..self.dice.rng.u8(..3)).fold(product, |value, _| self.elementwise(value))
    }
}
