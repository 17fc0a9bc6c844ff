//! Random steps that compute: elementwise ops, reductions, products and convolutions.
//!
//! Most float sums are fed small integers, which makes them exact in any order. The rest see
//! whatever comes, special values included, and are held to the evaluator's bound.

use rexla_ir::graph::{Axes, Conv, Dot};
use rexla_ir::{
    BinaryOp, CompareOp, DType, Dims, NodeId, Op, Precision, ReduceOp, TensorType, UnaryOp,
};

use super::generator::Generator;

/// These lose little of their operands, so a fault before them stays visible.
const PLAIN: &[BinaryOp] = &[BinaryOp::Add, BinaryOp::Subtract, BinaryOp::Multiply];

impl Generator<'_> {
    pub fn elementwise(&mut self, a: NodeId) -> NodeId {
        let ty = self.ty(a);
        match self.dice.rng.u8(..20) {
            0..5 => {
                let op = self.dice.pick_where(UnaryOp::ALL, |op| op.accepts(ty.dtype));
                self.add(Op::Unary(op), &[a])
            }
            5..10 => self.combine(PLAIN, a),
            10..14 => self.combine(BinaryOp::ALL, a),
            14..17 => {
                let (op, b) = (self.dice.pick(CompareOp::ALL), self.operand(&ty, false));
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
            _ => {
                let dtype = self.dice.pick_where(DType::ALL, |to| to.bytes() == ty.dtype.bytes());
                self.add(Op::Bitcast(dtype), &[a])
            }
        }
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

    fn reduce_over(&mut self, mut a: NodeId, axes: &Axes) -> NodeId {
        let op = if self.dice.chance(35) { ReduceOp::Sum } else { self.dice.pick(ReduceOp::ALL) };
        if op == ReduceOp::Sum && self.dice.chance(85) {
            a = self.tame(a);
        } else if op == ReduceOp::Product && self.dice.chance(85) {
            a = self.factors(a);
        }
        self.add(Op::Reduce(op, axes.clone()), &[a])
    }

    /// Values whose long products neither vanish nor overflow: odd integers, or floats of ±1.
    fn factors(&mut self, a: NodeId) -> NodeId {
        let one = self.splat(a, 1.0);
        if !self.ty(a).dtype.is_float() {
            return self.binary(BinaryOp::Or, a, one);
        }
        let (flag, minus) =
            (self.add(Op::Compare(CompareOp::Less), &[a, one]), self.splat(a, -1.0));
        self.add(Op::Select, &[flag, minus, one])
    }

    /// Reductions that are broadcast back, as in softmax and the norms.
    pub fn normalize(&mut self, mut a: NodeId) -> NodeId {
        let ty = self.ty(a);
        let mut axes = self.dice.some_axes(ty.rank());
        if ty.dtype.is_float() && self.dice.chance(20) {
            let greatest = self.add(Op::Reduce(ReduceOp::Max, axes.clone()), &[a]);
            let greatest = self.spread(greatest, &ty, &axes);
            let shifted = self.binary(BinaryOp::Subtract, a, greatest);
            let powers = self.add(Op::Unary(UnaryOp::Exp), &[shifted]);
            let total = self.add(Op::Reduce(ReduceOp::Sum, axes.clone()), &[powers]);
            let total = self.spread(total, &ty, &axes);
            return self.binary(BinaryOp::Divide, powers, total);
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
    fn spread(&mut self, mut reduced: NodeId, ty: &TensorType, axes: &Axes) -> NodeId {
        let mut kept: Axes = (0..ty.rank()).filter(|axis| !axes.contains(axis)).collect();
        if self.dice.chance(50) {
            let mut dims = ty.dims.clone();
            axes.iter().for_each(|&axis| dims[axis] = 1);
            (reduced, kept) = (self.reshape(reduced, &dims), (0..ty.rank()).collect());
        }
        self.add(Op::Broadcast { dims: ty.dims.clone(), axes: kept }, &[reduced])
    }

    /// Whether a product's operands are to be small. Only then may it use a lower precision.
    fn exactness(&mut self) -> (bool, Precision) {
        let small = self.dice.chance(85);
        (small, if small { self.dice.pick(Precision::ALL) } else { Precision::Highest })
    }

    fn epilogue(&mut self, product: NodeId) -> NodeId {
        if self.dice.chance(15) {
            self.pool.push(product);
        }
        (0..self.dice.rng.u8(..3)).fold(product, |value, _| self.elementwise(value))
    }

    pub fn dot(&mut self, a: NodeId) -> NodeId {
        let (small, precision) = self.exactness();
        let a = if small { self.tame(a) } else { a };
        let ty = self.ty(a);
        let shared = self.dice.permutation(ty.rank());
        let contracted = self.dice.pick(&[0, 1, 1, 1, 1, 1, 2, 2]).min(ty.rank());
        let batched = self.dice.pick(&[0, 0, 0, 1, 1, 2]).min(ty.rank() - contracted);
        let shared = &shared[..contracted + batched];
        let extents: Dims = shared.iter().map(|&axis| ty.dims[axis]).collect();

        let depth: i64 = extents[..contracted].iter().product();
        let room = (self.room(&ty) * depth.min(8))
            .min(2 * self.dice.limit / extents.iter().product::<i64>());
        let free = self.dice.pick(&[0, 1, 1, 1, 2]).min((6 + contracted).saturating_sub(ty.rank()));
        let places = self.dice.permutation(shared.len() + free);
        let mut dims = Dims::from_elem(1, places.len());
        let extents = extents.into_iter().chain(self.dice.extents(free, room));
        places.iter().zip(extents).for_each(|(&axis, extent)| dims[axis] = extent);
        let b = self.operand(&TensorType { dtype: ty.dtype, dims }, small);

        let mut sides = [(a, shared), (b, &places[..shared.len()])];
        self.dice.rng.shuffle(&mut sides);
        let contract = sides.map(|(_, axes)| axes[..contracted].into());
        let batch = sides.map(|(_, axes)| axes[contracted..].into());
        let op = Op::Dot(Box::new(Dot { contract, batch, precision }));
        let product = self.add(op, &sides.map(|(id, _)| id));
        self.epilogue(product)
    }

    pub fn conv(&mut self, a: NodeId) -> NodeId {
        let (small, precision) = self.exactness();
        let mut ty = self.ty(a);
        let input = if (2..=5).contains(&ty.rank()) && self.dice.chance(50) {
            if small { self.tame(a) } else { a }
        } else {
            let (batch, channels) =
                (self.dice.pick(&[1, 1, 2, 4]), self.dice.pick(&[1, 2, 3, 4, 6, 17]));
            let rank = self.dice.pick(&[1, 1, 2, 2, 2, 3]);
            let space = self.dice.extents(rank, (self.dice.limit / batch / channels).max(12));
            ty.dims = [batch, channels].into_iter().chain(space).collect();
            self.operand(&ty, small)
        };
        let mut groups = |extent: i64, percent| match self.dice.chance(percent) {
            true => self.dice.pick_where(&[1, 2, 3, 4, extent], |n| extent % n == 0 && n <= 33),
            false => 1,
        };
        let (feature_groups, batch_groups) = (groups(ty.dims[1], 50), groups(ty.dims[0], 25));
        let room =
            (self.room(&ty) * ty.dims[1].min(4) / feature_groups / batch_groups).clamp(1, 33);
        let features = feature_groups * batch_groups * self.dice.extents(1, room)[0];

        let mut dims = Dims::from_slice(&[features, ty.dims[1] / feature_groups]);
        let (mut padding, mut strides, mut kernel_dilations) =
            (Vec::new(), Dims::new(), Dims::new());
        for &extent in &ty.dims[2..] {
            let pad = self.padding(extent, if extent < 12 { 2 * extent + 2 } else { extent + 6 });
            let size = self.dice.pick_where(&[1, 2, 2, 3, 3], |size| size <= pad.apply(extent));
            let fits = |gap| (size - 1) * gap < pad.apply(extent);
            kernel_dilations.push(self.dice.pick_where(&[1, 1, 1, 2, 3], fits));
            strides.push(self.dice.pick(&[1, 1, 2, 3]));
            padding.push(pad);
            dims.push(size);
        }
        let kernel = self.operand(&TensorType { dtype: ty.dtype, dims }, small);
        let spec =
            Conv { strides, padding, kernel_dilations, feature_groups, batch_groups, precision };
        let mut result = self.add(Op::Conv(Box::new(spec)), &[input, kernel]);
        if self.dice.chance(35) {
            let channels_last = [0].into_iter().chain(2..ty.rank()).chain([1]).collect();
            result = self.add(Op::Transpose(channels_last), &[result]);
        }
        self.epilogue(result)
    }
}
