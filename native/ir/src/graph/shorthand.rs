//! Short ways to add the nodes that lowerings need most. Elementwise ones broadcast, and those that
//! would change nothing add nothing.

use smallvec::SmallVec;

use super::{Axes, Builder, NodeId, Op};
use crate::error::Result;
use crate::{BinaryOp, CompareOp, DType, Dims, Literal, Number, ReduceOp, TensorType, UnaryOp};

impl Builder {
    /// A tensor of the extents `dims` that holds `literal` everywhere.
    pub fn splat(&mut self, literal: Literal, dims: &[i64]) -> Result<NodeId> {
        let op = Op::Const(TensorType::scalar(literal.dtype), literal.to_bytes()[..].into());
        let scalar = self.add(op, &[])?;
        self.broadcast_to(scalar, dims)
    }

    /// A tensor of any type, complex too, that holds `number` everywhere.
    pub fn fill(&mut self, ty: &TensorType, number: Number) -> Result<NodeId> {
        let real = self.splat(Literal::new(ty.dtype, number), &[])?;
        let scalar = self.convert(real, ty.dtype)?;
        self.broadcast_to(scalar, &ty.dims)
    }

    /// A scalar of the element type of `like`.
    pub fn scalar_like(&mut self, like: NodeId, number: Number) -> Result<NodeId> {
        self.fill(&TensorType::scalar(self.ty(like).dtype), number)
    }

    /// Positions along `axis`, in the narrowest index type that holds any position in `dims`.
    pub fn positions(&mut self, dims: &[i64], axis: usize) -> Result<NodeId> {
        let elements = dims.iter().fold(1i64, |count, &dim| count.saturating_mul(dim));
        let dtype = if elements <= i32::MAX.into() { DType::S32 } else { DType::S64 };
        self.add(Op::Iota { ty: TensorType::new(dtype, dims), axis }, &[])
    }

    pub fn convert(&mut self, id: NodeId, dtype: DType) -> Result<NodeId> {
        if self.ty(id).dtype == dtype { Ok(id) } else { self.add(Op::Convert(dtype), &[id]) }
    }

    /// A reshape of a reshape is one reshape.
    pub fn reshape(&mut self, id: NodeId, dims: &[i64]) -> Result<NodeId> {
        let node = self.graph().node(id);
        let id = if matches!(node.op, Op::Reshape(_)) { node.args[0] } else { id };
        if self.ty(id).dims[..] == *dims {
            return Ok(id);
        }
        self.add(Op::Reshape(Dims::from_slice(dims)), &[id])
    }

    pub fn transpose(&mut self, id: NodeId, axes: &[usize]) -> Result<NodeId> {
        if axes.iter().copied().eq(0..self.ty(id).rank()) {
            return Ok(id);
        }
        self.add(Op::Transpose(Axes::from_slice(axes)), &[id])
    }

    /// Broadcasts with the last axes aligned.
    pub fn broadcast_to(&mut self, id: NodeId, dims: &[i64]) -> Result<NodeId> {
        let ty = self.ty(id);
        if ty.dims[..] == *dims {
            return Ok(id);
        }
        let axes = (dims.len().saturating_sub(ty.rank())..dims.len()).collect();
        self.add(Op::Broadcast { dims: Dims::from_slice(dims), axes }, &[id])
    }

    /// `length` elements from `start` along `axis`, which the tensor has.
    pub fn slice_along(
        &mut self,
        id: NodeId,
        axis: usize,
        start: i64,
        length: i64,
    ) -> Result<NodeId> {
        let mut dims = self.ty(id).dims.clone();
        let (mut starts, strides) =
            (Dims::from_elem(0, dims.len()), Dims::from_elem(1, dims.len()));
        (starts[axis], dims[axis]) = (start, length);
        self.add(Op::Slice { starts, dims, strides }, &[id])
    }

    /// Adds an elementwise op after broadcasting its operands to common extents.
    pub fn elementwise(&mut self, op: Op, args: &[NodeId]) -> Result<NodeId> {
        let args = self.broadcast_together(args)?;
        self.add(op, &args)
    }

    pub fn unary(&mut self, op: UnaryOp, a: NodeId) -> Result<NodeId> {
        self.add(Op::Unary(op), &[a])
    }

    pub fn binary(&mut self, op: BinaryOp, a: NodeId, b: NodeId) -> Result<NodeId> {
        self.elementwise(Op::Binary(op), &[a, b])
    }

    pub fn compare(&mut self, op: CompareOp, a: NodeId, b: NodeId) -> Result<NodeId> {
        self.elementwise(Op::Compare(op), &[a, b])
    }

    /// `a op b`, for an integer `b`.
    pub fn binary_int(&mut self, op: BinaryOp, a: NodeId, b: i64) -> Result<NodeId> {
        let b = self.scalar_like(a, Number::Int(b.into()))?;
        self.binary(op, a, b)
    }

    /// `a op b`, for an integer `b`.
    pub fn compare_int(&mut self, op: CompareOp, a: NodeId, b: i64) -> Result<NodeId> {
        let b = self.scalar_like(a, Number::Int(b.into()))?;
        self.compare(op, a, b)
    }

    /// Clamps to `0..extent`, in a type that holds both the indices and the extent.
    pub fn clamp_index(&mut self, indices: NodeId, extent: i64) -> Result<NodeId> {
        let dtype = self.ty(indices).dtype.accumulator();
        let dtype = if dtype.int_range().1 >= extent.into() { dtype } else { DType::S64 };
        let wide = self.convert(indices, dtype)?;
        let raised = self.binary_int(BinaryOp::Max, wide, 0)?;
        self.binary_int(BinaryOp::Min, raised, extent - 1)
    }

    /// The position of the coordinates `at` in `dims`.
    pub fn row_major(&mut self, at: &[NodeId], dims: &[i64]) -> Result<NodeId> {
        let Some((&first, rest)) = at.split_first() else {
            return self.splat(Literal::int(DType::S64, 0), &[]);
        };
        rest.iter().zip(&dims[1..]).try_fold(first, |position, (&at, &extent)| {
            let scaled = self.binary_int(BinaryOp::Multiply, position, extent)?;
            self.binary(BinaryOp::Add, scaled, at)
        })
    }

    pub fn select(&mut self, condition: NodeId, a: NodeId, b: NodeId) -> Result<NodeId> {
        self.elementwise(Op::Select, &[condition, a, b])
    }

    pub fn reduce(&mut self, op: ReduceOp, a: NodeId, axes: &[usize]) -> Result<NodeId> {
        self.add(Op::Reduce(op, Axes::from_slice(axes)), &[a])
    }

    /// The real and the imaginary part. A real tensor's imaginary part is 0.
    pub fn split_complex(&mut self, id: NodeId) -> Result<[NodeId; 2]> {
        let ty = self.ty(id).clone();
        if !ty.dtype.is_complex() {
            return Ok([id, self.fill(&ty, Number::Int(0))?]);
        }
        let columns = match self.joined_columns(id) {
            Some(columns) => columns,
            None => {
                let parts = self.add(Op::Parts, &[id])?;
                [
                    self.slice_along(parts, ty.rank(), 0, 1)?,
                    self.slice_along(parts, ty.rank(), 1, 1)?,
                ]
            }
        };
        Ok([self.reshape(columns[0], &ty.dims)?, self.reshape(columns[1], &ty.dims)?])
    }

    /// The two columns of a tensor that `join_complex` made, so that a chain of complex ops never
    /// interleaves its intermediate results.
    pub fn joined_columns(&self, id: NodeId) -> Option<[NodeId; 2]> {
        let node = self.graph().node(id);
        let joined = self.graph().node(*node.args.first().filter(|_| node.op == Op::FromParts)?);
        joined.args[..].try_into().ok().filter(|_| joined.op == Op::Concat(node.ty.rank()))
    }

    /// The complex tensor with these `f32` or `f64` parts.
    pub fn join_complex(&mut self, parts: [NodeId; 2]) -> Result<NodeId> {
        let parts = self.broadcast_together(&parts)?;
        let dims = [&self.ty(parts[0]).dims[..], &[1]].concat();
        let columns = [self.reshape(parts[0], &dims)?, self.reshape(parts[1], &dims)?];
        let joined = self.add(Op::Concat(dims.len() - 1), &columns)?;
        self.add(Op::FromParts, &[joined])
    }

    /// A real tensor is its own conjugate.
    pub fn conjugate(&mut self, id: NodeId) -> Result<NodeId> {
        if !self.ty(id).dtype.is_complex() {
            return Ok(id);
        }
        let [real, imaginary] = self.split_complex(id)?;
        let negated = self.unary(UnaryOp::Negate, imaginary)?;
        self.join_complex([real, negated])
    }

    /// The first `count` results of an op that has several.
    pub fn results(&mut self, id: NodeId, count: usize) -> Result<Vec<NodeId>> {
        (0..count).map(|position| self.add(Op::Result(position), &[id])).collect()
    }

    /// A loop of `iterations` iterations, which the host counts. `body` gets the iteration's
    /// number, an `s64` scalar, and the state, and gives the next state. It is a closed graph: all
    /// it uses must be state.
    pub fn repeat(
        &mut self,
        iterations: i64,
        state: &[NodeId],
        body: impl FnOnce(&mut Self, NodeId, &[NodeId]) -> Result<Vec<NodeId>>,
    ) -> Result<Vec<NodeId>> {
        let initial = [&[self.splat(Literal::int(DType::S64, 0), &[])?], state].concat();
        let types = self.graph().types(&initial);
        let test = self.subgraph(&types, |inner, state| {
            Ok(vec![inner.compare_int(CompareOp::Less, state[0], iterations)?])
        })?;
        let body = self.subgraph(&types, |inner, state| {
            let next = body(inner, state[0], &state[1..])?;
            Ok([vec![inner.binary_int(BinaryOp::Add, state[0], 1)?], next].concat())
        })?;
        let id = self.add(Op::While { test, body }, &initial)?;
        Ok(self.results(id, initial.len())?.split_off(1))
    }

    fn broadcast_together(&mut self, args: &[NodeId]) -> Result<SmallVec<[NodeId; 3]>> {
        let rank = args.iter().map(|&id| self.ty(id).rank()).max().unwrap_or(0);
        let mut dims = Dims::from_elem(1, rank);
        for &id in args {
            for (common, &dim) in dims.iter_mut().rev().zip(self.ty(id).dims.iter().rev()) {
                *common = dim.max(*common);
            }
        }
        args.iter().map(|&id| self.broadcast_to(id, &dims)).collect()
    }
}
