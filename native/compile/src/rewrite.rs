//! The walk that all passes over graphs share: copy the live nodes in order, through a rule.

use rexla_ir::graph::Builder;
use rexla_ir::{Error, Graph, GraphId, Module, NodeId, Op, TensorType};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// What a node becomes.
#[derive(Clone)]
pub(crate) enum Rewritten {
    Node(NodeId),
    /// The results of an op that has several, where the op itself is gone.
    Results(Vec<NodeId>),
}

/// Adds the replacement of an op, given its operands in the new graph and its old result type.
pub(crate) type Rule<'a> =
    dyn Fn(&mut Builder, &Op, &[NodeId], &TensorType) -> Result<Rewritten> + 'a;

/// Rewrites every graph. Their parameters and the types of their outputs stay as they are.
pub(crate) fn rewrite(module: &Module, rule: &Rule) -> Result<Module> {
    let mut builder = Builder::default();
    let mut graphs: Vec<GraphId> = Vec::with_capacity(module.graphs().len());
    for graph in module.graphs() {
        let renaming = |builder: &mut Builder, op: &Op, args: &[NodeId], ty: &TensorType| match op {
            _ if op.is_control() => {
                rule(builder, &op.with_graphs(|id| graphs[id.0 as usize]), args, ty)
            }
            _ => rule(builder, op, args, ty),
        };
        let id = builder.subgraph(&graph.types(graph.parameters()), |builder, parameters| {
            inline(builder, graph, parameters, &renaming)
        })?;
        graphs.push(id);
    }
    builder.finish()
}

/// Copies `graph` into the open graph with `args` for its parameters, and returns its outputs.
pub(crate) fn inline(
    builder: &mut Builder,
    graph: &Graph,
    args: &[NodeId],
    rule: &Rule,
) -> Result<Vec<NodeId>> {
    let live = graph.live_nodes();
    let mut copies: Vec<Option<Rewritten>> = vec![None; graph.node_count()];
    let tensors = |ids: &[NodeId], copies: &[Option<Rewritten>]| -> Vec<NodeId> {
        let copy = |id: &NodeId| match copies[id.index()] {
            Some(Rewritten::Node(copy)) => copy,
            _ => unreachable!("a live node's operands are live, and only `result` takes a list"),
        };
        ids.iter().map(copy).collect()
    };
    for (id, node) in graph.nodes().filter(|(id, _)| live[id.index()]) {
        copies[id.index()] = Some(match node.op {
            Op::Parameter(at) => Rewritten::Node(args[at]),
            Op::Result(at) if let Some(Rewritten::Results(all)) = &copies[node.args[0].index()] => {
                Rewritten::Node(all[at])
            }
            _ => rule(builder, &node.op, &tensors(&node.args, &copies), &node.ty)?,
        });
    }
    Ok(tensors(graph.outputs(), &copies))
}
