//! A block's share of a GEMM chain, and where its operands lie in shared memory.

use rexla_ir::DType;
use rexla_ir::kernel::Role;

use super::problem::Problem;
use crate::builder::{Grid, WARP};
use crate::index::div_ceil;
use crate::tensor::{Path, Tile, Transfer};

/// How one operand gets to shared memory, and its type there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub element: DType,
    pub transfer: Transfer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Staging {
    pub warps: i64,
    pub rows: i64,
    /// The columns of one iteration.
    pub columns: i64,
    /// The greater of the depth and the features, with padding.
    pub head: i64,
    /// The blocks among which the features of a row are split. Each computes all its scores.
    pub parts: i64,
    /// Whether an iteration's columns travel during the one before: by `cp.async` into a second stage,
    /// or else into registers.
    pub prefetches: bool,
}

impl Staging {
    pub fn grid(&self, problem: &Problem) -> Grid {
        let blocks = problem.batches * div_ceil(problem.rows, self.rows) * self.parts;
        Grid { blocks, threads: self.warps * WARP }
    }

    pub fn iterations(&self, problem: &Problem) -> i64 {
        div_ceil(problem.columns, self.columns)
    }

    /// Each operand's tile, from the start of shared memory on. Its depth is the head, so a sum reads
    /// it transposed.
    pub fn tiles(&self, problem: &Problem, routes: &[Route]) -> Vec<Tile> {
        let mut start = 0;
        let tiles = problem.operands.iter().zip(routes).map(|(operand, route)| {
            let Route { element, transfer: Transfer { path, major, .. } } = *route;
            let (side, stages) = match operand.roles[0] {
                Role::Left => (self.rows, 1),
                _ => (self.columns, 1 + i64::from(self.prefetches && path == Path::CpAsync)),
            };
            let tile = Tile { element, major, extents: [side, self.head], start, stages };
            start = tile.end();
            tile
        });
        tiles.collect()
    }

    /// The byte after the last tile.
    pub fn end(&self, problem: &Problem, routes: &[Route]) -> i64 {
        self.tiles(problem, routes).last().map_or(0, Tile::end)
    }
}
