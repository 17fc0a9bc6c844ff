//! An `Attention` kernel as a batch of heads: `softmax(logit(q kᵀ)) v`.

use rexla_ir::kernel::{Role, Scalar, ValueId};
use rexla_ir::{BinaryOp, DType, Kernel, Number, Precision};

use crate::edit::tidy;
use crate::operand::narrow_type;

#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub kernel: &'a Kernel,
    /// The two sums, and the elementwise function of the first that the softmax takes.
    pub score: ValueId,
    pub logit: ValueId,
    pub attend: ValueId,
    /// The query, the key and the value.
    pub operands: [ValueId; 3],
    /// Whether both products may round `f32` operands.
    pub may_round: bool,
    pub batches: i64,
    /// The queries of one batch entry.
    pub rows: i64,
    pub keys: i64,
    /// The features of a query and a key, and those of a value.
    pub depth: i64,
    pub features: i64,
}

impl<'a> Attention<'a> {
    /// `kernel` is a verified `Attention`.
    pub fn new(kernel: &'a Kernel) -> Self {
        let passes = kernel.passes();
        let (score, attend) = (passes[0][0], passes[1][0]);
        let (
            &Scalar::Score { query, key, precision: first },
            &Scalar::Attend { logit, value, precision: second },
        ) = (&kernel.value(score).scalar, &kernel.value(attend).scalar)
        else {
            unreachable!("attention takes one score, and then one weighted sum")
        };
        Self {
            kernel,
            score,
            logit,
            attend,
            operands: [query, key, value],
            may_round: [first, second] == [Precision::Default; 2],
            batches: kernel.extent(Role::Outer),
            rows: kernel.extent(Role::Left),
            keys: kernel.extent(Role::Inner),
            depth: kernel.extent(Role::Depth),
            features: kernel.extent(Role::Right),
        }
    }

    pub fn all_rows(&self) -> i64 {
        self.batches * self.rows
    }

    pub fn multiplications(&self) -> i64 {
        self.all_rows().saturating_mul(self.keys).saturating_mul(self.depth + self.features)
    }

    /// The 16-bit type that all three operands were widened from.
    pub fn narrow_type(&self) -> Option<DType> {
        narrow_type(self.kernel, &self.operands)
    }

    /// Whether a logit is known to rise with its score, rather than perhaps to fall. `None` if it may do
    /// both, or if nothing but the score tells one key from another, so that there is no mask.
    pub fn masked_logit_rises(&self) -> Option<bool> {
        let (kernel, dependence) = (self.kernel, self.kernel.dependence());
        let has_score = |id| kernel.slice([id]).contains(&self.score);
        let (mut id, mut is_rising, mut is_masked) = (self.logit, true, false);
        while id != self.score {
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

    /// For grouped-query attention: heads that share their keys and values become more rows of one
    /// head, which reads those once. That is most of the cost of decoding.
    pub fn with_groups_as_rows(&self) -> Kernel {
        let ([_, key, value], dependence) = (self.operands, self.kernel.dependence());
        let used = dependence[key.index()] | dependence[value.index()];
        let mut grouped = self.kernel.clone();
        for axis in self.kernel.axes_with(Role::Outer).without(used).iter() {
            grouped.axes[axis].role = Role::Left;
        }
        tidy(grouped)
    }
}
