//! A `GemmChain` kernel: scores, elementwise work that turns them into weights, and sums of those
//! weights. The gradient of attention is one.

use rexla_ir::kernel::{Role, Scalar, Store, ValueId, renumber_values};
use rexla_ir::{Atom, BinaryOp, Index, Kernel, Precision, UnaryOp};

use crate::Span;
use crate::masking::masked_logit_rises;

#[derive(Clone, Copy)]
pub struct Score {
    pub id: ValueId,
    pub query: ValueId,
    pub key: ValueId,
}

#[derive(Clone, Copy)]
pub struct WeightedSum {
    pub id: ValueId,
    pub weight: ValueId,
    pub value: ValueId,
    /// Whether it sums over the rows, and has a result for each column.
    pub is_transposed: bool,
}

/// An exponential that is a factor of every weight, and that a mask may make 0.
#[derive(Clone, Copy)]
pub struct ChainMask {
    pub exponential: ValueId,
    /// What it is the exponential of.
    pub exponent: ValueId,
    /// The position of the one score that it needs, and whether it is known to rise with that.
    pub score: usize,
    pub is_rising: bool,
}

pub struct GemmChain<'a> {
    pub kernel: &'a Kernel,
    pub scores: Vec<Score>,
    pub sums: Vec<WeightedSum>,
    /// Whether all products may round `f32` operands.
    pub may_round: bool,
}

impl<'a> GemmChain<'a> {
    /// `kernel` is a verified `GemmChain`.
    pub fn new(kernel: &'a Kernel) -> Self {
        let mut chain = Self { kernel, scores: Vec::new(), sums: Vec::new(), may_round: true };
        for id in kernel.passes().concat() {
            let scalar = &kernel.value(id).scalar;
            let precision = match *scalar {
                Scalar::Score { query, key, precision } => {
                    chain.scores.push(Score { id, query, key });
                    precision
                }
                Scalar::Dot { left, right, precision }
                | Scalar::TransposedDot { left, right, precision } => {
                    let is_transposed = scalar.consumes() == Some(Role::Left);
                    chain.sums.push(WeightedSum { id, weight: left, value: right, is_transposed });
                    precision
                }
                _ => unreachable!("a chain has only scores and their sums"),
            };
            chain.may_round &= precision == Precision::Default;
        }
        chain
    }

    /// The stores that need no sum, and are done for each row and column, as a bias's gradient is.
    pub fn weight_stores(&self) -> impl Iterator<Item = &'a Store> {
        let features = self.kernel.axes_with(Role::Right);
        self.kernel.stores.iter().filter(move |store| !store.index.axes().intersects(features))
    }

    /// The position of a score whose key is the same matrix as the value of `sum`, with `Depth` axes in
    /// the place of `Right` ones. The gradient of the queries sums the keys, for example.
    pub fn score_with_value_of(&self, sum: &WeightedSum) -> Option<usize> {
        let spans = [Role::Depth, Role::Right].map(|role| Span::of(self.kernel, role));
        if spans[0].extent() != spans[1].extent() {
            return None;
        }
        // With both spans at one position, equal matrices are equal values, which renumbering merges.
        let position = Index::axis(spans[0].axes[0], spans[0].extent());
        let moved =
            |span: &Span| span.axes.clone().into_iter().zip(position.delinearize(&span.dims));
        let moved: Vec<(usize, Index)> = spans.iter().flat_map(moved).collect();
        let mut merged = self.kernel.clone();
        for index in merged.values.iter_mut().flat_map(|value| value.scalar.indices_mut()) {
            *index = index.substitute(&|atom| {
                let is_it = |at: usize| matches!(*atom, Atom::Axis { axis, .. } if axis == at);
                let found = moved.iter().find(|(axis, _)| is_it(*axis));
                found.map_or_else(|| atom.clone().into(), |(_, index)| index.clone())
            });
        }
        let roots = [sum.value].into_iter().chain(self.scores.iter().map(|score| score.key));
        merged.stores = roots.map(|value| Store { buffer: 0, index: 0.into(), value }).collect();
        renumber_values(&mut merged);
        merged.stores[1..].iter().position(|key| key.value == merged.stores[0].value)
    }

    /// Where its exponential is 0, each weight is 0 or NaN.
    pub fn mask(&self) -> Option<ChainMask> {
        let kernel = self.kernel;
        let weights = kernel.slice(self.sums.iter().map(|sum| sum.weight));
        weights.into_iter().find_map(|exponential| {
            let Scalar::Unary(UnaryOp::Exp, logit) = kernel.value(exponential).scalar else {
                return None;
            };
            let &[own] = &kernel.reductions([logit])[..] else { return None };
            let score = self.scores.iter().position(|score| score.id == own)?;
            let is_rising = masked_logit_rises(kernel, logit, own)?;
            let is_multiple = multiples(kernel, exponential);
            let is_shared = self.sums.iter().all(|sum| is_multiple[sum.weight.index()]);
            is_shared.then_some(ChainMask { exponential, exponent: logit, score, is_rising })
        })
    }
}

/// For each value, whether it is a product of which `factor` is a part.
fn multiples(kernel: &Kernel, factor: ValueId) -> Vec<bool> {
    let mut found: Vec<bool> = Vec::with_capacity(kernel.values.len());
    for id in kernel.value_ids() {
        let is = |id: ValueId| found[id.index()];
        found.push(match kernel.value(id).scalar {
            _ if id == factor => true,
            Scalar::Const(literal) => literal.bits == 0,
            Scalar::Convert(a)
            | Scalar::Unary(UnaryOp::Negate, a)
            | Scalar::Binary(BinaryOp::Divide, a, _) => is(a),
            Scalar::Binary(BinaryOp::Multiply, a, b) => is(a) || is(b),
            Scalar::Binary(BinaryOp::Add | BinaryOp::Subtract, a, b) | Scalar::Select(_, a, b) => {
                is(a) && is(b)
            }
            _ => false,
        });
    }
    found
}
