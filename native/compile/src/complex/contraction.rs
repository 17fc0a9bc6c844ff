//! Ops that multiply many complex numbers: dots, convolutions and products along axes.

use rexla_ir::graph::{Builder, Padding};
use rexla_ir::{BinaryOp, Literal, NodeId, Op, TensorType};

use super::{convert, elementwise, movement, uniform_value};
use crate::rewrite::Result;

/// A dot or a convolution as four real ones. Three would do, but lose the accuracy of a small part.
pub(super) fn bilinear(builder: &mut Builder, op: &Op, args: [NodeId; 2]) -> Result<NodeId> {
    let ([a, b], [c, d]) = (builder.split_complex(args[0])?, builder.split_complex(args[1])?);
    // A real operand that was converted needs only two of them.
    let [left_is_real, right_is_real] = [b, d].map(|im| uniform_value(builder, im) == Some(0.0));
    let mut product = |left, right| builder.add(op.clone(), &[left, right]);
    let (ac, bd, ad, bc) = (product(a, c)?, product(b, d)?, product(a, d)?, product(b, c)?);
    let parts = match (left_is_real, right_is_real) {
        (true, _) => [ac, ad],
        (_, true) => [ac, bc],
        _ => [builder.binary(BinaryOp::Subtract, ac, bd)?, builder.binary(BinaryOp::Add, ad, bc)?],
    };
    builder.join_complex(parts)
}

/// Multiplies one half of each axis by the other until one element is left.
pub(super) fn product(
    builder: &mut Builder,
    mut id: NodeId,
    axes: &[usize],
    result: &TensorType,
) -> Result<NodeId> {
    let one = builder.splat(Literal::int(result.dtype, 1), &[])?;
    let one = convert(builder, one, &TensorType::scalar(result.dtype))?;
    for &axis in axes {
        while let length @ 2.. = builder.ty(id).dims[axis] {
            let half = (length + 1) / 2;
            // Negative padding cuts a half out, and an odd length is made up with a 1.
            let mut cut = |low, high| {
                let mut padding = vec![Padding::default(); builder.ty(id).rank()];
                padding[axis] = Padding { low, high, interior: 0 };
                movement::partwise(builder, &Op::Pad(padding), &[id, one])
            };
            let halves = [cut(0, half - length)?, cut(-half, length % 2)?];
            id = elementwise::binary(builder, BinaryOp::Multiply, halves)?;
        }
    }
    movement::partwise(builder, &Op::Reshape(result.dims.clone()), &[id])
}
