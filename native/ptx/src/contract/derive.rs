//! Rewrites a product, and makes the kernels that run before and after it.
//!
//! Working memory appears as more buffers at the end of the list. Values keep their numbers: one that
//! is no longer needed becomes a constant, which costs nothing.

use rexla_ir::kernel::{Axis, Buffer, Role, Scalar, Skeleton, Store};
use rexla_ir::{Atom, DType, Index, Kernel, Literal, ReduceOp};

use super::{Product, Schedule};
use crate::access::Span;
use crate::index::padded;
use crate::tensor::{LINE_BYTES, Path};

/// The kernel with the `Inner` axis last along which its operands copy best. The compiler's order
/// follows only the largest operand, which in a convolution may be either.
pub fn order_depth(kernel: &Kernel, element: DType) -> Kernel {
    let with_last = |last: usize| {
        let others = (0..kernel.axes.len()).filter(|&axis| axis != last);
        with_axes(kernel, &others.chain([last]).collect::<Vec<_>>())
    };
    let slowness = |kernel: &Kernel| -> i64 {
        let product = Product::new(kernel, 1);
        let feeds = [0, 1].map(|side| product.source(side, element).feed(true));
        // The operand with the longer side is the more worth copying well.
        let steps = feeds.map(|it| 8 / it.lanes * if it.path == Path::Registers { 2 } else { 1 });
        steps[0] * product.sides[0] + steps[1] * product.sides[1]
    };
    let orders = kernel.axes_with(Role::Inner).iter().rev().map(with_last);
    orders.min_by_key(slowness).unwrap_or_else(|| kernel.clone())
}

/// Makes an operand a plain aligned load from working memory, and returns the map that fills that.
/// The operand must vary along its side and along the depth, so that nothing else uses it.
pub fn pack(kernel: &mut Kernel, side: usize, schedule: &Schedule) -> Kernel {
    let source = Product::new(kernel, 1).source(side, schedule.element);
    let (value, dtype) = (source.value, schedule.element);
    let [across, along] = schedule.feeds[side].major.orient(source.spans);
    let (batch, unit) = (Span::of(kernel, Role::Outer), LINE_BYTES / dtype.bytes() as i64);
    let pitch = padded(along.extent(), unit);
    let index = (position(&batch) * across.extent() + position(&across)) * pitch + position(&along);
    let buffer = kernel.buffers.len();
    let elements = batch.extent() * across.extent() * pitch;

    let mut map = kernel.clone();
    map.buffers.push(Buffer { dtype, elements, written: true });
    map.stores = vec![Store { buffer, index: index.clone(), value }];
    forget_unused(&mut map);
    let mut map = with_axes(&map, &[batch.axes, across.axes, along.axes].concat());
    map.axes.iter_mut().for_each(|axis| axis.role = Role::Outer);
    map.skeleton = Skeleton::Map;

    kernel.buffers.push(Buffer { dtype, elements, written: false });
    kernel.values[value.index()].scalar = Scalar::Load { buffer, index, bounds: Vec::new() };
    forget_unused(kernel);
    map
}

/// Gives the product a first axis of `parts`, and has it store bare sums to working memory. Returns
/// the reduction that adds them and runs the epilogue. An operand must vary along the depth.
pub fn split(kernel: &mut Kernel, parts: i64) -> Kernel {
    let product = Product::new(kernel, 1);
    let (dot, dtype, results) = (product.dot, product.accumulator(), product.results());
    let spare = product.operands[usize::from(!product.varies(0, Role::Inner))];
    let (buffer, part) = (kernel.buffers.len(), kernel.axes.len());
    let outer =
        Span::new(kernel, (0..part).filter(|&at| kernel.axes[at].role < Role::Inner).collect());
    let index = Index::axis(part, parts) * results + position(&outer);
    kernel.axes.push(Axis { extent: parts, role: Role::Inner });
    kernel.buffers.push(Buffer { dtype, elements: parts * results, written: false });

    // No epilogue can use a value that varies along the depth, so its place is free for the load.
    let mut join = kernel.clone();
    join.values[spare.index()].scalar =
        Scalar::Load { buffer, index: index.clone(), bounds: Vec::new() };
    join.values[dot.index()].scalar = Scalar::Reduce(ReduceOp::Sum, spare);
    forget_unused(&mut join);
    let mut join = with_axes(&join, &[&outer.axes[..], &[part]].concat());
    join.axes[..outer.axes.len()].iter_mut().for_each(|axis| axis.role = Role::Outer);
    join.skeleton = Skeleton::Reduce;

    kernel.axes[part].role = Role::Outer;
    kernel.buffers[buffer].written = true;
    kernel.stores = vec![Store { buffer, index, value: dot }];
    forget_unused(kernel);
    *kernel = with_axes(kernel, &[part].into_iter().chain(0..part).collect::<Vec<_>>());
    join
}

/// The count through a span's axes.
fn position(span: &Span) -> Index {
    let axes = span.axes.iter().zip(&span.dims).map(|(&axis, &extent)| Index::axis(axis, extent));
    Index::linearize(&axes.collect::<Vec<_>>(), &span.dims)
}

/// The kernel over these of its axes, in this order. No index may use another.
fn with_axes(kernel: &Kernel, order: &[usize]) -> Kernel {
    let mut moved =
        Kernel { axes: order.iter().map(|&at| kernel.axes[at]).collect(), ..kernel.clone() };
    let in_values = moved.values.iter_mut().flat_map(|value| value.scalar.indices_mut());
    for index in in_values.chain(moved.stores.iter_mut().map(|store| &mut store.index)) {
        *index = index.substitute(&|atom| match *atom {
            Atom::Axis { axis, extent } => {
                Index::axis(order.iter().position(|&at| at == axis).expect("it is kept"), extent)
            }
            _ => atom.clone().into(),
        });
    }
    moved
}

fn forget_unused(kernel: &mut Kernel) {
    let mut used = vec![false; kernel.values.len()];
    kernel.stores.iter().flat_map(Store::operands).for_each(|id| used[id.index()] = true);
    for (at, value) in kernel.values.iter_mut().enumerate().rev() {
        if !used[at] {
            value.scalar = Scalar::Const(Literal::int(value.dtype, 0));
        }
        value.scalar.operands().iter().for_each(|id| used[id.index()] = true);
    }
}
