//! Chooses the loop state that is carried without its repeats, and the updates that work on that copy.

use rexla_ir::{Graph, GraphId, Module, Node, NodeId, Op, Routine};
use rustc_hash::FxHashMap;

use super::analysis::{self, Repeat, Repeats};
use crate::fuse::{is_alias, stored_operands};

/// Smaller state costs no more than the work of expanding it. Guessed.
const MIN_ELEMENTS: i64 = 64;

/// A loop whose repeats have not settled after this many passes over its body is left alone, which keeps
/// the analysis linear.
const MAX_PASSES: usize = 6;

/// The nodes that are computed without a repeat.
pub(super) type Compacted = FxHashMap<NodeId, Repeat>;

/// What a graph that takes compact state does with it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// It gives the next state.
    Body,
    /// A loop's test or a side of a branch, whose results are whole.
    Reader,
}

#[derive(Default)]
pub(super) struct Choice {
    /// For each loop that changes, what each position of its state leaves out.
    pub loops: FxHashMap<NodeId, Vec<Option<Repeat>>>,
    /// The updates that make the first state of those loops.
    pub updates: Compacted,
}

pub(super) fn choose(module: &Module, graph: &Graph) -> Choice {
    let mut choice = Choice::default();
    if !graph.nodes().any(|(_, node)| matches!(node.op, Op::While { .. })) {
        return choice;
    }
    let mut known: Vec<Repeats> = Vec::with_capacity(graph.node_count());
    for (id, node) in graph.nodes() {
        if let Op::While { test, body } = node.op {
            let first = node.args.iter().map(|&arg| match graph.ty(arg).elements() {
                MIN_ELEMENTS.. => known[arg.index()].clone(),
                _ => Repeats::new(),
            });
            if let Some(state) = of_state(module, [test, body], first.collect()) {
                add_updates(graph, &node.args, &state, &mut choice.updates);
                choice.loops.insert(id, state);
            }
        }
        known.push(match node.op {
            Op::Result(at) if let Some(state) = choice.loops.get(&node.args[0]) => {
                state[at].into_iter().collect()
            }
            _ => analysis::of_node(graph, node, &known),
        });
    }
    choice
}

/// What each argument of a branch leaves out, unless none is compacted.
pub(super) fn of_branch(node: &Node, compacted: &Compacted) -> Option<Vec<Option<Repeat>>> {
    let given: Vec<_> = node.args[1..].iter().map(|arg| compacted.get(arg).copied()).collect();
    given.iter().any(Option::is_some).then_some(given)
}

/// The nodes of a graph that hold the state which it takes, or read a part of that.
pub(super) fn inside(graph: &Graph, role: Role, state: &[Option<Repeat>]) -> Compacted {
    let parameters = graph.parameters().iter().zip(state);
    let mut all: Compacted = parameters.filter_map(|(&id, &it)| Some((id, it?))).collect();
    if role == Role::Body {
        add_updates(graph, graph.outputs(), state, &mut all);
    }
    for (id, node) in graph.nodes() {
        let Some((operand, &repeat)) = node.args.first().and_then(|it| all.get_key_value(it))
        else {
            continue;
        };
        let own = match node.op {
            Op::Reshape(_) => repeat.axis(&node.ty.dims).map(|_| repeat),
            Op::DynamicSlice(_) => repeat.moved([&graph.ty(*operand).dims, &node.ty.dims], Some),
            _ => None,
        };
        if let Some(own) = own {
            all.entry(id).or_insert(own);
        }
    }
    all
}

/// The greatest repeat that each position has in every iteration, by a fixed point from those of the
/// first state. `None` if no position gains.
fn of_state(
    module: &Module,
    ids: [GraphId; 2],
    mut state: Vec<Repeats>,
) -> Option<Vec<Option<Repeat>>> {
    let [test, body] = ids.map(|id| module.graph(id));
    (0..MAX_PASSES).find(|_| {
        state.iter().all(Repeats::is_empty) || {
            let known = analysis::of_graph(body, &state);
            let pairs = state.iter().zip(body.outputs());
            let next: Vec<_> =
                pairs.map(|(it, id)| analysis::common(it, &known[id.index()])).collect();
            std::mem::replace(&mut state, next) == state
        }
    })?;
    let greatest = |all: &Repeats| all.iter().copied().max_by_key(|it| it.count);
    let mut state: Vec<_> = state.iter().map(greatest).collect();
    // Giving up one position can make another's copy needed, as when two trade places.
    (0..MAX_PASSES).find(|_| {
        state.iter().all(Option::is_none) || {
            let copied = [(test, Role::Reader), (body, Role::Body)]
                .map(|(graph, role)| copied(module, graph, role, &state))
                .concat();
            copied.iter().for_each(|&at| state[at] = None);
            copied.is_empty()
        }
    })?;
    state.iter().any(Option::is_some).then_some(state)
}

/// The positions of the state that each run of the graph would have to write out in full, because something
/// takes them only from a buffer.
fn copied(module: &Module, graph: &Graph, role: Role, state: &[Option<Repeat>]) -> Vec<usize> {
    let (compacted, live) = (inside(graph, role, state), graph.live_nodes());
    // For each node, the position of the state whose buffer it has.
    let mut holds: Vec<Option<usize>> = Vec::with_capacity(graph.node_count());
    let mut in_full: Vec<NodeId> = Vec::new();
    for (id, node) in graph.nodes() {
        holds.push(match node.op {
            Op::Parameter(at) => state[at].map(|_| at),
            _ if is_alias(node) || is_update(node) => holds[node.args[0].index()],
            _ => None,
        });
        match node.op {
            _ if !live[id.index()] || compacted.contains_key(&id) && node.op == Op::UpdateSlice => {
            }
            Op::Cond { .. } if let Some(given) = of_branch(node, &compacted) => {
                let sides = node.op.graphs().into_iter().map(|side| module.graph(side));
                let inner = sides.flat_map(|side| copied(module, side, Role::Reader, &given));
                let plain = (0..given.len()).filter(|&at| given[at].is_none());
                in_full.extend(inner.chain(plain).map(|at| node.args[1 + at]));
            }
            Op::UpdateSlice => in_full.push(node.args[0]),
            _ => in_full
                .extend(stored_operands(node).iter().skip(compacted.contains_key(&id).into())),
        }
    }
    let outputs = graph.outputs().iter().enumerate();
    let stays = |at: usize, id| {
        role == Role::Body && compacted.get(id) == state[at].as_ref() && state[at].is_some()
    };
    in_full.extend(outputs.filter(|&(at, id)| !stays(at, id)).map(|(_, id)| id));
    in_full.into_iter().filter_map(|id| holds[id.index()]).collect()
}

fn is_update(node: &Node) -> bool {
    matches!(node.op, Op::UpdateSlice | Op::Routine(Routine::Scatter { .. }))
}

/// Adds the chain of updates that ends in each of `ends`. The analysis finds a repeat in an update only if
/// both of its operands have it.
fn add_updates(graph: &Graph, ends: &[NodeId], state: &[Option<Repeat>], all: &mut Compacted) {
    for (&end, &repeat) in ends.iter().zip(state) {
        let mut next = repeat.map(|it| (end, it));
        while let Some((id, repeat)) = next.filter(|(id, _)| !all.contains_key(id)) {
            let node = graph.node(id);
            let operand = || &graph.ty(node.args[0]).dims[..];
            let before = match node.op {
                Op::Reshape(_) => repeat.axis(operand()).map(|_| repeat),
                Op::Pad(_) => repeat.moved([&node.ty.dims, operand()], Some),
                _ if is_update(node) => Some(repeat),
                _ => break,
            };
            all.insert(id, repeat);
            next = before.map(|it| (node.args[0], it));
        }
    }
}
