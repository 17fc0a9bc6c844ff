//! `take_along_axis` as a gather from the flattened operand.

use rexla_ir::graph::{Axes, Builder};
use rexla_ir::{DType, NodeId, Op, TensorType};

use crate::rewrite::Result;

pub(super) fn expand(
    builder: &mut Builder,
    axis: usize,
    a: NodeId,
    indices: NodeId,
) -> Result<NodeId> {
    let (ty, wanted) = (builder.ty(a).clone(), builder.ty(indices).clone());
    let (outer, inner) = (ty.dims[..axis].iter().product(), ty.dims[axis + 1..].iter().product());
    let dims = [outer, wanted.dims[axis], inner, 1];
    // The type holds the greatest position of either tensor.
    let small = ty.elements().max(wanted.elements()) <= i32::MAX.into();
    let counter = TensorType::new(if small { DType::S32 } else { DType::S64 }, &dims);
    let indices = builder.reshape(indices, &dims)?;
    let along = builder.clamp_index(indices, ty.dims[axis])?;
    let at = [
        builder.add(Op::Iota { ty: counter.clone(), axis: 0 }, &[])?,
        builder.convert(along, counter.dtype)?,
        builder.add(Op::Iota { ty: counter, axis: 2 }, &[])?,
    ];
    let positions = builder.row_major(&at, &[outer, ty.dims[axis], inner])?;
    let flat = builder.reshape(a, &[ty.elements()])?;
    let taken = builder.add(Op::Gather(Axes::from_slice(&[0])), &[flat, positions])?;
    builder.reshape(taken, &wanted.dims)
}
