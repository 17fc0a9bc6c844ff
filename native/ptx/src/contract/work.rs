//! The order in which blocks take a GEMM's tiles: grouped rasterisation, for the sake of the L2 cache.

use rexla_ir::Index;
use rexla_ir::kernel::Role;
use rexla_schedule::{Gemm, Span};

use crate::body::{Body, Point};
use crate::index::{div_ceil, split};

/// Rows of results whose tiles run together, so that the slabs they share stay in the L2 cache.
const BAND: i64 = 2048;

/// One tile's worth of work.
pub struct Work {
    /// The position along the `Outer` axes, and the point there.
    pub entry: Index,
    pub batch: Point,
    pub corner: [Index; 2],
    /// The first term of its sums.
    pub first: Index,
}

impl Work {
    /// Tile `number`. Tiles count down the columns of one band of rows after another.
    pub fn new(gemm: &Gemm, body: &Body, number: &Index, block: [i64; 2]) -> Self {
        let b = body.b;
        let [down, along] = [0, 1].map(|side| div_ceil(gemm.sides[side], block[side]));
        let [entry, tile] = split(number, [gemm.batches(), down * along]);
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
        let batches = Span::of(gemm.kernel, Role::Outer);
        Self {
            batch: body.moved(&body.origin(), &batches, &(entry.clone(), None)),
            corner: [0, 1].map(|side| position[side].clone() * block[side]),
            first: gemm.first_term(&entry),
            entry,
        }
    }
}
