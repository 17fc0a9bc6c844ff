//! Batch axes of a gather or a scatter. Nx writes one as a column of the indices that counts along it, as in
//! the gradient of `take_along_axis` and for vectorized tensors.

use rexla_ir::{Graph, NodeId, Op};

/// Whether, in row-major order, a column of `indices` is `extent` equal runs of 0, 1 and so on.
pub(crate) fn counts_runs(graph: &Graph, indices: NodeId, column: usize, extent: i64) -> bool {
    let holds = |id: NodeId| {
        graph.ty(id).dtype.is_int() && graph.ty(id).dtype.int_range().1 >= (extent - 1).into()
    };
    let major = |id: NodeId| graph.ty(id).dims.iter().position(|&dim| dim > 1);
    // The column and the width are of the last axis, until one column is left.
    let (mut id, mut column, mut width) = (indices, column as i64, last_extent(graph, indices));
    while holds(id) {
        let node = graph.node(id);
        id = match &node.op {
            Op::Convert(_) => node.args[0],
            Op::Reshape(_) if width == 1 || last_extent(graph, node.args[0]) == width => {
                node.args[0]
            }
            &Op::Concat(axis) if width > 1 && axis + 1 == node.ty.rank() => {
                let holds_it = |&&part: &&NodeId| {
                    width = last_extent(graph, part);
                    column -= width;
                    column < 0
                };
                let part = *node.args.iter().find(holds_it).expect("the parts cover the columns");
                column += width;
                part
            }
            Op::Broadcast { axes, .. }
                if width == 1
                    && let Some(from) = major(node.args[0])
                    && major(id) == Some(axes[from])
                    && node.ty.dims[axes[from]] % extent == 0 =>
            {
                node.args[0]
            }
            &Op::Iota { axis, .. } => {
                return width == 1 && major(id) == Some(axis) && node.ty.dims[axis] == extent;
            }
            _ => break,
        };
    }
    false
}

fn last_extent(graph: &Graph, id: NodeId) -> i64 {
    graph.ty(id).dims.last().copied().unwrap_or(1)
}
