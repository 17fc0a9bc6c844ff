//! Changes of layout, as collectives with ordinary ops around them.
//!
//! A collective only copies. The ops after it join or reduce the rows that it brings, in the order of the
//! devices, and fuse with what follows. Values that need the same collective share one.

use rexla_ir::graph::Axes;
use rexla_ir::{DType, NodeId, Op, ReduceOp};

use crate::layout::{Layout, Step};
use crate::scope::Scope;
use crate::{Call, Collective, Result};

/// An all-reduce of no more is one collective, although that sends more among three devices or more.
/// Guessed.
const MAX_GATHERED_BYTES: u64 = 64;

/// An all-reduce joins tensors up to this size into one, since a copy within a device costs less than one
/// to each other device. Guessed.
const MAX_JOINED_BYTES: u64 = 256 << 10;

/// A value on its way to another layout.
pub(crate) struct Transit {
    pub id: NodeId,
    /// The value's own element type. Its partial results may be wider.
    pub dtype: DType,
    pub layout: Layout,
    pub wanted: Layout,
}

/// A value at one step, with the type that it has after that.
struct Item {
    position: usize,
    id: NodeId,
    dtype: DType,
    step: Step,
}

impl Scope<'_> {
    /// Gives each value in the layout that is wanted.
    pub fn reshard(&mut self, mut values: Vec<Transit>) -> Result<Vec<NodeId>> {
        loop {
            let mut batches: Vec<((Collective, Axes), Vec<Item>)> = Vec::new();
            for (position, value) in values.iter_mut().enumerate() {
                let Some((kind, step)) = self.next_collective(value)? else { continue };
                let is_whole = value.layout.partial.is_empty();
                let dtype = if is_whole { value.dtype } else { self.ty(value.id).dtype };
                let item = Item { position, id: value.id, dtype, step };
                match batches.iter_mut().find(|batch| batch.0 == kind) {
                    Some(batch) => batch.1.push(item),
                    None => batches.push((kind, vec![item])),
                }
            }
            if batches.is_empty() {
                return Ok(values.iter().map(|value| value.id).collect());
            }
            for ((collective, axes), items) in batches {
                let results = match collective {
                    Collective::AllReduce => self.all_reduce(&axes, &items)?,
                    _ => self.exchange(collective, &axes, &items)?,
                };
                items.iter().zip(results).for_each(|(item, id)| values[item.position].id = id);
            }
        }
    }

    /// Takes the steps that need no other device, and gives the first that does.
    fn next_collective(
        &mut self,
        value: &mut Transit,
    ) -> Result<Option<((Collective, Axes), Step)>> {
        while let Some(step) = value.layout.step_to(&value.wanted) {
            let (collective, axes) = match &step {
                Step::Slice { along, axes } => {
                    value.id = self.slice(value.id, *along, axes)?;
                    continue;
                }
                Step::Mask { axes } => {
                    value.id = self.on_first(axes, value.id)?;
                    continue;
                }
                Step::AllGather { axes, .. } => (Collective::AllGather, axes),
                Step::AllToAll { axes, .. } => (Collective::AllToAll, axes),
                Step::ReduceScatter { axes, .. } => (Collective::ReduceScatter, axes),
                Step::AllReduce { axes, .. } => (Collective::AllReduce, axes),
            };
            return Ok(Some(((collective, axes.clone()), step)));
        }
        Ok(None)
    }

    /// One collective, with what each item's step does before and after it.
    fn exchange(
        &mut self,
        collective: Collective,
        axes: &Axes,
        items: &[Item],
    ) -> Result<Vec<NodeId>> {
        let count = self.mesh.count(axes);
        let (mut args, mut types) = (Vec::new(), Vec::new());
        for item in items {
            let (arg, mut ty) = match item.step {
                Step::AllToAll { scattered: along, .. } | Step::ReduceScatter { along, .. } => {
                    let rows = self.cut_into_rows(item.id, along, count)?;
                    (rows, self.ty(rows))
                }
                _ => (item.id, self.ty(item.id)),
            };
            if !collective.scatters() {
                ty.dims.insert(0, count);
            }
            args.push(arg);
            types.push(ty);
        }
        let call = self.call(Call::Collective(collective, axes.clone()), &args, types)?;
        let received = self.builder.results(call, items.len())?;
        let finish = |(item, rows): (&Item, NodeId)| match item.step {
            Step::AllGather { along, .. } | Step::AllToAll { gathered: along, .. } => {
                self.join_rows(rows, along)
            }
            Step::ReduceScatter { op, .. } | Step::AllReduce { op, .. } => {
                self.reduce_rows(rows, op, item.dtype)
            }
            Step::Slice { .. } | Step::Mask { .. } => unreachable!("it needs no other device"),
        };
        items.iter().zip(received).map(finish).collect()
    }

    /// A reduce-scatter and an all-gather of flat tensors, in which each device receives under twice their
    /// bytes however many there are. Between two devices one all-gather sends no more.
    fn all_reduce(&mut self, axes: &Axes, items: &[Item]) -> Result<Vec<NodeId>> {
        let (count, buckets) = (self.mesh.count(axes), self.buckets(items));
        let bytes: u64 = items.iter().map(|item| self.ty(item.id).bytes()).sum();
        let is_direct = count == 2 || bytes <= MAX_GATHERED_BYTES;
        let mut flat = Vec::new();
        for (position, bucket) in buckets.iter().enumerate() {
            let id = self.flatten(bucket, if is_direct { 1 } else { count })?;
            let step = match bucket[0].step.clone() {
                Step::AllReduce { op, axes } if !is_direct => {
                    Step::ReduceScatter { op, along: 0, axes }
                }
                step => step,
            };
            flat.push(Item { position, id, dtype: bucket[0].dtype, step });
        }
        let reduced = if is_direct {
            self.exchange(Collective::AllReduce, axes, &flat)?
        } else {
            let shards = self.exchange(Collective::ReduceScatter, axes, &flat)?;
            for (item, id) in flat.iter_mut().zip(shards) {
                (item.id, item.step) = (id, Step::AllGather { along: 0, axes: axes.clone() });
            }
            self.exchange(Collective::AllGather, axes, &flat)?
        };
        let mut results = Vec::new();
        for (bucket, whole) in buckets.iter().zip(reduced) {
            let mut start = 0;
            for item in bucket {
                let ty = self.ty(item.id);
                let own = self.builder.slice_along(whole, 0, start, ty.elements())?;
                results.push((item.position, self.builder.reshape(own, &ty.dims)?));
                start += ty.elements();
            }
        }
        results.sort_unstable();
        Ok(results.into_iter().map(|(_, id)| id).collect())
    }

    /// Each large item alone, and the small ones together where they have the same types and reduction.
    fn buckets<'i>(&self, items: &'i [Item]) -> Vec<Vec<&'i Item>> {
        let (small, large): (Vec<_>, Vec<_>) =
            items.iter().partition(|item| self.ty(item.id).bytes() <= MAX_JOINED_BYTES);
        let kind = |item: &'i Item| (self.ty(item.id).dtype, item.dtype, &item.step);
        let mut buckets: Vec<Vec<&Item>> = Vec::new();
        for item in small {
            match buckets.iter_mut().find(|bucket| kind(bucket[0]) == kind(item)) {
                Some(bucket) => bucket.push(item),
                None => buckets.push(vec![item]),
            }
        }
        buckets.extend(large.into_iter().map(|item| vec![item]));
        buckets
    }

    /// The elements of all, padded to a multiple of `multiple`.
    fn flatten(&mut self, bucket: &[&Item], multiple: i64) -> Result<NodeId> {
        let flat =
            |item: &&Item| self.builder.reshape(item.id, &[self.builder.ty(item.id).elements()]);
        let mut parts = bucket.iter().map(flat).collect::<Result<Vec<_>>>()?;
        let elements: i64 = parts.iter().map(|&part| self.ty(part).elements()).sum();
        let missing = (-elements).rem_euclid(multiple);
        if missing > 0 {
            let neutral = self.neutral(parts[0])?;
            parts.push(self.builder.broadcast_to(neutral, &[missing])?);
        }
        if let [only] = parts[..] { Ok(only) } else { self.builder.add(Op::Concat(0), &parts) }
    }

    /// A new first axis of `count` shards along the axis `along`.
    fn cut_into_rows(&mut self, id: NodeId, along: usize, count: i64) -> Result<NodeId> {
        let mut dims = self.ty(id).dims;
        dims[along] /= count;
        dims.insert(along, count);
        let order: Axes =
            [along].into_iter().chain((0..dims.len()).filter(|&axis| axis != along)).collect();
        let cut = self.builder.reshape(id, &dims)?;
        self.builder.transpose(cut, &order)
    }

    /// The inverse of [`Scope::cut_into_rows`].
    fn join_rows(&mut self, rows: NodeId, along: usize) -> Result<NodeId> {
        let mut dims = self.ty(rows).dims;
        let mut order: Axes = (1..dims.len()).collect();
        order.insert(along, 0);
        let count = dims.remove(0);
        dims[along] *= count;
        let placed = self.builder.transpose(rows, &order)?;
        self.builder.reshape(placed, &dims)
    }

    /// Joins neighbours pairwise. Unlike a reduction that has one order on all devices, and keeps a -0.
    fn reduce_rows(&mut self, rows: NodeId, op: ReduceOp, dtype: DType) -> Result<NodeId> {
        let dims = self.ty(rows).dims;
        let row = |at| self.builder.slice_along(rows, 0, at, 1);
        let mut terms = (0..dims[0]).map(row).collect::<Result<Vec<_>>>()?;
        while terms.len() > 1 {
            let join = |pair: &[NodeId]| match *pair {
                [a, b] => self.builder.binary(op.combiner(), a, b),
                _ => Ok(pair[0]),
            };
            terms = terms.chunks(2).map(join).collect::<Result<_>>()?;
        }
        let total = self.builder.reshape(terms[0], &dims[1..])?;
        self.builder.convert(total, dtype)
    }
}
