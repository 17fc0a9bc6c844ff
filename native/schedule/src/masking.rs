//! What lets a device skip the tiles of scores that a mask leaves empty.

use rexla_ir::kernel::{Role, Scalar, ValueId};
use rexla_ir::{BinaryOp, DType, Kernel, Number};

/// Tells padding from the mask alone, so that a device need not read its keys or values.
///
/// A key is *masked* for a query if its logit is at most `fill` for every score within `±max_score`. A query
/// *sees* a key whose logit at a score of 0 is above `seen`. If a query sees any key, its masked keys have
/// no weight, short of a score as large as `max_score` or as the gap between `fill` and `seen`.
#[derive(Clone, Copy, Debug)]
pub struct PaddingRule {
    pub max_score: f32,
    pub fill: f32,
    pub seen: f32,
    /// Whether the logit at `max_score` is the greatest. If not, that at `-max_score` may be.
    pub is_rising: bool,
}

impl PaddingRule {
    /// `None` if there is no mask, as for [`masked_logit_rises`].
    pub fn of(kernel: &Kernel, logit: ValueId, score: ValueId) -> Option<Self> {
        let is_rising = masked_logit_rises(kernel, logit, score)?;
        let is_f16 = kernel
            .slice([logit])
            .into_iter()
            .any(|id| kernel.value(id).dtype == DType::F16 && kernel.slice([id]).contains(&score));
        // Derived: the type's lowest finite value plus the greatest score is still below the fill. In the
        // wider types so is -1e9, where a select gives it.
        let (max_score, fill) = if is_f16 { (14, 15) } else { (100, 29) };
        let fill = -2f32.powi(fill);
        Some(Self { max_score: 2f32.powi(max_score), fill, seen: fill / 2.0, is_rising })
    }

    /// The scores at which a masked key's logit must be at most the fill.
    pub fn extreme_scores(&self) -> impl Iterator<Item = f32> + use<> {
        [self.max_score, -self.max_score].into_iter().take(if self.is_rising { 1 } else { 2 })
    }
}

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
            // It stands where the compiler left out a rounding.
            Scalar::Bitcast(_) if kernel.value(inner).dtype == kernel.value(id).dtype => true,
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
