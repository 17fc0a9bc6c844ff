//! A `Contract` kernel as a batched GEMM.
//!
//! M, N and K are each a span of axes, and an operand is any expression over them. So a convolution
//! is an implicit GEMM: im2col is in its operand's index, and is never stored.

use rexla_ir::kernel::{Reindexing, Role, Scalar, ValueId};
use rexla_ir::{DType, Kernel, Precision};

use crate::operand::narrow_type;

/// Pairs are for the left operand, then the right.
#[derive(Clone, Copy)]
pub struct Gemm<'a> {
    pub kernel: &'a Kernel,
    pub dot: ValueId,
    pub operands: [ValueId; 2],
    pub precision: Precision,
    /// M and N.
    pub sides: [i64; 2],
    /// K.
    pub depth: i64,
    /// More than one only for the partial sums of a [`crate::SplitK`].
    pub parts: i64,
}

impl<'a> Gemm<'a> {
    /// The role of each operand's own side.
    pub const SIDES: [Role; 2] = [Role::Left, Role::Right];

    /// `kernel` is a verified `Contract`.
    pub fn new(kernel: &'a Kernel) -> Self {
        let dot = kernel.passes()[0][0];
        let Scalar::Dot { left, right, precision } = kernel.value(dot).scalar else {
            unreachable!("a contraction's one reduction is a dot")
        };
        let (sides, depth) =
            (Self::SIDES.map(|role| kernel.extent(role)), kernel.extent(Role::Inner));
        Self { kernel, dot, operands: [left, right], precision, sides, depth, parts: 1 }
    }

    pub fn accumulator(&self) -> DType {
        self.kernel.value(self.dot).dtype
    }

    /// The 16-bit type that both operands were widened from.
    pub fn narrow_type(&self) -> Option<DType> {
        narrow_type(self.kernel, &self.operands)
    }

    /// Whether an operand changes along an axis of this role.
    pub fn varies(&self, side: usize, role: Role) -> bool {
        self.kernel.dependence()[self.operands[side].index()]
            .intersects(self.kernel.axes_with(role))
    }

    pub fn batches(&self) -> i64 {
        self.kernel.extent(Role::Outer)
    }

    pub fn results(&self) -> i64 {
        self.batches() * self.sides[0] * self.sides[1]
    }

    pub fn multiplications(&self) -> i64 {
        self.results().saturating_mul(self.depth)
    }

    /// The tiles of this size that cover the results.
    pub fn tiles(&self, tile: [i64; 2]) -> i64 {
        let along = |side: usize| (self.sides[side] + tile[side] - 1) / tile[side];
        self.batches() * along(0) * along(1)
    }

    /// The same product with its factors swapped, with each side's longest axis moving fastest, and with
    /// both. A kernel is laid out for its result, which may suit the operands badly.
    pub fn reorientations(&self) -> Vec<Kernel> {
        let (mut sorted, axes) = (self.kernel.clone(), &self.kernel.axes);
        let longest =
            Self::SIDES.map(|role| sorted.axes_with(role).iter().max_by_key(|&at| axes[at].extent));
        let mut order: Vec<usize> = (0..axes.len()).collect();
        order.sort_by_key(|&at| (axes[at].role == Role::Inner, longest.contains(&Some(at))));
        Reindexing::permutation(axes, &order).apply_to(&mut sorted);
        let mut all = vec![self.kernel.clone(), sorted.clone()];
        all.iter_mut().for_each(Kernel::swap_factors);
        all.push(sorted);
        all
    }

    /// The kernel with one of its `Inner` axes moving fastest, which changes the order of the sum.
    pub fn with_fastest_depth(&self, axis: usize) -> Kernel {
        let mut kernel = self.kernel.clone();
        let others = (0..kernel.axes.len()).filter(|&other| other != axis);
        let order: Vec<usize> = others.chain([axis]).collect();
        Reindexing::permutation(&kernel.axes, &order).apply_to(&mut kernel);
        kernel
    }
}
