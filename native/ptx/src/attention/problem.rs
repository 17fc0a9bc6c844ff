//! How the work of attention is cut into blocks.

use std::ops::Deref;

use rexla_ir::kernel::Role;
use rexla_ir::{DType, Kernel};
use rexla_schedule::{Attention, Span};

use super::logit::Logit;
use crate::Gpu;
use crate::builder::Grid;
use crate::index::div_ceil;
use crate::tensor::Source;

/// Positions in every list of three operands.
pub const QUERY: usize = 0;
pub const KEY: usize = 1;
pub const VALUE: usize = 2;

/// The side and the depth of each operand in its product.
const ROLES: [[Role; 2]; 3] =
    [[Role::Left, Role::Depth], [Role::Inner, Role::Depth], [Role::Right, Role::Inner]];

/// A shorter part of a tiled schedule would not pay for the launch that joins it.
const SHORTEST_TILED_PART: i64 = 512;
const MOST_PARTS: i64 = 128;

pub struct Problem<'a> {
    view: Attention<'a>,
    pub logit: Logit,
}

impl<'a> Deref for Problem<'a> {
    type Target = Attention<'a>;

    fn deref(&self) -> &Attention<'a> {
        &self.view
    }
}

/// What one block does.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub threads: i64,
    pub rows: i64,
    /// The keys of one trip through its loop.
    pub keys: i64,
    pub trips: i64,
    /// The blocks that share the keys of its rows.
    pub parts: i64,
}

impl<'a> Problem<'a> {
    pub fn new(kernel: &'a Kernel) -> Self {
        let view = Attention::new(kernel);
        Self { view, logit: Logit::new(kernel, view.score, view.logit) }
    }

    pub fn span(&self, role: Role) -> Span {
        Span::of(self.kernel, role)
    }

    /// `element` is `f32` or [`Attention::narrow_type`].
    pub fn sources(&self, element: DType) -> [Source<'a>; 3] {
        [QUERY, KEY, VALUE]
            .map(|at| Source::new(self.kernel, self.operands[at], element, ROLES[at]))
    }

    /// The blocks of so many rows that cover the queries.
    pub fn tiles(&self, rows: i64) -> i64 {
        self.batches * div_ceil(self.rows, rows)
    }

    /// The parts that come near to `blocks` blocks of so many rows, with `shortest` keys or more.
    pub fn parts(&self, rows: i64, blocks: i64, shortest: i64) -> i64 {
        (blocks / self.tiles(rows)).min(self.keys / shortest).clamp(1, MOST_PARTS)
    }

    /// The parts for a schedule that fills a multiprocessor with eight warps.
    pub fn tiled_parts(&self, rows: i64, warps: i64, gpu: &Gpu) -> i64 {
        let blocks = i64::from(gpu.multiprocessors) * (8 / warps).max(1);
        self.parts(rows, blocks, SHORTEST_TILED_PART)
    }

    /// Into at most `parts` parts, none of them empty.
    pub fn cut(&self, threads: i64, [rows, keys]: [i64; 2], parts: i64) -> Cut {
        let trips = div_ceil(self.keys, keys * parts);
        Cut { threads, rows, keys, trips, parts: div_ceil(self.keys, keys * trips) }
    }
}

impl Cut {
    pub fn grid(&self, problem: &Problem) -> Grid {
        Grid { blocks: problem.tiles(self.rows) * self.parts, threads: self.threads }
    }
}
