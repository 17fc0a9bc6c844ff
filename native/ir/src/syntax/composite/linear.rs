//! Linear systems and determinants, of batches of square matrices.
//!
//! Integers and narrow floats are computed in `f32`. A narrow float's result is rounded back to its
//! type, and an integer's stays `f32`.

use super::{Attributes, minors, swap_last};
use crate::error::{Result, bail, ensure};
use crate::graph::Builder;
use crate::{BinaryOp, CompareOp, DType, Dims, NodeId, Number, Op, ReduceOp, Routine, UnaryOp};

/// Up to this order a determinant is written out: one kernel, and exact for small integers. Guessed.
const WRITTEN_OUT: i64 = 3;

/// More than the rounding error of a sum of logarithms in double precision.
const LOG_SLACK: f64 = 1e-9;

pub(super) fn triangular_solve(
    builder: &mut Builder,
    a: NodeId,
    b: NodeId,
    attributes: &mut Attributes,
) -> Result<NodeId> {
    let (lower, right) = (attributes.flag("lower")?, attributes.flag("right")?);
    let (transpose, conjugate) = (attributes.flag("transpose")?, attributes.flag("conjugate")?);
    // `x a = b` is `a^T x^T = b^T`.
    let flip = transpose != right;
    system(builder, a, b, right, |builder, mut a, b| {
        if conjugate {
            a = builder.conjugate(a)?;
        }
        if flip {
            a = transposed(builder, a)?;
        }
        substitute(builder, lower != flip, a, b)
    })
}

pub(super) fn solve(builder: &mut Builder, a: NodeId, b: NodeId) -> Result<NodeId> {
    system(builder, a, b, false, |builder, a, b| {
        let [rows, l, u] = factor(builder, a)?;
        let dims = builder.ty(b).dims.clone();
        let axes = (0..dims.len() - 1).collect();
        let rows = builder.add(Op::Broadcast { dims: dims.clone(), axes }, &[rows])?;
        let permuted = builder.add(Op::TakeAlongAxis(dims.len() - 2), &[b, rows])?;
        let y = substitute(builder, true, l, permuted)?;
        substitute(builder, false, u, y)
    })
}

pub(super) fn determinant(builder: &mut Builder, a: NodeId) -> Result<NodeId> {
    let (n, ty) = (order(builder, a)?, builder.ty(a).clone());
    let a = widen(builder, a)?;
    let determinant = match n {
        ..=WRITTEN_OUT => {
            let wide = double(builder, a)?;
            minors::determinant(builder, wide, wide == a && n > 1)?
        }
        _ => pivot_product(builder, a, n)?,
    };
    let determinant = builder.convert(determinant, builder.ty(a).dtype)?;
    let determinant = builder.reshape(determinant, &ty.dims[..ty.rank() - 2])?;
    narrow(builder, determinant, ty.dtype)
}

/// Hands `solver` the operands as matrices of the working type. `b` is a batch of vectors if it has
/// one axis fewer than `a`; otherwise `by_rows` says that its rows are the right-hand sides.
fn system(
    builder: &mut Builder,
    a: NodeId,
    b: NodeId,
    by_rows: bool,
    solver: impl FnOnce(&mut Builder, NodeId, NodeId) -> Result<NodeId>,
) -> Result<NodeId> {
    order(builder, a)?;
    let (left, right) = (builder.ty(a).clone(), builder.ty(b).clone());
    let vectors = right.rank() + 1 == left.rank();
    let misfit = || format!("{right} is no right-hand side for {left}");
    ensure!(left.dtype == right.dtype && (vectors || right.rank() == left.rank()), "{}", misfit());
    let (a, b) = (widen(builder, a)?, widen(builder, b)?);
    let b = match (vectors, by_rows) {
        (true, _) => builder.reshape(b, &[&right.dims[..], &[1]].concat())?,
        (false, true) => transposed(builder, b)?,
        (false, false) => b,
    };
    let rows = ..left.rank() - 1;
    ensure!(builder.ty(b).dims[rows] == left.dims[rows], "{}", misfit());
    let mut x = solver(builder, a, b)?;
    if by_rows && !vectors {
        x = transposed(builder, x)?;
    }
    let x = builder.reshape(x, &right.dims)?;
    narrow(builder, x, right.dtype)
}

/// The product of the pivots, negated where the rows' permutation has an odd number of inversions.
fn pivot_product(builder: &mut Builder, a: NodeId, n: i64) -> Result<NodeId> {
    let [rows, _, u] = factor(builder, a)?;
    let dims = builder.ty(a).dims.clone();
    let (batch, axis) = (&dims[..dims.len() - 2], dims.len() - 2);
    let flat = builder.reshape(u, &[batch, &[n * n]].concat())?;
    let mut strides = Dims::from_elem(1, axis + 1);
    strides[axis] = n + 1;
    let starts = Dims::from_elem(0, axis + 1);
    let pivots = builder.add(Op::Slice { starts, dims: dims[..=axis].into(), strides }, &[flat])?;
    let product = long_product(builder, pivots, axis)?;

    let down = builder.reshape(rows, &[batch, &[n, 1]].concat())?;
    let across = builder.reshape(rows, &[batch, &[1, n]].concat())?;
    let (i, j) = (builder.positions(&[n, n], 0)?, builder.positions(&[n, n], 1)?);
    let before = builder.compare(CompareOp::Less, i, j)?;
    let above = builder.compare(CompareOp::Greater, down, across)?;
    let inverted = builder.binary(BinaryOp::And, before, above)?;
    let inversions = builder.reduce(ReduceOp::Sum, inverted, &[axis, axis + 1])?;
    let odd = builder.binary_int(BinaryOp::And, inversions, 1)?;
    let negated = builder.unary(UnaryOp::Negate, product)?;
    builder.select(odd, negated, product)
}

/// A product in double precision. Where a partial product leaves the range although no factor does,
/// the result comes from the sum of the logarithms.
fn long_product(builder: &mut Builder, factors: NodeId, axis: usize) -> Result<NodeId> {
    let factors = double(builder, factors)?;
    let dtype = builder.ty(factors).dtype;
    let plain = builder.reduce(ReduceOp::Product, factors, &[axis])?;

    let sizes = builder.unary(UnaryOp::Abs, factors)?;
    let logs = builder.unary(UnaryOp::Log, sizes)?;
    let log = builder.reduce(ReduceOp::Sum, logs, &[axis])?;
    let size = builder.unary(UnaryOp::Exp, log)?;
    let (sizes, size) = (builder.convert(sizes, dtype)?, builder.convert(size, dtype)?);
    let phases = builder.binary(BinaryOp::Divide, factors, sizes)?;
    let phase = builder.reduce(ReduceOp::Product, phases, &[axis])?;
    let from_logs = builder.binary(BinaryOp::Multiply, phase, size)?;

    // A factor of 0 makes the product 0 whatever the others came to, unless one is NaN or infinite.
    let minus_infinity = builder.scalar_like(log, Number::Float(f64::NEG_INFINITY))?;
    let has_zero = builder.compare(CompareOp::Equal, log, minus_infinity)?;
    let from_logs = builder.select(has_zero, size, from_logs)?;

    let plain_size = builder.unary(UnaryOp::Abs, plain)?;
    let plain_log = builder.unary(UnaryOp::Log, plain_size)?;
    let gap = builder.binary(BinaryOp::Subtract, plain_log, log)?;
    let gap = builder.unary(UnaryOp::Abs, gap)?;
    let slack = builder.scalar_like(gap, Number::Float(LOG_SLACK))?;
    let agrees = builder.compare(CompareOp::Less, gap, slack)?;
    let not_finite = builder.compare(CompareOp::NotEqual, from_logs, from_logs)?;
    let keep = builder.binary(BinaryOp::Or, agrees, not_finite)?;
    builder.select(keep, plain, from_logs)
}

fn double(builder: &mut Builder, a: NodeId) -> Result<NodeId> {
    builder.convert(a, if builder.ty(a).dtype.is_complex() { DType::C128 } else { DType::F64 })
}

fn order(builder: &Builder, a: NodeId) -> Result<i64> {
    match builder.ty(a).dims[..] {
        [.., m, n] if m == n => Ok(n),
        _ => bail!("{} is not a square matrix, or a batch of them", builder.ty(a)),
    }
}

fn factor(builder: &mut Builder, a: NodeId) -> Result<[NodeId; 3]> {
    let lu = builder.add(Op::Routine(Routine::Lu), &[a])?;
    let results = builder.results(lu, 3)?;
    Ok([results[0], results[1], results[2]])
}

fn substitute(builder: &mut Builder, lower: bool, a: NodeId, b: NodeId) -> Result<NodeId> {
    builder.add(Op::Routine(Routine::TriangularSolve { lower }), &[a, b])
}

fn transposed(builder: &mut Builder, a: NodeId) -> Result<NodeId> {
    swap_last(builder, a, builder.ty(a).rank() - 2)
}

fn widen(builder: &mut Builder, a: NodeId) -> Result<NodeId> {
    let dtype = builder.ty(a).dtype;
    builder.convert(a, if dtype.is_int() { DType::F32 } else { dtype.accumulator() })
}

fn narrow(builder: &mut Builder, x: NodeId, dtype: DType) -> Result<NodeId> {
    if dtype.is_int() { Ok(x) } else { builder.convert(x, dtype) }
}
