//! Reductions with the caller's own function, which need not be associative.
//!
//! Each result starts from the initial value and takes its elements one by one in row-major order,
//! as `function(element, accumulator, extra...)`. Reducing axes is the case of a window that spans
//! them. The loop slices the operand, so the windows are never stored.

use super::{Attributes, coordinates};
use crate::error::{Result, ensure};
use crate::graph::Builder;
use crate::{BinaryOp, Dims, Graph, NodeId, Op, TensorType};

struct Window {
    sizes: Dims,
    strides: Dims,
    dilations: Dims,
}

/// The operands are the tensor, the initial value, and the function's extra arguments.
pub(super) fn reduce(
    builder: &mut Builder,
    args: &[NodeId],
    attributes: &mut Attributes,
) -> Result<NodeId> {
    let ty = builder.ty(args[0]).clone();
    let ones = Dims::from_elem(1, ty.rank());
    let mut window = Window { sizes: ones.clone(), strides: ones.clone(), dilations: ones };
    let axes = attributes.axes_or("axes", 0..ty.rank())?;
    for &axis in &axes {
        ensure!(axis < ty.rank(), "{ty} has no axis {axis}");
        window.sizes[axis] = ty.dims[axis];
    }
    let results = fold(builder, args, &window, attributes)?;
    let kept = (0..ty.rank()).filter(|axis| !axes.contains(axis));
    builder.reshape(results, &kept.map(|axis| ty.dims[axis]).collect::<Dims>())
}

/// The operands are those of [`reduce`].
pub(super) fn window_reduce(
    builder: &mut Builder,
    args: &[NodeId],
    attributes: &mut Attributes,
) -> Result<NodeId> {
    let rank = builder.ty(args[0]).rank();
    let window = Window {
        sizes: attributes.dims("sizes")?,
        strides: attributes.dims_or("strides", 1, rank)?,
        dilations: attributes.dims_or("dilations", 1, rank)?,
    };
    fold(builder, args, &window, attributes)
}

fn fold(
    builder: &mut Builder,
    args: &[NodeId],
    window: &Window,
    attributes: &mut Attributes,
) -> Result<NodeId> {
    let id = attributes.graph("function")?;
    let mut takes = builder.graph().types(args);
    (takes[0].dims, takes[1].dims) = Default::default();
    ensure!(*builder.ty(args[1]) == takes[1], "the initial value must be a scalar");
    builder.check_signature("function", id, &takes.iter().collect::<Vec<_>>(), &[&takes[1]])?;
    let function = builder.copy_of(id)?;

    // This node only checks the window and counts its places.
    let Window { sizes, strides, dilations } = window;
    let op =
        Op::Window { dims: sizes.clone(), strides: strides.clone(), dilations: dilations.clone() };
    let windows = builder.add(op, &args[..1])?;
    let places = Dims::from_slice(&builder.ty(windows).dims[..sizes.len()]);

    let mut state = args.to_vec();
    state[1] = builder.broadcast_to(args[1], &places)?;
    if is_elementwise(&function) {
        return sweep(builder, &function, window, &state);
    }
    let one_by_one =
        builder.repeat(places.iter().product(), &state, |builder, iteration, state| {
            let place = coordinates(builder, iteration, &places)?;
            let starts = scaled(builder, &place, strides)?;
            let part = Op::DynamicSlice(spans(sizes, dilations));
            let one = Dims::from_elem(1, places.len());
            let mut inner = state.to_vec();
            inner[0] = builder.add(part, &[&state[..1], &starts].concat())?;
            inner[1] =
                builder.add(Op::DynamicSlice(one.clone()), &[&state[1..2], &place].concat())?;
            inner[1] = builder.reshape(inner[1], &[])?;
            let result = sweep(builder, &function, window, &inner)?;
            let result = builder.reshape(result, &one)?;
            let mut next = state.to_vec();
            next[1] = builder.add(Op::UpdateSlice, &[&[state[1], result], &place[..]].concat())?;
            Ok(next)
        })?;
    Ok(one_by_one[1])
}

/// One iteration for each element of the window, over all the accumulators in `state[1]` at once. A
/// scalar there stands for a single place.
fn sweep(
    builder: &mut Builder,
    function: &Graph,
    window: &Window,
    state: &[NodeId],
) -> Result<NodeId> {
    let Window { sizes, strides, dilations } = window;
    let dims = builder.ty(state[1]).dims.clone();
    let places = if dims.is_empty() { Dims::from_elem(1, sizes.len()) } else { dims.clone() };
    let last = builder.repeat(sizes.iter().product(), state, |builder, iteration, state| {
        let offset = coordinates(builder, iteration, sizes)?;
        let starts = scaled(builder, &offset, dilations)?;
        let part = Op::DynamicSlice(spans(&places, strides));
        let part = builder.add(part, &[&state[..1], &starts].concat())?;
        let starts = Dims::from_elem(0, sizes.len());
        let spaced = Op::Slice { starts, dims: places.clone(), strides: strides.clone() };
        let elements = builder.add(spaced, &[part])?;
        let args = [&[builder.reshape(elements, &dims)?], &state[1..]].concat();
        let result = apply(builder, function, &args)?;
        let mut next = state.to_vec();
        next[1] = builder.broadcast_to(result, &dims)?;
        Ok(next)
    })?;
    Ok(last[1])
}

/// Whether the function may be given tensors for its two scalars.
fn is_elementwise(function: &Graph) -> bool {
    let live = function.live_nodes();
    let mut varies = vec![false; function.node_count()];
    let scalar = |ty: &TensorType| ty.rank() == 0;
    !function.has_effects()
        && function.nodes().filter(|(id, _)| live[id.index()]).all(|(id, node)| {
            let derived = node.args.iter().any(|arg| varies[arg.index()]);
            varies[id.index()] = derived || matches!(node.op, Op::Parameter(0 | 1));
            !derived || (node.op.is_elementwise() && scalar(&node.ty))
        })
}

/// Copies the function into the open graph. Its elementwise ops broadcast.
fn apply(builder: &mut Builder, function: &Graph, args: &[NodeId]) -> Result<NodeId> {
    let live = function.live_nodes();
    let mut copies = vec![args[0]; function.node_count()];
    for (id, node) in function.nodes().filter(|(id, _)| live[id.index()]) {
        let operands: Vec<_> = node.args.iter().map(|arg| copies[arg.index()]).collect();
        copies[id.index()] = match node.op {
            Op::Parameter(at) => args[at],
            _ if node.op.is_elementwise() => builder.elementwise(node.op.clone(), &operands)?,
            _ => builder.add(node.op.clone(), &operands)?,
        };
    }
    Ok(copies[function.outputs()[0].index()])
}

fn scaled(builder: &mut Builder, at: &[NodeId], steps: &[i64]) -> Result<Vec<NodeId>> {
    let scale = |(&at, &step): (&NodeId, &i64)| builder.binary_int(BinaryOp::Multiply, at, step);
    at.iter().zip(steps).map(scale).collect()
}

/// The extents that `counts` elements cover when they lie `steps` apart.
fn spans(counts: &[i64], steps: &[i64]) -> Dims {
    counts.iter().zip(steps).map(|(count, step)| (count - 1) * step + 1).collect()
}
