//! A `Contract` kernel as a batch of matrix products, and the order in which blocks take its tiles.

use rexla_ir::kernel::{Role, Scalar, ValueId};
use rexla_ir::{DType, Index, Kernel, Precision};

use crate::access::Span;
use crate::body::{Body, Point};
use crate::index::{div_ceil, split};
use crate::tensor::{Source, narrow};

/// Each part of a split sum has a multiple of this many terms, whatever the tile.
const PART_UNIT: i64 = 64;

/// Rows of results whose tiles run together, so that the slabs they share stay in the L2 cache.
const BAND: i64 = 2048;

/// Pairs are for the left operand, then the right.
pub struct Product<'a> {
    pub kernel: &'a Kernel,
    pub dot: ValueId,
    pub operands: [ValueId; 2],
    pub precision: Precision,
    pub sides: [i64; 2],
    pub depth: i64,
    /// The parts that each sum is split into. If there are several, they are the first axis.
    parts: i64,
}

/// One tile's worth of work.
pub struct Work {
    /// The position along the `Outer` axes, and the point there.
    pub entry: Index,
    pub batch: Point,
    pub corner: [Index; 2],
    /// The first term of its sums.
    pub first: Index,
}

impl<'a> Product<'a> {
    pub fn new(kernel: &'a Kernel, parts: i64) -> Self {
        let dot = kernel.passes()[0][0];
        let Scalar::Dot { left, right, precision } = kernel.value(dot).scalar else {
            unreachable!("a product's one reduction is a dot")
        };
        let sides = [Role::Left, Role::Right].map(|role| kernel.extent(role));
        let depth = kernel.extent(Role::Inner);
        Self { kernel, dot, operands: [left, right], precision, sides, depth, parts }
    }

    pub fn accumulator(&self) -> DType {
        self.kernel.value(self.dot).dtype
    }

    /// The 16-bit type that both operands were widened from.
    pub fn narrow_type(&self) -> Option<DType> {
        let of = |operand| narrow(self.kernel, operand).map(|id| self.kernel.value(id).dtype);
        of(self.operands[0]).filter(|&dtype| Some(dtype) == of(self.operands[1]))
    }

    /// `element` is `f32` or [`Product::narrow_type`].
    pub fn source(&self, side: usize, element: DType) -> Source<'a> {
        let roles = [[Role::Left, Role::Right][side], Role::Inner];
        Source::new(self.kernel, self.operands[side], element, roles)
    }

    /// Whether the operand changes along an axis of this role.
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

    /// The terms in each of `parts` parts of a sum. Those past its end are zeros.
    pub fn terms_in(&self, parts: i64) -> i64 {
        if parts == 1 { self.depth } else { div_ceil(self.depth, parts * PART_UNIT) * PART_UNIT }
    }

    /// The terms that one tile adds.
    pub fn terms(&self) -> i64 {
        self.terms_in(self.parts)
    }

    pub fn tiles(&self, block: [i64; 2]) -> i64 {
        self.batches() * div_ceil(self.sides[0], block[0]) * div_ceil(self.sides[1], block[1])
    }

    /// Tile `number`. Tiles count down the columns of one band of rows after another.
    pub fn work(&self, body: &Body, number: &Index, block: [i64; 2]) -> Work {
        let b = body.b;
        let [down, along] = [0, 1].map(|side| div_ceil(self.sides[side], block[side]));
        let [entry, tile] = split(number, [self.batches(), down * along]);
        let band = if along == 1 { down } else { down.min(BAND / block[0]) };
        let (far, within) = (tile.quotient(band * along), tile.modulo(band * along));
        let in_band = |rows: i64| [far.clone() * band + within.modulo(rows), within.quotient(rows)];
        let position = match down % band {
            0 => in_band(band),
            rest => {
                let (is_whole, whole, last) =
                    (b.below(&far, down / band), in_band(band), in_band(rest));
                [0, 1].map(|side| {
                    let [whole, last] = [&whole[side], &last[side]].map(|at| b.index(at));
                    let at = b.select(is_whole, whole, b.resize(last, whole.dtype));
                    b.variable(at, [down, along][side])
                })
            }
        };
        let batches = Span::of(self.kernel, Role::Outer);
        Work {
            batch: body.moved(&body.origin(), &batches, &(entry.clone(), None)),
            corner: [0, 1].map(|side| position[side].clone() * block[side]),
            first: entry.quotient(self.batches() / self.parts) * self.terms(),
            entry,
        }
    }
}
