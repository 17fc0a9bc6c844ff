//! Nodes with operators, so that an algorithm reads as its formulas.
//!
//! Elementwise ops broadcast, and a number takes the type of the tensor beside it. After an error,
//! which [`build`] returns, every extent reads as 1.

use rexla_ir::graph::{Axes, Builder, Padding};
use rexla_ir::{
    BinaryOp, CompareOp, DType, Dims, Literal, NodeId, Number, Op, ReduceOp, TensorType, UnaryOp,
};

use crate::rewrite::Result;
use crate::scope::Scope;

#[derive(Clone, Copy)]
pub(super) struct Tensor<'s> {
    pub scope: &'s Scope,
    id: NodeId,
}

pub(super) enum Operand<'s> {
    Tensor(Tensor<'s>),
    Number(Number),
}

/// Adds the nodes that `body` makes of `args`, which are not empty, and returns its results.
pub(super) fn build(
    builder: &mut Builder,
    args: &[NodeId],
    body: impl for<'s> FnOnce(&[Tensor<'s>]) -> Vec<Tensor<'s>>,
) -> Result<Vec<NodeId>> {
    Scope::write(builder, |scope| {
        let args: Vec<_> = args.iter().map(|&id| Tensor { scope, id }).collect();
        body(&args).iter().map(|result| result.id).collect()
    })
}

/// A loop of `iterations` iterations. `body` gets the iteration's number, an `s64` scalar, and the
/// state.
pub(super) fn repeat<'s, const N: usize>(
    iterations: i64,
    state: [Tensor<'s>; N],
    body: impl for<'t> FnOnce(Tensor<'t>, [Tensor<'t>; N]) -> [Tensor<'t>; N],
) -> [Tensor<'s>; N] {
    if iterations == 0 {
        return state;
    }
    let scope = state[0].scope;
    let results = scope.attempt(|builder| {
        builder.repeat(iterations, &state.map(|tensor| tensor.id), |builder, iteration, state| {
            build(builder, &[&[iteration], state].concat(), |args| {
                body(args[0], std::array::from_fn(|at| args[1 + at])).into()
            })
        })
    });
    results.map_or(state, |ids| std::array::from_fn(|at| Tensor { scope, id: ids[at] }))
}

impl Scope {
    pub(super) fn iota(&self, dtype: DType, dims: &[i64], axis: usize) -> Tensor<'_> {
        self.add(Op::Iota { ty: TensorType::new(dtype, dims), axis }, &[])
    }

    pub(super) fn fill(&self, dtype: DType, dims: &[i64], number: Number) -> Tensor<'_> {
        self.node(|builder| builder.fill(&TensorType::new(dtype, dims), number))
    }

    pub(super) fn add(&self, op: Op, args: &[Tensor]) -> Tensor<'_> {
        let args: Vec<_> = args.iter().map(|arg| arg.id).collect();
        self.node(|builder| builder.add(op, &args))
    }

    fn node(&self, make: impl FnOnce(&mut Builder) -> Result<NodeId>) -> Tensor<'_> {
        Tensor { scope: self, id: self.node_id(make) }
    }
}

impl<'s> Tensor<'s> {
    pub fn dtype(self) -> DType {
        self.scope.dtype(self.id)
    }

    /// The first `N` extents.
    pub fn dims<const N: usize>(self) -> [i64; N] {
        let dims = self.scope.attempt(|builder| Ok(builder.ty(self.id).dims.clone()));
        dims.map_or([1; N], |dims| std::array::from_fn(|axis| dims[axis]))
    }

    pub fn convert(self, dtype: DType) -> Self {
        self.scope.node(|builder| builder.convert(self.id, dtype))
    }

    pub fn reshape(self, dims: &[i64]) -> Self {
        self.scope.node(|builder| builder.reshape(self.id, dims))
    }

    pub fn broadcast(self, dims: &[i64]) -> Self {
        self.scope.node(|builder| builder.broadcast_to(self.id, dims))
    }

    pub fn slice(self, axis: usize, start: i64, length: i64) -> Self {
        self.scope.node(|builder| builder.slice_along(self.id, axis, start, length))
    }

    /// Puts `low` elements of `value` before those along `axis`, and `high` after them.
    pub fn pad(self, axis: usize, low: i64, high: i64, value: Number) -> Self {
        self.scope.node(|builder| {
            let mut padding = vec![Padding::default(); builder.ty(self.id).rank()];
            padding[axis] = Padding { low, high, interior: 0 };
            let value = builder.scalar_like(self.id, value)?;
            builder.add(Op::Pad(padding), &[self.id, value])
        })
    }

    /// The slice of extent 1 at a clamped position along `axis`.
    pub fn at(self, axis: usize, position: Self) -> Self {
        self.scope.node(|builder| {
            let mut dims = builder.ty(self.id).dims.clone();
            dims[axis] = 1;
            let starts = self.starts(builder, axis, position)?;
            builder.add(Op::DynamicSlice(dims), &[&[self.id], &starts[..]].concat())
        })
    }

    /// The tensor with `part` in the place of [`Self::at`].
    pub fn put(self, axis: usize, position: Self, part: Self) -> Self {
        self.scope.node(|builder| {
            let starts = self.starts(builder, axis, position)?;
            builder.add(Op::UpdateSlice, &[&[self.id, part.id], &starts[..]].concat())
        })
    }

    /// The elements at these clamped positions in row-major order.
    pub fn take(self, positions: Self) -> Self {
        self.scope.node(|builder| {
            let flat = builder.reshape(self.id, &[builder.ty(self.id).elements()])?;
            let dims = [&builder.ty(positions.id).dims[..], &[1]].concat();
            let positions = builder.reshape(positions.id, &dims)?;
            builder.add(Op::Gather(Axes::from_slice(&[0])), &[flat, positions])
        })
    }

    /// Leaves the axis with an extent of 1.
    pub fn reduce(self, op: ReduceOp, axis: usize) -> Self {
        self.scope.node(|builder| {
            let mut dims: Dims = builder.ty(self.id).dims.clone();
            dims[axis] = 1;
            let reduced = builder.reduce(op, self.id, &[axis])?;
            builder.reshape(reduced, &dims)
        })
    }

    /// `a` where this condition holds, and `b` elsewhere.
    pub fn select(self, a: Self, b: impl Into<Operand<'s>>) -> Self {
        let b = a.beside(b);
        self.scope.node(|builder| builder.select(self.id, a.id, b.id))
    }

    pub fn unary(self, op: UnaryOp) -> Self {
        self.scope.add(Op::Unary(op), &[self])
    }

    pub fn binary(self, op: BinaryOp, other: impl Into<Operand<'s>>) -> Self {
        self.elementwise(Op::Binary(op), other)
    }

    pub fn conjugate(self) -> Self {
        self.scope.node(|builder| builder.conjugate(self.id))
    }

    /// Divides by a real tensor, which for a complex one is cheaper and more exact than `/`.
    pub fn over_real(self, divisor: Self) -> Self {
        if !self.dtype().is_complex() {
            return self / divisor;
        }
        self.scope.node(|builder| {
            let parts = builder.split_complex(self.id)?;
            let [real, imaginary] =
                parts.map(|part| builder.binary(BinaryOp::Divide, part, divisor.id));
            builder.join_complex([real?, imaginary?])
        })
    }

    fn elementwise(self, op: Op, other: impl Into<Operand<'s>>) -> Self {
        let other = self.beside(other);
        self.scope.node(|builder| builder.elementwise(op, &[self.id, other.id]))
    }

    fn beside(self, other: impl Into<Operand<'s>>) -> Self {
        match other.into() {
            Operand::Tensor(tensor) => tensor,
            Operand::Number(number) => self.scope.fill(self.dtype(), &[], number),
        }
    }

    fn starts(self, builder: &mut Builder, axis: usize, position: Self) -> Result<Vec<NodeId>> {
        let zero = builder.splat(Literal::int(DType::S64, 0), &[])?;
        let mut starts = vec![zero; builder.ty(self.id).rank()];
        starts[axis] = position.id;
        Ok(starts)
    }
}

impl<'s> From<Tensor<'s>> for Operand<'s> {
    fn from(tensor: Tensor<'s>) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<Number> for Operand<'_> {
    fn from(number: Number) -> Self {
        Self::Number(number)
    }
}

impl From<i64> for Operand<'_> {
    fn from(value: i64) -> Self {
        Self::Number(Number::Int(value.into()))
    }
}

macro_rules! operators {
    ($($operator:ident::$method:ident = $op:ident,)*) => {$(
        impl<'s, T: Into<Operand<'s>>> std::ops::$operator<T> for Tensor<'s> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(BinaryOp::$op, other)
            }
        }
    )*};
}

operators! {
    Add::add = Add,
    Sub::sub = Subtract,
    Mul::mul = Multiply,
    Div::div = Divide,
    Rem::rem = Remainder,
    BitAnd::bitand = And,
    BitOr::bitor = Or,
    BitXor::bitxor = Xor,
}

impl std::ops::Neg for Tensor<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(UnaryOp::Negate)
    }
}

macro_rules! methods {
    ($($method:ident = $op:expr,)*) => {
        impl<'s> Tensor<'s> {$(
            pub fn $method(self, other: impl Into<Operand<'s>>) -> Self {
                self.elementwise($op, other)
            }
        )*}
    };
}

methods! {
    min = Op::Binary(BinaryOp::Min),
    eq = Op::Compare(CompareOp::Equal),
    lt = Op::Compare(CompareOp::Less),
    le = Op::Compare(CompareOp::LessEqual),
    gt = Op::Compare(CompareOp::Greater),
    ge = Op::Compare(CompareOp::GreaterEqual),
}
