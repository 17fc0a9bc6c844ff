//! The state of one graph as it is generated, and the choice of its next step.
//!
//! Every op is valid by construction, and no tensor has more than a few times [`Dice::limit`]
//! elements.

use std::collections::HashSet;

use rexla_ir::graph::Builder;
use rexla_ir::{BinaryOp, DType, NodeId, Op, ReduceOp, TensorType, UnaryOp};

use super::dice::Dice;
use crate::Tensor;

pub(super) struct Generator<'a> {
    pub dice: &'a mut Dice,
    pub builder: &'a mut Builder,
    /// The values that later steps may use.
    pub pool: Vec<NodeId>,
    /// The values of the parameters. Only the entry has these, and only it can gain parameters.
    pub inputs: Option<Vec<Tensor>>,
    /// Values that are likely to be small integers. A wrong guess only widens what is expected.
    pub small: HashSet<NodeId>,
    /// The flags of its loops and branches so far.
    pub flags: Vec<NodeId>,
}

impl<'a> Generator<'a> {
    pub fn new(dice: &'a mut Dice, builder: &'a mut Builder, parameters: &[TensorType]) -> Self {
        let pool =
            parameters.iter().map(|ty| builder.parameter(ty.clone()).expect(VALID)).collect();
        Self { dice, builder, pool, inputs: None, small: HashSet::new(), flags: Vec::new() }
    }

    pub fn ty(&self, id: NodeId) -> TensorType {
        self.builder.ty(id).clone()
    }

    pub fn add(&mut self, op: Op, args: &[NodeId]) -> NodeId {
        let values = match op {
            Op::Compare(_) => &[],
            Op::Select => &args[1..],
            Op::Gather(_) | Op::TakeAlongAxis(_) | Op::DynamicSlice(_) => &args[..1],
            Op::UpdateSlice => &args[..2],
            _ => args,
        };
        let small = keeps_small(&op) && values.iter().all(|value| self.small.contains(value));
        let id = self.builder.add(op, args).expect(VALID);
        if small {
            self.small.insert(id);
        }
        id
    }

    pub fn binary(&mut self, op: BinaryOp, a: NodeId, b: NodeId) -> NodeId {
        self.add(Op::Binary(op), &[a, b])
    }

    pub fn convert(&mut self, id: NodeId, dtype: DType) -> NodeId {
        if self.ty(id).dtype == dtype { id } else { self.add(Op::Convert(dtype), &[id]) }
    }

    pub fn reshape(&mut self, id: NodeId, dims: &[i64]) -> NodeId {
        if self.ty(id).dims[..] == *dims { id } else { self.add(Op::Reshape(dims.into()), &[id]) }
    }

    /// A value of the pool, most often the newest.
    pub fn pick(&mut self) -> NodeId {
        match self.pool.last() {
            Some(&newest) if self.dice.chance(60) => newest,
            Some(_) if self.dice.chance(90) => self.dice.pick(&self.pool),
            _ => {
                let ty = self.dice.tensor_type();
                self.source(&ty, false)
            }
        }
    }

    /// Adds `count` random steps, each of one op or of a few that belong together.
    pub fn steps(&mut self, count: usize) {
        for _ in 0..count {
            let a = self.pick();
            let result = match self.dice.rng.u8(..100) {
                0..27 => self.elementwise(a),
                27..31 => self.siblings(a),
                31..37 => self.routine(a),
                37..50 => self.movement(a),
                50..56 => (0..self.dice.rng.u8(2..9)).fold(a, |a, _| self.movement(a)),
                56..65 => self.reduce(a),
                65..73 => self.normalize(a),
                73..78 => self.dot(a),
                78..80 => self.sliced_dot(a),
                80 => self.attention(),
                81..85 => self.conv(a),
                85..89 => self.gather(a),
                89 => self.window_scatter(a),
                90..93 => self.dynamic_slice(a),
                93..98 => self.update_slice(a),
                _ => self.host_call(a),
            };
            self.pool.push(result);
        }
    }
}

pub(super) const VALID: &str = "the generator makes only valid ops";

fn keeps_small(op: &Op) -> bool {
    use BinaryOp::{Add, Max, Min, Multiply, Subtract};
    match op {
        Op::Unary(op) => matches!(op, UnaryOp::Negate | UnaryOp::Abs | UnaryOp::Sign),
        Op::Binary(op) => matches!(op, Add | Subtract | Multiply | Min | Max),
        Op::Const(..) | Op::Bitcast(_) | Op::Routine(_) | Op::Reduce(ReduceOp::Product, _) => false,
        _ => !op.is_control(),
    }
}
