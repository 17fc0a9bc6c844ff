//! Constant shift counts that rise or fall evenly become arithmetic on an iota. A constant is a buffer
//! to a kernel, which then could not tell that it is unpacking fields.

use rexla_ir::{BinaryOp, DType, Literal, NodeId, Op, TensorType};

use super::Simplifier;
use crate::rewrite::Result;

/// Derived: the fields of the widest word.
const MAX_COUNTS: i64 = 64;

/// The most views and conversions between the constant and the shift, which keeps the pass linear.
const MAX_STEPS: usize = 4;

impl Simplifier<'_> {
    /// The same values as `counts` with no table, if they are such a constant.
    pub(super) fn computed_counts(&mut self, counts: NodeId) -> Result<Option<NodeId>> {
        let (graph, mut source, mut steps) = (self.builder.graph(), counts, Vec::new());
        while let op @ (Op::Broadcast { .. } | Op::Reshape(_) | Op::Convert(_)) =
            &graph.node(source).op
            && steps.len() < MAX_STEPS
        {
            steps.push(op.clone());
            source = graph.node(source).args[0];
        }
        let Op::Const(ty, bytes) = &graph.node(source).op else { return Ok(None) };
        if !(2..=MAX_COUNTS).contains(&ty.elements()) {
            return Ok(None);
        }
        let count =
            |bytes| Literal::from_bytes(ty.dtype, bytes).as_int().filter(|it| (0..64).contains(it));
        let Some(all) = bytes.chunks(ty.dtype.bytes()).map(count).collect::<Option<Vec<_>>>()
        else {
            return Ok(None);
        };
        let (ty, first, step) = (ty.clone(), all[0], all[1] - all[0]);
        if all.windows(2).any(|pair| pair[1] - pair[0] != step) {
            return Ok(None);
        }
        let iota = Op::Iota { ty: TensorType::new(DType::S32, &[ty.elements()]), axis: 0 };
        let mut id = self.builder.add(iota, &[])?;
        id = self.builder.binary_int(BinaryOp::Multiply, id, step as i64)?;
        id = self.builder.binary_int(BinaryOp::Add, id, first as i64)?;
        id = self.builder.convert(id, ty.dtype)?;
        id = self.builder.reshape(id, &ty.dims)?;
        steps.into_iter().rev().try_fold(id, |id, op| self.builder.add(op, &[id])).map(Some)
    }
}
