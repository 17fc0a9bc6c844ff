//! Random steps that move elements without changing them.

use rexla_ir::graph::{Padding, WindowScatter};
use rexla_ir::{BinaryOp, DType, Dims, NodeId, Op, ReduceOp, TensorType};

use super::generator::{Generator, VALID};

pub(super) const MAX_RANK: usize = 6;

impl Generator<'_> {
    pub fn movement(&mut self, a: NodeId) -> NodeId {
        let ty = self.ty(a);
        let room = self.room(&ty);
        let op = match self.dice.rng.u8(..16) {
            0..3 => Op::Transpose(self.dice.permutation(ty.rank())),
            3..5 => self.slice(&ty),
            5 => Op::Reverse(self.dice.some_axes(ty.rank())),
            6..8 if ty.rank() < MAX_RANK => self.broadcast(&ty, room),
            8..10 => return self.pad(a, room),
            10..12 if ty.rank() > 0 && room > 1 => return self.concat(a, room),
            12 if ty.rank() <= MAX_RANK / 2 => {
                let [dims, strides, dilations] = self.window(&ty, room);
                Op::Window { dims, strides, dilations }
            }
            _ => Op::Reshape(self.regroup(&ty)),
        };
        self.add(op, &[a])
    }

    /// How many times larger than `ty` a result may be.
    pub fn room(&self, ty: &TensorType) -> i64 {
        (2 * self.dice.limit / ty.elements()).max(1)
    }

    /// Other extents for the same elements: the prime factors, in order or not, in new runs.
    fn regroup(&mut self, ty: &TensorType) -> Dims {
        let mut primes = Vec::new();
        for mut rest in ty.dims.iter().copied() {
            while let Some(prime) = (2..=rest).find(|factor| rest % factor == 0) {
                primes.push(prime);
                rest /= prime;
            }
        }
        if self.dice.chance(40) {
            self.dice.rng.shuffle(&mut primes);
        }
        let rank = self.dice.pick(&[0, 1, 2, 2, 2, 3, 3, 4, 5, 6]).max(primes.len().min(1));
        let mut axes: Vec<_> = primes.iter().map(|_| self.dice.rng.usize(..rank)).collect();
        axes.sort_unstable();
        let mut dims = Dims::from_elem(1, rank);
        axes.into_iter().zip(primes).for_each(|(axis, prime)| dims[axis] *= prime);
        dims
    }

    /// The extents of a part, which along many axes is the whole.
    fn part(&mut self, ty: &TensorType) -> Dims {
        let part = |&dim: &i64| match self.dice.rng.u8(..10) {
            0..5 => dim,
            5 => 1,
            _ => self.dice.rng.i64(1..=dim),
        };
        ty.dims.iter().map(part).collect()
    }

    /// A step at which `count` elements fit in `extent`.
    fn step(&mut self, count: i64, extent: i64) -> i64 {
        self.dice.pick_where(&[1, 1, 2, 3, 5], |step| (count - 1) * step < extent)
    }

    fn slice(&mut self, ty: &TensorType) -> Op {
        let dims = self.part(ty);
        let strides: Dims = (0..ty.rank()).map(|i| self.step(dims[i], ty.dims[i])).collect();
        let start = |i: usize| self.dice.rng.i64(0..ty.dims[i] - (dims[i] - 1) * strides[i]);
        Op::Slice { starts: (0..ty.rank()).map(start).collect(), dims, strides }
    }

    fn broadcast(&mut self, ty: &TensorType, room: i64) -> Op {
        let rank = self.dice.rng.usize(ty.rank()..=(ty.rank() + 2).min(MAX_RANK));
        let axes = self.dice.axes(ty.rank(), rank);
        let mut dims = Dims::from_elem(1, rank);
        axes.iter().zip(&ty.dims).for_each(|(&axis, &dim)| dims[axis] = dim);
        let extents = self.dice.extents(dims.iter().filter(|&&dim| dim == 1).count(), room);
        dims.iter_mut().filter(|dim| **dim == 1).zip(extents).for_each(|(dim, new)| *dim = new);
        Op::Broadcast { dims, axes }
    }

    /// Padding that leaves from 1 to `most` elements, where `most` is at least `extent`.
    pub fn padding(&mut self, extent: i64, most: i64) -> Padding {
        let [low, high] = [(); 2].map(|()| self.dice.pick(&[0, 0, 0, 1, 1, 2, 3, -1, -2, -5]));
        let padding = Padding { low, high, interior: self.dice.pick(&[0, 0, 0, 0, 1, 2]) };
        if (1..=most).contains(&padding.apply(extent)) { padding } else { Padding::default() }
    }

    fn pad(&mut self, a: NodeId, room: i64) -> NodeId {
        let ty = self.ty(a);
        let mut elements = ty.elements();
        let most = (elements * room).max(3 * self.dice.limit);
        let pad = |&dim: &i64| {
            let others = elements / dim;
            let padding = self.padding(dim, most / others);
            elements = others * padding.apply(dim);
            padding
        };
        let padding = ty.dims.iter().map(pad).collect();
        let fill = self.operand(&TensorType::scalar(ty.dtype), self.small.contains(&a));
        self.add(Op::Pad(padding), &[a, fill])
    }

    fn concat(&mut self, a: NodeId, room: i64) -> NodeId {
        let mut ty = self.ty(a);
        let axis = self.dice.rng.usize(..ty.rank());
        let extent = ty.dims[axis];
        let mut parts = vec![a];
        for _ in 1..self.dice.pick(&[1, 2, 2, 2, 3, 3, 4, 9]).min(room) {
            ty.dims[axis] =
                if self.dice.chance(50) { extent } else { self.dice.rng.i64(1..=extent) };
            parts.push(self.operand(&ty, self.small.contains(&a)));
        }
        self.dice.rng.shuffle(&mut parts);
        self.add(Op::Concat(axis), &parts)
    }

    /// The sizes, the strides and the dilations.
    fn window(&mut self, ty: &TensorType, mut room: i64) -> [Dims; 3] {
        let size = |&dim: &i64| {
            let size = self.dice.pick_where(&[1, 2, 2, 3, 3, 4], |size| size <= dim.min(room));
            room /= size;
            size
        };
        let dims: Dims = ty.dims.iter().map(size).collect();
        let dilations = (0..ty.rank()).map(|i| self.step(dims[i], ty.dims[i])).collect();
        let strides = dims.iter().map(|_| self.dice.pick(&[1, 1, 2, 3])).collect();
        [dims, strides, dilations]
    }

    fn starts(&mut self, ty: &TensorType, part: &[i64]) -> Vec<NodeId> {
        ty.dims.iter().zip(part).map(|(whole, part)| self.indices(&[], whole - part)).collect()
    }

    pub fn dynamic_slice(&mut self, a: NodeId) -> NodeId {
        let ty = self.ty(a);
        let dims = self.part(&ty);
        let args = [vec![a], self.starts(&ty, &dims)].concat();
        self.add(Op::DynamicSlice(dims), &args)
    }

    /// Often the update is read from the operand, or the operand is used again afterwards.
    pub fn update_slice(&mut self, a: NodeId) -> NodeId {
        let ty = self.ty(a);
        let update = if self.dice.chance(30) {
            self.dynamic_slice(a)
        } else {
            let dims = self.part(&ty);
            self.operand(&TensorType { dtype: ty.dtype, dims }, self.small.contains(&a))
        };
        let args = [vec![a, update], self.starts(&ty, &self.ty(update).dims)].concat();
        let updated = self.add(Op::UpdateSlice, &args);
        match self.dice.rng.u8(..8) {
            0..2 => self.binary(BinaryOp::Subtract, updated, a),
            2 => self.update_slice(updated),
            _ => updated,
        }
    }

    pub fn gather(&mut self, a: NodeId) -> NodeId {
        let ty = self.ty(a);
        if ty.rank() == 0 {
            return self.movement(a);
        }
        if self.dice.chance(25) {
            return self.take_along_axis(a);
        }
        let count = if self.dice.chance(60) { 1 } else { self.dice.rng.usize(1..=ty.rank()) };
        let axes = self.dice.axes(count, ty.rank());
        let indexed = || axes.iter().map(|&axis| ty.dims[axis]);
        let room =
            (self.room(&ty) * indexed().product::<i64>()).min(self.dice.limit / count as i64);
        let rank = self.dice.rng.usize(0..=(MAX_RANK + count).saturating_sub(ty.rank()).min(2));
        let mut dims = self.dice.extents(rank, room);
        dims.push(count as i64);
        let indices = self.coordinates(&mut dims, &indexed().collect::<Dims>());
        let gathered = self.add(Op::Gather(axes.clone()), &[a, indices]);
        if self.dice.chance(60) {
            return gathered;
        }
        // As the gradient does, it writes where it has read.
        let (add, listed) = (self.dice.chance(60), self.ty(indices));
        let entries = listed.elements() / count as i64;
        let mut dims = [&[entries], &self.ty(gathered).dims[listed.rank() - 1..]].concat();
        if let (Some(last), true) = (dims[1..].last_mut(), self.dice.chance(15)) {
            *last = self.dice.rng.i64(1..=*last);
        }
        let updates = self.operand(&TensorType::new(ty.dtype, &dims), add);
        let (a, indices) =
            (if add { self.tame(a) } else { a }, self.reshape(indices, &[entries, count as i64]));
        self.add(Op::IndexedUpdate { add, axes }, &[a, indices, updates])
    }

    /// Indices into axes of these `extents`. Now and then a column counts along a new first axis of `dims`,
    /// as for a batch, or along another.
    fn coordinates(&mut self, dims: &mut Dims, extents: &[i64]) -> NodeId {
        let (most, counting) =
            (extents.iter().max().unwrap_or(&1) - 1, self.dice.rng.usize(..extents.len()));
        if extents[counting] > 16 || dims.len() > 2 || self.dice.chance(50) {
            return self.indices(dims, most);
        }
        let axis = if self.dice.chance(80) { 0 } else { dims.len() - 1 };
        dims.insert(axis, extents[counting]);
        let (last, mut column) = (dims.len() - 1, dims.clone());
        column[last] = 1;
        let part = |at| match at == counting {
            true => self.builder.positions(&column, axis).expect(VALID),
            false => {
                let part = self.indices(&column, most);
                self.convert(part, DType::S32)
            }
        };
        let parts: Vec<_> = (0..extents.len()).map(part).collect();
        if let [only] = parts[..] { only } else { self.add(Op::Concat(last), &parts) }
    }

    fn take_along_axis(&mut self, a: NodeId) -> NodeId {
        let mut dims = self.ty(a).dims;
        let axis = self.dice.rng.usize(..dims.len());
        let extent = dims[axis];
        dims[axis] = self.dice.pick(&[1, 2, extent]);
        let indices = self.indices(&dims, extent - 1);
        self.add(Op::TakeAlongAxis(axis), &[a, indices])
    }

    pub fn window_scatter(&mut self, a: NodeId) -> NodeId {
        let dtype = self.ty(a).dtype;
        let a = self.convert(a, dtype.real());
        let mut padded = self.ty(a);
        let edges = |dim: &mut i64| {
            let padding = Padding { interior: 0, ..self.padding(*dim, 2 * *dim) };
            let padding = if padding.apply(*dim) > 0 { padding } else { Padding::default() };
            *dim = padding.apply(*dim);
            padding
        };
        let padding = padded.dims.iter_mut().map(edges).collect();
        let [dims, strides, dilations] = self.window(&padded, 9);
        let windows =
            |i: usize| (padded.dims[i] - (dims[i] - 1) * dilations[i] - 1) / strides[i] + 1;
        let source =
            self.operand(&TensorType { dtype, dims: (0..dims.len()).map(windows).collect() }, true);
        let initial = self.operand(&TensorType::scalar(dtype), true);
        let extreme = self.dice.pick(&[ReduceOp::Min, ReduceOp::Max]);
        let spec = WindowScatter { extreme, dims, strides, dilations, padding };
        self.add(Op::WindowScatter(Box::new(spec)), &[a, source, initial])
    }
}
