//! Writes the partitioned module. Each of its graphs takes the device's position as a last parameter.

use rexla_ir::graph::Builder;
use rexla_ir::{DType, GraphId, Module, Node, NodeId, Op, TensorType};
use rustc_hash::FxHashMap;

use crate::layout::Layout;
use crate::local::Operands;
use crate::order::stages;
use crate::propagate::{Layouts, Work};
use crate::reshard::Transit;
use crate::scope::Scope;
use crate::{Call, Mesh, Result};

/// Values are sent when so many bytes of them wait, which bounds the memory that a
/// collective takes. Guessed.
const MAX_PENDING_BYTES: u64 = 32 << 20;

pub(crate) fn emit(mesh: &Mesh, layouts: &Layouts) -> Result<(Module, Vec<Call>)> {
    let (mut builder, mut calls) = (Builder::default(), Vec::new());
    graph(&mut builder, &mut calls, mesh, layouts, false)?;
    Ok((builder.finish()?, calls))
}

/// The body of a loop returns the position too.
fn graph(
    builder: &mut Builder,
    calls: &mut Vec<Call>,
    mesh: &Mesh,
    layouts: &Layouts,
    is_body: bool,
) -> Result<GraphId> {
    let graph = layouts.graph;
    let shard = |&id: &NodeId| {
        let (ty, layout) = (graph.ty(id), &layouts.node(id).value.layout);
        TensorType::new(ty.dtype, &layout.sharding.shard(mesh, &ty.dims))
    };
    let types = graph.parameters().iter().map(shard).chain([TensorType::scalar(DType::S64)]);
    builder.subgraph(&types.collect::<Vec<_>>(), |builder, parameters| {
        let position = parameters[parameters.len() - 1];
        let scope = Scope { builder, calls, mesh, position };
        let locals = vec![None; graph.node_count()];
        let mut writer = Writer { scope, layouts, locals, others: FxHashMap::default() };
        writer.nodes(parameters)?;
        let mut outputs = writer.fetch(graph.outputs(), &layouts.outputs)?;
        outputs.extend(is_body.then_some(position));
        Ok(outputs)
    })
}

struct Writer<'a, 'm> {
    scope: Scope<'a>,
    layouts: &'a Layouts<'m>,
    /// What each node has become, in the layout in which it is held once its stage has ended.
    locals: Vec<Option<NodeId>>,
    /// The nodes that have been brought to other layouts.
    others: FxHashMap<(NodeId, Layout), NodeId>,
}

impl Writer<'_, '_> {
    fn nodes(&mut self, parameters: &[NodeId]) -> Result<()> {
        let (layouts, graph) = (self.layouts, self.layouts.graph);
        for stage in stages(layouts).chunk_by(|a, b| a.0 == b.0) {
            let (mut pending, mut bytes) = (Vec::new(), 0);
            for &(_, id) in stage {
                self.scope.builder.set_origin(graph.origin(id));
                let local = match graph.node(id) {
                    &Node { op: Op::Parameter(at), .. } => parameters[at],
                    node => self.node(id, node)?,
                };
                self.locals[id.index()] = Some(local);
                if layouts.node(id).is_sent() {
                    pending.push(id);
                    bytes += self.scope.ty(local).bytes();
                }
                if bytes >= MAX_PENDING_BYTES {
                    self.send(&std::mem::take(&mut pending))?;
                    bytes = 0;
                }
            }
            self.send(&pending)?;
        }
        Ok(())
    }

    fn local(&self, id: NodeId) -> NodeId {
        self.locals[id.index()].expect("a node is written after its operands")
    }

    fn node(&mut self, id: NodeId, node: &Node) -> Result<NodeId> {
        let (graph, placed) = (self.layouts.graph, self.layouts.node(id));
        if let Op::Result(_) = node.op {
            return self.scope.builder.add(node.op.clone(), &[self.local(node.args[0])]);
        }
        let layouts = placed.operands(graph, node);
        let mut ids = self.fetch(&node.args, &layouts)?;
        let Work::Control { graphs, .. } = &placed.work else {
            let operands = Operands { ids: &ids, layouts: &layouts };
            return self.scope.local(graph, node, operands, &placed.value.layout);
        };
        let Scope { builder, calls, mesh, position } = &mut self.scope;
        let is_loop = matches!(node.op, Op::While { .. });
        let first = self::graph(builder, calls, mesh, &graphs[0], false)?;
        let second = self::graph(builder, calls, mesh, &graphs[1], is_loop)?;
        ids.push(*position);
        builder.set_origin(graph.origin(id));
        match is_loop {
            true => builder.add(Op::While { test: first, body: second }, &ids),
            false => builder.add(Op::Cond { then: first, otherwise: second }, &ids),
        }
    }

    fn transit(&self, id: NodeId, layout: &Layout, wanted: &Layout) -> Transit {
        let dtype = self.layouts.graph.ty(id).dtype;
        Transit { id: self.local(id), dtype, layout: layout.clone(), wanted: wanted.clone() }
    }

    /// Brings new values to the layouts in which they are held.
    fn send(&mut self, ids: &[NodeId]) -> Result<()> {
        self.scope.builder.set_origin(None);
        let transit = |&id: &NodeId| {
            self.transit(id, &self.layouts.node(id).value.layout, &self.layouts.node(id).held)
        };
        let sent = self.scope.reshard(ids.iter().map(transit).collect())?;
        ids.iter().zip(sent).for_each(|(id, local)| self.locals[id.index()] = Some(local));
        Ok(())
    }

    /// Nodes in the layouts that are wanted. Each is brought to a layout only once.
    fn fetch(&mut self, ids: &[NodeId], wanted: &[Layout]) -> Result<Vec<NodeId>> {
        let is_held = |id: NodeId, layout: &Layout| self.layouts.node(id).held == *layout;
        let keys = || ids.iter().copied().zip(wanted.iter().cloned());
        let mut missing = Vec::new();
        for key in keys().filter(|(id, layout)| !is_held(*id, layout)) {
            // The entry is only a mark until the value is there.
            if !self.others.contains_key(&key) {
                self.others.insert(key.clone(), key.0);
                missing.push(key);
            }
        }
        let transit = |(id, wanted): &(NodeId, Layout)| {
            self.transit(*id, &self.layouts.node(*id).held, wanted)
        };
        let moved = self.scope.reshard(missing.iter().map(transit).collect())?;
        self.others.extend(missing.into_iter().zip(moved));
        Ok(keys()
            .map(|key| self.others.get(&key).copied().unwrap_or_else(|| self.local(key.0)))
            .collect())
    }
}
