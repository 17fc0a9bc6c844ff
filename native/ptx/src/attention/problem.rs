//! An attention problem, and its partition into blocks: by tiles of queries, and by split-KV where
//! those are too few to fill the card.

use std::ops::Deref;

use rexla_ir::kernel::Role;
use rexla_ir::{DType, Kernel};
use rexla_schedule::{Attention, Span};

use super::logit::Logit;
use super::masking::EmptyTiles;
use super::partials;
use crate::Gpu;
use crate::builder::Grid;
use crate::index::div_ceil;
use crate::tensor::Source;

/// Positions in every list of three operands.
pub const QUERY: usize = 0;
pub const KEY: usize = 1;
pub const VALUE: usize = 2;

/// The side and the depth of each operand in its GEMM.
pub const ROLES: [[Role; 2]; 3] =
    [[Role::Left, Role::Depth], [Role::Inner, Role::Depth], [Role::Right, Role::Inner]];

/// A shorter split would not pay for the launch that merges it. Both limits are guessed.
const MIN_TILED_SPLIT_KEYS: i64 = 512;
const MAX_SPLITS: i64 = 128;

pub struct Problem<'a> {
    view: Attention<'a>,
    pub logit: Logit,
    /// Whether its blocks skip the tiles that a mask leaves empty.
    pub skips: bool,
}

impl<'a> Deref for Problem<'a> {
    type Target = Attention<'a>;

    fn deref(&self) -> &Attention<'a> {
        &self.view
    }
}

/// One block's share of the problem.
#[derive(Clone, Copy, Debug)]
pub struct Partition {
    pub threads: i64,
    pub rows: i64,
    /// The keys of one iteration through its loop.
    pub keys: i64,
    pub iterations: i64,
    /// The blocks that share the keys of its rows.
    pub splits: i64,
}

impl<'a> Problem<'a> {
    pub fn new(kernel: &'a Kernel) -> Self {
        let view = Attention::new(kernel);
        Self { view, logit: Logit::new(&view), skips: false }
    }

    /// Whether it has a factor or statistics, which only the `fma` and `mma` forms support.
    pub fn is_training(&self) -> bool {
        self.factor.is_some() || self.has_statistics()
    }

    /// See [`super::softmax::Softmax::headroom`].
    pub fn headroom(&self) -> f64 {
        // Sums of `f16` values cannot overflow, and its weights have no range to spare.
        let is_narrow = self.narrow_type() == Some(DType::F16);
        if is_narrow { 0.0 } else { (self.keys.ilog2() + 1).into() }
    }

    pub fn span(&self, role: Role) -> Span {
        Span::of(self.kernel, role)
    }

    /// `element` is `f32` or [`Attention::narrow_type`].
    pub fn sources(&self, element: DType) -> [Source<'a>; 3] {
        [QUERY, KEY, VALUE]
            .map(|at| Source::new(self.kernel, self.operands[at], element, ROLES[at]))
    }

    /// The scratch memory through which the splits are merged.
    pub fn partials_bytes(&self, partition: &Partition) -> i64 {
        if partition.splits > 1 {
            partials::bytes(self, partition.splits * self.all_rows())
        } else {
            0
        }
    }

    /// `None` if no tile is skipped.
    pub fn empty_tiles(&self, partition: &Partition) -> Option<EmptyTiles<'a>> {
        (self.skips && partition.iterations > 1).then(|| EmptyTiles {
            kernel: self.kernel,
            operands: self.operands.into_iter().zip(ROLES).collect(),
            roots: vec![self.view.logit],
            tile: [partition.rows, partition.keys],
            key_tiles: partition.splits * partition.iterations,
            start: self.partials_bytes(partition),
        })
    }

    /// The blocks of so many rows that cover the queries.
    pub fn tiles(&self, rows: i64) -> i64 {
        self.batches * div_ceil(self.rows, rows)
    }

    /// The splits that come near to `blocks` blocks of so many rows, with `min_keys` keys or more.
    pub fn splits(&self, rows: i64, blocks: i64, min_keys: i64) -> i64 {
        (blocks / self.tiles(rows)).min(self.keys / min_keys).clamp(1, MAX_SPLITS)
    }

    /// The splits for a schedule that fills a multiprocessor with eight warps.
    pub fn tiled_splits(&self, rows: i64, warps: i64, gpu: &Gpu) -> i64 {
        let blocks = i64::from(gpu.multiprocessors) * (8 / warps).max(1);
        self.splits(rows, blocks, MIN_TILED_SPLIT_KEYS)
    }

    /// Into at most `splits` splits, none of them empty.
    pub fn partition(&self, threads: i64, [rows, keys]: [i64; 2], splits: i64) -> Partition {
        let iterations = div_ceil(self.keys, keys * splits);
        Partition {
            threads,
            rows,
            keys,
            iterations,
            splits: div_ceil(self.keys, keys * iterations),
        }
    }
}

impl Partition {
    pub fn grid(&self, problem: &Problem) -> Grid {
        Grid { blocks: problem.tiles(self.rows) * self.splits, threads: self.threads }
    }
}
