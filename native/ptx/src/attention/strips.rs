//! Online softmax on tensor-core fragments. Of each strip of 16 rows, a lane has two.
//!
//! The accumulators of `Q Kᵀ` are laid out almost as the left operand of `P V`, so the weights
//! never leave their registers.

use rexla_ir::{DType, Index};

use super::block::{Block, ScoreCoords};
use super::softmax::{Row, Softmax};
use crate::builder::Val;
use crate::index::split;
use crate::tensor::WarpTile;

/// The lanes that share a row.
const QUAD: i64 = 4;

/// For each strip, a fragment for each 8 columns or for each step.
pub type Fragments = Vec<Vec<[Val; 4]>>;

pub struct Strips<'a> {
    block: &'a Block<'a>,
    element: DType,
    softmax: Softmax,
    coords: ScoreCoords,
    /// The first row, from the block's.
    top: Index,
    lane: Index,
}

/// The sums of each pair of rows.
pub fn fragments(rows: &[Row]) -> Fragments {
    interleave(&rows.iter().map(|row| row.sums.clone()).collect::<Vec<_>>())
}

/// The inverse of [`fragments`].
pub fn set_sums(rows: &mut [Row], strips: &Fragments) {
    rows.iter_mut().zip(by_row(strips)).for_each(|(row, sums)| row.sums = sums);
}

fn interleave(rows: &[Vec<Val>]) -> Fragments {
    let strip = |[upper, lower]: &[Vec<Val>; 2]| {
        let pairs = upper.as_chunks().0.iter().zip(lower.as_chunks().0);
        pairs.map(|(&[p, q], &[r, s])| [p, q, r, s]).collect()
    };
    rows.as_chunks().0.iter().map(strip).collect()
}

fn by_row(strips: &Fragments) -> Vec<Vec<Val>> {
    let row =
        |strip: &[[Val; 4]], at: usize| strip.iter().flat_map(|it| [it[at], it[at + 1]]).collect();
    strips.iter().flat_map(|strip| [row(strip, 0), row(strip, 2)]).collect()
}

impl<'a> Strips<'a> {
    pub fn new(block: &'a Block<'a>, element: DType, top: Index, count: i64, lane: Index) -> Self {
        let [g, t] = split(&lane, [8, QUAD]);
        let coords = ScoreCoords {
            rows: (0..2 * count).map(|nth| top.clone() + g.clone() + 8 * nth).collect(),
            runs: (0..block.partition.keys / 8).map(|nth| t.clone() * 2 + 8 * nth).collect(),
            run: 2,
        };
        let softmax = block.softmax(element != DType::F16 || block.problem.logit.is_small);
        Self { block, element, softmax, coords, top, lane }
    }

    /// Before the first key, for values of so many features.
    pub fn start(&self, features: i64) -> Vec<Row> {
        vec![Row::new(features / QUAD); self.coords.rows.len()]
    }

    pub fn logits(&self, iteration: &Index, scores: &Fragments) -> Vec<Vec<Val>> {
        self.block.logits(&self.coords, iteration, &by_row(scores))
    }

    /// Moves the rows on, and returns the weights as left fragments. In those of TF32, words `t` and
    /// `t + 4` of a step stand for its keys `2t` and `2t + 1`.
    pub fn weigh(&self, logits: &[Vec<Val>], rows: &mut [Row]) -> Fragments {
        let b = self.block.body.b;
        let weigh = |(row, logits): (_, &Vec<Val>)| self.softmax.advance(b, row, logits, QUAD);
        let weights = interleave(&rows.iter_mut().zip(logits).map(weigh).collect::<Vec<_>>());
        let steps = |strip: &Vec<[Val; 4]>| -> Vec<[Val; 4]> {
            if self.element == DType::F32 {
                let rounded = |&[p, q, r, s]: &[Val; 4]| [p, r, q, s].map(|x| b.round_to_tf32(x));
                return strip.iter().map(rounded).collect();
            }
            let pack = |pair: &[Val; 2]| b.pack(&pair.map(|x| b.convert(x, self.element)));
            let words: Vec<Val> = strip.as_flattened().as_chunks().0.iter().map(pack).collect();
            words.as_chunks().0.to_vec()
        };
        weights.iter().map(steps).collect()
    }

    /// Stores the rows as results, or as a split's. `buffer` is as for
    /// [`crate::tensor::Epilogue::store_warp_tile`].
    pub fn finish(&self, mut rows: Vec<Row>, buffer: &Index) {
        let (block, b, t) = (self.block, self.block.body.b, self.lane.modulo(QUAD));
        rows.iter_mut().for_each(|row| row.reduce_total(b, QUAD));
        if block.partition.splits > 1 {
            let feature = |at: i64| t.clone() * 2 + at / 2 * 8 + at % 2;
            let features: Vec<Index> = (0..rows[0].sums.len() as i64).map(feature).collect();
            for (row, at) in rows.iter_mut().zip(&self.coords.rows) {
                self.softmax.finalize(b, row);
                block.write_partial(at, row, &features, b.below(&t, 1));
            }
            return;
        }
        let warp_tile = WarpTile {
            strips: interleave(&rows.iter().map(|row| row.quotients(b)).collect::<Vec<_>>()),
            corner: [block.top.clone() + self.top.clone(), 0.into()],
            pitch: 16,
            transposed: false,
        };
        block.epilogue().store_warp_tile(&warp_tile, buffer, &self.lane);
    }
}
