//! The gradient of a max or min pool as a gather. It arrives as a scatter to the position that won each
//! window. Here each element looks at the windows around it instead, and adds those that it won.
//!
//! That is a plain map, which fuses with its consumers, while a scatter makes a GPU sort its positions.
//! The terms add in the order of the windows, as in a scatter on the CPU.

use rexla_ir::graph::{Builder, Padding};
use rexla_ir::{BinaryOp, CompareOp, DType, Dims, Graph, NodeId, Number, Op, ReduceOp};

use crate::Target;
use crate::rewrite::Result;
use crate::simplify::literal;

/// Derived: a window of 3 x 3 x 3 with a stride of 1.
const MAX_COVERING_WINDOWS: i64 = 27;

pub(super) struct PoolGradient {
    /// The position that won each window, or -1.
    winners: NodeId,
    /// Each element's own position.
    positions: NodeId,
    covers: Vec<Cover>,
    terms: i64,
}

/// `args` are those of a scatter that adds. `None` too if the scatter is the faster.
pub(super) fn recognize(graph: &Graph, args: &[NodeId], target: &Target) -> Option<PoolGradient> {
    let behind = |mut id, is_skipped: fn(&Op) -> bool| {
        while is_skipped(&graph.node(id).op) {
            id = graph.node(id).args[0];
        }
        id
    };
    let is_nowhere = |id| literal(graph, id).and_then(|it| it.as_int()) == Some(-1);
    let rows = graph.node(behind(args[1], |op| matches!(op, Op::Reshape(_))));
    let winners = *rows.args.first().filter(|_| rows.op == Op::Convert(DType::S64))?;
    let Op::Reduce(ReduceOp::Max, within) = &graph.node(winners).op else { return None };
    let choice = graph.node(graph.node(winners).args[0]);
    let (Op::Select, &[_, taps, loser]) = (&choice.op, &choice.args[..]) else { return None };
    let Op::Window { dims: sizes, strides, dilations } = &graph.node(taps).op else { return None };
    let padded = graph.node(graph.node(taps).args[0]);
    let (Op::Pad(padding), &[positions, filler]) = (&padded.op, &padded.args[..]) else {
        return None;
    };
    let (flat, ty) =
        (graph.node(behind(positions, |op| matches!(op, Op::Reshape(_)))), graph.ty(positions));
    let is_pool = matches!(flat.op, Op::Iota { .. })
        && flat.ty.rank() == 1
        && ty.dtype == DType::S32
        && ty.elements() <= i32::MAX.into()
        && graph.ty(args[0]).dims[..] == [ty.elements(), 1]
        && within.iter().copied().eq(ty.rank()..2 * ty.rank())
        && padding.iter().all(|pad| pad.interior == 0)
        && is_nowhere(loser)
        && is_nowhere(filler);
    let cover = |axis: usize| {
        let (extent, stride, low) = (ty.dims[axis], strides[axis], padding[axis].low);
        let first = -((sizes[axis] - 1) * dilations[axis] - low).div_euclid(stride);
        let last = (stride - 1 + low).div_euclid(stride);
        Cover { extent, stride: stride.min(extent), first, count: last - first + 1 }
    };
    let covers: Vec<Cover> = is_pool.then(|| (0..ty.rank()).map(cover).collect())?;
    let terms = covers.iter().fold(1i64, |all, cover| all.saturating_mul(cover.count));
    // Measured: on the CPU a scatter is faster unless the windows tile their input.
    let pays = match target.has_routines {
        true => terms == 1 && covers.iter().all(|it| it.extent % it.stride == 0),
        false => terms <= MAX_COVERING_WINDOWS,
    };
    pays.then_some(PoolGradient { winners, positions, covers, terms })
}

impl PoolGradient {
    pub fn gather(&self, builder: &mut Builder, table: NodeId, updates: NodeId) -> Result<NodeId> {
        let &Self { winners, positions, ref covers, terms } = self;
        let [windows, elements] = [winners, positions].map(|id| builder.ty(id).dims.clone());
        let (updates, mut sum) =
            (builder.reshape(updates, &windows)?, builder.reshape(table, &elements)?);
        let nowhere = builder.scalar_like(winners, Number::Int(-1))?;
        let zero = builder.scalar_like(updates, Number::Int(0))?;
        for term in 0..terms {
            let winner = spread(builder, [winners, nowhere], covers, term)?;
            let has_won = builder.compare(CompareOp::Equal, winner, positions)?;
            let addend = spread(builder, [updates, zero], covers, term)?;
            let more = builder.binary(BinaryOp::Add, sum, addend)?;
            sum = builder.select(has_won, more, sum)?;
        }
        builder.reshape(sum, &builder.ty(table).dims.clone())
    }
}

/// Along one axis, the elements from `stride * q` to the next multiple lie in no windows but the
/// `count` from `q + first` on.
struct Cover {
    extent: i64,
    stride: i64,
    first: i64,
    count: i64,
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
