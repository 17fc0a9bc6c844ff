//! The forward pass: each value's layout, from those of the parameters.
//!
//! A loop's state takes the cuts that its body gives it, until they no longer change.

use rexla_ir::{Graph, GraphId, Module, Node, NodeId, Op, ReduceOp};

use crate::layout::Layout;
use crate::split::Split;
use crate::sums::{Uses, accumulators};
use crate::{Mesh, Sharding};

/// The passes over loops after their first visit at most this many times the module's nodes. Any layout
/// of the state is right, so stopping early costs only speed. Guessed.
const MAX_REVISITS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Value {
    /// As it is computed.
    pub layout: Layout,
    /// As it is returned. That follows from the inputs' shardings alone, so no estimate of a cost
    /// decides the shape of a result.
    pub natural: Sharding,
}

impl Value {
    fn reduced(&self) -> Self {
        Self { layout: Layout::of(self.layout.sharding.clone()), natural: self.natural.clone() }
    }

    /// Takes on the cuts of `other` that fit its own.
    fn absorb(&mut self, other: &Self) {
        let partial = &self.layout.partial;
        self.layout.sharding.extend(&other.layout.sharding, |axis| !partial.contains(&axis));
        self.natural.extend(&other.natural, |_| true);
    }
}

pub(crate) enum Work<'m> {
    /// A parameter, or one of another node's results.
    Given,
    Op(Split),
    /// A loop or a branch, with the layouts of its operands and then its graphs as `Op::graphs` lists them.
    Control {
        operands: Vec<Layout>,
        graphs: Box<[Layouts<'m>; 2]>,
        results: Vec<Value>,
    },
}

pub(crate) struct Placed<'m> {
    pub work: Work<'m>,
    pub value: Value,
    /// The layout from which its users start.
    pub held: Layout,
}

impl Placed<'_> {
    /// Whether it is sent before any user takes it.
    pub fn is_sent(&self) -> bool {
        self.held != self.value.layout
    }

    /// The layout in which `node`, which this describes, takes each of its operands.
    pub fn operands(&self, graph: &Graph, node: &Node) -> Vec<Layout> {
        match &self.work {
            Work::Given => Vec::new(),
            Work::Op(split) => {
                let layout = |(at, &arg)| split.operand(&node.op, at, graph.ty(arg).rank());
                node.args.iter().enumerate().map(layout).collect()
            }
            Work::Control { operands, .. } => operands.clone(),
        }
    }
}

/// The layouts in one graph, at one place that runs it.
pub(crate) struct Layouts<'m> {
    pub graph: &'m Graph,
    /// `None` for a dead node. Every parameter has one.
    pub nodes: Vec<Option<Placed<'m>>>,
    /// In which the outputs are returned.
    pub outputs: Vec<Layout>,
    uses: Uses,
    /// For each parameter, what ops take it for.
    followed: Vec<Value>,
}

impl<'m> Layouts<'m> {
    pub fn node(&self, id: NodeId) -> &Placed<'m> {
        self.nodes[id.index()].as_ref().expect("a live node's operands are live")
    }

    /// A value as a user may count on it. If it has several, it is reduced once for all.
    fn seen(&self, id: NodeId) -> Value {
        let value = match self.graph.node(id).op {
            Op::Parameter(at) => &self.followed[at],
            _ => &self.node(id).value,
        };
        if self.uses.is_single(id) { value.clone() } else { value.reduced() }
    }

    fn results(&self) -> impl Iterator<Item = Value> {
        self.graph.outputs().iter().map(|&id| self.seen(id))
    }

    fn returning(mut self, values: &[Value]) -> Self {
        self.outputs = values.iter().map(|value| value.layout.clone()).collect();
        self
    }
}

pub(crate) struct Propagator<'m, 'a> {
    module: &'m Module,
    mesh: &'a Mesh,
    revisits: usize,
    /// Of nodes, so far.
    visits: usize,
}

impl<'m, 'a> Propagator<'m, 'a> {
    pub fn new(module: &'m Module, mesh: &'a Mesh) -> Self {
        Self { module, mesh, revisits: MAX_REVISITS * module.nodes().count(), visits: 0 }
    }

    /// The inputs have the shardings `held`, but ops follow only the cuts of those that are `followed`.
    pub fn entry(&mut self, held: &[Sharding], followed: &[Sharding]) -> Layouts<'m> {
        let input = |(sharding, natural): (&Sharding, &Sharding)| Value {
            layout: Layout::of(sharding.clone()),
            natural: natural.clone(),
        };
        let values =
            |shardings: &[Sharding]| shardings.iter().zip(followed).map(input).collect::<Vec<_>>();
        self.following(self.module.entry(), &values(held), values(followed))
    }

    fn graph(&mut self, graph: &'m Graph, inputs: &[Value]) -> Layouts<'m> {
        self.following(graph, inputs, inputs.to_vec())
    }

    fn following(
        &mut self,
        graph: &'m Graph,
        inputs: &[Value],
        followed: Vec<Value>,
    ) -> Layouts<'m> {
        self.visits += graph.node_count();
        let live = graph.live_nodes();
        let uses = Uses::new(graph, &live);
        let mut layouts = Layouts { graph, nodes: Vec::new(), outputs: Vec::new(), uses, followed };
        for (id, node) in graph.nodes() {
            let placed = match node.op {
                Op::Parameter(at) => Some((Work::Given, inputs[at].clone())),
                _ if !live[id.index()] => None,
                _ => Some(self.node(&layouts, id, node)),
            };
            let place = |(work, value): (Work<'m>, Value)| Placed {
                held: value.layout.clone(),
                work,
                value,
            };
            layouts.nodes.push(placed.map(place));
        }
        layouts
    }

    fn node(&mut self, layouts: &Layouts<'m>, id: NodeId, node: &Node) -> (Work<'m>, Value) {
        let graph = layouts.graph;
        // A loop or a branch takes its operands as they are held, or all its weights would be gathered at once.
        let settled = || node.args.iter().map(|&arg| layouts.node(arg).value.reduced()).collect();
        let result = |split: &Split, args: &[NodeId]| {
            let natural: Vec<_> =
                args.iter().map(|&arg| &layouts.node(arg).value.natural).collect();
            let rank = node.ty.rank();
            Value {
                layout: split.result(rank),
                natural: split.natural(graph, args, &natural, rank),
            }
        };
        let nothing =
            || Value { layout: Layout::of(Sharding::default()), natural: Sharding::default() };
        match node.op {
            Op::While { test, body } => (self.repeat(test, body, settled()), nothing()),
            Op::Cond { then, otherwise } => (self.branch([then, otherwise], settled()), nothing()),
            Op::Result(at) => match &layouts.node(node.args[0]).work {
                Work::Control { results, .. } => (Work::Given, results[at].clone()),
                Work::Op(split) => (Work::Given, result(split, &graph.node(node.args[0]).args)),
                Work::Given => unreachable!("`result` takes an op that has several results"),
            },
            _ => {
                let args: Vec<_> = node.args.iter().map(|&arg| layouts.seen(arg)).collect();
                let split =
                    Split::choose(self.mesh, graph, node, &args, layouts.uses.is_term(graph, id));
                let value = if node.op.has_several_results() {
                    nothing()
                } else {
                    result(&split, &node.args)
                };
                (Work::Op(split), value)
            }
        }
    }

    fn repeat(&mut self, test: GraphId, body: GraphId, mut state: Vec<Value>) -> Work<'m> {
        let (test, body) = (self.module.graph(test), self.module.graph(body));
        let accumulators = accumulators(test, body);
        let layouts = loop {
            let before = self.visits;
            let layouts = self.graph(body, &state);
            let mut next = state.clone();
            for (at, (value, result)) in next.iter_mut().zip(layouts.results()).enumerate() {
                value.absorb(&result);
                if accumulators[at] {
                    let Layout { sharding, partial, .. } = &value.layout;
                    let terms = partial.iter().chain(result.layout.terms()).copied();
                    let terms = terms.filter(|&axis| !sharding.uses(axis)).collect();
                    value.layout = Layout::partial(sharding.clone(), terms, ReduceOp::Sum);
                }
            }
            match self.revisits.checked_sub(self.visits - before) {
                Some(left) if next != state => (self.revisits, state) = (left, next),
                _ => break layouts,
            }
        };
        let mut test = self.graph(test, &state);
        test.outputs = vec![Layout::of(Sharding::default())];
        let body = layouts.returning(&state);
        Work::Control {
            operands: body.outputs.clone(),
            graphs: Box::new([test, body]),
            results: state,
        }
    }

    /// `args` start with the flag.
    fn branch(&mut self, sides: [GraphId; 2], args: Vec<Value>) -> Work<'m> {
        let sides = sides.map(|id| self.graph(self.module.graph(id), &args[1..]));
        let joined = sides[0].results().zip(sides[1].results()).map(|(first, second)| {
            let mut value = first.reduced();
            value.absorb(&second);
            value
        });
        let results: Vec<Value> = joined.collect();
        let operands = args.into_iter().map(|arg| arg.layout).collect();
        Work::Control {
            operands,
            graphs: Box::new(sides.map(|side| side.returning(&results))),
            results,
        }
    }
}
