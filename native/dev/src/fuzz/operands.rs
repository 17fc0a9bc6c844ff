//! Finds or makes a value of a wanted type: from the pool, as a new input, or by reworking another.

use rexla_ir::graph::Axes;
use rexla_ir::{BinaryOp, DType, Dims, Literal, NodeId, Number, Op, TensorType};

use super::generator::{Generator, VALID};
use crate::Tensor;
use crate::data::{self, Values};

impl Generator<'_> {
    /// A value of the type `ty`, which with `small` holds small integers.
    pub fn operand(&mut self, ty: &TensorType, small: bool) -> NodeId {
        let fits = |id: &NodeId| self.builder.ty(*id).dims == ty.dims;
        let alike: Vec<_> = self.pool.iter().copied().filter(fits).collect();
        let reworks = if self.inputs.is_some() { 15 } else { 60 };
        let id = if !alike.is_empty() && self.dice.chance(45) {
            let id = self.dice.pick(&alike);
            self.convert(id, ty.dtype)
        } else if !self.pool.is_empty() && self.dice.chance(reworks) {
            let id = self.dice.pick(&self.pool);
            self.fit(id, ty)
        } else {
            self.laid_out(ty, small)
        };
        if small { self.tame(id) } else { id }
    }

    /// A new source, seen as it is or through a broadcast, a transpose or a conversion.
    fn laid_out(&mut self, ty: &TensorType, small: bool) -> NodeId {
        match self.dice.rng.u8(..10) {
            0..3 => {
                let count = self.dice.rng.usize(..ty.rank().max(1));
                let axes = self.dice.axes(count, ty.rank());
                let dims = axes.iter().map(|&axis| ty.dims[axis]).collect();
                let id = self.source(&TensorType { dtype: ty.dtype, dims }, small);
                self.add(Op::Broadcast { dims: ty.dims.clone(), axes }, &[id])
            }
            3..5 => {
                let axes = self.dice.permutation(ty.rank());
                let mut stored = ty.clone();
                axes.iter().zip(&ty.dims).for_each(|(&axis, &dim)| stored.dims[axis] = dim);
                let id = self.source(&stored, small);
                self.add(Op::Transpose(axes), &[id])
            }
            5 => {
                let stored = ty.with_dtype(self.dice.pick(DType::ALL));
                let id = self.source(&stored, small);
                self.convert(id, ty.dtype)
            }
            _ => self.source(ty, small),
        }
    }

    /// A new input, constant or iota.
    pub fn source(&mut self, ty: &TensorType, small: bool) -> NodeId {
        if ty.rank() > 0 && self.dice.chance(8) {
            let axis = self.dice.rng.usize(..ty.rank());
            return self.add(Op::Iota { ty: ty.clone(), axis }, &[]);
        }
        let kinds = [Values::Small, Values::Ordinary, Values::Special];
        let values = if small { Values::Small } else { self.dice.pick(&kinds) };
        let tensor = data::tensor(&mut self.dice.rng, ty, values);
        let constant = self.dice.chance(if ty.rank() == 0 { 55 } else { 8 });
        let id = self.holding(tensor, constant);
        if values == Values::Small {
            self.small.insert(id);
        }
        self.pool.insert(0, id);
        id
    }

    /// An input with this value, or a constant if that is asked for or this is not the entry.
    pub fn holding(&mut self, tensor: Tensor, constant: bool) -> NodeId {
        match &mut self.inputs {
            Some(inputs) if !constant => {
                let id = self.builder.parameter(tensor.ty.clone()).expect(VALID);
                inputs.push(tensor);
                id
            }
            _ => self.add(Op::Const(tensor.ty.clone(), tensor.to_bytes().into()), &[]),
        }
    }

    /// `value` everywhere, in the type of `like`.
    pub fn splat(&mut self, like: NodeId, value: f64) -> NodeId {
        let ty = self.ty(like);
        self.builder.fill(&ty, Number::Float(value)).expect(VALID)
    }

    /// Integers from 0 to `last`, with some beyond each end and some at the limits of their type.
    pub fn indices(&mut self, dims: &[i64], last: i64) -> NodeId {
        let ty = TensorType::new(self.dice.int_dtype(), dims);
        let is_like = |id: &NodeId| {
            let found = self.builder.ty(*id);
            found.dims[..] == *dims && found.dtype.is_int()
        };
        let alike: Vec<_> = self.pool.iter().copied().filter(is_like).collect();
        if !alike.is_empty() && self.dice.chance(50) {
            return self.dice.pick(&alike);
        } else if self.dice.chance(15) {
            return self.operand(&ty, false);
        }
        let edges = data::edges(ty.dtype);
        let tensor = Tensor::from_fn(&ty, |_| match self.dice.chance(15) {
            true => self.dice.pick(&edges),
            false => Literal::int(ty.dtype, self.dice.rng.i64(-1..=last + 1)),
        });
        let constant = self.dice.chance(25);
        self.holding(tensor, constant)
    }

    /// Turns floats into small integers that still depend on them, so that their sums are exact.
    pub fn tame(&mut self, id: NodeId) -> NodeId {
        let dtype = self.ty(id).dtype;
        if dtype.is_int() || self.small.contains(&id) {
            return id;
        } else if dtype.is_complex() {
            let pairs = self.add(Op::Parts, &[id]);
            let pairs = self.tame(pairs);
            return self.add(Op::FromParts, &[pairs]);
        }
        let scale = self.splat(id, 16.0);
        let scaled = self.binary(BinaryOp::Multiply, id, scale);
        let whole = self.convert(scaled, DType::S32);
        let modulus = self.splat(whole, 5.0);
        let rest = self.binary(BinaryOp::Remainder, whole, modulus);
        self.small.insert(rest);
        self.convert(rest, dtype)
    }

    /// Any value as one of the type `ty`: its elements are repeated or cut short.
    pub fn fit(&mut self, id: NodeId, ty: &TensorType) -> NodeId {
        let mut id = self.convert(id, ty.dtype);
        let (found, wanted) = (self.ty(id).elements(), ty.elements());
        let copies = (wanted + found - 1) / found;
        if copies > 1 {
            let flat = self.reshape(id, &[found]);
            let (dims, axis) = self.dice.pick(&[([copies, found], 1), ([found, copies], 0)]);
            let op = Op::Broadcast { dims: dims[..].into(), axes: Axes::from_slice(&[axis]) };
            id = self.add(op, &[flat]);
        }
        if found * copies > wanted {
            let flat = self.reshape(id, &[found * copies]);
            let start = self.dice.rng.i64(0..=found * copies - wanted);
            let [starts, dims, strides] = [start, wanted, 1].map(|x| Dims::from_elem(x, 1));
            id = self.add(Op::Slice { starts, dims, strides }, &[flat]);
        }
        self.reshape(id, &ty.dims)
    }
}
