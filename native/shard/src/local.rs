//! What one device computes of an op, from its shards of the operands.
//!
//! Mostly that is the same op. One that reads at positions along an axis that is cut gives the elements
//! that the device holds, with zeros for the others, as its term of a sum.

use rexla_ir::graph::{Axes, Conv, Padding};
use rexla_ir::{BinaryOp, CompareOp, DType, Dims, Graph, Node, NodeId, Op, ReduceOp};

use crate::layout::Layout;
use crate::scope::Scope;
use crate::{Call, Result, Sharding};

/// An op's operands on this device.
pub(crate) struct Operands<'a> {
    pub ids: &'a [NodeId],
    pub layouts: &'a [Layout],
}

impl Scope<'_> {
    /// `result` is the layout of the one result, if the op has one.
    pub fn local(
        &mut self,
        graph: &Graph,
        node: &Node,
        args: Operands,
        result: &Layout,
    ) -> Result<NodeId> {
        let Operands { ids, layouts } = args;
        let dims = result.sharding.shard(self.mesh, &node.ty.dims);
        let is_partial = !result.partial.is_empty();
        let op = match &node.op {
            Op::Reshape(_) => Op::Reshape(dims),
            Op::Broadcast { axes, .. } => Op::Broadcast { dims, axes: axes.clone() },
            Op::Slice { starts, strides, .. } if is_partial => {
                let cut = only(&layouts[0].sharding, &result.partial);
                return self.static_slice(ids[0], [starts, &dims, strides], &cut);
            }
            Op::Slice { starts, strides, .. } => {
                Op::Slice { starts: starts.clone(), dims, strides: strides.clone() }
            }
            Op::DynamicSlice(_) if is_partial => {
                let cut = only(&layouts[0].sharding, &result.partial);
                return self.dynamic_slice(ids[0], &ids[1..], &dims, &cut);
            }
            Op::DynamicSlice(_) => Op::DynamicSlice(dims),
            Op::UpdateSlice if layouts[0] != layouts[1] => {
                let axes = layouts[0].sharding.0.iter().flatten().copied();
                let axes: Axes = axes.filter(|&axis| !layouts[1].sharding.uses(axis)).collect();
                return self.update_slice(ids, &only(&layouts[0].sharding, &axes));
            }
            Op::Gather(axes)
                if axes.iter().any(|&axis| !layouts[0].sharding.0[axis].is_empty()) =>
            {
                return self.gather(ids, axes, &layouts[0].sharding);
            }
            &Op::TakeAlongAxis(axis) if is_partial => {
                let extent = self.ty(ids[0]).dims[axis];
                let (indices, is_own) =
                    self.own_indices(ids[1], &layouts[0].sharding.0[axis], extent)?;
                let taken = self.builder.add(node.op.clone(), &[ids[0], indices])?;
                return self.masked(is_own, taken);
            }
            Op::IndexedUpdate { axes, .. } => {
                let indices = self.shifted_indices(ids[1], axes, &result.sharding, &dims)?;
                let [a, updates] = [ids[0], ids[2]].map(|id| self.widened(id, is_partial));
                return self.builder.add(node.op.clone(), &[a?, indices, updates?]);
            }
            Op::Conv(conv) => {
                let shards = graph.ty(node.args[1]).dims[0] / self.ty(ids[1]).dims[0];
                let [feature_groups, batch_groups] =
                    [conv.feature_groups, conv.batch_groups].map(|groups| (groups / shards).max(1));
                Op::Conv(Box::new(Conv { feature_groups, batch_groups, ..(**conv).clone() }))
            }
            Op::HostCall { id, results } => {
                return self.call(Call::Host(*id), ids, results.clone());
            }
            op => op.clone(),
        };
        let rounds = matches!(
            op,
            Op::Dot(_) | Op::Conv(_) | Op::Reduce(ReduceOp::Sum | ReduceOp::Product, _)
        );
        let ids = ids
            .iter()
            .map(|&id| self.widened(id, is_partial && rounds))
            .collect::<Result<Vec<_>>>()?;
        self.builder.add(op, &ids)
    }

    /// A narrow float is rounded once, after the devices' partial results are joined.
    fn widened(&mut self, id: NodeId, is_for_partial: bool) -> Result<NodeId> {
        let dtype = self.ty(id).dtype;
        if is_for_partial && dtype.is_narrow_float() {
            self.builder.convert(id, dtype.accumulator())
        } else {
            Ok(id)
        }
    }

    /// A scatter's indices from the start of a shard. Those for other shards end up out of range.
    fn shifted_indices(
        &mut self,
        indices: NodeId,
        axes: &Axes,
        sharding: &Sharding,
        shard: &[i64],
    ) -> Result<NodeId> {
        if axes.iter().all(|&axis| sharding.0[axis].is_empty()) {
            return Ok(indices);
        }
        let wide = self.builder.convert(indices, DType::S64)?;
        let column = |(at, &axis): (usize, &usize)| {
            let (own, offset) = (
                self.builder.slice_along(wide, 1, at as i64, 1)?,
                self.offset(&sharding.0[axis], shard[axis])?,
            );
            self.builder.binary(BinaryOp::Subtract, own, offset)
        };
        let columns = axes.iter().enumerate().map(column).collect::<Result<Vec<_>>>()?;
        self.builder.add(Op::Concat(1), &columns)
    }

    /// Positions along an axis that is cut into shards of `extent`, as `s64` positions in this device's,
    /// and whether each lies inside that.
    fn own_indices(
        &mut self,
        indices: NodeId,
        axes: &[usize],
        extent: i64,
    ) -> Result<(NodeId, NodeId)> {
        let own = self.own_start(indices, axes, extent, 1)?;
        let unsigned = self.builder.add(Op::Bitcast(DType::U64), &[own])?;
        Ok((own, self.builder.compare_int(CompareOp::Less, unsigned, extent)?))
    }

    /// The start of a run of `length` elements, clamped to the whole axis, from the start of the shard.
    fn own_start(
        &mut self,
        start: NodeId,
        axes: &[usize],
        extent: i64,
        length: i64,
    ) -> Result<NodeId> {
        let start = self.builder.clamp_index(start, extent * self.mesh.count(axes) - length + 1)?;
        let (start, offset) =
            (self.builder.convert(start, DType::S64)?, self.offset(axes, extent)?);
        self.builder.binary(BinaryOp::Subtract, start, offset)
    }

    fn gather(&mut self, ids: &[NodeId], axes: &Axes, sharding: &Sharding) -> Result<NodeId> {
        let (shard, last) = (self.ty(ids[0]).dims, self.ty(ids[1]).rank() - 1);
        let (mut columns, mut flags) = (Vec::new(), Vec::new());
        for (at, &axis) in axes.iter().enumerate() {
            let column = self.builder.slice_along(ids[1], last, at as i64, 1)?;
            let (own, is_own) = self.own_indices(column, &sharding.0[axis], shard[axis])?;
            columns.push(own);
            flags.push(is_own);
        }
        let indices = self.builder.add(Op::Concat(last), &columns)?;
        let taken = self.builder.add(Op::Gather(axes.clone()), &[ids[0], indices])?;
        let flags = self.builder.add(Op::Concat(last), &flags)?;
        let is_own = self.builder.reduce(ReduceOp::Min, flags, &[last])?;
        let spread = Op::Broadcast { dims: self.ty(taken).dims, axes: (0..last).collect() };
        let is_own = self.builder.add(spread, &[is_own])?;
        self.masked(is_own, taken)
    }

    /// The axes that `cut` leaves whole are sliced first, since they may have strides.
    fn static_slice(
        &mut self,
        a: NodeId,
        [starts, dims, strides]: [&Dims; 3],
        cut: &Sharding,
    ) -> Result<NodeId> {
        let (shard, is_cut) = (self.ty(a).dims, |axis: usize| !cut.0[axis].is_empty());
        let or = |own: &Dims, other: &dyn Fn(usize) -> i64| -> Dims {
            (0..own.len()).map(|axis| if is_cut(axis) { other(axis) } else { own[axis] }).collect()
        };
        let rest = Op::Slice {
            starts: or(starts, &|_| 0),
            dims: or(dims, &|axis| shard[axis]),
            strides: or(strides, &|_| 1),
        };
        let rest = self.builder.add(rest, &[a])?;
        let starts = starts.iter().map(|&start| self.index(start)).collect::<Result<Vec<_>>>()?;
        self.dynamic_slice(rest, &starts, dims, cut)
    }

    /// Takes the overlap from the shard, and moves it to its place among zeros.
    fn dynamic_slice(
        &mut self,
        a: NodeId,
        starts: &[NodeId],
        dims: &Dims,
        cut: &Sharding,
    ) -> Result<NodeId> {
        let (piece, _, places) = self.padded_overlap(a, starts, dims, cut)?;
        self.builder.add(Op::DynamicSlice(dims.clone()), &[&[piece], &places[..]].concat())
    }

    /// Takes the overlap from the shard, writes the update across it, and puts it back.
    fn update_slice(&mut self, ids: &[NodeId], cut: &Sharding) -> Result<NodeId> {
        let (a, dims) = (ids[0], self.ty(ids[1]).dims);
        let (piece, starts, places) = self.padded_overlap(a, &ids[2..], &dims, cut)?;
        let piece = self.builder.add(Op::UpdateSlice, &[&[piece, ids[1]], &places[..]].concat())?;
        let crop =
            margins(&dims, cut).map(|margin| Padding { low: -margin, high: -margin, interior: 0 });
        let neutral = self.neutral(a)?;
        let piece = self.builder.add(Op::Pad(crop.collect()), &[piece, neutral])?;
        self.builder.add(Op::UpdateSlice, &[&[a, piece], &starts[..]].concat())
    }

    /// The part of the shard `a` that a slice of the extents `dims` can meet, with a margin of that many
    /// zeros along each axis that is cut. Gives that, where the part starts in the shard, and where the
    /// slice starts in the padded part. A slice that misses the shard is clamped into a margin.
    fn padded_overlap(
        &mut self,
        a: NodeId,
        starts: &[NodeId],
        dims: &[i64],
        cut: &Sharding,
    ) -> Result<(NodeId, Vec<NodeId>, Vec<NodeId>)> {
        let shard = self.ty(a).dims;
        let part: Dims = dims.iter().zip(&shard).map(|(&dim, &extent)| dim.min(extent)).collect();
        let (mut starts, mut places) = (starts.to_vec(), vec![self.index(0)?; dims.len()]);
        for (axis, axes) in cut.0.iter().enumerate().filter(|(_, axes)| !axes.is_empty()) {
            let own = self.own_start(starts[axis], axes, shard[axis], dims[axis])?;
            starts[axis] = self.builder.clamp_index(own, shard[axis] - part[axis] + 1)?;
            let shift = self.builder.binary(BinaryOp::Subtract, own, starts[axis])?;
            places[axis] = self.builder.binary_int(BinaryOp::Add, shift, dims[axis])?;
        }
        let piece = self.builder.add(Op::DynamicSlice(part), &[&[a], &starts[..]].concat())?;
        let padding =
            margins(dims, cut).map(|margin| Padding { low: margin, high: margin, interior: 0 });
        let neutral = self.neutral(a)?;
        Ok((self.builder.add(Op::Pad(padding.collect()), &[piece, neutral])?, starts, places))
    }
}

fn margins(dims: &[i64], cut: &Sharding) -> impl Iterator<Item = i64> {
    dims.iter().zip(&cut.0).map(|(&dim, axes)| if axes.is_empty() { 0 } else { dim })
}

/// The cuts of `sharding` that are along the mesh's `axes`.
fn only(sharding: &Sharding, axes: &[usize]) -> Sharding {
    let own = |cuts: &Axes| cuts.iter().copied().filter(|axis| axes.contains(axis)).collect();
    Sharding(sharding.0.iter().map(own).collect())
}
