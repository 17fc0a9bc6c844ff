//! Along which axes each op can be split, in the manner of an einsum.
//!
//! A *factor* ties together axes of the operands and the result that must be cut alike. An axis that
//! has none must be whole, so an op with no factors gathers its operands.

use rexla_ir::graph::{Conv, Dot, Padding};
use rexla_ir::index::gcd;
use rexla_ir::{Graph, Node, Op, ReduceOp, Routine, TensorType};

use crate::batches::counts_runs;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Each device computes its shard of the result.
    Parallel,
    /// Each device computes a partial result.
    Reduced(ReduceOp),
    /// The result depends on other devices' elements, so the op is not split along it. The result's
    /// axis still stems from the operand's.
    Shifted,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Factor {
    pub kind: Kind,
    /// The number of shards must divide it.
    pub extent: i64,
}

/// An operand's position, and one of its axes.
pub(crate) type Place = (usize, usize);

#[derive(Clone, Debug, Default)]
pub(crate) struct Rule {
    pub factors: Vec<Factor>,
    /// The operands' axes that have a factor, each with its position in `factors`. They rise.
    operands: Vec<(Place, usize)>,
    /// The axes that have a factor in every result, with its position.
    pub result: Vec<(usize, usize)>,
    /// The factors to which a cut may move from an axis that has to be whole, so that the devices still
    /// share the work.
    pub spare: Vec<usize>,
}

impl Rule {
    pub fn of(graph: &Graph, node: &Node) -> Self {
        let mut rule = Self::default();
        let types: Vec<_> = node.args.iter().map(|&arg| graph.ty(arg)).collect();
        let is_batch = |column: usize, axis: usize| {
            counts_runs(graph, node.args[1], column, types[0].dims[axis])
        };
        match (&node.op, &types[..]) {
            (Op::Gather(axes), [a, indices]) => rule.gather(axes, [a, indices], is_batch),
            (Op::IndexedUpdate { add, axes }, [a, _, updates]) => {
                rule.update(*add, axes, [a, updates], is_batch)
            }
            _ => rule.describe(&node.op, &types, &node.ty),
        }
        rule.operands.sort_unstable();
        rule
    }

    /// The axes of an operand that have a factor, with its position.
    pub fn operand(&self, operand: usize) -> impl Iterator<Item = (usize, usize)> {
        let first = self.operands.partition_point(|&((at, _), _)| at < operand);
        let own = self.operands[first..].iter().take_while(move |((at, _), _)| *at == operand);
        own.map(|&((_, axis), factor)| (axis, factor))
    }

    fn add(
        &mut self,
        kind: Kind,
        extent: i64,
        places: impl IntoIterator<Item = Place>,
        result: Option<usize>,
    ) {
        let factor = self.factors.len();
        self.factors.push(Factor { kind, extent });
        self.operands.extend(places.into_iter().map(|place| (place, factor)));
        self.result.extend(result.map(|axis| (axis, factor)));
    }

    fn parallel(&mut self, extent: i64, places: impl IntoIterator<Item = Place>, result: usize) {
        self.add(Kind::Parallel, extent, places, Some(result));
    }

    fn summed(&mut self, extent: i64, places: impl IntoIterator<Item = Place>) {
        self.add(Kind::Reduced(ReduceOp::Sum), extent, places, None);
    }

    /// Ties each axis of the result to the same axis of the first `operands`.
    fn aligned(&mut self, dims: &[i64], operands: usize, is_parallel: impl Fn(usize) -> bool) {
        for (axis, &extent) in dims.iter().enumerate() {
            let kind = if is_parallel(axis) { Kind::Parallel } else { Kind::Shifted };
            self.add(kind, extent, (0..operands).map(|at| (at, axis)), Some(axis));
        }
    }

    fn describe(&mut self, op: &Op, args: &[&TensorType], ty: &TensorType) {
        let dims = &ty.dims[..];
        match (op, args) {
            _ if op.is_elementwise() => self.aligned(dims, args.len(), |_| true),
            (Op::Parts, [a]) => self.aligned(&a.dims, 1, |_| true),
            (Op::FromParts, _) => self.aligned(dims, 1, |_| true),
            (Op::Reshape(_), [a]) => self.reshape(&a.dims, dims),
            (Op::Transpose(axes), _) => {
                axes.iter()
                    .enumerate()
                    .for_each(|(to, &from)| self.parallel(dims[to], [(0, from)], to));
            }
            (Op::Broadcast { axes, .. }, [a]) => {
                for (to, &extent) in dims.iter().enumerate() {
                    let from = axes.iter().position(|&axis| axis == to);
                    let from = from.filter(|&from| a.dims[from] == extent);
                    self.parallel(extent, from.map(|from| (0, from)), to);
                }
            }
            (Op::Slice { starts, strides, .. }, [a]) => {
                let tiles = |i: usize| {
                    starts[i] < strides[i] && dims[i].saturating_mul(strides[i]) == a.dims[i]
                };
                self.slice(a, dims, tiles, |i| strides[i] == 1 || dims[i] == 1);
            }
            (Op::DynamicSlice(_), [a, ..]) => {
                self.slice(a, dims, |i| dims[i] == a.dims[i], |_| true)
            }
            (Op::UpdateSlice, [_, update, ..]) => {
                for (axis, &extent) in dims.iter().enumerate() {
                    let covers = update.dims[axis] == extent;
                    self.parallel(
                        extent,
                        [(0, axis)].into_iter().chain(covers.then_some((1, axis))),
                        axis,
                    );
                }
            }
            (Op::Reverse(axes), _) => self.aligned(dims, 1, |i| !axes.contains(&i)),
            (Op::Pad(padding), _) => self.aligned(dims, 1, |i| padding[i] == Padding::default()),
            (&Op::Concat(axis), _) => self.aligned(dims, args.len(), |i| i != axis),
            (Op::Window { dims: sizes, strides, dilations }, [a]) => {
                let tiles =
                    |i: usize| tiles(a.dims[i], dims[i], [sizes[i], strides[i], dilations[i]]);
                self.aligned(&dims[..a.rank()], 1, tiles);
            }
            (Op::WindowScatter(spec), [_, source, _]) => self.aligned(&source.dims, 2, |i| {
                let window = [spec.dims[i], spec.strides[i], spec.dilations[i]];
                spec.padding[i] == Padding::default() && tiles(dims[i], source.dims[i], window)
            }),
            (&Op::TakeAlongAxis(along), [a, _]) => {
                for (axis, &extent) in dims.iter().enumerate() {
                    let own = (axis != along).then_some((0, axis));
                    self.parallel(extent, own.into_iter().chain([(1, axis)]), axis);
                }
                self.summed(a.dims[along], [(0, along)]);
            }
            (Op::Reduce(op, axes), [a]) => {
                axes.iter().for_each(|&axis| {
                    self.add(Kind::Reduced(*op), a.dims[axis], [(0, axis)], None)
                });
                self.kept(0, a, axes, 0);
            }
            (Op::Dot(spec), [a, b]) => self.dot(spec, a, b),
            (Op::Conv(spec), [_, kernel]) => self.conv(spec, kernel, dims),
            (Op::Routine(routine), [a, ..]) => self.routine(*routine, args, &a.dims),
            _ => {}
        }
    }

    /// The axes of an operand but for `removed` become the result's, from `first` on.
    fn kept(&mut self, operand: usize, ty: &TensorType, removed: &[usize], first: usize) {
        let axes = (0..ty.rank()).filter(|axis| !removed.contains(axis));
        axes.zip(first..)
            .for_each(|(from, to)| self.parallel(ty.dims[from], [(operand, from)], to));
    }

    /// Two axes that have equally many elements before them cut the same runs of elements.
    fn reshape(&mut self, from: &[i64], to: &[i64]) {
        let starts = |dims: &[i64]| -> Vec<(usize, i64)> {
            let longer = (0..dims.len()).filter(|&axis| dims[axis] > 1);
            longer.map(|axis| (axis, dims[..axis].iter().product())).collect()
        };
        let ends = starts(to);
        for (old, before) in starts(from) {
            if let Some(&(new, _)) = ends.iter().find(|it| it.1 == before) {
                // It takes in the axes that follow, and their cuts with them.
                self.spare.extend((to[new] > from[old]).then_some(self.factors.len()));
                self.parallel(gcd(from[old], to[new]), [(0, old)], new);
            }
        }
    }

    /// Where a slice is one run of elements, each device can give its part of that, with zeros around it.
    fn slice(
        &mut self,
        a: &TensorType,
        dims: &[i64],
        is_parallel: impl Fn(usize) -> bool,
        is_run: impl Fn(usize) -> bool,
    ) {
        self.aligned(dims, 1, &is_parallel);
        for axis in (0..dims.len()).filter(|&axis| !is_parallel(axis) && is_run(axis)) {
            self.summed(a.dims[axis], [(0, axis)]);
        }
    }

    /// `is_batch` takes a column of the indices and its axis.
    fn gather(
        &mut self,
        axes: &[usize],
        [a, indices]: [&TensorType; 2],
        is_batch: impl Fn(usize, usize) -> bool,
    ) {
        let leading = &indices.dims[..indices.rank() - 1];
        let batch = axes.iter().enumerate().find(|&(column, &axis)| is_batch(column, axis));
        let batch = batch.map(|it| *it.1).zip(leading.iter().position(|&dim| dim > 1));
        for (to, &extent) in leading.iter().enumerate() {
            match batch {
                Some((axis, major)) if major == to => {
                    self.parallel(gcd(a.dims[axis], extent), [(0, axis), (1, to)], to)
                }
                _ => self.parallel(extent, [(1, to)], to),
            }
        }
        for &axis in axes.iter().filter(|&&axis| batch.is_none_or(|it| it.0 != axis)) {
            self.summed(a.dims[axis], [(0, axis)]);
        }
        self.kept(0, a, axes, leading.len());
    }

    /// Along an indexed axis a device takes every update, and drops those that are not for its shard.
    fn update(
        &mut self,
        add: bool,
        axes: &[usize],
        [a, updates]: [&TensorType; 2],
        is_batch: impl Fn(usize, usize) -> bool,
    ) {
        let batch = axes.iter().enumerate().find(|&(column, &axis)| is_batch(column, axis));
        for &axis in axes {
            let entries = batch.filter(|it| *it.1 == axis).map(|_| [(1, 0), (2, 0)]);
            self.parallel(
                a.dims[axis],
                [(0, axis)].into_iter().chain(entries.into_iter().flatten()),
                axis,
            );
        }
        if add && batch.is_none() {
            self.summed(updates.dims[0], [(1, 0), (2, 0)]);
        }
        for (axis, own) in (0..a.rank()).filter(|axis| !axes.contains(axis)).zip(1..) {
            let kind =
                if a.dims[axis] == updates.dims[own] { Kind::Parallel } else { Kind::Shifted };
            self.add(kind, a.dims[axis], [(0, axis), (2, own)], Some(axis));
        }
    }

    fn dot(&mut self, spec: &Dot, a: &TensorType, b: &TensorType) {
        for (to, (&left, &right)) in spec.batch[0].iter().zip(&spec.batch[1]).enumerate() {
            self.parallel(a.dims[left], [(0, left), (1, right)], to);
        }
        for (&left, &right) in spec.contract[0].iter().zip(&spec.contract[1]) {
            self.summed(a.dims[left], [(0, left), (1, right)]);
        }
        for (side, ty) in [a, b].into_iter().enumerate() {
            let taken = [&spec.batch[side][..], &spec.contract[side]].concat();
            self.kept(side, ty, &taken, self.result.len());
        }
    }

    fn conv(&mut self, spec: &Conv, kernel: &TensorType, dims: &[i64]) {
        match (spec.feature_groups, spec.batch_groups) {
            (1, 1) => self.parallel(dims[1], [(1, 0)], 1),
            (groups, 1) => self.parallel(groups, [(0, 1), (1, 0)], 1),
            (1, groups) => self.parallel(groups, [(0, 0), (1, 0)], 1),
            _ => {}
        }
        if spec.batch_groups == 1 {
            self.spare.push(self.factors.len());
            self.parallel(dims[0], [(0, 0)], 0);
        }
        if spec.feature_groups == 1 {
            self.summed(kernel.dims[1], [(0, 1), (1, 1)]);
        }
        for (axis, &extent) in dims.iter().enumerate().skip(2) {
            self.add(Kind::Shifted, extent, [(0, axis)], Some(axis));
        }
    }

    /// `dims` are those of the first operand.
    fn routine(&mut self, routine: Routine, args: &[&TensorType], dims: &[i64]) {
        match routine {
            Routine::Argsort { .. } | Routine::Fft { .. } => {
                self.aligned(dims, 1, |i| i + 1 < dims.len())
            }
            Routine::Scan { axis, .. } => self.aligned(dims, 1, |i| i != axis),
            Routine::Scatter { .. } => {}
            Routine::TriangularSolve { .. }
            | Routine::Cholesky
            | Routine::Lu
            | Routine::Qr { .. }
            | Routine::Eigh
            | Routine::Svd { .. } => self.aligned(&dims[..dims.len() - 2], args.len(), |_| true),
        }
        self.spare =
            (0..self.factors.len()).filter(|&at| self.factors[at].kind == Kind::Parallel).collect();
    }
}

/// Whether each of the `count` windows lies in its own equal share of `extent`.
fn tiles(extent: i64, count: i64, [size, stride, dilation]: [i64; 3]) -> bool {
    (size - 1) * dilation < stride && count.saturating_mul(stride) == extent
}
