//! The software-pipelined loop over key tiles, for kernels that have no producer warpgroup.
//!
//! Shared memory holds the queries, one tile of keys and one of values. Loads overlap arithmetic
//! with no second buffer: the values arrive during `Q Kᵀ`, and the next keys during `P V`.

use rexla_ir::{DType, Index};

use super::block::Block;
use super::problem::{KEY, QUERY, VALUE};
use super::softmax::{self, Row};
use crate::builder::{Builder, Guard};
use crate::tensor::{Path, Source, Tile, TileLoader, TileRequest, Transfer};

/// The three operands' tiles from the start of shared memory on, for a block of so many rows and keys
/// and heads of this depth and these features. There are `stages` of the keys and of the values.
pub fn tiles(
    element: DType,
    transfers: [Transfer; 3],
    [rows, keys, depth, features]: [i64; 4],
    stages: i64,
) -> [Tile; 3] {
    let shapes = [([rows, depth], 1), ([keys, depth], stages), ([features, keys], stages)];
    let mut start = 0;
    [QUERY, KEY, VALUE].map(|at| {
        let (extents, stages) = shapes[at];
        let tile = Tile { element, major: transfers[at].major, extents, start, stages };
        start = tile.end();
        tile
    })
}

pub struct Mainloop<'a> {
    block: &'a Block<'a>,
    sources: [Source<'a>; 3],
    transfers: [Transfer; 3],
    tiles: [Tile; 3],
}

impl<'a> Mainloop<'a> {
    pub fn new(block: &'a Block<'a>, transfers: [Transfer; 3], tiles: [Tile; 3]) -> Self {
        Self { block, sources: block.problem.sources(tiles[QUERY].element), transfers, tiles }
    }

    /// Brings in what the first iteration needs of these operands. Other threads see it after a
    /// barrier.
    pub fn prologue(&self, operands: &[usize]) {
        self.block
            .body
            .b
            .without_hoisting(|| self.stage(operands, &self.block.iterations.start, None, || ()));
    }

    /// Takes `rows` through the keys. `score` may read the queries and the keys, and `add` the values.
    /// The queries and the first keys must be in place. Afterwards shared memory is free.
    pub fn run<T>(
        &self,
        rows: &[Row],
        score: impl FnOnce(&Index) -> T,
        add: impl FnOnce(&Index, T, &mut [Row]),
    ) -> Vec<Row> {
        let (b, iterations) = (self.block.body.b, self.block.partition.iterations);
        softmax::fold(b, &self.block.iterations, rows, |iteration, rows| {
            let scores = self.stage(&[VALUE], &iteration, None, || score(&iteration));
            b.barrier();
            let (next, exists) = b.successor(&iteration, &self.block.iterations.end);
            self.stage(if iterations > 1 { &[KEY] } else { &[] }, &next, exists, || {
                add(&iteration, scores, rows)
            });
            b.barrier();
        })
    }

    /// Runs `meanwhile` between asking for an iteration's share of `operands` and having it.
    fn stage<T>(
        &self,
        operands: &[usize],
        iteration: &Index,
        wanted: Guard,
        meanwhile: impl FnOnce() -> T,
    ) -> T {
        let Block { body, partition, thread, batch, top, .. } = self.block;
        let (first, zero) = (self.block.first_key(iteration), Index::default);
        let corners = [[top.clone(), zero()], [first.clone(), zero()], [zero(), first]];
        let job = |&at: &usize| {
            let (source, transfer, tile) = (&self.sources[at], self.transfers[at], self.tiles[at]);
            (
                TileLoader {
                    body,
                    source,
                    transfer,
                    tile,
                    thread: thread.clone(),
                    threads: partition.threads,
                },
                TileRequest {
                    batch: batch.clone(),
                    corner: corners[at].clone(),
                    stage: zero(),
                    wanted,
                },
            )
        };
        copy(body.b, &operands.iter().map(job).collect::<Vec<_>>(), meanwhile)
    }
}

/// Runs `meanwhile` between asking for some tiles and having them. Other threads see them after a
/// barrier.
pub fn copy<T>(
    b: &Builder,
    jobs: &[(TileLoader, TileRequest)],
    meanwhile: impl FnOnce() -> T,
) -> T {
    let is_async = jobs.iter().any(|(loader, _)| loader.transfer.path == Path::CpAsync);
    jobs.iter().for_each(|(loader, request)| loader.begin(request, 0, 1));
    is_async.then(|| b.cp_async_commit());
    let result = meanwhile();
    jobs.iter().for_each(|(loader, request)| loader.finish(request));
    is_async.then(|| b.cp_async_wait(0));
    result
}
