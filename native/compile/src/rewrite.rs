//! The walk that all passes over graphs share: copy the live nodes in order, through a rule.

use rexla_ir::graph::Builder;
use rexla_ir::{Error, Graph, GraphId, Module, NodeId, Op, TensorType};
use rustc_hash::FxHashSet;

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

/// A [`Rule`] that also looks at how the old graph uses the node.
pub(crate) type SiteRule<'a> = dyn Fn(&mut Builder, &Op, &[NodeId], Site) -> Result<Rewritten> + 'a;

/// A node of the graph that is being copied.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub graph: &'a Graph,
    pub id: NodeId,
    pub usage: &'a Usage,
}

/// How the nodes of a graph are used on the way to some of them.
pub(crate) struct Usage {
    /// For each node, how many operands and roots name it.
    uses: Vec<u32>,
    results: FxHashSet<(NodeId, usize)>,
}

impl Usage {
    /// Follows the operands of `roots`, but not those of a node that `is_given`.
    pub fn of(
        graph: &Graph,
        roots: impl IntoIterator<Item = NodeId>,
        is_given: impl Fn(NodeId) -> bool,
    ) -> Self {
        let (mut uses, mut results) = (vec![0u32; graph.node_count()], FxHashSet::default());
        roots.into_iter().for_each(|id| uses[id.index()] += 1);
        for (id, node) in graph.nodes().rev() {
            if uses[id.index()] > 0 && !is_given(id) {
                node.args.iter().for_each(|arg| uses[arg.index()] += 1);
                if let Op::Result(position) = node.op {
                    results.insert((node.args[0], position));
                }
            }
        }
        Self { uses, results }
    }

    pub fn count(&self, id: NodeId) -> u32 {
        self.uses[id.index()]
    }

    pub fn needs_result(&self, id: NodeId, position: usize) -> bool {
        self.results.contains(&(id, position))
    }
}

/// Rewrites every graph that the entry can reach. Their parameters and the types of their outputs
/// stay as they are.
pub(crate) fn rewrite(module: &Module, rule: &Rule) -> Result<Module> {
    rewrite_sites(module, &|builder, op, args, site| {
        rule(builder, op, args, site.graph.ty(site.id))
    })
}

/// As [`rewrite`].
pub(crate) fn rewrite_sites(module: &Module, rule: &SiteRule) -> Result<Module> {
    let mut builder = Builder::default();
    let mut graphs: Vec<Option<GraphId>> = Vec::with_capacity(module.graphs().len());
    for (graph, is_reached) in module.graphs().iter().zip(reached(module)) {
        let rename = |id: GraphId| graphs[id.0 as usize].expect("a live node's graph is reached");
        let renaming = |builder: &mut Builder, op: &Op, args: &[NodeId], site: Site| match op {
            _ if op.is_control() => rule(builder, &op.with_graphs(rename), args, site),
            _ => rule(builder, op, args, site),
        };
        let id = is_reached.then(|| {
            builder.subgraph(&graph.types(graph.parameters()), |builder, parameters| {
                inline(builder, graph, parameters, &renaming)
            })
        });
        graphs.push(id.transpose()?);
    }
    builder.finish()
}

/// For each graph, whether a run can enter it.
fn reached(module: &Module) -> Vec<bool> {
    let mut reached = vec![false; module.graphs().len()];
    reached[module.graphs().len() - 1] = true;
    // The first graph can run no other.
    for (at, graph) in module.graphs().iter().enumerate().skip(1).rev() {
        if reached[at] {
            let live = graph.nodes().zip(graph.live_nodes()).filter(|(_, live)| *live);
            let inner = live.flat_map(|((_, node), _)| node.op.graphs());
            inner.for_each(|id| reached[id.0 as usize] = true);
        }
    }
    reached
}

/// Copies `graph` into the open graph with `args` for its parameters, and returns its outputs.
pub(crate) fn inline(
    builder: &mut Builder,
    graph: &Graph,
    args: &[NodeId],
    rule: &SiteRule,
) -> Result<Vec<NodeId>> {
    let given = graph.parameters().iter().copied().zip(args.iter().copied());
    copy(builder, graph, given, graph.outputs(), graph.effects(), rule)
}

/// Copies what `roots` and `effects` need into the open graph, and returns the copies of `roots`.
/// `given` pairs nodes with what stands for them, and covers the parameters that are needed.
pub(crate) fn copy(
    builder: &mut Builder,
    graph: &Graph,
    given: impl IntoIterator<Item = (NodeId, NodeId)>,
    roots: &[NodeId],
    effects: &[NodeId],
    rule: &SiteRule,
) -> Result<Vec<NodeId>> {
    let mut copies: Vec<Option<Rewritten>> = vec![None; graph.node_count()];
    given.into_iter().for_each(|(old, new)| copies[old.index()] = Some(Rewritten::Node(new)));
    let all_roots = roots.iter().chain(effects).copied();
    let usage = Usage::of(graph, all_roots, |id| copies[id.index()].is_some());
    let tensors = |ids: &[NodeId], copies: &[Option<Rewritten>]| -> Vec<NodeId> {
        let copy = |id: &NodeId| match copies[id.index()] {
            Some(Rewritten::Node(copy)) => copy,
            _ => unreachable!("a live node's operands are live, and only `result` takes a list"),
        };
        ids.iter().map(copy).collect()
    };
    for (id, node) in graph.nodes() {
        if usage.count(id) == 0 || copies[id.index()].is_some() {
            continue;
        }
        copies[id.index()] = Some(match node.op {
            Op::Result(at) if let Some(Rewritten::Results(all)) = &copies[node.args[0].index()] => {
                Rewritten::Node(all[at])
            }
            _ => {
                let site = Site { graph, id, usage: &usage };
                builder.set_origin(graph.origin(id));
                rule(builder, &node.op, &tensors(&node.args, &copies), site)?
            }
        });
    }
    Ok(tensors(roots, &copies))
}
