//! The gradient of a max or min pool. In general it is a scatter to the position that won each window.
//! Where few windows cover an element, each element looks at those instead, and adds the ones that it won.
//!
//! That is a plain map, which fuses with its consumers, while a scatter makes a GPU sort its positions.
//! The terms add in the order of the windows, as in a scatter on the CPU.

use rexla_ir::graph::{Axes, Builder, Padding, WindowScatter};
use rexla_ir::syntax::is_extreme;
use rexla_ir::{BinaryOp, CompareOp, DType, Dims, NodeId, Number, Op, ReduceOp};

use super::update::scatter;
use crate::Target;
use crate::rewrite::Result;

/// Derived: a window of 3 x 3 x 3 with a stride of 1.
const MAX_COVERING_WINDOWS: i64 = 27;

pub(super) fn expand(
    builder: &mut Builder,
    spec: &WindowScatter,
    [a, source, initial]: [NodeId; 3],
    target: &Target,
) -> Result<NodeId> {
    let ty = builder.ty(a).clone();
    let flat = builder.positions(&[ty.elements()], 0)?;
    let positions = builder.reshape(flat, &ty.dims)?;
    let winners = winners(builder, spec, a, positions)?;
    let table = builder.broadcast_to(initial, &ty.dims)?;
    let covers: Vec<Cover> =
        (0..ty.rank()).map(|axis| Cover::new(spec, axis, ty.dims[axis])).collect();
    let terms = covers.iter().fold(1i64, |all, cover| all.saturating_mul(cover.count));
    // Measured: on the CPU a scatter is faster unless the windows tile their input.
    let is_map_faster = match target.has_routines {
        true => terms == 1 && covers.iter().all(|it| it.extent % it.stride == 0),
        false => terms <= MAX_COVERING_WINDOWS,
    };
    if !is_map_faster {
        let rows = builder.convert(winners, DType::S64)?;
        return scatter(builder, true, table, ty.elements(), rows, source);
    }
    let dtype = builder.ty(source).dtype;
    let source = builder.convert(source, dtype.accumulator())?;
    let mut sum = builder.convert(table, dtype.accumulator())?;
    let nowhere = builder.scalar_like(winners, Number::Int(-1))?;
    let zero = builder.scalar_like(source, Number::Int(0))?;
    for term in 0..terms {
        let winner = spread(builder, [winners, nowhere], &covers, term)?;
        let has_won = builder.compare(CompareOp::Equal, winner, positions)?;
        let addend = spread(builder, [source, zero], &covers, term)?;
        let more = builder.binary(BinaryOp::Add, sum, addend)?;
        sum = builder.select(has_won, more, sum)?;
    }
    builder.convert(sum, dtype)
}

/// Which of the elements' `positions` won each window. Padding has the position -1, which loses to that
/// of any element and which a scatter drops.
fn winners(
    builder: &mut Builder,
    spec: &WindowScatter,
    a: NodeId,
    positions: NodeId,
) -> Result<NodeId> {
    let WindowScatter { extreme, dims, strides, dilations, padding } = spec.clone();
    let within: Axes = (dims.len()..2 * dims.len()).collect();
    let window = Op::Window { dims, strides, dilations };
    let windows_of = |builder: &mut Builder, tensor, filler| {
        let padded = builder.add(Op::Pad(padding.clone()), &[tensor, filler])?;
        builder.add(window.clone(), &[padded])
    };
    let identity = builder.splat(extreme.identity(builder.ty(a).dtype), &[])?;
    let windows = windows_of(builder, a, identity)?;
    let nowhere = builder.scalar_like(positions, Number::Int(-1))?;
    let positions = windows_of(builder, positions, nowhere)?;
    let is_extreme = is_extreme(builder, extreme, windows, &within)?;
    let candidates = builder.select(is_extreme, positions, nowhere)?;
    builder.reduce(ReduceOp::Max, candidates, &within)
}

/// Along one axis, the elements from `stride * q` to the next multiple lie in no windows but the
/// `count` from `q + first` on.
struct Cover {
    extent: i64,
    stride: i64,
    first: i64,
    count: i64,
}

impl Cover {
    fn new(spec: &WindowScatter, axis: usize, extent: i64) -> Self {
        let (stride, low) = (spec.strides[axis], spec.padding[axis].low);
        let first = -((spec.dims[axis] - 1) * spec.dilations[axis] - low).div_euclid(stride);
        let last = (stride - 1 + low).div_euclid(stride);
        Self { extent, stride: stride.min(extent), first, count: last - first + 1 }
    }
}

/// For each element, the value of one of the windows around it. `term` numbers those in row-major order.
fn spread(
    builder: &mut Builder,
    [values, filler]: [NodeId; 2],
    covers: &[Cover],
    mut term: i64,
) -> Result<NodeId> {
    let groups: Dims = covers.iter().map(|it| (it.extent - 1) / it.stride + 1).collect();
    let mut shifts = vec![Padding::default(); covers.len()];
    for (axis, cover) in covers.iter().enumerate().rev() {
        let windows = builder.ty(values).dims[axis];
        let low = -(cover.first + term % cover.count).clamp(-groups[axis], windows);
        shifts[axis] = Padding { low, high: groups[axis] - windows - low, interior: 0 };
        term /= cover.count;
    }
    let mut spread = builder.add(Op::Pad(shifts), &[values, filler])?;
    for (axis, cover) in covers.iter().enumerate().filter(|(_, it)| it.stride > 1) {
        let mut dims = builder.ty(spread).dims.clone();
        let axes = (0..=dims.len()).filter(|&other| other != axis + 1).collect();
        dims.insert(axis + 1, cover.stride);
        spread = builder.add(Op::Broadcast { dims: dims.clone(), axes }, &[spread])?;
        dims[axis] *= dims.remove(axis + 1);
        spread = builder.reshape(spread, &dims)?;
        spread = builder.slice_along(spread, axis, 0, cover.extent)?;
    }
    Ok(spread)
}
