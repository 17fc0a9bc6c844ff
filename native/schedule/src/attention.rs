//! An `Attention` kernel as a batch of heads: `softmax(logit(q kᵀ)) v`.

use rexla_ir::kernel::{Role, Scalar, Store, ValueId};
use rexla_ir::{DType, Kernel, Precision, ReduceOp};

use crate::edit::tidy;
use crate::masking::{PaddingRule, masked_logit_rises};
use crate::operand::narrow_type;
use crate::span::Span;

/// The most rows of a decoding step, with grouped heads counted, and the most that differ in their mask.
const MAX_DECODING_ROWS: i64 = 64;
const MAX_MASK_ROWS: i64 = 8;

/// With no more keys, a look at the mask would cost about as much as it can save. Guessed.
const MAX_SHORT_KEYS: i64 = 128;

#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub kernel: &'a Kernel,
    /// The two sums, and the elementwise function of the first that the softmax takes.
    pub score: ValueId,
    pub logit: ValueId,
    pub attend: ValueId,
    /// What multiplies each weight after the softmax, as dropout does.
    pub factor: Option<ValueId>,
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
        let is_attend = |id: &&ValueId| matches!(kernel.value(**id).scalar, Scalar::Attend { .. });
        let (score, attend) =
            (passes[0][0], *passes[1].iter().find(is_attend).expect("one attends"));
        let (
            &Scalar::Score { query, key, precision: first },
            &Scalar::Attend { logit, factor, value, precision: second },
        ) = (&kernel.value(score).scalar, &kernel.value(attend).scalar)
        else {
            unreachable!("attention takes one score, and then one weighted sum")
        };
        Self {
            kernel,
            score,
            logit,
            attend,
            factor,
            operands: [query, key, value],
            may_round: [first, second] == [Precision::Default; 2],
            batches: kernel.extent(Role::Outer),
            rows: kernel.extent(Role::Left),
            keys: kernel.extent(Role::Inner),
            depth: kernel.extent(Role::Depth),
            features: kernel.extent(Role::Right),
        }
    }

    /// The stores that need a statistic of the softmax, each after that statistic and its kind.
    pub fn statistics(&self) -> impl Iterator<Item = (ValueId, ReduceOp, &'a Store)> {
        let kernel = self.kernel;
        kernel.stores.iter().filter_map(move |store| {
            let id = kernel.reductions(store.operands())[0];
            let Scalar::Statistic(op, _) = kernel.value(id).scalar else { return None };
            Some((id, op, store))
        })
    }

    pub fn has_statistics(&self) -> bool {
        self.statistics().next().is_some()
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

    /// See [`masked_logit_rises`].
    pub fn masked_logit_rises(&self) -> Option<bool> {
        masked_logit_rises(self.kernel, self.logit, self.score)
    }

    /// The rows along which the mask varies.
    pub fn mask_rows(&self) -> Span {
        let beside_score = self.kernel.slice_until([self.logit], |id| id == self.score);
        let indices =
            beside_score.into_iter().flat_map(|id| self.kernel.value(id).scalar.indices());
        let rows = self.kernel.axes_with(Role::Left);
        let unused = indices.fold(rows, |rest, index| rest.without(index.axes()));
        Span::new(self.kernel, rows.without(unused))
    }

    /// For a few queries over many masked keys, as in decoding with a KV cache: how to find the keys that
    /// need not be read.
    pub fn decoding_padding(&self) -> Option<PaddingRule> {
        let decodes = self.rows <= MAX_DECODING_ROWS
            && self.mask_rows().extent() <= MAX_MASK_ROWS
            && (MAX_SHORT_KEYS + 1..=i32::MAX.into()).contains(&self.keys)
            && self.factor.is_none()
            && !self.has_statistics();
        PaddingRule::of(self.kernel, self.logit, self.score).filter(|_| decodes)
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
