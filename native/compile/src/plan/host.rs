//! A dataflow analysis of which scalars the host computes, so that it decides loops and branches
//! without the device.
//!
//! A flag that follows from constants, from loop state that only ever depends on such values, and
//! from scalars that are read anyway, is computed in registers. Any other is read once, however many
//! branches use it. Registers only shadow the device's values: a kernel that needs a loop's counter
//! still has its own copy, so nothing is ever uploaded.
//!
//! What the host can know flows into loops and branches, and what it needs flows back out.

use rexla_ir::formula::{Formula, Register};
use rexla_ir::{Graph, Module, Node, NodeId, Op};
use rustc_hash::{FxHashMap, FxHashSet};

use super::selects;
use crate::Target;
use crate::trip_count::trip_count;

/// What the host needs in order to know a node's value.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Constants,
    /// Parameters that come in registers.
    Parameters,
    /// This node's value from the device, and constants. It may be the node itself.
    Read(NodeId),
}

/// The host's part in one use of a graph.
pub(super) struct HostScalars {
    sources: Vec<Source>,
    is_needed: Vec<bool>,
    controls: FxHashMap<NodeId, Control>,
}

/// The host's part in a loop or a branch.
pub(super) struct Control {
    /// For the test and the body, or for the two sides.
    pub graphs: [HostScalars; 2],
    /// The positions of their parameters that come in registers.
    pub given: Vec<usize>,
    /// The operands for those positions, and then a branch's flag.
    pub operands: Vec<NodeId>,
    /// The iterations of a counted loop, whose test is never run.
    pub iterations: Option<u64>,
}

impl HostScalars {
    pub fn of_entry(module: &Module, target: &Target) -> Self {
        let entry = module.entry();
        Analysis { module, target }.graph(entry, &vec![false; entry.parameters().len()], None).0
    }

    /// There is none for a call to the host, or for a branch that is to be done by selects.
    pub fn control(&self, id: NodeId) -> Option<&Control> {
        self.controls.get(&id)
    }

    /// The operands that an opaque node takes as buffers, which are all but a flag in a register.
    pub fn buffer_operands<'n>(&self, id: NodeId, node: &'n Node) -> &'n [NodeId] {
        let has_flag = matches!(node.op, Op::Cond { .. }) && self.control(id).is_some();
        &node.args[usize::from(has_flag)..]
    }

    /// The node that must be read before the host can compute `id`.
    pub fn read_for(&self, id: NodeId) -> Option<NodeId> {
        match self.sources[id.index()] {
            Source::Read(source) => Some(source),
            Source::Constants | Source::Parameters => None,
        }
    }

    /// The nodes that must be read before a loop or a branch starts.
    pub fn reads_before(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        let operands = self.control(id).into_iter().flat_map(|control| &control.operands);
        operands.filter_map(|&operand| self.read_for(operand))
    }

    /// Whether the host reads the node, which therefore needs a buffer.
    pub fn reads(&self, id: NodeId) -> bool {
        self.is_needed[id.index()] && self.read_for(id) == Some(id)
    }

    /// Marks what the host needs for `root`, and adds the parameters that are new among it to `found`.
    fn need(&mut self, graph: &Graph, root: NodeId, found: &mut Vec<usize>) {
        let mut pending = vec![root];
        while let Some(id) = pending.pop() {
            if std::mem::replace(&mut self.is_needed[id.index()], true) || self.reads(id) {
                continue;
            }
            match graph.node(id) {
                Node { op: Op::Parameter(at), .. } => found.push(*at),
                node => pending.extend(&node.args),
            }
        }
    }
}

struct Analysis<'a> {
    module: &'a Module,
    target: &'a Target,
}

impl Analysis<'_> {
    /// `offered` marks the parameters that can come in registers, and `flag` is a test's result.
    /// Also gives the positions of those that have to.
    fn graph(
        &self,
        graph: &Graph,
        offered: &[bool],
        flag: Option<NodeId>,
    ) -> (HostScalars, Vec<usize>) {
        let mut host = HostScalars {
            sources: self.sources(graph, offered),
            is_needed: vec![false; graph.node_count()],
            controls: FxHashMap::default(),
        };
        let mut needed = Vec::new();
        flag.into_iter().for_each(|flag| host.need(graph, flag, &mut needed));
        let live = graph.live_nodes();
        let nodes = || graph.nodes().filter(|(id, _)| live[id.index()]);
        let branches = nodes().filter(|(_, node)| matches!(node.op, Op::Cond { .. }));
        let read_for = |node: &Node| {
            host.read_for(node.args[0])
                .filter(|_| !selects::is_cheap(self.module, node, self.target))
        };
        // A cheap branch stays a branch too, if its flag costs no read of its own.
        let read: FxHashSet<NodeId> = branches.filter_map(|(_, node)| read_for(node)).collect();
        for (id, node) in nodes() {
            let control = match node.op {
                Op::While { test, body } => {
                    self.while_loop(graph, node, [test, body].map(|id| self.module.graph(id)))
                }
                Op::Cond { then, otherwise } => {
                    let is_free =
                        |&id: &NodeId| host.read_for(id).is_none_or(|it| read.contains(&it));
                    if !is_free(&node.args[0]) {
                        continue;
                    }
                    let offered: Vec<bool> = node.args[1..].iter().map(is_free).collect();
                    self.branch(node, [then, otherwise].map(|id| self.module.graph(id)), &offered)
                }
                _ => continue,
            };
            control.operands.iter().for_each(|&operand| host.need(graph, operand, &mut needed));
            host.controls.insert(id, control);
        }
        (host, needed)
    }

    fn sources(&self, graph: &Graph, offered: &[bool]) -> Vec<Source> {
        let mut sources: Vec<Source> = Vec::with_capacity(graph.node_count());
        for (id, node) in graph.nodes() {
            // Where a read is needed anyway, the device finishes the work. Else each parameter that
            // joins in could cost a further read before its loop.
            let join = |all, arg: &NodeId| match (all, sources[arg.index()]) {
                (Source::Constants, other) | (other, Source::Constants) => other,
                (a, b) if a == b => a,
                _ => Source::Read(id),
            };
            sources.push(match node.op {
                Op::Parameter(at) if offered[at] => Source::Parameters,
                _ if self.computes(graph, node) => node.args.iter().fold(Source::Constants, join),
                _ => Source::Read(id),
            });
        }
        sources
    }

    /// Whether the host can compute the node from its operands.
    fn computes(&self, graph: &Graph, node: &Node) -> bool {
        self.target.has_host_scalars
            && Register::holds(&node.ty)
            && node.args.iter().all(|&arg| Register::holds(graph.ty(arg)))
            && (matches!(node.op, Op::Const(..))
                || Formula::of(&node.op, node.ty.dtype, |_| Register(0)).is_some())
    }

    fn branch(&self, node: &Node, sides: [&Graph; 2], offered: &[bool]) -> Control {
        let [(then, mut given), (otherwise, more)] = sides.map(|it| self.graph(it, offered, None));
        given.extend(more);
        given.sort_unstable();
        given.dedup();
        let operands = given.iter().map(|at| node.args[1 + at]).chain([node.args[0]]).collect();
        Control { graphs: [then, otherwise], given, operands, iterations: None }
    }

    /// Initial state that the host does not know is read before the loop, which spares a read in each
    /// iteration.
    fn while_loop(&self, outer: &Graph, node: &Node, [test, body]: [&Graph; 2]) -> Control {
        let iterations = trip_count(outer, &node.args, test, body);
        let offered = self.followable_state(body);
        let (in_test, for_test) = self.graph(test, &offered, Some(test.outputs()[0]));
        let (mut in_body, mut pending) = self.graph(body, &offered, None);
        pending.extend(for_test.into_iter().filter(|_| iterations.is_none()));
        let mut is_given = vec![false; offered.len()];
        while let Some(at) = pending.pop() {
            if !std::mem::replace(&mut is_given[at], true) {
                in_body.need(body, body.outputs()[at], &mut pending);
            }
        }
        let given: Vec<usize> = (0..offered.len()).filter(|&at| is_given[at]).collect();
        let operands = given.iter().map(|&at| node.args[at]).collect();
        Control { graphs: [in_test, in_body], given, operands, iterations }
    }

    /// For each position of a loop's state, whether the host can compute it for every iteration: the
    /// largest set of scalars whose next values depend only on each other and on constants.
    fn followable_state(&self, body: &Graph) -> Vec<bool> {
        let mut users: FxHashMap<NodeId, Vec<NodeId>> = FxHashMap::default();
        let mut pending = Vec::new();
        for (id, node) in body.nodes() {
            let operands = match node.op {
                Op::Parameter(at) if self.target.has_host_scalars && Register::holds(&node.ty) => {
                    &body.outputs()[at..=at]
                }
                _ if self.computes(body, node) => &node.args[..],
                _ => {
                    pending.push(id);
                    continue;
                }
            };
            operands.iter().for_each(|&operand| users.entry(operand).or_default().push(id));
        }
        let mut is_followed = vec![true; body.node_count()];
        while let Some(id) = pending.pop() {
            is_followed[id.index()] = false;
            pending.extend(users.remove(&id).into_iter().flatten());
        }
        body.parameters().iter().map(|id| is_followed[id.index()]).collect()
    }
}
