//! The order in which blocks take a GEMM's tiles: grouped rasterisation, for the sake of the L2 cache.

use rexla_ir::Index;
use rexla_ir::kernel::Role;
use rexla_schedule::{Gemm, Span};

use crate::body::{Body, Point};
use crate::index::{div_ceil, split};

/// Rows of the result whose tiles run together, so that their operands stay in L2. Guessed.
const GROUP_ROWS: i64 = 2048;

/// One tile of the result, as a block's unit of work.
pub struct WorkTile {
    /// The position along the `Outer` axes, and the point there.
    pub entry: Index,
    pub batch: Point,
    pub corner: [Index; 2],
    /// Where its K range starts, which is 0 without split-K.
    pub first: Index,
}

impl WorkTile {
    /// Tile `number`. Tiles count down the columns of one group of rows after another.
    pub fn new(gemm: &Gemm, body: &Body, number: &Index, block: [i64; 2]) -> Self {
        let b = body.b;
        let [down, along] = [0, 1].map(|side| div_ceil(gemm.sides[side], block[side]));
        let [entry, tile] = split(number, [gemm.batches(), down * along]);
        let group = if along == 1 { down } else { down.min(GROUP_ROWS / block[0]) };
        let (far, within) = (tile.quotient(group * along), tile.modulo(group * along));
        let in_group =
            |rows: i64| [far.clone() * group + within.modulo(rows), within.quotient(rows)];
        let position = match down % group {
            0 => in_group(group),
            rest => {
                let (is_whole, whole, last) =
                    (b.below(&far, down / group), in_group(group), in_group(rest));
                [0, 1].map(|side| {
                    let [whole, last] = [&whole[side], &last[side]].map(|at| b.index(at));
                    let at = b.select(is_whole, whole, b.resize(last, whole.dtype));
                    b.variable(at, [down, along][side])
                })
            }
        };
        let batches = Span::of(gemm.kernel, Role::Outer);
        Self {
            batch: body.moved(&body.origin(), &batches, &(entry.clone(), None)),
            corner: [0, 1].map(|side| position[side].clone() * block[side]),
            first: gemm.first_term(&entry),
            entry,
        }
    }
}
