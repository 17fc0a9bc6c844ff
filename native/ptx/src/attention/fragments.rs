//! Attention's two GEMMs on tensor-core fragments. Of each strip of 16 rows, a lane has two.
//!
//! The accumulators of `Q Kᵀ` are laid out almost as the left operand of `P V`, so the weights
//! never leave their registers.
//!
//! A score adds its steps in the order of the depth, whichever operand has the rows. A gradient's
//! kernels count on that to get the forward pass's bits.

use rexla_ir::{DType, Index};

use super::scores::{ByRow, ScoreCoords};
use super::softmax::float;
use crate::builder::{Builder, Val};
use crate::index::{div_ceil, split};
use crate::tensor::{Tile, step};

/// The lanes that share a row.
pub const QUAD: i64 = 4;

/// For each strip, a fragment for each 8 columns or for each step.
pub type Fragments = Vec<Vec<[Val; 4]>>;

/// A lane's scores, in so many strips from the row `top` on.
pub fn coords(top: &Index, strips: i64, keys: i64, lane: &Index) -> ScoreCoords {
    let [g, t] = split(lane, [8, QUAD]);
    ScoreCoords {
        rows: (0..2 * strips).map(|nth| top.clone() + g.clone() + 8 * nth).collect(),
        runs: (0..keys / 8).map(|nth| t.clone() * 2 + 8 * nth).collect(),
        run: 2,
    }
}

/// Each pair of rows as a strip of accumulators.
pub fn interleave(rows: &[Vec<Val>]) -> Fragments {
    let strip = |[upper, lower]: &[Vec<Val>; 2]| {
        let pairs = upper.as_chunks().0.iter().zip(lower.as_chunks().0);
        pairs.map(|(&[p, q], &[r, s])| [p, q, r, s]).collect()
    };
    rows.as_chunks().0.iter().map(strip).collect()
}

/// The inverse of [`interleave`].
pub fn by_row(strips: &[Vec<[Val; 4]>]) -> ByRow {
    let row =
        |strip: &[[Val; 4]], at: usize| strip.iter().flat_map(|it| [it[at], it[at + 1]]).collect();
    strips.iter().flat_map(|strip| [row(strip, 0), row(strip, 2)]).collect()
}

/// Weights as left fragments. In those of TF32, words `t` and `t + 4` of a step stand for its keys
/// `2t` and `2t + 1`.
pub fn as_left(b: &Builder, element: DType, weights: &ByRow) -> Fragments {
    let steps = |strip: &Vec<[Val; 4]>| -> Vec<[Val; 4]> {
        if element == DType::F32 {
            let rounded = |&[p, q, r, s]: &[Val; 4]| [p, r, q, s].map(|x| b.round_to_tf32(x));
            return strip.iter().map(rounded).collect();
        }
        let pack = |pair: &[Val; 2]| b.pack(&pair.map(|x| b.convert(x, element)));
        let words: Vec<Val> = strip.as_flattened().as_chunks().0.iter().map(pack).collect();
        words.as_chunks().0.to_vec()
    };
    interleave(weights).iter().map(steps).collect()
}

/// A warp's view of one stage of a tile of keys or values.
pub struct RightOperand<'a> {
    pub b: &'a Builder,
    pub tile: Tile,
    pub stage: Index,
    pub lane: &'a Index,
}

impl RightOperand<'_> {
    /// The scores of these keys over `depth` terms. `queries` gives each strip's fragment for a step.
    pub fn scores(&self, depth: i64, queries: impl Fn(i64) -> Vec<[Val; 4]>) -> ByRow {
        let Self { b, tile, stage, lane } = self;
        let mut scores = Fragments::new();
        for nth in 0..div_ceil(depth, step(tile.element)) {
            let left = queries(nth);
            scores.resize(left.len(), vec![[float(0.0); 4]; tile.extents[0] as usize / 8]);
            for pair in 0..scores[0].len() / 2 {
                let corner = [16 * pair as i64, nth * step(tile.element)].map(Index::from);
                let right = tile.right(b, stage, corner, lane);
                self.multiply(tile.element, &mut scores, pair, &left, right);
            }
        }
        by_row(&scores)
    }

    /// `sums + weights · values`, for the features from `first` on. `element` is the tile's, or TF32.
    pub fn add_values(
        &self,
        element: DType,
        weights: &ByRow,
        first: &Index,
        sums: &ByRow,
    ) -> ByRow {
        let (weights, mut sums) = (as_left(self.b, element, weights), interleave(sums));
        let keys = step(self.tile.element);
        for nth in 0..self.tile.extents[1] / keys {
            for pair in 0..sums[0].len() / 2 {
                let corner = [first.clone() + 16 * pair as i64, (nth * keys).into()];
                let steps = self.values(element, corner);
                for (at, &right) in steps.iter().enumerate() {
                    let at = nth as usize * steps.len() + at;
                    let left: Vec<_> = weights.iter().map(|strip| strip[at]).collect();
                    self.multiply(element, &mut sums, pair, &left, right);
                }
            }
        }
        by_row(&sums)
    }

    /// Adds one step to one pair of each strip's fragments.
    fn multiply(
        &self,
        element: DType,
        sums: &mut Fragments,
        pair: usize,
        left: &[[Val; 4]],
        right: [[Val; 2]; 2],
    ) {
        for (strip, &left) in sums.iter_mut().zip(left) {
            for (sum, right) in strip[2 * pair..].iter_mut().zip(right) {
                *sum = self.b.mma(element, left, right, *sum);
            }
        }
    }

    /// [`Tile::right`] as steps of `element`, with the keys in the order of [`as_left`].
    fn values(&self, element: DType, corner: [Index; 2]) -> Vec<[[Val; 2]; 2]> {
        let Self { b, tile, stage, lane } = self;
        if tile.element != DType::F32 {
            let words = tile.right(b, stage, corner, lane);
            if element == tile.element {
                return vec![words];
            }
            // A word holds keys `2t` and `2t + 1`, and TF32 holds any 16-bit float exactly.
            let widen = |word: Val| {
                let half = |bit| b.convert(b.extract(word, bit, tile.element), DType::F32);
                [0, 16].map(|bit| half(bit).retyped(DType::U32))
            };
            return [0, 1].map(|at| words.map(|columns| widen(columns[at]))).into();
        }
        let ([feature, key], [g, t]) = (corner, split(lane, [8, QUAD]));
        vec![[0, 8].map(|right| {
            let position =
                |nth| [feature.clone() + g.clone() + right, key.clone() + t.clone() * 2 + nth];
            let cells = [0, 1].map(|nth| (tile.cell(b, stage, position(nth)), None));
            let words = b.load(tile.array(b), &cells);
            [0, 1].map(|nth| b.round_to_tf32(words[nth]))
        })]
    }
}
