//! Ops that treat the two parts alike and apart: movement, selection and sums.
//!
//! Such an op can run twice, once on each part, or once on the interleaved pairs with one more axis.
//! The first fuses with arithmetic on either side. The second leaves stored numbers where they are.

use rexla_ir::graph::Builder;
use rexla_ir::{DType, Dims, Literal, NodeId, Op};

use crate::rewrite::Result;

pub(super) fn partwise(builder: &mut Builder, op: &Op, args: &[NodeId]) -> Result<NodeId> {
    let are_stored = !args.iter().any(|&id| builder.joined_columns(id).is_some());
    let and = |dims: &Dims, last: i64| dims.iter().copied().chain([last]).collect();
    let widened = match op {
        // These index a buffer, so taking the parts first would copy all of it.
        Op::DynamicSlice(dims) => Op::DynamicSlice(and(dims, 2)),
        Op::UpdateSlice | Op::Gather(_) => op.clone(),
        Op::Reshape(dims) if are_stored => Op::Reshape(and(dims, 2)),
        Op::Concat(_) if are_stored => op.clone(),
        Op::Slice { starts, dims, strides } if are_stored => {
            Op::Slice { starts: and(starts, 0), dims: and(dims, 2), strides: and(strides, 1) }
        }
        _ => return on_each_part(builder, op, args),
    };
    on_pairs(builder, widened, args)
}

fn on_each_part(builder: &mut Builder, op: &Op, args: &[NodeId]) -> Result<NodeId> {
    let (mut reals, mut imaginaries) = (args.to_vec(), args.to_vec());
    for (at, &id) in args.iter().enumerate() {
        if builder.ty(id).dtype.is_complex() {
            [reals[at], imaginaries[at]] = builder.split_complex(id)?;
        }
    }
    let parts = [builder.add(op.clone(), &reals)?, builder.add(op.clone(), &imaginaries)?];
    builder.join_complex(parts)
}

/// `op` has the axis of the pairs already.
fn on_pairs(builder: &mut Builder, op: Op, args: &[NodeId]) -> Result<NodeId> {
    let mut args = args.to_vec();
    for id in &mut args {
        if builder.ty(*id).dtype.is_complex() {
            *id = builder.add(Op::Parts, &[*id])?;
        }
    }
    if matches!(op, Op::DynamicSlice(_) | Op::UpdateSlice) {
        args.push(builder.splat(Literal::int(DType::S32, 0), &[])?);
    }
    let pairs = builder.add(op, &args)?;
    builder.add(Op::FromParts, &[pairs])
}
