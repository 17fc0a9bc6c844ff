//! Random dots and convolutions. Most are fed small integers, so their sums are exact.

use rexla_ir::graph::{Conv, Dot};
use rexla_ir::{Dims, NodeId, Op, Precision, TensorType};

use super::generator::Generator;

impl Generator<'_> {
    /// Whether a dot's operands are to be small. Only then may it use a lower precision.
    fn exactness(&mut self) -> (bool, Precision) {
        let small = self.dice.chance(85);
        (small, if small { self.dice.pick(Precision::ALL) } else { Precision::Highest })
    }

    pub fn dot(&mut self, a: NodeId) -> NodeId {
        let (small, precision) = self.exactness();
        let a = if small { self.tame(a) } else { a };
        let ty = self.ty(a);
        let shared = self.dice.permutation(ty.rank());
        let contracted = self.dice.pick(&[0, 1, 1, 1, 1, 1, 2, 2]).min(ty.rank());
        let batched = self.dice.pick(&[0, 0, 0, 1, 1, 2]).min(ty.rank() - contracted);
        let shared = &shared[..contracted + batched];
        let extents: Dims = shared.iter().map(|&axis| ty.dims[axis]).collect();

        let depth: i64 = extents[..contracted].iter().product();
        let room = (self.room(&ty) * depth.min(8))
            .min(2 * self.dice.limit / extents.iter().product::<i64>());
        let free = self.dice.pick(&[0, 1, 1, 1, 2]).min((6 + contracted).saturating_sub(ty.rank()));
        let places = self.dice.permutation(shared.len() + free);
        let mut dims = Dims::from_elem(1, places.len());
        let extents = extents.into_iter().chain(self.dice.extents(free, room));
        places.iter().zip(extents).for_each(|(&axis, extent)| dims[axis] = extent);
        let b = self.operand(&TensorType { dtype: ty.dtype, dims }, small);

        let mut sides = [(a, shared), (b, &places[..shared.len()])];
        self.dice.rng.shuffle(&mut sides);
        let contract = sides.map(|(_, axes)| axes[..contracted].into());
        let batch = sides.map(|(_, axes)| axes[contracted..].into());
        let op = Op::Dot(Box::new(Dot { contract, batch, precision }));
        let product = self.add(op, &sides.map(|(id, _)| id));
        self.epilogue(product)
    }

    pub fn conv(&mut self, a: NodeId) -> NodeId {
        let (small, precision) = self.exactness();
        let mut ty = self.ty(a);
        let input = if (2..=5).contains(&ty.rank()) && self.dice.chance(50) {
            if small { self.tame(a) } else { a }
        } else {
            let (batch, channels) =
                (self.dice.pick(&[1, 1, 2, 4]), self.dice.pick(&[1, 2, 3, 4, 6, 17]));
            let rank = self.dice.pick(&[1, 1, 2, 2, 2, 3]);
            let space = self.dice.extents(rank, (self.dice.limit / batch / channels).max(12));
            ty.dims = [batch, channels].into_iter().chain(space).collect();
            self.operand(&ty, small)
        };
        let mut groups = |extent: i64, percent| match self.dice.chance(percent) {
            true => self.dice.pick_where(&[1, 2, 3, 4, extent], |n| extent % n == 0 && n <= 33),
            false => 1,
        };
        let (feature_groups, batch_groups) = (groups(ty.dims[1], 50), groups(ty.dims[0], 25));
        let room =
            (self.room(&ty) * ty.dims[1].min(4) / feature_groups / batch_groups).clamp(1, 33);
        let features = feature_groups * batch_groups * self.dice.extents(1, room)[0];

        let mut dims = Dims::from_slice(&[features, ty.dims[1] / feature_groups]);
        let (mut padding, mut strides, mut kernel_dilations) =
            (Vec::new(), Dims::new(), Dims::new());
        for &extent in &ty.dims[2..] {
            let pad = self.padding(extent, if extent < 12 { 2 * extent + 2 } else { extent + 6 });
            let size = self.dice.pick_where(&[1, 2, 2, 3, 3], |size| size <= pad.apply(extent));
            let fits = |gap| (size - 1) * gap < pad.apply(extent);
            kernel_dilations.push(self.dice.pick_where(&[1, 1, 1, 2, 3], fits));
            strides.push(self.dice.pick(&[1, 1, 2, 3]));
            padding.push(pad);
            dims.push(size);
        }
        let kernel = self.operand(&TensorType { dtype: ty.dtype, dims }, small);
        let spec =
            Conv { strides, padding, kernel_dilations, feature_groups, batch_groups, precision };
        let mut result = self.add(Op::Conv(Box::new(spec)), &[input, kernel]);
        if self.dice.chance(35) {
            let channels_last = [0].into_iter().chain(2..ty.rank()).chain([1]).collect();
            result = self.add(Op::Transpose(channels_last), &[result]);
        }
        self.epilogue(result)
    }
}
