//! The launch that flags the tiles which may hold a weight. A warp takes a tile a sample at a time, and
//! stops at the first that does, so it reads little of what the mask leaves alone.

use rexla_ir::kernel::Role;
use rexla_ir::{CompareOp, DType, Index};

use super::{EmptyTiles, magnitudes};
use crate::attention::scores::{ByRow, ScoreCoords, ScoreTile};
use crate::attention::softmax::float;
use crate::body::Body;
use crate::builder::{Grid, Val, WARP};
use crate::index::{div_ceil, split};

/// A warp's threads along the rows and along the keys.
const DOWN: i64 = 4;
pub const ACROSS: i64 = 8;

/// The rows and the keys of a sample, a thread's neighbouring keys, and a block's warps. Guessed.
const MAX_SAMPLE: [i64; 2] = [16, 64];
const MAX_RUN: i64 = 4;
const WARPS: i64 = 4;

/// The exponential of less is 0 in `f32`, with room for the factors of an online softmax.
const NEGLIGIBLE: f64 = -256.0;

/// Derived: below this no score overflows, and an operand times a weight of 0 is 0 even as TF32.
const MAX_MAGNITUDE: f64 = (1u64 << 50) as f64;

/// Covers the rounding of a score's operands and of its sum.
const SLACK: f64 = 1.01;

/// Some of a tile's scores.
pub struct Sample<'a> {
    pub tile: ScoreTile<'a>,
    /// The thread's place among those of its rows.
    pub column: &'a Index,
    /// The least that each score can be, and then the greatest.
    pub ends: &'a [Vec<Val>; 2],
}

pub fn emit(body: &Body, tiles: &EmptyTiles, exponents: impl Fn(&Sample) -> Vec<ByRow>) -> Grid {
    let (b, counts) = (body.b, tiles.counts());
    let all: i64 = counts.iter().product();
    let grid = Grid { blocks: div_ceil(all, WARPS), threads: WARPS * WARP };
    // `ptxas` would otherwise spill a few registers to fit one more block.
    b.min_blocks_per_sm(1);
    let ((block, thread), scratch) = (b.block_and_thread(grid), tiles.scratch(b));
    let [warp, lane] = split(&thread, [WARPS, WARP]);
    let (number, is_own) = b.clamp(&(block * WARPS + warp), all);
    let [entry, row_tile, key_tile] = split(&number, counts);
    let batch = body.moved(&body.origin(), &tiles.entries(), &(entry, None));

    let magnitudes = magnitudes::read(b, tiles, &lane);
    let is_moderate =
        magnitudes.iter().map(|&x| b.compare(CompareOp::Less, x, float(MAX_MAGNITUDE)));
    let is_moderate = is_moderate.reduce(|p, q| b.and(p, q)).expect("a score has operands");
    let terms = float(SLACK * body.kernel.extent(Role::Depth) as f64);
    let scores = &magnitudes.as_chunks().0[..body.kernel.passes()[0].len()];
    let bound = |&[x, y]: &[Val; 2]| b.mul_add(b.mul(x, y), terms, float(f32::MIN_POSITIVE.into()));
    let bounds: Vec<Val> = scores.iter().map(bound).collect();
    let ends = [bounds.iter().map(|&x| b.typed("neg", &[x])).collect(), bounds];

    let [rows, keys] = [0, 1].map(|at| tiles.tile[at].min(MAX_SAMPLE[at]));
    let ([down, column], run) = (split(&lane, [DOWN, ACROSS]), (keys / ACROSS).min(MAX_RUN));
    let coords = ScoreCoords {
        rows: (0..rows / DOWN).map(|nth| down.clone() + nth * DOWN).collect(),
        runs: (0..keys / ACROSS / run).map(|nth| (column.clone() + nth * ACROSS) * run).collect(),
        run,
    };
    let shape = [tiles.tile[0] / rows, tiles.tile[1] / keys];
    let samples = shape[0] * shape[1];
    // The number of the next sample, and the lanes that found a weight in the last.
    let state = b.iterate(&[Val::int(DType::S32, 0), Val::int(DType::U32, 0)], |state| {
        let [band, slice] = split(&b.variable(state[0], samples), shape);
        let corner =
            [row_tile * tiles.tile[0] + band * rows, key_tile * tiles.tile[1] + slice * keys];
        let tile = ScoreTile { body, coords: &coords, batch: &batch, corner, keys };
        let exponents = exponents(&Sample { tile, column: &column, ends: &ends }).concat().concat();
        let vanishes = exponents.iter().map(|&x| b.compare(CompareOp::Less, x, float(NEGLIGIBLE)));
        let lanes = b.ballot(b.not(vanishes.fold(is_moderate, |p, q| b.and(p, q))));
        let next = b.add(state[0], state[0].like(1));
        let is_empty = b.compare(CompareOp::Equal, lanes, lanes.like(0));
        (vec![next, lanes], b.and(is_empty, b.compare(CompareOp::Less, next, next.like(samples))))
    });
    let place = (number + tiles.first_flag(), b.both(is_own, b.below(&lane, 1)));
    b.store(scratch, &[place], &state[1..]);
    grid
}
