//! Dots in the patterns that the compiler looks for: attention, and a slice of the result.

use rexla_ir::graph::{Axes, Dot};
use rexla_ir::{
    BinaryOp, CompareOp, DType, Dims, NodeId, Op, Precision, ReduceOp, TensorType, UnaryOp,
};

use super::generator::Generator;

/// Scores are integers, and this far apart the lesser has no weight at all. So every way to compute
/// the softmax agrees, and what is tested is which elements meet.
const SHARPNESS: f64 = 256.0;

impl Generator<'_> {
    /// `softmax(q k + mask) v`, with each tensor's axes in any order and either operand first.
    pub fn attention(&mut self) -> NodeId {
        let (batch, query, key, depth, feature, group) = (0, 1, 2, 3, 4, 5);
        let most = if self.dice.limit > 400 { 40 } else { 7 };
        let extents = [3, most, most, 18, 18, 2].map(|most| self.dice.rng.i64(1..=most));
        let tensor = |generator: &mut Self, labels: &[usize]| {
            let order = generator.dice.permutation(labels.len());
            let labels: Vec<usize> = order.iter().map(|&at| labels[at]).collect();
            let dims = labels.iter().map(|&label| extents[label]).collect();
            (generator.operand(&TensorType { dtype: DType::F32, dims }, true), labels)
        };
        let queries = tensor(self, &[batch, group, query, depth]);
        // Either a group of heads shares its keys and values, or only its values.
        let own_keys = self.dice.chance(30);
        let keys = tensor(self, &[batch, key, depth, group][..3 + usize::from(own_keys)]);
        let values = tensor(self, &[batch, key, feature]);

        let (scores, labels) = self.labelled_dot([queries, keys], depth);
        let sharpness = self.splat(scores, SHARPNESS);
        let mut logits = self.binary(BinaryOp::Multiply, scores, sharpness);
        let ty = self.ty(logits);
        let axis_of =
            |label| labels.iter().position(|&own| own == label).expect("the scores have it");
        if self.dice.chance(60) {
            let ty = TensorType { dtype: DType::S32, dims: ty.dims.clone() };
            let positions = [query, key]
                .map(|label| self.add(Op::Iota { ty: ty.clone(), axis: axis_of(label) }, &[]));
            let seen = self.dice.pick(&[
                CompareOp::GreaterEqual,
                CompareOp::Greater,
                CompareOp::LessEqual,
            ]);
            let seen = self.add(Op::Compare(seen), &positions);
            let fill = self.dice.pick(&[f64::from(f32::MIN), f64::NEG_INFINITY]);
            let [zero, fill] = [0.0, fill].map(|value| self.splat(logits, value));
            logits = if self.dice.chance(50) {
                self.add(Op::Select, &[seen, logits, fill])
            } else {
                let bias = self.add(Op::Select, &[seen, zero, fill]);
                self.binary(BinaryOp::Add, logits, bias)
            };
        }
        // A softmax along the queries is no attention.
        let along = if self.dice.chance(90) { key } else { query };
        let weights = self.softmax(logits, &Axes::from_slice(&[axis_of(along)]));
        self.labelled_dot([(weights, labels), values], key).0
    }

    pub(super) fn softmax(&mut self, a: NodeId, axes: &Axes) -> NodeId {
        let ty = self.ty(a);
        let greatest = self.add(Op::Reduce(ReduceOp::Max, axes.clone()), &[a]);
        let greatest = self.spread(greatest, &ty, axes);
        let shifted = self.binary(BinaryOp::Subtract, a, greatest);
        let powers = self.add(Op::Unary(UnaryOp::Exp), &[shifted]);
        let total = self.add(Op::Reduce(ReduceOp::Sum, axes.clone()), &[powers]);
        if self.dice.chance(50) {
            let total = self.spread(total, &ty, axes);
            return self.binary(BinaryOp::Divide, powers, total);
        }
        let one = self.splat(total, 1.0);
        let scale = self.binary(BinaryOp::Divide, one, total);
        let scale = self.spread(scale, &ty, axes);
        self.binary(BinaryOp::Multiply, scale, powers)
    }

    /// Contracts the axes labelled `summed`, and pairs the other labels that both sides have.
    fn labelled_dot(
        &mut self,
        mut sides: [(NodeId, Vec<usize>); 2],
        summed: usize,
    ) -> (NodeId, Vec<usize>) {
        self.dice.rng.shuffle(&mut sides);
        let [left, right] = sides.each_ref().map(|(_, labels)| labels);
        let is_shared = |label: &usize| left.contains(label) && right.contains(label);
        let shared: Vec<usize> =
            left.iter().copied().filter(|label| is_shared(label) && *label != summed).collect();
        let axes = |wanted: &[usize]| {
            [left, right].map(|own| {
                wanted.iter().filter_map(|label| own.iter().position(|it| it == label)).collect()
            })
        };
        let dot =
            Dot { contract: axes(&[summed]), batch: axes(&shared), precision: Precision::Highest };
        let free = left.iter().chain(right).copied().filter(|label| !is_shared(label));
        let labels = shared.iter().copied().chain(free).collect();
        (self.add(Op::Dot(Box::new(dot)), &[sides[0].0, sides[1].0]), labels)
    }

    /// A part of a dot's result.
    pub fn sliced_dot(&mut self, a: NodeId) -> NodeId {
        let mut whole = self.dot(a);
        if self.dice.chance(30) {
            let order = self.dice.permutation(self.ty(whole).rank());
            whole = self.add(Op::Transpose(order), &[whole]);
        }
        if self.dice.chance(40) {
            return self.dynamic_slice(whole);
        }
        let (mut starts, mut dims, mut strides) = (Dims::new(), Dims::new(), Dims::new());
        for extent in self.ty(whole).dims {
            let (start, stride) = (self.dice.rng.i64(0..extent), self.dice.pick(&[1, 1, 2]));
            dims.push(self.dice.rng.i64(1..=(extent - 1 - start) / stride + 1));
            starts.push(start);
            strides.push(stride);
        }
        self.add(Op::Slice { starts, dims, strides }, &[whole])
    }
}
