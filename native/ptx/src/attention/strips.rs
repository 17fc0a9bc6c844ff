//! Online softmax on tensor-core fragments, which `mma` and `wgmma` share.

use rexla_ir::{DType, Index};

use super::block::Block;
use super::fragments::{self, QUAD, interleave};
use super::scores::{ByRow, ScoreCoords};
use super::softmax::{Row, Softmax};
use crate::tensor::WarpTile;

pub struct Strips<'a> {
    block: &'a Block<'a>,
    softmax: Softmax,
    coords: ScoreCoords,
    /// The first row, from the block's.
    top: Index,
    lane: Index,
}

impl<'a> Strips<'a> {
    pub fn new(block: &'a Block<'a>, element: DType, top: Index, count: i64, lane: Index) -> Self {
        let coords = fragments::coords(&top, count, block.partition.keys, &lane);
        let softmax = block.softmax(element != DType::F16 || block.problem.logit.is_small);
        Self { block, softmax, coords, top, lane }
    }

    /// Before the first key, for values of so many features.
    pub fn start(&self, features: i64) -> Vec<Row> {
        vec![Row::new(features / QUAD); self.coords.rows.len()]
    }

    pub fn logits(&self, iteration: &Index, scores: ByRow) -> ByRow {
        self.block.logits(&self.coords, iteration, scores)
    }

    /// Moves the rows on, and returns the weights.
    pub fn weigh(&self, iteration: &Index, logits: &ByRow, rows: &mut [Row]) -> ByRow {
        let weights = self.softmax.advance_all(self.block.body.b, rows, logits, QUAD);
        self.block.apply_factor(&self.coords, iteration, weights)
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
        for (row, at) in rows.iter().zip(&self.coords.rows) {
            block.store_statistics(at, row, b.below(&t, 1));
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
