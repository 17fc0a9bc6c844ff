//! Whole modules: the entry, and the loops, branches and host calls inside it.
//!
//! A graph can only name earlier ones, so each control op's graphs are made first, for random
//! types, and the graph that runs it then finds operands of those types. Every loop has a counter
//! that is known to end it.

use std::collections::HashSet;
use std::sync::Arc;

use fastrand::Rng;
use rexla_ir::graph::Builder;
use rexla_ir::{BinaryOp, CompareOp, GraphId, Literal, NodeId, Op, TensorType};

use super::counter::Counter;
use super::dice::Dice;
use super::generator::{Generator, VALID};
use crate::evaluate::Element;
use crate::{Case, Outcome};

/// The case of one seed, and what it must give. `REXLA_FUZZ_ELEMENTS` keeps its shapes small.
pub fn generate(seed: u64) -> (Case, Outcome<Element>) {
    let most = super::setting("REXLA_FUZZ_ELEMENTS", u32::MAX.into()).clamp(40, 1 << 32) as i64;
    attempts(seed, most, 22, false)
}

/// As [`generate`], for a module of small tensors that is mostly loops and branches.
pub fn generate_control(seed: u64) -> (Case, Outcome<Element>) {
    attempts(seed, 40, 75, false)
}

/// As [`generate`], for a module that is all inside one loop, so that its kernels are in a region.
pub fn generate_looped(seed: u64) -> (Case, Outcome<Element>) {
    attempts(seed, 300, 10, true)
}

fn attempts(
    seed: u64,
    max_elements: i64,
    control_chance: u8,
    is_looped: bool,
) -> (Case, Outcome<Element>) {
    let mut rng = Rng::with_seed(seed);
    let attempt = |_| {
        let dice = Dice::new(rng.fork(), max_elements);
        let case = module(Parts { dice, builder: Builder::default(), control_chance }, is_looped);
        case.expected().ok().map(|expected| (case, expected))
    };
    (0..100).find_map(attempt).expect("few modules branch on a value that devices may vary")
}

fn module(mut parts: Parts, is_looped: bool) -> Case {
    let controls = parts.controls(0);
    let mut entry = Generator::new(&mut parts.dice, &mut parts.builder, &[]);
    entry.inputs = Some(Vec::new());
    let long = entry.dice.chance(10);
    let most = match entry.dice.limit {
        ..=40 if long => 100,
        ..=3000 => entry.dice.pick(&[3, 6, 10, 20]),
        _ => 4,
    };
    entry.fill(&controls, most);

    let graph = entry.builder.graph();
    let used: HashSet<_> = graph.nodes().flat_map(|(_, node)| node.args.clone()).collect();
    let returned = |id: &NodeId| entry.dice.chance(if used.contains(id) { 6 } else { 92 });
    let mut outputs: Vec<_> = entry.pool.iter().copied().filter(returned).collect();
    if outputs.is_empty() || entry.dice.chance(5) {
        outputs.push(entry.pick());
    }
    let inputs = entry.inputs.take().unwrap_or_default();
    let entry = entry.builder.close(outputs).expect(VALID);
    if is_looped {
        super::looped::wrap(&mut parts.builder, entry).expect(VALID);
    }
    Case { module: Arc::new(parts.builder.finish().expect(VALID)), inputs }
}

/// A `while` or `cond` whose graphs exist.
struct Control {
    op: Op,
    takes: Vec<TensorType>,
    results: usize,
    /// The operands that must have a certain value.
    fixed: Vec<(usize, Literal)>,
}

struct Parts {
    dice: Dice,
    builder: Builder,
    /// In percent, that a graph gets one more loop or branch.
    control_chance: u8,
}

impl Parts {
    /// The control ops of a graph that lies inside `depth` others.
    fn controls(&mut self, depth: usize) -> Vec<Control> {
        let mut controls = Vec::new();
        let chance = if depth < 2 { self.control_chance } else { 22 };
        while depth < 3 && self.dice.limit <= 3000 && controls.len() < 2 && self.dice.chance(chance)
        {
            controls.push(if self.dice.chance(if depth == 0 { 60 } else { 35 }) {
                self.repeat(depth)
            } else {
                self.branch(depth)
            });
        }
        controls
    }

    /// Some of the types are equal, so that their values can change places.
    fn types(&mut self) -> Vec<TensorType> {
        let mut types = vec![self.dice.tensor_type()];
        for _ in 0..self.dice.rng.u8(..4) {
            types.push(if self.dice.chance(50) {
                types[0].clone()
            } else {
                self.dice.tensor_type()
            });
        }
        if self.dice.chance(40) {
            let scalar =
                TensorType::new(self.dice.dtype().real(), self.dice.pick(&[&[], &[], &[1][..]]));
            types.extend(std::iter::repeat_n(scalar, self.dice.rng.usize(1..=2)));
        }
        types
    }

    /// Adds a graph. `body` is given its parameters, and gives its outputs.
    fn graph(
        &mut self,
        takes: &[TensorType],
        body: impl FnOnce(&mut Generator, &[NodeId]) -> Vec<NodeId>,
    ) -> GraphId {
        let mut generator = Generator::new(&mut self.dice, &mut self.builder, takes);
        let parameters = generator.pool.clone();
        let outputs = body(&mut generator, &parameters);
        self.builder.close(outputs).expect(VALID)
    }

    /// The state is the counter, its limit, and then anything.
    fn repeat(&mut self, depth: usize) -> Control {
        // The compiler unrolls a counted loop of up to 8 iterations.
        let limit = self.dice.limit;
        let iterations = match limit {
            ..=40 if depth == 0 && self.dice.chance(20) => 9..=40,
            ..=400 if depth == 0 && self.dice.chance(50) => 9..=11,
            _ if self.dice.chance(10) => 0..=1,
            _ => 2..=5,
        };
        let counter = Counter::new(&mut self.dice, iterations);
        let takes = [vec![TensorType::scalar(counter.start.dtype); 2], self.types()].concat();
        let test = self.graph(&takes, |g, state| {
            let carried = counter.limit_moves || g.dice.chance(30);
            let limit = if carried { state[1] } else { g.scalar(counter.limit, true) };
            let going = g.add(Op::Compare(counter.test), &counter.compared(state[0], limit));
            if g.dice.chance(10) {
                g.host_call(state[0]);
            }
            if g.dice.chance(75) {
                return vec![going];
            }
            g.steps(1);
            let flag = g.flag();
            vec![g.binary(BinaryOp::Multiply, going, flag)]
        });
        let controls = self.controls(depth + 1);
        let body = self.graph(&takes, |g, state| {
            if g.dice.chance(50) {
                let start = g.scalar(counter.start, true);
                let is_first = g.add(Op::Compare(CompareOp::Equal), &[state[0], start]);
                g.flags.push(is_first);
            }
            g.fill(&controls, 3);
            let step = g.scalar(counter.step, true);
            let counted = [
                g.add(Op::Binary(counter.advance), &counter.advanced(state[0], step)),
                if counter.limit_moves {
                    g.binary(BinaryOp::Subtract, state[1], step)
                } else {
                    state[1]
                },
            ];
            let rest = state[2..].iter().map(|&old| match g.dice.rng.u8(..10) {
                0..2 => old,
                2..9 if g.ty(old).elements() == 1
                    && let Some(next) = g.formula() =>
                {
                    g.fit(next, &g.ty(old))
                }
                2..4 => g.update_slice(old),
                4..7 => g.mix(old),
                _ => g.result(&g.ty(old), state),
            });
            counted.into_iter().chain(rest).collect()
        });
        let fixed = vec![(0, counter.start), (1, counter.limit)];
        Control { op: Op::While { test, body }, results: takes.len(), takes, fixed }
    }

    fn branch(&mut self, depth: usize) -> Control {
        let takes = self.types();
        let returns = if self.dice.chance(60) { takes.clone() } else { self.types() };
        // Only elementwise work lets a branch become a select.
        let is_cheap = self.dice.chance(30);
        let [then, otherwise] = [(); 2].map(|()| {
            let controls = if is_cheap { Vec::new() } else { self.controls(depth + 1) };
            self.graph(&takes, |g, parameters| {
                if is_cheap {
                    let a = g.pick();
                    let result = g.elementwise(a);
                    g.pool.push(result);
                } else {
                    g.fill(&controls, 3);
                }
                returns.iter().map(|ty| g.result(ty, parameters)).collect()
            })
        });
        Control { op: Op::Cond { then, otherwise }, takes, results: returns.len(), fixed: vec![] }
    }
}

impl Generator<'_> {
    /// Adds each control op, and around them runs of up to `most` steps.
    fn fill(&mut self, controls: &[Control], most: usize) {
        for control in controls {
            let count = self.dice.rng.usize(..=most / 2);
            self.steps(count);
            self.control(control);
            if self.dice.chance(if matches!(control.op, Op::Cond { .. }) { 30 } else { 8 }) {
                self.control(control);
            }
        }
        let count = self.dice.rng.usize(usize::from(controls.is_empty())..=most);
        self.steps(count);
    }

    fn control(&mut self, control: &Control) {
        let mut args = Vec::new();
        if matches!(control.op, Op::Cond { .. }) {
            args.push(self.flag());
        }
        // The iterations can be counted only if the counter starts from a constant.
        let constant = self.dice.chance(60);
        for (at, ty) in control.takes.iter().enumerate() {
            args.push(match control.fixed.iter().find(|(position, _)| *position == at) {
                Some(&(_, value)) => self.scalar(value, constant),
                None if ty.elements() == 1
                    && self.dice.chance(60)
                    && let Some(id) = self.formula() =>
                {
                    self.fit(id, ty)
                }
                None => self.operand(ty, false),
            });
        }
        self.take_results(control.op.clone(), &args, control.results);
    }

    fn take_results(&mut self, op: Op, args: &[NodeId], count: usize) {
        let id = self.add(op, args);
        for position in 0..count {
            if self.dice.chance(85) {
                let result = self.add(Op::Result(position), &[id]);
                self.pool.push(result);
            }
        }
    }

    pub(super) fn host_call(&mut self, a: NodeId) -> NodeId {
        let args = [a, self.pick(), self.pick()];
        let args = &args[..self.dice.pick(&[0, 1, 1, 2, 3])];
        let types = [self.ty(a), self.dice.tensor_type()];
        let results = types[..self.dice.rng.usize(..=2)].to_vec();
        let (id, count) = (self.dice.rng.u32(..3), results.len());
        self.take_results(Op::HostCall { id, results }, args, count);
        self.pool.pop().unwrap_or(a)
    }

    /// An output of an inner graph: a parameter as it came, or something that was computed.
    fn result(&mut self, ty: &TensorType, parameters: &[NodeId]) -> NodeId {
        let parameter = self.dice.pick(parameters);
        if self.ty(parameter) == *ty && self.dice.chance(60) {
            parameter
        } else if self.dice.chance(70) {
            let value = self.pick();
            self.fit(value, ty)
        } else {
            self.operand(ty, false)
        }
    }
}
