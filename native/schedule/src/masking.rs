//! What lets a device skip the tiles of scores that a mask leaves empty.

use rexla_ir::kernel::{Role, Scalar, ValueId};
use rexla_ir::{BinaryOp, Kernel, Number};

/// Whether a logit is known to rise with its score, rather than perhaps to fall. `None` if it may do
/// both, or if nothing but the score tells one key from another, so that there is no mask.
pub fn masked_logit_rises(kernel: &Kernel, logit: ValueId, score: ValueId) -> Option<bool> {
    let dependence = kernel.dependence();
    let has_score = |id| kernel.slice([id]).contains(&score);
    let (mut id, mut is_rising, mut is_masked) = (logit, true, false);
    while id != score {
        let scalar = &kernel.value(id).scalar;
        let (inner, others): (Vec<_>, Vec<_>) =
            scalar.operands().into_iter().partition(|&operand| has_score(operand));
        let &[inner] = &inner[..] else { return None };
        let is_positive = |id: ValueId| {
            matches!(kernel.value(id).scalar, Scalar::Const(it)
                    if matches!(it.number(), Number::Float(x) if x > 0.0))
        };
        is_rising &= match *scalar {
            _ if !kernel.value(id).dtype.is_float() => return None,
            Scalar::Convert(_) | Scalar::Select(..) => true,
            Scalar::Binary(BinaryOp::Add | BinaryOp::Min | BinaryOp::Max, ..) => true,
            Scalar::Binary(BinaryOp::Subtract, first, _) => first == inner,
            Scalar::Binary(BinaryOp::Multiply, ..) => is_positive(others[0]),
            Scalar::Binary(BinaryOp::Divide, first, by) if first == inner => is_positive(by),
            _ => return None,
        };
        let keys = kernel.axes_with(Role::Inner);
        is_masked |= others.iter().any(|other| dependence[other.index()].intersects(keys));
        id = inner;
    }
    is_masked.then_some(is_rising)
}
