//! Makes a failing case smaller, one edit at a time, for as long as it still fails.

use std::collections::HashMap;
use std::sync::Arc;

use rexla_ir::graph::Builder;
use rexla_ir::{Graph, GraphId, Literal, Module, NodeId, Op};

use crate::data::Values;
use crate::{Case, Tensor};

#[derive(Clone, PartialEq)]
enum Edit {
    /// The entry returns only these nodes.
    Return(Vec<NodeId>),
    /// A node of the entry becomes an input with the value that it had.
    Cut(NodeId),
    /// A node of a graph gives way to one of its operands, of the same type.
    Bypass(usize, NodeId, NodeId),
    /// A graph loses a node that was kept only for its host calls.
    Silence(usize, NodeId),
    /// An inner graph becomes the entry.
    Enter(usize),
}

/// `fault` gives a case's fault, if it has one. `message` is that of `case`.
pub fn shrink(
    mut case: Case,
    mut message: String,
    fault: impl Fn(&Case) -> Option<String>,
) -> (Case, String) {
    loop {
        let smaller = edits(&case.module).into_iter().find_map(|edit| {
            let edited = apply(&case, &edit).filter(|edited| size(edited) < size(&case))?;
            fault(&edited).map(|message| (edited, message))
        });
        match smaller {
            Some(smaller) => (case, message) = smaller,
            None => return (case, message),
        }
    }
}

fn size(case: &Case) -> usize {
    let size =
        |graph: &Graph| 2 * graph.node_count() - graph.parameters().len() + graph.outputs().len();
    case.module.graphs().iter().map(size).sum()
}

/// The edits to try, those that remove most first.
fn edits(module: &Module) -> Vec<Edit> {
    let entry = module.entry();
    let tensors =
        || entry.nodes().filter(|(_, node)| !node.op.has_several_results()).map(|(id, _)| id);
    let mut edits: Vec<_> = (0..module.graphs().len() - 1).map(Edit::Enter).collect();
    edits.extend(tensors().map(|id| Edit::Return(vec![id])));
    let outputs = entry.outputs();
    let without = |at: usize| Edit::Return([&outputs[..at], &outputs[at + 1..]].concat());
    edits.extend((0..outputs.len()).map(without));
    edits.extend(tensors().rev().map(Edit::Cut));
    for (at, graph) in module.graphs().iter().enumerate() {
        for (id, node) in graph.nodes().rev() {
            if node.op.has_several_results() {
                edits.push(Edit::Silence(at, id));
            } else if !matches!(node.op, Op::Result(_)) {
                let alike = node.args.iter().filter(|&&arg| *graph.ty(arg) == node.ty);
                edits.extend(alike.map(|&arg| Edit::Bypass(at, id, arg)));
            }
        }
    }
    edits
}

fn apply(case: &Case, edit: &Edit) -> Option<Case> {
    let cut = match *edit {
        Edit::Cut(id) => Some(value_of(case, id)?),
        _ => None,
    };
    let builder = Builder::default();
    let mut copy = Rewrite { case, edit, cut, builder, ids: HashMap::new(), inputs: Vec::new() };
    if let Edit::Enter(at) = *edit {
        copy.graph(at)?;
        return Some(Case::new(copy.builder.finish().ok()?, Values::Small));
    }
    copy.graph(case.module.graphs().len() - 1)?;
    Some(Case { module: Arc::new(copy.builder.finish().ok()?), inputs: copy.inputs })
}

/// A value that a node of the entry may have.
fn value_of(case: &Case, id: NodeId) -> Option<Tensor> {
    let expected = apply(case, &Edit::Return(vec![id]))?.expected().ok()?;
    let value = &expected.outputs[0];
    Some(value.map(|element| element.exact().unwrap_or(Literal::int(value.ty.dtype, 1))))
}

/// Copies what is still needed after an edit.
struct Rewrite<'a> {
    case: &'a Case,
    edit: &'a Edit,
    cut: Option<Tensor>,
    builder: Builder,
    ids: HashMap<usize, GraphId>,
    inputs: Vec<Tensor>,
}

impl Rewrite<'_> {
    fn graph(&mut self, at: usize) -> Option<GraphId> {
        if let Some(&id) = self.ids.get(&at) {
            return Some(id);
        }
        let module = &self.case.module;
        let (graph, is_entry) = (&module.graphs()[at], at + 1 == module.graphs().len());
        let edit = self.edit;
        let is_cut = |id| is_entry && *edit == Edit::Cut(id);
        let resolve = |&id: &NodeId| match *edit {
            Edit::Bypass(graph, from, to) if (graph, from) == (at, id) => to,
            _ => id,
        };
        let outputs: Vec<_> = match edit {
            Edit::Return(outputs) if is_entry => outputs.clone(),
            _ => graph.outputs().iter().map(resolve).collect(),
        };

        let mut needed = vec![false; graph.node_count()];
        outputs.iter().for_each(|id| needed[id.index()] = true);
        let mut kept = Vec::new();
        for (id, node) in graph.nodes().rev() {
            let calls = matches!(node.op, Op::HostCall { .. })
                || node.op.graphs().iter().any(|&inner| module.graph(inner).has_effects());
            let fixed = !is_entry && matches!(node.op, Op::Parameter(_));
            if needed[id.index()] || fixed || (calls && *edit != Edit::Silence(at, id)) {
                let args = node.args.iter().filter(|_| !is_cut(id)).map(resolve);
                args.for_each(|arg| needed[arg.index()] = true);
                kept.push((
                    id,
                    node,
                    if is_cut(id) { node.op.clone() } else { self.op(&node.op)? },
                ));
            }
        }

        let builder = &mut self.builder;
        let mut new = HashMap::new();
        for (id, node, op) in kept.into_iter().rev() {
            let input = match op {
                _ if is_cut(id) => self.cut.clone(),
                Op::Parameter(position) if is_entry => Some(self.case.inputs[position].clone()),
                _ => None,
            };
            let added = if input.is_some() || matches!(op, Op::Parameter(_)) {
                builder.parameter(node.ty.clone())
            } else {
                builder.add(op, &node.args.iter().map(|arg| new[&resolve(arg)]).collect::<Vec<_>>())
            };
            self.inputs.extend(input);
            new.insert(id, added.ok()?);
        }
        let id = builder.close(outputs.iter().map(|id| new[id]).collect()).ok()?;
        self.ids.insert(at, id);
        Some(id)
    }

    /// `op`, naming copies of the graphs that it runs.
    fn op(&mut self, op: &Op) -> Option<Op> {
        let mut copy = |id: GraphId| self.graph(id.0 as usize);
        Some(match *op {
            Op::While { test, body } => Op::While { test: copy(test)?, body: copy(body)? },
            Op::Cond { then, otherwise } => {
                Op::Cond { then: copy(then)?, otherwise: copy(otherwise)? }
            }
            _ => op.clone(),
        })
    }
}
