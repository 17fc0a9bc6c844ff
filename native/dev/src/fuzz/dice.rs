//! The random choices that all steps share: types, extents and axes.

use fastrand::Rng;
use rexla_ir::graph::Axes;
use rexla_ir::{CompareOp, DType, Dims, TensorType};

/// Around the sizes of vectors, warps, tiles and blocks.
const EXTENTS: &[i64] = &[
    1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8, 12, 16, 17, 31, 32, 33, 64, 65, 128, 257, 1025, 4099,
];

/// The random choices of one module.
pub(super) struct Dice {
    pub rng: Rng,
    /// The most elements of a new shape.
    pub limit: i64,
    /// Most values have this type, so that they combine without conversions.
    favourite: DType,
}

impl Dice {
    pub fn new(mut rng: Rng, most: i64) -> Self {
        let limit: i64 = match rng.u8(..100) {
            0..2 => 40_000,
            2..20 => 3000,
            20..65 => 400,
            _ => 40,
        };
        let mut dice = Self { rng, limit: most.min(limit), favourite: DType::F32 };
        if dice.chance(75) {
            dice.favourite = dice.pick(DType::ALL);
        }
        dice
    }

    pub fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    /// One of the `choices` that `fits`, of which there must be one.
    pub fn pick_where<T: Copy>(&mut self, choices: &[T], fits: impl Fn(T) -> bool) -> T {
        self.pick(&choices.iter().copied().filter(|&choice| fits(choice)).collect::<Vec<_>>())
    }

    pub fn dtype(&mut self) -> DType {
        if self.chance(75) { self.favourite } else { self.pick(DType::ALL) }
    }

    pub fn int_dtype(&mut self) -> DType {
        self.pick_where(DType::ALL, DType::is_int)
    }

    pub fn comparison(&mut self, dtype: DType) -> CompareOp {
        let is_defined = |op| !dtype.is_complex() || op <= CompareOp::NotEqual;
        self.pick_where(CompareOp::ALL, is_defined)
    }

    /// `rank` extents whose product is at most `room`.
    pub fn extents(&mut self, rank: usize, mut room: i64) -> Dims {
        let mut dims = Dims::new();
        for later in (0..rank).rev() {
            // Leaves room for later axes, and lets the last one fill much of what is left.
            let most = (room >> later).max(room.min(2)).max(1);
            let least = if later == 0 && self.chance(40) { most.min(4099) / 5 } else { 0 };
            dims.push(self.pick_where(EXTENTS, |extent| (least..=most).contains(&extent)));
            room /= dims[dims.len() - 1];
        }
        self.rng.shuffle(&mut dims);
        dims
    }

    pub fn tensor_type(&mut self) -> TensorType {
        let rank = self.pick(&[0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6]);
        TensorType { dtype: self.dtype(), dims: self.extents(rank, self.limit) }
    }

    pub fn permutation(&mut self, rank: usize) -> Axes {
        let mut axes: Axes = (0..rank).collect();
        self.rng.shuffle(&mut axes);
        axes
    }

    /// `count` rising axes out of `rank`.
    pub fn axes(&mut self, count: usize, rank: usize) -> Axes {
        let mut axes = self.permutation(rank);
        axes.truncate(count);
        axes.sort_unstable();
        axes
    }

    /// Some rising axes: often only the last, and seldom none.
    pub fn some_axes(&mut self, rank: usize) -> Axes {
        if rank > 0 && self.chance(30) {
            return Axes::from_slice(&[rank - 1]);
        }
        let least = usize::from(rank > 0 && self.chance(95));
        let count = self.rng.usize(least..=rank);
        self.axes(count, rank)
    }
}
